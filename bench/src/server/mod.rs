//! Starts a fresh server for each round, on loopback, in a directory of its own.

mod config;
mod process;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::TempDir;

use self::process::wait_until;
pub use self::process::{Process, split_cores};
use crate::ports::{CERTIFICATE, Ports};
use crate::postgres;
use crate::rows::{Floor, Row};
use crate::token::KEY_FILE;
use crate::wire::http;

/// The first argument that makes this program the floor's server.
pub const SERVE_FLOOR: &str = "serve-floor";
const START_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, argh::FromArgValue)]
pub enum Contender {
    Ours,
    /// Ours, counting and timing for `nchan_metrics`.
    Metrics,
    C,
    Floor,
    /// nginx without a module, which answers the subscribers' requests at once.
    Nginx,
    Nats,
    Bun,
    Sockudo,
}

impl Contender {
    pub const ALL: [Self; 8] = [
        Self::Ours,
        Self::Metrics,
        Self::C,
        Self::Floor,
        Self::Nginx,
        Self::Nats,
        Self::Bun,
        Self::Sockudo,
    ];
    /// The servers that are not nginx.
    pub const OTHERS: [Self; 3] = [Self::Bun, Self::Nats, Self::Sockudo];

    pub fn name(self) -> &'static str {
        [
            "ours", "metrics", "c", "floor", "nginx", "nats", "bun", "sockudo",
        ][self as usize]
    }

    pub fn runs(self, row: &Row) -> bool {
        match self {
            Self::Ours | Self::Metrics => true,
            Self::C if row.is_pusher() => false,
            Self::C => !matches!(
                row.floor,
                Some(
                    Floor::Postgres
                        | Floor::Plain
                        | Floor::Direct
                        | Floor::Unbatched
                        | Floor::Featureless
                )
            ),
            Self::Floor => row.floor.is_some(),
            Self::Nginx => row.nginx_alone,
            Self::Nats => row.nats,
            Self::Bun => row.bun,
            Self::Sockudo => row.is_pusher(),
        }
    }
}

/// What is the same in every round.
pub struct Setup {
    pub nginx: PathBuf,
    /// The modules, as absolute paths.
    pub ours: PathBuf,
    pub c: PathBuf,
    /// Directives for `http {}`.
    pub http: String,
    pub cores: CpuSet,
}

pub struct Server {
    pub process: Process,
    pub redis: Option<Process>,
    /// Only kept running.
    _postgres: Option<Process>,
    /// Where Redis or PostgreSQL listens.
    pub backend_address: SocketAddr,
    pub ports: Ports,
    /// The processes that do the work.
    pub workers: Vec<Pid>,
    directory: TempDir,
}

