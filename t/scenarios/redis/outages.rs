//! What clients see while Redis is away or misbehaves, and what is made good afterwards.

use nchan_t::Transport::EventSource;
use nchan_t::{Nginx, Request, Signal, Suite, signal, wait_until};

use super::server::{Cluster, Redis};
use super::{config, key, pair, start, status, wait_for_service};

pub fn tests(suite: &mut Suite) {
    suite.test(publishers_get_503_and_subscribers_stay);
    suite.test(a_redis_that_hangs_is_given_up);
    suite.test(only_the_lost_shards_channels_suffer);
    suite.test(a_publish_whose_answer_was_lost_is_stored_once);
    suite.each([0, 3], what_was_missed_is_fetched);
    suite.test(subscribers_are_closed_if_what_they_missed_is_gone);
    suite.test(a_missed_delete_still_ends_subscribers);
    suite.test(an_unannounced_message_is_fetched_at_the_next);
    suite.test(malformed_payloads_are_logged_and_skipped);
    suite.test(a_channel_with_a_foreign_key_fails_alone);
    suite.test(a_full_redis_means_507);
}

/// Runs `events` while `nginx` is not connected, whatever the speed of its reconnect.
fn behind_the_back_of(nginx: &Nginx, redis: &Redis, other: &Nginx, events: impl FnOnce()) {
    let workers = nginx.workers();
    workers.iter().for_each(|&pid| signal(pid, Signal::STOP));
    redis.call("CLIENT KILL TYPE pubsub");
    wait_for_service(other);
    events();
    workers.iter().for_each(|&pid| signal(pid, Signal::CONT));
}

fn publishers_get_503_and_subscribers_stay() {
    // One that came back empty would close them: see `gaps`.
    let redis = Redis::with("appendonly yes\nappendfsync always");
    let nginx = start(config(redis.directive()));
    let mut subscriber = nginx.subscribe(EventSource, "a");
    redis.kill();
    let requests = [
        Request::post("/pub?id=a", "lost"),
        Request::delete("/pub?id=a"),
        "/pub?id=a".into(),
        "/sub?id=new".into(),
    ];
    for mut connection in requests.map(|request| nginx.send(request)) {
        connection.read_response().unwrap().expect(503);
    }
    redis.run();
    wait_for_service(&nginx);
    nginx.publish("/pub?id=a", "back");
    subscriber.expect(["back"]);
    assert!(!nginx.log().contains("may lack messages"));
}

fn a_redis_that_hangs_is_given_up() {
    let redis = Redis::start();
    let nginx = start(config(
        redis.directive() + "nchan_redis_command_timeout 500ms;",
    ));
    redis.signal(Signal::STOP);
    nginx.request(Request::post("/pub?id=a", "")).expect(503);
    nginx.wait_for_log("did not answer within nchan_redis_command_timeout");
    redis.signal(Signal::CONT);
    wait_for_service(&nginx);
}

fn only_the_lost_shards_channels_suffer() {
    let cluster = Cluster::start();
    let [lost, kept, _] = cluster.channels();
    let nginx = start(config(cluster.directive()));
    cluster.0[0].kill();
    nginx
        .request(Request::post(format!("/pub?id={lost}"), ""))
        .expect(503);
    let mut subscriber = nginx.subscribe(EventSource, &kept);
    nginx.publish(format!("/pub?id={kept}"), "served");
    subscriber.expect(["served"]);
}

fn a_publish_whose_answer_was_lost_is_stored_once() {
    let redis = Redis::start();
    let patient = "nchan_redis_command_timeout 300ms; nchan_redis_retry_commands_max_wait 0;";
    let nginx = start(config(redis.directive() + patient).workers(1));
    // The first attempt waits in Redis's socket, and runs after nginx has given that connection up.
    redis.signal(Signal::STOP);
    let mut publisher = nginx.send(Request::post("/pub?id=a", "once"));
    nginx.wait_for_log("did not answer");
    redis.signal(Signal::CONT);
    let response = publisher.read_response().unwrap().expect(202);
    assert!(response.text().contains("queued messages: 1"));
    assert_eq!(redis.buffer("a"), ["once"]);
}

