//! Asking the application: the authorize, publisher upstream and presence hooks, and X-Accel-Redirect.

use nchan_t::letters;
use nchan_t::{Backend, Call, Config, Nginx, PUBSUB, Reply, Request, Suite, Transport};

/// How nginx reaches the application.
#[derive(Clone, Copy, Debug)]
pub enum Pass {
    Proxy,
    FastCgi,
}

pub const PASSES: [Pass; 2] = [Pass::Proxy, Pass::FastCgi];

pub fn tests(suite: &mut Suite) {
    suite.each(PASSES, a_subscriber_is_admitted_or_gets_the_refusal);
    suite.each(PASSES, a_publisher_is_admitted_or_gets_403);
    suite.each(PASSES, the_upstream_rewrites_keeps_drops_or_refuses);
    suite.each(PASSES, the_upstream_gets_a_large_body_whole);
    suite.each(PASSES, presence_hooks_see_the_subscriber_s_request);
    suite.test(polls_and_refused_subscribers_are_not_announced);
    suite.each(Transport::ALL, a_redirect_reaches_a_subscriber_location);
    suite.test(a_redirect_keeps_a_publisher_s_method_and_body);
    suite.test(a_redirect_gives_untyped_messages_its_content_type);
    suite.test(a_redirect_to_a_group_only_reads);
    suite.test(an_error_page_does_not_publish);
    suite.each(PASSES, a_hook_without_a_body_has_a_length_of_zero);
}

/// [`PUBSUB`] with these directives. Everything under `/app/` goes to an application that answers
/// with the status in `?status=`, or else 200, and with the request's body in capitals or `no`.
pub fn hooked(pass: Pass, directives: &str) -> (Backend, Config) {
    let backend = Backend::start(|call| {
        let status = call.query.split_once("status=");
        let status = status.map_or(200, |(_, status)| status[..3].parse().unwrap());
        let body = match status {
            200..=202 => call.body.to_ascii_uppercase(),
            204 | 304 => Vec::new(),
            _ => b"no".into(),
        };
        Reply::new(status, body)
            .header("Content-Type", "text/x-app")
            .header("X-App", "yes")
    });
    let config = Config::new(PUBSUB).server(directives);
    let config = config.server(application(pass, &backend));
    (backend, config)
}

/// The location `/app/`, which tells the application the channel and transport in `X-Nchan`.
pub fn application(pass: Pass, backend: &Backend) -> String {
    let (pass, header) = match pass {
        Pass::Proxy => (backend.proxy_pass(), "proxy_set_header X-Nchan"),
        Pass::FastCgi => (backend.fastcgi_pass(), "fastcgi_param HTTP_X_NCHAN"),
    };
    format!("location /app/ {{ {pass} {header} '$nchan_channel_id $nchan_subscriber_type'; }}")
}

pub const AUTHORIZE: &str = "nchan_authorize_request /app/authorize;";
pub const UPSTREAM: &str = "nchan_publisher_upstream_request /app/upstream;";
pub const PRESENCE: &str = "nchan_subscribe_request /app/subscribe;
                            nchan_unsubscribe_request /app/unsubscribe;";

/// FastCGI cannot tell: it gets `$request_method`, which nginx takes from the client's request.
#[track_caller]
fn assert_method(pass: Pass, call: &Call, method: &str) {
    if let Pass::Proxy = pass {
        assert_eq!(call.method, method);
    }
}

fn a_subscriber_is_admitted_or_gets_the_refusal(pass: Pass) {
    let (backend, config) = hooked(pass, AUTHORIZE);
    let nginx = config.start();
    nginx.publish("/pub?id=a", "hello");
    for transport in Transport::ALL {
        let request = transport.of("a&status=204").header("X-Token", "secret");
        nginx.subscribe_at(transport, request).expect(["hello"]);
        let call = backend.calls("/app/authorize").pop().unwrap();
        assert_eq!((&*call.method, &*call.query), ("GET", "id=a&status=204"));
        assert_eq!(call.headers.get("X-Token"), Some("secret"));

        let refusal = nginx.request(transport.of("a&status=401")).expect(401);
        assert_eq!(refusal.header("Content-Type"), Some("text/x-app"));
        assert_eq!(refusal.header("X-App"), Some("yes"));
        assert_eq!(refusal.text(), "no");
    }
}

