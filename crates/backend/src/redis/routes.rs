//! Which session serves each shard, worked out from what the servers last reported.

use std::rc::Rc;

use super::session::Session;
use super::settings::{Mode, Settings};
use super::topology::{Candidate, elect};
use crate::host::{Address, Host};

#[derive(Default)]
pub struct Routes {
    pub is_cluster: bool,
    pub is_sharded: bool,
    pub is_healthy: bool,
    pub has_conflict: bool,
    /// In the order of the slot map; just one outside a cluster.
    pub shards: Vec<Shard>,
    /// The masters when all were last there, and any since.
    pub known_masters: Vec<Rc<Session>>,
}

impl Routes {
    pub fn masters(&self) -> impl Iterator<Item = &Rc<Session>> + Clone {
        self.shards.iter().filter_map(|shard| shard.master.as_ref())
    }

    pub fn is_master(&self, session: &Rc<Session>) -> bool {
        self.masters().any(|master| Rc::ptr_eq(master, session))
    }

    /// Whether the session's server has been a master, on this connection or an earlier one.
    pub fn was_master(&self, session: &Session) -> bool {
        self.known_masters
            .iter()
            .any(|known| is_same_server(known, session))
    }

    pub fn uses(&self, session: &Rc<Session>) -> bool {
        let mut replicas = self.shards.iter().flat_map(|shard| &shard.replicas);
        self.is_master(session) || replicas.any(|replica| Rc::ptr_eq(replica, session))
    }
}

pub fn is_same_server(first: &Session, second: &Session) -> bool {
    first.identity().run_id == second.identity().run_id
}

/// Whether the replica gets its master's stream of replication, however late.
pub fn follows(replica: &Session, master: &Session) -> bool {
    let (own, masters) = (replica.replication.borrow(), master.replication.borrow());
    !own.is_master && own.is_in_sync && own.history == masters.history
}

#[derive(Default)]
pub struct Shard {
    pub master: Option<Rc<Session>>,
    /// Only those that pass on what the master publishes, and in time.
    replicas: Vec<Rc<Session>>,
}

impl Shard {
    pub fn new(master: Option<Rc<Session>>, others: impl Iterator<Item = Rc<Session>>) -> Self {
        let mut replicas: Vec<Rc<Session>> = Vec::new();
        for other in others {
            if master
                .as_ref()
                .is_some_and(|master| follows(&other, master))
                && !other.lag.get().is_lagging
                && !replicas.iter().any(|known| is_same_server(known, &other))
            {
                replicas.push(other);
            }
        }
        Self { master, replicas }
    }

    /// A server to listen on, drawn by weight; `current` if that is still as good as any.
    pub fn draw(
        &self,
        settings: &Settings,
        host: &dyn Host,
        current: Option<&Rc<Session>>,
    ) -> Option<Rc<Session>> {
        let master = self.master.as_ref()?;
        // A replica can skip announcements, and without storage nothing would show or fill the hole.
        if settings.mode == Mode::NoStore {
            return Some(master.clone());
        }
        let weighted = (self.replicas.iter())
            .map(|replica| (replica, u64::from(settings.replica_weight)))
            .chain([(master, settings.master_weight.into())])
            .filter(|&(_, weight)| weight > 0);
        let is_current = |session| current.is_some_and(|current| Rc::ptr_eq(current, session));
        if weighted.clone().any(|(session, _)| is_current(session)) {
            return current.cloned();
        }
        let mut total = 0;
        let drawn = weighted.fold(master, |drawn, (session, weight)| {
            total += weight;
            if total == weight || host.random() % total < weight {
                session
            } else {
                drawn
            }
        });
        Some(drawn.clone())
    }
}

/// Fills in the one shard outside a cluster. Gives the addresses that should stay in the pool.
pub fn route_standalone(
    routes: &mut Routes,
    before: &Routes,
    settings: &Settings,
    sessions: &[Rc<Session>],
    sentinels: &[Rc<Session>],
) -> Vec<Address> {
    let freshest = sentinels
        .iter()
        .max_by_key(|it| it.replication.borrow().epoch);
    let appointed = freshest.and_then(|it| it.replication.borrow().peers.first().cloned());
    let is_seed = |session: &Session| {
        settings
            .servers
            .iter()
            .any(|seed| seed.address == session.server.address)
    };
    let is_eligible = |session: &Session| match &appointed {
        Some(address) => session.server.address == *address,
        // While no sentinel answers, the last master stays master.
        None => settings.sentinel_master.is_none() || before.was_master(session),
    };
    let eligible = sessions
        .iter()
        .filter(|session| session.is_master() && is_eligible(session));
    let eligible: Vec<_> = eligible.collect();
    let candidates = eligible.iter().map(|session| Candidate {
        id: &session.identity().run_id,
        is_established: is_seed(session) || before.was_master(session),
    });
    let elected = elect(&candidates.collect::<Vec<_>>());
    routes.has_conflict = elected.is_err();
    let master = elected.ok().flatten().map(|index| eligible[index].clone());

    let peers = |session: &Rc<Session>| session.replication.borrow().peers.clone();
    let mut members: Vec<_> = appointed.into_iter().collect();
    if let Some(master) = &master {
        members.push(master.server.address.clone());
        members.extend(peers(master));
    } else if settings.sentinel_master.is_none() {
        members.extend(sessions.iter().flat_map(peers));
    }
    routes.shards = vec![Shard::new(master, sessions.iter().cloned())];
    members
}
