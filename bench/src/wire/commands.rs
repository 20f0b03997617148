//! The subprotocol `ws+json.nchan`.

use anyhow::{Result, ensure};

use super::decode::{Decoder, Event, Layer, Sink};
use super::opening::Opening;
use super::websocket::{TEXT, client_frame};

const OK: &[u8] = br#"{"type":"ok""#;

fn open(headers: &str, payloads: impl Decoder + 'static) -> Opening {
    let headers = ["Sec-WebSocket-Protocol: ws+json.nchan\r\n", headers].concat();
    Opening::websocket("/commands", &headers, false, Layer::new(payloads))
}

/// `messages` gets the envelopes.
pub fn subscriber(channels: &[u32], headers: &str, messages: impl Decoder + 'static) -> Opening {
    let mut opening = open(headers, WithoutAnswers(messages));
    for channel in channels {
        let command = format!(r#"{{"type":"subscribe","channel":"{channel}"}}"#);
        client_frame(TEXT, command.as_bytes(), &mut opening.request);
    }
    opening
}

pub fn publisher() -> Opening {
    open("", Answers)
}

/// The generator's bodies have nothing that JSON would escape.
pub fn publish(channel: u32, body: &[u8], out: &mut Vec<u8>) {
    let start = format!(r#"{{"type":"publish","channel":"{channel}","ref":1,"data":""#);
    client_frame(TEXT, &[start.as_bytes(), body, b"\"}"].concat(), out);
}

struct WithoutAnswers<D>(D);

impl<D: Decoder> Decoder for WithoutAnswers<D> {
    fn decode(&mut self, input: &[u8], sink: &mut Sink) -> Result<Option<usize>> {
        match input.starts_with(OK) {
            true => Ok(Some(input.len())),
            false => self.0.decode(input, sink),
        }
    }
}

struct Answers;

impl Decoder for Answers {
    fn decode(&mut self, input: &[u8], sink: &mut Sink) -> Result<Option<usize>> {
        let answer = input.escape_ascii();
        ensure!(input.starts_with(OK), "the server answered {answer}");
        sink(Event::Answer(input))?;
        Ok(Some(input.len()))
    }
}
