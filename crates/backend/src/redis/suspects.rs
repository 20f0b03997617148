//! Decides where one channel's log needs a gap for the losses that [`Workers`] cannot rule out.

use std::cell::Cell;

use nchan_protocol::MessageId;

use super::channel_log::START;
use super::session::Session;
use super::workers::Workers;

pub struct Suspects {
    pub workers: Workers,
    /// The highest suspect id that the log has its gap for.
    known: Cell<MessageId>,
    has_changed_master: Cell<bool>,
}

impl Suspects {
    /// `gap_until` is what an earlier feed has left in the store.
    pub fn new(workers: Workers, gap_until: Option<MessageId>) -> Self {
        Self {
            workers,
            known: Cell::new(gap_until.unwrap_or(START)),
            has_changed_master: Cell::new(false),
        }
    }

    pub fn note_new_master(&self) {
        self.has_changed_master.set(true);
    }

    /// The highest id after which `master` may lack messages of the channel.
    pub fn latest(&self, master: &Session, is_following: bool) -> MessageId {
        match (is_following, self.has_changed_master.get()) {
            (false, _) => self.workers.suspect_on_load(master),
            (true, true) => self.workers.suspect_after_move(),
            (true, false) => self.workers.suspect_while_following(master),
        }
    }

    pub fn has_new(&self, master: &Session) -> bool {
        self.latest(master, true) > self.known.get()
    }

    /// The id after which a log that follows on from `position` needs a gap, or [`START`].
    /// `head` is what the channel's next message will link to.
    pub fn gap_after(
        &self,
        latest: MessageId,
        position: MessageId,
        head: MessageId,
        has_fetched: bool,
    ) -> MessageId {
        if head != position && head <= latest {
            // A publisher's report can move the head, but not past the suspect id: the gap moves too.
            latest
        } else if latest <= self.known.get() {
            START
        } else if has_fetched {
            // Subscribers that this feed has taken past it are told late.
            latest.max(position)
        } else {
            latest
        }
    }

    /// The log has caught up, with its gap for this id.
    pub fn note_told(&self, latest: MessageId) {
        self.known.update(|known| known.max(latest));
    }
}
