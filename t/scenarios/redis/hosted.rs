//! What hosted services have: one endpoint for several servers, blocked commands and narrow ACLs.

use std::fs;

use nchan_t::Transport::EventSource;
use nchan_t::{Nginx, Port, Relay, Request, Suite, repository, wait_until};

use super::server::{Cluster, Redis, is_redis_6};
use super::{WITHOUT_INFO, config, start, through};

const LOGIN: &str =
    "nchan_redis_username nchan; nchan_redis_password secret; nchan_redis_namespace app;
    nchan_redis_accurate_subscriber_count on;";

pub fn tests(suite: &mut Suite) {
    suite.each(
        ["distributed", "backup", "nostore"],
        the_documented_acl_is_enough,
    );
    suite.test(the_documented_acl_is_enough_for_a_cluster);
    suite.each(
        [
            "-info",
            "-command -script +script|load -cluster +cluster|slots",
        ],
        optional_commands_may_be_blocked,
    );
    suite.test(without_info_a_replica_that_runs_no_scripts_is_no_master);
    suite.each(
        ["-pubsub", "resetkeys ~app:{* ~app:nchan:[^t]*"],
        without_info_workers_agree_on_a_name_though_more_is_refused,
    );
    suite.test(without_info_workers_agree_on_a_name_in_a_full_cluster);
    suite.test(a_sentinel_need_only_name_the_master);
    suite.test_if(!is_redis_6(), a_cluster_node_without_a_host_name_is_used);
    suite.test(a_cluster_is_entered_through_a_load_balancer);
    suite.test(an_endpoint_that_follows_the_master_is_dialled_again);
}

#[track_caller]
fn expect_service(nginx: &Nginx, channel: &str) {
    let (target, large) = (&*format!("/pub?id={channel}"), "x".repeat(6000));
    let mut subscriber = nginx.subscribe(EventSource, channel);
    for body in ["small", &large, "last"] {
        let request = Request::get(format!("/keep1?id={channel}"));
        nginx.publish(request.header("Idempotency-Key", &body[..4]), body);
        subscriber.expect([body]);
    }
    nginx
        .subscribe_at(
            EventSource,
            EventSource.request(format!("/who?id={channel}")),
        )
        .receive();
    nginx.request(Request::delete(target)).expect(200);
    assert!(subscriber.expect_end().contains("410"));
}

/// Runs the `ACL SETUSER` of docs/redis.md.
fn add_documented_user(redis: &Redis) {
    let manual = fs::read_to_string(repository().join("docs/redis.md")).unwrap();
    let rules = manual
        .split_once("ACL SETUSER")
        .unwrap()
        .1
        .split_once("```")
        .unwrap()
        .0;
    let mut rules: Vec<_> = rules
        .split_whitespace()
        .filter(|&word| word != "\\")
        .map(|it| it.trim_matches('\''))
        .collect();
    if is_redis_6() {
        rules.retain(|rule| !["+ssubscribe", "+sunsubscribe", "+spublish"].contains(rule));
    }
    redis.try_query::<()>(("ACL", "SETUSER", rules)).unwrap();
}

fn expect_no_denial(redis: &Redis) {
    assert_eq!(redis.query::<Vec<redis::Value>>("ACL LOG"), []);
}

fn the_documented_acl_is_enough(mode: &str) {
    let redis = Redis::start();
    add_documented_user(&redis);
    let upstream = format!(
        "nchan_redis_server 127.0.0.1:{}/1; nchan_redis_storage_mode {mode};",
        redis.port()
    );
    expect_service(&start(config(upstream + LOGIN)), "a");
    expect_no_denial(&redis);
}

fn the_documented_acl_is_enough_for_a_cluster() {
    let cluster = Cluster::start();
    cluster.0.iter().for_each(add_documented_user);
    expect_service(&start(config(cluster.directive() + LOGIN)), "a");
    cluster.0.iter().for_each(expect_no_denial);
}

fn one_node_cluster(settings: &str) -> Redis {
    let redis = Redis::with(&format!("cluster-enabled yes\n{settings}"));
    let slots = Vec::from_iter(0..16_384);
    redis
        .try_query::<()>(("CLUSTER", "ADDSLOTS", slots))
        .unwrap();
    wait_until("the cluster", || {
        redis
            .query::<String>("CLUSTER INFO")
            .contains("cluster_state:ok")
    });
    redis
}

