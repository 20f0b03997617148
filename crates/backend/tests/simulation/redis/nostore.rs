//! `nostore` mode, where nothing that was missed can be fetched.

use std::rc::Rc;

use nchan_backend::redis::Mode;

use super::deployment::Layout;
use super::site::Fault::*;
use super::site::{Plan, Site};
use crate::sim::{self, World, for_seeds, ms};

fn plan(world: &World) -> Plan {
    Plan {
        mode: Mode::NoStore,
        buffer_length: 100,
        ..Plan::distributed(world)
    }
}

async fn replicated(world: &Rc<World>, plan: Plan) -> Rc<Site> {
    let site = Site::with_layout(world, Layout::Replicated, plan).await;
    site.assert_recovery().await;
    world.sleep(ms(1500)).await;
    site
}

#[test]
fn every_interruption_is_told() {
    for_seeds(100, async |world| {
        let site = Site::start(&world, plan(&world)).await;
        let faults = [
            Network,
            ReplicaStalls,
            ReplicaReloads,
            PlannedFailover,
            SlotMoves,
            RestartWithData,
            RestartWithLoss,
            Crash,
            Flush,
            HangUp,
            Reload,
            WorkerDies,
        ];
        site.endure(&faults).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_replica_skips_is_delivered() {
    for_seeds(20, async |world| {
        let site = replicated(&world, plan(&world)).await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        let before = site.model.notices();
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        replica.is_link_stalled.set(false);
        replica.follow(master);
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), before);
    });
}

#[test]
fn a_former_master_announces_nothing() {
    for_seeds(10, async |world| {
        let site = replicated(&world, plan(&world)).await;
        let (subscriber, way_to_master) = (&site.subscribers[0], &site.routes(0)[1]);
        way_to_master.cut();
        site.redis.promote(&site.redis.nodes[1]);
        let (before, worker) = (subscriber.messages(), site.servers[0].any_worker().unwrap());
        assert!(!sim::publish(&site.model, &worker, "a", 0, site.retention).await);
        assert!(subscriber.messages().iter().all(|it| before.contains(it)));
        way_to_master.mend();
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_former_master_skips_is_told() {
    for_seeds(20, async |world| {
        let site = replicated(&world, plan(&world)).await;
        let (former, master) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        site.redis.promote(master);
        former.is_link_stalled.set(true);
        site.publish_to("a").await;
        former.is_link_stalled.set(false);
        former.follow(master);
        site.publish_to("a").await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_master_skips_between_two_of_its_terms_is_told() {
    for_seeds(20, async |world| {
        // Only INFO shows that a master has been a replica between two polls.
        let plan = Plan {
            may_refuse_info: false,
            ..plan(&world)
        };
        let site = replicated(&world, plan).await;
        let (first, second) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        // The other servers send nothing, and so learn of neither change before their next poll.
        let worker = site.servers[1].any_worker().unwrap();
        site.redis.promote(second);
        first.is_link_stalled.set(true);
        assert!(sim::publish(&site.model, &worker, "a", 0, site.retention).await);
        site.redis.promote(first);
        first.is_link_stalled.set(false);
        assert!(sim::publish(&site.model, &worker, "a", 0, site.retention).await);
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_master_skips_is_told_though_only_the_slot_map_shows_its_return() {
    for_seeds(20, async |world| {
        let plan = Plan {
            may_refuse_info: false,
            ..plan(&world)
        };
        let site = Site::with_layout(&world, Layout::Cluster, plan).await;
        site.assert_recovery().await;
        world.pause(8000).await;
        // The last two nodes are the shard of "a".
        let [first, second] = site.redis.nodes.last_chunk().unwrap();
        let publish = async |server: usize| {
            let worker = site.servers[server].any_worker().unwrap();
            sim::publish(&site.model, &worker, "a", 0, site.retention).await
        };
        site.redis.promote(second);
        first.is_link_stalled.set(true);
        assert!(publish(1).await);
        second.kill();
        // Every server is polled in this time, and has nowhere else to listen.
        world.sleep(ms(1100)).await;
        site.redis.promote(first);
        first.is_link_stalled.set(false);
        publish(1).await;
        second.start();
        second.follow(first);
        site.assert_recovery().await;
    });
}
