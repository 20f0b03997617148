//! Futures on nginx's event loop.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::event::Posted;
use super::local::{Local, assert_nginx_thread};
use super::prefetch::Footprint;

pub type Task<T> = async_task::Task<T, Footprint>;
pub(super) type Runnable = async_task::Runnable<Footprint>;

/// How long one piece of work may keep nginx from its other connections.
const SLICE: Duration = Duration::from_micros(400);

/// The clock is read once for this many bytes of small steps, where each counts as at least a sixteenth.
const UNTIMED: usize = 16 << 10;

/// A share of the event loop's time, from now on.
pub struct Slice {
    end: Instant,
    /// The bytes that have been handled since the clock was last read.
    untimed: usize,
}

impl Slice {
    pub fn start() -> Self {
        Self {
            end: Instant::now() + SLICE,
            untimed: 0,
        }
    }

    pub fn is_over(&self) -> bool {
        Instant::now() >= self.end
    }

    /// If it is over, lets nginx serve its other connections and starts anew.
    pub async fn pace(&mut self) {
        if self.is_over() {
            yield_now().await;
            *self = Self::start();
        }
    }

    /// Counts a step whose time grows only with these bytes, and says whether to [pace](Self::pace)
    /// now. For a small step, reading the clock would take longer than the step.
    #[inline]
    pub fn is_due_after(&mut self, bytes: usize) -> bool {
        self.untimed += bytes.max(UNTIMED / 16);
        let is_due = self.untimed >= UNTIMED;
        if is_due {
            self.untimed = 0;
        }
        is_due
    }
}

static READY: Local<RefCell<VecDeque<Runnable>>> = Local::new(RefCell::new(VecDeque::new()));
/// Tasks that go on after [`yield_now`]. However many there are, they do not hold up those in `READY`.
static RESUMED: Local<RefCell<VecDeque<Runnable>>> = Local::new(RefCell::new(VecDeque::new()));
static RUN: Local<Posted> = Local::new(Posted::new(run));
static IS_RUNNING: Local<Cell<bool>> = Local::new(Cell::new(false));

static YIELDED: Local<RefCell<Vec<Waker>>> = Local::new(RefCell::new(Vec::new()));
static RESUME: Local<Posted> = Local::new(Posted::new(resume));

/// Has nginx run the tasks that were spawned before its event loop began. Otherwise its first wait
/// would last until some client came.
pub(super) fn begin() {
    RESUME.post_later();
}

fn resume() {
    let others = READY.borrow().len();
    YIELDED.take().into_iter().for_each(Waker::wake);
    (RESUMED.borrow_mut()).extend(READY.borrow_mut().drain(others..));
}

/// Each queue gets a slice, so that neither can starve the other.
fn run() {
    IS_RUNNING.set(true);
    for queue in [&READY, &RESUMED] {
        if queue.borrow().is_empty() {
            continue;
        }
        let (next, slice) = (|| queue.borrow_mut().pop_front(), Slice::start());
        while let Some(runnable) = next() {
            prefetch_next(&queue.borrow());
            runnable.run();
            if slice.is_over() {
                break;
            }
        }
    }
    IS_RUNNING.set(false);
    if !READY.borrow().is_empty() || !RESUMED.borrow().is_empty() {
        RUN.post_later();
    }
}

/// A task's footprint is itself cold, so it is loaded one step earlier.
fn prefetch_next(queue: &VecDeque<Runnable>) {
    if let Some(next) = queue.front() {
        next.metadata().prefetch();
    }
    if let Some(later) = queue.get(1) {
        later.metadata().prefetch_self();
    }
}

pub(super) fn new_task<F: Future + 'static>(
    future: F,
    footprint: Footprint,
) -> (Runnable, Task<F::Output>) {
    fn schedule(runnable: Runnable) {
        READY.borrow_mut().push_back(runnable);
        // Posted from within, it would run again before nginx has looked for I/O.
        if !IS_RUNNING.get() {
            RUN.post();
        }
    }
    assert_nginx_thread();
    let builder = async_task::Builder::new().metadata(footprint);
    // SAFETY: the future borrows nothing. It is run and dropped only from the queue, and `Local`
    // stops any other thread that would use a waker to reach that.
    unsafe { builder.spawn_unchecked(|_| future, schedule) }
}

/// Starts a future after the events at hand. Dropping the task cancels it, unless it is detached.
pub fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
    let (runnable, task) = new_task(future, Footprint::default());
    runnable.schedule();
    task
}

/// Runs a future now, as far as it gets, and the rest in the background.
pub fn start(future: impl Future<Output = ()> + 'static) {
    let (runnable, task) = new_task(future, Footprint::default());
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
