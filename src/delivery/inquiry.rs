//! Has a channel's subscribers, in all workers, describe themselves.

use std::cell::RefCell;

use nchan_protocol::pack::{Packer, Unpacker};
use nchan_store::{Key, Refusal};

use super::mail::{self, Mailbox};
use super::{Notice, main, with_hub};
use crate::nginx::Local;
use crate::nginx::event::Slice;
use crate::nginx::executor::spawn;

const ADDRESS: &[u8] = b"inquiries";

static MAILBOX: Local<RefCell<Option<Mailbox>>> = Local::new(RefCell::new(None));

pub fn ask(key: Key<'_>, number: u64) -> Result<(), Refusal> {
    let mut question = Packer::new(key.group);
    question.text(key.id);
    question.number(key.space.into());
    question.number(number);
    mail::send(ADDRESS, &question.finish())
}

/// Opens the mailbox for questions, unless it is open. That fails while memory is full.
pub(super) fn listen() {
    if main().has_inquiries && !MAILBOX.borrow().as_ref().is_some_and(Mailbox::is_open) {
        let deliver = |question: &[u8]| {
            let question = question.to_vec();
            spawn(async move { pass_on(&question).await }).detach();
        };
        MAILBOX.replace(mail::open(ADDRESS, deliver).ok());
    }
}

async fn pass_on(question: &[u8]) {
    let mut question = Unpacker::new(question);
    let key = Key {
        group: question.base(),
        id: question.text(),
        space: question.number() as u32,
    };
    let number = question.number();
    let subscribers: Vec<_> = with_hub(|hub| {
        hub.owners_in(key)
            .filter_map(|owner| owner.subscriber.clone())
            .collect()
    });
    let mut slice = Slice::start();
    for subscriber in subscribers {
        subscriber.notify(Notice::Inquiry(number));
        slice.pace().await;
    }
}
