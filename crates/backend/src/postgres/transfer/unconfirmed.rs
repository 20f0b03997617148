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
pub struct Unconfirmed {
    digests: RefCell<BTreeSet<u64>>,
    /// See [`Self::note_as_shared`].
    shared: RefCell<BTreeSet<u64>>,
}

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
            self.digests.borrow_mut().insert(digest_of(&note));
        })
        .await;
    }

    /// For a header that comes while a new listener waits for its keys. Any server that makes it an offer
    /// has that publish too, but maybe by another key: a copy's depends on the id of its original, which
    /// a listener gets wrong until it has the stream clock.
    pub fn note_as_shared(&self, context: &Context, header: &Header) {
        let key = once::key_of(context, header);
        let digest = key.map(|key| digest(&header.name, key.0, MessageId::default()));
        self.shared.borrow_mut().extend(digest);
    }

    pub fn clear(&self) {
        self.digests.take();
    }

    /// Returns whether the note was unconfirmed.
    pub fn remove(&self, note: &Note) -> bool {
        self.digests.borrow_mut().remove(&digest_of(note))
    }

    /// Forgets an unconfirmed key that another server takes for new, so that it is noted anew.
    pub fn give_way(&self, context: &Context, header: &Header) {
        let mut digests = self.digests.borrow_mut();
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
        self.drain(context, |note| {
            let digest = digest(&note.name, note.key, MessageId::default());
            has_any |= note.seconds > LAST_SECONDS && !self.shared.borrow().contains(&digest);
        })
        .await;
        has_any
    }

    async fn drain(&self, context: &Context, mut visit: impl FnMut(Note)) {
        if !self.digests.borrow().is_empty() {
            once::for_each(context, |note| {
                if self.remove(&note) {
                    visit(note);
                }
            })
            .await;
        }
        self.clear();
        self.shared.take();
    }
}
