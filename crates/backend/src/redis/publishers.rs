//! In distributed mode, finds out whether a new master may have lost messages that nobody can name.
//!
//! A worker reports its own lost publishes (see `accepted`), but not if it has died with the old
//! master. So each shard keeps a list of the workers, and after a change of master feeds wait until
//! all of those have confirmed their reports. If one does not, every channel gets a gap.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use nchan_protocol::MessageId;
use redis::{Cmd, FromRedisValue, cmd};
use tokio::sync::Notify;

use super::accepted::{Accepted, MEMORY};
use super::call::Call;
use super::key::key_in_slot;
use super::pool::Pool;
use super::routes::is_same_server;
use super::script::Script;
use super::session::Session;
use super::stats::Kind;
use crate::host::Level;
use crate::interface::Error;

/// A third of the time after which `publishers.lua` takes a worker for dead.
const RENEWAL: Duration = Duration::from_secs(5);
/// How often the list is read while confirmations are awaited.
const POLL: Duration = Duration::from_millis(100);
/// A little longer than the script waits for them. It runs out only if the script cannot write.
const PATIENCE: Duration = Duration::from_secs(4);

/// A renewal that Redis has stored.
#[derive(Clone)]
struct Renewal {
    master: Rc<Session>,
    number: u64,
    sent: Duration,
    list_id: String,
    list_size: u32,
}

/// This worker's view of one shard's list.
#[derive(Default)]
struct List {
    renewals: Cell<u64>,
    last: RefCell<Option<Renewal>>,
    /// The master that it was last asked of, and since when that has had no final answer.
    asked: RefCell<Option<(Rc<Session>, Option<Duration>)>>,
    /// When it last found that the master had changed, and when it did so before that.
    changes: Cell<[Option<Duration>; 2]>,
    /// The last second in which the list says that messages may have been lost.
    lost: Cell<u32>,
    /// The same, for want of an answer.
    assumed_lost: Cell<u32>,
}

impl List {
    fn is_settled_on(&self, master: &Session) -> bool {
        matches!(&*self.asked.borrow(), Some((asked, None)) if is_same_server(asked, master))
    }

    fn last_suspect_second(&self) -> u32 {
        self.lost.get().max(self.assumed_lost.get())
    }
}

pub struct Publishers {
    pool: Rc<Pool>,
    accepted: Rc<Accepted>,
    /// In a cluster, by the shard's highest slot, which the list's key is in.
    lists: RefCell<BTreeMap<Option<u16>, Rc<List>>>,
    is_leaving: Cell<bool>,
    /// Wakes all its waiters when a list has been asked, or the worker begins to leave.
    updated: Notify,
}

impl Publishers {
    pub fn start(pool: Rc<Pool>, accepted: Rc<Accepted>) -> Rc<Self> {
        let publishers = Rc::new(Self {
            pool,
            accepted,
            lists: RefCell::default(),
            is_leaving: Cell::new(false),
            updated: Notify::new(),
        });
        let host = &publishers.pool.context.host;
        host.spawn(Box::pin(publishers.clone().follow_shards()));
        publishers
    }

    /// The highest id after which `master` may lack messages that no publisher will report.
    /// `None` while confirmations are awaited.
    pub fn last_suspect_id(&self, master: &Session) -> Option<MessageId> {
        let lists = self.lists.borrow();
        let list = lists.values().find(|list| list.is_settled_on(master))?;
        Some(end_of(list.last_suspect_second()))
    }

    /// The same over all shards, for a channel that may have been on any of them.
    pub fn last_suspect_id_anywhere(&self) -> MessageId {
        let lists = self.lists.borrow();
        let seconds = lists.values().map(|list| list.last_suspect_second());
        end_of(seconds.max().unwrap_or(0))
    }

    /// Waits until the slot's master has a [`Publishers::last_suspect_id`].
    pub async fn settled(&self, slot: u16) -> Result<Rc<Session>, Error> {
        let host = &self.pool.context.host;
        loop {
            let master = self.pool.await_master(slot, host.now()).await?;
            if self.last_suspect_id(&master).is_some() {
                return Ok(master);
            }
            let changed = self.pool.changed.notified();
            changed.or(self.updated.notified()).await;
        }
    }

    /// To be called after the worker's last publish has been answered.
    pub async fn leave(&self) {
        self.is_leaving.set(true);
        self.updated.notify_waiters();
        while !self.lists.borrow().is_empty() {
            self.updated.notified().await;
        }
    }

    /// Keeps a list for each shard that has had a master.
    async fn follow_shards(self: Rc<Self>) {
        let pool = &self.pool;
        while !self.is_leaving.get() {
            let slots = match pool.is_cluster() {
                true => (pool.slots.borrow().highest_slots()).map(|it| it.map(Some).collect()),
                false => Some(vec![None]),
            };
            if let Some(slots) = slots {
                let lost = self.lists.borrow().values().map(|it| it.lost.get()).max();
                let mut lists = self.lists.borrow_mut();
                lists.retain(|slot, _| slots.contains(slot));
                for slot in slots {
                    if !lists.contains_key(&slot) && self.master(slot).is_some() {
                        let list = lists.entry(slot).or_default();
                        list.lost.set(lost.unwrap_or(0));
                        let task = self.clone().stay_listed(slot, list.clone());
                        pool.context.host.spawn(Box::pin(task));
                    }
                }
            }
            pool.changed.notified().await;
        }
    }

    fn master(&self, slot: Option<u16>) -> Option<Rc<Session>> {
        self.pool.master(slot.unwrap_or(0))
    }