fn optional_commands_may_be_blocked(rules: &str) {
    for redis in [Redis::start(), one_node_cluster("")] {
        redis.call(format!("ACL SETUSER default {rules}"));
        expect_service(&start(config(redis.directive())), "a");
    }
}

fn without_info_a_replica_that_runs_no_scripts_is_no_master() {
    let master = Redis::with(WITHOUT_INFO);
    let nowhere = Port::reserve();
    let stale = Redis::with(WITHOUT_INFO);
    stale.call("CONFIG SET replica-serve-stale-data no");
    stale.call(format!("REPLICAOF 127.0.0.1 {}", nowhere.address().port()));
    let nginx = start(config(stale.directive() + &master.directive() + LOGIN));
    nginx.wait_for_log("cannot use");
    expect_service(&nginx, "a");
}

fn without_info_workers_agree_on_a_name_though_more_is_refused(rules: &str) {
    let redis = Redis::with(WITHOUT_INFO);
    let is_for_all = rules.contains("resetkeys");
    let user = if is_for_all { "nchan" } else { "narrow" };
    redis.call(format!(
        "ACL SETUSER {user} on nopass ~* &* +@all -@dangerous {rules}"
    ));
    let start_as = |user| {
        let login = format!("nchan_redis_username {user}; nchan_redis_password any;");
        start(config(
            redis.directive() + &login + "nchan_redis_namespace app;",
        ))
    };
    let (other, nginx) = (start_as("nchan"), start_as(user));
    expect_service(&other, "a");
    expect_service(&nginx, "b");
    nginx.wait_for_log("does not show which process answers");
}

fn without_info_workers_agree_on_a_name_in_a_full_cluster() {
    let cluster = Cluster::start();
    for node in &cluster.0 {
        node.call("ACL SETUSER nchan on nopass ~* &* +@all -@dangerous");
    }
    let _nginx = start(config(cluster.directive() + LOGIN));
    let wait_for_tokens = || {
        let has_token = |node: &Redis| !node.query::<Vec<String>>("KEYS *:token:*").is_empty();
        wait_until("a token on each node", || cluster.0.iter().all(has_token));
    };
    wait_for_tokens();
    for node in &cluster.0 {
        node.call("CONFIG SET maxmemory 1");
        node.call("FLUSHALL");
    }
    wait_for_tokens();
}

fn a_sentinel_need_only_name_the_master() {
    let master = Redis::start();
    let sentinel = Redis::sentinel_of(&master);
    sentinel.call("ACL SETUSER asker on >secret +sentinel|get-master-addr-by-name");
    let upstream = format!(
        "nchan_redis_server asker:secret@127.0.0.1:{}; nchan_redis_sentinel_master main;",
        sentinel.port()
    );
    expect_service(&start(config(upstream)), "a");
}

fn a_cluster_node_without_a_host_name_is_used() {
    let redis =
        one_node_cluster("cluster-announce-ip 127.0.0.1\ncluster-preferred-endpoint-type hostname");
    expect_service(&start(config(redis.directive())), "a");
}

fn a_cluster_is_entered_through_a_load_balancer() {
    let cluster = Cluster::start();
    let balancer = Relay::to(&cluster.0.iter().map(Redis::port).collect::<Vec<_>>());
    let nginx = start(config(through(&balancer)).workers(1));
    for channel in cluster.channels() {
        expect_service(&nginx, &channel);
    }
}

fn an_endpoint_that_follows_the_master_is_dialled_again() {
    let (old, new) = (Redis::start(), Redis::start());
    let endpoint = Relay::to(&[old.port()]);
    let nginx = start(config(through(&endpoint)).workers(1));
    // The old master stays up, as the replica of an address that leads nginx nowhere.
    let private = Relay::to(&[]);
    endpoint.lead_to(&[new.port()]);
    old.call(format!("REPLICAOF 127.0.0.1 {}", private.port));
    wait_until("a publish to be accepted", || {
        nginx.request(Request::post("/pub?id=a", "moved")).status != 503
    });
    assert_eq!(new.buffer("a"), ["moved"]);
}
