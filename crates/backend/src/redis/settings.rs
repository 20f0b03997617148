//! What the directives say about one set of Redis servers, and their defaults.

use std::time::Duration;

use ipnet::IpNet;
use nchan_store::Numbering;

use super::url::Server;
use crate::backoff::Schedule;
use crate::host::{Address, Tls};
use crate::interface::space_of;

/// Where messages are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// In Redis, which assigns their ids. Each server holds a copy of the channels it serves.
    #[default]
    Distributed,
    /// Locally, with a copy in Redis that is read only to fill an empty store.
    Backup,
    /// Locally on each server that hears them. Redis only passes them on.
    NoStore,
}

/// A zero timeout, interval or wait turns that limit or check off.
#[derive(Clone)]
pub struct Settings {
    /// The upstream's name, for the log and the statistics.
    pub name: String,
    /// The seeds, or the sentinels if there is a `sentinel_master`. Never empty.
    pub servers: Vec<Server>,
    pub sentinel_master: Option<String>,
    pub username: Option<String>,
    pub password: Option<String>,
    pub tls: Option<Tls>,
    pub tls_server_name: Option<String>,
    /// Empty, or ends with a colon.
    pub namespace: Vec<u8>,
    pub mode: Mode,
    pub fast_publish: bool,
    pub blacklist: Vec<IpNet>,
    pub master_weight: u32,
    pub replica_weight: u32,
    pub accurate_count: bool,
    pub count_interval: Duration,
    /// Bodies of this size or more are announced by key.
    pub inline_limit: usize,
    pub keepalive: Schedule,
    pub keepalive_margin: Duration,
    pub ping_interval: Duration,
    pub connect_timeout: Duration,
    pub cluster_connect_timeout: Duration,
    pub command_timeout: Duration,
    pub retry: bool,
    pub retry_max_wait: Duration,
    pub reconnect: Schedule,
    pub cluster_check: Schedule,
    pub cluster_recovery: Schedule,
    pub cluster_max_failing_time: Duration,
    pub always_load_scripts: bool,
}

impl Default for Settings {
    fn default() -> Self {
        let schedule = |min, backoff, jitter, max| Schedule {
            min: Duration::from_millis(min),
            backoff,
            jitter,
            max: Duration::from_secs(max),
        };
        Self {
            name: String::new(),
            servers: Vec::new(),
            sentinel_master: None,
            username: None,
            password: None,
            tls: None,
            tls_server_name: None,
            namespace: Vec::new(),
            mode: Mode::default(),
            fast_publish: false,
            blacklist: Vec::new(),
            master_weight: 1,
            replica_weight: 1,
            accurate_count: false,
            count_interval: Duration::from_millis(100),
            inline_limit: 5120,
            keepalive: schedule(600_000, 1.0, 1.0, 7 * 86_400),
            keepalive_margin: Duration::from_secs(60),
            ping_interval: Duration::from_secs(240),
            connect_timeout: Duration::from_secs(10),
            cluster_connect_timeout: Duration::from_secs(15),
            command_timeout: Duration::from_secs(5),
            retry: true,
            retry_max_wait: Duration::from_millis(500),
            reconnect: Schedule::RECONNECT,
            cluster_check: schedule(1000, 2.0, 0.2, 30),
            cluster_recovery: schedule(100, 0.5, 0.5, 1),
            cluster_max_failing_time: Duration::from_secs(30),
            always_load_scripts: false,
        }
    }
}

impl Settings {
    /// See [`crate::Backend::space`].
    pub fn space(&self) -> u32 {
        let mode = [self.mode as u8];
        let database = self.database().to_be_bytes();
        let name = self.name.as_bytes();
        let hash = space_of([b"redis", name, &self.namespace, &mode, &database]);
        let numbering = match self.mode {
            Mode::Distributed => Numbering::Shared,
            Mode::Backup => Numbering::Store,
            Mode::NoStore => Numbering::PerServer,
        };
        nchan_store::space(hash, numbering)
    }

    pub(super) fn database(&self) -> u32 {
        self.servers[0].database
    }

    /// How to reach a seed: the upstream's login stands in where the URL has none.
    pub(super) fn seed(&self, server: &Server) -> Server {
        Server {
            username: server.username.clone().or_else(|| self.username.clone()),
            password: server.password.clone().or_else(|| self.password.clone()),
            ..server.clone()
        }
    }

    /// How to reach a server that another one named: as the first seed, but for a sentinel's login.
    pub(super) fn discovered(&self, address: Address) -> Server {
        let mut server = self.servers[0].clone();
        if self.sentinel_master.is_some() {
            (server.username, server.password) = (None, None);
        }
        (server.address, server.role) = (address, None);
        self.seed(&server)
    }

    pub(super) fn is_blacklisted(&self, address: &Address) -> bool {
        let ip = address.literal().map(|socket| socket.ip());
        ip.is_some_and(|ip| self.blacklist.iter().any(|range| range.contains(&ip)))
    }

    /// The name that a server's certificate must bear. Servers report each other by IP address,
    /// so those inherit the first seed's host name.
    pub(super) fn tls_name<'a>(&'a self, address: &'a Address) -> &'a str {
        let first = &self.servers[0].address;
        let is_seed = self.servers.iter().any(|seed| seed.address == *address);
        let inherits = !is_seed && address.literal().is_some() && first.literal().is_none();
        match (
            &self.tls_server_name,
            if inherits { first } else { address },
        ) {
            (Some(name), _) | (None, Address::Tcp { host: name, .. }) => name,
            (None, Address::Unix(_)) => "localhost",
        }
    }
}
