//! Applying another store's records to this one, with the same ids and the same knowledge of gaps.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::{IdempotencyKey, MessageId};
use nchan_storage::{
    Buffer, ChannelState, Limits, Name, Record, StoreState, StoredKey, StoredMessage,
};

use crate::layout::{Channel, Entry, pack};
use crate::log::Pressure;
use crate::table::{self, Lookup};
use crate::worker::Txn;
use crate::{End, Key, KeySource, Limit, Publication, Refusal, Retention, Worker};

/// When the zone is full, one in this many messages is dropped.
const DROPPED_SHARE: usize = 16;

/// As in a backend's feed, nothing may wait for slow subscribers.
const URGENT: Pressure = Pressure {
    overrun: true,
    ..Pressure::NONE
};

/// The state of a series of [`Worker::apply`]. Start with the default.
#[derive(Debug, Default)]
pub struct Restore {
    /// Messages with this stamp or an earlier one are dropped, to make room for later ones.
    floor: u64,
    dropped: u64,
}

impl Restore {
    /// How many messages did not fit in the zone.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }
}

fn after(id: MessageId) -> u64 {
    pack(id).saturating_add(1)
}

impl Txn<'_> {
    fn raise_horizon(&self, channel: &Channel, horizon: u64) {
        self.set(&channel.horizon, horizon.max(channel.horizon.get()));
    }

    /// Hides the buffered entries before the first that is `wanted`.
    fn trim_to(&self, channel: &Channel, wanted: impl Fn(&Entry) -> bool) {
        // Most records trim nothing, and a search would touch many entries that are not cached.
        if self.follow(&channel.first_buffered).is_none_or(&wanted) {
            return;
        }
        let kept = self.seek(channel, channel.first_buffered_seq(), |_, it| wanted(it));
        let length = kept.map_or(0, |(seq, _)| channel.last_seq.get() + 1 - seq);
        self.trim(channel, length as u32);
    }

    fn adopt_buffer(&self, channel: &Channel, buffer: Buffer) {
        self.trim_to(channel, |it| buffer.first.is_some_and(|id| it.id() >= id));
        self.raise_horizon(channel, pack(buffer.horizon));
    }

    /// Opens the channel, which then knows nothing of its past but what its records say.
    fn open_restored(
        &self,
        found: Option<&'static Channel>,
        lookup: &Lookup<'_>,
        accounting: bool,
        now: u32,
    ) -> Result<&'static Channel, Refusal> {
        let channel = self.open(found, lookup, accounting, now)?;
        if channel.last_id() == MessageId::default() {
            self.set(&channel.horizon, 0);
        }
        Ok(channel)
    }

    fn apply_message(
        &self,
        lookup: &Lookup<'_>,
        record: &StoredMessage<'_>,
        now: u32,
    ) -> Result<(), Refusal> {
        let found = self.find(lookup, now);
        if let Some(channel) = found {
            if record.id <= channel.last_id() {
                return Ok(());
            }
            self.mark_watchers(channel);
        }
        let channel = self.open_restored(found, lookup, record.accounting, now)?;
        let entry = self.staged_or_new_entry(lookup, &record.message)?;
        let has_missed = record.previous > channel.last_id();
        if has_missed {
            self.raise_horizon(channel, after(record.previous));
        }
        if has_missed || record.follows_gap {
            self.end_epoch(channel, End::Lost, now);
        }
        self.worker.store.advance_clock(record.stamp);
        entry.stamp.init(record.stamp);
        entry.time.init(record.id.time);
        entry.tag.init(record.id.tag);
        entry.epoch.init(channel.epoch.get());
        entry.expires.init(record.expires);
        self.append(channel, entry);
        self.flag(channel, Channel::HAS_ID, true);
        self.set(&channel.buffer_length, record.buffer_length);
        let labels = record.message.labels;
        self.flag(channel, Channel::FINAL, labels.ends_log());
        self.adopt_buffer(channel, record.buffer);
        // The key's own record follows, unless its writer was killed just then.
        let expires = record.id.time.saturating_add(IdempotencyKey::LIFETIME);
        if let Some(key) = labels.key().filter(|_| expires >= now) {
            self.remember_key(lookup, channel, (key, channel.info()), expires, now)?;
        }
        self.commit();
        self.tidy(channel, URGENT, now);
        Ok(())
    }

    fn apply_channel(
        &self,
        lookup: &Lookup<'_>,
        record: &ChannelState<'_>,
        now: u32,
    ) -> Result<(), Refusal> {
        let found = self.find(lookup, now);
        if found.is_some_and(|channel| channel.last_id() > record.last) {
            return Ok(());
        }
        let channel = self.open_restored(found, lookup, record.accounting, now)?;
        let has_missed = record.last > channel.last_id();
        if has_missed {
            self.raise_horizon(channel, after(record.last));
            self.set(&channel.last_time, record.last.time);
            self.set(&channel.last_tag, record.last.tag);
            self.flag(channel, Channel::HAS_ID, true);
        }
        self.mark_watchers(channel);
        let is_new_gap = record.ends_in_gap && !self.end_of_log(channel).has_gap;
        if has_missed || is_new_gap {
            self.end_epoch(channel, End::Lost, now);
        }
        self.adopt_buffer(channel, record.buffer);
        if record.deleted {
            self.end_quietly(channel, End::Deleted, now);
            self.raise_horizon(channel, pack(record.buffer.horizon));
        }
        self.commit();
        self.release_hidden(channel, now);
        Ok(())
    }

    /// Notes that the channel's messages before `horizon` are not kept. It allocates nothing. Commits.
    fn forget(&self, lookup: &Lookup<'_>, horizon: u64, now: u32) {
        match self.find(lookup, now) {
            Some(channel) if horizon <= after(channel.last_id()) => {}
            Some(channel) => {
                self.mark_watchers(channel);
                self.end_epoch(channel, End::Lost, now);
                self.raise_horizon(channel, horizon);
            }
            None => self.raise_forgotten(horizon),
        }
        self.commit();
    }

    fn raise_forgotten(&self, horizon: u64) {
        let forgotten = &self.shard.forgotten;
        self.set(forgotten, horizon.max(forgotten.get()));
    }

    /// Frees the messages up to the stamp `floor`, and the record if that leaves it unused. Commits.
    fn drop_up_to(&self, channel: &Channel, floor: u64) {
        self.trim_to(channel, |entry| entry.stamp.get() > floor);
        self.commit();
        while self.free_held(channel, URGENT) > 0 {}
        if !channel.first.is_set() && channel.watches.is_empty() && !channel.newest_key.is_set() {
            self.rank(channel);
            self.unschedule(channel);
            self.remove(channel);
            self.commit();
        }
    }
}

