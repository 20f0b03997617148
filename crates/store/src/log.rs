//! A channel's log: appending, seeking, hiding and freeing entries.

use nchan_protocol::MessageId;

use crate::Backlog;
use crate::content::Lengths;
use crate::layout::{Channel, Entry};
use crate::memory::block_size;
use crate::usage::Change;
use crate::worker::Txn;

/// Entries freed under one hold of the lock. The tick frees the rest.
pub(crate) const FREE_AT_ONCE: usize = 256;

impl Entry {
    pub fn id(&self) -> MessageId {
        MessageId {
            time: self.time.get(),
            tag: self.tag.get(),
        }
    }

    pub fn has_expired(&self, now: u32) -> bool {
        self.expires.get() < now
    }

    pub fn is_spooled(&self) -> bool {
        self.is(Self::SPOOLED)
    }

    pub fn head_len(&self) -> usize {
        Lengths::of(self).head()
    }

    pub fn content_len(&self) -> usize {
        self.body_len.get() as usize + self.deflated_len.get() as usize
    }

    pub fn trailer_len(&self) -> usize {
        self.head_len()
            + if self.is_spooled() {
                size_of::<u64>()
            } else {
                self.content_len()
            }
    }

    /// See [`Entry::FLAGS`].
    fn running_total(&self) -> u32 {
        self.flags.get() & !Self::FLAGS
    }

    /// What buffering it adds to a channel.
    #[inline]
    pub fn usage(&self) -> Change {
        Change {
            messages: 1,
            memory: block_size(size_of::<Self>() + self.trailer_len()) as i64,
            disk: if self.is_spooled() {
                self.content_len() as i64
            } else {
                0
            },
            ..Change::NONE
        }
    }
}

impl Channel {
    pub fn first_buffered_seq(&self) -> u64 {
        self.last_seq.get() + 1 - u64::from(self.buffered.get())
    }

    pub fn first_seq(&self) -> u64 {
        self.first_buffered_seq() - u64::from(self.held.get())
    }

    pub fn last_id(&self) -> MessageId {
        MessageId {
            time: self.last_time.get(),
            tag: self.last_tag.get(),
        }
    }
}

/// When held entries are taken from subscribers that have not had them.
#[derive(Clone, Copy)]
pub(crate) struct Pressure {
    /// The bytes that a channel may hold, if that is less than its subscribers allow themselves.
    pub allowance: u64,
    /// Take them from workers that lag as well, and not only from clients that do.
    pub overrun: bool,
}

impl Pressure {
    pub const NONE: Self = Self {
        allowance: u64::MAX,
        overrun: false,
    };
}

/// How far all of a channel's watchers have come.
pub(crate) struct Progress {
    delivered: u64,
    pub offered: u64,
    max_backlog: u64,
}

