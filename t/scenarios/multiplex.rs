//! One subscriber on several channels.

use nchan_t::{Nginx, PUBSUB, Request, Suite, Transport};

pub fn tests(suite: &mut Suite) {
    suite.each(Transport::ALL, hears_each_of_its_channels);
    suite.each(Transport::WITH_IDS, resumes_from_a_multiplexed_id);
    suite.each(Transport::ALL, ends_when_any_channel_is_deleted);
    suite.test(takes_255_channels_and_no_more);
}

/// `count` distinct channels, as [`PUBSUB`] takes them.
pub fn channels(count: usize) -> String {
    let ids: Vec<_> = (0..count).map(|n| n.to_string()).collect();
    ids.join(",")
}

fn hears_each_of_its_channels(transport: Transport) {
    let nginx = Nginx::start(PUBSUB);
    let mut subscriber = nginx.subscribe(transport, "a,b,c");
    for id in ["a", "b", "c"] {
        nginx.wait_for_subscribers(format!("/pub?id={id}"), 1);
    }
    nginx.publish("/pub?id=d", "not subscribed");
    for id in ["c", "a", "b", "a"] {
        nginx.publish(format!("/pub?id={id}"), id);
        subscriber.expect([id]);
    }
}

fn resumes_from_a_multiplexed_id(transport: Transport) {
    let nginx = Nginx::start(PUBSUB);
    nginx.publish("/pub?id=a", "one");
    nginx.publish("/pub?id=b", "two");
    let id = nginx.subscribe(transport, "a,b").expect(["one", "two"]).id;
    let resuming = transport.of("a,b").header("Last-Event-ID", id.unwrap());

    nginx.publish("/pub?id=a", "three");
    let mut subscriber = nginx.subscribe_at(transport, resuming);
    subscriber.expect(["three"]);
    nginx.publish("/pub?id=b", "four");
    subscriber.expect(["four"]);
}

fn ends_when_any_channel_is_deleted(transport: Transport) {
    let nginx = Nginx::start(PUBSUB);
    let mut subscriber = nginx.subscribe(transport, "a,b");
    nginx.wait_for_subscribers("/pub?id=a", 1);
    nginx.wait_for_subscribers("/pub?id=b", 1);
    nginx.request(Request::delete("/pub?id=b")).expect(200);
    subscriber.expect_end();
}

fn takes_255_channels_and_no_more() {
    let nginx = Nginx::start(PUBSUB);
    nginx.publish("/pub?id=254", "from the last");
    let mut subscriber = nginx.subscribe(Transport::EventSource, &channels(255));
    let id = subscriber.expect(["from the last"]).id.unwrap();
    assert!(id.ends_with(&format!(":{}[0]", "-,".repeat(254))), "{id}");

    let too_many = format!("/sub?id={}", channels(256));
    nginx.request(too_many).expect(403);
}
