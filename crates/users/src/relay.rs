//! Brings kicks from a backend into a server's log, and keeps the servers' logs equal.
//!
//! Each server has a *log* of kicks in its store, which all of its workers read. That outlives a
//! reload and an outage of the backend. A kick is also published on one channel of the backend, and
//! on each server one worker, the *relay*, copies what it hears there into the log.
//!
//! A backend may buffer nothing, or lose its buffer. So whenever a relay begins to listen, it says
//! what its server has, and the others publish again what it lacks.
//!
//! A backend may also lose a kick that it has accepted, and not know it. So after each kick the
//! servers compare what they have, at ever longer intervals.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::time::Duration;

use futures_lite::future;

use crate::kick::{Kick, KickKey, Kicks, MIN_LIFETIME, Scope, Serial};
use crate::message::{Digest, MAX_MESSAGE, Message, seconds_until};
use crate::user::User;

/// How often a worker tries to become the relay, and the relay to listen again.
const RETRY: Duration = Duration::from_millis(200);
/// A newcomer that hears nothing new for this long takes it that there is no other server.
const QUIET: Duration = Duration::from_millis(300);
/// Servers wait up to this long before they answer a newcomer, so that mostly one does the work.
const JITTER_MILLISECONDS: u64 = 40;
/// A relay that has not heard its own marker by then starts again.
const PATIENCE: Duration = Duration::from_secs(10);
/// The time between two ticks, and at most a fifth more, so that mostly one server sends a `Summary`.
const TICK_MILLISECONDS: u64 = 4000;
/// The most newcomers that one `Welcome` names. Others wait for quiet.
const MAX_WELCOMED: usize = 256;

/// What kicks need of a worker, for one backend. Whoever gives an error has logged it.
#[expect(async_fn_in_trait, reason = "a worker has one thread")]
pub trait Site {
    type Error;
    /// The right to be the relay, until it is dropped or its worker dies.
    type Lease;
    type Feed: Feed;

    /// Since 1970.
    fn now(&self) -> Duration;
    fn random(&self) -> u64;
    async fn sleep(&self, duration: Duration);

    /// All that the log has by now.
    async fn kicks(&self) -> impl Deref<Target = Kicks>;
    /// Appends to the log.
    fn record(&self, message: &[u8], seconds: u32) -> Result<(), Self::Error>;

    fn lease(&self) -> Option<Self::Lease>;
    /// Listens to the backend's channel, from its oldest message on.
    async fn follow(&self) -> Result<Self::Feed, Self::Error>;
    /// Ends the relay's feed, in whichever worker that is.
    fn end_feed(&self);
    async fn publish(&self, message: &[u8], seconds: u32) -> Result<(), Self::Error>;

    /// Whether the server has, since it started, learnt what the others know.
    fn is_in_sync(&self) -> bool;
    fn set_in_sync(&self) -> Result<(), Self::Error>;
}

