//! Losses in a change of master whose publisher lives to ask the new one.

use super::deployment::Layout;
use super::settled;
use super::site::{LARGE, Plan, reload};
use crate::sim::{self, for_seeds, ms};

#[test]
fn a_replica_that_is_promoted_unnoticed_delivers_nothing_past_a_loss() {
    for_seeds(60, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        site.assert_recovery().await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        master.kill();
        world.pause(300).await;
        site.redis.promote(replica);
        let worker = site.servers[1].any_worker().unwrap();
        sim::publish(&site.model, &worker, "a", 0, site.retention).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_master_lacks_when_it_is_promoted_again_is_told() {
    for_seeds(20, async |world| {
        let plan = Plan {
            may_refuse_info: false,
            ..Plan::distributed(&world)
        };
        let site = settled(&world, Layout::Replicated, plan).await;
        site.model.allows_late_notices.set(true);
        site.assert_recovery().await;
        let (first, second) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        site.redis.promote(second);
        world.sleep(ms(1500)).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(4000)));
        first.is_link_stalled.set(true);
        site.publish_to("a").await;
        site.routes(0)[0].stall();
        second.kill();
        site.redis.promote(first);
        world.sleep(ms(1200)).await;
        let worker = site.servers[1].any_worker().unwrap();
        assert!(sim::publish(&site.model, &worker, "a", 0, site.retention).await);
        site.routes(0)[0].mend();
        site.assert_recovery().await;
    });
}

#[test]
fn what_an_empty_redis_is_reminded_of_is_not_taken_for_all() {
    for_seeds(10, async |world| {
        let site = settled(&world, Layout::Single, Plan::distributed(&world)).await;
        site.publish_to("a").await;
        site.await_delivery().await;
        site.subscribers
            .iter()
            .for_each(|it| it.hang_up(ms(22_000)));
        // Until no server follows the channel, and then until all know that the publisher has left.
        world.sleep(ms(11_000)).await;
        let other = site.servers[1].any_worker().unwrap();
        assert!(sim::publish(&site.model, &other, "a", 0, site.retention).await);
        reload(&site.servers[1]).await;
        world.sleep(ms(6000)).await;
        let redis = &site.redis.nodes[0];
        redis.kill();
        redis.databases.take();
        redis.start();
        site.assert_recovery().await;
    });
}

#[test]
fn a_loss_whose_links_a_second_loss_wipes_out_is_told() {
    for_seeds(40, async |world| {
        let plan = Plan {
            servers: 3,
            buffer_length: 100,
            subscribers_roam: false,
            ..Plan::distributed(&world)
        };
        let site = settled(&world, Layout::Replicated, plan).await;
        site.model.allows_late_notices.set(true);
        site.assert_recovery().await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        // The second server goes on listening to the replica, and takes no note of the failover.
        site.routes(1)[0].stall();
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        site.routes(0).iter().for_each(|route| route.cut());
        master.kill();
        site.redis.promote(replica);
        world.sleep(ms(500)).await;
        let third = site.servers[2].any_worker().unwrap();
        assert!(sim::publish(&site.model, &third, "b", 0, site.retention).await);
        world.pause(300).await;
        // It loses one message, and too short a time for the list of publishers to show that.
        let snapshot = replica.databases.borrow().clone();
        assert!(sim::publish(&site.model, &third, "a", 0, site.retention).await);
        world.sleep(ms(1)).await;
        replica.kill();
        replica.databases.replace(snapshot);
        replica.start();
        site.routes(1)[0].mend();
        world.sleep(ms(500)).await;
        site.routes(0).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_flush_just_after_a_failover_is_told() {
    for_seeds(100, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        if world.one_in(2) {
            site.publish_to("a").await;
        }
        world.pause(1000).await;
        // The second server hears of neither until both are over.
        site.routes(1).iter().for_each(|route| route.cut());
        site.redis.promote(&site.redis.nodes[1]);
        site.publish_to("a").await;
        site.redis.nodes[1].flush();
        site.routes(1).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_former_master_that_is_behind_is_not_taken_for_a_loss() {
    for_seeds(20, async |world| {
        let plan = Plan::distributed(&world).keeping_all();
        let site = settled(&world, Layout::Replicated, plan).await;
        let (first, second) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        site.redis.promote(second);
        world.sleep(ms(1100)).await;
        site.redis.promote(first);
        second.is_link_stalled.set(true);
        // The second message has to be fetched, by servers that have heard the first.
        site.publish_to("a").await;
        let worker = site.servers[0].any_worker().unwrap();
        assert!(sim::publish(&site.model, &worker, "a", LARGE, site.retention).await);
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}
