//! Hooks that answer at once, fail, or answer what C nchan does not expect.

use std::sync::{Mutex, mpsc};

use nchan_t::letters;
use nchan_t::{Backend, Config, Frame, Nginx, PUBSUB, Reply, Request, Suite, Transport, Via};

use crate::hooks::{AUTHORIZE, PASSES, PRESENCE, Pass, UPSTREAM, application, hooked, redirecting};

pub fn tests(suite: &mut Suite) {
    suite.each(PASSES, a_websocket_publisher_is_authorized);
    suite.each(Transport::ALL, a_return_authorizes_or_refuses);
    suite.test(a_return_rewrites_keeps_or_drops_a_message);
    suite.each(Transport::ALL, an_unreachable_authorizer_is_a_5xx);
    suite.test(an_unreachable_upstream_publishes_nothing);
    suite.each(Transport::ALL, a_redirect_from_the_authorizer_is_relayed);
    suite.test(an_upstream_answer_that_is_too_large_is_a_500);
    suite.test(an_empty_websocket_message_is_posted_upstream);
    suite.each(Transport::OVER_HTTP2, all_hooks_work_over_http2);
    suite.each(Transport::STREAMS, delivery_does_not_wait_for_the_hook);
    suite.each(Transport::ALL, a_client_may_leave_while_it_is_authorized);
    suite.test(concurrent_publishes_keep_their_own_buffer_length);
    suite.each([Via::Tcp, Via::Http2], a_redirect_keeps_a_large_body);
    suite.each(PASSES, a_websocket_s_messages_pass_the_upstream_in_order);
}

/// [`PUBSUB`] with these directives, and `hook` as the content of the location `/app/`.
fn answered_by(hook: &str, directives: &str) -> Nginx {
    let config = Config::new(PUBSUB).server(directives);
    config
        .server(format!("location /app/ {{ {hook} }}"))
        .start()
}

/// Connecting to a closed port fails a moment later, and to a missing socket at once.
fn unreachable(directives: &str) -> [Nginx; 2] {
    ["127.0.0.1:$TEST_NGINX_CLOSED_PORT", "unix:missing.sock"].map(|address| {
        let nginx = answered_by(&format!("proxy_pass http://{address};"), directives);
        nginx.allow_log("connect() to unix:missing.sock failed");
        nginx
    })
}

/// An application that allows everything. It holds each request with `hold` in its query until
/// the sender is dropped.
pub fn hesitant(directives: &str) -> (Backend, mpsc::Sender<()>, Config) {
    let (release, released) = mpsc::channel();
    let released = Mutex::new(released);
    let backend = Backend::start(move |call| {
        if call.query.contains("hold") {
            let _ = released.lock().unwrap().recv();
        }
        Reply::new(204, "")
    });
    let config = Config::new(PUBSUB).server(directives);
    let config = config.server(application(Pass::Proxy, &backend));
    (backend, release, config)
}

fn a_websocket_publisher_is_authorized(pass: Pass) {
    let (backend, config) = hooked(pass, AUTHORIZE);
    let nginx = config.start();
    let refused = Request::get("/pub?id=a&status=403").upgrade();
    nginx.request(refused).expect(403);

    let mut socket = nginx.websocket("/pub?id=a");
    for count in 1..=2 {
        socket.send(Frame::text("hello"));
        let info = socket.receive_text();
        assert!(info.starts_with(&format!("queued messages: {count}")));
    }
    assert_eq!(backend.calls("/app/authorize").len(), 2);
}

fn a_return_authorizes_or_refuses(transport: Transport) {
    let hook = "if ($arg_token) { return 204; } if ($arg_why) { return 401 why; } return 403;";
    let nginx = answered_by(hook, AUTHORIZE);
    nginx.request(Request::post("/pub?id=a", "no")).expect(403);
    nginx.publish("/pub?id=a&token=1", "hello");
    nginx.request(transport.of("a")).expect(403);
    let refusal = nginx.request(transport.of("a&why=1"));
    assert_eq!(refusal.expect(401).text(), "why");
    nginx.subscribe(transport, "a&token=1").expect(["hello"]);
}

fn a_return_rewrites_keeps_or_drops_a_message() {
    let hook =
        "if ($arg_drop) { return 204; } if ($arg_keep) { return 304; } return 200 rewritten;";
    let nginx = answered_by(hook, UPSTREAM);
    let dropped = Request::post("/pub?id=a&drop=1", "dropped");
    nginx.request(dropped).expect(204);
    nginx.publish("/pub?id=a&keep=1", "kept");
    nginx.publish("/pub?id=a", "original");
    let mut socket = nginx.websocket("/pub?id=a");
    socket.send(Frame::text("original"));
    let mut subscriber = nginx.subscribe(Transport::EventSource, "a");
    subscriber.expect(["kept", "rewritten", "rewritten"]);
}

fn an_unreachable_authorizer_is_a_5xx(transport: Transport) {
    for nginx in unreachable(AUTHORIZE) {
        let response = nginx.request(transport.of("a"));
        assert!((500..600).contains(&response.status), "{response:?}");
    }
}

