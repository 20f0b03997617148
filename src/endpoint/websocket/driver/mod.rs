//! The WebSocket protocol for any [`Session`].

mod input;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use nchan_connection::{Budget, Closure, Timeouts};
use nchan_hub::{Batch, Framing, Progress};
use nchan_protocol::transport::{Encoding, Ending, Transport};
use nchan_protocol::websocket::{
    Close, Compression, Decoder, Event, Handshake, Subprotocol, write_ping,
};

pub use self::input::Answers;
use self::input::receive;
use crate::broker::{Context, Failure};
use crate::config::Location;
use crate::delivery::{self, Subscription, with_batch};
use crate::endpoint::stream::{Protocol, Stream};
use crate::nginx::client::{self, Filters};
use crate::nginx::executor::{spawn, start};
use crate::nginx::{Outcome, Request};

/// The most messages that a session is [offered](Session::try_messages) together.
pub const AT_ONCE: usize = 16;

pub type Socket<S> = Stream<WebSocket<S>>;

/// A text or binary message from the client.
#[derive(Clone, Copy)]
pub struct Incoming<'a> {
    pub body: &'a [u8],
    pub is_binary: bool,
}

impl<'a> Incoming<'a> {
    fn of(event: Event<'a>) -> Option<Self> {
        let (Event::Text(body) | Event::Binary(body)) = event else {
            return None;
        };
        let is_binary = matches!(event, Event::Binary(_));
        Some(Self { body, is_binary })
    }
}

