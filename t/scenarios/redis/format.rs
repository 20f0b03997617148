//! The stored format is a promise: what C nchan or any release left in Redis opens whole.
//!
//! Each file in `stored/` has the commands that rebuild what one of them wrote for [`messages`].
//! Never change one. When the format changes, add another.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use nchan_t::Transport::{EventSource, WebSocket};
use nchan_t::{Request, Suite, repository, wait_until};

use super::server::Redis;
use super::{config, start};

pub fn tests(suite: &mut Suite) {
    suite.test(what_c_nchan_1_3_6_stored_opens_whole);
    suite.test(what_version_0_1_stored_opens_whole);
    suite.test(what_version_0_2_stored_opens_whole);
}

/// The body and content type of each message in the buffer. One before them was pushed out, and the
/// last has the event name `news`.
fn messages() -> [(Vec<u8>, Option<&'static str>); 5] {
    [
        ("grüße\n".into(), Some("text/plain")),
        (Vec::new(), Some("application/x-empty")),
        ((0..=255).collect(), Some("application/octet-stream")),
        (vec![b'x'; 5120], None),
        (r#"{"a": 1}"#.into(), Some("application/json")),
    ]
}

fn what_c_nchan_1_3_6_stored_opens_whole() {
    opens_whole("c-nchan-1.3.6.txt");
}

fn what_version_0_1_stored_opens_whole() {
    opens_whole("0.1.txt");
}

fn what_version_0_2_stored_opens_whole() {
    opens_whole("0.2.txt");
}

fn load(redis: &Redis, file: &str) {
    let path = repository().join("t/scenarios/redis/stored").join(file);
    let mut socket = BufReader::new(UnixStream::connect(redis.path("redis.sock")).unwrap());
    for command in fs::read_to_string(path).unwrap().lines() {
        let mut reply = String::new();
        writeln!(socket.get_mut(), "{command}").unwrap();
        socket.read_line(&mut reply).unwrap();
        assert!(!reply.starts_with('-'), "{reply}");
    }
}

fn opens_whole(file: &str) {
    let redis = Redis::start();
    load(&redis, file);
    let mut ids: Vec<String> = redis.query("LRANGE app:{channel:/a\x19b}:messages 0 -1");
    ids.reverse();
    let nginx = start(config(redis.directive() + "nchan_redis_namespace app;"));

    let info = nginx.info("/pub?id=a}b").unwrap();
    assert_eq!((info.messages, &info.last_message_id), (5, &ids[4]));
    let mut subscriber = nginx.subscribe(WebSocket, "a}b");
    for (id, (body, content_type)) in ids.iter().zip(messages()) {
        let message = subscriber.expect([body]);
        assert_eq!(message.id.as_ref(), Some(id));
        assert_eq!(message.content_type.as_deref(), content_type);
    }
    let resume = EventSource.of("a}b").header("Last-Event-ID", &ids[3]);
    let last = nginx.subscribe_at(EventSource, resume).receive();
    assert_eq!(last.id.as_ref(), Some(&ids[4]));
    assert_eq!(last.event.as_deref(), Some("news"));

    assert_eq!(nginx.publish("/pub?id=a}b", "more").messages, 6);
    subscriber.expect(["more"]);
    nginx.request(Request::delete("/pub?id=a}b")).expect(200);
    // To data that names its master, this one is new, and so leaves messages for five more seconds.
    for id in ids {
        wait_until("the message to go", || {
            !redis.query::<bool>(format!("EXISTS app:{{channel:/a\x19b}}:msg:{id}"))
        });
    }
}
