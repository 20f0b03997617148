//! Freeing a request that has to wait for its response, and rebuilding it when the wait is over.
//!
//! Whatever happens meanwhile, be it only that the client leaves, brings the request back. So the
//! response, the filters and the log all get a real request on the real connection.

use std::ptr;

use futures_lite::future;
use nginx_sys::*;

use super::executor::{Signal, new_task};
use super::exit::Unfinished;
use super::free::{free_early, restore_buffer};
use super::outcome::{Next, Outcome};
use super::prefetch::Footprint;
use super::raw::{OK, allocated};
use super::request::Request;
use super::snapshot::Snapshot;
use super::{bits, serve, stats};

/// What a handler keeps while its request is parked.
pub trait Parked: 'static {
    /// Resolves when the request is needed again.
    fn wait(&mut self) -> impl Future<Output = ()>;
    /// Takes the place of the handler. The request has lost all that was attached to it.
    fn resume(self, request: &Request) -> impl Future<Output = Outcome>;
}

/// Shows that a request could be parked when its handler was last woken.
pub struct Parking<'a>(&'a Request);

impl Request {
    /// `None` if anything would be lost with the request, as a response header would.
    pub async fn parking(&self) -> Option<Parking<'_>> {
        if !self.is_http_1() || self.parent().is_some() || self.is_detached() {
            return None;
        }
        self.after_handlers().await;
        self.can_park(1).then_some(Parking(self))
    }

    /// A handler has one cleanup while it runs.
    fn can_park(&self, own_cleanups: usize) -> bool {
        let (fields, response) = (self.fields(), &self.fields().headers_out);
        // SAFETY: all of this belongs to the request or its connection.
        unsafe {
            let connection = &*self.connection();
            let (read, write, input) = (&*connection.read, &*connection.write, &*fields.header_in);
            self.get(bits::HEADER_SENT) == 0
                && response.headers.part.nelts == 0
                && response.content_type.len == 0
                && response.override_charset.is_null()
                && fields.err_status == 0
                && fields.posted_requests.is_null()
                && input.pos == input.last
                && read.ready() | read.pending_eof() | read.error() == 0
                && read.timer_set() | write.timer_set() == 0
                && connection.error() | connection.close() == 0
                && self.is_dispensable(own_cleanups)
                // With `listen ... deferred`, nginx may not have watched the socket yet.
                && ngx_handle_read_event(connection.read, 0) == OK
        }
    }
}

impl Parking<'_> {
    /// The handler has to return the outcome at once.
    pub fn park(self, mut parked: impl Parked) -> Outcome {
        let Self(request) = self;
        assert!(
            request.is_being_polled(),
            "only its handler parks a request"
        );
        let raw = request.raw();
        let park = async move {
            let (_unfinished, client_event) = (Unfinished::new(), Signal::default());
            // SAFETY: this runs as the handler ends, with its reference. Nobody cancels the task, so
            // the signal lasts until the request is back.
            let Some(freed) = (unsafe { Freed::new(raw, &client_event) }) else {
                // SAFETY: the request is still there, and this has the reference.
                return unsafe { serve::run(raw, |request| parked.resume(request)) };
            };
            future::or(client_event.wait(), parked.wait()).await;
            // SAFETY: a new request has one reference.
            unsafe { serve::run(freed.rebuild(), |request| parked.resume(request)) };
        };
        let (runnable, task) = new_task(park, Footprint::of_parked(request));
        task.detach();
        Outcome(Next::Successor(runnable))
    }
}

/// What is left of a parked request.
struct Freed {
    snapshot: Snapshot,
    connection: *mut ngx_connection_t,
    http: *mut ngx_http_connection_t,
    /// For reading and for writing. nginx does not export them.
    handlers: [ngx_event_handler_pt; 2],
    client: ngx_str_t,
    keepalive: u32,
    lingering_close: u32,
}

impl Freed {
    /// `None` if the request can no longer be parked.
    ///
    /// # Safety
    ///
    /// The caller has the request's reference, and its handler has ended. The signal outlives the result.
    unsafe fn new(raw: *mut ngx_http_request_t, client_event: &Signal) -> Option<Self> {
        unsafe extern "C" fn on_read_event(event: *mut ngx_event_t) {
            // SAFETY: while this is the handler, the connection's `data` is the signal.
            unsafe {
                &*(*(*event).data.cast::<ngx_connection_t>())
                    .data
                    .cast::<Signal>()
            }
            .raise();
        }
        // SAFETY: the caller's promise. The connection counts as destroyed, as between two requests,
        // which stops `ngx_http_run_posted_requests`.
        unsafe {
            let request = Some(Request::from_raw(raw)).filter(|it| it.can_park(0))?;
            let connection = request.connection();
            let (read, write) = ((*connection).read, (*connection).write);
            let freed = Self {
                connection,
                http: (*raw).http_connection,
                handlers: [(*read).handler, (*write).handler],
                client: (*connection).addr_text,
                keepalive: request.get(bits::KEEPALIVE),
                lingering_close: request.get(bits::LINGERING_CLOSE),
                snapshot: free_early(raw),
            };
            (*connection).data = ptr::from_ref(client_event).cast_mut().cast();
            (*read).handler = Some(on_read_event);
            (*write).handler = Some(ngx_http_empty_handler);
            Some(freed)
        }
    }

    fn rebuild(self) -> *mut ngx_http_request_t {
        let connection = self.connection;
        self.snapshot.prefetch();
        // SAFETY: these are the steps by which nginx starts a connection's next request. Nothing
        // has closed the connection, since its handlers were ours.
        unsafe {
            restore_buffer(connection);
            (*connection).data = self.http.cast();
            let raw = allocated(ngx_http_create_request(connection));
            (*connection).requests -= 1;
            (*connection).data = raw.cast();
            (*connection).set_destroyed(0);
            [
                (*(*connection).read).handler,
                (*(*connection).write).handler,
            ] = self.handlers;
            (*raw).write_event_handler = Some(ngx_http_request_empty_handler);

            let request = Request::from_raw(raw);
            stats::uncount_new_request(request);
            request.set(bits::STAT_WRITING, 1);
            if (*connection).addr_text.data != self.client.data {
                request.attach(OwnAddress::of(connection));
                (*connection).addr_text = self.client;
            }
            self.snapshot.restore(request);
            self.snapshot.pass_slots_to(request);
            request.set(bits::KEEPALIVE, self.keepalive);
            request.set(bits::LINGERING_CLOSE, self.lingering_close);
            raw
        }
    }
}

/// Gives a connection its own address back after a request with a forwarded one, as `realip` does.
struct OwnAddress {
    connection: *mut ngx_connection_t,
    address: (*mut sockaddr, socklen_t, ngx_str_t),
}

impl OwnAddress {
    /// # Safety
    ///
    /// The connection outlives the result.
    unsafe fn of(connection: *mut ngx_connection_t) -> Self {
        // SAFETY: the caller's promise.
        let it = unsafe { &*connection };
        let address = (it.sockaddr, it.socklen, it.addr_text);
        Self {
            connection,
            address,
        }
    }
}

impl Drop for OwnAddress {
    fn drop(&mut self) {
        // SAFETY: the promise made to `of`.
        let it = unsafe { &mut *self.connection };
        (it.sockaddr, it.socklen, it.addr_text) = self.address;
    }
}