/// A client protocol on top of WebSocket.
pub trait Session: Sized + 'static {
    /// What it has begun for the client's messages, and has yet to answer.
    type Pending: Default;
    /// Whether the location's pings and subscriber timeout apply.
    const HAS_TIMEOUTS: bool = true;
    /// Whether a restart waits until each message that was acted on has been answered.
    const ANSWERS_BEFORE_RESTART: bool = false;
    /// What a client that has not answered a ping is sent, as its connection is dropped.
    const CLOSE_WHEN_SILENT: Option<Close> = None;

    /// The largest message that it has a use for, if it takes any. `client_max_body_size` applies too.
    fn max_message(&self) -> Option<usize>;

    /// Whether a small message can take long, so that the clock has to be read for each.
    fn has_costly_messages(&self) -> bool {
        true
    }

    /// Whether to [offer](Self::try_messages) it several messages together. Its answer to each has
    /// to be small, and no message may be costly.
    fn takes_several(&self) -> bool {
        false
    }

    /// Handles as many of the first messages as need no waiting, and returns how many. The next one
    /// goes to [`on_message`](Self::on_message).
    fn try_messages(&self, _messages: &[Incoming<'_>], _answers: &mut Vec<u8>) -> usize {
        0
    }

    /// An error closes the socket.
    async fn on_message(
        socket: &Rc<Socket<Self>>,
        message: Incoming<'_>,
        pending: &mut Self::Pending,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close>;

    /// Answers all that is pending.
    async fn settle(
        socket: &Rc<Socket<Self>>,
        pending: &mut Self::Pending,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close>;

    /// See [`Protocol::gather`].
    fn gather(socket: &Socket<Self>, batch: &mut Batch) -> Progress;
    /// Appends the close frame with which the server ends the socket.
    fn write_ending(socket: &Socket<Self>, ending: Ending, out: &mut Vec<u8>) {
        socket.protocol.framing().encoding.ending(ending, out);
    }
    /// See [`Protocol::leave`].
    fn leave(_socket: &Socket<Self>, _ids: &[Box<[u8]>], _out: &mut Vec<u8>) {}
    /// See [`Protocol::describe`].
    fn describe(&self, context: &mut Context);
    /// See [`Protocol::on_closed`].
    fn on_closed(socket: &Rc<Socket<Self>>);
}

pub struct WebSocket<S> {
    /// What the last read has left for the next. For most sockets that is nothing.
    input: Cell<Option<Box<Input>>>,
    /// A task is handling input.
    is_busy: Cell<bool>,
    /// Bytes of answers sent since the client last had nothing waiting.
    unread: Cell<u32>,
    has_meta: bool,
    sends_compressed: bool,
    compression: Compression,
    pub session: S,
}

struct Input {
    decoder: Decoder,
    /// What has been read and not yet decoded, while the client leaves its answers unread.
    rest: Vec<u8>,
}

impl<S: Session> WebSocket<S> {
    /// Takes over a request that has [switched protocols](super::handshake::switch_protocols).
    pub fn open(
        request: &Request,
        handshake: &Handshake,
        subscription: Subscription,
        session: S,
    ) -> (Rc<Socket<S>>, Outcome) {
        let early = client::take_early_input(request);
        let protocol = Self {
            input: Cell::new(None),
            is_busy: Cell::new(false),
            unread: Cell::new(0),
            has_meta: handshake.protocol == Some(Subprotocol::Meta),
            sends_compressed: handshake.sends_compressed,
            compression: handshake.compression,
            session,
        };
        let has_early_input = !early.is_empty();
        protocol.keep_input(Decoder::new(handshake.compression), early);
        let (socket, outcome) = Stream::open(request, Filters::WriteOnly, subscription, protocol);
        if has_early_input {
            receive_soon(&socket);
        }
        (socket, outcome)
    }

    #[inline]
    pub fn framing(&self) -> Framing<'static> {
        let (meta, deflate) = (self.has_meta, self.sends_compressed);
        Framing {
            encoding: Encoding::WebSocket { meta, deflate },
            boundary: None,
        }
    }

    /// Sends a close frame, after the messages that are due. A client that subscribes to what it
    /// publishes thus gets all of its own messages back.
    pub fn close(socket: &Rc<Socket<S>>, closure: Closure, write_frame: impl FnOnce(&mut Vec<u8>)) {
        with_batch(|batch| {
            if socket.is_open() {
                delivery::refresh();
                while S::gather(socket, batch) == Progress::Behind && batch.len() < Budget::ANSWERS
                {
                }
                write_frame(batch.buffer());
            }
            socket.finish(batch, closure);
        });
    }

    /// `None` if a task has it.
    fn take_input(&self) -> Option<Input> {
        let new = || Input {
            decoder: Decoder::new(self.compression),
            rest: Vec::new(),
        };
        (!self.is_busy.replace(true)).then(|| self.input.take().map_or_else(new, |it| *it))
    }

    fn keep_input(&self, decoder: Decoder, rest: Vec<u8>) {
        if decoder.has_state() || !rest.is_empty() {
            self.input.set(Some(Box::new(Input { decoder, rest })));
        }
        self.is_busy.set(false);
    }

    fn has_unread_answers(&self) -> bool {
        self.unread.get() as usize > Budget::ANSWERS
    }
}

/// The close frame that tells a WebSocket's client of a failure, which it counts.
pub fn close_frame(failure: Failure) -> Close {
    failure.count();
    match failure.status() {
        Some(400) => Close::INVALID_DATA,
        Some(403) => Close::FORBIDDEN,
        Some(409) => Close::ENDED,
        Some(413) => Close::TOO_BIG,
        Some(429) => Close::TOO_FAST,
        Some(503) => Close::UNAVAILABLE,
        Some(507) => Close::NO_STORAGE,
        _ => Close::INTERNAL_ERROR,
    }
}

impl<S: Session> Protocol for WebSocket<S> {
    fn timeouts(&self, location: &Location) -> Timeouts {
        let or_off = |timeout| {
            if S::HAS_TIMEOUTS {
                timeout
            } else {
                Duration::ZERO
            }
        };
        Timeouts {
            send: location.core.send_timeout,
            idle: or_off(*location.subscriber.timeout),
            ping: or_off(*location.subscriber.websocket_ping),
            has_replies: true,
        }
    }

    fn describe(&self, context: &mut Context) {
        context.subscriber_type = Some(Transport::WebSocket.name());
        self.session.describe(context);
    }

    #[inline]
    fn gather(socket: &Socket<S>, batch: &mut Batch) -> Progress {
        S::gather(socket, batch)
    }

    fn write_ping(_: &Socket<S>, out: &mut Vec<u8>) {
        write_ping(out);
    }

    fn write_ending(socket: &Socket<S>, ending: Ending, out: &mut Vec<u8>) {
        S::write_ending(socket, ending, out);
    }

    fn write_ping_timeout(out: &mut Vec<u8>) {
        S::CLOSE_WHEN_SILENT.inspect(|close| close.write(out));
    }

    fn leave(socket: &Socket<S>, ids: &[Box<[u8]>], out: &mut Vec<u8>) {
        S::leave(socket, ids, out);
    }

    fn on_readable(socket: &Rc<Socket<S>>) {
        if let Some(input) = socket.protocol.take_input() {
            start(receive(socket.clone(), input));
        }
    }

    fn on_resumed(socket: &Rc<Socket<S>>) {
        let had_stopped_reading = socket.protocol.has_unread_answers();
        socket.protocol.unread.set(0);
        if had_stopped_reading {
            receive_soon(socket);
        }
    }

    fn on_closed(socket: &Rc<Socket<S>>) {
        S::on_closed(socket);
    }

    fn is_busy(&self) -> bool {
        self.is_busy.get()
    }

    fn owes_answers(&self) -> bool {
        S::ANSWERS_BEFORE_RESTART && self.is_busy()
    }
}

fn receive_soon<S: Session>(socket: &Rc<Socket<S>>) {
    if let Some(input) = socket.protocol.take_input() {
        spawn(receive(socket.clone(), input)).detach();
    }
}
