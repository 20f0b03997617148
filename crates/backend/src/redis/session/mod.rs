//! A pair of connections to one server, from the handshake until either fails.
//!
//! Hosted services block commands, and ACLs deny them. Only those without which nothing works may
//! fail the handshake.

mod description;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::MessageId;
use redis::{Cmd, FromRedisValue, Value, cmd};
use tokio::sync::Notify;

use self::description::Description;
use super::connection::Connection;
use super::context::Context;
use super::lag::{Lag, Offsets};
use super::script::Script;
use super::stats::Kind;
use super::topology::{Info, Replication, tcp};
use super::url::{Role, Server};
use crate::host::Level;

/// The least tag that a channel skips to where Redis may have lost ids.
pub const HIGH_TAG: u32 = 24_576;
const LOADING_POLL: Duration = Duration::from_millis(100);
const NAMELESS: &str = "nameless";
/// The uptime behind a proxy that gives none. The server may have only just started.
const UNKNOWN: &str = "unknown";
pub const RENAMED: &str = "its name has changed, which without INFO looks like a restart";
const LOST: &str = "the connection was lost";

/// Why a session ended or could not begin, for the log.
pub type Fault = String;

pub struct Session {
    context: Rc<Context>,
    pub server: Server,
    /// Tells it from the sessions of all workers. It is not 0.
    pub id: u32,
    pub commands: Connection,
    pub events: Connection,
    identity: OnceCell<Identity>,
    /// Set if the server refuses INFO or has one without a `run_id`, so that a script answers in its place.
    pub(super) description: OnceCell<Description>,
    pub replication: RefCell<Replication>,
    pub offsets: Cell<Offsets>,
    pub lag: Cell<Lag>,
    /// Whether some other database of the server has keys.
    pub has_other_databases: Cell<bool>,
    /// The highest id that the master before this one can have given.
    pub predecessor_id: Cell<MessageId>,
    /// If this worker was cut off from the address before this session, when that ended.
    pub cut_off_until: Cell<Option<Duration>>,
    /// Says that it was a master, and no longer is.
    pub demoted: Notify,
    end_request: Cell<Option<&'static str>>,
    end_requested: Notify,
}

/// What does not change while a server runs.
#[derive(Default)]
pub struct Identity {
    /// Empty if neither INFO nor a script gives one.
    pub run_id: Rc<str>,
    pub is_cluster: bool,
    pub has_sharded_pubsub: bool,
    /// The two connections reached different nodes of a cluster, so it is only good for the slot map.
    pub is_split: bool,
    /// If it may have only just started, when the second ends in which it did.
    pub first_second_ends: Option<Duration>,
    /// How long it had been running when the session began.
    pub uptime: Option<Duration>,
    /// Its time of day at time zero of the host.
    clock_origin: f64,
}

/// Eight letters that tell a server from the masters before it.
pub fn short_name(run_id: &str) -> &str {
    run_id.get(..8).unwrap_or(NAMELESS)
}

impl Identity {
    pub fn short_name(&self) -> &str {
        short_name(&self.run_id)
    }

    /// An id above those that the server has given until `now`. `Channel.high_id` in Lua is the same.
    pub fn high_id(&self, now: Duration) -> MessageId {
        let clock = self.clock_origin + now.as_secs_f64();
        let (time, tag) = (clock as u32, HIGH_TAG + (clock.fract() * 1e6) as u32 / 128);
        MessageId { time, tag }
    }
}

impl Session {
    pub fn new(context: &Rc<Context>, server: Server) -> Rc<Self> {
        let connection = || Connection::new(context.host.clone(), context.stats.clone());
        Rc::new(Self {
            context: context.clone(),
            server,
            id: context.host.random() as u32 | 1,
            commands: connection(),
            events: connection(),
            identity: OnceCell::new(),
            description: OnceCell::new(),
            replication: RefCell::default(),
            offsets: Cell::default(),
            lag: Cell::default(),
            has_other_databases: Cell::new(false),
            predecessor_id: Cell::default(),
            cut_off_until: Cell::new(None),
            demoted: Notify::new(),
            end_request: Cell::new(None),
            end_requested: Notify::new(),
        })
    }

    pub fn identity(&self) -> &Identity {
        self.identity.get_or_init(Identity::default)
    }

