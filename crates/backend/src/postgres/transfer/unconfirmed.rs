//! The notes that a server had when a transfer began, and that no page has had yet.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use nchan_protocol::{IdempotencyKey, MessageId};

use crate::postgres::context::Context;
use crate::postgres::control::Header;
use crate::postgres::once::{self, Note};

/// The other server may lack a note that has no more seconds left, just because its own ran out first.
const LAST_SECONDS: u32 = 2;

#[derive(Default)]
pub struct Unconfirmed(RefCell<BTreeSet<u64>>);

/// It covers the id, so a key that is noted anew is not taken for the old one.
fn digest(name: &str, key: [u8; 16], id: MessageId) -> u64 {
    let mut hasher = DefaultHasher::new();
    (name, key, id.time, id.tag).hash(&mut hasher);
    hasher.finish()
}

fn digest_of(note: &Note) -> u64 {
    digest(&note.name, note.key, note.answer.last_id)
}

impl Unconfirmed {
    /// Takes in all of this server's notes.
    pub async fn fill(&self, context: &Context) {
        once::for_each(context, |note| {
            self.0.borrow_mut().insert(digest_of(&note));
        })
        .await;
    }

    pub fn clear(&self) {
        self.0.take();
    }

    /// Returns whether the note was unconfirmed.
    pub fn remove(&self, note: &Note) -> bool {
        self.0.borrow_mut().remove(&digest_of(note))
    }

    /// Forgets an unconfirmed key that another server takes for new, so that it is noted anew.
    pub fn give_way(&self, context: &Context, header: &Header) {
        let mut digests = self.0.borrow_mut();
        if !digests.is_empty()
            && let Some((key, id)) = once::unknown_to_sender(context, header)
            && digests.remove(&digest(&header.name, key.0, id))
        {
            once::forget_key(context, &header.name, key);
        }
    }

    /// Drops the notes from the store.
    pub async fn forget(&self, context: &Context) {
        self.drain(context, |note| {
            once::forget_key(context, &note.name, IdempotencyKey(note.key));
        })
        .await;
    }

    /// Leaves the notes in the store. Returns whether any is worth passing on.
    pub async fn keep(&self, context: &Context) -> bool {
        let mut has_any = false;
        self.drain(context, |note| has_any |= note.seconds > LAST_SECONDS)
            .await;
        has_any
    }

    async fn drain(&self, context: &Context, mut visit: impl FnMut(Note)) {
        if !self.0.borrow().is_empty() {
            once::for_each(context, |note| {
                if self.remove(&note) {
                    visit(note);
                }
            })
            .await;
        }
        self.clear();
    }
}
