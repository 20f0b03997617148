//! Remembers the publishes that Redis has lately accepted, to ask the next master whether it has them.
//!
//! Redis answers before it saves or replicates, so a restart or a failover can lose a channel's
//! last messages without a trace. Only their publisher knows that they existed. For one that
//! is gone, see `publishers`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use nchan_protocol::MessageId;
use redis::Value;
use tokio::sync::Notify;

use super::key::Key;
use super::pool::Pool;
use super::routes::is_same_server;
use super::script::Script;
use super::session::{Session, short_name};
use super::stats::Kind;

/// How long a publish is remembered while its master stays. It is less than Redis remembers a
/// delete, which would otherwise look like a loss.
pub const MEMORY: Duration = Duration::from_secs(30);
const TIDY_INTERVAL: Duration = Duration::from_secs(5);
/// In channels.
const CAPACITY: usize = 16_384;
/// A list of fewer publishes is not worth compacting.
const SHORT: usize = 1024;

#[derive(Clone)]
struct Publish {
    key: Key,
    id: MessageId,
    /// The `run_id` of the master that accepted it. Only a later one of the same replaces it.
    master: Rc<str>,
    /// That of the last master that has been asked about it since, if any.
    asked: Option<Rc<str>>,
    expires: Duration,
}

impl Publish {
    fn is_known_to(&self, master: &Session) -> bool {
        *self.asked.as_ref().unwrap_or(&self.master) == master.identity().run_id
    }
}

/// For each channel and master, the latest publish.
#[derive(Default)]
struct Latest(BTreeMap<(Key, Rc<str>), Publish>);

impl Latest {
    fn add(&mut self, publish: Publish) {
        let name = (publish.key.clone(), publish.master.clone());
        if self.0.get(&name).is_none_or(|it| it.id <= publish.id) {
            self.0.insert(name, publish);
        }
    }
}

/// Adds a publish at the end of a list that goes from old to new. Tells whether others had to make room.
fn append(publishes: &mut VecDeque<Publish>, publish: Publish) -> bool {
    let is_replaced = |last: &mut Publish| {
        last.key == publish.key && last.master == publish.master && last.id <= publish.id
    };
    publishes.pop_back_if(is_replaced);
    publishes.push_back(publish);
    // The list grows with the number of channels, and not with the rate of publishes.
    publishes.len() >= publishes.capacity().clamp(SHORT, 2 * CAPACITY) && {
        compact(publishes);
        publishes.reserve((3 * publishes.len()).min(CAPACITY));
        publishes.len() >= CAPACITY
    }
}

/// Drops what later publishes have replaced. So a few busy channels cannot crowd out the others, and
/// a publish pays for no search.
fn compact(publishes: &mut VecDeque<Publish>) {
    let mut highest = HashMap::with_capacity(publishes.len().min(CAPACITY));
    let mut is_kept = Vec::with_capacity(publishes.len());
    for publish in publishes.iter().rev() {
        is_kept.push(
            highest.len() < CAPACITY && {
                let id = highest
                    .entry((&publish.key, Rc::as_ptr(&publish.master)))
                    .or_default();
                std::mem::replace(id, publish.id.max(*id)) < publish.id
            },
        );
    }
    publishes.retain(|_| is_kept.pop() == Some(true));
}

pub struct Accepted {
    pool: Rc<Pool>,
    publishes: RefCell<VecDeque<Publish>>,
    /// Those that a new master is being asked about.
    in_question: RefCell<Latest>,
    /// When the latest publish was made that it may have dropped for lack of room.
    dropped: Cell<Option<Duration>>,
    /// When a master was last found to lack a publish.
    found_loss: Cell<Option<Duration>>,
    /// Asks for the checks that are due to be made now.
    pub check_now: Notify,
}

impl Accepted {
    pub fn start(pool: Rc<Pool>) -> Rc<Self> {
        let accepted = Rc::new(Self {
            pool,
            publishes: RefCell::default(),
            in_question: RefCell::default(),
            dropped: Cell::default(),
            found_loss: Cell::default(),
            check_now: Notify::new(),
        });
        accepted
            .pool
            .context
            .host
            .spawn(Box::pin(accepted.clone().run()));
        accepted
    }

