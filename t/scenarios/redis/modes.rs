//! The storage modes other than the default.

use nchan_t::Transport::EventSource;
use nchan_t::{Nginx, Request, Suite, wait_until};

use super::server::Redis;
use super::{config, start};

pub fn tests(suite: &mut Suite) {
    suite.test(a_backup_fills_a_server_that_starts_empty);
    suite.test(a_loaded_channel_outlasts_its_backup);
    suite.test(nostore_passes_messages_on_and_keeps_none);
    suite.test(a_fast_publish_reports_servers_not_clients);
    suite.test(nostore_closes_subscribers_that_may_have_missed_something);
}

fn in_mode(redis: &Redis, mode: &str) -> Nginx {
    start(config(format!(
        "{} nchan_redis_storage_mode {mode};",
        redis.directive()
    )))
}

fn a_backup_fills_a_server_that_starts_empty() {
    let redis = Redis::start();
    let first = in_mode(&redis, "backup");
    let mut subscriber = first.subscribe(EventSource, "a");
    for body in ["one", "two"] {
        first.publish("/pub?id=a", body);
        subscriber.expect([body]);
        wait_until("the copy", || redis.buffer("a").contains(&body.into()));
    }
    assert_eq!(redis.listeners("a"), 0);
    first.stop();

    let second = in_mode(&redis, "backup");
    assert_eq!(second.publish("/pub?id=a", "three").messages, 3);
    let mut subscriber = second.subscribe(EventSource, "a");
    subscriber.expect(["one", "two", "three"]);
    wait_until("the copy", || redis.buffer("a").len() == 3);
    second.request(Request::delete("/pub?id=a")).expect(200);
    assert!(subscriber.expect_end().contains("410"));
    assert!(redis.buffer("a").is_empty());
}

fn a_loaded_channel_outlasts_its_backup() {
    let redis = Redis::start();
    let nginx = in_mode(&redis, "backup");
    let mut subscriber = nginx.subscribe(EventSource, "a");
    redis.kill();
    nginx.publish("/pub?id=a", "local");
    subscriber.expect(["local"]);
    nginx
        .request(Request::post("/pub?id=unloaded", ""))
        .expect(503);
}

fn nostore_passes_messages_on_and_keeps_none() {
    let redis = Redis::start();
    let [near, far] = [(); 2].map(|()| in_mode(&redis, "nostore"));
    let mut subscriber = far.subscribe(EventSource, "a");
    near.wait_for_subscribers("/pub?id=a", 1);
    let bodies = ["same", "same", &"x".repeat(6000)];
    for body in bodies {
        let info = near.publish("/pub?id=a", body);
        assert_eq!((info.messages, info.subscribers), (0, 1));
    }
    subscriber.expect(bodies);
    assert!(redis.query::<Vec<String>>("KEYS *:m*s*g*").is_empty());
}

fn a_fast_publish_reports_servers_not_clients() {
    let redis = Redis::start();
    let [near, far] =
        [(); 2].map(|()| in_mode(&redis, "nostore; nchan_redis_nostore_fastpublish on"));
    let subscribers = [(); 3].map(|()| far.subscribe(EventSource, "a"));
    near.wait_for_subscribers("/pub?id=a", 3);
    assert_eq!(near.publish("/pub?id=a", "hello").subscribers, 1);
    for mut subscriber in subscribers {
        subscriber.expect(["hello"]);
    }
}

fn nostore_closes_subscribers_that_may_have_missed_something() {
    let redis = Redis::start();
    let nginx = in_mode(&redis, "nostore");
    let mut subscriber = nginx.subscribe(EventSource, "a");
    nginx.publish("/pub?id=a", "heard");
    subscriber.expect(["heard"]);
    redis.call("CLIENT KILL TYPE pubsub");
    assert!(!subscriber.expect_end().contains("410"));
}
