//! Several nginx servers on one deployment of Redis, with traffic and the faults that can strike.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_lite::future::zip;
use nchan_backend::redis::{self, Mode, Redis, Settings, Stats};
use nchan_backend::{Interest, RetentionOptions};

use super::deployment::{Deployment, Layout};
use super::node::Node;
use crate::sim::{self, Ids, Model, Network, Process, Route, Server, Subscriber, World, ms};

const CHANNELS: [&str; 2] = ["a", "b"];
/// Bodies of this size are announced by key.
pub const LARGE: usize = 40;

thread_local! {
    static COUNTERS: Rc<Vec<AtomicU64>> = Rc::new((0..Stats::CELLS_PER_WORKER).map(|_| 0.into()).collect());
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The way from a server to one node, or to all, is cut, stalled or slow for a while.
    Network,
    ReplicaStalls,
    /// After a stall it loads a snapshot, and so skips announcements.
    ReplicaReloads,
    PlannedFailover,
    SlotMoves,
    ScriptFlush,
    RestartWithData,
    Flush,
    Eviction,
    /// The master dies, and its replica lacks the last messages.
    Crash,
    /// A [`Fault::Crash`] or [`Fault::RestartWithLoss`] that takes an nginx with it.
    HostDies,
    /// Redis comes back empty, or from an older copy.
    RestartWithLoss,
    Delete,
    HangUp,
    Reload,
    WorkerDies,
    NginxRestarts,
    NginxCrashes,
}

pub struct Site {
    pub world: Rc<World>,
    pub redis: Rc<Deployment>,
    pub servers: Vec<Rc<Server>>,
    pub model: Rc<Model>,
    pub subscribers: Vec<Rc<Subscriber>>,
    pub retention: RetentionOptions,
    /// The faults that have been tried.
    pub struck: RefCell<Vec<Fault>>,
    /// The sum of the times for which [`Fault::Network`] has lasted.
    pub time_disturbed: Cell<Duration>,
    has_lost: Cell<bool>,
    is_down_until: Cell<Duration>,
}

pub struct Plan {
    pub mode: Mode,
    pub database: u32,
    pub servers: usize,
    pub buffer_length: u32,
    /// Whether a subscriber may resume on another server.
    pub subscribers_roam: bool,
    /// Whether there is also a subscriber of all channels at once. None may then be deleted.
    pub has_multiplexed: bool,
    pub may_refuse_info: bool,
}

impl Plan {
    /// With buffers that no scenario fills.
    pub fn keeping_all(self) -> Self {
        Self {
            buffer_length: 100,
            ..self
        }
    }

    pub fn distributed(world: &World) -> Self {
        Self {
            mode: Mode::Distributed,
            database: 0,
            servers: 2,
            buffer_length: *world.pick(&[0, 1, 3, 100, 100]),
            subscribers_roam: true,
            has_multiplexed: false,
            may_refuse_info: true,
        }
    }
}

impl Site {
    pub async fn start(world: &Rc<World>, plan: Plan) -> Rc<Self> {
        let layout = *world.pick(&[Layout::Single, Layout::Replicated, Layout::Cluster]);
        Self::with_layout(world, layout, plan).await
    }

    pub async fn with_layout(world: &Rc<World>, layout: Layout, plan: Plan) -> Rc<Self> {
        let network = Network::new(world);
        let redis = Deployment::start(world, &network, layout);
        world.pause(1500).await;
        let may_refuse_info = plan.may_refuse_info;
        let site = Self::on(world, &network, &redis, plan);
        if may_refuse_info {
            site.sometimes_refuse_info().await;
        }
        site
    }

    /// It lets nginx start first, since without INFO that would be a gap.
    pub async fn sometimes_refuse_info(&self) {
        if !self.world.one_in(5) {
            return;
        }
        self.world.sleep(ms(100)).await;
        self.world.trace(format_args!("INFO is refused"));
        let has_aslr = self.world.one_in(2);
        for node in &self.redis.nodes {
            node.refuses_info.set(true);
            node.has_aslr.set(has_aslr);
        }
        let routes = (0..self.servers.len()).flat_map(|server| self.routes(server));
        routes.for_each(|route| route.reset());
        self.world.sleep(ms(2000)).await;
    }

