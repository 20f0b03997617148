//! Reading from a client, writing to it, its timer, and closing it.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::rc::Rc;
use std::time::Duration;

use nchan_connection::OutputProgress;
use nginx_sys::*;

use super::filtered::{self, Filters};
use super::output::{Gone, Output, Unsent};
use super::socket;
use crate::nginx::attachment::of_connection;
use crate::nginx::detached::{DetachedRequest, SavedRequest};
use crate::nginx::event::{milliseconds, new_event};
use crate::nginx::finalize::finalize;
use crate::nginx::log::{Level, log_to};
use crate::nginx::raw::{ERROR, OK};
use crate::nginx::request::Request;
use crate::nginx::snapshot::Snapshot;
use crate::nginx::{stats, write_queue};

/// What a client's events are reported to. No call comes after `on_closed`.
pub trait Owner: Sized + 'static {
    fn client(&self) -> &Client;
    fn on_readable(self: &Rc<Self>);
    /// The client may take more of its unsent output.
    fn on_writable(self: &Rc<Self>);
    /// The socket did not take this end of a [queued](queue) write.
    fn on_short_write(self: &Rc<Self>, rest: &[u8]);
    fn on_timer(self: &Rc<Self>);
    /// However it ends, and before the access log is written for `request`.
    fn on_closed(self: &Rc<Self>, request: &Request);
}

#[derive(Default)]
pub(super) enum Link {
    Kept(*mut ngx_http_request_t),
    /// The connection's `data` is a reference to the owner.
    Released(Snapshot),
    /// It is closed, and its owner still wants the request.
    Saved(Box<SavedRequest>),
    #[default]
    Closed,
}

pub struct Client {
    pub(super) connection: *mut ngx_connection_t,
    /// The address of the owner that [`adopt`](super::adopt) made of it.
    owner: *const (),
    pub(super) link: RefCell<Link>,
    pub(super) unsent: Cell<Option<Box<Unsent>>>,
    /// Null until it is first set. The connection's own timers will not do: nginx and other
    /// modules start and stop those, also for a subrequest such as `mirror`'s.
    timer: Cell<*mut ngx_event_t>,
    pub(super) filters: Filters,
    is_closed: Cell<bool>,
    /// A write of its own waits in the write queue.
    is_queued: Cell<bool>,
    saves_request: Cell<bool>,
    /// `tcp_nodelay` has yet to be applied. Nagle's algorithm never holds up a first small write,
    /// and many connections get no other.
    owes_nodelay: Cell<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Closing {
    /// The response has ended as it should.
    Complete,
    Abort,
    /// Like `Abort`, and `reset_timedout_connection` applies.
    TimedOut,
}

impl Client {
    pub(super) fn new(request: &Request, filters: Filters, owner: *const ()) -> Self {
        Self {
            owner,
            connection: request.connection(),
            link: RefCell::new(Link::Kept(request.raw())),
            unsent: Cell::new(None),
            timer: Cell::new(ptr::null_mut()),
            filters,
            is_closed: Cell::new(false),
            is_queued: Cell::new(false),
            saves_request: Cell::new(false),
            owes_nodelay: Cell::new(request.is_http_1() && request.has_tcp_nodelay()),
        }
    }

    /// nginx keeps pointers to a client's owner, so an owner must not answer with another's client.
    #[inline]
    pub(super) fn of<O: Owner>(owner: &Rc<O>) -> &Self {
        let client = owner.client();
        assert!(
            client.owner == Rc::as_ptr(owner).cast(),
            "the client has another owner"
        );
        client
    }

    /// The connection, for as long as it is ours.
    #[inline]
    pub(super) fn open(&self) -> Result<*mut ngx_connection_t, Gone> {
        (!self.is_closed.get())
            .then_some(self.connection)
            .ok_or(Gone)
    }

    #[inline]
    pub(super) fn kept(&self) -> Option<&Request> {
        match *self.link.borrow() {
            // SAFETY: the link is closed before the request is freed.
            Link::Kept(request) => Some(unsafe { Request::from_raw(request) }),
            _ => None,
        }
    }

    /// Makes the write that it may have [queued](queue). Call it before acting on whether the
    /// client is blocked.
    #[inline]
    pub fn flush(&self) {
        if self.is_queued.get() {
            write_queue::flush();
        }
    }

    #[inline]
    fn apply_nodelay(&self) {
        if let (true, Ok(connection)) = (self.owes_nodelay.take(), self.open()) {
            // SAFETY: the connection is open.
            unsafe { ngx_tcp_nodelay(connection) };
        }
    }

