//! Reads a client's frames, and gives its messages to the session. All of one read is handled
//! together, and answered with one write.

use std::rc::Rc;

use nchan_connection::{Budget, Closure};
use nchan_protocol::websocket::{
    Close, Compression, Decoder, Event, write_close_echo, write_pong, write_text,
};
use nchan_store::{Departure, MAX_MESSAGE, Resource};
use smallvec::SmallVec;

use super::{AT_ONCE, Incoming, Input, Session, Socket, WebSocket};
use crate::broker::budget;
use crate::delivery::with_batch;
use crate::nginx::executor::Slice;
use crate::nginx::exit::Unfinished;

const READ: usize = 64 << 10;
/// Compressed input is more work for its size. At worst, every two bytes end a deflate stream, and
/// the next starts with a copy of the 32 kB window.
const COMPRESSED_READ: usize = 8 << 10;
/// The largest payload of a control frame.
const MAX_CONTROL: usize = 125;

/// Handles whatever can be read, and then puts the input back.
pub(super) async fn receive<S: Session>(socket: Rc<Socket<S>>, Input { mut decoder, rest }: Input) {
    let _unfinished = Unfinished::new();
    let mut task = InputTask {
        answers: Answers {
            socket: &socket,
            bytes: Vec::new(),
        },
        pending: S::Pending::default(),
        slice: Slice::start(),
    };
    let rest = task.read(&mut decoder, rest).await;
    socket.protocol.keep_input(decoder, rest);
    if socket.is_dismissed() {
        socket.subscription.wake();
    }
}

/// Frames for the client, which are sent together once a read has been handled.
pub struct Answers<'a, S> {
    socket: &'a Rc<Socket<S>>,
    bytes: Vec<u8>,
}

impl<S: Session> Answers<'_, S> {
    /// For appending whole frames.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Sends them now, ahead of any message that the subscription has yet to deliver.
    pub fn flush(&mut self) {
        if self.bytes.is_empty() {
            return;
        }
        let socket = self.socket;
        with_batch(|batch| {
            std::mem::swap(batch.buffer(), &mut self.bytes);
            socket.send(batch);
            std::mem::swap(batch.buffer(), &mut self.bytes);
        });
        if socket.is_open() && socket.is_blocked() {
            let more = self.bytes.len() as u32;
            socket
                .protocol
                .unread
                .update(|unread| unread.saturating_add(more));
            if socket.protocol.has_unread_answers() {
                budget::count_wait(Resource::Memory);
            }
        }
        self.bytes.clear();
    }
}

/// Handles a socket's input for as long as there is some.
struct InputTask<'a, S: Session> {
    answers: Answers<'a, S>,
    pending: S::Pending,
    slice: Slice,
}

