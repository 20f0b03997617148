//! Finding channels and groups by name.

use std::hash::Hasher;
use std::num::NonZeroU32;

use siphasher::sip::SipHasher13;

use crate::layout::{Channel, Group, Name};
use crate::memory::{Exhausted, Locked, Record, Word, Zone, prefetch_line};
use crate::{Key, Store};

/// A record that begins with a [`Name`].
pub(crate) trait Named: Record + Sized {
    fn name(&self) -> &Name;

    fn key<'a>(&self, arena: &'a Locked) -> Key<'a> {
        let name = self.name();
        let (group, id) = arena
            .trailer(self, name.len.get() as usize)
            .split_at(name.group_len.get() as usize);
        Key {
            space: name.space.get(),
            group,
            id,
        }
    }
}

impl Named for Channel {
    fn name(&self) -> &Name {
        &self.name
    }
}

impl Named for Group {
    fn name(&self) -> &Name {
        &self.name
    }
}

/// What one store makes of a key. A caller that uses the key again saves time by keeping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyHash(pub(crate) u64);

/// A key that has been hashed, with the shard and the bucket in which its record belongs.
#[derive(Clone, Copy)]
pub(crate) struct Lookup<'a> {
    pub key: Key<'a>,
    pub shard: usize,
    pub bucket: Bucket,
    /// The bytes of the store's reserve that its records may take.
    pub allowance: u64,
}

/// A hash, and the start of the chain in which its record belongs.
#[derive(Clone, Copy)]
pub(crate) struct Bucket {
    hash: u32,
    head: &'static Word,
}

impl Bucket {
    fn new(table: &'static [Word], hash: u32) -> Self {
        let head = &table[hash as usize & (table.len() - 1)];
        Self { hash, head }
    }

    pub fn prefetch(self) {
        prefetch_line(std::ptr::from_ref(self.head).cast());
    }

    /// The address of its first record. Without the lock, it may be out of date.
    pub fn first(self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.head.get())
    }

    /// Likely the hash's record. Without the lock, it may be nonsense.
    #[inline]
    pub fn guess<T: Named>(self, zone: Zone) -> Option<&'static T> {
        let next = |record: &&T| zone.peek(NonZeroU32::new(record.name().next.get()));
        let chain = std::iter::successors(zone.peek::<T>(self.first()), next);
        chain.take(4).find(|it| it.name().hash.get() == self.hash)
    }
}

impl Store {
    pub fn hash(&self, key: Key<'_>) -> KeyHash {
        let [first, second] = &self.header.hash_key;
        let mut hasher = SipHasher13::new_with_keys(first.get(), second.get());
        hasher.write_u64(u64::from(key.space) << 32 | key.group.len() as u64);
        hasher.write(key.group);
        hasher.write(key.id);
        KeyHash(hasher.finish())
    }

    pub(crate) fn lookup<'a>(&self, key: Key<'a>) -> Lookup<'a> {
        self.lookup_hashed(key, self.hash(key))
    }

    #[inline]
    pub(crate) fn lookup_hashed<'a>(&self, key: Key<'a>, hash: KeyHash) -> Lookup<'a> {
        debug_assert_eq!(hash, self.hash(key));
        let (shard, bucket) = self.place(hash);
        Lookup {
            key,
            shard,
            bucket,
            allowance: 0,
        }
    }

    /// The shard and the bucket of a channel.
    #[inline]
    pub(crate) fn place(&self, KeyHash(hash): KeyHash) -> (usize, Bucket) {
        let shard = (hash >> 32) as usize & (self.shards.len() - 1);
        (shard, Bucket::new(self.table(shard), hash as u32))
    }

    pub(crate) fn group_lookup<'a>(&self, group: &'a [u8]) -> Lookup<'a> {
        let key = Key {
            space: 0,
            group,
            id: &[],
        };
        let (shard, hash) = (self.shards.len(), self.hash(key).0 as u32);
        Lookup {
            key,
            shard,
            bucket: Bucket::new(self.table(shard), hash),
            allowance: 0,
        }
    }
}

/// The records in a bucket.
pub(crate) fn chain<'a, T: Named>(
    arena: &'a Locked,
    bucket: &Word,
) -> impl Iterator<Item = &'static T> + 'a {
    let follow =
        |link: &Word| NonZeroU32::new(link.get()).map(|address| arena.zone.resolve::<T>(address));
    std::iter::successors(follow(bucket), move |record| follow(&record.name().next))
}

impl Lookup<'_> {
    pub fn find<T: Named>(&self, arena: &Locked) -> Option<&'static T> {
        chain::<T>(arena, self.bucket.head).find(|record| {
            record.name().hash.get() == self.bucket.hash && record.key(arena) == self.key
        })
    }

    pub fn insert<T: Named>(&self, arena: &Locked) -> Result<&'static T, Exhausted> {
        let Key { space, group, id } = self.key;
        let len = u32::try_from(group.len() + id.len()).map_err(|_| Exhausted)?;
        let record = arena.alloc::<T>(&[group, id])?;
        let name = record.name();
        name.next.init(self.bucket.head.get());
        name.hash.init(self.bucket.hash);
        name.space.init(space);
        name.group_len.init(group.len() as u32);
        name.len.init(len);
        arena.set(self.bucket.head, arena.zone.address(record).get());
        Ok(record)
    }
}

/// Takes a record out of its table, and frees it.
pub(crate) fn remove<T: Named>(arena: &Locked, table: &'static [Word], record: &T) {
    unlink(arena, table, record, record.name().next.get());
}

/// Puts a record's copy in its table instead, and frees the record.
pub(crate) fn replace<T: Named>(arena: &Locked, table: &'static [Word], record: &T, copy: &T) {
    unlink(arena, table, record, arena.zone.address(copy).get());
}

fn unlink<T: Named>(arena: &Locked, table: &'static [Word], record: &T, successor: u32) {
    let (name, address) = (record.name(), arena.zone.address(record).get());
    let bucket = Bucket::new(table, name.hash.get()).head;
    let mut links =
        std::iter::once(bucket).chain(chain::<T>(arena, bucket).map(|other| &other.name().next));
    let link = links
        .find(|link| link.get() == address)
        .expect("a record is in its bucket");
    arena.set(link, successor);
    arena.free(record, name.len.get() as usize);
}
