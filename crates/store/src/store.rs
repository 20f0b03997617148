//! Where the fixed tables lie in the zone, and formatting it.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use crate::layout::{Clock, Header, SeenKey, Shard, VERSION, WorkerLists, WorkerRecord};
use crate::memory::{Arena, Carver, Link, Locked, Pages, Word, Zone};

/// The smallest zone.
pub const MIN_SIZE: usize = zone_size(1 << 19);
/// As far as a link reaches.
pub const MAX_SIZE: u64 = 1 << 36;

/// Each shard can tie up a page for every size of block, so small zones get few.
const BYTES_PER_SHARD: usize = 8 << 20;
const MAX_SHARDS: usize = 32;
/// About one bucket for each channel that fits.
const BYTES_PER_BUCKET: usize = 256;
/// With as many idempotency keys as there may be, a bucket of theirs has about nine.
const BUCKETS_PER_KEY_BUCKET: usize = 4;
/// nginx runs at most this many processes.
const MAX_WORKERS: usize = 1024;
const WORKER_TABLES: usize = MAX_WORKERS * (size_of::<WorkerRecord>() + size_of::<WorkerLists>());

/// The zone for a store of `size` bytes. The workers' tables come on top, so that even a small store
/// has room for the draining workers of any number of reloads.
pub const fn zone_size(size: usize) -> usize {
    let total = size.saturating_add(WORKER_TABLES);
    if total as u64 > MAX_SIZE { size } else { total }
}

/// A view of the zone. The layout follows from its size alone.
#[derive(Clone, Copy)]
pub struct Store {
    pub(crate) zone: Zone,
    /// Without the workers' tables.
    pub(crate) size: usize,
    pub(crate) header: &'static Header,
    clock: &'static Clock,
    pub(crate) workers: &'static [WorkerRecord],
    pub(crate) shards: &'static [Shard],
    /// It is locked after a shard, never before.
    pub(crate) groups: &'static Arena,
    worker_lists: &'static [WorkerLists],
    /// One table for each shard, then the groups'. Their length is a power of two.
    buckets: &'static [Word],
    table_len: usize,
    /// One table of idempotency keys for each shard.
    key_buckets: &'static [Link<SeenKey>],
    pub(crate) pages: Pages,
}

impl Store {
    /// Also returns the number of bytes that the tables take.
    fn lay_out(zone: Zone) -> (Self, usize) {
        assert!(zone.len() >= MIN_SIZE && zone.len() as u64 <= MAX_SIZE);
        let size = zone.len() - WORKER_TABLES;
        let shards = (size / BYTES_PER_SHARD).next_power_of_two().min(MAX_SHARDS);
        let table_len = (size / BYTES_PER_BUCKET / shards).next_power_of_two();
        let mut carver = Carver { zone, used: 0 };
        let store = Self {
            zone,
            size,
            header: &carver.take(1)[0],
            clock: &carver.take(1)[0],
            workers: carver.take(MAX_WORKERS),
            shards: carver.take(shards),
            groups: &carver.take(1)[0],
            worker_lists: carver.take(shards * MAX_WORKERS),
            buckets: carver.take((shards + 1) * table_len),
            table_len,
            key_buckets: carver.take(shards * table_len / BUCKETS_PER_KEY_BUCKET),
            pages: Pages::carve(&mut carver),
        };
        (store, carver.used)
    }

    /// Makes an empty store. `hash_key` must be secret.
    ///
    /// # Safety
    ///
    /// `base` is aligned to 64 bytes and points to `len` writable bytes that nothing else uses. They
    /// stay mapped for as long as the store, or anything made from it, is used.
    pub unsafe fn format(base: NonNull<u8>, len: usize, hash_key: [u64; 2]) -> Self {
        // SAFETY: the caller's promise.
        let zone = unsafe { Zone::new(base, len) };
        let (store, tables) = Self::lay_out(zone);
        // SAFETY: nobody uses the zone yet.
        unsafe {
            // The workers' records are left to `add_worker`, so that unused ones take no memory.
            let (workers, shards) = (
                zone.offset(&store.workers[0]),
                zone.offset(&store.shards[0]),
            );
            zone.zero(0, workers);
            zone.zero(shards, tables - shards);
            let arenas = store
                .shards
                .iter()
                .map(|shard| &shard.arena)
                .chain([store.groups]);
            for (id, arena) in (1..).zip(arenas) {
                arena.mutex.init();
                arena.id.init(id);
            }
        }
        store.header.hash_key[0].init(hash_key[0]);
        store.header.hash_key[1].init(hash_key[1]);
        store.header.version.init(VERSION);
        store
    }

