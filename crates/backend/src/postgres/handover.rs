//! How the listener of a new worker takes the channels over at a reload.
//!
//! 1. The *successor* asks for the names, a round at a time, and listens to them too. The old
//!    listener goes on as usual, for this takes long: PostgreSQL searches a list for each LISTEN.
//! 2. From the last round on, the old listener adds no channel.
//! 3. The successor sends a marker. Both connections hear it at the same place among the
//!    notifications: the old listener feeds what comes before, and the successor the rest.
//! 4. The old listener releases the channels, and the successor adopts them.
//!
//! If any of this fails, the channels are left without a lease, and their subscribers are closed.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use nchan_protocol::MessageId;

use super::channels::Channels;
use super::commands::{Batch, Change, listen_statement};
use super::context::Context;
use super::control::{ControlMessage, Marker};
use super::feed::Feed;
use super::ipc::{Inbox, LISTENER, ToListener, ToSuccessor};
use super::locks::{self, FEED_LOCK, NO_ROOM};
use super::session::{Driver, Session, notify_statement};
use super::socket::Failure;
use super::timing::{POLL_INTERVAL, TIMEOUT};
use crate::local::Lease;

/// The most channels in one IPC message.
const ROUND: usize = 512;
/// The longest that one step may take, on either side.
const STEP_TIMEOUT: Duration = TIMEOUT.saturating_mul(2);
/// An exiting worker does not stay for more attempts than this.
const MAX_ATTEMPTS: u32 = 3;
const UNANSWERED: &str = "the listener before it has not handed over";

/// When a hand-over last made progress. An exiting worker stays for as long as there is progress.
#[derive(Default)]
pub struct Progress(Cell<Option<Duration>>);

impl Progress {
    fn record(&self, context: &Context) {
        self.0.set(Some(context.host.now()));
    }

    pub fn is_recent(&self, now: Duration) -> bool {
        self.0.get().is_some_and(|then| now < then + STEP_TIMEOUT)
    }
}

/// The old listener's side.
#[derive(Default)]
pub struct Predecessor {
    /// The successor's address, which is also the id of its marker, and its last round.
    successor: Option<(u64, usize)>,
    attempts: u32,
    /// From this round on no channel is added, so that new channels cannot keep the successor from
    /// ever catching up.
    closing_round: usize,
}

impl Predecessor {
    pub fn answer(
        &mut self,
        context: &Context,
        channels: &mut Channels,
        progress: &Progress,
        (address, round): (u64, usize),
    ) {
        match self.successor.replace((address, round)) {
            Some(before) if before == (address, round) => return,
            Some((before, _)) if before == address => {}
            _ => {
                self.attempts += 1;
                self.closing_round = 2 * (channels.len() / ROUND + 2);
            }
        }
        if self.attempts <= MAX_ATTEMPTS {
            progress.record(context);
        }
        let names = channels.names_for(address, ROUND);
        let is_last = names.len() < ROUND;
        if is_last {
            self.closing_round = round;
        }
        context
            .ipc
            .write(address, &ToSuccessor::Names { names, is_last });
    }

    pub fn may_add_channels(&self, context: &Context) -> bool {
        let is_closed = self
            .successor
            .is_some_and(|(_, round)| round >= self.closing_round);
        !is_closed || !locks::is_hand_over_under_way(context)
    }

    /// Whether a successor waits to feed what follows this marker.
    pub fn ends_at(&self, context: &Context, marker: u64) -> bool {
        self.successor.is_some_and(|(address, _)| address == marker)
            && locks::is_hand_over_under_way(context)
    }
}

/// The old listener's last step.
pub async fn release(
    context: &Context,
    mut feed: Feed,
    feed_lock: Box<dyn Lease>,
    successor: u64,
    progress: &Progress,
) {
    loop {
        let released = std::iter::from_fn(|| feed.channels.release_one());
        let message = ToSuccessor::Released(released.take(ROUND).collect(), feed.clock);
        context.ipc.write(successor, &message);
        context.ipc.flush();
        progress.record(context);
        if feed.channels.len() == 0 {
            break;
        }
        future::yield_now().await;
    }
    drop(feed_lock);
    let done = ToSuccessor::Done(feed.reassembly, feed.transfer.identity());
    context.ipc.write(successor, &done);
    context.ipc.flush();
}

/// Becomes the one worker that feeds the store, in place of another if there is one. Gives the
/// feed and the feed lock.
pub async fn take_over(
    context: &Rc<Context>,
    leader_lock: &dyn Lease,
    session: &Session,
    driver: &mut Driver,
    progress: &Progress,
) -> Result<(Feed, Box<dyn Lease>), Failure> {
    let address = context.new_id();
    let mut successor = Successor {
        context,
        session,
        driver,
        progress,
        address,
        inbox: context.ipc.open(address).ok_or(NO_ROOM)?,
        feed: Feed::new(context.clone()),
        listening: BTreeSet::new(),
    };
    leader_lock.mark(Some(MessageId::default()));
    let feed_lock = successor.run().await;
    leader_lock.mark(None);
    Ok((successor.feed, feed_lock?))
}

