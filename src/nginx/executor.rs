//! Futures on nginx's event loop. Wakers must be used on nginx's thread only.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};

use async_task::Runnable;
pub use async_task::Task;

use super::Local;
use super::event::{Posted, Slice};

static READY: Local<RefCell<VecDeque<Runnable>>> = Local::new(RefCell::new(VecDeque::new()));
static RUN: Local<Posted> = Local::new(Posted::new(run));

static YIELDED: Local<RefCell<Vec<Waker>>> = Local::new(RefCell::new(Vec::new()));
static RESUME: Local<Posted> = Local::new(Posted::new(|| {
    YIELDED.take().into_iter().for_each(Waker::wake)
}));

static UNFINISHED: Local<Cell<usize>> = Local::new(Cell::new(0));

fn next_ready() -> Option<Runnable> {
    READY.borrow_mut().pop_front()
}

fn run() {
    let slice = Slice::start();
    while let Some(runnable) = next_ready() {
        runnable.run();
        if slice.is_over() {
            return RUN.post_later();
        }
    }
}

/// # Safety
///
/// The task is dropped before anything that the future borrows. The future is then not polled
/// again, but is dropped only later, so its destructor must not use what it borrows.
pub(super) unsafe fn new_task<F: Future>(future: F) -> (Runnable, Task<F::Output>) {
    fn schedule(runnable: Runnable) {
        READY.borrow_mut().push_back(runnable);
        RUN.post();
    }
    // SAFETY: everything stays on this thread, and the caller vouches for the borrows.
    unsafe { async_task::spawn_unchecked(future, schedule) }
}

/// Starts a future after the events at hand. Dropping the task cancels it, unless it is detached.
pub fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
    // SAFETY: it borrows nothing.
    let (runnable, task) = unsafe { new_task(future) };
    runnable.schedule();
    task
}

/// Runs a future now, as far as it gets, and the rest in the background.
pub fn start(future: impl Future<Output = ()> + 'static) {
    // SAFETY: it borrows nothing.
    let (runnable, task) = unsafe { new_task(future) };
    task.detach();
    runnable.run();
}

/// Lets nginx serve its other connections.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        YIELDED.borrow_mut().push(context.waker().clone());
        RESUME.post_later();
        Poll::Pending
    })
    .await;
}

/// A flag that one task can wait for.
#[derive(Default)]
pub struct Signal {
    is_raised: Cell<bool>,
    waker: Cell<Option<Waker>>,
}

impl Signal {
    pub fn raise(&self) {
        self.is_raised.set(true);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Waits until it is raised, and lowers it.
    pub async fn wait(&self) {
        poll_fn(|context| {
            if self.is_raised.take() {
                return Poll::Ready(());
            }
            self.waker.set(Some(context.waker().clone()));
            Poll::Pending
        })
        .await;
    }
}

/// Stands for work that a graceful shutdown waits for.
pub struct Unfinished(());

impl Unfinished {
    pub fn new() -> Self {
        UNFINISHED.set(UNFINISHED.get() + 1);
        Self(())
    }

    pub fn any() -> bool {
        UNFINISHED.get() > 0
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        UNFINISHED.set(UNFINISHED.get() - 1);
    }
}
