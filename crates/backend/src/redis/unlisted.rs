//! In backup mode, the workers of this server that have yet to get on the list in Redis.
//!
//! They take publishes all the same, and Redis would show no trace of them if they died. So they note
//! themselves in the store, and while there is such a note the others stay on the list in their place.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::rc::Rc;

use nchan_protocol::Message;
use nchan_protocol::channel::RESERVED_GROUP;

use crate::interface::{Channel, Publication, RetentionOptions};
use crate::local::Local;

/// A worker appends its name once as it starts, and again to take that back.
const NOTES: Channel = Channel {
    group: RESERVED_GROUP,
    id: b"unlisted",
};

pub struct Unlisted {
    local: Rc<dyn Local>,
    worker: Vec<u8>,
    is_noted: Cell<bool>,
}

impl Unlisted {
    pub fn enter(local: Rc<dyn Local>, worker: &[u8]) -> Self {
        let (worker, is_noted) = (worker.to_vec(), Cell::new(false));
        let unlisted = Self {
            local,
            worker,
            is_noted,
        };
        unlisted.is_noted.set(unlisted.append(b'+'));
        unlisted
    }

    /// The worker is on the list, or ends with no copy lost.
    pub fn leave(&self) {
        if self.is_noted.get() && self.append(b'-') {
            self.is_noted.set(false);
        }
    }

    /// Whether another worker has a note.
    pub fn has_others(&self) -> bool {
        let mut others = BTreeSet::new();
        self.local.read(NOTES, &mut |_, note| match note {
            [b'+', worker @ ..] if *worker != self.worker => _ = others.insert(worker.to_vec()),
            [_, worker @ ..] => _ = others.remove(worker),
            [] => {}
        });
        !others.is_empty()
    }

    /// A store that is full logs that.
    fn append(&self, sign: u8) -> bool {
        let body = &[&[sign], &*self.worker].concat();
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
        self.local.publish(NOTES, &note).is_ok()
    }
}
