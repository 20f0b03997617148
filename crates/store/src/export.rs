//! Reading a whole store out as records, a slice at a time, while others go on changing it.

use std::sync::atomic::Ordering::Relaxed;

use nchan_protocol::{IdempotencyKey, MessageId};
use nchan_storage::{Record, StoreState};

use crate::content::Lengths;
use crate::layout::{Channel, Entry, Group, unpack};
use crate::record::Predecessor;
use crate::table::{self, Named};
use crate::worker::Txn;
use crate::{Key, OwnedKey, Worker};

/// Bytes exported by one call. Each bucket and record counts for [`STEP`] more.
const SLICE: usize = 256 << 10;
const STEP: usize = 128;

/// How far an export has come. Start with the default.
#[derive(Debug, Default)]
pub struct Export {
    /// A shard or, one past the last, the groups.
    table: usize,
    bucket: usize,
    /// What is left of the last bucket. They are kept by name, as their records may move or go.
    channels: Vec<OwnedKey>,
    /// The last message exported of the last of `channels`.
    after: MessageId,
    /// The last of its idempotency keys that was exported.
    after_key: Option<IdempotencyKey>,
}

type Out<'a> = &'a mut dyn FnMut(&Record<'_>);

impl Channel {
    /// Of a backup, another store must not get a part, which it would take for the whole.
    fn is_exported(&self) -> bool {
        let is_loading = self.is(Self::LEASED) && !self.is(Self::READY);
        self.is_recorded() && (!self.has_backend() || (self.is(Self::HAS_ID) && !is_loading))
    }
}

impl Txn<'_> {
    /// Exports the messages after `after`, and the channel's state. Returns false if it has to
    /// stop before the end.
    fn export_channel(
        &self,
        channel: &Channel,
        after: &mut MessageId,
        budget: &mut usize,
        out: Out<'_>,
    ) -> bool {
        let first = channel.first_buffered_seq();
        let start = self.seek(channel, first, |_, entry| entry.id() > *after);
        let mut before = start
            .filter(|&(seq, _)| seq > first)
            .and_then(|(_, entry)| self.follow(&entry.previous));
        let mut next = start.map(|(_, entry)| entry);
        while let Some(entry) = next {
            if *budget == 0 {
                return false;
            }
            let previous = Predecessor {
                id: before.map(Entry::id).unwrap_or_default(),
                has_gap: before.is_some_and(|it| it.epoch.get() != entry.epoch.get()),
            };
            self.export_message(channel, entry, previous, out);
            *budget = budget.saturating_sub(STEP + entry.content_len());
            (*after, before, next) = (entry.id(), Some(entry), self.follow(&entry.next));
        }
        out(&self.channel_record(channel, self.worker.store.watermark()));
        true
    }

    /// Exports the idempotency keys after `after`. Returns false if it has to stop before the end.
    fn export_keys(
        &self,
        channel: &Channel,
        after: &mut Option<IdempotencyKey>,
        budget: &mut usize,
        out: Out<'_>,
    ) -> bool {
        // If that key has been freed since, so have all before it.
        let mut next = match after.and_then(|key| self.find_key(channel, key)) {
            Some(last) => self.key_after(channel, last),
            None => self.oldest_key(channel),
        };
        while let Some(seen) = next {
            // Only a key's latest record can be found again.
            let is_latest = || {
                let latest = self.find_key(channel, seen.key());
                latest.is_some_and(|it| std::ptr::eq(it, seen))
            };
            if *budget == 0 {
                return false;
            }
            if is_latest() {
                if self.key_expiry(channel, seen) > 0 {
                    let stamp = self.worker.store.watermark();
                    out(&self.key_record(channel, Some(seen), stamp));
                }
                (*after, *budget) = (Some(seen.key()), budget.saturating_sub(STEP));
            }
            next = self.key_after(channel, seen);
        }
        true
    }

    fn export_message(&self, channel: &Channel, entry: &Entry, link: Predecessor, out: Out<'_>) {
        let trailer = self.trailer(entry, entry.trailer_len());
        let (head, mut content) = trailer.split_at(entry.head_len());
        let mut file = Vec::new();
        if entry.is_spooled() {
            let (spool, number) = (&self.worker.spool, self.file_number(entry));
            if spool.read(number, entry.content_len(), &mut file).is_err() {
                // The next record names this message as the one before it, which shows the gap.
                return;
            }
            content = &file;
        }
        let message = Lengths::of(entry).join(head, content);
        out(&Record::Message(
            self.message_record(channel, entry, link, message),
        ));
    }
}

