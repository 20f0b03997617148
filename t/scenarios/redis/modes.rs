//! The storage modes other than the default.

use nchan_t::Transport::EventSource;
use nchan_t::{Nginx, Relay, Request, Signal, Suite, wait_until};

use super::server::Redis;
use super::{config, key, resume, start, through, wait_for_service};

pub fn tests(suite: &mut Suite) {
    suite.test(a_backup_fills_a_server_that_starts_empty);
    suite.test(a_backup_that_two_servers_share_tells_of_a_mix_up);
    suite.test(a_message_that_another_backup_server_crowds_out_is_told);
    suite.test(a_loaded_channel_outlasts_its_backup);
    suite.test(a_backup_keeps_the_ids_and_order_of_all_workers);
    suite.test(ids_go_on_after_a_backup_with_the_highest_tag);
    suite.test(a_copy_that_never_arrived_leaves_a_gap_notice);
    suite.test(both_binaries_of_an_upgrade_share_a_backups_channels);
    suite.test(a_channel_that_one_binary_loads_is_whole_in_the_other);
    suite.test(nostore_passes_messages_on_and_keeps_none);
    suite.test(a_replica_announces_no_publish);
    suite.test(a_fast_publish_reports_servers_not_clients);
    suite.test(nostore_closes_subscribers_that_may_have_missed_something);
}

fn in_mode(redis: &Redis, mode: &str) -> Nginx {
    start(config(format!(
        "{} nchan_redis_storage_mode {mode};",
        redis.directive()
    )))
}

fn a_backup_that_two_servers_share_tells_of_a_mix_up() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| in_mode(&redis, "backup"));
    let publish = |nginx: &Nginx, at: &str, body| nginx.publish(at, body).last_message_id;
    // Each loads the channel while it is empty.
    for nginx in [&one, &other] {
        nginx.subscribe(EventSource, "a");
    }
    // Both count from 0 in each second.
    let mut had = String::new();
    wait_until("the same id from both", || {
        had = publish(&one, "/pub?id=a", "own");
        had == publish(&other, "/pub?id=a", "foreign")
    });
    other.stop();
    one.stop();
    resume(&in_mode(&redis, "backup"), &had, true);
}

fn a_message_that_another_backup_server_crowds_out_is_told() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| in_mode(&redis, "backup"));
    let second = || redis.query::<(u64, u64)>("TIME").0;
    let publish = |nginx: &Nginx, body| {
        let before = second();
        wait_until("the next second", || second() > before);
        let id = nginx.publish("/keep1?id=a", body).last_message_id;
        wait_until("the copy", || redis.buffer("a") == [body]);
        id
    };
    let had = publish(&one, "had");
    other.subscribe(EventSource, "a").expect(["had"]);
    publish(&one, "missed");
    publish(&other, "foreign");
    one.stop();
    resume(&in_mode(&redis, "backup"), &had, true).expect(["foreign"]);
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

