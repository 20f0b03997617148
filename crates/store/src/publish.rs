//! Appending a message to a channel.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::{ChannelInfo, IdempotencyKey, Message, MessageId};

use crate::content::Lengths;
use crate::layout::{Channel, Entry};
use crate::log::Pressure;
use crate::memory::{Exhausted, PAGE};
use crate::table::Lookup;
use crate::usage::Change;
use crate::worker::Txn;
use crate::{Key, KeyHash, Refusal, Worker};

/// The largest message, in bytes, whatever the configuration allows.
pub const MAX_MESSAGE: usize = 1 << 30;

/// The most bytes that are copied into shared memory, under a lock, for one message.
const MAX_INLINE: usize = 1 << 20;

/// How far, in bytes no longer buffered, a channel's publishers may run ahead of delivery.
const MAX_LEAD: usize = 1 << 20;

/// How long a channel keeps messages for subscribers that come later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    /// Becomes the length of the channel's buffer.
    pub messages: u32,
    /// The lifetime of this message.
    pub seconds: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Publication<'a> {
    pub message: Message<'a>,
    pub retention: Retention,
    /// Leave the channel's buffer length as it is, if that is more than `retention` says.
    pub keeps_longer: bool,
    /// The id that a backend gave it. The message is dropped as a repeat unless its id is above
    /// the channel's last since the latest DELETE or reset.
    pub id: Option<MessageId>,
    /// Never answer [`Refusal::Busy`]: end the subscribers of a worker that lags instead.
    pub urgent: bool,
    /// Count it in the channel's group, and enforce the group's limits.
    pub accounting: bool,
    /// A backend has taken it already, so it is too late for the group to refuse it.
    pub committed: bool,
    /// A backend has ruled on its idempotency key, and on whether the channel has ended.
    pub unconditional: bool,
    /// Keep a larger body in a file.
    pub max_in_memory: usize,
}

impl<'a> Publication<'a> {
    pub fn new(message: Message<'a>, retention: Retention) -> Self {
        Self {
            message,
            retention,
            keeps_longer: false,
            id: None,
            urgent: false,
            accounting: false,
            committed: false,
            unconditional: false,
            max_in_memory: usize::MAX,
        }
    }
}

