//! Pings, heartbeats, timeouts and closing.

use std::time::{Duration, Instant};

use nchan_t::websocket::{CLOSE, PING, PONG, TEXT};
use nchan_t::{Frame, Nginx, PUBSUB, Request, Suite};

use super::config;

pub fn tests(suite: &mut Suite) {
    suite.test(a_heartbeat_is_answered_and_not_published);
    suite.test(a_ping_is_answered_and_a_stray_pong_ignored);
    suite.test(a_client_that_ignores_pings_is_dropped);
    suite.test(a_close_is_echoed);

    let suite = &mut suite.rs_only();
    suite.test(close_reasons_are_whole);
    suite.test(a_subscriber_s_heartbeat_is_answered);
    suite.test(the_frames_of_one_read_are_handled_in_order_up_to_a_fault);
    suite.test(publishing_restarts_the_idle_timeout);
}

fn a_heartbeat_is_answered_and_not_published() {
    let heartbeat = "nchan_websocket_client_heartbeat knock here;";
    let nginx = config().server(heartbeat).start();
    let mut socket = nginx.websocket("/both?id=a");
    socket.send(Frame::text("knock"));
    assert_eq!(socket.receive_text(), "here");
    socket.send(Frame::text("knock knock"));
    assert_eq!(socket.receive_text(), "knock knock");
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
}

fn the_frames_of_one_read_are_handled_in_order_up_to_a_fault() {
    let nginx = Nginx::start(
        "location = /pub {
            nchan_publisher; nchan_channel_id a; nchan_message_buffer_length 100;
            nchan_websocket_client_heartbeat knock here; client_body_buffer_size 1k;
        }
        location = /sub { nchan_subscriber; nchan_channel_id a; }",
    );
    let [mut subscriber, mut publisher] = ["/sub", "/pub"].map(|it| nginx.websocket(it));
    let frames = (0..60).map(|number| match number {
        5 | 6 | 40 => Frame::text("knock"),
        9 => Frame::new(PING, "payload"),
        // It goes to a file.
        20 => Frame::text("é".repeat(1000)),
        _ => Frame::text(number.to_string()),
    });
    let last = [Frame::new(TEXT, b"\xff"), Frame::text("too late")];
    let wire = frames.clone().chain(last).flat_map(|it| it.to_bytes());
    publisher.send_bytes(&wire.collect::<Vec<_>>());
    let mut stored = 0;
    for frame in frames {
        if frame.opcode == PING {
            assert_eq!(publisher.receive(), Frame::new(PONG, "payload"));
        } else if frame == Frame::text("knock") {
            assert_eq!(publisher.receive_text(), "here");
        } else {
            stored += 1;
            let answer = publisher.receive_text();
            assert!(answer.starts_with(&format!("queued messages: {stored}\r\n")));
            assert_eq!(subscriber.receive(), frame);
        }
    }
    publisher.expect_close(1007);
    assert_eq!(nginx.info("/pub").unwrap().messages, stored);
}

fn a_ping_is_answered_and_a_stray_pong_ignored() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket("/sub?id=a");
    socket.send(Frame::new(PONG, "stray"));
    socket.send(Frame::new(PING, "payload"));
    assert_eq!(socket.receive(), Frame::new(PONG, "payload"));
}

fn a_client_that_ignores_pings_is_dropped() {
    let nginx = config().server("nchan_websocket_ping_interval 2s;").start();
    let mut socket = nginx.websocket("/sub?id=a");
    assert_eq!(socket.receive(), Frame::new(PING, ""));
    socket.send(Frame::new(PONG, ""));
    assert_eq!(socket.receive(), Frame::new(PING, ""));
    nginx.wait_for_subscribers("/pub?id=a", 0);
}

fn a_close_is_echoed() {
    let nginx = Nginx::start(PUBSUB);
    for frame in [Frame::close(3000, "bye"), Frame::new(CLOSE, "")] {
        let mut socket = nginx.websocket("/sub?id=a");
        socket.send(frame.clone());
        assert_eq!(socket.receive(), frame);
        socket.connection.expect_closed();
    }
}

fn close_reasons_are_whole() {
    let brief =
        "location = /brief { nchan_subscriber; nchan_channel_id b; nchan_subscriber_timeout 1s; }";
    let nginx = config().server(brief).start();
    let [mut idle, mut deleted] = ["/brief", "/sub?id=a"].map(|target| nginx.websocket(target));
    nginx.request(Request::delete("/pub?id=a")).expect(200);
    assert_eq!(deleted.expect_close(1001), "410 Gone");
    assert_eq!(idle.expect_close(1000), "408 Request Timeout");
}

fn a_subscriber_s_heartbeat_is_answered() {
    let heartbeat = "nchan_websocket_client_heartbeat knock here;";
    let nginx = config().server(heartbeat).start();
    let mut socket = nginx.websocket("/sub?id=a");
    socket.send(Frame::text("knock"));
    assert_eq!(socket.receive_text(), "here");
}

fn publishing_restarts_the_idle_timeout() {
    let nginx = config().server("nchan_subscriber_timeout 2s;").start();
    let mut socket = nginx.websocket("/pub?id=a");
    let start = Instant::now();
    while start.elapsed() < Duration::from_secs(3) {
        socket.send(Frame::text("busy"));
        socket.receive_text();
        // Sets the pace of a busy client; nothing is being waited for.
        std::thread::sleep(Duration::from_millis(50));
    }
    socket.expect_close(1000);
}
