//! Losses that only the list of publishers can show, and changes to it that are none.

use std::rc::Rc;

use super::deployment::Layout;
use super::node::Node;
use super::settled;
use super::site::{Fault, Plan, Site, reload};
use crate::sim::{self, for_seeds, ms};

/// A message to "a" is lost in a failover, along with the first server, which published it. The other hears nothing.
async fn lose_with_publisher(site: &Site, master: &Rc<Node>, replica: &Rc<Node>) {
    site.routes(1).iter().for_each(|route| route.cut());
    replica.is_link_stalled.set(true);
    site.publish_to("a").await;
    site.servers[0].stop();
    master.kill();
    site.redis.promote(replica);
    site.routes(1).iter().for_each(|route| route.mend());
    site.world.pause(6000).await;
    site.servers[0].start_worker();
}

#[test]
fn what_a_failover_loses_is_told_after_its_publisher_has_exited() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        site.assert_recovery().await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        master.kill();
        for _ in 0..=world.below(2) {
            reload(&site.servers[0]).await;
        }
        world.pause(15_000).await;
        site.redis.promote(replica);
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_failover_loses_with_its_publisher_is_told_before_what_follows() {
    for_seeds(20, async |world| {
        let layout = *world.pick(&[Layout::Replicated, Layout::Cluster]);
        let site = settled(&world, layout, Plan::distributed(&world)).await;
        site.assert_recovery().await;
        // The last two nodes are the shard of "a".
        let [master, replica] = site.redis.nodes.last_chunk().unwrap();
        site.subscribers[0].hang_up(ms(9000));
        lose_with_publisher(&site, master, replica).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_failover_loses_before_all_workers_know_of_a_reshard_is_told() {
    for_seeds(60, async |world| {
        let site = settled(&world, Layout::Cluster, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        site.assert_recovery().await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(9000)));
        if world.one_in(2) {
            site.routes(1).iter().for_each(|route| route.cut());
        }
        // Its slot becomes the highest of the first shard, whose list of workers begins anew there.
        site.redis.move_slot(b"{channel:/a}");
        let [master, replica] = site.redis.nodes.first_chunk().unwrap();
        world.pause(1500).await;
        lose_with_publisher(&site, master, replica).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_failover_loses_after_a_list_has_moved_with_its_slot_is_told() {
    for_seeds(10, async |world| {
        let site = settled(&world, Layout::Cluster, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        site.redis.move_slot(b"{channel:/a}");
        site.assert_recovery().await;
        world.sleep(ms(25_000)).await;
        world.pause(5000).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(9000)));
        // That is the last slot of all, so the second shard's list becomes the first's.
        site.redis.move_slot(b"{39296}");
        let [master, replica] = site.redis.nodes.first_chunk().unwrap();
        // Only the second server reads the slot map again at once.
        site.routes(1).iter().for_each(|route| route.reset());
        world.sleep(ms(300)).await;
        lose_with_publisher(&site, master, replica).await;
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_failover_loses_before_all_workers_are_back_on_a_flushed_list_is_told() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        master.flush();
        reload(&site.servers[1]).await;
        site.assert_recovery().await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(5000)));
        lose_with_publisher(&site, master, replica).await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_planned_failover_just_after_a_reload_is_no_gap() {
    for_seeds(20, async |world| {
        let plan = Plan {
            servers: 1,
            ..Plan::distributed(&world).keeping_all()
        };
        let site = settled(&world, Layout::Replicated, plan).await;
        site.assert_recovery().await;
        // The new workers need several round trips to get on the list, and the old ones one to leave.
        site.routes(0).iter().for_each(|it| it.delay(ms(10)));
        let server = site.servers[0].clone();
        world.spawn(async move { reload(&server).await });
        world.sleep(ms(30)).await;
        world.pause(100).await;
        site.strike(Fault::PlannedFailover).await;
        world.sleep(ms(3000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}

#[test]
fn a_snapshot_from_before_nginx_started_is_told() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Single, Plan::distributed(&world)).await;
        site.assert_recovery().await;
        let redis = &site.redis.nodes[0];
        site.subscribers.iter().for_each(|it| it.hang_up(ms(3000)));
        for worker in site.servers.iter().flat_map(|it| it.workers()) {
            worker.quit(false).await;
        }
        let snapshot = redis.databases.borrow().clone();
        site.servers[0].start_worker();
        site.publish_to("a").await;
        site.servers.iter().for_each(|server| server.stop());
        redis.kill();
        redis.databases.replace(snapshot);
        redis.start();
        site.servers.iter().for_each(|it| _ = it.start_worker());
        site.assert_recovery().await;
    });
}

#[test]
fn a_list_that_began_anew_is_not_taken_for_the_one_that_was_lost() {
    for_seeds(10, async |world| {
        let site = settled(&world, Layout::Single, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        let (redis, other) = (&site.redis.nodes[0], &site.servers[1]);
        site.routes(0).iter().for_each(|route| route.cut());
        let worker = other.any_worker().unwrap();
        assert!(sim::publish(&site.model, &worker, "b", 0, site.retention).await);
        other.stop();
        redis.kill();
        redis.databases.take();
        redis.start();
        other.start_worker();
        world.sleep(ms(100)).await;
        // The first server finds the new list only in its second term.
        redis.kill();
        redis.start();
        site.routes(0).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_worker_that_died_before_a_failover_causes_no_notice() {
    for_seeds(20, async |world| {
        let plan = Plan::distributed(&world).keeping_all();
        let layout = *world.pick(&[Layout::Replicated, Layout::Cluster]);
        let site = settled(&world, layout, plan).await;
        site.assert_recovery().await;
        site.strike(Fault::WorkerDies).await;
        world.sleep(ms(100)).await;
        site.strike(Fault::PlannedFailover).await;
        world.sleep(ms(6000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}
