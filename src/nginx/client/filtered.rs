//! Output through nginx's filters: for HTTP/2, HTTP/3, gzip, `limit_rate` and any other module's.

use std::ptr;

use nchan_hub::Batch;
use nginx_sys::*;

use super::{Backlog, Gone};
use crate::nginx::response::point_at;
use crate::nginx::{ERROR, Request, allocated, bits};

/// They are reused, or a long-lived request's pool would grow with every write.
#[derive(Default)]
pub(super) struct Buffers {
    free: *mut ngx_chain_t,
    busy: *mut ngx_chain_t,
}

/// Returns whether the client is blocked.
pub(super) fn write(
    request: &Request,
    backlog: &mut Backlog,
    batch: Option<&Batch>,
) -> Result<bool, Gone> {
    let Backlog { pieces, buffers } = backlog;
    let tag = request.raw().cast();
    let mut chain = ptr::null_mut();
    // SAFETY: the buffers live in the pool. A piece is dropped only once nginx has used up its
    // buffer, or else with the pool.
    unsafe {
        let mut end = &raw mut chain;
        let mut new = batch.into_iter().flat_map(|batch| batch.rest(0)).peekable();
        while let Some(piece) = new.next() {
            let link = allocated(ngx_chain_get_free_buf(request.pool(), &mut buffers.free));
            let buffer = &mut *(*link).buf;
            *buffer = ngx_buf_t {
                tag,
                ..std::mem::zeroed()
            };
            point_at(buffer, &piece);
            buffer.set_flush(new.peek().is_none().into());
            pieces.push_back(piece);
            *end = link;
            end = &raw mut (*link).next;
        }
        let code = match chain.is_null() && batch.is_some() {
            true => flush_head(request),
            false => ngx_http_output_filter(request.raw(), chain),
        };
        ngx_chain_update_chains(
            request.pool(),
            &mut buffers.free,
            &mut buffers.busy,
            &mut chain,
            tag,
        );
        let busy = std::iter::successors(buffers.busy.as_ref(), |link| link.next.as_ref()).count();
        pieces.drain(..pieces.len() - busy);
        if code == ERROR {
            Err(Gone)
        } else {
            Ok(ngx_connection_t::buffered(&*request.connection()) != 0
                || request.get(bits::BUFFERED) != 0)
        }
    }
}

/// Sends a head that no body follows yet.
fn flush_head(request: &Request) -> ngx_int_t {
    // SAFETY: the request is live, and so is the connection that its stream belongs to.
    unsafe {
        // Before 1.23, nginx leaves an HTTP/2 head in the TLS buffer until that connection next writes.
        #[cfg(ngx_feature = "http_v2")]
        if let Some(stream) = request.fields().stream.as_ref() {
            let connection = (*stream.connection).connection;
            if ngx_connection_t::buffered(&*connection) != 0 {
                ngx_post_event((*connection).write, &raw mut ngx_posted_events);
            }
        }
        ngx_http_send_special(request.raw(), NGX_HTTP_FLUSH as ngx_uint_t)
    }
}
