//! What a command has to pass, and how it is refused.

use nchan_t::websocket::BINARY;
use nchan_t::{Backend, Config, Frame, PUBSUB, Reply, Request, Suite, letters};
use serde_json::json;

use super::config;

pub fn tests(suite: &mut Suite) {
    suite.test(a_bad_command_leaves_the_socket_open);
    suite.test(a_location_takes_only_the_commands_that_it_names);
    suite.test(the_configuration_decides_what_a_name_means);
    suite.test(each_of_many_publishes_in_one_read_is_judged_by_its_own_name);
    suite.test(many_names_for_one_channel_each_get_their_own_envelope);
    suite.test(a_socket_has_at_most_255_channels);
    suite.test(limits_apply_to_each_command);
    suite.test(the_authorize_hook_judges_each_command);
    suite.test(the_upstream_hook_vets_each_publish);
    suite.test(each_subscription_is_announced_and_ends_once);
    suite.test(a_client_may_vanish_while_its_command_waits);
    suite.test(another_site_cannot_command_with_a_cookie);
}

/// The location `/app/`, which describes the command in `X-Nchan`.
fn application(backend: &Backend) -> String {
    let variables =
        "$nchan_command_channel|$nchan_channel_id|$nchan_subscriber_type|$nchan_publisher_type";
    format!(
        "location /app/ {{ {} proxy_set_header X-Nchan {variables}; }}",
        backend.proxy_pass()
    )
}

fn described(backend: &Backend, path: &str, count: usize) -> Vec<String> {
    let calls = backend.wait_for_calls(path, count);
    let variables = calls
        .iter()
        .map(|call| call.headers.get("X-Nchan").unwrap().into());
    variables.collect()
}

fn a_bad_command_leaves_the_socket_open() {
    let nginx = config("").start();
    let mut client = nginx.commander("/socket");
    client.subscribe("a");
    for frame in [
        Frame::text(""),
        Frame::text("{\"ref\":"),
        Frame::new(BINARY, b"\xff"),
    ] {
        client.socket.send(frame);
        let reason = "a command must be a JSON object";
        assert_eq!(
            client.receive(),
            json!({"type": "error", "status": 400, "reason": reason})
        );
    }
    client.expect_refusal("dance", "a", 400);
    client.expect_refusal("subscribe", "", 400);
    client.expect_refusal("subscribe", "b\r\nX-Admin: 1", 400);
    client.expect_refusal("subscribe", &letters(1025), 403);
    client.expect_refusal("publish", &letters(1020), 403);
    client.expect_refusal("subscribe", "a", 409);
    client.expect_refusal("unsubscribe", "b", 404);
    client.publish("a", "still here");
    client.expect("a", "still here");
}

fn a_location_takes_only_the_commands_that_it_names() {
    let nginx = Config::new(
        "nchan_channel_id $nchan_command_channel;
         location = /listen { nchan_websocket_commands; }
         location = /speak { nchan_websocket_commands Publish; }
         location = /plain { nchan_subscriber; }",
    )
    .start();
    let (mut listener, mut speaker) = (nginx.commander("/listen"), nginx.commander("/speak"));
    listener.subscribe("a");
    listener.expect_refusal("publish", "a", 403);
    speaker.expect_refusal("subscribe", "a", 403);
    speaker.publish("a", "hello");
    listener.expect("a", "hello");

    nginx.request(Request::get("/listen").upgrade()).expect(403);
    nginx.request(Request::post("/speak", "no")).expect(403);
    let plain = nginx.websocket(Request::get("/plain").commands());
    assert_eq!(plain.handshake.header("Sec-WebSocket-Protocol"), None);
}

