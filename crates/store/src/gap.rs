//! Whether a subscriber who resumes has missed messages. Where that cannot be ruled out, it has.
//!
//! Each channel has a *horizon*: no message with that id or a later one has left its buffer, or
//! failed to reach it. A new record knows nothing of the channel's past, so it starts from the latest
//! horizon that its shard has forgotten. A gap within the buffer shows as a change of epoch.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::{MessageId, Position};

use crate::layout::{Channel, Entry, pack, unpack};
use crate::worker::Txn;
use crate::{Cursor, Numbering, Start, WatchId, Worker};

fn start_of(time: u32) -> MessageId {
    MessageId { time, tag: 0 }
}

/// The id that a subscriber who wants `id` next has had, unless it has had none in that second.
fn before(id: MessageId) -> Option<MessageId> {
    id.tag.checked_sub(1).map(|tag| MessageId { tag, ..id })
}

impl Channel {
    pub(crate) fn has_backend(&self) -> bool {
        self.name.space.get() != 0
    }

    /// Whether a feed has yet to bring or report anything.
    fn is_loading(&self) -> bool {
        !self.is(Self::READY) && !self.is(Self::HAS_ID)
    }

    /// Whether messages are missing somewhere after this entry.
    pub(crate) fn has_gap_after(&self, entry: &Entry) -> bool {
        entry.epoch.get() != self.epoch.get()
    }
}

impl Txn<'_> {
    pub fn init_horizon(&self, channel: &Channel, now: u32) {
        let store = &self.worker.store;
        let began = &store.header.began;
        if began.load(Relaxed) == 0 {
            began.store(store.second(now), Relaxed);
        }
        channel.horizon.init(match channel.has_backend() {
            // The backend may have had messages in this channel until now.
            true => pack(start_of(store.second(now))),
            false => pack(start_of(began.load(Relaxed))).max(self.shard.forgotten.get()),
        });
    }

    /// The message with this id, and all before it, are no longer buffered.
    #[inline]
    pub fn move_horizon_past(&self, channel: &Channel, id: MessageId) {
        self.set(&channel.horizon, pack(id).saturating_add(1));
    }

    /// This entry is leaving the buffer. If a gap follows it, the horizon is beyond that already.
    #[inline]
    pub fn move_horizon_past_entry(&self, channel: &Channel, entry: &Entry) {
        if !channel.has_gap_after(entry) {
            self.move_horizon_past(channel, entry.id());
        }
    }

    /// The present second by the clock that gives the channel's ids. See [`Worker::set_clock`].
    fn second_of(&self, channel: &Channel, now: u32) -> u32 {
        let lead = self
            .follow(&channel.feed)
            .map_or(0, |it| it.clock_lead.get());
        self.worker.store.second(now).wrapping_add(lead)
    }

    /// Messages that the store never saw may be missing, up to the end of this second.
    pub fn distrust(&self, channel: &Channel, now: u32) {
        let second = self.second_of(channel, now).max(channel.last_time.get());
        self.set(&channel.horizon, pack(start_of(second.saturating_add(1))));
    }

    /// For a channel that is being loaded, once the feed has said what time it is.
    pub fn redate_horizon(&self, channel: &Channel, now: u32) {
        if !channel.is_loading() || unpack(&channel.horizon).tag != 0 {
            return;
        }
        match channel.epoch.get() {
            0 => self.set(
                &channel.horizon,
                pack(start_of(self.earliest_second(channel, now))),
            ),
            _ => self.distrust(channel, now),
        }
    }

    /// The backend's seconds do not begin with the store's, so the present one may not have begun.
    fn earliest_second(&self, channel: &Channel, now: u32) -> u32 {
        self.second_of(channel, now).saturating_sub(1)
    }

    /// The channel's record is about to be removed.
    pub fn forget_horizon(&self, channel: &Channel) {
        if !channel.has_backend() && channel.horizon.get() > self.shard.forgotten.get() {
            self.set(&self.shard.forgotten, channel.horizon.get());
        }
    }

    /// Learns what it can from the id of an entry that a backend is about to append.
    pub fn note_backend_id(&self, channel: &Channel, id: MessageId) {
        if channel.is_loading() {
            // The oldest message of the backend's buffer. Nothing is known of those before it.
            self.set(&channel.horizon, pack(id));
        }
    }

    fn buffered_entry(&self, channel: &Channel, seq: u64) -> Option<&'static Entry> {
        let is_buffered = seq >= channel.first_buffered_seq();
        is_buffered.then(|| self.entry(channel, seq))?
    }

    /// The least id to deliver to a subscriber who resumes at `wanted`. Another server's tag says
    /// nothing of the order within its second, so all of that second is delivered.
    pub fn first_to_resend(&self, channel: &Channel, wanted: MessageId) -> MessageId {
        let Some(had) = before(wanted).filter(|_| channel.has(Numbering::PerServer)) else {
            return wanted;
        };
        let first = channel.first_buffered_seq();
        match self.seek(channel, first, |_, entry| entry.id() >= had) {
            Some((_, entry)) if entry.id() == had => wanted,
            _ => start_of(wanted.time),
        }
    }

    /// For a subscriber who joins at `start`, and whose cursor therefore begins at `seq`.
    pub fn has_gap(&self, channel: &Channel, start: Start, seq: u64) -> bool {
        let precedes_gap = |entry| channel.has_gap_after(entry);
        if self
            .follow(&channel.first_buffered)
            .is_some_and(precedes_gap)
            && seq < channel.last_seq.get()
            && self.entry(channel, seq + 1).is_some_and(precedes_gap)
        {
            return true;
        }
        let (wanted, latest) = match start {
            Start::Nth(_) => return false,
            Start::From(wanted) => (wanted, None),
            Start::Multiplexed { wanted, latest } => (wanted, Some(latest)),
        };
        let horizon = unpack(&channel.horizon);
        if wanted.time == 0 {
            return match wanted.tag.checked_sub(1) {
                // Such ids have a clock of their own, which a time of day cannot be compared with.
                Some(1..) if channel.has(Numbering::Ordered) => true,
                // Another server's clock does not show whether it came before the last message lost.
                Some(1..) if channel.has(Numbering::PerServer) && horizon.tag > 0 => true,
                // See `Position::waiting_since`.
                Some(second @ 1..) => start_of(second) < horizon,
                _ => channel.first_buffered_seq() > 1,
            };
        }
        let passed = self.buffered_entry(channel, seq);
        if let Some(had) = before(wanted) {
            // Any other id says nothing of what its holder has had.
            let is_known = |passed| Entry::id(passed) == had && !precedes_gap(passed);
            return wanted != horizon && !passed.is_some_and(is_known);
        }

        // The subscriber has had nothing of this channel in the second of its id, and so claims to
        // have had all of the seconds before.
        let is_complete = match latest.filter(|_| !channel.is(Channel::HAS_GAP)) {
            // The channel is complete from a place that the subscriber has passed on another. A gap
            // is no such place, since each channel counts its own ids.
            Some(latest) if channel.has(Numbering::Ordered) && horizon.tag % 2 == 1 => {
                pack(latest).saturating_add(1) >= pack(horizon)
            }
            _ => wanted >= horizon,
        };
        !is_complete && passed.is_none_or(precedes_gap)
    }
}

