//! Turning the bytes that a client sends into messages and control frames.

use super::frame::{Header, Opcode};
use super::reassembly::{Reassembly, take};
use super::{Close, Compression};
use crate::text::is_utf8;

/// A whole, valid message or control frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Ping(&'a [u8]),
    Pong,
    /// The payload is empty, or a code and a reason.
    Close(&'a [u8]),
}

/// The receiving half of a connection. Give it each read, and call it until it returns `None`:
///
/// ```
/// # use nchan_protocol::websocket::{Close, Compression, Decoder, Event};
/// let mut decoder = Decoder::new(Compression::None);
/// let mut buffer = *b"\x81\x85\x37\xfa\x21\x3d\x7f\x9f\x4d\x51\x58";
/// let mut input = &mut buffer[..];
/// while let Some(event) = decoder.next(&mut input, 1024)? {
///     assert_eq!(event, Event::Text(b"Hello"));
/// }
/// # Ok::<(), Close>(())
/// ```
///
/// Between messages it holds no heap memory, but for the last 32 kB that the client compressed.
pub struct Decoder {
    compression: Compression,
    finished: bool,
    reassembly: Option<Box<Reassembly>>,
}

impl Decoder {
    pub fn new(compression: Compression) -> Decoder {
        Decoder {
            compression,
            finished: false,
            reassembly: None,
        }
    }

    /// Whether it differs from a new one.
    pub fn has_state(&self) -> bool {
        self.finished || self.reassembly.is_some()
    }

    /// Consumes `input` up to the next event, unmasking it in place. `None` means that all of it
    /// is used up.
    ///
    /// `max_message` limits a message both as sent and as inflated. An error is the close frame to
    /// send. After one, or after [`Event::Close`], all input is discarded.
    pub fn next<'event, 'buffer: 'event>(
        &'event mut self,
        input: &mut &'buffer mut [u8],
        max_message: usize,
    ) -> Result<Option<Event<'event>>, Close> {
        let Decoder {
            compression,
            finished,
            reassembly,
        } = self;
        if *finished {
            *input = &mut [];
            *reassembly = None;
            return Ok(None);
        }
        let event = decode(reassembly, input, *compression, max_message);
        *finished = matches!(event, Err(_) | Ok(Some(Event::Close(_))));
        event
    }

    /// Like [`next`](Self::next), but only for a text or binary message that lies whole in `input`.
    /// It borrows nothing from the decoder, so several can be kept. `None` consumes nothing.
    #[inline]
    pub fn next_in_place<'buffer>(
        &mut self,
        input: &mut &'buffer mut [u8],
        max_message: usize,
    ) -> Result<Option<Event<'buffer>>, Close> {
        if self.finished || !is_between_messages(&self.reassembly) {
            return Ok(None);
        }
        take_whole_frame(input, max_message, |opcode| !opcode.is_control())
            .inspect_err(|_| self.finished = true)
    }
}

#[inline]
fn is_between_messages(reassembly: &Option<Box<Reassembly>>) -> bool {
    reassembly
        .as_deref()
        .is_none_or(Reassembly::is_between_messages)
}

fn decode<'event, 'buffer: 'event>(
    reassembly: &'event mut Option<Box<Reassembly>>,
    input: &mut &'buffer mut [u8],
    compression: Compression,
    limit: usize,
) -> Result<Option<Event<'event>>, Close> {
    if is_between_messages(reassembly) {
        if input.is_empty() {
            *reassembly = reassembly.take().and_then(Reassembly::into_context);
            return Ok(None);
        }
        if let Some(event) = take_whole_frame(input, limit, |_| true)? {
            return Ok(Some(event));
        }
    }
    let reassembly = reassembly.get_or_insert_default();
    let complete = reassembly.read(input, compression, limit)?;
    complete
        .map(|opcode| event(opcode, reassembly.payload(opcode)))
        .transpose()
}

/// The usual case, which needs no copy: a frame that is all there, and a message by itself.
#[inline]
fn take_whole_frame<'a>(
    input: &mut &'a mut [u8],
    limit: usize,
    is_wanted: impl Fn(Opcode) -> bool,
) -> Result<Option<Event<'a>>, Close> {
    let Some((mut frame, size)) = Header::parse(input)? else {
        return Ok(None);
    };
    let stands_alone = frame.fin && !frame.compressed && frame.opcode != Opcode::Continuation;
    if !stands_alone || !is_wanted(frame.opcode) || frame.length > limit.min(input.len() - size) {
        return Ok(None);
    }
    let payload = &mut take(input, size + frame.length)[size..];
    let is_ascii = frame.unmask(payload);
    if frame.opcode == Opcode::Text && !is_ascii && !is_utf8(payload) {
        return Err(Close::INVALID_DATA);
    }
    event(frame.opcode, payload).map(Some)
}

#[inline]
fn event(opcode: Opcode, payload: &[u8]) -> Result<Event<'_>, Close> {
    match opcode {
        Opcode::Text => Ok(Event::Text(payload)),
        Opcode::Binary => Ok(Event::Binary(payload)),
        Opcode::Ping => Ok(Event::Ping(payload)),
        Opcode::Pong => Ok(Event::Pong),
        Opcode::Close => check_close(payload).map(|()| Event::Close(payload)),
        Opcode::Continuation => Err(Close::PROTOCOL_ERROR),
    }
}

fn check_close(payload: &[u8]) -> Result<(), Close> {
    match payload
        .split_first_chunk()
        .map(|(&code, reason)| (u16::from_be_bytes(code), reason))
    {
        None if payload.is_empty() => Ok(()),
        // The other codes are unassigned, or may not be sent.
        Some((1000..=1003 | 1007..=1014 | 3000..=4999, reason)) => {
            is_utf8(reason).then_some(()).ok_or(Close::INVALID_DATA)
        }
        _ => Err(Close::PROTOCOL_ERROR),
    }
}