impl<S: Session> InputTask<'_, S> {
    /// Returns what it has read and could not handle yet.
    async fn read(&mut self, decoder: &mut Decoder, mut bytes: Vec<u8>) -> Vec<u8> {
        let socket = self.answers.socket;
        let size = match socket.protocol.compression {
            Compression::None => READ,
            _ => COMPRESSED_READ,
        };
        loop {
            let mut unhandled = &mut bytes[..];
            let handled = self.handle(decoder, &mut unhandled).await;
            let left = unhandled.len();
            if let Err(close) = self.settle().await.and(handled) {
                self.answers.flush();
                socket.subscription.depart(Departure::Refused);
                WebSocket::close(socket, Closure::Final, |out| close.write(out));
            }
            self.answers.flush();
            if socket.protocol.has_unread_answers() {
                return bytes.split_off(bytes.len() - left);
            }
            if left > 0 && handled.is_ok() {
                // The client has taken its answers meanwhile.
                bytes.drain(..bytes.len() - left);
                continue;
            }
            if !socket.client.is_readable() {
                return Vec::new();
            }
            self.slice.pace().await;
            bytes = socket.client.receive(size).unwrap_or_else(|_| {
                socket.abort(Departure::Client);
                Vec::new()
            });
            if !bytes.is_empty() {
                socket.note_input();
            }
        }
    }

    /// Stops early if the client has too many answers unread.
    async fn handle(&mut self, decoder: &mut Decoder, input: &mut &mut [u8]) -> Result<(), Close> {
        let socket = self.answers.socket;
        let (limit, too_large) = message_limit(socket);
        let explain = |close| match close {
            Close::TOO_BIG => too_large,
            close => close,
        };
        let session = &socket.protocol.session;
        let (is_costly, takes_several) = (session.has_costly_messages(), session.takes_several());
        while !socket.protocol.has_unread_answers() {
            if self.answers.bytes.len() > Budget::ANSWERS {
                self.answers.flush();
                continue;
            }
            if takes_several && self.take_several(decoder, input, limit).await? > 0 {
                continue;
            }
            let message = match decoder.next(input, limit).map_err(explain)? {
                None => break,
                Some(Event::Ping(payload)) => {
                    write_pong(payload, self.answers.buffer());
                    continue;
                }
                Some(Event::Close(payload)) => {
                    self.settle().await?;
                    self.answers.flush();
                    WebSocket::close(socket, Closure::ByClient, |out| {
                        write_close_echo(payload, out)
                    });
                    continue;
                }
                Some(other) => Incoming::of(other),
            };
            let Some(message) = message else { continue };
            // One read may hold thousands of messages, or inflate to a thousand times its size.
            if is_costly || self.slice.is_due_after(message.body.len()) {
                self.slice.pace().await;
            }
            self.take(message).await?;
        }
        Ok(())
    }

    /// Handles the next few messages, as far as they lie whole in `input`. Returns how many.
    async fn take_several(
        &mut self,
        decoder: &mut Decoder,
        input: &mut &mut [u8],
        limit: usize,
    ) -> Result<usize, Close> {
        let socket = self.answers.socket;
        let (mut messages, mut is_due) = (SmallVec::<_, AT_ONCE>::new(), false);
        let mut decoded = Ok(());
        while messages.len() < AT_ONCE {
            let event = decoder.next_in_place(input, limit);
            decoded = event.map(drop);
            let Some(message) = event.ok().flatten().and_then(Incoming::of) else {
                break;
            };
            is_due |= self.slice.is_due_after(message.body.len());
            messages.push(message);
        }
        if is_due {
            self.slice.pace().await;
        }
        let mut rest = &messages[..];
        while !rest.is_empty() {
            if socket.takes_messages() {
                let heartbeat = rest.iter().position(|it| self.echo(it).is_some());
                let offered = &rest[..heartbeat.unwrap_or(rest.len())];
                if !offered.is_empty() {
                    socket.note_message();
                    let session = &socket.protocol.session;
                    rest = &rest[session.try_messages(offered, self.answers.buffer())..];
                }
            }
            if let Some(&message) = rest.split_off_first() {
                self.take(message).await?;
            }
        }
        decoded.map(|()| messages.len())
    }

    /// The answer, if the message is the client's heartbeat.
    fn echo(&self, message: &Incoming<'_>) -> Option<&'static [u8]> {
        let heartbeat = (*self.answers.socket.location.subscriber.heartbeat)?;
        (heartbeat.question == message.body).then_some(heartbeat.answer)
    }

    async fn take(&mut self, message: Incoming<'_>) -> Result<(), Close> {
        let socket = self.answers.socket;
        if let Some(answer) = self.echo(&message) {
            self.settle().await?;
            write_text(answer, self.answers.buffer());
        } else if socket.takes_messages() {
            socket.note_message();
            S::on_message(socket, message, &mut self.pending, &mut self.answers).await?;
        }
        Ok(())
    }

    async fn settle(&mut self) -> Result<(), Close> {
        S::settle(self.answers.socket, &mut self.pending, &mut self.answers).await
    }
}

/// The size from which a message is refused before it is buffered, and the close frame for that.
fn message_limit<S: Session>(socket: &Socket<S>) -> (usize, Close) {
    let location = socket.location;
    let heartbeat = location
        .subscriber
        .heartbeat
        .map_or(0, |it| it.question.len());
    let configured = match usize::try_from(location.core.client_max_body_size) {
        Ok(limit @ 1..) => limit.min(MAX_MESSAGE),
        _ => MAX_MESSAGE,
    };
    match socket.protocol.session.max_message() {
        Some(limit) => (configured.min(limit), Close::TOO_BIG),
        None => (configured.min(heartbeat + MAX_CONTROL), Close::FORBIDDEN),
    }
}
