//! Records what publishers were answered and what subscribers got, and checks the guarantees:
//!
//! 1. An accepted message reaches every subscriber once, and in the order of publishing.
//! 2. A subscriber is never deaf, and skips nothing while it is connected.
//! 3. An id never names two messages, and a resume is complete or comes with a gap notice.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::{Rc, Weak};
use std::time::Duration;

use nchan_backend::Error;
use nchan_protocol::{MessageId, Position};
use tokio::sync::Notify;

use super::server::Server;
use super::world::World;

/// Where an id has to name only one message.
#[derive(Clone, Copy, PartialEq)]
pub enum Ids {
    /// On all servers together.
    Shared,
    /// On each server by itself.
    PerServer,
}

/// Moments are numbers from [`World::serial`].
struct Publish {
    channel: &'static str,
    began: u64,
    accepted: Option<u64>,
}

impl Publish {
    /// Whether it was accepted before the other began. Publishes that overlap may come in any order.
    fn precedes(&self, other: &Self) -> bool {
        self.accepted.is_some_and(|accepted| accepted < other.began)
    }
}

pub struct Model {
    world: Rc<World>,
    ids: Ids,
    /// Whether a subscriber may go on past a lost message, as long as it is told in the end.
    pub allows_late_notices: Cell<bool>,
    /// Whether a retry may be stored again. It then comes out of order, also for those who lack the first.
    pub may_lose_keys: Cell<bool>,
    /// A message's body is its index here.
    publishes: RefCell<Vec<Publish>>,
    /// By server (empty if ids are shared), channel and id, the message.
    named: RefCell<BTreeMap<(String, &'static str, MessageId), usize>>,
    deleted: RefCell<Vec<&'static str>>,
    subscribers: RefCell<Vec<Rc<Subscriber>>>,
}

impl Model {
    pub fn new(world: &Rc<World>, ids: Ids) -> Rc<Self> {
        let model = Rc::new(Self {
            world: world.clone(),
            ids,
            allows_late_notices: Cell::new(false),
            may_lose_keys: Cell::new(false),
            publishes: RefCell::default(),
            named: RefCell::default(),
            deleted: RefCell::default(),
            subscribers: RefCell::default(),
        });
        let kept = model.clone();
        world.at_end(move || drop(kept));
        model
    }

    /// Numbers a message that is about to be published. Its body has to be that number.
    pub fn publishing(&self, channel: &'static str, by: &str) -> usize {
        let mut publishes = self.publishes.borrow_mut();
        let (number, began) = (publishes.len(), self.world.serial());
        self.world
            .trace(format_args!("{by} publishes m{number} to {channel}"));
        publishes.push(Publish {
            channel,
            began,
            accepted: None,
        });
        number
    }

    /// An id of the second 0 stands for an answer that names none.
    pub fn answered(&self, number: usize, server: &Server, answer: Result<MessageId, Error>) {
        self.world
            .trace(format_args!("m{number} is answered {answer:?}"));
        if let Ok(id) = answer {
            let now = self.world.serial();
            self.publishes.borrow_mut()[number]
                .accepted
                .get_or_insert(now);
            if id.time != 0 {
                self.name(server, id, number);
            }
        }
    }

    pub fn deleting(&self, channel: &'static str) {
        self.world.trace(format_args!("{channel} is being deleted"));
        self.deleted.borrow_mut().push(channel);
    }

    fn name(&self, server: &Server, id: MessageId, number: usize) {
        let scope = match self.ids {
            Ids::Shared => String::new(),
            Ids::PerServer => server.name.clone(),
        };
        let key = (scope, self.publishes.borrow()[number].channel, id);
        let first = *self.named.borrow_mut().entry(key).or_insert(number);
        assert!(first == number, "{id} names both m{first} and m{number}");
    }

    pub(super) fn subscriber(self: &Rc<Self>, channel: &'static str) -> Rc<Subscriber> {
        let mut subscribers = self.subscribers.borrow_mut();
        let subscriber = Rc::new(Subscriber {
            channel,
            number: subscribers.len(),
            model: Rc::downgrade(self),
            since: Cell::new(None),
            received: RefCell::default(),
            notices: RefCell::default(),
            connections: Cell::new(0),
            deletes: Cell::new(0),
            hang_up: Notify::new(),
            away: Cell::default(),
        });
        subscribers.push(subscriber.clone());
        subscriber
    }

    /// Panics unless each subscriber has had, or been told that it may lack, every accepted
    /// message. Call it once the faults are over and there has been time to recover.
    pub fn assert_all_delivered(&self) {
        for subscriber in self.subscribers.borrow().iter() {
            assert!(
                subscriber.connections() > 0,
                "s{} never got in",
                subscriber.number
            );
            subscriber.assert_has(|_| true, "is deaf to");
        }
    }

    /// Whether [`Model::assert_all_delivered`] would pass, with every subscriber in a channel.
    pub fn is_all_delivered(&self) -> bool {
        let is_served =
            |it: &Rc<Subscriber>| it.since.get().is_some() && it.first_missing(|_| true).is_none();
        self.subscribers.borrow().iter().all(is_served)
    }

