//! Taking a request over, and passing its connection's events to the owner.

use std::ffi::c_void;
use std::rc::{Rc, Weak};

use nginx_sys::*;

use super::filtered::Filters;
use super::handle::{Client, Closing, Owner, announce_close, close, share};
use crate::nginx::finalize::within_handler;
use crate::nginx::outcome::{Next, Outcome};
use crate::nginx::raw::{allocated, memory_of};
use crate::nginx::request::Request;

/// Keeps the owner, and the output that nginx may still point at, for as long as the request is kept.
struct Keeper<O>(Rc<O>);

/// Takes over a request whose [stream has started](Request::start_stream). Only its handler can
/// do that, and it must not [`close`] the client.
pub fn adopt<O: Owner>(
    request: &Request,
    filters: Filters,
    make_owner: impl FnOnce(Client) -> O,
) -> (Rc<O>, Outcome) {
    let (raw, connection) = (request.raw(), request.connection());
    request.take_reference();
    let owner = Rc::new_cyclic(|it: &Weak<O>| {
        make_owner(Client::new(request, filters, it.as_ptr().cast()))
    });
    request.attach(Keeper(owner.clone()));
    // SAFETY: the handlers get this request, which has the keeper that they look for.
    unsafe {
        let cleanup = &mut *allocated(ngx_http_cleanup_add(raw, 0));
        cleanup.handler = Some(kept_closed::<O>);
        cleanup.data = raw.cast();
        (*raw).read_event_handler = Some(kept_event::<O, false>);
        (*raw).write_event_handler = Some(kept_event::<O, true>);
        let read = (*connection).read;
        if request.is_http_1() {
            // Without epoll, nginx stops watching a client that sends while nobody reads.
            ngx_handle_read_event(read, 0);
            if (*read).ready() != 0 || (*read).pending_eof() != 0 {
                ngx_post_event(read, &raw mut ngx_posted_events);
            }
        }
    }
    (owner, Outcome(Next::Nothing))
}

/// What the client sent right behind its request.
pub fn take_early_input(request: &Request) -> Vec<u8> {
    // SAFETY: the buffer is the connection's.
    unsafe {
        let buffer = &mut *request.fields().header_in;
        let input = memory_of(buffer).to_vec();
        buffer.pos = buffer.last;
        input
    }
}

fn on_event<O: Owner>(owner: &Rc<O>, is_write: bool) {
    let client = Client::of(owner);
    let Ok(connection) = client.open() else {
        return;
    };
    // SAFETY: the connection is open.
    let is_broken = unsafe {
        let (read, write) = (&mut *(*connection).read, &mut *(*connection).write);
        // The timers are not ours, and whoever left one running has no more use for it.
        read.set_timedout(0);
        write.set_timedout(0);
        (*connection).close() | (*connection).error() | read.error() != 0
    };
    if is_broken {
        close(owner, Closing::Abort);
    } else if is_write {
        owner.on_writable();
    } else if client.kept().is_none_or(Request::is_http_1) {
        owner.on_readable();
    }
}

/// # Safety
///
/// The request is live.
unsafe fn owner_of<O: Owner>(request: *mut ngx_http_request_t) -> Option<Rc<O>> {
    // SAFETY: the caller's promise.
    let keeper = unsafe { Request::from_raw(request) }.attached::<Keeper<O>>();
    keeper.map(|Keeper(owner)| owner.clone())
}

unsafe extern "C" fn kept_event<O: Owner, const IS_WRITE: bool>(request: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request.
    if let Some(owner) = unsafe { owner_of::<O>(request) } {
        within_handler(Client::of(&owner).connection, || on_event(&owner, IS_WRITE));
    }
}

/// nginx is ending the request, perhaps of its own accord.
unsafe extern "C" fn kept_closed<O: Owner>(request: *mut c_void) {
    // SAFETY: request cleanups run before anything is freed.
    if let Some(owner) = unsafe { owner_of::<O>(request.cast()) } {
        announce_close(&owner);
    }
}

pub(super) unsafe extern "C" fn released_event<O: Owner>(event: *mut ngx_event_t) {
    // SAFETY: while this is the handler, the connection's `data` holds a reference to the owner.
    let (owner, is_write) = unsafe {
        let connection = (*event).data.cast::<ngx_connection_t>();
        (share::<O>((*connection).data.cast()), (*event).write() != 0)
    };
    on_event(&owner, is_write);
}
