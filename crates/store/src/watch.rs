//! Watches. A watch stands for all of one worker's subscribers of one channel: it counts them, and
//! keeps the messages that they have yet to get.

use std::num::NonZeroU32;

use crate::layout::{Channel, Watch};
use crate::log::Pressure;
use crate::memory::Exhausted;
use crate::table::{Lookup, Named};
use crate::usage::Change;
use crate::worker::Txn;
use crate::{Backlog, Cursor, End, Key, OwnedKey, Refusal, Start, Tail, Worker};

/// The terms on which a subscriber joins.
#[derive(Clone, Copy, Debug)]
pub struct Admission {
    pub existing_only: bool,
    /// 0 for any number.
    pub max_subscribers: u32,
    /// Count it in the channel's group, and enforce the group's limits.
    pub accounting: bool,
    /// Bytes that have left the buffer and are held for it, at most.
    pub max_backlog: u64,
}

impl Default for Admission {
    fn default() -> Self {
        Self {
            existing_only: false,
            max_subscribers: 0,
            accounting: false,
            max_backlog: 32 << 20,
        }
    }
}

/// Names one of this worker's watches until its last subscriber leaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WatchId {
    pub(crate) shard: u8,
    address: NonZeroU32,
}

#[derive(Debug)]
pub struct Joined {
    pub watch: WatchId,
    /// The token given when this worker's first subscriber joined.
    pub token: u32,
    pub cursor: Cursor,
    pub tail: Tail,
    /// It resumes, and messages that it wants are gone or may be.
    pub has_gap: bool,
}

impl Channel {
    pub(crate) fn tail(&self, txn: &Txn<'_>) -> Tail {
        Tail {
            first_seq: self.first_seq(),
            last_seq: self.last_seq.get(),
            epoch: self.epoch.get(),
            end: if self.is(Self::WAS_RESET) {
                End::Lost
            } else {
                End::Deleted
            },
            end_stamp: self.end_stamp.get(),
            has_ended: self.has_ended(),
            held_bytes: self.held_bytes.get(),
            is_orphaned: self.name.space.get() != 0 && !self.is(Self::LEASED),
            has_foreign_id: self.is(Self::FOREIGN_ID),
            arrives_in_order: self.has(crate::Numbering::Ordered)
                || (self.is_recorded() && !self.has_backend() && !self.is(Self::FOREIGN_ID)),
            feed_order: txn.feed_order(self),
        }
    }
}

impl Txn<'_> {
    pub fn watches(&self, channel: &Channel) -> impl Iterator<Item = &'static Watch> {
        channel.watches.iter(self, |watch| &watch.in_channel)
    }

    fn own_watch(&self, channel: &Channel) -> Option<&'static Watch> {
        self.watches(channel)
            .find(|watch| watch.worker.get() as usize == self.worker.id && !watch.lease.is_set())
    }

    pub fn watch(&self, id: WatchId) -> (&'static Watch, &'static Channel) {
        let watch: &Watch = self.zone.resolve(id.address);
        (watch, self.watched(watch))
    }

    pub fn watch_id(&self, watch: &Watch) -> WatchId {
        WatchId {
            shard: self.index as u8,
            address: self.zone.address(watch),
        }
    }

    pub fn watched(&self, watch: &Watch) -> &'static Channel {
        self.follow(&watch.channel).expect("a watch has a channel")
    }

    /// A new watch for this worker. It holds no messages until a subscriber is added.
    pub fn new_watch(&self, channel: &Channel) -> Result<&'static Watch, Exhausted> {
        let watch = self.alloc::<Watch>(&[])?;
        self.init_link(&watch.channel, Some(channel));
        watch.worker.init(self.worker.id as u32);
        watch.delivered.init(u64::MAX);
        watch.offered.init(u64::MAX);
        channel.watches.push(self, watch, |watch| &watch.in_channel);
        self.lists_of(self.worker.id)
            .watches
            .push(self, watch, |watch| &watch.in_worker);
        Ok(watch)
    }

    /// Counts subscribers of the channel's present epoch in or out.
    fn count_subscribers(&self, watch: &Watch, channel: &Channel, change: i32) {
        let before = watch.subscribers_of(channel);
        self.set(&watch.epoch, channel.epoch.get());
        self.set(&watch.subscribers, before.wrapping_add_signed(change));
        self.account(
            channel,
            Change {
                subscribers: change.into(),
                ..Change::NONE
            },
        );
    }

    /// Releases a watch of any worker's, with its subscribers or its lease, and returns how many
    /// entries that freed. Commits.
    pub fn remove_watch(&self, watch: &Watch, now: u32) -> usize {
        let channel = self.watched(watch);
        if let Some(feed) = self.follow(&watch.lease) {
            self.mark_watchers(channel);
            self.link(&channel.feed, None);
            self.free(feed, 0);
            self.flag(channel, Channel::LEASED | Channel::READY, false);
        }
        self.count_subscribers(watch, channel, -(watch.subscribers_of(channel) as i32));
        self.unmark(watch);
        channel
            .watches
            .remove(self, watch, |watch| &watch.in_channel);
        self.lists_of(watch.worker.get() as usize)
            .watches
            .remove(self, watch, |watch| &watch.in_worker);
        self.set(&channel.last_used, now);
        self.free(watch, 0);
        let is_removed = self.remove_if_too_many_idle(channel, now);
        self.commit();
        match is_removed {
            true => 0,
            false => self.tidy(channel, Pressure::NONE, now),
        }
    }

    /// The entry before the first that a new subscriber gets.
    fn starting_seq(&self, channel: &Channel, start: Start) -> u64 {
        let (first, last) = (channel.first_buffered_seq(), channel.last_seq.get());
        let wanted = match start {
            _ if first > last => last + 1,
            Start::From(wanted) | Start::Multiplexed { wanted, .. } => {
                let wanted = self.first_to_resend(channel, wanted);
                self.seek(channel, first, |_, entry| entry.id() >= wanted)
                    .map_or(last + 1, |(seq, _)| seq)
            }
            Start::Nth(n @ 1..) => last.min(first + n as u64 - 1),
            Start::Nth(n) => first.max((last + 1).saturating_sub(n.unsigned_abs().into())),
        };
        wanted - 1
    }

    fn join(
        &self,
        lookup: &Lookup<'_>,
        start: Start,
        terms: &Admission,
        token: u32,
        now: u32,
    ) -> Result<Joined, Refusal> {
        let found = self.find(lookup, now);
        let is_new = !found.is_some_and(|channel| channel.is(Channel::EXISTS));
        if is_new && terms.existing_only {
            return Err(Refusal::NoSuchChannel);
        }
        if found
            .is_some_and(|channel| (1..=channel.subscribers.get()).contains(&terms.max_subscribers))
        {
            return Err(Refusal::Crowded);
        }
        let channel = self.open(found, lookup, terms.accounting, now)?;
        let watch = match self.own_watch(channel) {
            Some(watch) => watch,
            None => self
                .new_watch(channel)
                .inspect(|watch| watch.token.init(token))?,
        };
        self.count_subscribers(watch, channel, 1);
        if terms.accounting {
            self.check_limits(
                channel,
                Change {
                    channels: is_new.into(),
                    subscribers: 1,
                    ..Change::NONE
                },
            )?;
        }
        let seq = self.starting_seq(channel, start);
        self.set(&watch.delivered, watch.delivered.get().min(seq));
        self.set(&watch.offered, watch.offered.get().min(seq));
        self.set(
            &watch.max_backlog,
            watch.max_backlog.get().max(terms.max_backlog),
        );
        self.set(&channel.last_seen, now);
        self.commit();
        let cursor = Cursor {
            seq,
            epoch: channel.epoch.get(),
        };
        Ok(Joined {
            watch: self.watch_id(watch),
            token: watch.token.get(),
            cursor,
            tail: channel.tail(self),
            has_gap: self.has_gap(channel, start, seq),
        })
    }
}

