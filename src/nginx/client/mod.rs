//! A connection, or an HTTP/2 or HTTP/3 stream, that stays open after its response has begun.
//!
//! At first its request is *held*, and output passes through nginx's filters, which is always right.
//! Where nothing needs the request, it is [released](release): that frees nine tenths of an idle
//! client's memory, and output goes straight to the socket.

mod filtered;
mod release;
mod shelf;
mod socket;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use nchan_hub::Batch;
use nginx_sys::*;

use super::event::milliseconds;
use super::log::{Level, log_to};
use super::request::memory_of;
use super::serve::{Next, finalize, within_handler};
use super::snapshot::Snapshot;
use super::{ERROR, OK, Outcome, Request, StandIn, allocated, ring, stats};

pub use release::release;

/// What a client's events are reported to. No call comes after `on_closed`.
pub trait Peer: Sized + 'static {
    fn client(&self) -> &Client;
    /// How long the client may take no output at all.
    fn send_timeout(&self) -> Duration;
    /// Whether input is for `on_readable`. If not, it is ignored.
    fn reads(&self) -> bool;
    fn on_readable(self: &Rc<Self>);
    /// Output is waiting for the client to take it.
    fn on_blocked(&self) {}
    /// The client was blocked, and no longer is.
    fn on_drained(self: &Rc<Self>);
    fn on_timer(self: &Rc<Self>);
    /// However it ends, and before the access log is written.
    fn on_closed(&self, request: &Request);
}

#[derive(Default)]
enum Link {
    Held(*mut ngx_http_request_t),
    /// The connection's `data` is a reference to the peer.
    Released(Snapshot),
    #[default]
    Closed,
}

/// Output that the client has not taken yet.
#[derive(Default)]
struct Backlog {
    pieces: VecDeque<Bytes>,
    /// For a held request: nginx's buffers that point at the pieces, and spare ones.
    buffers: filtered::Buffers,
}

pub struct Client {
    connection: *mut ngx_connection_t,
    link: RefCell<Link>,
    backlog: Cell<Option<Box<Backlog>>>,
    is_blocked: Cell<bool>,
    is_finishing: Cell<bool>,
    /// A write of its own waits in the ring.
    is_queued: Cell<bool>,
}

/// The connection is closed, or has to be.
#[derive(Debug)]
pub struct Gone;

/// Keeps the peer, and the output that nginx may still point at, for as long as the request is held.
struct Holder<P>(Cell<Option<Rc<P>>>);

impl Client {
    /// Takes over a request whose [stream has started](Request::start_stream).
    pub fn adopt<P: Peer>(
        request: &Request,
        make_peer: impl FnOnce(Self) -> P,
    ) -> (Rc<P>, Outcome) {
        let (raw, connection) = (request.raw(), request.connection());
        let peer = Rc::new(make_peer(Self {
            connection,
            link: RefCell::new(Link::Held(raw)),
            backlog: Cell::new(None),
            is_blocked: Cell::new(false),
            is_finishing: Cell::new(false),
            is_queued: Cell::new(false),
        }));
        request.attach(Holder(Cell::new(Some(peer.clone()))));
        // SAFETY: the handlers get this request, which has the holder that they look for.
        unsafe {
            let cleanup = &mut *allocated(ngx_http_cleanup_add(raw, 0));
            cleanup.handler = Some(held_closed::<P>);
            cleanup.data = raw.cast();
            (*raw).read_event_handler = Some(held_event::<P, false>);
            (*raw).write_event_handler = Some(held_event::<P, true>);
            if request.is_http_1() {
                if (*request.core_conf()).tcp_nodelay != 0 {
                    ngx_tcp_nodelay(connection);
                }
                let read = (*connection).read;
                if (*read).ready() != 0 || (*read).pending_eof() != 0 {
                    ngx_post_event(read, &raw mut ngx_posted_events);
                }
            }
        }
        (peer, Outcome(Next::Nothing))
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

    /// The connection, for as long as it is ours.
    fn open(&self) -> Result<*mut ngx_connection_t, Gone> {
        if matches!(*self.link.borrow(), Link::Closed) {
            Err(Gone)
        } else {
            Ok(self.connection)
        }
    }

    /// Makes the write that it may have in the ring, ahead of anything else that is done to it.
    #[inline]
    fn settle(&self) {
        if self.is_queued.get() {
            ring::flush();
        }
    }

    fn held(&self) -> Option<&Request> {
        match *self.link.borrow() {
            // SAFETY: the link is closed before the request is freed.
            Link::Held(request) => Some(unsafe { Request::from_raw(request) }),
            _ => None,
        }
    }

    /// Whether output is waiting for the client to take it.
    pub fn is_blocked(&self) -> bool {
        self.is_blocked.get()
    }

    /// Lends out a copy of the request, whose pool goes when `work` is done. `None` once closed.
    pub fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        // SAFETY: `work` cannot reach the client to close it, and the copy is dropped right after.
        let copy = |snapshot: &Snapshot| unsafe { StandIn::borrowing(snapshot, self.connection) };
        let request = match &*self.link.borrow() {
            Link::Held(_) => copy(&Snapshot::take(self.held()?)),
            Link::Released(snapshot) => copy(snapshot),
            Link::Closed => return None,
        };
        Some(work(&request))
    }

