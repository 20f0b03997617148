//! Keeps one channel's log in step with Redis, for all workers, while holding its lease.
//!
//! The rule is always: listen first, then fetch what came before. Announcements that arrive
//! meanwhile wait in a queue, and whatever both bring is taken once.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::FutureExt;
use redis::Value;
use tokio::sync::Notify;

use super::channel_log::{ChannelLog, MasterChange, Progress, START};
use super::key::RemoteChannel;
use super::payload::{Announcement, Entry, Link, Notice, Page};
use super::pool::Pool;
use super::routes::is_same_server;
use super::script::Script;
use super::session::Session;
use super::settings::Mode;
use super::stats::Kind;
use super::subscription::Subscription;
use super::suspects::Suspects;
use super::workers::Workers;
use crate::host::Level;
use crate::interface::Error;
use crate::local::{Lease, Local};

/// Past this, queued messages are dropped and fetched instead.
const QUEUE_BYTES: usize = 8 << 20;
/// Roughly what a queued announcement costs besides its bytes.
const OVERHEAD: usize = 64;
const RETRY: Duration = Duration::from_millis(100);
/// How often the feed looks whether anybody still needs it, and how long it keeps an empty channel.
const IDLE_CHECK: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// It has to fetch before it takes another announcement. The kind is for the statistics.
    Behind(Kind),
    Fetching,
    /// It has fetched, and announcements may still repeat what that brought.
    Overlapping,
    Live,
    Stopped,
}

pub struct Feed {
    pool: Rc<Pool>,
    local: Rc<dyn Local>,
    suspects: Suspects,
    pub channel: Rc<RemoteChannel>,
    state: Cell<State>,
    /// `None` once it has stopped, since the log holds the lease.
    log: RefCell<Option<ChannelLog>>,
    subscription: Subscription,
    /// The master that it last fetched from.
    master: RefCell<Option<Rc<Session>>>,
    queue: RefCell<Vec<Vec<u8>>>,
    queued_bytes: Cell<usize>,
    /// The message that made it fall behind. Unlike the queue, it is of use only to fill a gap.
    spare: RefCell<Option<Vec<u8>>>,
    wake: Notify,
    /// Wakes all its waiters when the feed has caught up.
    pub caught_up: Notify,
}

impl Feed {
    pub fn new(
        pool: Rc<Pool>,
        local: Rc<dyn Local>,
        workers: Workers,
        channel: Rc<RemoteChannel>,
        lease: Box<dyn Lease>,
    ) -> Rc<Self> {
        let log = ChannelLog::new(pool.context.clone(), local.clone(), channel.clone(), lease);
        Rc::new(Self {
            subscription: Subscription::new(pool.clone(), channel.clone()),
            suspects: Suspects::new(workers, local.state(channel.name()).gap_until),
            pool,
            local,
            channel,
            state: Cell::new(State::Behind(Kind::Fetch)),
            log: RefCell::new(Some(log)),
            master: RefCell::default(),
            queue: RefCell::default(),
            queued_bytes: Cell::new(0),
            spare: RefCell::default(),
            wake: Notify::new(),
            caught_up: Notify::new(),
        })
    }

    /// Resolves once the feed is stopped. It calls `on_idle` when nobody has needed it for a while.
    pub async fn run(&self, on_idle: impl Fn()) {
        let host = &self.pool.context.host;
        let mut next_check = host.now() + IDLE_CHECK;
        while self.state.get() != State::Stopped {
            let wait = next_check.saturating_sub(host.now());
            if wait.is_zero() {
                next_check = host.now() + IDLE_CHECK;
                if self.is_idle() {
                    on_idle();
                }
            } else if !self.has_work() {
                host.timeout(wait, self.wake.notified()).await;
            } else if Box::pin(self.catch_up()).await.is_err() {
                let pause = match self.pool.master(self.channel.slot) {
                    Some(_) => RETRY,
                    None => wait,
                };
                host.sleep(pause).or(self.wake.notified()).await;
            }
        }
    }

    /// Gives up the lease at once. Nothing is written to the store afterwards.
    pub fn stop(&self) {
        self.state.set(State::Stopped);
        self.log.take();
        self.subscription.close();
        self.wake.notify_one();
    }

    fn set_state(&self, state: State) {
        if self.state.get() != State::Stopped {
            self.state.set(state);
        }
    }

    /// Fails if the feed has stopped.
    fn with_log<T>(&self, work: impl FnOnce(&mut ChannelLog) -> T) -> Result<T, Error> {
        self.log
            .borrow_mut()
            .as_mut()
            .map(work)
            .ok_or(Error::Unavailable)
    }

