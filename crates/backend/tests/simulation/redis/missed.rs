//! What a server has missed and no later announcement shows. Chance seldom makes these cases.

use std::rc::Rc;

use super::deployment::{Deployment, Layout};
use super::node::Node;
use super::site::{Fault, LARGE, Plan, Site, reload};
use crate::sim::{self, World, for_seeds, ms};

/// Its subscribers are connected, and on a replica if the weights say so.
async fn settled(world: &Rc<World>, layout: Layout, plan: Plan) -> Rc<Site> {
    let site = Site::with_layout(world, layout, plan).await;
    site.await_delivery().await;
    world.sleep(ms(1500)).await;
    site
}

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
fn delivery_is_back_two_seconds_after_an_empty_redis_is() {
    for_seeds(20, async |world| {
        let plan = Plan {
            may_refuse_info: false,
            ..Plan::distributed(&world).keeping_all()
        };
        let site = settled(&world, Layout::Single, plan).await;
        site.assert_recovery().await;
        let master = site.redis.master(0);
        master.kill();
        master.databases.take();
        world.pause(100).await;
        master.start();
        let deadline = world.now() + ms(2000);
        let worker = site.servers[0].any_worker().unwrap();
        while !sim::publish(&site.model, &worker, "a", 0, site.retention).await {
            assert!(world.now() < deadline, "publishes are still refused");
        }
        world.sleep(deadline - world.now()).await;
        site.model.assert_all_delivered();
    });
}

async fn multiplexed_cluster(world: &Rc<World>) -> Rc<Site> {
    let plan = Plan {
        buffer_length: 100,
        has_multiplexed: true,
        ..Plan::distributed(world)
    };
    settled(world, Layout::Cluster, plan).await
}