    /// Whether the faults can have left no worker connected, where only that shows that a master has stayed.
    pub fn may_have_lost_sight(&self) -> bool {
        let had = |fault| self.struck.borrow().contains(&fault);
        let is_disturbed = had(Fault::Network) && had(Fault::Reload);
        self.redis.nodes[0].refuses_info.get()
            && (had(Fault::WorkerDies)
                || had(Fault::NginxRestarts)
                || is_disturbed
                || self.time_disturbed.get() >= ms(900))
    }

    pub fn on(
        world: &Rc<World>,
        network: &Rc<Network>,
        redis: &Rc<Deployment>,
        plan: Plan,
    ) -> Rc<Self> {
        let seed = |node: &Rc<Node>| redis::Server {
            database: plan.database,
            ..node.address().into()
        };
        let settings = Settings {
            servers: redis.nodes.iter().take(2).map(seed).collect(),
            mode: plan.mode,
            inline_limit: LARGE,
            master_weight: *world.pick(&[0, 1]),
            ..Settings::default()
        };
        let server = |index| {
            let (settings, name) = (settings.clone(), format!("nginx{}{index}", plan.database));
            let server = Server::new(world, network, &name, move |process: &Rc<Process>| {
                let stats = Stats::new(COUNTERS.with(Rc::clone), None);
                Box::new(Redis::start(
                    process.clone(),
                    process.local(settings.space()),
                    settings.clone(),
                    stats,
                ))
            });
            server.skew.set(*world.pick(&[0, 0, -2500, 300, 4000]));
            start_workers(&server);
            server
        };
        let servers: Vec<_> = (0..plan.servers).map(server).collect();
        let model = Model::new(
            world,
            if plan.mode == Mode::NoStore {
                Ids::PerServer
            } else {
                Ids::Shared
            },
        );
        let retention = RetentionOptions {
            buffer_length: plan.buffer_length,
            timeout: if plan.buffer_length < 100 {
                *world.pick(&[2, 3600])
            } else {
                3600
            },
            ..RetentionOptions::default()
        };
        let interest = Interest {
            idle_timeout: ms(1000),
            channel_timeout: ms(5000),
            retention,
            position: None,
        };
        let subscriber = |index: usize| {
            let home = index % servers.len();
            let servers = if plan.subscribers_roam {
                &servers[..]
            } else {
                &servers[home..=home]
            };
            sim::subscribe(&model, servers, CHANNELS[index / 2], interest)
        };
        let subscribers = (0..4).map(subscriber).collect();
        if plan.has_multiplexed {
            sim::subscribe_multiplexed(&model, &servers, &CHANNELS, interest);
        }
        world.trace(format_args!("{:?}, {retention:?}", redis.layout));
        Rc::new(Self {
            world: world.clone(),
            redis: redis.clone(),
            servers,
            model,
            subscribers,
            retention,
            struck: RefCell::default(),
            time_disturbed: Cell::default(),
            has_lost: Cell::new(false),
            is_down_until: Cell::default(),
        })
    }

    fn any_worker(&self) -> Option<Rc<Process>> {
        self.world.pick(&self.servers).any_worker()
    }

    /// The ways from a server to all nodes.
    pub fn routes(&self, server: usize) -> Vec<Rc<Route>> {
        let (server, nodes) = (&self.servers[server], self.redis.nodes.iter());
        let route = |node: &Rc<Node>| server.network.route(&server.name, &node.address());
        nodes.map(route).collect()
    }

    /// Publishes one message through the first server, and waits until it is accepted.
    pub async fn publish_to(&self, channel: &'static str) {
        let worker = self.servers[0].any_worker().expect("it runs");
        assert!(sim::publish(&self.model, &worker, channel, 0, self.retention).await);
    }

    /// Publishes a burst, without waiting for the answers.
    pub fn publish(&self) {
        let channel = *self.world.pick(&CHANNELS);
        for _ in 0..*self.world.pick(&[1, 1, 2, 4]) {
            if let Some(worker) = self.any_worker() {
                let size = if self.world.one_in(8) { LARGE } else { 0 };
                drop(sim::publish(
                    &self.model,
                    &worker,
                    channel,
                    size,
                    self.retention,
                ));
            }
        }
    }

