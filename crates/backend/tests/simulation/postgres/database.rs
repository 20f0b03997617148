//! A PostgreSQL server that knows just the frames and statements that the backend sends.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use nchan_backend::Address;

use crate::sim::{Network, Socket, World};

pub struct Database {
    pub address: Address,
    pub is_standby: Cell<bool>,
    /// As behind a pooler in transaction mode: after each command, a client gives its process up.
    pub is_pooled: Cell<bool>,
    /// What each LISTEN takes.
    pub listen_time: Cell<Duration>,
    /// Counts the requests for a page of idempotency keys.
    pub asks: Cell<usize>,
    /// Nobody hears the next of them.
    pub drops_an_ask: Cell<bool>,
    world: Rc<World>,
    network: Rc<Network>,
    processes: RefCell<BTreeMap<i32, Rc<Process>>>,
    /// The processes that have no client, most recently used last.
    pool: RefCell<Vec<Rc<Process>>>,
    /// The open connections, each with its application's name.
    clients: RefCell<Vec<(String, Rc<Socket>)>>,
}

#[derive(Default)]
struct Process {
    id: i32,
    channels: RefCell<BTreeSet<String>>,
    client: RefCell<Option<Rc<Socket>>>,
    /// During a command, notifications wait here.
    held: RefCell<Option<Vec<u8>>>,
}

/// What one command does when it commits.
#[derive(Default)]
struct Transaction {
    /// Names, each with whether to listen to it. `*` stands for all.
    listens: Vec<(String, bool)>,
    notifications: Vec<(String, String)>,
    is_rolled_back: bool,
    asks_process_id: bool,
}

impl Database {
    pub fn start(world: &Rc<World>, network: &Rc<Network>, host: &str) -> Rc<Self> {
        let database = Rc::new(Self {
            address: Address::Tcp {
                host: host.into(),
                port: 5432,
            },
            is_standby: Cell::new(false),
            is_pooled: Cell::new(false),
            listen_time: Cell::default(),
            asks: Cell::new(0),
            drops_an_ask: Cell::new(false),
            world: world.clone(),
            network: network.clone(),
            processes: RefCell::default(),
            pool: RefCell::default(),
            clients: RefCell::default(),
        });
        database.run();
        database
    }

    pub fn run(self: &Rc<Self>) {
        let this = self.clone();
        self.network.listen(&self.address, move |socket| {
            this.world.spawn(this.clone().serve(Rc::new(socket)));
        });
    }

    pub fn stop(&self) {
        self.network.unlisten(&self.address);
        self.terminate("");
        self.processes.take();
        self.pool.take();
    }

    /// Ends the connections whose application's name ends like this.
    pub fn terminate(&self, name: &str) {
        self.clients.borrow_mut().retain(|(application, socket)| {
            let is_ended = application.ends_with(name);
            is_ended.then(|| socket.close());
            !is_ended
        });
    }

    /// Commits one notification.
    pub fn notify(&self, sender: i32, name: &str, payload: &str) {
        // In base64, these begin a first byte of 2: the number of that message.
        let is_ask = matches!(payload.as_bytes(), [b'A', b'g'..=b'v', ..]);
        if is_ask && name.ends_with(&"0".repeat(32)) {
            self.asks.update(|count| count + 1);
            if self.drops_an_ask.take() {
                return;
            }
        }
        let body = [
            &sender.to_be_bytes(),
            name.as_bytes(),
            b"\0",
            payload.as_bytes(),
            b"\0",
        ]
        .concat();
        for process in self.processes.borrow().values() {
            if process.channels.borrow().contains(name) {
                match (&mut *process.held.borrow_mut(), &*process.client.borrow()) {
                    (Some(held), _) => held.extend(frame(b'A', &body)),
                    (None, Some(client)) => client.send(frame(b'A', &body)),
                    (None, None) => {}
                }
            }
        }
    }

    fn is_open(&self, socket: &Rc<Socket>) -> bool {
        self.clients
            .borrow()
            .iter()
            .any(|(_, it)| Rc::ptr_eq(it, socket))
    }

    fn new_process(&self) -> Rc<Process> {
        let id = self.world.serial() as i32;
        let process = Rc::new(Process {
            id,
            ..Process::default()
        });
        self.processes.borrow_mut().insert(id, process.clone());
        process
    }

