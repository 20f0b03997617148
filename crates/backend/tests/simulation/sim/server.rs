//! A simulated nginx: a real store, and worker processes that each run a real backend.

use std::cell::{Cell, Ref, RefCell};
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::ptr::NonNull;
use std::rc::{Rc, Weak};
use std::time::Duration;
use std::{fmt, io};

use nchan_backend::{Address, Backend, Host, Level, Local, Mirror, StoreAccess, Stream, Task};
use nchan_store::{Key, MIN_SIZE, Refusal, Spool, Store, Worker};
use tempfile::TempDir;

use super::network::Network;
use super::world::{Owner, World};

#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "only the store reads it")] [u8; 64]);

/// With room for the 1,200 channels of the largest scenario.
const ZONE_SIZE: usize = 2 * MIN_SIZE;

/// A store and its memory.
struct Zone {
    store: Store,
    _memory: Box<[MaybeUninit<CacheLine>]>,
}

impl Zone {
    fn new(world: &World) -> Rc<Self> {
        let hash_key = [(); 2].map(|()| world.rng().u64(..));
        let mut memory = Box::<[CacheLine]>::new_uninit_slice(ZONE_SIZE / 64);
        let base = NonNull::from(&mut memory[..]).cast();
        // SAFETY: the memory is aligned and new, and each `StoreHandle` keeps it for as long as its worker.
        let store = unsafe { Store::format(base, ZONE_SIZE, hash_key) };
        Rc::new(Self {
            store,
            _memory: memory,
        })
    }
}

/// A place in a store. The worker is dropped before the memory that it points to.
pub(super) struct StoreHandle {
    pub worker: Rc<Worker>,
    _zone: Rc<Zone>,
}

type StartBackend = Box<dyn Fn(&Rc<Process>) -> Box<dyn Backend>>;
type Wake = Box<dyn Fn()>;

pub struct Server {
    /// Also its end of a [`Network::route`].
    pub name: String,
    pub world: Rc<World>,
    pub network: Rc<Network>,
    /// Milliseconds by which its clock is ahead.
    pub skew: Cell<i64>,
    /// What its workers have logged.
    pub log: RefCell<Vec<String>>,
    zone: RefCell<Rc<Zone>>,
    /// No message is large enough for a file. It only passes the second of the last id to the next store.
    spool: Rc<Spool>,
    directory: Cell<Option<TempDir>>,
    /// How many times it has started.
    starts: Cell<u32>,
    processes: RefCell<Vec<Rc<Process>>>,
    start_backend: StartBackend,
    /// By worker id, how to wake the subscriber that has it.
    wakers: Rc<RefCell<Vec<Option<Wake>>>>,
}

impl Server {
    /// It has no workers until [`Server::start_worker`].
    pub fn new(
        world: &Rc<World>,
        network: &Rc<Network>,
        name: &str,
        start_backend: impl Fn(&Rc<Process>) -> Box<dyn Backend> + 'static,
    ) -> Rc<Self> {
        let directory = TempDir::new().expect("a temporary directory can be made");
        let server = Rc::new(Self {
            name: name.into(),
            world: world.clone(),
            network: network.clone(),
            skew: Cell::new(0),
            log: RefCell::default(),
            zone: RefCell::new(Zone::new(world)),
            spool: Rc::new(Spool::new(directory.path(), 0).of_server(name.as_bytes())),
            directory: Cell::new(Some(directory)),
            starts: Cell::new(1),
            processes: RefCell::default(),
            start_backend: Box::new(start_backend),
            wakers: Rc::default(),
        });
        let this = server.clone();
        world.at_end(move || {
            this.stop();
            this.directory.take();
        });
        server
    }

    pub fn unix_time(&self) -> u32 {
        self.world.wall_clock(self.skew.get()).as_secs() as u32
    }

    pub fn starts(&self) -> u32 {
        self.starts.get()
    }

    pub fn workers(&self) -> Vec<Rc<Process>> {
        self.processes.borrow().clone()
    }

    /// One of the workers that take new clients.
    pub fn any_worker(&self) -> Option<Rc<Process>> {
        let mut workers = self.workers();
        workers.retain(|worker| !worker.is_exiting.get());
        self.world.rng().choice(workers)
    }

    pub fn start_worker(self: &Rc<Self>) -> Rc<Process> {
        let process = Rc::new(Process {
            name: format!("{}#{}", self.name, self.world.serial()),
            world: self.world.clone(),
            server: Rc::downgrade(self),
            owner: self.world.new_owner(),
            clients: self.world.new_owner(),
            handle: RefCell::new(Some(self.open_store(|| ()))),
            backend: RefCell::default(),
            is_exiting: Cell::new(false),
            has_successors: Cell::new(false),
        });
        self.processes.borrow_mut().push(process.clone());
        process
            .backend
            .replace(Some((self.start_backend)(&process).into()));
        let this = process.clone();
        process.spawn(Box::pin(async move {
            loop {
                while Access(this.clone())
                    .worker()
                    .tick(this.server().unix_time())
                {}
                this.world.sleep(Duration::from_millis(500)).await;
            }
        }));
        process
    }

