//! Loading a request into the processor's cache. After a long wait, answering it would miss the
//! cache line by line; this way those misses overlap.

use std::ptr;

use nchan_store::prefetch_line;
use nginx_sys::*;

use super::request::Request;

const LINE: usize = 64;

/// Where the memory lies that a task needs first. The addresses may be out of date.
#[derive(Default)]
pub struct Footprint([(usize, usize); 4]);

impl Footprint {
    /// For the task that runs `handler`, which lies in the request's pool.
    pub(super) fn of<T>(request: &Request, handler: &T) -> Self {
        // SAFETY: the connection outlives the request.
        let connection = unsafe { &*request.connection() };
        Self([
            (ptr::from_ref(handler).addr(), size_of::<T>()),
            (request.fields().pool.addr(), 8 * LINE),
            (request.connection().addr(), size_of_val(connection)),
            (connection.pool.addr(), 8 * LINE),
        ])
    }

    /// For the task of a request that is about to be parked.
    pub(super) fn of_parked(request: &Request) -> Self {
        // SAFETY: the connection outlives the request.
        let connection = unsafe { &*request.connection() };
        let event = |event: *mut ngx_event_t| (event.addr(), size_of::<ngx_event_t>());
        Self([
            event(connection.read),
            event(connection.write),
            (request.connection().addr(), size_of_val(connection)),
            (connection.pool.addr(), 8 * LINE),
        ])
    }

    /// With the task's header before it, and the start of its future.
    pub(super) fn prefetch_self(&self) {
        prefetch(ptr::from_ref(self).addr() - LINE / 2, 10 * LINE);
    }

    pub(super) fn prefetch(&self) {
        self.0.iter().for_each(|&(start, len)| prefetch(start, len));
    }
}

#[inline]
pub(super) fn prefetch(start: usize, len: usize) {
    for line in (start..start + len).step_by(LINE) {
        prefetch_line(ptr::without_provenance(line));
    }
}

impl Request {
    pub fn prefetch(&self) {
        // SAFETY: the connection outlives the request.
        let connection = unsafe { &*self.connection() };
        for event in [connection.read, connection.write] {
            prefetch(event.addr(), size_of::<ngx_event_t>());
        }
        prefetch(self.raw().addr(), size_of::<ngx_http_request_t>());
        // SAFETY: a pool is a list of blocks, each in use up to `last`.
        let blocks = unsafe {
            std::iter::successors(self.fields().pool.as_ref(), |block| block.d.next.as_ref())
        };
        for block in blocks {
            let (last, end) = (block.d.last.addr(), block.d.end.addr());
            let start = last
                .saturating_sub(12 * LINE)
                .max(ptr::from_ref(block).addr());
            // The response's head goes right behind what is in use, and `free` reads past the end.
            prefetch(start, end.min(last + 10 * LINE) - start);
            prefetch(end, LINE);
        }
    }
}
