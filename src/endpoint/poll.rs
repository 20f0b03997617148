//! Long-polls and interval polls: subscribers that take one response.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future;
use nchan_hub::{Progress, Trail};
use nchan_protocol::transport::Boundary;
use nchan_protocol::{Message, Position};
use nchan_store::{End, ReadLimit};
use nchan_token::Invalid;
use smallvec::SmallVec;

use super::subscriber::{Member, Transport, admit, channels};
use super::{Facts, Failure, cors, events, token};
use crate::delivery::{self, Notice, Subscriber, with_batch};
use crate::nginx::event::doze;
use crate::nginx::executor::{Signal, yield_now};
use crate::nginx::{Outcome, Request, random};

/// A response takes no further message once it is about this large. The next poll gets the rest.
const MAX_BUNDLE: usize = 8 << 20;

struct Letter {
    content_type: SmallVec<[u8; 48]>,
    body: Bytes,
}

type Letters = SmallVec<[Letter; 1]>;

/// Why a poll has no message.
enum Miss {
    Nothing,
    TimedOut,
    /// Its token has run out.
    Expired,
    Deleted,
    /// The client has to poll again, and reaches another worker.
    Restart,
}

pub async fn serve(
    request: &Request,
    transport: Transport,
    position: Option<Position>,
) -> Result<Outcome, Failure> {
    let repeat = || {
        add_poll_headers(request);
        repeat_position(request, position.as_ref());
    };
    let admitted = admit(
        request,
        transport,
        channels(request, transport)?,
        position.clone(),
        repeat,
    )
    .await;
    let member = admitted.inspect_err(|failure| {
        if matches!(
            failure,
            Failure::Empty(_) | Failure::Text(..) | Failure::Limit(_)
        ) {
            repeat();
        }
    })?;
    // Now, while the request is in the processor's cache. A message wakes many polls at once.
    add_poll_headers(request);
    cors::allow(request);
    let has_events = request.location().hooks.events_channel.is_some();
    if has_events {
        events::emit(request, events::ENQUEUE);
        request.on_end(events::dequeue);
    }
    let previous = delivery::main()
        .uses_previous_id
        .then(|| Box::new(member.start()));
    let mut trail = Trail {
        position: member.start(),
        previous,
    };
    let result = wait(request, &member, &mut trail, transport).await;
    let outcome = match result {
        Ok(letters) => deliver(request, letters, trail),
        Err(miss) => answer_without(request, &member, miss),
    };
    drop(member);
    if has_events {
        events::dequeue(request);
    }
    Ok(outcome)
}

#[derive(Default)]
struct Waiter {
    signal: Signal,
    is_dismissed: Cell<bool>,
    inquiries: RefCell<Vec<u64>>,
}

impl Subscriber for Waiter {
    fn notify(self: Rc<Self>, notice: Notice) {
        match notice {
            Notice::Turn => {}
            Notice::Dismiss | Notice::Abort => self.is_dismissed.set(true),
            Notice::Inquiry(number) => self.inquiries.borrow_mut().push(number),
        }
        self.signal.raise();
    }
}

/// What there is now, or else why there is nothing.
async fn collect(request: &Request, member: &Member, trail: &mut Trail) -> Result<Letters, Miss> {
    let messages = if *request.location().subscriber.bundles {
        usize::MAX
    } else {
        1
    };
    let mut letters = Letters::new();
    loop {
        let progress = member.subscription.read(
            ReadLimit {
                messages,
                bytes: MAX_BUNDLE,
            },
            |slot, run, range| {
                let enveloped = request.location().envelope.json.then(|| {
                    run.enveloped(member.channels.ids().nth(slot).unwrap_or_default(), None)
                });
                let run = enveloped.as_deref().unwrap_or(run);
                for index in range {
                    trail.advance(slot, run.items()[index].id);
                    let content_type = SmallVec::from_slice(run.message(index).content_type);
                    letters.push(Letter {
                        content_type,
                        body: run.body(index),
                    });
                }
            },
        );
        match progress {
            _ if !letters.is_empty() => return Ok(letters),
            Progress::Behind => yield_now().await,
            Progress::CaughtUp => return Err(Miss::Nothing),
            Progress::Ended {
                end: End::Deleted, ..
            } => return Err(Miss::Deleted),
            Progress::Ended { end: End::Lost, .. } => return Err(Miss::Restart),
        }
    }
}

