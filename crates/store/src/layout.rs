//! Every record in the zone. Changing one means changing [`VERSION`].

use std::sync::atomic::{AtomicU32, AtomicU64};

use nchan_protocol::MessageId;

use crate::counters::{Counter, Gauge, Histogram};
use crate::memory::{Arena, Link, List, Long, Node, RobustMutex, Word};
use crate::record;

pub const VERSION: u64 = u64::from_be_bytes(*b"nchan\0\0\x06");

/// Seconds on the timer wheel. A channel with nothing due sooner is looked at once per revolution.
pub const WHEEL: usize = 256;

/// Channels that hold entries are listed by how many bytes they hold: at least this many.
pub const TIERS: [u64; 4] = [0, 64 << 10, 512 << 10, 4 << 20];

/// A message id packed into 64 bits: the time in the high half, the tag in the low.
pub fn pack(id: MessageId) -> u64 {
    u64::from(id.time) << 32 | u64::from(id.tag)
}

pub fn unpack(field: &Long) -> MessageId {
    MessageId {
        time: (field.get() >> 32) as u32,
        tag: field.get() as u32,
    }
}

record! {
    pub struct Header {
        pub version: Long,
        /// Clients choose channel ids, so they must not be able to choose collisions.
        pub hash_key: [Long; 2],
        /// Worker ids from this one on have never been used.
        pub workers_used: AtomicU32,
        pub generation: AtomicU32,
        pub next_file: AtomicU64,
        /// While the groups are changed in a shard's transaction: that shard's index plus 1 in the
        /// low byte, and above it the shard's count of commits when the transaction began.
        pub groups_transaction: Long,
        /// Not 0 once another store has taken this one's place.
        pub retired: Word,
        /// The second in which the first channel came to be.
        pub began: AtomicU32,
        /// The latest second in which the store has given a message an id, as far as it is on disk.
        pub saved_second: AtomicU32,
        /// Groups that have just been given a location's limits, and wait for their first channel.
        pub new_groups: [NewGroup; 64],
        /// The element of `new_groups` to replace next.
        pub next_new_group: Word,
        pub upstreams: [Upstream; 64],
    }
}

record! {
    /// Counts as a member of a group, so that the group's record stays.
    pub struct NewGroup {
        pub group: Link<Group>,
        pub since: Word,
    }
}

record! {
    /// The cells of a [`Histogram`].
    pub struct Timings {
        pub micros: AtomicU64,
        pub counts: [AtomicU64; Histogram::BOUNDS.len() + 1],
    }
}

record! {
    /// What all workers have seen of a backend's upstream.
    #[repr(align(64))]
    pub struct Upstream {
        /// 0 while the record is free.
        pub key: AtomicU64,
        /// The last second in which a worker could not use it.
        pub last_down: AtomicU64,
        pub failures: AtomicU64,
        pub timings: Timings,
    }
}

record! {
    /// Gives the stamps that order all messages. A stamp has the Unix second in its high half, and a
    /// count within that second in its low half. It never goes back.
    #[repr(align(64))]
    pub struct Clock {
        pub stamp: AtomicU64,
    }
}

record! {
    /// One worker process.
    #[repr(align(64))]
    pub struct WorkerRecord {
        /// The worker holds this lock as long as it lives, so whoever else gets it knows that it is dead.
        pub life: RobustMutex,
        /// Not 0 until all that the worker held has been released.
        pub taken: Word,
        /// A bit for each shard in which it has marked watches.
        pub marked_shards: AtomicU64,
        pub counters: [Long; Counter::COUNT],
        pub gauges: [Long; Gauge::COUNT],
        pub delays: Timings,
    }
}

