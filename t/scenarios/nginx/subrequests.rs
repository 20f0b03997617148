//! Features of nginx that make subrequests of a subscriber's request, or take it over at its end.

use std::io::{Read, Write};
use std::net::Shutdown;

use nchan_t::{Config, Nginx, PUBSUB, Request, Signal, Suite, Transport, Via, signal, wait_until};

use crate::delivery::late_bodies::TRANSPORTS;
use crate::hooks::hesitant;

pub fn tests(suite: &mut Suite) {
    suite.test(a_mirror_does_not_stop_pings);
    suite.each(Transport::ALL, a_mirror_does_not_stop_the_timeout);
    suite.each(["GET", "POST"], a_mirror_does_not_stop_the_wait_for_a_body);
    suite.each(TRANSPORTS, post_action_gets_a_subscriber_that_has_left);
    suite.each([Via::Tcp, Via::Http2], add_before_body_precedes_a_stream);
    suite.test(a_refused_post_has_its_post_action_only_after_its_body);
    suite.test(a_faulty_body_ends_its_request_without_a_post_action);
    suite.test(add_before_body_does_not_repeat_the_head);
}

/// A mirror that is passed to another server, and so ends after the stream has begun.
pub const MIRROR: &str = "
    mirror /mirror;
    location = /mirror { proxy_pass http://127.0.0.1:$TEST_NGINX_SERVER_PORT/copy; }
    location = /copy { return 204; }";

fn a_mirror_does_not_stop_pings() {
    let nginx = Nginx::pubsub(format!("{MIRROR} nchan_eventsource_ping_interval 1;"));
    let mut connection = nginx.send(Transport::EventSource.of("a"));
    connection.read_head().unwrap().expect(200);
    for _ in 0..2 {
        assert!(connection.read_through(b"event: ping").unwrap().is_some());
    }
}

fn a_mirror_does_not_stop_the_timeout(transport: Transport) {
    let nginx = Nginx::pubsub(format!("{MIRROR} nchan_subscriber_timeout 1s;"));
    nginx.subscribe(transport, "a").expect_end();
}

fn a_mirror_does_not_stop_the_wait_for_a_body(method: &str) {
    let timeouts = "client_body_timeout 100ms; lingering_timeout 100ms;";
    let nginx = Nginx::pubsub(format!("{MIRROR} mirror_request_body off; {timeouts}"));
    let target = if method == "GET" {
        "/sub?id=a"
    } else {
        "/pub?id=a"
    };
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let head = format!("{method} {target} HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\n");
    connection.write_all(head.as_bytes()).unwrap();
    connection.expect_closed();
}

fn post_action_gets_a_subscriber_that_has_left(transport: Transport) {
    let (backend, release, config) = hesitant(
        "location = /acting { nchan_subscriber; nchan_channel_id a; post_action @left; }
         location @left { rewrite ^ /app/left?hold last; }",
    );
    let nginx = config.start();
    let subscriber = nginx.subscribe_at(transport, "/acting");
    nginx.wait_for_subscribers("/pub?id=a", 1);
    drop(subscriber);
    backend.wait_for_calls("/app/left", 1);
    nginx.wait_for_subscribers("/pub?id=a", 0);
    nginx.publish("/pub?id=a", "for nobody");
    drop(release);
    nginx.stop();
    assert_eq!(backend.calls("/app/left").len(), 1);
}

fn a_faulty_body_ends_its_request_without_a_post_action() {
    let (backend, _release, config) = hesitant(
        "location = /acting { nchan_publisher; nchan_channel_id a; post_action @left; }
         location @left { rewrite ^ /app/left?hold last; }
         location = /connections { stub_status; }",
    );
    let nginx = config.workers(1).start();
    let mut connection = nginx.connect_to(nginx.workers()[0], Via::Tcp);
    let head = "DELETE /acting HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n";
    connection.write_all(head.as_bytes()).unwrap();
    // The worker has been through its event loop when it has answered two others.
    for _ in 0..2 {
        nginx.request("/nothing").expect(404);
    }
    connection.write_all(b"not a chunk\r\n").unwrap();
    connection.expect_closed();
    nginx.wait_for_no_clients("/connections");
    assert!(backend.calls("/app/left").is_empty());
}

fn a_refused_post_has_its_post_action_only_after_its_body() {
    let (backend, release, config) = hesitant(
        "location = /acting { nchan_subscriber; nchan_channel_id a; post_action @left; }
         location @left { rewrite ^ /app/left?hold last; }
         location = /connections { stub_status; }",
    );
    let nginx = config.workers(1).start();
    let refused = || {
        let mut connection = nginx.connect(Via::Tcp).unwrap();
        let start = "POST /acting HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\nab";
        connection.write_all(start.as_bytes()).unwrap();
        connection.read_response().unwrap().expect(403);
        connection
    };
    let mut leaver = refused();
    leaver.socket().shutdown(Shutdown::Write).unwrap();
    leaver.expect_closed();
    nginx.wait_for_no_clients("/connections");
    assert!(backend.calls("/app/left").is_empty());

    let mut finisher = refused();
    finisher.write_all(b"cd").unwrap();
    wait_until("the post_action", || backend.calls("/app/left").len() == 1);
    drop(release);
}

/// Responses that are ready in the same turn of the event loop are written together.
fn add_before_body_does_not_repeat_the_head() {
    let config = Config::new(PUBSUB)
        .server("add_before_body /banner; addition_types text/x-news; root .;")
        .file("banner", "b".repeat(2000));
    let nginx = config.workers(1).start();
    let typed = Request::get("/pub?id=a").header("Content-Type", "text/x-news");
    nginx.publish(typed, "hello");
    let worker = nginx.workers()[0];
    let mut connections = [(); 4].map(|()| nginx.connect_to(worker, Via::Tcp));
    let poll = Request::get("/sub?id=a").header("Connection", "close");
    signal(worker, Signal::STOP);
    for connection in &mut connections {
        connection.write_all(&poll.to_bytes()).unwrap();
    }
    signal(worker, Signal::CONT);
    for mut connection in connections {
        let mut response = String::new();
        connection.read_to_string(&mut response).unwrap();
        assert_eq!(response.matches("HTTP/1.1 200").count(), 1, "{response}");
        assert_eq!(response.matches("hello").count(), 1, "{response}");
    }
}

fn add_before_body_precedes_a_stream(via: Via) {
    let nginx = Nginx::pubsub(
        "add_before_body /banner; addition_types *;
         location = /banner { proxy_pass http://127.0.0.1:$TEST_NGINX_SERVER_PORT/text; }
         location = /text { add_before_body ''; return 200 'banner\\n'; }",
    );
    let request = Transport::RawStream.of("a").via(via);
    let mut subscriber = nginx.subscribe_at(Transport::RawStream, request);
    subscriber.expect(["banner"]);
    nginx
        .request(Request::post("/pub?id=a", "hello"))
        .expect(201);
    subscriber.expect(["hello"]);
}