    /// Its short name, and what tells its present time as a master from any earlier one.
    pub fn term(&self) -> String {
        let replication = self.replication.borrow();
        let history = replication.history.get(..8);
        // A cluster's slot map can show a promotion before the server is polled again.
        let history = history.filter(|_| replication.was_promoted || !replication.is_master);
        [self.identity().short_name(), history.unwrap_or_default()].concat()
    }

    pub fn is_master(&self) -> bool {
        self.replication.borrow().is_master
    }

    /// Whether a change of master behind its address would leave its name the same.
    pub fn hides_changes(&self) -> bool {
        self.identity().short_name() == NAMELESS
            || self.description.get().is_some_and(|it| !it.has_token())
    }

    pub async fn greet_sentinel(&self, master: &str) -> Result<(), Fault> {
        self.log_in().await?;
        // These only make a failover known sooner than the next poll would.
        for topic in ["+switch-master", "+promoted-slave"] {
            ask_optional::<Value>(&self.events, cmd("SUBSCRIBE").arg(topic)).await?;
        }
        self.poll_sentinel(master).await
    }

    pub async fn greet_server(&self) -> Result<(), Fault> {
        let Context {
            host,
            stats,
            settings,
            worker_id,
            ..
        } = &*self.context;
        let started = host.now();
        self.log_in().await?;
        let mut uptime = None;
        let info = loop {
            let info = self.first_info().await?;
            uptime = uptime.or(info.get("uptime_in_seconds").parse().ok());
            if info.get("loading") != "1" {
                break info;
            }
            host.sleep(LOADING_POLL).await;
        };
        if info.get("redis_mode") == "sentinel" || info.get("server_mode") == "sentinel" {
            return Err("it is a sentinel, which needs nchan_redis_sentinel_master".into());
        }
        let mut identity = self.identify(&info).await?;
        identity.uptime = uptime.map(Duration::from_secs);
        let node_id: Option<String> = match identity.is_cluster {
            true => ask_optional(&self.commands, cmd("CLUSTER").arg("MYID")).await?,
            false => None,
        };
        if self.server.database != 0 {
            ask::<()>(&self.commands, cmd("SELECT").arg(self.server.database)).await?;
        }
        self.load_scripts(settings.always_load_scripts).await?;
        // Servers that count accurately take this subscription as proof that the worker is alive.
        match ask::<Value>(&self.events, cmd("SUBSCRIBE").arg(worker_id)).await {
            // Redis 8 refuses it when full, but a DELETE has to get through. It is repeated when idle.
            Err(fault) if !fault.contains("OOM") => return Err(fault),
            _ => {}
        }

        let mut role = None;
        if let Some(description) = self.description.get() {
            let slots = match identity.is_cluster {
                true => Some(self.read_outer_slots().await?),
                false => None,
            };
            let info = self.describe_with_token(description, slots).await?;
            identity.run_id = info.get("run_id").into();
            role = Some(info);
        }

        let label = node_id.as_deref().unwrap_or(&identity.run_id);
        if let Some(record) = stats.record(&self.server.address.to_string(), label) {
            record.time(Kind::Connect, host.now() - started);
            self.commands.record.get_or_init(|| record.clone());
            self.events.record.get_or_init(|| record);
        }
        self.identity.get_or_init(|| identity);
        self.note_replication(role.as_ref().unwrap_or(&info));
        self.note_databases(&info);
        if self.hides_changes() {
            let address = &self.server.address;
            let message = format_args!(
                "{address} does not show which process answers, so each new connection and each channel that is loaded gets a gap"
            );
            self.context.log_throttled(Level::Warn, message);
        }
        Ok(())
    }

    async fn first_info(&self) -> Result<Info, Fault> {
        let reply = self.commands.send(Kind::Other, &cmd("INFO")).await;
        match reply.ok_or(LOST)? {
            Value::ServerError(error) if matches!(error.code(), "NOPERM" | "ERR") => {
                self.description.get_or_init(Description::default);
                self.describe(&self.commands).await
            }
            reply => Ok(self.with_name(convert(reply).map(Info)?).await),
        }
    }

