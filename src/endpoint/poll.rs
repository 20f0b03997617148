//! Long-polls and interval polls: subscribers that take one response.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures_lite::future;
use nchan_hub::{Messages, Progress, SentId, Taken};
use nchan_protocol::transport::{Boundary, Transport};
use nchan_protocol::{Message, Position};
use nchan_store::{End, ReadLimit};
use nchan_token::Invalid;
use smallvec::SmallVec;

use super::subscriber::{self, Requester, WithoutRequest};
use super::{cors, reply};
use crate::broker::{Context, Failure, Identity, Membership, Subscribed, budget, events, token};
use crate::config::{self, Located};
use crate::delivery::{Notice, Subscriber, with_batch};
use crate::nginx::event::{Sleep, cancelable_sleep};
use crate::nginx::executor::{Signal, yield_now};
use crate::nginx::{Local, Outcome, Parked, Request, random};

const ONE: ReadLimit = ReadLimit {
    messages: 1,
    bytes: 256 << 10,
};
/// A response with several messages takes no further one past this. The next poll gets the rest.
const BUNDLE: ReadLimit = ReadLimit {
    messages: 10_000,
    bytes: 1 << 20,
};

/// A message, as far as a poll's response has it.
struct Part {
    content_type: SmallVec<u8, 48>,
    body: Bytes,
}

type Parts = SmallVec<Part, 1>;
type Poll<'a> = Membership<Requester<'a>>;

/// Why a poll has no message.
#[derive(Clone, Copy)]
enum Miss {
    Nothing,
    TimedOut,
    /// Its token has run out.
    Expired,
    Kicked,
    Deleted,
    /// It has had the final message.
    Ended,
    /// The client has to poll again, as when its worker is exiting.
    Restart,
}

pub async fn serve(
    request: &Request,
    transport: Transport,
    position: Option<Position>,
) -> Result<Outcome, Failure> {
    // The box is soon freed, while this future takes room in the request's pool all through the wait.
    let (poll, mut state) = Box::pin(subscribe(request, transport, position)).await?;
    match collect(request, &poll, &mut state).await {
        Err(Miss::Nothing) if transport == Transport::LongPoll => {}
        found => {
            add_headers(request);
            return Ok(answer(request, &poll, &state, found));
        }
    }
    let timeout = timeout(request);
    if KEPT.get() >= MAX_KEPT
        && let Some(parking) = request.parking().await
    {
        let context = Context::read(request, |context, _| context.clone()).unwrap_or_default();
        let (poll, ()) = poll.transfer(|it| (it.leave_request(), ()));
        return Ok(parking.park(ParkedPoll {
            poll,
            context,
            state,
            timeout,
        }));
    }
    Ok(wait_and_answer(request, &poll, &mut state, timeout).await)
}

async fn subscribe(
    request: &Request,
    transport: Transport,
    position: Option<Position>,
) -> Result<(Poll<'_>, State), Failure> {
    let explain = |failure: &Failure| {
        let has_channels = Context::read(request, |it, _| it.channels.is_some()) == Some(true);
        if has_channels && !matches!(failure, Failure::Page(_) | Failure::Answered(_)) {
            add_poll_headers(request);
            repeat_position(request, position.as_ref());
        }
    };
    let admitted = subscriber::admit(request, transport)
        .await
        .inspect_err(explain)?;
    let subscribed = subscriber::subscribe(request, transport, admitted, position.clone()).await;
    let Subscribed {
        membership: poll,
        position,
        ..
    } = subscribed.inspect_err(explain)?;
    let start = position
        .clone()
        .unwrap_or_else(|| Position::start(poll.channels().len()));
    let mut sent_id = SentId {
        previous: config::main()
            .uses_previous_id
            .then(|| Box::new(start.clone())),
        position: start,
    };
    (poll.member().subscription).track_channels(&mut sent_id.position);
    let waiter = Rc::new(Waiter::default());
    poll.member().subscription.report_to(waiter.clone());
    let identity = Identity::of(request);
    if let Some(identity) = &identity {
        identity.watch(request, waiter.clone());
    }
    let state = State {
        identity,
        position,
        sent_id,
        waiter,
    };
    Ok((poll, state))
}

/// Further long-polls of a worker are parked. That takes a sixth of the memory and a tenth more
/// time, which is a gain only where there are many.
const MAX_KEPT: usize = 1024;

