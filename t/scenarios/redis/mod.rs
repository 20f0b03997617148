//! Channels in Redis, against real servers. `TEST_REDIS_SERVER` names another `redis-server`.

mod budget;
mod channels;
mod connecting;
mod format;
mod gaps;
mod hosted;
mod metrics;
mod mixed;
mod modes;
mod multiplexed;
mod outages;
mod recovery;
pub mod server;
mod traffic;

use nchan_t::{Config, Nginx, PUBSUB, Relay, Request, Subscriber, Suite, Transport, wait_until};

use server::Redis;

/// A line for Redis's configuration, which makes the user `nchan`.
const WITHOUT_INFO: &str = "user nchan on nopass ~* &* +@all -@dangerous";

pub fn tests(suite: &mut Suite) {
    channels::tests(suite);
    connecting::tests(suite);
    format::tests(suite);
    budget::tests(suite);
    gaps::tests(suite);
    hosted::tests(suite);
    metrics::tests(suite);
    mixed::tests(suite);
    modes::tests(suite);
    multiplexed::tests(suite);
    outages::tests(suite);
    recovery::tests(suite);
}

/// The usual locations and a few more, all on an upstream with this text in it.
pub fn config(upstream: impl AsRef<str>) -> Config {
    let upstream = upstream.as_ref();
    Config::new(PUBSUB)
        .http(format!("upstream store {{ {upstream} }}"))
        .server(
            "nchan_redis_pass store;
            nchan_redis_pass_inheritable on;
            nchan_message_buffer_length 100000;
            location = /keep0 { nchan_publisher; nchan_channel_id $arg_id; nchan_message_buffer_length 0; }
            location = /keep1 { nchan_publisher; nchan_channel_id $arg_id; nchan_message_buffer_length 1; }
            location = /keep3 { nchan_publisher; nchan_channel_id $arg_id; nchan_message_buffer_length 3; }
            location = /who { nchan_subscriber_info; nchan_channel_id $arg_id; }
            location = /named { nchan_subscriber; nchan_channel_id $arg_id; nchan_subscriber_info_string $arg_name; }
            location = /status { nchan_stub_status; }",
        )
}

/// Starts nginx, and waits until each worker can use Redis.
#[track_caller]
pub fn start(config: Config) -> Nginx {
    let told = "location = /told { nchan_subscriber; nchan_channel_id $arg_id; nchan_subscriber_gap_notice on; }";
    start_as_is(config.server(told))
}

/// The same without a location that C nchan could not load.
#[track_caller]
fn start_as_is(config: Config) -> Nginx {
    let nginx = config.start();
    wait_for_service(&nginx);
    nginx
}

#[track_caller]
fn wait_for_service(nginx: &Nginx) {
    for worker in nginx.workers() {
        let probe = Request::get("/pub?id=probe").worker(worker);
        wait_until("Redis to be usable", || nginx.request(&probe).status == 404);
    }
}

/// Two servers that share one Redis.
fn pair(redis: &Redis) -> [Nginx; 2] {
    [(); 2].map(|()| start(config(redis.directive())))
}

/// Resumes on the channel `a`, and asserts whether the response tells of a gap.
#[track_caller]
fn resume<'a>(nginx: &'a Nginx, id: &str, has_gap: bool) -> Subscriber<'a> {
    let request = Transport::EventSource.of("a").header("Last-Event-ID", id);
    let subscriber = nginx.subscribe_at(Transport::EventSource, request);
    assert_eq!(
        subscriber.head.header("X-Nchan-Gap").is_some(),
        has_gap,
        "a gap after {id}"
    );
    subscriber
}

fn key(channel: &str, suffix: &str) -> String {
    format!("{{channel:/{channel}}}{suffix}")
}

/// A figure of `nchan_stub_status`.
#[track_caller]
fn status(nginx: &Nginx, name: &str) -> u64 {
    let text = nginx.request("/status").text();
    let value = text.lines().find_map(|line| line.strip_prefix(name));
    value.unwrap()[2..].parse().unwrap()
}

/// The directive for a Redis behind this relay.
fn through(relay: &Relay) -> String {
    format!("nchan_redis_server 127.0.0.1:{};", relay.port)
}
