//! Where a subscriber starts in a channel's log, where it stands, and why it ends.

use nchan_protocol::{MessageId, Position};

/// Where in a channel's buffer a subscriber begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// At the first message whose id is at least this.
    From(MessageId),
    /// Like `From(wanted)`, for a subscriber whose latest message, of any of its channels, was `latest`.
    Multiplexed {
        wanted: MessageId,
        latest: MessageId,
    },
    /// At the nth oldest message or, if negative, the nth newest. With 0, at the next one published.
    Nth(i32),
}

impl Start {
    /// Where a subscriber that resumes from `position` begins in its channel number `index`.
    pub fn resuming(position: &Position, index: usize) -> Self {
        let wanted = position.resumes_at(index);
        match position.latest().filter(|_| position.channels() > 1) {
            Some(latest) => Self::Multiplexed { wanted, latest },
            None => Self::From(wanted),
        }
    }
}

/// Why a subscriber gets no more messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// It has had the final message of each of its channels.
    Final,
    Deleted,
    /// What it needs next is gone. It has to reconnect, and resume by id.
    Lost,
}

/// How far a subscriber has read in one channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// The last entry that it has had.
    pub seq: u64,
    /// The channel's epoch when the subscriber joined.
    pub epoch: u32,
}

impl Cursor {
    /// Whether the subscriber has to end before a message of this epoch. Messages of earlier epochs
    /// were buffered when it joined, and it was told of the gap that follows them.
    #[inline]
    pub fn ends_before(self, epoch: u32) -> bool {
        epoch.wrapping_sub(self.epoch) as i32 > 0
    }
}

/// The extent of a channel's log at some moment.
#[derive(Clone, Copy, Debug)]
pub struct Tail {
    pub first_seq: u64,
    pub last_seq: u64,
    pub epoch: u32,
    /// What ended the epoch before this one, and the stamp of that moment.
    pub end: End,
    pub end_stamp: u64,
    /// Its last message is a final one.
    pub has_ended: bool,
    /// Bytes of the entries that have left the buffer, and wait for [`advance`](crate::Worker::advance).
    pub held_bytes: u64,
    /// It belongs to a backend, and no worker has its lease.
    pub is_orphaned: bool,
    /// Its last id was given by a backend.
    pub has_foreign_id: bool,
    /// It has no backend, or one that is [`crate::Numbering::Ordered`], so stamps say what came first
    /// and ids do not.
    pub arrives_in_order: bool,
    /// Only where the backend is [`crate::Numbering::Shared`] or a backup, whose channels can overtake
    /// each other.
    pub feed_order: Option<FeedOrder>,
}

/// How far a channel's log can be trusted not to lag behind those of other channels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeedOrder {
    /// The backend's second at the last fetch. No message of an earlier one is still to come.
    pub fetched_in: u32,
    /// Names the connection that brings each message since then, in the order of their seconds
    /// across all of its channels. 0 if there is none.
    pub connection: u32,
}

/// The messages that have left a channel's buffer, and that one subscriber has yet to get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Backlog {
    /// The size of the first, in bytes.
    pub next: u64,
    pub total: u64,
}
