//! One worker's view of the channels in Redis: which it feeds, and where it has clients.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, Hasher};
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, MessageId, Position};
use nchan_store::FeedState;
use tokio::sync::Notify;

use super::attachment::{Attachment, Counted};
use super::connection::Event;
use super::feed::Feed;
use super::key::{Key, RemoteChannel};
use super::pool::Pool;
use super::script::Script;
use super::session::Session;
use super::settings::Mode;
use super::stats::Kind;
use super::workers::Workers;
use crate::backoff::or_never;
use crate::interface::{Channel, Error};
use crate::local::Local;

/// A worker that waits for another's feed checks again after this long, and then less and less often.
const FIRST_CHECK: Duration = Duration::from_millis(1);
const LAST_CHECK: Duration = Duration::from_millis(50);

/// How many feeds of empty channels may outlast their subscribers. Each keeps a record in the store.
const MAX_UNUSED_FEEDS: usize = 1024;

/// Hashes with a secret from the host, so that a map's order follows from the simulation's seed.
struct Secret(u64);

impl BuildHasher for Secret {
    type Hasher = std::hash::DefaultHasher;

    fn build_hasher(&self) -> Self::Hasher {
        let mut hasher = Self::Hasher::new();
        hasher.write_u64(self.0);
        hasher
    }
}

pub struct Channels {
    pub pool: Rc<Pool>,
    pub local: Rc<dyn Local>,
    pub workers: Workers,
    /// By topic.
    feeds: RefCell<HashMap<Vec<u8>, Rc<Feed>, Secret>>,
    attachments: RefCell<HashMap<Key, Rc<Attachment>, Secret>>,
    /// The channels that this worker's clients have left most recently.
    left: RefCell<VecDeque<Rc<RemoteChannel>>>,
    is_stopping: Cell<bool>,
    detached: Notify,
}

impl Channels {
    pub fn start(pool: Rc<Pool>, local: Rc<dyn Local>, workers: Workers) -> Rc<Self> {
        let host = pool.context.host.clone();
        let channels = Rc::new(Self {
            pool,
            local,
            workers,
            feeds: RefCell::new(HashMap::with_hasher(Secret(host.random()))),
            attachments: RefCell::new(HashMap::with_hasher(Secret(host.random()))),
            left: RefCell::default(),
            is_stopping: Cell::new(false),
            detached: Notify::new(),
        });
        let weak = Rc::downgrade(&channels);
        let listener = move |session: &Rc<Session>, event| {
            if let Some(channels) = weak.upgrade() {
                channels.dispatch(session, event);
            }
        };
        channels.pool.listener.get_or_init(|| Box::new(listener));
        host.spawn(Box::pin(channels.clone().follow_routes()));
        channels
    }

    fn dispatch(&self, session: &Rc<Session>, event: Event) {
        let (Event::Message { topic, .. } | Event::SlotMoved { topic }) = &event;
        if *topic == self.pool.context.worker_id {
            return self.workers.wake();
        }
        let feed = self.feeds.borrow().get(topic).cloned();
        match (feed.filter(|feed| feed.listens_on(session)), event) {
            (Some(feed), Event::Message { payload, .. }) => feed.receive(payload),
            (Some(feed), Event::SlotMoved { .. }) => feed.slot_moved(),
            (None, _) => {}
        }
    }

    async fn follow_routes(self: Rc<Self>) {
        loop {
            self.pool.changed.notified().await;
            self.feeds
                .borrow()
                .values()
                .for_each(|feed| feed.routes_changed());
            self.attachments
                .borrow()
                .values()
                .for_each(|it| it.routes_changed());
        }
    }

    /// Counts one more client of this worker on the channel.
    pub fn join(self: &Rc<Self>, name: Channel, key: Key) -> (Rc<RemoteChannel>, Counted) {
        let mut attachments = self.attachments.borrow_mut();
        let attachment = attachments.entry(key).or_insert_with_key(|key| {
            let attachment =
                Attachment::new(self.pool.clone(), RemoteChannel::new(name, key.clone()));
            if self.is_stopping.get() {
                attachment.stop();
            }
            self.pool
                .context
                .host
                .spawn(Box::pin(self.clone().stay_attached(attachment.clone())));
            attachment
        });
        (attachment.channel.clone(), attachment.join())
    }

    async fn stay_attached(self: Rc<Self>, attachment: Rc<Attachment>) {
        let channel = &attachment.channel;
        attachment.run(|| _ = self.ensure_feed(channel)).await;
        self.attachments.borrow_mut().remove(&channel.key);
        self.detached.notify_waiters();

        let mut left = self.left.borrow_mut();
        left.push_back(channel.clone());
        if left.len() > MAX_UNUSED_FEEDS
            && let Some(oldest) = left.pop_front()
        {
            let info = self.local.state(oldest.name()).info;
            if info.messages == 0 && info.subscribers == 0 {
                self.stop_unless_followed(&oldest.key);
            }
        }
    }

    /// The channel, if this worker has clients on it.
    pub fn followed(&self, key: &Key) -> Option<Rc<RemoteChannel>> {
        let attachments = self.attachments.borrow();
        let attachment = attachments.get(key).filter(|it| it.clients() > 0);
        attachment.map(|it| it.channel.clone())
    }

