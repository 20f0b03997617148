//! The one connection of a server that listens, in whichever worker has the leader lock.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use tokio::sync::Notify;

use super::batch::Outgoing;
use super::commands::{Batch, Change};
use super::context::Context;
use super::dial::{Connection, Dialler, Purpose};
use super::feed::Feed;
use super::handover::{self, Predecessor, Progress};
use super::ipc::{LISTENER, ToListener};
use super::locks::{LEADER_LOCK, NO_ROOM};
use super::outbox::{Outbox, Pending};
use super::session::{Driver, Session, notify_statement};
use super::socket::{Failure, Notification};
use super::timing::{POLL_INTERVAL, PROBE_WAIT, TIMEOUT, TURN};
use super::transfer::{Listening, Transfer};
use crate::backoff::or_never;
use crate::host::Level;
use crate::local::Lease;

const SECOND: Duration = Duration::from_secs(1);
/// The most bytes of notifications that wait while an offer of keys is committed.
const HELD_BYTES: usize = 64 << 20;
const INCOMPLETE: &str = "it was still getting another server's idempotency keys at a reload";
const DEAF: &str = "a NOTIFY from the publisher's connection did not arrive, so it is a pooler in \
    transaction mode, or the two are connected to different servers";

pub struct Listener {
    context: Rc<Context>,
    leader_lock: RefCell<Option<Box<dyn Lease>>>,
    is_stopping: Cell<bool>,
    /// Whether it feeds the store, or is taking that over.
    pub is_serving: Cell<bool>,
    pub hand_over: Progress,
}

impl Listener {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            leader_lock: RefCell::default(),
            is_stopping: Cell::new(false),
            is_serving: Cell::new(false),
            hand_over: Progress::default(),
        }
    }

    /// Whether it is this worker's job to listen, and it has no connection for that.
    pub fn is_down(&self) -> bool {
        self.leader_lock.borrow().is_some() && !self.is_serving.get()
    }

    /// Gives up the leader lock, but feeds until a successor takes over.
    pub fn stop(&self) {
        self.is_stopping.set(true);
        self.leader_lock.take();
    }

    /// Its probes are sent through `outbox`.
    pub async fn run(&self, outbox: &Outbox) {
        let context = &self.context;
        let mut dialler = Dialler::new(context, Purpose::Listener);
        while !self.is_stopping.get() {
            // An old worker that took the lock would keep its successors waiting for it.
            if context.local.has_successors() {
                self.stop();
            } else if self.leader_lock.borrow().is_none() {
                match context.local.lease(LEADER_LOCK) {
                    Ok(Some(lock)) => drop(self.leader_lock.replace(Some(lock))),
                    _ => context.host.sleep(POLL_INTERVAL).await,
                }
            } else if let Some(connection) = dialler.connect().await
                && let Some(lock) = self.leader_lock.take()
            {
                self.is_serving.set(true);
                let address = connection.address.clone();
                if let Err(failure) = self.serve(lock, connection, outbox).await {
                    context.log(
                        Level::Error,
                        format_args!("the listener has lost {address}: {failure}"),
                    );
                }
                self.is_serving.set(false);
            }
        }
    }

    /// Returns once it has handed over.
    async fn serve(
        &self,
        leader_lock: Box<dyn Lease>,
        connection: Connection,
        outbox: &Outbox,
    ) -> Result<(), Failure> {
        let (context, progress) = (&self.context, &self.hand_over);
        let Connection {
            session,
            mut driver,
            ..
        } = connection;
        let taken =
            handover::take_over(context, &*leader_lock, &session, &mut driver, progress).await;
        self.leader_lock
            .replace((!self.is_stopping.get()).then_some(leader_lock));
        let (feed, feed_lock) = taken?;
        feed.transfer.prepare();
        let jobs = Jobs {
            context,
            session: &session,
            transfer: feed.transfer.clone(),
            feed: RefCell::new(feed),
            changed: Notify::new(),
            heard: Cell::new(0),
            probe: Cell::new(None),
            predecessor: RefCell::default(),
        };
        let endless = (jobs.answer_workers(progress))
            .or(jobs.transfer.run(&jobs))
            .or(jobs.send_changes())
            .or(jobs.send_probes(outbox))
            .or(jobs.expire());
        let outcome = jobs
            .hear(&mut driver)
            .or(async { match endless.await? {} })
            .await;
        drop(driver);

        let mut feed = jobs.feed.into_inner();
        match outcome {
            Ok(successor) => {
                handover::release(context, feed, feed_lock, successor, progress).await;
                Ok(())
            }
            Err(failure) => {
                let count = feed.channels.len();
                while (0..TURN).all(|_| feed.channels.abandon_one()) {
                    future::yield_now().await;
                }
                Err(Failure::Other(format!(
                    "{failure}; that leaves a gap in {count} channels, so their subscribers are closed"
                )))
            }
        }
    }
}