    /// A proxy's INFO may not say which process answers, so that a new master would look like the old.
    /// `describe.lua` then stands in, unless it fails or may reach another server each time.
    async fn with_name(&self, info: Info) -> Info {
        if short_name(info.get("run_id")) != NAMELESS || info.get("loading") == "1" {
            return info;
        }
        if info.get("cluster_enabled") != "1"
            && let Ok(first) = self.describe(&self.commands).await
            && let Ok(second) = self.describe(&self.events).await
            && first.get("run_id") == second.get("run_id")
        {
            self.description.get_or_init(Description::default);
            let uptime = Some(info.get("uptime_in_seconds")).filter(|it| !it.is_empty());
            let uptime = uptime.unwrap_or(UNKNOWN);
            return Info(format!("{}\r\nuptime_in_seconds:{uptime}", first.0));
        }
        info
    }

    /// One section of INFO, or all of it where sections are refused. Nothing if the server is busy.
    async fn read_info(&self, connection: &Connection, section: &str) -> Result<Info, Fault> {
        if self.description.get().is_some() {
            return self.describe(connection).await;
        }
        let text = match ask_optional(connection, cmd("INFO").arg(section)).await? {
            Some(text) => Some(text),
            None => ask_optional(connection, &cmd("INFO")).await?,
        };
        Ok(Info(text.unwrap_or_default()))
    }

    async fn identify(&self, info: &Info) -> Result<Identity, Fault> {
        let (host, commands) = (&self.context.host, &self.commands);
        let (now, run_id) = (host.now(), Rc::<str>::from(info.get("run_id")));
        let clock = info
            .get("server_time_usec")
            .parse()
            .map(Duration::from_micros);
        let rest_of_second =
            |clock: &Duration| Duration::new(0, 1_000_000_000 - clock.subsec_nanos());
        let is_new = ["0", UNKNOWN].contains(&info.get("uptime_in_seconds"));
        // Without a name, no script can tell that it has to skip the ids of a master before.
        let is_nameless = short_name(&run_id) == NAMELESS;
        let first_second_ends = match &clock {
            Ok(clock) => (is_new || is_nameless).then(|| now + rest_of_second(clock)),
            Err(_) => is_nameless.then(|| now + Duration::from_secs(1)),
        };
        let clock_origin = clock.unwrap_or(host.wall_clock()).as_secs_f64() - now.as_secs_f64();

        let is_cluster = match info.get("cluster_enabled") {
            "" => ask_optional::<Value>(commands, cmd("CLUSTER").arg("SLOTS"))
                .await?
                .is_some(),
            flag => flag == "1",
        };
        // A load balancer may have sent the two connections to different servers.
        let is_split = self.read_info(&self.events, "server").await?.get("run_id") != &*run_id;
        if is_split && !is_cluster {
            return Err("its address leads to more than one server".into());
        }
        let has_sharded_pubsub = is_cluster
            && match ask_optional(commands, cmd("COMMAND").arg(&["INFO", "SPUBLISH"])).await? {
                Some((Value::Nil,)) => false,
                Some(_) => true,
                None => !info.get("redis_version").starts_with("6."),
            };
        Ok(Identity {
            run_id,
            is_cluster,
            has_sharded_pubsub,
            is_split,
            first_second_ends,
            uptime: None,
            clock_origin,
        })
    }

    async fn log_in(&self) -> Result<(), Fault> {
        let Some(password) = &self.server.password else {
            return Ok(());
        };
        let mut auth = cmd("AUTH");
        auth.arg(&self.server.username).arg(password);
        for connection in [&self.commands, &self.events] {
            // The error's text may quote the arguments.
            if let Value::ServerError(error) =
                connection.send(Kind::Connect, &auth).await.ok_or(LOST)?
            {
                return Err(format!("it refused the login ({})", error.code()));
            }
        }
        Ok(())
    }

    async fn load_scripts(&self, always: bool) -> Result<(), Fault> {
        let mut exists = cmd("SCRIPT");
        exists.arg("EXISTS").arg(&Script::ALL.map(Script::hash));
        let present: Vec<bool> = ask_optional(&self.commands, &exists)
            .await?
            .unwrap_or_default();
        // They take one round trip, since at a reload the old workers wait only briefly for the new.
        let replies: Vec<_> = (Script::ALL.into_iter().enumerate())
            .filter(|&(index, _)| always || present.get(index) != Some(&true))
            .map(|(_, script)| self.commands.send(Kind::Other, &script.load()))
            .collect();
        for reply in replies {
            convert::<Value>(reply.await.ok_or(LOST)?)?;
        }
        Ok(())
    }