/// The long-polls that wait with their request.
static KEPT: Local<Cell<usize>> = Local::new(Cell::new(0));

struct Kept;

impl Kept {
    fn count() -> Self {
        KEPT.update(|count| count + 1);
        Self
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        KEPT.update(|count| count - 1);
    }
}

/// What a poll has apart from its request and its channels.
struct State {
    /// Where the client asked to resume.
    position: Option<Position>,
    sent_id: SentId,
    waiter: Rc<Waiter>,
    identity: Option<Box<Identity>>,
}

struct ParkedPoll {
    poll: Membership<WithoutRequest>,
    context: Context,
    state: State,
    timeout: Option<(Sleep, Miss)>,
}

impl Parked for ParkedPoll {
    async fn wait(&mut self) {
        let timed_out = async { _ = time_out(&mut self.timeout).await };
        future::or(self.state.waiter.signal.wait(), timed_out).await;
    }

    async fn resume(mut self, request: &Request) -> Outcome {
        self.context.attach_to(request);
        let (poll, ()) = self.poll.transfer(|it| (it.enter_request(request), ()));
        // Its wait may have used up the signal.
        self.state.waiter.signal.raise();
        wait_and_answer(request, &poll, &mut self.state, self.timeout).await
    }
}

async fn wait_and_answer(
    request: &Request,
    poll: &Poll<'_>,
    state: &mut State,
    mut timeout: Option<(Sleep, Miss)>,
) -> Outcome {
    // The headers are added before the wait, while the request is in the processor's cache: a
    // message wakes many polls at once, and their requests are cold by then.
    add_headers(request);
    let _kept = Kept::count();
    let parts = wait(request, poll, state);
    let found = future::or(parts, async { Err(time_out(&mut timeout).await) }).await;
    answer(request, poll, state, found)
}

fn answer(
    request: &Request,
    poll: &Poll<'_>,
    state: &State,
    found: Result<Parts, Miss>,
) -> Outcome {
    match found {
        Ok(parts) => {
            if poll.member().subscription.is_at_the_end() {
                subscriber::add_flag(request, subscriber::FINAL_HEADER);
            }
            deliver(request, parts, &state.sent_id)
        }
        Err(miss) => answer_without(request, poll, state.position.as_ref(), miss),
    }
}

#[derive(Default)]
struct Waiter {
    signal: Signal,
    is_dismissed: Cell<bool>,
    is_kick_due: Cell<bool>,
    inquiries: RefCell<Vec<u64>>,
}

impl Subscriber for Waiter {
    fn notify(self: Rc<Self>, notice: Notice) {
        match notice {
            Notice::Turn => {}
            Notice::Kick => self.is_kick_due.set(true),
            Notice::Dismiss | Notice::Abort => self.is_dismissed.set(true),
            Notice::Inquiry(number) => self.inquiries.borrow_mut().push(number),
        }
        self.signal.raise();
    }
}

/// What there is now, or else why there is nothing.
async fn collect(request: &Request, poll: &Poll<'_>, state: &mut State) -> Result<Parts, Miss> {
    if state.waiter.is_kick_due.take()
        && let Some(verdict) = state.identity.as_ref().and_then(|it| it.verdict())
        && verdict.ends(Some(poll.channels()))
    {
        return Err(Miss::Kicked);
    }
    let sent_id = &mut state.sent_id;
    let mut parts = Parts::new();
    loop {
        let limit = match *request.location().subscriber.bundles {
            true => budget::output_limit(&Context::budget(request), BUNDLE),
            false => ONE,
        };
        let subscription = &poll.member().subscription;
        subscription.note_order(&mut sent_id.position);
        let progress = subscription.read_sized(limit, |channel, run, range, _| {
            let mut take = |run: &Messages, range: Range<usize>| {
                for index in range.clone() {
                    sent_id.advance(channel, run.items()[index].id);
                    let content_type = SmallVec::from(run.message(index).content_type);
                    parts.push(Part {
                        content_type,
                        body: run.body(index),
                    });
                }
                Taken::all(run, range)
            };
            if !*request.location().envelope.json {
                return take(run, range);
            }
            let name = poll.channels().ids().nth(channel).unwrap_or_default();
            run.with_envelopes(name, None, range, take)
        });
        match progress {
            _ if !parts.is_empty() => return Ok(parts),
            Progress::Behind => yield_now().await,
            Progress::CaughtUp => return Err(Miss::Nothing),
            Progress::Ended {
                end: End::Deleted, ..
            } => return Err(Miss::Deleted),
            Progress::Ended {
                end: End::Final, ..
            } => return Err(Miss::Ended),
            Progress::Ended { end: End::Lost, .. } => return Err(Miss::Restart),
        }
    }
}

