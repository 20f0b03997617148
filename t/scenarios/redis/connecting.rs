//! Reaching Redis: addresses, logins, TLS, and the choice among replicas.

use std::fs;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use nchan_t::Transport::EventSource;
use nchan_t::{Feature, Nginx, Request, Suite, require, run, wait_until};
use tempfile::TempDir;

use super::server::Redis;
use super::{config, start, status, wait_for_service};

pub fn tests(suite: &mut Suite) {
    suite.test(names_ipv6_and_unix_sockets_work);
    suite.test(a_name_is_resolved_again_at_each_reconnect);
    suite.test(an_acl_user_needs_no_default_user);
    suite.test(a_wrong_password_is_reported_but_not_shown);
    suite.test(tls_verifies_the_server_and_shows_a_client_certificate);
    suite.test(subscriptions_go_to_replicas_by_weight);
    suite.test(a_blacklisted_replica_is_not_used);
    suite.test(two_masters_are_refused_unless_one_is_named_a_replica);
    suite.test(listening_connections_are_pinged);
    suite.test(scripts_are_loaded_only_if_missing_unless_told_otherwise);
}

#[track_caller]
fn expect_delivery(nginx: &Nginx, channel: &str) {
    let mut subscriber = nginx.subscribe(EventSource, channel);
    let large = "x".repeat(900_000);
    for body in ["small", &large] {
        nginx.publish(format!("/pub?id={channel}"), body);
        subscriber.expect([body]);
    }
}

#[track_caller]
fn expect_refusal(upstream: String, reason: &str) -> String {
    let nginx = config(upstream).start();
    nginx.request(Request::post("/pub?id=a", "")).expect(503);
    nginx.wait_for_log(reason);
    nginx.log()
}

fn names_ipv6_and_unix_sockets_work() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let redis = Redis::with("bind 127.0.0.1 -::1");
    let (port, socket) = (redis.port(), redis.path("redis.sock"));
    let ipv6 = if has_ipv6 { "::1" } else { "::ffff:127.0.0.1" };
    let urls = [
        format!("redis://localhost:{port}"),
        format!("[{ipv6}]:{port}"),
        format!("unix:{}", socket.display()),
    ];
    for (number, url) in urls.iter().enumerate() {
        expect_delivery(
            &start(config(format!("nchan_redis_server {url};"))),
            &number.to_string(),
        );
    }
}

fn a_name_is_resolved_again_at_each_reconnect() {
    let redis = Redis::start();
    let hosts = redis.path("hosts");
    fs::write(&hosts, "127.0.0.2 redis.test\n").unwrap();
    let nginx = config(format!("nchan_redis_server redis.test:{};", redis.port()))
        .env("LD_PRELOAD", "libnss_wrapper.so")
        .env("NSS_WRAPPER_HOSTS", hosts.to_str().unwrap())
        .start();
    nginx.request("/pub?id=a").expect(503);
    nginx.wait_for_log("Connection refused");
    // The wrapper reads the file again when its time, in seconds, has changed.
    let moved = redis.path("moved");
    fs::write(&moved, "127.0.0.1 redis.test\n").unwrap();
    fs::File::open(&moved)
        .unwrap()
        .set_modified(UNIX_EPOCH + Duration::from_secs(1))
        .unwrap();
    fs::rename(moved, hosts).unwrap();
    wait_for_service(&nginx);
}

fn an_acl_user_needs_no_default_user() {
    let redis = Redis::with("user default off\nuser al on >p@ss ~* &* +@all");
    let in_url = format!(
        "nchan_redis_server redis://al:p@ss@127.0.0.1:{};",
        redis.port()
    );
    expect_delivery(&start(config(in_url)), "a");
    let in_upstream = redis.directive() + "nchan_redis_username al; nchan_redis_password p@ss;";
    expect_delivery(&start(config(in_upstream)), "b");
}

fn a_wrong_password_is_reported_but_not_shown() {
    let redis = Redis::with("requirepass right");
    let with = |password| format!("nchan_redis_server :{password}@127.0.0.1:{};", redis.port());
    expect_delivery(&start(config(with("right"))), "a");
    assert!(!expect_refusal(with("hunter2"), "refused the login (WRONGPASS)").contains("hunter2"));
    expect_refusal(redis.directive(), "cannot use");
    let error = config("nchan_redis_server :hunter2@host:port;")
        .check()
        .unwrap_err();
    assert!(
        error.contains("the port must be") && !error.contains("hunter2"),
        "{error}"
    );
}

