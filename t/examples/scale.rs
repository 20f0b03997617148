//! Prints what channels and subscribers cost one nginx worker, at two sizes. `scripts/scale` runs it.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use nchan_t::{Config, Connection, Nginx, Pid, Request, STATUS, Transport, Via};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

const CHANNELS: usize = 1_000_000;
/// Descriptors that nginx and this program need for other things.
const SPARE: usize = 100;
const BATCH: usize = 100;
const LOCATIONS: &str = "
    access_log off;
    keepalive_requests 10000000;
    nchan_message_buffer_length 1;
    location = /pub { nchan_publisher; nchan_channel_id $arg_id; nchan_message_timeout $arg_for; }
    location = /end { return 200 !; }
    location = /sub { nchan_subscriber; nchan_channel_id $arg_id; }
    location = /channels { nchan_channel_list; }
    location = /brief { nchan_subscriber; nchan_channel_id $arg_id; nchan_subscriber_timeout 10s; }";

struct Rig {
    nginx: Nginx,
    worker: Pid,
    count: usize,
}

impl Rig {
    fn start(count: usize, connections: usize) -> Self {
        let config = Config::new(LOCATIONS).server(STATUS).workers(1);
        let config = config.http("nchan_shared_memory_size 512m;");
        // nginx starts to close idle connections when no more than a sixteenth are free.
        let nginx = config
            .connections(connections + connections / 8 + SPARE)
            .start();
        let worker = nginx.workers()[0];
        Self {
            nginx,
            worker,
            count,
        }
    }

    /// The first number in a file of the worker's in `/proc`, after `label`.
    fn kernel_s(&self, file: &str, label: &str) -> u64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.worker)).unwrap();
        let (_, rest) = text.split_once(label).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    fn processor_time(&self) -> Duration {
        Duration::from_nanos(self.kernel_s("schedstat", ""))
    }

    /// Shared and private, in bytes.
    fn memory(&self) -> u64 {
        1024 * (self.nginx.status("shared memory used") + self.kernel_s("status", "RssAnon:"))
    }

    fn measure<T>(&self, what: &str, work: impl FnOnce() -> T) -> T {
        let (memory, time) = (self.memory(), self.processor_time());
        let result = work();
        let each = (self.processor_time() - time) / self.count as u32;
        let bytes = self.memory().saturating_sub(memory) / self.count as u64;
        println!("  {what:<28} {each:>9.2?} and {bytes:>5} bytes each");
        result
    }

    /// How long the worker and this thread have waited for a processor that other programs had.
    fn time_in_queue(&self) -> Duration {
        let of = |task: &str| {
            let text = fs::read_to_string(format!("/proc/{task}/schedstat")).unwrap();
            Duration::from_nanos(text.split(' ').nth(1).unwrap().parse().unwrap())
        };
        of(&self.worker.to_string()) + of("thread-self")
    }

    /// Asks for the status every millisecond until it has `line`, and reports the longest wait.
    fn probe_until(&self, line: &str) {
        self.probe(|status| status.contains(line));
    }

    fn probe(&self, is_enough: impl Fn(&str) -> bool) {
        let mut connection = self.nginx.connect(Via::Tcp).unwrap();
        let (begun, mut is_done) = (Instant::now(), false);
        let (mut longest, mut longest_net) = (Duration::ZERO, Duration::ZERO);
        while !is_done {
            assert!(begun.elapsed().as_secs() < 300, "it takes too long");
            sleep(Duration::from_millis(1));
            let (queued, start) = (self.time_in_queue(), Instant::now());
            let status = connection.exchange(&"/status".into()).unwrap();
            let wait = start.elapsed();
            longest = longest.max(wait);
            longest_net = longest_net.max(wait.saturating_sub(self.time_in_queue() - queued));
            is_done = is_enough(&status.text());
        }
        let what = "longest wait meanwhile";
        println!(
            "  {what:<28} {longest:>9.2?}, or {longest_net:.2?} without waiting for a processor"
        );
    }

    /// Publishes 64 bytes to each channel, to expire at `end`.
    fn publish_to_all(&self, connection: &mut Connection, end: Instant) {
        let rest = format!("HTTP/1.1\r\nHost: a\r\nContent-Length: 64\r\n\r\n{:64}", "");
        let (mut batch, mut buffer) = (Vec::new(), vec![0; 64 << 10]);
        for first in (0..self.count).step_by(BATCH) {
            let seconds = (end - Instant::now()).as_secs().max(1);
            batch.clear();
            for id in first..first + BATCH {
                write!(batch, "POST /pub?id={id:08}&for={seconds} {rest}").unwrap();
            }
            // The answer to this ends the batch. The status then shows whether all were stored.
            batch.extend(b"GET /end HTTP/1.1\r\nHost: a\r\n\r\n");
            connection.write_all(&batch).unwrap();
            loop {
                let length = connection.read(&mut buffer).unwrap();
                if buffer[..length].last().expect("an answer") == &b'!' {
                    break;
                }
            }
        }
    }

    fn subscribe_all(&self, target: impl Fn(usize) -> String) -> Vec<Socket> {
        let server = self.nginx.connect(Via::Tcp).unwrap();
        let server = server.socket().peer_addr().unwrap();
        let subscribe = |n: usize| {
            let mut socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            // One address has too few ports.
            let source = Ipv4Addr::new(127, 0, 1, 1 + (n / 5000) as u8);
            socket.bind(&SocketAddr::from((source, 0)).into()).unwrap();
            socket.connect(&server).unwrap();
            // Leaves no port in TIME_WAIT.
            socket.set_linger(Some(Duration::ZERO)).unwrap();
            socket.set_read_timeout(Some(nchan_t::patience())).unwrap();
            let request = Transport::WebSocket.request(target(n));
            socket.write_all(&request.to_bytes()).unwrap();
            expect(&socket, b"HTTP/1.1 101");
            socket
        };
        (0..self.count).map(subscribe).collect()
    }
}

