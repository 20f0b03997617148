//! What a row of the benchmark is: a workload, a configuration, and its targets.

use std::time::Duration;

use crate::token::Algorithm;
use crate::wire::{Publishing, Transport};

/// What the generator and each server may have open.
pub const OPEN_FILES: u64 = 16_384;
/// Connections in one round. Linux finds a port quickly only in half of its 28,000.
const MAX_CONNECTIONS: u32 = 12_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    /// Subscribers wait and publishers send. The unit is a delivery, or with no subscriber a publish.
    Live,
    /// The same, timing unrelated requests instead of deliveries.
    Probe,
    /// The buffer is filled first. Each subscriber connects, resumes after `skip` messages, reads
    /// `read` of them and closes. The unit is a delivery.
    Stored { skip: u32, read: u32 },
    /// An application commits one notification at a time to PostgreSQL. The unit is a commit.
    Notify,
    /// Memory for each subscriber, after it has had a message.
    IdleMemory,
    /// Memory for each message published.
    StoreMemory,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Floor {
    /// The server in `floor.rs`, with this many messages in each send.
    Bare { per_send: usize },
    /// nginx without a module: `return 202` for a publish, a keep-alive connection for a subscriber.
    Nginx,
    /// PostgreSQL without nginx: pgbench for the publishers, LISTEN for the subscribers.
    Postgres,
    /// This module without envelopes, and with messages as long as the envelopes.
    Plain,
    /// This module without wildcards: its subscribers name the channel, and get envelopes too.
    Direct,
    /// This module without storage.
    Unstored,
    /// This module, with a request for each message.
    Unbatched,
    /// This module without tokens, and with nchan's own WebSocket in place of commands.
    Featureless,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Cpu,
    /// For each byte that the clients receive.
    ByteCpu,
    RedisCpu,
    Memory,
    P99,
    Throughput,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// C's figure ÷ ours; one of those that the geometric mean is taken over.
    Headline(f64),
    /// C's figure ÷ ours.
    Ratio(f64),
    /// Our own figure.
    AtMost(f64),
    /// Ours ÷ the floor's, at least.
    ShareOfFloor(f64),
    /// Ours less the floor's, at most.
    AboveFloor(f64),
    /// Our figure ÷ the floor's, at most.
    TimesFloor(f64),
}

#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub engine: Engine,
    pub targets: &'static [(Metric, Target)],
    pub floor: Option<Floor>,
    /// Whether NATS and Bun run this row too.
    pub nats: bool,
    pub bun: bool,
    /// Whether each delivery takes a request, so that nginx can be timed with just those.
    pub nginx_alone: bool,
    /// With the configuration of a public site, and a browser's headers.
    pub site: bool,

    pub subscribers: u32,
    pub transport: Transport,
    /// What the subscribers' token is signed with, if they need one.
    pub token: Option<Algorithm>,
    /// For subscribers only.
    pub tls: bool,
    /// How long a subscriber takes to read what has arrived.
    pub lag: Duration,
    pub channels: u32,
    /// How many of them a subscriber multiplexes.
    pub channels_each: usize,

    pub publishers: u32,
    pub publishing: Publishing,
    /// Unanswered publishes on one connection. Above 1, each publisher has a channel to itself,
    /// which a WebSocket needs. For batches it is their size, and they take the channels in turn.
    pub pipeline: usize,
    /// How many messages the publishers may be ahead of the subscribers.
    pub window: Option<u64>,
    pub messages: u32,
    /// The parts in which a server does its work, while the others do theirs in between. A burst stays
    /// whole, since its length decides how many messages share a write.
    pub turns: u32,
    pub size: usize,

    pub workers: usize,
    pub buffer: u32,
    pub redis: bool,
    /// With `nchan_storage_path` or, on Redis, its append-only file. Both flush once a second.
    pub storage: bool,
    pub access_log: bool,
    pub publisher_config: &'static str,
    pub subscriber_config: &'static str,
}

