//! A topic's list and then its changes, for this worker's clients.
//!
//! Changes are gathered in *rounds*, which last longer the more watchers a topic has. A watcher is
//! a cursor into the rounds, and lists and rounds are encoded once for all that have one format.

use std::any::TypeId;
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::BuildHasher;
use std::ops::ControlFlow;
use std::time::Duration;

use bytes::Bytes;
use slab::Slab;

use crate::format::{Encode, Format};
use crate::member::{Member, Topic};
use crate::roster::{Change, Effect, Roster};

/// A list is one frame, encoded in one go. A larger topic can be counted, or read in pages.
pub const MAX_LISTED: usize = 25_000;
/// The same limit, for the bytes of the users and their info.
pub const MAX_LISTED_BYTES: usize = 8 << 20;

/// About four times what a write costs, so that changes take at most a part of a worker's time.
const ROUND_PER_WATCHER: Duration = Duration::from_micros(40);
const LONGEST_ROUND: Duration = Duration::from_millis(500);
const BETWEEN_COUNTS: Duration = Duration::from_secs(1);
/// A watcher that is further behind than these starts over.
const KEPT_CHANGES: usize = 2 * MAX_LISTED;
const KEPT_FOR: Duration = Duration::from_secs(30);
const CACHED_BYTES: usize = 2 * MAX_LISTED_BYTES;
const CACHED_FOR: Duration = Duration::from_secs(1);
const WOKEN_AT_ONCE: usize = 512;

/// What a watcher is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// The list, and each change to it.
    Members,
    /// How many members there are.
    Count,
    /// How many counted subscriptions there are.
    Subscriptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    CaughtUp,
    Behind,
    /// It has missed changes, and cannot be given a new list.
    Lost,
}

/// One client's place in a topic. It has to be given back to its participant.
pub struct Watcher {
    audience: usize,
    place: usize,
    format: Box<dyn Encode>,
    /// Equal for watchers that can share bytes.
    view: u64,
    cursor: Cursor,
    has_begun: bool,
}

#[derive(Clone, Copy)]
enum Cursor {
    /// It needs a list that includes all rounds before this one.
    List(u64),
    /// The next round that it needs.
    Round(u64),
    Count {
        /// The audience's version when it last had the right count.
        version: Option<u64>,
        /// The last count that it was sent, and when.
        sent: Option<(usize, Duration)>,
    },
}

impl Watcher {
    /// Whether it has had its list, or its first count.
    pub fn has_begun(&self) -> bool {
        self.has_begun
    }
}

struct Round {
    changes: Vec<(Change, Member)>,
    ended: Duration,
}

/// When the watchers of one kind are next woken.
#[derive(Default)]
struct Alarm {
    is_set: bool,
    not_before: Duration,
}

impl Alarm {
    fn due(&self) -> Option<Duration> {
        self.is_set.then_some(self.not_before)
    }

    fn ring(&mut self, now: Duration, pause: Duration) -> bool {
        let is_due = self.due().is_some_and(|due| due <= now);
        if is_due {
            (self.is_set, self.not_before) = (false, now + pause);
        }
        is_due
    }
}

type Wake = Box<dyn Fn()>;

/// The watchers of one topic.
struct Audience {
    topic: Topic,
    /// No other audience has had it.
    serial: u64,
    watchers: Slab<(Detail, Wake)>,
    /// How many of them want the members.
    listers: usize,
    /// The round that has yet to end.
    open: Vec<(Change, Member)>,
    rounds: VecDeque<Round>,
    first_round: u64,
    kept_changes: usize,
    /// Grows with whatever may change a count.
    version: u64,
    for_lists: Alarm,
    for_counts: Alarm,
    /// Its entry in [`Watchers::schedule`].
    due: Option<Duration>,
}

impl Audience {
    fn open_round(&self) -> u64 {
        self.first_round + self.rounds.len() as u64
    }

    fn end_round(&mut self, now: Duration) {
        if !self.open.is_empty() {
            let changes = std::mem::take(&mut self.open);
            self.kept_changes += changes.len();
            self.rounds.push_back(Round {
                changes,
                ended: now,
            });
        }
        while let Some(oldest) = self.rounds.front()
            && (now >= oldest.ended + KEPT_FOR
                || self.kept_changes - oldest.changes.len() > KEPT_CHANGES)
        {
            self.kept_changes -= oldest.changes.len();
            self.first_round += 1;
            self.rounds.pop_front();
        }
    }

    fn next_due(&self) -> Option<Duration> {
        let expiry = self.rounds.front().map(|oldest| oldest.ended + KEPT_FOR);
        let times = [self.for_lists.due(), self.for_counts.due(), expiry];
        times.into_iter().flatten().min()
    }
}

/// Encoded frames, by view and by round. A list has no round in its key, and the next in its value.
#[derive(Default)]
struct Cache {
    entries: HashMap<(u64, Option<u64>), (u64, Bytes)>,
    bytes: usize,
    expires: Duration,
}

