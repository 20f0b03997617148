//! Changes of master where INFO is refused or has no `run_id`.

use std::rc::Rc;

use futures_lite::future::zip;

use super::deployment::{Deployment, Layout};
use super::site::Fault::*;
use super::site::{Plan, Site, reload};
use crate::sim::{self, World, for_seeds, ms};

#[derive(Clone, Copy, PartialEq)]
enum Lack {
    Info,
    RunId,
    /// Nothing at all shows which process answers.
    RunIdAndScript,
}

/// All its processes have the same addresses. The gap of the first start is over.
async fn lacking(world: &Rc<World>, lack: Lack, layout: Layout) -> Rc<Site> {
    let network = sim::Network::new(world);
    let redis = Deployment::start(world, &network, layout);
    for node in &redis.nodes {
        node.has_aslr.set(false);
        node.refuses_info.set(lack == Lack::Info);
        node.hides_run_id.set(true);
        (node.refuses_keyless_scripts).set(lack == Lack::RunIdAndScript);
    }
    let site = Site::on(world, &network, &redis, Plan::distributed(world));
    site.model.allows_late_notices.set(true);
    world.sleep(ms(16_000)).await;
    site.assert_recovery().await;
    world.sleep(ms(1000)).await;
    site
}

async fn endure_losses(world: &Rc<World>, lack: Lack, layouts: &[Layout]) {
    let site = lacking(world, lack, *world.pick(layouts)).await;
    site.endure(&[Crash, RestartWithLoss, HostDies, HangUp])
        .await;
    site.assert_recovery().await;
}

#[test]
fn a_loss_is_told_where_info_is_refused() {
    let layouts = &[Layout::Single, Layout::Replicated, Layout::Cluster];
    for_seeds(20, async |world| {
        endure_losses(&world, Lack::Info, layouts).await
    });
}

#[test]
fn a_loss_is_told_where_info_has_no_run_id() {
    let layouts = &[Layout::Single, Layout::Replicated];
    for_seeds(20, async |world| {
        endure_losses(&world, Lack::RunId, layouts).await
    });
}

#[test]
fn a_loss_is_told_where_nothing_names_the_process() {
    let layouts = &[Layout::Single, Layout::Replicated];
    for_seeds(20, async |world| {
        endure_losses(&world, Lack::RunIdAndScript, layouts).await
    });
}

#[test]
fn what_a_restart_loses_is_told_though_the_process_looks_the_same() {
    for_seeds(24, async |world| {
        let lack = *world.pick(&[Lack::Info, Lack::RunId, Lack::RunIdAndScript]);
        let site = lacking(&world, lack, Layout::Single).await;
        let redis = &site.redis.nodes[0];
        site.subscribers.iter().for_each(|it| it.hang_up(ms(3000)));
        site.routes(1).iter().for_each(|route| route.cut());
        let snapshot = redis.databases.borrow().clone();
        site.publish_to("a").await;
        // The first server is the publisher, and goes down with Redis. So may the other.
        let stopped = &site.servers[..=world.below(2)];
        stopped.iter().for_each(|server| server.stop());
        redis.kill();
        redis.databases.replace(snapshot);
        redis.start();
        site.routes(1).iter().for_each(|route| route.mend());
        stopped.iter().for_each(|server| _ = server.start_worker());
        site.assert_recovery().await;
    });
}

#[test]
fn what_a_master_lacks_when_it_is_promoted_again_is_told() {
    for_seeds(20, async |world| {
        let site = lacking(&world, Lack::Info, Layout::Replicated).await;
        let (first, second) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        site.subscribers.iter().for_each(|it| it.hang_up(ms(5000)));
        // The second server sees the first node lose its role, but no other master.
        site.routes(1)[1].cut();
        site.redis.promote(second);
        first.is_link_stalled.set(true);
        world.sleep(ms(1500)).await;
        site.publish_to("a").await;
        site.servers[0].stop();
        second.kill();
        site.redis.promote(first);
        world.sleep(ms(1500)).await;
        site.servers[0].start_worker();
        site.assert_recovery().await;
    });
}

#[test]
fn a_worker_that_hangs_does_not_vouch_for_a_master_that_is_promoted_again() {
    for_seeds(10, async |world| {
        let site = lacking(&world, Lack::Info, Layout::Replicated).await;
        let (first, second) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        site.subscribers.iter().for_each(|it| it.hang_up(ms(5000)));
        // The first server stays subscribed to the token.
        site.routes(0).iter().for_each(|route| route.stall());
        site.redis.promote(second);
        first.is_link_stalled.set(true);
        world.sleep(ms(1500)).await;
        let other = &site.servers[1];
        let worker = other.any_worker().unwrap();
        assert!(sim::publish(&site.model, &worker, "a", 0, site.retention).await);
        second.kill();
        site.redis.promote(first);
        world.sleep(ms(1000)).await;
        site.routes(0).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_broken_connection_or_a_reload_is_no_gap() {
    for_seeds(10, async |world| {
        let layout = *world.pick(&[Layout::Single, Layout::Replicated, Layout::Cluster]);
        let site = lacking(&world, Lack::Info, layout).await;
        let notices = site.model.notices();
        for servers in [0..1, 0..2] {
            (servers.flat_map(|server| site.routes(server))).for_each(|route| route.reset());
            world.sleep(ms(2000)).await;
            site.strike(Reload).await;
            world.sleep(ms(2000)).await;
            site.assert_recovery().await;
        }
        assert_eq!(site.model.notices(), notices);
    });
}

#[test]
fn a_reload_is_no_gap_though_redis_is_far_away() {
    for_seeds(12, async |world| {
        let site = lacking(&world, Lack::Info, Layout::Single).await;
        let notices = site.model.notices();
        site.redis.nodes[0].refuses_script_exists.set(true);
        let routes = || (0..2).flat_map(|server| site.routes(server));
        routes().for_each(|route| route.delay(ms(25)));
        zip(reload(&site.servers[0]), reload(&site.servers[1])).await;
        world.sleep(ms(5000)).await;
        routes().for_each(|route| route.mend());
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), notices);
    });
}
