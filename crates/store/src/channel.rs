//! A channel's life: coming to exist, its info, and its end.

use nchan_protocol::{ChannelInfo, MessageId};

use crate::layout::Channel;
use crate::log::Pressure;
use crate::memory::Exhausted;
use crate::table::{self, Lookup};
use crate::usage::Change;
use crate::worker::Txn;
use crate::{End, Key, Refusal, Worker};

/// Clients cannot name this group, so the module talks to itself there.
const RESERVED_GROUP: &[u8] = b"m";
/// How the id of a channel in that group begins, if it is to be stored and handed over like a client's.
pub const LASTING: &[u8] = b"lasting/";

impl Lookup<'_> {
    pub fn is_internal(&self) -> bool {
        self.key.group == RESERVED_GROUP
    }
}

impl Channel {
    /// Whether its last message is a final one. That holds until the message is freed, so a
    /// subscriber that is still on its way there ends too. [`Worker::set_ended`] needs no message.
    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.is(Self::FINAL) && (self.last.is_set() || !self.is(Self::HAS_ID))
    }

    pub(crate) fn info(&self) -> ChannelInfo {
        ChannelInfo {
            messages: self.buffered.get().into(),
            subscribers: self.subscribers.get().into(),
            last_seen: self.last_seen.get(),
            last_id: if self.is(Self::HAS_ID) {
                self.last_id()
            } else {
                MessageId::default()
            },
        }
    }
}

impl Txn<'_> {
    pub fn flag(&self, channel: &Channel, flags: u32, on: bool) {
        let others = channel.flags.get() & !flags;
        self.set(&channel.flags, if on { others | flags } else { others });
    }

    /// The channel's record, with what has expired hidden. Commits.
    pub fn find(&self, lookup: &Lookup<'_>, now: u32) -> Option<&'static Channel> {
        let channel = lookup.find::<Channel>(self)?;
        self.expire(channel, now);
        Some(channel)
    }

    /// Hides all that has expired. Commits.
    #[inline]
    pub fn expire(&self, channel: &Channel, now: u32) {
        let oldest = self.follow(&channel.first_buffered);
        if oldest.is_some_and(|it| it.has_expired(now)) {
            self.hide_expired(channel, usize::MAX, now);
            self.release_hidden(channel, now);
        }
    }

    /// Frees entries that were hidden without a publish, or asks the watchers how far they have come.
    /// Publishers may have to wait for that answer. Commits.
    pub fn release_hidden(&self, channel: &Channel, now: u32) {
        self.tidy(channel, Pressure::NONE, now);
        if channel.held.get() > 0 {
            self.mark_watchers(channel);
        }
    }

    /// The record that [`find`](Self::find) gave, or else a new one of a channel that does not exist yet.
    pub fn or_insert(
        &self,
        found: Option<&'static Channel>,
        lookup: &Lookup<'_>,
        now: u32,
    ) -> Result<&'static Channel, Exhausted> {
        if let Some(channel) = found {
            return Ok(channel);
        }
        let channel = self.outside_reserve(lookup, || lookup.insert::<Channel>(self))?;
        if lookup.is_internal() {
            let is_lasting = lookup.key.id.starts_with(LASTING);
            channel
                .flags
                .init(Channel::INTERNAL | if is_lasting { Channel::LASTING } else { 0 });
        }
        channel.last_used.init(now);
        self.init_horizon(channel, now);
        self.skip_id(channel, now);
        self.schedule(channel, now);
        Ok(channel)
    }

    /// Like [`or_insert`](Self::or_insert), and the channel exists afterwards. With `accounting`, it
    /// counts in its group from now on.
    pub fn open(
        &self,
        found: Option<&'static Channel>,
        lookup: &Lookup<'_>,
        accounting: bool,
        now: u32,
    ) -> Result<&'static Channel, Refusal> {
        let channel = self.or_insert(found, lookup, now)?;
        if accounting {
            self.join_group(channel, lookup.key.group)?;
        }
        if !channel.is(Channel::EXISTS) {
            self.flag(channel, Channel::EXISTS, true);
            self.account(
                channel,
                Change {
                    channels: 1,
                    ..Change::NONE
                },
            );
        }
        self.set(&channel.last_used, now);
        Ok(channel)
    }

    /// Uncounts the subscribers, each of which ends once it has had what came before. Mark the
    /// watchers first.
    pub fn end_epoch(&self, channel: &Channel, end: End, now: u32) {
        self.set(&channel.end_stamp, self.worker.store.next_stamp(now));
        self.bump(&channel.epoch, 1);
        self.flag(channel, Channel::WAS_RESET, end == End::Lost);
        let subscribers = Change {
            subscribers: channel.subscribers.get().into(),
            ..Change::NONE
        };
        self.account(channel, -subscribers);
    }

    /// Empties the buffer, and ends each subscriber once it has had what came before. This allocates
    /// nothing, so it works when memory is full. Returns how many entries it freed. Commits.
    pub fn end(&self, channel: &Channel, end: End, now: u32) -> usize {
        self.end_quietly(channel, end, now);
        let stamp = channel.end_stamp.get();
        if end == End::Deleted && channel.valid_keys.get() > 0 {
            self.void_keys(channel);
            if self.is_recording(channel) {
                self.worker
                    .record_anyway(&self.key_record(channel, None, stamp));
            }
        }
        if self.is_recording(channel) {
            self.worker
                .record_anyway(&self.channel_record(channel, stamp));
        }
        self.commit();
        self.tidy(channel, Pressure::NONE, now)
    }

    /// The changes that [`end`](Self::end) makes, neither recorded nor committed.
    pub fn end_quietly(&self, channel: &Channel, end: End, now: u32) {
        self.mark_watchers(channel);
        match (end, self.follow(&channel.last)) {
            (End::Lost, _) => {
                self.distrust(channel, now);
                self.flag(channel, Channel::HAS_GAP, false);
            }
            (End::Deleted, Some(last)) if channel.buffered.get() > 0 => {
                self.move_horizon_past_entry(channel, last);
            }
            _ => {}
        }
        self.end_epoch(channel, end, now);
        self.flag(channel, Channel::MAY_RELOAD, end == End::Lost);
        self.hide_all(channel);
        self.account(channel, -channel.usage());
        self.flag(
            channel,
            Channel::EXISTS | Channel::HAS_ID | Channel::FINAL,
            false,
        );
        self.skip_id(channel, now);
        self.set(&channel.buffer_length, 0);
        self.set(&channel.last_seen, 0);
        self.set(&channel.last_used, now);
    }

    /// Removes a record that has no entries, watches or keys, and is off the wheel.
    pub fn remove(&self, channel: &Channel) {
        if !channel.is(Channel::FOREIGN_ID) {
            // A new record would count its tags from 0 again. If the time of day was set back, the
            // store's clock may still be in the last id's second, so move it on.
            let later = channel.last_time.get().saturating_add(1);
            self.worker.store.next_stamp(later);
        }
        self.account(channel, -channel.usage());
        self.leave_group(channel);
        self.forget_horizon(channel);
        table::remove(self, self.worker.store.table(self.index), channel);
    }
}

