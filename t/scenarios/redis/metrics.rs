//! What operators see of Redis.

use nchan_t::{METRICS, Request, Suite, Transport};

use super::{Redis, config, start};
use crate::monitoring::check_backend;

pub fn tests(suite: &mut Suite) {
    suite.test(monitoring_shows_its_health_and_commands);
    suite.test(monitoring_counts_an_upstream_once_for_all_its_namespaces);
}

fn monitoring_shows_its_health_and_commands() {
    let redis = Redis::start();
    let config = config(redis.directive());
    check_backend(config, "redis", "store", || redis.kill(), || redis.run());
}

fn monitoring_counts_an_upstream_once_for_all_its_namespaces() {
    let redis = Redis::start();
    let other =
        "location = /other { nchan_pubsub; nchan_channel_id a; nchan_redis_namespace other; }";
    let nginx = start(config(redis.directive()).server(METRICS).server(other));
    let before = nginx.metrics().sum("backend_command_seconds_count") as u64;
    let _subscriber = nginx.subscribe_at(Transport::EventSource, "/other");
    nginx.request(Request::post("/other", "x")).expect(201);
    nginx.publish("/pub?id=a", "x");
    let commands = "backend_command_seconds_count{backend=redis,upstream=store}";
    let up = "backend_up{backend=redis,upstream=store}";
    nginx.wait_for_metrics(&[(commands, before + 2), (up, 1)]);
    let text = nginx.request("/metrics").text();
    assert_eq!(text.matches("\nnchan_backend_up{").count(), 1);
}
