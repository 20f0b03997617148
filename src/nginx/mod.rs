//! Safe wrappers around nginx. Raw pointers stop here.
//!
//! nginx calls the module from one thread per process, and everything here relies on that.

mod attachment;
pub mod bell;
mod bits;
mod body;
pub mod client;
mod conclusion;
pub mod conf;
pub mod event;
pub mod executor;
mod layout;
pub mod log;
pub mod module;
pub mod peer;
mod request;
mod response;
pub mod ring;
mod serve;
mod snapshot;
mod stand_in;
mod stats;
pub mod subrequest;
pub mod upstream;
pub mod variable;
pub mod zone;

use std::slice;
use std::time::Duration;

use nginx_sys::{ngx_current_msec, ngx_int_t, ngx_list_t, ngx_str_t, ngx_table_elt_t};

pub use request::{Method, Request};
pub use serve::{Handler, Outcome};
pub use stand_in::StandIn;

const OK: ngx_int_t = nginx_sys::NGX_OK as ngx_int_t;
const ERROR: ngx_int_t = nginx_sys::NGX_ERROR as ngx_int_t;
const AGAIN: ngx_int_t = nginx_sys::NGX_AGAIN as ngx_int_t;
const DONE: ngx_int_t = nginx_sys::NGX_DONE as ngx_int_t;

/// A static that only nginx's thread touches. Unlike a thread-local it is never dropped, which
/// would happen after nginx has freed what it refers to.
#[repr(transparent)]
pub struct Local<T>(T);

// SAFETY: the module hands no reference to a `Local` to another thread.
unsafe impl<T> Sync for Local<T> {}

impl<T> Local<T> {
    pub const fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> std::ops::Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// The Unix second, as of this turn of the event loop.
pub fn now() -> u32 {
    nginx_sys::ngx_time() as u32
}

/// The clock that timers run on, as of this turn of the event loop.
pub fn uptime() -> Duration {
    // SAFETY: a plain read of a global that only this thread writes.
    Duration::from_millis(unsafe { ngx_current_msec } as u64)
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the master got random bytes too");
    bytes
}

/// Which of `worker_processes` this is, from 0. A worker that replaces a dead one gets its number.
pub fn worker_number() -> usize {
    // SAFETY: a plain read of a global that is set before the worker starts.
    unsafe { nginx_sys::ngx_worker }
}

/// Reads a time such as `90`, `5m` or `1h 30m`, in whole seconds.
pub fn parse_seconds(text: &[u8]) -> Option<u64> {
    // SAFETY: nginx only reads the text.
    let seconds = unsafe { nginx_sys::ngx_parse_time(&mut ngx_str(text), 1) };
    u64::try_from(seconds).ok().filter(|_| !text.is_empty())
}

/// Reads a time such as `500ms` or `2s`. A bare number is seconds.
pub fn parse_milliseconds(text: &[u8]) -> Option<u64> {
    // SAFETY: nginx only reads the text.
    let time = unsafe { nginx_sys::ngx_parse_time(&mut ngx_str(text), 0) };
    u64::try_from(time).ok().filter(|_| !text.is_empty())
}

/// Reads an HTTP date as a Unix time.
pub fn parse_date(text: &[u8]) -> Option<u32> {
    // SAFETY: nginx only reads the text.
    let time = unsafe { nginx_sys::ngx_parse_http_time(text.as_ptr().cast_mut(), text.len()) };
    u64::try_from(time)
        .ok()
        .map(|time| time.try_into().unwrap_or(u32::MAX))
}

/// Borrows `bytes`; the caller sees to it that they outlive the result's use.
const fn ngx_str(bytes: &[u8]) -> ngx_str_t {
    ngx_str_t {
        len: bytes.len(),
        data: bytes.as_ptr().cast_mut(),
    }
}

/// # Safety
///
/// The string's memory lives, unchanged, for `'a`.
unsafe fn bytes<'a>(text: ngx_str_t) -> &'a [u8] {
    // An empty string may have no pointer.
    if text.len == 0 {
        return &[];
    }
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(text.data, text.len) }
}

/// # Safety
///
/// The list holds `T`, and lives for `'a`.
unsafe fn list_entries<'a, T: 'a>(list: *const ngx_list_t) -> impl Iterator<Item = &'a T> {
    // SAFETY: the caller's promise; each part has `nelts` entries.
    unsafe {
        std::iter::successors(Some(&(*list).part), |part| part.next.as_ref())
            .filter(|part| part.nelts > 0)
            .flat_map(|part| slice::from_raw_parts(part.elts.cast::<T>(), part.nelts))
    }
}

/// The arrays that a list of headers consists of.
///
/// # Safety
///
/// The list lives for `'a`.
unsafe fn header_parts<'a>(list: *const ngx_list_t) -> impl Iterator<Item = &'a [ngx_table_elt_t]> {
    // SAFETY: the caller's promise; each part has `nelts` entries.
    unsafe {
        std::iter::successors(Some(&(*list).part), |part| part.next.as_ref())
            .filter(|part| part.nelts > 0)
            .map(|part| slice::from_raw_parts(part.elts.cast(), part.nelts))
    }
}

/// The entries of a list of headers, but for those that a module has struck out.
///
/// # Safety
///
/// The list lives for `'a`.
unsafe fn header_entries<'a>(list: *const ngx_list_t) -> impl Iterator<Item = &'a ngx_table_elt_t> {
    // SAFETY: the caller's promise.
    unsafe { header_parts(list) }
        .flatten()
        .filter(|header| header.hash != 0)
}

/// nginx's pools fail only when `malloc` does, which Rust does not survive either.
fn allocated<T>(pointer: *mut T) -> *mut T {
    assert!(!pointer.is_null(), "out of memory");
    pointer
}

/// Built `--with-compat`, the module also loads in an nginx that has TLS when its headers had none.
#[cfg(any(ngx_feature = "ssl", ngx_feature = "compat"))]
fn is_tls(connection: &nginx_sys::ngx_connection_t) -> bool {
    !connection.ssl.is_null()
}

#[cfg(not(any(ngx_feature = "ssl", ngx_feature = "compat")))]
fn is_tls(_: &nginx_sys::ngx_connection_t) -> bool {
    false
}