impl Cache {
    fn insert(&mut self, key: (u64, Option<u64>), next_round: u64, bytes: &Bytes) {
        if self.bytes > CACHED_BYTES {
            self.clear();
        }
        self.bytes += bytes.len();
        self.entries.insert(key, (next_round, bytes.clone()));
    }

    fn clear(&mut self) {
        (self.entries, self.bytes) = (HashMap::new(), 0);
    }
}

/// An audience whose watchers of one kind are being woken, from some place on.
struct Waking {
    audience: usize,
    for_lists: bool,
    place: usize,
}

#[derive(Default)]
pub(crate) struct Watchers {
    audiences: Slab<Audience>,
    by_topic: HashMap<Topic, usize>,
    last_serial: u64,
    schedule: BTreeSet<(Duration, usize)>,
    waking: VecDeque<Waking>,
    cache: Cache,
}

/// A watcher that needs the list of a topic that is not is [`Progress::Lost`].
pub fn is_listable(roster: &Roster, topic: &Topic) -> bool {
    roster.count(topic) <= MAX_LISTED && roster.size(topic) <= MAX_LISTED_BYTES
}

impl Watchers {
    pub fn add<F: Format>(
        &mut self,
        topic: &Topic,
        detail: Detail,
        format: F,
        wake: Wake,
    ) -> Watcher {
        let index = *self.by_topic.entry(topic.clone()).or_insert_with(|| {
            self.last_serial += 1;
            self.audiences.insert(Audience {
                topic: topic.clone(),
                serial: self.last_serial,
                watchers: Slab::with_capacity(1),
                listers: 0,
                open: Vec::new(),
                rounds: VecDeque::new(),
                first_round: 0,
                kept_changes: 0,
                version: 0,
                for_lists: Alarm::default(),
                for_counts: Alarm::default(),
                due: None,
            })
        });
        let audience = &mut self.audiences[index];
        let cursor = if detail == Detail::Members {
            audience.listers += 1;
            audience.for_lists.is_set = true;
            Cursor::List(audience.open_round() + u64::from(!audience.open.is_empty()))
        } else {
            audience.for_counts.is_set = true;
            let (version, sent) = (None, None);
            Cursor::Count { version, sent }
        };
        let view = (audience.serial, TypeId::of::<F>(), &format);
        let watcher = Watcher {
            audience: index,
            place: audience.watchers.insert((detail, wake)),
            view: self.by_topic.hasher().hash_one(view),
            format: Box::new(format),
            cursor,
            has_begun: false,
        };
        self.reschedule(index);
        watcher
    }

    /// Returns what would have woken it.
    pub fn remove(&mut self, watcher: Watcher) -> Wake {
        let audience = &mut self.audiences[watcher.audience];
        let (detail, wake) = audience.watchers.remove(watcher.place);
        audience.listers -= usize::from(detail == Detail::Members);
        if audience.listers == 0 {
            // Changes go unrecorded from now on, so what is cached must not be found again.
            self.last_serial += 1;
            audience.serial = self.last_serial;
        }
        if audience.watchers.is_empty() {
            let audience = self.audiences.remove(watcher.audience);
            self.by_topic.remove(&audience.topic);
            if let Some(due) = audience.due {
                self.schedule.remove(&(due, watcher.audience));
            }
        }
        wake
    }

    pub fn note(&mut self, effect: &Effect) {
        let (member, change) = (&effect.member, effect.change);
        if change.is_none() && !effect.changes_subscriptions {
            return;
        }
        let Some(&index) = self.by_topic.get(member.topic()) else {
            return;
        };
        let audience = &mut self.audiences[index];
        audience.version += 1;
        audience.for_counts.is_set |= audience.watchers.len() > audience.listers;
        if let Some(change) = change.filter(|_| audience.listers > 0 && !member.is_anonymous()) {
            audience.open.push((change, member.clone()));
            audience.for_lists.is_set = true;
        }
        self.reschedule(index);
    }

    fn reschedule(&mut self, index: usize) {
        let audience = &mut self.audiences[index];
        let due = audience.next_due();
        if due != audience.due {
            if let Some(old) = std::mem::replace(&mut audience.due, due) {
                self.schedule.remove(&(old, index));
            }
            self.schedule.extend(due.map(|due| (due, index)));
        }
    }

    /// Ends a round that is due, or wakes some watchers. Returns whether there was anything to do.
    pub fn step(&mut self, now: Duration) -> bool {
        if now >= self.cache.expires {
            self.cache.clear();
            self.cache.expires = now + CACHED_FOR;
        }
        if let Some(waking) = self.waking.pop_front() {
            self.wake_some(waking);
            return true;
        }
        let Some(&(_, index)) = self.schedule.first().filter(|(due, _)| *due <= now) else {
            return false;
        };
        let audience = &mut self.audiences[index];
        audience.end_round(now);
        let round = (ROUND_PER_WATCHER * audience.listers as u32).min(LONGEST_ROUND);
        // A little over the limit, since a watcher that is woken too early has to wait again.
        let pause = BETWEEN_COUNTS + BETWEEN_COUNTS / 10;
        let rung = [
            audience.for_lists.ring(now, round).then_some(true),
            audience.for_counts.ring(now, pause).then_some(false),
        ];
        let waking = rung.into_iter().flatten().map(|for_lists| Waking {
            audience: index,
            for_lists,
            place: 0,
        });
        self.waking.extend(waking);
        self.reschedule(index);
        true
    }