fn ids_go_on_after_a_backup_with_the_highest_tag() {
    let redis = Redis::start();
    let time = redis.query::<(u64, u64)>("TIME").0 + 100;
    let id = format!("{time}:{}", u32::MAX);
    let message = key("a", &format!(":msg:{id}"));
    redis.call(format!("HSET {message} time {time} ttl 60 data stored"));
    redis.call(format!("LPUSH {} {id}", key("a", ":messages")));
    redis.call(format!("HSET {} current_message {id}", key("a", "")));
    let info = in_mode(&redis, "backup").publish("/pub?id=a", "next");
    assert_eq!(info.last_message_id, format!("{}:0", time + 1));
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

fn a_backup_keeps_the_ids_and_order_of_all_workers() {
    let redis = Redis::start();
    let first = in_mode(&redis, "backup");
    first.publish("/pub?id=a", "loaded");
    // The copies pile up in each worker, and reach Redis out of order.
    redis.signal(Signal::STOP);
    let workers = first.workers();
    let publish = |number: usize| {
        let request = Request::get("/pub?id=a").worker(workers[number % workers.len()]);
        first.publish(request, number.to_string()).last_message_id
    };
    let ids: Vec<_> = (0..40).map(publish).collect();
    redis.signal(Signal::CONT);
    first.stop();

    let second = in_mode(&redis, "backup");
    let mut subscriber = resume(&second, &ids[0], false);
    for (number, id) in ids.iter().enumerate().skip(1) {
        assert_eq!(
            subscriber.expect([number.to_string()]).id.as_ref(),
            Some(id)
        );
    }
}

fn a_copy_that_never_arrived_leaves_a_gap_notice() {
    let redis = Redis::start();
    let relay = Relay::to(&[redis.port()]);
    let first = start(config(through(&relay) + "nchan_redis_storage_mode backup;"));
    let copied = first.publish("/pub?id=a", "copied").last_message_id;
    wait_until("the copy", || redis.buffer("a") == ["copied"]);
    relay.cut();
    first.publish("/pub?id=a", "not copied");
    first.stop();
    resume(&in_mode(&redis, "backup"), &copied, true);
}

fn both_binaries_of_an_upgrade_share_a_backups_channels() {
    let redis = Redis::start();
    let config = config(redis.directive() + "nchan_redis_storage_mode backup;").daemon();
    let nginx = start(config.clone());
    let first = nginx.publish("/pub?id=a", "before").last_message_id;
    let (old, _) = nginx.upgrade_with(&config);
    wait_for_service(&nginx);
    let workers = nginx.workers();
    let on =
        |channel, &worker| nginx.subscribe_at(EventSource, EventSource.of(channel).worker(worker));
    let bodies = Vec::from_iter(workers.iter().map(ToString::to_string));
    let mut subscribers = Vec::from_iter(workers.iter().map(|worker| on("a", worker)));
    for subscriber in &mut subscribers {
        subscriber.expect(["before"]);
    }
    for (&worker, body) in workers.iter().zip(&bodies) {
        let id = nginx
            .publish(Request::get("/pub?id=a").worker(worker), body)
            .last_message_id;
        for subscriber in &mut subscribers {
            assert_eq!(subscriber.expect([body]).id.as_ref(), Some(&id));
        }
    }
    drop(subscribers);

    nginx.publish("/pub?id=b", "deleted");
    let subscribers = Vec::from_iter(workers.iter().map(|worker| on("b", worker)));
    nginx.request(Request::delete("/pub?id=b")).expect(200);
    for mut subscriber in subscribers {
        subscriber.expect(["deleted"]);
        assert!(subscriber.expect_end().contains("410"));
    }

    nginx.stop_master(old);
    resume(&nginx, &first, false).expect(&bodies);
    nginx.stop();
    resume(&in_mode(&redis, "backup"), &first, false).expect(&bodies);
}

fn a_channel_that_one_binary_loads_is_whole_in_the_other() {
    let redis = Redis::start();
    let earlier = in_mode(&redis, "backup");
    let first = earlier.publish("/pub?id=a", "one").last_message_id;
    earlier.publish("/pub?id=a", "two");
    earlier.stop();
    let config = config(redis.directive() + "nchan_redis_storage_mode backup;").daemon();
    let nginx = start(config.clone());
    let (old, _) = nginx.upgrade_with(&config);
    nginx.publish(
        Request::get("/pub?id=a").worker(nginx.workers_of(old)[0]),
        "three",
    );
    nginx.stop_master(old);
    redis.kill();
    resume(&nginx, &first, false).expect(["two", "three"]);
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

fn a_replica_announces_no_publish() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    let nginx = start(config(format!(
        "nchan_redis_server 127.0.0.1:{} master;
        nchan_redis_storage_mode nostore; nchan_redis_nostore_fastpublish on;",
        replica.port()
    )));
    nginx.request(Request::post("/pub?id=a", "")).expect(503);
    let statistics: String = replica.query("INFO commandstats");
    assert!(!statistics.contains("cmdstat_publish"));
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
