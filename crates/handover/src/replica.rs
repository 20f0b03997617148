//! One store's part in the journal, as one of its processes sees it.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use nchan_protocol::channel::RESERVED_GROUP;
use nchan_protocol::{Message, MessageId};
use nchan_storage::{Buffer, Name, Record, StoredMessage};
use nchan_store::{Recorder, Restore, Worker};

use crate::journal::{CHANGE, Journal, NewEntry, Word};
use crate::snapshot::{self, Writer};
use crate::sys::Lock;

/// How long a new master waits for the old workers to make any progress. It may wait twice, and
/// Debian's `service nginx upgrade` gives it ten seconds.
const PATIENCE: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_millis(1);

/// The master makes it, and each worker inherits a copy.
pub struct Replica {
    journal: &'static Journal,
    number: usize,
    position: &'static AtomicU64,
    /// Is told of each failure.
    report: fn(&io::Error),
    /// This worker has it while it makes changes without the journal.
    unrecorded: RefCell<Option<Lock<'static>>>,
    writer: Cell<Option<Writer>>,
    _membership: File,
}

/// What a new store starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Joined {
    /// There is no other store.
    First,
    /// The other stores' contents, but for this many messages that did not fit.
    Loaded { dropped: u64 },
    /// No other store's worker has written a snapshot. Only later changes are shared.
    Unanswered,
}