fn an_unreachable_upstream_publishes_nothing() {
    for nginx in unreachable(UPSTREAM) {
        nginx.request(Request::post("/pub?id=a", "no")).expect(500);
        let mut socket = nginx.websocket("/pub?id=a");
        socket.send(Frame::text("no"));
        assert_eq!(socket.expect_close(1011), "500 Internal Server Error");
        nginx.request("/poll?id=a").expect(304);
    }
}

fn a_redirect_from_the_authorizer_is_relayed(transport: Transport) {
    let backend =
        Backend::start(|_| Reply::new(302, "").header("Location", "https://login.example/"));
    let nginx = answered_by(&backend.proxy_pass(), AUTHORIZE);
    let response = nginx.request(transport.of("a")).expect(302);
    assert_eq!(response.header("Location"), Some("https://login.example/"));
}

fn an_upstream_answer_that_is_too_large_is_a_500() {
    let (_backend, config) = hooked(Pass::Proxy, UPSTREAM);
    let nginx = config.server("subrequest_output_buffer_size 4k;").start();
    let response = nginx.request(Request::post("/pub?id=a", letters(5000)));
    assert_eq!(
        response.expect(500).header("Content-Type"),
        Some("text/html")
    );
    nginx.request("/poll?id=a").expect(304);
}

fn an_empty_websocket_message_is_posted_upstream() {
    let (backend, config) = hooked(Pass::Proxy, UPSTREAM);
    let nginx = config.start();
    let mut socket = nginx.websocket("/pub?id=a&status=304");
    socket.send(Frame::text(""));
    assert!(socket.receive_text().starts_with("queued messages: 1"));
    assert_eq!(backend.calls("/app/upstream")[0].method, "POST");
}

fn all_hooks_work_over_http2(transport: Transport) {
    let (_backend, config) = hooked(Pass::Proxy, &[AUTHORIZE, UPSTREAM, PRESENCE].concat());
    let nginx = config.start();
    let refused = transport.of("a&status=401").via(Via::Http2);
    assert_eq!(nginx.request(refused).expect(401).text(), "no");
    let mut subscriber = nginx.subscribe_at(transport, transport.of("a").via(Via::Http2));
    nginx.publish(Request::get("/pub?id=a").via(Via::Http2), "hello");
    subscriber.expect(["HELLO"]);
}

fn delivery_does_not_wait_for_the_hook(transport: Transport) {
    let (backend, release, config) = hesitant(PRESENCE);
    let nginx = config.start();
    let mut subscriber = nginx.subscribe(transport, "a&hold");
    backend.wait_for_calls("/app/subscribe", 1);
    nginx.publish("/pub?id=a", "hello");
    subscriber.expect(["hello"]);

    drop(subscriber);
    nginx.wait_for_subscribers("/pub?id=a", 0);
    drop(release);
    nginx.stop();
    assert_eq!(backend.calls("/app/unsubscribe").len(), 1);
}

fn a_client_may_leave_while_it_is_authorized(transport: Transport) {
    let (backend, release, config) = hesitant(&[AUTHORIZE, PRESENCE].concat());
    let nginx = config.start();
    let connection = nginx.send(transport.of("a&hold"));
    backend.wait_for_calls("/app/authorize", 1);
    connection.reset();
    drop(release);

    nginx.wait_for_lines("access.log", 1);
    nginx.wait_for_subscribers("/pub?id=a", 0);
    nginx.stop();
    let [joined, left] = ["/app/subscribe", "/app/unsubscribe"].map(|path| backend.calls(path));
    assert_eq!(joined.len(), left.len());
}

fn concurrent_publishes_keep_their_own_buffer_length() {
    let (backend, release, config) = hesitant(AUTHORIZE);
    let config = config.server("nchan_message_buffer_length $arg_length;");
    let nginx = config.workers(1).start();
    let mut held = nginx.send(Request::post("/pub?id=a&length=5&hold", "kept"));
    backend.wait_for_calls("/app/authorize", 1);
    assert_eq!(nginx.publish("/pub?id=b&length=0", "not kept").messages, 0);
    drop(release);
    let info = held.read_response().unwrap().text();
    assert!(info.starts_with("queued messages: 1"), "{info}");
}

fn a_redirect_keeps_a_large_body(via: Via) {
    let (_backend, nginx) = redirecting();
    nginx.publish(Request::get("/app/pub?id=a").via(via), letters(100_000));
    assert!(nginx.request("/sub?id=a").text() == letters(100_000));
}

fn a_websocket_s_messages_pass_the_upstream_in_order(pass: Pass) {
    let (_backend, config) = hooked(pass, UPSTREAM);
    let nginx = config.workers(1).start();
    let mut subscriber = nginx.subscribe(Transport::EventSource, "a");
    let mut socket = nginx.websocket("/pub?id=a");
    let frames = ["one", "two", "three"].map(|text| Frame::text(text).to_bytes());
    socket.send_bytes(&frames.concat());
    subscriber.expect(["ONE", "TWO", "THREE"]);

    let mut refused = nginx.websocket("/pub?id=a&status=404");
    refused.send(Frame::text("four"));
    refused.expect_close(1008);
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 3);
}
