//! The giving side of a transfer: the offers and the pages that a listener owes to other servers.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;

use tokio::sync::Notify;

use super::message::{Message, NOTES_AT_ONCE};
use super::{Listening, push_bounded};
use crate::postgres::context::Context;
use crate::postgres::doubts::{self, Doubts};
use crate::postgres::once;
use crate::postgres::socket::Failure;

/// A page ends once it has this many notes, or has taken this many steps through the store.
const PAGE_NOTES: usize = 1000;
const PAGE_STEPS: usize = 128;

/// What a listener has yet to send.
#[derive(PartialEq)]
pub enum Duty {
    /// The statement of an offer without keys.
    Offer(String),
    Page {
        id: u64,
        cursor: usize,
    },
}

#[derive(Default)]
pub struct Duties {
    queue: RefCell<VecDeque<Duty>>,
    pushed: Notify,
}

impl Duties {
    pub fn push(&self, duty: Duty) {
        if !self.queue.borrow().contains(&duty) {
            push_bounded(&self.queue, duty);
            self.pushed.notify_one();
        }
    }

    /// This goes on during a copy, for two servers may copy from each other.
    pub async fn run(
        &self,
        context: &Context,
        listener: &impl Listening,
        pending_doubts: &Cell<Doubts>,
    ) -> Result<Infallible, Failure> {
        loop {
            let duty = self.queue.borrow_mut().pop_front();
            match duty {
                Some(Duty::Offer(offer)) => listener.execute(&(listener.marker() + &offer)).await?,
                Some(Duty::Page { id, cursor }) => {
                    let doubts = doubts::load(context).union(pending_doubts.get());
                    listener.execute(&page(context, id, cursor, doubts)).await?;
                }
                None => self.pushed.notified().await,
            }
        }
    }
}

/// The statements that send a page.
fn page(context: &Context, id: u64, cursor: usize, doubts: Doubts) -> String {
    let (mut notes, mut next) = (Vec::new(), Some(cursor));
    for _ in 0..PAGE_STEPS {
        match next {
            Some(cursor) if notes.len() < PAGE_NOTES => {
                next = once::list_some(context, cursor, &mut notes);
            }
            _ => break,
        }
    }
    let parts = notes.chunks(NOTES_AT_ONCE);
    let messages = parts.map(|part| Message::Notes(id, part.to_vec()));
    let messages = std::iter::once(Message::Doubts(id, doubts)).chain(messages);
    let messages = messages.chain([Message::End(id, next)]);
    messages.map(|message| message.statement(context)).collect()
}
