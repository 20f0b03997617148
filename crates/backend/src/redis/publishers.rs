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
pub const RENEWAL: Duration = Duration::from_secs(5);
/// How often the list is read while confirmations are awaited.
const POLL: Duration = Duration::from_millis(100);
/// How long feeds wait for a list that does not answer: on a new master, and on a worker's first.
const PATIENCE: Duration = Duration::from_secs(4);
const FIRST_PATIENCE: Duration = Duration::from_secs(1);
/// How long the last worker on a list waits for a successor, which may not use this Redis at all.
const SUCCESSION: Duration = Duration::from_secs(1);

/// A renewal that Redis has stored.
struct Renewal {
    master: Rc<Session>,
    number: u64,
    sent: Duration,
    /// The same two of the renewal before, or of this one if it is the first on its master.
    earlier: (u64, Duration),
    /// The size and stamp of the list then. Only the script reads them.
    seen: (u32, String),
}

/// What a list says of its master.
#[derive(Clone, Copy, PartialEq)]
enum Status {
    /// It has yet to answer. Its shard's feeds wait, until this time.
    Asked(Duration),
    /// Confirmations are awaited. All feeds wait, since a slot may move, until this time if it falls silent.
    Pending(Duration),
    /// It gives no answer, or Redis takes no confirmations. Feeds go on, and may have to tell late.
    Unknown,
    Settled,
}

/// This worker's view of one shard's list.
#[derive(Default)]
struct List {
    renewals: Cell<u64>,
    last: RefCell<Option<Renewal>>,
    /// On the master that was last asked.
    status: RefCell<Option<(Rc<Session>, Status)>>,
    /// When it last found that the master had changed, and when it did so before that.
    changes: Cell<[Option<Duration>; 2]>,
    /// The last second in which the shard may have lost messages.
    lost: Cell<u32>,
    /// The lists that resharding had ended when it began.
    predecessors: Vec<Ended>,
}

/// A list that resharding has ended. Nobody confirms there any more, so it holds only while its master stays.
#[derive(Clone)]
struct Ended {
    master: Rc<Session>,
    was_pending: bool,
}

impl List {
    /// `None` if this worker never got on it.
    fn end(&self, now: Duration) -> Option<Ended> {
        Some(Ended {
            master: self.last.borrow().as_ref()?.master.clone(),
            was_pending: self.is_pending(now),
        })
    }

    fn status_on(&self, master: &Session) -> Option<Status> {
        let status = self.status.borrow();
        let (asked, status) = status.as_ref()?;
        is_same_server(asked, master).then_some(*status)
    }

    fn is_pending(&self, now: Duration) -> bool {
        matches!(*self.status.borrow(), Some((_, Status::Pending(until))) if now < until)
    }

    /// Notes that `master` is about to be asked.
    fn turn_to(&self, master: &Rc<Session>, now: Duration) -> Status {
        let status = self.status_on(master).unwrap_or_else(|| {
            if self.status.borrow().is_none() {
                return Status::Asked(now + FIRST_PATIENCE);
            }
            self.changes.update(|[last, _]| [Some(now), last]);
            Status::Asked(now + PATIENCE)
        });
        self.status.replace(Some((master.clone(), status)));
        status
    }

    fn note_renewal(&self, master: &Rc<Session>, sent: Duration, seen: (u32, String)) {
        let number = self.renewals.get();
        let last = self
            .last
            .take()
            .filter(|it| is_same_server(&it.master, master));
        self.last.replace(Some(Renewal {
            master: master.clone(),
            number,
            sent,
            earlier: last.map_or((number, sent), |it| (it.number, it.sent)),
            seen,
        }));
    }
}

pub struct Publishers {
    pool: Rc<Pool>,
    accepted: Rc<Accepted>,
    /// In a cluster, by the shard's highest slot, which the list's key is in.
    lists: RefCell<BTreeMap<Option<u16>, Rc<List>>>,
    /// The last second of a loss on the lists that resharding has ended.
    lost_elsewhere: Cell<u32>,
    /// How often Redis has asked for the lists to be read.
    calls: Cell<u64>,
    has_resharded: Cell<bool>,
    is_leaving: Cell<bool>,
    /// Until then it leaves no list empty, since a change of master would then be a gap.
    awaits_successor: Cell<Duration>,
    /// Wakes all its waiters when a list has been asked, or is to be.
    updated: Notify,
}

