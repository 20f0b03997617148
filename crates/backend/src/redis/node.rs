//! Keeps a session open to one server for as long as that server belongs to the pool.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use redis::cmd;
use tokio::sync::Notify;

use super::connection::Event;
use super::context::Context;
use super::session::{Fault, RENAMED, Session};
use super::stats::Kind;
use super::topology::Replication;
use super::url::Server;
use crate::backoff::{Backoff, or_never};
use crate::host::{Level, Stream};

/// How often a server is asked for its role: a replica that has lost its master, or a master that
/// was demoted, tells nobody.
const POLL: Duration = Duration::from_secs(1);
const POLL_WITHOUT_MASTER: Duration = Duration::from_millis(200);
/// A listening connection that has been quiet for this long has to show that it works.
const QUIET: Duration = Duration::from_secs(3);
/// A session that lasted this long is tried again at once.
const STABLE: Duration = Duration::from_secs(1);
/// How long a former master has to answer what it was sent.
const DEMOTED_TIMEOUT: Duration = Duration::from_millis(200);
/// Without a word from a server for this long, the worker counts as having been cut off from it.
const CUT_OFF: Duration = Duration::from_secs(3);

/// How the pool came to know a server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Seed,
    Discovered,
    Sentinel,
}

/// The pool, as its nodes see it.
pub trait Observer {
    /// A session has begun or ended.
    fn sessions_changed(self: Rc<Self>);

    /// The server has reported its role anew. It was `before`.
    fn polled(self: Rc<Self>, session: &Rc<Session>, before: &Replication);

    /// Whether a failover may be under way, so that the server's role should be polled more often.
    fn expects_failover(&self, session: &Session) -> bool;

    /// See [`SlotMap::outer_slots`](super::topology::SlotMap::outer_slots).
    fn outer_slots(&self) -> Vec<u16>;

    fn dispatch(&self, session: &Rc<Session>, event: Event);
}

pub struct Node {
    context: Rc<Context>,
    pub server: Server,
    pub source: Source,
    session: RefCell<Option<Rc<Session>>>,
    /// Whether the first attempt to connect is over.
    pub is_tried: Cell<bool>,
    /// When the last session last heard from the server.
    unreachable_since: Cell<Option<Duration>>,
    /// Whether a connection has been refused since, as it is while the server is down for everybody.
    was_refused: Cell<bool>,
    pub poll_now: Notify,
    /// Ends the node.
    pub retire: Notify,
}

impl Node {
    pub fn start(
        context: &Rc<Context>,
        pool: Rc<dyn Observer>,
        server: Server,
        source: Source,
    ) -> Rc<Self> {
        let node = Rc::new(Self {
            context: context.clone(),
            server,
            source,
            session: RefCell::default(),
            is_tried: Cell::new(false),
            unreachable_since: Cell::new(None),
            was_refused: Cell::new(false),
            poll_now: Notify::new(),
            retire: Notify::new(),
        });
        context.host.spawn(Box::pin(node.clone().run(pool)));
        node
    }

    /// The session, once its handshake is done.
    pub fn session(&self) -> Option<Rc<Session>> {
        self.session.borrow().clone()
    }

    /// The name of the master to ask for, if the server is a sentinel.
    fn sentinel_of(&self) -> Option<&str> {
        let master = self.context.settings.sentinel_master.as_deref();
        master.filter(|_| self.source == Source::Sentinel)
    }

    async fn run(self: Rc<Self>, pool: Rc<dyn Observer>) {
        let (context, address) = (&self.context, &self.server.address);
        let host = &context.host;
        let mut backoff = Backoff::new(context.settings.reconnect);
        let (mut delay, mut last_fault) = (Duration::ZERO, None);
        loop {
            let session = Session::new(context, self.server.clone());
            let started = host.now() + delay;
            let retired = async {
                self.retire.notified().await;
                None
            };
            let attempt = async {
                if !delay.is_zero() {
                    host.sleep(delay).await;
                }
                Some(self.connect_and_serve(&pool, &session).await)
            };
            let fault = retired.or(attempt).await;
            session.close();
            let was_connected = self.session.take().is_some();
            let Some(fault) = fault else {
                // The routes were worked out while it was still there.
                return pool.sessions_changed();
            };
            // Another worker has named a replica that was promoted, and publishes wait for this one.
            let is_promoted = fault == RENAMED && session.replication.borrow().awaits_name;
            if was_connected {
                context.log(Level::Error, format_args!("lost {address}: {fault}"));
                self.unreachable_since
                    .set(Some(session.commands.last_heard()));
                last_fault = None;
            } else if last_fault.as_ref() != Some(&fault) {
                context.log(Level::Error, format_args!("cannot use {address}: {fault}"));
                last_fault = Some(fault);
            }
            if !self.is_tried.replace(true) || was_connected {
                pool.clone().sessions_changed();
            }
            delay = if is_promoted || (was_connected && host.now() - started >= STABLE) {
                backoff.reset();
                Duration::ZERO
            } else {
                backoff.next_delay(host.random())
            };
        }
    }

