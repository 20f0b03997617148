//! Kicks: each worker runs the real relay, on its real backend and store.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nchan_backend::{
    Channel, Error, Following, Host, Interest, Lease, Publication, RetentionOptions,
};
use nchan_store::{Admission, Cursor, Key, ReadLimit, Start, WatchId};
use nchan_users::{Feed, Kicks, Message, Scope, Site, User};
use tokio::sync::{Notify, oneshot};

use super::server::{Process, Server, StoreHandle};
use super::{World, ms};

const fn reserved(id: &[u8]) -> Channel<'_> {
    Channel { group: b"m", id }
}

fn retention(timeout: u32) -> RetentionOptions {
    RetentionOptions {
        buffer_length: 1000,
        timeout,
        ..RetentionOptions::default()
    }
}

/// What a server's workers share until it is restarted.
#[derive(Default)]
struct Log {
    kicks: RefCell<Kicks>,
    is_in_sync: Cell<bool>,
    /// Wakes the relay's feed, and whether that is to end.
    changed: Notify,
    is_feed_over: Cell<bool>,
}

/// What the relays of all servers publish.
#[derive(Default)]
pub struct Traffic {
    pub count: Cell<usize>,
    /// As when the backend accepts messages, and loses them without a trace.
    pub is_lost: Cell<bool>,
}

/// Kicks users on any of some servers, and checks that all of them come to know.
pub struct Moderator {
    world: Rc<World>,
    servers: Vec<Rc<Server>>,
    /// By a server's name, and how often it has started.
    logs: RefCell<BTreeMap<(String, u32), Rc<Log>>>,
    pub traffic: Rc<Traffic>,
}

impl Moderator {
    pub fn start(servers: &[Rc<Server>]) -> Rc<Self> {
        let this = Rc::new(Self {
            world: servers[0].world.clone(),
            servers: servers.to_vec(),
            logs: RefCell::default(),
            traffic: Rc::default(),
        });
        let moderator = this.clone();
        this.world.spawn(async move {
            let mut known = Vec::new();
            loop {
                for process in moderator.servers.iter().flat_map(|it| it.workers()) {
                    if !known.contains(&process.name) && !process.is_exiting() {
                        known.push(process.name.clone());
                        let (site, clients) = (moderator.site(&process), process.clients);
                        let relay = async move { nchan_users::relay(&site).await };
                        moderator.world.spawn_for(clients, Box::pin(relay));
                    }
                }
                moderator.world.sleep(ms(10)).await;
            }
        });
        this
    }

    fn log(&self, server: &Server) -> Rc<Log> {
        let mut logs = self.logs.borrow_mut();
        let key = (server.name.clone(), server.starts());
        logs.entry(key).or_default().clone()
    }

    fn site(&self, process: &Rc<Process>) -> Worker {
        Worker {
            process: process.clone(),
            log: self.log(&process.server()),
            traffic: self.traffic.clone(),
        }
    }

    /// Kicks a new user, and resolves to them once that is answered, even with an error.
    pub fn kick(&self) -> impl Future<Output = Option<User>> + use<> {
        let (sender, outcome) = oneshot::channel();
        if let Some(process) = self.world.pick(&self.servers).any_worker() {
            // Long names make a server's answer take several messages.
            let name = format!("{:<1000}", self.world.serial());
            let user = User::new(b"", name.as_bytes()).unwrap().unwrap();
            let (site, revocation) = (self.site(&process), Duration::from_hours(1));
            process.spawn(Box::pin(async move {
                let kick = nchan_users::kick(&site, user.clone(), Scope::User { revocation });
                kick.await.ok();
                sender.send(user).ok();
            }));
        }
        async { outcome.await.ok() }
    }

    /// How many servers refuse the user's tokens.
    fn refusals(&self, user: &User) -> usize {
        let now = self.world.wall_clock(0);
        let refuses =
            |server: &&Rc<Server>| self.log(server).kicks.borrow().revoke(user, None, now);
        self.servers.iter().filter(refuses).count()
    }

    async fn wait_until(&self, limit: Duration, what: &str, condition: impl Fn() -> bool) {
        let deadline = self.world.now() + limit;
        while !condition() {
            assert!(self.world.now() < deadline, "waited in vain for {what}");
            self.world.sleep(ms(20)).await;
        }
    }

    /// Once the faults are over, every server is in sync and has these kicks, which some server has
    /// kept all along.
    pub async fn assert_agreement(&self, kicked: &[User]) {
        let is_everywhere = |user: &User| self.refusals(user) == self.servers.len();
        let agree = || {
            self.servers.iter().all(|it| self.log(it).is_in_sync.get())
                && kicked.iter().all(is_everywhere)
        };
        self.wait_until(ms(40_000), "the servers to agree", agree)
            .await;
    }

    /// While nothing is amiss, a kick is everywhere within a second.
    pub async fn assert_prompt_kick(&self) -> User {
        let user = self.kick().await.expect("the kick is answered");
        let is_everywhere = || self.refusals(&user) == self.servers.len();
        self.wait_until(ms(1000), "a kick to spread", is_everywhere)
            .await;
        user
    }

    /// From the moment that it admits clients, a server that has just started refuses these users.
    pub async fn assert_learns_before_admitting(&self, server: &Server, users: &[User]) {
        let log = self.log(server);
        self.wait_until(ms(5000), "the server to be in sync", || {
            log.is_in_sync.get()
        })
        .await;
        let (kicks, now) = (log.kicks.borrow(), self.world.wall_clock(0));
        assert!(users.iter().all(|user| kicks.revoke(user, None, now)));
    }
}

