//! `nchan_benchmark`: a WebSocket whose client has the workers put a load on themselves.

mod crew;
mod director;
mod line;

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use nchan_benchmark::{Command, Load, Plan};
use nchan_protocol::channel::RESERVED_GROUP;
use nchan_protocol::http::accepts;
use nchan_protocol::transport::{Encoding, Ending, Transport};
use nchan_protocol::websocket::{Close, Decoder, Event, write_close_echo, write_pong, write_text};
use nchan_store::{Admission, Key, Refusal, Retention, Start};

use super::{Failure, cors, hooks, publisher, stream, wants_websocket};
use crate::backend;
use crate::config::Location;
use crate::delivery::{Notice, Subscriber, Subscription, with_batch};
use crate::nginx::client::{self, Client, Peer};
use crate::nginx::executor::{Signal, Task, spawn, yield_now};
use crate::nginx::{Method, Outcome, Request, now, random};
pub use crew::enlist;
use director::Director;

/// How often a run looks for what nobody announces.
const STEP: Duration = Duration::from_millis(250);
/// How long after the last publish deliveries still count.
const SETTLING: Duration = Duration::from_secs(3);
const MAX_COMMAND: usize = 4096;

const FINISHED: Close = Close {
    code: 1001,
    reason: "410 Channel Deleted",
};

/// The one client is this channel's one subscriber, so even a worker's death vacates it.
const SEAT: Key<'static> = Key {
    space: 0,
    group: RESERVED_GROUP,
    id: b"benchmark.seat",
};

/// Unix time, which all workers share.
fn microseconds() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Idle,
    Preparing,
    Ready,
    Running,
    Closing,
}

struct Console {
    client: Client,
    location: &'static Location,
    retention: Retention,
    wants_histograms: bool,
    seat: Subscription,
    phase: Cell<Phase>,
    has_input: Signal,
    may_run: Signal,
    reader: Cell<Option<Task<()>>>,
    run: Cell<Option<Task<()>>>,
}

pub async fn serve(request: &Request) -> Result<Outcome, Failure> {
    cors::check(request)?;
    if request.method() != Method::Get || !wants_websocket(request) || request.parent().is_some() {
        return Err(Failure::Page(400));
    }
    let (handshake, retention) = (stream::handshake(request)?, publisher::retention(request)?);
    hooks::authorize_publisher(request).await?;
    let (seat, alone) = (
        Subscription::open(Transport::WebSocket),
        Admission {
            max_subscribers: 1,
            ..Admission::default()
        },
    );
    seat.join(SEAT, Start::Nth(0), &alone, None)
        .map_err(|refusal| match refusal {
            Refusal::Crowded => Failure::text(409, "benchmark already running"),
            other => backend::Error::from(other).into(),
        })?;
    stream::switch_protocols(request, &handshake)?;
    let input = Client::take_early_input(request);
    let (console, outcome) = Client::adopt(request, |client| Console {
        client,
        location: request.location(),
        retention,
        wants_histograms: accepts(&request.header_list("Accept"), "text/x-json-hdrhistogram"),
        seat,
        phase: Cell::new(Phase::Idle),
        has_input: Signal::default(),
        may_run: Signal::default(),
        reader: Cell::default(),
        run: Cell::default(),
    });
    console.seat.report_to(console.clone());
    let reading = console
        .clone()
        .read(Decoder::new(handshake.compression), input);
    console.reader.set(Some(spawn(reading)));
    Ok(outcome)
}

impl Console {
    async fn read(self: Rc<Self>, mut decoder: Decoder, mut input: Vec<u8>) {
        // The response's head waits for the first write.
        self.write(|_| {});
        loop {
            if let Err(close) = self.handle(&mut decoder, &mut input) {
                self.close(|out| close.write(out));
            }
            yield_now().await;
            // A client that does not take its answers is not read from.
            while !self.client.is_readable() || self.client.is_blocked() {
                self.has_input.wait().await;
            }
            match self.client.receive(MAX_COMMAND) {
                Ok(more) => input = more,
                Err(_) => return client::abort(&self),
            }
        }
    }

