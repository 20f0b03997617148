//! What nginx knows about this process.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nginx_sys::*;

/// nginx's top-level settings.
///
/// # Safety
///
/// The cycle has read its configuration.
pub(super) unsafe fn core_conf(cycle: *const ngx_cycle_t) -> *mut ngx_core_conf_t {
    // SAFETY: the caller's promise; the core module always has settings.
    unsafe { (*(*cycle).conf_ctx.add(ngx_core_module.index)).cast() }
}

/// Which of `worker_processes` this is, from 0. A worker that replaces a dead one gets its number.
pub fn worker_number() -> usize {
    // SAFETY: a plain read of a global that is set before the worker starts.
    unsafe { ngx_worker }
}

/// Has the allocator keep up to 1 MB of free heap.
///
/// glibc gives back what exceeds 128 kB, which is less than the requests of one queue of writes take. Each
/// of those would then cost a page fault. Freeing a large block raises the limit to twice its size: see
/// mallopt(3). Setting it there would end that adjustment, and override the operator's environment.
pub fn keep_free_heap() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(512 << 10)));
}

/// Whether this nginx was started by another, in a binary upgrade.
pub fn is_upgrade() -> bool {
    // SAFETY: a plain read of a global that is set before the configuration is read.
    unsafe { ngx_inherited != 0 }
}

/// The value of `worker_connections`.
pub fn max_connections() -> usize {
    // SAFETY: there is always a cycle.
    unsafe { (*ngx_cycle).connection_n }
}

/// The value of `worker_shutdown_timeout`, if it is set. For workers.
pub fn shutdown_timeout() -> Option<Duration> {
    // SAFETY: a worker's cycle is complete, and lasts as long as the worker.
    let milliseconds = unsafe { (*core_conf(ngx_cycle)).shutdown_timeout };
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds as u64))
}

/// Whether nginx reports a change of a socket once (epoll), and not for as long as it lasts.
pub(super) fn is_edge_triggered() -> bool {
    // SAFETY: a plain read of a global that is set before the worker starts.
    unsafe { ngx_event_flags & NGX_USE_CLEAR_EVENT as usize != 0 }
}

/// An environment variable, if this master was started by a binary upgrade. Ask before `http` is read,
/// where the Perl module replaces the environment.
pub fn passed_by_old_binary(name: &str) -> Option<String> {
    // This is where nginx passes its listening sockets.
    std::env::var_os("NGINX")?;
    std::env::var(name).ok()
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the master got random bytes too");
    bytes
}

/// A thread started within `spawn` takes no signal. They have to interrupt the event loop.
pub fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled in before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        spawned
    }
}

/// A count that grows with each connection that any worker accepts or makes.
pub fn accepted_connections() -> usize {
    // SAFETY: in a worker it points to a counter that lasts, and that is changed only atomically.
    let counter = unsafe { AtomicUsize::from_ptr(nginx_sys::ngx_connection_counter.cast()) };
    counter.load(Relaxed)
}
