//! Totals over all workers. Each worker writes only its own slot, so counting takes no lock.

use nchan_protocol::transport::Transport;

use crate::{Departure, Refused, Store, Worker};

/// Counts up for as long as the store lives.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    Published,
    PublishedBytes,
    Delivered,
    DeliveredBytes,
    /// Times that one worker woke another.
    Alerts,
    Refused(Refused),
    Departed(Departure),
}

impl Counter {
    /// Those with a reason come after the others.
    const REFUSALS: usize = 5;
    const DEPARTURES: usize = Self::REFUSALS + Refused::ALL.len();
    pub(crate) const COUNT: usize = Self::DEPARTURES + Departure::ALL.len();

    #[inline]
    fn index(self) -> usize {
        match self {
            Self::Published => 0,
            Self::PublishedBytes => 1,
            Self::Delivered => 2,
            Self::DeliveredBytes => 3,
            Self::Alerts => 4,
            Self::Refused(reason) => Self::REFUSALS + reason as usize,
            Self::Departed(reason) => Self::DEPARTURES + reason as usize,
        }
    }
}

/// Counts what a worker has now. Its death takes its share off.
#[derive(Clone, Copy, Debug)]
pub enum Gauge {
    Subscribers(Transport),
}

impl Gauge {
    pub(crate) const COUNT: usize = Transport::ALL.len();

    fn index(self) -> usize {
        let Self::Subscribers(transport) = self;
        transport as usize
    }
}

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
            memory: self.zone.len() as u64 - self.free_bytes(),
        }
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        let taken = self.ledger.size()
            + self
                .shards
                .iter()
                .map(|shard| shard.arena.size())
                .sum::<u64>();
        (self.pages.capacity() as u64).saturating_sub(taken)
    }

    /// Free bytes beyond the reserve, or `None` if that has been broken into. The reserve lets
    /// subscribers of existing channels come back, and poll again, when publishers have filled the rest.
    pub(crate) fn spare_bytes(&self) -> Option<u64> {
        self.free_bytes().checked_sub(self.zone.len() as u64 / 64)
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.used_slots()
            .iter()
            .map(|slot| slot.counters[counter.index()].get())
            .sum()
    }

    /// Of all transports.
    pub fn subscribers(&self) -> u64 {
        let of = |transport| self.gauge(Gauge::Subscribers(transport));
        Transport::ALL.into_iter().map(of).sum()
    }

    pub fn gauge(&self, gauge: Gauge) -> u64 {
        self.used_slots()
            .iter()
            .map(|slot| slot.gauges[gauge.index()].get())
            .sum()
    }
}

impl Worker {
    #[inline]
    pub fn count(&self, counter: Counter, more: u64) {
        let field = &self.store.slots[self.slot].counters[counter.index()];
        field.init(field.get() + more);
    }

    #[inline]
    pub fn adjust(&self, gauge: Gauge, change: i64) {
        let field = &self.store.slots[self.slot].gauges[gauge.index()];
        field.init(field.get().saturating_add_signed(change));
    }
}
