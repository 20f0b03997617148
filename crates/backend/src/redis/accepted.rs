//! Remembers the publishes that Redis has lately accepted, to ask the next master whether it has them.
//!
//! Redis answers before it saves or replicates, so a restart or a failover can lose a channel's
//! last messages without a trace. Only their publisher knows that they existed, so a worker that
//! exits leaves its list in the store, for the workers that follow it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::channel::RESERVED_GROUP;
use nchan_protocol::{Message, MessageId};
use serde::{Deserialize, Serialize};

use super::key::Key;
use super::pool::Pool;
use super::script::Script;
use super::session::Session;
use super::stats::Kind;
use crate::interface::{Channel, Publication, RetentionOptions};
use crate::local::Local;

/// How long a publish is remembered while its master stays. It is less than Redis remembers a
/// delete, which would otherwise look like a loss.
const MEMORY: Duration = Duration::from_secs(30);
const TIDY_INTERVAL: Duration = Duration::from_secs(5);
/// In channels.
const CAPACITY: usize = 16_384;

/// Where exiting workers leave their lists, a part in each message.
const LISTS: Channel = Channel {
    group: RESERVED_GROUP,
    id: b"accepted",
};
const PART: usize = 128;

#[derive(Clone)]
struct Publish {
    key: Key,
    id: MessageId,
    /// The `run_id` of the master that had it.
    master: Rc<str>,
    expires: Duration,
}

/// A [`Publish`] in the store. Processes share no clock, so it has the time that is left.
#[derive(Serialize, Deserialize)]
struct Stored<'a>(Key, [u32; 2], &'a str, Duration);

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

/// Adds a publish at the end of a list that goes from old to new.
fn append(publishes: &mut VecDeque<Publish>, publish: Publish) {
    let is_replaced = |last: &mut Publish| {
        last.key == publish.key && last.master == publish.master && last.id <= publish.id
    };
    publishes.pop_back_if(is_replaced);
    publishes.push_back(publish);
    compact(publishes);
}

/// Once the list is long, drops what later publishes have replaced. So a few busy channels cannot
/// crowd out the others, and a publish pays for no search.
fn compact(publishes: &mut VecDeque<Publish>) {
    if publishes.len() < 2 * CAPACITY {
        return;
    }
    let mut highest = HashMap::with_capacity(CAPACITY);
    let mut is_kept = Vec::with_capacity(publishes.len());
    for publish in publishes.iter().rev() {
        is_kept.push(
            highest.len() < CAPACITY && {
                let id = highest.entry((&publish.key, &publish.master)).or_default();
                std::mem::replace(id, publish.id.max(*id)) < publish.id
            },
        );
    }
    publishes.retain(|_| is_kept.pop() == Some(true));
}

pub struct Accepted {
    pool: Rc<Pool>,
    local: Rc<dyn Local>,
    publishes: RefCell<VecDeque<Publish>>,
    /// Those that a new master is being asked about.
    in_question: RefCell<Latest>,
    /// The last message that it has read of [`LISTS`].
    inherited: Cell<MessageId>,
}

impl Accepted {
    pub fn start(pool: Rc<Pool>, local: Rc<dyn Local>) -> Rc<Self> {
        let accepted = Rc::new(Self {
            pool,
            local,
            publishes: RefCell::default(),
            in_question: RefCell::default(),
            inherited: Cell::default(),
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
            expires,
        };
        append(&mut self.publishes.borrow_mut(), publish);
    }

    /// To be called as the worker exits, after its last publish.
    pub fn hand_over(&self) {
        self.inherit();
        let (mut latest, now) = (self.in_question.take(), self.pool.context.host.now());
        self.publishes
            .take()
            .into_iter()
            .for_each(|it| latest.add(it));
        let stored = latest.0.values().map(|it| {
            let left = it.expires.saturating_sub(now);
            Stored(it.key.clone(), [it.id.time, it.id.tag], &it.master, left)
        });
        let retention = RetentionOptions {
            buffer_length: u32::MAX,
            // Each worker looks at least twice in this time.
            timeout: 2 * TIDY_INTERVAL.as_secs() as u32 + 1,
            ..RetentionOptions::default()
        };
        for part in Vec::from_iter(stored).chunks(PART) {
            let body = &postcard::to_vec(part).expect("it has an encoding");
            let message = Message {
                body,
                ..Message::default()
            };
            // A store that is full logs that.
            (self
                .local
                .append(LISTS, None, &Publication::new(message, retention)))
            .ok();
        }
    }

    /// Takes up the lists that have been left since it last looked.
    fn inherit(&self) {
        let (read, now) = (self.inherited.get(), self.pool.context.host.now());
        if self.local.state(LISTS).info.last_id <= read {
            return;
        }
        let mut latest = Latest::default();
        self.local.read(LISTS, &mut |id, body| {
            let part = (id > read).then(|| postcard::from_bytes::<Vec<Stored>>(body).ok());
            for Stored(key, [time, tag], master, left) in part.flatten().unwrap_or_default() {
                let (id, master, expires) = (MessageId { time, tag }, master.into(), now + left);
                latest.add(Publish {
                    key,
                    id,
                    master,
                    expires,
                });
            }
            self.inherited.set(id);
        });
        let mut publishes = self.publishes.borrow_mut();
        for publish in latest.0.into_values() {
            publishes.push_front(publish);
        }
        compact(&mut publishes);
    }

    async fn run(self: Rc<Self>) {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        loop {
            host.timeout(TIDY_INTERVAL, pool.changed.notified()).await;
            self.inherit();
            let (now, mut to_check) = (host.now(), Latest::default());
            for publish in self.publishes.take() {
                match pool.master(publish.key.slot()) {
                    Some(master) if master.identity().run_id != publish.master => {
                        to_check.add(publish)
                    }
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
            command
        };
        let answer = pool.run_on_master(pool.call(Kind::Other, key), build).await;
        self.in_question
            .borrow_mut()
            .0
            .remove(&(key.clone(), publish.master.clone()));
        // This master may lose the answer in its turn, so the next one is asked too.
        if let Ok((_, master)) = answer {
            publish.master = master.identity().run_id.clone();
            publish.expires = pool.context.host.now() + MEMORY;
        }
        self.publishes.borrow_mut().push_front(publish);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The list after a publish to each of these channels, whose tags count up.
    fn list_after(channels: impl Iterator<Item = usize>) -> VecDeque<Publish> {
        let mut publishes = VecDeque::new();
        for (tag, channel) in (0..).zip(channels) {
            let (group, id) = (&b""[..], &channel.to_string().into_bytes());
            let publish = Publish {
                key: Key::new(b"", Channel { group, id }).unwrap(),
                id: MessageId { time: 1, tag },
                master: "master".into(),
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
        assert!(list.len() < 2 * CAPACITY);
    }

    #[test]
    fn of_too_many_channels_the_latest_are_kept() {
        let list = list_after(0..2 * CAPACITY);
        let tags = list.iter().map(|it| it.id.tag as usize);
        assert!(tags.eq(CAPACITY..2 * CAPACITY));
    }
}
