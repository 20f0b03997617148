//! A compact encoding of numbers and strings. It holds each idle subscriber's request, and the
//! messages that workers send each other.
//!
//! It is never stored or sent to a client, so [`Unpacker`] trusts its input. During a reload, though,
//! workers of two versions can read each other's messages: do not change the encoding, or reorder
//! `COMMON`.

/// Strings that most subscribers send. Each is packed in one byte.
const COMMON: [&[u8]; 32] = [
    b"Host",
    b"Connection",
    b"Upgrade",
    b"websocket",
    b"Sec-WebSocket-Key",
    b"Sec-WebSocket-Version",
    b"13",
    b"Sec-WebSocket-Extensions",
    b"permessage-deflate; client_max_window_bits",
    b"Sec-WebSocket-Protocol",
    b"ws+meta.nchan",
    b"Accept",
    b"text/event-stream",
    b"*/*",
    b"Accept-Encoding",
    b"gzip, deflate, br, zstd",
    b"Accept-Language",
    b"Cache-Control",
    b"Pragma",
    b"no-cache",
    b"keep-alive",
    b"Cookie",
    b"Origin",
    b"Referer",
    b"User-Agent",
    b"Authorization",
    b"Last-Event-ID",
    b"X-Forwarded-For",
    b"X-Forwarded-Proto",
    b"Sec-Fetch-Dest",
    b"Sec-Fetch-Mode",
    b"Sec-Fetch-Site",
];

/// A string's first number says which kind it is in its lowest two bits.
const LITERAL: u64 = 0;
const KNOWN: u64 = 1;
const WITHIN_BASE: u64 = 2;

/// For each length, a bit for each of [`COMMON`] that has it.
const OF_LENGTH: [u32; 64] = {
    let (mut table, mut index) = ([0; 64], 0);
    while index < COMMON.len() {
        table[COMMON[index].len()] |= 1 << index;
        index += 1;
    }
    table
};

fn common_index(text: &[u8]) -> Option<usize> {
    let mut candidates = *OF_LENGTH.get(text.len())?;
    while candidates != 0 {
        let index = candidates.trailing_zeros() as usize;
        if COMMON[index][0] == text[0] && COMMON[index] == text {
            return Some(index);
        }
        candidates &= candidates - 1;
    }
    None
}

pub struct Packer<'a> {
    base: &'a [u8],
    packed: Vec<u8>,
}

impl<'a> Packer<'a> {
    /// Starts by packing `base`. A later string that is a slice of it is packed as an offset and a length.
    pub fn new(base: &'a [u8]) -> Self {
        let mut packer = Self {
            base: &[],
            packed: Vec::with_capacity(1024),
        };
        packer.text(base);
        Self { base, ..packer }
    }

    pub fn number(&mut self, mut number: u64) {
        while number >= 0x80 {
            self.packed.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.packed.push(number as u8);
    }

    pub fn text(&mut self, text: &[u8]) {
        let (inner, outer) = (text.as_ptr_range(), self.base.as_ptr_range());
        if !text.is_empty() && outer.start <= inner.start && inner.end <= outer.end {
            self.number((text.len() as u64) << 2 | WITHIN_BASE);
            self.number((inner.start.addr() - outer.start.addr()) as u64);
        } else if let Some(index) = common_index(text) {
            self.number((index as u64) << 2 | KNOWN);
        } else {
            self.number((text.len() as u64) << 2 | LITERAL);
            self.packed.extend_from_slice(text);
        }
    }

    /// A copy of the exact size: shrinking in place would leave a hole after every subscriber's.
    pub fn finish(self) -> Box<[u8]> {
        self.packed.as_slice().into()
    }
}

/// Reads what a [`Packer`] wrote, in the same order.
pub struct Unpacker<'a> {
    base: &'a [u8],
    rest: &'a [u8],
}

impl<'a> Unpacker<'a> {
    pub fn new(packed: &'a [u8]) -> Self {
        let mut unpacker = Self {
            base: &[],
            rest: packed,
        };
        Self {
            base: unpacker.text(),
            ..unpacker
        }
    }

    pub fn base(&self) -> &'a [u8] {
        self.base
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    fn take(&mut self, len: usize) -> &'a [u8] {
        let taken;
        (taken, self.rest) = self.rest.split_at(len);
        taken
    }

    #[inline]
    pub fn number(&mut self) -> u64 {
        if let [small @ ..0x80, rest @ ..] = self.rest {
            self.rest = rest;
            return u64::from(*small);
        }
        let len = self.rest.iter().take_while(|&&byte| byte >= 0x80).count() + 1;
        self.take(len)
            .iter()
            .rev()
            .fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f))
    }

    pub fn text(&mut self) -> &'a [u8] {
        let first = self.number();
        let value = (first >> 2) as usize;
        match first & 3 {
            WITHIN_BASE => &self.base[self.number() as usize..][..value],
            KNOWN => COMMON[value],
            _ => self.take(value),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_packed_comes_back() {
        let line = b"GET /sub?id=a HTTP/1.1";
        let long = vec![0xff; 70_000];
        let texts: [&[u8]; 6] = [&line[4..8], b"", b"Host", b"host", &long, line];
        let numbers = [0, 127, 128, 1 << 47, u64::MAX];
        let mut packer = Packer::new(line);
        texts.iter().for_each(|text| packer.text(text));
        numbers.iter().for_each(|&number| packer.number(number));
        let packed = packer.finish();

        let mut unpacker = Unpacker::new(&packed);
        assert_eq!(unpacker.base(), line);
        assert_eq!(texts.map(|_| unpacker.text()), texts);
        assert_eq!(numbers.map(|_| unpacker.number()), numbers);
        assert!(unpacker.is_empty());
    }

    #[test]
    fn slices_of_the_base_and_common_strings_are_not_repeated() {
        let line = b"GET /a/rather/long/path HTTP/1.1";
        let mut packer = Packer::new(line);
        packer.text(&line[4..23]);
        packer.text(b"Sec-WebSocket-Extensions");
        assert_eq!(packer.finish().len(), (2 + line.len()) + 2 + 1);
    }
}