/// What a row has unless it says otherwise.
pub const BASE: Row = Row {
    name: "",
    title: "",
    engine: Engine::Live,
    targets: &[(Metric::Cpu, Target::Ratio(1.0))],
    floor: None,
    nats: false,
    bun: false,
    nginx_alone: false,
    site: false,
    subscribers: 0,
    transport: Transport::WebSocket,
    token: None,
    tls: false,
    lag: Duration::ZERO,
    channels: 1,
    channels_each: 1,
    publishers: 8,
    publishing: Publishing::Http,
    pipeline: 1,
    window: None,
    messages: 0,
    turns: 1,
    size: 100,
    workers: 1,
    buffer: 10,
    redis: false,
    storage: false,
    access_log: false,
    publisher_config: "",
    subscriber_config: "",
};

pub const AUTHORIZE: &str = "nchan_authorize_request /hook/allow;";

pub const fn bare(per_send: usize) -> Option<Floor> {
    Some(Floor::Bare { per_send })
}

impl Row {
    /// The same shape with `factor` times the work.
    pub fn scaled(mut self, factor: f64) -> Self {
        let scale = |count: u32| (f64::from(count) * factor).ceil() as u32;
        match self.engine {
            Engine::Live | Engine::Probe | Engine::Notify => self.messages = scale(self.messages),
            Engine::Stored { .. } | Engine::IdleMemory => {
                self.subscribers = scale(self.subscribers).min(MAX_CONNECTIONS);
            }
            Engine::StoreMemory => {
                let each = self.messages / self.channels;
                self.channels = scale(self.channels);
                self.messages = self.channels * each;
            }
        }
        self
    }

    /// The same workload in NATS's protocol.
    pub fn over_nats(self) -> Self {
        Self {
            transport: Transport::Nats,
            publishing: Publishing::Nats,
            ..self
        }
    }

    /// Whether it is in Pusher's protocol, where Sockudo takes the place of C nchan.
    pub fn is_pusher(&self) -> bool {
        self.transport == Transport::Pusher
    }

    /// Whether its channels are on PostgreSQL, which C nchan cannot use.
    pub fn uses_postgres(&self) -> bool {
        self.floor == Some(Floor::Postgres)
    }

    /// The same workload, and about the same bytes, without envelopes.
    pub fn unwrapped(self) -> Self {
        const ENVELOPE: &str =
            r#"{"type":"message","channel":"0","id":"1767225600:100","data":""}"#;
        Self {
            transport: Transport::WebSocket,
            size: self.size + ENVELOPE.len(),
            subscriber_config: "",
            ..self
        }
    }

    /// The same channels and messages with a request for each, as in the row `publish`.
    pub fn unbatched(self) -> Self {
        Self {
            publishing: Publishing::Http,
            publishers: 32,
            pipeline: 1,
            messages: self.messages / 10,
            ..self
        }
    }

    pub fn featureless(mut self) -> Self {
        if self.transport == Transport::Commands {
            self.transport = Transport::WebSocket;
        }
        if self.publishing == Publishing::Commands {
            self.publishing = Publishing::WebSocket;
        }
        Self {
            token: None,
            ..self
        }
    }

    /// The same workload without wildcards.
    pub fn direct(self) -> Self {
        Self {
            publisher_config: "nchan_publisher_channel_id prices.eu.$arg_id;",
            subscriber_config: "nchan_subscriber_channel_id prices.eu.$arg_id; nchan_subscriber_envelope json;",
            ..self
        }
    }

    pub fn unit(&self) -> &'static str {
        match self.engine {
            Engine::Live if self.subscribers == 0 => "publish",
            Engine::Live | Engine::Stored { .. } => "delivery",
            Engine::Probe => "request",
            Engine::Notify => "commit",
            Engine::IdleMemory => "subscriber",
            Engine::StoreMemory if self.messages == self.channels => "channel",
            Engine::StoreMemory => "message",
        }
    }
}