impl Server {
    pub fn start(setup: &Setup, contender: Contender, row: &Row) -> Result<Self> {
        let directory = TempDir::with_prefix("nchan-bench-")?;
        let path = directory.path();
        let [publish, subscribe, backend_address] = free_addresses()?;
        let mut ports = Ports { publish, subscribe };
        if row.tls {
            make_certificate(path)?;
        }
        if let Some(token) = row.token {
            fs::write(path.join(KEY_FILE), &token.credentials().public_key)?;
        }
        let spawn = |command: &mut Command, log: &str, address: SocketAddr| {
            let output = File::create(path.join(log))?;
            command
                .current_dir(path)
                .stdin(Stdio::null())
                .stdout(output.try_clone()?);
            let mut process = Process::spawn(command.stderr(output), setup.cores, Signal::SIGTERM)?;
            let listens = || TcpStream::connect(address).is_ok();
            wait_until(START_LIMIT, || process.has_ended() || listens());
            let log = fs::read_to_string(path.join(log))?;
            ensure!(
                listens(),
                "{:?} did not start: {}",
                command.get_program(),
                log.trim()
            );
            Ok(process)
        };

        let has_redis = row.redis && contender != Contender::Floor;
        let redis = has_redis.then(|| {
            let mut command = Command::new("redis-server");
            command.args(["--appendonly", if row.storage { "yes" } else { "no" }]);
            command.args(["--bind", "127.0.0.1", "--save", "", "--port"]);
            spawn(
                command.arg(backend_address.port().to_string()),
                "redis.log",
                backend_address,
            )
        });
        let redis = redis.transpose()?;
        let postgres = row.uses_postgres().then(|| {
            let mut command = postgres::cluster(path, backend_address)?;
            let process = spawn(&mut command, "postgres.log", backend_address)?;
            ensure!(
                wait_until(START_LIMIT, || postgres::is_ready(backend_address)),
                "PostgreSQL did not get ready"
            );
            Ok(process)
        });
        let postgres = postgres.transpose()?;

        let nginx = |module: Option<&Path>| {
            let mut http = setup.http.clone();
            if contender == Contender::Metrics {
                http += "server { listen unix:metrics.sock; location / { nchan_metrics; } }";
            }
            // Containers refuse io_uring.
            if row.site && contender != Contender::C {
                http += "nchan_io_uring off;";
            }
            let config = config::nginx(row, ports, module, backend_address, &http);
            fs::write(path.join("nginx.conf"), config)?;
            let mut command = Command::new(&setup.nginx);
            command
                .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
                .arg(path);
            anyhow::Ok((command, row.workers))
        };
        let (mut command, children) = match (contender, row.floor) {
            (Contender::Ours | Contender::Metrics, _)
            | (
                Contender::Floor,
                Some(
                    Floor::Plain
                    | Floor::Direct
                    | Floor::Unstored
                    | Floor::Unbatched
                    | Floor::Featureless,
                ),
            ) => nginx(Some(&setup.ours))?,
            (Contender::C, _) => nginx(Some(&setup.c))?,
            (Contender::Floor, Some(Floor::Bare { per_send })) => {
                let mut command = Command::new(std::env::current_exe()?);
                command.args([SERVE_FLOOR, row.name, &per_send.to_string()]);
                command.args([publish.to_string(), subscribe.to_string()]);
                (command, 0)
            }
            (Contender::Floor | Contender::Nginx, _) => nginx(None)?,
            (Contender::Nats, _) => {
                fs::write(path.join("nats.conf"), config::nats(ports))?;
                ports.publish = subscribe;
                let mut command = Command::new("nats-server");
                command.args(["--config", "nats.conf"]);
                (command, 0)
            }
            (Contender::Sockudo, _) => {
                fs::write(path.join("sockudo.json"), config::sockudo(subscribe))?;
                ports.publish = subscribe;
                let mut command = Command::new("sockudo");
                command.args(["--config", "sockudo.json"]);
                // Its variables, such as HOST, would override the file. At its default level it logs
                // each connection.
                let programs = std::env::var_os("PATH").unwrap_or_default();
                command
                    .env_clear()
                    .env("PATH", programs)
                    .env("RUST_LOG", "warn");
                (command, 0)
            }
            (Contender::Bun, _) => {
                fs::write(path.join("server.ts"), include_str!("bun.ts"))?;
                ports.publish = subscribe;
                let mut command = Command::new("bun");
                command.args(["server.ts", &subscribe.port().to_string()]);
                (command, 0)
            }
        };
        let process = spawn(&mut command, "server.log", subscribe)?;
        let started = wait_until(START_LIMIT, || process.children().len() == children);
        let workers = if children == 0 {
            vec![process.pid()]
        } else {
            process.children()
        };
        let server = Self {
            process,
            redis,
            _postgres: postgres,
            backend_address,
            ports,
            workers,
            directory,
        };
        ensure!(
            started,
            "the workers did not start: {}",
            server.complaints()
        );
        if has_redis {
            let connected = wait_until(START_LIMIT, || finds_no_channel(publish).unwrap_or(false));
            ensure!(
                connected,
                "nginx did not connect to Redis: {}",
                server.complaints()
            );
        }
        Ok(server)
    }

    /// Fails if a worker has died, even though the clients noticed nothing.
    pub fn check_workers(&self) -> Result<()> {
        let alive = self.workers == [self.process.pid()] || self.workers == self.process.children();
        ensure!(alive, "a worker died");
        Ok(())
    }

    /// The last lines of the server's log.
    pub fn complaints(&self) -> String {
        let log = fs::read(self.directory.path().join("server.log")).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(3)..].join("\n")
    }
}

fn free_addresses() -> Result<[SocketAddr; 3]> {
    let bind = || TcpListener::bind((Ipv4Addr::LOCALHOST, 0));
    let (a, b, c) = (bind()?, bind()?, bind()?);
    Ok([a.local_addr()?, b.local_addr()?, c.local_addr()?])
}

fn make_certificate(directory: &Path) -> Result<()> {
    let output = Command::new("openssl")
        .args([
            "req",
            "-x509",
            "-nodes",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
        ])
        .args([
            "-subj",
            "/CN=localhost",
            "-keyout",
            CERTIFICATE,
            "-out",
            CERTIFICATE,
        ])
        .current_dir(directory)
        .output()
        .context("cannot run openssl")?;
    ensure!(
        output.status.success(),
        "openssl: {}",
        output.stderr.escape_ascii()
    );
    Ok(())
}

/// Asking for a channel that does not exist gets 404 once Redis is connected, and 503 before.
fn finds_no_channel(address: SocketAddr) -> Result<bool> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(START_LIMIT))?;
    stream.write_all(&http::get("/pub?id=none", ""))?;
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    Ok(&status == b"HTTP/1.1 404")
}