    /// Lends out a copy of the request, which is freed when `work` is done and cannot make
    /// subrequests. `None` after `on_closed`, unless the request [is saved](Self::save_request_at_close).
    pub fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        // The borrow lasts through `work`, so nothing can close the connection meanwhile.
        let link = self.link.borrow();
        // SAFETY: the connection is open until the copy is dropped, right after `work`.
        let copy = |snapshot| unsafe { DetachedRequest::borrowing(snapshot, self.connection) };
        let request = match &*link {
            Link::Kept(_) => copy(&Snapshot::take(self.kept()?)),
            Link::Released(snapshot) => copy(snapshot),
            Link::Saved(saved) => saved.restore(),
            Link::Closed => return None,
        };
        Some(work(&request))
    }

    pub fn save_request_at_close(&self) {
        self.saves_request.set(true);
    }

    /// See [`Request::connection_value`]. `None` after `on_closed`.
    pub fn connection_value<T: Default + Clone + 'static>(&self) -> Option<T> {
        match &*self.link.borrow() {
            Link::Kept(_) => self.kept().map(Request::connection_value),
            // SAFETY: a released client's connection is open.
            Link::Released(_) => Some(unsafe { of_connection(self.connection) }),
            Link::Saved(_) | Link::Closed => None,
        }
    }

    /// Has `on_timer` called then, in place of any earlier time, or with `None` not at all.
    pub fn set_timer<O: Owner>(owner: &Rc<O>, after: Option<Duration>) {
        unsafe extern "C" fn handler<O: Owner>(event: *mut ngx_event_t) {
            // SAFETY: `data` is the owner, which nginx keeps until the timer is stopped at the close.
            unsafe { share::<O>((*event).data.cast()) }.on_timer();
        }
        let client = Client::of(owner);
        client.stop_timer();
        let Some(after) = after.filter(|_| !client.is_closed.get()) else {
            return;
        };
        if client.timer.get().is_null() {
            client.timer.set(Box::into_raw(Box::new(ngx_event_t {
                data: Rc::as_ptr(owner).cast_mut().cast(),
                ..new_event(handler::<O>)
            })));
        }
        // SAFETY: the event stays where it is until `drop`.
        unsafe {
            (*client.timer.get()).set_cancelable(1);
            ngx_add_timer(client.timer.get(), milliseconds(after).max(1));
        }
    }

    fn stop_timer(&self) {
        let timer = self.timer.get();
        // SAFETY: the event is null or ours.
        unsafe {
            if timer.as_ref().is_some_and(|timer| timer.timer_set() != 0) {
                ngx_del_timer(timer);
            }
        }
    }

    /// Up to `limit` bytes of input; none if there are none yet. For HTTP/1.x.
    pub fn receive(&self, limit: usize) -> Result<Vec<u8>, Gone> {
        // SAFETY: the connection is open.
        unsafe { socket::receive(self.open()?, limit) }
    }

    /// Throws some input away, which is how one learns that a client has left. Returns whether
    /// there was any. If there is more, `on_readable` follows.
    pub fn discard_input(&self) -> Result<bool, Gone> {
        // SAFETY: the connection is open.
        unsafe { socket::discard_input(self.open()?) }
    }

    pub fn is_readable(&self) -> bool {
        // SAFETY: the connection is open.
        self.open()
            .is_ok_and(|connection| unsafe { (*(*connection).read).ready() != 0 })
    }

    /// Writes what the client takes, and keeps the rest. Without `output`, it continues with what
    /// it has kept. Returns whether the client is blocked; `on_writable` then follows.
    #[inline]
    pub fn write(&self, output: Option<&impl Output>) -> Result<bool, Gone> {
        self.flush();
        self.apply_nodelay();
        let connection = self.open()?;
        // The borrow keeps `output`'s methods from closing the connection under the write.
        let _link = self.link.borrow();
        let mut unsent = self.unsent.take();
        let had_unsent = unsent.is_some();
        let is_blocked = match self.kept() {
            Some(request) => filtered::write(
                request,
                self.filters,
                unsent.get_or_insert_default(),
                output,
            ),
            // SAFETY: the connection is open, and writing does not close it.
            None => unsafe { socket::write(connection, &mut unsent, output) },
        };
        self.unsent.set(unsent);
        let is_blocked = is_blocked?;
        // SAFETY: the connection is still open.
        let watch = || unsafe { ngx_handle_write_event((*connection).write, 0) };
        if (is_blocked || had_unsent) && watch() != OK {
            return Err(Gone);
        }
        Ok(is_blocked)
    }

    /// The bytes of output that it keeps.
    pub fn unsent_size(&self) -> usize {
        let unsent = self.unsent.take();
        let pieces = unsent.iter().flat_map(|unsent| &unsent.pieces);
        let size = pieces.map(|piece| piece.len()).sum();
        self.unsent.set(unsent);
        size
    }

    /// How far the client has got with its output.
    pub fn progress(&self) -> OutputProgress {
        let has_socket = self.kept().is_none_or(Request::is_http_1);
        // SAFETY: the connection is open.
        let look = |connection| unsafe { socket::progress(connection, has_socket) };
        self.open().map(look).unwrap_or_default()
    }

    pub fn log(&self, level: Level, message: std::fmt::Arguments<'_>) {
        if let Ok(connection) = self.open() {
            // SAFETY: the connection is open.
            unsafe { log_to((*connection).log, level, message) }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.stop_timer();
        if !self.timer.get().is_null() {
            // SAFETY: `set_timer` made it, and nginx no longer refers to it.
            drop(unsafe { Box::from_raw(self.timer.get()) });
        }
    }
}

