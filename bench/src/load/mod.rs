//! The generator: publishers and subscribers on one thread and one epoll.
//!
//! Real publishers do not wait for subscribers to read. So that these do not either, subscribers
//! that have input wait in a queue, and the publishers get a turn after every few of them.

mod client;
mod publish;
mod verifier;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};
use nix::sys::socket::{setsockopt, sockopt::Linger};
use openssl::ssl::{Ssl, SslContext};

pub use self::client::Measurements;
use self::client::{Client, Role, Shared};
use crate::ports::Ports;
use crate::rows::Row;
use crate::socket::{READ_SIZE, Socket, tls_context};
use crate::wire::{Opening, Transport, browser, http};

/// Handshakes, or visitors, in progress at a time.
const ARRIVALS: u32 = 32;
const READS_PER_TURN: usize = 8;
/// No publish or visit starts later than this into its phase.
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// A server that makes no progress for this long has lost what it still owes.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
const PING_INTERVAL: Duration = Duration::from_millis(1);

pub struct Load<'a> {
    row: &'a Row,
    ports: Ports,
    tls: Option<SslContext>,
    poll: Poll,
    /// By token. The publishers come first.
    clients: Vec<Option<Client>>,
    /// Subscribers that have input, and when they read it.
    read_queue: VecDeque<(usize, Instant)>,
    visitors: u32,
    shared: Shared,
    buffer: Vec<u8>,
    epoch: Instant,
    pinger: Option<Pinger>,
}

struct Pinger {
    token: usize,
    sent: u64,
    due: Instant,
}

impl<'a> Load<'a> {
    /// Connects the row's publishers.
    pub fn new(row: &'a Row, ports: Ports) -> Result<Self> {
        let mut tls = tls_context()?;
        if row.transport == Transport::Http2 {
            tls.set_alpn_protos(b"\x02h2")?;
        }
        let mut load = Self {
            row,
            ports,
            tls: row.tls.then(|| tls.build()),
            poll: Poll::new()?,
            clients: Vec::new(),
            read_queue: VecDeque::new(),
            visitors: 0,
            shared: Shared::new(row.channels, row.size),
            buffer: vec![0; READ_SIZE],
            epoch: Instant::now(),
            pinger: None,
        };
        load.admit(row.publishers, |load, index| {
            let role = Role::Publisher {
                unanswered: VecDeque::new(),
            };
            load.connect(row.publishing.open(index), role)
        })?;
        Ok(load)
    }

    /// What the clients have seen since the last call.
    pub fn take_tally(&mut self) -> Measurements {
        std::mem::take(&mut self.shared.measurements)
    }

    /// The numbers of the messages published to `channel`.
    pub fn history(&self, channel: u32) -> Vec<u32> {
        self.shared.verifier.history(channel)
    }

    pub fn last_message_id(&self) -> Result<String> {
        let info = str::from_utf8(&self.shared.last_info)?;
        let (_, id) = info
            .split_once("last message id: ")
            .context("no id in the channel info")?;
        Ok(id.to_owned())
    }

    /// Adds subscribers that stay: in turn to one channel each, or to the same random sets each time.
    pub fn subscribe(&mut self, count: u32) -> Result<()> {
        let row = self.row;
        let mut random = fastrand::Rng::with_seed(1);
        self.admit(count, |load, index| {
            let channels = match row.channels_each {
                1 => vec![index % row.channels],
                several => random.choose_multiple(0..row.channels, several),
            };
            let role = Role::Subscriber(load.shared.verifier.join(&channels));
            load.connect(load.subscription(&channels, None), role)
        })
    }

    /// Adds connections that make one request and stay idle.
    pub fn keep_alive(&mut self, count: u32) -> Result<()> {
        self.admit(count, |load, _| {
            let token = load.connect(Opening::pings(), Role::Pinger { sent_at: 0 })?;
            load.ping(token).map(|()| token)
        })
    }

