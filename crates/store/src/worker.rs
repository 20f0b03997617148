//! A process's handle on the store, and the transactions that it makes there.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use crate::layout::{Shard, WorkerLists};
use crate::memory::{Exhausted, Guard, Locked};
use crate::table::Lookup;
use crate::{Counter, Recorder, Spool, Store};

/// How far a worker has come in taking the marks that there were at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Round {
    pub watermark: u64,
    /// A bit for each shard that is still to be done.
    pub shards: u64,
}

/// One process's handle on the store.
///
/// What it holds there is released by the other workers once it is dropped or the process has ended,
/// however it ends.
pub struct Worker {
    pub(crate) store: Store,
    pub(crate) id: usize,
    pub(crate) spool: Rc<Spool>,
    pub(crate) wake: Box<dyn Fn(usize)>,
    /// The workers to wake as soon as no lock is held.
    pub(crate) to_wake: RefCell<Vec<usize>>,
    pub(crate) round: Cell<Round>,
    pub(crate) recorders: RefCell<Vec<Rc<dyn Recorder>>>,
    _life: Guard,
}

impl Worker {
    /// Takes a free worker id; `None` if there is none.
    ///
    /// `wake` has to make the worker with the given id, which may be this one, call
    /// [`take_marks`](Self::take_marks) soon. It must not call the store itself.
    pub fn new(store: Store, spool: Rc<Spool>, wake: impl Fn(usize) + 'static) -> Option<Self> {
        let take = |is_taken: bool| {
            let mut records = store.used_workers().iter().enumerate();
            records.find_map(|(index, record)| {
                let life = record.life.try_lock()?;
                ((record.taken.get() != 0) == is_taken).then_some((index, life))
            })
        };
        let (index, life) = loop {
            if let Some(free) = take(false) {
                break free;
            }
            if store.add_worker().is_none() {
                // A worker that has died since the last tick.
                break take(true)?;
            }
        };
        let worker = Self {
            store,
            id: index,
            spool,
            wake: Box::new(wake),
            to_wake: RefCell::default(),
            round: Cell::default(),
            recorders: RefCell::default(),
            _life: life,
        };
        if store.workers[index].taken.get() != 0 {
            worker.release_worker(index, store.second(0), &mut { usize::MAX });
        }
        store.workers[index].marked_shards.store(0, SeqCst);
        store.workers[index].taken.init(1);
        Some(worker)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Differs from that of every other live worker.
    pub fn id(&self) -> usize {
        self.id
    }

    #[inline]
    pub(crate) fn lock(&self, index: usize) -> Txn<'_> {
        let shard = &self.store.shards[index];
        let arena = Locked::new(self.store.zone, self.store.pages, &shard.arena);
        if arena.inherited() {
            arena.repair(false);
            // Whether the dead worker's change to the groups stands is read from this shard's count
            // of commits. So repair the groups before that count moves.
            drop(self.store.lock_groups());
        }
        Txn {
            worker: self,
            index,
            shard,
            groups: OnceCell::new(),
            arena,
            _wakeups: Wakeups(self),
        }
    }
}

/// A locked shard, and the groups too from the first time that they are needed. Both commit as one:
/// the groups' changes stand exactly if the shard's do.
pub(crate) struct Txn<'a> {
    pub worker: &'a Worker,
    pub index: usize,
    pub shard: &'static Shard,
    // The last three are dropped in this order.
    groups: OnceCell<Locked>,
    arena: Locked,
    _wakeups: Wakeups<'a>,
}

impl Txn<'_> {
    pub fn groups(&self) -> &Locked {
        self.groups.get_or_init(|| {
            let groups = self.worker.store.lock_groups();
            self.tie_groups();
            groups
        })
    }

    fn tie_groups(&self) {
        let transaction = self.shard.arena.commits() << 8 | (self.index as u64 + 1);
        self.worker
            .store
            .header
            .groups_transaction
            .init(transaction);
    }

    #[inline]
    pub fn commit(&self) {
        self.arena.commit();
        if let Some(groups) = self.groups.get() {
            groups.commit();
            self.tie_groups();
        }
    }

    /// Fails if `allocate` takes a page of the store's reserve beyond the lookup's allowance, unless it
    /// is for the module's own channels.
    #[inline]
    pub fn outside_reserve<T>(
        &self,
        lookup: &Lookup<'_>,
        allocate: impl FnOnce() -> Result<T, Exhausted>,
    ) -> Result<T, Exhausted> {
        let before = self.shard.arena.size();
        let record = allocate()?;
        if self.shard.arena.size() > before && !lookup.is_internal() {
            let store = &self.worker.store;
            (store.free_bytes() + lookup.allowance)
                .checked_sub(store.reserve())
                .ok_or(Exhausted)?;
        }
        Ok(record)
    }

    pub fn lists_of(&self, id: usize) -> &'static WorkerLists {
        self.worker.store.lists_of(self.index, id)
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
struct Wakeups<'a>(&'a Worker);

impl Drop for Wakeups<'_> {
    #[inline]
    fn drop(&mut self) {
        let worker = self.0;
        while let Some(id) = worker.to_wake.borrow_mut().pop() {
            if id != worker.id {
                worker.count(Counter::Alerts, 1);
            }
            (worker.wake)(id);
        }
    }
}
