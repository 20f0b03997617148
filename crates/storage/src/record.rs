//! What a store is made of. A record states a result and not an operation, so it does no harm to
//! apply one twice, and the loss of one shows in the next.

use nchan_protocol::{ChannelInfo, IdempotencyKey, Message, MessageId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record<'a> {
    Message(StoredMessage<'a>),
    Channel(ChannelState<'a>),
    Limits(Limits<'a>),
    Store(StoreState),
    Key(StoredKey<'a>),
}

impl Record<'_> {
    /// Orders the records of all channels: the Unix second in the high half, a count in the low.
    pub fn stamp(&self) -> u64 {
        match self {
            Self::Message(it) => it.stamp,
            Self::Channel(it) => it.stamp,
            Self::Limits(it) => it.stamp,
            Self::Store(it) => it.stamp,
            Self::Key(it) => it.stamp,
        }
    }

    /// See [`Name::space`].
    pub fn space(&self) -> u32 {
        match self {
            Self::Message(it) => it.channel.space,
            Self::Channel(it) => it.channel.space,
            Self::Key(it) => it.channel.space,
            Self::Limits(_) | Self::Store(_) => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<'a> {
    /// 0, unless a backend has the channel. Then its records are for a hand-over alone.
    pub space: u32,
    pub group: &'a [u8],
    pub id: &'a [u8],
}

/// Where a channel's buffer begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Buffer {
    /// The oldest buffered message, if there is any.
    pub first: Option<MessageId>,
    /// No message with this id or a later one has left the buffer, or was missed.
    pub horizon: MessageId,
}

/// A message, and its channel's state once it was published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredMessage<'a> {
    pub stamp: u64,
    pub channel: Name<'a>,
    pub buffer: Buffer,
    pub id: MessageId,
    /// The channel's message before this one; `0:0` if the store knew of none.
    pub previous: MessageId,
    /// How many messages the buffer may have. It is also 0 if the record does not say.
    pub buffer_length: u32,
    /// The last second in which it is buffered.
    pub expires: u32,
    /// Messages may be missing between `previous` and this one.
    pub follows_gap: bool,
    /// The channel counts in its group.
    pub accounting: bool,
    /// The store keeps the body in a file, not in shared memory.
    pub spooled: bool,
    pub message: Message<'a>,
}

/// A channel's state after a DELETE, or after the last of its exported messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelState<'a> {
    pub stamp: u64,
    pub channel: Name<'a>,
    pub buffer: Buffer,
    /// The last id that the channel has given.
    pub last: MessageId,
    /// Messages may be missing after `last`.
    pub ends_in_gap: bool,
    pub accounting: bool,
    pub deleted: bool,
}

/// An idempotency key that a channel has seen. It counts until it expires, whatever has become of
/// its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredKey<'a> {
    pub stamp: u64,
    pub channel: Name<'a>,
    /// The last second in which it counts.
    pub expires: u32,
    /// The key and the answer to its publish; or `None` for a DELETE, which voids all earlier keys.
    pub seen: Option<(IdempotencyKey, ChannelInfo)>,
}

/// All the limits that an operator has set for a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits<'a> {
    pub stamp: u64,
    pub group: &'a [u8],
    /// Channels, subscribers, messages, memory and disk. 0 is no limit.
    pub values: [u64; 5],
}

/// What is known of all channels. Two of these combine by the greater value of each field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StoreState {
    /// No record that is gone had a later stamp.
    pub stamp: u64,
    /// The horizon of every channel that has no record.
    pub horizon: MessageId,
    /// Records of any channel may have been lost up to this stamp.
    pub lost_before: u64,
    /// Each channel and group that still exists has a record with this stamp, or a later one.
    pub complete_since: u64,
}

impl StoreState {
    pub fn merge(&mut self, other: Self) {
        self.stamp = self.stamp.max(other.stamp);
        self.horizon = self.horizon.max(other.horizon);
        self.lost_before = self.lost_before.max(other.lost_before);
        self.complete_since = self.complete_since.max(other.complete_since);
    }
}

/// The first stamp of a second.
pub(crate) fn start_of(second: u32) -> u64 {
    u64::from(second) << 32
}

pub(crate) fn second_of(stamp: u64) -> u32 {
    (stamp >> 32) as u32
}
