//! The taking side of a transfer: asks one server for its pages, and adds their notes to the store.

use std::cell::{Cell, RefCell};
use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use tokio::sync::Notify;

use super::message::Message;
use super::unconfirmed::Unconfirmed;
use super::{Listening, QUEUE};
use crate::host::Level;
use crate::postgres::context::Context;
use crate::postgres::socket::Failure;
use crate::postgres::timing::TIMEOUT;
use crate::postgres::{doubts, once};

/// A request for a page is repeated this often, since a reload of the other server can drop it.
const ASK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Fetch {
    context: Rc<Context>,
    /// The id of the page that it waits for.
    awaited: Cell<Option<u64>>,
    /// That page.
    inbox: RefCell<VecDeque<Message>>,
    arrived: Notify,
    /// The names that have been deleted during the transfer. A page may be older than that.
    deleted: RefCell<HashSet<String>>,
}

impl Fetch {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            awaited: Cell::new(None),
            inbox: RefCell::default(),
            arrived: Notify::new(),
            deleted: RefCell::default(),
        }
    }

    pub fn note_delete(&self, name: &str) {
        self.deleted.borrow_mut().insert(name.into());
    }

    pub fn forget_deletes(&self) {
        self.deleted.take();
    }

    /// Keeps the message if it is a part of the page that it waits for.
    pub fn hear(&self, message: Message) {
        if let Message::Doubts(id, _) | Message::Notes(id, _) | Message::End(id, _) = message
            && self.awaited.get() == Some(id)
            && self.inbox.borrow().len() < QUEUE
        {
            self.inbox.borrow_mut().push_back(message);
            self.arrived.notify_one();
        }
    }

    /// Adds another server's keys to its own. Returns `false` if that has stopped answering.
    pub async fn copy(
        &self,
        listener: &impl Listening,
        address: u64,
        unconfirmed: &Unconfirmed,
    ) -> Result<bool, Failure> {
        self.forget_deletes();
        let mut next = Some(0);
        while let Some(cursor) = next {
            let page = self.ask(listener, address, cursor, unconfirmed).await?;
            self.awaited.set(None);
            match page {
                Some(after) if after.is_none_or(|after| after > cursor) => next = after,
                _ => {
                    self.context.log(Level::Error, format_args!(
                        "another server has stopped passing on its idempotency keys, so all are asked again"
                    ));
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Takes one page and gives the cursor of the next, or `None` if it does not come.
    async fn ask(
        &self,
        listener: &impl Listening,
        address: u64,
        cursor: usize,
        unconfirmed: &Unconfirmed,
    ) -> Result<Option<Option<usize>>, Failure> {
        let (host, id) = (&self.context.host, self.context.new_id());
        self.inbox.take();
        self.awaited.set(Some(id));
        let ask = Message::Ask {
            address,
            id,
            cursor,
        }
        .statement(&self.context);
        for _ in 0..TIMEOUT.div_duration_f32(ASK_INTERVAL) as u32 {
            listener.execute(&ask).await?;
            if let Some(next) = host
                .timeout(ASK_INTERVAL, self.take_page(unconfirmed))
                .await
            {
                return Ok(Some(next));
            }
        }
        Ok(None)
    }

    /// Gives the cursor of the next.
    async fn take_page(&self, unconfirmed: &Unconfirmed) -> Option<usize> {
        loop {
            let message = self.inbox.borrow_mut().pop_front();
            match message {
                Some(Message::Notes(_, mut notes)) => {
                    notes.retain(|note| !self.deleted.borrow().contains(&note.name));
                    for note in &mut notes {
                        once::adopt(&self.context, note);
                        unconfirmed.remove(note);
                    }
                    future::yield_now().await;
                }
                Some(Message::Doubts(_, doubts)) => doubts::add(&self.context, doubts),
                Some(Message::End(_, next)) => return next,
                Some(_) => {}
                None => self.arrived.notified().await,
            }
        }
    }
}
