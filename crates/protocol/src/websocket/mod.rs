//! The server's side of WebSocket (RFC 6455) and its compression (RFC 7692).

mod decoder;
mod deflate;
mod encoder;
mod extensions;
mod frame;
mod handshake;
mod inflate;
mod reassembly;

pub use decoder::{Decoder, Event};
pub use deflate::{DeflateSettings, Deflater, FLUSH_TAIL, Strategy};
pub use encoder::{Close, write_close_echo, write_ping, write_pong, write_text, write_text_with};
pub(crate) use encoder::{payload, write_head};
pub use extensions::Compression;
pub use handshake::{Handshake, HandshakeError, Offer, Subprotocol};

/// The content type of messages that travel in binary frames.
pub const BINARY_CONTENT_TYPE: &[u8] = b"application/octet-stream";