    fn mode(&self) -> Mode {
        self.pool.context.settings.mode
    }

    fn is_idle(&self) -> bool {
        let info = self.local.state(self.channel.name()).info;
        let kept = match info.messages {
            0 => IDLE_CHECK,
            _ => self.channel.interest.get().idle_timeout,
        };
        let idle = self
            .pool
            .context
            .host
            .unix_time()
            .saturating_sub(info.last_seen);
        info.subscribers == 0 && Duration::from_secs(idle.into()) >= kept
    }

    /// Wakes the feed if a change of routes concerns it.
    pub fn routes_changed(&self) {
        if self.has_work() && self.pool.master(self.channel.slot).is_some() {
            self.wake.notify_one();
        }
    }

    fn has_work(&self) -> bool {
        matches!(self.state.get(), State::Behind(_))
            || self.must_move()
            || self.has_new_master()
            || self.has_new_suspect()
    }

    fn has_new_suspect(&self) -> bool {
        let master = self.pool.master(self.channel.slot);
        master.is_some_and(|master| self.suspects.has_new(&master))
    }

    fn must_move(&self) -> bool {
        self.mode() != Mode::Backup && self.subscription.must_move()
    }

    fn has_new_master(&self) -> bool {
        let master = self.pool.master(self.channel.slot);
        self.mode() != Mode::Backup && master.is_some_and(|master| !self.has_fetched_from(&master))
    }

    fn has_fetched_from(&self, session: &Rc<Session>) -> bool {
        self.master
            .borrow()
            .as_ref()
            .is_some_and(|master| Rc::ptr_eq(master, session))
    }

    async fn catch_up(&self) -> Result<(), Error> {
        let kind = match self.state.get() {
            State::Behind(kind) => kind,
            _ => Kind::Fetch,
        };
        self.set_state(State::Behind(kind));
        self.with_log(ChannelLog::leave_order)?;
        if self.must_move() {
            // What was heard before may be followed by a gap that no link shows. The fetch brings it again.
            self.queue.take();
            self.queued_bytes.set(0);
            self.subscription.open().await?;
        }
        // Whatever makes the feed fall behind from here on calls for another fetch.
        self.set_state(State::Fetching);
        let loads_backup = self.mode() == Mode::Backup && !self.with_log(|log| log.is_following)?;
        if self.mode() == Mode::NoStore {
            self.master.replace(self.pool.master(self.channel.slot));
            self.with_log(|log| log.start_over("nothing is kept of what it may have missed"))?;
            let asked = self.ask_whether_ended().await;
            asked.inspect_err(|_| self.set_state(State::Behind(kind)))?;
        } else if self.mode() == Mode::Distributed || loads_backup {
            let fetched = self.fetch(kind).await;
            fetched.inspect_err(|_| self.set_state(State::Behind(kind)))?;
        }
        self.with_log(ChannelLog::mark_ready)?;
        if loads_backup {
            self.local.share(self.channel.name());
        }
        if self.state.get() == State::Fetching {
            self.set_state(State::Overlapping);
        }
        self.spare.take();
        self.queued_bytes.set(0);
        for payload in self.queue.take() {
            self.receive(payload);
        }
        if let Some(session) = self.ordered_session() {
            self.with_log(|log| log.enter_order(session))?;
        }
        self.caught_up.notify_waiters();
        Ok(())
    }

    /// Without storage, only a key in Redis tells of a final message that came before the feed.
    async fn ask_whether_ended(&self) -> Result<(), Error> {
        let (pool, key) = (&self.pool, &self.channel.key);
        let ask = |_: &Rc<Session>| redis::Cmd::exists(key.with(":final"));
        let has_ended = pool.run(pool.call(Kind::Other, key), ask).await? == Value::Int(1);
        self.with_log(|log| log.set_ended(has_ended))
    }

    pub fn listens_on(&self, session: &Rc<Session>) -> bool {
        self.subscription.is_on(session)
    }

    /// The server has dropped the sharded subscription, since the slot has moved.
    pub fn slot_moved(&self) {
        self.subscription.close();
        self.pool.recheck();
        self.fall_behind(Kind::Fetch);
    }

    fn fall_behind(&self, reason: Kind) {
        self.set_state(State::Behind(reason));
        self.wake.notify_one();
    }

