//! When Redis loses something, no id repeats, and what cannot be delivered is told.
//! The simulation in `crates/backend` tries many more orders of events.

use std::collections::HashSet;

use nchan_t::Transport::EventSource;
use nchan_t::{Nginx, Relay, Request, Suite, wait_until};
use serde_json::{Value, json};

use super::server::Redis;
use super::{WITHOUT_INFO, config, key, pair, resume, start, status, through, wait_for_service};

pub fn tests(suite: &mut Suite) {
    suite.each(
        [Loss::Flush, Loss::Eviction],
        no_id_repeats_and_subscribers_stay,
    );
    suite.test(a_burst_waits_for_the_clock_and_keeps_its_order);
    suite.each([0, 1, 3], a_resume_across_an_evicted_message_is_told);
    suite.test(a_resume_from_just_before_the_buffer_is_whole);
    suite.test(a_server_that_was_cut_off_learns_what_a_restart_lost);
    suite.test(a_failover_that_loses_a_message_is_told);
    suite.test(a_loss_is_told_though_its_publisher_died_with_the_master);
    suite.test(a_loss_is_told_where_info_is_refused);
    suite.test(a_loss_is_told_after_more_changes_of_master_than_a_channel_notes);
    suite.test(a_missed_delete_ends_the_subscribers_of_an_empty_channel);
    suite.test(a_large_message_just_before_a_delete_is_delivered);
    suite.test(a_stalled_replica_is_left);
}

#[derive(Clone, Copy, Debug)]
enum Loss {
    Flush,
    Eviction,
}

fn no_id_repeats_and_subscribers_stay(loss: Loss) {
    let redis = Redis::start();
    let servers = pair(&redis);
    let (mut subscriber, mut ids) = (servers[0].subscribe(EventSource, "a"), HashSet::new());
    for (round, nginx) in servers.iter().cycle().take(10).enumerate() {
        let id = nginx
            .publish("/pub?id=a", round.to_string())
            .last_message_id;
        subscriber.expect([round.to_string()]);
        match loss {
            Loss::Flush => redis.call("FLUSHDB"),
            Loss::Eviction => redis.call(format!(
                "DEL {} {}",
                key("a", ""),
                key("a", &format!(":msg:{id}"))
            )),
        }
        assert!(ids.insert(id), "an id repeats in round {round}");
    }
}

/// Ids that were ahead of the clock could be given again after the next loss.
fn a_burst_waits_for_the_clock_and_keeps_its_order() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()).server(
        "location = /batch {
            client_max_body_size 1m;
            nchan_batch_publisher;
            nchan_channel_id $nchan_command_channel;
            nchan_message_buffer_length 1000;
        }",
    ));
    let bodies = Vec::from_iter((0..1000).map(|number| number.to_string()));
    // Each key makes its message a run of its own, which the clock would allow before a long one.
    let item = |body: &String| match body.ends_with("99") {
        true => json!({"channel": "a", "data": body, "key": body}),
        false => json!({"channel": "a", "data": body}),
    };
    let batch = Value::from_iter(bodies.iter().map(item)).to_string();
    for _ in 0..3 {
        redis.call("FLUSHDB");
        nginx.request(Request::post("/batch", &batch)).expect(200);
        let (second, microseconds): (u64, u64) = redis.query("TIME");
        let last: String = redis.query(format!("HGET {} current_message", key("a", "")));
        let (time, tag) = last.split_once(':').unwrap();
        let allowed = (second, 24_576 + microseconds / 128);
        assert!(
            (time.parse().unwrap(), tag.parse().unwrap()) <= allowed,
            "{last}"
        );
        assert_eq!(redis.buffer("a"), bodies);
    }
}

fn a_resume_across_an_evicted_message_is_told(evicted: usize) {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()));
    let had = nginx.publish("/pub?id=a", "had").last_message_id;
    let mut bodies = vec!["0", "1", "2", "3"];
    let ids: Vec<_> = bodies
        .iter()
        .map(|body| nginx.publish("/pub?id=a", body).last_message_id)
        .collect();
    redis.call(format!(
        "DEL {}",
        key("a", &format!(":msg:{}", ids[evicted]))
    ));
    bodies.remove(evicted);
    resume(&nginx, &had, true).expect(bodies);
    resume(&nginx, &ids[3], false);
}

