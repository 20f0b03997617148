//! Runs an `async fn` as a content handler.
//!
//! If the request ends first, the future is dropped at that moment, while the request is still
//! whole. So a handler's destructors may use the request.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::future::poll_fn;
use std::pin::Pin;
use std::ptr;
use std::task::{Context, Poll, Waker};

use nginx_sys::*;

use super::batched_finalize::batched_finalize;
use super::bits;
use super::executor::{Signal, Task, new_task};
use super::exit::Unfinished;
use super::finalize::{finalize, run_posted, within_handler};
use super::outcome::{Next, Outcome};
use super::prefetch::Footprint;
use super::raw::{DONE, OK, allocated};
use super::request::Request;

pub trait Handler: 'static {
    fn handle(request: &Request) -> impl Future<Output = Outcome>;
}

/// A handler's future, in the request's pool. It holds one of the request's references.
struct Running<F: ?Sized> {
    request: *mut ngx_http_request_t,
    /// The entry that cancels the future when nginx ends the request.
    cleanup: *mut ngx_http_cleanup_t,
    is_cancelled: Cell<bool>,
    /// Its reference has passed to a client, which finalizes the request in its place.
    is_adopted: Cell<bool>,
    input_overflow: Signal,
    /// Set while the future waits for [nginx's handlers to return](Request::after_handlers).
    waker: Cell<Option<Waker>>,
    /// Dropping it with the pool keeps the executor from polling again.
    task: Cell<Option<Task<()>>>,
    future: RefCell<F>,
}

/// A future that can be dropped where it is pinned.
trait Cancelable {
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome>;
    fn cancel(self: Pin<&mut Self>);
}

impl<F: Future<Output = Outcome>> Cancelable for Option<F> {
    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Outcome> {
        self.as_pin_mut()
            .map_or(Poll::Pending, |future| future.poll(context))
    }

    fn cancel(mut self: Pin<&mut Self>) {
        self.set(None);
    }
}

/// Lets the request's handlers find its [`Running`] without knowing the future's type.
#[derive(Clone, Copy)]
struct Handle(*const Running<dyn Cancelable>);

impl Running<dyn Cancelable> {
    /// Drops the future, or has that done as soon as it has been polled.
    fn cancel(&self) {
        self.is_cancelled.set(true);
        if let Ok(mut future) = self.future.try_borrow_mut() {
            // SAFETY: nothing moves the future, and the cleanup lies in the same pool.
            unsafe {
                (*self.cleanup).handler = None;
                Pin::new_unchecked(&mut *future).cancel();
            }
        }
    }
}

impl Handle {
    /// # Safety
    ///
    /// The request's pool is live. It may be gone when this returns.
    unsafe fn poll(self, context: &mut Context<'_>) -> Poll<()> {
        // SAFETY: the caller's promise. nginx only posts a request's end while one of its handlers
        // runs, so the pool lasts until the calls at the bottom. Nothing moves the future.
        unsafe {
            let running = &*self.0;
            if running.is_cancelled.get() {
                return Poll::Ready(());
            }
            let (request, connection) = (running.request, (*running.request).connection);
            let poll = within_handler(connection, || {
                Pin::new_unchecked(&mut *running.future.borrow_mut()).poll(context)
            });
            let is_terminated = running.is_cancelled.get();
            if poll.is_ready() || is_terminated {
                running.cancel();
            }
            let progress = if poll.is_ready() {
                Poll::Ready(())
            } else {
                Poll::Pending
            };
            match poll {
                _ if is_terminated || running.is_adopted.get() => run_posted(connection),
                Poll::Ready(Outcome(Next::Finalize(code))) => finalize(request, code),
                Poll::Ready(Outcome(Next::BatchedFinalize)) => batched_finalize(request),
                Poll::Ready(Outcome(Next::Successor(task))) => _ = task.run(),
                Poll::Ready(Outcome(Next::Nothing)) | Poll::Pending => run_posted(connection),
            }
            progress
        }
    }
}

pub(super) unsafe extern "C" fn content_handler<H: Handler>(
    raw: *mut ngx_http_request_t,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, and runs its posted requests afterwards.
    unsafe {
        let request = Request::from_raw(raw);
        let main = request.main();
        main.set(bits::COUNT, main.get(bits::COUNT) + 1);
        within_handler(request.connection(), || {
            run(raw, |request| H::handle(request))
        });
    }
    DONE
}

