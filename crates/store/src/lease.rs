//! Leases: which one worker feeds a channel from its backend.

use crate::layout::Channel;
use crate::{Key, Refusal, WatchId, Worker};

/// The exclusive right to feed a channel. It keeps the channel's record, and lasts until it is
/// [released](Worker::release) or its worker dies. Watchers then see the channel orphaned.
#[derive(Debug)]
#[must_use = "a lease lasts until it is released"]
pub struct Lease(WatchId);

#[derive(Debug)]
pub enum Claim {
    Granted(Lease),
    /// A worker has it already, perhaps this one.
    Taken {
        ready: bool,
    },
}

impl Worker {
    pub fn lease(&self, key: Key<'_>, now: u32) -> Result<Claim, Refusal> {
        let place = self.store.place(key);
        self.reclaiming(false, now, || {
            let txn = self.lock(place.shard);
            let channel = txn.or_insert(txn.find(&place, now), &place, now)?;
            if channel.is(Channel::LEASED) {
                return Ok(Claim::Taken {
                    ready: channel.is(Channel::READY),
                });
            }
            let watch = txn.new_watch(channel)?;
            watch.is_lease.init(1);
            txn.flag(channel, Channel::LEASED, true);
            txn.commit();
            Ok(Claim::Granted(Lease(txn.watch_id(watch))))
        })
    }

    /// Says whether the channel's log has caught up with the backend.
    pub fn set_ready(&self, lease: &Lease, ready: bool) {
        let txn = self.lock(lease.0.shard.into());
        txn.flag(txn.watch(lease.0).1, Channel::READY, ready);
        txn.commit();
    }

    pub fn release(&self, lease: Lease, now: u32) {
        self.unwatch(lease.0, now);
    }
}
