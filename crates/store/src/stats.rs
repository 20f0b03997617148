//! Totals over all workers. Each worker writes only its own record, so counting takes no lock.

use nchan_protocol::transport::Transport;

use crate::{Counter, Gauge, Store, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Totals {
    pub channels: u64,
    /// Buffered ones.
    pub messages: u64,
    /// Bytes of the zone that are not free.
    pub memory: u64,
}

impl Store {
    pub fn totals(&self) -> Totals {
        Totals {
            channels: self.shards.iter().map(|shard| shard.channels.get()).sum(),
            messages: self.shards.iter().map(|shard| shard.messages.get()).sum(),
            memory: (self.size as u64).saturating_sub(self.free_bytes()),
        }
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        let taken = self.groups.size()
            + self
                .shards
                .iter()
                .map(|shard| shard.arena.size())
                .sum::<u64>();
        (self.pages.capacity() as u64).saturating_sub(taken)
    }

    /// The bytes that let subscribers of existing channels come back, and poll again, when publishers
    /// have filled the rest.
    pub(crate) fn reserve(&self) -> u64 {
        self.size as u64 / 64
    }

    /// Free bytes beyond the reserve, or `None` if that has been broken into.
    pub(crate) fn spare_bytes(&self) -> Option<u64> {
        self.free_bytes().checked_sub(self.reserve())
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.used_workers()
            .iter()
            .map(|worker| worker.counters[counter.index()].get())
            .sum()
    }

    /// Of all transports.
    pub fn subscribers(&self) -> u64 {
        let of = |transport| self.gauge(Gauge::Subscribers(transport));
        Transport::ALL.into_iter().map(of).sum()
    }

    pub fn gauge(&self, gauge: Gauge) -> u64 {
        self.used_workers()
            .iter()
            .map(|worker| worker.gauges[gauge.index()].get())
            .sum()
    }
}

impl Worker {
    #[inline]
    pub fn count(&self, counter: Counter, more: u64) {
        let field = &self.store.workers[self.id].counters[counter.index()];
        field.init(field.get() + more);
    }

    #[inline]
    pub fn adjust(&self, gauge: Gauge, change: i64) {
        let field = &self.store.workers[self.id].gauges[gauge.index()];
        field.init(field.get().saturating_add_signed(change));
    }
}