/// Runs a handler now, as far as it gets, and the rest in the background.
///
/// # Safety
///
/// The caller passes one of the request's references on, and does not use the request again.
/// `handle` lets the request out only in its future.
pub(super) unsafe fn run<F: Future<Output = Outcome> + 'static>(
    raw: *mut ngx_http_request_t,
    handle: impl FnOnce(&'static Request) -> F + 'static,
) {
    unsafe extern "C" fn on_end(handle: *mut c_void) {
        // SAFETY: it was attached below, and request cleanups run before the pool's.
        unsafe { (*(*handle.cast::<Handle>()).0).cancel() }
    }
    // SAFETY: the future is dropped by the cleanup at the latest, and its task with the pool, so
    // neither outlives the request. `poll` gives the reference back.
    unsafe {
        let request: &'static Request = Request::from_raw(raw);
        let cleanup = allocated(ngx_http_cleanup_add(raw, 0));
        let running = request.attach(Running {
            request: raw,
            cleanup,
            is_cancelled: Cell::new(false),
            is_adopted: Cell::new(false),
            input_overflow: Signal::default(),
            waker: Cell::new(None),
            task: Cell::new(None),
            future: RefCell::new(Some(async move {
                let _unfinished = Unfinished::new();
                handle(request).await
            })),
        });
        let handle = request.attach(Handle(running));
        (*cleanup).handler = Some(on_end);
        (*cleanup).data = ptr::from_ref(handle).cast_mut().cast();

        let (handle, footprint) = (*handle, Footprint::of(request, running));
        let (runnable, task) = new_task(poll_fn(move |context| handle.poll(context)), footprint);
        running.task.set(Some(task));
        runnable.run();
    }
}

impl Request {
    fn running(&self) -> Option<&Running<dyn Cancelable>> {
        // SAFETY: the handle points into the request's pool.
        self.attached::<Handle>()
            .map(|handle| unsafe { &*handle.0 })
    }

    /// Whether the caller is its own handler, under which it must not be freed.
    pub(super) fn is_being_polled(&self) -> bool {
        self.running()
            .is_some_and(|it| it.future.try_borrow().is_err())
    }

    /// Takes the running handler's reference, so that it will not finalize the request.
    pub(super) fn take_reference(&self) {
        let running = self.running().filter(|_| self.is_being_polled());
        let running = running.expect("only its handler adopts a request");
        assert!(
            !running.is_adopted.replace(true),
            "a request is adopted once"
        );
    }

    /// Whether its handler is still at work on it.
    pub(super) fn is_being_handled(&self) -> bool {
        self.running()
            .is_some_and(|it| !it.is_cancelled.get() && !it.is_adopted.get())
    }

    /// Drops the handler's future, whose reference the caller then has.
    pub(super) fn cancel_handler(&self) {
        if let Some(running) = self.running() {
            running.cancel();
        }
    }

    /// Lets the handlers of nginx that led to the request's own return, and goes on as the last thing
    /// in that event. By then nginx has given up its reference, and the request is still in the
    /// processor's cache.
    pub(super) async fn after_handlers(&self) {
        unsafe extern "C" fn on_posted(raw: *mut ngx_http_request_t) {
            // SAFETY: nginx passes a live request, and checks whether it is gone afterwards.
            unsafe {
                (*raw).write_event_handler = Some(ngx_http_request_empty_handler);
                let request = Request::from_raw(raw);
                if let Some(&handle) = request.attached::<Handle>()
                    && let Some(waker) = (*handle.0).waker.take()
                {
                    let poll = || handle.poll(&mut Context::from_waker(&waker));
                    _ = within_handler(request.connection(), poll);
                }
            }
        }
        let Some(running) = self.running() else {
            return;
        };
        // SAFETY: the handler gets this request.
        unsafe {
            (*self.raw()).write_event_handler = Some(on_posted);
            assert!(
                ngx_http_post_request(self.raw(), ptr::null_mut()) == OK,
                "out of memory"
            );
        }
        let mut has_waited = false;
        poll_fn(|context| {
            if std::mem::replace(&mut has_waited, true) {
                return Poll::Ready(());
            }
            running.waker.set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await;
    }

    /// For the read handler to tell the future that [input has piled up](Self::watch_client).
    pub(super) fn input_overflow(&self) -> Option<&Signal> {
        self.running().map(|running| &running.input_overflow)
    }
}