    /// Kills all workers, and empties the store. Workers can be started again afterwards.
    pub fn stop(&self) {
        self.workers().iter().for_each(|worker| worker.kill());
        self.zone.replace(Zone::new(&self.world));
        self.zone
            .borrow()
            .store
            .continue_ids(&self.spool, self.unix_time());
        self.starts.set(self.starts.get() + 1);
    }

    /// `wake` is called when a channel that the handle watches has changed.
    pub(super) fn open_store(&self, wake: impl Fn() + 'static) -> StoreHandle {
        let (zone, wakers) = (self.zone.borrow().clone(), self.wakers.clone());
        let wake_worker = move |id: usize| wakers.borrow()[id].iter().for_each(|wake| wake());
        let worker =
            Worker::new(zone.store, self.spool.clone(), wake_worker).expect("a worker id is free");
        let mut wakers = self.wakers.borrow_mut();
        let length = wakers.len().max(worker.id() + 1);
        wakers.resize_with(length, || None);
        wakers[worker.id()] = Some(Box::new(wake));
        StoreHandle {
            worker: Rc::new(worker),
            _zone: zone,
        }
    }
}

/// One worker process, and the [`Host`] of its backend.
pub struct Process {
    pub name: String,
    pub world: Rc<World>,
    server: Weak<Server>,
    owner: Owner,
    /// Owns the tasks of its subscribers, which end before the backend's do.
    pub(super) clients: Owner,
    /// This and the backend are `None` once it has ended.
    handle: RefCell<Option<StoreHandle>>,
    backend: RefCell<Option<Rc<dyn Backend>>>,
    is_exiting: Cell<bool>,
    /// A reload has started newer workers. It may be told to quit only later.
    pub has_successors: Cell<bool>,
}

impl Process {
    pub fn server(&self) -> Rc<Server> {
        self.server.upgrade().expect("it lasts for the whole run")
    }

    pub fn backend(&self) -> Rc<dyn Backend> {
        self.backend.borrow().clone().expect("the process runs")
    }

    pub fn is_exiting(&self) -> bool {
        self.is_exiting.get()
    }

    pub fn is_running(&self) -> bool {
        self.handle.borrow().is_some()
    }

    /// The store, for the backend with this space.
    pub fn local(self: &Rc<Self>, space: u32) -> Rc<dyn Local> {
        let store = Access(self.clone());
        Rc::new(Mirror { store, space })
    }

    /// Ends it at once: nothing more is sent, and its connections close.
    pub fn kill(&self) {
        self.world.kill(self.clients);
        self.world.kill(self.owner);
        self.backend.take();
        self.world.kill(self.owner);
        self.handle.take();
        let is_other = |other: &Rc<Self>| other.owner != self.owner;
        self.server().processes.borrow_mut().retain(is_other);
    }

    /// Ends it as a reload or a graceful stop does: it closes its subscribers, and lets the backend finish.
    pub async fn quit(&self, has_successors: bool) {
        if self.is_running() && !self.is_exiting.replace(true) {
            self.world.kill(self.clients);
            let (finished, wait) = tokio::sync::oneshot::channel::<()>();
            self.has_successors.set(has_successors);
            let shut_down = self.backend().shut_down();
            self.spawn(Box::pin(async move {
                shut_down.await;
                drop(finished);
            }));
            wait.await.ok();
            self.kill();
        }
    }
}

impl Host for Process {
    fn spawn(&self, task: Task<'static, ()>) {
        self.world.spawn_for(self.owner, task);
    }

    fn sleep(&self, duration: Duration) -> Task<'static, ()> {
        Box::pin(self.world.sleep(duration))
    }

    fn now(&self) -> Duration {
        self.world.now()
    }

    fn wall_clock(&self) -> Duration {
        self.world.wall_clock(self.server().skew.get())
    }

    fn random(&self) -> u64 {
        self.world.rng().u64(..)
    }

    fn connect(&self, address: &Address) -> Task<'static, io::Result<Box<dyn Stream>>> {
        let (server, address) = (self.server(), address.clone());
        Box::pin(
            async move { Ok(Box::new(server.network.connect(&server.name, &address).await?) as _) },
        )
    }

    fn log(&self, level: Level, message: fmt::Arguments) {
        self.world
            .trace(format_args!("{} [{level:?}] {message}", self.name));
        self.server().log.borrow_mut().push(message.to_string());
    }
}

#[derive(Clone)]
struct Access(Rc<Process>);

impl StoreAccess for Access {
    fn worker(&self) -> impl Deref<Target = Worker> {
        Ref::map(self.0.handle.borrow(), |handle| {
            &*handle.as_ref().expect("the process runs").worker
        })
    }

    fn has_others(&self) -> bool {
        false
    }

    fn change<T>(&self, change: impl FnOnce(&Worker) -> T) -> T {
        change(&self.worker())
    }

    fn has_successors(&self) -> bool {
        self.0.has_successors.get()
    }

    fn now(&self) -> u32 {
        self.0.server().unix_time()
    }

    fn deflate(&self, _: &[u8], _: bool) -> Vec<u8> {
        Vec::new()
    }

    fn before_storing(&self) {}

    fn report(&self, refusal: &Refusal) {
        self.0
            .log(Level::Error, format_args!("the store refused: {refusal:?}"));
    }

    fn inquire(&self, _: Key<'_>, _: u64) {}
}
