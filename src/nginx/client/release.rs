//! Freeing the request of a streaming HTTP/1.x client, and keeping just its connection.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::ptr;
use std::rc::Rc;

use nginx_sys::*;

use super::{Link, Peer, on_event};
use crate::nginx::request::memory_of;
use crate::nginx::snapshot::Snapshot;
use crate::nginx::{ERROR, Local, Request, bits};

/// Modules whose state in a request is of no use once its head is out.
const FINISHED: [&CStr; 3] = [
    c"ngx_http_copy_filter_module",
    c"ngx_http_auth_request_module",
    // Debian's backport of `max_headers`.
    c"ngx_http_header_count_module",
];
static FINISHED_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());

fn finished_modules() -> Vec<usize> {
    // SAFETY: the cycle lists that many modules, each with a name.
    unsafe {
        let modules =
            std::slice::from_raw_parts((*ngx_cycle).modules, (*ngx_cycle).modules_n).iter();
        let finished =
            modules.filter(|&&module| FINISHED.contains(&CStr::from_ptr((*module).name)));
        finished.map(|&module| (*module).ctx_index).collect()
    }
}

/// Whether nothing but this module would notice the request's absence.
fn is_dispensable(request: &Request) -> bool {
    let (fields, finished) = (
        request.fields(),
        FINISHED_INDEXES.get_or_init(finished_modules),
    );
    let log_handlers =
        &request.core_main_conf().phases[ngx_http_phases_NGX_HTTP_LOG_PHASE as usize].handlers;
    // SAFETY: all of this belongs to the request or its configuration.
    unsafe {
        let conf = &*request.core_conf();
        let contexts = std::slice::from_raw_parts(fields.ctx, ngx_http_max_module);
        let cleanups =
            std::iter::successors(fields.cleanup.as_ref(), |cleanup| cleanup.next.as_ref());

        request.get(bits::COUNT) == 1
            && request.get(bits::BLOCKED) == 0
            && request.get(bits::BUFFERED) == 0
            && ngx_connection_t::buffered(&*request.connection()) == 0
            && !request.is_rate_limited()
            && conf.post_action.data.is_null()
            // The log may ask for `$upstream_*` or `$request_body`.
            && fields.upstream.is_null()
            && request.body_len() == 0
            // A filter that changes the body keeps its state here.
            && contexts.iter().enumerate().all(|(index, context)| context.is_null() || finished.contains(&index))
            // `limit_conn` gives up its slot in a cleanup. The one here is the client's own.
            && cleanups.filter(|cleanup| cleanup.handler.is_some()).count() == 1
            && !request.has_foreign_pool_cleanup()
            // Only nginx's own access log is known to be content with a stand-in.
            && log_handlers.nelts <= 1
    }
}

/// Releases the client's request if that changes nothing. Output that nginx was still keeping back,
/// normally the head, is then appended to `unsent`, and has to be sent next.
///
/// Call it from a posted event: nginx's handlers expect a request when they are returned to.
pub fn release<P: Peer>(peer: &Rc<P>, unsent: &mut Vec<u8>) {
    let client = peer.client();
    let Some(request) = client.held().filter(|request| request.is_http_1()) else {
        return;
    };
    let (raw, connection) = (request.raw(), request.connection());
    // SAFETY: these are the steps by which nginx makes a connection wait for its next request.
    // Nothing else refers to the request, and the new handlers find the peer in `data`.
    unsafe {
        // Some filters show their interest only when there is a body to look at.
        let probe = request.zeroed::<ngx_buf_t>();
        (*probe).set_sync(1);
        let code = ngx_http_output_filter(
            raw,
            &mut ngx_chain_t {
                buf: probe,
                next: ptr::null_mut(),
            },
        );
        if code == ERROR || !is_dispensable(request) {
            return;
        }
        for link in std::iter::successors((*raw).out.as_ref(), |link| link.next.as_ref()) {
            unsent.extend_from_slice(memory_of(&*link.buf));
        }
        *client.link.borrow_mut() = Link::Released(Snapshot::take(request));
        client.backlog.take();

        let http = (*raw).http_connection;
        // The client's cleanup would take this for the end. It still counts as being written to.
        (*raw).cleanup = ptr::null_mut();
        request.set(bits::STAT_WRITING, 0);
        request.set(bits::LOGGED, 1);
        ngx_http_free_request(raw, 0);
        (*connection).set_destroyed(0);
        (*(*connection).log).action = ptr::null_mut();
        free_buffers(connection, http);

        (*connection).data = Rc::into_raw(peer.clone()).cast_mut().cast();
        (*(*connection).read).handler = Some(released_event::<P>);
        (*(*connection).write).handler = Some(released_event::<P>);
    }
}

/// # Safety
///
/// The connection is open, and will read no further request.
unsafe fn free_buffers(connection: *mut ngx_connection_t, http: *mut ngx_http_connection_t) {
    // SAFETY: the caller's promise; the pool ignores what it did not allocate separately.
    unsafe {
        let large = [(*http).free, (*http).busy].into_iter();
        let large = large
            .flat_map(|first| std::iter::successors(first.as_ref(), |link| link.next.as_ref()));
        for buffer in large.map(|link| link.buf).chain([(*connection).buffer]) {
            ngx_pfree((*connection).pool, (*buffer).start.cast());
        }
        #[cfg(ngx_feature = "ssl")]
        if !(*connection).ssl.is_null() {
            ngx_ssl_free_buffer(connection);
        }
    }
}

unsafe extern "C" fn released_event<P: Peer>(event: *mut ngx_event_t) {
    // SAFETY: while this is the handler, the connection's `data` holds a reference to the peer.
    let (peer, is_write) = unsafe {
        let peer = (*(*event).data.cast::<ngx_connection_t>()).data.cast::<P>();
        Rc::increment_strong_count(peer);
        (Rc::from_raw(peer), (*event).write() != 0)
    };
    on_event(&peer, is_write);
}
