//! How a server that begins to listen gets the keys and final messages that it has missed.
//!
//! 1. The *newcomer* says `Hello`, and feeds no channel for the time being.
//! 2. Each server that said `Hello` before it makes an `Offer`, or does so after the copy that it is
//!    in. One with keys delivers nothing until that is committed, so no subscriber gets an id that is
//!    valid on the newcomer while the offer could still be lost.
//! 3. The newcomer takes the first offer, and adds the other's keys to its own, a page at a time.
//! 4. That may leave keys which the other lacks. If the other still has the newcomer's former
//!    [origin](Identity), it has missed nothing, so a DELETE has voided them and they are dropped.
//!    Otherwise the newcomer says `More`, and all servers copy from it.
//!
//! Without an offer the newcomer keeps what it has. A server that learns of keys later may have
//! delivered a retry that others dropped, so it makes a gap in all channels before it copies them.
//! One whose copy breaks off begins again as a newcomer.
//!
//! Unless the other server has missed nothing, the keys that a newcomer brings may be stale. Each
//! page carries such [`doubts`] along.
//!
//! This module has those steps. The giving side is in [`duties`], and the taking of pages in [`fetch`].

mod duties;
mod fetch;
mod message;
mod unconfirmed;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use tokio::sync::Notify;

use self::duties::{Duties, Duty};
use self::fetch::Fetch;
use self::message::{MAGIC, Message, Offer};
use self::unconfirmed::Unconfirmed;
use super::context::Context;
use super::control::Header;
use super::doubts::{self, Doubts};
use super::ipc::Identity;
use super::once;
use super::socket::Failure;

/// A newcomer that has had no offer by then takes it that no other server listens.
const QUIET: Duration = Duration::from_millis(250);
/// The most messages that wait in any queue. A page has far fewer.
const QUEUE: usize = 1024;

/// What a transfer needs of the listener.
pub trait Listening {
    async fn execute(&self, sql: &str) -> Result<(), Failure>;
    /// A statement that sends a marker.
    fn marker(&self) -> String;
    /// Makes a gap in all channels that are fed.
    async fn suspend(&self);
    /// Channels may be fed from now on.
    fn resume(&self);
}

