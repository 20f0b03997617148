//! Other shapes, which run on request. Their one target is to cost no more than C nchan.

use super::row::{AUTHORIZE, BASE, Engine, Metric, Row, Target, bare};
use super::standard::{IDLE, LONG_POLL};
use crate::wire::Transport;

const BURST: Row = Row {
    subscribers: 1000,
    messages: 256,
    ..BASE
};
const PUBLISH: Row = Row {
    channels: 1000,
    publishers: 32,
    messages: 30_000,
    ..BASE
};
const RESUME: Row = Row {
    publishers: 1,
    buffer: 100_000,
    ..BASE
};
/// The publisher's body is past `client_body_buffer_size`, so nginx puts it in a file.
const SPOOLED: Row = Row {
    floor: bare(1),
    publishers: 1,
    window: Some(1),
    publisher_config: "client_max_body_size 2m;",
    subscriber_config: "sendfile on;",
    ..BASE
};
const MEMORY: Row = Row {
    targets: &[(Metric::Memory, Target::Ratio(1.0))],
    floor: None,
    ..IDLE
};
const ACCOUNTED: &str = "nchan_channel_group bench; nchan_channel_group_accounting on;";

pub const EXTRA: &[Row] = &[
    Row {
        name: "chunked",
        title: "Burst over chunked transfer",
        transport: Transport::Chunked,
        ..BURST
    },
    Row {
        name: "multipart",
        title: "Burst over multipart/mixed",
        transport: Transport::Multipart,
        ..BURST
    },
    Row {
        name: "raw-stream",
        title: "Burst over a raw stream",
        transport: Transport::RawStream,
        ..BURST
    },
    Row {
        name: "intervalpoll",
        title: "Interval polls through a 100-message buffer",
        engine: Engine::Stored { skip: 0, read: 100 },
        subscribers: 500,
        transport: Transport::IntervalPoll,
        publishers: 1,
        buffer: 100,
        ..BASE
    },
    Row {
        name: "deflate",
        title: "Burst of 1 KB messages with permessage-deflate",
        transport: Transport::Deflate,
        size: 1024,
        publisher_config: "nchan_deflate_message_for_websocket on;",
        ..BURST
    },
    Row {
        name: "http2",
        title: "Burst over EventSource, HTTP/2 and TLS",
        transport: Transport::Http2,
        tls: true,
        messages: 128,
        ..BURST
    },
    Row {
        name: "longpoll-many",
        title: "Long-poll cycle, 10,000 subscribers",
        targets: BASE.targets,
        subscribers: 10_000,
        messages: 10,
        ..LONG_POLL
    },
    Row {
        name: "memory-longpoll",
        title: "Waiting long-poll",
        transport: Transport::LongPoll,
        ..MEMORY
    },
    Row {
        name: "memory-http2",
        title: "Idle EventSource subscriber over HTTP/2, with its connection",
        transport: Transport::Http2,
        tls: true,
        subscribers: 1000,
        ..MEMORY
    },
    Row {
        name: "hook-subscribe",
        title: "Connect, authorize by a hook, read one message, close",
        engine: Engine::Stored { skip: 0, read: 1 },
        subscribers: 5000,
        publishers: 1,
        buffer: 1,
        subscriber_config: AUTHORIZE,
        ..BASE
    },
    Row {
        name: "hook-publish",
        title: "HTTP publish through an upstream hook",
        publisher_config: "nchan_publisher_upstream_request /hook/unchanged;",
        ..PUBLISH
    },
    Row {
        name: "group-publish",
        title: "HTTP publish with group accounting",
        publisher_config: ACCOUNTED,
        subscriber_config: ACCOUNTED,
        ..PUBLISH
    },
    Row {
        name: "group-fanout",
        title: "100 channels of 10 with group accounting",
        subscribers: 1000,
        channels: 100,
        messages: 10_000,
        publisher_config: ACCOUNTED,
        subscriber_config: ACCOUNTED,
        ..BASE
    },
    Row {
        name: "multiplex-255",
        title: "200 subscribers with 255 of 1,000 channels each",
        floor: bare(8),
        subscribers: 200,
        channels: 1000,
        channels_each: 255,
        messages: 4000,
        ..BASE
    },
    Row {
        name: "tiny",
        title: "Burst of 10-byte messages",
        floor: bare(32),
        size: 10,
        ..BURST
    },
    Row {
        name: "spooled",
        title: "64 KB messages, spooled to disk, to 200 subscribers",
        subscribers: 200,
        messages: 120,
        size: 64 << 10,
        ..SPOOLED
    },
    Row {
        name: "spooled-few",
        title: "64 KB messages, spooled to disk, to 2 subscribers",
        subscribers: 2,
        messages: 2000,
        size: 64 << 10,
        ..SPOOLED
    },
    Row {
        name: "huge-few",
        title: "1 MB messages to 2 subscribers",
        subscribers: 2,
        messages: 250,
        size: 1 << 20,
        ..SPOOLED
    },
    Row {
        name: "huge",
        title: "1 MB messages to 50 subscribers",
        subscribers: 50,
        messages: 30,
        size: 1 << 20,
        ..SPOOLED
    },
    Row {
        name: "spooled-publish",
        title: "HTTP publish of 64 KB messages, spooled to disk",
        channels: 100,
        messages: 4000,
        size: 64 << 10,
        ..PUBLISH
    },
    Row {
        name: "resume",
        title: "Resume and read the second half of a 100,000-message buffer",
        engine: Engine::Stored {
            skip: 50_000,
            read: 50_000,
        },
        subscribers: 2,
        ..RESUME
    },
    Row {
        name: "resume-poll",
        title: "One long-poll in the middle of a 100,000-message buffer",
        engine: Engine::Stored {
            skip: 50_000,
            read: 1,
        },
        subscribers: 1000,
        transport: Transport::LongPoll,
        ..RESUME
    },
    Row {
        name: "workers-burst",
        title: "Burst with 16 workers",
        workers: 16,
        ..BURST
    },
    Row {
        name: "workers-unicast",
        title: "5,000 channels of one subscriber, 16 workers",
        subscribers: 5000,
        channels: 5000,
        workers: 16,
        ..PUBLISH
    },
];