    /// Panics if a message has been stored, or answered, under two ids.
    pub fn assert_each_stored_once(&self) {
        let mut ids = BTreeMap::new();
        for ((scope, _, id), number) in self.named.borrow().iter() {
            if let Some(other) = ids.insert((scope.clone(), *number), *id) {
                panic!("m{number} is both {other} and {id}");
            }
        }
    }

    /// How many gap notices subscribers have had. Without a loss there should be none.
    pub fn notices(&self) -> usize {
        self.subscribers
            .borrow()
            .iter()
            .map(|it| it.notices.borrow().len())
            .sum()
    }
}

pub struct Subscriber {
    pub channel: &'static str,
    number: usize,
    model: Weak<Model>,
    /// When it first joined, or joined anew after a delete. It is owed what is published afterwards.
    since: Cell<Option<u64>>,
    received: RefCell<Vec<usize>>,
    /// When it was told of a gap.
    notices: RefCell<Vec<u64>>,
    connections: Cell<usize>,
    deletes: Cell<usize>,
    hang_up: Notify,
    away: Cell<Duration>,
}

impl Subscriber {
    fn model(&self) -> Rc<Model> {
        self.model.upgrade().expect("it lasts for the whole run")
    }

    /// The numbers of the messages that it has had since the channel was last deleted.
    pub fn messages(&self) -> Vec<usize> {
        self.received.borrow().clone()
    }

    /// How many times it has been let in.
    pub fn connections(&self) -> usize {
        self.connections.get()
    }

    /// How many times it has been told that the channel was deleted.
    pub fn deletes(&self) -> usize {
        self.deletes.get()
    }

    /// Closes its connection. It resumes a little more than `away` later.
    pub fn hang_up(&self, away: Duration) {
        self.trace(format_args!("hangs up"));
        self.away.set(away);
        self.hang_up.notify_waiters();
    }

    pub(super) async fn hung_up(&self) {
        self.hang_up.notified().await;
    }

    pub(super) fn time_away(&self) -> Duration {
        self.away.take()
    }

    pub(super) fn trace(&self, line: fmt::Arguments) {
        self.model()
            .world
            .trace(format_args!("s{} on {} {line}", self.number, self.channel));
    }

    pub(super) fn joined(&self, process: &str, from: Option<&Position>, has_gap: bool) {
        let from = from.map(|position| position.resumes_at(0).to_string());
        self.trace(format_args!(
            "joins {process} and wants {from:?}; gap: {has_gap}"
        ));
        let now = self.model().world.serial();
        self.since.set(self.since.get().or(Some(now)));
        self.connections.set(self.connections.get() + 1);
        self.notices.borrow_mut().extend(has_gap.then_some(now));
    }

    pub(super) fn deleted(&self) {
        self.trace(format_args!("gets 410"));
        let was_deleted = self.model().deleted.borrow().contains(&self.channel);
        assert!(was_deleted, "s{} gets 410 without a delete", self.number);
        self.deletes.update(|count| count + 1);
        self.since.take();
        self.received.take();
    }

    pub(super) fn received(&self, server: &Server, id: MessageId, body: &[u8]) {
        let (model, me) = (self.model(), self.number);
        let number = String::from_utf8_lossy(body)
            .trim()
            .parse()
            .expect("a body is a number");
        self.trace(format_args!("gets m{number} as {id}"));
        model.name(server, id, number);
        let publishes = model.publishes.borrow();
        let this = &publishes[number];
        assert_eq!(
            this.channel, self.channel,
            "s{me} gets another channel's m{number}"
        );
        // A client that was told of a gap knows that it may also see again what it had before.
        let is_told = self.was_told_since(this.began);
        for &earlier in self.received.borrow().iter().filter(|_| !is_told) {
            assert!(earlier != number, "s{me} gets m{number} twice");
            assert!(
                model.may_lose_keys.get() || !this.precedes(&publishes[earlier]),
                "s{me} gets m{number} after m{earlier}"
            );
        }
        if !model.allows_late_notices.get() {
            self.assert_has(|other| other.precedes(this), "silently skips");
        }
        self.received.borrow_mut().push(number);
    }

    fn was_told_since(&self, moment: u64) -> bool {
        self.notices
            .borrow()
            .last()
            .is_some_and(|&told| told > moment)
    }

    fn assert_has(&self, is_due: impl Fn(&Publish) -> bool, fault: &str) {
        if let Some(number) = self.first_missing(is_due) {
            panic!("s{} {fault} m{number}", self.number);
        }
    }

    /// An accepted message that `is_due`, which it lacks and has had no notice that can be about.
    fn first_missing(&self, is_due: impl Fn(&Publish) -> bool) -> Option<usize> {
        let (model, received) = (self.model(), self.received.borrow());
        let is_missing = |(number, publish): (usize, &Publish)| {
            let is_owed = publish.channel == self.channel
                && publish.accepted.is_some()
                && self.since.get().is_some_and(|since| since < publish.began);
            is_owed
                && is_due(publish)
                && !received.contains(&number)
                && !self.was_told_since(publish.began)
        };
        model
            .publishes
            .borrow()
            .iter()
            .enumerate()
            .position(is_missing)
    }
}
