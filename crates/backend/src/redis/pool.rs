//! The servers of one upstream: finding them, and knowing which one serves a slot.

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::rc::Rc;
use std::time::Duration;

use redis::Value;
use tokio::sync::Notify;

use super::connection::Event;
use super::context::Context;
use super::node::{Node, Observer, Source};
use super::routes::{Routes, Shard, follows, is_same_server, route_standalone};
use super::session::Session;
use super::stats::{Counter, Kind};
use super::topology::{Replication, SlotMap, redirect};
use crate::backoff::or_never;
use crate::host::{Address, Level};

/// A master that leaves a command unanswered for this long may be about to be replaced.
const STALL: Duration = Duration::from_millis(500);

type Listener = Box<dyn Fn(&Rc<Session>, Event)>;

pub struct Pool {
    pub context: Rc<Context>,
    /// Gets what the servers send unasked.
    pub listener: OnceCell<Listener>,
    nodes: RefCell<Vec<Rc<Node>>>,
    pub slots: RefCell<SlotMap>,
    routes: RefCell<Routes>,
    /// Wakes all its waiters when the routes have been worked out anew.
    pub changed: Notify,
    /// Asks for the slot map to be read again.
    pub slots_outdated: Notify,
    /// When the pool was made, until every server has had its first chance to connect.
    starting: Cell<Option<Duration>>,
}

impl Pool {
    pub fn start(context: &Rc<Context>) -> Rc<Self> {
        let pool = Rc::new(Self {
            context: context.clone(),
            listener: OnceCell::new(),
            nodes: RefCell::default(),
            slots: RefCell::default(),
            routes: RefCell::default(),
            changed: Notify::new(),
            slots_outdated: Notify::new(),
            starting: Cell::new(Some(context.host.now())),
        });
        let settings = &context.settings;
        let seeds = settings.servers.iter().map(|server| {
            let (server, source) = match settings.sentinel_master {
                Some(_) => (server.clone(), Source::Sentinel),
                None => (settings.seed(server), Source::Seed),
            };
            Node::start(context, pool.clone(), server, source)
        });
        pool.nodes.replace(seeds.collect());
        pool.reroute();
        pool
    }