    /// Resolves when the session has failed.
    async fn connect_and_serve(&self, pool: &Rc<dyn Observer>, session: &Rc<Session>) -> Fault {
        const TIMED_OUT: &str = "it did not answer within nchan_redis_connect_timeout";
        let (context, host) = (&self.context, &self.context.host);
        let deadline = host.now() + or_never(context.settings.connect_timeout);
        let left = || deadline.saturating_sub(host.now());
        let streams = async { io::Result::Ok((self.open().await?, self.open().await?)) };
        let (commands, events) = match host.timeout(left(), streams).await {
            Some(Ok(streams)) => streams,
            Some(Err(error)) => {
                if matches!(
                    error.kind(),
                    ErrorKind::ConnectionRefused | ErrorKind::NotFound
                ) {
                    self.was_refused.set(true);
                }
                return error.to_string();
            }
            None => return TIMED_OUT.into(),
        };
        let listener = |event| match self.sentinel_of() {
            Some(_) => self.poll_now.notify_one(),
            None => pool.dispatch(session, event),
        };
        let greeting = async {
            match self.sentinel_of() {
                Some(master) => session.greet_sentinel(master).await,
                None => session.greet_server().await,
            }
        };
        let serve = async {
            let greeting = host.timeout(left(), greeting).await;
            if let Err(fault) = greeting.unwrap_or(Err(TIMED_OUT.into())) {
                return fault;
            }
            let (address, now) = (&self.server.address, host.now());
            context.log(Level::Notice, format_args!("connected to {address}"));
            let was_cut_off = self
                .unreachable_since
                .take()
                .is_some_and(|since| now - since > CUT_OFF);
            let is_new = session.identity().uptime.is_some_and(|it| it <= CUT_OFF);
            let was_down = self.was_refused.take() && is_new;
            session
                .cut_off_until
                .set((was_cut_off && !was_down).then_some(now));
            self.session.replace(Some(session.clone()));
            self.is_tried.set(true);
            pool.clone().sessions_changed();
            self.poll(pool, session)
                .or(self.watch(session))
                .or(self.watch_demoted(session))
                .or(session.ended())
                .await
        };
        let commands = session.commands.drive(commands, None);
        let connections = commands.or(session.events.drive(events, Some(&listener)));
        async { connections.await.to_string() }.or(serve).await
    }

    async fn open(&self) -> io::Result<Box<dyn Stream>> {
        let (address, settings) = (&self.server.address, &self.context.settings);
        let mut stream = self.context.host.connect(address).await?;
        if let Some(tls) = &settings.tls {
            stream.start_tls(tls, settings.tls_name(address)).await?;
        }
        Ok(stream)
    }

    async fn poll(&self, pool: &Rc<dyn Observer>, session: &Rc<Session>) -> Fault {
        loop {
            let interval = match pool.expects_failover(session) {
                true => POLL_WITHOUT_MASTER,
                false => POLL,
            };
            self.context
                .host
                .timeout(interval, self.poll_now.notified())
                .await;
            let before = session.replication.borrow().clone();
            let outcome = match self.sentinel_of() {
                Some(master) => session.poll_sentinel(master).await,
                None => session.poll_server(|| pool.outer_slots()).await,
            };
            if let Err(fault) = outcome {
                return fault;
            }
            pool.clone().polled(session, &before);
        }
    }

    /// Tests the connection that only listens, and resolves if either stops answering.
    async fn watch(&self, session: &Session) -> Fault {
        let Context {
            host,
            settings,
            worker_id,
            ..
        } = &*self.context;
        let timeout = or_never(settings.command_timeout);
        let mut pinged = host.now();
        loop {
            let silence = session.commands.silence().max(session.events.silence());
            if silence >= timeout {
                return "it did not answer within nchan_redis_command_timeout".into();
            }
            let now = host.now();
            let is_quiet =
                now - session.events.last_heard() >= QUIET && session.events.silence().is_zero();
            if now - pinged >= or_never(settings.ping_interval) {
                pinged = now;
                session.events.post(Kind::Other, &cmd("PING"));
            } else if is_quiet && self.sentinel_of().is_none() {
                // This changes nothing, but Redis answers it, and no proxy does so in its place.
                session
                    .events
                    .post(Kind::Other, cmd("SUBSCRIBE").arg(worker_id));
            }
            host.sleep((timeout - silence).min(POLL)).await;
        }
    }

    /// Resolves if a former master holds commands up, so that they need not wait for their timeout,
    /// or if its token is revoked.
    async fn watch_demoted(&self, session: &Session) -> Fault {
        loop {
            session.demoted.notified().await;
            self.context.host.sleep(DEMOTED_TIMEOUT).await;
            if session.commands.silence() >= DEMOTED_TIMEOUT {
                return "it is no longer master, and does not answer".into();
            }
            if session.description.get().is_some_and(|it| it.is_revoked()) {
                return "it is no longer master, and needs another name".into();
            }
        }
    }
}