struct Successor<'a> {
    context: &'a Context,
    session: &'a Session,
    driver: &'a mut Driver,
    progress: &'a Progress,
    address: u64,
    inbox: Inbox<ToSuccessor>,
    feed: Feed,
    /// The names that it listens to and has not adopted yet.
    listening: BTreeSet<String>,
}

enum Round {
    Names {
        names: Vec<String>,
        is_last: bool,
    },
    /// There is no listener before it, or not any more.
    Vacant(Box<dyn Lease>),
}

impl Successor<'_> {
    async fn run(&mut self) -> Result<Box<dyn Lease>, Failure> {
        let listen_to_control = listen_statement(&self.context.control_channel)
            + &listen_statement(&self.context.keys_channel);
        self.execute(&listen_to_control).await?;
        for round in 0.. {
            match self.ask(round).await? {
                Round::Vacant(feed_lock) => {
                    if !self.listening.is_empty() {
                        self.execute(&format!("UNLISTEN *; {listen_to_control}"))
                            .await?;
                    }
                    return Ok(feed_lock);
                }
                Round::Names { names, is_last } => {
                    self.listen(names).await?;
                    if is_last {
                        break;
                    }
                }
            }
        }
        self.skip_to_marker().await?;
        // What follows the marker waits in the socket.
        self.adopt().await?;
        let unused = std::mem::take(&mut self.listening).into_iter();
        self.feed
            .channels
            .changes
            .extend(unused.map(Change::Unlisten));
        self.try_feed_lock()?.ok_or_else(|| UNANSWERED.into())
    }

    fn try_feed_lock(&self) -> Result<Option<Box<dyn Lease>>, Failure> {
        self.context
            .local
            .lease(FEED_LOCK)
            .map_err(|_| NO_ROOM.into())
    }

    async fn execute(&mut self, sql: &str) -> Result<(), Failure> {
        let answer = self.driver.during(self.session.execute(sql));
        self.context.within(TIMEOUT, answer).await?;
        self.progress.record(self.context);
        Ok(())
    }

    async fn ask(&mut self, round: usize) -> Result<Round, Failure> {
        let (context, address) = (self.context, self.address);
        let deadline = context.host.now() + TIMEOUT;
        while context.host.now() < deadline {
            if let Some(feed_lock) = self.try_feed_lock()? {
                return Ok(Round::Vacant(feed_lock));
            }
            context
                .ipc
                .write(LISTENER, &ToListener::HandOver { address, round });
            match context.host.timeout(POLL_INTERVAL, self.inbox.next()).await {
                Some(Some(ToSuccessor::Names { names, is_last })) => {
                    return Ok(Round::Names { names, is_last });
                }
                Some(_) => return Err(NO_ROOM.into()),
                None => {}
            }
        }
        Err(UNANSWERED.into())
    }

    async fn listen(&mut self, names: Vec<String>) -> Result<(), Failure> {
        let mut changes = names.into_iter().map(Change::Listen).collect();
        while let Some(Batch { names, sql }) = Batch::take(&mut changes, self.session) {
            match self.execute(&sql).await {
                Ok(()) => self.listening.extend(names),
                // The old listener was about to be refused this name too.
                Err(failure) if failure.is(Failure::UNTRANSLATABLE) => {}
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    }

    async fn skip_to_marker(&mut self) -> Result<(), Failure> {
        let marker = ControlMessage::Marker(Marker::without_time(self.address)).encode();
        let sent = self
            .session
            .execute(&notify_statement(&self.context.control_channel, &marker));
        let refusal = async {
            sent.await?;
            pending().await
        };
        let heard = self.driver.skip_until(|it| it.payload == marker);
        self.context
            .within(TIMEOUT, future::or(heard, refusal))
            .await
    }

    async fn adopt(&mut self) -> Result<(), Failure> {
        let context = self.context;
        let mut deadline = context.host.now() + STEP_TIMEOUT;
        while context.host.now() < deadline {
            let (released, clock) =
                match context.host.timeout(POLL_INTERVAL, self.inbox.next()).await {
                    Some(Some(ToSuccessor::Released(released, clock))) => (released, clock),
                    Some(Some(ToSuccessor::Done(reassembly, identity))) => {
                        self.feed.transfer.succeed(identity);
                        self.feed.reassembly = reassembly;
                        return Ok(());
                    }
                    Some(_) => return Err(NO_ROOM.into()),
                    None => {
                        // An old listener that has ended can only have its last messages on the way.
                        if !context.local.state(FEED_LOCK).leased {
                            deadline = deadline.min(context.host.now() + 5 * POLL_INTERVAL);
                        }
                        continue;
                    }
                };
            self.feed.clock = clock;
            for channel in released {
                let name = context.name(channel.request.channel());
                if self.listening.contains(&name)
                    && self.feed.channels.adopt(name.clone(), channel, clock.time)
                {
                    self.listening.remove(&name);
                }
            }
            self.progress.record(context);
            deadline = context.host.now() + STEP_TIMEOUT;
            future::yield_now().await;
        }
        Err(UNANSWERED.into())
    }
}