struct Worker {
    process: Rc<Process>,
    log: Rc<Log>,
    traffic: Rc<Traffic>,
}

fn trace(process: &Process, what: fmt::Arguments) {
    (process.world).trace(format_args!("{} {what}", process.name));
}

/// A message without its long names and digests.
fn outline(message: &[u8]) -> String {
    match Message::decode(message).expect("a relay has encoded it") {
        Message::Kicks(kicks) => {
            format!("Kicks {:?}", Vec::from_iter(kicks.iter().map(|it| it.id)))
        }
        Message::Marker { session } => format!("Marker {session}"),
        Message::Hello { session, .. } => format!("Hello {session}"),
        Message::Welcome { sessions, .. } => format!("Welcome {sessions:?}"),
        Message::Summary(_) => "Summary".into(),
    }
}

impl Site for Worker {
    type Error = Error;
    type Lease = Box<dyn Lease>;
    type Feed = Listener;

    fn now(&self) -> Duration {
        self.process.wall_clock()
    }

    fn random(&self) -> u64 {
        self.process.random()
    }

    async fn sleep(&self, duration: Duration) {
        self.process.sleep(duration).await;
    }

    async fn kicks(&self) -> impl Deref<Target = Kicks> {
        self.log.kicks.borrow()
    }

    fn record(&self, message: &[u8], _: u32) -> Result<(), Error> {
        trace(&self.process, format_args!("records {}", outline(message)));
        let Some(Message::Kicks(kicks)) = Message::decode(message) else {
            panic!("only kicks are recorded");
        };
        for kick in kicks {
            self.log.kicks.borrow_mut().insert(kick, self.now());
        }
        Ok(())
    }

    fn lease(&self) -> Option<Self::Lease> {
        let local = self.process.local(self.process.backend().space());
        local.lease(reserved(b"kicks/relay")).ok()?
    }

    async fn follow(&self) -> Result<Listener, Error> {
        let (process, channel @ Channel { group, id }) = (self.process.clone(), reserved(b"kicks"));
        let interest = Interest {
            idle_timeout: ms(30_000),
            channel_timeout: ms(30_000),
            retention: retention(10),
            position: None,
        };
        let following = process.backend().follow(channel, interest).await?;
        let (server, log) = (process.server(), self.log.clone());
        let store = server.open_store(move || log.changed.notify_one());
        self.log.is_feed_over.set(false);
        let space = process.backend().space();
        let (key, terms) = (Key { space, group, id }, Admission::default());
        let joined = (store.worker).join(key, Start::Nth(1), &terms, 0, server.unix_time());
        let joined = joined.expect("the store has room");
        Ok(Listener {
            process,
            watch: joined.watch,
            cursor: joined.cursor,
            log: self.log.clone(),
            store,
            _following: following,
        })
    }

    fn end_feed(&self) {
        self.log.is_feed_over.set(true);
        self.log.changed.notify_one();
    }

    async fn publish(&self, message: &[u8], seconds: u32) -> Result<(), Error> {
        let (text, what) = (BASE64_STANDARD.encode(message), outline(message));
        trace(&self.process, format_args!("sends {what}"));
        self.traffic.count.update(|count| count + 1);
        if self.traffic.is_lost.get() {
            return Ok(());
        }
        let message = nchan_protocol::Message {
            body: text.as_bytes(),
            ..Default::default()
        };
        let publication = Publication::new(message, retention(seconds));
        let reply = self
            .process
            .backend()
            .publish(reserved(b"kicks"), &publication);
        let answer = reply.await.map(|info| info.last_id);
        trace(&self.process, format_args!("has sent {what}: {answer:?}"));
        answer.map(drop)
    }

    fn is_in_sync(&self) -> bool {
        self.log.is_in_sync.get()
    }

    fn set_in_sync(&self) -> Result<(), Error> {
        self.log.is_in_sync.set(true);
        Ok(())
    }
}

struct Listener {
    process: Rc<Process>,
    watch: WatchId,
    cursor: Cursor,
    log: Rc<Log>,
    store: StoreHandle,
    _following: Following,
}

impl Feed for Listener {
    async fn next(&mut self) -> Option<Vec<u8>> {
        const ONE: ReadLimit = ReadLimit {
            messages: 1,
            bytes: usize::MAX,
        };
        let (store, cursor) = (&self.store.worker, &mut self.cursor);
        loop {
            store.take_marks(|_, _| ());
            let now = self.process.server().unix_time();
            let tail = store.advance(self.watch, cursor.seq, cursor.seq, now);
            if cursor.seq < tail.last_seq {
                let run = store.read(self.watch, cursor.seq + 1, ONE, now).unwrap()?;
                if !cursor.ends_before(run.epoch) {
                    cursor.seq += 1;
                    let message = BASE64_STANDARD.decode(run.message(0).body).unwrap();
                    trace(&self.process, format_args!("hears {}", outline(&message)));
                    return Some(message);
                }
            }
            if tail.epoch != cursor.epoch || self.log.is_feed_over.get() {
                return None;
            }
            if tail.is_orphaned {
                self.process.backend().feed_ended(reserved(b"kicks"));
            }
            self.log.changed.notified().await;
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        trace(&self.process, format_args!("stops relaying"));
        let now = self.process.server().unix_time();
        self.store.worker.unwatch(self.watch, now);
    }
}