    /// Has `on_timer` called then, in place of any earlier time.
    pub fn set_timer(&self, after: Duration) {
        if let Ok(connection) = self.open() {
            // SAFETY: nginx stops a connection's timers when it closes it.
            unsafe {
                stop_timer((*connection).read);
                ngx_add_timer((*connection).read, milliseconds(after).max(1));
            }
        }
    }

    /// Up to `limit` bytes of input; none if there are none yet.
    pub fn receive(&self, limit: usize) -> Result<Vec<u8>, Gone> {
        // SAFETY: the connection is open.
        unsafe { socket::receive(self.open()?, limit) }
    }

    pub fn is_readable(&self) -> bool {
        // SAFETY: the connection is open.
        self.open()
            .is_ok_and(|connection| unsafe { (*(*connection).read).ready() != 0 })
    }

    pub fn log(&self, level: Level, message: std::fmt::Arguments<'_>) {
        if let Ok(connection) = self.open() {
            // SAFETY: the connection is open.
            unsafe { log_to((*connection).log, level, message) }
        }
    }
}

/// Writes what the client takes, and keeps the rest. On failure the client is closed.
#[inline]
pub fn send<P: Peer>(peer: &Rc<P>, batch: &Batch) {
    let client = peer.client();
    client.settle();
    if client.is_finishing.get() {
        return;
    }
    match write(&**peer, Some(batch)) {
        Err(Gone) => abort(peer),
        Ok(()) if client.is_blocked() => peer.on_blocked(),
        Ok(()) => {}
    }
}

/// Like [`send`], but perhaps not until [`ring::flush`], which has to come before nginx runs again.
#[inline]
pub fn send_soon<P: Peer>(peer: &Rc<P>, batch: &Batch) {
    let client = peer.client();
    client.settle();
    let is_direct = matches!(*client.link.borrow(), Link::Released(_))
        && !client.is_blocked()
        && !client.is_finishing.get();
    // SAFETY: a released client's connection is open.
    let socket = is_direct.then(|| unsafe { ring::socket_of(client.connection) });
    match socket.flatten().filter(|_| batch.len() <= ring::MAX_WRITE) {
        Some(socket) => {
            client.is_queued.set(true);
            ring::push(peer.clone(), socket, batch.slices());
        }
        None => send(peer, batch),
    }
}

impl<P: Peer> ring::Writer for P {
    #[inline]
    fn wrote(self: Rc<Self>, bytes: &[u8], sent: usize) {
        let client = self.client();
        client.is_queued.set(false);
        let Ok(connection) = client.open() else {
            return;
        };
        // SAFETY: the connection is open.
        unsafe { (*connection).sent += sent as off_t };
        // An ordinary write finds out what is the matter.
        if sent < bytes.len() {
            let mut rest = Batch::default();
            rest.buffer().extend_from_slice(&bytes[sent..]);
            send(&self, &rest);
        }
    }
}

/// Without a batch, it continues with the backlog.
#[inline]
fn write<P: Peer>(peer: &P, batch: Option<&Batch>) -> Result<(), Gone> {
    let client = peer.client();
    let connection = client.open()?;
    let mut backlog = client.backlog.take();
    // SAFETY: the connection is open, and writing does not close it.
    unsafe {
        let sent = (*connection).sent;
        let is_blocked = match client.held() {
            Some(request) => filtered::write(request, backlog.get_or_insert_default(), batch),
            None => socket::write(connection, &mut backlog, batch),
        };
        client.backlog.set(backlog);
        let is_blocked = is_blocked?;
        if !client.is_blocked.replace(is_blocked) && !is_blocked {
            return Ok(());
        }
        let event = (*connection).write;
        // While `limit_rate` delays output, the timer is its.
        if (*event).delayed() == 0 {
            if !is_blocked {
                stop_timer(event);
            } else if (*event).timer_set() == 0 || (*connection).sent != sent {
                ngx_add_timer(event, milliseconds(peer.send_timeout()));
            }
        }
        if ngx_handle_write_event(event, 0) == OK {
            Ok(())
        } else {
            Err(Gone)
        }
    }
}

