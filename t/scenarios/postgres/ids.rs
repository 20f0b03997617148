//! All servers give a message the same id, so a client can resume on any of them.

use nchan_t::Transport::{EventSource, WebSocket};
use nchan_t::{Request, Suite};

use super::{NOTICES, Postgres, resume};

pub fn tests(suite: &mut Suite) {
    suite.test(a_resume_on_another_server_is_complete);
    suite.test(a_server_that_began_to_listen_later_tells_what_it_lacks);
    suite.test(an_id_that_no_server_gave_is_told_of_a_gap);
    suite.test(a_multiplexed_resume_is_told_of_a_message_that_is_gone);
    suite.test(a_retry_gets_the_first_id_from_a_server_that_did_not_listen);
}

fn a_resume_on_another_server_is_complete() {
    let postgres = Postgres::start();
    let servers = [(); 2].map(|()| postgres.config("").http(NOTICES).start());
    let subscribers = servers
        .each_ref()
        .map(|nginx| nginx.subscribe(EventSource, "a,b"));
    servers[0].publish("/pub?id=a", "one");
    postgres.query("NOTIFY \"nchan:b\", 'two'; NOTIFY \"nchan:a\", 'three'");
    servers[1].publish("/pub?id=b", "four");
    let bodies = ["one", "two", "three", "four"];
    let [ids, others] = subscribers.map(|mut it| bodies.map(|body| it.expect([body]).id.unwrap()));
    assert_eq!(ids, others);
    for nginx in &servers {
        for had in 0..bodies.len() {
            let (mut subscriber, is_told) = resume(nginx, "a,b", &ids[had]);
            assert!(!is_told, "after {}", bodies[had]);
            if had + 1 < bodies.len() {
                subscriber.expect(&bodies[had + 1..]);
            }
        }
    }
}

fn a_server_that_began_to_listen_later_tells_what_it_lacks() {
    let postgres = Postgres::start();
    let [early, late] = [(); 2].map(|()| postgres.config("").http(NOTICES).start());
    let [one, _] = ["one", "two"].map(|body| early.publish("/pub?id=a", body).last_message_id);
    let [three, _] = ["three", "four"].map(|body| late.publish("/pub?id=a", body).last_message_id);

    let (mut subscriber, is_told) = resume(&late, "a", &one);
    subscriber.expect(["three", "four"]);
    assert!(is_told);
    let (mut subscriber, is_told) = resume(&early, "a", &three);
    subscriber.expect(["four"]);
    assert!(!is_told);
}

fn an_id_that_no_server_gave_is_told_of_a_gap() {
    let postgres = Postgres::start();
    let nginx = postgres.config("").http(NOTICES).start();
    let id = nginx.publish("/pub?id=a", "one").last_message_id;
    let second: u32 = id.split(':').next().unwrap().parse().unwrap();
    // Version 0.1.0 counts from 0 in each second.
    for second in second - 1..=second + 1 {
        assert!(resume(&nginx, "a", &format!("{second}:0")).1);
    }
}

fn a_multiplexed_resume_is_told_of_a_message_that_is_gone() {
    let postgres = Postgres::start();
    let config = postgres.config("").server("nchan_message_buffer_length 1;");
    let nginx = config.http(NOTICES).start();
    let mut subscriber = nginx.subscribe(WebSocket, "a,b");
    let notify = |order: &[&str]| {
        let statement = |it: &&str| format!("NOTIFY \"nchan:{}\", '{it}';", &it[..1]);
        postgres.query(order.iter().map(statement).collect::<String>())
    };
    // The first channel's count is ahead, so its id is above those of the later messages.
    notify(&["a1", "a2", "a3", "b1", "b2"]);
    let id = subscriber.expect(["a1", "a2", "a3"]).id.unwrap();
    subscriber.expect(["b1", "b2"]);
    assert_eq!(nginx.request(Request::get("/poll?id=b")).text(), "b2");
    let (mut resumed, is_told) = resume(&nginx, "a,b", &id);
    resumed.expect(["b2"]);
    assert!(is_told);
}

fn a_retry_gets_the_first_id_from_a_server_that_did_not_listen() {
    let postgres = Postgres::start();
    let [follower, other] = [(); 2].map(|()| postgres.config("").start());
    other.publish("/pub?id=b", "it is connected");
    let mut subscriber = follower.subscribe(EventSource, "a");
    postgres.query("NOTIFY \"nchan:a\", 'one'");
    let keyed = || Request::get("/pub?id=a").header("Idempotency-Key", "1");
    follower.publish(keyed(), "two");
    let id = subscriber.expect(["one", "two"]).id.unwrap();
    assert_eq!(other.publish(keyed(), "two").last_message_id, id);
}
