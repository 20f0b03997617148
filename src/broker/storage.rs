//! `nchan_storage_path` in a worker: writing each change, and waiting for it to reach the disk.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use nchan_storage::{Record, Settings, Ticket, Writer};
use nchan_store::{Counter, Recorder, Refusal};
use tokio::sync::Notify;

use crate::nginx::event::{cancelable_sleep, sleep};
use crate::nginx::executor::spawn;
use crate::nginx::log::{Level, log};
use crate::nginx::process::without_signals;
use crate::nginx::{Local, wake};
use crate::worker::directory::Flush;
use crate::worker::{shared, worker};

/// How often the threads' news goes to the log and the metrics.
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// How often a waiting publisher looks by itself. Its timer also keeps an exiting worker alive.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

struct Log {
    /// It is gone once the worker exits.
    writer: RefCell<Option<Writer>>,
    always_flushes: bool,
    has_waiters: Cell<bool>,
}

static LOG: Local<OnceCell<Rc<Log>>> = Local::new(OnceCell::new());
static FLUSHED: Notify = Notify::const_new();

impl Log {
    fn with<T>(&self, act: impl FnOnce(&mut Writer) -> io::Result<T>) -> io::Result<T> {
        match &mut *self.writer.borrow_mut() {
            Some(writer) => act(writer),
            None => Err(io::Error::other("the worker is exiting")),
        }
    }

    fn report(&self) {
        if shared().has_workers_with_other_storage() {
            (self.writer.borrow().iter()).for_each(Writer::mark_for_repair);
        }
        let Ok(report) = self.with(|writer| Ok(writer.take_report())) else {
            return;
        };
        worker().count(Counter::StorageFlushes, report.flushes);
        worker().count(Counter::StorageCompactions, report.compactions);
        worker().count(Counter::StorageFailures, report.failures);
        for line in report.lines {
            log(Level::Error, format_args!("storage: {line}"));
        }
    }
}

impl Recorder for Log {
    fn record(&self, record: &Record<'_>) -> io::Result<()> {
        match record.space() {
            0 => self.with(|writer| writer.write(record)),
            // The backend keeps it.
            _ => Ok(()),
        }
    }
}

pub fn start() -> io::Result<()> {
    let Some(storage) = &shared().storage else {
        return Ok(());
    };
    let settings = Settings {
        interval: match storage.flush {
            Flush::Every(interval) => interval,
            // For the changes that no client waits for, such as channel events.
            Flush::Always => Duration::from_secs(1),
        },
        writers: storage.workers,
    };
    let (path, waker) = (storage.directory.path(), wake::waker(worker().id()));
    let log = Rc::new(Log {
        writer: Some(without_signals(|| Writer::start(path, settings, waker))?).into(),
        always_flushes: storage.flush == Flush::Always,
        has_waiters: Cell::new(false),
    });
    worker().add_recorder(log.clone());
    let log = LOG.get_or_init(|| log);
    let keep_up = async move {
        loop {
            cancelable_sleep(REPORT_INTERVAL).await;
            // The change's own client has been told of the failure.
            let _ = log.with(Writer::catch_up);
            log.report();
        }
    };
    spawn(keep_up).detach();
    Ok(())
}

pub(super) fn with_writer<T>(act: impl FnOnce(&mut Writer) -> io::Result<T>) -> io::Result<T> {
    LOG.get().expect("there is storage").with(act)
}

/// Flushes, for a worker that has left its event loop.
pub fn stop() {
    if let Some(log) = LOG.get() {
        log.report();
        log.writer.take();
    }
}

/// Call it whenever the worker is woken, as that may be for the end of a flush.
#[inline]
pub fn on_wake() {
    if LOG.get().is_some_and(|log| log.has_waiters.take()) {
        FLUSHED.notify_waiters();
    }
}

/// With `sync=always`, starts a flush of this worker's changes so far.
#[inline]
pub fn request_flush() -> Option<Ticket> {
    let log = LOG.get().filter(|log| log.always_flushes)?;
    log.writer.borrow().as_ref()?.request_flush()
}

/// Whether each publish waits for the disk.
pub fn always_flushes() -> bool {
    LOG.get().is_some_and(|log| log.always_flushes)
}

pub async fn flushed(ticket: Ticket) -> Result<(), Refusal> {
    wait_for(ticket).await.map_err(Refusal::Unrecorded)
}

/// Flushes this worker's records so far, whatever `sync` is.
pub(super) async fn flush() -> io::Result<()> {
    match with_writer(|writer| Ok(writer.request_flush()))? {
        Some(ticket) => wait_for(ticket).await,
        None => Ok(()),
    }
}

async fn wait_for(ticket: Ticket) -> io::Result<()> {
    let log = LOG.get().expect("it gave the ticket");
    loop {
        match log.with(|writer| Ok(writer.outcome(ticket)))? {
            Some(true) => return Ok(()),
            Some(false) => return Err(io::Error::other("a flush has failed")),
            None => log.has_waiters.set(true),
        }
        or(FLUSHED.notified(), sleep(POLL_INTERVAL)).await;
    }
}

/// Waits until a DELETE or a group's new limits may be acknowledged. Those are made even if they
/// cannot be written, so this is where the client learns of it.
pub async fn confirm_changes() -> Result<(), Refusal> {
    if let Some(log) = LOG.get() {
        log.with(Writer::catch_up).map_err(Refusal::Unrecorded)?;
    }
    match request_flush() {
        Some(ticket) => flushed(ticket).await,
        None => Ok(()),
    }
}

/// The bytes in the directory, if there is one.
pub fn size() -> Option<u64> {
    LOG.get()?.with(|writer| Ok(writer.directory_size())).ok()
}