async fn wait(
    request: &Request,
    member: &Member,
    trail: &mut Trail,
    transport: Transport,
) -> Result<Letters, Miss> {
    let waiter = Rc::new(Waiter::default());
    member.subscription.report_to(waiter.clone());
    let letters = async {
        loop {
            match collect(request, member, trail).await {
                Err(Miss::Nothing) if waiter.is_dismissed.get() => return Err(Miss::Restart),
                Err(Miss::Nothing) if transport == Transport::LongPoll => {}
                result => return result,
            }
            request.end_on_disconnect();
            waiter.signal.wait().await;
            request.warm();
            waiter
                .inquiries
                .take()
                .into_iter()
                .for_each(|number| events::describe(request, number));
        }
    };
    let timeout = async {
        let timeout = Some(*request.location().subscriber.timeout).filter(|it| !it.is_zero());
        let (after, miss) = match (timeout, token::time_left(request)) {
            (timeout, Some(left)) if timeout.is_none_or(|it| left < it) => (left, Miss::Expired),
            (Some(timeout), _) => (timeout, Miss::TimedOut),
            (None, _) => future::pending().await,
        };
        doze(after).await;
        Err(miss)
    };
    future::or(letters, timeout).await
}

fn deliver(
    request: &Request,
    mut letters: Letters,
    Trail { position, previous }: Trail,
) -> Outcome {
    add_id(request, &position);
    Facts::update(request, |facts| {
        facts.message_id = Some(position);
        if let Some(previous) = previous {
            facts.previous_id = Some(*previous);
        }
    });
    if letters.len() == 1 {
        let Letter { content_type, body } = letters.remove(0);
        return request.respond_shared(200, &content_type, body);
    }
    let settings = &request.location().subscriber;
    let mut bundle = Vec::new();
    if *settings.bundles_raw {
        for letter in letters {
            bundle.extend_from_slice(&letter.body);
            bundle.extend_from_slice(&settings.separator);
        }
        return request.respond_shared(200, b"", bundle.into());
    }
    let boundary = Boundary::new(random());
    for Letter { content_type, body } in &letters {
        boundary.part(
            &Message {
                body,
                content_type,
                ..Message::default()
            },
            &mut bundle,
        );
    }
    boundary.finish(&mut bundle);
    request.respond_shared(200, &boundary.content_type(), bundle.into())
}

fn answer_without(request: &Request, member: &Member, miss: Miss) -> Outcome {
    if let Miss::Expired = miss {
        token::challenge(request, Invalid::Expired);
    }
    match (
        &miss,
        &member.position,
        member.subscription.starting_position(),
    ) {
        // The next poll must not skip what is published meanwhile. nginx drops `Last-Modified` here.
        (Miss::Restart, None, Some(start)) => add_etag(request, &start, Position::write),
        (_, position, _) => repeat_position(request, position.as_ref()),
    }
    let status = match miss {
        Miss::Nothing => 304,
        Miss::TimedOut | Miss::Restart => 408,
        Miss::Deleted => 410,
        Miss::Expired => 401,
    };
    request.respond(status, b"", b"")
}

fn repeat_position(request: &Request, position: Option<&Position>) {
    let settings = &request.location().subscriber;
    let start =
        (*settings.compound_etag && *settings.first_message == 1).then(|| Position::start(1));
    let position = position.filter(|it| *settings.compound_etag || !it.is_start());
    if let Some(position) = position.or(start.as_ref()) {
        add_id(request, position);
    }
}

fn add_poll_headers(request: &Request) {
    request.add_header("Vary", "If-None-Match, If-Modified-Since");
    cors::expose_id(request);
}

fn add_id(request: &Request, id: &Position) {
    if *request.location().subscriber.compound_etag {
        add_etag(request, id, Position::write);
    } else {
        request.set_last_modified(id.time());
        add_etag(request, id, Position::write_tags);
    }
}

fn add_etag(request: &Request, id: &Position, write: fn(&Position, &mut Vec<u8>)) {
    with_batch(|batch| {
        write(id, batch.buffer());
        request.add_header(*request.location().subscriber.etag_header, batch.buffer());
    });
}
