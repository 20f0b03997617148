//! The workloads over Pusher's protocol, against Sockudo.

use super::row::Metric::{Cpu, Memory};
use super::row::Target::Headline;
use super::row::{BASE, Row};
use super::standard::{BROADCAST, BURST, IDLE, LAG, MULTIPLEX, TURNS, UNICAST};
use crate::wire::{Publishing, Transport};

/// No row may be slower; the target is for their mean.
const fn over_pusher(name: &'static str, title: &'static str, row: Row) -> Row {
    Row {
        name,
        title,
        targets: &[(Cpu, Headline(1.0))],
        floor: None,
        nats: false,
        bun: false,
        transport: Transport::Pusher,
        publishing: Publishing::Pusher,
        ..row
    }
}

pub const PUSHER: &[Row] = &[
    over_pusher("pusher-burst", "Pusher: burst to 1,000 subscribers", BURST),
    over_pusher(
        "pusher-multiplex",
        "Pusher: 1,000 subscribers with 20 of 200 channels each",
        Row {
            lag: LAG,
            ..MULTIPLEX
        },
    ),
    over_pusher(
        "pusher-unicast",
        "Pusher: 5,000 channels of one subscriber, 2 workers",
        Row {
            messages: 10_000,
            ..UNICAST
        },
    ),
    over_pusher(
        "pusher-broadcast",
        "Pusher: one event at a time to 10,000 subscribers",
        BROADCAST,
    ),
    over_pusher(
        "pusher-trigger",
        "Pusher: events over 10,000 channels",
        Row {
            channels: 10_000,
            publishers: 32,
            messages: 20_000,
            turns: TURNS,
            ..BASE
        },
    ),
    over_pusher(
        "pusher-large",
        "Pusher: 64 KB events to 200 subscribers",
        Row {
            subscribers: 200,
            messages: 120,
            size: 64 << 10,
            publisher_config: "client_body_buffer_size 128k;",
            ..BROADCAST
        },
    ),
    Row {
        targets: &[(Memory, Headline(1.0))],
        ..over_pusher("pusher-memory", "Pusher: idle subscriber", IDLE)
    },
];