    /// Acts on an announcement, or queues it behind a fetch.
    pub fn receive(&self, payload: Vec<u8>) {
        let context = &self.pool.context;
        let is_stored = self.mode() == Mode::Distributed;
        let announcement = Announcement::parse(&payload);
        let database = announcement.as_ref().and_then(|it| it.database);
        if database.is_some_and(|database| database != context.settings.database()) {
            return;
        }
        let is_message = matches!(
            &announcement,
            Some(Announcement {
                notice: Notice::Message { .. },
                ..
            })
        );
        match self.state.get() {
            State::Stopped => return,
            State::Overlapping | State::Live => {}
            State::Behind(_) | State::Fetching => {
                // An alert cannot be fetched, so alerts get more room.
                return self.enqueue(
                    payload,
                    if is_message {
                        QUEUE_BYTES
                    } else {
                        2 * QUEUE_BYTES
                    },
                );
            }
        }
        if let Some(master) = announcement.as_ref().and_then(|it| it.master)
            && self.subscription.note_announcer(master)
        {
            // The server that it listens on has become a replica, and may have skipped messages.
            self.pool.recheck();
            self.fall_behind(Kind::Fetch);
            return self.enqueue(payload, QUEUE_BYTES);
        }
        let Some(Announcement {
            notice,
            is_first_key,
            ..
        }) = announcement
        else {
            let channel = self.channel.name();
            let message = format_args!("skipped a malformed payload for channel {channel}");
            context.log_throttled(Level::Error, message);
            if is_stored {
                self.fall_behind(Kind::Fetch);
                self.with_log(ChannelLog::leave_order).ok();
            }
            return;
        };
        // C nchan and version 0.1 do not say whose it is. Only this database can tell.
        let may_be_foreign = is_stored && database.is_none() && self.shares_redis();
        let Some(log) = &mut *self.log.borrow_mut() else {
            return;
        };
        match notice {
            Notice::Inquiry(inquiry) => self.local.inquire(self.channel.name(), inquiry),
            Notice::Message { .. } | Notice::Deleted(_) if may_be_foreign => {
                self.fall_behind(Kind::Fetch);
            }
            Notice::Message {
                buffer_length,
                entry,
            } if is_stored => self.receive_stored(log, &entry, buffer_length),
            Notice::Message {
                buffer_length,
                entry,
            } => {
                if is_first_key {
                    log.begin_keys(entry.id.time);
                }
                log.append(&entry, buffer_length);
            }
            Notice::Deleted(tombstone)
                if is_stored && !self.is_heard_in_order() && tombstone > Some(log.position) =>
            {
                self.fall_behind(Kind::Fetch);
            }
            Notice::Deleted(tombstone) => log.delete(tombstone.filter(|_| is_stored)),
            Notice::Stored(id) if is_stored && id > log.position => {
                self.fall_behind(Kind::FetchLarge)
            }
            Notice::Gap if is_stored => self.fall_behind(Kind::Fetch),
            Notice::Stored(_) | Notice::Gap | Notice::Other => {}
        }
        if matches!(self.state.get(), State::Behind(_)) {
            log.leave_order();
            if is_message {
                // It may leave the buffer before the fetch gets there.
                self.spare.replace(Some(payload));
            }
        }
    }

    fn enqueue(&self, payload: Vec<u8>, limit: usize) {
        self.queued_bytes
            .set(self.queued_bytes.get() + payload.len() + OVERHEAD);
        match self.queued_bytes.get() > limit {
            true => self.fall_behind(Kind::Fetch),
            false => self.queue.borrow_mut().push(payload),
        }
    }

    fn receive_stored(&self, log: &mut ChannelLog, entry: &Entry, buffer_length: Option<u32>) {
        if entry.id <= log.position {
            // Only the first message of a channel has both, so Redis has lost it and begun anew.
            let begins_anew = buffer_length.is_some() && matches!(entry.link, Link::Origin(_));
            if begins_anew && self.state.get() == State::Live {
                log.start_over("Redis has gone back to earlier ids");
            }
            if begins_anew {
                self.fall_behind(Kind::Fetch);
            }
            return;
        }
        let comes_next = log.leads_here(entry.link)
            || match entry.link {
                // C nchan and version 0.1 give no link to a message that has expired.
                Link::Origin(START) if buffer_length.is_none() => true,
                // Redis has lost the channel. That does no harm if all of it was heard, and it had no keys.
                Link::Origin(_) => self.is_heard_in_order() && !log.had_keys(entry.id.time),
                Link::Previous(_) => false,
            };
        // A replica that has been promoted says so only by skipping ids, and has yet to be checked.
        let may_have_new_master = entry.skips_ids() && !self.is_heard_in_order();
        if may_have_new_master {
            self.pool.recheck();
        }
        if comes_next && !may_have_new_master {
            self.set_state(State::Live);
            log.append(entry, buffer_length);
        } else {
            self.fall_behind(Kind::Fetch);
        }
    }

