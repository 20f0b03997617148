//! The Redis backend, against simulated servers that run its real scripts.

mod backup;
mod deployment;
mod ids;
mod keys;
mod keyspace;
mod kicks;
mod missed;
mod multiplexed;
mod new_master;
mod node;
mod nostore;
mod publishers;
mod reply;
mod scripting;
mod site;
mod without_run_id;

use std::rc::Rc;

use self::deployment::{Deployment, Layout};
use self::site::Fault::*;
use self::site::{Plan, Site};
use crate::sim::{self, World, for_seeds, ms};

/// Its subscribers are connected, and on a replica if the weights say so.
async fn settled(world: &Rc<World>, layout: Layout, plan: Plan) -> Rc<Site> {
    let site = Site::with_layout(world, layout, plan).await;
    site.await_delivery().await;
    world.sleep(ms(1500)).await;
    site
}

#[test]
fn what_redis_keeps_is_delivered_without_a_notice() {
    for_seeds(100, async |world| {
        let plan = Plan::distributed(&world).keeping_all();
        let site = Site::start(&world, plan).await;
        site.await_delivery().await;
        let faults = [
            Network,
            Network,
            PlannedFailover,
            SlotMoves,
            ReplicaStalls,
            ReplicaReloads,
            ScriptFlush,
            HangUp,
            Reload,
            WorkerDies,
        ];
        site.endure(&faults).await;
        site.assert_recovery().await;
        // A planned change of master cannot be told from one that lost messages if a server is cut off
        // for seconds, if a publisher dies, or if the list of publishers moves with its slot meanwhile.
        let had = |fault| site.struck.borrow().contains(&fault);
        let refuses_info = site.redis.nodes[0].refuses_info.get();
        let may_be_unsure = match (had(PlannedFailover), had(SlotMoves)) {
            // Without INFO, flushed scripts look like a restart to some workers and not to others.
            _ if refuses_info && had(ScriptFlush) => true,
            // And a new worker that is the first to notice a reshard finds no list, as on a first start.
            (_, true) if refuses_info && (had(Reload) || had(WorkerDies)) => true,
            (false, false) => false,
            (true, _) if had(WorkerDies) || had(SlotMoves) => true,
            _ => site.time_disturbed.get() >= ms(900),
        };
        if !may_be_unsure && !site.may_have_lost_sight() {
            assert_eq!(site.model.notices(), 0);
        }
    });
}

#[test]
fn retries_are_stored_once_while_redis_keeps_its_data() {
    for_seeds(100, async |world| {
        let plan = Plan::distributed(&world).keeping_all();
        let site = Site::start(&world, plan).await;
        site.await_delivery().await;
        let retrier = site.clone();
        world.spawn(async move {
            for _ in 0..12 {
                sim::publish_with_retries(&retrier.model, &retrier.servers, "a", retrier.retention);
                retrier.world.pause(600).await;
            }
        });
        let faults = [
            Network,
            PlannedFailover,
            PlannedFailover,
            RestartWithData,
            SlotMoves,
            ScriptFlush,
            Reload,
            WorkerDies,
        ];
        site.endure(&faults).await;
        world.sleep(ms(5000)).await;
        site.assert_recovery().await;
        site.model.assert_each_stored_once();
    });
}

