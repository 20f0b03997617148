//! A stream's part in the time and memory of a connection that has other streams.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Instant;

use nchan_connection::{Budget, Charge};
use nchan_store::Resource;

use crate::broker::budget;

/// What one of the streams of an HTTP/2 or HTTP/3 connection has of that connection's budget.
pub struct Share {
    pub budget: Rc<Budget>,
    /// For its unsent output.
    pub charge: Cell<Option<Charge>>,
    /// Its turn has been put off.
    is_waiting: Cell<bool>,
}

impl Share {
    pub fn new(budget: Rc<Budget>) -> Self {
        Self {
            budget,
            charge: Cell::new(None),
            is_waiting: Cell::new(false),
        }
    }

    /// Gives the stream its turn, if the connection has time left. Returns whether the turn has just
    /// been put off, until [`end_wait`](Self::end_wait).
    pub fn take_turn(&self, deliver: impl FnOnce()) -> bool {
        if self.is_waiting.get() {
            return false;
        }
        let turns = &self.budget.turns;
        if turns.is_over() {
            budget::count_wait(Resource::Time);
            self.is_waiting.set(true);
            return true;
        }
        let start = Instant::now();
        deliver();
        turns.add(start, Instant::now());
        false
    }

    pub fn end_wait(&self) {
        self.budget.turns.reset();
        self.is_waiting.set(false);
    }
}