#[expect(async_fn_in_trait, reason = "a worker has one thread")]
pub trait Feed {
    /// `None` once anything may have been missed. Dropping the future loses nothing.
    async fn next(&mut self) -> Option<Vec<u8>>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum NotKicked<E> {
    /// The group, name and channel are too long together.
    TooLong,
    /// There are [`Kicks::LIMIT`] already.
    TooMany,
    Failed(E),
}

/// Kicks a user on this server, and then on the others. If that fails, it still holds here,
/// and the relay passes it on when it can.
pub async fn kick<S: Site>(site: &S, user: User, scope: Scope) -> Result<(), NotKicked<S::Error>> {
    if site.kicks().await.is_full() {
        return Err(NotKicked::TooMany);
    }
    let (id, at) = (site.random(), site.now());
    let message = Message::Kicks(vec![Kick {
        id,
        user,
        at,
        scope,
    }]);
    let bytes = message.encode();
    if bytes.len() > MAX_MESSAGE {
        return Err(NotKicked::TooLong);
    }
    site.record(&bytes, message.lifetime(at))
        .map_err(NotKicked::Failed)?;
    let published = publish(site, &message).await;
    published
        .inspect_err(|_| site.end_feed())
        .map_err(NotKicked::Failed)
}

/// Each message is buffered for as long as any kick lasts. One that expired before an older one
/// would look like a gap.
async fn publish<S: Site>(site: &S, message: &Message) -> Result<(), S::Error> {
    let last = site.kicks().await.keys_from(0).next_back();
    let seconds = seconds_until(last.map(|(end, _)| end), site.now());
    let seconds = seconds.max(MIN_LIFETIME.as_secs() as u32);
    site.publish(&message.encode(), seconds).await
}

/// Every worker runs this, and one at a time gets anywhere.
pub async fn relay(site: &impl Site) -> ! {
    let mut lease = None;
    loop {
        lease = lease.or_else(|| site.lease());
        if lease.is_some()
            && let Ok(feed) = site.follow().await
        {
            Session::new(site, feed).run().await;
        }
        site.sleep(RETRY).await;
    }
}

/// A stretch of time in which the relay misses nothing.
struct Session<'a, S: Site> {
    site: &'a S,
    feed: S::Feed,
    id: u64,
    /// The kicks that another server may lack, and that nobody has published since.
    owed: BTreeSet<KickKey>,
    /// The sessions to welcome afterwards.
    newcomers: Vec<u64>,
    /// The log's latest kick, and how many ticks have found it so.
    unchanged: (Serial, u64),
    /// The log's latest kick when a `Summary` matched it, if one has since the last tick.
    confirmed: Option<Serial>,
}

/// Its methods give `None` when the session is over.
impl<'a, S: Site> Session<'a, S> {
    fn new(site: &'a S, feed: S::Feed) -> Self {
        Self {
            site,
            feed,
            id: site.random(),
            owed: BTreeSet::new(),
            newcomers: Vec::new(),
            unchanged: Default::default(),
            confirmed: None,
        }
    }

    async fn run(mut self) -> Option<()> {
        let (site, session) = (self.site, self.id);
        self.send(Message::Marker { session }).await?;
        let timeout = async {
            site.sleep(PATIENCE).await;
            None
        };
        future::or(self.load_buffer(), timeout).await?;
        self.greet().await?;

        let mut quiet = (!site.is_in_sync()).then(|| Box::pin(site.sleep(QUIET)));
        let (mut pause, mut tick) = (None, None);
        loop {
            enum Event {
                Heard(Option<Vec<u8>>),
                Pause,
                Quiet,
                Tick,
            }
            tick.get_or_insert_with(|| {
                let jitter = site.random() % (TICK_MILLISECONDS / 5);
                Box::pin(site.sleep(Duration::from_millis(TICK_MILLISECONDS + jitter)))
            });
            let heard = async { Event::Heard(self.feed.next().await) };
            let timers = future::or(
                after(&mut pause, Event::Pause),
                future::or(
                    after(&mut quiet, Event::Quiet),
                    after(&mut tick, Event::Tick),
                ),
            );
            let mut wait = Duration::ZERO;
            match future::or(heard, timers).await {
                Event::Heard(bytes) => {
                    let has_learnt = self.hear(&bytes?).await?;
                    if has_learnt && quiet.is_some() {
                        quiet = Some(Box::pin(site.sleep(QUIET)));
                    }
                    wait = Duration::from_millis(site.random() % JITTER_MILLISECONDS);
                }
                Event::Pause => self.answer().await?,
                Event::Quiet => site.set_in_sync().ok()?,
                Event::Tick => self.summarize().await?,
            }
            if pause.is_none() && !(self.owed.is_empty() && self.newcomers.is_empty()) {
                pause = Some(Box::pin(site.sleep(wait)));
            }
        }
    }

    async fn greet(&self) -> Option<()> {
        let digest = Digest::of(&*self.site.kicks().await, self.site.now());
        let session = self.id;
        self.send(Message::Hello { session, digest }).await
    }

