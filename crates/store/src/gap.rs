//! Whether a subscriber who resumes has missed messages.
//!
//! Each channel has a *horizon*: no message with that id or a later one has left its buffer. A new
//! record knows nothing of the channel's past, so it starts from the latest horizon that its shard
//! has forgotten.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::{MessageId, Position};

use crate::layout::{Channel, Entry};
use crate::lease::{pack, unpack};
use crate::worker::Txn;
use crate::{Cursor, WatchId, Worker};

fn start_of(time: u32) -> MessageId {
    MessageId { time, tag: 0 }
}

/// The id before `id`, if that follows from the id alone.
fn before(id: MessageId) -> Option<MessageId> {
    id.tag.checked_sub(1).map(|tag| MessageId { tag, ..id })
}

impl Txn<'_> {
    pub fn init_horizon(&self, channel: &Channel, now: u32) {
        let began = &self.worker.store.header.began;
        if began.load(Relaxed) == 0 {
            began.store(now, Relaxed);
        }
        channel.horizon.init(match channel.name.space.get() {
            0 => pack(start_of(began.load(Relaxed))).max(self.shard.forgotten.get()),
            // A backend's channel had a life elsewhere until now.
            _ => pack(start_of(now)),
        });
    }

    /// The message with this id, and all before it, are no longer buffered.
    #[inline]
    pub fn move_horizon_past(&self, channel: &Channel, id: MessageId) {
        self.set(&channel.horizon, pack(id).saturating_add(1));
    }

    /// Messages that the store never saw may be missing, up to the end of this second.
    pub fn distrust(&self, channel: &Channel, now: u32) {
        self.set(&channel.horizon, pack(start_of(now.saturating_add(1))));
    }

    /// The channel's record is about to be removed.
    pub fn forget_horizon(&self, channel: &Channel) {
        if channel.name.space.get() == 0 && channel.horizon.get() > self.shard.forgotten.get() {
            self.set(&self.shard.forgotten, channel.horizon.get());
        }
    }

    fn buffered_id(&self, channel: &Channel, seq: u64) -> Option<MessageId> {
        let is_buffered = seq >= channel.first_buffered_seq();
        is_buffered.then(|| self.entry(channel, seq).map(Entry::id))?
    }

    /// For a subscriber who resumes at `wanted`, and whose cursor therefore starts at `seq`.
    pub fn has_gap(&self, channel: &Channel, wanted: MessageId, seq: u64) -> bool {
        let wanted = match before(wanted) {
            _ if wanted.time != 0 => wanted,
            // See `Position::waiting_since`.
            Some(MessageId {
                tag: time @ 1.., ..
            }) => start_of(time),
            _ => return channel.first_buffered_seq() > 1,
        };
        let had = before(wanted);
        if let Some(passed) = self.buffered_id(channel, seq) {
            // An id that this log never gave says nothing of what its holder has had.
            return had.is_some_and(|had| had != passed);
        }
        match self.follow(&channel.first_buffered).map(Entry::id) {
            Some(first) if first == wanted && channel.is(Channel::FOREIGN_ID) => false,
            Some(first) if before(first).is_some_and(|gone| gone >= wanted) => true,
            _ => {
                let horizon = unpack(&channel.horizon);
                wanted < horizon || had.is_some_and(|had| had >= horizon)
            }
        }
    }
}

impl Worker {
    /// An id from which a subscriber at `cursor` resumes without loss, and learns of a later gap.
    pub fn resume_point(&self, id: WatchId, cursor: Cursor, now: u32) -> Position {
        let txn = self.lock(id.shard.into());
        let channel = txn.watch(id).1;
        if let Some(passed) = txn.buffered_id(channel, cursor.seq) {
            return passed.into();
        }
        if let Some(next) = txn.entry(channel, cursor.seq + 1) {
            return Position::before(next.id());
        }
        match before(unpack(&channel.horizon)) {
            Some(last) if last.time >= now => last.into(),
            _ => Position::waiting_since(now),
        }
    }
}
