//! The idempotency keys that channels have lately seen, each with the answer to its publish.
//!
//! A key is in its shard's hash table, and in a ring of its channel's keys by age. No key is dropped
//! early to make room, since a retry would then be stored twice: new ones are refused instead.

use std::ptr;

use nchan_protocol::{ChannelInfo, IdempotencyKey};
use nchan_storage::{Name, Record, StoredKey};

use crate::layout::{Channel, SeenKey, pack, unpack};
use crate::log::Pressure;
use crate::memory::{Link, PAGE};
use crate::table::{Lookup, Named};
use crate::usage::Change;
use crate::worker::Txn;
use crate::{Key, Refusal, Store, Worker};

/// Keys may take one part in this many of the zone.
const SHARE: usize = 2;
/// Keys that a backend has accepted may pass that limit by one part in this many.
const HEADROOM: u64 = 4;
/// The buckets that one step of [`Worker::scan_keys`] goes through. Each has a few keys at most.
const SCAN_STEP: usize = 256;

/// A channel's idempotency keys, with any that have just expired.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeySummary {
    pub count: u32,
    /// The last second in which the newest counts.
    pub expires: u32,
}

/// Where a key comes from, which decides how much room there is for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySource {
    /// Another store's record. It has the room of a publisher's key.
    Record,
    /// A publish that a backend has accepted, and that is too late to refuse. It may go beyond the
    /// limit on publishers' keys, and into the reserve.
    Accepted,
    /// A backend's own note. It may go into the reserve, and no number of keys refuses it.
    Mark,
}

impl SeenKey {
    pub(crate) fn key(&self) -> IdempotencyKey {
        let [low, high] = self.digest.each_ref().map(|half| u128::from(half.get()));
        IdempotencyKey((high << 64 | low).to_le_bytes())
    }

    fn answer(&self) -> ChannelInfo {
        ChannelInfo {
            messages: self.messages.get().into(),
            subscribers: self.subscribers.get().into(),
            last_seen: self.last_seen.get(),
            last_id: unpack(&self.id),
        }
    }

    /// What this many keys add to a group.
    pub(crate) fn usage(count: u32) -> Change {
        Change {
            memory: i64::from(count) * size_of::<Self>() as i64,
            ..Change::NONE
        }
    }
}

impl Store {
    /// How many idempotency keys take memory.
    pub fn keys(&self) -> u64 {
        self.shards.iter().map(|shard| shard.keys.get()).sum()
    }

    fn key_limit(&self) -> u64 {
        (self.size / SHARE / size_of::<SeenKey>()) as u64
    }

    fn room_for_keys(&self) -> u64 {
        self.key_limit().saturating_sub(self.keys())
    }

    /// The bytes of the reserve that keys may take once a backend has accepted them.
    fn key_allowance(&self) -> u64 {
        self.reserve() / 2
    }
}

