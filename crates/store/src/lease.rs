//! Leases: which one worker feeds a channel from its backend.

use nchan_protocol::{ChannelInfo, MessageId};

use crate::layout::{Channel, FeedProgress, pack, unpack};
use crate::worker::Txn;
use crate::{FeedOrder, Key, KeySummary, Numbering, Refusal, WatchId, Worker};

/// The exclusive right to feed a channel. It keeps the channel's record, and lasts until it is
/// [released](Worker::release) or its worker dies. Watchers then see the channel orphaned.
#[derive(Debug)]
#[must_use = "a lease lasts until it is released"]
pub struct Lease(WatchId);

#[derive(Debug)]
pub enum Claim {
    Granted(Lease),
    /// A worker has it already, perhaps this one.
    Taken {
        ready: bool,
    },
}

/// A backend's channel, as any worker sees it.
#[derive(Clone, Copy, Debug, Default)]
pub struct FeedState {
    /// Counts this server's subscribers and messages only.
    pub info: ChannelInfo,
    pub leased: bool,
    /// The last id that a feed has brought or reported, even if its lease has ended.
    pub head: MessageId,
    /// If messages may be missing after the last, the highest id that they can have.
    pub gap_until: Option<MessageId>,
    /// Whether the last message came after the gap, though in the second that `gap_until` ends.
    pub is_past_gap: bool,
    /// What the lease last reported, or the last id if that is later. `None` unless it is ready.
    pub position: Option<MessageId>,
    /// The highest id that [`Worker::expect`] was given.
    pub expected: MessageId,
    /// Changes with each [`Worker::report`].
    pub reports: u32,
    /// What [`Worker::set_order`] was last given.
    pub order: FeedOrder,
    pub keys: KeySummary,
}

impl Txn<'_> {
    #[inline]
    pub(crate) fn feed_order(&self, channel: &Channel) -> Option<FeedOrder> {
        let order = |feed: &FeedProgress| FeedOrder {
            fetched_in: feed.fetched_in.get(),
            connection: feed.connection.get(),
        };
        if channel.has_backend() && channel.has(Numbering::Store) {
            // No message comes late, but buffers are loaded one after another.
            let (fetched_in, connection) = (u32::MAX, 0);
            return Some(FeedOrder {
                fetched_in,
                connection,
            });
        }
        (channel.has(Numbering::Shared))
            .then(|| self.follow(&channel.feed).map(order).unwrap_or_default())
    }
}

impl Worker {
    pub fn lease(&self, key: Key<'_>, now: u32) -> Result<Claim, Refusal> {
        let lookup = self.store.lookup(key);
        self.reclaiming(false, now, || {
            let txn = self.lock(lookup.shard);
            let channel = txn.or_insert(txn.find(&lookup, now), &lookup, now)?;
            if channel.is(Channel::LEASED) {
                return Ok(Claim::Taken {
                    ready: channel.is(Channel::READY),
                });
            }
            let watch = txn.new_watch(channel)?;
            let feed = Some(txn.alloc::<FeedProgress>(&[])?);
            txn.init_link(&watch.lease, feed);
            txn.link(&channel.feed, feed);
            txn.flag(channel, Channel::LEASED, true);
            txn.commit();
            Ok(Claim::Granted(Lease(txn.watch_id(watch))))
        })
    }

    /// Says how far the channel's log has caught up with the backend: `None` until subscribers may join.
    ///
    /// A position beyond the channel's last message becomes an id to resume from. If messages lie
    /// between the two, call [`record_gap`](Self::record_gap) first.
    pub fn report(&self, lease: &Lease, position: Option<MessageId>) {
        let txn = self.lock(lease.0.shard.into());
        let (watch, channel) = txn.watch(lease.0);
        let feed = txn.follow(&watch.lease).expect("a lease has its record");
        let reached = pack(position.unwrap_or_default());
        txn.flag(channel, Channel::READY, position.is_some());
        txn.set(&feed.reached, reached);
        if let Some(position) = position.filter(|&position| position > channel.info().last_id) {
            txn.move_horizon_past(channel, position);
        }
        if reached == 0 {
            txn.set(&feed.expected, 0);
        }
        txn.bump(&feed.reports, 1);
        txn.commit();
    }

