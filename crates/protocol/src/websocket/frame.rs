//! The layout of a frame's header, and masking.

use super::Close;

const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const RESERVED: u8 = 0x30;
const OPCODE: u8 = 0x0f;
const MASKED: u8 = 0x80;
const LENGTH_IN_2: u8 = 126;
const LENGTH_IN_8: u8 = 127;

pub const MAX_HEADER: usize = 14;
pub const MAX_CONTROL_PAYLOAD: usize = 125;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opcode {
    Continuation = 0,
    Text = 1,
    Binary = 2,
    Close = 8,
    Ping = 9,
    Pong = 10,
}

impl Opcode {
    pub fn is_control(self) -> bool {
        matches!(self, Opcode::Close | Opcode::Ping | Opcode::Pong)
    }
}

/// The header of a frame from a client.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub opcode: Opcode,
    pub fin: bool,
    pub compressed: bool,
    pub mask: [u8; 4],
    pub length: usize,
}

impl Header {
    /// The header that `bytes` start with, and its size; `None` if it is not all there.
    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Option<(Header, usize)>, Close> {
        let &[first, second, ..] = bytes else {
            return Ok(None);
        };
        let opcode = match first & OPCODE {
            0 => Opcode::Continuation,
            1 => Opcode::Text,
            2 => Opcode::Binary,
            8 => Opcode::Close,
            9 => Opcode::Ping,
            10 => Opcode::Pong,
            _ => return Err(Close::PROTOCOL_ERROR),
        };
        let (fin, compressed) = (first & FIN != 0, first & COMPRESSED != 0);
        let short_length = second & !MASKED;
        let bad_control = opcode.is_control() && (!fin || compressed);
        if first & RESERVED != 0 || second & MASKED == 0 || bad_control {
            return Err(Close::PROTOCOL_ERROR);
        }
        let size = match short_length {
            LENGTH_IN_2 => 8,
            LENGTH_IN_8 => MAX_HEADER,
            _ => 6,
        };
        let Some((long_length, &mask)) = bytes.get(2..size).and_then(<[u8]>::split_last_chunk)
        else {
            return Ok(None);
        };
        let length = match long_length {
            [] => u64::from(short_length),
            bytes => bytes
                .iter()
                .fold(0, |length, &byte| length << 8 | u64::from(byte)),
        };
        if length >> 63 != 0 || (opcode.is_control() && length > MAX_CONTROL_PAYLOAD as u64) {
            return Err(Close::PROTOCOL_ERROR);
        }
        let length = usize::try_from(length).map_err(|_| Close::TOO_BIG)?;
        Ok(Some((
            Header {
                opcode,
                fin,
                compressed,
                mask,
                length,
            },
            size,
        )))
    }

    /// Unmasks the next piece of the payload, which then no longer counts in `length`. Returns
    /// whether it is all ASCII, which costs far less to find out here than afterwards.
    #[inline]
    pub fn unmask(&mut self, piece: &mut [u8]) -> bool {
        self.length -= piece.len();
        let mask = u32::from_le_bytes(self.mask);
        let (words, rest) = piece.as_chunks_mut();
        let mut bits = 0;
        for word in words {
            let unmasked = u32::from_le_bytes(*word) ^ mask;
            bits |= unmasked;
            *word = unmasked.to_le_bytes();
        }
        for (byte, mask) in rest.iter_mut().zip(self.mask) {
            *byte ^= mask;
            bits |= u32::from(*byte);
        }
        self.mask = mask.rotate_right(8 * rest.len() as u32).to_le_bytes();
        bits & 0x8080_8080 == 0
    }
}

/// Passes the header of an unfragmented frame from the server to `write`.
#[inline]
pub fn with_header(opcode: Opcode, compressed: bool, length: usize, write: impl FnOnce(&[u8])) {
    let first = FIN | if compressed { COMPRESSED } else { 0 } | opcode as u8;
    let [a, b, c, d, e, f, g, h] = (length as u64).to_be_bytes();
    match length {
        0..=125 => write(&[first, h]),
        126..=0xffff => write(&[first, LENGTH_IN_2, g, h]),
        _ => write(&[first, LENGTH_IN_8, a, b, c, d, e, f, g, h]),
    }
}