    async fn stay_listed(self: Rc<Self>, slot: Option<u16>, list: Rc<List>) {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        while (self.lists.borrow().get(&slot)).is_some_and(|it| Rc::ptr_eq(it, &list)) {
            let is_leaving = self.is_leaving.get();
            // A server may have ceased to be master and become it again, all between two polls.
            let term = || self.master(slot).map(|it| (it.id, it.term()));
            let (master, known_term) = (self.master(slot), term());
            let is_done = match &master {
                Some(master) => self.update(slot, &list, master).await,
                None => false,
            };
            if is_done && is_leaving {
                self.lists.borrow_mut().remove(&slot);
            }
            self.updated.notify_waiters();
            let outdated = async {
                while self.is_leaving.get() == is_leaving && term() == known_term {
                    pool.changed.notified().or(self.updated.notified()).await;
                }
            };
            let is_idle = is_done || master.is_none();
            host.timeout(if is_idle { RENEWAL } else { POLL }, outdated)
                .await;
        }
    }

    /// Asks the list once. Tells whether there is nothing more to wait for.
    async fn update(&self, slot: Option<u16>, list: &List, master: &Rc<Session>) -> bool {
        let (pool, context) = (&self.pool, &self.pool.context);
        let (sent, is_leaving) = (context.host.now(), self.is_leaving.get());
        let waiting_since = match list.asked.take() {
            Some((asked, since)) if is_same_server(&asked, master) => since,
            Some(_) => {
                list.changes.update(|[last, _]| [Some(sent), last]);
                Some(sent)
            }
            None => Some(sent),
        };
        list.asked.replace(Some((master.clone(), waiting_since)));
        list.renewals.update(|count| count + 1);
        // A redirect does not say whether the shard has a new master, or only this slot.
        let build = |to: &Rc<Session>| match Rc::ptr_eq(to, master) && self.knows_shards() {
            true => self.command(slot, list, master, is_leaving),
            false => cmd("PING"),
        };
        let call = Call::new(Kind::Keepalive, slot.unwrap_or(0), sent);
        let reply = pool.run(call, build).await.ok();
        let reply = reply.and_then(|it| FromRedisValue::from_redis_value(it).ok());

        let before = list.last_suspect_second();
        let (mut is_listed, mut is_pending) = (false, waiting_since.is_some());
        if let Some((listed, pending, lost, list_id, list_size)) = reply {
            (is_listed, is_pending) = (listed, pending);
            list.lost.set(lost);
            if is_pending {
                list.changes
                    .update(|[last, earlier]| [last.or(Some(sent)), earlier]);
            }
            if is_listed {
                list.last.replace(Some(Renewal {
                    master: master.clone(),
                    number: list.renewals.get(),
                    sent,
                    list_id,
                    list_size,
                }));
            }
        }
        // What is learned after feeds have gone on reaches them as a higher second.
        let now = context.host.now();
        let mut waiting_since = waiting_since.filter(|_| is_pending);
        if waiting_since.take_if(|it| now - *it >= PATIENCE).is_some() {
            list.assumed_lost.set(master.identity().high_id(now).time);
        }
        list.asked.replace(Some((master.clone(), waiting_since)));
        if list.last_suspect_second() > before {
            self.report_loss(list, master);
        }
        is_listed && (is_leaving || !is_pending)
    }

    fn report_loss(&self, list: &List, master: &Session) {
        let (context, address) = (&self.pool.context, &master.server.address);
        // A worker's first answer tells of a loss from before its time.
        if list.renewals.get() > 1 {
            let message = format_args!(
                "{address} has become master and may lack messages: \
                 not every worker that published to the one before could rule that out"
            );
            context.log(Level::Warn, message);
        }
        self.pool.changed.notify_waiters();
    }

    fn knows_shards(&self) -> bool {
        !self.pool.is_cluster() || self.pool.slots.borrow().is_as_read()
    }

    /// See `publishers.lua`.
    fn command(&self, slot: Option<u16>, list: &List, master: &Session, is_leaving: bool) -> Cmd {
        let (pool, context) = (&self.pool, &self.pool.context);
        let (routes, last) = (pool.routes(), list.last.borrow());
        let others = routes.masters().filter(|it| !is_same_server(it, master));
        let others: Vec<_> = others.map(|it| it.identity().short_name()).collect();
        let former = last.as_ref().filter(|last| {
            let is_master = |it: &Rc<Session>| is_same_server(it, &last.master);
            !routes.masters().any(is_master)
        });
        // A second loss can wipe out the links that would have shown the first.
        let [change, earlier] = list.changes.get();
        let earlier = earlier.filter(|&earlier| change < Some(earlier + MEMORY));
        let has_lost_twice = earlier.is_some_and(|it| self.accepted.has_found_loss_since(it));
        let step = match former {
            Some(_) if !self.accepted.is_checked_on(master) => "wait",
            Some(former) if has_lost_twice || !self.accepted.remembers_since(former.sent) => {
                "unsure"
            }
            _ if is_leaving => "leave",
            _ => "renew",
        };
        let key = key_in_slot(&context.settings.namespace, "nchan:publishers", slot);
        let mut command = pool.script_declaring(Script::Publishers, &key);
        command.arg(&key).arg(&context.worker_id).arg(step);
        command.arg(list.renewals.get());
        command.arg(master.identity().short_name());
        command.arg(others.join(" ")).arg(list.lost.get());
        command.arg(former.map(|it| (it.number, &it.list_id, it.list_size, earlier.is_some())));
        command
    }
}

/// The highest id of a second. The second 0 stands for none, and gives the id before all.
fn end_of(time: u32) -> MessageId {
    let tag = if time == 0 { 0 } else { u32::MAX };
    MessageId { time, tag }
}