fn the_configuration_decides_what_a_name_means() {
    let nginx = Config::new(PUBSUB)
        .http(
            "map $nchan_command_channel $id { inbox user.$arg_user; news news; both news,sport; }",
        )
        .server(
            "location = /socket {
                nchan_websocket_commands subscribe publish;
                nchan_channel_id $id;
                nchan_channel_id_split_delimiter ,;
            }",
        )
        .start();
    let mut client = nginx.commander("/socket?user=ada");
    client.subscribe("inbox");
    client.subscribe("news");
    client.expect_refusal("subscribe", "user.bob", 403);
    client.expect_refusal("subscribe", "both", 400);
    nginx.publish("/pub?id=user.ada", "private");
    client.expect("inbox", "private");
    // From another socket, since a message may overtake the `ok` of its own publish.
    nginx.commander("/socket").publish("both", "twice");
    client.expect("news", "twice");
    assert_eq!(nginx.request("/poll?id=sport").text(), "twice");
}

fn each_of_many_publishes_in_one_read_is_judged_by_its_own_name() {
    let nginx = Config::new(PUBSUB)
        .http(r"map $nchan_command_channel $id { ~^open\.(.+) room.$1; }")
        .server("location = /socket { nchan_websocket_commands publish; nchan_channel_id $id; }")
        .start();
    let mut client = nginx.commander("/socket");
    let name = |n: usize| ["open.a", "shut", "open.b"][n % 3];
    let command = |n| json!({"type": "publish", "channel": name(n), "data": n, "ref": n});
    let frames = (0..600).flat_map(|n| Frame::text(command(n).to_string()).to_bytes());
    client.socket.send_bytes(&frames.collect::<Vec<_>>());
    for n in 0..600 {
        let answer = client.receive();
        assert_eq!(answer["ref"], n);
        assert_eq!(answer["status"] == 403, name(n) == "shut", "{answer}");
    }
    // Each buffer has the last ten.
    assert_eq!(nginx.request("/poll?id=room.a").text(), "570");
    assert_eq!(nginx.request("/poll?id=room.b").text(), "572");
}

fn many_names_for_one_channel_each_get_their_own_envelope() {
    let nginx = config("nchan_subscriber_channel_id all;").start();
    let mut client = nginx.commander("/socket");
    let names: Vec<_> = (0..20).map(|number| format!("\"{number}\\")).collect();
    names.iter().for_each(|name| _ = client.subscribe(name));
    client.unsubscribe(&names[0]);
    nginx.publish("/pub?id=all", "hello");
    names[1..]
        .iter()
        .for_each(|name| _ = client.expect(name, "hello"));
}

fn a_socket_has_at_most_255_channels() {
    let nginx = config("").start();
    let mut client = nginx.commander("/socket");
    (0..255).for_each(|number| _ = client.subscribe(&number.to_string()));
    assert!(
        client
            .expect_refusal("subscribe", "more", 403)
            .contains("255")
    );
    client.unsubscribe("100");
    client.subscribe("more");
    for name in ["0", "254", "more"] {
        client.publish(name, "hello");
        client.expect(name, "hello");
    }
}

fn limits_apply_to_each_command() {
    let nginx = config(
        "nchan_channel_group_accounting on;
         nchan_group_max_messages 2;
         nchan_max_channel_subscribers 1;
         nchan_subscribe_existing_channels_only on;
         client_max_body_size 1k;",
    )
    .start();
    let (mut first, mut second) = (nginx.commander("/socket"), nginx.commander("/socket"));
    first.expect_refusal("subscribe", "a", 403);
    second.publish("a", "1");
    first.subscribe("a");
    second.expect_refusal("subscribe", "a", 403);
    second.publish("a", "2");
    assert!(
        second
            .expect_refusal("publish", "b", 403)
            .contains("Group limit")
    );
    second.send(json!({"type": "publish", "channel": "a", "data": letters(1024)}));
    second.socket.expect_close(1009);
}

