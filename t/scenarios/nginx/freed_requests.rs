//! To save memory the module frees a streaming subscriber's request, unless something such as
//! `limit_rate` needs it. nginx's access log and `stub_status` must not show the difference.

use nchan_t::{Config, Feature, Nginx, PUBSUB, Request, Suite, Transport, Via, wait_for};

use super::site::Site;

pub fn tests(suite: &mut Suite) {
    for via in [Via::Tcp, Via::Tls] {
        let cases = Transport::STREAMS.map(|transport| (transport, via));
        suite.each(cases, the_log_line_is_the_same_when_the_client_leaves);
    }
    suite.each(Transport::STREAMS, the_log_line_is_the_same_on_timeout);
    suite.each(Transport::STREAMS, the_combined_log_line_is_the_same);
    suite.each(Transport::STREAMS, stub_status_is_the_same);
    let suite = &mut suite.rs_only();
    for transport in [Transport::WebSocket, Transport::EventSource] {
        suite.each(
            Site::ALL.map(|site| (transport, site)),
            a_site_logs_the_same,
        );
    }
    suite.each(Site::ALL, a_late_hook_sees_the_same);
    let hosts = ["app.example:8080", "App.Example", "app.example."];
    suite.each(hosts, the_host_is_logged_as_nginx_read_it);
    suite.test(a_repeated_user_agent_is_logged_as_nginx_read_it);
    suite.test(the_error_log_names_the_forwarded_address);
}

const FIELDS: &str = "$request_time|$remote_addr|$remote_user|$request|$status|$body_bytes_sent|\
    $bytes_sent|$request_length|$request_completion|$connection_requests|$host|$server_name|$uri|\
    $args|$arg_id|$scheme|$ssl_protocol|$http_user_agent|$http_x_device|$cookie_user|$assigned|\
    $mapped|$sent_http_x_added|$nchan_channel_id|$nchan_subscriber_type|$nchan_message_id";

/// Has the requests with the header `X-Hold` kept.
const HOLD: &str = "if ($http_x_hold) { set $limit_rate 100m; }";

/// Logs subscribers only.
fn start(log_format: &str, directives: &str) -> Nginx {
    let fields = match Feature::Ssl.is_present() {
        true => FIELDS.into(),
        false => FIELDS.replace("$ssl_protocol", "-"),
    };
    Config::new(PUBSUB)
        .server(HOLD)
        .http("map $http_x_device $mapped { phone small; }")
        .http(format!("log_format fields '{fields}';"))
        .server("server_name localhost; set $assigned 'for $arg_id'; add_header X-Added yes;")
        .server(format!(
            "access_log subscribers.log {log_format} if=$http_x_device;"
        ))
        .server("location = /nginx { stub_status; }")
        .server(directives)
        .workers(1)
        .start()
}

/// Two requests that differ only in the name of one header.
fn freed_and_held(transport: Transport) -> [Request; 2] {
    ["X-Free", "X-Hold"].map(|name| {
        (transport.of("a").header(name, "1"))
            .header("Authorization", "Basic YWRhOnNlY3JldA==")
            .header("Referer", "https://app.example/")
            .header("User-Agent", "test \"quoted\"")
            .header("X-Device", "phone")
            .header("Cookie", "user=ada")
    })
}

/// The log lines of a freed and a held subscriber that get one message and leave.
fn lines_of_leavers(
    nginx: &Nginx,
    transport: Transport,
    adapt: impl Fn(Request) -> Request,
) -> Vec<String> {
    let requests = freed_and_held(transport).map(adapt);
    let mut subscribers = requests.map(|request| nginx.subscribe_at(transport, request));
    nginx.wait_for_subscribers("/pub?id=a", 2);
    nginx.publish("/pub?id=a", "hello");
    for subscriber in &mut subscribers {
        subscriber.expect(["hello"]);
    }
    let early = nginx.wait_for_lines("subscribers.log", 0);
    assert!(early.is_empty(), "logged before the end: {early:?}");
    drop(subscribers);
    nginx.wait_for_lines("subscribers.log", 2);
    nginx.stop();
    nginx.wait_for_lines("subscribers.log", 2)
}

/// Asserts that there are two lines, equal after their first `separator`, and returns that part.
#[track_caller]
fn common_part(lines: &[String], separator: char) -> &str {
    let parts: Vec<_> = (lines
        .iter()
        .map(|line| line.split_once(separator).unwrap().1))
    .collect();
    assert_eq!(parts, [parts[0]; 2]);
    parts[0]
}

fn the_log_line_is_the_same_when_the_client_leaves((transport, via): (Transport, Via)) {
    let lines = lines_of_leavers(&start("fields", ""), transport, |it| it.via(via));
    let line = common_part(&lines, '|');
    assert!(line.contains("|phone|ada|for a|small|"), "{line}");
}

