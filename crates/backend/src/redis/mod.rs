//! The Redis backend. It keeps C nchan's keys and payloads, so that both modules can share one
//! Redis.
//!
//! From the bottom up: a `node` keeps a `session` with one server, the `pool` knows which node
//! serves a slot, and `call` gets a command there. On those, `outbox` carries publishes, a `feed`
//! brings a channel from its `subscription` into its `channel_log` in the store, and an `attachment`
//! counts its clients.

mod accepted;
mod attachment;
mod backup;
mod call;
mod channel_log;
mod channels;
mod connection;
mod context;
mod discovery;
mod feed;
mod history;
mod key;
mod lag;
mod node;
mod outbox;
mod payload;
mod pool;
mod publishers;
mod registry;
mod routes;
mod script;
mod session;
mod settings;
mod stats;
mod subscription;
mod suspects;
mod topology;
mod unlisted;
mod url;
mod workers;

use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use nchan_protocol::history::{Page, Query};
use nchan_protocol::{ChannelInfo, MessageId, Position};
use redis::Value;
use tokio::sync::oneshot;

use self::accepted::Accepted;
use self::backup::Backup;
use self::call::Call;
use self::channels::Channels;
use self::context::Context;
use self::key::{Key, RemoteChannel, slot_of};
use self::outbox::Outbox;
use self::pool::Pool;
use self::publishers::Publishers;
use self::registry::Registry;
use self::script::Script;
pub use self::settings::{Mode, Settings};
use self::stats::Kind;
pub use self::stats::{Counter, Stats};
pub use self::url::{Role, Server};
use self::workers::Workers;
use crate::backoff::or_never;
use crate::host::{Host, Task};
use crate::interface::{
    Backend, Channel, Error, Following, Health, Interest, Publication, Reply, RetentionOptions,
};
use crate::local::Local;

/// The longest that an exiting worker waits for Redis.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The counter that numbers inquiries.
const INQUIRIES: &str = "nchan:unique_request_id";

/// One worker's backend for one upstream, namespace and storage mode.
#[derive(Clone)]
pub struct Redis {
    pool: Rc<Pool>,
    channels: Rc<Channels>,
    outbox: Rc<Outbox>,
    backup: Rc<Backup>,
    space: u32,
}

impl Redis {
    /// Starts to connect. Requests can be made at once; they wait for the first connections.
    pub fn start(
        host: Rc<dyn Host>,
        local: Rc<dyn Local>,
        settings: Settings,
        stats: Stats,
    ) -> Self {
        let space = settings.space();
        let context = Context::new(host, settings, stats);
        let pool = Pool::start(&context);
        context
            .host
            .spawn(Box::pin(discovery::track_slots(pool.clone())));
        context
            .host
            .spawn(Box::pin(discovery::redial_seeds(pool.clone())));
        let registry = (context.settings.mode == Mode::Backup)
            .then(|| Registry::start(pool.clone(), local.clone()));
        let accepted =
            (context.settings.mode == Mode::Distributed).then(|| Accepted::start(pool.clone()));
        let workers = match (&accepted, &registry) {
            (Some(accepted), _) => {
                Workers::Distributed(Publishers::start(pool.clone(), accepted.clone()))
            }
            (_, Some(registry)) => Workers::Backup(registry.clone()),
            _ => Workers::NoStore,
        };
        let channels = Channels::start(pool.clone(), local, workers);
        let outbox = Outbox::new(pool.clone(), accepted, registry.clone());
        Self {
            backup: Backup::new(channels.clone(), outbox.clone(), registry),
            channels,
            outbox,
            pool,
            space,
        }
    }

    fn key(&self, channel: Channel) -> Result<Key, Error> {
        Key::new(&self.pool.context.settings.namespace, channel).ok_or(Error::Forbidden)
    }

    fn is_backup(&self) -> bool {
        self.pool.context.settings.mode == Mode::Backup
    }