    /// Reads the server's role and offsets anew. `outer_slots` gives those of the pool's slot map.
    pub async fn poll_server(&self, outer_slots: impl FnOnce() -> Vec<u16>) -> Result<(), Fault> {
        if self.identity().run_id.is_empty() {
            return ask_optional::<Value>(&self.commands, &cmd("PING"))
                .await
                .map(drop);
        }
        let info = match self.description.get() {
            Some(description) => {
                let slots = self.identity().is_cluster.then(outer_slots);
                self.describe_with_token(description, slots).await?
            }
            None => self.read_info(&self.commands, "replication").await?,
        };
        if self.is_master() && info.get("role") == "slave" && self.server.role.is_none() {
            self.revoke_token();
        }
        if !["", &self.identity().run_id].contains(&info.get("run_id")) {
            return Err(RENAMED.into());
        }
        let (was_in_sync, before) = (self.replication.borrow().is_in_sync, self.offsets.get());
        // A server that is busy with a script answers nothing, and has not changed its role.
        if !info.get("role").is_empty() {
            self.note_replication(&info);
        }
        if was_in_sync
            && self.replication.borrow().is_in_sync
            && self.offsets.get().has_jumped_since(before)
        {
            return Err("it has reloaded its master's data, and may have skipped messages".into());
        }
        if self.is_master() && !self.identity().is_cluster && self.description.get().is_none() {
            self.note_databases(&self.read_info(&self.commands, "keyspace").await?);
        }
        Ok(())
    }

    /// Asks a sentinel where `master` is.
    pub async fn poll_sentinel(&self, master: &str) -> Result<(), Fault> {
        let state: Option<HashMap<String, String>> =
            ask_optional(&self.commands, cmd("SENTINEL").arg(&["MASTER", master])).await?;
        // During a failover only this command already names the promoted replica.
        let by_name = ["GET-MASTER-ADDR-BY-NAME", master];
        let address: Option<(String, String)> =
            ask(&self.commands, cmd("SENTINEL").arg(&by_name)).await?;
        let (host, port) = address.ok_or_else(|| format!("it knows no master \"{master}\""))?;
        let epoch = state.and_then(|state| state.get("config-epoch")?.parse().ok());
        self.replication.replace(Replication {
            peers: tcp(&host, &port).into_iter().collect(),
            epoch: epoch.unwrap_or(0),
            ..Replication::default()
        });
        Ok(())
    }

    fn note_replication(&self, info: &Info) {
        let mut replication = info.replication();
        if let Some(role) = self.server.role {
            replication.is_master = role == Role::Master;
        }
        replication.awaits_name = self.description.get().is_some_and(|it| !it.is_agreed());
        self.replication.replace(replication);
        self.offsets.set(info.offsets());
    }

    fn note_databases(&self, info: &Info) {
        let is_other = |database| database != self.server.database;
        self.has_other_databases.set(info.databases().any(is_other));
    }

    /// Has the session ended for this reason, and the address dialled again.
    pub fn end(&self, reason: &'static str) {
        self.end_request.set(Some(reason));
        self.end_requested.notify_one();
    }

    /// Resolves to the reason that [`Session::end`] was given.
    pub async fn ended(&self) -> Fault {
        self.end_requested.notified().await;
        self.end_request.get().unwrap_or_default().into()
    }

    pub fn close(&self) {
        self.commands.close();
        self.events.close();
        if let Some(record) = self.commands.record.get() {
            record.disconnected();
        }
    }
}

async fn ask<T: FromRedisValue>(connection: &Connection, command: &Cmd) -> Result<T, Fault> {
    convert(connection.send(Kind::Other, command).await.ok_or(LOST)?)
}

fn convert<T: FromRedisValue>(reply: Value) -> Result<T, Fault> {
    let reply = reply.extract_error().map_err(|error| error.to_string())?;
    T::from_redis_value(reply).map_err(|error| error.to_string())
}

/// `None` if the server refuses the command.
async fn ask_optional<T: FromRedisValue>(
    connection: &Connection,
    command: &Cmd,
) -> Result<Option<T>, Fault> {
    Ok(
        match connection.send(Kind::Other, command).await.ok_or(LOST)? {
            Value::ServerError(_) => None,
            reply => T::from_redis_value(reply).ok(),
        },
    )
}
