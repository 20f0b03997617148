//! Loading channels into the processor's cache, ahead of publishes to them.
//!
//! A publish follows links from a bucket to a channel and on to its messages, and with many channels
//! each step misses the cache. Here each step begins some publishes before the next needs its result.
//! No lock is taken, so what is read may be nonsense, which only makes a prefetch useless.

use crate::layout::{Channel, Entry};
use crate::memory::Zone;
use crate::table::Bucket;
use crate::{KeyHash, Worker};

/// The publishes between one step and the next.
const STRIDE: usize = 2;
/// How many publishes ahead a channel is to be named.
pub const PREFETCH: usize = 4 * STRIDE;
/// A small message with its body. The oldest one's block is freed, and soon takes a new message.
const ENTRY: usize = 192;
/// A channel with a short name.
const CHANNEL: usize = size_of::<Channel>() + 16;

/// The channels that are to be published to next.
#[derive(Default)]
pub struct Prefetcher {
    latest: [Option<Bucket>; PREFETCH],
    named: usize,
}

impl Prefetcher {
    /// Begins on this channel, and takes the next step for those before it. It changes nothing.
    #[inline]
    pub fn name(&mut self, worker: &Worker, hash: KeyHash) {
        let (zone, bucket) = (worker.store.zone, worker.store.place(hash).1);
        bucket.prefetch();
        self.named += 1;
        self.latest[self.named % PREFETCH] = Some(bucket);
        let back = |steps: usize| self.latest[(self.named + PREFETCH - steps * STRIDE) % PREFETCH];
        if let Some(bucket) = back(1) {
            zone.prefetch(bucket.first(), CHANNEL);
        }
        if let Some(channel) = back(2).and_then(|it| it.guess::<Channel>(zone)) {
            zone.prefetch(channel.last.address(), size_of::<Entry>());
            zone.prefetch(channel.first_buffered.address(), ENTRY);
        }
        if let Some(channel) = back(3).and_then(|it| it.guess(zone)) {
            prefetch_neighbours(zone, channel);
        }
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
