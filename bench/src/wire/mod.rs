//! The client's side of each protocol, without I/O: what to send, and decoders for what comes back.
//!
//! Decoders stack (a response head, then chunks, then events) and work in the read buffer; only
//! what a read leaves incomplete is copied. None shares code with the module that they check.

pub mod browser;
mod commands;
mod decode;
pub mod http;
mod http2;
mod nats;
mod opening;
pub mod pusher;
pub mod websocket;

use anyhow::{Context, Result};

pub use self::decode::{Carry, Event, Layer};
use self::decode::{Decoder, Sink};
use self::http::{Answers, Polls, Records};
pub use self::opening::Opening;

/// How a subscriber gets its messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    WebSocket,
    Deflate,
    /// WebSocket, with `nchan_subscriber_envelope json`.
    Envelope,
    Commands,
    EventSource,
    /// EventSource, with a connection for each subscriber.
    Http2,
    Chunked,
    Multipart,
    RawStream,
    LongPoll,
    IntervalPoll,
    Nats,
    Pusher,
}

/// How a publisher sends its messages.
#[derive(Clone, Copy, PartialEq)]
pub enum Publishing {
    Http,
    /// A request for all of a pipeline's messages.
    Batch,
    /// Bound to one channel.
    WebSocket,
    Commands,
    Nats,
    /// With a connection for each call, as PHP makes them.
    Pusher,
}

/// The top of a stack in which the layer below yields exactly one event's bytes at a time.
struct Whole(fn(&[u8]) -> Event);

impl Decoder for Whole {
    fn decode(&mut self, input: &[u8], sink: &mut Sink) -> Result<Option<usize>> {
        sink(self.0(input))?;
        Ok(Some(input.len()))
    }
}

/// Takes the bodies out of envelopes. The generator's have nothing that JSON would escape.
struct Envelopes;

impl Decoder for Envelopes {
    fn decode(&mut self, input: &[u8], sink: &mut Sink) -> Result<Option<usize>> {
        let body = input
            .strip_prefix(br#"{"type":"message","channel":""#)
            .and_then(|rest| rest.strip_suffix(br#""}"#))
            .and_then(|rest| Some((rest, memchr::memrchr(b'"', rest)? + 1)))
            .and_then(|(rest, at)| rest[..at].ends_with(br#","data":""#).then(|| &rest[at..]));
        let body = body.with_context(|| format!("not an envelope: {}", input.escape_ascii()))?;
        sink(Event::Message(body))?;
        Ok(Some(input.len()))
    }
}

impl Transport {
    /// Subscribes to `channels`, from the oldest message or from the one after the id `resume`.
    /// An HTTP/1.1 request also gets `headers`, which are whole lines.
    pub fn open(self, channels: &[u32], resume: Option<&str>, headers: &str) -> Opening {
        let ids: Vec<_> = channels.iter().map(u32::to_string).collect();
        let position = resume
            .map(|id| format!("&last_event_id={id}"))
            .unwrap_or_default();
        let path = format!("/sub?id={}{position}", ids.join(","));
        let messages = || Layer::new(Whole(|body| Event::Message(body)));
        let get = |own: &str| http::get(&path, &[own, headers].concat());
        let stream = |own, body| Opening::stream(get(own), 200, body);
        let websocket = |deflate, payloads| Opening::websocket(&path, headers, deflate, payloads);
        match self {
            Self::WebSocket => websocket(false, messages()),
            Self::Deflate => websocket(true, Layer::new(Whole(|body| Event::Deflated(body)))),
            Self::Envelope => websocket(false, Layer::new(Envelopes)),
            Self::Commands => commands::subscriber(channels, headers, Envelopes),
            Self::EventSource => {
                stream("Accept: text/event-stream\r\n", Layer::new(Records::Events))
            }
            Self::Http2 => http2::open(&path, Layer::new(Records::Events)),
            Self::Chunked => stream("TE: chunked\r\n", messages()),
            Self::Multipart => stream("Accept: multipart/mixed\r\n", Layer::new(Records::Parts)),
            Self::RawStream => stream("", Layer::new(Records::Lines)),
            Self::LongPoll | Self::IntervalPoll => {
                let headers = headers.to_owned();
                Opening::requests(get(""), Polls { path, headers })
            }
            Self::Nats => nats::open(channels),
            Self::Pusher => pusher::open(channels),
        }
    }
}

impl Publishing {
    /// `channel` matters only where the connection is bound to one.
    pub fn open(self, channel: u32) -> Opening {
        match self {
            Self::Http => Opening::requests(Vec::new(), Answers(201..=202)),
            Self::Batch => Opening::requests(Vec::new(), http::Results),
            Self::WebSocket => {
                let answers = Layer::new(Whole(|info| Event::Answer(info)));
                Opening::websocket(&format!("/pub?id={channel}"), "", false, answers)
            }
            Self::Commands => commands::publisher(),
            Self::Nats => nats::open(&[]),
            Self::Pusher => Opening::requests(Vec::new(), Answers(200..=200)),
        }
    }

    pub fn encode(self, channel: u32, body: &[u8], out: &mut Vec<u8>) -> Result<()> {
        match self {
            Self::Http => http::post(channel, body, out),
            Self::WebSocket => websocket::client_frame(websocket::TEXT, body, out),
            Self::Commands => commands::publish(channel, body, out),
            Self::Batch => http::batch_item(channel, body, out),
            Self::Nats => nats::publish(channel, body, out),
            Self::Pusher => pusher::trigger(channel, body, out)?,
        }
        Ok(())
    }

    /// Completes the publishes that `out` has from `start` on.
    pub fn finish(self, start: usize, out: &mut Vec<u8>) {
        if self == Self::Batch {
            http::batch(start, out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn assert_yields_one_and_two(transport: Transport, response: &[u8]) {
        for read_size in 1..=response.len() {
            let mut input = transport.open(&[0], None, "").input;
            let mut messages = Vec::new();
            let mut sink = |event: Event| {
                if let Event::Message(body) = event {
                    messages.push(body.to_vec());
                }
                Ok(())
            };
            for read in response.chunks(read_size) {
                input.feed(read, &mut sink).unwrap();
            }
            assert_eq!(messages, [b"one", b"two"], "in reads of {read_size}");
        }
    }

    #[test]
    fn messages_come_out_whole_wherever_reads_end() {
        assert_yields_one_and_two(
            Transport::WebSocket,
            b"HTTP/1.1 101 OK\r\n\r\n\x81\x03one\x81\x7e\x00\x03two",
        );
        assert_yields_one_and_two(
            Transport::EventSource,
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
              e\r\n: hi\n\ndata: on\r\n16\r\ne\n\nid: 1:1\ndata: two\n\n\r\n",
        );
        assert_yields_one_and_two(
            Transport::Multipart,
            b"HTTP/1.1 200 OK\r\n\r\n--B\r\nEtag: 0\r\n\r\none\r\n--B\r\nEtag: 1\r\n\r\ntwo\r\n--B",
        );
        assert_yields_one_and_two(
            Transport::Nats,
            b"HTTP/1.1 101 OK\r\n\r\n\x82\x0cMSG 0 0 3\r\no\x82\x14ne\r\nMSG 0 0 3\r\ntwo\r\n",
        );
    }

    #[test]
    fn a_refused_publish_is_an_error() {
        let refusal = b"HTTP/1.1 507 Insufficient Storage\r\nContent-Length: 0\r\n\r\n";
        let result = Publishing::Http
            .open(0)
            .input
            .feed(refusal, &mut |_| Ok(()));
        assert_eq!(result.unwrap_err().to_string(), "the server answered 507");
    }
}
