//! A connection that is over its budget waits, and loses nothing by it. `scripts/scale` has the timings.

use std::io::Write;
use std::net::Shutdown;
use std::sync::{Arc, RwLock};
use std::thread;

use nchan_t::websocket::{BINARY, CONTINUATION};
use nchan_t::{Backend, Config, Frame, METRICS, Nginx, Reply, Request, Suite, Transport, Via};
use nchan_t::{letters, wait_until};
use serde_json::json;

use super::{Publisher, config, numbered};
use crate::hooks::{AUTHORIZE, PRESENCE, Pass, application};
use crate::pusher;

use Transport::*;

/// nginx's `http2_max_concurrent_streams`.
const STREAMS: usize = 128;
const SOCKET: &str = "location = /socket {
    nchan_websocket_commands subscribe publish;
    nchan_channel_id $nchan_command_channel;
}";

pub fn tests(suite: &mut Suite) {
    suite.test(a_socket_that_churns_has_few_hooks_at_once_and_loses_none);
    suite.test(a_reload_loses_no_unsubscribe_hook);
    suite.test(all_channels_can_be_joined_while_the_application_hesitates);
    suite.each([EventSource, LongPoll], unread_streams_share_their_memory);
    suite.test(compressed_commands_wait_while_their_answers_are_unread);
    suite.test(pusher_subscriptions_wait_while_their_cached_events_are_unread);
    suite.test(a_member_with_much_info_comes_and_goes_less_often);
    suite.test(publishes_by_command_keep_few_copies_of_a_large_request);
    suite.test(a_subscriber_cannot_begin_a_large_message);
    suite.test(many_polls_at_once_each_read_one_message);
    suite.test(a_connection_s_replays_let_a_newcomer_in);
    suite.test(inquiries_on_one_connection_wait_their_turn);
    suite.test(a_message_that_is_compressed_in_pieces_arrives_whole);
}

fn one_worker(http: &str) -> Config {
    config(http).server(SOCKET).server(METRICS).workers(1)
}

#[track_caller]
fn wait_until_slowed(nginx: &Nginx, resource: &str) {
    let series = format!("slowed_total{{resource={resource}}}");
    wait_until(&series, || nginx.metrics()[&*series] > 0.0);
}

/// Asserts that the worker has taken less than this many megabytes since it had `before`.
#[track_caller]
fn assert_growth_below(nginx: &Nginx, before: u64, megabytes: u64) {
    // The sanitizer keeps what is freed.
    if std::env::var_os("ASAN_OPTIONS").is_none() {
        let grown = nginx.heap().saturating_sub(before);
        assert!(grown < megabytes << 20, "it has taken {grown} bytes");
    }
}

fn command(kind: &str, channel: usize) -> Vec<u8> {
    let command = json!({"type": kind, "channel": channel.to_string(), "data": "x"});
    Frame::text(command.to_string()).to_bytes()
}

fn names(count: usize) -> String {
    Vec::from_iter((0..count).map(|n| format!("{n:x}"))).join(",")
}

/// An application that answers nothing while the lock is held.
fn gated(directives: &str) -> (Backend, Arc<RwLock<()>>, Config) {
    let gate = Arc::new(RwLock::new(()));
    let backend = Backend::start({
        let gate = gate.clone();
        move |_| {
            let _open = gate.read();
            Reply::new(204, "")
        }
    });
    let config = one_worker("").server(directives);
    let config = config.server(application(Pass::Proxy, &backend));
    (backend, gate, config)
}

/// Asserts that the hook was called exactly once for each of the channels numbered below `count`.
#[track_caller]
fn assert_called_for_each(backend: &Backend, path: &str, count: usize) {
    let calls = backend.wait_for_calls(path, count);
    let channel = |header: &str| header.split(' ').next()?.parse::<usize>().ok();
    let calls = calls.iter().map(|it| channel(it.headers.get("X-Nchan")?));
    let mut channels: Vec<_> = calls.map(Option::unwrap).collect();
    channels.sort_unstable();
    assert!(channels.into_iter().eq(0..count), "calls of {path}");
}

fn a_socket_that_churns_has_few_hooks_at_once_and_loses_none() {
    const VISITS: usize = 150;
    let (backend, gate, config) = gated(PRESENCE);
    let nginx = config.start();
    // With this, the calls of all the visits are more than may be queued.
    let request = Request::get("/socket").header("X-Padding", letters(7000));
    let mut commander = nginx.commander(request);
    let visit = |n| [command("subscribe", n), command("unsubscribe", n)].concat();

    let closed = gate.write();
    (commander.socket).send_bytes(&Vec::from_iter((0..VISITS).flat_map(visit)));
    backend.wait_for_calls("/app/subscribe", 32);
    wait_until_slowed(&nginx, "hooks");
    let _other = nginx.subscribe(WebSocket, &VISITS.to_string());
    assert_eq!(backend.wait_for_calls("/app/subscribe", 33).len(), 33);
    assert_eq!(nginx.info(format!("/pub?id={}", VISITS - 1)), None);

    drop(closed);
    (0..2 * VISITS).for_each(|_| assert_eq!(commander.receive()["type"], "ok"));
    nginx.stop();
    assert_called_for_each(&backend, "/app/subscribe", VISITS + 1);
    assert_called_for_each(&backend, "/app/unsubscribe", VISITS + 1);
}