/// What goes on side by side for as long as one connection feeds the store.
struct Jobs<'a> {
    context: &'a Context,
    session: &'a Session,
    feed: RefCell<Feed>,
    transfer: Rc<Transfer>,
    /// There may be LISTEN or UNLISTEN to send.
    changed: Notify,
    /// Counts the notifications.
    heard: Cell<u64>,
    /// The id of a probe that has not come back yet.
    probe: Cell<Option<u64>>,
    predecessor: RefCell<Predecessor>,
}

impl Jobs<'_> {
    /// Gives the successor's address when its marker comes.
    async fn hear(&self, driver: &mut Driver) -> Result<u64, Failure> {
        let mut held = VecDeque::new();
        loop {
            for _ in 0..TURN {
                let notification = match held.pop_front() {
                    Some(notification) => notification,
                    None => driver.next().await?,
                };
                self.heard.update(|count| count + 1);
                if notification.name == self.context.keys_channel {
                    if let Some(offer) = self.transfer.hear(&notification.payload) {
                        // The marker gives the newcomer the stream clock before it needs that.
                        let sql = self.marker() + &offer;
                        self.execute_first(&sql, driver, &mut held).await?;
                        self.foresee(&held).await;
                    }
                    continue;
                }
                let Some(marker) = self.feed.borrow_mut().hear(&notification) else {
                    continue;
                };
                if self.predecessor.borrow().ends_at(self.context, marker) {
                    let is_complete = self.transfer.is_complete();
                    return is_complete
                        .then_some(marker)
                        .ok_or_else(|| INCOMPLETE.into());
                }
                self.probe.update(|probe| probe.filter(|&id| id != marker));
            }
            future::yield_now().await;
        }
    }

    /// Until the statement is committed, notifications wait in `held`.
    async fn execute_first(
        &self,
        sql: &str,
        driver: &mut Driver,
        held: &mut VecDeque<Notification>,
    ) -> Result<(), Failure> {
        let size = |it: &Notification| size_of_val(it) + it.name.len() + it.payload.len();
        let hold = async {
            let mut bytes: usize = held.iter().map(size).sum();
            while bytes < HELD_BYTES {
                let notification = driver.next().await?;
                bytes += size(&notification);
                held.push_back(notification);
                if held.len().is_multiple_of(TURN) {
                    future::yield_now().await;
                }
            }
            Err("it is too far behind the notifications".into())
        };
        self.execute(sql).or(hold).await
    }

    async fn foresee(&self, held: &VecDeque<Notification>) {
        for (count, notification) in (1..).zip(held) {
            self.feed.borrow_mut().foresee(notification);
            if count % TURN == 0 {
                future::yield_now().await;
            }
        }
    }

    async fn answer_workers(&self, progress: &Progress) -> Result<Infallible, Failure> {
        let context = self.context;
        loop {
            let mut inbox = context.ipc.open(LISTENER).ok_or(NO_ROOM)?;
            let mut count = 0;
            while let Some(message) = inbox.next().await {
                self.answer(message, progress);
                count += 1;
                if count % TURN == 0 {
                    future::yield_now().await;
                }
            }
        }
    }

    fn answer(&self, message: ToListener, progress: &Progress) {
        let (mut feed, mut predecessor) = (self.feed.borrow_mut(), self.predecessor.borrow_mut());
        match message {
            ToListener::Listen(request, worker) => {
                feed.channels
                    .request(request, worker, predecessor.may_add_channels(self.context));
                self.changed.notify_one();
            }
            // The successor asks again.
            ToListener::HandOver { .. } if !self.transfer.is_complete() => {}
            ToListener::HandOver { address, round } => {
                predecessor.answer(self.context, &mut feed.channels, progress, (address, round));
            }
        }
    }

    /// An answer comes behind the notifications, so it is not late for as long as they keep coming.
    async fn execute(&self, sql: &str) -> Result<(), Failure> {
        let mut answer = pin!(self.session.execute(sql));
        loop {
            let before = self.heard.get();
            match self.context.within(TIMEOUT, &mut answer).await {
                Err(Failure::Silence) if self.heard.get() != before => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Sends LISTEN and UNLISTEN, or else pings.
    async fn send_changes(&self) -> Result<Infallible, Failure> {
        let context = self.context;
        let mut last_sent = context.host.now();
        loop {
            let take = || Batch::take(&mut self.feed.borrow_mut().channels.changes, self.session);
            let Some(Batch { names, mut sql }) = self.transfer.is_complete().then(take).flatten()
            else {
                let due = last_sent + or_never(context.settings.ping_interval);
                let changed = self.changed.notified();
                let wait = due.saturating_sub(context.host.now());
                if wait.is_zero() || context.host.timeout(wait, changed).await.is_none() {
                    self.execute("").await?;
                    last_sent = context.host.now();
                }
                continue;
            };
            let marker = context.new_id();
            if !names.is_empty() {
                let mut feed = self.feed.borrow_mut();
                sql += &notify_statement(&context.control_channel, &feed.marker(marker));
                feed.starting.insert(marker, names);
            }
            match self.execute(&sql).await {
                Err(failure) if failure.is(Failure::UNTRANSLATABLE) => {
                    let mut feed = self.feed.borrow_mut();
                    let names = feed.starting.remove(&marker).unwrap_or_default();
                    names
                        .into_iter()
                        .for_each(|name| feed.channels.refuse(name));
                }
                outcome => outcome?,
            }
            last_sent = context.host.now();
        }
    }

    /// A probe is a marker from another connection. It shows that the listener is not deaf, and it
    /// keeps the stream clock close to the time of day.
    async fn send_probes(&self, outbox: &Outbox) -> Result<Infallible, Failure> {
        let host = &self.context.host;
        let interval = or_never(self.context.settings.ping_interval);
        let mut last_sent = host.now();
        loop {
            host.sleep(interval.min(SECOND)).await;
            if !self.feed.borrow().needs_marker && host.now() - last_sent < interval {
                continue;
            }
            let id = self.context.new_id();
            let probe = Outgoing::control(self.feed.borrow().marker(id));
            last_sent = host.now();
            self.probe.set(Some(id));
            // If it cannot be sent, that says nothing about the listener.
            if outbox.submit(probe, Pending::default()).await.is_err() {
                continue;
            }
            // PostgreSQL sends what has been committed before it answers a ping. The first ping
            // flushes the probe out, and the second the conversions that it may wait behind.
            let committed = host.now();
            for wait in [POLL_INTERVAL, PROBE_WAIT] {
                host.sleep(wait).await;
                if self.probe.get().is_none() {
                    break;
                }
                self.execute("").await?;
            }
            if self.probe.get().is_some() {
                outbox.distrust(committed);
                return Err(DEAF.into());
            }
        }
    }

    /// Ends idle channels, and forgets unfinished messages.
    async fn expire(&self) -> Result<Infallible, Failure> {
        let (host, period) = (&self.context.host, self.context.settings.idle_check());
        let mut checked = host.now();
        loop {
            host.sleep(period.min(SECOND)).await;
            self.feed.borrow_mut().expire_segments();
            if host.now() - checked >= period {
                let count = self.feed.borrow().channels.len();
                for index in (0..count).rev() {
                    self.feed.borrow_mut().channels.check_idle(index);
                    if index % TURN == 0 {
                        future::yield_now().await;
                    }
                }
                checked = host.now();
            }
            if !self.feed.borrow().channels.changes.is_empty() {
                self.changed.notify_one();
            }
        }
    }
}

impl Listening for Jobs<'_> {
    async fn execute(&self, sql: &str) -> Result<(), Failure> {
        Jobs::execute(self, sql).await
    }

    fn marker(&self) -> String {
        let marker = self.feed.borrow().marker(self.context.new_id());
        notify_statement(&self.context.control_channel, &marker)
    }

    async fn suspend(&self) {
        let count = {
            let feed = &mut *self.feed.borrow_mut();
            let starting = std::mem::take(&mut feed.starting).into_values().flatten();
            feed.channels.changes.extend(starting.map(Change::Listen));
            feed.channels.len()
        };
        for index in (0..count).rev() {
            self.feed.borrow_mut().suspend(index);
            if index % TURN == 0 {
                future::yield_now().await;
            }
        }
    }

    fn resume(&self) {
        self.changed.notify_one();
    }
}
