//! One simulated Redis server: its connections, pub/sub, and its end of replication.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::{Rc, Weak};
use std::time::Duration;

use nchan_backend::Address;
use tokio::sync::Notify;

use super::keyspace::{Keyspace, is_write};
use super::reply::{Bytes, Reply, next_command, number};
use super::scripting;
use crate::sim::{Network, Owner, Socket, World};

pub const PORT: u16 = 6379;

/// What a node knows of its cluster.
pub trait Slots {
    /// The shard that has the key's slot, and the MOVED error that leads there.
    fn locate(&self, key: &[u8]) -> (usize, Reply);
    /// The reply to CLUSTER SLOTS.
    fn map(&self) -> Reply;
}

/// The writes and announcements of one script, which a replica gets together.
#[derive(Clone)]
struct Effects {
    database: usize,
    clock: Duration,
    commands: Vec<Vec<Bytes>>,
}

struct Client {
    socket: Socket,
    database: Cell<usize>,
    /// Each with whether it is sharded.
    topics: RefCell<BTreeSet<(bool, Bytes)>>,
}

impl Client {
    fn send(&self, reply: &Reply) {
        let mut bytes = Vec::new();
        reply.write(&mut bytes);
        self.socket.send(bytes);
    }
}

fn push(kind: &str, topic: &[u8], last: Reply) -> Reply {
    Reply::Array(vec![Reply::text(kind), Reply::Bulk(topic.into()), last])
}

/// What a restart loses, besides data.
#[derive(Default)]
struct Run {
    id: u64,
    started: Duration,
    scripts: BTreeSet<Bytes>,
    script_flushes: u32,
    clients: Vec<Weak<Client>>,
    has_flushed: bool,
    evicted_keys: usize,
    was_promoted: bool,
    demoted: Option<Duration>,
}

pub struct Node {
    pub name: String,
    pub shard: usize,
    world: Rc<World>,
    network: Rc<Network>,
    slots: Option<Weak<dyn Slots>>,
    owner: Owner,
    /// Milliseconds by which its clock is ahead.
    pub skew: Cell<i64>,
    pub is_up: Cell<bool>,
    pub refuses_info: Cell<bool>,
    /// As a proxy before it may.
    pub hides_run_id: Cell<bool>,
    /// As a proxy before it may, too.
    pub refuses_keyless_scripts: Cell<bool>,
    pub refuses_script_exists: Cell<bool>,
    /// Without it, each process has the same addresses.
    pub has_aslr: Cell<bool>,
    run: RefCell<Run>,
    pub databases: RefCell<[Keyspace; 2]>,
    master: RefCell<Weak<Node>>,
    replicas: RefCell<Vec<Weak<Node>>>,
    history: Cell<u64>,
    offset: Cell<u64>,
    backlog_start: Cell<u64>,
    /// What its master has sent, and it has yet to apply.
    inbox: RefCell<VecDeque<Effects>>,
    pub is_link_stalled: Cell<bool>,
    inbox_changed: Notify,
}