fn a_publisher_is_admitted_or_gets_403(pass: Pass) {
    let (backend, config) = hooked(pass, AUTHORIZE);
    let nginx = config.start();
    nginx.publish("/pub?id=a", "allowed");
    for method in ["POST", "GET", "DELETE"] {
        let refusal = nginx.request(Request::new(method, "/pub?id=a&status=401"));
        let page = refusal.expect(403);
        assert_eq!(page.header("Content-Type"), Some("text/html"));
    }
    let preflight = Request::new("OPTIONS", "/pub?id=a&status=401");
    nginx.request(preflight).expect(200);

    let calls = backend.calls("/app/authorize");
    assert_eq!(calls.len(), 4);
    assert!(calls.iter().all(|call| call.body.is_empty()));
    assert_method(pass, &calls[0], "GET");
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
}

fn the_upstream_rewrites_keeps_drops_or_refuses(pass: Pass) {
    let (backend, config) = hooked(pass, UPSTREAM);
    let nginx = config.start();
    for (answer, status) in [(204, 204), (404, 403), (200, 202), (304, 202)] {
        let request = Request::new("PUT", format!("/pub?id=a&status={answer}"))
            .header("Content-Type", "text/x-client")
            .body(format!("answered {answer}"));
        nginx.request(request).expect(status);
    }
    assert_method(pass, &backend.calls("/app/upstream")[0], "POST");

    let mut subscriber = nginx.subscribe(Transport::Multipart, "a");
    for (body, content_type) in [
        ("ANSWERED 200", "text/x-app"),
        ("answered 304", "text/x-client"),
    ] {
        let message = subscriber.expect([body]);
        assert_eq!(message.content_type.unwrap(), content_type);
    }
}

fn the_upstream_gets_a_large_body_whole(pass: Pass) {
    let (backend, config) = hooked(pass, UPSTREAM);
    let nginx = config.start();
    let body = letters(300_000);
    nginx.publish("/pub?id=a&status=304", &body);
    assert!(backend.calls("/app/upstream")[0].body == body.as_bytes());
    nginx.subscribe(Transport::LongPoll, "a").expect([body]);
}

fn presence_hooks_see_the_subscriber_s_request(pass: Pass) {
    let (backend, config) = hooked(pass, PRESENCE);
    let nginx = config.start();
    nginx.publish("/pub?id=a", "stored");
    let names = [
        "eventsource",
        "websocket",
        "http-multipart",
        "http-chunked",
        "http-raw-stream",
    ];
    for (n, (transport, name)) in Transport::STREAMS.into_iter().zip(names).enumerate() {
        let verify = |call: &Call| {
            assert_eq!((&*call.method, &*call.query), ("GET", "id=a&status=500"));
            assert_eq!(call.headers.get("X-User"), Some("ada"));
            assert_eq!(call.headers.get("X-Nchan"), Some(&*format!("a {name}")));
        };
        // The hooks answer 500, which changes nothing.
        let request = transport.of("a&status=500").header("X-User", "ada");
        let mut subscriber = nginx.subscribe_at(transport, request);
        verify(&backend.wait_for_calls("/app/subscribe", n + 1)[n]);
        subscriber.expect(["stored"]);
        assert_eq!(backend.calls("/app/unsubscribe").len(), n);
        drop(subscriber);
        verify(&backend.wait_for_calls("/app/unsubscribe", n + 1)[n]);
    }
}

