//! No id is given twice, though Redis loses the last ones.

use super::deployment::{Deployment, Layout};
use super::settled;
use super::site::{LARGE, Plan, Site, reload};
use crate::sim::{self, for_seeds, ms};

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
