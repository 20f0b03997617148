//! The frames that the server sends.

use super::BINARY_CONTENT_TYPE;
use super::frame::{MAX_CONTROL_PAYLOAD, Opcode, with_header};
use crate::http::write_field;
use crate::text::{insert, is_utf8, write_all};
use crate::{Message, Position};

/// A close frame of the server's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Close {
    pub code: u16,
    /// At most 123 bytes.
    pub reason: &'static str,
}

impl Close {
    pub const PROTOCOL_ERROR: Close = Close::new(1002, "Protocol error");
    pub const INVALID_DATA: Close = Close::new(1007, "Invalid UTF-8 or compressed data");
    pub const FORBIDDEN: Close = Close::new(1008, "403 Forbidden");
    pub const TOO_FAST: Close = Close::new(1008, "429 Too Many Requests");
    pub const ENDED: Close = Close::new(1008, "409 Conflict");
    pub const TOO_BIG: Close = Close::new(1009, "413 Content Too Large");
    pub const INTERNAL_ERROR: Close = Close::new(1011, "500 Internal Server Error");
    pub const NO_STORAGE: Close = Close::new(1011, "507 Insufficient Storage");
    pub const UNAVAILABLE: Close = Close::new(1011, "503 Service Unavailable");

    pub const fn new(code: u16, reason: &'static str) -> Close {
        Close { code, reason }
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        let length = 2 + self.reason.len();
        debug_assert!(length <= MAX_CONTROL_PAYLOAD);
        with_header(Opcode::Close, false, length, |header| {
            write_all(
                [header, &self.code.to_be_bytes(), self.reason.as_bytes()],
                out,
            );
        });
    }
}

/// Appends a text frame. `payload` is UTF-8.
pub fn write_text(payload: &[u8], out: &mut Vec<u8>) {
    write_frame(Opcode::Text, payload, out);
}

/// Like [`write_text`], for a payload that `write` appends. One of under 126 bytes is not moved.
#[inline]
pub fn write_text_with(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    const SHORTEST_HEADER: usize = 2;
    let start = out.len();
    out.extend_from_slice(&[0; SHORTEST_HEADER]);
    write(out);
    let payload = start + SHORTEST_HEADER;
    with_header(Opcode::Text, false, out.len() - payload, |header| {
        let (first, rest) = header.split_at(SHORTEST_HEADER);
        out[start..payload].copy_from_slice(first);
        if !rest.is_empty() {
            insert(payload, rest, out);
        }
    });
}

pub fn write_ping(out: &mut Vec<u8>) {
    write_frame(Opcode::Ping, b"", out);
}

/// Appends the answer to [`Event::Ping`](super::Event::Ping).
pub fn write_pong(payload: &[u8], out: &mut Vec<u8>) {
    write_frame(Opcode::Pong, payload, out);
}

/// Appends the answer to [`Event::Close`](super::Event::Close).
pub fn write_close_echo(payload: &[u8], out: &mut Vec<u8>) {
    write_frame(Opcode::Close, payload, out);
}

fn write_frame(opcode: Opcode, payload: &[u8], out: &mut Vec<u8>) {
    with_header(opcode, false, payload.len(), |header| {
        write_all([header, payload], out)
    });
}

fn is_compressed(message: &Message, deflate: bool) -> bool {
    deflate && !message.deflated.is_empty()
}

/// The last part of a message's frame: its body, compressed or not.
pub(crate) fn payload<'a>(message: &Message<'a>, deflate: bool) -> &'a [u8] {
    if is_compressed(message, deflate) {
        message.deflated
    } else {
        message.body
    }
}

/// Appends a message's frame header and, given an id, the prefix of `ws+meta.nchan`.
pub(crate) fn write_head(
    message: &Message,
    id: Option<&Position>,
    deflate: bool,
    out: &mut Vec<u8>,
) {
    let compressed = is_compressed(message, deflate);
    let payload_len = payload(message, deflate).len();
    // Browsers drop the connection at a text frame that is not UTF-8.
    let text = message.content_type != BINARY_CONTENT_TYPE
        && is_utf8(message.body)
        && (id.is_none() || is_utf8(message.content_type));
    let opcode = if text { Opcode::Text } else { Opcode::Binary };
    let Some(id) = id else {
        return with_header(opcode, compressed, payload_len, |header| {
            out.extend_from_slice(header)
        });
    };

    let start = out.len();
    out.extend_from_slice(b"id: ");
    id.write(out);
    write_field(b"\ncontent-type: ", message.content_type, b"", out);
    out.extend_from_slice(b"\n\n");
    if compressed {
        wrap_in_stored_blocks(start, out);
    }
    let length = out.len() - start + payload_len;
    with_header(opcode, compressed, length, |header| {
        insert(start, header, out)
    });
}

/// Makes deflate data of `out[at..]` without compressing it. It ends on a byte boundary, so the
/// message's own blocks can follow unchanged.
fn wrap_in_stored_blocks(mut at: usize, out: &mut Vec<u8>) {
    while at < out.len() {
        let length = u16::try_from(out.len() - at).unwrap_or(u16::MAX);
        let [low, high] = length.to_le_bytes();
        let header = [0, low, high, !low, !high];
        insert(at, &header, out);
        at += header.len() + usize::from(length);
    }
}