    fn handle(self: &Rc<Self>, decoder: &mut Decoder, mut input: &mut [u8]) -> Result<(), Close> {
        while let Some(event) = decoder.next(&mut input, MAX_COMMAND)? {
            match event {
                Event::Text(text) | Event::Binary(text) => {
                    self.obey(Command::parse(text, self.location.benchmark.load()));
                }
                Event::Ping(payload) => self.write(|out| write_pong(payload, out)),
                Event::Pong => {}
                Event::Close(payload) => {
                    self.close(|out| write_close_echo(payload, out));
                    client::finish(self);
                }
            }
        }
        Ok(())
    }

    fn obey(self: &Rc<Self>, command: Command) {
        let (phase, answer) = match (command, self.phase.get()) {
            (Command::Finish, _) | (_, Phase::Closing) => return,
            (Command::Init(load), Phase::Idle) => {
                self.run.set(Some(spawn(self.clone().conduct(load))));
                (Phase::Preparing, "INITIALIZING")
            }
            (Command::Init(_), phase) => (phase, "ERROR: a benchmark is already initialized"),
            (Command::Run, Phase::Ready) => {
                self.may_run.raise();
                (Phase::Running, "RUNNING")
            }
            (Command::Run, Phase::Running) => (Phase::Running, "ERROR: already running"),
            (Command::Run, phase) => (phase, "ERROR: not ready"),
            (Command::Abort, Phase::Idle) => (Phase::Idle, "ERROR: no active benchmark to abort"),
            (Command::Abort, _) => {
                self.run.take();
                (Phase::Idle, "ABORTED")
            }
            (Command::Unknown, phase) => (phase, "ERROR: unknown command"),
        };
        self.enter(phase, answer);
    }

    async fn conduct(self: Rc<Self>, load: Load) {
        let results = async {
            let plan = Plan {
                id: u32::from_ne_bytes(random()).into(),
                location: *self.location.benchmark.key,
                init_time: microseconds(),
                buffer_length: self.retention.messages,
                message_timeout: self.retention.seconds,
                load: load.check()?,
            };
            let director = Director::prepare(plan).await?;
            self.enter(Phase::Ready, &plan.ready());
            while self.phase.get() != Phase::Running {
                self.may_run.wait().await;
            }
            let start_time = now();
            let tally = director.run().await?;
            Ok::<_, String>(tally.results(&load, start_time, self.wants_histograms))
        };
        match results.await {
            Ok(results) => self.close(|out| {
                write_text(results.as_bytes(), out);
                FINISHED.write(out);
            }),
            Err(problem) => self.enter(Phase::Idle, &format!("ERROR: {problem}")),
        }
    }

    fn enter(self: &Rc<Self>, phase: Phase, answer: &str) {
        self.phase.set(phase);
        self.write(|out| write_text(answer.as_bytes(), out));
    }

    fn write(self: &Rc<Self>, frames: impl FnOnce(&mut Vec<u8>)) {
        if self.phase.get() != Phase::Closing {
            with_batch(|batch| {
                frames(batch.buffer());
                client::send(self, batch);
            });
        }
    }

    /// Sends the last frames, and waits a moment for the client's close frame.
    fn close(self: &Rc<Self>, frames: impl FnOnce(&mut Vec<u8>)) {
        self.write(frames);
        self.phase.set(Phase::Closing);
        self.run.take();
        self.seat.leave_all();
        self.client.set_timer(STEP);
    }
}

impl Subscriber for Console {
    fn notify(self: Rc<Self>, notice: Notice) {
        let encoding = Encoding::WebSocket {
            meta: false,
            deflate: false,
        };
        match notice {
            Notice::Dismiss => self.close(|out| encoding.ending(Ending::Restart, out)),
            Notice::Abort => client::abort(&self),
            _ => {}
        }
    }
}

impl Peer for Console {
    fn client(&self) -> &Client {
        &self.client
    }

    fn send_timeout(&self) -> Duration {
        self.location.core.send_timeout
    }

    fn reads(&self) -> bool {
        true
    }

    fn on_readable(self: &Rc<Self>) {
        self.has_input.raise();
    }

    fn on_drained(self: &Rc<Self>) {
        self.has_input.raise();
    }

    fn on_timer(self: &Rc<Self>) {
        client::finish(self);
    }

    fn on_closed(&self, _: &Request) {
        self.phase.set(Phase::Closing);
        self.seat.close();
        self.reader.take();
        self.run.take();
    }
}
