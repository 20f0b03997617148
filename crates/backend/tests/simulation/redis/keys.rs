//! Retries with an idempotency key that has been lost. Whoever gets a message again has to be told first.

use std::rc::Rc;

use nchan_backend::redis::Mode;
use nchan_protocol::{IdempotencyKey, LabelsBuf};

use super::site::Fault::{self, *};
use super::site::{Plan, Site};
use crate::sim::{self, World, for_seeds, ms};

fn plan(world: &World, mode: Mode) -> Plan {
    Plan {
        mode,
        servers: if mode == Mode::Backup { 1 } else { 2 },
        ..Plan::distributed(world)
    }
}

/// Publishes the message with this number, and the same key each time.
async fn attempt(site: &Site, number: usize) {
    let mut labels = LabelsBuf::default();
    labels.set_key(IdempotencyKey::new(number.to_string().as_bytes()).unwrap());
    if let Some(worker) = site.world.pick(&site.servers).any_worker() {
        let message = ("a", number);
        let answer = sim::publish_labelled(&site.model, &worker, message, &labels, site.retention);
        answer.await.ok();
    }
}

/// Publishes a few messages with keys, and tries each again for several seconds.
fn publish_with_late_retries(site: &Rc<Site>) {
    for _ in 0..*site.world.pick(&[1, 2, 6]) {
        let (site, world) = (site.clone(), site.world.clone());
        world.clone().spawn(async move {
            world.pause(2000).await;
            let number = site.model.publishing("a", "a publisher that retries");
            for _ in 0..4 {
                attempt(&site, number).await;
                world.pause(*world.pick(&[100, 1500, 4000])).await;
            }
        });
    }
}

async fn endure(world: &Rc<World>, plan: Plan, faults: &[Fault]) {
    let site = Site::start(world, plan).await;
    site.model.allows_late_notices.set(true);
    site.model.may_lose_keys.set(true);
    site.await_delivery().await;
    publish_with_late_retries(&site);
    site.endure(faults).await;
    world.sleep(ms(12_000)).await;
    site.assert_recovery().await;
}

#[test]
fn a_retry_after_a_flush_or_an_eviction_is_told() {
    for_seeds(100, async |world| {
        let faults = [
            Flush,
            Eviction,
            Eviction,
            Network,
            HangUp,
            Reload,
            NginxCrashes,
        ];
        endure(&world, plan(&world, Mode::Distributed), &faults).await;
    });
}

#[test]
fn a_retry_after_a_failover_or_a_restart_is_told() {
    for_seeds(100, async |world| {
        let faults = [
            Crash,
            Crash,
            RestartWithLoss,
            HostDies,
            Flush,
            Network,
            HangUp,
            Reload,
        ];
        endure(&world, plan(&world, Mode::Distributed), &faults).await;
    });
}

#[test]
fn a_retry_without_storage_is_told() {
    for_seeds(60, async |world| {
        let faults = [
            Flush,
            Eviction,
            Eviction,
            Crash,
            RestartWithLoss,
            HangUp,
            Reload,
        ];
        endure(&world, plan(&world, Mode::NoStore), &faults).await;
    });
}

#[test]
fn a_retry_after_a_backup_is_loaded_is_told() {
    for_seeds(100, async |world| {
        let faults = [
            NginxRestarts,
            NginxRestarts,
            NginxCrashes,
            Eviction,
            Flush,
            Network,
            HangUp,
        ];
        endure(&world, plan(&world, Mode::Backup), &faults).await;
    });
}

#[test]
fn a_retry_after_a_second_restart_of_a_backup_is_told() {
    for_seeds(10, async |world| {
        let plan = Plan {
            buffer_length: 3,
            ..plan(&world, Mode::Backup)
        };
        let site = Site::start(&world, plan).await;
        site.model.may_lose_keys.set(true);
        site.assert_recovery().await;
        world.sleep(ms(3000)).await;
        let number = site.model.publishing("a", "a publisher that retries");
        attempt(&site, number).await;
        for _ in 0..3 {
            site.publish_to("a").await;
        }
        world.sleep(ms(100)).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(6000)));
        site.strike(NginxRestarts).await;
        attempt(&site, number).await;
        site.strike(NginxRestarts).await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_channel_with_keys_that_is_left_for_a_moment_brings_no_notice() {
    for_seeds(20, async |world| {
        let plan = Plan {
            buffer_length: 0,
            subscribers_roam: false,
            may_refuse_info: false,
            ..plan(&world, Mode::Distributed)
        };
        let site = Site::start(&world, plan).await;
        site.await_delivery().await;
        attempt(&site, site.model.publishing("a", "a publisher")).await;
        world.sleep(ms(1000)).await;
        world.pause(5000).await;
        site.subscribers[..2]
            .iter()
            .for_each(|it| it.hang_up(ms(7000)));
        world.sleep(ms(8000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}

#[test]
fn a_key_that_has_expired_is_not_missed_by_a_backup() {
    for_seeds(4, async |world| {
        let plan = Plan {
            may_refuse_info: false,
            ..plan(&world, Mode::Backup).keeping_all()
        };
        let site = Site::start(&world, plan).await;
        site.assert_recovery().await;
        for wait in [240_000, 120_000] {
            attempt(&site, site.model.publishing("a", "a publisher")).await;
            world.sleep(ms(wait)).await;
        }
        site.strike(NginxRestarts).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}

#[test]
fn keys_at_any_interval_bring_no_notice() {
    for_seeds(4, async |world| {
        let mode = *world.pick(&[Mode::Distributed, Mode::NoStore]);
        let plan = Plan {
            subscribers_roam: mode != Mode::NoStore,
            may_refuse_info: false,
            ..plan(&world, mode)
        };
        let site = Site::start(&world, plan).await;
        site.assert_recovery().await;
        world.pause(300_000).await;
        for _ in 0..4 {
            attempt(&site, site.model.publishing("a", "a publisher")).await;
            let seconds = *world.pick(&[240, 299, 300, 300, 301, 360, 600]);
            world.sleep(ms(seconds * 1000)).await;
            world.pause(1000).await;
        }
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}

#[test]
fn keys_that_are_kept_bring_no_notice() {
    for_seeds(12, async |world| {
        let mode = *world.pick(&[Mode::Distributed, Mode::Backup, Mode::NoStore]);
        let plan = Plan {
            subscribers_roam: mode != Mode::NoStore,
            may_refuse_info: false,
            ..plan(&world, mode).keeping_all()
        };
        let site = Site::start(&world, plan).await;
        site.assert_recovery().await;
        world.sleep(ms(2000)).await;
        // Long enough for keys to expire, one period after another.
        for _ in 0..3 {
            publish_with_late_retries(&site);
            world.sleep(ms(20_000)).await;
            world.pause(*world.pick(&[1000, 400_000])).await;
        }
        if mode == Mode::Backup {
            publish_with_late_retries(&site);
            world.sleep(ms(3000)).await;
            site.strike(NginxRestarts).await;
        }
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
        site.model.assert_each_stored_once();
    });
}
