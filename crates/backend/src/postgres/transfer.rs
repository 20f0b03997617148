//! How a server that begins to listen gets the keys and final messages that it has missed.
//!
//! 1. The *newcomer* says `Hello`, and feeds no channel for the time being.
//! 2. Each server that has its keys makes an `Offer`. It delivers nothing until that is committed, so
//!    no subscriber gets an id that is valid on the newcomer while the offer could still be lost.
//! 3. The newcomer takes the first offer. It forgets its own keys, which a DELETE that it missed may
//!    have voided, and asks for the other's, a page at a time.
//!
//! Without an offer the newcomer keeps what it has. If one comes later, it may have delivered a retry
//! that the others dropped, so it makes a gap in all channels and then goes on with step 3.
//!
//! These messages have a channel of their own, which version 0.1.0 does not listen to.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_lite::future;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::context::Context;
use super::ipc::Identity;
use super::once::{self, Note};
use super::session::notify_statement;
use super::socket::Failure;
use super::timing::TIMEOUT;

/// A newcomer that has had no offer by then takes it that no other server listens.
const QUIET: Duration = Duration::from_millis(250);
/// This many fit in a notification, whatever their names.
const NOTES_AT_ONCE: usize = 48;
/// A page ends once it has this many notes, or has taken this many steps through the store.
const PAGE_NOTES: usize = 1000;
const PAGE_STEPS: usize = 128;
/// The most messages that wait in either queue. A page has far fewer.
const QUEUE: usize = 1024;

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

pub struct Transfer {
    context: Rc<Context>,
    identity: Cell<Identity>,
    is_complete: Cell<bool>,
    /// Those since its `Hello`. Any of them may turn out to be for its origin.
    offers: RefCell<Vec<Offer>>,
    /// The id of the page that it waits for.
    awaited: Cell<Option<u64>>,
    /// That page, or others' requests.
    inbox: RefCell<VecDeque<Message>>,
    arrived: Notify,
    /// The names that have been deleted during the transfer. A page may be older than that.
    deleted: RefCell<HashSet<String>>,
}

impl Transfer {
    pub fn new(context: Rc<Context>) -> Self {
        let (address, origin) = (context.new_id(), context.new_id());
        Self {
            context,
            identity: Cell::new(Identity { address, origin }),
            is_complete: Cell::new(false),
            offers: RefCell::default(),
            awaited: Cell::new(None),
            inbox: RefCell::default(),
            arrived: Notify::new(),
            deleted: RefCell::default(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.is_complete.get()
    }

    pub fn identity(&self) -> Identity {
        self.identity.get()
    }

    /// Goes on for a listener whose transfer was complete.
    pub fn succeed(&self, predecessor: Identity) {
        self.identity.set(predecessor);
        self.is_complete.set(true);
    }

    pub fn note_delete(&self, name: &str) {
        if !self.is_complete() {
            self.deleted.borrow_mut().insert(name.into());
        }
    }

    /// Gives the statement of an offer, if one has to be committed before anything more is delivered.
    pub fn hear(&self, payload: &[u8]) -> Option<String> {
        let message = postcard::from_bytes(&BASE64_STANDARD.decode(payload).ok()?).ok()?;
        let (own, mut inbox) = (self.identity(), self.inbox.borrow_mut());
        match message {
            Message::Hello(hello) if self.is_complete() && hello != own.origin => {
                return Some(self.statement(&Message::Offer(Offer {
                    hello,
                    from: own,
                    has_keys: self.context.local.has_keys(),
                })));
            }
            Message::Offer(offer) => {
                if offer.hello == own.origin && offer.has_keys {
                    self.is_complete.set(false);
                }
                let mut offers = self.offers.borrow_mut();
                if !self.is_complete() && (offers.len() < QUEUE || offer.hello == own.origin) {
                    offers.push(offer);
                }
            }
            _ if inbox.len() >= QUEUE => {}
            Message::Ask { address, .. } if address == own.address && self.is_complete() => {
                inbox.push_back(message);
            }
            Message::Notes(id, _) | Message::End(id, _) if self.awaited.get() == Some(id) => {
                inbox.push_back(message);
            }
            _ => {}
        }
        self.arrived.notify_one();
        None
    }

    fn statement(&self, message: &Message) -> String {
        let bytes = postcard::to_vec(message).expect("every variant has an encoding");
        notify_statement(&self.context.keys_channel, &BASE64_STANDARD.encode(bytes))
    }

    /// Gets the keys whenever it lacks them, and otherwise gives them to newcomers.
    pub async fn run(&self, listener: &impl Listening) -> Result<Infallible, Failure> {
        if !self.is_complete() {
            self.greet(listener).await?;
        }
        loop {
            while let Some(source) = self.take_offer() {
                listener.suspend().await;
                if !self.copy(listener, source).await? {
                    self.greet(listener).await?;
                }
            }
            self.is_complete.set(true);
            self.offers.take();
            self.deleted.take();
            listener.resume();
            while self.is_complete() {
                let message = self.inbox.borrow_mut().pop_front();
                match message {
                    Some(Message::Ask { id, cursor, .. }) => {
                        listener.execute(&self.page(id, cursor)).await?;
                    }
                    Some(_) => {}
                    None => self.arrived.notified().await,
                }
            }
        }
    }

    /// Resolves once there is an offer, or none is likely to come.
    async fn greet(&self, listener: &impl Listening) -> Result<(), Failure> {
        let origin = self.context.new_id();
        self.identity.update(|own| Identity { origin, ..own });
        self.offers.take();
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

    /// Gives the address of a server that has listened for longer.
    fn take_offer(&self) -> Option<u64> {
        let (own, mut offers) = (self.identity(), self.offers.borrow_mut());
        let index = offers.iter().position(|it| it.hello == own.origin)?;
        let Identity { address, origin } = offers[index].from;
        offers.retain(|it| it.hello != own.origin);
        self.identity.set(Identity { origin, ..own });
        Some(address)
    }

    /// Returns `false` if the other server has stopped answering.
    async fn copy(&self, listener: &impl Listening, address: u64) -> Result<bool, Failure> {
        let context = &self.context;
        let mut next = Some(0);
        while let Some(cursor) = next {
            next = once::forget_some(context, cursor);
            future::yield_now().await;
        }
        // The other server hears the request after all that has just been forgotten.
        self.deleted.take();
        next = Some(0);
        while let Some(cursor) = next {
            let id = context.new_id();
            self.inbox.take();
            self.awaited.set(Some(id));
            let ask = Message::Ask {
                address,
                id,
                cursor,
            };
            listener.execute(&self.statement(&ask)).await?;
            let page = context.host.timeout(TIMEOUT, self.take_page()).await;
            self.awaited.set(None);
            match page {
                Some(after) if after.is_none_or(|after| after > cursor) => next = after,
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Gives the cursor of the next.
    async fn take_page(&self) -> Option<usize> {
        loop {
            let message = self.inbox.borrow_mut().pop_front();
            match message {
                Some(Message::Notes(_, mut notes)) => {
                    notes.retain(|note| !self.deleted.borrow().contains(&note.name));
                    notes.iter().for_each(|it| once::adopt(&self.context, it));
                    future::yield_now().await;
                }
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
