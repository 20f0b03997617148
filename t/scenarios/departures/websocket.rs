//! RFC 6455 and RFC 7692 in full, and limits on what a client sends.

use std::io::Write;
use std::time::{Duration, Instant};

use nchan_t::websocket::{BINARY, CONTINUATION, PING, PONG, RSV1};
use nchan_t::{Config, Frame, Nginx, PUBSUB, Request, Suite, Transport, Via, letters};

use crate::websocket::{config, offering};

pub fn tests(suite: &mut Suite) {
    suite.test(fragments_are_joined_around_control_frames);
    suite.each([Via::Tcp, Via::Tls], a_frame_may_be_split_at_any_byte);
    suite.test(frames_may_follow_the_handshake_at_once);
    suite.test(a_protocol_error_gets_one_close_and_publishes_nothing);
    suite.test(a_frame_over_the_limit_is_refused_by_its_header);
    suite.test(fragments_count_towards_one_limit);
    suite.test(inflating_stops_at_the_limit);
    suite.test(close_reasons_are_whole);
    suite.test(the_meta_subprotocol_is_found_anywhere_in_the_list);
    suite.test(a_deflate_offer_that_cannot_be_met_is_declined);
    suite.test(a_body_that_is_not_utf8_is_sent_as_binary);
    suite.test(a_subscriber_s_heartbeat_is_answered);
    suite.test(a_publish_over_a_group_limit_closes_the_socket);
    suite.test(publishing_restarts_the_idle_timeout);
    suite.test(data_that_does_not_inflate_is_refused);
}

fn fragments_are_joined_around_control_frames() {
    let nginx = config().start();
    let mut socket = nginx.websocket("/both?id=a");
    // The first cut falls inside a character.
    let text = "é and the rest";
    socket.send(Frame::text(&text.as_bytes()[..1]).unfinished());
    socket.send(Frame::new(PING, "between"));
    socket.send(Frame::new(CONTINUATION, &text.as_bytes()[1..6]).unfinished());
    socket.send(Frame::new(CONTINUATION, &text[6..]));
    assert_eq!(socket.receive(), Frame::new(PONG, "between"));
    assert_eq!(socket.receive_text(), text);
}

fn a_frame_may_be_split_at_any_byte(via: Via) {
    let nginx = config().workers(1).start();
    let mut socket = nginx.websocket(Request::get("/both?id=a").via(via));
    let mut other = nginx.connect(Via::Tcp).unwrap();
    let frames = [Frame::new(PING, "ping"), Frame::text(letters(130))];
    for byte in frames.iter().flat_map(Frame::to_bytes) {
        socket.send_bytes(&[byte]);
        // The one worker has been through its event loop, and read the byte, when it answers.
        other.exchange(&"/pub?id=a".into()).unwrap();
    }
    assert_eq!(socket.receive(), Frame::new(PONG, "ping"));
    assert_eq!(socket.receive(), frames[1]);
}

fn frames_may_follow_the_handshake_at_once() {
    let nginx = config().start();
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let handshake = Request::get("/both?id=a").upgrade().to_bytes();
    let eager = [handshake, Frame::text("early").to_bytes()].concat();
    connection.write_all(&eager).unwrap();
    connection.read_head().unwrap().expect(101);
    assert_eq!(Frame::read(&mut connection).unwrap(), Frame::text("early"));
}

fn a_protocol_error_gets_one_close_and_publishes_nothing() {
    let nginx = Nginx::start(PUBSUB);
    let text = || Frame::text("x");
    for bytes in [
        [text().header(1, false), b"x".into()].concat(),
        text().reserved(1).to_bytes(),
        text().deflated().to_bytes(),
        Frame::new(3, "").to_bytes(),
        Frame::new(PING, letters(126)).to_bytes(),
        Frame::new(PING, "").unfinished().to_bytes(),
        Frame::new(CONTINUATION, "x").to_bytes(),
        [text().unfinished().to_bytes(), text().to_bytes()].concat(),
        Frame::close(1005, "").to_bytes(),
    ] {
        let mut socket = nginx.websocket("/pub?id=a");
        socket.send_bytes(&bytes);
        socket.expect_close(1002);
    }
    nginx.request("/poll?id=a").expect(304);
}