record! {
    /// A share of the channels, under one lock.
    pub struct Shard {
        pub arena: Arena,
        pub channels: Long,
        pub messages: Long,
        /// How many [`SeenKey`] records it has.
        pub keys: Long,
        /// Bytes of messages that are held but not buffered.
        pub held: Long,
        /// The latest horizon of the channels whose records were removed.
        pub forgotten: Long,
        /// Messages whose files have yet to be removed.
        pub trash: Link<Entry>,
        /// A freed message, whose file the next large message overwrites. That costs a fraction of
        /// removing one file and making another. The tick puts it in the trash.
        pub spare: Link<Entry>,
        /// The next second whose channels are to be looked at.
        pub wheel_at: Word,
        pub wheel: [List<Channel>; WHEEL],
        /// The channels that hold entries, by [`TIERS`]. A channel moves to a higher list as soon as
        /// it holds more, and to a lower one only when it is next looked at.
        pub holders: [List<Channel>; TIERS.len()],
        /// Bytes of the unused channels that subscribers left behind in `idle_second`.
        pub idle_bytes: Word,
        pub idle_second: Word,
        pub compaction: Compaction,
    }
}

record! {
    /// How far a pass over a shard's records has come. It is only a hint, so it has no journal.
    pub struct Compaction {
        pub is_running: Word,
        pub bucket: Word,
        /// The channel's position in its bucket.
        pub channel: Word,
        /// The next entry of that channel.
        pub seq: Long,
        /// The unused bytes in the shard's pages that the last pass could not win back. During
        /// a pass, those at its start.
        pub slack: Long,
        /// The second in which the last pass ended.
        pub ended: Word,
    }
}

record! {
    /// What one worker has in one shard.
    pub struct WorkerLists {
        pub watches: List<Watch>,
        /// New marks go to the list `filling` while the worker empties the other, so that busy
        /// publishers cannot keep it from ever finishing.
        pub marked: [List<Watch>; 2],
        pub filling: Word,
        /// A message whose file is being written.
        pub staged: Link<Entry>,
    }
}

record! {
    /// The head of a record in a hash table. The name trails the whole record.
    pub struct Name {
        pub next: Word,
        pub hash: Word,
        pub space: Word,
        pub group_len: Word,
        pub len: Word,
    }
}

record! {
    pub struct Channel {
        pub name: Name,
        pub flags: Word,
        pub group: Link<Group>,
        pub timer: Node<Channel>,
        /// Its second on the wheel.
        pub due: Word,
        pub last_used: Word,
        pub last_seen: Word,
        pub subscribers: Word,
        pub watches: List<Watch>,
        /// 0, or 1 more than the index of the list of holders that it is in.
        pub tier: Word,
        pub in_tier: Node<Channel>,

        /// The log: held entries, then buffered ones. Each has a sequence number, counted from 1.
        pub first: Link<Entry>,
        pub first_buffered: Link<Entry>,
        pub last: Link<Entry>,
        pub held: Word,
        pub buffered: Word,
        /// How many entries the buffer may have, as of the last publish.
        pub buffer_length: Word,
        pub last_time: Word,
        pub last_tag: Word,
        /// Goes up with each DELETE, reset or gap, which ends the cursors of the epoch before.
        pub epoch: Word,
        /// Set while a worker has its lease.
        pub feed: Link<FeedProgress>,
        pub newest_key: Link<SeenKey>,
        /// How many of its keys, from the newest back, have come since the last DELETE.
        pub valid_keys: Word,
        pub last_seq: Long,
        /// When the last epoch ended.
        pub end_stamp: Long,
        /// No message with this id or a later one has left the buffer or was missed. It is packed.
        pub horizon: Long,

        pub held_bytes: Long,
        /// Those of the held bytes that are in files.
        pub held_disk: Long,
        /// Of the buffered entries.
        pub memory: Long,
        pub disk: Long,
    }
}

impl Channel {
    /// Clear from a DELETE until the next use, while the record only keeps ids from repeating.
    pub const EXISTS: u32 = 1;
    /// Something was published since it came to exist.
    pub const HAS_ID: u32 = 1 << 1;
    /// In the reserved group, and left out of the totals.
    pub const INTERNAL: u32 = 1 << 2;
    /// Internal, and yet recorded.
    pub const LASTING: u32 = 1 << 15;
    /// The last epoch ended with a reset or a gap, not a DELETE.
    pub const WAS_RESET: u32 = 1 << 3;
    pub const LEASED: u32 = 1 << 4;
    /// The holder of the lease is feeding it.
    pub const READY: u32 = 1 << 5;
    /// Its last id was given by a backend.
    pub const FOREIGN_ID: u32 = 1 << 6;
    /// Its last message was a final one: see [`Channel::has_ended`].
    pub const FINAL: u32 = 1 << 7;
    /// A reset, and not a DELETE, was the last to empty it.
    pub const MAY_RELOAD: u32 = 1 << 8;
    /// A gap has been recorded since it was last reset.
    pub const HAS_GAP: u32 = 1 << 9;

