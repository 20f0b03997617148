//! One HTTP/2 connection cannot fill the queue for Redis, or follow any number of channels there.

use nchan_t::{METRICS, Request, Signal, Suite, Transport, Via, wait_until};

use super::server::Redis;
use super::{config, start};

pub fn tests(suite: &mut Suite) {
    suite.test(cancelled_publishes_count_until_redis_has_them);
    suite.test(polls_of_ever_new_channels_are_slowed);
    suite.test(a_connection_follows_a_limited_number_of_channels);
}

fn names() -> String {
    Vec::from_iter((0..255).map(|n| format!("{n:x}"))).join(",")
}

/// Together, the publishes are more than the worker queues for all of its clients.
fn cancelled_publishes_count_until_redis_has_them() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()).server(METRICS).workers(1));
    let mut http2 = nginx.http2();
    redis.signal(Signal::STOP);
    for _ in 0..30 {
        let id = http2.begin(&Request::post(format!("/pub?id={}", names()), ""));
        http2.send_data(id, &[b'x'; 16_000], true);
        // Once this is answered, nginx has got to the publish.
        let later = http2.open(&"/status".into());
        http2.read_until(later, |it| it.ended);
        http2.cancel(id);
    }
    assert!(nginx.metrics()["slowed_total{resource=memory}"] > 0.0);
    let mut other = nginx.send(Request::post("/pub?id=other", "hello"));
    redis.signal(Signal::CONT);
    other.read_response().unwrap().expect(202);

    let id = http2.begin(&Request::post("/pub?id=later", ""));
    http2.send_data(id, b"hello", true);
    http2.read_until(id, |it| it.ended);
    assert_eq!(nginx.info("/pub?id=later").unwrap().messages, 1);
}

fn polls_of_ever_new_channels_are_slowed() {
    let redis = Redis::start();
    let settings = "nchan_max_channel_id_length 4096;
        location = /existing {
            nchan_subscriber intervalpoll;
            nchan_channel_id $arg_id;
            nchan_channel_id_split_delimiter ,;
            nchan_subscribe_existing_channels_only on;
        }";
    let upstream = redis.directive() + "nchan_redis_retry_commands off;";
    let nginx = start(config(upstream).server(METRICS).server(settings));
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let mut poll = |target: String, status| {
        let response = connection.exchange(&Request::get(target));
        response.unwrap().expect(status);
    };
    let is_slowed = || nginx.metrics()["slowed_total{resource=memory}"] > 0.0;
    (0..30).for_each(|_| poll(format!("/poll?id={}", names()), 304));
    assert!(!is_slowed(), "the same channels");

    // A busy machine cannot load channels as fast as the rate allows. These are refused at little cost.
    redis.kill();
    let mut round = 0;
    wait_until("the client to be slowed", || {
        for _ in 0..10 {
            round += 1;
            let names = names().replace(',', &format!("-{round},"));
            poll(format!("/existing?id={names}"), 503);
        }
        is_slowed()
    });
}

fn a_connection_follows_a_limited_number_of_channels() {
    let redis = Redis::start();
    let nginx = start(config(redis.directive()).workers(1));
    let (mut http2, request) = (nginx.http2(), Transport::EventSource.of(&names()));
    let is_served = |http2: &mut nchan_t::h2::Http2| {
        let id = http2.open(&request);
        let body = &http2.read_until(id, |it| !it.body.is_empty()).body;
        !body.starts_with(b"this connection has too many channels")
    };
    assert!((0..16).all(|_| is_served(&mut http2)));
    assert!(!is_served(&mut http2));
    assert!(is_served(&mut nginx.http2()));
    http2.cancel(1);
    wait_until("the first stream's channels to be free", || {
        is_served(&mut http2)
    });
}