    /// Whether it listens on the master. A replica skips announcements when it has to reload.
    fn is_heard_in_order(&self) -> bool {
        let master = self.master.borrow();
        master.as_ref().is_some_and(|it| self.listens_on(it))
    }

    /// The id of the session that it is in step with, if that has the messages of all its channels
    /// in the order of their seconds.
    fn ordered_session(&self) -> Option<u32> {
        let is_in_step = matches!(self.state.get(), State::Overlapping | State::Live);
        let is_ordered = self.mode() == Mode::Distributed && !self.pool.is_cluster();
        let master = self.master.borrow();
        let master = master.as_ref().filter(|_| is_in_step && is_ordered);
        master.filter(|it| self.listens_on(it)).map(|it| it.id)
    }

    /// Whether another database of the same Redis may be in use.
    fn shares_redis(&self) -> bool {
        let master = self.master.borrow();
        self.pool.context.settings.database() != 0
            || master
                .as_ref()
                .is_some_and(|it| it.has_other_databases.get())
    }

    /// Brings what follows the position, a page at a time.
    async fn fetch(&self, kind: Kind) -> Result<(), Error> {
        while self.fetch_page(kind).await? == Progress::FetchMore {}
        Ok(())
    }

    async fn fetch_page(&self, kind: Kind) -> Result<Progress, Error> {
        let (pool, key) = (&self.pool, &self.channel.key);
        let ready = self.suspects.workers.ready(self.channel.slot).await?;
        let (position, tombstone, is_following, is_at_message, is_wanted) =
            self.with_log(|log| {
                (
                    log.position,
                    log.tombstone,
                    log.is_following,
                    log.is_at_message(),
                    log.has_subscribers() || log.has_started_over,
                )
            })?;
        // A channel gets an origin for the sake of subscribers, and a feed begins because one has come.
        let is_awaited =
            self.mode() == Mode::Distributed && (is_wanted || self.master.borrow().is_none());
        let (reply, master) = pool
            .run_on_master(pool.call(kind, key), |master, _| {
                let mut command = pool.script(Script::Fetch, key);
                command
                    .arg(key.as_bytes())
                    .arg(position.to_string())
                    .arg(tombstone.to_string());
                let is_new = self.change_to(master) != MasterChange::None;
                let is_inherited = is_at_message && is_new;
                command.arg(is_following).arg(is_inherited).arg(is_awaited);
                command.arg(pool.recent_key(self.channel.slot));
                command.arg(self.mode() == Mode::Backup).arg(is_new);
                command
            })
            .await?;
        if ready.is_some_and(|ready| !is_same_server(&ready, &master)) {
            return Ok(Progress::FetchMore);
        }
        let page = pool.decode(&reply, Page::read)?;
        let change = self.change_to(&master);
        if change != MasterChange::None {
            self.suspects.note_new_master();
        }
        let latest = self.suspects.latest(&master, is_following);
        let has_fetched = self.master.borrow().is_some();
        let suspect = match is_following {
            true => (self.suspects).gap_after(latest, position, page.head.id(), has_fetched),
            false => latest,
        };
        self.master.replace(Some(master));
        let (spare, queue) = (self.spare.borrow(), self.queue.borrow());
        let heard = spare.iter().chain(&*queue).filter_map(|payload| {
            match Announcement::parse(payload)?.notice {
                Notice::Message { entry, .. } => Some(entry),
                _ => None,
            }
        });
        let heard: Vec<_> = heard.collect();
        let progress = self.with_log(|log| log.apply(&page, &heard, change, suspect))?;
        if progress == Progress::CaughtUp {
            self.suspects.note_told(latest);
        }
        Ok(progress)
    }

    fn change_to(&self, master: &Rc<Session>) -> MasterChange {
        match &*self.master.borrow() {
            _ if master.hides_changes() && !self.has_fetched_from(master) => MasterChange::Unseen,
            Some(former) if !is_same_server(former, master) => {
                match master.cut_off_until.get() > Some(former.commands.last_heard()) {
                    true => MasterChange::Unseen,
                    false => MasterChange::Seen,
                }
            }
            _ => MasterChange::None,
        }
    }
}
