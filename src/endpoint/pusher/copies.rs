//! Cached events on PostgreSQL, where a server has only what it was listening for.
//!
//! Each event of a cache channel is copied to one channel of its app, which every worker follows.
//! The copy's content type has the original's id and channel, or says that the channel was deleted.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use nchan_hub::Progress;
use nchan_protocol::channel::Channels;
use nchan_protocol::{Message, MessageId, Position};
use nchan_pusher::App;
use nchan_pusher::cache::LastEvents;
use nchan_pusher::channel::{CACHE_TIME, Channel};
use nchan_store::Retention;

use crate::broker::{self, Access, Admitted, Caller, Failure, Internal, Member, Publisher};
use crate::config::backend::Backend;
use crate::config::{self, Located, Location};
use crate::delivery::{self, Notice, Subscriber, Subscription};
use crate::endpoint::stream::TURN;
use crate::nginx::event::cancelable_sleep;
use crate::nginx::executor::{Signal, spawn};
use crate::nginx::{Local, Request};

/// No client can name it.
const COPIES: &str = "#cache";
/// Comes before the channel's name in a content type.
const DELETED: &str = "deleted ";
/// The workers of a reload start with what is buffered.
const RETENTION: Retention = Retention {
    messages: 1000,
    seconds: CACHE_TIME.as_secs() as u32,
};
const RETRY: Duration = Duration::from_millis(250);

/// A backend's index, and an app's id.
type Key = (usize, &'static str);

static FOLLOWERS: Local<OnceCell<HashMap<Key, Rc<Follower>>>> = Local::new(OnceCell::new());

struct Follower {
    location: &'static Location,
    app: &'static App,
    subscription: Subscription,
    events: RefCell<LastEvents>,
    has_ended: Signal,
}

/// `None` where the channel's own buffer has its last event, on every server.
fn key(location: &Location, app: &'static App) -> Option<Key> {
    let index = location.backend.index?;
    matches!(config::main().backends[index], Backend::Postgres(_)).then_some((index, &app.id))
}

fn admit(location: &'static Location, app: &App, access: Access, id: &str) -> Admitted {
    Admitted::internal(
        location,
        access,
        Channels::one(app.id.as_bytes(), id.as_bytes()),
    )
}

/// Call it as the worker starts, after the backends have.
pub fn start() {
    let mut followers = HashMap::new();
    for location in config::main().pusher_endpoints.iter().map(|it| it.get()) {
        for app in location.pusher.apps.iter() {
            if let Some(key) = key(location, app) {
                followers
                    .entry(key)
                    .or_insert_with(|| Follower::start(location, app));
            }
        }
    }
    FOLLOWERS.get_or_init(|| followers);
}

/// Call it once an event of a cache channel has been confirmed. It is read back, since a hook may
/// have changed it.
pub async fn share(request: &Request, app: &'static App, channel: &str) -> Result<(), Failure> {
    let location = request.location();
    if key(location, app).is_none() {
        return Ok(());
    }
    let copy = |id: MessageId, it: Message<'_>| {
        (
            format!("{} {} {channel}", id.time, id.tag),
            it.event.to_vec(),
            it.body.to_vec(),
        )
    };
    let original = admit(location, app, Access::Subscribe, channel);
    if let Some((origin, event, body)) = &broker::latest(request, &original, copy).await? {
        let content_type = origin.as_bytes();
        let message = Message {
            body,
            content_type,
            event,
            ..Message::default()
        };
        send(location, app, message).await?;
    }
    Ok(())
}

/// Call it once these channels have been deleted at this location, which need not be Pusher's.
pub async fn withdraw(location: &Location, deleted: &Channels) -> Result<(), Failure> {
    let (index, group) = (location.backend.index, deleted.group());
    let mut followers = FOLLOWERS.get().into_iter().flatten();
    let Some((_, follower)) =
        followers.find(|(key, _)| Some(key.0) == index && key.1.as_bytes() == group)
    else {
        return Ok(());
    };
    let names = deleted.ids().filter_map(|id| str::from_utf8(id).ok());
    for name in names.filter(|name| Channel::parse(name).is_ok_and(|it| it.is_cache)) {
        let content_type = [DELETED, name].concat();
        let message = Message {
            content_type: content_type.as_bytes(),
            ..Message::default()
        };
        send(follower.location, follower.app, message).await?;
    }
    Ok(())
}

async fn send(location: &'static Location, app: &App, message: Message<'_>) -> Result<(), Failure> {
    let publisher = Publisher::new(admit(location, app, Access::Publish, COPIES), RETENTION);
    if let Some(receipt) = publisher.publish(&Internal, message).await? {
        publisher.confirm(&Internal, receipt).await?;
    }
    Ok(())
}

/// Passes the channel's last event to `read`, if this worker has had a copy.
pub fn find<T>(
    location: &Location,
    app: &'static App,
    channel: &str,
    read: impl FnOnce(MessageId, Message<'_>) -> T,
) -> Option<T> {
    let follower = FOLLOWERS.get()?.get(&key(location, app)?)?;
    delivery::refresh();
    // One that is still catching up cannot tell which event is the last.
    follower.read().then_some(())?;
    let events = follower.events.borrow();
    events.get(channel).map(|(id, message)| read(id, message))
}

fn origin_of(copy: Message<'_>) -> Option<(MessageId, &str)> {
    let mut words = str::from_utf8(copy.content_type).ok()?.split(' ');
    let (time, tag) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some((MessageId { time, tag }, words.next()?))
}

fn deleted_by(copy: Message<'_>) -> Option<&str> {
    str::from_utf8(copy.content_type)
        .ok()?
        .strip_prefix(DELETED)
}

impl Follower {
    fn start(location: &'static Location, app: &'static App) -> Rc<Self> {
        let follower = Rc::new(Self {
            location,
            app,
            subscription: Subscription::internal(),
            events: RefCell::default(),
            has_ended: Signal::default(),
        });
        follower.subscription.report_to(follower.clone());
        spawn(follower.clone().follow()).detach();
        follower
    }

    async fn follow(self: Rc<Self>) {
        loop {
            let admitted = admit(self.location, self.app, Access::Subscribe, COPIES);
            let start = Some(Position::start(1));
            if let Ok(_subscribed) =
                broker::subscribe(&Internal, self.clone(), admitted, start).await
            {
                self.subscription.wake();
                self.has_ended.wait().await;
            }
            // After a gap, what it has may not be the last.
            self.events.take();
            cancelable_sleep(RETRY).await;
        }
    }

    /// Returns whether it has caught up.
    fn read(&self) -> bool {
        let progress = self.subscription.read(TURN, |_, run, range| {
            for copy in range.map(|index| run.message(index)) {
                if let Some((id, channel)) = origin_of(copy) {
                    self.events.borrow_mut().insert(channel, id, copy);
                } else if let Some(channel) = deleted_by(copy) {
                    self.events.borrow_mut().remove(channel);
                }
            }
        });
        match progress {
            Progress::CaughtUp => {}
            Progress::Behind => self.subscription.wake(),
            Progress::Ended { .. } => self.has_ended.raise(),
        }
        progress == Progress::CaughtUp
    }
}

impl Subscriber for Follower {
    fn notify(self: Rc<Self>, _: Notice) {
        self.read();
    }
}

impl Caller for Rc<Follower> {
    fn with_request<T>(&self, _: impl FnOnce(&Request) -> T) -> Option<T> {
        None
    }
}

impl Member for Rc<Follower> {
    fn location(&self) -> &'static Location {
        self.location
    }

    fn subscription(&self) -> &Subscription {
        &self.subscription
    }
}