impl Worker {
    /// `None` if the channel does not exist.
    pub fn info(&self, key: Key<'_>, now: u32) -> Option<ChannelInfo> {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        txn.find(&lookup, now)
            .filter(|channel| channel.is(Channel::EXISTS))
            .map(Channel::info)
    }

    /// Deletes a channel, and returns its info from just before; `None` if it did not exist.
    pub fn delete(&self, key: Key<'_>, now: u32) -> Option<ChannelInfo> {
        self.end(key, End::Deleted, now)
    }

    /// Forgets a channel whose log can no longer be trusted. Its subscribers end with [`End::Lost`].
    pub fn reset(&self, key: Key<'_>, now: u32) {
        self.end(key, End::Lost, now);
    }

    /// Notes that messages are, or may be, missing after the channel's last. The buffer stays.
    /// Subscribers end with [`End::Lost`] once they have had it, and a resume from here has a gap.
    pub fn record_gap(&self, key: Key<'_>, now: u32) {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        if let Some(channel) = txn.find(&lookup, now) {
            txn.mark_watchers(channel);
            txn.distrust(channel, now);
            txn.flag(channel, Channel::HAS_GAP, true);
            txn.end_epoch(channel, End::Lost, now);
            txn.commit();
        }
    }

    /// For a backend's channel that has had no message here: whether it is known to have ended.
    pub fn set_ended(&self, key: Key<'_>, has_ended: bool, now: u32) {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        if let Some(channel) = txn.find(&lookup, now).filter(|it| !it.is(Channel::HAS_ID)) {
            txn.flag(channel, Channel::FINAL, has_ended);
            txn.commit();
        }
    }

    fn end(&self, key: Key<'_>, end: End, now: u32) -> Option<ChannelInfo> {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        let channel = txn
            .find(&lookup, now)
            .filter(|channel| channel.is(Channel::EXISTS) || end == End::Lost)?;
        let info = channel.info();
        txn.end(channel, end, now);
        drop(txn);
        self.discard_spare(lookup.shard);
        self.empty_trash(lookup.shard);
        Some(info)
    }
}
