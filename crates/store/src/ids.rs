//! Giving messages their ids, so that no id ever names two messages of a channel.
//!
//! An id's second comes from the store's clock, which never goes back. A channel's record outlasts a
//! DELETE until that clock has moved on, and the latest second is kept on disk for the next store.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::MessageId;

use crate::layout::Channel;
use crate::worker::Txn;
use crate::{Key, Numbering, Spool, Store, Worker};

/// A saved second that is further ahead than this came from a wrong clock, and is not waited for.
const MAX_SETBACK: u32 = 24 * 3600;

impl Channel {
    pub(crate) fn has(&self, numbering: Numbering) -> bool {
        numbering.applies_to(self.name.space.get())
    }

    /// Whether a backend's message with this id comes too late. A backup that has missed a DELETE
    /// must not take the channel back to ids that the store has given since.
    pub(crate) fn has_passed(&self, id: MessageId) -> bool {
        let is_backup = self.has_backend() && self.has(Numbering::Store);
        match is_backup && !self.is(Self::MAY_RELOAD) {
            true => id <= self.last_id(),
            false => id <= self.info().last_id,
        }
    }
}

impl Store {
    /// Makes a new store's ids later than all that the store before it gave, even if that one ran
    /// within this second, or before the clock was set back.
    pub fn continue_ids(&self, spool: &Spool, now: u32) {
        let is_near = |second: &u32| (now..now.saturating_add(MAX_SETBACK)).contains(second);
        if let Some(second) = spool.saved_second().filter(is_near) {
            self.advance_clock(u64::from(second + 1) << 32);
        }
    }

    /// A tag that another server is unlikely to use in this second. It fits a signed 32-bit number.
    fn random_tag(&self, second: u32) -> u32 {
        let hash = self.hash(Key {
            space: second,
            group: &[],
            id: &[],
        });
        1 + (hash.0 >> 34) as u32
    }
}

impl Txn<'_> {
    /// The id for a message that is published in this second of the store's clock.
    #[inline]
    pub fn next_id(&self, channel: &Channel, time: u32) -> MessageId {
        let last = channel.last_id();
        if time <= last.time {
            // A backup can hold any id, even one with the highest tag.
            let (tag, carries) = last.tag.overflowing_add(1);
            let time = last.time.saturating_add(carries.into());
            return MessageId { time, tag };
        }
        let tag = match channel.has(Numbering::PerServer) {
            true => self.worker.store.random_tag(time),
            false => 0,
        };
        MessageId { time, tag }
    }

    /// Where each server numbers for itself, uses up an id for the start of an empty log. Subscribers
    /// resume from it until there is a message, and no other server or later log takes it for its own.
    pub fn skip_id(&self, channel: &Channel, now: u32) {
        if channel.has(Numbering::PerServer) {
            let id = self.next_id(channel, self.worker.store.second(now));
            self.set(&channel.last_time, id.time);
            self.set(&channel.last_tag, id.tag);
            self.move_horizon_past(channel, id);
        }
    }
}

impl Worker {
    /// Writes the second of a new id to disk, if no worker has yet.
    #[inline]
    pub(crate) fn save_second(&self, second: u32) {
        let saved = &self.store.header.saved_second;
        if saved.load(Relaxed) < second && saved.fetch_max(second, Relaxed) < second {
            self.spool.save_second(second);
        }
    }
}