    fn wake_some(&mut self, waking: Waking) {
        let Some(Audience { watchers, .. }) = self.audiences.get(waking.audience) else {
            return;
        };
        let end = watchers.capacity().min(waking.place + WOKEN_AT_ONCE);
        for (detail, wake) in (waking.place..end).filter_map(|place| watchers.get(place)) {
            if (*detail == Detail::Members) == waking.for_lists {
                wake();
            }
        }
        if end < watchers.capacity() {
            self.waking.push_back(Waking {
                place: end,
                ..waking
            });
        }
    }

    /// Passes what the watcher lacks to `emit`, until that breaks off.
    pub fn read(
        &mut self,
        watcher: &mut Watcher,
        roster: &Roster,
        now: Duration,
        mut emit: impl FnMut(&Bytes) -> ControlFlow<()>,
    ) -> Progress {
        loop {
            let next = match watcher.cursor {
                Cursor::List(round) => self.next_list(watcher, round, roster, now),
                Cursor::Round(round) => self.next_round(watcher, round, roster, now),
                Cursor::Count { version, sent } => {
                    self.next_count(watcher, (version, sent), roster, now)
                }
            };
            match next {
                Err(progress) => return progress,
                Ok(bytes) => {
                    watcher.has_begun = true;
                    if emit(&bytes).is_break() {
                        return Progress::Behind;
                    }
                }
            }
        }
    }

    /// A newcomer waits for the end of the round, so that all newcomers of a round share a list.
    fn next_list(
        &mut self,
        watcher: &mut Watcher,
        earliest: u64,
        roster: &Roster,
        now: Duration,
    ) -> Result<Bytes, Progress> {
        let (audience, key) = (&mut self.audiences[watcher.audience], (watcher.view, None));
        if audience.open_round() < earliest {
            return Err(Progress::CaughtUp);
        }
        if let Some((next, list)) = self.cache.entries.get(&key)
            && *next >= earliest.max(audience.first_round)
        {
            watcher.cursor = Cursor::Round(*next);
            return Ok(list.clone());
        }
        if !is_listable(roster, &audience.topic) {
            return Err(Progress::Lost);
        }
        audience.end_round(now);
        let list = watcher.format.encode_list(roster.list(&audience.topic));
        self.cache.insert(key, audience.open_round(), &list);
        watcher.cursor = Cursor::Round(audience.open_round());
        Ok(list)
    }

    fn next_round(
        &mut self,
        watcher: &mut Watcher,
        number: u64,
        roster: &Roster,
        now: Duration,
    ) -> Result<Bytes, Progress> {
        let audience = &self.audiences[watcher.audience];
        let Some(index) = number.checked_sub(audience.first_round) else {
            return match watcher.format.can_list_again() {
                true => self.next_list(watcher, number, roster, now),
                false => Err(Progress::Lost),
            };
        };
        let round = (audience.rounds.get(index as usize)).ok_or(Progress::CaughtUp)?;
        watcher.cursor = Cursor::Round(number + 1);
        let key = (watcher.view, Some(number));
        if let Some((_, bytes)) = self.cache.entries.get(&key) {
            return Ok(bytes.clone());
        }
        let bytes = watcher.format.encode_round(&round.changes);
        if audience.listers > 1 {
            self.cache.insert(key, number + 1, &bytes);
        }
        Ok(bytes)
    }

    fn next_count(
        &mut self,
        watcher: &mut Watcher,
        (version, sent): (Option<u64>, Option<(usize, Duration)>),
        roster: &Roster,
        now: Duration,
    ) -> Result<Bytes, Progress> {
        let audience = &mut self.audiences[watcher.audience];
        if version == Some(audience.version) {
            return Err(Progress::CaughtUp);
        }
        if sent.is_some_and(|(_, at)| now < at + BETWEEN_COUNTS) {
            audience.for_counts.is_set = true;
            self.reschedule(watcher.audience);
            return Err(Progress::CaughtUp);
        }
        let count = match audience.watchers[watcher.place] {
            (Detail::Subscriptions, _) => roster.subscriptions(&audience.topic),
            _ => roster.count(&audience.topic),
        };
        let is_new = sent.is_none_or(|(last, _)| last != count);
        watcher.cursor = Cursor::Count {
            version: Some(audience.version),
            sent: if is_new { Some((count, now)) } else { sent },
        };
        let encode = || watcher.format.encode_count(count);
        is_new.then(encode).ok_or(Progress::CaughtUp)
    }
}
