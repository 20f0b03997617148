//! One round: a row's workload against a fresh server, and what it cost.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use nix::time::ClockId;

use crate::load::Load;
use crate::postgres;
use crate::rows::{Engine, Floor, Row};
use crate::sample::Sample;
use crate::server::{Contender, Process, Server, Setup};
use crate::turns::Turn;

/// How many channels are read back after a row that only publishes.
const READ_BACK: u32 = 100;
/// C nchan's ids wrap past 32,767 messages a second in one channel.
const FILL_PER_SECOND: u32 = 25_000;
/// Connections that are open before memory is first read, so that one-time costs are left out.
const WARM_UP_CONNECTIONS: u32 = 100;
/// A profiler has no way to say that it has attached.
const ATTACH_TIME: Duration = Duration::from_millis(700);

/// `attach` is a shell command to run during the measured part.
pub fn run(
    setup: &Setup,
    contender: Contender,
    row: &Row,
    attach: Option<&str>,
    turn: &Turn,
) -> Result<Sample> {
    // The limit on open files is too low for the connections to all servers together.
    unshare(CloneFlags::CLONE_FILES).context("cannot give a thread a table of files of its own")?;
    let row = &match (contender, row.floor) {
        (Contender::Nats, _) => row.over_nats(),
        (Contender::Floor, Some(Floor::Plain)) => row.unwrapped(),
        (Contender::Floor, Some(Floor::Unbatched)) => row.unbatched(),
        (Contender::Floor, Some(Floor::Featureless)) => row.featureless(),
        (Contender::Floor, Some(Floor::Direct)) => row.direct(),
        (Contender::Floor, Some(Floor::Unstored)) => Row {
            storage: false,
            ..*row
        },
        // C nchan needs Redis to keep messages on disk.
        (Contender::C, _) if row.storage => Row {
            redis: true,
            ..*row
        },
        _ => *row,
    };
    let server = Server::start(setup, contender, row)?;
    if contender == Contender::Floor && row.uses_postgres() {
        return match row.engine {
            Engine::Notify => postgres::latency(row, server.backend_address, None),
            _ => postgres::pgbench(row, server.backend_address),
        };
    }
    let round = Round {
        setup,
        contender,
        row,
        server: &server,
        attach,
        turn,
    };
    let sample = Load::new(row, server.ports).and_then(|mut load| {
        let sample = round.drive(&mut load)?;
        server.check_workers().map(|()| sample)
    });
    sample.map_err(|error| anyhow!("{error:#}\n{}", server.complaints()))
}

struct Round<'a> {
    setup: &'a Setup,
    contender: Contender,
    row: &'a Row,
    server: &'a Server,
    attach: Option<&'a str>,
    turn: &'a Turn<'a>,
}