fn a_frame_over_the_limit_is_refused_by_its_header() {
    let nginx = config().server("client_max_body_size 1000;").start();
    for length in [1001, 200 << 20, u64::MAX >> 1] {
        let mut socket = nginx.websocket("/both?id=a");
        socket.send_bytes(&[Frame::text("").header(length, true), vec![0; 4]].concat());
        socket.expect_close(1009);
    }
    let mut socket = nginx.websocket("/both?id=a");
    socket.send(Frame::text(letters(1000)));
    assert_eq!(socket.receive_text(), letters(1000));
}

fn fragments_count_towards_one_limit() {
    let nginx = config().server("client_max_body_size 1000;").start();
    let mut socket = nginx.websocket("/both?id=a");
    socket.send(Frame::text(letters(600)).unfinished());
    socket.send(Frame::new(CONTINUATION, letters(401)));
    socket.expect_close(1009);
    nginx.request("/poll?id=a").expect(304);
}

fn inflating_stops_at_the_limit() {
    let nginx = config().server("client_max_body_size 512k;").start();
    let mut socket = nginx.websocket(offering("permessage-deflate", "/both?id=a"));
    let at_the_limit = "a".repeat(512 << 10);
    socket.send(Frame::text(&at_the_limit).deflated());
    assert!(socket.receive_text() == at_the_limit);
    socket.send(Frame::text(at_the_limit + "a").deflated());
    socket.expect_close(1009);
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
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

fn the_meta_subprotocol_is_found_anywhere_in_the_list() {
    let nginx = Nginx::start(PUBSUB);
    for (offer, answer) in [
        ("chat, ws+meta.nchan", Some("ws+meta.nchan")),
        ("chat", None),
    ] {
        let request = Request::get("/sub?id=a").header("Sec-WebSocket-Protocol", offer);
        let handshake = nginx.websocket(request).handshake;
        assert_eq!(handshake.header("Sec-WebSocket-Protocol"), answer);
    }
}

fn a_deflate_offer_that_cannot_be_met_is_declined() {
    let config = config().server("nchan_deflate_message_for_websocket on;");
    let nginx = config.start();
    nginx.publish("/pub?id=a", letters(2000));
    for bits in [8, 9] {
        let offer = format!("permessage-deflate; server_max_window_bits={bits}");
        let mut socket = nginx.websocket(offering(&offer, "/sub?id=a"));
        assert_eq!(socket.handshake.header("Sec-WebSocket-Extensions"), None);
        assert_eq!(socket.receive(), Frame::text(letters(2000)));
    }
}

fn a_body_that_is_not_utf8_is_sent_as_binary() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket("/sub?id=a");
    let mut with_meta = nginx.websocket(Transport::WebSocket.of("a"));
    // The second is large enough for nginx to put it in a file.
    for length in [3, 100_000] {
        let body = [letters(length).as_bytes(), &[0xff]].concat();
        nginx.publish("/pub?id=a", &body);
        assert!(socket.receive() == Frame::new(BINARY, body));
        assert_eq!(with_meta.receive().opcode, BINARY);
    }
}

fn a_subscriber_s_heartbeat_is_answered() {
    let heartbeat = "nchan_websocket_client_heartbeat knock here;";
    let nginx = config().server(heartbeat).start();
    let mut socket = nginx.websocket("/sub?id=a");
    socket.send(Frame::text("knock"));
    assert_eq!(socket.receive_text(), "here");
}

fn a_publish_over_a_group_limit_closes_the_socket() {
    let nginx = Config::pubsub_with("nchan_group_max_messages 1;")
        .server("nchan_channel_group g; nchan_channel_group_accounting on;")
        .start();
    nginx.publish("/pub?id=a", "one");
    let mut socket = nginx.websocket("/pub?id=a");
    socket.send(Frame::text("two"));
    assert_eq!(socket.expect_close(1008), "403 Forbidden");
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

fn data_that_does_not_inflate_is_refused() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket(offering("permessage-deflate", "/pub?id=a"));
    socket.send(Frame::new(BINARY, [0xff; 8]).reserved(RSV1));
    socket.expect_close(1007);
    nginx.request("/poll?id=a").expect(304);
}
