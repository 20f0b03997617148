//! The one connection of a server that listens, in whichever worker has the seat.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::{FutureExt, future};
use tokio::sync::Notify;
use tokio_postgres::error::SqlState;

use super::connection::{Dialler, Loss, SILENCE, Session, Wire, describe};
use super::feed::{Change, Feed};
use super::handover::{self, NO_ROOM, SEAT};
use super::mail::{LISTENER, ToListener, ToSuccessor};
use super::name::quoted;
use super::{PATIENCE, Shared, TICK};
use crate::{Lease, Level};

/// Commands in one transaction. No notification arrives while it runs.
const CHANGES_AT_ONCE: usize = 256;
/// Notifications, requests or channels that are dealt with before other tasks get a turn.
const TURN: usize = 64;

pub struct Listener {
    shared: Rc<Shared>,
    seat: RefCell<Option<Box<dyn Lease>>>,
    is_stopping: Cell<bool>,
    /// Whether it feeds the store, or is taking that over.
    pub is_on_duty: Cell<bool>,
}

impl Listener {
    pub fn new(shared: Rc<Shared>) -> Self {
        let (is_stopping, is_on_duty) = (Cell::new(false), Cell::new(false));
        Self {
            shared,
            seat: RefCell::default(),
            is_stopping,
            is_on_duty,
        }
    }

    /// Whether it is this worker's job to listen, and it has no connection for that.
    pub fn is_down(&self) -> bool {
        self.seat.borrow().is_some() && !self.is_on_duty.get()
    }

    /// Gives up the seat, but feeds until a successor takes over.
    pub fn stop(&self) {
        self.is_stopping.set(true);
        self.seat.take();
    }

    pub async fn run(&self) {
        let shared = &self.shared;
        let mut dialler = Dialler::new(shared, "listener");
        while !self.is_stopping.get() {
            if self.seat.borrow().is_none() {
                match shared.local.lease(SEAT) {
                    Ok(Some(seat)) => drop(self.seat.replace(Some(seat))),
                    _ => shared.host.sleep(TICK).await,
                }
            } else if let Some((session, wire)) = dialler.connect().await
                && let Some(seat) = self.seat.take()
            {
                self.is_on_duty.set(true);
                if let Err(loss) = self.serve(seat, &session, wire).await {
                    let place = &session.place;
                    shared.log(
                        Level::Error,
                        format_args!("the listener has lost {place}: {loss}"),
                    );
                }
                self.is_on_duty.set(false);
            }
        }
    }

    /// Returns once it has been relieved.
    async fn serve(
        &self,
        seat: Box<dyn Lease>,
        session: &Session,
        mut wire: Wire,
    ) -> Result<(), Loss> {
        let shared = &self.shared;
        let taken = handover::take_over(shared, &*seat, session, &mut wire).await;
        self.seat
            .replace(Some(seat).filter(|_| !self.is_stopping.get()));
        let (feed, lease) = taken?;
        let duty = Duty {
            shared,
            feed: RefCell::new(feed),
            changed: Notify::new(),
            has_heard: Cell::new(false),
            successor: Cell::new(None),
        };
        let chores = duty
            .answer_workers()
            .or(duty.command(session))
            .or(duty.keep_house());
        let outcome = duty.hear(&mut wire).or(async { Err(chores.await) }).await;

        let mut feed = duty.feed.into_inner();
        let successor = match outcome {
            Ok(successor) => successor,
            Err(loss) => {
                let count = feed.abandon();
                return Err(format!(
                    "{loss}; that leaves a gap in {count} channels, so their subscribers are closed"
                ));
            }
        };
        let runs = std::mem::take(&mut feed.runs);
        drop((feed, lease));
        shared.mail.write(successor, &ToSuccessor::Done(runs));
        shared.mail.flush();
        Ok(())
    }
}

/// The jobs that go on side by side for as long as one connection feeds the store.
struct Duty<'a> {
    shared: &'a Shared,
    feed: RefCell<Feed>,
    changed: Notify,
    has_heard: Cell<bool>,
    /// The address that the roster last went to.
    successor: Cell<Option<u64>>,
}