impl Publishers {
    pub fn start(pool: Rc<Pool>, accepted: Rc<Accepted>) -> Rc<Self> {
        let publishers = Rc::new(Self {
            pool,
            accepted,
            lists: RefCell::default(),
            lost_elsewhere: Cell::new(0),
            calls: Cell::new(0),
            has_resharded: Cell::new(false),
            is_leaving: Cell::new(false),
            awaits_successor: Cell::default(),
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
        let is_over = |status| matches!(status, Status::Unknown | Status::Settled);
        let list = lists
            .values()
            .find(|it| it.status_on(master).is_some_and(is_over))?;
        Some(end_of(list.lost.get()))
    }

    /// The same over all shards, for a channel that may have been on another.
    pub fn last_suspect_id_anywhere(&self) -> MessageId {
        let lists = self.lists.borrow();
        let seconds = lists.values().map(|list| list.lost.get());
        end_of(seconds.fold(self.lost_elsewhere.get(), u32::max))
    }

    /// The same for a buffer that is loaded from `master`. Whoever resumes from it cannot be told later.
    pub fn last_suspect_id_on_load(&self, master: &Session) -> MessageId {
        let is_unknown = |list: &Rc<List>| list.status_on(master) == Some(Status::Unknown);
        let assumed = match master.hides_changes() || self.lists.borrow().values().any(is_unknown) {
            true => master.identity().high_id(self.pool.context.host.now()).time,
            false => 0,
        };
        self.last_suspect_id_anywhere().max(end_of(assumed))
    }

    /// Waits until the slot's master has a [`Publishers::last_suspect_id`].
    pub async fn settled(&self, slot: u16) -> Result<Rc<Session>, Error> {
        let host = &self.pool.context.host;
        loop {
            let master = self.pool.await_master(slot, host.now()).await?;
            let is_pending = |list: &Rc<List>| list.is_pending(host.now());
            if self.last_suspect_id(&master).is_some()
                && !self.lists.borrow().values().any(is_pending)
            {
                return Ok(master);
            }
            let changed = self.pool.changed.notified().or(self.updated.notified());
            host.timeout(PATIENCE, changed).await;
        }
    }

    /// Some list has begun to await confirmations.
    pub fn wake(&self) {
        self.calls.update(|count| count + 1);
        self.updated.notify_waiters();
    }

    /// To be called after the worker's last publish has been answered.
    pub async fn leave(&self, has_successors: bool) {
        if has_successors && !self.is_leaving.get() {
            self.awaits_successor
                .set(self.pool.context.host.now() + SUCCESSION);
        }
        self.is_leaving.set(true);
        self.updated.notify_waiters();
        while !self.lists.borrow().is_empty() {
            self.updated.notified().await;
        }
    }

    /// Keeps a list for each shard that has had a master.
    async fn follow_shards(self: Rc<Self>) {
        let (pool, mut ended) = (&self.pool, Vec::new());
        while !self.is_leaving.get() {
            let slots = match pool.is_cluster() {
                true => (pool.slots.borrow().highest_slots()).map(|it| it.map(Some).collect()),
                false => Some(vec![None]),
            };
            if let Some(slots) = slots {
                let mut lists = self.lists.borrow_mut();
                // A slot that nobody serves at present may come back as it was.
                let is_served = |slot| pool.slots.borrow().shard_of(slot).is_some();
                let has_ended = |slot: &Option<u16>, _: &mut _| {
                    !slots.contains(slot) && slot.is_none_or(is_served)
                };
                for (slot, list) in lists.extract_if(.., has_ended) {
                    self.has_resharded.set(true);
                    ended.extend(list.end(pool.context.host.now()));
                    self.lost_elsewhere.update(|it| it.max(list.lost.get()));
                    pool.context.host.spawn(Box::pin(self.clone().delete(slot)));
                }
                for &slot in &slots {
                    if !lists.contains_key(&slot) && self.master(slot).is_some() {
                        let list = Rc::new(List {
                            predecessors: ended.clone(),
                            ..List::default()
                        });
                        lists.insert(slot, list.clone());
                        let task = self.clone().stay_listed(slot, list);
                        pool.context.host.spawn(Box::pin(task));
                    }
                }
                if slots.iter().all(|slot| lists.contains_key(slot)) {
                    ended.clear();
                }
            }
            pool.changed.notified().await;
        }
    }

    /// If its slot became the highest again, the list would name workers that have long gone.
    async fn delete(self: Rc<Self>, slot: Option<u16>) {
        let (pool, key) = (&self.pool, self.key(slot));
        let call = Call::new(Kind::Other, slot.unwrap_or(0), pool.context.host.now());
        pool.run(call, |_| Cmd::del(&key)).await.ok();
    }

    fn key(&self, slot: Option<u16>) -> Vec<u8> {
        key_in_slot(
            &self.pool.context.settings.namespace,
            "nchan:publishers",
            slot,
        )
    }

    fn master(&self, slot: Option<u16>) -> Option<Rc<Session>> {
        self.pool.master(slot.unwrap_or(0))
    }

    async fn stay_listed(self: Rc<Self>, slot: Option<u16>, list: Rc<List>) {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        while (self.lists.borrow().get(&slot)).is_some_and(|it| Rc::ptr_eq(it, &list)) {
            let is_leaving = self.is_leaving.get();
            let state = || (self.master(slot).map(|it| it.id), self.calls.get());
            let (master, known) = (self.master(slot), state());
            let is_done = match &master {
                Some(master) => self.update(slot, &list, master).await,
                None => false,
            };
            if is_done && is_leaving {
                self.lists.borrow_mut().remove(&slot);
            }
            self.updated.notify_waiters();
            let outdated = async {
                while self.is_leaving.get() == is_leaving && state() == known {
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
        let before = list.turn_to(master, sent);
        list.renewals.update(|count| count + 1);
        // A redirect does not say whether the shard has a new master, or only this slot.
        let build = |to: &Rc<Session>| match Rc::ptr_eq(to, master) && self.knows_shards() {
            true => self.command(slot, list, master, is_leaving),
            false => cmd("PING"),
        };
        let call = Call::new(Kind::Keepalive, slot.unwrap_or(0), sent);
        let reply = pool.run(call, build).await.ok();
        let reply = reply.and_then(|it| FromRedisValue::from_redis_value(it).ok());

        let Some((is_stored, is_listed, has_left, is_pending, lost, elsewhere, size, stamp)) =
            reply
        else {
            if matches!(before, Status::Asked(until) | Status::Pending(until) if context.host.now() >= until)
            {
                list.status.replace(Some((master.clone(), Status::Unknown)));
            }
            return false;
        };
        let status = match (is_pending, is_stored) {
            (false, _) => Status::Settled,
            (true, true) => Status::Pending(context.host.now() + PATIENCE),
            (true, false) => Status::Unknown,
        };
        list.status.replace(Some((master.clone(), status)));
        self.lost_elsewhere.update(|known| known.max(elsewhere));
        if is_pending {
            list.changes
                .update(|[last, earlier]| [last.or(Some(sent)), earlier]);
        }
        match (is_listed, is_stored) {
            (true, _) => list.note_renewal(master, sent, (size, stamp)),
            // The master answers now, which it may not have done when it was first asked.
            (false, true) => self.accepted.check_now.notify_one(),
            (false, false) => {}
        }
        if list.lost.replace(lost) < lost {
            self.report_loss(list, master);
        }
        is_listed && if is_leaving { has_left } else { !is_pending }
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
        let is_replaced = |master: &Session| !routes.masters().any(|it| is_same_server(it, master));
        let former = last.as_ref().filter(|last| is_replaced(&last.master));
        let is_unchecked = |ended: &Ended| ended.was_pending || is_replaced(&ended.master);
        // A second loss can wipe out the links that would have shown the first.
        let [change, earlier] = list.changes.get();
        let earlier = earlier.filter(|&earlier| change < Some(earlier + MEMORY));
        let has_lost_twice = earlier.is_some_and(|it| self.accepted.has_found_loss_since(it));
        let step = match former {
            Some(_) if !self.accepted.is_checked_on(master) => "wait",
            Some(former) if has_lost_twice || !self.accepted.remembers_since(former.earlier.1) => {
                "unsure"
            }
            None if last.is_none() && list.predecessors.iter().any(is_unchecked) => "unsure",
            _ if is_leaving && context.host.now() < self.awaits_successor.get() => {
                "leave unless last"
            }
            _ if is_leaving => "leave",
            _ => "renew",
        };
        let key = self.key(slot);
        let mut command = pool.script_declaring(Script::Publishers, &key);
        command.arg(&key).arg(&context.worker_id).arg(step);
        command.arg(list.renewals.get());
        command.arg(master.identity().short_name());
        command.arg(others.join(" ")).arg(list.lost.get());
        command.arg(self.lost_elsewhere.get());
        command.arg(!self.has_resharded.get() && last.is_none());
        command.arg(!list.predecessors.is_empty() && last.is_none());
        command.arg(former.map(|it| (it.number, it.earlier.0, &it.seen)));
        command
    }
}

/// The highest id of a second. The second 0 stands for none, and gives the id before all.
fn end_of(time: u32) -> MessageId {
    let tag = if time == 0 { 0 } else { u32::MAX };
    MessageId { time, tag }
}