impl Worker {
    /// Passes the next slice of the store to `out`, and returns whether there is more. `out` runs
    /// under a lock of the store.
    ///
    /// Each channel whose ids the store gives yields its buffered messages in order, its state and its
    /// keys. What changes meanwhile may be left out; a [`Recorder`](crate::Recorder) gets that.
    pub fn export(&self, export: &mut Export, now: u32, out: Out<'_>) -> bool {
        let mut budget = SLICE;
        if export.table < self.store.shards.len() {
            self.export_channels(export, now, &mut budget, out);
            return true;
        }
        let groups = self.store.lock_groups();
        let buckets = &self.store.table(export.table)[export.bucket..];
        for bucket in buckets.iter().take(SLICE / STEP) {
            table::chain::<Group>(&groups, bucket)
                .filter(|group| group.lasting_limits.get() != 0)
                .for_each(|group| out(&group.to_record(&groups, self.store.watermark())));
            export.bucket += 1;
        }
        let has_more = buckets.len() > SLICE / STEP;
        if !has_more {
            // It comes last, so that it covers the channels that were removed meanwhile.
            out(&Record::Store(self.store_state(now)));
        }
        has_more
    }

    /// Gives the recorders a whole channel that was loaded from a backup, of which they have seen nothing.
    pub fn record_channel(&self, key: Key<'_>, now: u32) {
        let lookup = self.store.lookup(key);
        let txn = self.lock(lookup.shard);
        if let Some(channel) = txn.find(&lookup, now).filter(|it| it.is_exported()) {
            let (mut budget, out) = (usize::MAX, &mut |it: &Record<'_>| self.record_anyway(it));
            txn.export_channel(channel, &mut MessageId::default(), &mut budget, out);
            txn.export_keys(channel, &mut None, &mut budget, out);
        }
    }

    /// Like [`export`](Self::export), for storage: it leaves out the channels that a backend keeps,
    /// and passes nothing more on after an error.
    pub fn try_export<E>(
        &self,
        export: &mut Export,
        now: u32,
        mut out: impl FnMut(&Record<'_>) -> Result<(), E>,
    ) -> Result<bool, E> {
        let mut result = Ok(());
        let has_more = self.export(export, now, &mut |record| {
            if result.is_ok() && record.space() == 0 {
                result = out(record);
            }
        });
        result.map(|()| has_more)
    }

    fn export_channels(&self, export: &mut Export, now: u32, budget: &mut usize, out: Out<'_>) {
        let (txn, buckets) = (self.lock(export.table), self.store.table(export.table));
        while *budget > 0 {
            if let Some(key) = export.channels.last() {
                if let Some(channel) = txn.find(&self.store.lookup(key.key()), now)
                    && !(txn.export_channel(channel, &mut export.after, budget, out)
                        && txn.export_keys(channel, &mut export.after_key, budget, out))
                {
                    return;
                }
                export.channels.pop();
                (export.after, export.after_key) = Default::default();
            } else if let Some(bucket) = buckets.get(export.bucket) {
                let channels = table::chain::<Channel>(&txn, bucket).filter(|it| it.is_exported());
                let keys = channels.map(|channel| OwnedKey::from(channel.key(&txn)));
                export.channels.extend(keys);
                export.bucket += 1;
            } else {
                (export.table, export.bucket) = (export.table + 1, 0);
                return;
            }
            *budget = budget.saturating_sub(STEP);
        }
    }

    fn store_state(&self, now: u32) -> StoreState {
        let time = match self.store.header.began.load(Relaxed) {
            0 => self.store.second(now),
            began => began,
        };
        let shards = self.store.shards.iter();
        let forgotten = shards.map(|shard| unpack(&shard.forgotten));
        StoreState {
            stamp: self.store.watermark(),
            horizon: forgotten.fold(MessageId { time, tag: 0 }, MessageId::max),
            ..StoreState::default()
        }
    }
}