impl Txn<'_> {
    pub fn file_number(&self, entry: &Entry) -> u64 {
        let number = self.trailer(entry, entry.trailer_len()).last_chunk();
        u64::from_ne_bytes(*number.expect("a spooled entry ends in its file's number"))
    }

    /// Links a new entry at the end of the log.
    pub fn append(&self, channel: &Channel, entry: &Entry) {
        self.account(channel, self.link_last(channel, entry));
    }

    /// The oldest entry, if a new one would push it out of a buffer of this length, and it could
    /// then be freed at once.
    #[inline]
    pub fn displaceable(&self, channel: &Channel, length: u32) -> Option<&'static Entry> {
        let is_full = channel.buffered.get() == length && channel.held.get() == 0;
        let oldest = self.follow(&channel.first_buffered).filter(|_| is_full)?;
        let is_delivered = channel.first_seq() <= self.progress(channel).delivered;
        (is_delivered && !oldest.is_spooled()).then_some(oldest)
    }

    /// Does what appending, trimming and freeing a [displaceable](Self::displaceable) entry would,
    /// without the many changes that undo each other. Commit before allocating again.
    #[inline]
    pub fn append_in_place_of(&self, channel: &Channel, entry: &Entry, oldest: &Entry) {
        let usage = self.link_last(channel, entry);
        self.account(channel, usage + -oldest.usage());
        self.move_horizon_past_entry(channel, oldest);
        let next = self.follow(&oldest.next);
        self.link(&channel.first, next);
        self.link(&channel.first_buffered, next);
        self.free(oldest, oldest.trailer_len());
    }

    /// Returns what the caller has to account for.
    #[inline]
    fn link_last(&self, channel: &Channel, entry: &Entry) -> Change {
        let seq = channel.last_seq.get() + 1;
        let last = self.follow(&channel.last);
        let usage = entry.usage();
        let size = (usage.bytes() / 4) as u32 & !Entry::FLAGS;
        let total = last.map_or(0, Entry::running_total).wrapping_add(size);
        entry.flags.init(entry.flags.get() & Entry::FLAGS | total);
        self.init_link(&entry.previous, last);
        self.init_link(&entry.skip, self.entry(channel, seq & (seq - 1)));
        self.link(last.map_or(&channel.first, |last| &last.next), Some(entry));
        if channel.buffered.get() == 0 {
            self.link(&channel.first_buffered, Some(entry));
        }
        self.link(&channel.last, Some(entry));
        self.set(&channel.last_seq, seq);
        self.set(&channel.last_time, entry.time.get());
        self.set(&channel.last_tag, entry.tag.get());
        usage
    }

    /// What is held of the entries after number `seq`.
    pub fn backlog(&self, channel: &Channel, seq: u64) -> Backlog {
        let last_held = channel.first_buffered_seq() - 1;
        let next = (seq < last_held).then(|| self.entry(channel, seq + 1));
        let (Some(next), Some(last)) = (next.flatten(), self.entry(channel, last_held)) else {
            return Backlog::default();
        };
        let later = last.running_total().wrapping_sub(next.running_total());
        let next = next.usage().bytes() as u64;
        Backlog {
            next,
            total: next + u64::from(later) * 4,
        }
    }

    /// The oldest entry from number `floor` on that is `wanted`. Like a binary search, it needs every
    /// entry after a wanted one to be wanted too, and the skip links make it as fast.
    pub fn seek(
        &self,
        channel: &Channel,
        floor: u64,
        wanted: impl Fn(u64, &Entry) -> bool,
    ) -> Option<(u64, &'static Entry)> {
        let mut seq = channel.last_seq.get();
        let mut entry = self
            .follow(&channel.last)
            .filter(|last| seq >= floor && wanted(seq, last))?;
        loop {
            // Links to entries below the floor may dangle, so they are never followed.
            let steps = [(seq & (seq - 1), &entry.skip), (seq - 1, &entry.previous)];
            let earlier =
                steps
                    .into_iter()
                    .filter(|&(seq, _)| seq >= floor)
                    .find_map(|(seq, link)| {
                        self.follow(link)
                            .filter(|entry| wanted(seq, entry))
                            .map(|entry| (seq, entry))
                    });
            match earlier {
                Some(found) => (seq, entry) = found,
                None => return Some((seq, entry)),
            }
        }
    }

    /// The entry with this sequence number, if it is still there.
    #[inline]
    pub fn entry(&self, channel: &Channel, seq: u64) -> Option<&'static Entry> {
        if seq < channel.first_seq() {
            return None;
        }
        self.seek(channel, seq, |_, _| true).map(|(_, entry)| entry)
    }

    /// Hides up to `most` of the oldest buffered entries, for as long as they are `unwanted`, and
    /// returns how many.
    fn hide_while(
        &self,
        channel: &Channel,
        most: usize,
        unwanted: impl Fn(&Entry) -> bool,
    ) -> usize {
        let (mut first, mut usage) = (self.follow(&channel.first_buffered), Change::NONE);
        let mut last = None;
        while let Some(entry) =
            first.filter(|entry| (usage.messages as usize) < most && unwanted(entry))
        {
            usage = usage + entry.usage();
            (last, first) = (first, self.follow(&entry.next));
        }
        if let Some(last) = last {
            self.move_horizon_past_entry(channel, last);
            self.link(&channel.first_buffered, first);
            self.hide(channel, usage);
        }
        usage.messages as usize
    }

    /// Hides all but the newest `length` entries.
    #[inline]
    pub fn trim(&self, channel: &Channel, length: u32) {
        if let Some(excess @ 1..) = channel.buffered.get().checked_sub(length) {
            self.hide_while(channel, excess as usize, |_| true);
        }
    }

    /// Hides up to `most` expired entries, and returns how many. Commits.
    pub fn hide_expired(&self, channel: &Channel, most: usize, now: u32) -> usize {
        let hidden = self.hide_while(channel, most, |entry| entry.has_expired(now));
        if hidden > 0 {
            self.commit();
        }
        hidden
    }

    pub fn hide_all(&self, channel: &Channel) {
        self.link(&channel.first_buffered, None);
        self.hide(
            channel,
            Change {
                channels: 0,
                subscribers: 0,
                ..channel.usage()
            },
        );
    }

    fn hide(&self, channel: &Channel, usage: Change) {
        self.account(channel, -usage);
        self.hold(channel, usage);
        self.promote(channel);
    }

    fn hold(&self, channel: &Channel, usage: Change) {
        self.bump(&channel.held, usage.messages as i32);
        self.add(&channel.held_bytes, usage.bytes());
        if usage.disk != 0 {
            self.add(&channel.held_disk, usage.disk);
        }
        self.add(&self.shard.held, usage.bytes());
        if let Some(group) = self.follow(&channel.group) {
            self.groups().add(&group.held, usage.bytes());
        }
    }

    #[inline]
    pub fn progress(&self, channel: &Channel) -> Progress {
        let nobody = Progress {
            delivered: u64::MAX,
            offered: u64::MAX,
            max_backlog: 0,
        };
        self.watches(channel).fold(nobody, |all, watch| Progress {
            delivered: all.delivered.min(watch.delivered.get()),
            offered: all.offered.min(watch.offered.get()),
            max_backlog: all.max_backlog.max(watch.max_backlog.get()),
        })
    }

    /// Frees held entries that nobody needs or may keep, and returns how many. Commits.
    pub fn free_held(&self, channel: &Channel, pressure: Pressure) -> usize {
        let progress = self.progress(channel);
        let allowance = progress.max_backlog.min(pressure.allowance);
        let mut freed = 0;
        while freed < FREE_AT_ONCE && channel.held.get() > 0 {
            let (seq, entry) = (
                channel.first_seq(),
                self.follow(&channel.first).expect("an entry is held"),
            );
            let usage = entry.usage();
            if seq > progress.delivered {
                // The oldest held message is left out of the backlog, so one large message cannot
                // disconnect a subscriber.
                let backlog = channel.held_bytes.get() - usage.bytes() as u64;
                let is_too_much =
                    backlog >= allowance || (backlog > 0 && self.group_holds_too_much(channel));
                if !is_too_much || (seq > progress.offered && !pressure.overrun) {
                    break;
                }
                self.mark_watchers(channel);
            }
            let next = self.follow(&entry.next);
            self.link(&channel.first, next);
            if next.is_none() {
                self.link(&channel.last, None);
            }
            self.hold(channel, -usage);
            if entry.is_spooled() && !self.shard.spare.is_set() {
                self.link(&self.shard.spare, Some(entry));
            } else {
                self.discard(entry);
            }
            self.commit();
            freed += 1;
        }
        freed
    }

    /// Frees an entry or, as a file cannot be removed under the lock, puts it in the trash.
    pub fn discard(&self, entry: &Entry) {
        if entry.is_spooled() {
            self.link(&entry.next, self.follow(&self.shard.trash));
            self.link(&self.shard.trash, Some(entry));
        } else {
            self.free(entry, entry.trailer_len());
        }
    }
}
