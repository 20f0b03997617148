//! One worker's part in presence: its own members, its watchers, and the roster.

mod inbound;
mod liveness;
mod outbound;

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use bytes::Bytes;

use self::liveness::Liveness;
pub use self::liveness::{Path, Reach, Surroundings};
use self::outbound::Outbox;
use crate::format::Format;
use crate::member::{Hook, Member, Topic};
use crate::notifier::{Event, Notifier};
use crate::peers::{OWN, Peers};
use crate::roster::{Change, Claim, Effect, Roster};
use crate::watch::{Detail, Progress, Watcher, Watchers};
use crate::wire::{Id, MAX_RECORD, Profile, Record};

/// The most members that one participant has of its own, with those in their grace time.
const MAX_OWN: usize = 1_000_000;
/// How many members one step looks at.
const STEP: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Identity {
    /// Random, and new for each worker.
    pub id: Id,
    /// Equal for the workers that share a store.
    pub server: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The member is over [`MAX_RECORD`].
    TooLong,
    /// This worker has too many members.
    Full,
}

/// Its owner drives it:
///
/// - It passes each message of any participant to [`receive`](Self::receive), and calls
///   [`connect`](Self::connect) whenever it has begun to listen on a path.
/// - Soon after any call, and ten times a second, it calls [`tick`](Self::tick), and
///   [`step`](Self::step) until that returns false.
/// - It then delivers the [`next_events`](Self::next_events), and sends each
///   [`next_message`](Self::next_message) on both paths. A message may get lost.
///
/// Times are from any clock that never goes back, but for those called `wall_clock`.
pub struct Participant {
    identity: Identity,
    profile: Profile,
    roster: Roster,
    peers: Peers,
    watchers: Watchers,
    notifiers: Vec<Notifier>,
    outbox: Outbox,
    liveness: Liveness,
    own_members: usize,
    /// Own members without a connection, by the end of their grace time and their claim's epoch.
    leaving: BTreeMap<(Duration, u32), Member>,
    last_epoch: u32,
    /// A search for void claims that is under way, and the last member that it has looked at.
    purge: Option<Option<Member>>,
}

impl Participant {
    /// `grace` is how long its members stay if it dies.
    pub fn new(identity: Identity, grace: Duration, now: Duration) -> Self {
        Self {
            identity,
            profile: Profile {
                grace: grace.as_millis() as u64,
                ..Profile::default()
            },
            roster: Roster::default(),
            peers: Peers::default(),
            watchers: Watchers::default(),
            notifiers: Vec::new(),
            outbox: Outbox::default(),
            liveness: Liveness::new(now),
            own_members: 0,
            leaving: BTreeMap::new(),
            last_epoch: 0,
            purge: None,
        }
    }

