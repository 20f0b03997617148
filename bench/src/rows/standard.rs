//! The workloads in a bare configuration.

use std::time::Duration;

use super::row::Metric::{ByteCpu, Cpu, Memory, P99, RedisCpu, Throughput};
use super::row::Target::{AboveFloor, AtMost, Headline, Ratio, ShareOfFloor, TimesFloor};
use super::row::{AUTHORIZE, BASE, Engine, Floor, Row, bare};
use crate::wire::{Publishing, Transport};

pub(super) const TURNS: u32 = 10;

const POSTGRES_PUBLISH: Row = Row {
    targets: &[(Throughput, ShareOfFloor(0.8))],
    floor: Some(Floor::Postgres),
    subscribers: 1,
    messages: 40_000,
    ..BASE
};

pub(super) const BURST: Row = Row {
    floor: bare(32),
    lag: LAG,
    subscribers: 1000,
    messages: 512,
    ..BASE
};
pub(super) const MULTIPLEX: Row = Row {
    floor: bare(8),
    subscribers: 1000,
    channels: 200,
    channels_each: 20,
    messages: 3200,
    ..BASE
};
/// C nchan's best case: under Nagle's algorithm the kernel merges its writes to a reader that lags.
pub(super) const LAG: Duration = Duration::from_millis(100);
pub(super) const BROADCAST: Row = Row {
    subscribers: 10_000,
    publishers: 1,
    window: Some(1),
    messages: 10,
    turns: TURNS,
    ..BASE
};
pub(super) const IDLE: Row = Row {
    engine: Engine::IdleMemory,
    targets: &[(Memory, Headline(10.0))],
    floor: Some(Floor::Nginx),
    subscribers: 5000,
    publishers: 1,
    access_log: true,
    ..BASE
};
pub(super) const UNICAST: Row = Row {
    name: "unicast",
    title: "5,000 channels of one subscriber, 2 workers",
    targets: &[(Cpu, Headline(2.0))],
    floor: bare(1),
    nats: true,
    bun: true,
    subscribers: 5000,
    channels: 5000,
    publishers: 32,
    messages: 30_000,
    workers: 2,
    turns: TURNS,
    ..BASE
};
pub(super) const LONG_POLL: Row = Row {
    name: "longpoll",
    title: "Long-poll cycle, 1,000 subscribers",
    targets: &[(Cpu, Headline(1.4))],
    floor: bare(1),
    subscribers: 1000,
    transport: Transport::LongPoll,
    nginx_alone: true,
    messages: 50,
    ..BROADCAST
};
pub(super) const CONNECT: Row = Row {
    name: "connect",
    title: "Connect, read one message, close",
    engine: Engine::Stored { skip: 0, read: 1 },
    targets: &[(Cpu, Headline(1.3))],
    floor: bare(1),
    subscribers: 10_000,
    nginx_alone: true,
    publishers: 1,
    buffer: 1,
    turns: TURNS,
    ..BASE
};
/// C nchan's ids wrap past 32,767 messages a second in one channel, so there are four.
pub(super) const PIPELINED: Row = Row {
    name: "websocket-publish",
    title: "Pipelined WebSocket publishers",
    targets: &[(Cpu, Headline(12.0))],
    floor: bare(64),
    nats: true,
    bun: true,
    channels: 4,
    publishers: 4,
    publishing: Publishing::WebSocket,
    pipeline: 64,
    messages: 120_000,
    turns: TURNS,
    ..BASE
};

