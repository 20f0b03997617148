//! The tasks that keep looking for masters: in a cluster's slot map, and behind the seeds' addresses.

use std::rc::Rc;
use std::time::Duration;

use super::node::Source;
use super::pool::Pool;
use super::publishers::RENEWAL;
use super::settings::Mode;
use super::stats::Kind;
use crate::backoff::{Backoff, or_never};

/// How long a master has to be missing before the seeds are dialled again, and between such attempts.
const REDIAL: Duration = Duration::from_secs(2);

/// Reads the slot map from one node after another: seldom while all is well, and at the pace of
/// recovery while a master is missing or a server has contradicted the map.
pub async fn track_slots(pool: Rc<Pool>) {
    let (host, settings) = (&pool.context.host, &pool.context.settings);
    let mut check = Backoff::new(settings.cluster_check);
    let mut recovery = Backoff::new(settings.cluster_recovery);
    let mut failing_since = None;
    loop {
        if !pool.is_cluster() {
            pool.slots_outdated.notified().await;
        } else if pool.is_healthy() {
            recovery.reset();
            failing_since = None;
            let mut delay = or_never(check.next_delay(host.random()));
            if settings.mode == Mode::Distributed {
                // Workers agree on each shard's list of publishers only if they agree on the map.
                delay = delay.min(RENEWAL);
            }
            if host
                .timeout(delay, pool.slots_outdated.notified())
                .await
                .is_none()
            {
                ask_any_node(&pool, Kind::ClusterCheck);
                continue;
            }
        }
        check.reset();
        let since = *failing_since.get_or_insert(host.now());
        if host.now() - since >= or_never(settings.cluster_max_failing_time) {
            failing_since = None;
            for session in pool.sessions(&[Source::Seed, Source::Discovered]) {
                session
                    .end("the cluster has been failing for nchan_redis_cluster_max_failing_time");
            }
        } else {
            ask_any_node(&pool, Kind::ClusterRecover);
        }
        host.sleep(recovery.next_delay(host.random())).await;
    }
}

fn ask_any_node(pool: &Rc<Pool>, kind: Kind) {
    let mut sessions = pool.sessions(&[Source::Seed, Source::Discovered]);
    sessions.retain(|session| session.identity().is_cluster);
    let mut random = fastrand::Rng::with_seed(pool.context.host.random());
    if let Some(session) = random.choice(sessions) {
        pool.read_slots(session, kind);
    }
}

/// While a master is missing, has the seeds that are of no use dialled again. A name or a load
/// balancer may lead to the new master by now, while the old connection stays where it was.
pub async fn redial_seeds(pool: Rc<Pool>) {
    let host = &pool.context.host;
    loop {
        if pool.is_healthy() {
            pool.changed.notified().await;
            continue;
        }
        let seeds = pool.sessions(&[Source::Seed]);
        let recovered = async {
            while !pool.is_healthy() {
                pool.changed.notified().await;
            }
        };
        // With two rival masters, dialling one again would leave the other alone for a moment, and
        // it would be taken for the true master.
        if host.timeout(REDIAL, recovered).await.is_none() && !pool.routes().has_conflict {
            for seed in seeds.iter().filter(|seed| !pool.routes().uses(seed)) {
                seed.end("there is no usable master, so the address is dialled again");
            }
        }
    }
}
