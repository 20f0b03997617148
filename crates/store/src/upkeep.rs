//! Giving memory and files back: expiry, idle channels and dead workers.
//!
//! Each channel is on a timer wheel, in the list of the second in which it next needs a look.

use crate::Worker;
use crate::layout::{Channel, WHEEL};
use crate::log::{FREE_AT_ONCE, Pressure};
use crate::memory::{List, block_size};
use crate::worker::Txn;

/// Seconds that a channel without messages and subscribers goes on existing.
const IDLE: u32 = 5;
/// In each second, subscribers may leave behind unused channels of one part in this many of the zone.
const IDLE_SHARE: usize = 512;
/// Seconds by which workers may disagree about the time without turning the wheel back.
const SKEW: u32 = 1;

/// Steps of work, each well under a microsecond, that one call of [`Worker::tick`] does.
const TICK_BUDGET: usize = 2048;
/// What removing a file costs in such steps.
const FILE_COST: usize = 64;

impl Txn<'_> {
    pub fn wheel(&self, second: u32) -> &'static List<Channel> {
        &self.shard.wheel[second as usize % WHEEL]
    }

    /// When there is next something to do for a channel, as far as the wheel reaches.
    #[inline]
    fn next_due(&self, channel: &Channel, now: u32) -> u32 {
        let key = self.oldest_key(channel);
        let key_due = key.map_or(u32::MAX, |it| self.key_expiry(channel, it));
        let due = match self.follow(&channel.first_buffered) {
            _ if channel.held.get() > 0 => now,
            Some(oldest) => oldest.expires.get().min(key_due),
            None if key.is_some() => key_due,
            None if channel.watches.is_empty() => channel.last_used.get().saturating_add(IDLE),
            None => u32::MAX,
        };
        let at = self.wheel_at(now);
        (due.max(now).saturating_add(1)).clamp(at, at + WHEEL as u32 - 1)
    }

    /// The wheel's position, moved to the present if the clock has jumped.
    fn wheel_at(&self, now: u32) -> u32 {
        let at = self.shard.wheel_at.get();
        if at > now.saturating_add(1 + SKEW) {
            now
        } else {
            at.max(now.saturating_sub(WHEEL as u32 - 1))
        }
    }

    /// Puts a channel on the wheel.
    pub fn schedule(&self, channel: &Channel, now: u32) {
        let due = self.next_due(channel, now);
        self.set(&self.shard.wheel_at, self.wheel_at(now));
        self.set(&channel.due, due);
        self.wheel(due)
            .push(self, channel, |channel| &channel.timer);
    }

    pub fn unschedule(&self, channel: &Channel) {
        self.wheel(channel.due.get())
            .remove(self, channel, |channel| &channel.timer);
    }

    /// After any change to a channel: frees what it can, and moves it up the wheel if it is due
    /// sooner. Returns how many entries it freed. Commits.
    #[inline]
    pub fn tidy(&self, channel: &Channel, pressure: Pressure, now: u32) -> usize {
        let freed = match channel.held.get() {
            0 => 0,
            _ => self.free_held(channel, pressure),
        };
        if self.next_due(channel, now) < channel.due.get() {
            self.unschedule(channel);
            self.schedule(channel, now);
            self.commit();
        }
        freed
    }

    /// A channel that a subscriber made and left lasts for [`IDLE`] seconds. If that happens so often
    /// that it would fill the zone, removes this one at once, and returns true.
    pub fn remove_if_too_many_idle(&self, channel: &Channel, now: u32) -> bool {
        let has_had_ids = channel.last_seq.get() > 0 || channel.last_time.get() > 0;
        if has_had_ids || !channel.watches.is_empty() || channel.newest_key.is_set() {
            return false;
        }
        let shard = self.shard;
        if shard.idle_second.get() != now {
            shard.idle_second.init(now);
            shard.idle_bytes.init(0);
        }
        let size = block_size(size_of::<Channel>() + channel.name.len.get() as usize);
        let bytes = shard.idle_bytes.get() as usize + size;
        if bytes <= self.worker.store.size / self.worker.store.shards.len() / IDLE_SHARE {
            shard.idle_bytes.init(bytes as u32);
            return false;
        }
        self.unschedule(channel);
        self.remove(channel);
        true
    }

    /// Looks at the channels that are due, until `budget` is spent.
    fn turn_wheel(&self, now: u32, budget: &mut usize) {
        while *budget > 0 && self.wheel_at(now) <= now {
            let at = self.wheel_at(now);
            match self.wheel(at).first(self) {
                Some(channel) => *budget = budget.saturating_sub(self.visit(channel, now)),
                None => self.set(&self.shard.wheel_at, at + 1),
            }
            self.commit();
        }
    }

    /// Returns the steps taken. A channel with more to do stays where it is.
    fn visit(&self, channel: &Channel, now: u32) -> usize {
        let hidden = self.hide_expired(channel, FREE_AT_ONCE, now);
        let freed = self.free_held(channel, Pressure::NONE);
        let keys = self.free_old_keys(channel, FREE_AT_ONCE, now);
        if hidden.max(freed).max(keys) < FREE_AT_ONCE {
            let is_empty = !channel.first.is_set() && !channel.newest_key.is_set();
            if channel.held.get() > 0 {
                // A worker reports its progress only after a mark, so ask for it.
                self.mark_watchers(channel);
            }
            self.rank(channel);
            self.unschedule(channel);
            if is_empty
                && channel.watches.is_empty()
                && now.abs_diff(channel.last_used.get()) > IDLE
            {
                self.remove(channel);
            } else {
                self.schedule(channel, now);
            }
        }
        1 + hidden + freed + keys
    }
}