    /// Starts a feed, unless some worker has one. Gives the channel's state from before.
    pub fn ensure_feed(self: &Rc<Self>, channel: &Rc<RemoteChannel>) -> Result<FeedState, Error> {
        let state = self.local.state(channel.name());
        if !state.leased
            && !self.is_stopping.get()
            && let Some(lease) = self.local.lease(channel.name())?
        {
            let (pool, local) = (self.pool.clone(), self.local.clone());
            let feed = Feed::new(pool, local, self.workers.clone(), channel.clone(), lease);
            self.feeds
                .borrow_mut()
                .insert(channel.key.topic(), feed.clone());
            let channels = self.clone();
            self.pool.context.host.spawn(Box::pin(async move {
                feed.run(|| channels.stop_unless_followed(&feed.channel.key))
                    .await;
            }));
        }
        Ok(state)
    }

    fn stop_unless_followed(&self, key: &Key) {
        if self.followed(key).is_none()
            && let Some(feed) = self.feeds.borrow_mut().remove(&key.topic())
        {
            feed.stop();
        }
    }

    /// Whether the store can serve a subscriber that has seen `position`, with no need to ask Redis.
    pub fn is_ready(&self, state: &FeedState, position: Option<MessageId>) -> bool {
        let wanted = position.unwrap_or_default().max(state.expected);
        let is_stored = self.pool.context.settings.mode == Mode::Distributed;
        state
            .position
            .is_some_and(|reached| !is_stored || reached >= wanted)
    }

    /// The channels whose logs may lack messages from before the second that a multiplexed
    /// position wants next, each with the highest id that those can have.
    pub fn perhaps_behind<'a>(
        &self,
        names: &[Channel<'a>],
        position: &Position,
    ) -> impl Iterator<Item = (Channel<'a>, MessageId)> {
        let order_of = |name| self.local.state(name).order;
        let latest = order_of(names[position.latest_channel()]);
        (0..).zip(names).filter_map(move |(index, &name)| {
            let wanted = Some(position.first_wanted(index)).filter(|id| id.tag == 0)?;
            let (time, own) = (wanted.time.checked_sub(1)?, order_of(name));
            // What one connection has brought since the last fetch came in order.
            let came_first = own.connection != 0
                && own.connection == latest.connection
                && (latest.fetched_in..position.time()).contains(&time);
            let tag = u32::MAX;
            (time >= own.fetched_in && !came_first).then_some((name, MessageId { time, tag }))
        })
    }

    /// Waits until some worker's feed is ready and has reached `position`, or all that Redis has.
    pub async fn catch_up(
        self: &Rc<Self>,
        channel: &Rc<RemoteChannel>,
        position: Option<MessageId>,
    ) -> Result<(), Error> {
        let (pool, since) = (&self.pool, self.pool.context.host.now());
        let (mut latest, mut delay, mut deadline) = (None, FIRST_CHECK, None);
        loop {
            let state = self.ensure_feed(channel)?;
            let has_all = latest.is_some() && state.position >= latest;
            if has_all || self.is_ready(&state, position) {
                return Ok(());
            }
            // A feed that takes up a loaded backup needs no Redis.
            if pool.context.settings.mode != Mode::Backup || state.info.messages == 0 {
                pool.await_master(channel.slot, since).await?;
            }
            let now = pool.context.host.now();
            if now >= *deadline.get_or_insert(now + or_never(pool.context.settings.command_timeout))
            {
                return Err(Error::Unavailable);
            }
            // The position may be made up, or from a life of the channel that has ended.
            if state.position.is_some() && (latest.is_none() || delay == LAST_CHECK) {
                let id = self.find(&channel.key).await?.unwrap_or_default().last_id;
                if latest.replace(id.min(latest.unwrap_or(id))).is_none() {
                    continue;
                }
            }
            let own = self.feeds.borrow().get(&channel.key.topic()).cloned();
            match own {
                Some(feed) => drop(
                    pool.context
                        .host
                        .timeout(delay, feed.caught_up.notified())
                        .await,
                ),
                None => pool.context.host.sleep(delay).await,
            }
            delay = (delay * 2).min(LAST_CHECK);
        }
    }

    /// Waits a little for the feed to act on a delete, so that the next request here sees it.
    pub async fn await_deletion(&self, channel: &RemoteChannel, before: FeedState) {
        let is_unseen = |now: FeedState| now.leased && now.reports == before.reports;
        let mut delay = FIRST_CHECK;
        while before.position.is_some()
            && delay < 4 * LAST_CHECK
            && is_unseen(self.local.state(channel.name()))
        {
            self.pool.context.host.sleep(delay).await;
            delay *= 2;
        }
    }

    /// The channel's state in Redis.
    pub async fn find(&self, key: &Key) -> Result<Option<ChannelInfo>, Error> {
        let pool = &self.pool;
        let reply = pool.run(pool.call(Kind::Find, key), |_| {
            let mut command = pool.script(Script::Info, key);
            command.arg(key.as_bytes());
            command
        });
        pool.decode(&reply.await?, |mut reply| reply.optional_info())
    }

    /// Hands the feeds over now, and resolves when Redis no longer counts this worker's clients.
    pub fn stop(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        self.is_stopping.set(true);
        self.feeds
            .borrow_mut()
            .drain()
            .for_each(|(_, feed)| feed.stop());
        self.attachments.borrow().values().for_each(|it| it.stop());
        let channels = self.clone();
        async move {
            while !channels.attachments.borrow().is_empty() {
                channels.detached.notified().await;
            }
        }
    }
}
