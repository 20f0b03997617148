//! A simulated nginx on PostgreSQL: its workers' IPC, and reloads.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use nchan_backend::postgres::{Deliver, Postgres, Settings, Workers};

use crate::sim::{Network, Server, World};

const WORKERS: usize = 2;

#[derive(Clone)]
pub struct Nginx {
    pub server: Rc<Server>,
    pub ipc: Rc<Ipc>,
    /// The backend's part of the store.
    pub space: u32,
}

impl Nginx {
    pub fn start(world: &Rc<World>, network: &Rc<Network>, name: &str, settings: Settings) -> Self {
        let ipc = Rc::new(Ipc {
            is_lossy: Cell::new(false),
            world: world.clone(),
            inboxes: RefCell::default(),
        });
        let (shared, space) = (ipc.clone(), settings.space());
        let server = Server::new(world, network, name, move |process| {
            let local = process.local(space);
            Box::new(Postgres::start(
                process.clone(),
                local,
                shared.clone(),
                settings.clone(),
            ))
        });
        let nginx = Self { server, ipc, space };
        nginx.start_workers();
        nginx
    }

    fn start_workers(&self) {
        (0..WORKERS).for_each(|_| drop(self.server.start_worker()));
    }

    pub fn reload(&self) {
        let (old, world) = (self.server.workers(), &self.server.world);
        old.iter().for_each(|it| it.has_successors.set(true));
        self.start_workers();
        for worker in old {
            world.spawn(async move {
                worker.world.pause(200).await;
                worker.quit(true).await;
            });
        }
    }

    /// Whether all workers from before a reload have exited.
    pub fn has_reloaded(&self) -> bool {
        self.server.workers().len() == WORKERS
    }

    pub fn restart(&self) {
        self.server.stop();
        self.start_workers();
    }

    /// Kills any worker. As nginx does, it replaces only one of the newest generation.
    pub fn kill_worker(&self) {
        let workers = self.server.workers();
        let index = self.server.world.below(workers.len());
        workers[index].kill();
        if index + WORKERS >= workers.len() {
            self.server.start_worker();
        }
    }

    pub fn has_logged(&self, text: &str) -> bool {
        self.server
            .log
            .borrow()
            .iter()
            .any(|line| line.contains(text))
    }
}

pub struct Ipc {
    /// As when shared memory is full: some messages are lost.
    pub is_lossy: Cell<bool>,
    world: Rc<World>,
    inboxes: RefCell<BTreeMap<u64, Weak<Inbox>>>,
}

struct Inbox {
    deliver: Deliver,
    on_the_way: RefCell<VecDeque<Vec<u8>>>,
}

impl Workers for Ipc {
    fn send(&self, address: u64, message: &[u8]) {
        let world = self.world.clone();
        let Some(inbox) = self.inboxes.borrow().get(&address).and_then(Weak::upgrade) else {
            return;
        };
        if self.is_lossy.get() && world.one_in(3) {
            return;
        }
        inbox.on_the_way.borrow_mut().push_back(message.into());
        let inbox = Rc::downgrade(&inbox);
        self.world.spawn(async move {
            world.pause(2).await;
            if let Some(inbox) = inbox.upgrade() {
                (inbox.deliver)(&inbox.on_the_way.borrow_mut().pop_front().unwrap());
            }
        });
    }

    fn open(&self, address: u64, deliver: Deliver) -> Option<Box<dyn Any>> {
        let inbox = Rc::new(Inbox {
            deliver,
            on_the_way: RefCell::default(),
        });
        let before = self
            .inboxes
            .borrow_mut()
            .insert(address, Rc::downgrade(&inbox));
        assert!(
            before.is_none_or(|it| it.strong_count() == 0),
            "two workers listen at once"
        );
        Some(Box::new(inbox))
    }
}