    /// Says that the message just appended, the first of all or the first after a gap, came right
    /// after `previous`. A resume from that id then has no gap.
    pub fn follows(&self, lease: &Lease, previous: MessageId) {
        let txn = self.lock(lease.0.shard.into());
        txn.move_horizon_past(txn.watch(lease.0).1, previous);
        txn.commit();
    }

    /// Says which second it is by the clock that gives the channel's ids. Gaps are dated by that, so
    /// that servers whose own clocks differ can judge each other's resumes.
    pub fn set_clock(&self, lease: &Lease, second: u32, now: u32) {
        let txn = self.lock(lease.0.shard.into());
        let (watch, channel) = txn.watch(lease.0);
        let feed = txn.follow(&watch.lease).expect("a lease has its record");
        txn.set(
            &feed.clock_lead,
            second.wrapping_sub(self.store.second(now)),
        );
        txn.redate_horizon(channel, now);
        txn.commit();
    }

    /// Says how the feed stands to those of other channels. Watchers are told at once if it has left
    /// its connection's order. Of other changes they learn with the next message, which is safe.
    pub fn set_order(&self, lease: &Lease, order: FeedOrder) {
        let txn = self.lock(lease.0.shard.into());
        let (watch, channel) = txn.watch(lease.0);
        let feed = txn.follow(&watch.lease).expect("a lease has its record");
        if ![0, order.connection].contains(&feed.connection.get()) {
            txn.mark_watchers(channel);
        }
        txn.set(&feed.fetched_in, order.fetched_in);
        txn.set(&feed.connection, order.connection);
        txn.commit();
    }

    /// Notes that the feed, if there is one, is about to bring `id`. Returns the number of subscribers.
    pub fn expect(&self, key: Key<'_>, id: MessageId) -> u32 {
        let lookup = self.store.lookup(key);
        // A server that only publishes has no channels, and is spared the walk through its table.
        if self.store.shards[lookup.shard].arena.size() == 0 {
            return 0;
        }
        let txn = self.lock(lookup.shard);
        let Some(channel) = lookup.find::<Channel>(&txn) else {
            return 0;
        };
        if let Some(feed) = txn.follow(&channel.feed) {
            feed.expected.init(feed.expected.get().max(pack(id)));
        }
        channel.subscribers.get()
    }

    pub fn feed_state(&self, key: Key<'_>, now: u32) -> FeedState {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        let Some(channel) = txn.find(&lookup, now) else {
            return FeedState::default();
        };
        let (info, horizon) = (channel.info(), unpack(&channel.horizon));
        let reported = horizon
            .tag
            .checked_sub(1)
            .map(|tag| MessageId { tag, ..horizon });
        let head = info.last_id.max(reported.unwrap_or_default());
        let ends_in_gap = reported.is_none() && horizon > head && channel.epoch.get() != 0;
        let gap_until = ends_in_gap.then(|| MessageId {
            time: horizon.time - 1,
            tag: u32::MAX,
        });
        let state = FeedState {
            info,
            head,
            gap_until,
            is_past_gap: (txn.follow(&channel.last)).is_some_and(|it| !channel.has_gap_after(it)),
            keys: txn.key_summary(channel),
            ..FeedState::default()
        };
        let Some(feed) = txn.follow(&channel.feed) else {
            return state;
        };
        let reached = unpack(&feed.reached).max(info.last_id);
        FeedState {
            leased: true,
            position: channel.is(Channel::READY).then_some(reached),
            expected: unpack(&feed.expected),
            reports: feed.reports.get(),
            order: txn.feed_order(channel).unwrap_or_default(),
            ..state
        }
    }

    /// Hides all but the newest `length` messages from new subscribers.
    pub fn trim(&self, key: Key<'_>, length: u32, now: u32) {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        if let Some(channel) = txn.find(&lookup, now) {
            txn.trim(channel, length);
            txn.commit();
            txn.release_hidden(channel, now);
        }
    }

    pub fn release(&self, lease: Lease, now: u32) {
        self.unwatch(lease.0, now);
    }
}