impl Duty<'_> {
    /// Gives the successor's address when its marker comes.
    async fn hear(&self, wire: &mut Wire) -> Result<u64, Loss> {
        loop {
            for _ in 0..TURN {
                let notification = wire.next().await?;
                self.has_heard.set(true);
                let marker = self.feed.borrow_mut().hear(&notification);
                if let Some(successor) = marker.filter(|_| marker == self.successor.get()) {
                    return Ok(successor);
                }
            }
            future::yield_now().await;
        }
    }

    fn is_roster_fixed(&self) -> bool {
        self.successor.get().is_some() && handover::is_under_way(self.shared)
    }

    async fn answer_workers(&self) -> Loss {
        let mail = &self.shared.mail;
        loop {
            let Some(mut mailbox) = mail.open(LISTENER) else {
                return NO_ROOM.into();
            };
            for count in 1_usize.. {
                match mailbox.next().await {
                    Some(ToListener::Want(..)) if self.is_roster_fixed() => {}
                    Some(ToListener::Want(want, worker)) => {
                        self.feed.borrow_mut().want(want, worker);
                        self.changed.notify_one();
                    }
                    Some(ToListener::Relieve(address)) => {
                        if self.successor.replace(Some(address)) != Some(address) {
                            mail.write(address, &ToSuccessor::Roster(self.feed.borrow().roster()));
                        }
                    }
                    None => break,
                }
                if count % TURN == 0 {
                    future::yield_now().await;
                }
            }
        }
    }

    /// Sends LISTEN and UNLISTEN, or else pings.
    async fn command(&self, session: &Session) -> Loss {
        loop {
            let batch = next_batch(session, &mut self.feed.borrow_mut().changes);
            if batch.is_none() && self.shared.await_work(&self.changed).await {
                continue;
            }
            let batch = batch.unwrap_or_default();
            let mut applied = pin!(apply(session, &batch));
            // The answer comes behind the notifications, however many there are.
            let outcome = loop {
                self.has_heard.set(false);
                match self.shared.host.timeout(PATIENCE, &mut applied).await {
                    Some(outcome) => break outcome,
                    None if self.has_heard.get() => {}
                    None => return SILENCE.into(),
                }
            };
            let settle = match outcome {
                Ok(()) => Feed::confirm,
                Err(error) if is_unnameable(&error) => Feed::refuse,
                Err(error) => return describe(error),
            };
            for change in &batch {
                if let Change::Listen(name) = change {
                    settle(&mut self.feed.borrow_mut(), name);
                }
            }
        }
    }

    async fn keep_house(&self) -> Loss {
        let (host, mut checked) = (&self.shared.host, self.shared.host.now());
        let period = self.shared.settings.idle_check();
        loop {
            host.sleep(period.min(Duration::from_secs(1))).await;
            self.feed.borrow_mut().expire_runs();
            if host.now() - checked < period {
                continue;
            }
            let mut names = self.feed.borrow().names().into_iter();
            while names.len() > 0 && !self.is_roster_fixed() {
                names
                    .by_ref()
                    .take(TURN)
                    .for_each(|name| self.feed.borrow_mut().check_idle(name));
                future::yield_now().await;
            }
            if !self.feed.borrow().changes.is_empty() {
                self.changed.notify_one();
            }
            checked = host.now();
        }
    }
}

/// Takes the changes that can share a transaction.
pub fn next_batch(session: &Session, changes: &mut VecDeque<Change>) -> Option<Vec<Change>> {
    let is_safe = |(Change::Listen(name) | Change::Unlisten(name)): &&Change| session.is_safe(name);
    let count = changes
        .iter()
        .take(CHANGES_AT_ONCE)
        .take_while(is_safe)
        .count();
    (!changes.is_empty()).then(|| changes.drain(..count.max(1)).collect())
}

/// With no changes, this is a ping.
pub async fn apply(session: &Session, changes: &[Change]) -> Result<(), tokio_postgres::Error> {
    let command = |change: &Change| match change {
        Change::Listen(name) => format!("LISTEN {};", quoted(name)),
        Change::Unlisten(name) => format!("UNLISTEN {};", quoted(name)),
    };
    let commands: String = changes.iter().map(command).collect();
    session.client.batch_execute(&commands).await
}

pub fn is_unnameable(error: &tokio_postgres::Error) -> bool {
    error.code() == Some(&SqlState::UNTRANSLATABLE_CHARACTER)
}