#[test]
fn what_a_replica_skips_when_it_reloads_is_fetched() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        replica.is_link_stalled.set(false);
        replica.follow(master);
        site.await_delivery().await;
    });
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
fn a_channel_that_is_loaded_again_empty_shows_a_second_flush() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Single, Plan::distributed(&world)).await;
        let (redis, other) = (&site.redis.nodes[0], site.servers[1].any_worker().unwrap());
        site.assert_recovery().await;
        // The first server finds the channel lost while it has no subscribers.
        site.subscribers.iter().for_each(|it| it.hang_up(ms(1500)));
        world.sleep(ms(200)).await;
        redis.flush();
        site.routes(0).iter().for_each(|route| route.reset());
        world.sleep(ms(3000)).await;
        site.routes(0).iter().for_each(|route| route.reset());
        site.routes(0).iter().for_each(|route| route.cut());
        for _ in 0..2 {
            redis.flush();
            assert!(sim::publish(&site.model, &other, "a", 0, site.retention).await);
        }
        site.routes(0).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_new_master_that_a_redirect_names_repeats_no_id_of_a_faster_clock() {
    for_seeds(30, async |world| {
        let network = sim::Network::new(&world);
        let redis = Deployment::start(&world, &network, Layout::Cluster);
        // The last two nodes are the shard of "a".
        let [master, replica] = redis.nodes.last_chunk().unwrap();
        master.skew.set(3000);
        let site = Site::on(&world, &network, &redis, Plan::distributed(&world));
        site.model.allows_late_notices.set(true);
        site.assert_recovery().await;
        world.pause(5000).await;
        site.publish_to("a").await;
        world.sleep(ms(10)).await;
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        redis.promote(replica);
        replica.is_link_stalled.set(false);
        site.publish_to("a").await;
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
fn a_wait_on_an_empty_channel_is_judged_by_the_clock_of_redis() {
    for_seeds(40, async |world| {
        let network = sim::Network::new(&world);
        let redis = Deployment::start(&world, &network, Layout::Single);
        // So the channels begin with a gap, and have no id for a subscriber to resume from.
        redis.nodes[0].refuses_info.set(true);
        let plan = Plan {
            buffer_length: 0,
            ..Plan::distributed(&world)
        };
        let site = Site::on(&world, &network, &redis, plan);
        site.servers[0].skew.set(4000);
        site.await_delivery().await;
        world.pause(3000).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(100)));
        site.publish_to("a").await;
        site.assert_recovery().await;
    });
}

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
fn a_master_that_is_promoted_again_repeats_no_id_of_the_one_between() {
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
        first.is_link_stalled.set(true);
        // The first of these has a high tag, and the second begins a second.
        for _ in 0..2 {
            world.sleep(ms(1500)).await;
            site.publish_to("a").await;
        }
        second.kill();
        site.redis.promote(first);
        site.publish_to("a").await;
        site.assert_recovery().await;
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

#[test]
fn a_new_worker_repeats_no_id_that_another_server_has_lost() {
    for_seeds(100, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        site.model.allows_late_notices.set(true);
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        let other = site.servers[1].any_worker().unwrap();
        assert!(sim::publish(&site.model, &other, "a", 0, site.retention).await);
        site.routes(1).iter().for_each(|route| route.cut());
        master.kill();
        reload(&site.servers[0]).await;
        site.redis.promote(replica);
        world.sleep(ms(250)).await;
        site.publish_to("a").await;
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

#[test]
fn a_delete_reaches_a_server_that_was_cut_off() {
    for_seeds(40, async |world| {
        let plan = Plan {
            subscribers_roam: false,
            ..Plan::distributed(&world)
        };
        let layout = *world.pick(&[Layout::Single, Layout::Replicated, Layout::Cluster]);
        let site = settled(&world, layout, plan).await;
        let perhaps_publish = async || {
            if world.one_in(2) {
                site.publish_to("a").await;
            }
            world.sleep(ms(10)).await;
        };
        perhaps_publish().await;
        site.routes(1).iter().for_each(|route| route.cut());
        perhaps_publish().await;
        let worker = site.servers[0].any_worker().unwrap();
        assert!(sim::delete(&site.model, &worker, "a").await);
        perhaps_publish().await;
        site.routes(1).iter().for_each(|route| route.mend());
        world.sleep(ms(2000)).await;
        for subscriber in &site.subscribers {
            assert_eq!(subscriber.deletes(), usize::from(subscriber.channel == "a"));
        }
        site.assert_recovery().await;
    });
}

#[test]
fn a_shard_that_restarts_takes_no_ids_from_a_faster_clock() {
    for_seeds(10, async |world| {
        let site = Site::with_layout(&world, Layout::Cluster, Plan::distributed(&world)).await;
        let (fast, of_a) = (&site.redis.nodes[0], &site.redis.nodes[2]);
        fast.skew.set(30_000);
        site.assert_recovery().await;
        of_a.kill();
        of_a.start();
        site.redis.nodes[3].follow(of_a);
        world.sleep(ms(3000)).await;
        for _ in 0..4 {
            for server in &site.servers {
                let worker = server.any_worker().unwrap();
                assert!(sim::publish(&site.model, &worker, "a", 0, site.retention).await);
                of_a.flush();
                world.sleep(ms(10)).await;
            }
        }
    });
}

/// Publishes `count` messages at once, and waits until all are accepted.
async fn burst(site: &Site, server: usize, count: usize) {
    let worker = site.servers[server].any_worker().unwrap();
    let size = |_| if site.world.one_in(50) { LARGE } else { 0 };
    let publish = |size| sim::publish(&site.model, &worker, "a", size, site.retention);
    for is_accepted in Vec::from_iter((0..count).map(size).map(publish)) {
        assert!(is_accepted.await);
    }
}

#[test]
fn a_burst_between_two_losses_repeats_no_id() {
    for_seeds(20, async |world| {
        let layout = *world.pick(&[Layout::Single, Layout::Replicated, Layout::Cluster]);
        let site = settled(&world, layout, Plan::distributed(&world)).await;
        for round in 0..4 {
            burst(&site, round % 2, *world.pick(&[1, 40, 100])).await;
            let masters = site.redis.nodes.iter().filter(|it| it.master().is_none());
            masters.for_each(|master| master.flush());
        }
        site.assert_recovery().await;
    });
}

#[test]
fn a_multiplexed_id_does_not_go_back_to_what_one_server_has_missed() {
    for_seeds(20, async |world| {
        let site = multiplexed_cluster(&world).await;
        site.assert_recovery().await;
        site.routes(1)[..2].iter().for_each(|route| route.cut());
        site.publish_to("b").await;
        let keys = site.redis.nodes[0].databases.borrow()[0]
            .0
            .clone()
            .into_keys();
        keys.filter(|key| key.starts_with(b"{channel:/b}:msg:"))
            .for_each(|key| site.redis.nodes[0].evict(key));
        for round in 0..20 {
            if round == 8 {
                site.routes(1).iter().for_each(|route| route.mend());
            }
            site.publish_to("a").await;
            world.sleep(ms(200)).await;
        }
        site.assert_recovery().await;
    });
}

#[test]
fn a_multiplexed_resume_repeats_nothing_where_one_channel_is_behind() {
    for_seeds(20, async |world| {
        let site = multiplexed_cluster(&world).await;
        // The first two nodes are the shard of "b".
        site.routes(1)[..2].iter().for_each(|route| route.cut());
        site.publish_to("b").await;
        for _ in 0..3 {
            // In the second of a fetch, an id says no more of "b" than that nothing of it is missing.
            world.sleep(ms(1100)).await;
            site.routes(0).iter().for_each(|route| route.reset());
            world.sleep(ms(50)).await;
            for _ in 0..4 {
                site.publish_to("a").await;
            }
        }
        site.routes(1).iter().for_each(|route| route.mend());
        world.sleep(ms(2000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}