    /// It can tell this hook. Call it before anything else.
    pub fn serve(&mut self, hook: Hook) {
        if !self.profile.hooks.contains(&hook) {
            self.profile.hooks.push(hook);
            self.notifiers.push(Notifier::new(hook));
        }
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    /// Whether it has learnt who was there before it started. Watchers get nothing until then.
    pub fn is_ready(&self) -> bool {
        self.profile.seniority.is_some()
    }

    /// Adds a connection of the user. An empty user counts a subscription instead. The result is
    /// for [`leave`](Self::leave).
    pub fn join(
        &mut self,
        topic: &Topic,
        (user, info): (&str, &str),
        hook: Option<Hook>,
        now: Duration,
        wall_clock: Duration,
    ) -> Result<Member, Refusal> {
        if topic.group().len() + topic.id().len() + user.len() + info.len() > MAX_RECORD {
            return Err(Refusal::TooLong);
        }
        let (known, claim) = self.roster.get(&Member::key(topic, user), OWN).unzip();
        let claim = claim.flatten();
        if claim.is_none() && self.own_members == MAX_OWN {
            return Err(Refusal::Full);
        }
        let time = wall_clock.as_millis() as u64;
        let version = match known {
            Some(known) if known.info() == info => known.version(),
            Some(known) => time.max(known.version().saturating_add(1)),
            None => time,
        };
        let record = Record {
            topic: topic.as_bytes(),
            user,
            info,
            hook,
            version,
            connections: claim.map_or(0, |it| it.connections) + 1,
        };
        let effect = self.put_own(&record, 0, now);
        self.own_members += usize::from(claim.is_none());
        if claim.is_none() || effect.change.is_some() || effect.is_news_to_hook {
            self.outbox.note_change(&effect.member);
        }
        if effect.change == Some(Change::Update) {
            self.outbox.note_update(&effect.member);
        }
        Ok(effect.member)
    }

    /// Takes a connection away. Without any, the member leaves after `grace`.
    pub fn leave(&mut self, member: &Member, grace: Duration, now: Duration) {
        let Some((member, Some(claim))) = self.roster.get(member, OWN) else {
            return;
        };
        let (member, connections) = (member.clone(), claim.connections.saturating_sub(1));
        if connections == 0 && grace.is_zero() {
            return self.remove_own(&member, now);
        }
        self.last_epoch = self.last_epoch.wrapping_add(1).max(1);
        self.put_own(&Record::of(&member, connections), self.last_epoch, now);
        if connections == 0 {
            self.leaving.insert((now + grace, self.last_epoch), member);
        }
    }

    fn put_own(&mut self, record: &Record<'_>, epoch: u32, now: Duration) -> Effect {
        let claim = Claim {
            peer: OWN,
            epoch,
            connections: record.connections,
        };
        let effect = self.roster.put(record, claim);
        if effect.changes_subscriptions {
            self.outbox.note_change(&effect.member);
        }
        self.spread(&effect, now);
        effect
    }

    fn remove_own(&mut self, member: &Member, now: Duration) {
        self.withdraw(member, OWN, now);
        self.own_members -= 1;
        self.outbox.note_change(member);
    }

    fn withdraw(&mut self, member: &Member, peer: u32, now: Duration) {
        if let Some(effect) = self.roster.withdraw(member, |claim| claim.peer == peer) {
            self.spread(&effect, now);
        }
    }

    /// Every write to the roster passes here.
    fn spread(&mut self, effect: &Effect, now: Duration) {
        self.watchers.note(effect);
        if let Some(notifier) = self.notifier(effect.member.hook()) {
            if effect.is_news_to_hook {
                notifier.note_change(&effect.member, now);
            }
            if effect.changes_subscriptions {
                notifier.note_count(effect.member.topic());
            }
        }
    }

    fn notifier(&mut self, hook: Option<Hook>) -> Option<&mut Notifier> {
        self.notifiers.iter_mut().find(|it| Some(it.hook) == hook)
    }

    /// `wake` is called when there is something to [`read`](Self::read). It must not use this.
    pub fn watch(
        &mut self,
        topic: &Topic,
        detail: Detail,
        format: impl Format,
        wake: impl Fn() + 'static,
    ) -> Watcher {
        self.watchers.add(topic, detail, format, Box::new(wake))
    }

    /// Returns its `wake`, for the caller to drop.
    pub fn unwatch(&mut self, watcher: Watcher) -> impl Sized + use<> {
        self.watchers.remove(watcher)
    }

    /// Passes the frames that the watcher lacks to `emit`, until that breaks off.
    pub fn read(
        &mut self,
        watcher: &mut Watcher,
        now: Duration,
        emit: impl FnMut(&Bytes) -> ControlFlow<()>,
    ) -> Progress {
        match self.is_ready() {
            true => self.watchers.read(watcher, &self.roster, now, emit),
            false => Progress::CaughtUp,
        }
    }

    /// Does a small piece of what is due. Returns whether there was any.
    pub fn step(&mut self, now: Duration) -> bool {
        self.end_grace(now) || self.purge(now) || (self.is_ready() && self.watchers.step(now))
    }

    fn end_grace(&mut self, now: Duration) -> bool {
        let Some(first) = self.leaving.first_entry().filter(|it| it.key().0 <= now) else {
            return false;
        };
        let ((_, epoch), member) = first.remove_entry();
        // A user who has come back, and perhaps gone again, has a claim of another epoch.
        if let Some((_, Some(claim))) = self.roster.get(&member, OWN)
            && claim.epoch == epoch
        {
            self.remove_own(&member, now);
        }
        true
    }

    fn purge(&mut self, now: Duration) -> bool {
        if self.purge.is_none() && self.peers.take_void_claims() {
            self.purge = Some(None);
        }
        let Some(after) = self.purge.take() else {
            return false;
        };
        let mut void = Vec::new();
        for (member, claims) in self.roster.scan(after.as_ref()).take(STEP) {
            if claims.iter().any(|claim| self.peers.is_void(claim)) {
                void.push(member.clone());
            }
            self.purge = Some(Some(member.clone()));
        }
        for member in void {
            if let Some(effect) = self.roster.withdraw(&member, |it| self.peers.is_void(it)) {
                self.spread(&effect, now);
            }
        }
        true
    }

    /// Events that this participant is to tell the application of, for the whole fleet.
    pub fn next_events(&mut self, now: Duration) -> Option<(Hook, Vec<Event>)> {
        self.notifiers.iter_mut().find_map(|notifier| {
            let events = notifier.take(&self.roster, &mut self.outbox.told, now);
            (!events.is_empty()).then_some((notifier.hook, events))
        })
    }
}
