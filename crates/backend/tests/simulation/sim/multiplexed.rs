//! A subscriber of several channels, which resumes them all by one id as nginx's endpoints let it.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_backend::Interest;
use nchan_hub::{Hub, Progress};
use nchan_protocol::Position;
use nchan_store::{Admission, Key, ReadLimit, Start};
use tokio::sync::{Notify, oneshot};

use super::client::{OnDrop, channel};
use super::model::{Model, Subscriber};
use super::server::{Process, Server};

const ONE: ReadLimit = ReadLimit {
    messages: 1,
    bytes: usize::MAX,
};

struct Client {
    /// To the model, it is one subscriber for each channel.
    parts: Vec<Rc<Subscriber>>,
    interest: Interest,
    /// As text, so that it keeps only what an id can say.
    id: RefCell<Vec<u8>>,
}

/// Starts a subscriber that often hangs up after a message, and at once resumes on any of `servers`.
pub fn subscribe_multiplexed(
    model: &Rc<Model>,
    servers: &[Rc<Server>],
    names: &[&'static str],
    interest: Interest,
) {
    let client = Rc::new(Client {
        parts: names.iter().map(|name| model.subscriber(name)).collect(),
        interest,
        id: RefCell::default(),
    });
    let (servers, world) = (servers.to_vec(), servers[0].world.clone());
    world.clone().spawn(async move {
        loop {
            if let Some(process) = world.pick(&servers).any_worker() {
                let (client, owner) = (client.clone(), process.clients);
                let (connected, closed) = oneshot::channel::<()>();
                let connection = async move {
                    client.stream(&process).await;
                    drop(connected);
                };
                world.spawn_for(owner, Box::pin(connection));
                closed.await.ok();
            }
            world.sleep(super::ms(*world.pick(&[1, 1, 50]))).await;
        }
    });
}

impl Client {
    fn keep(&self, position: &Position) {
        self.id.borrow_mut().clear();
        position.write(&mut self.id.borrow_mut());
        self.parts[0].trace(format_args!("has {}", self.id.borrow().escape_ascii()));
    }

    async fn stream(&self, process: &Rc<Process>) -> Option<()> {
        let (server, backend) = (process.server(), process.backend());
        let resumed = Position::parse(&self.id.borrow()).expect("an id reads back");
        let mut followings = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            let interest = Interest {
                position: resumed.as_ref().and_then(|it| it.last_delivered(index)),
                ..self.interest
            };
            followings.push(backend.follow(channel(part.channel), interest).await.ok()?);
        }
        if let Some(position) = &resumed {
            let names = Vec::from_iter(self.parts.iter().map(|part| channel(part.channel)));
            backend.reach_second(&names, position).await.ok()?;
        }
        let changed = Rc::new(Notify::new());
        let waker = changed.clone();
        let handle = server.open_store(move || waker.notify_one());
        let hub = RefCell::new(Hub::new(handle.worker.clone()));
        let (reader, now) = (hub.borrow_mut().open(()), || server.unix_time());
        let _leaving = OnDrop(|| hub.borrow_mut().close(reader, now()));
        for (index, part) in self.parts.iter().enumerate() {
            let key = Key {
                space: backend.space(),
                group: b"",
                id: part.channel.as_bytes(),
            };
            let start = (resumed.as_ref()).map_or(Start::Nth(1), |it| Start::resuming(it, index));
            let joined = (hub.borrow_mut()).join(reader, key, start, &Admission::default(), now());
            part.joined(&process.name, None, joined.expect("the store has room"));
        }
        if resumed.is_none() {
            self.keep(&hub.borrow().starting_position(reader, now()));
        }
        let mut position = resumed.unwrap_or_else(|| Position::start(self.parts.len()));
        hub.borrow().track_channels(reader, &mut position, now());
        loop {
            let mut has_delivered = false;
            hub.borrow_mut().refresh();
            while hub.borrow_mut().next_due(now()).is_some() {}
            hub.borrow().note_order(reader, &mut position);
            let progress = hub
                .borrow_mut()
                .read(reader, ONE, now(), |index, run, range| {
                    let id = run.items()[range.start].id;
                    self.parts[index].received(&server, id, run.message(range.start).body);
                    position.advance(index, id);
                    self.keep(&position);
                    has_delivered = true;
                });
            for orphan in hub.borrow_mut().take_orphans() {
                backend.feed_ended(channel(str::from_utf8(&orphan.id).unwrap()));
            }
            match progress.unwrap() {
                _ if has_delivered && server.world.one_in(2) => return None,
                Progress::Ended { .. } => return None,
                Progress::Behind => {}
                Progress::CaughtUp => changed.notified().await,
            }
        }
    }
}
