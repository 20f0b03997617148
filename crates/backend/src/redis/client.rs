//! One worker's view of the channels in Redis: which it feeds, and where it has clients.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, MessageId};
use nchan_store::FeedState;
use tokio::sync::Notify;

use super::feed::Feed;
use super::fleet::Fleet;
use super::key::Key;
use super::link::Event;
use super::presence::{Member, Presence};
use super::script::Script;
use super::session::Session;
use super::settings::Mode;
use super::stats::Kind;
use crate::{Channel, Error, Interest, Local, or_never};

/// A worker that waits for another's feed looks again after this long, and then less and less often.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LAST_LOOK: Duration = Duration::from_millis(50);

/// A channel under its names here and in Redis.
pub struct Place {
    group: Box<[u8]>,
    id: Box<[u8]>,
    pub key: Key,
    pub slot: u16,
    /// The settings of the latest subscriber.
    pub interest: Cell<Interest>,
}

impl Place {
    pub fn new(channel: Channel, key: Key) -> Rc<Self> {
        Rc::new(Self {
            group: channel.group.into(),
            id: channel.id.into(),
            slot: key.slot(),
            key,
            interest: Cell::default(),
        })
    }

    pub fn channel(&self) -> Channel<'_> {
        let (group, id) = (&*self.group, &*self.id);
        Channel { group, id }
    }
}

pub struct Client {
    pub fleet: Rc<Fleet>,
    pub local: Rc<dyn Local>,
    /// By topic.
    pub feeds: RefCell<HashMap<Vec<u8>, Rc<Feed>>>,
    presences: RefCell<HashMap<Key, Rc<Presence>>>,
    pub is_stopping: Cell<bool>,
    forgot: Notify,
}

impl Client {
    pub fn start(fleet: Rc<Fleet>, local: Rc<dyn Local>) -> Rc<Self> {
        let client = Rc::new(Self {
            fleet,
            local,
            feeds: RefCell::default(),
            presences: RefCell::default(),
            is_stopping: Cell::new(false),
            forgot: Notify::new(),
        });
        let listener = client.clone();
        let listener = move |session: &Rc<Session>, event| listener.dispatch(session, event);
        client.fleet.listener.get_or_init(|| Box::new(listener));
        client
            .fleet
            .host
            .spawn(Box::pin(client.clone().follow_routes()));
        client
    }

    fn dispatch(&self, session: &Rc<Session>, event: Event) {
        let (Event::Message { topic, .. } | Event::Evicted { topic }) = &event;
        let feed = self.feeds.borrow().get(topic).cloned();
        match (feed.filter(|feed| feed.listens_on(session)), event) {
            (Some(feed), Event::Message { payload, .. }) => feed.hear(payload),
            (Some(feed), Event::Evicted { .. }) => feed.evicted(),
            (None, _) => {}
        }
    }

    async fn follow_routes(self: Rc<Self>) {
        loop {
            self.fleet.changed.notified().await;
            self.reconsider();
        }
    }

    fn reconsider(&self) {
        self.feeds
            .borrow()
            .values()
            .for_each(|feed| feed.reconsider());
        self.presences
            .borrow()
            .values()
            .for_each(|presence| presence.reconsider());
    }

    /// Counts one more client of this worker on the channel.
    pub fn join(self: &Rc<Self>, channel: Channel, key: Key) -> (Rc<Place>, Member) {
        let mut presences = self.presences.borrow_mut();
        let presence = presences.entry(key).or_insert_with_key(|key| {
            Presence::start(self.clone(), Place::new(channel, key.clone()))
        });
        (presence.place.clone(), presence.join())
    }

    /// The channel, if this worker has clients on it.
    pub fn followed(&self, key: &Key) -> Option<Rc<Place>> {
        let presences = self.presences.borrow();
        let presence = presences.get(key).filter(|presence| presence.clients() > 0);
        presence.map(|presence| presence.place.clone())
    }

