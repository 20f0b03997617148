//! A socket's frames: what is refused, and how its channels are ordinary ones.

use nchan_t::{Backend, Config, Frame, Nginx, Reply, Request, Suite, Transport, Via, letters};
use serde_json::{Value, json};

use super::client::{Socket, URL, sign, trigger};
use super::fleet::{Fleet, STORES, app, wait_for_service};
use crate::stores::{Servers, Store};

pub fn tests(suite: &mut Suite) {
    suite.test(a_bad_url_gets_its_close_code);
    suite.test(the_greeting_precedes_the_answer_to_an_early_frame);
    suite.test(bad_frames_get_errors_and_leave_the_rest_alone);
    suite.test(a_signature_holds_for_one_socket_and_channel);
    suite.test(a_users_channel_is_only_for_that_user);
    suite.test(client_events_are_refused_where_they_do_not_belong);
    suite.each(STORES, client_events_do_not_displace_a_cached_event);
    suite.each(
        STORES,
        a_cached_event_is_on_every_server_and_outlasts_a_reload,
    );
    suite.each(STORES, a_delete_ends_a_cached_event_on_every_server);
    suite.each(STORES, its_channels_are_ordinary_ones);
    suite.test(the_example_shares_only_its_public_channels);
    suite.test(unsubscribing_ends_one_channel);
    suite.test(hooks_and_limits_apply_to_each_channel);
    suite.test(silent_and_idle_sockets_get_their_close_codes);
}

fn start(options: &str) -> Nginx {
    Nginx::start(app(options, ""))
}

fn a_bad_url_gets_its_close_code() {
    let nginx = start("");
    let cases = [
        ("/app/nobody?protocol=7", 4001),
        ("/app/key/more?protocol=7", 4005),
        ("/app/key?protocol=seven", 4006),
        ("/app/key?protocol=3", 4007),
        ("/app/key", 4008),
    ];
    for (target, code) in cases {
        let (raw, id) = (nginx.websocket(target), String::new());
        let mut socket = Socket { raw, id };
        socket.expect_error(code);
        socket.raw.expect_close(code);
    }
}

fn the_greeting_precedes_the_answer_to_an_early_frame() {
    let nginx = start("");
    let ping = Frame::text(r#"{"event":"pusher:ping"}"#).to_bytes();
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let opening = [Request::get(URL).upgrade().to_bytes(), ping].concat();
    std::io::Write::write_all(&mut connection, &opening).unwrap();
    assert_eq!(connection.read_head().unwrap().status, 101);
    for event in ["pusher:connection_established", "pusher:pong"] {
        let frame = Frame::read(&mut connection).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&frame.payload).unwrap()["event"],
            event
        );
    }
}

fn bad_frames_get_errors_and_leave_the_rest_alone() {
    let nginx = start("client_events");
    let mut socket = Socket::on(&nginx, "a");
    let nested = format!(
        r#"{{"event":"pusher:subscribe","data":{}}}"#,
        "[".repeat(100_000)
    );
    let frames = [
        "",
        "hello",
        "[]",
        r#"{"event":1}"#,
        r#"{"event":"pusher:nonsense"}"#,
        r#"{"event":"pusher:subscribe"}"#,
        r#"{"event":"pusher:subscribe","data":{"channel":7}}"#,
        r#"{"event":"pusher:signin","data":{}}"#,
        r#"{"event":"client-event","data":{}}"#,
        &nested,
    ];
    for frame in frames {
        socket.raw.send(Frame::text(frame));
        socket.expect_error(Value::Null);
    }
    for name in ["", "a b", "a/b", "private-cache-a#clients", &letters(201)] {
        socket.ask(name, None);
        assert!(socket.expect_refusal(400).contains("1 to 200"));
    }
    trigger(&nginx, "a", "still here");
    assert_eq!(socket.expect("event"), "still here");

    socket.raw.send(Frame::text(letters(300_000)));
    socket.raw.expect_close(1009);
}

fn a_signature_holds_for_one_socket_and_channel() {
    let nginx = start("");
    let (mut socket, other) = (Socket::open(&nginx), Socket::open(&nginx));
    let signature = |id: &str, channel: &str| sign(&format!("{id}:{channel}"));
    let right = signature(&socket.id, "private-a");
    for auth in [
        String::new(),
        "key:".into(),
        format!("key:{}", &right[..32]),
        format!("other-key:{right}"),
        format!("key:{}", signature(&other.id, "private-a")),
        format!("key:{}", signature(&socket.id, "private-b")),
    ] {
        socket.send(
            "pusher:subscribe",
            json!({"channel": "private-a", "auth": auth}),
        );
        socket.expect_refusal(401);
    }
    socket.subscribe("b");
    trigger(&nginx, "private-a", "secret");
    trigger(&nginx, "b", "public");
    assert_eq!(socket.expect("event"), "public");
    nginx.wait_for_metrics(&[("refusals_total{reason=unauthorized}", 6)]);

    // Another app's channel of the same name is another channel.
    let mut stranger = Socket::open_at(&nginx, "/app/other-key?protocol=7");
    stranger.subscribe("b");
    trigger(&nginx, "b", "for the first app");
    assert_eq!(socket.expect("event"), "for the first app");
    stranger.sync();
}