fn polls_and_refused_subscribers_are_not_announced() {
    let (backend, config) = hooked(Pass::Proxy, PRESENCE);
    let nginx = config.server(AUTHORIZE).start();
    nginx.publish("/pub?id=a", "hello");
    nginx.request("/sub?id=a").expect(200);
    nginx.request("/poll?id=a").expect(200);
    let refused = Transport::EventSource.of("a&status=403");
    nginx.request(refused).expect(403);
    nginx.stop();
    assert_eq!(backend.calls("/app/subscribe").len(), 0);
    assert_eq!(backend.calls("/app/unsubscribe").len(), 0);
}

/// [`PUBSUB`], which the application sends `/app/TARGET` on to.
pub fn redirecting() -> (Backend, Nginx) {
    let backend = Backend::start(|call| {
        let location = call.path.strip_prefix("/app").unwrap();
        Reply::new(200, "").header("X-Accel-Redirect", format!("{location}?{}", call.query))
    });
    let config = Config::new(PUBSUB).server(application(Pass::Proxy, &backend));
    (backend, config.start())
}

/// The request, sent through the application of [`redirecting`].
pub fn redirected(mut request: Request) -> Request {
    request.target.insert_str(0, "/app");
    request
}

fn a_redirect_reaches_a_subscriber_location(transport: Transport) {
    let (_backend, nginx) = redirecting();
    let mut subscriber = nginx.subscribe_at(transport, redirected(transport.of("a")));
    nginx.wait_for_subscribers("/pub?id=a", 1);
    nginx.publish("/pub?id=a", "hello");
    subscriber.expect(["hello"]);
    drop(subscriber);
    nginx.wait_for_subscribers("/pub?id=a", 0);
}

fn a_redirect_keeps_a_publisher_s_method_and_body() {
    let (_backend, nginx) = redirecting();
    let mut subscriber = nginx.subscribe(Transport::EventSource, "a");
    nginx.publish("/app/pub?id=a", "hello");
    subscriber.expect(["hello"]);
    nginx.request(Request::delete("/app/pub?id=a")).expect(200);
    subscriber.expect_end();
}

/// [`PUBSUB`] and a group endpoint, behind an application that always gives this reply.
fn behind(reply: impl Fn() -> Reply + Send + Sync + 'static) -> (Backend, Nginx) {
    let backend = Backend::start(move |_| reply());
    let config = Config::new(PUBSUB)
        .server(application(Pass::Proxy, &backend))
        .server(
            "nchan_channel_group g;
         nchan_channel_group_accounting on;
         proxy_intercept_errors on;
         error_page 418 = /pub?id=a;
         location = /group { nchan_group_location; }",
        );
    let nginx = config.workers(1).start();
    nginx.publish("/pub?id=a", "hello");
    (backend, nginx)
}

fn a_redirect_gives_untyped_messages_its_content_type() {
    for target in ["/raw?id=a", "/poll?id=a"] {
        let (_backend, nginx) = behind(move || {
            Reply::new(200, "")
                .header("X-Accel-Redirect", target)
                .header("Content-Type", "text/x-app")
        });
        let head = nginx.send("/app/").read_head().unwrap();
        assert_eq!(head.header("Content-Type"), Some("text/x-app"), "{target}");
    }
}

fn a_redirect_to_a_group_only_reads() {
    let (_backend, nginx) = behind(|| Reply::new(200, "").header("X-Accel-Redirect", "/group"));
    nginx.request(Request::delete("/app/")).expect(200);
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
}

fn an_error_page_does_not_publish() {
    let (_backend, nginx) = behind(|| Reply::new(418, ""));
    nginx.request(Request::post("/app/", "again")).expect(200);
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
}

fn a_hook_without_a_body_has_a_length_of_zero(pass: Pass) {
    let (backend, config) = hooked(pass, AUTHORIZE);
    let nginx = config.start();
    nginx.request("/poll?id=a").expect(304);
    let call = &backend.calls("/app/authorize")[0];
    assert_eq!(call.headers.get("Content-Length"), Some("0"));
}
