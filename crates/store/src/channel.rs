//! A channel's life: coming to exist, its info, and its end.

use nchan_protocol::{ChannelInfo, MessageId};

use crate::group::Change;
use crate::layout::Channel;
use crate::log::Pressure;
use crate::memory::Exhausted;
use crate::table::{self, Place};
use crate::worker::Txn;
use crate::{End, Key, Refusal, Worker};

/// Clients cannot name this group, so the module talks to itself there.
const RESERVED_GROUP: &[u8] = b"m";

impl Place<'_> {
    pub fn is_internal(&self) -> bool {
        self.key.group == RESERVED_GROUP
    }
}

impl Channel {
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
    pub fn find(&self, place: &Place<'_>, now: u32) -> Option<&'static Channel> {
        let channel = place.find::<Channel>(self)?;
        if self.hide_expired(channel, usize::MAX, now) > 0 {
            self.let_go(channel, now);
        }
        Some(channel)
    }

    /// After hiding entries without a publish: publishers may wait until the watchers have reported
    /// that they are past them. Commits.
    pub fn let_go(&self, channel: &Channel, now: u32) {
        self.tidy(channel, Pressure::NONE, now);
        if channel.held.get() > 0 {
            self.mark_watchers(channel);
        }
    }

    /// The record that [`find`](Self::find) gave, or else a new one of a channel that does not exist yet.
    pub fn or_insert(
        &self,
        found: Option<&'static Channel>,
        place: &Place<'_>,
        now: u32,
    ) -> Result<&'static Channel, Exhausted> {
        if let Some(channel) = found {
            return Ok(channel);
        }
        let channel = self.outside_reserve(place, || place.insert::<Channel>(self))?;
        if place.is_internal() {
            channel.flags.init(Channel::INTERNAL);
        }
        channel.last_used.init(now);
        self.init_horizon(channel, now);
        self.schedule(channel, now);
        Ok(channel)
    }

    /// Like [`or_insert`](Self::or_insert), and the channel exists afterwards. With `accounting`, it
    /// counts in its group from now on.
    pub fn open(
        &self,
        found: Option<&'static Channel>,
        place: &Place<'_>,
        accounting: bool,
        now: u32,
    ) -> Result<&'static Channel, Refusal> {
        let channel = self.or_insert(found, place, now)?;
        if accounting {
            self.enlist(channel, place.key.group)?;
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

    /// Empties the buffer, and ends each subscriber once it has had what came before. This allocates
    /// nothing, so it works when memory is full. Returns how many entries it freed. Commits.
    pub fn end(&self, channel: &Channel, end: End, now: u32) -> usize {
        self.mark_watchers(channel);
        self.set(&channel.end_stamp, self.worker.store.next_stamp(now));
        self.bump(&channel.epoch, 1);
        match end {
            End::Lost => self.distrust(channel, now),
            End::Deleted if channel.buffered.get() == 0 => {}
            End::Deleted => self.move_horizon_past(channel, channel.last_id()),
        }
        self.hide_all(channel);
        self.account(channel, -channel.usage());
        self.flag(channel, Channel::EXISTS | Channel::HAS_ID, false);
        self.flag(channel, Channel::WAS_RESET, end != End::Deleted);
        self.set(&channel.last_seen, 0);
        self.set(&channel.last_used, now);
        if channel.is(Channel::FOREIGN_ID) {
            // A backend gives out the ids, and may start over.
            self.set(&channel.last_time, 0);
            self.set(&channel.last_tag, 0);
        }
        self.commit();
        self.tidy(channel, Pressure::NONE, now)
    }

    /// Removes a record that has no entries and no watches, and is off the wheel.
    pub fn remove(&self, channel: &Channel) {
        if !channel.is(Channel::FOREIGN_ID) {
            // If the time of day was set back, the last id's second may still be the store's.
            let later = channel.last_time.get().saturating_add(1);
            self.worker.store.next_stamp(later);
        }
        self.account(channel, -channel.usage());
        self.discharge(channel);
        self.forget_horizon(channel);
        table::remove(self, self.worker.store.table(self.index), channel);
    }
}

impl Worker {
    /// `None` if the channel does not exist.
    pub fn info(&self, key: Key<'_>, now: u32) -> Option<ChannelInfo> {
        let place = self.store.place(key);
        let txn = self.lock(place.shard);
        txn.find(&place, now)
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

    fn end(&self, key: Key<'_>, end: End, now: u32) -> Option<ChannelInfo> {
        let place = self.store.place(key);
        let txn = self.lock(place.shard);
        let channel = txn
            .find(&place, now)
            .filter(|channel| channel.is(Channel::EXISTS))?;
        let info = channel.info();
        txn.end(channel, end, now);
        drop(txn);
        self.empty_trash(place.shard);
        Some(info)
    }
}
