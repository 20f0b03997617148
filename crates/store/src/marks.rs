//! Marks: how a worker learns which of its watched channels have changed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::layout::{Channel, Watch};
use crate::worker::Txn;
use crate::{Tail, Worker};

/// The most marks that one call of [`Worker::take_marks`] takes.
const TAKE_AT_ONCE: usize = 2048;

/// Taking all the marks that there were at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Round {
    watermark: u64,
    /// A bit for each shard that is still to be done.
    pub shards: u64,
}

impl Txn<'_> {
    /// Tells each watching worker to look at the channel. Commits.
    pub fn mark_watchers(&self, channel: &Channel) {
        for watch in self
            .watches(channel)
            .filter(|watch| watch.mark.get() == 0 && !watch.lease.is_set())
        {
            let slot = watch.slot.get() as usize;
            // With a bit already set, the worker is due to look anyway.
            if self.worker.store.slots[slot]
                .marked_shards
                .fetch_or(1 << self.index, SeqCst)
                == 0
            {
                self.worker.to_ring.borrow_mut().push(slot);
            }
            let lane = self.lane(slot);
            self.set(&watch.mark, lane.filling.get() + 1);
            lane.marked[lane.filling.get() as usize].push(self, watch, |watch| &watch.in_marked);
            self.commit();
        }
    }

    pub fn unmark(&self, watch: &Watch) {
        if let Some(list) = watch.mark.get().checked_sub(1) {
            self.set(&watch.mark, 0);
            let marked = &self.lane(watch.slot.get() as usize).marked[list as usize];
            marked.remove(self, watch, |watch| &watch.in_marked);
        }
    }

    /// Takes the marks that were there when this worker began on the shard, until `budget` is
    /// spent. Returns whether it got to their end.
    fn take_marks(&self, budget: &mut usize, changed: &mut impl FnMut(u32, Tail)) -> bool {
        let lane = self.lane(self.worker.slot);
        let taking = || lane.filling.get() ^ 1;
        if lane.marked[taking() as usize].is_empty() {
            // Either list may be the one to fill, so this has nothing to agree with.
            lane.filling.init(taking());
        }
        while let Some(watch) = lane.marked[taking() as usize].first(self) {
            if *budget == 0 {
                return false;
            }
            *budget -= 1;
            self.unmark(watch);
            self.commit();
            changed(watch.token.get(), self.watched(watch).tail());
        }
        true
    }
}

impl Worker {
    /// Calls `changed` with the token of each watch whose channel has changed. It must not call the store.
    ///
    /// Returns a stamp up to which every message has now been reported. When there are too many
    /// marks for one call, it returns `None`, and rings this worker to come for the rest.
    pub fn take_marks(&self, mut changed: impl FnMut(u32, Tail)) -> Option<u64> {
        let mut round = self.round.get();
        let is_resumed = round.shards != 0;
        if !is_resumed {
            round.watermark = self.store.watermark();
            let marked = &self.store.slots[self.slot].marked_shards;
            if marked.load(SeqCst) != 0 {
                round.shards = marked.swap(0, SeqCst);
            }
        }
        let mut budget = TAKE_AT_ONCE;
        while round.shards != 0
            && self
                .lock(round.shards.trailing_zeros() as usize)
                .take_marks(&mut budget, &mut changed)
        {
            round.shards &= round.shards - 1;
        }
        self.round.set(round);
        // The ring for newer marks may have been spent on this call.
        if round.shards != 0 || (is_resumed && self.has_marks()) {
            (self.ring)(self.slot);
        }
        (round.shards == 0).then_some(round.watermark)
    }

    /// Marks can wait without a ring, if a publisher died between the two.
    pub fn has_marks(&self) -> bool {
        self.round.get().shards != 0 || self.store.slots[self.slot].marked_shards.load(Relaxed) != 0
    }
}
