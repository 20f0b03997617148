//! Ends a small response through the [write queue](super::write_queue), together with others.
//!
//! nginx keeps a small response back until its last buffer comes. This writes the kept bytes itself,
//! marks them as sent, and only then passes the last buffer.

use std::rc::Rc;

use nginx_sys::*;

use super::finalize::finalize;
use super::raw::memory_of;
use super::request::Request;
use super::{bits, write_queue};

/// With its head, a larger body would be past nginx's default `postpone_output`.
const MAX_BODY: usize = 1100;

impl Request {
    /// Whether a response with such a body is worth a [`batched_finalize`].
    pub(super) fn can_batch_finalize(&self, body: &[u8]) -> bool {
        (1..=MAX_BODY).contains(&body.len()) && self.parent().is_none() && self.is_http_1() && !self.is_rate_limited()
            // A body that is being discarded needs its read events.
            && self.get(bits::DISCARD_BODY) == 0
            // SAFETY: a request's connection is open.
            && unsafe { write_queue::socket_of(self.connection()) }.is_some()
    }

    fn kept_output(&self) -> impl Iterator<Item = &ngx_buf_t> {
        // SAFETY: the chain and its buffers live in the pool.
        unsafe {
            std::iter::successors(self.fields().out.as_ref(), |link| link.next.as_ref())
                .map(|link| &*link.buf)
        }
    }
}

struct Response(*mut ngx_http_request_t);

/// Sends the end of a response, now or before nginx next sleeps, and finalizes the request.
///
/// # Safety
///
/// The caller holds one of the request's references, and does not use the request again.
pub(super) unsafe fn batched_finalize(raw: *mut ngx_http_request_t) {
    // SAFETY: the caller's promise. While a request is blocked, nginx neither frees it nor closes
    // its connection; with nothing buffered, it has no reason to write.
    unsafe {
        let (request, connection) = (Request::from_raw(raw), (*raw).connection);
        // A filter may have made a subrequest, which nginx runs next and whose output would send
        // the kept output a second time.
        let is_simple = ngx_connection_t::buffered(&*connection) == 0
            && (*connection).data == raw.cast()
            && (*raw).postponed.is_null()
            && (*raw).posted_requests.is_null()
            && request.kept_output().all(|buffer| buffer.in_file() == 0);
        match write_queue::socket_of(connection).filter(|_| is_simple) {
            Some(socket) => {
                request.set(bits::BLOCKED, request.get(bits::BLOCKED) + 1);
                (*raw).read_event_handler = Some(ngx_http_block_reading);
                write_queue::push(
                    Rc::new(Response(raw)),
                    socket,
                    request.kept_output().map(|buffer| memory_of(buffer)),
                );
            }
            None => end(raw),
        }
    }
}

/// # Safety
///
/// As for [`batched_finalize`].
unsafe fn end(raw: *mut ngx_http_request_t) {
    // SAFETY: the caller's promise.
    unsafe { finalize(raw, ngx_http_send_special(raw, NGX_HTTP_LAST as ngx_uint_t)) }
}

impl write_queue::Writer for Response {
    fn prefetch(&self) {
        // SAFETY: the request is blocked.
        unsafe { Request::from_raw(self.0) }.prefetch();
    }

    /// nginx writes what is left, and deals with any error.
    fn wrote(self: Rc<Self>, _: &[u8], sent: usize) {
        let raw = self.0;
        // SAFETY: the request is still blocked, and this has the reference that `batched_finalize` was given.
        unsafe {
            let request = Request::from_raw(raw);
            request.set(bits::BLOCKED, request.get(bits::BLOCKED) - 1);
            (*raw).out = ngx_chain_update_sent((*raw).out, sent as off_t);
            (*(*raw).connection).sent += sent as off_t;
            end(raw);
        }
    }
}