fn tls_verifies_the_server_and_shows_a_client_certificate() {
    require(Feature::BackendTls);
    let directory = TempDir::new().unwrap();
    let pem = directory.path().join("localhost.pem");
    let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - \
                     -subj /CN=localhost -addext subjectAltName=DNS:localhost";
    fs::write(
        &pem,
        run(Command::new("openssl").args(arguments.split_whitespace())),
    )
    .unwrap();
    let redis = Redis::with(&format!(
        "port 0\ntls-port $PORT\ntls-cert-file {pem:?}\ntls-key-file {pem:?}\ntls-ca-cert-file {pem:?}"
    ));
    let at = |host| format!("nchan_redis_server rediss://{host}:{};", redis.port());
    let trust = format!("nchan_redis_ssl_trusted_certificate {pem:?};");
    let identity = format!(
        "nchan_redis_ssl_client_certificate {pem:?}; nchan_redis_ssl_client_certificate_key {pem:?};"
    );

    expect_delivery(&start(config(at("localhost") + &trust + &identity)), "a");
    let named =
        "nchan_redis_ssl on; nchan_redis_ssl_server_name localhost; nchan_redis_ssl_ciphers HIGH;";
    expect_delivery(
        &start(config(redis.directive() + named + &trust + &identity)),
        "b",
    );
    let unverified = "nchan_redis_ssl_verify_certificate off;";
    expect_delivery(
        &start(config(at("127.0.0.1") + unverified + &identity)),
        "c",
    );

    expect_refusal(at("localhost") + &identity, "signed certificate");
    expect_refusal(at("127.0.0.1") + &trust + &identity, "IP address mismatch");
    let misnamed = "nchan_redis_ssl_server_name other;";
    expect_refusal(
        at("localhost") + misnamed + &trust + &identity,
        "ostname mismatch",
    );
    expect_refusal(at("localhost") + &trust, "cannot use");
    let missing = config(at("localhost") + "nchan_redis_ssl_trusted_certificate missing.pem;");
    assert!(missing.check().unwrap_err().contains("missing.pem"));
}

fn subscriptions_go_to_replicas_by_weight() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    for (channel, weights, expected) in [
        ("a", "master=0 slave=1", [0, 1]),
        ("b", "master=1 slave=0", [1, 0]),
    ] {
        // The seed is the replica, which leads to its master.
        let nginx = start(config(format!(
            "{} nchan_redis_subscribe_weights {weights};",
            replica.directive()
        )));
        expect_delivery(&nginx, channel);
        assert_eq!(
            [&master, &replica].map(|redis| redis.listeners(channel)),
            expected
        );
    }

    let nginx = start(config(
        master.directive() + "nchan_redis_subscribe_weights master=0;",
    ));
    let mut subscriber = nginx.subscribe(EventSource, "c");
    wait_until("the replica to be used", || replica.listeners("c") == 1);
    replica.call("REPLICAOF NO ONE");
    nginx.publish("/pub?id=c", "not replicated");
    subscriber.expect(["not replicated"]);
}

fn a_blacklisted_replica_is_not_used() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    let settings = "nchan_redis_subscribe_weights master=0; nchan_redis_discovered_ip_range_blacklist 10.0.0.1 127.0.0.0/8;";
    let nginx = start(config(master.directive() + settings));
    expect_delivery(&nginx, "a");
    assert_eq!(status(&nginx, "redis connected servers"), 2);
    assert_eq!(replica.listeners("a"), 0);
}

fn two_masters_are_refused_unless_one_is_named_a_replica() {
    let (first, second) = (Redis::start(), Redis::start());
    let nginx = config(first.directive() + &second.directive())
        .workers(1)
        .start();
    nginx.wait_for_log("more than one server is master");
    nginx.request(Request::post("/pub?id=a", "")).expect(503);

    let named = format!("nchan_redis_server 127.0.0.1:{} replica;", first.port());
    start(config(named + &second.directive())).publish("/pub?id=a", "here");
    assert_eq!(second.buffer("a"), ["here"]);
}

fn listening_connections_are_pinged() {
    let redis = Redis::start();
    let _nginx = start(config(redis.directive() + "nchan_redis_ping_interval 1s;"));
    wait_until("a ping", || {
        redis
            .query::<String>("CLIENT LIST TYPE pubsub")
            .contains("cmd=ping")
    });
}

fn scripts_are_loaded_only_if_missing_unless_told_otherwise() {
    let redis = Redis::start();
    let commands_with = |setting: &str| {
        redis.call("CONFIG RESETSTAT");
        let _nginx = start(config(redis.directive() + setting).workers(1));
        let stats: String = redis.query("INFO commandstats");
        let lines = stats
            .lines()
            .filter(|line| line.starts_with("cmdstat_script"));
        lines
            .map(|line| {
                line.split(['=', ','])
                    .nth(1)
                    .unwrap()
                    .parse::<u32>()
                    .unwrap()
            })
            .sum::<u32>()
    };
    let (first, again) = (commands_with(""), commands_with(""));
    assert!(again == 1 && first > 1);
    assert_eq!(
        commands_with("nchan_redis_load_scripts_unconditionally on;"),
        first
    );
}
