//! Ids, order and limits that C nchan's store gets wrong.

use std::collections::HashSet;
use std::io::Write;
use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use nchan_t::{Config, Frame, Nginx, PUBSUB, Request, Suite, Transport, Via, letters};

use crate::multiplex::channels;

use Transport::*;

pub fn tests(suite: &mut Suite) {
    suite.test(an_id_is_not_repeated_after_a_delete);
    suite.test(ids_keep_rising_through_a_flood);
    suite.test(a_deleted_channel_works_again_on_every_worker);
    suite.test(what_was_published_arrives_before_the_delete);
    suite.test(numeric_first_messages_wait_together_on_an_empty_channel);
    suite.test(resuming_on_an_empty_channel_waits);
    suite.each(Transport::ALL, multiplexed_replay_is_in_publish_order);
    suite.test(a_multiplexed_first_message_applies_to_each_channel);
    suite.test(the_subscriber_limit_holds_for_each_multiplexed_channel);
    suite.test(a_multiplexed_id_may_hold_any_bytes);
    suite.test(a_multiplexed_publish_reports_full_memory);
}

fn an_id_is_not_repeated_after_a_delete() {
    let nginx = Nginx::start(PUBSUB);
    let mut ids = HashSet::new();
    for _ in 0..20 {
        let id = nginx.publish("/pub?id=a", "hello").last_message_id;
        assert!(ids.insert(id.clone()), "{id} again");
        nginx.request(Request::delete("/pub?id=a")).expect(200);
    }
}

/// Unless the machine is very busy, more than 32,767 of these share a second.
fn ids_keep_rising_through_a_flood() {
    const COUNT: usize = 100_000;
    let both = "location = /both { nchan_pubsub; nchan_channel_id a; }";
    let nginx = Nginx::pubsub(format!("nchan_message_buffer_length {COUNT}; {both}"));
    let mut socket = nginx.websocket("/both");
    let mut writer = socket.connection.socket().try_clone().unwrap();
    let bodies = || (0..COUNT).map(|n| n.to_string());
    let flood: Vec<_> = bodies().flat_map(|n| Frame::text(n).to_bytes()).collect();
    thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&flood).unwrap());
        bodies().for_each(|body| assert_eq!(socket.receive_text(), body));
    });

    let mut replay = nginx.subscribe(EventSource, "a");
    let mut last = (0u64, 0u64);
    for body in bodies() {
        let id = replay.expect([body]).id.unwrap();
        let (time, tag) = id.split_once(':').unwrap();
        let next = (time.parse().unwrap(), tag.parse().unwrap());
        assert!(next > last, "{next:?} follows {last:?}");
        last = next;
    }
}

fn a_deleted_channel_works_again_on_every_worker() {
    let nginx = Nginx::start(PUBSUB);
    let on = |worker| nginx.subscribe_at(EventSource, EventSource.of("a").worker(worker));
    for round in ["one", "two", "three"] {
        let mut subscribers: Vec<_> = nginx.workers().into_iter().map(on).collect();
        nginx.publish("/pub?id=a", round);
        for subscriber in &mut subscribers {
            subscriber.expect([round]);
        }
        nginx.request(Request::delete("/pub?id=a")).expect(200);
        for subscriber in &mut subscribers {
            subscriber.expect_end();
        }
    }
}

fn what_was_published_arrives_before_the_delete() {
    let nginx = Nginx::start(PUBSUB);
    let mut subscribers = Transport::STREAMS.map(|transport| nginx.subscribe(transport, "a"));
    let requests = [
        Request::post("/pub?id=a", "last words"),
        Request::delete("/pub?id=a"),
        Request::post("/pub?id=a", "for the next"),
    ];
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let together = requests.map(|request| request.to_bytes()).concat();
    connection.write_all(&together).unwrap();
    for subscriber in &mut subscribers {
        subscriber.expect(["last words"]);
        subscriber.expect_end();
    }
}

fn both_get_the_next_message(nginx: &Nginx, second: Request) {
    let mut subscribers =
        [EventSource.of("a"), second].map(|at| nginx.subscribe_at(EventSource, at));
    nginx.wait_for_subscribers("/pub?id=a", 2);
    nginx.publish("/pub?id=a", "hello");
    for subscriber in &mut subscribers {
        subscriber.expect(["hello"]);
    }
}

fn numeric_first_messages_wait_together_on_an_empty_channel() {
    for count in [3, -3] {
        let first = format!("nchan_subscriber_first_message {count};");
        let nginx = Config::new(PUBSUB).server(first).workers(1).start();
        both_get_the_next_message(&nginx, EventSource.of("a"));
    }
}

fn resuming_on_an_empty_channel_waits() {
    let nginx = Config::new(PUBSUB).workers(1).start();
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    let id = format!("{}:0", now.as_secs());
    both_get_the_next_message(&nginx, EventSource.of("a").header("Last-Event-ID", id));
}

fn multiplexed_replay_is_in_publish_order(transport: Transport) {
    let nginx = Nginx::pubsub("nchan_message_buffer_length 100;");
    let all = "0,1,2,3,4";
    let bodies: Vec<_> = (0..200).map(|n| n.to_string()).collect();
    for (n, body) in bodies.iter().enumerate() {
        // Uneven turns, so that the tags say nothing about the order.
        nginx.publish(format!("/pub?id={}", (n * n + n / 7) % 5), body);
    }
    let mut subscriber = nginx.subscribe(transport, all);
    let middle = subscriber.expect(&bodies[..77]);
    subscriber.expect(&bodies[77..]);
    if let Some(id) = middle.id {
        let resuming = transport.of(all).header("Last-Event-ID", id);
        nginx
            .subscribe_at(transport, resuming)
            .expect(&bodies[77..]);
    }
}

fn a_multiplexed_first_message_applies_to_each_channel() {
    let nginx = Nginx::pubsub("nchan_subscriber_first_message -2;");
    for body in ["a1", "b1", "a2", "a3", "b2", "b3"] {
        nginx.publish(format!("/pub?id={}", &body[..1]), body);
    }
    let mut subscriber = nginx.subscribe(EventSource, "a,b");
    subscriber.expect(["a2", "a3", "b2", "b3"]);
}

fn the_subscriber_limit_holds_for_each_multiplexed_channel() {
    let nginx = Nginx::pubsub("nchan_max_channel_subscribers 1;");
    let _first = nginx.subscribe(EventSource, "a,b");
    nginx.request(EventSource.of("c,b")).expect(403);
    nginx.wait_for_subscribers("/pub?id=c", 0);
    let _second = nginx.subscribe(EventSource, "c,d");
    nginx.wait_for_subscribers("/pub?id=c", 1);
}

fn a_multiplexed_id_may_hold_any_bytes() {
    let nginx = Nginx::pubsub(
        "location = /mine { nchan_publisher; nchan_channel_id $binary_remote_addr; }
         location = /both { nchan_subscriber; nchan_channel_id $binary_remote_addr everyone; }",
    );
    let mut subscriber = nginx.subscribe_at(EventSource, "/both");
    nginx.publish("/mine", "by address");
    nginx.publish("/pub?id=everyone", "for all");
    subscriber.expect(["by address", "for all"]);
}

/// Forty copies cannot fit, though the first few do.
fn a_multiplexed_publish_reports_full_memory() {
    let nginx = Config::new(PUBSUB)
        .http("nchan_shared_memory_size 4m; client_body_buffer_size 1m;")
        .start();
    let target = format!("/pub?id={}", channels(40));
    nginx
        .request(Request::post(target, letters(200_000)))
        .expect(507);
}
