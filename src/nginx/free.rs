//! Freeing an HTTP/1.x request early, and keeping just its connection and a snapshot.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::ptr;

use nginx_sys::*;

use super::local::Local;
use super::raw::{OK, allocated, context_indexes};
use super::request::Request;
use super::snapshot::Snapshot;
use super::{bits, redaction};

/// Modules whose context in a request is of no use once it has reached its content handler, or
/// whose variables a snapshot keeps.
const FINISHED: [&CStr; 4] = [
    c"ngx_http_copy_filter_module",
    c"ngx_http_auth_request_module",
    c"ngx_http_realip_module",
    // Debian's backport of `max_headers`.
    c"ngx_http_header_count_module",
];
static FINISHED_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());

impl Request {
    /// Whether it can be freed without nginx or another module noticing. The caller has one of its
    /// references, and `own_cleanups` of its cleanups.
    pub(super) fn is_dispensable(&self, own_cleanups: usize) -> bool {
        let (fields, finished) = (
            self.fields(),
            FINISHED_INDEXES.get_or_init(|| context_indexes(&FINISHED)),
        );
        let log_handlers =
            &self.core_main_conf().phases[ngx_http_phases_NGX_HTTP_LOG_PHASE as usize].handlers;
        // SAFETY: all of this belongs to the request or its configuration.
        unsafe {
            let contexts = std::slice::from_raw_parts(fields.ctx, ngx_http_max_module);
            let cleanups =
                std::iter::successors(fields.cleanup.as_ref(), |cleanup| cleanup.next.as_ref());

            self.is_http_1()
                && self.get(bits::COUNT) == 1
                && self.get(bits::BLOCKED) == 0
                && !self.holds_output()
                && !self.is_rate_limited()
                && (*(*self.connection()).write).delayed() == 0
                && !self.has_post_action()
                // The log may ask for `$request_body`.
                && self.body_len() == 0
                // A filter that changes the body keeps its state here.
                && contexts.iter().enumerate().all(|(index, context)| context.is_null() || finished.contains(&index))
                // An upstream has one of these until it is finished.
                && cleanups.filter(|cleanup| cleanup.handler.is_some()).count() <= own_cleanups
                && !self.has_unknown_cleanup()
                // Only nginx's own access log is known to work with a copy of the request.
                && log_handlers.nelts <= 1 + redaction::log_handlers()
        }
    }

    /// nginx keeps 16 kB for the output of a TLS connection while it has a request, however idle.
    pub fn free_tls_buffer(&self) {
        if !self.is_detached() {
            // SAFETY: the connection outlives its requests.
            unsafe { free_tls_buffer(bits::shared_connection(self.raw())) }
        }
    }

    /// Whether nginx holds output back: for the client, or behind a filter's subrequest.
    pub(super) fn holds_output(&self) -> bool {
        // SAFETY: the connection outlives the request.
        let connection = unsafe { &*self.connection() };
        ngx_connection_t::buffered(connection) != 0
            || self.get(bits::BUFFERED) != 0
            || !self.fields().postponed.is_null()
            || connection.data != self.raw().cast()
    }
}

/// Frees the request without logging it or running the caller's cleanup. `stub_status` and
/// `limit_conn` go on counting it. As between two requests, the connection then counts as
/// destroyed, and has its own address instead of a forwarded one.
///
/// # Safety
///
/// The request [is dispensable](Request::is_dispensable), and none of nginx's handlers is at work
/// on it. The caller does not use it again, and gives the connection new handlers.
pub(super) unsafe fn free_early(raw: *mut ngx_http_request_t) -> Snapshot {
    // SAFETY: these are the steps by which nginx makes a connection wait for its next request.
    unsafe {
        let request = Request::from_raw(raw);
        let (connection, http) = (request.connection(), (*raw).http_connection);
        let snapshot = Snapshot::replacing(request);
        (*raw).cleanup = ptr::null_mut();
        request.set(bits::STAT_WRITING, 0);
        request.set(bits::LOGGED, 1);
        ngx_http_free_request(raw, 0);
        (*(*connection).log).action = ptr::null_mut();
        free_buffers(connection, http);
        snapshot
    }
}

/// Frees the buffers that the request's head was read into.
///
/// # Safety
///
/// The connection is open, and has no request.
unsafe fn free_buffers(connection: *mut ngx_connection_t, http: *mut ngx_http_connection_t) {
    // SAFETY: the caller's promise; the pool ignores what it did not allocate separately.
    unsafe {
        let pool = (*connection).pool;
        for list in [&raw mut (*http).free, &raw mut (*http).busy] {
            while let Some(link) = (*list).as_mut() {
                *list = link.next;
                ngx_pfree(pool, (*link.buf).start.cast());
                // The pool's spare links.
                link.next = ptr::replace(&raw mut (*pool).chain, link);
            }
        }
        (*http).nbusy = 0;
        let buffer = &mut *(*connection).buffer;
        let is_freed = ngx_pfree(pool, buffer.start.cast()) == OK;
        buffer.pos = if is_freed {
            ptr::null_mut()
        } else {
            buffer.start
        };
        buffer.last = buffer.pos;
        free_tls_buffer(connection);
    }
}

/// nginx makes a new one for its next write.
///
/// # Safety
///
/// The connection is open.
#[cfg(ngx_feature = "ssl")]
unsafe fn free_tls_buffer(connection: *mut ngx_connection_t) {
    // SAFETY: the caller's promise. nginx would free the buffer even with output in it.
    unsafe {
        let buffer = (*connection).ssl.as_ref().and_then(|tls| tls.buf.as_ref());
        if buffer.is_some_and(|buffer| buffer.pos == buffer.last) {
            ngx_ssl_free_buffer(connection);
        }
    }
}

#[cfg(not(ngx_feature = "ssl"))]
unsafe fn free_tls_buffer(_: *mut ngx_connection_t) {}

/// Gives a connection its buffer back, which a request needs.
///
/// # Safety
///
/// The connection is open, and its last request was [freed early](free_early).
pub(super) unsafe fn restore_buffer(connection: *mut ngx_connection_t) {
    // SAFETY: the caller's promise. A freed buffer's ends still tell its size.
    unsafe {
        let buffer = &mut *(*connection).buffer;
        if buffer.pos.is_null() {
            let size = buffer.end.addr() - buffer.start.addr();
            let start = allocated(ngx_palloc((*connection).pool, size)).cast::<u8>();
            (buffer.start, buffer.pos, buffer.last) = (start, start, start);
            buffer.end = start.add(size);
        }
    }
}