/// Closes the client once it has taken what was sent.
pub fn finish<P: Peer>(peer: &Rc<P>) {
    peer.client().settle();
    peer.client().is_finishing.set(true);
    if !peer.client().is_blocked() {
        close(peer, true);
    }
}

/// Closes the client now.
pub fn abort<P: Peer>(peer: &Rc<P>) {
    peer.client().settle();
    close(peer, false);
}

fn close<P: Peer>(peer: &Rc<P>, is_complete: bool) {
    let client = peer.client();
    let connection = client.connection;
    // SAFETY: taking the link makes this the only call that gets to close. A held request has the
    // reference that its handler took; a released connection has the one to the peer.
    unsafe {
        match client.link.take() {
            Link::Held(request) => {
                stop_timer((*connection).read);
                peer.on_closed(Request::from_raw(request));
                (*request).read_event_handler = Some(ngx_http_block_reading);
                let last = NGX_HTTP_LAST as ngx_uint_t;
                finalize(
                    request,
                    if is_complete {
                        ngx_http_send_special(request, last)
                    } else {
                        ERROR
                    },
                );
            }
            Link::Released(snapshot) => {
                let request = StandIn::borrowing(&snapshot, connection);
                peer.on_closed(&request);
                request.log_and_free(is_complete);
                stats::WRITING.add(-1);
                drop(Rc::from_raw(
                    ptr::replace(&raw mut (*connection).data, ptr::null_mut()).cast::<P>(),
                ));
                socket::close(connection, is_complete);
                client.backlog.take();
            }
            Link::Closed => {}
        }
    }
}

/// # Safety
///
/// The event is live.
unsafe fn stop_timer(event: *mut ngx_event_t) {
    // SAFETY: the caller's promise.
    unsafe {
        if (*event).timer_set() != 0 {
            ngx_del_timer(event);
        }
    }
}

fn on_event<P: Peer>(peer: &Rc<P>, is_write: bool) {
    let client = peer.client();
    let Ok(connection) = client.open() else {
        return;
    };
    // SAFETY: the connection is open.
    let (timed_out, is_broken) = unsafe {
        let event = &mut *if is_write {
            (*connection).write
        } else {
            (*connection).read
        };
        let timed_out = event.timedout() != 0;
        event.set_timedout(0);
        if timed_out && is_write {
            (*connection).set_timedout(1);
        }
        (
            timed_out,
            (*connection).close() != 0 || (*connection).error() != 0,
        )
    };
    match (is_write, timed_out) {
        _ if is_broken => abort(peer),
        (true, true) => {
            client.log(
                Level::Info,
                format_args!("the client has taken nothing for the whole of send_timeout"),
            );
            abort(peer);
        }
        (true, false) => on_writable(peer),
        (false, true) => peer.on_timer(),
        (false, false) => on_input(peer),
    }
}

fn on_writable<P: Peer>(peer: &Rc<P>) {
    let client = peer.client();
    if !client.is_blocked() {
        return;
    }
    match write(&**peer, None) {
        Err(Gone) => abort(peer),
        Ok(()) if client.is_blocked() => {}
        Ok(()) if client.is_finishing.get() => close(peer, true),
        Ok(()) => peer.on_drained(),
    }
}

fn on_input<P: Peer>(peer: &Rc<P>) {
    let client = peer.client();
    if peer.reads() {
        return peer.on_readable();
    }
    // SAFETY: the connection is open. nginx's test only posts the request's end.
    unsafe {
        match client.held() {
            Some(request) => ngx_http_test_reading(request.raw()),
            None if socket::discard_input(client.connection).is_err() => abort(peer),
            None => {}
        }
    }
}

/// # Safety
///
/// The request is live.
unsafe fn holder_of<P: Peer>(request: *mut ngx_http_request_t) -> Option<Rc<P>> {
    // SAFETY: the caller's promise.
    let Holder(holder) = unsafe { Request::from_raw(request) }.attached::<Holder<P>>()?;
    let peer = holder.take();
    holder.set(peer.clone());
    peer
}

unsafe extern "C" fn held_event<P: Peer, const IS_WRITE: bool>(request: *mut ngx_http_request_t) {
    // SAFETY: nginx passes a live request.
    if let Some(peer) = unsafe { holder_of::<P>(request) } {
        within_handler(peer.client().connection, || on_event(&peer, IS_WRITE));
    }
}

/// nginx is ending the request, perhaps of its own accord.
unsafe extern "C" fn held_closed<P: Peer>(request: *mut c_void) {
    // SAFETY: request cleanups run before anything is freed.
    unsafe {
        if let Some(peer) = holder_of::<P>(request.cast())
            && let Link::Held(request) = peer.client().link.take()
        {
            stop_timer((*peer.client().connection).read);
            peer.on_closed(Request::from_raw(request));
        }
    }
}