/// Another reference to an owner.
///
/// # Safety
///
/// The pointer came from an `Rc` that is still alive.
pub(super) unsafe fn share<O>(owner: *const O) -> Rc<O> {
    // SAFETY: the caller's promise.
    unsafe {
        Rc::increment_strong_count(owner);
        Rc::from_raw(owner)
    }
}

/// Leaves a small write for the next [`write_queue::flush`], if that is possible. Returns whether it was.
#[inline]
pub fn queue<O: Owner>(owner: &Rc<O>, output: &impl Output) -> bool {
    let client = Client::of(owner);
    client.flush();
    let unsent = client.unsent.take();
    let is_direct = unsent.is_none() && client.kept().is_none();
    client.unsent.set(unsent);
    let connection = client.open().ok();
    let connection = connection.filter(|_| is_direct && output.size() <= write_queue::MAX_WRITE);
    // SAFETY: the connection is open.
    let Some(socket) = connection.and_then(|it| unsafe { write_queue::socket_of(it) }) else {
        return false;
    };
    // SAFETY: as above.
    if unsafe { (*client.connection).sent } > 0 {
        client.apply_nodelay();
    }
    client.is_queued.set(true);
    write_queue::push(owner.clone(), socket, output.slices());
    true
}

impl<O: Owner> write_queue::Writer for O {
    #[inline]
    fn wrote(self: Rc<Self>, bytes: &[u8], sent: usize) {
        let client = Client::of(&self);
        client.is_queued.set(false);
        let Ok(connection) = client.open() else {
            return;
        };
        // SAFETY: the connection is open.
        unsafe { (*connection).sent += sent as off_t };
        if sent < bytes.len() {
            self.on_short_write(&bytes[sent..]);
        }
    }
}

/// Tells the owner, once, that the client is closing. Returns the link that the client had, and
/// for a released one the copy of its request that the owner was shown.
pub(super) fn announce_close<O: Owner>(owner: &Rc<O>) -> (Link, Option<DetachedRequest>) {
    let client = Client::of(owner);
    if client.is_closed.replace(true) {
        return (Link::Closed, None);
    }
    client.stop_timer();
    let copy = match &*client.link.borrow() {
        // SAFETY: the connection is closed only after the caller has dropped the copy.
        Link::Released(it) => Some(unsafe { DetachedRequest::borrowing(it, client.connection) }),
        _ => None,
    };
    let mut next = Link::Closed;
    if let Some(request) = copy.as_deref().or(client.kept()) {
        owner.on_closed(request);
        if client.saves_request.get() {
            next = Link::Saved(Box::new(SavedRequest::of(request)));
        }
    }
    (client.link.replace(next), copy)
}

/// Closes the client now, whatever it has not taken.
pub fn close<O: Owner>(owner: &Rc<O>, closing: Closing) {
    let client = Client::of(owner);
    client.flush();
    let Ok(connection) = client.open() else {
        return;
    };
    let is_complete = closing == Closing::Complete;
    // SAFETY: only one call gets the link, and so gets to close. A kept request has the reference
    // that its handler took; a released connection has the one to the owner.
    unsafe {
        if closing == Closing::TimedOut {
            (*connection).set_timedout(1);
        }
        match announce_close(owner) {
            (Link::Kept(raw), _) => {
                let request = Request::from_raw(raw);
                assert!(
                    !request.is_being_polled(),
                    "its handler still borrows the request"
                );
                (*raw).read_event_handler = Some(ngx_http_block_reading);
                let code = if is_complete {
                    client
                        .filters
                        .pass_flag(request, |buffer| buffer.set_last_buf(1))
                } else {
                    // Or a `post_action` would go on to send what is unsent.
                    (*connection).set_error(1);
                    ERROR
                };
                finalize(raw, code);
            }
            (Link::Released(snapshot), Some(copy)) => {
                snapshot.pass_slots_to(&copy);
                copy.log_and_free(is_complete);
                stats::WRITING.add(-1);
                let data = ptr::replace(&raw mut (*connection).data, ptr::null_mut());
                drop(Rc::from_raw(data.cast::<O>()));
                socket::close(connection, is_complete);
                client.unsent.take();
            }
            _ => {}
        }
    }
}
