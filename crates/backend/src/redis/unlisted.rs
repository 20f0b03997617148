//! In backup mode, the workers of this server that have yet to get on the list in Redis.
//!
//! They take publishes all the same, and Redis would show no trace of them if they died. So they note
//! themselves in the store, and while there is such a note the others stay on the list in their place.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use nchan_protocol::Message;
use nchan_protocol::channel::RESERVED_GROUP;

use crate::interface::{Channel, Publication, RetentionOptions};
use crate::local::{Lease, Local};

/// Has a worker's name after `+` when it starts, and after `-` once that no longer matters.
const NOTES: Channel = reserved(b"unlisted");

const fn reserved(id: &[u8]) -> Channel<'_> {
    let group = RESERVED_GROUP;
    Channel { group, id }
}

pub struct Unlisted {
    local: Rc<dyn Local>,
    worker: Vec<u8>,
    /// While it has a note: that of a channel with its name, which ends with the worker.
    lease: RefCell<Option<Box<dyn Lease>>>,
}

impl Unlisted {
    /// A store that is full logs that, here and below.
    pub fn enter(local: Rc<dyn Local>, worker: &[u8]) -> Self {
        let unlisted = Self {
            lease: local.lease(reserved(worker)).ok().flatten().into(),
            worker: worker.into(),
            local,
        };
        unlisted.append(b'+', worker);
        unlisted
    }

    /// The worker is on the list.
    pub fn leave(&self) {
        if let Some(_lease) = self.lease.take() {
            self.append(b'-', &self.worker);
        }
    }

    /// Whether all workers are on the list, this one too.
    pub fn is_empty(&self) -> bool {
        self.workers().is_empty()
    }

    /// Takes back the notes of workers that have ended. Tells whether there were any.
    pub fn forget_dead(&self) -> bool {
        let mut dead = self.workers();
        dead.retain(|worker| !self.local.state(reserved(worker)).leased);
        dead.iter().for_each(|worker| self.append(b'-', worker));
        !dead.is_empty()
    }

    fn workers(&self) -> BTreeSet<Vec<u8>> {
        let mut workers = BTreeSet::new();
        self.local.read(NOTES, &mut |_, note| match note {
            [b'+', worker @ ..] => _ = workers.insert(worker.to_vec()),
            [_, worker @ ..] => _ = workers.remove(worker),
            [] => {}
        });
        workers
    }

    fn append(&self, sign: u8, worker: &[u8]) {
        let body = &[&[sign], worker].concat();
        let message = Message {
            body,
            ..Message::default()
        };
        let retention = RetentionOptions {
            // Two notes for each of as many workers as nginx can have.
            buffer_length: 2048,
            timeout: 86_400,
            ..RetentionOptions::default()
        };
        let note = Publication::new(message, retention);
        self.local.publish(NOTES, &note).ok();
    }
}