    /// From now on, sends an unrelated request every millisecond while deliveries are under way.
    pub fn start_pinging(&mut self) -> Result<()> {
        let token = self.connect(Opening::pings(), Role::Pinger { sent_at: 0 })?;
        self.pinger = Some(Pinger {
            token,
            sent: 0,
            due: Instant::now(),
        });
        Ok(())
    }

    /// Has `count` subscribers each connect, read the stored messages `numbers`, and close.
    pub fn visit(
        &mut self,
        count: u32,
        channel: u32,
        numbers: &[u32],
        resume: Option<&str>,
    ) -> Result<()> {
        let mut waiting = count;
        let start = Instant::now();
        self.run(|load| {
            while waiting > 0 && load.visitors < ARRIVALS {
                let subscription = load.shared.verifier.join_stored(channel, numbers);
                let role = Role::Visitor {
                    subscription,
                    since: load.now(),
                    left: numbers.len(),
                };
                load.connect(load.subscription(&[channel], resume), role)?;
                load.visitors += 1;
                waiting -= 1;
            }
            Ok(waiting == 0 || start.elapsed() > TIME_LIMIT)
        })
    }

    /// Has `count` clients each connect and send a subscriber's request.
    pub fn fetch_once(&mut self, count: u32, stays: bool) -> Result<()> {
        self.admit(count, |load, _| {
            let request = load.subscription(&[0], None).request;
            let role = Role::Fetcher {
                request: request.clone(),
                sent_at: load.now(),
                left: 1,
                stays,
            };
            load.shared.unanswered += 1;
            load.visitors += 1;
            load.connect(Opening::fetches(request), role)
        })
    }

    /// Has those of them that stayed repeat their request `times` times.
    pub fn fetch_again(&mut self, times: u32) -> Result<()> {
        let now = self.now();
        for client in self.clients.iter_mut().flatten() {
            if let Role::Fetcher {
                request,
                sent_at,
                left,
                ..
            } = &mut client.role
            {
                (*sent_at, *left) = (now, times);
                client.output.extend_from_slice(request);
                client.socket.flush(&mut client.output)?;
                self.shared.unanswered += times;
            }
        }
        self.run(|_| Ok(true))
    }

    /// How the next subscriber starts.
    fn subscription(&self, channels: &[u32], resume: Option<&str>) -> Opening {
        let mut headers = String::new();
        if self.row.site {
            headers += &browser::headers(self.clients.len() as u32);
        }
        if let Some(token) = self.row.token {
            headers += &token.credentials().header;
        }
        self.row.transport.open(channels, resume, &headers)
    }

    fn admit(
        &mut self,
        count: u32,
        mut connect: impl FnMut(&mut Self, u32) -> Result<usize>,
    ) -> Result<()> {
        let mut next = 0;
        self.run(|load| {
            while next < count && load.shared.unanswered < ARRIVALS {
                connect(load, next)?;
                next += 1;
            }
            Ok(next == count)
        })
    }

    fn connect(&mut self, opening: Opening, role: Role) -> Result<usize> {
        let (address, tls) = match role {
            Role::Publisher { .. } => (self.ports.publish, None),
            _ => (self.ports.subscribe, self.tls.as_ref()),
        };
        let token = self.clients.len();
        let mut socket = dial(&self.poll, address, tls, token)?;
        let Opening {
            request: mut output,
            input,
            handshake,
        } = opening;
        socket.flush(&mut output)?;
        self.shared.unanswered += u32::from(handshake);
        let client = Client {
            socket,
            input,
            output,
            role,
            queued: false,
            hung_up: false,
        };
        self.clients.push(Some(client));
        Ok(token)
    }

    fn ping_if_due(&mut self) -> Result<()> {
        if let Some(pinger) = &mut self.pinger
            && self.shared.verifier.owed() > 0
            && self.shared.measurements.pings.len() == pinger.sent
            && Instant::now() >= pinger.due
        {
            pinger.sent += 1;
            pinger.due = Instant::now() + PING_INTERVAL;
            let token = pinger.token;
            self.ping(token)?;
        }
        Ok(())
    }