impl Node {
    pub fn new(
        world: &Rc<World>,
        network: &Rc<Network>,
        name: String,
        shard: usize,
        slots: Option<Weak<dyn Slots>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            name,
            shard,
            world: world.clone(),
            network: network.clone(),
            slots,
            owner: world.new_owner(),
            skew: Cell::new(0),
            is_up: Cell::new(false),
            refuses_info: Cell::new(false),
            hides_run_id: Cell::new(false),
            refuses_keyless_scripts: Cell::new(false),
            refuses_script_exists: Cell::new(false),
            has_aslr: Cell::new(true),
            run: RefCell::default(),
            databases: RefCell::default(),
            master: RefCell::default(),
            replicas: RefCell::default(),
            history: Cell::new(0),
            offset: Cell::new(0),
            backlog_start: Cell::new(1),
            inbox: RefCell::default(),
            is_link_stalled: Cell::new(false),
            inbox_changed: Notify::new(),
        })
    }

    pub fn address(&self) -> Address {
        Address::Tcp {
            host: self.name.clone(),
            port: PORT,
        }
    }

    fn clock(&self) -> Duration {
        self.world.wall_clock(self.skew.get())
    }

    pub fn master(&self) -> Option<Rc<Self>> {
        self.master.borrow().upgrade()
    }

    /// Starts it with the data and the role that it has.
    pub fn start(self: &Rc<Self>) {
        let id = self.world.rng().u64(1 << 63..);
        self.run.replace(Run {
            id,
            started: self.clock(),
            ..Run::default()
        });
        self.history.set(id);
        self.is_up.set(true);
        let node = self.clone();
        self.network.listen(&self.address(), move |socket| {
            node.world
                .spawn_for(node.owner, Box::pin(node.clone().serve(socket)));
        });
        self.world
            .spawn_for(self.owner, Box::pin(self.clone().replicate()));
    }

    /// Its replicas lose what they have not yet received.
    pub fn kill(&self) {
        self.is_up.set(false);
        self.network.unlisten(&self.address());
        self.world.kill(self.owner);
        self.inbox.take();
        self.replicas()
            .iter()
            .for_each(|replica| drop(replica.inbox.take()));
    }

    pub fn replicas(&self) -> Vec<Rc<Self>> {
        let all = self.replicas.borrow();
        let is_own = |it: &Rc<Self>| {
            it.is_up.get() && it.master().is_some_and(|master| master.name == self.name)
        };
        all.iter()
            .filter_map(Weak::upgrade)
            .filter(is_own)
            .collect()
    }

    /// Becomes a replica, by a snapshot: what was announced in between is skipped.
    pub fn follow(self: &Rc<Self>, master: &Rc<Self>) {
        self.master.replace(Rc::downgrade(master));
        master
            .replicas
            .borrow_mut()
            .retain(|it| it.as_ptr() != Rc::as_ptr(self));
        master.replicas.borrow_mut().push(Rc::downgrade(self));
        self.databases.replace(master.databases.borrow().clone());
        self.history.set(master.history.get());
        self.offset.set(master.offset.get());
        self.backlog_start.set(master.offset.get() + 1);
        self.inbox.take();
    }

    pub fn demote(self: &Rc<Self>, master: &Rc<Self>) {
        self.run.borrow_mut().demoted = Some(self.world.now());
        self.follow(master);
    }

    /// Without INFO, a master that is promoted again before it is polled passes for the same, as the manual says.
    pub fn can_be_promoted(&self) -> bool {
        let is_recent = |demoted| self.world.now() < demoted + Duration::from_millis(1500);
        let has_run_id = !self.refuses_info.get() && !self.hides_run_id.get();
        has_run_id || !self.run.borrow().demoted.is_some_and(is_recent)
    }

    pub fn promote(&self) {
        self.master.take();
        self.inbox.take();
        let history = self.world.rng().u64(..);
        self.history.set(history);
        self.run.borrow_mut().was_promoted = true;
    }

    async fn replicate(self: Rc<Self>) {
        loop {
            self.inbox_changed.notified().await;
            self.world.pause(2).await;
            if !self.is_link_stalled.get() {
                self.catch_up();
            }
        }
    }

    /// Applies all that its master has sent.
    pub fn catch_up(&self) {
        for Effects {
            database,
            clock,
            commands,
        } in self.inbox.take()
        {
            for command in commands {
                self.apply(database, &command, clock);
            }
            self.offset.set(self.offset.get() + 1);
        }
    }

    fn pass_on(&self, effects: Effects) {
        if !effects.commands.is_empty() {
            self.offset.set(self.offset.get() + 1);
            for replica in self.replicas() {
                replica.inbox.borrow_mut().push_back(effects.clone());
                replica.inbox_changed.notify_one();
            }
        }
    }

    /// Runs a command of an operator's, or of Redis's own, in the first database.
    fn administer(&self, command: Vec<Bytes>) {
        let (database, clock) = (0, self.clock());
        self.apply(database, &command, clock);
        self.pass_on(Effects {
            database,
            clock,
            commands: vec![command],
        });
    }

    pub fn flush(&self) {
        self.administer(vec!["FLUSHALL".into()]);
    }

    pub fn evict(&self, key: Bytes) {
        self.run.borrow_mut().evicted_keys += 1;
        self.administer(vec!["DEL".into(), key]);
    }

    pub fn flush_scripts(&self) {
        let mut run = self.run.borrow_mut();
        run.scripts.clear();
        run.script_flushes += 1;
    }

    fn clients(&self) -> Vec<Rc<Client>> {
        self.run
            .borrow()
            .clients
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Ends the sharded subscriptions whose slot is no longer this shard's.
    pub fn drop_moved_topics(&self) {
        for client in self.clients() {
            client.topics.borrow_mut().retain(|(is_sharded, topic)| {
                let has_moved = *is_sharded && self.redirect(topic, false).is_some();
                if has_moved {
                    client.send(&push("sunsubscribe", topic, Reply::Int(0)));
                }
                !has_moved
            });
        }
    }

    fn redirect(&self, key: &[u8], needs_master: bool) -> Option<Reply> {
        let (shard, moved) = self.slots.as_ref()?.upgrade()?.locate(key);
        (shard != self.shard || (needs_master && self.master().is_some())).then_some(moved)
    }

    async fn serve(self: Rc<Self>, socket: Socket) {
        let client = Rc::new(Client {
            socket,
            database: Cell::new(0),
            topics: RefCell::default(),
        });
        self.run.borrow_mut().clients.push(Rc::downgrade(&client));
        while let Some(input) = client.socket.receive().await {
            let mut input = &input[..];
            while let Some(command) = next_command(&mut input) {
                client.send(&self.answer(&client, &command));
            }
        }
    }

    fn answer(self: &Rc<Self>, client: &Client, command: &[Bytes]) -> Reply {
        let name = str::from_utf8(&command[0]).unwrap();
        match (name, &command[1..]) {
            ("PING", []) => Reply::Ok,
            ("INFO", sections) => self.info(sections.first().map_or(b"default", |it| it)),
            ("SELECT", [database]) => {
                client.database.set(number(database) as usize);
                Reply::Ok
            }
            ("COMMAND", _) => Reply::Array(vec![Reply::Array(vec![Reply::text("spublish")])]),
            ("CLUSTER", [what]) if what == b"MYID" => Reply::text(&self.name),
            ("CLUSTER", [_slots]) => match self.slots.as_ref().and_then(Weak::upgrade) {
                Some(slots) => slots.map(),
                None => Reply::Error("ERR no cluster".into()),
            },
            ("SCRIPT", [what, source]) if what == b"LOAD" => {
                let hash = scripting::load(source);
                self.run.borrow_mut().scripts.insert(hash.clone());
                Reply::Bulk(hash)
            }
            ("SCRIPT", _) if self.refuses_script_exists.get() => Reply::Error("NOPERM no".into()),
            ("SCRIPT", [_exists, hashes @ ..]) => {
                let scripts = &self.run.borrow().scripts;
                Reply::Array(
                    hashes
                        .iter()
                        .map(|it| Reply::count(scripts.contains(it)))
                        .collect(),
                )
            }
            ("SUBSCRIBE" | "SSUBSCRIBE" | "UNSUBSCRIBE" | "SUNSUBSCRIBE", [topic]) => {
                let is_sharded = matches!(name, "SSUBSCRIBE" | "SUNSUBSCRIBE");
                if let Some(moved) = self.redirect(topic, false).filter(|_| is_sharded) {
                    return moved;
                }
                match name.contains("UN") {
                    true => client
                        .topics
                        .borrow_mut()
                        .remove(&(is_sharded, topic.clone())),
                    false => client
                        .topics
                        .borrow_mut()
                        .insert((is_sharded, topic.clone())),
                };
                push(&name.to_lowercase(), topic, Reply::Int(1))
            }
            ("EVALSHA", [hash, count, arguments @ ..]) => {
                let (keys, arguments) = arguments.split_at(number(count) as usize);
                match keys.first().and_then(|key| self.redirect(key, true)) {
                    Some(moved) => moved,
                    None if keys.is_empty() && self.refuses_keyless_scripts.get() => {
                        Reply::Error("ERR no key".into())
                    }
                    None if !self.run.borrow().scripts.contains(hash) => {
                        Reply::Error("NOSCRIPT none".into())
                    }
                    None => self.evaluate(client.database.get(), hash, arguments),
                }
            }
            ("EXISTS", [key]) => match self.redirect(key, true) {
                Some(moved) => moved,
                None => self.apply(client.database.get(), command, self.clock()),
            },
            ("DEL", [key]) => self.redirect(key, true).unwrap_or_else(|| {
                let (database, clock) = (client.database.get(), self.clock());
                let commands = vec![command.to_vec()];
                self.pass_on(Effects {
                    database,
                    clock,
                    commands,
                });
                self.apply(database, command, clock)
            }),
            _ => panic!("{name} is not simulated"),
        }
    }

    fn evaluate(self: &Rc<Self>, database: usize, hash: &[u8], arguments: &[Bytes]) -> Reply {
        let (node, clock, written) = (
            self.clone(),
            self.clock(),
            Rc::new(RefCell::new(Vec::new())),
        );
        let effects = written.clone();
        let call = move |command: Vec<Bytes>| match &command[0][..] {
            b"TIME" => Reply::Array(vec![
                Reply::text(clock.as_secs()),
                Reply::text(clock.subsec_micros()),
            ]),
            b"INFO" => node.info(&command[1]),
            b"ADDRESS" => {
                let run = node.run.borrow();
                let heap = if node.has_aslr.get() { run.id } else { 0 };
                Reply::text(heap ^ u64::from(run.script_flushes))
            }
            b"SHA1" => {
                let text = str::from_utf8(&command[1]).unwrap();
                Reply::text(::redis::Script::new(text).get_hash())
            }
            b"GET" if node.redirect(&command[1], true).is_some() => {
                Reply::Error("ERR non local key".into())
            }
            b"PUBSUB" => Reply::Array(vec![
                Reply::Nil,
                Reply::count(node.listeners(false, &command[2]).len()),
            ]),
            name if !is_write(name) => node.apply(database, &command, clock),
            name if node.master().is_some() && !name.ends_with(b"PUBLISH") => {
                Reply::Error("READONLY replica".into())
            }
            _ => {
                let reply = node.apply(database, &command, clock);
                effects.borrow_mut().push(command);
                reply
            }
        };
        let reply = scripting::run(hash, arguments, Rc::new(call));
        if self.master().is_none() {
            self.pass_on(Effects {
                database,
                clock,
                commands: written.take(),
            });
        }
        reply
    }

    fn listeners(&self, is_sharded: bool, topic: &[u8]) -> Vec<Rc<Client>> {
        let (mut clients, topic) = (self.clients(), (is_sharded, topic.to_vec()));
        clients.retain(|client| client.topics.borrow().contains(&topic));
        clients
    }

    fn apply(&self, database: usize, command: &[Bytes], clock: Duration) -> Reply {
        match &command[0][..] {
            b"FLUSHALL" => {
                self.databases.take();
                self.run.borrow_mut().has_flushed = true;
                Reply::Ok
            }
            name @ (b"PUBLISH" | b"SPUBLISH") => {
                let is_sharded = name == b"SPUBLISH";
                let kind = if is_sharded { "smessage" } else { "message" };
                let message = push(kind, &command[1], Reply::Bulk(command[2].clone()));
                let listeners = self.listeners(is_sharded, &command[1]);
                listeners.iter().for_each(|client| client.send(&message));
                Reply::count(listeners.len())
            }
            _ => self.databases.borrow_mut()[database].execute(command, clock),
        }
    }

    fn info(&self, section: &[u8]) -> Reply {
        if self.refuses_info.get() {
            return Reply::Error("NOPERM info".into());
        }
        let (run, clock, mut lines) = (self.run.borrow(), self.clock(), Vec::new());
        let has = |name: &str| section == name.as_bytes() || section == b"default";
        if has("server") {
            let uptime = clock.as_secs() - run.started.as_secs();
            lines.push(format!("uptime_in_seconds:{uptime}"));
            if !self.hides_run_id.get() {
                lines.push(format!("run_id:{:x}", run.id));
            }
            lines.push(format!("server_time_usec:{}", clock.as_micros()));
            lines.push(format!(
                "cluster_enabled:{}",
                u8::from(self.slots.is_some())
            ));
        }
        if has("stats") {
            lines.push(format!("evicted_keys:{}", run.evicted_keys));
        }
        if section == b"commandstats" && run.has_flushed {
            lines.push("cmdstat_flushall:calls=1".into());
        }
        if has("keyspace") {
            let used = (0..2).filter(|&index| !self.databases.borrow()[index].0.is_empty());
            lines.extend(used.map(|index| format!("db{index}:keys=1")));
        }
        if has("replication") {
            lines.push(match self.master() {
                // As in Redis, a link that has stalled is still up.
                Some(master) => format!(
                    "role:slave\r\nmaster_host:{}\r\nmaster_port:{PORT}\r\nmaster_link_status:{}",
                    master.name,
                    if master.is_up.get() { "up" } else { "down" }
                ),
                None => "role:master".into(),
            });
            lines.extend(
                self.replicas()
                    .iter()
                    .map(|it| format!("slave0:ip={},port={PORT}", it.name)),
            );
            lines.push(format!(
                "master_replid:{}\r\nmaster_repl_offset:{}\r\nsecond_repl_offset:{}\r\n\
                 repl_backlog_size:1\r\nrepl_backlog_first_byte_offset:{}",
                self.history.get(),
                self.offset.get(),
                if run.was_promoted { 1 } else { -1 },
                self.backlog_start.get(),
            ));
        }
        Reply::text(lines.join("\r\n"))
    }
}
