//! Runs an `async fn` as a content handler. If nginx ends the request first, the future is cancelled.

use std::cell::Cell;
use std::ptr;

use nginx_sys::*;

use super::conclusion::conclude;
use super::executor::{Task, Unfinished, new_task};
use super::{DONE, Local, Request, bits};

/// How a handler leaves its request.
#[must_use]
pub struct Outcome(pub(super) Next);

pub(super) enum Next {
    Finalize(ngx_int_t),
    /// The response lacks only its end.
    Conclude,
    /// A client has adopted it.
    Nothing,
}

impl Outcome {
    pub(super) fn code(code: ngx_int_t) -> Self {
        Self(Next::Finalize(code))
    }

    /// nginx's own error page, open to `error_page`.
    pub fn page(status: u16) -> Self {
        Self::code(status as ngx_int_t)
    }
}

pub trait Handler {
    /// The future may be dropped after the request is gone, so nothing in it may use the request in
    /// its destructor. [Attach](Request::attach) what has to end with the request.
    fn handle(request: &Request) -> impl Future<Output = Outcome>;
}

/// The connection whose handlers nginx is in the middle of.
static HANDLING: Local<Cell<*mut ngx_connection_t>> = Local::new(Cell::new(ptr::null_mut()));

/// Wraps what is called from one of nginx's own handlers for `connection`.
pub(super) fn within_handler<T>(connection: *mut ngx_connection_t, work: impl FnOnce() -> T) -> T {
    let outer = HANDLING.replace(connection);
    let result = work();
    HANDLING.set(outer);
    result
}

/// Runs the subrequests and terminations that have been posted, unless nginx is about to.
///
/// # Safety
///
/// `connection` has or has just had a request, which may be freed afterwards.
pub(super) unsafe fn run_posted(connection: *mut ngx_connection_t) {
    if HANDLING.get() != connection {
        // SAFETY: the caller's promise.
        within_handler(connection, || unsafe {
            ngx_http_run_posted_requests(connection)
        });
    }
}

/// # Safety
///
/// The caller holds one of the request's references, and does not use the request again.
pub(super) unsafe fn finalize(request: *mut ngx_http_request_t, code: ngx_int_t) {
    // SAFETY: the caller's promise. Connections are reused, not freed, within an event.
    unsafe {
        let connection = (*request).connection;
        ngx_http_finalize_request(request, code);
        run_posted(connection);
    }
}

/// Attached to a request for the sake of its destructor.
struct Running(#[expect(dead_code, reason = "dropping it cancels the handler")] Task<()>);

pub(super) unsafe extern "C" fn content_handler<H: Handler>(
    raw: *mut ngx_http_request_t,
) -> ngx_int_t {
    // SAFETY: the task is cancelled when the request's pool goes, and `Handler` rules out
    // destructors that use the request. The reference taken here is the one that it gives back.
    unsafe {
        let request = Request::from_raw(raw);
        let main = request.main();
        main.set(bits::COUNT, main.get(bits::COUNT) + 1);
        let (runnable, task) = new_task(async move {
            let _unfinished = Unfinished::new();
            match H::handle(request).await.0 {
                Next::Finalize(code) => finalize(raw, code),
                Next::Conclude => conclude(raw),
                Next::Nothing => {}
            }
        });
        request.attach(Running(task));
        within_handler(request.connection(), || runnable.run());
    }
    DONE
}

impl Request {
    /// Calls `last_words` when nginx ends the request, however it does, before the access log is written.
    pub fn on_end(&self, last_words: fn(&Request)) {
        struct Call(*mut ngx_http_request_t, fn(&Request));
        unsafe extern "C" fn handler(call: *mut std::ffi::c_void) {
            // SAFETY: it was written below, and request cleanups run before anything is freed.
            let (request, last_words) = unsafe {
                let Call(request, last_words) = call.cast::<Call>().read();
                (Request::from_raw(request), last_words)
            };
            last_words(request);
        }
        // SAFETY: the cleanup comes with aligned memory of the size asked for.
        unsafe {
            let cleanup =
                &mut *super::allocated(ngx_http_cleanup_add(self.raw(), size_of::<Call>()));
            cleanup
                .data
                .cast::<Call>()
                .write(Call(self.raw(), last_words));
            cleanup.handler = Some(handler);
        }
    }

    /// Loads the request into the processor's cache. After a long wait, answering it would miss the
    /// cache line by line; here those misses overlap.
    pub fn warm(&self) {
        let touch = |start: *const u8, len: usize| {
            for offset in (0..len).step_by(64) {
                // SAFETY: it lies within memory of the request's, and the value is not looked at.
                unsafe {
                    start
                        .add(offset)
                        .cast::<std::mem::MaybeUninit<u8>>()
                        .read_volatile()
                };
            }
        };
        touch(self.raw().cast(), size_of::<ngx_http_request_t>());
        touch(self.connection().cast(), size_of::<ngx_connection_t>());
        // SAFETY: a pool is a list of blocks, each in use up to `last`.
        let blocks =
            unsafe { std::iter::successors(self.pool().as_ref(), |block| block.d.next.as_ref()) };
        for block in blocks {
            let len = (block.d.last.addr() - ptr::from_ref(block).addr()).min(768);
            touch(block.d.last.wrapping_sub(len), len);
        }
    }

    /// From now on, nginx ends the request as soon as the client goes away.
    pub fn end_on_disconnect(&self) {
        // SAFETY: the handler is nginx's own for this purpose, and the event is the connection's.
        unsafe {
            (*self.raw()).read_event_handler = Some(ngx_http_test_reading);
            let read = (*self.connection()).read;
            // It may have gone while nobody was listening.
            if (*read).pending_eof() | (*read).error() | (*self.connection()).error() != 0 {
                ngx_post_event(read, &raw mut ngx_posted_events);
            }
        }
    }
}