/// There are four times as many calls as `worker_connections`.
fn a_reload_loses_no_unsubscribe_hook() {
    let (backend, _, config) = gated("nchan_unsubscribe_request /app/unsubscribe;");
    let nginx = config.connections(500).start();
    let join_ten = |socket: usize| {
        let mut commander = nginx.commander("/socket");
        (10 * socket..10 * socket + 10).for_each(|n| _ = commander.subscribe(&n.to_string()));
        commander
    };
    let commanders: Vec<_> = (0..200).map(join_ten).collect();
    nginx.reload();
    for mut commander in commanders {
        commander.socket.expect_close(1001);
    }
    assert_called_for_each(&backend, "/app/unsubscribe", 2000);
}

fn all_channels_can_be_joined_while_the_application_hesitates() {
    let (backend, gate, config) = gated(PRESENCE);
    let nginx = config.start();
    let mut commander = nginx.commander("/socket");
    let closed = gate.write();
    let commands = (0..255).flat_map(|n| command("subscribe", n));
    commander.socket.send_bytes(&Vec::from_iter(commands));
    (0..255).for_each(|_| assert_eq!(commander.receive()["type"], "ok"));
    nginx.publish("/pub?id=254", "hello");
    commander.expect("254", "hello");
    drop(closed);
    assert_called_for_each(&backend, "/app/subscribe", 255);
}

/// Alone, each stream would take a whole turn or bundle. One that is read in the end lacks nothing.
fn unread_streams_share_their_memory(transport: Transport) {
    const COUNT: usize = 1000;
    let settings = "nchan_message_buffer_length 1000; nchan_longpoll_multipart_response on;";
    let nginx = one_worker("").server(settings).start();
    let mut publisher = Publisher::new(&nginx);
    (0..COUNT).for_each(|n| _ = publisher.publish("0", &numbered(n, 1000)));

    let (before, mut http2) = (nginx.heap(), nginx.http2());
    let open = |_| http2.open(&transport.of(&names(2)));
    let streams: Vec<_> = (0..STREAMS).map(open).collect();
    for &id in &streams {
        http2.read_until(id, |it| it.ended || it.body.len() == 65_535);
    }
    wait_until_slowed(&nginx, "memory");
    assert_growth_below(&nginx, before, 10);

    if transport == EventSource {
        let (id, last) = (streams[STREAMS - 1], numbered(COUNT - 1, 1000) + "\n\n");
        http2.grant(id, 1 << 30);
        let stream = http2.read_until(id, |it| it.body.ends_with(last.as_bytes()));
        let lines = str::from_utf8(&stream.body).unwrap().lines();
        let bodies = lines.filter_map(|line| line.strip_prefix("data: "));
        assert!(bodies.eq((0..COUNT).map(|n| numbered(n, 1000))));
    }
}

fn compressed_commands_wait_while_their_answers_are_unread() {
    const COUNT: usize = 10_000;
    let nginx = one_worker("").start();
    let request = Request::get("/socket").via(Via::Unix);
    let request = request.header("Sec-WebSocket-Extensions", "permessage-deflate");
    let (mut commander, reference) = (nginx.commander(request), "a".repeat(1000));
    let command = Frame::text(json!({"ref": reference}).to_string()).deflated();
    let mut writer = commander.socket.connection.socket().try_clone().unwrap();
    let before = nginx.heap();
    thread::scope(|scope| {
        scope.spawn(move || writer.write_all(&command.to_bytes().repeat(COUNT)).unwrap());
        wait_until_slowed(&nginx, "memory");
        assert_growth_below(&nginx, before, 4);
        (0..COUNT).for_each(|_| assert_eq!(commander.receive()["ref"], reference));
    });
}

fn pusher_subscriptions_wait_while_their_cached_events_are_unread() {
    let (nginx, data) = (
        Config::new(pusher::app("", "")).workers(1).start(),
        letters(200_000),
    );
    let names = ["cache", "presence-cache"].map(|kind| (0..30).map(move |n| format!("{kind}-{n}")));
    for names in names.map(Vec::from_iter) {
        (names.iter()).for_each(|name| pusher::trigger(&nginx, name, &data));
        let request = Request::get("/app/key?protocol=7").via(Via::Unix);
        let mut socket = pusher::Socket::open_at(&nginx, request);
        let before = nginx.heap();
        for name in &names {
            socket.ask(name, Some(json!({"user_id": "ann"}).to_string()));
        }
        wait_until_slowed(&nginx, "memory");
        for _ in &names {
            socket.expect("pusher_internal:subscription_succeeded");
            assert!(socket.expect("event") == data);
            assert_growth_below(&nginx, before, 4);
        }
    }
}

