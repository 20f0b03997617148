//! Redis servers, sentinels and clusters as child processes on loopback.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::{env, thread};

use nchan_t::{Port, Signal, note, patience, signal, wait_for, wait_until};
use redis::{Connection, FromRedisValue, RedisResult, ToRedisArgs};
use tempfile::TempDir;

use super::key;

pub struct Redis {
    process: Mutex<Option<Child>>,
    directory: TempDir,
    /// Its own, and the one 10,000 above, which a cluster node takes too.
    ports: [Port; 2],
    is_sentinel: bool,
}

fn server_command() -> Command {
    Command::new(env::var("TEST_REDIS_SERVER").unwrap_or("redis-server".into()))
}

/// Whether the server under test is too old for sharded pub/sub, and for host names in a cluster.
pub fn is_redis_6() -> bool {
    let version = server_command().arg("--version").output();
    version.is_ok_and(|it| String::from_utf8_lossy(&it.stdout).contains(" v=6."))
}

impl Redis {
    pub fn start() -> Self {
        Self::with("")
    }

    /// With more lines in its configuration. There, `$PORT` is its port.
    pub fn with(settings: &str) -> Self {
        let base = "save ''\nrepl-diskless-sync-delay 0\n";
        Self::launch(&format!("{base}{settings}"), false)
    }

    pub fn replica_of(master: &Self) -> Self {
        let replica = Self::with(&format!("replicaof 127.0.0.1 {}", master.port()));
        replica.wait_for_info("master_link_status:up");
        master.wait_for_info(&format!("port={},state=online", replica.port()));
        replica
    }

    pub fn sentinel_of(master: &Self) -> Self {
        let port = master.port();
        let settings = format!(
            "sentinel monitor main 127.0.0.1 {port} 1
            sentinel down-after-milliseconds main 1000
            sentinel failover-timeout main 5000"
        );
        Self::launch(&settings, true)
    }

    fn launch(settings: &str, is_sentinel: bool) -> Self {
        let ports = wait_for("two free ports", || {
            let port = Port::reserve();
            let bus = Port::claim(port.address().port().checked_add(10_000)?)?;
            Some([port, bus])
        });
        let redis = Self {
            process: Mutex::default(),
            directory: TempDir::with_prefix("nchan-t-redis-").unwrap(),
            ports,
            is_sentinel,
        };
        // The tests come in by the socket, whatever the port is set up for.
        let socket = redis.path("redis.sock");
        let text = format!("bind 127.0.0.1\nport $PORT\nunixsocket {socket:?}\n{settings}\n");
        let text = text.replace("$PORT", &redis.port().to_string());
        fs::write(redis.path("redis.conf"), text).unwrap();
        redis.run();
        redis
    }

    /// Starts it again after `kill`, and waits until it answers.
    pub fn run(&self) {
        let mut options = File::options();
        let log = options.create(true).append(true).open(self.path("log"));
        let child = server_command()
            .arg("redis.conf")
            .args(self.is_sentinel.then_some("--sentinel"))
            .current_dir(self.path(""))
            .stdout(log.unwrap())
            .spawn();
        *self.process.lock().unwrap() = Some(child.expect("redis-server runs"));
        wait_until("Redis to answer", || {
            let answer = self.try_query::<String>(&["PING"]);
            answer.map_or_else(|error| error.code() == Some("NOAUTH"), |_| true)
        });
    }