fn a_resume_from_just_before_the_buffer_is_whole() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()));
    let had = nginx.publish("/keep1?id=a", "had").last_message_id;
    let second = || redis.query::<(u64, u64)>("TIME").0;
    let published = second();
    wait_until("the next second", || second() > published);
    nginx.publish("/keep1?id=a", "next");
    resume(&nginx, &had, false).expect(["next"]);
}

/// One server near Redis, and one behind a relay.
fn near_and_far(redis: &Redis) -> (Nginx, Nginx, Relay) {
    let relay = Relay::to(&[redis.port()]);
    (
        start(config(redis.directive())),
        start(config(through(&relay))),
        relay,
    )
}

fn a_server_that_was_cut_off_learns_what_a_restart_lost() {
    let redis = Redis::start();
    let (near, far, relay) = near_and_far(&redis);
    let mut subscriber = far.subscribe(EventSource, "a");
    near.publish("/pub?id=a", "heard");
    let had = subscriber.expect(["heard"]).id.unwrap();
    relay.cut();
    near.publish("/pub?id=a", "lost");
    redis.kill();
    redis.run();
    wait_for_service(&near);
    wait_until("the loss to be noted", || {
        redis.query(format!("EXISTS {}", key("a", "")))
    });
    near.publish("/pub?id=a", "later");
    relay.lead_to(&[redis.port()]);
    subscriber.expect_end();
    resume(&far, &had, true).expect(["later"]);
}

/// A replica that can be kept from hearing its master, and an nginx that listens only there.
fn listening_on_a_replica(master: &Redis) -> (Redis, Relay, Nginx) {
    let link = Relay::to(&[master.port()]);
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", link.port));
    replica.wait_for_info("master_link_status:up");
    let upstream =
        master.directive() + &replica.directive() + "nchan_redis_subscribe_weights master=0;";
    let nginx = start(config(upstream).workers(1));
    wait_until("the replica to be known", || {
        status(&nginx, "redis connected servers") == 2
    });
    (replica, link, nginx)
}

fn a_failover_that_loses_a_message_is_told() {
    let master = Redis::start();
    let (replica, link, nginx) = listening_on_a_replica(&master);
    let mut subscriber = nginx.subscribe(EventSource, "a");
    nginx.publish("/pub?id=a", "heard");
    let had = subscriber.expect(["heard"]).id.unwrap();
    link.stall();
    let lost = nginx.publish("/pub?id=a", "lost").last_message_id;
    master.kill();
    replica.call("REPLICAOF NO ONE");
    subscriber.expect_end();
    assert_ne!(nginx.publish("/pub?id=a", "later").last_message_id, lost);
    resume(&nginx, &had, true).expect(["later"]);
}

fn a_loss_is_told_though_its_publisher_died_with_the_master() {
    let master = Redis::start();
    let (replica, link, nginx) = listening_on_a_replica(&master);
    let publisher = start(config(master.directive()));
    let mut subscriber = nginx.subscribe(EventSource, "a");
    // The subscriber of "b" is away, so no server follows that channel.
    let had_of_b = publisher.publish("/pub?id=b", "heard").last_message_id;
    publisher.publish("/pub?id=a", "heard");
    let had = subscriber.expect(["heard"]).id.unwrap();
    link.stall();
    publisher.publish("/pub?id=a", "lost");
    publisher.publish("/pub?id=b", "lost");
    publisher.kill_all();
    master.kill();
    replica.call("REPLICAOF NO ONE");
    subscriber.expect_end();
    nginx.wait_for_log("has become master and may lack messages");
    nginx.publish("/pub?id=a", "later");
    resume(&nginx, &had, true).expect(["later"]);
    nginx.publish("/pub?id=b", "later");
    let poll = Request::get("/poll?id=b").header("Last-Event-ID", &had_of_b);
    let answer = nginx.request(poll).expect(200);
    assert_eq!(answer.headers.get("X-Nchan-Gap"), Some("1"));
    assert_eq!(answer.text(), "later");
}