impl Worker {
    /// Makes the store agree with a record, and wakes the subscribers that it concerns. No
    /// [`Recorder`](crate::Recorder) gets it.
    ///
    /// A channel's records have to come in order. One that the channel is past already is ignored,
    /// and a missing message leaves a gap. When the zone is full, the oldest messages of all channels
    /// are dropped, which takes a pass over the whole zone. An error leaves a gap as well.
    pub fn apply(
        &self,
        restore: &mut Restore,
        record: &Record<'_>,
        now: u32,
    ) -> Result<(), Refusal> {
        let result = loop {
            let result = match record {
                Record::Message(it) if it.stamp <= restore.floor => break Err(Refusal::Full),
                Record::Message(it) => self.apply_message(it, now),
                Record::Channel(it) => {
                    let lookup = self.lookup_name(it.channel);
                    let result = self.lock(lookup.shard).apply_channel(&lookup, it, now);
                    // A channel without messages is not worth those of others.
                    break result;
                }
                Record::Limits(it) => self.apply_limits(it),
                Record::Key(it) => self.apply_key(it, now),
                Record::Store(it) => {
                    self.apply_store(it);
                    Ok(())
                }
            };
            if !matches!(result, Err(Refusal::Full)) || !self.drop_oldest(restore) {
                break result;
            }
        };
        self.store.advance_clock(record.stamp());
        let (name, horizon) = match record {
            _ if result.is_ok() => return result,
            Record::Message(it) => {
                restore.dropped += 1;
                (it.channel, after(it.id))
            }
            Record::Channel(it) => (it.channel, after(it.last).max(pack(it.buffer.horizon))),
            // A smaller zone has room for fewer keys, which is no reason not to start.
            Record::Key(_) => return Ok(()),
            Record::Limits(_) | Record::Store(_) => return result,
        };
        let lookup = self.lookup_name(name);
        self.lock(lookup.shard).forget(&lookup, horizon, now);
        match result {
            Err(Refusal::Full) => Ok(()),
            result => result,
        }
    }