impl Txn<'_> {
    #[inline]
    fn new_entry(
        &self,
        lookup: &Lookup<'_>,
        message: &Message<'_>,
        file: Option<u64>,
    ) -> Result<&'static Entry, Exhausted> {
        let (lengths, entry) = Lengths::split(message, |[kind, event, labels, length]| {
            self.outside_reserve(lookup, || match file {
                Some(number) => self.alloc(&[kind, event, labels, length, &number.to_ne_bytes()]),
                None if labels.is_empty() => {
                    self.alloc(&[kind, event, message.body, message.deflated])
                }
                None => self.alloc(&[kind, event, labels, length, message.body, message.deflated]),
            })
        });
        let entry: &Entry = entry?;
        entry.flags.init(file.map_or(0, |_| Entry::SPOOLED));
        lengths.init(entry);
        Ok(entry)
    }

    fn is_congested(&self, channel: &Channel) -> bool {
        let max_lead = MAX_LEAD.min(self.worker.store.size / 16) as u64;
        channel.held_bytes.get() > max_lead
            && channel.held.get() > 1
            && channel.first_seq() > self.progress(channel).offered
    }

    /// The entry that `publish_spooled` has staged, if there is one, and otherwise a new one.
    #[inline]
    pub fn staged_or_new_entry(
        &self,
        lookup: &Lookup<'_>,
        message: &Message<'_>,
    ) -> Result<&'static Entry, Exhausted> {
        let staged = &self.lists_of(self.worker.id).staged;
        let entry = self
            .follow(staged)
            .map_or_else(|| self.new_entry(lookup, message, None), Ok)?;
        self.link(staged, None);
        Ok(entry)
    }

    /// `found` is what [`find`](Self::find) gives. Commits, unless it fails.
    fn publish(
        &self,
        found: Option<&'static Channel>,
        lookup: &Lookup<'_>,
        publication: &Publication<'_>,
        now: u32,
    ) -> Result<&'static Channel, Refusal> {
        let labels = publication.message.labels;
        let key = labels.key().filter(|_| !publication.unconditional);
        if let Some(key) = key {
            self.check_key(found, key, now)?;
        }
        if let Some(channel) = found {
            if channel.has_ended() && !publication.unconditional {
                return Err(Refusal::Ended);
            }
            if publication.id.is_some_and(|id| channel.has_passed(id)) {
                return Ok(channel);
            }
            if !publication.urgent && self.is_congested(channel) {
                return Err(Refusal::Busy);
            }
            // This has to come before the stamp is taken: see `Store::watermark`.
            self.mark_watchers(channel);
        }
        let is_new = !found.is_some_and(|channel| channel.is(Channel::EXISTS));
        let channel = self.open(found, lookup, publication.accounting, now)?;

        let entry = self.staged_or_new_entry(lookup, &publication.message)?;
        let previous = self.is_recording(channel).then(|| self.end_of_log(channel));

        let stamp = self.worker.store.next_stamp(now);
        let id = match publication.id {
            Some(id) => {
                self.note_backend_id(channel, id);
                id
            }
            None => self.next_id(channel, (stamp >> 32) as u32),
        };
        entry.stamp.init(stamp);
        entry.time.init(id.time);
        entry.tag.init(id.tag);
        entry.epoch.init(channel.epoch.get());
        entry
            .expires
            .init(now.saturating_add(publication.retention.seconds));
        let (length, before) = (publication.retention.messages, channel.buffer_length.get());
        let length = match publication.keeps_longer {
            true => length.max(before),
            false => length,
        };
        // A group's limits count both entries, and a key takes memory later in this transaction.
        let checks_limits = publication.accounting && !publication.committed;
        match self.displaceable(channel, length) {
            Some(oldest) if !checks_limits && key.is_none() => {
                self.append_in_place_of(channel, entry, oldest);
            }
            _ => self.append(channel, entry),
        }
        self.flag(channel, Channel::HAS_ID, true);
        self.flag(channel, Channel::FINAL, labels.ends_log());
        self.flag(channel, Channel::FOREIGN_ID, publication.id.is_some());
        if checks_limits {
            self.check_limits(
                channel,
                Change {
                    channels: is_new.into(),
                    ..entry.usage()
                },
            )?;
        }
        self.set(&channel.buffer_length, length);
        self.trim(channel, length);
        let expires = now.saturating_add(IdempotencyKey::LIFETIME);
        let remember =
            |key| self.remember_key(lookup, channel, (key, channel.info()), expires, now);
        let seen = key.map(remember).transpose()?;
        if let Some(previous) = previous {
            let record = self.message_record(channel, entry, previous, publication.message);
            self.worker.record_publish(record)?;
        }
        self.commit();
        // A key must not be on record without its message. Until it is, the message's label has it.
        if seen.is_some() && previous.is_some() {
            self.worker
                .record_anyway(&self.key_record(channel, seen, stamp));
        }

        self.tidy(
            channel,
            Pressure {
                overrun: publication.urgent,
                ..Pressure::NONE
            },
            now,
        );
        Ok(channel)
    }

    /// Stages an entry for a message in a file, and returns the file's number. Commits.
    fn stage(&self, lookup: &Lookup<'_>, message: &Message<'_>) -> Result<u64, Exhausted> {
        let spare = self.follow(&self.shard.spare);
        let number = match spare {
            Some(spare) => self.file_number(spare),
            None => self.worker.store.header.next_file.fetch_add(1, Relaxed),
        };
        let entry = self.new_entry(lookup, message, Some(number))?;
        self.link(&self.lists_of(self.worker.id).staged, Some(entry));
        if let Some(spare) = spare {
            self.link(&self.shard.spare, None);
            self.free(spare, spare.trailer_len());
        }
        self.commit();
        Ok(number)
    }

    /// Gives up the entry that a worker has staged, if any. Commits.
    pub fn unstage(&self, worker: usize) {
        let staged = &self.lists_of(worker).staged;
        if let Some(entry) = self.follow(staged) {
            self.link(staged, None);
            self.discard(entry);
            self.commit();
        }
    }
}

impl Worker {
    /// Appends a message and wakes the workers that watch its channel. The info is from after
    /// trimming and before delivery.
    pub fn publish(
        &self,
        key: Key<'_>,
        publication: &Publication<'_>,
        now: u32,
    ) -> Result<ChannelInfo, Refusal> {
        let lookup = self.store.lookup(key);
        let result = self.store_message(&lookup, publication, now, |txn| {
            (txn.publish(txn.find(&lookup, now), &lookup, publication, now)).map(Channel::info)
        });
        if let (Ok(info), None) = (&result, publication.id) {
            self.save_second(info.last_id.time);
        }
        result
    }