    /// Runs a request about a channel as a task of its own, so that it outlives its asker.
    fn submit<T: 'static>(
        &self,
        channel: Channel,
        request: impl AsyncFnOnce(Self, Rc<RemoteChannel>) -> Result<T, Error> + 'static,
    ) -> Reply<T> {
        let remote = self
            .key(channel)
            .map(|key| RemoteChannel::new(channel, key));
        let (redis, (sender, outcome)) = (self.clone(), oneshot::channel());
        self.pool.context.host.spawn(Box::pin(async move {
            let outcome = async { request(redis, remote?).await };
            sender.send(outcome.await).ok();
        }));
        Box::pin(async { outcome.await.unwrap_or(Err(Error::Unavailable)) })
    }

    /// A call that must not run twice.
    fn once(&self, kind: Kind, key: &Key) -> Call {
        Call {
            is_repeatable: false,
            ..self.pool.call(kind, key)
        }
    }

    /// Counts reach Redis in batches, so this server may know of subscribers that Redis does not.
    fn with_local_subscribers(
        &self,
        remote: &RemoteChannel,
        info: Option<ChannelInfo>,
    ) -> Option<ChannelInfo> {
        let state = self.channels.local.state(remote.name());
        if state.info.subscribers == 0 {
            return info;
        }
        let info = info.unwrap_or_default();
        Some(ChannelInfo {
            subscribers: info.subscribers.max(state.info.subscribers),
            last_seen: info.last_seen.max(state.info.last_seen),
            ..info
        })
    }

    /// In backup mode the local store is the truth, once it has loaded what Redis holds.
    async fn local_info(&self, remote: &Rc<RemoteChannel>) -> Result<Option<ChannelInfo>, Error> {
        self.channels.catch_up(remote, None).await?;
        let info = self.channels.local.state(remote.name()).info;
        Ok((info != ChannelInfo::default()).then_some(info))
    }
}

impl Backend for Redis {
    fn space(&self) -> u32 {
        self.space
    }