fn a_member_with_much_info_comes_and_goes_less_often() {
    let nginx = Config::new(pusher::app("", "")).workers(1).start();
    let mut socket = pusher::Socket::open(&nginx);
    let member = json!({"user_id": "ann", "user_info": letters(8000)});
    for _ in 0..20 {
        socket.ask("presence-a", Some(member.to_string()));
        socket.send("pusher:unsubscribe", json!({"channel": "presence-a"}));
    }
    wait_until_slowed(&nginx, "time");
}

/// A publisher keeps its request where a hook may have to be asked about further ids.
fn publishes_by_command_keep_few_copies_of_a_large_request() {
    const COUNT: usize = 1000;
    // With channel events, publishes are confirmed together at the end of a read.
    let location = "location = /app/authorize { return 204; }
        location = /publish {
            nchan_websocket_commands publish; nchan_publisher_channel_id a;
            nchan_channel_events_channel_id events;
        }";
    let nginx = one_worker("").server(AUTHORIZE).server(location).start();
    let pad = |request: Request, name| request.header(name, letters(7000));
    let request = ["X-A", "X-B", "X-C"]
        .into_iter()
        .fold("/publish".into(), pad);
    let (mut commander, before) = (nginx.commander(request), nginx.heap());
    (commander.socket).send_bytes(&command("publish", 0).repeat(COUNT));
    for _ in 0..COUNT / 100 {
        (0..100).for_each(|_| assert_eq!(commander.receive()["type"], "ok"));
        assert_growth_below(&nginx, before, 4);
    }
    wait_until_slowed(&nginx, "memory");
}

fn a_subscriber_cannot_begin_a_large_message() {
    let nginx = one_worker("").start();
    let fragment = |opcode| Frame::new(opcode, [0; 100]).unfinished().to_bytes();
    let one_frame = [Frame::text("").header(1_000_000, true), vec![0; 4]].concat();
    for bytes in [one_frame, [BINARY, CONTINUATION].map(fragment).concat()] {
        let mut socket = nginx.websocket("/sub?id=a");
        socket.send_bytes(&bytes);
        socket.expect_close(1008);
    }
}

fn many_polls_at_once_each_read_one_message() {
    const SIZE: usize = 50_000;
    let (nginx, channels) = (one_worker("").start(), names(255));
    nginx.publish(format!("/pub?id={channels}"), letters(SIZE));
    let (before, mut http2) = (nginx.bytes_read(), nginx.http2());
    let poll = |_| http2.open(&LongPoll.of(&channels));
    for id in Vec::from_iter((0..STREAMS).map(poll)) {
        assert_eq!(http2.read_until(id, |it| it.ended).body.len(), SIZE);
    }
    assert!(nginx.bytes_read() - before < 2 * STREAMS * SIZE);
}

/// Each of the streams has many turns' worth to replay.
fn a_connection_s_replays_let_a_newcomer_in() {
    let nginx = one_worker("nchan_message_buffer_length 20000;").start();
    let mut publisher = nginx.websocket("/pub?id=0");
    for _ in 0..20 {
        publisher.send_bytes(&Frame::text("x").to_bytes().repeat(1000));
        (0..1000).for_each(|_| _ = publisher.receive());
    }
    nginx.publish("/pub?id=other", "hello");
    let mut http2 = nginx.http2();
    for _ in 0..STREAMS {
        let id = http2.open(&EventSource.of(&names(2)));
        http2.grant(id, 1 << 30);
    }
    let mut socket = http2.connection.socket().try_clone().unwrap();
    thread::spawn(move || std::io::copy(&mut socket, &mut std::io::sink()));
    wait_until_slowed(&nginx, "time");
    nginx.subscribe(WebSocket, "other").expect(["hello"]);
    http2.connection.socket().shutdown(Shutdown::Both).unwrap();
}

fn inquiries_on_one_connection_wait_their_turn() {
    let location = "nchan_subscriber_info_string me;
        location = /info { nchan_subscriber_info; nchan_channel_id a; }";
    let nginx = one_worker("").server(location).start();
    let (_subscriber, mut http2) = (nginx.subscribe(WebSocket, "a"), nginx.http2());
    let began = std::time::Instant::now();
    for id in Vec::from_iter((0..9).map(|_| http2.open(&"/info".into()))) {
        http2.read_until(id, |it| it.body.starts_with(b"me"));
    }
    assert!(began.elapsed().as_millis() > 900, "eight go in a second");
}

fn a_message_that_is_compressed_in_pieces_arrives_whole() {
    let nginx = Nginx::pubsub("nchan_deflate_message_for_websocket on;");
    let request = Request::get("/sub?id=a");
    let mut socket =
        nginx.websocket(request.header("Sec-WebSocket-Extensions", "permessage-deflate"));
    for length in [64 << 10, (64 << 10) + 1, 128 << 10, 300_000] {
        nginx.publish("/pub?id=a", letters(length));
        let frame = socket.receive();
        assert!(frame.payload.len() < length);
        assert!(frame.inflated().unwrap().payload == letters(length).as_bytes());
    }
}
