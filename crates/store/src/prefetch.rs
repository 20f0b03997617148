//! Loading channels into the processor's cache, ahead of publishes to them.
//!
//! A publish follows links from a bucket to a channel and on to its messages, and with many channels
//! each step misses the cache. Here each step is taken for several channels in a row, so that their
//! misses overlap. No lock is taken, so what is read may be nonsense, which only makes a prefetch useless.

use smallvec::SmallVec;

use crate::layout::{Channel, Entry};
use crate::memory::Zone;
use crate::{KeyHash, Worker};

/// How many channels are best loaded together.
pub const PREFETCH: usize = 16;
/// A small message with its body. The oldest one's block is freed, and soon takes a new message.
const ENTRY: usize = 192;
/// A channel with a short name, and the bytes after it that `memcmp` reads too.
const CHANNEL: usize = size_of::<Channel>() + 48;

impl Worker {
    /// Loads the channels that are to be published to next. It changes nothing.
    pub fn prefetch(&self, hashes: impl Iterator<Item = KeyHash>) {
        let zone = self.store.zone;
        let buckets: SmallVec<_, PREFETCH> = hashes.map(|it| self.store.place(it).1).collect();
        buckets.iter().for_each(|bucket| bucket.prefetch());
        for bucket in &buckets {
            zone.prefetch(bucket.first(), CHANNEL);
        }
        let channels = || buckets.iter().filter_map(|it| it.guess::<Channel>(zone));
        for channel in channels() {
            zone.prefetch(channel.last.address(), size_of::<Entry>());
            zone.prefetch(channel.first_buffered.address(), ENTRY);
        }
        channels().for_each(|channel| prefetch_neighbours(zone, channel));
    }
}

#[inline]
fn prefetch_neighbours(zone: Zone, channel: &Channel) {
    if let Some(oldest) = zone.peek::<Entry>(channel.first_buffered.address()) {
        zone.prefetch(oldest.next.address(), size_of::<Entry>());
    }
    if let Some(last) = zone.peek::<Entry>(channel.last.address()) {
        zone.prefetch(last.skip.address(), size_of::<Entry>());
    }
}
