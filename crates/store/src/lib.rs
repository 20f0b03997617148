//! Channels as logs in a block of shared memory, which any process may change and which outlives
//! the death of any process at any instruction.
//!
//! One process formats the block as a [`Store`] and forks. Each child becomes a [`Worker`], through
//! which it publishes, and watches channels on behalf of its subscribers. The store has no clock and
//! no event loop: callers pass `now`, are told through a callback whom to wake, and call
//! [`Worker::tick`] a few times a second.
//!
//! A message is *buffered* while new subscribers can get it. Trimming, expiry and DELETE only hide
//! it; it is then *held* until every watching worker has passed it, or until it is evicted from
//! under a subscriber that has fallen too far behind.
//!
//! `memory` has the locks, journals and heaps; `layout` the records; `worker` the transaction, `Txn`.
//! Most other modules add one operation to `Txn` and `Worker`. A method of `Txn` whose comment ends
//! in "Commits" makes all changes so far permanent, so call it only where the store is consistent.

mod channel;
mod compact;
mod content;
mod counters;
mod cursor;
mod export;
mod gap;
mod group;
mod history;
mod idempotency;
mod ids;
mod key;
mod layout;
mod lease;
mod log;
mod marks;
mod memory;
mod meters;
mod prefetch;
mod publish;
mod reclaim;
mod record;
mod refusal;
mod restore;
mod run;
mod signal;
mod spool;
mod stats;
mod store;
mod summary;
mod table;
mod upkeep;
mod usage;
mod watch;
mod worker;

#[cfg(test)]
extern crate self as nchan_store;
#[cfg(test)]
mod tests;

pub use channel::LASTING;
pub use counters::{
    Counter, Departure, Gauge, Histogram, PusherSource, Refused, Resource, Webhook,
};
pub use cursor::{Backlog, Cursor, End, FeedOrder, Start, Tail};
pub use export::Export;
pub use group::Scan;
pub use idempotency::{KeySource, KeySummary};
pub use key::{Key, Numbering, OwnedKey, space};
pub use lease::{Claim, FeedState, Lease};
pub use memory::prefetch_line;
pub use meters::{UpstreamMeter, time_of};
pub use prefetch::PREFETCH;
pub use publish::{MAX_MESSAGE, Publication, Retention};
pub use record::Recorder;
pub use refusal::Refusal;
pub use restore::Restore;
pub use run::{Head, Item, ReadLimit, Run};
pub use spool::Spool;
pub use stats::Totals;
pub use store::{MAX_SIZE, MIN_SIZE, Store, zone_size};
pub use summary::{Bookmark, ChannelSummary, MessageSummary};
pub use table::KeyHash;
pub use usage::Limit;
pub use watch::{Admission, Joined, WatchId};
pub use worker::Worker;
