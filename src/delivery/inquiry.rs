//! Has a channel's subscribers, in all workers, describe themselves.
//!
//! The question travels as a message, in a channel that every worker subscribes to.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_hub::Progress;
use nchan_protocol::Message;
use nchan_protocol::channel::RESERVED_GROUP;
use nchan_protocol::pack::{Packer, Unpacker};
use nchan_store::{Admission, Key, Publication, ReadLimit, Refusal, Retention, Start};

use super::{Notice, Subscriber, Subscription, main, with_hub, worker};
use crate::nginx::event::Slice;
use crate::nginx::executor::spawn;
use crate::nginx::{Local, now};

const CHANNEL: Key<'static> = Key {
    space: 0,
    group: RESERVED_GROUP,
    id: b"inquiries",
};

struct Listener(Subscription);

static LISTENER: Local<RefCell<Option<Rc<Listener>>>> = Local::new(RefCell::new(None));

pub fn ask(key: Key<'_>, number: u64) -> Result<(), Refusal> {
    let mut question = Packer::new(key.group);
    question.text(key.id);
    question.number(key.space.into());
    question.number(number);
    let body = &question.finish();
    let unbuffered = Retention {
        messages: 0,
        seconds: 1,
    };
    let publication = Publication::new(
        Message {
            body,
            ..Message::default()
        },
        unbuffered,
    );
    worker()
        .publish(
            CHANNEL,
            &Publication {
                urgent: true,
                ..publication
            },
            now(),
        )
        .map(drop)
}

/// How many of the store's channels are not the users'.
pub fn own_channels() -> u64 {
    worker().info(CHANNEL, now()).is_some().into()
}

/// Subscribes to the questions, unless that is done. It fails while memory is full.
pub(super) fn listen() {
    if !main().has_inquiries || LISTENER.borrow().is_some() {
        return;
    }
    let subscription = Subscription::internal();
    if subscription
        .join(CHANNEL, Start::Nth(0), &Admission::default(), None)
        .is_ok()
    {
        let listener = Rc::new(Listener(subscription));
        listener.0.report_to(listener.clone());
        LISTENER.replace(Some(listener));
    }
}

impl Subscriber for Listener {
    fn notify(self: Rc<Self>, _: Notice) {
        let limit = ReadLimit {
            messages: 64,
            bytes: usize::MAX,
        };
        let progress = self.0.read(limit, |_, run, range| {
            for question in range.map(|index| run.body(index)) {
                spawn(async move { pass_on(&question).await }).detach();
            }
        });
        match progress {
            Progress::CaughtUp => {}
            Progress::Behind => self.0.wake(),
            Progress::Ended { .. } => {
                self.0.close();
                LISTENER.take();
                listen();
            }
        }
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