impl Worker {
    /// Does a bounded share of the upkeep, and returns whether more is waiting.
    pub fn tick(&self, now: u32) -> bool {
        let mut budget = TICK_BUDGET;
        self.release_dead_workers(now, &mut budget);
        self.expire_new_groups(now);
        for (index, shard) in self.store.shards.iter().enumerate() {
            if budget > 0 && shard.wheel_at.get() != now + 1 {
                self.lock(index).turn_wheel(now, &mut budget);
            }
            self.discard_spare(index);
            while budget > 0 && self.remove_a_file(index) {
                budget = budget.saturating_sub(FILE_COST);
            }
        }
        self.compact(now, &mut budget);
        budget == 0
    }

    fn release_dead_workers(&self, now: u32, budget: &mut usize) {
        for (index, record) in self.store.used_workers().iter().enumerate() {
            if index == self.id || record.taken.get() == 0 {
                continue;
            }
            if let Some(_life) = record.life.try_lock() {
                self.release_worker(index, now, budget);
            }
        }
    }

    /// Releases what a dead worker held, until `budget` is spent. The caller holds its `life`.
    pub(crate) fn release_worker(&self, id: usize, now: u32, budget: &mut usize) {
        let record = &self.store.workers[id];
        record.gauges.iter().for_each(|gauge| gauge.init(0));
        for shard in 0..self.store.shards.len() {
            let txn = self.lock(shard);
            txn.unstage(id);
            while let Some(watch) = txn.lists_of(id).watches.first(&txn) {
                if *budget == 0 {
                    return;
                }
                *budget = budget.saturating_sub(1 + txn.remove_watch(watch, now));
            }
        }
        // It may have died with the groups locked, and taking the lock repairs them.
        drop(self.store.lock_groups());
        record.taken.init(0);
    }

    pub(crate) fn discard_spare(&self, index: usize) {
        let spare = &self.store.shards[index].spare;
        if !spare.is_set() {
            return;
        }
        let txn = self.lock(index);
        if let Some(entry) = txn.follow(spare) {
            txn.link(spare, None);
            txn.discard(entry);
            txn.commit();
        }
    }

    /// Removes a few files of freed messages. The tick removes the rest.
    #[inline]
    pub(crate) fn empty_trash(&self, shard: usize) {
        for _ in 0..TICK_BUDGET / FILE_COST {
            if !self.remove_a_file(shard) {
                break;
            }
        }
    }

    /// An entry is freed only after its file is gone, so that a worker's death leaves no file behind.
    #[inline]
    fn remove_a_file(&self, index: usize) -> bool {
        let trash = &self.store.shards[index].trash;
        if !trash.is_set() {
            return false;
        }
        let txn = self.lock(index);
        let Some(number) = txn.follow(trash).map(|entry| txn.file_number(entry)) else {
            return false;
        };
        drop(txn);
        self.spool.remove(number);
        let txn = self.lock(index);
        if let Some(entry) = txn
            .follow(trash)
            .filter(|entry| txn.file_number(entry) == number)
        {
            txn.link(trash, txn.follow(&entry.next));
            txn.free(entry, entry.trailer_len());
            txn.commit();
        }
        true
    }
}