pub const STANDARD: &[Row] = &[
    Row {
        name: "burst",
        title: "Burst: 1,000 subscribers that read 100 ms late, 8 publishers",
        targets: &[(Cpu, Headline(15.0))],
        nats: true,
        bun: true,
        ..BURST
    },
    Row {
        name: "burst-prompt",
        title: "Burst to subscribers that read at once",
        targets: &[(Cpu, Ratio(15.0))],
        lag: Duration::ZERO,
        ..BURST
    },
    Row {
        name: "burst-eventsource",
        title: "Burst over EventSource",
        targets: &[(Cpu, Headline(15.0))],
        transport: Transport::EventSource,
        ..BURST
    },
    Row {
        name: "burst-tls",
        title: "Burst over TLS",
        targets: &[(Cpu, Headline(20.0))],
        tls: true,
        messages: 256,
        ..BURST
    },
    Row {
        name: "burst-envelope",
        title: "Burst in JSON envelopes",
        targets: &[(ByteCpu, TimesFloor(1.2))],
        floor: Some(Floor::Plain),
        transport: Transport::Envelope,
        subscriber_config: "nchan_subscriber_envelope json;",
        lag: Duration::ZERO,
        ..BURST
    },
    Row {
        name: "burst-wildcard",
        title: "Burst through a wildcard",
        targets: &[(Cpu, TimesFloor(1.2))],
        floor: Some(Floor::Direct),
        transport: Transport::Envelope,
        publisher_config: "nchan_channel_wildcards .; nchan_publisher_channel_id prices.eu.$arg_id;",
        subscriber_config: "nchan_channel_wildcards .; nchan_subscriber_channel_id prices.eu.*;
            nchan_subscriber_envelope json;",
        lag: Duration::ZERO,
        ..BURST
    },
    Row {
        name: "replay",
        title: "Replay of a 1,000-message buffer",
        engine: Engine::Stored {
            skip: 0,
            read: 1000,
        },
        targets: &[(Cpu, Headline(40.0))],
        floor: bare(1000),
        subscribers: 500,
        publishers: 1,
        buffer: 1000,
        ..BASE
    },
    PIPELINED,
    Row {
        name: "multiplex",
        title: "1,000 subscribers with 20 of 200 channels each",
        targets: &[(Cpu, Headline(3.0))],
        nats: true,
        bun: true,
        lag: LAG,
        ..MULTIPLEX
    },
    Row {
        name: "multiplex-prompt",
        title: "Multiplexed subscribers that read at once",
        targets: &[(Cpu, Ratio(3.0))],
        ..MULTIPLEX
    },
    UNICAST,
    LONG_POLL,
    Row {
        name: "broadcast",
        title: "One message at a time to 10,000 subscribers",
        targets: &[(Cpu, Headline(1.3)), (P99, Ratio(1.3))],
        floor: bare(1),
        nats: true,
        bun: true,
        ..BROADCAST
    },
    CONNECT,
    Row {
        name: "http-publish",
        title: "HTTP publish over 10,000 channels",
        targets: &[(Cpu, Headline(1.25))],
        floor: Some(Floor::Nginx),
        nats: true,
        bun: true,
        channels: 10_000,
        publishers: 32,
        messages: 60_000,
        turns: TURNS,
        ..BASE
    },
    Row {
        name: "large",
        title: "64 KB messages to 200 subscribers",
        targets: &[(Cpu, Headline(1.2))],
        floor: bare(1),
        nats: true,
        bun: true,
        subscribers: 200,
        messages: 120,
        size: 64 << 10,
        publisher_config: "client_body_buffer_size 128k;",
        ..BROADCAST
    },
    Row {
        name: "batch",
        title: "A message in a batch of 500, over 10,000 channels",
        targets: &[(Cpu, TimesFloor(0.1))],
        floor: Some(Floor::Unbatched),
        channels: 10_000,
        publishers: 4,
        publishing: Publishing::Batch,
        pipeline: 500,
        messages: 600_000,
        turns: TURNS,
        ..BASE
    },
    Row {
        name: "storage-publish",
        title: "Publish with storage, 50 publishers",
        targets: &[(Cpu, TimesFloor(1.3)), (Cpu, Ratio(2.0))],
        floor: Some(Floor::Unstored),
        channels: 1000,
        publishers: 50,
        messages: 200_000,
        turns: TURNS,
        storage: true,
        ..BASE
    },
    Row {
        name: "redis-publish",
        title: "Redis publish, 50 publishers",
        targets: &[(Cpu, Headline(1.3)), (RedisCpu, Headline(2.0))],
        floor: Some(Floor::Nginx),
        channels: 1000,
        publishers: 50,
        messages: 15_000,
        turns: TURNS,
        redis: true,
        ..BASE
    },
    Row {
        name: "redis-fanout",
        title: "Redis fan-out, 100 channels of 10",
        targets: &[(Cpu, Headline(1.6)), (RedisCpu, Headline(2.0))],
        floor: bare(1),
        subscribers: 1000,
        channels: 100,
        messages: 5000,
        turns: TURNS,
        redis: true,
        ..BASE
    },
    Row {
        name: "postgres-publish",
        title: "PostgreSQL publish, 8 publishers and a subscriber",
        ..POSTGRES_PUBLISH
    },
    Row {
        name: "postgres-publish-50",
        title: "PostgreSQL publish, 50 publishers and a subscriber",
        publishers: 50,
        ..POSTGRES_PUBLISH
    },
    Row {
        name: "postgres-latency",
        title: "PostgreSQL commit to 8 subscribers, 2 workers",
        engine: Engine::Notify,
        targets: &[(P99, AboveFloor(2.0))],
        floor: Some(Floor::Postgres),
        subscribers: 8,
        publishers: 0,
        messages: 2000,
        workers: 2,
        ..BASE
    },
    Row {
        name: "memory-websocket",
        title: "Idle WebSocket subscriber",
        nats: true,
        bun: true,
        ..IDLE
    },
    Row {
        name: "memory-eventsource",
        title: "Idle EventSource subscriber",
        transport: Transport::EventSource,
        ..IDLE
    },
    Row {
        name: "memory-tls",
        title: "Idle WebSocket subscriber over TLS",
        targets: &[(Memory, Ratio(1.0))],
        subscribers: 1000,
        tls: true,
        ..IDLE
    },
    Row {
        name: "memory-authorize",
        title: "Idle WebSocket subscriber, authorized by a hook",
        targets: &[(Memory, Ratio(10.0))],
        subscriber_config: AUTHORIZE,
        ..IDLE
    },
    Row {
        name: "memory-channel",
        title: "Channel with one message",
        engine: Engine::StoreMemory,
        targets: &[(Memory, Headline(4.0))],
        channels: 30_000,
        messages: 30_000,
        ..BASE
    },
    Row {
        name: "memory-message",
        title: "Stored 100-byte message",
        engine: Engine::StoreMemory,
        targets: &[(Memory, Headline(2.5))],
        channels: 50,
        messages: 50_000,
        buffer: 1000,
        ..BASE
    },
    Row {
        name: "probe",
        title: "Unrelated request during a broadcast to 10,000",
        engine: Engine::Probe,
        targets: &[(P99, AtMost(5.0))],
        ..BROADCAST
    },
];