impl Round<'_> {
    fn drive(&self, load: &mut Load) -> Result<Sample> {
        let row = self.row;
        match row.engine {
            Engine::Live if self.contender == Contender::Nginx => {
                load.fetch_once(row.subscribers, true)?;
                self.measure(load, row.messages, Load::fetch_again)
            }
            _ if self.contender == Contender::Nginx => {
                self.measure(load, row.subscribers, |load, count| {
                    load.fetch_once(count, false)
                })
            }
            Engine::Live | Engine::Probe => {
                load.subscribe(row.subscribers)?;
                // Once a message has come through each channel, all of the setting up is over.
                load.publish(row.channels)?;
                if row.engine == Engine::Probe {
                    load.start_pinging()?;
                }
                let sample = self.measure(load, row.messages, Load::publish)?;
                self.read_back(load).map(|()| sample)
            }
            Engine::Notify => {
                postgres::latency(row, self.server.backend_address, Some(self.server.ports))
            }
            Engine::Stored { skip, read } => {
                fill(load, skip)?;
                let resume = (skip > 0).then(|| load.last_message_id()).transpose()?;
                fill(load, row.buffer - skip)?;
                let stored = load.history(0);
                ensure!(
                    stored.len() == row.buffer as usize,
                    "filling the buffer took too long"
                );
                let numbers = &stored[skip as usize..][..read as usize];
                self.measure(load, row.subscribers, |load, count| {
                    load.visit(count, 0, numbers, resume.as_deref())
                })
            }
            Engine::IdleMemory if self.contender == Contender::Floor => {
                load.keep_alive(WARM_UP_CONNECTIONS)?;
                self.measure(load, row.subscribers, Load::keep_alive)
            }
            Engine::IdleMemory => {
                load.subscribe(WARM_UP_CONNECTIONS)?;
                self.measure(load, row.subscribers, |load, count| {
                    load.subscribe(count)?;
                    load.publish(1)
                })
            }
            Engine::StoreMemory => {
                let sample = self.measure(load, row.messages, Load::publish)?;
                self.read_back(load).map(|()| sample)
            }
        }
    }

    /// Where nobody was subscribed, checks that the module has stored what it accepted.
    fn read_back(&self, load: &mut Load) -> Result<()> {
        let row = self.row;
        if row.subscribers > 0
            || row.is_pusher()
            || matches!(
                self.contender,
                Contender::Floor | Contender::Nats | Contender::Bun
            )
        {
            return Ok(());
        }
        for channel in (0..row.channels).step_by(row.channels.div_ceil(READ_BACK) as usize) {
            let history = load.history(channel);
            if let Some(buffered) = history.rchunks(row.buffer as usize).next() {
                load.visit(1, channel, buffered, None)?;
            }
        }
        Ok(())
    }

    /// Has `work` do `amount` of something, in the row's number of turns.
    fn measure<'a>(
        &self,
        load: &mut Load<'a>,
        amount: u32,
        mut work: impl FnMut(&mut Load<'a>, u32) -> Result<()>,
    ) -> Result<Sample> {
        self.turn.pass();
        let profiler = self
            .attach
            .map(|command| self.start_profiler(command))
            .transpose()?;
        load.take_tally();
        let before = Usage::read(self.server)?;
        let (turns, mut seconds) = (self.row.turns.min(amount), 0.0);
        let busy_before = own_cpu_time()?;
        for turn in 0..turns {
            if turn > 0 {
                self.turn.pass();
            }
            let start = Instant::now();
            work(load, amount / turns + u32::from(turn < amount % turns))?;
            seconds += start.elapsed().as_secs_f64();
        }
        let busy = own_cpu_time()? - busy_before;
        // This includes what the server did between its turns.
        let after = Usage::read(self.server)?;
        drop(profiler);
        self.turn.pass();

        let measurements = load.take_tally();
        let latencies = match self.row.engine {
            Engine::Probe => &measurements.pings,
            _ if self.row.subscribers == 0 => &measurements.publishes,
            _ => &measurements.deliveries,
        };
        let units = match self.row.engine {
            Engine::IdleMemory => f64::from(self.row.subscribers),
            _ => latencies.len() as f64,
        };
        let milliseconds = |quantile| latencies.value_at_quantile(quantile) as f64 / 1e6;
        // Where Redis only stands in for storage, its work counts as the server's.
        let storing = (after.redis - before.redis) * u32::from(self.row.storage);
        Ok(Sample {
            cpu: (after.server - before.server + storing).as_secs_f64() * 1e6 / units,
            redis_cpu: (after.redis - before.redis).as_secs_f64() * 1e6 / units,
            byte_cpu: (after.server - before.server).as_secs_f64() * 1e9
                / measurements.bytes as f64,
            memory: (after.memory as f64 - before.memory as f64) / units,
            throughput: units / seconds,
            p50: milliseconds(0.5),
            p99: milliseconds(0.99),
            per_read: units / measurements.reads as f64,
            generator: busy.as_secs_f64() * 100.0 / seconds,
        })
    }

    fn start_profiler(&self, command: &str) -> Result<Process> {
        let pids: Vec<_> = self
            .server
            .workers
            .iter()
            .map(ToString::to_string)
            .collect();
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("exec {command}")])
            .stdout(std::io::stderr());
        shell.env("PIDS", pids.join(","));
        shell
            .env("ROW", self.row.name)
            .env("SERVER", self.contender.name());
        let profiler = Process::spawn(&mut shell, self.setup.cores, Signal::SIGINT)?;
        sleep(ATTACH_TIME);
        Ok(profiler)
    }
}

/// Publishes no faster than C nchan can number the messages.
fn fill(load: &mut Load, count: u32) -> Result<()> {
    for done in (0..count).step_by(FILL_PER_SECOND as usize) {
        let step = FILL_PER_SECOND.min(count - done);
        load.publish(step)?;
        sleep(Duration::from_secs(1) * step / FILL_PER_SECOND);
    }
    Ok(())
}

fn own_cpu_time() -> Result<Duration> {
    Ok(ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

struct Usage {
    server: Duration,
    redis: Duration,
    memory: u64,
}

impl Usage {
    fn read(server: &Server) -> Result<Self> {
        Ok(Self {
            server: server.process.cpu_time()?,
            redis: server
                .redis
                .as_ref()
                .map_or(Ok(Duration::ZERO), Process::cpu_time)?,
            memory: server.process.resident_bytes()?,
        })
    }
}
