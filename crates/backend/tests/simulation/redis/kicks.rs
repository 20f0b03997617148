//! Kicks through Redis.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_backend::redis::Mode;

use super::site::Fault::*;
use super::site::{Plan, Site};
use crate::sim::{Moderator, for_seeds, ms};

#[test]
fn every_server_learns_of_every_kick() {
    for_seeds(25, async |world| {
        let plan = Plan {
            mode: *world.pick(&[Mode::Distributed, Mode::NoStore]),
            servers: 3,
            subscribers_roam: false,
            ..Plan::distributed(&world)
        };
        let site = Site::start(&world, plan).await;
        let moderator = Moderator::start(&site.servers);
        let kicked = Rc::new(RefCell::new(Vec::new()));
        let faults = [
            Network,
            Flush,
            Eviction,
            PlannedFailover,
            Crash,
            RestartWithLoss,
            Reload,
            WorkerDies,
        ];
        for _ in 0..8 {
            let (moderator, kicked, pause) = (moderator.clone(), kicked.clone(), world.clone());
            world.spawn(async move {
                pause.pause(1000).await;
                let user = moderator.kick().await;
                kicked.borrow_mut().extend(user);
            });
            site.strike(*world.pick(&faults)).await;
            world.pause(300).await;
        }
        world.sleep(ms(15_000)).await;
        let mut kicked = kicked.take();
        moderator.assert_agreement(&kicked).await;

        for server in &site.servers {
            kicked.push(moderator.assert_prompt_kick().await);
            server.stop();
            server.start_worker();
            moderator
                .assert_learns_before_admitting(server, &kicked)
                .await;
        }
    });
}

#[test]
fn a_kick_that_redis_loses_without_a_trace_still_spreads() {
    for_seeds(10, async |world| {
        let plan = Plan {
            servers: 3,
            ..Plan::distributed(&world)
        };
        let site = Site::start(&world, plan).await;
        let moderator = Moderator::start(&site.servers);
        moderator.assert_agreement(&[]).await;
        let mut kicked = Vec::new();
        // The longer loss takes the first summaries too.
        for milliseconds in [0, 12_000] {
            world.pause(20_000).await;
            moderator.traffic.is_lost.set(true);
            kicked.push(moderator.kick().await.expect("the kick is answered"));
            world.sleep(ms(milliseconds)).await;
            moderator.traffic.is_lost.set(false);
            moderator.assert_agreement(&kicked).await;
        }

        // Servers that agree say so ever more seldom: here, at their 8th, 16th and 32nd tick.
        world.sleep(ms(30_000)).await;
        moderator.traffic.count.take();
        world.sleep(ms(200_000)).await;
        assert!(moderator.traffic.count.get() <= 3 * site.servers.len());
    });
}