    /// Publishes for a few seconds while these faults strike, and waits for them to pass.
    pub async fn endure(self: &Rc<Self>, faults: &[Fault]) {
        let (world, (striking, mut over)) = (&self.world, tokio::sync::mpsc::channel::<()>(1));
        // A few kinds in each run meet each other more often than all kinds would.
        let kinds = [(); 3].map(|()| *world.pick(faults));
        for _ in 0..16 {
            if world.one_in(3) {
                let (site, fault, striking) = (self.clone(), *world.pick(&kinds), striking.clone());
                world.spawn(async move {
                    site.strike(fault).await;
                    drop(striking);
                });
            } else {
                self.publish();
            }
            world.pause(*world.pick(&[1, 30, 300, 900])).await;
        }
        drop(striking);
        over.recv().await;
    }

    /// Waits until subscribers have all that is owed to them, before and after one more message.
    pub async fn assert_recovery(&self) {
        self.await_delivery().await;
        for channel in CHANNELS {
            let publish = || {
                sim::publish(
                    &self.model,
                    &self.any_worker().unwrap(),
                    channel,
                    0,
                    self.retention,
                )
            };
            let deadline = self.world.now() + ms(15_000);
            while !publish().await {
                assert!(self.world.now() < deadline, "publishes are still refused");
            }
        }
        self.await_delivery().await;
    }

    /// A subscriber that has to wait longer than this counts as deaf.
    pub async fn await_delivery(&self) {
        let deadline = self.world.now() + ms(10_000);
        while !self.model.is_all_delivered() && self.world.now() < deadline {
            self.world.sleep(ms(100)).await;
        }
        self.model.assert_all_delivered();
    }

    async fn a_while(&self) {
        self.world
            .pause(*self.world.pick(&[5, 300, 1500, 1500, 7000]))
            .await;
    }

    pub async fn strike(&self, fault: Fault) {
        let (world, redis) = (&self.world, &self.redis);
        let (server, node) = (world.pick(&self.servers), world.pick(&redis.nodes));
        let master = redis.master(node.shard);
        let replica = master.replicas().pop().filter(|_| master.is_up.get());
        world.trace(format_args!(
            "*** {fault:?}: {}, {} of {}",
            server.name, node.name, master.name
        ));
        self.struck.borrow_mut().push(fault);
        // Ids that come from a faster clock are kept apart only through one loss.
        let is_loss = matches!(fault, Fault::Crash | Fault::RestartWithLoss);
        let is_skewed = redis.nodes.iter().any(|node| node.skew.get() != 0);
        if is_loss && self.has_lost.replace(true) && is_skewed {
            return;
        }
        match (fault, replica) {
            (Fault::Network, _) => self.disturb_network(server).await,
            (Fault::ReplicaStalls | Fault::ReplicaReloads, Some(replica)) => {
                replica.is_link_stalled.set(true);
                self.a_while().await;
                replica.is_link_stalled.set(false);
                match replica
                    .master()
                    .filter(|it| fault == Fault::ReplicaReloads && it.is_up.get())
                {
                    Some(master) => replica.follow(&master),
                    None => replica.catch_up(),
                }
            }
            (Fault::PlannedFailover, Some(replica)) if replica.can_be_promoted() => {
                replica.catch_up();
                redis.promote(&replica);
            }
            (Fault::Crash | Fault::HostDies, Some(replica)) if replica.can_be_promoted() => {
                replica.is_link_stalled.set(true);
                world.pause(400).await;
                replica.is_link_stalled.set(false);
                if !(master.is_up.get() && replica.master().is_some()) {
                    return replica.catch_up();
                }
                master.kill();
                self.is_down_until.set(world.now() + ms(2000));
                let nginx = take_along(fault, server);
                zip(nginx, world.pause(1000)).await;
                // Other faults may have changed the roles meanwhile, here and below.
                if replica.master().is_some() {
                    redis.promote(&replica);
                }
                self.a_while().await;
                master.start();
                master.master().inspect(|it| master.follow(it));
            }
            (Fault::RestartWithData | Fault::RestartWithLoss | Fault::HostDies, _)
                if master.is_up.get() =>
            {
                let copy = master.databases.borrow().clone();
                world.pause(500).await;
                if !master.is_up.get() || master.master().is_some() {
                    return;
                }
                master.kill();
                self.is_down_until.set(world.now() + ms(2000));
                let nginx = take_along(fault, server);
                if fault != Fault::RestartWithData {
                    master.databases.replace(if world.one_in(2) {
                        copy
                    } else {
                        Default::default()
                    });
                }
                world.trace(format_args!("*** {} is down", master.name));
                zip(nginx, self.a_while()).await;
                master.start();
                master
                    .replicas()
                    .iter()
                    .for_each(|replica| replica.follow(master));
            }
            // A real cluster is down for seconds after a restart or a crash, and moves no slot then.
            (Fault::SlotMoves, _)
                if redis.layout == Layout::Cluster
                    && world.now() >= self.is_down_until.get()
                    && redis.nodes.iter().all(|it| it.is_up.get()) =>
            {
                redis.move_slot(format!("{{channel:/{}}}", world.pick(&CHANNELS)).as_bytes());
            }
            (Fault::ScriptFlush, _) => master.flush_scripts(),
            (Fault::Flush, _) if master.is_up.get() => master.flush(),
            (Fault::Eviction, _) if master.is_up.get() => {
                let (keys, odds) = (
                    master.databases.borrow()[0].0.clone().into_keys(),
                    *world.pick(&[2, 5]),
                );
                for key in keys.filter(|_| world.one_in(odds)) {
                    world.trace(format_args!("*** evicts {}", key.escape_ascii()));
                    master.evict(key);
                }
            }
            (Fault::Delete, _) => {
                if let Some(worker) = server.any_worker() {
                    sim::delete(&self.model, &worker, CHANNELS[world.below(2)]).await;
                }
            }
            (Fault::HangUp, _) => {
                let away = Duration::from_millis(*world.pick(&[0, 0, 1500]));
                world.pick(&self.subscribers).hang_up(away);
            }
            _ => self.strike_nginx(fault, server).await,
        }
    }