#[test]
fn a_gap_is_told_before_anything_after_it_is_delivered() {
    for_seeds(400, async |world| {
        let site = Site::start(&world, Plan::distributed(&world)).await;
        // Keys that are lost around a change of master are like a lossy failover: the notice then
        // depends on the publisher, and may be late. The next scenario is about that.
        let of_redis = match world.one_in(3) {
            true => [PlannedFailover, SlotMoves, RestartWithData, Delete],
            false => [Flush, Flush, Eviction, Eviction],
        };
        let others = [
            Network,
            Network,
            Delete,
            ReplicaStalls,
            ReplicaReloads,
            HangUp,
            Reload,
            WorkerDies,
            NginxCrashes,
        ];
        let faults = [&of_redis[..], &others].concat();
        site.endure(&faults).await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_multiplexed_resume_is_exact_when_channels_only_lag() {
    for_seeds(100, async |world| {
        let plan = Plan {
            buffer_length: 100,
            has_multiplexed: true,
            ..Plan::distributed(&world)
        };
        let site = Site::start(&world, plan).await;
        site.await_delivery().await;
        site.endure(&[Network, ReplicaStalls, Reload, WorkerDies])
            .await;
        site.assert_recovery().await;
        if !site.may_have_lost_sight() {
            assert_eq!(site.model.notices(), 0);
        }
    });
}

#[test]
fn a_multiplexed_resume_anywhere_is_exact_or_told() {
    for_seeds(200, async |world| {
        let plan = Plan {
            has_multiplexed: true,
            ..Plan::distributed(&world)
        };
        let site = Site::start(&world, plan).await;
        if site.redis.layout == Layout::Cluster {
            let skew = *world.pick(&[0, 700, 3000]);
            let shard = site.redis.nodes.iter().filter(|node| node.shard == 0);
            shard.for_each(|node| node.skew.set(skew));
        }
        let faults = [Network, Network, ReplicaStalls, Flush, Eviction, Reload];
        site.endure(&faults).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_redis_accepts_and_then_loses_is_told() {
    for_seeds(200, async |world| {
        let plan = Plan {
            subscribers_roam: false,
            // The clocks have to be set before the workers connect.
            may_refuse_info: false,
            ..Plan::distributed(&world)
        };
        let site = Site::start(&world, plan).await;
        // The loss is known only once its publisher has reached the new master.
        site.model.allows_late_notices.set(true);
        // Only a worker that knew the former master can make up for a clock that is behind that one's.
        let has_reloads = world.one_in(2);
        for node in site.redis.nodes.iter().filter(|_| !has_reloads) {
            node.skew.set(*world.pick(&[0, 0, 700, 3000]));
        }
        site.sometimes_refuse_info().await;
        site.await_delivery().await;
        site.endure(&[
            Crash,
            RestartWithLoss,
            Network,
            if has_reloads { Reload } else { HangUp },
        ])
        .await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_redis_loses_is_told_though_its_publisher_is_gone() {
    for_seeds(200, async |world| {
        let site = Site::start(&world, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        site.await_delivery().await;
        let faults = [
            Crash,
            RestartWithLoss,
            PlannedFailover,
            SlotMoves,
            Flush,
            HostDies,
            HostDies,
            Network,
            HangUp,
            WorkerDies,
            NginxRestarts,
        ];
        site.endure(&faults).await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_replica_that_stalls_for_good_is_left() {
    for_seeds(20, async |world| {
        let network = sim::Network::new(&world);
        let redis = Deployment::start(
            &world,
            &network,
            *world.pick(&[Layout::Replicated, Layout::Cluster]),
        );
        let site = Site::on(&world, &network, &redis, Plan::distributed(&world));
        site.await_delivery().await;
        redis
            .nodes
            .iter()
            .for_each(|node| node.is_link_stalled.set(true));
        site.assert_recovery().await;
    });
}

#[test]
fn two_databases_do_not_hear_each_other() {
    for_seeds(20, async |world| {
        let network = sim::Network::new(&world);
        let redis = Deployment::start(&world, &network, Layout::Single);
        let plan = |database| Plan {
            database,
            buffer_length: 100,
            ..Plan::distributed(&world)
        };
        let [quiet, busy] =
            [0, 1].map(|database| Site::on(&world, &network, &redis, plan(database)));
        busy.endure(&[Delete]).await;
        busy.assert_recovery().await;
        quiet.assert_recovery().await;
        assert_eq!(quiet.model.notices(), 0);
    });
}

#[test]
fn presence_ends_as_the_truth() {
    for_seeds(12, async |world| {
        let site = Site::start(&world, Plan::distributed(&world)).await;
        let presence = sim::Presence::start(site.servers.clone());
        let faults = [
            Network,
            PlannedFailover,
            Crash,
            RestartWithLoss,
            Flush,
            Eviction,
            Reload,
            WorkerDies,
            NginxCrashes,
        ];
        site.model.allows_late_notices.set(true);
        site.endure(&faults).await;
        presence.assert_all_know_the_truth().await;
    });
}
