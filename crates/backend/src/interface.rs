//! What the broker asks of a backend, and what they get back.

use std::any::Any;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::history::{Page, Query};
use nchan_protocol::{ChannelInfo, Message, MessageId, Position};
use serde::{Deserialize, Serialize};

use crate::host::Task;

/// The outcome of a request to a backend. Dropping it does not undo the request.
pub type Reply<T> = Task<'static, Result<T, Error>>;

/// Why a backend could not do what was asked. The details are in the error log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// It cannot be reached, or too much is already waiting for it (503).
    Unavailable,
    /// It, or the local store, is out of memory (507).
    Full,
    /// It cannot carry a message this large (413). The text is for the publisher.
    TooLarge(&'static str),
    /// It cannot carry these bytes (400). The text is for the publisher.
    Invalid(&'static str),
    /// It has no name for such a channel (403).
    Forbidden,
    /// It refused the request (500).
    Failed,
    /// The channel has seen the message's idempotency key, and gave this answer then.
    Repeated(ChannelInfo),
    /// The channel has as many idempotency keys as it may (429).
    TooManyKeys,
    /// The channel has had its final message (409).
    Ended,
}

/// A channel of one backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel<'a> {
    pub group: &'a [u8],
    pub id: &'a [u8],
}

impl fmt::Display for Channel<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (group, id) = (self.group.escape_ascii(), self.id.escape_ascii());
        write!(f, "\"{group}/{id}\"")
    }
}

/// A message with the publishing location's settings.
#[derive(Clone, Copy, Debug)]
pub struct Publication<'a> {
    /// Its `deflated` is not read: each server compresses for itself.
    pub message: Message<'a>,
    pub buffer_length: u32,
    /// Whether a channel whose buffer length is greater keeps that.
    pub keeps_longer: bool,
    /// Seconds that the message stays in the buffer; above 0.
    pub timeout: u32,
    /// Whether servers keep a compressed copy for WebSocket subscribers.
    pub deflate: bool,
    /// Whether it counts in its channel's group.
    pub accounting: bool,
}

impl<'a> Publication<'a> {
    pub fn new(message: Message<'a>, retention: RetentionOptions) -> Self {
        let RetentionOptions {
            buffer_length,
            timeout,
            deflate,
            accounting,
        } = retention;
        Self {
            message,
            buffer_length,
            keeps_longer: false,
            timeout,
            deflate,
            accounting,
        }
    }

    pub(crate) fn retention(&self) -> RetentionOptions {
        let Self {
            buffer_length,
            timeout,
            deflate,
            accounting,
            ..
        } = *self;
        RetentionOptions {
            buffer_length,
            timeout,
            deflate,
            accounting,
        }
    }
}

/// How a location has messages kept: a [`Publication`] without its message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RetentionOptions {
    pub buffer_length: u32,
    pub timeout: u32,
    pub deflate: bool,
    pub accounting: bool,
}

/// What a subscriber needs of a channel, with the subscribing location's settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct Interest {
    /// The id that it resumes from, which another server may have given it.
    pub position: Option<MessageId>,
    /// How long the channel is still fed after its last subscriber has left.
    pub idle_timeout: Duration,
    /// How long the backend keeps the channel once it is empty and unused.
    pub channel_timeout: Duration,
    /// For messages that come from outside nginx, and so have no settings of their own.
    pub retention: RetentionOptions,
}

/// Counts a subscriber with the backend until it is dropped.
pub type Following = Rc<dyn Any>;

/// What operators are told of a backend.
#[derive(Clone, Copy, Debug)]
pub struct Health<'a> {
    /// The kind of server.
    pub backend: &'static str,
    /// Its name in the configuration, or its address. Never a password.
    pub upstream: &'a str,
    /// Whether this worker has all the connections that it needs.
    pub is_up: bool,
}

/// What carries channels between servers. Each worker has its own instance, and all of them feed
/// one store.
///
/// Every method submits its request before it returns, so calls take effect in the order made.
pub trait Backend {
    /// Sets this backend's channels apart in the store. Never 0, and the same after a reload.
    fn space(&self) -> u32;

    fn health(&self) -> Health<'_>;

    /// Resolves once the local store holds the channel's buffer, has caught up with the
    /// subscriber's position, and is being fed. The subscriber then joins the store as usual.
    fn follow(&self, channel: Channel, interest: Interest) -> Reply<Following>;

    /// For a subscriber who resumes several channels, once it follows them all. Of a channel that
    /// had no message in its second, an id says only that all before has been delivered. This
    /// resolves once the store has all that, or it would be delivered again when it arrives.
    fn reach_second(&self, _channels: &[Channel], _position: &Position) -> Reply<()> {
        // Where all channels come in one stream, the id's own message has brought the others.
        Box::pin(std::future::ready(Ok(())))
    }

    fn publish(&self, channel: Channel, publication: &Publication) -> Reply<ChannelInfo>;

    /// The channel's state, if it exists.
    fn info(&self, channel: Channel) -> Reply<Option<ChannelInfo>>;

    /// A page of the channel's buffer, whose envelopes call the channel `name`. `None` if the page
    /// is to be read from the local store, which has then caught up. `retention` is as in
    /// [`Interest`], and holds only until a subscriber comes.
    fn history(
        &self,
        channel: Channel,
        name: &[u8],
        query: Query,
        retention: RetentionOptions,
    ) -> Reply<Option<Page>>;

    /// Deletes the channel on every server. Resolves to its state from just before.
    fn delete(&self, channel: Channel) -> Reply<Option<ChannelInfo>>;

    /// Tells a wildcard that the channel for which its `*` stands for `source` has been deleted. A
    /// copy that comes again with one of that channel's idempotency keys is then no sign of a loss.
    fn void_copied_keys(&self, _wildcard: Channel, _source: &[u8]) -> Reply<()> {
        Box::pin(std::future::ready(Ok(())))
    }

    /// A fresh number N. The asker subscribes to `meta/srN`, and then passes N to
    /// [`Backend::inquire`].
    fn open_inquiry(&self) -> Reply<u64>;

    /// Has the channel's subscribers, on every server, describe themselves in `meta/srN`.
    fn inquire(&self, channel: Channel, inquiry: u64) -> Reply<()>;

    /// The worker that fed this channel has stopped, and this one has subscribers there.
    fn feed_ended(&self, channel: Channel);

    /// Hands this worker's feeds over and finishes its publishes. The worker exits afterwards.
    fn shut_down(&self) -> Task<'static, ()>;
}

/// A value for [`Backend::space`], from the settings that tell one backend's data from another's.
pub fn space_of<'a>(identity: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    // FNV-1a: unlike the standard hasher, it is the same in every build.
    let bytes = identity
        .into_iter()
        .flat_map(|part| part.iter().chain(&[0]));
    let hash = bytes.fold(0x811c_9dc5_u32, |hash, &byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    hash.max(1)
}
