//! One connection of the generator, and what it records of all that it receives.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail};
use hdrhistogram::Histogram;

use super::verifier::{Subscription, Verifier};
use crate::socket::Socket;
use crate::wire::websocket::Inflater;
use crate::wire::{Event, Layer};

pub struct Client {
    pub socket: Socket,
    pub input: Layer,
    pub output: Vec<u8>,
    pub role: Role,
    /// Whether it is in the queue of those to be read.
    pub queued: bool,
    pub hung_up: bool,
}

pub enum Role {
    Subscriber(Subscription),
    /// Connected at `since`, and leaves after `left` more stored messages.
    Visitor {
        subscription: Subscription,
        since: u64,
        left: usize,
    },
    /// Repeats a request until it has had `left` more answers, and then leaves unless it `stays`.
    Fetcher {
        request: Vec<u8>,
        sent_at: u64,
        left: u32,
        stays: bool,
    },
    Publisher {
        unanswered: VecDeque<u32>,
    },
    Pinger {
        sent_at: u64,
    },
}

/// What the clients have seen. Latencies are in nanoseconds.
pub struct Measurements {
    /// From the publish, or for a stored message from the connect.
    pub deliveries: Histogram<u64>,
    pub publishes: Histogram<u64>,
    pub pings: Histogram<u64>,
    /// Reads that returned something.
    pub reads: u64,
    pub bytes: u64,
}

impl Default for Measurements {
    fn default() -> Self {
        let hour = 3_600_000_000_000;
        let histogram = || Histogram::new_with_max(hour, 2).expect("the bounds are valid");
        Self {
            deliveries: histogram(),
            publishes: histogram(),
            pings: histogram(),
            reads: 0,
            bytes: 0,
        }
    }
}

/// The state that all clients share.
pub struct Shared {
    pub verifier: Verifier,
    pub measurements: Measurements,
    /// Handshakes, publishes and pings that the server has yet to answer.
    pub unanswered: u32,
    /// The channel info that answered the latest publish.
    pub last_info: Vec<u8>,
    body_size: usize,
    inflater: Inflater,
}

impl Shared {
    pub fn new(channels: u32, body_size: usize) -> Self {
        Self {
            verifier: Verifier::new(channels, body_size),
            measurements: Measurements::default(),
            unanswered: 0,
            last_info: Vec::new(),
            body_size,
            inflater: Inflater::default(),
        }
    }

    fn record(&mut self, role: &mut Role, event: Event, now: u64) -> Result<()> {
        let event = match event {
            Event::Deflated(bytes) => Event::Message(self.inflater.inflate(bytes, self.body_size)?),
            other => other,
        };
        match (event, role) {
            (Event::Ready, _) => self.unanswered -= 1,
            (Event::Message(body), Role::Subscriber(subscription)) => {
                let sent_at = self.verifier.check(subscription, body)?;
                self.measurements
                    .deliveries
                    .saturating_record(now - sent_at);
            }
            (
                Event::Message(body),
                Role::Visitor {
                    subscription,
                    since,
                    left,
                },
            ) => {
                self.verifier.check(subscription, body)?;
                self.measurements.deliveries.saturating_record(now - *since);
                *left -= 1;
            }
            (Event::Answer(info), Role::Publisher { unanswered }) => {
                let number = unanswered
                    .pop_front()
                    .context("more answers than publishes")?;
                self.measurements
                    .publishes
                    .saturating_record(now - self.verifier.acknowledge(number));
                info.clone_into(&mut self.last_info);
                self.unanswered -= 1;
            }
            (Event::Answer(_), Role::Fetcher { sent_at, left, .. }) => {
                let latency = now - std::mem::replace(sent_at, now);
                self.measurements.deliveries.saturating_record(latency);
                *left -= 1;
                self.unanswered -= 1;
            }
            (Event::Answer(_), Role::Pinger { sent_at }) => {
                self.measurements.pings.saturating_record(now - *sent_at);
                self.unanswered -= 1;
            }
            _ => bail!("the server sent something that this client did not ask for"),
        }
        Ok(())
    }
}

impl Client {
    /// Reads and checks what has arrived, and sends what is due. Returns whether the client stays.
    pub fn serve(&mut self, shared: &mut Shared, buffer: &mut [u8], now: u64) -> Result<bool> {
        self.socket.drain(buffer, |bytes| {
            shared.measurements.reads += 1;
            shared.measurements.bytes += bytes.len() as u64;
            self.input.feed(bytes, &mut |event| match event {
                Event::Send(bytes) => {
                    self.output.extend_from_slice(bytes);
                    Ok(())
                }
                event => {
                    if let Role::Fetcher {
                        request, left: 2.., ..
                    } = &self.role
                    {
                        self.output.extend_from_slice(request);
                    }
                    shared.record(&mut self.role, event, now)
                }
            })
        })?;
        if matches!(
            self.role,
            Role::Visitor { left: 0, .. }
                | Role::Fetcher {
                    left: 0,
                    stays: false,
                    ..
                }
        ) {
            return Ok(false);
        }
        // A publisher that asked for this opens another. Any other fails at its next message.
        let is_answered =
            matches!(&self.role, Role::Publisher { unanswered } if unanswered.is_empty());
        if self.hung_up && !is_answered {
            bail!("the server closed a connection");
        }
        self.socket.flush(&mut self.output)?;
        Ok(true)
    }
}
