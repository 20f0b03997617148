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
//! These messages have a channel of their own, which version 0.1.0 does not listen to.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_lite::{FutureExt, future};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::context::Context;
use super::control::Header;
use super::doubts::{self, Doubts};
use super::ipc::Identity;
use super::once::{self, Note};
use super::session::notify_statement;
use super::socket::Failure;
use super::timing::TIMEOUT;
use super::unconfirmed::Unconfirmed;
use crate::host::Level;

/// A newcomer that has had no offer by then takes it that no other server listens.
const QUIET: Duration = Duration::from_millis(250);
/// A request for a page is repeated this often, since a reload of the other server can drop it.
const ASK_INTERVAL: Duration = Duration::from_millis(500);
/// This many fit in a notification, whatever their names.
const NOTES_AT_ONCE: usize = 48;
/// A page ends once it has this many notes, or has taken this many steps through the store.
const PAGE_NOTES: usize = 1000;
const PAGE_STEPS: usize = 128;
/// The most messages that wait in any queue. A page has far fewer.
const QUEUE: usize = 1024;
/// Begins a `More`. That answers no random id, so a stray payload could otherwise pass for one.
const MAGIC: u64 = u64::from_be_bytes(*b"morekeys");

/// Servers of different versions share a database, so add variants only at the end.
#[derive(Serialize, Deserialize)]
enum Message {
    Hello(u64),
    Offer(Offer),
    /// Asks the server with this address for a page. That comes in one transaction, and bears the id.
    Ask {
        address: u64,
        id: u64,
        cursor: usize,
    },
    Notes(u64, Vec<Note>),
    /// Ends a page, and says where the next begins.
    End(u64, Option<usize>),
    /// This server has keys that the one it copied from lacks.
    More(u64, Identity),
    /// Begins a page.
    Doubts(u64, Doubts),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    hello: u64,
    from: Identity,
    has_keys: bool,
}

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

/// What a listener has yet to send.
#[derive(PartialEq)]
enum Duty {
    /// The statement of an offer without keys.
    Offer(String),
    Page {
        id: u64,
        cursor: usize,
    },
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
    /// The id of the page that it waits for.
    awaited: Cell<Option<u64>>,
    /// That page.
    inbox: RefCell<VecDeque<Message>>,
    arrived: Notify,
    duties: RefCell<VecDeque<Duty>>,
    has_duties: Notify,
    unconfirmed: Unconfirmed,
    /// The names that have been deleted during the transfer. A page may be older than that.
    deleted: RefCell<HashSet<String>>,
}

impl Transfer {
    pub fn new(context: Rc<Context>) -> Self {
        let (address, origin) = (context.new_id(), context.new_id());
        Self {
            context,
            identity: Cell::new(Identity {
                address,
                origin,
                former: None,
            }),
            stage: Cell::new(Stage::Unheard),
            has_surveyed: Cell::new(false),
            is_first: Cell::new(false),
            pending_doubts: Cell::default(),
            offers: RefCell::default(),
            richer: RefCell::default(),
            hellos: RefCell::default(),
            awaited: Cell::new(None),
            inbox: RefCell::default(),
            arrived: Notify::new(),
            duties: RefCell::default(),
            has_duties: Notify::new(),
            unconfirmed: Unconfirmed::default(),
            deleted: RefCell::default(),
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
            self.deleted.borrow_mut().insert(name.into());
        }
    }

    /// For the header of a channel that is not fed, before it is judged.
    pub fn note_header(&self, header: &Header) {
        self.unconfirmed.give_way(&self.context, header);
    }

    /// Keys that a DELETE has voided, or that had no room, count for as long as they would have lasted.
    fn has_keys(&self) -> bool {
        !self.has_surveyed.get()
            || self.context.keys_until.get() >= self.context.host.unix_time()
            || doubts::load(&self.context).may_lack_keys()
    }

    /// Gives the statement of an offer, if one has to be committed before anything more is delivered.
    pub fn hear(&self, payload: &[u8]) -> Option<String> {
        let message = postcard::from_bytes(&BASE64_STANDARD.decode(payload).ok()?).ok()?;
        let (own, stage) = (self.identity(), self.stage.get());
        match message {
            Message::Hello(hello) => match stage {
                Stage::Unheard if hello == own.origin => self.stage.set(Stage::Waiting),
                Stage::Unheard => {}
                _ if hello == own.origin => {}
                Stage::Copying => push_bounded(&self.hellos, hello),
                _ if self.has_keys() => return Some(self.offer(hello)),
                _ => self.owe(Duty::Offer(self.offer(hello))),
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
                self.owe(Duty::Page { id, cursor });
            }
            Message::Doubts(id, _) | Message::Notes(id, _) | Message::End(id, _)
                if self.awaited.get() == Some(id) && self.inbox.borrow().len() < QUEUE =>
            {
                self.inbox.borrow_mut().push_back(message);
            }
            _ => {}
        }
        self.arrived.notify_one();
        None
    }

    fn owe(&self, duty: Duty) {
        if !self.duties.borrow().contains(&duty) {
            push_bounded(&self.duties, duty);
            self.has_duties.notify_one();
        }
    }

