//! The shared memory zone that the store lives in, and what a reload hands on with it.

use std::cell::Cell;
use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use nchan_store::{Spool, Store};
use nginx_sys::*;

use super::conf::{Conf, Error};
use super::log::{Level, log_to};
use super::{ERROR, OK, bell, list_entries, module, ngx_str};
use crate::config::Main;

/// What the master makes once and all generations of workers share.
#[derive(Clone)]
pub struct Shared {
    pub store: Store,
    pub spool: Rc<Spool>,
    /// The store's generation when this configuration came into force.
    pub generation: Cell<u32>,
}

/// Counters, at first zero, that the workers started from now on share. A reload makes new ones.
pub struct Counters(&'static [AtomicU64]);

impl Counters {
    pub fn new(count: usize) -> io::Result<Self> {
        let (access, flags) = (
            libc::PROT_READ | libc::PROT_WRITE,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
        );
        // SAFETY: a new mapping is aligned and zeroed, and is lent out only for as long as `self` lives.
        unsafe {
            match libc::mmap(
                ptr::null_mut(),
                count * size_of::<AtomicU64>(),
                access,
                flags,
                -1,
                0,
            ) {
                libc::MAP_FAILED => Err(io::Error::last_os_error()),
                start => Ok(Self(std::slice::from_raw_parts(start.cast(), count))),
            }
        }
    }
}

impl std::ops::Deref for Counters {
    type Target = [AtomicU64];

    fn deref(&self) -> &[AtomicU64] {
        self.0
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: it is the mapping made above, and nothing borrows it any more.
        unsafe { libc::munmap(self.0.as_ptr().cast_mut().cast(), size_of_val(self.0)) };
    }
}

impl Conf<'_> {
    /// nginx keeps the zone across a reload unless its size changes. It fills in `Main::shared`.
    pub fn add_zone(&mut self, size: usize) -> Result<(), Error> {
        let main = ptr::from_mut(self.main());
        let mut name = ngx_str(c"nchan".to_bytes());
        // SAFETY: the name is static, and nginx returns null or the zone.
        let zone = unsafe {
            ngx_shared_memory_add(self.0, &mut name, size, module::address().cast()).as_mut()
        };
        let zone = zone.ok_or("cannot add the shared memory zone \"nchan\"")?;
        zone.init = Some(init);
        zone.data = main.cast();
        // SAFETY: the core module's configuration exists from the start.
        self.main().core = unsafe { (*(*self.0.cycle).conf_ctx.add(ngx_core_module.index)).cast() };
        Ok(())
    }
}

/// nginx's top-level settings, which are complete only once all of the file has been read.
pub type Core = *const ngx_core_conf_t;

unsafe extern "C" fn init(zone: *mut ngx_shm_zone_t, previous: *mut c_void) -> ngx_int_t {
    // SAFETY: both are the module's main configuration; the previous cycle is still there.
    unsafe {
        let (main, log) = (&mut *(*zone).data.cast::<Main>(), (*zone).shm.log);
        let inherited = previous
            .cast::<Main>()
            .as_ref()
            .and_then(|previous| previous.shared.clone());
        match share(&*zone, main, inherited) {
            Ok(shared) => main.shared = Some(shared),
            Err(error) => {
                log_to(
                    log,
                    Level::Alert,
                    format_args!("cannot set up shared memory: {error}"),
                );
                return ERROR;
            }
        }
    }
    OK
}

/// # Safety
///
/// nginx has just mapped the zone, or else passes it on with what is `inherited`.
unsafe fn share(
    zone: &ngx_shm_zone_t,
    main: &Main,
    inherited: Option<Shared>,
) -> io::Result<Shared> {
    // SAFETY: the settings belong to the cycle being set up; the rest are plain reads.
    let (core, is_only_a_test, is_root) =
        unsafe { (&*main.core, ngx_test_config != 0, libc::geteuid() == 0) };
    bell::create(core.worker_processes as usize)?;
    main.share(core.worker_processes as usize)?;
    let shared = match inherited {
        Some(shared) if shared.store.is_compatible() => shared,
        Some(_) => {
            return Err(io::Error::other(
                "another version of the module made it; restart nginx",
            ));
        }
        None => {
            let random = || getrandom::u64().map_err(io::Error::other);
            let mut spool = Spool::new(
                main.temp_path.as_deref().ok_or(io::ErrorKind::NotFound)?,
                random()?,
            );
            if !is_only_a_test && let Err(error) = spool.create() {
                let path = spool.path().display();
                // SAFETY: it is the cycle's log.
                unsafe {
                    log_to(
                        zone.shm.log,
                        Level::Warn,
                        format_args!("large messages will fail: {path}: {error}"),
                    )
                };
            }
            // SAFETY: the zone starts with a new slab pool. Its allocator could not be repaired after
            // a worker's death, so the store takes all of its pages and is on its own from there.
            let store = unsafe {
                let slab = zone.shm.addr.cast::<ngx_slab_pool_t>();
                let len = (*slab).pfree * ngx_pagesize;
                let base = NonNull::new(ngx_slab_alloc(slab, len).cast())
                    .ok_or(io::ErrorKind::OutOfMemory)?;
                Store::format(base, len, [random()?, random()?])
            };
            Shared {
                store,
                spool: Rc::new(spool),
                generation: Cell::new(0),
            }
        }
    };
    if is_root {
        shared.spool.give_to(core.user)?;
    }
    Ok(shared)
}

/// # Safety
///
/// The cycle lives for `'a`.
unsafe fn shared_in<'a>(cycle: *const ngx_cycle_t) -> Option<&'a Shared> {
    // SAFETY: the caller's promise. The list holds zones, and ours has the main configuration.
    unsafe {
        let mut zones = list_entries::<ngx_shm_zone_t>(&raw const (*cycle).shared_memory);
        let zone = zones.find(|zone| zone.tag == module::address().cast())?;
        (*zone.data.cast::<Main>()).shared.as_ref()
    }
}

/// Runs in the master once a configuration can no longer fail. If a reload did not keep the zone, the old workers
/// have to know that their subscribers will hear nothing more.
pub(super) unsafe extern "C" fn begin_generation(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: nginx frees the old cycle, and unmaps its zones, only after this step.
    let (old, new) = unsafe { (shared_in((*cycle).old_cycle), shared_in(cycle)) };
    if let Some(old) = old
        && new.is_none_or(|new| !Rc::ptr_eq(&new.spool, &old.spool))
    {
        old.store.retire();
    }
    if let Some(new) = new {
        new.generation.set(new.store.next_generation());
    }
    OK
}

/// Runs as a worker exits. The last worker of a store that was replaced takes its files with it.
pub(super) unsafe extern "C" fn let_go(cycle: *mut ngx_cycle_t) {
    // SAFETY: nginx passes the worker's cycle.
    if let Some(shared) = unsafe { shared_in(cycle) } {
        shared.spool.let_go();
    }
}