    fn health(&self) -> Health<'_> {
        Health {
            backend: "redis",
            upstream: &self.pool.context.settings.name,
            is_up: self.pool.is_healthy(),
        }
    }

    fn follow(&self, channel: Channel, interest: Interest) -> Reply<Following> {
        let channels = self.channels.clone();
        let joined = self.key(channel).and_then(|key| {
            let (remote, counted) = channels.join(channel, key);
            remote.interest.set(interest);
            Ok((
                channels.ensure_feed(&remote)?,
                remote,
                Rc::new(counted) as Following,
            ))
        });
        match joined {
            Ok((state, remote, counted)) if !channels.is_ready(&state, interest.position) => {
                Box::pin(async move {
                    channels.catch_up(&remote, interest.position).await?;
                    Ok(counted)
                })
            }
            joined => Box::pin(ready(joined.map(|(.., counted)| counted))),
        }
    }

    fn reach_second(&self, names: &[Channel], position: &Position) -> Reply<()> {
        let channels = self.channels.clone();
        let behind = (channels.perhaps_behind(names, position))
            .filter_map(|(name, id)| Some((channels.followed(&self.key(name).ok()?)?, id)));
        let behind: Vec<_> = behind.collect();
        Box::pin(async move {
            for (remote, id) in behind {
                channels.catch_up(&remote, Some(id)).await?;
            }
            Ok(())
        })
    }

    fn publish(&self, channel: Channel, publication: &Publication) -> Reply<ChannelInfo> {
        let submitted = self.key(channel).and_then(|key| {
            if self.is_backup() {
                return Ok(self.backup.publish(channel, key, publication));
            }
            let outcome = self.outbox.submit(key, publication)?;
            let local = self.channels.local.clone();
            let (name, group) = ([channel.group, channel.id].concat(), channel.group.len());
            Ok(Box::pin(async move {
                let mut outcome = outcome.await.unwrap_or(Err(Error::Unavailable));
                if let Ok(info) | Err(Error::Repeated(info)) = &mut outcome {
                    let (group, id) = name.split_at(group);
                    let here = local.expect(Channel { group, id }, info.last_id);
                    info.subscribers = info.subscribers.max(here);
                }
                outcome
            }))
        });
        submitted.unwrap_or_else(|error| Box::pin(ready(Err(error))))
    }

    fn info(&self, channel: Channel) -> Reply<Option<ChannelInfo>> {
        self.submit(channel, async |redis, remote| {
            if redis.is_backup() {
                return redis.local_info(&remote).await;
            }
            let info = redis.channels.find(&remote.key).await?;
            Ok(redis.with_local_subscribers(&remote, info))
        })
    }

    fn history(
        &self,
        channel: Channel,
        name: &[u8],
        query: Query,
        _: RetentionOptions,
    ) -> Reply<Option<Page>> {
        let page = Page::new(name);
        self.submit(channel, async move |redis, remote| {
            let pool = &redis.pool;
            match pool.context.settings.mode {
                Mode::Distributed => history::read(pool, &remote.key, query, page)
                    .await
                    .map(Some),
                Mode::Backup => redis.channels.catch_up(&remote, None).await.map(|()| None),
                Mode::NoStore => Ok(None),
            }
        })
    }

    fn delete(&self, channel: Channel) -> Reply<Option<ChannelInfo>> {
        self.submit(channel, async |redis, remote| {
            let (pool, local, key) = (&redis.pool, &redis.channels.local, &remote.key);
            // In backup mode, earlier copies wait for Redis for as long as it takes.
            let patience = or_never(pool.context.settings.command_timeout)
                + or_never(pool.context.settings.retry_max_wait);
            let flushed = redis.outbox.flushed(Some(remote.slot));
            pool.await_master(remote.slot, pool.context.host.now())
                .await?;
            pool.context
                .host
                .timeout(patience, flushed)
                .await
                .ok_or(Error::Unavailable)?;
            let before = local.state(remote.name());
            let last_here = if redis.is_backup() {
                before.info.last_id
            } else {
                MessageId::default()
            };
            let here = redis.with_local_subscribers(&remote, None);
            let reply = pool.run(redis.once(Kind::Delete, key), |_| {
                let mut command = pool.script(Script::Delete, key);
                command.arg(key.as_bytes()).arg(key.name());
                command
                    .arg(pool.recent_key(remote.slot))
                    .arg(last_here.to_string());
                command
            });
            let mut info = pool.decode(&reply.await?, |mut reply| reply.optional_info())?;
            if redis.is_backup() {
                local.delete(remote.name());
                return Ok(Some(before.info)
                    .filter(|info| *info != ChannelInfo::default())
                    .or(info));
            }
            if before.leased {
                redis.channels.await_deletion(&remote, before).await;
            } else {
                local.delete(remote.name());
            }
            if let Some(here) = here {
                let info = info.get_or_insert(here);
                info.subscribers = info.subscribers.max(here.subscribers);
            }
            Ok(info)
        })
    }

    fn void_copied_keys(&self, wildcard: Channel, source: &[u8]) -> Reply<()> {
        let source = source.to_vec();
        self.submit(wildcard, async move |redis, remote| {
            let (pool, key) = (&redis.pool, &remote.key);
            if redis.is_backup() {
                return Ok(());
            }
            let reply = pool.run(pool.call(Kind::Other, key), |_| {
                let mut command = pool.script(Script::Void, key);
                command.arg(key.as_bytes()).arg(&source);
                command
            });
            reply.await.map(drop)
        })
    }

    fn open_inquiry(&self) -> Reply<u64> {
        let pool = self.pool.clone();
        let call = Call::new(
            Kind::OpenInquiry,
            slot_of(INQUIRIES.as_bytes()),
            pool.context.host.now(),
        );
        Box::pin(async move {
            // The counter lies outside any namespace, where an ACL may forbid it. A random number
            // far above it does as well, and C nchan still reads it.
            if !pool.context.settings.namespace.is_empty() {
                return Ok(u64::from(pool.context.host.random() as u32 >> 2 | 1 << 30));
            }
            match pool.run(call, |_| redis::Cmd::incr(INQUIRIES, 1)).await? {
                Value::Int(number) => Ok(number.unsigned_abs()),
                _ => Err(Error::Failed),
            }
        })
    }

    fn inquire(&self, channel: Channel, inquiry: u64) -> Reply<()> {
        self.submit(channel, async move |redis, remote| {
            let (pool, key) = (&redis.pool, &remote.key);
            if redis.is_backup() {
                redis.channels.local.inquire(remote.name(), inquiry);
                return Ok(());
            }
            let reply = pool.run(redis.once(Kind::Inquire, key), |_| {
                let mut command = pool.script(Script::Inquire, key);
                command.arg(key.as_bytes()).arg(inquiry);
                command
            });
            reply.await.map(drop)
        })
    }

    fn feed_ended(&self, channel: Channel) {
        if let Some(remote) = self
            .key(channel)
            .ok()
            .and_then(|key| self.channels.followed(&key))
            && self.channels.ensure_feed(&remote).is_err()
        {
            self.channels.local.reset(channel);
        }
    }

    fn shut_down(&self) -> Task<'static, ()> {
        let has_successors = self.channels.local.has_successors();
        let (detached, flushed) = (self.channels.stop(), self.outbox.flushed(None));
        let (host, workers) = (
            self.pool.context.host.clone(),
            self.channels.workers.clone(),
        );
        let sent = async move {
            flushed.await;
            workers.leave(has_successors).await;
        };
        Box::pin(async move {
            host.timeout(EXIT_TIMEOUT, future::zip(detached, sent))
                .await;
        })
    }
}