    fn offer(&self, hello: u64) -> String {
        self.statement(&Message::Offer(Offer {
            hello,
            from: self.identity(),
            has_keys: self.has_keys(),
        }))
    }

    fn statement(&self, message: &Message) -> String {
        let bytes = postcard::to_vec(message).expect("every variant has an encoding");
        notify_statement(&self.context.keys_channel, &BASE64_STANDARD.encode(bytes))
    }

    /// Gets the keys whenever it lacks them, and gives its own to whoever asks.
    pub async fn run(&self, listener: &impl Listening) -> Result<Infallible, Failure> {
        self.give(listener).or(self.get(listener)).await
    }

    /// This goes on during a copy, for two servers may copy from each other.
    async fn give(&self, listener: &impl Listening) -> Result<Infallible, Failure> {
        loop {
            let duty = self.duties.borrow_mut().pop_front();
            match duty {
                Some(Duty::Offer(offer)) => listener.execute(&(listener.marker() + &offer)).await?,
                Some(Duty::Page { id, cursor }) => listener.execute(&self.page(id, cursor)).await?,
                None => self.has_duties.notified().await,
            }
        }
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
            self.deleted.take();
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
        let sql = listener.marker() + &self.statement(&Message::Hello(origin));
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
                listener.execute(&self.statement(&more)).await?;
            } else if let Some(address) = next(&self.richer) {
                listener.suspend().await;
                if !self.copy(listener, address).await? {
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
            if !self.copy(listener, from.address).await? {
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

    /// Adds another server's keys to its own. Returns `false` if that has stopped answering.
    async fn copy(&self, listener: &impl Listening, address: u64) -> Result<bool, Failure> {
        self.deleted.take();
        let mut next = Some(0);
        while let Some(cursor) = next {
            let page = self.ask(listener, address, cursor).await?;
            self.awaited.set(None);
            match page {
                Some(after) if after.is_none_or(|after| after > cursor) => next = after,
                _ => {
                    self.context.log(Level::Error, format_args!(
                        "another server has stopped passing on its idempotency keys, so all are asked again"
                    ));
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Takes one page and gives the cursor of the next, or `None` if it does not come.
    async fn ask(
        &self,
        listener: &impl Listening,
        address: u64,
        cursor: usize,
    ) -> Result<Option<Option<usize>>, Failure> {
        let (host, id) = (&self.context.host, self.context.new_id());
        self.inbox.take();
        self.awaited.set(Some(id));
        let ask = self.statement(&Message::Ask {
            address,
            id,
            cursor,
        });
        for _ in 0..TIMEOUT.div_duration_f32(ASK_INTERVAL) as u32 {
            listener.execute(&ask).await?;
            if let Some(next) = host.timeout(ASK_INTERVAL, self.take_page()).await {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }

    /// Gives the cursor of the next.
    async fn take_page(&self) -> Option<usize> {
        loop {
            let message = self.inbox.borrow_mut().pop_front();
            match message {
                Some(Message::Notes(_, mut notes)) => {
                    notes.retain(|note| !self.deleted.borrow().contains(&note.name));
                    for note in &notes {
                        self.unconfirmed.remove(note);
                        once::adopt(&self.context, note);
                    }
                    future::yield_now().await;
                }
                Some(Message::Doubts(_, doubts)) => doubts::add(&self.context, doubts),
                Some(Message::End(_, next)) => return next,
                Some(_) => {}
                None => self.arrived.notified().await,
            }
        }
    }

    /// The statements that send a page.
    fn page(&self, id: u64, cursor: usize) -> String {
        let (mut notes, mut next) = (Vec::new(), Some(cursor));
        for _ in 0..PAGE_STEPS {
            match next {
                Some(cursor) if notes.len() < PAGE_NOTES => {
                    next = once::list_some(&self.context, cursor, &mut notes);
                }
                _ => break,
            }
        }
        let parts = notes.chunks(NOTES_AT_ONCE);
        let messages = parts.map(|part| Message::Notes(id, part.to_vec()));
        let doubts = doubts::load(&self.context).union(self.pending_doubts.get());
        let messages = std::iter::once(Message::Doubts(id, doubts)).chain(messages);
        let messages = messages.chain([Message::End(id, next)]);
        messages.map(|message| self.statement(&message)).collect()
    }
}

#[cfg(test)]
mod tests {
    use nchan_protocol::{ChannelInfo, MessageId};

    use super::super::format::MAX_PAYLOAD;
    use super::super::name::MAX_NAME;
    use super::*;

    #[test]
    fn the_largest_notes_fit_in_a_notification() {
        let (time, tag) = (u32::MAX, u32::MAX);
        let note = Note {
            name: "n".repeat(MAX_NAME),
            key: [255; 16],
            // The store keeps 32 bits of each count.
            answer: ChannelInfo {
                messages: u32::MAX.into(),
                subscribers: u32::MAX.into(),
                last_seen: u32::MAX,
                last_id: MessageId { time, tag },
            },
            seconds: u32::MAX,
        };
        let message = Message::Notes(u64::MAX, vec![note; NOTES_AT_ONCE]);
        let payload = BASE64_STANDARD.encode(postcard::to_vec(&message).unwrap());
        assert!(payload.len() <= MAX_PAYLOAD);
    }
}
