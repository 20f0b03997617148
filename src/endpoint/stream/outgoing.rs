//! A stream's messages on their way out: plain or in JSON envelopes, and the id that it has reached.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_hub::{Batch, Deflate, Framing, Progress, SentId};
use nchan_protocol::transport::Encoding;
use nchan_protocol::{ConnectionId, Position, envelope};
use nchan_store::ReadLimit;

use super::driver::{Protocol, Stream};
use crate::broker::{Context, Membership, Subscribed, backend};
use crate::config;
use crate::config::channel::Role;
use crate::delivery::Subscription;
use crate::endpoint::subscriber::Requester;
use crate::nginx::Outcome;

/// The sending side of a stream whose request named its channels.
pub struct Outgoing<P: Protocol>(RefCell<State<P>>);

struct State<P: Protocol> {
    /// `None` before and after it subscribes, and for a WebSocket that only publishes.
    membership: Option<Membership<Rc<Stream<P>>>>,
    sent_id: SentId,
    /// The client brought an id.
    has_resumed: bool,
    has_delivered: bool,
}

impl<P: Protocol> Default for Outgoing<P> {
    fn default() -> Self {
        Self(RefCell::new(State {
            membership: None,
            sent_id: SentId {
                position: Position::start(1),
                previous: None,
            },
            has_resumed: false,
            has_delivered: false,
        }))
    }
}

impl<P: Protocol> Outgoing<P> {
    /// Passes a request's subscription to the stream that `open` makes of it. `outgoing` finds the
    /// stream's sending side, and its framing.
    pub fn open(
        Subscribed {
            membership,
            position,
            gaps,
        }: Subscribed<Requester<'_>>,
        open: impl FnOnce(Subscription) -> (Rc<Stream<P>>, Outcome),
        outgoing: fn(&Stream<P>) -> (&Self, Framing<'_>),
    ) -> Outcome {
        let wish = membership.member().wish;
        let (mut membership, outcome) =
            membership.transfer(|requester| open(requester.subscription));
        let stream = membership.member().clone();
        let has_resumed = position.is_some();
        let mut position = position.unwrap_or_else(|| Position::start(membership.channels().len()));
        let previous = config::main()
            .uses_previous_id
            .then(|| Box::new(position.clone()));
        stream.subscription.track_channels(&mut position);
        let (this, framing) = outgoing(&stream);
        if let Some(wish) = wish {
            membership.watch(None, wish, framing);
        }
        if *stream.location.envelope.json {
            membership.owe_gap_notices(gaps);
        }
        this.0.replace(State {
            membership: Some(membership),
            sent_id: SentId { position, previous },
            has_resumed,
            has_delivered: false,
        });
        outcome
    }

    pub fn close(&self) {
        // Dropping it calls `describe`, so the borrow has to end first.
        let membership = self.0.borrow_mut().membership.take();
        drop(membership);
    }

    /// Whether the client has neither brought an id nor been sent one.
    pub fn lacks_id(&self) -> bool {
        let state = self.0.borrow();
        !state.has_resumed && !state.has_delivered
    }

    pub fn describe(&self, context: &mut Context) {
        let state = self.0.borrow();
        if let Some(membership) = &state.membership {
            context.channels = Some((Role::Subscriber, membership.channels().clone()));
        }
        context.message_id = state.has_delivered.then(|| state.sent_id.position.clone());
        context.previous_id = state.sent_id.previous.as_deref().cloned();
    }

    /// Appends the messages that the client lacks, up to the limit.
    #[inline]
    pub fn gather(
        &self,
        stream: &Stream<P>,
        framing: Framing<'_>,
        limit: ReadLimit,
        batch: &mut Batch,
    ) -> Progress {
        let state = &mut *self.0.borrow_mut();
        stream.subscription.note_order(&mut state.sent_id.position);
        if *stream.location.envelope.json {
            return state.gather_envelopes(&stream.subscription, framing, limit, batch);
        }
        stream
            .subscription
            .read_sized(limit, |index, run, range, room| {
                state.has_delivered = true;
                batch.push_messages(framing, &mut state.sent_id, index, run, range, room)
            })
    }
}

impl<P: Protocol> State<P> {
    #[inline(never)]
    fn gather_envelopes(
        &mut self,
        subscription: &Subscription,
        framing: Framing<'_>,
        limit: ReadLimit,
        batch: &mut Batch,
    ) -> Progress {
        let Some(membership) = &mut self.membership else {
            return Progress::CaughtUp;
        };
        let gaps = membership.take_gaps();
        let name = |index| membership.channels().ids().nth(index).unwrap_or_default();
        for index in gaps {
            write_notice(framing, &envelope::gap(name(index.into())), batch.buffer());
        }
        match membership.gather_presence(limit.bytes, batch) {
            Progress::CaughtUp => {}
            unfinished => return unfinished,
        }
        read_envelopes(
            subscription,
            framing,
            limit,
            None,
            &mut self.sent_id,
            batch,
            |index| {
                self.has_delivered = true;
                (name(index), index)
            },
        )
    }
}

/// Appends messages in envelopes, but for those that leave `connection` out. For the index of a
/// message's channel in the subscription, `describe` gives the client's name for that channel,
/// and its index in the sent id.
pub fn read_envelopes<'a>(
    subscription: &Subscription,
    framing: Framing<'_>,
    limit: ReadLimit,
    connection: Option<ConnectionId>,
    sent_id: &mut SentId,
    batch: &mut Batch,
    mut describe: impl FnMut(usize) -> (&'a [u8], usize),
) -> Progress {
    let deflate = deflate_for(framing);
    subscription.read_sized(limit, |index, run, range, room| {
        let (name, index) = describe(index);
        run.except(connection, range, |range| {
            run.with_envelopes(name, deflate, range, |run, range| {
                batch.push_messages(framing, sent_id, index, run, range, room)
            })
        })
    })
}

/// What compresses envelopes for a client that takes them so.
pub fn deflate_for(framing: Framing<'_>) -> Option<Deflate> {
    let is_compressed = matches!(framing.encoding, Encoding::WebSocket { deflate: true, .. });
    is_compressed.then_some::<Deflate>(|body| backend::deflate(body, true))
}

/// Appends an envelope of the server's own, which has no id.
pub fn write_notice(framing: Framing<'_>, body: &[u8], out: &mut Vec<u8>) {
    envelope::write_notice(framing.encoding, framing.boundary, body, out);
}