    pub fn is(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }
}

record! {
    /// A message. Its head trails it, then either the body and its deflated form or the number of
    /// the file that holds those two. [`Lengths`](crate::content::Lengths) reads the last four fields.
    pub struct Entry {
        pub next: Link<Entry>,
        pub previous: Link<Entry>,
        /// For seeking: the entry whose number is this one's without its lowest set bit.
        pub skip: Link<Entry>,
        pub epoch: Word,
        pub stamp: Long,
        pub time: Word,
        pub tag: Word,
        /// The last second in which it is buffered.
        pub expires: Word,
        pub flags: Word,
        pub type_len: Word,
        pub event_len: Word,
        pub body_len: Word,
        pub deflated_len: Word,
    }
}

impl Entry {
    /// Its body is in a file.
    pub const SPOOLED: u32 = 1;
    /// The other bits of `flags` add up the sizes of the log's entries as far as this one, so that
    /// the size of any stretch is a difference. They count in fours of bytes, and wrap around.
    pub const FLAGS: u32 = 3;

    pub fn is(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }
}

record! {
    /// An idempotency key of a channel, with the answer to its publish.
    pub struct SeenKey {
        pub channel: Link<Channel>,
        pub next_in_bucket: Link<SeenKey>,
        /// The channel's next newer key. The newest links to the oldest.
        pub next: Link<SeenKey>,
        /// Counts the channel's keys, and wraps around.
        pub number: Word,
        /// The last second in which it counts.
        pub expires: Word,
        pub messages: Word,
        pub subscribers: Word,
        pub last_seen: Word,
        /// Its message's, packed.
        pub id: Long,
        pub digest: [Long; 2],
    }
}

record! {
    /// One worker's interest in one channel.
    pub struct Watch {
        pub channel: Link<Channel>,
        pub worker: Word,
        /// Chosen by the worker, and handed back to it with each mark.
        pub token: Word,
        /// How many of its subscribers joined in `epoch`.
        pub subscribers: Word,
        pub epoch: Word,
        /// Set if it stands for a lease, not for subscribers.
        pub lease: Link<FeedProgress>,
        /// 0, or 1 more than the index of the list of marks that it is in.
        pub mark: Word,
        pub in_channel: Node<Watch>,
        pub in_worker: Node<Watch>,
        pub in_marked: Node<Watch>,
        /// The last entry that all of the worker's subscribers have had.
        pub delivered: Long,
        /// The same without the subscribers that lag. Publishers wait only for the worker to pass this.
        pub offered: Long,
        /// How many bytes may be held for the subscribers that lag.
        pub max_backlog: Long,
    }
}

record! {
    /// How far the holder of a lease has got. The ids are packed.
    pub struct FeedProgress {
        pub reached: Long,
        pub expected: Long,
        pub reports: Word,
        /// See [`FeedOrder`](crate::FeedOrder).
        pub fetched_in: Word,
        pub connection: Word,
        /// Seconds by which the clock of the backend's ids is ahead of the store's, in two's complement.
        pub clock_lead: Word,
    }
}

record! {
    /// Both arrays are in the order of [`Limit`](crate::Limit).
    pub struct Group {
        pub name: Name,
        /// How many channel records and elements of `new_groups` link here.
        pub members: Word,
        /// A bit for each limit that an operator has set, and that keeps the record without members.
        pub lasting_limits: Word,
        /// Bytes of its channels' held entries, in memory or in files.
        pub held: Long,
        pub usage: [Long; 5],
        pub limits: [Long; 5],
    }
}