impl Watch {
    /// Subscribers of an earlier epoch do not count: its end took them all off the channel at once.
    pub(crate) fn subscribers_of(&self, channel: &Channel) -> u32 {
        if self.epoch.get() == channel.epoch.get() {
            self.subscribers.get()
        } else {
            0
        }
    }
}

impl Worker {
    /// Adds a subscriber to this worker's watch on a channel, which gets `token` if it is new.
    pub fn join(
        &self,
        key: Key<'_>,
        start: Start,
        terms: &Admission,
        token: u32,
        now: u32,
    ) -> Result<Joined, Refusal> {
        let lookup = self.store.lookup(key);
        self.reclaiming(false, now, || {
            self.lock(lookup.shard)
                .join(&lookup, start, terms, token, now)
        })
    }

    /// Takes a subscriber off a watch that has others.
    pub fn leave(&self, id: WatchId, cursor: Cursor) {
        let txn = self.lock(id.shard.into());
        let (watch, channel) = txn.watch(id);
        if cursor.epoch == channel.epoch.get() {
            txn.count_subscribers(watch, channel, -1);
            txn.commit();
        }
    }

    /// Ends a watch, and uncounts the subscribers that are left on it.
    pub fn unwatch(&self, id: WatchId, now: u32) {
        let txn = self.lock(id.shard.into());
        txn.remove_watch(txn.watch(id).0, now);
    }

    /// Reports the last entry that all of a watch's subscribers have had, and the last that all
    /// have had but for those that lag. Publishers wait for the latter, and never for the former.
    pub fn advance(&self, id: WatchId, delivered: u64, offered: u64, now: u32) -> Tail {
        let txn = self.lock(id.shard.into());
        let (watch, channel) = txn.watch(id);
        txn.set(&watch.delivered, delivered);
        txn.set(&watch.offered, offered);
        txn.commit();
        txn.tidy(channel, Pressure::NONE, now);
        channel.tail(&txn)
    }

    pub fn backlog(&self, id: WatchId, cursor: Cursor) -> Backlog {
        let txn = self.lock(id.shard.into());
        txn.backlog(txn.watch(id).1, cursor.seq)
    }

    pub fn watched_key(&self, id: WatchId) -> OwnedKey {
        let txn = self.lock(id.shard.into());
        txn.watch(id).1.key(&txn).into()
    }

    /// The token of this worker's watch on a channel, if it has one.
    pub fn token(&self, key: Key<'_>) -> Option<u32> {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        txn.own_watch(lookup.find(&txn)?)
            .map(|watch| watch.token.get())
    }
}