    pub fn kill(&self) {
        if let Some(mut child) = self.process.lock().unwrap().take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn signal(&self, which: Signal) {
        let process = self.process.lock().unwrap();
        signal(process.as_ref().unwrap().id() as i32, which);
    }

    pub fn port(&self) -> u16 {
        self.ports[0].address().port()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn directive(&self) -> String {
        format!("nchan_redis_server 127.0.0.1:{};", self.port())
    }

    pub fn connect(&self) -> RedisResult<Connection> {
        let url = format!("unix://{}", self.path("redis.sock").display());
        let connection = redis::Client::open(url)?.get_connection()?;
        connection.set_read_timeout(Some(patience()))?;
        Ok(connection)
    }

    pub fn try_query<T: FromRedisValue>(&self, command: impl ToRedisArgs) -> RedisResult<T> {
        redis::Cmd::new().arg(command).query(&mut self.connect()?)
    }

    /// Runs a command whose arguments have no spaces.
    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: impl AsRef<str>) -> T {
        let words: Vec<_> = command.as_ref().split(' ').collect();
        self.try_query(words).unwrap()
    }

    #[track_caller]
    pub fn call(&self, command: impl AsRef<str>) {
        self.query::<redis::Value>(command);
    }

    #[track_caller]
    pub fn wait_for_info(&self, text: &str) {
        wait_until(text, || self.query::<String>("INFO ALL").contains(text));
    }

    /// How many connections have a plain subscription to the channel's announcements.
    pub fn listeners(&self, channel: &str) -> u64 {
        let command = format!("PUBSUB NUMSUB {}", key(channel, ":pubsub"));
        self.query::<(String, u64)>(command).1
    }

    /// The bodies in the channel's buffer, oldest first.
    pub fn buffer(&self, channel: &str) -> Vec<String> {
        let ids: Vec<String> = self.query(format!("LRANGE {} 0 -1", key(channel, ":messages")));
        let mut reads = redis::pipe();
        for id in ids.iter().rev() {
            reads.hget(key(channel, &format!(":msg:{id}")), "data");
        }
        match ids.is_empty() {
            true => Vec::new(),
            false => reads.query(&mut self.connect().unwrap()).unwrap(),
        }
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
        if thread::panicking() {
            self.directory.disable_cleanup(true);
            note(format_args!("Redis's log is {:?}", self.path("log")));
        }
    }
}

/// Three masters, each with a third of the slots.
pub struct Cluster(pub Vec<Redis>);

const NODE: &str = "cluster-enabled yes
    cluster-node-timeout 2000
    cluster-require-full-coverage no
    cluster-replica-validity-factor 0";

impl Cluster {
    pub fn start() -> Self {
        let cluster = Self((0..3).map(|_| Redis::with(NODE)).collect());
        for (index, node) in cluster.0.iter().enumerate() {
            let slots = (0..16_384).filter(|slot| slot * 3 / 16_384 == index);
            let slots: Vec<_> = slots.collect();
            node.try_query::<()>(("CLUSTER", "ADDSLOTS", slots))
                .unwrap();
            node.call(format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        }
        for node in &cluster.0[1..] {
            cluster.0.iter().for_each(|other| meet(node, other));
        }
        cluster.wait_for("cluster_slots_ok:16384");
        cluster.wait_for("cluster_state:ok");
        cluster
    }

    /// Adds a replica of the first master, as the last node.
    pub fn with_replica(mut self) -> Self {
        let replica = Redis::with(NODE);
        self.0.iter().for_each(|node| meet(&replica, node));
        let master = id(&self.0[0]);
        let replicate = ["CLUSTER", "REPLICATE", &master];
        wait_until("the replica to know its master", || {
            replica.try_query::<()>(&replicate).is_ok()
        });
        replica.wait_for_info("master_link_status:up");
        self.0[0].wait_for_info("state=online");
        self.0.push(replica);
        for node in &self.0 {
            wait_until("every node to know the replica", || {
                let replicas = node.try_query::<Vec<String>>(&["CLUSTER", "REPLICAS", &master]);
                replicas.is_ok_and(|all| all.iter().any(|it| it.ends_with(" connected")))
            });
        }
        self
    }

    fn wait_for(&self, text: &str) {
        for node in &self.0 {
            wait_until(text, || node.query::<String>("CLUSTER INFO").contains(text));
        }
    }

    /// Only the second master; the others are to be discovered.
    pub fn directive(&self) -> String {
        self.0[1].directive()
    }

    pub fn slot(&self, channel: &str) -> usize {
        self.0[1].query(format!("CLUSTER KEYSLOT {}", key(channel, "")))
    }

    /// A channel of each master, in their order.
    pub fn channels(&self) -> [String; 3] {
        [0, 1, 2].map(|index| {
            let mut names = (0..).map(|number| format!("c{number}"));
            names
                .find(|name| self.slot(name) * 3 / 16_384 == index)
                .unwrap()
        })
    }

    /// Moves a channel's slot as redis-cli does, calling `keys_moved` before the change of owner.
    pub fn move_slot(&self, channel: &str, from: usize, to: usize, keys_moved: impl FnOnce()) {
        let (slot, source, target) = (self.slot(channel), &self.0[from], &self.0[to]);
        target.call(format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(source)));
        source.call(format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(target)));
        loop {
            let keys: Vec<String> = source.query(format!("CLUSTER GETKEYSINSLOT {slot} 10"));
            if keys.is_empty() {
                break;
            }
            let (port, keys) = (target.port(), keys.join(" "));
            source.call(format!("MIGRATE 127.0.0.1 {port}  0 10000 KEYS {keys}"));
        }
        keys_moved();
        for node in [target, source] {
            node.call(format!("CLUSTER SETSLOT {slot} NODE {}", id(target)));
        }
    }
}

fn id(node: &Redis) -> String {
    node.query("CLUSTER MYID")
}

fn meet(node: &Redis, other: &Redis) {
    if node.port() != other.port() {
        node.call(format!("CLUSTER MEET 127.0.0.1 {}", other.port()));
    }
}
