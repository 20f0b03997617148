//! WebSockets: publishing, control frames and compression.

use nchan_t::websocket::{BINARY, CLOSE, PING, PONG, RSV1, TEXT};
use nchan_t::{Config, Frame, Info, Nginx, PUBSUB, Request, Suite, Transport, letters};

pub fn tests(suite: &mut Suite) {
    suite.test(the_content_type_chooses_text_or_binary);
    suite.test(the_meta_subprotocol_sends_the_id_and_type_first);
    suite.test(a_publisher_is_answered_with_channel_info);
    suite.test(a_pubsub_client_gets_its_own_message_and_no_answer);
    suite.test(frames_sent_together_are_published_in_order);
    suite.test(a_subscriber_may_not_publish);
    suite.test(text_that_is_not_utf8_is_refused);
    suite.test(a_heartbeat_is_answered_and_not_published);
    suite.test(a_ping_is_answered_and_a_stray_pong_ignored);
    suite.test(a_client_that_ignores_pings_is_dropped);
    suite.test(a_close_is_echoed);
    suite.test(a_deflate_offer_is_answered_with_what_it_named);
    suite.test(only_those_who_offered_deflate_get_compressed_messages);
    suite.test(a_compressed_message_is_published_inflated);
}

/// [`PUBSUB`], and `/both` for WebSockets that publish and subscribe.
pub fn config() -> Config {
    Config::new(PUBSUB).server("location = /both { nchan_pubsub; nchan_channel_id $arg_id; }")
}

pub fn offering(extensions: &str, target: &str) -> Request {
    Request::get(target).header("Sec-WebSocket-Extensions", extensions)
}

fn typed(content_type: &str) -> Request {
    Request::get("/pub?id=a").header("Content-Type", content_type)
}

fn the_content_type_chooses_text_or_binary() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket("/sub?id=a");
    nginx.publish(typed("application/json"), "{}");
    nginx.publish(typed("application/octet-stream"), [0, 255]);
    nginx.publish("/pub?id=a", "");
    assert_eq!(socket.receive(), Frame::text("{}"));
    assert_eq!(socket.receive(), Frame::new(BINARY, [0, 255]));
    assert_eq!(socket.receive(), Frame::text(""));
}

fn the_meta_subprotocol_sends_the_id_and_type_first() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket(Transport::WebSocket.of("a"));
    let chosen = socket.handshake.header("Sec-WebSocket-Protocol");
    assert_eq!(chosen, Some("ws+meta.nchan"));
    let id = nginx.publish(typed("text/x"), "hello").last_message_id;
    let expected = format!("id: {id}\ncontent-type: text/x\n\nhello");
    assert_eq!(socket.receive_text(), expected);
}

fn a_publisher_is_answered_with_channel_info() {
    let nginx = Nginx::start(PUBSUB);
    let mut subscriber = nginx.subscribe(Transport::Multipart, "a");
    nginx.wait_for_subscribers("/pub?id=a", 1);
    let mut socket = nginx.websocket(typed("text/x").header("Accept", "text/json"));
    for (opcode, content_type) in [(TEXT, "text/x"), (BINARY, "application/octet-stream")] {
        socket.send(Frame::new(opcode, "hello"));
        let info = Info::from_json(socket.receive_text().as_bytes());
        let message = subscriber.expect(["hello"]);
        assert_eq!(info.subscribers, 1);
        assert_eq!(message.id, Some(info.last_message_id));
        assert_eq!(message.content_type.unwrap(), content_type);
    }
}

fn a_pubsub_client_gets_its_own_message_and_no_answer() {
    let nginx = config().start();
    let mut socket = nginx.websocket("/both?id=a");
    for text in [letters(3), letters(70_000), letters(200)] {
        socket.send(Frame::text(&text));
        assert_eq!(socket.receive_text(), text);
    }
}

fn frames_sent_together_are_published_in_order() {
    let nginx = config().start();
    let mut socket = nginx.websocket("/both?id=a");
    nginx.wait_for_subscribers("/pub?id=a", 1);
    let frames: Vec<_> = (0..300).map(|n| Frame::text(n.to_string())).collect();
    socket.send_bytes(&frames.iter().flat_map(Frame::to_bytes).collect::<Vec<_>>());
    for frame in frames {
        assert_eq!(socket.receive(), frame);
    }
}

fn a_subscriber_may_not_publish() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket("/sub?id=a");
    socket.send(Frame::text("hello"));
    socket.expect_close(1008);
    nginx.request("/poll?id=a").expect(304);
}

fn text_that_is_not_utf8_is_refused() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket("/pub?id=a");
    socket.send(Frame::text([b'a', 0xff]));
    socket.expect_close(1007);
    nginx.request("/poll?id=a").expect(304);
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

fn a_deflate_offer_is_answered_with_what_it_named() {
    let window = "nchan_permessage_deflate_compression_window 11;";
    let nginx = config().http(window).start();
    for (offered, answered) in [
        ("", ""),
        ("; client_max_window_bits", ""),
        ("; client_max_window_bits=12", "; client_max_window_bits=12"),
        ("; server_max_window_bits=15", "; server_max_window_bits=11"),
        (
            "; client_no_context_takeover; server_no_context_takeover",
            "; server_no_context_takeover; client_no_context_takeover",
        ),
    ] {
        let offer = format!("permessage-deflate{offered}");
        let socket = nginx.websocket(offering(&offer, "/sub?id=a"));
        let answer = socket.handshake.header("Sec-WebSocket-Extensions");
        assert_eq!(answer, Some(&*format!("permessage-deflate{answered}")));
    }
}

fn only_those_who_offered_deflate_get_compressed_messages() {
    let deflating = "location = /deflate {
        nchan_publisher; nchan_channel_id a; nchan_deflate_message_for_websocket on; }";
    let nginx = config().server(deflating).start();
    let offer = offering("permessage-deflate", "/sub?id=a");
    let mut plain = nginx.websocket("/sub?id=a");
    let mut compressed = nginx.websocket(&offer);
    let mut with_meta = nginx.subscribe_at(Transport::WebSocket, &offer);

    // The second is large enough for nginx to put it in a file.
    for text in ["again ".repeat(100), "again ".repeat(50_000)] {
        let id = nginx.publish("/deflate", &text).last_message_id;
        assert_eq!(plain.receive(), Frame::text(&text));
        let frame = compressed.receive();
        assert_eq!(frame.reserved, RSV1);
        assert!(frame.payload.len() < text.len() / 10);
        assert_eq!(frame.inflated().unwrap(), Frame::text(&text));
        assert_eq!(with_meta.expect([text]).id, Some(id));
    }

    nginx.publish("/pub?id=a", "published elsewhere");
    assert_eq!(compressed.receive(), Frame::text("published elsewhere"));
}

fn a_compressed_message_is_published_inflated() {
    let nginx = Nginx::start(PUBSUB);
    let mut socket = nginx.websocket(offering("permessage-deflate", "/pub?id=a"));
    socket.send(Frame::text(letters(5000)).deflated());
    assert_eq!(nginx.request("/sub?id=a").text(), letters(5000));
}
