//! How a client starts its connection.

use super::decode::{Decoder, Layer};
use super::http::{Answers, Head};
use super::websocket::{self, Frames};

/// A client's first bytes, and the decoder of all that it receives.
pub struct Opening {
    pub request: Vec<u8>,
    pub input: Layer,
    /// Whether an [`Event::Ready`] will come.
    pub handshake: bool,
}

impl Opening {
    /// A WebSocket whose payloads go to `payloads`.
    pub(super) fn websocket(path: &str, headers: &str, deflate: bool, payloads: Layer) -> Self {
        let frames = Layer::new(Frames { deflate, payloads });
        Self::stream(websocket::upgrade(path, headers, deflate), 101, frames)
    }

    pub(super) fn stream(request: Vec<u8>, status: u16, body: Layer) -> Self {
        Self {
            request,
            input: Layer::new(Head::new(status, body)),
            handshake: true,
        }
    }

    pub(super) fn requests(first: Vec<u8>, responses: impl Decoder + 'static) -> Self {
        Self {
            request: first,
            input: Layer::new(responses),
            handshake: false,
        }
    }

    /// A keep-alive connection whose requests are all answered with 200.
    pub fn fetches(first: Vec<u8>) -> Self {
        Self::requests(first, Answers(200..=200))
    }

    /// A keep-alive connection for [`ping`](super::http::ping)s.
    pub fn pings() -> Self {
        Self::requests(Vec::new(), Answers(204..=204))
    }
}
