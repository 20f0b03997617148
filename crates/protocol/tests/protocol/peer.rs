//! The other end of a WebSocket, built on code that shares nothing with ours. The fuzz targets
//! use it too.

use std::io::{self, Read, Write};

use miniz_oxide::DataFormat;
use miniz_oxide::deflate::core::{CompressorOxide, TDEFLFlush, compress_to_output};
use miniz_oxide::inflate::decompress_to_vec;
use nchan_protocol::websocket::{Close, Compression, Decoder, Event};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::{Role, WebSocket, WebSocketConfig};

pub const FIN: u8 = 0x80;
pub const RSV1: u8 = 0x40;
pub const CONTINUATION: u8 = 0;
pub const TEXT: u8 = 1;
pub const BINARY: u8 = 2;
pub const CLOSE: u8 = 8;
pub const PING: u8 = 9;
pub const PONG: u8 = 10;

/// An opcode and a payload.
pub type Received = (u8, Vec<u8>);

/// A client's frame header. `first` is its first byte.
pub fn header(first: u8, length: u64) -> Vec<u8> {
    let mask = Some([0x37, 0xfa, length as u8, 0x3d]);
    let mut bytes = Vec::new();
    FrameHeader {
        mask,
        ..FrameHeader::default()
    }
    .format(length, &mut bytes)
    .unwrap();
    bytes[0] = first;
    bytes
}

/// A client's frame.
pub fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let header = header(first, payload.len() as u64);
    let mask = header[header.len() - 4..].iter().cycle();
    let masked = payload.iter().zip(mask).map(|(byte, mask)| byte ^ mask);
    header.iter().copied().chain(masked).collect()
}

/// A client that sends messages, and keeps its compression context between them.
pub struct Sender {
    compression: Compression,
    compressor: Box<CompressorOxide>,
    pub wire: Vec<u8>,
    /// What the server should make of `wire`.
    pub expected: Vec<Received>,
}

impl Sender {
    pub fn new(compression: Compression) -> Sender {
        let mut compressor = Box::<CompressorOxide>::default();
        compressor.set_format_and_level(DataFormat::Raw, 6);
        Sender {
            compression,
            compressor,
            wire: Vec::new(),
            expected: Vec::new(),
        }
    }

    pub fn deflate(&mut self, body: &[u8]) -> Vec<u8> {
        let mut deflated = Vec::new();
        compress_to_output(&mut self.compressor, body, TDEFLFlush::Sync, |piece| {
            deflated.extend_from_slice(piece);
            true
        });
        deflated.strip_suffix(b"\0\0\xff\xff").unwrap().to_vec()
    }

    /// Sends `body`, as text if it can be, in fragments of `fragment` bytes with pings between.
    pub fn send(&mut self, body: &[u8], compress: bool, fragment: usize) {
        let opcode = if str::from_utf8(body).is_ok() {
            TEXT
        } else {
            BINARY
        };
        let compression = if compress {
            self.compression
        } else {
            Compression::None
        };
        let payload = match compression {
            Compression::PerMessage => self.deflate(body),
            _ => body.to_vec(),
        };
        let count = payload.len().div_ceil(fragment).max(1);
        for index in 0..count {
            let mut piece = payload
                .chunks(fragment)
                .nth(index)
                .unwrap_or_default()
                .to_vec();
            let mut first = if index == 0 { opcode } else { CONTINUATION };
            if compression == Compression::PerFrame && index % 3 != 1 {
                piece = self.deflate(&piece);
                first |= RSV1;
            } else if compression == Compression::PerMessage && index == 0 {
                first |= RSV1;
            }
            if index % 2 == 1 {
                self.wire.extend(frame(FIN | PING, &index.to_be_bytes()));
                self.expected.push((PING, index.to_be_bytes().to_vec()));
            }
            self.wire.extend(frame(
                if index + 1 == count {
                    first | FIN
                } else {
                    first
                },
                &piece,
            ));
        }
        self.expected.push((opcode, body.to_vec()));
    }
}

/// Inflates one message, with no context.
pub fn inflate(payload: &[u8]) -> Vec<u8> {
    decompress_to_vec(&[payload, b"\0\0\xff\xff\x01\0\0\xff\xff"].concat()).unwrap()
}

/// The header and payload of the one frame in `wire`.
pub fn read_frame(wire: &[u8]) -> (FrameHeader, &[u8]) {
    let mut cursor = io::Cursor::new(wire);
    let (header, length) = FrameHeader::parse(&mut cursor).unwrap().unwrap();
    let payload = &wire[cursor.position() as usize..];
    assert_eq!(payload.len() as u64, length);
    (header, payload)
}

/// What our decoder makes of `wire`, given in reads of `read` bytes, and its error if any.
pub fn decode(
    wire: &[u8],
    compression: Compression,
    limit: usize,
    read: usize,
) -> (Vec<Received>, Option<Close>) {
    let outcome = decode_with(wire, compression, limit, read, false);
    let in_place = decode_with(wire, compression, limit, read, true);
    assert_eq!(in_place, outcome, "with messages taken in place");
    outcome
}

fn decode_with(
    wire: &[u8],
    compression: Compression,
    limit: usize,
    read: usize,
    tries_in_place: bool,
) -> (Vec<Received>, Option<Close>) {
    let mut decoder = Decoder::new(compression);
    let mut events = Vec::new();
    for mut input in wire.to_vec().chunks_mut(read) {
        loop {
            let event = match tries_in_place.then(|| decoder.next_in_place(&mut input, limit)) {
                None | Some(Ok(None)) => decoder.next(&mut input, limit),
                Some(event) => event,
            };
            events.push(match event {
                Ok(Some(Event::Text(body))) => (TEXT, body.to_vec()),
                Ok(Some(Event::Binary(body))) => (BINARY, body.to_vec()),
                Ok(Some(Event::Ping(payload))) => (PING, payload.to_vec()),
                Ok(Some(Event::Pong)) => (PONG, Vec::new()),
                Ok(Some(Event::Close(payload))) => (CLOSE, payload.to_vec()),
                Ok(None) => break,
                Err(close) => return (events, Some(close)),
            });
        }
        assert!(input.is_empty());
    }
    (events, None)
}

/// What tungstenite makes of `wire`, up to its first error.
pub fn tungstenite_reads(wire: &[u8], role: Role, limit: usize) -> Vec<Received> {
    use tungstenite::Message;
    let config = WebSocketConfig::default()
        .read_buffer_size(4096)
        .max_message_size(Some(limit))
        .max_frame_size(Some(limit.max(125)));
    let mut socket = WebSocket::from_raw_socket(Replay(wire), role, Some(config));
    std::iter::from_fn(|| socket.read().ok())
        .map(|message| match message {
            Message::Text(text) => (TEXT, text.as_bytes().to_vec()),
            Message::Binary(body) => (BINARY, body.to_vec()),
            Message::Ping(payload) => (PING, payload.to_vec()),
            Message::Pong(_) => (PONG, Vec::new()),
            Message::Close(None) => (CLOSE, Vec::new()),
            Message::Close(Some(close)) => (
                CLOSE,
                [
                    &u16::from(close.code).to_be_bytes(),
                    close.reason.as_bytes(),
                ]
                .concat(),
            ),
            Message::Frame(_) => unreachable!("reading never gives raw frames"),
        })
        .collect()
}

/// A socket that yields given bytes, and discards what is written.
struct Replay<'a>(&'a [u8]);

impl Read for Replay<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Replay<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