    fn ping(&mut self, token: usize) -> Result<()> {
        let sent_at = self.now();
        let client = self.clients[token].as_mut().expect("pingers stay");
        client.role = Role::Pinger { sent_at };
        client.output.extend(http::ping());
        self.shared.unanswered += 1;
        Ok(client.socket.flush(&mut client.output)?)
    }

    /// Serves the clients until `start_work` says that it has no more, and nothing is outstanding.
    fn run(&mut self, mut start_work: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let mut events = Events::with_capacity(1024);
        let tick = if self.pinger.is_some() {
            PING_INTERVAL
        } else {
            STALL_TIMEOUT
        };
        let (mut progress, mut last_progress) = (self.progress(), Instant::now());
        while !start_work(self)? || self.shared.unanswered > 0 || self.shared.verifier.owed() > 0 {
            let timeout = self.read_queue.front().map_or(tick, |&(_, due)| {
                due.saturating_duration_since(Instant::now())
            });
            self.poll.poll(&mut events, Some(timeout))?;
            let now = Instant::now();
            for event in &events {
                self.notice(event, now)?;
            }
            for _ in 0..READS_PER_TURN {
                if let Some(&(token, due)) = self.read_queue.front()
                    && due <= now
                {
                    self.read_queue.pop_front();
                    self.serve(token)?;
                }
            }
            if progress != self.progress() {
                (progress, last_progress) = (self.progress(), now);
            }
            ensure!(
                now - last_progress < STALL_TIMEOUT,
                "{} deliveries and {} answers never came",
                self.shared.verifier.owed(),
                self.shared.unanswered
            );
        }
        Ok(())
    }

    /// Changes with every connect, publish and delivery. Pings would hide a stall.
    fn progress(&self) -> (u64, usize) {
        let measurements = &self.shared.measurements;
        (
            measurements.deliveries.len() + measurements.publishes.len(),
            self.clients.len(),
        )
    }

    fn notice(&mut self, event: &mio::event::Event, now: Instant) -> Result<()> {
        let Token(token) = event.token();
        let Some(client) = &mut self.clients[token] else {
            return Ok(());
        };
        client.hung_up |= event.is_read_closed();
        if !event.is_readable() && client.output.is_empty() {
            return Ok(());
        }
        if matches!(client.role, Role::Publisher { .. } | Role::Pinger { .. }) {
            return self.serve(token);
        }
        if !std::mem::replace(&mut client.queued, true) {
            self.read_queue.push_back((token, now + self.row.lag));
        }
        Ok(())
    }

    fn serve(&mut self, token: usize) -> Result<()> {
        let now = self.now();
        let client = self.clients[token]
            .as_mut()
            .expect("a client leaves only when served");
        client.queued = false;
        if !client.serve(&mut self.shared, &mut self.buffer, now)? {
            self.clients[token] = None;
            self.visitors -= 1;
        }
        Ok(())
    }

    fn now(&self) -> u64 {
        nanoseconds(self.epoch)
    }
}

fn nanoseconds(since: Instant) -> u64 {
    since.elapsed().as_nanos() as u64
}

fn dial(
    poll: &Poll,
    address: SocketAddr,
    tls: Option<&SslContext>,
    token: usize,
) -> Result<Socket> {
    let mut tcp = TcpStream::connect(address).context("cannot connect")?;
    tcp.set_nodelay(true)?;
    let interest = Interest::READABLE | Interest::WRITABLE;
    poll.registry().register(&mut tcp, Token(token), interest)?;
    Socket::new(tcp, tls, |ssl: &mut Ssl| ssl.set_connect_state())
}

/// So that thousands of ports do not wait out TIME-WAIT.
fn reset_at_close(socket: &Socket) {
    let reset = nix::libc::linger {
        l_onoff: 1,
        l_linger: 0,
    };
    setsockopt(socket.tcp(), Linger, &reset).ok();
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        for client in self.clients.iter().flatten() {
            reset_at_close(&client.socket);
        }
    }
}