fn what_was_missed_is_fetched(length: u32) {
    let redis = Redis::start();
    let [near, far] = &pair(&redis);
    let publisher = &*format!("/keep{length}?id=a");
    let mut subscriber = far.subscribe(EventSource, "a");
    near.publish(publisher, "heard");
    subscriber.expect(["heard"]);
    behind_the_back_of(far, &redis, near, || {
        for body in ["one", "two", "three"] {
            near.publish(publisher, body);
        }
    });
    subscriber.expect(["one", "two", "three"]);
}

fn subscribers_are_closed_if_what_they_missed_is_gone() {
    let redis = Redis::start();
    let [near, far] = &pair(&redis);
    let mut subscriber = far.subscribe(EventSource, "a");
    near.publish("/keep1?id=a", "heard");
    let id = subscriber.expect(["heard"]).id.unwrap();
    behind_the_back_of(far, &redis, near, || {
        near.publish("/keep1?id=a", "pushed out");
        near.publish("/keep1?id=a", "kept");
    });
    assert!(!subscriber.expect_end().contains("410"));
    far.wait_for_log("closing the subscribers of channel \"/a\"");
    far.subscribe_at(EventSource, EventSource.of("a").header("Last-Event-ID", id))
        .expect(["kept"]);
}

fn a_missed_delete_still_ends_subscribers() {
    let redis = Redis::start();
    let [near, far] = &pair(&redis);
    let mut subscriber = far.subscribe(EventSource, "a");
    near.publish("/pub?id=a", "old");
    subscriber.expect(["old"]);
    behind_the_back_of(far, &redis, near, || {
        near.request(Request::delete("/pub?id=a")).expect(200);
        near.publish("/pub?id=a", "new");
    });
    assert!(subscriber.expect_end().contains("410"));
    far.subscribe(EventSource, "a").expect(["new"]);
}

fn an_unannounced_message_is_fetched_at_the_next() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()));
    let mut subscriber = nginx.subscribe(EventSource, "a");
    let (now, _): (u64, u64) = redis.query("TIME");
    let message = key("a", &format!(":msg:{now}:0"));
    redis.call(format!(
        "HSET {message} time {now} tag 0 prev_time 0 prev_tag 0 data silent"
    ));
    redis.call(format!("EXPIRE {message} 60"));
    redis.call(format!("HSET {} current_message {now}:0", key("a", "")));
    nginx.publish("/pub?id=a", "announced");
    subscriber.expect(["silent", "announced"]);
}

fn malformed_payloads_are_logged_and_skipped() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()));
    let mut subscriber = nginx.subscribe(EventSource, "a");
    for payload in [
        &b""[..],
        b"text",
        b"\x9a\xa3msg\xff",
        b"\x91\xdb\xff\xff\xff\xff",
    ] {
        redis
            .try_query::<u32>(("PUBLISH", key("a", ":pubsub"), payload))
            .unwrap();
    }
    nginx.publish("/pub?id=a", "sound");
    subscriber.expect(["sound"]);
    nginx.wait_for_log("skipped a malformed payload");
}

fn a_channel_with_a_foreign_key_fails_alone() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()).workers(1));
    redis.call(format!("SET {} text", key("bad", "")));
    // These three wait together, so the last two share a script call.
    redis.signal(Signal::STOP);
    let mut publishers = vec![nginx.send(Request::post("/pub?id=first", ""))];
    wait_until("a call", || status(&nginx, "redis pending commands") > 0);
    publishers.extend(
        ["bad", "good"].map(|name| nginx.send(Request::post(format!("/pub?id={name}"), ""))),
    );
    nginx.request("/status");
    redis.signal(Signal::CONT);
    let statuses = publishers
        .iter_mut()
        .map(|publisher| publisher.read_response().unwrap().status);
    assert_eq!(statuses.collect::<Vec<_>>(), [202, 500, 202]);
    nginx.wait_for_log("WRONGTYPE");
}

fn a_full_redis_means_507() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()));
    redis.call("CONFIG SET maxmemory 1");
    nginx.request(Request::post("/pub?id=a", "")).expect(507);
    redis.call("CONFIG SET maxmemory 0");
    assert_eq!(nginx.publish("/pub?id=a", "").messages, 1);
}
