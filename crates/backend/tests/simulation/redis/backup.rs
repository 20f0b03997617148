//! `backup` mode: what a server has after it has started again.

use std::rc::Rc;

use nchan_backend::redis::Mode;

use super::deployment::Layout;
use super::site::Fault::*;
use super::site::{Plan, Site};
use crate::sim::{self, World, for_seeds, ms};

fn plan(world: &World) -> Plan {
    Plan {
        mode: Mode::Backup,
        servers: 1,
        ..Plan::distributed(world)
    }
}

/// A server whose buffers keep all, and whose subscribers have had a message.
async fn running(world: &Rc<World>) -> Rc<Site> {
    let plan = plan(world).keeping_all();
    let site = Site::start(world, plan).await;
    site.assert_recovery().await;
    site
}

async fn mend_and_crash(site: &Site) {
    site.routes(0).iter().for_each(|route| route.mend());
    site.strike(NginxCrashes).await;
    site.assert_recovery().await;
}

#[test]
fn copies_that_die_with_nginx_are_told() {
    for_seeds(20, async |world| {
        let site = running(&world).await;
        site.subscribers
            .iter()
            .for_each(|subscriber| subscriber.hang_up(ms(1000)));
        world.sleep(ms(10)).await;
        site.routes(0).iter().for_each(|route| route.cut());
        site.publish();
        world.sleep(ms(10)).await;
        mend_and_crash(&site).await;
    });
}

#[test]
fn a_copy_that_dies_while_ids_are_ahead_of_the_clock_is_told() {
    for_seeds(20, async |world| {
        let site = running(&world).await;
        world.sleep(ms(3000)).await;
        site.publish_to("a").await;
        site.servers[0].skew.update(|skew| skew - 20_000);
        site.publish_to("a").await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(3000)));
        world.sleep(ms(10)).await;
        site.routes(0).iter().for_each(|route| route.cut());
        site.publish_to("a").await;
        mend_and_crash(&site).await;
    });
}

#[test]
fn a_copy_that_dies_with_a_worker_just_started_is_told() {
    for_seeds(20, async |world| {
        let site = running(&world).await;
        world.sleep(ms(3000)).await;
        // The old workers leave in fewer round trips than a new one needs to connect.
        site.routes(0).iter().for_each(|route| route.delay(ms(20)));
        let publish = async {
            world.sleep(ms(1)).await;
            site.publish();
        };
        futures_lite::future::zip(site.strike(Reload), publish).await;
        mend_and_crash(&site).await;
    });
}

#[test]
fn a_copy_that_dies_with_a_worker_that_never_reached_redis_is_told() {
    for_seeds(20, async |world| {
        let site = running(&world).await;
        world.sleep(ms(3000)).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(8000)));
        world.sleep(ms(10)).await;
        // Only the old workers can reach Redis.
        site.routes(0).iter().for_each(|route| route.refuse_new());
        site.strike(Reload).await;
        world.sleep(ms(2100)).await;
        site.publish_to("a").await;
        mend_and_crash(&site).await;
    });
}

#[test]
fn a_backup_that_has_lost_a_delete_takes_no_ids_back() {
    for_seeds(40, async |world| {
        let plan = plan(&world).keeping_all();
        let site = Site::with_layout(&world, Layout::Replicated, plan).await;
        site.assert_recovery().await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(2000)));
        site.strike(WorkerDies).await;
        site.publish_to("a").await;
        world.sleep(ms(10)).await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        let worker = site.servers[0].any_worker().unwrap();
        assert!(sim::delete(&site.model, &worker, "a").await);
        master.kill();
        site.redis.promote(replica);
        site.publish_to("a").await;
    });
}

#[test]
fn a_last_copy_that_is_evicted_with_its_channel_is_told() {
    for_seeds(20, async |world| {
        let site = running(&world).await;
        // The origin that Redis gives the channel anew then lies before these ids, and shows no loss.
        site.servers[0].skew.set(30_000);
        world.sleep(ms(3000)).await;
        site.publish_to("a").await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(4000)));
        world.sleep(ms(10)).await;
        site.publish_to("a").await;
        site.strike(NginxRestarts).await;
        for master in site.redis.nodes.iter().filter(|it| it.master().is_none()) {
            let keys = master.databases.borrow()[0].0.clone().into_keys();
            let last = keys
                .filter(|key| key.starts_with(b"{channel:/a}:msg:"))
                .max();
            last.into_iter()
                .chain([b"{channel:/a}".into()])
                .for_each(|key| master.evict(key));
        }
        site.assert_recovery().await;
    });
}

#[test]
fn a_load_that_waits_for_a_failover_is_told_what_that_has_lost() {
    for_seeds(40, async |world| {
        let plan = plan(&world).keeping_all();
        let site = Site::with_layout(&world, Layout::Replicated, plan).await;
        site.assert_recovery().await;
        world.sleep(ms(3000)).await;
        site.publish_to("a").await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(4000)));
        world.sleep(ms(1500)).await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        site.strike(NginxRestarts).await;
        // The subscribers come back while there is no master.
        world.sleep(ms(1500)).await;
        master.kill();
        world.pause(3000).await;
        site.redis.promote(replica);
        site.assert_recovery().await;
    });
}

#[test]
fn ids_and_order_are_kept_or_the_gap_is_told() {
    for_seeds(200, async |world| {
        let site = Site::start(&world, plan(&world)).await;
        let faults = [
            NginxRestarts,
            NginxRestarts,
            NginxCrashes,
            Network,
            Network,
            Reload,
            WorkerDies,
            Delete,
            Flush,
            Eviction,
            Crash,
        ];
        site.endure(&faults).await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_reload_brings_no_notice_to_an_empty_channel() {
    for_seeds(30, async |world| {
        let site = Site::start(&world, plan(&world)).await;
        for _ in 0..2 {
            world.sleep(ms(2000)).await;
            world.pause(2000).await;
            site.strike(Reload).await;
        }
        world.sleep(ms(2000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}

#[test]
fn all_is_there_after_a_graceful_restart() {
    for_seeds(30, async |world| {
        let site = running(&world).await;
        site.endure(&[Network]).await;
        world.sleep(ms(2000)).await;
        site.endure(&[NginxRestarts]).await;
        site.assert_recovery().await;
        if !site.may_have_lost_sight() {
            assert_eq!(site.model.notices(), 0);
        }
    });
}