    /// Does what [`publish`](Self::publish) would for each of a few messages, under one hold of the
    /// lock. Each is committed by itself, and then passed to `stored`, which must not call the store.
    ///
    /// It stops before the first that is refused, needs a file, or needs room to be made for it.
    #[inline]
    pub fn try_publish<'a>(
        &self,
        (key, hash): (Key<'_>, KeyHash),
        publications: impl IntoIterator<Item = Publication<'a>>,
        now: u32,
        mut stored: impl FnMut(ChannelInfo),
    ) {
        let lookup = self.store.lookup_hashed(key, hash);
        let txn = self.lock(lookup.shard);
        let (mut found, mut second) = (lookup.find::<Channel>(&txn), 0);
        for publication in publications {
            if !self.fits_inline(&publication) {
                break;
            }
            found.inspect(|channel| txn.expire(channel, now));
            let Ok(channel) = txn.publish(found, &lookup, &publication, now) else {
                break;
            };
            found = Some(channel);
            if publication.id.is_none() {
                second = channel.last_time.get();
            }
            stored(channel.info());
        }
        drop(txn);
        self.empty_trash(lookup.shard);
        self.save_second(second);
    }

    #[inline]
    fn fits_inline(&self, publication: &Publication<'_>) -> bool {
        let message = &publication.message;
        message.body.len() <= publication.max_in_memory
            && message.size() + message.deflated.len() <= self.max_inline()
    }

    /// Finds room for a message, in memory or in a file, and has `append` put it in its log.
    #[inline]
    pub(crate) fn store_message<T>(
        &self,
        lookup: &Lookup<'_>,
        publication: &Publication<'_>,
        now: u32,
        append: impl Fn(&Txn<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let size = publication.message.size();
        if size > MAX_MESSAGE {
            return Err(Refusal::TooLarge);
        }
        let size = size + publication.message.deflated.len();
        let fits = self.fits_inline(publication);
        let result = self.reclaiming(publication.urgent, now, || {
            if fits {
                let result = append(&self.lock(lookup.shard));
                // If enough pages are free but not in a row, use a file rather than evict what is
                // held for subscribers.
                let is_fragmented = matches!(result, Err(Refusal::Full))
                    && size > PAGE / 2
                    && self.store.spare_bytes() > Some(2 * size as u64);
                if !is_fragmented {
                    return result;
                }
            }
            self.publish_spooled(lookup, publication, now, &append)
        });
        self.empty_trash(lookup.shard);
        result
    }

    /// Refuses a message that the store or, with `accounting`, its group has no room for. It stores nothing.
    pub fn check_room(
        &self,
        key: Key<'_>,
        message: &Message<'_>,
        accounting: bool,
        now: u32,
    ) -> Result<(), Refusal> {
        let size = message.size();
        if !accounting && self.store.spare_bytes() > Some((size + 2 * PAGE) as u64) {
            return Ok(());
        }
        let (lookup, is_inline) = (self.store.lookup(key), size <= self.max_inline());
        self.reclaiming(false, now, || {
            let txn = self.lock(lookup.shard);
            let found = txn.find(&lookup, now);
            let is_new = !found.is_some_and(|channel| channel.is(Channel::EXISTS));
            let channel = txn.open(found, &lookup, accounting, now)?;
            let usage = txn
                .new_entry(&lookup, message, (!is_inline).then_some(0))?
                .usage();
            // Without a commit, all of this is undone.
            if !accounting {
                return Ok(());
            }
            txn.account(channel, usage);
            txn.check_limits(
                channel,
                Change {
                    channels: is_new.into(),
                    ..usage
                },
            )
        })
    }

    fn max_inline(&self) -> usize {
        MAX_INLINE.min(self.store.size / 8)
    }

    /// Publishes with the body in a file. The entry is allocated and *staged* in the worker's lists
    /// before the file is written, so that others can remove the file if this worker dies.
    fn publish_spooled<T>(
        &self,
        lookup: &Lookup<'_>,
        publication: &Publication<'_>,
        now: u32,
        append: impl Fn(&Txn<'_>) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let number = {
            let txn = self.lock(lookup.shard);
            if !publication.urgent
                && txn
                    .find(lookup, now)
                    .is_some_and(|channel| txn.is_congested(channel))
            {
                return Err(Refusal::Busy);
            }
            txn.stage(lookup, &publication.message)?
        };
        let written = self.spool.write(
            number,
            &[publication.message.body, publication.message.deflated],
        );
        let result = written
            .map_err(Refusal::Disk)
            .and_then(|()| append(&self.lock(lookup.shard)));
        self.lock(lookup.shard).unstage(self.id);
        result
    }
}