    /// Whether the zone was formatted by a build with this one's layout.
    pub fn is_compatible(&self) -> bool {
        self.header.version.get() == VERSION
    }

    /// Tells the workers that publishers now go to another store.
    pub fn retire(&self) {
        self.header.retired.init(1);
    }

    pub fn is_retired(&self) -> bool {
        self.header.retired.get() != 0
    }

    /// Notes that a new set of workers is about to start, and gives its number.
    pub fn next_generation(&self) -> u32 {
        self.header.generation.fetch_add(1, SeqCst).wrapping_add(1)
    }

    /// The number of the newest set of workers.
    pub fn generation(&self) -> u32 {
        self.header.generation.load(SeqCst)
    }

    /// The stamp of the latest message. A publisher marks watches before it takes its stamp, so a
    /// worker that reads this and then takes its marks knows of every message up to it.
    pub fn watermark(&self) -> u64 {
        self.clock.stamp.load(SeqCst)
    }

    /// The second that a new id would have. Unlike `now`, it never goes back.
    pub fn second(&self, now: u32) -> u32 {
        now.max((self.watermark() >> 32) as u32)
    }

    pub(crate) fn advance_clock(&self, stamp: u64) {
        self.clock.stamp.fetch_max(stamp, SeqCst);
    }

    pub(crate) fn next_stamp(&self, now: u32) -> u64 {
        let after = |stamp: u64| (stamp + 1).max(u64::from(now) << 32);
        let (Ok(last) | Err(last)) = self
            .clock
            .stamp
            .try_update(SeqCst, SeqCst, |last| Some(after(last)));
        after(last)
    }

    /// Sets up one more worker's record, unless all are in use. The groups' lock keeps two processes
    /// from setting up the same one.
    pub(crate) fn add_worker(&self) -> Option<()> {
        let _groups = self.lock_groups();
        let count = self.used_workers().len();
        let record = self.workers.get(count)?;
        // SAFETY: nobody looks at a record beyond `workers_used`, but under this lock.
        unsafe {
            self.zone
                .zero(self.zone.offset(record), size_of_val(record));
            record.life.init();
        }
        self.header.workers_used.store(count as u32 + 1, Release);
        Some(())
    }

    pub(crate) fn lock_groups(&self) -> Locked {
        let groups = Locked::new(self.zone, self.pages, self.groups);
        let transaction = &self.header.groups_transaction;
        if groups.inherited() {
            let (shard, commits) = (transaction.get() as u8, transaction.get() >> 8);
            let shard = usize::from(shard)
                .checked_sub(1)
                .map(|index| &self.shards[index]);
            groups.repair(shard.is_some_and(|shard| shard.arena.commits() > commits));
        }
        transaction.init(0);
        groups
    }

    pub(crate) fn used_workers(&self) -> &'static [WorkerRecord] {
        &self.workers[..self.header.workers_used.load(Acquire) as usize]
    }

    pub(crate) fn lists_of(&self, shard: usize, worker: usize) -> &'static WorkerLists {
        &self.worker_lists[shard * self.workers.len() + worker]
    }

    pub(crate) fn key_table(&self, shard: usize) -> &'static [Link<SeenKey>] {
        let len = self.table_len / BUCKETS_PER_KEY_BUCKET;
        &self.key_buckets[shard * len..][..len]
    }

    /// The hash table of a shard or, one past the last shard, of the groups.
    pub(crate) fn table(&self, index: usize) -> &'static [Word] {
        &self.buckets[index * self.table_len..][..self.table_len]
    }
}