fn the_authorize_hook_judges_each_command() {
    let backend = Backend::start(|call| {
        let name = call.headers.get("X-Nchan").unwrap().split('|').next();
        let is_known = call.headers.get("Cookie") == Some("user=ada") && call.query == "v=1";
        Reply::new(
            if is_known {
                name.unwrap().parse().unwrap()
            } else {
                500
            },
            "",
        )
    });
    let config = config("nchan_authorize_request /app/authorize;");
    let nginx = config.server(application(&backend)).start();
    let mut client = nginx.commander(Request::get("/socket?v=1").header("Cookie", "user=ada"));
    client.expect_refusal("subscribe", "401", 401);
    client.expect_refusal("publish", "401", 403);
    client.subscribe("204");
    client.publish("204", "hello");
    client.expect("204", "hello");
    assert_eq!(
        nginx.info("/pub?id=room.401").map(|info| info.messages),
        None
    );
    assert_eq!(
        described(&backend, "/app/authorize", 4),
        [
            "401|room.401|websocket|",
            "401|room.401||websocket",
            "204|room.204|websocket|",
            "204|room.204||websocket"
        ]
    );
}

fn the_upstream_hook_vets_each_publish() {
    let backend = Backend::start(|call| match &call.body[..] {
        b"spam" => Reply::new(204, ""),
        b"darn" => Reply::new(200, "d**n"),
        b"refused" => Reply::new(400, ""),
        _ => Reply::new(304, ""),
    });
    let config = config("nchan_publisher_upstream_request /app/review;");
    let nginx = config.server(application(&backend)).start();
    let mut client = nginx.commander("/socket");
    ["spam", "darn", "fine"]
        .iter()
        .for_each(|data| client.publish("a", data));
    client.expect_refusal("publish", "a", 403);
    client.subscribe("a");
    client.expect("a", "d**n");
    client.expect("a", "fine");
}

fn each_subscription_is_announced_and_ends_once() {
    let backend = Backend::start(|_| Reply::new(200, ""));
    let nginx = config(
        "nchan_subscribe_request /app/joined;
         nchan_unsubscribe_request /app/left;
         nchan_channel_events_channel_id events;",
    )
    .server(application(&backend))
    .server("location = /events { nchan_subscriber; nchan_channel_group meta; nchan_channel_id events; }")
    .start();
    let mut events = nginx.websocket("/events");
    let mut expect_event = |event| assert_eq!(events.receive_text(), event);
    let mut client = nginx.commander("/socket");
    let names = ["a", "b", "c", "d"];
    for name in names {
        client.subscribe(name);
        expect_event(format!("subscriber_enqueue room.{name}"));
    }
    client.publish("e", "hello");
    expect_event("channel_publish room.e".into());
    client.unsubscribe("a");
    nginx.request(Request::delete("/pub?id=room.b")).expect(200);
    client.expect_notice("deleted", "b");
    client.socket.connection.reset();
    for name in names {
        expect_event(format!("subscriber_dequeue room.{name}"));
    }
    drop(events);
    nginx.stop();
    for path in ["/app/joined", "/app/left"] {
        let mut calls = described(&backend, path, 4);
        calls.sort();
        assert_eq!(
            calls,
            names.map(|name| format!("{name}|room.{name}|websocket|"))
        );
    }
}

fn a_client_may_vanish_while_its_command_waits() {
    let backend = Backend::start(|_| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        Reply::new(200, "")
    });
    let config = config("nchan_authorize_request /app/authorize;");
    let nginx = config.server(application(&backend)).start();
    let mut client = nginx.commander("/socket");
    client.subscribe("a");
    for (kind, name) in [("subscribe", "b"), ("unsubscribe", "a")] {
        client.send(json!({"type": kind, "channel": name}));
    }
    client.socket.connection.reset();
    // A failed write is what tells nginx.
    nginx.publish("/pub?id=room.a", "hello");
    nginx.wait_for_subscribers("/pub?id=room.a", 0);
    nginx.commander("/socket").publish("b", "hello");
    nginx.wait_for_subscribers("/pub?id=room.b", 0);
}

fn another_site_cannot_command_with_a_cookie() {
    let config = config("nchan_authorize_request /allow;");
    let nginx = config.server("location = /allow { return 204; }").start();
    let request = Request::get("/socket")
        .commands()
        .header("Cookie", "user=ada");
    nginx
        .request(request.header("Origin", "https://example.com"))
        .expect(403);
}