fn push_bounded<T>(queue: &RefCell<VecDeque<T>>, item: T) {
    let mut queue = queue.borrow_mut();
    if queue.len() >= QUEUE {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It has not heard its own `Hello` yet. Whoever says one before that will make it an offer.
    Unheard,
    /// It has had no offer yet.
    Waiting,
    Copying,
    Complete,
}

pub struct Transfer {
    context: Rc<Context>,
    identity: Cell<Identity>,
    stage: Cell<Stage>,
    /// Whether it has yet to be complete for the first time.
    is_new: Cell<bool>,
    /// Whether it has looked for keys that are older than this listener.
    has_surveyed: Cell<bool>,
    /// Whether the store has had no listener before this one.
    is_first: Cell<bool>,
    /// About those older keys. They go to the store, unless another server vouches for the keys first.
    pending_doubts: Cell<Doubts>,
    /// The latest ones. Any of them may turn out to be for its origin.
    offers: RefCell<VecDeque<Offer>>,
    /// The addresses of those that have said `More`.
    richer: RefCell<VecDeque<u64>>,
    /// Those that it answers once it is complete.
    hellos: RefCell<VecDeque<u64>>,
    /// Its stage or its offers have changed.
    arrived: Notify,
    duties: Duties,
    fetch: Fetch,
    unconfirmed: Unconfirmed,
}

impl Transfer {
    pub fn new(context: Rc<Context>) -> Self {
        let (address, origin) = (context.new_id(), context.new_id());
        Self {
            fetch: Fetch::new(context.clone()),
            context,
            identity: Cell::new(Identity {
                address,
                origin,
                former: None,
            }),
            stage: Cell::new(Stage::Unheard),
            is_new: Cell::new(true),
            has_surveyed: Cell::new(false),
            is_first: Cell::new(false),
            pending_doubts: Cell::default(),
            offers: RefCell::default(),
            richer: RefCell::default(),
            hellos: RefCell::default(),
            arrived: Notify::new(),
            duties: Duties::default(),
            unconfirmed: Unconfirmed::default(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.stage.get() == Stage::Complete
    }

    pub fn identity(&self) -> Identity {
        self.identity.get()
    }

    /// Goes on for a listener whose transfer was complete.
    pub fn succeed(&self, predecessor: Identity) {
        self.identity.set(predecessor);
        self.stage.set(Stage::Complete);
    }

    /// Call it before the first notification is heard.
    pub fn prepare(&self) {
        (self.is_first).set(!self.is_complete() && doubts::prepare(&self.context));
    }

    pub fn note_delete(&self, name: &str) {
        if !self.is_complete() {
            self.fetch.note_delete(name);
        }
    }

    /// For the header of a channel that is not fed, before it is judged.
    pub fn note_header(&self, header: &Header) {
        self.unconfirmed.give_way(&self.context, header);
        if self.is_new.get() && !self.is_complete() {
            self.unconfirmed.note_as_shared(&self.context, header);
        }
    }

    /// Keys that a DELETE has voided, or that had no room, count for as long as they would have lasted.
    fn has_keys(&self) -> bool {
        !self.has_surveyed.get()
            || self.context.keys_until.get() >= self.context.host.unix_time()
            || doubts::load(&self.context).may_lack_keys()
    }

    /// Gives the statement of an offer, if one has to be committed before anything more is delivered.
    pub fn hear(&self, payload: &[u8]) -> Option<String> {
        let message = Message::decode(payload)?;
        let (own, stage) = (self.identity(), self.stage.get());
        match message {
            Message::Hello(hello) => match stage {
                Stage::Unheard if hello == own.origin => self.stage.set(Stage::Waiting),
                Stage::Unheard => {}
                _ if hello == own.origin => {}
                Stage::Copying => push_bounded(&self.hellos, hello),
                _ if self.has_keys() => return Some(self.offer(hello)),
                _ => self.duties.push(Duty::Offer(self.offer(hello))),
            },
            Message::Offer(offer) => {
                if offer.hello == own.origin {
                    self.stage.set(Stage::Copying);
                }
                push_bounded(&self.offers, offer);
            }
            Message::More(MAGIC, from)
                if stage != Stage::Unheard
                    && from.address != own.address
                    && from.former != Some(own.origin) =>
            {
                self.stage.set(Stage::Copying);
                push_bounded(&self.richer, from.address);
            }
            Message::Ask {
                address,
                id,
                cursor,
            } if address == own.address => {
                self.duties.push(Duty::Page { id, cursor });
            }
            _ => self.fetch.hear(message),
        }
        self.arrived.notify_one();
        None
    }

    fn offer(&self, hello: u64) -> String {
        Message::Offer(Offer {
            hello,
            from: self.identity(),
            has_keys: self.has_keys(),
        })
        .statement(&self.context)
    }

    /// Gets the keys whenever it lacks them, and gives its own to whoever asks.
    pub async fn run(&self, listener: &impl Listening) -> Result<Infallible, Failure> {
        let give = (self.duties).run(&self.context, listener, &self.pending_doubts);
        give.or(self.get(listener)).await
    }

    async fn get(&self, listener: &impl Listening) -> Result<Infallible, Failure> {
        let latest = once::survey(&self.context).await;
        self.has_surveyed.set(true);
        if self.stage.get() == Stage::Unheard {
            if let Some(latest) = latest.filter(|_| !self.is_first.get()) {
                self.pending_doubts.set(Doubts::stale_up_to(latest));
            }
            let former = once::origin(&self.context);
            self.identity.update(|own| Identity { former, ..own });
            self.greet(listener).await?;
        }
        loop {
            self.catch_up(listener).await?;
            self.stage.set(Stage::Complete);
            self.is_new.set(false);
            self.fetch.forget_deletes();
            doubts::add(&self.context, self.pending_doubts.take());
            once::set_origin(&self.context, self.identity().origin);
            listener.resume();
            while self.is_complete() {
                self.arrived.notified().await;
            }
        }
    }

    /// Resolves once there is an offer, or none is likely to come.
    async fn greet(&self, listener: &impl Listening) -> Result<(), Failure> {
        let origin = self.context.new_id();
        self.identity.update(|own| Identity { origin, ..own });
        self.stage.set(Stage::Unheard);
        self.hellos.take();
        // The keys that it notes from here on need ids, and so the stream clock.
        let sql = listener.marker() + &Message::Hello(origin).statement(&self.context);
        listener.execute(&sql).await?;
        let offered = async {
            while !self.offers.borrow().iter().any(|it| it.hello == origin) {
                self.arrived.notified().await;
            }
        };
        self.context.host.timeout(QUIET, offered).await;
        Ok(())
    }

    /// Resolves once there is nothing left to copy, and nobody to tell.
    async fn catch_up(&self, listener: &impl Listening) -> Result<(), Failure> {
        let next = |queue: &RefCell<VecDeque<u64>>| queue.borrow_mut().pop_front();
        let mut has_more = false;
        loop {
            if let Some(offer) = self.take_offer() {
                match self.reconcile(listener, offer).await? {
                    Some(has_kept) => has_more = has_kept,
                    None => self.greet(listener).await?,
                }
            } else if std::mem::take(&mut has_more) {
                let more = Message::More(MAGIC, self.identity());
                listener.execute(&more.statement(&self.context)).await?;
            } else if let Some(address) = next(&self.richer) {
                listener.suspend().await;
                if !self
                    .fetch
                    .copy(listener, address, &self.unconfirmed)
                    .await?
                {
                    self.greet(listener).await?;
                }
            } else if let Some(hello) = next(&self.hellos) {
                listener
                    .execute(&(listener.marker() + &self.offer(hello)))
                    .await?;
            } else {
                return Ok(());
            }
        }
    }

    /// Gives that of a server that has listened for longer.
    fn take_offer(&self) -> Option<Offer> {
        let (own, mut offers) = (self.identity(), self.offers.borrow_mut());
        let offer = *offers.iter().find(|it| it.hello == own.origin)?;
        offers.retain(|it| it.hello != own.origin);
        let origin = offer.from.origin;
        self.identity.set(Identity { origin, ..own });
        Some(offer)
    }

    /// Gives whether it has kept keys that the other server lacks, or `None` if that has stopped answering.
    async fn reconcile(
        &self,
        listener: &impl Listening,
        offer: Offer,
    ) -> Result<Option<bool>, Failure> {
        let (context, from) = (&self.context, offer.from);
        if offer.has_keys || self.has_keys() {
            // Also for its own keys: it makes no offer during a copy, so it may deliver nothing.
            listener.suspend().await;
            // The other server hears the first request after all of these.
            self.unconfirmed.fill(context).await;
            if !self
                .fetch
                .copy(listener, from.address, &self.unconfirmed)
                .await?
            {
                self.unconfirmed.clear();
                return Ok(None);
            }
            if self.identity().former == Some(from.origin) {
                self.unconfirmed.forget(context).await;
                self.pending_doubts.take();
            } else if self.unconfirmed.keep(context).await {
                return Ok(Some(true));
            }
        }
        let former = from.former;
        self.identity.update(|own| Identity { former, ..own });
        Ok(Some(false))
    }
}