fn a_loss_is_told_where_info_is_refused() {
    let master = Redis::with(WITHOUT_INFO);
    let link = Relay::to(&[master.port()]);
    let replica = Redis::with(&format!(
        "{WITHOUT_INFO}\nreplicaof 127.0.0.1 {}",
        link.port
    ));
    replica.wait_for_info("master_link_status:up");
    let login = "nchan_redis_username nchan; nchan_redis_password any;";
    let config = config(replica.directive() + &master.directive() + login);
    let (publisher, nginx) = (start(config.clone()), start(config));
    // Without INFO the very first start is a gap too. This one is over before the channel begins.
    wait_until("the first start to be dated", || {
        master.query::<Option<u32>>("HGET nchan:publishers lost") > Some(0)
    });
    let had = publisher.publish("/pub?id=a", "heard").last_message_id;
    wait_until("the replica", || replica.buffer("a") == ["heard"]);
    link.stall();
    publisher.publish("/pub?id=a", "lost");
    publisher.kill_all();
    master.kill();
    replica.call("REPLICAOF NO ONE");
    let warning = format!("{} has become master and may lack messages", replica.port());
    nginx.wait_for_log(&warning);
    nginx.publish("/pub?id=a", "later");
    resume(&nginx, &had, true).expect(["later"]);
}

/// Users with and without INFO have two names for one master.
fn a_loss_is_told_after_more_changes_of_master_than_a_channel_notes() {
    let redis = Redis::with(WITHOUT_INFO);
    let login = "nchan_redis_username nchan; nchan_redis_password any;";
    let (near, publisher, relay) = near_and_far(&redis);
    let had = publisher.publish("/pub?id=a", "had").last_message_id;
    redis.call("SAVE");
    publisher.publish("/pub?id=a", "lost");
    relay.cut();
    redis.kill();
    redis.run();
    let servers = [near, start(config(redis.directive() + login))];
    wait_for_service(&servers[0]);
    for nginx in servers.iter().cycle().take(60) {
        nginx.publish("/pub?id=a", "later");
    }
    relay.lead_to(&[redis.port()]);
    let is_noted = format!("HEXISTS {} lost", key("a", ""));
    wait_until("the loss to be noted", || redis.query(&is_noted));
    resume(&servers[0], &had, true);
}

fn a_missed_delete_ends_the_subscribers_of_an_empty_channel() {
    let redis = Redis::start();
    let (near, far, relay) = near_and_far(&redis);
    let mut subscriber = far.subscribe(EventSource, "a");
    relay.cut();
    near.publish("/pub?id=a", "result");
    near.request(Request::delete("/pub?id=a")).expect(200);
    relay.lead_to(&[redis.port()]);
    assert!(subscriber.expect_end().contains("410"));
}

fn a_large_message_just_before_a_delete_is_delivered() {
    let redis = Redis::start();
    let (near, far, relay) = near_and_far(&redis);
    let (mut subscriber, large) = (far.subscribe(EventSource, "a"), "x".repeat(6000));
    relay.cut();
    near.publish("/pub?id=a", &large);
    near.request(Request::delete("/pub?id=a")).expect(200);
    relay.lead_to(&[redis.port()]);
    subscriber.expect([large]);
    assert!(subscriber.expect_end().contains("410"));
}

fn a_stalled_replica_is_left() {
    let master = Redis::start();
    let (replica, link, nginx) = listening_on_a_replica(&master);
    let mut subscriber = nginx.subscribe(EventSource, "a");
    assert_eq!(replica.listeners("a"), 1);
    link.stall();
    nginx.publish("/pub?id=a", "not replicated");
    subscriber.expect(["not replicated"]);
    nginx.wait_for_log("its replication has stalled");
}