    /// Says what the log has at the first, second, fourth... tick after it has changed, unless
    /// another server has just said the same.
    async fn summarize(&mut self) -> Option<()> {
        let known = self.site.kicks().await;
        let ticks = match self.unchanged {
            (serial, ticks) if serial == known.serial() => ticks + 1,
            _ => 1,
        };
        self.unchanged = (known.serial(), ticks);
        let is_due = self.confirmed.take() != Some(known.serial()) && ticks.is_power_of_two();
        if !is_due || known.keys_from(0).next().is_none() {
            return Some(());
        }
        let digest = Digest::of(&known, self.site.now());
        drop(known);
        self.send(Message::Summary(digest)).await
    }

    /// Greetings from before its marker need no answer: its own `Hello` has the same effect.
    async fn load_buffer(&mut self) -> Option<()> {
        loop {
            match Message::decode(&self.feed.next().await?) {
                Some(Message::Kicks(kicks)) => _ = self.learn(kicks).await?,
                Some(Message::Marker { session }) if session == self.id => return Some(()),
                _ => {}
            }
        }
    }

    /// Gives whether it has learnt of any kick.
    async fn hear(&mut self, bytes: &[u8]) -> Option<bool> {
        let site = self.site;
        match Message::decode(bytes) {
            Some(Message::Kicks(kicks)) => return self.learn(kicks).await,
            Some(Message::Hello { session, digest }) if session != self.id => {
                self.owed.extend(digest.missing(&*site.kicks().await));
                self.newcomers.push(session);
            }
            Some(Message::Welcome {
                sessions,
                digest,
                is_in_sync,
            }) if sessions.contains(&self.id) => {
                self.owed.extend(digest.missing(&*site.kicks().await));
                if is_in_sync && !site.is_in_sync() {
                    site.set_in_sync().ok()?;
                }
            }
            Some(Message::Summary(digest)) => {
                let known = site.kicks().await;
                self.confirmed = digest.matches(&known).then(|| known.serial());
                drop(known);
                if self.confirmed.is_none() {
                    self.greet().await?;
                }
            }
            _ => {}
        }
        Some(false)
    }

    /// Gives whether any was new.
    async fn learn(&mut self, mut kicks: Vec<Kick>) -> Option<bool> {
        let (known, now) = (self.site.kicks().await, self.site.now());
        kicks
            .iter()
            .for_each(|kick| _ = self.owed.remove(&kick.key()));
        kicks.retain(|kick| known.lacks(kick, now));
        drop(known);
        if kicks.is_empty() {
            return Some(false);
        }
        let message = Message::Kicks(kicks);
        self.site
            .record(&message.encode(), message.lifetime(now))
            .ok()?;
        Some(true)
    }

    /// Publishes one message of what it owes, or else the welcome.
    async fn answer(&mut self) -> Option<()> {
        let known = self.site.kicks().await;
        let message = if self.owed.is_empty() {
            let mut sessions = std::mem::take(&mut self.newcomers);
            if sessions.is_empty() {
                return Some(());
            }
            sessions.truncate(MAX_WELCOMED);
            Message::Welcome {
                sessions,
                digest: Digest::of(&known, self.site.now()),
                is_in_sync: self.site.is_in_sync(),
            }
        } else {
            Message::Kicks(self.take_owed(&known))
        };
        drop(known);
        self.send(message).await
    }

    /// As many as fit in a message.
    fn take_owed(&mut self, known: &Kicks) -> Vec<Kick> {
        let (mut kicks, mut size) = (Vec::new(), 0);
        while let Some(&key) = self.owed.last() {
            if let Some(kick) = known.get(key) {
                size += Message::Kicks(vec![kick.clone()]).encode().len();
                if size > MAX_MESSAGE && !kicks.is_empty() {
                    break;
                }
                kicks.push(kick.clone());
            }
            self.owed.pop_last();
        }
        kicks
    }

    async fn send(&self, message: Message) -> Option<()> {
        publish(self.site, &message).await.ok()
    }
}

/// Gives `event` when the timer, if there is one, runs out, and removes the timer.
async fn after<T>(timer: &mut Option<impl Future + Unpin>, event: T) -> T {
    match timer {
        Some(running) => _ = running.await,
        None => future::pending().await,
    }
    *timer = None;
    event
}