impl Txn<'_> {
    fn key_bucket(&self, channel: &Channel, key: IdempotencyKey) -> &'static Link<SeenKey> {
        let store = &self.worker.store;
        let hash = store.hash(Key {
            space: channel.name.hash.get(),
            group: &[],
            id: &key.0,
        });
        let table = store.key_table(self.index);
        &table[hash.0 as usize & (table.len() - 1)]
    }

    fn keys_in(&self, bucket: &Link<SeenKey>) -> impl Iterator<Item = &'static SeenKey> {
        std::iter::successors(self.follow(bucket), |it| self.follow(&it.next_in_bucket))
    }

    pub fn oldest_key(&self, channel: &Channel) -> Option<&'static SeenKey> {
        self.follow(&self.follow(&channel.newest_key)?.next)
    }

    /// The key that the channel saw next.
    pub fn key_after(&self, channel: &Channel, seen: &SeenKey) -> Option<&'static SeenKey> {
        let is_newest = ptr::eq(seen, self.follow(&channel.newest_key)?);
        self.follow(&seen.next).filter(|_| !is_newest)
    }

    /// How many of the channel's keys are newer than this one.
    fn newer_keys(&self, channel: &Channel, seen: &SeenKey) -> u32 {
        let newest = self.follow(&channel.newest_key).unwrap_or(seen);
        newest.number.get().wrapping_sub(seen.number.get())
    }

    /// How many records the channel has for keys, void ones too.
    pub fn key_records(&self, channel: &Channel) -> u32 {
        (self.oldest_key(channel)).map_or(0, |oldest| self.newer_keys(channel, oldest) + 1)
    }

    pub fn key_summary(&self, channel: &Channel) -> KeySummary {
        KeySummary {
            count: channel.valid_keys.get(),
            expires: (self.follow(&channel.newest_key))
                .map_or(0, |it| self.key_expiry(channel, it)),
        }
    }

    /// The last second in which a key counts: 0 if a DELETE has voided it.
    pub fn key_expiry(&self, channel: &Channel, seen: &SeenKey) -> u32 {
        match self.newer_keys(channel, seen) < channel.valid_keys.get() {
            true => seen.expires.get(),
            false => 0,
        }
    }

    /// The channel's latest record of this key, whether or not it still counts.
    pub fn find_key(&self, channel: &Channel, key: IdempotencyKey) -> Option<&'static SeenKey> {
        let is_own = |it: &SeenKey| {
            self.follow(&it.channel)
                .is_some_and(|it| ptr::eq(it, channel))
        };
        (self.keys_in(self.key_bucket(channel, key))).find(|it| it.key() == key && is_own(it))
    }

    fn valid_key(&self, channel: &Channel, key: IdempotencyKey, now: u32) -> Option<&SeenKey> {
        (self.find_key(channel, key)).filter(|it| self.key_expiry(channel, it) >= now)
    }

    /// Refuses a publish with this key if the channel has seen it, or has no room for it. A channel
    /// may have as many keys as there is still room for, so none can take the room of all others.
    pub fn check_key(
        &self,
        channel: Option<&Channel>,
        key: IdempotencyKey,
        now: u32,
    ) -> Result<(), Refusal> {
        if let Some(seen) = channel.and_then(|it| self.valid_key(it, key, now)) {
            return Err(Refusal::Repeated(seen.answer()));
        }
        let count = channel.map_or(0, |it| self.key_records(it));
        match u64::from(count) < self.worker.store.room_for_keys() {
            true => Ok(()),
            false => Err(Refusal::TooManyKeys),
        }
    }

    /// Adds a key to the channel's, or changes the answer and the expiry of one that it has.
    pub fn remember_key(
        &self,
        lookup: &Lookup<'_>,
        channel: &Channel,
        (key, answer): (IdempotencyKey, ChannelInfo),
        expires: u32,
        now: u32,
    ) -> Result<&SeenKey, Refusal> {
        let seen = match self.valid_key(channel, key, now) {
            Some(seen) => seen,
            None => self.add_key(lookup, channel, key)?,
        };
        let narrow = |count: u64| count.try_into().unwrap_or(u32::MAX);
        self.set(&seen.expires, expires);
        self.set(&seen.id, pack(answer.last_id));
        self.set(&seen.messages, narrow(answer.messages));
        self.set(&seen.subscribers, narrow(answer.subscribers));
        self.set(&seen.last_seen, answer.last_seen);
        Ok(seen)
    }

    fn add_key(
        &self,
        lookup: &Lookup<'_>,
        channel: &Channel,
        key: IdempotencyKey,
    ) -> Result<&'static SeenKey, Refusal> {
        let seen: &SeenKey = self.outside_reserve(lookup, || self.alloc(&[]))?;
        let (digest, bucket) = (u128::from_le_bytes(key.0), self.key_bucket(channel, key));
        seen.digest[0].init(digest as u64);
        seen.digest[1].init((digest >> 64) as u64);
        self.init_link(&seen.channel, Some(channel));
        self.init_link(&seen.next_in_bucket, self.follow(bucket));
        self.init_link(&seen.next, self.oldest_key(channel).or(Some(seen)));
        self.link(bucket, Some(seen));
        if let Some(newest) = self.follow(&channel.newest_key) {
            seen.number.init(newest.number.get().wrapping_add(1));
            self.link(&newest.next, Some(seen));
        }
        self.link(&channel.newest_key, Some(seen));
        self.bump(&channel.valid_keys, 1);
        self.add(&self.shard.keys, 1);
        self.account_in_group(channel, SeenKey::usage(1));
        Ok(seen)
    }

    /// Frees up to `most` of the oldest keys if they no longer count, and returns how many. Commits.
    pub fn free_old_keys(&self, channel: &Channel, most: usize, now: u32) -> usize {
        for freed in 0..most {
            let is_old = |it: &&SeenKey| self.key_expiry(channel, it) < now;
            let oldest = self.oldest_key(channel).filter(is_old);
            let (Some(oldest), Some(newest)) = (oldest, self.follow(&channel.newest_key)) else {
                return freed;
            };
            let left = self.newer_keys(channel, oldest);
            match left {
                0 => self.link(&channel.newest_key, None),
                _ => self.link(&newest.next, self.follow(&oldest.next)),
            }
            self.set(&channel.valid_keys, channel.valid_keys.get().min(left));
            let bucket = self.key_bucket(channel, oldest.key());
            let links = self.keys_in(bucket).map(|it| &it.next_in_bucket);
            let link = (std::iter::once(bucket).chain(links))
                .find(|link| self.follow(link).is_some_and(|it| ptr::eq(it, oldest)))
                .expect("a key is in its bucket");
            self.link(link, self.follow(&oldest.next_in_bucket));
            self.add(&self.shard.keys, -1);
            self.account_in_group(channel, -SeenKey::usage(1));
            self.free(oldest, 0);
            self.commit();
        }
        most
    }

    /// Voids the channel's keys. The tick frees them, as there may be many.
    pub fn void_keys(&self, channel: &Channel) {
        self.set(&channel.valid_keys, 0);
    }

    /// The record of a key or, without one, of a DELETE that voids the channel's keys.
    pub fn key_record(&self, channel: &Channel, seen: Option<&SeenKey>, stamp: u64) -> Record<'_> {
        let Key { space, group, id } = channel.key(self);
        let outlasting_all = ((stamp >> 32) as u32).saturating_add(IdempotencyKey::LIFETIME);
        Record::Key(StoredKey {
            stamp,
            channel: Name { space, group, id },
            expires: seen.map_or(outlasting_all, |it| it.expires.get()),
            seen: seen.map(|it| (it.key(), it.answer())),
        })
    }
}