    async fn disturb_network(&self, server: &Server) {
        let (world, mut nodes) = (&self.world, self.redis.nodes.clone());
        if world.one_in(2) {
            nodes = vec![world.pick(&nodes).clone()];
        }
        let way = *world.pick(&["reset", "cut", "stall", "delay"]);
        let routes = nodes
            .iter()
            .map(|node| server.network.route(&server.name, &node.address()));
        for (route, node) in routes.clone().zip(&nodes) {
            world.trace(format_args!(
                "*** {way} from {} to {}",
                server.name, node.name
            ));
            match way {
                "reset" => route.reset(),
                "cut" => route.cut(),
                "stall" => route.stall(),
                _ => route.delay(ms(60)),
            }
        }
        let began = world.now();
        self.a_while().await;
        (self.time_disturbed).update(|time| time + (world.now() - began));
        world.trace(format_args!("*** the {way} from {} is over", server.name));
        routes.for_each(|route| route.mend());
    }

    async fn strike_nginx(&self, fault: Fault, server: &Rc<Server>) {
        let Some(worker) = server.any_worker() else {
            return;
        };
        match fault {
            Fault::WorkerDies => {
                worker.kill();
                server.start_worker();
            }
            Fault::Reload => reload(server).await,
            Fault::NginxRestarts => {
                let starts = server.starts();
                while let Some(worker) =
                    server.workers().pop().filter(|_| server.starts() == starts)
                {
                    worker.quit(false).await;
                    self.world.sleep(ms(1)).await;
                }
                if server.starts() == starts {
                    restart(server).await;
                }
            }
            Fault::NginxCrashes => restart(server).await,
            _ => {}
        }
    }
}

/// Restarts the server if it is on the host that dies.
async fn take_along(fault: Fault, server: &Rc<Server>) {
    if fault == Fault::HostDies && server.any_worker().is_some() {
        restart(server).await;
    }
}

async fn restart(server: &Rc<Server>) {
    server.stop();
    server.world.pause(*server.world.pick(&[5, 1500])).await;
    start_workers(server);
}

pub async fn reload(server: &Rc<Server>) {
    let old = server.workers();
    start_workers(server);
    for worker in old {
        worker.quit(true).await;
    }
}

fn start_workers(server: &Rc<Server>) {
    for _ in 0..=server.world.below(2) {
        server.start_worker();
    }
}