fn the_host_is_logged_as_nginx_read_it(host: &str) {
    let adapt = |request: Request| request.header("Host", host);
    let lines = lines_of_leavers(&start("fields", ""), Transport::EventSource, adapt);
    let line = common_part(&lines, '|');
    assert!(line.contains("|app.example|localhost|"), "{line}");
}

fn a_repeated_user_agent_is_logged_as_nginx_read_it() {
    let adapt = |request: Request| request.header("User-Agent", "one\r\nUser-Agent: two");
    let lines = lines_of_leavers(&start("fields", ""), Transport::EventSource, adapt);
    let line = common_part(&lines, '|');
    assert!(line.contains("|one"), "{line}");
}

fn the_combined_log_line_is_the_same(transport: Transport) {
    let lines = lines_of_leavers(&start("combined", ""), transport, |it| it);
    let line = common_part(&lines, ']');
    assert!(line.contains("https://app.example/"), "{line}");
    assert!(lines.iter().all(|l| l.starts_with("127.0.0.1 - ada [")));
}

fn a_site_logs_the_same((transport, site): (Transport, Site)) {
    let (_backend, config) = site.config();
    let nginx = config
        .http("map $upstream_http_x_plan $plan { gold paying; }")
        .http(
            "log_format site '$request_time|$remote_addr|$realip_remote_addr|$proxy_protocol_addr|\
             $limit_conn_status|$upstream_addr|$upstream_status|$upstream_cookie_seen|$plan|\
             $request|$uri|$status|$bytes_sent|$sent_http_set_cookie|$gzip_ratio|$binary_remote_addr';",
        )
        .server(HOLD)
        .server("access_log subscribers.log site if=$http_x_device;")
        .start();
    let lines = lines_of_leavers(&nginx, transport, |it| site.request(it));
    let line = common_part(&lines, '|');
    assert!(
        line.starts_with(&format!("{}|127.0.0.1|", site.client())),
        "{line}"
    );
    assert_eq!(
        line.contains("|200|1|paying|"),
        site == Site::Redirected,
        "{line}"
    );
}

fn a_late_hook_sees_the_same(site: Site) {
    let (backend, config) = site.config();
    let nginx = config
        .http("log_format hook 'hook|$remote_addr|$realip_remote_addr|$upstream_status|$upstream_http_x_plan';")
        .server(HOLD)
        .server("nchan_unsubscribe_request /hook;")
        .server(format!(
            "location = /hook {{ {} log_subrequest on; access_log subscribers.log hook; }}",
            backend.proxy_pass()
        ))
        .start();
    let lines = lines_of_leavers(&nginx, Transport::EventSource, |it| site.request(it));
    assert_eq!(
        common_part(&lines, '|'),
        format!("{}|127.0.0.1|204|-", site.client())
    );
}

fn the_error_log_names_the_forwarded_address() {
    let (site, transport) = (Site::Balanced, Transport::WebSocket);
    let (_backend, config) = site.config();
    let nginx = config
        .server("nchan_websocket_ping_interval 1; error_log stderr info;")
        .start();
    let _silent = nginx.subscribe_at(transport, site.request(transport.of("a")));
    let line = nginx.wait_for_log("did not answer a ping");
    assert!(line.contains("client: 2001:db8::7,"), "{line}");
}

fn the_log_line_is_the_same_on_timeout(transport: Transport) {
    let nginx = start("fields", "nchan_subscriber_timeout 2s;");
    let subscribers = freed_and_held(transport).map(|at| nginx.subscribe_at(transport, at));
    for mut subscriber in subscribers {
        subscriber.expect_end();
    }
    let lines = nginx.wait_for_lines("subscribers.log", 2);
    common_part(&lines, '|');
    for line in lines {
        let seconds: f64 = line.split('|').next().unwrap().parse().unwrap();
        assert!(
            seconds > 1.5,
            "$request_time spans the subscription: {line}"
        );
    }
}

fn stub_status_is_the_same(transport: Transport) {
    let nginx = start("combined", "");
    let mut connection = nginx.connect(Via::Tcp).unwrap();
    let mut own_requests = 0;
    // Waits for the gauges, and returns how many requests there were on other connections.
    let mut settle = |gauges: [u64; 4]| {
        wait_for(
            &format!("active, reading, writing, waiting {gauges:?}"),
            || {
                let text = connection.exchange(&"/nginx".into()).unwrap().text();
                own_requests += 1;
                let n: Vec<u64> = text.split_whitespace().flat_map(str::parse).collect();
                ([n[0], n[4], n[5], n[6]] == gauges).then_some(n[3] - own_requests)
            },
        )
    };
    for request in freed_and_held(transport) {
        let before = settle([1, 0, 1, 0]);
        let subscriber = nginx.subscribe_at(transport, request);
        assert_eq!(settle([2, 0, 2, 0]), before + 1);
        drop(subscriber);
        assert_eq!(settle([1, 0, 1, 0]), before + 1);
    }
}
