//! The letters of one run, between the client's worker and the crew of all workers.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use nchan_benchmark::Plan;
use nchan_store::Refusal;

use crate::delivery::mail::{self, Mailbox};
use crate::nginx::executor::Signal;

/// Where every worker hears of a new [`Plan`].
pub const PLANS: &[u8] = b"benchmark";

/// What a letter belongs to.
#[derive(Clone, Copy)]
pub enum Stage {
    /// Each worker answers the plan with its slot.
    Roll,
    /// They are sent all of the slots, and answer with nothing, or else with why they failed.
    Subscribe,
    /// They answer with their tallies.
    Run,
}

#[derive(Clone, Copy, Debug)]
pub enum Side {
    Director,
    Crew,
}

impl Side {
    fn address(self, plan: &Plan) -> Vec<u8> {
        format!("benchmark.{}.{self:?}", plan.id).into_bytes()
    }

    pub fn tell(self, plan: &Plan, stage: Stage, letter: &[u8]) -> Result<(), Refusal> {
        mail::send(&self.address(plan), &[letter, &[stage as u8]].concat())
    }

    pub fn is_listening(self, plan: &Plan) -> bool {
        mail::has_readers(&self.address(plan))
    }

    pub fn listen(self, plan: &Plan) -> Result<Line, Refusal> {
        let inbox = Rc::new(Inbox::default());
        let slot = inbox.clone();
        let _mailbox = mail::open(&self.address(plan), move |letter| {
            slot.letters.borrow_mut().push_back(letter.to_vec());
            slot.arrival.raise();
        })?;
        Ok(Line { inbox, _mailbox })
    }
}

#[derive(Default)]
struct Inbox {
    letters: RefCell<VecDeque<Vec<u8>>>,
    arrival: Signal,
}

pub struct Line {
    inbox: Rc<Inbox>,
    _mailbox: Mailbox,
}

impl Line {
    /// Skips the letters of other stages, which come from a worker that missed the roll.
    pub async fn next(&self, stage: Stage) -> Vec<u8> {
        loop {
            while let Some(mut letter) = self.inbox.letters.borrow_mut().pop_front() {
                if letter.pop() == Some(stage as u8) {
                    return letter;
                }
            }
            self.inbox.arrival.wait().await;
        }
    }
}
