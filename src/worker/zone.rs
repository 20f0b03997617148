//! What the master sets up for its workers: the store in a shared memory zone, and what a reload
//! hands on with it.

use std::cell::{Cell, OnceCell};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use nchan_handover::{Joined, Replica};
use nchan_store::{Spool, Store, Worker};
use nchan_users::Limiter;

use super::directory::{self, Before, Storage};
use super::handover;
use crate::nginx::conf::{Conf, Error};
use crate::nginx::log::Level;
use crate::nginx::zone::{Counters, Zone};
use crate::nginx::{now, wake};

/// What a configuration asks for.
pub struct Layout {
    pub size: u64,
    /// Where large messages go.
    pub temp_path: PathBuf,
    /// For each backend, how many counters it needs in each worker.
    pub counters: Vec<usize>,
    pub storage: Option<directory::Settings>,
    pub has_publish_rates: bool,
}

pub struct Shared {
    /// All generations of workers share it, and its files, for as long as the zone is kept.
    pub store: Store,
    pub spool: Rc<Spool>,
    /// Ties the store to those of other generations. It is set once the configuration is in force.
    replica: Rc<OnceCell<Replica>>,
    /// For each backend that has asked for any. Each generation has its own.
    pub counters: Vec<Option<Rc<Counters>>>,
    pub storage: Option<Storage>,
    /// For `nchan_publish_rate`, if any block has that.
    pub limiter: Option<Rc<Limiter<Counters>>>,
    /// The store's generation when this configuration came into force.
    generation: Cell<u32>,
}

impl Shared {
    #[inline]
    pub fn replica(&self) -> Option<&Replica> {
        self.replica.get()
    }

    /// That of the storage directory.
    pub(super) fn fingerprint(&self) -> Option<u32> {
        (self.storage.as_ref()).map(|it| it.directory.fingerprint())
    }

    /// Whether there is storage, and a worker of any generation that does not write to it.
    pub fn has_workers_with_other_storage(&self) -> bool {
        let both = handover::journal().zip(self.fingerprint());
        both.is_some_and(|(journal, it)| journal.has_workers_without(it).unwrap_or(true))
    }

    /// A handle on the store for the master. The workers free its id once it is dropped.
    fn master_handle(&self) -> Option<Worker> {
        Worker::new(self.store, self.spool.clone(), wake::wake)
    }

    /// Whether a later configuration's workers use the same store.
    pub fn has_successors(&self) -> bool {
        self.store.generation() != self.generation.get()
    }
}

pub fn add(conf: &mut Conf<'_>, layout: Layout) -> Result<(), Error> {
    let size = usize::try_from(layout.size).or(Err("nchan_shared_memory_size is too large"))?;
    let size = nchan_store::zone_size(size);
    conf.add_zone(c"nchan", size, move |zone, old| share(zone, &layout, old))
}

fn share(zone: &Zone<'_>, layout: &Layout, old: Option<&Shared>) -> io::Result<Shared> {
    wake::create(zone.workers())?;
    if !zone.is_config_test() {
        handover::prepare(zone)?;
    }
    let (store, spool) = match old {
        Some(old) if old.store.is_compatible() => {
            warn_if_unusable(zone, old.spool.restore(), &old.spool);
            (old.store, old.spool.clone())
        }
        Some(_) => {
            let advice = "another version of the module made it; restart nginx";
            return Err(io::Error::other(advice));
        }
        None => new_store(zone, &layout.temp_path)?,
    };
    if let Some(user) = zone.worker_user() {
        spool.give_to(user)?;
    }
    let before = match (old, handover::journal()) {
        (Some(old), _) => Before::KeptStore(old.storage.as_ref()),
        (None, Some(journal)) if journal.has_replicas()? => Before::OtherStore,
        (None, _) => Before::Nothing,
    };
    let storage = layout.storage.as_ref().filter(|_| !zone.is_config_test());
    let storage = storage.map(|it| Storage::open(zone, it, (store, &spool), before));
    let storage = storage.transpose()?;
    let counters = layout.counters.iter().map(|&count| {
        let new = || Counters::new(count * zone.workers()).map(Rc::new);
        (count > 0).then(new).transpose()
    });
    let limiter = match old.and_then(|old| old.limiter.clone()) {
        None if layout.has_publish_rates => {
            let cells = Counters::new(Limiter::<Counters>::CELLS)?;
            Some(Rc::new(Limiter::new(cells)))
        }
        kept => kept,
    };
    Ok(Shared {
        store,
        spool,
        replica: old.map(|old| old.replica.clone()).unwrap_or_default(),
        counters: counters.collect::<io::Result<_>>()?,
        storage,
        limiter,
        generation: Cell::new(0),
    })
}

fn new_store(zone: &Zone<'_>, temp_path: &Path) -> io::Result<(Store, Rc<Spool>)> {
    let random = || getrandom::u64().map_err(io::Error::other);
    let mut spool = Spool::new(temp_path, random()?).of_server(zone.configuration_file());
    if !zone.is_config_test() {
        warn_if_unusable(zone, spool.create(), &spool);
        spool.outwait_unknown_store();
    }
    // nginx's allocator could not be repaired after a worker's death, so the store has its own.
    let (pages, key) = (zone.take_pages()?, [random()?, random()?]);
    #[allow(unsafe_code, reason = "the store and nginx know nothing of each other")]
    // SAFETY: nothing else has the pages. They are unmapped only when no configuration has the zone
    // any more, and the store is reached only through a configuration.
    let store = unsafe { Store::format(pages.cast(), pages.len(), key) };
    store.continue_ids(&spool, now());
    Ok((store, Rc::new(spool)))
}

fn warn_if_unusable(zone: &Zone<'_>, result: io::Result<()>, spool: &Spool) {
    if let Err(error) = result {
        let path = spool.path().display();
        zone.log(
            Level::Warn,
            format_args!("large messages will fail: {path}: {error}"),
        );
    }
}

pub fn begin_generation(old: Option<&Shared>, new: Option<&Shared>) {
    let is_kept = (old.zip(new)).is_some_and(|(old, new)| Rc::ptr_eq(&old.spool, &new.spool));
    if !is_kept {
        if let Some(new) = new {
            take_over(old, new);
        }
        // Some subscribers of the old workers may hear nothing more: all of them if there is no new
        // store, and otherwise those of a Redis backup. So those workers must not drain.
        if let Some(old) = old {
            old.store.retire();
        }
    }
    if let Some(old) = old
        && let Some(storage) = &old.storage
        && old.fingerprint() != new.and_then(Shared::fingerprint)
    {
        storage.mark_for_repair();
    }
    if let Some(new) = new {
        if let Some(storage) = &new.storage {
            storage.fill(new.store, &new.spool);
        }
        new.generation.set(new.store.next_generation());
    }
}

/// Fills a new store from this master's old one, or from those of the old binary.
fn take_over(old: Option<&Shared>, new: &Shared) {
    let old_handle = old.and_then(Shared::master_handle);
    let previous = old.and_then(Shared::replica).zip(old_handle.as_ref());
    let joined = (new.master_handle()).and_then(|handle| handover::join(&handle, previous));
    let is_filled = matches!(joined, Some((_, Joined::Loaded { .. })));
    if let Some((replica, _)) = joined {
        new.replica.get_or_init(|| replica);
    }
    if !is_filled && let Some(storage) = &new.storage {
        storage.load_after_all(new.store, &new.spool);
    }
}