impl Worker {
    /// An id from which a subscriber at `cursor` resumes without loss, or else learns of the gap.
    pub fn resume_point(&self, id: WatchId, cursor: Cursor, now: u32) -> Position {
        let txn = self.lock(id.shard.into());
        let channel = txn.watch(id).1;
        if let Some(passed) = txn.buffered_entry(channel, cursor.seq) {
            // One that joined after a gap has been told of it, or has had those messages elsewhere.
            let is_past_gap = cursor.epoch == channel.epoch.get() && channel.has_gap_after(passed);
            let next = txn.follow(&passed.next).map(Entry::id);
            let missed = before(unpack(&channel.horizon)).filter(|&last| {
                channel.has_backend() && is_past_gap && next.is_none_or(|next| last < next)
            });
            return passed.id().max(missed.unwrap_or_default()).into();
        }
        if cursor.epoch != channel.epoch.get() || cursor.seq + 1 < channel.first_buffered_seq() {
            // It has missed something, so any second that is long past will do.
            return Position::waiting_since(1);
        }
        let second = self.store.second(now);
        let next = txn.follow(&channel.first_buffered).map(Entry::id);
        match (before(unpack(&channel.horizon)), next) {
            (Some(last), None) if channel.has_backend() || last.time >= second => last.into(),
            (Some(last), Some(next)) if channel.has_backend() && last < next => last.into(),
            (_, Some(next)) => Position::before(next),
            (_, None) if !channel.has(Numbering::Shared) => Position::waiting_since(second),
            (_, None) if channel.is(Channel::READY) => {
                Position::waiting_since(txn.earliest_second(channel, now))
            }
            (_, None) => Position::waiting_since(1),
        }
    }
}
