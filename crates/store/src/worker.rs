//! A process's place in the store, and the transactions that it makes there.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Release, SeqCst};

use crate::layout::{Lane, Shard};
use crate::marks::Round;
use crate::memory::{Exhausted, Guard, Locked};
use crate::table::Place;
use crate::{Counter, Spool, Store};

/// One process's handle on the store.
///
/// What it holds there is released by the other workers once it is dropped or the process has ended,
/// however it ends.
pub struct Worker {
    pub(crate) store: Store,
    pub(crate) slot: usize,
    pub(crate) spool: Rc<Spool>,
    pub(crate) ring: Box<dyn Fn(usize)>,
    /// Slots to wake as soon as no lock is held.
    pub(crate) to_ring: RefCell<Vec<usize>>,
    pub(crate) round: Cell<Round>,
    _life: Guard,
}

impl Worker {
    /// Takes a slot; `None` if all are taken.
    ///
    /// `ring` has to make the worker in the given slot, which may be this one, call
    /// [`take_marks`](Self::take_marks) soon. It must not call the store itself.
    pub fn new(store: Store, spool: Rc<Spool>, ring: impl Fn(usize) + 'static) -> Option<Self> {
        let (index, life) = store.slots.iter().enumerate().find_map(|(index, slot)| {
            let life = slot.life.try_lock()?;
            (slot.taken.get() == 0).then_some((index, life))
        })?;
        store.header.slots_used.fetch_max(index as u32 + 1, Release);
        store.slots[index].marked_shards.store(0, SeqCst);
        store.slots[index].taken.init(1);
        Some(Self {
            store,
            slot: index,
            spool,
            ring: Box::new(ring),
            to_ring: RefCell::default(),
            round: Cell::default(),
            _life: life,
        })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Differs from that of every other live worker.
    pub fn slot(&self) -> usize {
        self.slot
    }

    #[inline]
    pub(crate) fn lock(&self, index: usize) -> Txn<'_> {
        let shard = &self.store.shards[index];
        let arena = Locked::new(self.store.zone, self.store.pages, &shard.arena);
        if arena.inherited() {
            arena.repair(false);
            // The ledger's fate is read from this shard's commits, so settle it before making more.
            drop(self.lock_ledger());
        }
        Txn {
            worker: self,
            index,
            shard,
            ledger: OnceCell::new(),
            arena,
            _alerts: Alerts(self),
        }
    }

    pub(crate) fn lock_ledger(&self) -> Locked {
        let ledger = Locked::new(self.store.zone, self.store.pages, self.store.ledger);
        let sponsor = &self.store.header.ledger_sponsor;
        if ledger.inherited() {
            let (shard, commits) = (sponsor.get() as u8, sponsor.get() >> 8);
            let shard = usize::from(shard)
                .checked_sub(1)
                .map(|index| &self.store.shards[index]);
            ledger.repair(shard.is_some_and(|shard| shard.arena.commits() > commits));
        }
        sponsor.init(0);
        ledger
    }
}

/// A locked shard, and the ledger too from the first time that it is needed. Both commit as one:
/// the ledger's changes stand exactly if the shard's do.
pub(crate) struct Txn<'a> {
    pub worker: &'a Worker,
    pub index: usize,
    pub shard: &'static Shard,
    // The last three are dropped in this order.
    ledger: OnceCell<Locked>,
    arena: Locked,
    _alerts: Alerts<'a>,
}

impl Txn<'_> {
    pub fn ledger(&self) -> &Locked {
        self.ledger.get_or_init(|| {
            let ledger = self.worker.lock_ledger();
            self.sponsor();
            ledger
        })
    }

    fn sponsor(&self) {
        let sponsor = self.shard.arena.commits() << 8 | (self.index as u64 + 1);
        self.worker.store.header.ledger_sponsor.init(sponsor);
    }

    #[inline]
    pub fn commit(&self) {
        self.arena.commit();
        if let Some(ledger) = self.ledger.get() {
            ledger.commit();
            self.sponsor();
        }
    }

    /// Fails if `allocate` takes a page of the store's reserve, unless it is for the module's own channels.
    #[inline]
    pub fn outside_reserve<T>(
        &self,
        place: &Place<'_>,
        allocate: impl FnOnce() -> Result<T, Exhausted>,
    ) -> Result<T, Exhausted> {
        let before = self.shard.arena.size();
        let record = allocate()?;
        if self.shard.arena.size() > before && !place.is_internal() {
            self.worker.store.spare_bytes().ok_or(Exhausted)?;
        }
        Ok(record)
    }

    pub fn lane(&self, slot: usize) -> &'static Lane {
        self.worker.store.lane(self.index, slot)
    }
}

impl Deref for Txn<'_> {
    type Target = Locked;

    #[inline]
    fn deref(&self) -> &Locked {
        &self.arena
    }
}

/// When dropped, wakes the workers that a transaction has given something to do.
struct Alerts<'a>(&'a Worker);

impl Drop for Alerts<'_> {
    #[inline]
    fn drop(&mut self) {
        let worker = self.0;
        while let Some(slot) = worker.to_ring.borrow_mut().pop() {
            if slot != worker.slot {
                worker.count(Counter::Alerts, 1);
            }
            (worker.ring)(slot);
        }
    }
}