    pub fn note(&self, key: Key, id: MessageId, master: &Session, now: Duration) {
        let (master, expires) = (master.identity().run_id.clone(), now + MEMORY);
        let publish = Publish {
            key,
            id,
            master,
            asked: None,
            expires,
        };
        let mut publishes = self.publishes.borrow_mut();
        if append(&mut publishes, publish) {
            let oldest = publishes
                .iter()
                .map(|it| it.expires.saturating_sub(MEMORY))
                .min();
            self.dropped.set(oldest);
        }
    }

    /// Whether `master` has been asked about all of its slots' publishes that it can remember.
    pub fn is_checked_on(&self, master: &Session) -> bool {
        let is_due = |publish: &Publish| {
            let owner = || self.pool.master(publish.key.slot());
            !publish.is_known_to(master) && owner().is_some_and(|it| is_same_server(&it, master))
        };
        let (publishes, in_question) = (self.publishes.borrow(), self.in_question.borrow());
        !publishes.iter().chain(in_question.0.values()).any(is_due)
    }

    /// Whether it has had room for all publishes from that moment on.
    pub fn remembers_since(&self, moment: Duration) -> bool {
        self.dropped.get().is_none_or(|dropped| dropped < moment)
    }

    pub fn has_found_loss_since(&self, moment: Duration) -> bool {
        self.found_loss.get() >= Some(moment)
    }

    async fn run(self: Rc<Self>) {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        loop {
            let asked = pool.changed.notified().or(self.check_now.notified());
            host.timeout(TIDY_INTERVAL, asked).await;
            let (now, mut to_check) = (host.now(), Latest::default());
            for publish in self.publishes.take() {
                match pool.master(publish.key.slot()) {
                    Some(master) if !publish.is_known_to(&master) => to_check.add(publish),
                    Some(_) if now > publish.expires => {}
                    _ => self.publishes.borrow_mut().push_back(publish),
                }
            }
            for publish in to_check.0.into_values() {
                self.in_question.borrow_mut().add(publish.clone());
                host.spawn(Box::pin(self.clone().check(publish)));
            }
        }
    }

    /// See `check.lua`.
    async fn check(self: Rc<Self>, mut publish: Publish) {
        let (pool, key) = (&self.pool, &publish.key);
        let build = |_: &Rc<Session>, _: Option<&Session>| {
            let mut command = pool.script(Script::Check, key);
            command.arg(key.as_bytes()).arg(publish.id.to_string());
            command.arg(short_name(&publish.master));
            command
        };
        let answer = pool.run_on_master(pool.call(Kind::Other, key), build).await;
        self.in_question
            .borrow_mut()
            .0
            .remove(&(key.clone(), publish.master.clone()));
        // This master may lose the answer in its turn, so the next one is asked too.
        if let Ok((is_lost, master)) = answer {
            if is_lost == Value::Int(1) {
                self.found_loss.set(Some(pool.context.host.now()));
            }
            publish.asked = Some(master.identity().run_id.clone());
            publish.expires = pool.context.host.now() + MEMORY;
        }
        self.publishes.borrow_mut().push_front(publish);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::interface::Channel;

    /// The list after a publish to each of these channels, whose tags count up.
    fn list_after(channels: impl Iterator<Item = usize>) -> VecDeque<Publish> {
        let (mut publishes, master) = (VecDeque::new(), Rc::<str>::from("master"));
        for (tag, channel) in (0..).zip(channels) {
            let (group, id) = (&b""[..], &channel.to_string().into_bytes());
            let publish = Publish {
                key: Key::new(b"", Channel { group, id }).unwrap(),
                id: MessageId { time: 1, tag },
                master: master.clone(),
                asked: None,
                expires: Duration::ZERO,
            };
            append(&mut publishes, publish);
        }
        publishes
    }

    #[test]
    fn busy_channels_do_not_crowd_out_a_quiet_one() {
        let busy = [1, 2].into_iter().cycle().take(5 * CAPACITY);
        let list = list_after([0].into_iter().chain(busy));
        assert_eq!((list[0].key.name(), list[0].id.tag), (&b"/0"[..], 0));
        assert!(list.capacity() <= SHORT);
    }

    #[test]
    fn of_too_many_channels_the_latest_are_kept() {
        let list = list_after(0..2 * CAPACITY);
        let tags = list.iter().map(|it| it.id.tag as usize);
        assert!(tags.eq(CAPACITY..2 * CAPACITY));
    }
}
