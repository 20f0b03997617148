//! Redis fails, or is rearranged, while two servers publish steadily.

use nchan_t::{Nginx, Signal, Suite, wait_until};

use super::server::{Cluster, Redis};
use super::traffic::during;
use super::{config, pair, start};

pub fn tests(suite: &mut Suite) {
    suite.test(cut_connections_lose_and_repeat_nothing);
    suite.test(flushed_scripts_are_loaded_again);
    suite.test(a_restart_with_its_data_loses_nothing);
    suite.test(delivery_goes_on_when_redis_comes_back_empty);
    suite.test(a_promoted_replica_is_found);
    suite.test(a_demoted_master_is_left);
    suite.test(sentinel_leads_to_the_new_master);
    suite.each([Failure::Dies, Failure::Hangs], a_cluster_fails_over);
    suite.each(["+info", "-info"], a_planned_cluster_failover_loses_nothing);
    suite.test(moving_slots_loses_nothing);
}

fn servers(upstream: String) -> [Nginx; 2] {
    [(); 2].map(|()| start(config(&upstream)))
}

/// Waits until every worker has found the replicas too.
fn wait_for_connections(servers: &[Nginx; 2], count: u64) {
    for nginx in servers {
        let expected = count * nginx.workers().len() as u64;
        wait_until("all servers to be discovered", || {
            super::status(nginx, "redis connected servers") == expected
        });
    }
}

fn cut_connections_lose_and_repeat_nothing() {
    let redis = Redis::start();
    let record = during(&pair(&redis), &["a"], |traffic| {
        for kind in ["pubsub", "normal", "normal"] {
            redis.call(format!("CLIENT KILL TYPE {kind}"));
            traffic.expect_service();
        }
    });
    record.expect_lossless("a", &redis.buffer("a"));
}

fn flushed_scripts_are_loaded_again() {
    let redis = Redis::start();
    let record = during(&pair(&redis), &["a"], |traffic| {
        redis.call("SCRIPT FLUSH");
        traffic.expect_service();
    });
    record.expect_lossless("a", &redis.buffer("a"));
}

fn a_restart_with_its_data_loses_nothing() {
    let redis = Redis::with("appendonly yes\nappendfsync no");
    let servers = pair(&redis);
    let record = during(&servers, &["a"], |traffic| {
        redis.kill();
        servers[0].wait_for_log("cannot use");
        redis.run();
        traffic.expect_service();
    });
    record.expect_lossless("a", &redis.buffer("a"));
}

fn delivery_goes_on_when_redis_comes_back_empty() {
    let redis = Redis::start();
    let record = during(&pair(&redis), &["a"], |traffic| {
        redis.kill();
        redis.run();
        // Delivery waits a second for this. The simulation, whose clock is exact, times the whole.
        wait_until("the loss to be noted", || {
            redis.query::<Option<u64>>("HGET nchan:publishers lost") > Some(0)
        });
        traffic.expect_service();
    });
    record.expect_delivered("a", &redis.buffer("a"));
}

fn a_promoted_replica_is_found() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    let servers = pair(&master);
    wait_for_connections(&servers, 2);
    let record = during(&servers, &["a", "b"], |traffic| {
        master.kill();
        replica.call("REPLICAOF NO ONE");
        traffic.expect_service();
    });
    for channel in ["a", "b"] {
        record.expect_delivered(channel, &replica.buffer(channel));
    }
}

fn a_demoted_master_is_left() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    let servers = servers(master.directive() + &replica.directive());
    let record = during(&servers, &["a", "b"], |traffic| {
        master.call("FAILOVER");
        replica.wait_for_info("role:master");
        traffic.expect_service();
    });
    for channel in ["a", "b"] {
        record.expect_lossless(channel, &replica.buffer(channel));
    }
}

fn sentinel_leads_to_the_new_master() {
    let master = Redis::start();
    let replica = Redis::replica_of(&master);
    let sentinel = Redis::sentinel_of(&master);
    sentinel.wait_for_info("slaves=1");
    let gone = "nchan_redis_server 127.0.0.1:$TEST_NGINX_CLOSED_PORT;";
    let servers = servers(format!(
        "{gone} {} nchan_redis_sentinel_master main;",
        sentinel.directive()
    ));
    let record = during(&servers, &["a"], |traffic| {
        master.kill();
        wait_until("the sentinel to name the replica", || {
            let (_, port): (String, u16) = sentinel.query("SENTINEL GET-MASTER-ADDR-BY-NAME main");
            port == replica.port()
        });
        traffic.expect_service();
        // It comes back believing that it is master.
        master.run();
        traffic.expect_service();
    });
    record.expect_delivered("a", &replica.buffer("a"));
}

#[derive(Clone, Copy, Debug)]
enum Failure {
    Dies,
    Hangs,
}

fn a_cluster_fails_over(failure: Failure) {
    let cluster = Cluster::start().with_replica();
    let [failing, other, _] = &cluster.channels();
    let servers = servers(cluster.directive());
    let record = during(&servers, &[failing, other], |traffic| {
        wait_for_connections(&servers, 4);
        match failure {
            Failure::Dies => cluster.0[0].kill(),
            Failure::Hangs => cluster.0[0].signal(Signal::STOP),
        }
        cluster.0[3].wait_for_info("role:master");
        traffic.expect_service();
    });
    record.expect_delivered(failing, &cluster.0[3].buffer(failing));
    record.expect_lossless(other, &cluster.0[1].buffer(other));
}

fn a_planned_cluster_failover_loses_nothing(rule: &str) {
    let cluster = Cluster::start().with_replica();
    for node in &cluster.0 {
        node.call("ACL SETUSER nchan on nopass ~* &* +@all");
    }
    let [channel, ..] = &cluster.channels();
    let login = "nchan_redis_username nchan; nchan_redis_password any;";
    let servers = servers(cluster.directive() + login);
    let record = during(&servers, &[channel], |traffic| {
        wait_for_connections(&servers, 4);
        // It comes this late, since without INFO a failover just after the very first start is a gap.
        for node in &cluster.0 {
            node.call(format!("ACL SETUSER nchan {rule}"));
            node.call("CLIENT KILL USER nchan");
        }
        traffic.expect_service();
        wait_for_connections(&servers, 4);
        cluster.0[3].call("CLUSTER FAILOVER");
        cluster.0[3].wait_for_info("role:master");
        traffic.expect_service();
    });
    record.expect_lossless(channel, &cluster.0[3].buffer(channel));
}

fn moving_slots_loses_nothing() {
    let cluster = Cluster::start();
    let [first, second, _] = &cluster.channels();
    let record = during(&servers(cluster.directive()), &[first, second], |traffic| {
        cluster.move_slot(first, 0, 2, || ());
        traffic.expect_service();
        // Here publishers have to follow ASK.
        cluster.move_slot(second, 1, 2, || traffic.flow());
        traffic.expect_service();
    });
    for channel in [first, second] {
        record.expect_lossless(channel, &cluster.0[2].buffer(channel));
    }
}