/// For a poll that has found nothing. Whatever has happened since has raised the signal.
async fn wait(request: &Request, poll: &Poll<'_>, state: &mut State) -> Result<Parts, Miss> {
    loop {
        request.free_tls_buffer();
        let waiter = &state.waiter;
        let overflow = async {
            request.watch_client().await;
            waiter.is_dismissed.set(true);
        };
        future::or(waiter.signal.wait(), overflow).await;
        request.prefetch();
        for number in waiter.inquiries.take() {
            events::describe(request, number);
        }
        match collect(request, poll, state).await {
            Err(Miss::Nothing) if state.waiter.is_dismissed.get() => return Err(Miss::Restart),
            Err(Miss::Nothing) => {}
            result => return result,
        }
    }
}

/// The end of a long-poll's wait, if it has one.
fn timeout(request: &Request) -> Option<(Sleep, Miss)> {
    let timeout = Some(*request.location().subscriber.timeout).filter(|it| !it.is_zero());
    let time_left = token::grant(request).and_then(|grant| grant.time_left());
    let (after, miss) = match (timeout, time_left) {
        (timeout, Some(left)) if timeout.is_none_or(|it| left < it) => (left, Miss::Expired),
        (timeout, _) => (timeout?, Miss::TimedOut),
    };
    Some((cancelable_sleep(after), miss))
}

async fn time_out(timeout: &mut Option<(Sleep, Miss)>) -> Miss {
    let Some((sleep, miss)) = timeout else {
        return future::pending().await;
    };
    sleep.await;
    *miss
}

fn deliver(request: &Request, mut parts: Parts, SentId { position, previous }: &SentId) -> Outcome {
    add_id(request, position);
    Context::update(request, |context| {
        context.message_id = Some(position.clone());
        if let Some(previous) = previous {
            context.previous_id = Some(Position::clone(previous));
        }
    });
    if parts.len() == 1 {
        let Part { content_type, body } = parts.remove(0);
        return request.respond_shared(200, &content_type, body);
    }
    let settings = &request.location().subscriber;
    let mut bundle = Vec::new();
    let content_type = if *settings.bundles_raw {
        for part in parts {
            bundle.extend_from_slice(&part.body);
            bundle.extend_from_slice(&settings.separator);
        }
        Vec::new()
    } else {
        let boundary = Boundary::new(random());
        for Part { content_type, body } in &parts {
            let message = Message {
                body,
                content_type,
                ..Message::default()
            };
            boundary.part(&message, &mut bundle);
        }
        boundary.finish(&mut bundle);
        boundary.content_type()
    };
    request.attach(Context::budget(request).output.charge(bundle.capacity()));
    request.respond_shared(200, &content_type, bundle.into())
}

fn answer_without(
    request: &Request,
    poll: &Poll<'_>,
    position: Option<&Position>,
    miss: Miss,
) -> Outcome {
    if let Miss::Expired = miss {
        reply::challenge(request, Invalid::Expired);
    }
    match (
        &miss,
        position,
        poll.member().subscription.starting_position(),
    ) {
        // The next poll must not skip what is published meanwhile. nginx drops `Last-Modified` here.
        (Miss::Restart, None, Some(start)) => add_etag(request, &start, Position::write),
        (_, position, _) => repeat_position(request, position),
    }
    let status = match miss {
        Miss::Nothing => 304,
        Miss::TimedOut | Miss::Restart => 408,
        Miss::Ended => return subscriber::answer_after_the_end(request),
        Miss::Deleted => 410,
        Miss::Expired => 401,
        Miss::Kicked => 403,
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

/// For every answer to a poll that has subscribed.
fn add_headers(request: &Request) {
    add_poll_headers(request);
    reply::sandbox(request);
    cors::allow(request);
}

fn add_poll_headers(request: &Request) {
    request.add_static_header("Vary", "If-None-Match, If-Modified-Since");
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
