//! What one connection may use of its worker. All of its streams and commands draw on the same
//! budget, and one that is over it waits.

use std::cell::{Cell, LazyCell, OnceCell};
use std::ops::Deref;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::{Notify, Semaphore};

/// Most connections use little more than the first two of its limits, so the others take memory
/// only from their first use on.
pub struct Budget {
    /// Names the connection in limits that the workers share, once it has met one.
    pub id: OnceCell<u64>,
    /// The channels that it follows through a backend and that are new to the server. A backend
    /// keeps each for a while after it is left.
    pub new_channels: Rate,
    limits: LazyCell<Box<Limits>>,
}

pub struct Limits {
    /// Bytes of output that the client has not taken. Past it, each stream gets little at a time.
    pub output: Rc<Allowance>,
    /// Bytes of the calls of subscribe and unsubscribe hooks that wait or run. Past it, new
    /// subscriptions wait.
    pub queued_calls: Rc<Allowance>,
    /// A permit for each call of a hook that may run at once. They are given out in order.
    pub running_calls: Semaphore,
    /// Bytes of its streams' requests that a backend has yet to answer, even if the streams have
    /// been cancelled. Past it, the next one waits.
    pub unconfirmed: Rc<Allowance>,
    /// The channels that its streams follow through a backend, each of which takes some kilobytes
    /// here and there. Past it, further subscribers are refused.
    pub remote_channels: Rc<Allowance>,
    /// Each is work for every subscriber of its channels.
    pub inquiries: Rate,
    /// Its one permit goes in turn to the requests that have found the event loop busy.
    pub late_requests: Semaphore,
    /// Its one permit goes in turn to each batch, which can take many times the size of its body.
    pub batches: Semaphore,
    /// The time that its streams' turns have taken.
    pub turns: Stopwatch,
}

impl Budget {
    /// How long a turn of the event loop may have lasted before a connection's further requests
    /// are left for the next one.
    pub const TIME: Duration = Duration::from_millis(2);
    /// Bytes of publishes that a backend has yet to confirm. Past it, the next one waits.
    pub const UNCONFIRMED: usize = 1 << 20;
    /// Bytes of answers that a WebSocket's client has not taken. Past it, its input is not read.
    pub const ANSWERS: usize = 256 << 10;
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            id: OnceCell::new(),
            new_channels: Rate::per_second(2048),
            limits: LazyCell::new(Box::default),
        }
    }
}

impl Deref for Budget {
    type Target = Limits;

    fn deref(&self) -> &Limits {
        &self.limits
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            output: Allowance::new(1 << 20),
            queued_calls: Allowance::new(1 << 20),
            running_calls: Semaphore::new(32),
            unconfirmed: Allowance::new(Budget::UNCONFIRMED),
            remote_channels: Allowance::new(4096),
            inquiries: Rate::per_second(8),
            late_requests: Semaphore::new(1),
            batches: Semaphore::new(1),
            turns: Stopwatch::default(),
        }
    }
}

/// How much of something may happen in a second.
pub struct Rate {
    limit: usize,
    taken: Cell<usize>,
    second_ends: Cell<Duration>,
}

impl Rate {
    pub fn per_second(limit: usize) -> Self {
        Self {
            limit,
            taken: Cell::new(0),
            second_ends: Cell::default(),
        }
    }

    /// Takes `amount` if anything is left. An error is the time after which to try again.
    pub fn take(&self, amount: usize, now: Duration) -> Result<(), Duration> {
        if now >= self.second_ends.get() {
            self.second_ends.set(now + Duration::from_secs(1));
            self.taken.take();
        }
        if self.taken.get() >= self.limit {
            return Err(self.second_ends.get() - now);
        }
        self.taken.update(|taken| taken + amount);
        Ok(())
    }
}

/// Adds up pieces of work that come in quick succession.
#[derive(Default)]
pub struct Stopwatch {
    began: Cell<Option<Instant>>,
    spent: Cell<Duration>,
}

impl Stopwatch {
    pub fn add(&self, start: Instant, end: Instant) {
        // Work that has taken less than half of the time is forgotten.
        let is_recent = |began| start - began < 2 * Budget::TIME;
        if !self.began.get().is_some_and(is_recent) {
            self.began.set(Some(start));
            self.spent.take();
        }
        self.spent.update(|spent| spent + (end - start));
    }

    /// Whether others should have their turn first.
    pub fn is_over(&self) -> bool {
        self.spent.get() > Budget::TIME
    }

    pub fn reset(&self) {
        self.began.take();
        self.spent.take();
    }
}

/// An amount that users take parts of. It can be overdrawn, so that no single piece of work is too
/// large for it; users ask what is left before they take more.
pub struct Allowance {
    limit: usize,
    used: Cell<usize>,
    freed: Notify,
}

impl Allowance {
    pub fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self {
            limit,
            used: Cell::new(0),
            freed: Notify::new(),
        })
    }

    pub fn left(&self) -> usize {
        self.limit.saturating_sub(self.used.get())
    }

    pub fn charge(self: &Rc<Self>, amount: usize) -> Charge {
        self.used.update(|used| used + amount);
        Charge(self.clone(), amount)
    }

    /// Resolves once something is left.
    pub async fn available(&self) {
        while self.left() == 0 {
            self.freed.notified().await;
        }
    }
}

/// A part of an [`Allowance`], given back when it is dropped.
pub struct Charge(Rc<Allowance>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        let Self(allowance, amount) = self;
        let was_used_up = allowance.left() == 0;
        allowance.used.update(|used| used - *amount);
        if was_used_up && allowance.left() > 0 {
            allowance.freed.notify_waiters();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_rate_that_is_used_up_says_when_there_is_more() {
        let (rate, at) = (Rate::per_second(10), Duration::from_millis);
        assert_eq!(rate.take(9, at(5000)), Ok(()));
        assert_eq!(rate.take(100, at(5100)), Ok(()));
        assert_eq!(rate.take(1, at(5300)), Err(at(700)));
        assert_eq!(rate.take(1, at(6000)), Ok(()));
    }

    #[test]
    fn a_stopwatch_adds_up_only_work_that_is_close_together() {
        let (stopwatch, start, piece) = (Stopwatch::default(), Instant::now(), Budget::TIME / 4);
        let work = |at: u32| stopwatch.add(start + at * piece, start + (at + 1) * piece);
        for at in (0..100).step_by(3) {
            work(at);
            assert!(!stopwatch.is_over());
        }
        (200..205).for_each(work);
        assert!(stopwatch.is_over());
        stopwatch.reset();
        assert!(!stopwatch.is_over());
    }

    #[test]
    fn an_overdrawn_allowance_has_its_users_wait_until_enough_is_back() {
        let allowance = Allowance::new(10);
        let (small, large) = (allowance.charge(4), allowance.charge(100));
        let (mut first, mut second) = (pin!(allowance.available()), pin!(allowance.available()));
        assert_eq!(block_on(poll_once(&mut first)), None);
        assert_eq!(block_on(poll_once(&mut second)), None);

        drop(small);
        assert_eq!(allowance.left(), 0);
        assert_eq!(block_on(poll_once(&mut first)), None);

        drop(large);
        assert_eq!(allowance.left(), 10);
        assert_eq!(block_on(poll_once(&mut first)), Some(()));
        assert_eq!(block_on(poll_once(&mut second)), Some(()));
    }
}