    async fn serve(self: Rc<Self>, socket: Rc<Socket>) {
        let Some(startup) = socket.receive().await else {
            return;
        };
        let mut parameters = startup[8..].split(|&byte| byte == 0);
        parameters.find(|&key| key == b"application_name");
        let application = String::from_utf8_lossy(parameters.next().unwrap()).into();
        self.clients
            .borrow_mut()
            .push((application, socket.clone()));
        let mut own = (!self.is_pooled.get()).then(|| self.new_process());
        let id = own.as_ref().map_or(-1, |process| process.id);
        let greeting = [
            frame(b'R', &[0; 4]),
            frame(b'S', b"server_encoding\0UTF8\0"),
            frame(b'K', &[id.to_be_bytes(), [0; 4]].concat()),
            frame(b'Z', b"I"),
        ];
        socket.send(greeting.concat());

        let (mut input, mut transaction) = (BytesMut::new(), Transaction::default());
        while let Some(bytes) = socket.receive().await {
            input.extend(bytes);
            while self.is_open(&socket) && !input.is_empty() {
                let (tag, length) = (input.get_u8(), input.get_u32() as usize);
                if !transaction.add(tag, input.split_to(length - 4).freeze()) {
                    continue;
                }
                let pooled = || self.pool.borrow_mut().pop();
                let process = own
                    .take()
                    .or_else(pooled)
                    .unwrap_or_else(|| self.new_process());
                process.client.replace(Some(socket.clone()));
                self.execute(&process, std::mem::take(&mut transaction), &socket)
                    .await;
                if self.is_pooled.get() {
                    process.client.take();
                    self.pool.borrow_mut().push(process);
                } else {
                    own = Some(process);
                }
            }
        }
        own.map(|process| self.processes.borrow_mut().remove(&process.id));
        self.clients
            .borrow_mut()
            .retain(|(_, it)| !Rc::ptr_eq(it, &socket));
    }

    async fn execute(&self, process: &Process, transaction: Transaction, socket: &Rc<Socket>) {
        let Transaction {
            listens,
            notifications,
            ..
        } = &transaction;
        process.held.replace(Some(Vec::new()));
        if !listens.is_empty() {
            self.world
                .sleep(self.listen_time.get() * listens.len() as u32)
                .await;
        }
        let mut answer = Vec::new();
        if self.is_standby.get() && listens.len() + notifications.len() > 0 {
            answer = frame(b'E', b"C25006\0Mcannot execute that during recovery\0\0");
        } else if transaction.asks_process_id {
            let id = process.id.to_string();
            answer = frame(
                b'D',
                &[&[0, 1, 0, 0, 0, id.len() as u8], id.as_bytes()].concat(),
            );
        } else if !transaction.is_rolled_back && self.is_open(socket) {
            for (name, is_on) in listens {
                let mut channels = process.channels.borrow_mut();
                match (name.as_str(), is_on) {
                    (_, true) => drop(channels.insert(name.clone())),
                    ("*", false) => channels.clear(),
                    (_, false) => drop(channels.remove(name)),
                }
            }
            // Equal notifications of one transaction are one.
            let mut seen = BTreeSet::new();
            for (name, payload) in notifications.iter().filter(|&it| seen.insert(it)) {
                self.notify(process.id, name, payload);
            }
        }
        socket.send([answer, process.held.take().unwrap(), frame(b'Z', b"I")].concat());
    }
}

impl Transaction {
    /// Takes a frame, and returns whether it ends the command.
    fn add(&mut self, tag: u8, mut body: Bytes) -> bool {
        match tag {
            b'Q' => {
                let sql = str::from_utf8(&body[..body.len() - 1]).unwrap();
                sql.split(';')
                    .for_each(|statement| self.add_statement(statement.trim()));
            }
            // The one prepared statement, with an array of names and one of payloads.
            b'B' => {
                body.advance(b"\0nchan_notify\0".len() + 6);
                let [names, payloads] = [(); 2].map(|()| text_array(&mut body));
                self.notifications.extend(names.into_iter().zip(payloads));
            }
            b'P' | b'E' | b'S' => {}
            _ => panic!("an unknown frame: {}", tag as char),
        }
        matches!(tag, b'Q' | b'S')
    }

    fn add_statement(&mut self, statement: &str) {
        let unquoted = |text: &str| String::from(text.trim_matches([' ', '"', '\'']));
        match statement.split_once(' ').unwrap_or((statement, "")) {
            ("LISTEN", name) => self.listens.push((unquoted(name), true)),
            ("UNLISTEN", name) => self.listens.push((unquoted(name), false)),
            ("NOTIFY", rest) => {
                let (name, payload) = rest.split_once(',').unwrap_or((rest, ""));
                self.notifications.push((unquoted(name), unquoted(payload)));
            }
            ("SELECT", "pg_backend_pid()") => self.asks_process_id = true,
            ("ROLLBACK", _) => self.is_rolled_back = true,
            ("" | "BEGIN" | "SET", _) => {}
            _ => panic!("an unknown statement: {statement}"),
        }
    }
}

/// Reads a parameter that is an array of one dimension, in binary.
fn text_array(body: &mut Bytes) -> Vec<String> {
    body.advance(16);
    let (count, _lower_bound) = (body.get_u32(), body.get_u32());
    let text = |_| {
        let length = body.get_u32() as usize;
        String::from_utf8(body.split_to(length).into()).unwrap()
    };
    (0..count).map(text).collect()
}

fn frame(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag], &(body.len() as u32 + 4).to_be_bytes()[..], body].concat()
}