/// Appends changes if the journal is locked, and otherwise refuses them.
struct Appender(Option<&'static Journal>);

impl Recorder for Appender {
    fn record(&self, record: &Record<'_>) -> io::Result<()> {
        let journal = self
            .0
            .ok_or_else(|| io::Error::other("the hand-over has failed"))?;
        let mut entry = NewEntry::new(CHANGE);
        entry.push(record);
        journal.append(&entry)
    }
}

impl Replica {
    /// Adds a new store, which has no workers yet, and fills it from the others. It blocks meanwhile.
    ///
    /// `previous` is a replica that this process has too. It then writes the snapshot itself.
    pub fn join(
        journal: &'static Journal,
        worker: &Worker,
        previous: Option<(&Self, &Worker)>,
        now: u32,
        report: fn(&io::Error),
    ) -> io::Result<(Self, Joined)> {
        let lock = journal.lock()?;
        let (number, membership) = journal.add_replica()?;
        let replica = Self {
            journal,
            number,
            position: journal.position(number),
            report,
            unrecorded: RefCell::default(),
            writer: Cell::default(),
            _membership: membership,
        };
        if !journal.has_others(number)? {
            journal.stop_sharing(number);
            return Ok((replica, Joined::First));
        }
        replica.position.store(journal.get(Word::End), SeqCst);
        journal.set(Word::IsShared, 1);
        drop(lock);

        if !replica.wait_for_snapshot(previous, now)? {
            return Ok((replica, Joined::Unanswered));
        }
        let dropped = replica.load(worker, now)?;
        replica.catch_up(worker, now);
        Ok((replica, Joined::Loaded { dropped }))
    }

    fn wait_for_snapshot(&self, previous: Option<(&Self, &Worker)>, now: u32) -> io::Result<bool> {
        let (journal, mut deadline) = (self.journal, Instant::now() + PATIENCE);
        // A change that began before the journal was shared is not recorded, so the snapshot has to
        // wait for it. A worker that does not answer is most likely stopped, and between changes.
        journal.wake_all();
        while !journal.do_all_record()? && Instant::now() < deadline {
            std::thread::sleep(PAUSE);
        }
        let lock = journal.lock()?;
        if journal.get(Word::Snapshot) == 0 {
            journal.set(Word::SnapshotDue, 0);
        }
        drop(lock);
        if previous.is_none() {
            journal.wake_all();
        }

        let mut slices = None;
        while journal.get(Word::Snapshot) == 0 {
            let written = Some(journal.get(Word::Slices));
            if written != slices {
                (slices, deadline) = (written, Instant::now() + PATIENCE);
            } else if Instant::now() > deadline {
                return Ok(false);
            }
            if !previous.is_some_and(|(replica, worker)| replica.export_slice(worker, now)) {
                std::thread::sleep(PAUSE);
            }
        }
        Ok(true)
    }

    fn reporting<T>(&self, result: io::Result<T>) -> Option<T> {
        result.inspect_err(self.report).ok()
    }

    /// A record that the store refuses leaves a gap there, of which its subscribers are told.
    fn apply(&self, worker: &Worker, restore: &mut Restore, record: &Record<'_>, now: u32) {
        let applied = match record {
            // Only what `relay` has written lacks an id. The reserved group has stored channels too.
            Record::Message(it) if it.id == MessageId::default() => {
                worker.signal(it.channel.id, it.message.body, now)
            }
            _ => worker.apply(restore, record, now),
        };
        if let Err(refusal) = applied {
            (self.report)(&io::Error::other(format!(
                "a record was refused: {refusal:?}"
            )));
        }
    }

    /// Returns how many messages did not fit.
    fn load(&self, worker: &Worker, now: u32) -> io::Result<u64> {
        let mut restore = Restore::default();
        let apply = |record: &Record<'_>| self.apply(worker, &mut restore, record, now);
        let end = snapshot::load(self.journal, worker, now, apply)?;
        self.position.store(end, SeqCst);
        Ok(restore.dropped())
    }

    /// Hold the lock on the position.
    fn apply_new_entries(&self, worker: &Worker, now: u32) -> io::Result<()> {
        let (journal, mut restore) = (self.journal, Restore::default());
        if self.position.load(SeqCst) < journal.get(Word::Start) {
            self.load(worker, now)?;
        }
        let end = journal.get(Word::End);
        while self.position.load(SeqCst) < end {
            let entry = journal.entry_at(self.position.load(SeqCst))?;
            if entry.snapshot == CHANGE {
                journal.each_record(&entry, |mut record| {
                    // This store's clock also counts what is not shared. Its workers rely on a new
                    // message's stamp being later than any that they have seen.
                    if let Record::Message(it) = &mut record {
                        it.stamp = it.stamp.max(worker.store().watermark() + 1);
                    }
                    self.apply(worker, &mut restore, &record, now);
                })?;
            }
            self.position.store(entry.end(), SeqCst);
        }
        Ok(())
    }

    /// Gives the store all changes that any other has made so far.
    #[inline]
    pub fn catch_up(&self, worker: &Worker, now: u32) {
        if self.position.load(SeqCst) < self.journal.get(Word::End) {
            self.catch_up_under_lock(worker, now);
        }
    }

    #[cold]
    fn catch_up_under_lock(&self, worker: &Worker, now: u32) {
        let lock = self.journal.lock_position(self.number);
        self.reporting(lock.and_then(|_lock| self.apply_new_entries(worker, now)));
    }

    /// Locks the journal, with the store at its end.
    fn lock_at_end(&self, worker: &Worker, now: u32) -> io::Result<[Lock<'static>; 2]> {
        let position = self.journal.lock_position(self.number)?;
        // Most is applied before the lock, so that the other stores do not wait for it.
        self.apply_new_entries(worker, now)?;
        let journal = self.journal.lock()?;
        self.apply_new_entries(worker, now)?;
        Ok([journal, position])
    }

    /// Whether no other store exists, or has begun to take this one over.
    #[inline]
    pub fn is_alone(&self) -> bool {
        !self.journal.is_shared() && self.unrecorded.borrow().is_some()
    }

    /// Runs `change`, which may publish, delete and set limits, so that it holds for all stores.
    #[inline]
    pub fn change<T>(&self, worker: &Worker, now: u32, change: impl FnOnce() -> T) -> T {
        if self.is_alone() {
            return change();
        }
        self.change_under_lock(worker, now, change)
    }

    #[cold]
    fn change_under_lock<T>(&self, worker: &Worker, now: u32, change: impl FnOnce() -> T) -> T {
        let Some(locks) = self.reporting(self.lock_at_end(worker, now)) else {
            return worker.with_recorder(Rc::new(Appender(None)), change);
        };
        if !self.journal.is_shared() {
            return change();
        }
        let result = worker.with_recorder(Rc::new(Appender(Some(self.journal))), change);
        // A worker that dies before this may have appended a change without committing it. The
        // next one then applies that here too, so the stores still agree.
        self.position.store(self.journal.get(Word::End), SeqCst);
        drop(locks);
        self.journal.wake_all();
        result
    }

    /// Whether the journal has another store, as far as is known.
    pub fn has_others(&self) -> bool {
        self.journal.is_shared()
    }

    /// Has the other stores, but not this one, [signal](Worker::signal) their workers.
    pub fn relay(&self, worker: &Worker, address: &[u8], body: &[u8], now: u32) {
        let record = Record::Message(StoredMessage {
            stamp: 0,
            channel: Name {
                space: 0,
                group: RESERVED_GROUP,
                id: address,
            },
            buffer: Buffer::default(),
            id: MessageId::default(),
            previous: MessageId::default(),
            expires: now,
            buffer_length: 0,
            follows_gap: false,
            accounting: false,
            spooled: false,
            message: Message {
                body,
                ..Message::default()
            },
        });
        if self.has_others()
            && let Some(locks) = self.reporting(self.lock_at_end(worker, now))
            && self.has_others()
        {
            self.reporting(Appender(Some(self.journal)).record(&record));
            self.position.store(self.journal.get(Word::End), SeqCst);
            drop(locks);
            self.journal.wake_all();
        }
    }

    /// Catches up, and notices when another store has come, or the last other one has gone.
    pub fn poll(&self, worker: &Worker, now: u32) {
        if !self.is_alone() {
            self.unrecorded.take();
            self.catch_up(worker, now);
            self.reporting(self.stop_recording_if_alone(worker, now));
        }
    }

    fn stop_recording_if_alone(&self, worker: &Worker, now: u32) -> io::Result<()> {
        if self.journal.has_others(self.number)? {
            return Ok(());
        }
        let _locks = self.lock_at_end(worker, now)?;
        if !self.journal.has_others(self.number)? {
            if self.journal.is_shared() {
                self.journal.stop_sharing(self.number);
            }
            self.unrecorded
                .replace(Some(self.journal.lock_unrecorded()?));
        }
        Ok(())
    }

    pub fn is_snapshot_due(&self) -> bool {
        self.journal.get(Word::End) > self.journal.get(Word::SnapshotDue)
    }

    /// Writes a slice of a snapshot, if one is due that no other process is writing. Returns whether
    /// there is more to write.
    pub fn export_slice(&self, worker: &Worker, now: u32) -> bool {
        let writer = self
            .writer
            .take()
            .or_else(|| self.begin_snapshot(worker, now));
        let Some(mut writer) = writer else {
            return false;
        };
        let has_more = self.reporting(writer.write_slice(self.journal, worker, now)) == Some(true);
        self.writer.set(has_more.then_some(writer));
        has_more
    }

    fn begin_snapshot(&self, worker: &Worker, now: u32) -> Option<Writer> {
        let lock = self.journal.try_lock_export()?;
        let _locks = self.reporting(self.lock_at_end(worker, now))?;
        let position = self.journal.get(Word::End);
        self.is_snapshot_due().then(|| Writer::new(lock, position))
    }
}