    pub fn routes(&self) -> Ref<'_, Routes> {
        self.routes.borrow()
    }

    pub fn is_cluster(&self) -> bool {
        self.routes().is_cluster
    }

    /// Whether announcements go by SPUBLISH. Every server has to reach the same answer.
    pub fn is_sharded(&self) -> bool {
        self.routes().is_sharded
    }

    /// Whether every slot has a master.
    pub fn is_healthy(&self) -> bool {
        self.routes().is_healthy
    }

    fn is_stalled(&self) -> bool {
        self.routes()
            .masters()
            .any(|master| master.commands.silence() >= STALL)
    }

    /// Until when requests wait for the first connections, if those are still being made.
    pub fn starting_until(&self) -> Option<Duration> {
        let limit = match self.is_cluster() {
            true => self.context.settings.cluster_connect_timeout,
            false => self.context.settings.connect_timeout,
        };
        Some(self.starting.get()? + or_never(limit))
    }

    pub fn master(&self, slot: u16) -> Option<Rc<Session>> {
        self.with_shard(slot, |shard| shard.master.clone())
    }

    /// A server to listen on, drawn by weight; `current` if that is still as good as any.
    pub fn to_listen_on(&self, slot: u16, current: Option<&Rc<Session>>) -> Option<Rc<Session>> {
        let Context { settings, host, .. } = &*self.context;
        self.with_shard(slot, |shard| shard.draw(settings, &**host, current))
    }

    fn with_shard<T>(&self, slot: u16, pick: impl FnOnce(&Shard) -> Option<T>) -> Option<T> {
        let routes = self.routes();
        let index = match routes.is_cluster {
            true => self.slots.borrow().shard_of(slot)?,
            false => 0,
        };
        pick(routes.shards.get(index)?)
    }

    /// The node at an address that some server named, started if it is new and not blacklisted.
    pub fn discover(self: &Rc<Self>, address: &Address) -> Option<Rc<Node>> {
        let (mut nodes, settings) = (self.nodes.borrow_mut(), &self.context.settings);
        if let Some(node) = nodes.iter().find(|node| node.server.address == *address) {
            return Some(node.clone());
        }
        if settings.is_blacklisted(address) {
            return None;
        }
        let server = settings.discovered(address.clone());
        nodes.push(Node::start(
            &self.context,
            self.clone(),
            server,
            Source::Discovered,
        ));
        nodes.last().cloned()
    }

    /// The sessions with the servers that are known in one of these ways.
    pub fn sessions(&self, sources: &[Source]) -> Vec<Rc<Session>> {
        let nodes = self.nodes.borrow();
        let nodes = nodes.iter().filter(|node| sources.contains(&node.source));
        nodes.filter_map(|node| node.session()).collect()
    }

    /// Has everything checked now, after a server's answer showed the routes to be out of date.
    pub fn recheck(&self) {
        if self.is_cluster() {
            self.slots_outdated.notify_one();
        } else {
            self.nodes
                .borrow()
                .iter()
                .for_each(|node| node.poll_now.notify_one());
        }
    }

    /// Asks a cluster node for the slot map. Nothing waits for the answer, since the node may hang.
    pub fn read_slots(self: &Rc<Self>, session: Rc<Session>, kind: Kind) {
        let reply = session
            .commands
            .send(kind, redis::cmd("CLUSTER").arg("SLOTS"));
        let pool = self.clone();
        self.context.host.spawn(Box::pin(async move {
            let address = &session.server.address;
            let map = match reply.await {
                Some(Value::ServerError(error)) => {
                    let message = format_args!("{address} refused CLUSTER SLOTS: {error}");
                    return pool.context.log(Level::Error, message);
                }
                reply => reply.and_then(|reply| SlotMap::parse(&reply, address)),
            };
            // A node that has left the cluster knows no slots.
            if let Some(map) = map.filter(|map| !map.shards.is_empty())
                && *pool.slots.borrow() != map
            {
                pool.slots.replace(map);
                pool.reroute();
            }
        }));
    }

    /// Acts on the details of a MOVED error from `session`.
    pub fn moved(self: &Rc<Self>, session: &Session, slot: u16, details: &str) {
        if let Some(owner) = redirect(details, &session.server.address) {
            let mut slots = self.slots.borrow_mut();
            let known = slots.shard_of(slot).map(|shard| &slots.shards[shard][0]);
            if known != Some(&owner) {
                slots.amend(slot, owner);
                drop(slots);
                self.reroute();
            }
        }
        self.recheck();
    }

    /// Works the routes out from what the servers last reported.
    fn reroute(self: &Rc<Self>) {
        let sessions = self.sessions(&[Source::Seed, Source::Discovered]);
        let before = self.routes.take();
        let mut routes = Routes {
            is_cluster: match sessions.is_empty() {
                true => before.is_cluster,
                false => sessions.iter().any(|it| it.identity().is_cluster),
            },
            ..Routes::default()
        };
        let members = if routes.is_cluster {
            routes.is_sharded = sessions.iter().all(|it| it.identity().has_sharded_pubsub);
            self.route_cluster(&mut routes)
        } else {
            let (settings, sentinels) =
                (&self.context.settings, self.sessions(&[Source::Sentinel]));
            route_standalone(&mut routes, &before, settings, &sessions, &sentinels)
        };
        for address in &members {
            self.discover(address);
        }
        routes.is_healthy = routes.masters().count() == routes.shards.len()
            && (!routes.is_cluster || self.slots.borrow().is_complete());
        self.note_new_masters(&mut routes, &before);
        if routes.has_conflict && !before.has_conflict {
            let message = format_args!("more than one server is master, outside a cluster");
            self.context.log(Level::Error, message);
        }

        // Outside a cluster, the servers we know are the only way to find the next master.
        if routes.is_healthy || routes.is_cluster {
            self.retire_all_but(&members);
        }
        let all_tried = self.nodes.borrow().iter().all(|node| node.is_tried.get());
        let awaits_slots = routes.is_cluster && self.slots.borrow().shards.is_empty();
        if routes.is_healthy || (all_tried && !awaits_slots) {
            self.starting.set(None);
        }
        let mut servers: Vec<_> = sessions.iter().map(|it| &it.identity().run_id).collect();
        servers.sort();
        servers.dedup();
        let stats = &self.context.stats;
        stats.set(Counter::ConnectedServers, servers.len() as u64);
        stats.set(Counter::UnhealthyUpstreams, (!routes.is_healthy).into());

        let is_new_trouble =
            routes.is_cluster != before.is_cluster || (before.is_healthy && !routes.is_healthy);
        self.routes.replace(routes);
        if is_new_trouble {
            self.recheck();
        }
        self.changed.notify_waiters();
    }

    /// Fills in the shards from the slot map. Gives the addresses that should stay in the pool.
    fn route_cluster(self: &Rc<Self>, routes: &mut Routes) -> Vec<Address> {
        let slots = self.slots.borrow();
        let session = |address| {
            let session = self.discover(address)?.session()?;
            if session.identity().is_split {
                session.end("its address leads to more than one server");
                return None;
            }
            Some(session)
        };
        let master = |address| {
            let master = session(address)?;
            // The map can show a promotion before a poll has brought the name that all workers use.
            if master.replication.borrow().awaits_name {
                self.discover(address)?.poll_now.notify_one();
                return None;
            }
            Some(master)
        };
        let shards = slots.shards.iter();
        routes.shards = shards
            .map(|nodes| Shard::new(master(&nodes[0]), nodes[1..].iter().filter_map(session)))
            .collect();
        slots.shards.concat()
    }

    /// Tells former masters that they are, and new ones which ids the former may have given.
    fn note_new_masters(&self, routes: &mut Routes, before: &Routes) {
        for former in before.masters().filter(|former| !routes.is_master(former)) {
            former.demoted.notify_one();
        }
        let (now, mut known) = (self.context.host.now(), before.known_masters.clone());
        // Another shard's ids would take a master's ahead of its own clock, which is all that keeps
        // them apart if it loses its keys.
        let slots = self.slots.borrow();
        let highest_before = |master: &Session| {
            let leads_another_shard = |address: &Address| {
                // After a redirect, the map can still have the new master as the former's replica.
                let mut others =
                    (slots.shards.iter()).filter(|it| !it.contains(&master.server.address));
                others.any(|it| it[0] == *address)
            };
            (before.known_masters.iter())
                .filter(|former| !leads_another_shard(&former.server.address))
                .map(|former| former.identity().high_id(now))
                .max()
        };
        for master in routes.masters() {
            match known.iter_mut().find(|known| is_same_server(known, master)) {
                Some(earlier) if Rc::ptr_eq(earlier, master) => {}
                Some(earlier) => {
                    master.predecessor_id.set(earlier.predecessor_id.get());
                    *earlier = master.clone();
                }
                None => {
                    // While the pool starts, the masters that it meets one by one replace nobody.
                    let highest_id =
                        highest_before(master).filter(|_| self.starting.get().is_none());
                    master.predecessor_id.set(highest_id.unwrap_or_default());
                    known.push(master.clone());
                }
            }
        }
        for former in known.extract_if(.., |it| routes.is_healthy && !routes.is_master(it)) {
            if !(routes.masters()).any(|it| it.server.address == former.server.address) {
                former.revoke_token();
            }
        }
        routes.known_masters = known;
    }

    fn retire_all_but(&self, members: &[Address]) {
        self.nodes.borrow_mut().retain(|node| {
            let stays = node.source != Source::Discovered || members.contains(&node.server.address);
            if !stays {
                node.retire.notify_one();
            }
            stays
        });
    }

    /// Compares a replica's offset with its master's. Tells whether it has begun or ceased to lag.
    fn update_lag(&self, replica: &Session) -> bool {
        let routes = self.routes();
        let Some(master) = routes.masters().find(|master| follows(replica, master)) else {
            return replica.lag.take().is_lagging;
        };
        let (own, masters) = (replica.offsets.get().current, master.offsets.get().current);
        let lag = replica
            .lag
            .get()
            .update(own, masters, self.context.host.now());
        let has_changed = replica.lag.replace(lag).is_lagging != lag.is_lagging;
        if has_changed && lag.is_lagging {
            let address = &replica.server.address;
            let message = format_args!(
                "not listening on the replica {address}: its replication has stalled or lags"
            );
            self.context.log(Level::Warn, message);
        }
        has_changed
    }
}

impl Observer for Pool {
    fn sessions_changed(self: Rc<Self>) {
        self.reroute();
    }

    fn polled(self: Rc<Self>, session: &Rc<Session>, before: &Replication) {
        // The old master may hang, and then no redirect tells of the failover.
        if session.identity().is_cluster
            && session.is_master()
            && (!before.is_master || self.is_stalled())
            && !self.routes().is_master(session)
        {
            self.read_slots(session.clone(), Kind::ClusterRecover);
        }
        if self.update_lag(session) || *session.replication.borrow() != *before {
            self.reroute();
        }
    }

    fn expects_failover(&self, session: &Session) -> bool {
        !(self.is_healthy() || session.identity().is_cluster) || self.is_stalled()
    }

    fn outer_slots(&self) -> Vec<u16> {
        self.slots.borrow().outer_slots()
    }

    fn dispatch(&self, session: &Rc<Session>, event: Event) {
        if let Some(listener) = self.listener.get() {
            listener(session, event);
        }
    }
}