    fn lookup_name<'a>(&self, Name { space, group, id }: Name<'a>) -> Lookup<'a> {
        self.store.lookup(Key { space, group, id })
    }

    fn apply_message(&self, record: &StoredMessage<'_>, now: u32) -> Result<(), Refusal> {
        let unused = Retention {
            messages: 0,
            seconds: 0,
        };
        let publication = Publication {
            urgent: true,
            max_in_memory: if record.spooled { 0 } else { usize::MAX },
            ..Publication::new(record.message, unused)
        };
        let lookup = self.lookup_name(record.channel);
        self.store_message(&lookup, &publication, now, |txn| {
            txn.apply_message(&lookup, record, now)
        })
    }

    fn apply_key(&self, record: &StoredKey<'_>, now: u32) -> Result<(), Refusal> {
        let channel = self.lookup_name(record.channel).key;
        match record.seen {
            Some(seen) => {
                return self.remember_key(channel, seen, record.expires, KeySource::Record, now);
            }
            None => self.forget_keys(channel, now),
        }
        Ok(())
    }

    fn apply_limits(&self, record: &Limits<'_>) -> Result<(), Refusal> {
        use Limit::*;
        let kinds = [Channels, Subscribers, Messages, Memory, Disk];
        let limits = kinds.map(|limit| (limit, record.values[limit as usize]));
        self.set_lasting_limits(record.group, &limits, false)
    }

    fn apply_store(&self, record: &StoreState) {
        for index in 0..self.store.shards.len() {
            let txn = self.lock(index);
            txn.raise_forgotten(pack(record.horizon));
            txn.commit();
        }
        // The store's knowledge now reaches back to before it began.
        let began = &self.store.header.began;
        began.store(record.horizon.time.max(1), Relaxed);
    }

    fn each_recorded_channel(&self, mut visit: impl FnMut(&Txn<'_>, &'static Channel)) {
        let mut channels = Vec::new();
        for index in 0..self.store.shards.len() {
            let txn = self.lock(index);
            for bucket in self.store.table(index) {
                channels
                    .extend(table::chain::<Channel>(&txn, bucket).filter(|it| it.is_recorded()));
                channels.drain(..).for_each(|channel| visit(&txn, channel));
            }
        }
    }

    /// Returns false if there was no message to drop.
    #[cold]
    fn drop_oldest(&self, restore: &mut Restore) -> bool {
        let mut stamps = Vec::new();
        self.each_recorded_channel(|txn, channel| {
            let first = txn.follow(&channel.first_buffered);
            let entries = std::iter::successors(first, |entry| txn.follow(&entry.next));
            stamps.extend(entries.map(|entry| entry.stamp.get()));
        });
        if stamps.is_empty() {
            return false;
        }
        let count = stamps.len() / DROPPED_SHARE;
        let floor = *stamps.select_nth_unstable(count).1;
        restore.floor = restore.floor.max(floor);
        restore.dropped += count as u64 + 1;
        self.each_recorded_channel(|txn, channel| txn.drop_up_to(channel, floor));
        true
    }
}