/// For keys that are not stored with their messages: those of another store, or of a backend.
impl Worker {
    /// Refuses a key as a publish to the channel would.
    pub fn check_key(
        &self,
        channel: Key<'_>,
        key: IdempotencyKey,
        now: u32,
    ) -> Result<(), Refusal> {
        let lookup = self.store.lookup(channel);
        let txn = self.lock(lookup.shard);
        txn.check_key(lookup.find(&txn), key, now)
    }

    /// Refuses a key that is to be sent to a backend, if there might be no memory for it once
    /// it is [accepted](KeySource::Accepted), and for those that are on their way.
    pub fn check_room_for_key(&self, now: u32) -> Result<(), Refusal> {
        let allowance = self.store.key_allowance();
        let needed = self.store.reserve() - allowance + (allowance / 2).max(2 * PAGE as u64);
        self.reclaiming(false, now, || match self.store.free_bytes() >= needed {
            true => Ok(()),
            false => Err(Refusal::Full),
        })
    }

    /// Has the channel give this answer to the key until the end of the second `expires`. That does
    /// not make the channel exist.
    pub fn remember_key(
        &self,
        channel: Key<'_>,
        seen: (IdempotencyKey, ChannelInfo),
        expires: u32,
        source: KeySource,
        now: u32,
    ) -> Result<(), Refusal> {
        let (lookup, limit) = (self.store.lookup(channel), self.store.key_limit());
        let (limit, allowance) = match source {
            KeySource::Record => (limit, 0),
            KeySource::Accepted => (limit + limit / HEADROOM, self.store.key_allowance()),
            KeySource::Mark => (u64::MAX, self.store.key_allowance()),
        };
        let remember = |allowance| {
            let lookup = &Lookup {
                allowance,
                ..lookup
            };
            let txn = self.lock(lookup.shard);
            let channel = txn.or_insert(txn.find(lookup, now), lookup, now)?;
            if self.store.keys() >= limit && txn.find_key(channel, seen.0).is_none() {
                return Err(Refusal::TooManyKeys);
            }
            txn.remember_key(lookup, channel, seen, expires, now)?;
            txn.commit();
            Ok(())
        };
        match self.reclaiming(false, now, || remember(0)) {
            Err(Refusal::Full | Refusal::Busy) => {
                self.reclaiming(true, now, || remember(allowance))
            }
            outcome => outcome,
        }
    }

    /// One step through the keys of all channels, from cursor 0 on. `visit` gets each key that counts,
    /// with its channel, its answer and its last second, and may not use the store. Gives the next
    /// cursor. A key that is there all the while is visited once.
    pub fn scan_keys(
        &self,
        cursor: usize,
        now: u32,
        mut visit: impl FnMut(Key<'_>, (IdempotencyKey, ChannelInfo), u32),
    ) -> Option<usize> {
        let length = self.store.key_table(0).len();
        let (shard, start) = (cursor / length, cursor % length);
        if self.store.shards.get(shard)?.keys.get() == 0 {
            return Some((shard + 1) * length);
        }
        let (txn, end) = (self.lock(shard), length.min(start + SCAN_STEP));
        let buckets = self.store.key_table(shard)[start..end].iter();
        for seen in buckets.flat_map(|bucket| txn.keys_in(bucket)) {
            if let Some(channel) = txn.follow(&seen.channel)
                && let expires = txn.key_expiry(channel, seen)
                && expires >= now
            {
                visit(channel.key(&txn), (seen.key(), seen.answer()), expires);
            }
        }
        Some(shard * length + end)
    }

    pub fn forget_keys(&self, channel: Key<'_>, now: u32) {
        let lookup = self.store.lookup(channel);
        let txn = self.lock(lookup.shard);
        if let Some(channel) = txn.find(&lookup, now) {
            txn.void_keys(channel);
            txn.commit();
            txn.tidy(channel, Pressure::NONE, now);
        }
    }
}