fn expect(mut socket: &Socket, text: &[u8]) {
    let mut buffer = [0; 1024];
    let length = socket.read(&mut buffer).unwrap();
    assert!(memchr::memmem::find(&buffer[..length], text).is_some());
}

fn channels(count: usize) {
    println!("{count} channels, each with one message, which all expire within two seconds");
    let rig = Rig::start(count, 0);
    let mut connection = rig.nginx.connect(Via::Tcp).unwrap();
    let start = Instant::now();
    let much_later = start + Duration::from_secs(3600);
    rig.measure("publish", || {
        rig.publish_to_all(&mut connection, much_later)
    });
    // Now that it is known how long this takes, the messages are replaced by ones that end together.
    let end = Instant::now() + start.elapsed().mul_f64(1.5) + Duration::from_secs(2);
    rig.publish_to_all(&mut connection, end);
    assert_eq!(rig.nginx.status("stored messages"), count as u64);
    sleep(end - Instant::now());
    rig.measure("expire, with the probes", || {
        rig.probe_until("\nchannels: 0\n")
    });
}

fn list(count: usize) {
    println!("{count} channels, listed");
    let rig = Rig::start(count, 0);
    let mut connection = rig.nginx.connect(Via::Tcp).unwrap();
    rig.publish_to_all(&mut connection, Instant::now() + Duration::from_secs(3600));
    let mut ask = |query: &str| {
        let page = connection.exchange(&format!("/channels?{query}").into());
        serde_json::from_slice::<Value>(&page.unwrap().expect(200).body).unwrap()
    };
    for (query, expected) in [
        ("limit=1000", count),
        ("sort=bytes&limit=1000", 1000),
        ("sort=subscribers", 100),
        ("prefix=none", 0),
    ] {
        let all_pages = || {
            let (mut cursor, mut listed) = (Some(String::new()), 0);
            while let Some(from) = cursor {
                let page = ask(&format!("{query}&cursor={from}"));
                listed += page["channels"].as_array().unwrap().len();
                cursor = page["next"].as_str().map(String::from);
            }
            assert_eq!(listed, expected);
        };
        thread::scope(|scope| {
            let lister = scope.spawn(|| rig.measure(query, all_pages));
            rig.probe(|_| lister.is_finished());
        });
    }
}

fn subscribers(count: usize) {
    println!("{count} WebSocket subscribers of one channel");
    let rig = Rig::start(count, count);
    let sockets = rig.measure("subscribe", || rig.subscribe_all(|_| "/sub?id=a".into()));
    rig.measure("deliver a message", || {
        rig.nginx.publish("/pub?id=a&for=60", "hello");
        sockets.iter().for_each(|socket| expect(socket, b"hello"));
    });
    rig.measure("delete the channel", || {
        thread::scope(|scope| {
            scope.spawn(|| rig.probe_until("\nsubscribers: 0\n"));
            rig.nginx
                .request(Request::delete("/pub?id=a&for=60"))
                .expect(200);
        });
    });
    drop((sockets, rig));

    println!("{count} WebSocket subscribers, each of its own channel");
    let rig = Rig::start(count, count);
    let _sockets = rig.measure("subscribe", || {
        rig.subscribe_all(|n| format!("/brief?id={n}"))
    });
    println!("  time out");
    rig.probe_until("\nchannels: 0\n");
}

fn main() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let most = files.maximum.unwrap().min(1_000_000) as usize - SPARE;
    let parts = [
        ("channels", channels as fn(usize), CHANNELS),
        ("list", list, CHANNELS),
        ("subscribers", subscribers, most),
    ];
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    if let Some(name) = chosen
        .iter()
        .find(|name| parts.iter().all(|part| part.0 != *name))
    {
        eprintln!("{name} is none of channels, list and subscribers");
        std::process::exit(2);
    }
    for (name, part, count) in parts {
        if chosen.is_empty() || chosen.iter().any(|it| it == name) {
            [count / 10, count].into_iter().for_each(part);
        }
    }
}
