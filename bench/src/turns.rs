//! Has the servers of a round take turns, so that a change in the machine's speed meets them all alike.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex};
use std::thread;

/// Runs each job in a thread of its own. Only one runs at a time, until it ends or passes its turn.
pub fn take_turns<J: Send, T: Send>(jobs: Vec<J>, run: impl Fn(J, &Turn) -> T + Sync) -> Vec<T> {
    let queue = Queue {
        waiting: Mutex::new((0..jobs.len()).collect()),
        changed: Condvar::new(),
    };
    let (queue, run) = (&queue, &run);
    thread::scope(|scope| {
        let start = |(index, job)| {
            scope.spawn(move || {
                let turn = Turn { queue, index };
                turn.wait();
                run(job, &turn)
            })
        };
        let threads: Vec<_> = jobs.into_iter().enumerate().map(start).collect();
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|it| it.expect("no job panics")).collect()
    })
}

struct Queue {
    /// The jobs that have not ended. It is the first one's turn.
    waiting: Mutex<VecDeque<usize>>,
    changed: Condvar,
}

impl Queue {
    fn change(&self, change: impl FnOnce(&mut VecDeque<usize>)) {
        change(&mut self.waiting.lock().expect("no change panics"));
        self.changed.notify_all();
    }
}

pub struct Turn<'a> {
    queue: &'a Queue,
    index: usize,
}

impl Turn<'_> {
    /// Returns once each of the other jobs has had a turn.
    pub fn pass(&self) {
        self.queue.change(|waiting| waiting.rotate_left(1));
        self.wait();
    }

    fn wait(&self) {
        let Queue { waiting, changed } = self.queue;
        let waiting = waiting.lock().expect("no change panics");
        drop(changed.wait_while(waiting, |it| it.front() != Some(&self.index)));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.queue.change(|waiting| _ = waiting.pop_front());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_alternate_until_each_ends() {
        let order = Mutex::new(String::new());
        let lengths = take_turns(vec!["aaa", "b", "cc"], |job, turn| {
            for letter in job.chars() {
                order.lock().unwrap().push(letter);
                turn.pass();
            }
            job.len()
        });
        assert_eq!(lengths, [3, 1, 2]);
        assert_eq!(order.into_inner().unwrap(), "abcaca");
    }
}
