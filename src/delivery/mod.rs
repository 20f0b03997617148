//! This worker's share of the store, and the sweep that brings its subscribers up to date.

pub mod inquiry;
pub mod mail;
pub mod shutdown;
mod subscription;
mod sweep;

use std::cell::{OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use nchan_hub::Hub;
use nchan_store::Worker;

use crate::config::Main;
use crate::nginx::event::doze;
use crate::nginx::executor::{spawn, yield_now};
use crate::nginx::zone::Shared;
use crate::nginx::{self, Local, bell, now};
use subscription::Owner;
pub use subscription::{Notice, Subscriber, Subscription};
pub use sweep::{refresh, with_batch};

/// How often a worker looks for expired messages and dead workers.
const TICK: Duration = Duration::from_millis(250);

struct Process {
    main: &'static Main,
    worker: Rc<Worker>,
    hub: RefCell<Hub<Owner>>,
}

static PROCESS: Local<OnceCell<Process>> = Local::new(OnceCell::new());

#[inline]
fn process() -> &'static Process {
    PROCESS.get().expect("the worker has started")
}

pub fn main() -> &'static Main {
    process().main
}

#[inline]
pub fn worker() -> &'static Worker {
    &process().worker
}

/// `work` must not call a subscriber, who may well need the hub too.
#[inline]
fn with_hub<T>(work: impl FnOnce(&mut Hub<Owner>) -> T) -> T {
    work(&mut process().hub.borrow_mut())
}

pub fn start(main: &'static Main, shared: &Shared) -> io::Result<()> {
    let worker = Worker::new(shared.store, shared.spool.clone(), ring);
    let worker =
        Rc::new(worker.ok_or_else(|| io::Error::other("too many workers use the shared memory"))?);
    bell::listen(worker.slot(), sweep::alert, shutdown::begin)?;
    let hub = RefCell::new(Hub::new(worker.clone()));
    PROCESS.get_or_init(|| Process { main, worker, hub });
    if main.io_uring.unwrap_or(true) {
        nginx::ring::open();
    }
    spawn(keep_up()).detach();
    Ok(())
}

fn ring(slot: usize) {
    // While the worker takes its slot, it may already be cleaning up after a dead one.
    match PROCESS
        .get()
        .is_some_and(|process| process.worker.slot() == slot)
    {
        true => sweep::alert(),
        false => bell::ring(slot),
    }
}

async fn keep_up() {
    loop {
        inquiry::listen();
        while worker().tick(now()) {
            yield_now().await;
        }
        // A publisher may have died between marking a channel and ringing.
        if worker().has_marks() {
            sweep::alert();
        }
        with_hub(Hub::forget_unused);
        doze(TICK).await;
    }
}