    pub fn forget(&self, key: &Key) {
        self.presences.borrow_mut().remove(key);
        self.forgot.notify_waiters();
    }

    /// Starts a feed, unless some worker has one. Gives the channel's state from before.
    pub fn ensure_feed(self: &Rc<Self>, place: &Rc<Place>) -> Result<FeedState, Error> {
        let state = self.local.state(place.channel());
        if !state.leased
            && !self.is_stopping.get()
            && let Some(lease) = self.local.lease(place.channel())?
        {
            let feed = Feed::start(self.clone(), place.clone(), lease);
            self.feeds.borrow_mut().insert(place.key.topic(), feed);
        }
        Ok(state)
    }

    /// Whether the store can serve a subscriber that has seen `position`, with no need to ask Redis.
    pub fn is_ready(&self, state: &FeedState, position: Option<MessageId>) -> bool {
        let wanted = position.unwrap_or_default().max(state.expected);
        let is_stored = self.fleet.settings.mode == Mode::Distributed;
        state
            .position
            .is_some_and(|reached| !is_stored || reached >= wanted)
    }

    /// Waits until some worker's feed is ready and has reached `position`, or all that Redis has.
    pub async fn catch_up(
        self: &Rc<Self>,
        place: &Rc<Place>,
        position: Option<MessageId>,
    ) -> Result<(), Error> {
        let (fleet, since) = (&self.fleet, self.fleet.host.now());
        let (mut latest, mut look, mut deadline) = (None, FIRST_LOOK, None);
        loop {
            let state = self.ensure_feed(place)?;
            let has_all = latest.is_some() && state.position >= latest;
            if has_all || self.is_ready(&state, position) {
                return Ok(());
            }
            fleet.await_master(place.slot, since).await?;
            let now = fleet.host.now();
            if now >= *deadline.get_or_insert(now + or_never(fleet.settings.command_timeout)) {
                return Err(Error::Unavailable);
            }
            // The position may be made up, or from a life of the channel that has ended.
            if state.position.is_some() && (latest.is_none() || look == LAST_LOOK) {
                let id = self.find(&place.key).await?.unwrap_or_default().last_id;
                if latest.replace(id.min(latest.unwrap_or(id))).is_none() {
                    continue;
                }
            }
            let own = self.feeds.borrow().get(&place.key.topic()).cloned();
            match own {
                Some(feed) => drop(fleet.host.timeout(look, feed.caught_up.notified()).await),
                None => fleet.host.sleep(look).await,
            }
            look = (look * 2).min(LAST_LOOK);
        }
    }

    /// Waits a little for the feed to act on a delete, so that the next request here sees it.
    pub async fn await_deletion(&self, place: &Place, before: FeedState) {
        let is_unseen = |now: FeedState| now.leased && now.reports == before.reports;
        let mut look = FIRST_LOOK;
        while before.position.is_some()
            && look < 4 * LAST_LOOK
            && is_unseen(self.local.state(place.channel()))
        {
            self.fleet.host.sleep(look).await;
            look *= 2;
        }
    }

    /// The channel's state in Redis.
    pub async fn find(&self, key: &Key) -> Result<Option<ChannelInfo>, Error> {
        let fleet = &self.fleet;
        let reply = fleet.run(fleet.call(Kind::Find, key), |_| {
            let mut command = fleet.script(Script::Info, key);
            command.arg(key.as_bytes());
            command
        });
        fleet.decode(&reply.await?, |mut reply| reply.optional_info())
    }

    /// Hands the feeds over now, and resolves when Redis no longer counts this worker's clients.
    pub fn stop(self: &Rc<Self>) -> impl Future<Output = ()> + use<> {
        self.is_stopping.set(true);
        for feed in self.feeds.take().into_values() {
            feed.stop();
        }
        self.reconsider();
        let client = self.clone();
        async move {
            while !client.presences.borrow().is_empty() {
                client.forgot.notified().await;
            }
        }
    }
}
