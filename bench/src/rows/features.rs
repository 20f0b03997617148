//! What C nchan does not have. Each row's floor is this module without the feature.

use super::row::Metric::Cpu;
use super::row::Target::TimesFloor;
use super::row::{Floor, Row};
use super::standard::{CONNECT, MULTIPLEX, PIPELINED};
use crate::token::Algorithm;
use crate::wire::{Publishing, Transport};

const fn plain_floor(name: &'static str, title: &'static str, row: Row) -> Row {
    Row {
        name,
        title,
        targets: &[(Cpu, TimesFloor(3.0))],
        floor: Some(Floor::Featureless),
        nginx_alone: false,
        nats: false,
        bun: false,
        ..row
    }
}

const fn with_token(name: &'static str, title: &'static str, algorithm: Algorithm) -> Row {
    Row {
        token: Some(algorithm),
        subscribers: 4000,
        ..plain_floor(name, title, CONNECT)
    }
}

pub const FEATURES: &[Row] = &[
    with_token("token-hs256", "Connect with HS256", Algorithm::HS256),
    with_token("token-rs256", "Connect with RS256", Algorithm::RS256),
    with_token("token-es256", "Connect with ES256", Algorithm::ES256),
    with_token("token-eddsa", "Connect with EdDSA", Algorithm::EdDSA),
    Row {
        transport: Transport::Commands,
        ..plain_floor(
            "commands-connect",
            "Connect and subscribe by command",
            CONNECT,
        )
    },
    Row {
        transport: Transport::Commands,
        ..plain_floor(
            "commands-multiplex",
            "20 of 200 channels by command",
            MULTIPLEX,
        )
    },
    Row {
        publishing: Publishing::Commands,
        ..plain_floor("commands-publish", "Pipelined publish commands", PIPELINED)
    },
    Row {
        publishing: Publishing::Commands,
        publishers: 32,
        channels: 32,
        pipeline: 1,
        messages: 40_000,
        ..plain_floor(
            "commands-single",
            "One publish command at a time",
            PIPELINED,
        )
    },
    Row {
        publishing: Publishing::Commands,
        size: 16 << 10,
        messages: 20_000,
        ..plain_floor(
            "commands-large",
            "Pipelined publish commands of 16 KB",
            PIPELINED,
        )
    },
];
