//! Messages between the workers of one server. One of them listens for all.

use std::any::Any;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, MessageId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc};

use super::clock::{StreamClock, StreamTime};
use super::reassembly::ReassemblyBuffer;
use crate::interface::{Channel, RetentionOptions};

/// The address of whichever worker feeds the store.
pub const LISTENER: u64 = 0;

/// How one worker reaches the others, of its own generation and of the next.
pub trait Workers {
    /// Does nothing if nobody has the address open. A message can be lost when memory is full.
    fn send(&self, address: u64, message: &[u8]);

    /// Has `deliver` called with each message to the address, until the result is dropped.
    fn open(&self, address: u64, deliver: Deliver) -> Option<Box<dyn Any>>;
}

pub type Deliver = Box<dyn Fn(&[u8])>;

/// A listener's name in a [transfer](super::transfer), which it passes to its successor at a reload.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Identity {
    pub address: u64,
    /// The `Hello` since which its keys are known to be complete: its own, or that of the server from
    /// which they were first copied. An offer to that `Hello` has keys that it lacks.
    pub origin: u64,
    /// The origin that its keys had before that `Hello`. A server that still has that origin has missed
    /// nothing since.
    pub former: Option<u64>,
}

/// A channel, and how to keep the messages that other programs send to it.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ListenRequest {
    pub group: Vec<u8>,
    pub id: Vec<u8>,
    pub retention: RetentionOptions,
    /// A subscriber's `retention` replaces the one before; a publisher's does not.
    pub is_subscriber: bool,
}

impl ListenRequest {
    pub fn new(channel: Channel, retention: RetentionOptions, is_subscriber: bool) -> Self {
        let (group, id) = (channel.group.into(), channel.id.into());
        Self {
            group,
            id,
            retention,
            is_subscriber,
        }
    }

    pub fn channel(&self) -> Channel<'_> {
        let Self { group, id, .. } = self;
        Channel { group, id }
    }
}

#[derive(Serialize, Deserialize)]
pub enum ToListener {
    /// The channel is in use. The worker, if there is one, waits to hear that it is listened to.
    Listen(ListenRequest, Option<u64>),
    /// The successor at this address asks for more names. It repeats a round until it is answered.
    HandOver { address: u64, round: usize },
}

#[derive(Serialize, Deserialize)]
pub enum ToWorker {
    Listening(String),
    /// The database's encoding cannot hold this name.
    Unnameable(String),
    /// The store has no room for the channel with this name.
    Full(String),
    /// A request's number, and the channel after a publish or before a delete.
    Receipt(u64, #[serde(with = "Info")] ChannelInfo),
    /// The publish with this number was dropped for its key, which had this answer.
    Repeated(u64, #[serde(with = "Info")] ChannelInfo),
    /// The publish with this number was dropped, because it came after a final message.
    Ended(u64),
}

#[derive(Serialize, Deserialize)]
pub enum ToSuccessor {
    /// Names to listen to.
    Names { names: Vec<String>, is_last: bool },
    /// Channels that are fed up to the successor's marker and released, with the clock there.
    Released(Vec<ReleasedChannel>, StreamClock),
    /// Nothing is left to release.
    Done(ReassemblyBuffer, Identity),
}

#[derive(Serialize, Deserialize)]
pub struct ReleasedChannel {
    pub request: ListenRequest,
    /// How long it stays if nobody uses it.
    pub time_left: Duration,
    /// `None` if it was not being fed yet.
    pub position: Option<StreamTime>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ChannelInfo")]
pub struct Info {
    messages: u64,
    subscribers: u64,
    last_seen: u32,
    #[serde(with = "Id")]
    last_id: MessageId,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "MessageId")]
pub struct Id {
    time: u32,
    tag: u32,
}

/// Collects what is written to an address during one iteration of the event loop, and sends it as
/// one message.
pub struct Ipc {
    workers: Rc<dyn Workers>,
    unsent: RefCell<BTreeMap<u64, Vec<u8>>>,
    written: Notify,
}

impl Ipc {
    pub fn new(workers: Rc<dyn Workers>) -> Self {
        Self {
            workers,
            unsent: RefCell::default(),
            written: Notify::new(),
        }
    }

    pub fn write(&self, address: u64, item: &impl Serialize) {
        let mut unsent = self.unsent.borrow_mut();
        let message = unsent.entry(address).or_default();
        postcard::to_extend(item, message).expect("every item has an encoding");
        self.written.notify_one();
    }

    pub fn flush(&self) {
        for (address, message) in self.unsent.take() {
            self.workers.send(address, &message);
        }
    }

    /// Sends what is written, for as long as the worker runs.
    pub async fn run(&self) {
        loop {
            self.written.notified().await;
            self.flush();
        }
    }

    /// `None` while shared memory is full.
    pub fn open<T: DeserializeOwned + 'static>(&self, address: u64) -> Option<Inbox<T>> {
        let (sender, items) = mpsc::unbounded_channel();
        let deliver = move |mut message: &[u8]| {
            while let Ok((item, rest)) = postcard::take_from_bytes(message) {
                sender.send(item).ok();
                message = rest;
            }
        };
        let _open = self.workers.open(address, Box::new(deliver))?;
        Some(Inbox { items, _open })
    }
}

pub struct Inbox<T> {
    items: mpsc::UnboundedReceiver<T>,
    _open: Box<dyn Any>,
}

impl<T> Inbox<T> {
    /// `None` once the store has closed it.
    pub async fn next(&mut self) -> Option<T> {
        self.items.recv().await
    }
}