fn a_users_channel_is_only_for_that_user() {
    let nginx = start("");
    let mut socket = Socket::open(&nginx);
    socket.ask("#server-to-user-ann", None);
    socket.expect_refusal(401);
    socket.send(
        "pusher:signin",
        json!({"auth": "key:00", "user_data": r#"{"id":"ann"}"#}),
    );
    socket.expect_error(4009);
    socket.ask_to_sign_in(json!({"id": ""}));
    socket.expect_error(4009);

    socket.ask_to_sign_in(json!({"id": "ann"}));
    assert_eq!(
        socket.expect("pusher:signin_success"),
        json!({"user_data": r#"{"id":"ann"}"#})
    );
    socket.ask_to_sign_in(json!({"id": "bob"}));
    socket.expect_error(4009);
    socket.ask("#server-to-user-bob", None);
    socket.expect_refusal(401);
    socket.subscribe("#server-to-user-ann");
}

fn client_events_are_refused_where_they_do_not_belong() {
    let nginx = start("");
    let mut socket = Socket::on(&nginx, "private-a");
    socket.whisper("private-a", json!(1));
    assert!(socket.expect_error(4301).contains("no client events"));

    let nginx = start("client_events");
    let (mut socket, mut other) = (Socket::on(&nginx, "private-a"), Socket::open(&nginx));
    for channel in ["public", "private-encrypted-a", "private-a", "private-b"] {
        other.subscribe(channel);
    }
    for channel in ["public", "private-encrypted-a"] {
        socket.subscribe(channel);
        socket.whisper(channel, json!(1));
        assert!(
            socket
                .expect_error(4301)
                .contains("only private and presence")
        );
    }
    socket.whisper("private-b", json!(1));
    assert!(socket.expect_error(4301).contains("not subscribed"));
    socket.whisper("private-a", json!(letters(70_000)));
    assert!(socket.expect_error(4301).contains("64 kB"));

    // The frame is built anew, so a client cannot pass as a user.
    let frame = json!({"event": "client-a", "channel": "private-a", "data": {"n": 1}});
    let mut forged = frame.clone();
    forged["user_id"] = json!("admin");
    socket.raw.send(Frame::text(forged.to_string()));
    assert_eq!(other.receive(), frame);
}

fn client_events_do_not_displace_a_cached_event(store: Store) {
    let server = app("client_events", "nchan_message_buffer_length 0;");
    let fleet = Fleet::start(store, |config| config.server(&server));
    let [mut ann, mut bob] = fleet.ends().map(|it| Socket::on(it, "private-cache-a"));
    ann.expect("pusher:cache_miss");
    bob.expect("pusher:cache_miss");
    // Ann's own server may hear her event after the other does.
    let mut cat = Socket::on(fleet.ends()[0], "private-cache-a");
    cat.expect("pusher:cache_miss");
    trigger(&fleet.servers[0], "private-cache-a", "cached");
    assert_eq!(bob.expect("event"), "cached");
    assert_eq!(cat.expect("event"), "cached");
    ann.whisper("private-cache-a", json!([1]));
    let whisper = json!({"event": "client-event", "channel": "private-cache-a", "data": [1]});
    assert_eq!(bob.receive(), whisper);
    assert_eq!(cat.receive(), whisper);

    for nginx in fleet.ends() {
        let mut late = Socket::on(nginx, "private-cache-a");
        assert_eq!(late.expect("event"), "cached");
        late.sync();
    }
}

fn a_cached_event_is_on_every_server_and_outlasts_a_reload(store: Store) {
    let fleet = Fleet::start(store, |config| config.server(app("", "")));
    let [first, last] = fleet.ends();
    for (channel, data) in [("cache-a", "old"), ("cache-a", "a"), ("cache-b", "b")] {
        trigger(first, channel, data);
    }
    assert_eq!(Socket::on(last, "cache-a").expect("event"), "a");
    last.reload();
    wait_for_service(last);
    assert_eq!(Socket::on(last, "cache-b").expect("event"), "b");
}

fn a_delete_ends_a_cached_event_on_every_server(store: Store) {
    let fleet = Fleet::start(store, |config| config.server(app("", "")));
    let [first, last] = fleet.ends();
    for channel in ["cache-a", "cache-b"] {
        trigger(first, channel, "cached");
    }
    first
        .request(Request::delete("/feed?id=cache-a"))
        .expect(200);
    for nginx in [first, last] {
        Socket::on(nginx, "cache-a").expect("pusher:cache_miss");
        assert_eq!(Socket::on(nginx, "cache-b").expect("event"), "cached");
    }
    trigger(first, "cache-a", "anew");
    assert_eq!(Socket::on(first, "cache-a").expect("event"), "anew");
}

fn its_channels_are_ordinary_ones(store: Store) {
    let fleet = Fleet::start(store, |config| config.server(app("", "")));
    let [first, last] = fleet.ends();
    let mut socket = Socket::on(last, "a");
    let follow = || Transport::EventSource.request("/follow?id=a");
    let mut source = last.subscribe_at(Transport::EventSource, follow());

    trigger(first, "a", "one");
    let id = source.receive().id.unwrap();
    trigger(first, "a", "two");
    let resumed = follow().header("Last-Event-ID", id);
    last.subscribe_at(Transport::EventSource, resumed)
        .expect(["two"]);
    assert_eq!(
        [socket.expect("event"), socket.expect("event")],
        ["one", "two"]
    );

    let named = |name| Request::post("/feed?id=a", "{\"n\":1}").header("X-EventSource-Event", name);
    first.request(named("fed"));
    assert_eq!(
        socket.receive(),
        json!({"event": "fed", "channel": "a", "data": "{\"n\":1}"})
    );
    first.request(named("pusher:error"));
    socket.expect("message");
    if let Servers::Postgres(postgres) = &fleet.backend {
        postgres.query("SELECT pg_notify('nchan:1/a', 'from SQL')");
        assert_eq!(socket.expect("message"), "from SQL");
    } else {
        first.publish("/feed?id=a", [0xff, 0]);
        let binary =
            json!({"event": "message", "channel": "a", "data": "/wA=", "encoding": "base64"});
        assert_eq!(socket.receive(), binary);
    }

    first.request(Request::delete("/feed?id=a")).expect(200);
    socket.raw.expect_close(4200);
}

fn the_example_shares_only_its_public_channels() {
    let nginx = Config::example("pusher.conf").start();
    let mut socket = Socket::open_at(&nginx, "/app/demo-key?protocol=7");
    socket.subscribe("news");
    let mut source = nginx.subscribe(Transport::EventSource, "news");
    nginx.request(Request::post("/pub?id=news", "hello").header("X-EventSource-Event", "posted"));
    assert_eq!(socket.expect("posted"), "hello");
    source.expect(["hello"]);
    for channel in ["private-a", "presence-a", "%23server-to-user-a"] {
        nginx
            .request(Transport::EventSource.of(channel))
            .expect(403);
    }
}

fn unsubscribing_ends_one_channel() {
    let nginx = start("client_events");
    let mut socket = Socket::on(&nginx, "private-cache-a");
    socket.expect("pusher:cache_miss");
    for channel in ["b", "c", "c"] {
        socket.subscribe(channel);
    }
    for channel in ["private-cache-a", "b", "never"] {
        socket.send("pusher:unsubscribe", json!({"channel": channel}));
    }
    socket.sync();
    let mut other = Socket::on(&nginx, "private-cache-a");
    other.expect("pusher:cache_miss");
    other.whisper("private-cache-a", json!(1));
    other.sync();
    for channel in ["private-cache-a", "b", "c"] {
        trigger(&nginx, channel, channel);
    }
    assert_eq!(
        socket.receive(),
        json!({"event": "event", "channel": "c", "data": "c"})
    );
    socket.sync();

    for number in 1..255 {
        socket.subscribe(&format!("many-{number}"));
    }
    socket.ask("one-more", None);
    assert!(socket.expect_refusal(403).contains("255"));
    socket.send("pusher:unsubscribe", json!({"channel": "c"}));
    socket.ask("private-cache-a", None);
    socket.expect_refusal(403);
    socket.subscribe("one-more");
}

fn hooks_and_limits_apply_to_each_channel() {
    let application = Backend::start(|call| match call.headers.get("X-Channel") {
        Some("closed") => Reply::new(403, ""),
        _ => Reply::new(200, ""),
    });
    let directives = "nchan_authorize_request /hooks/authorize;
        nchan_unsubscribe_request /hooks/left;
        nchan_channel_group_accounting on;
        nchan_group_max_subscribers 2;";
    let nginx = Nginx::start(format!(
        "{} location /hooks/ {{ internal; {} proxy_set_header X-Channel $nchan_channel_id; }}",
        app("client_events", directives),
        application.proxy_pass(),
    ));
    let mut socket = Socket::on(&nginx, "private-cache-a");
    socket.expect("pusher:cache_miss");
    socket.ask("closed", None);
    socket.expect_refusal(403);
    socket.subscribe("b");
    socket.ask("c", None);
    assert!(socket.expect_refusal(403).contains("limit"));
    Socket::open_at(&nginx, "/app/other-key?protocol=7").subscribe("c");

    drop(socket);
    let calls = application.wait_for_calls("/hooks/left", 3);
    let mut left = Vec::from_iter(calls.iter().map(|it| it.headers.get("X-Channel").unwrap()));
    left.sort();
    assert_eq!(left, ["b", "c", "private-cache-a"]);
}

fn silent_and_idle_sockets_get_their_close_codes() {
    let pinged = Nginx::start(app("", "nchan_websocket_ping_interval 1s;"));
    let timed = Nginx::start(app("", "nchan_subscriber_timeout 1s;"));
    let (mut silent, mut idle) = (pinged.websocket(URL), Socket::open(&timed));
    assert!(silent.receive_text().contains(r#"\"activity_timeout\":1}"#));
    idle.raw.expect_close(4202);
    assert_eq!(silent.receive().opcode, nchan_t::websocket::PING);
    silent.expect_close(4201);
}
