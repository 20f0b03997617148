//! Writing a whole store into the journal while it goes on changing, and loading that into another.

use std::collections::HashSet;
use std::io;

use nchan_storage::{ChannelState, Limits, Record, StoreState};
use nchan_store::{Export, Worker};

use crate::journal::{CHANGE, Journal, NewEntry, Word};
use crate::sys::Lock;

/// The journal keeps at least this many of its last bytes, so that a store with workers, which is
/// only moments behind, never needs a snapshot.
const KEPT: u64 = 16 << 20;

/// A snapshot that is being written. If its writer goes, the next starts another.
pub struct Writer {
    /// The store had all changes before this offset when the export began.
    snapshot: u64,
    export: Export,
    _lock: Lock<'static>,
}

impl Writer {
    pub fn new(lock: Lock<'static>, position: u64) -> Self {
        Self {
            snapshot: position,
            export: Export::default(),
            _lock: lock,
        }
    }

    /// Returns whether there is more to write.
    pub fn write_slice(
        &mut self,
        journal: &Journal,
        worker: &Worker,
        now: u32,
    ) -> io::Result<bool> {
        let mut entry = NewEntry::new(self.snapshot);
        let has_more = worker.export(&mut self.export, now, &mut |record| entry.push(record));
        let _lock = journal.lock()?;
        if self.snapshot < journal.get(Word::Start) {
            // The replica that wanted it has gone, and changes have not been recorded since.
            return Ok(false);
        }
        if !entry.is_empty() {
            journal.append(&entry)?;
        }
        journal.set(Word::Slices, journal.get(Word::Slices) + 1);
        if !has_more {
            journal.append(&NewEntry::new(self.snapshot))?;
            let end = journal.get(Word::End);
            journal.set(Word::Snapshot, self.snapshot);
            // So the snapshots cost no more than the changes between them, and bound the journal.
            journal.set(Word::SnapshotDue, end + KEPT.max(end - self.snapshot));
            journal.discard_before(self.snapshot.min(end.saturating_sub(KEPT)));
        }
        Ok(has_more)
    }
}

/// Names the channel or the group that a record gives the state of.
fn subject(record: &Record<'_>) -> Option<(u32, Vec<u8>, Option<Vec<u8>>)> {
    match record {
        Record::Channel(ChannelState { channel: it, .. }) => {
            Some((it.space, it.group.into(), Some(it.id.into())))
        }
        Record::Limits(it) => Some((0, it.group.into(), None)),
        Record::Message(_) | Record::Store(_) | Record::Key(_) => None,
    }
}

/// The encoded records that would empty a store.
fn removals(worker: &Worker, now: u32) -> Vec<Vec<u8>> {
    let (mut export, mut removals) = (Export::default(), Vec::new());
    let mut note = |record: &Record<'_>| {
        let removal = match *record {
            Record::Channel(it) if it.buffer.first.is_some() => Record::Channel(ChannelState {
                deleted: true,
                ..it
            }),
            Record::Limits(it) => Record::Limits(Limits {
                values: [0; 5],
                ..it
            }),
            _ => return,
        };
        let mut bytes = Vec::new();
        removal.encode(0, &mut bytes);
        removals.push(bytes);
    };
    while worker.export(&mut export, now, &mut note) {}
    removals
}

/// Brings a store, whatever it has, to the state at the end of the latest snapshot, and returns that
/// offset. `apply` gets each record that this takes.
pub fn load(
    journal: &Journal,
    worker: &Worker,
    now: u32,
    mut apply: impl FnMut(&Record<'_>),
) -> io::Result<u64> {
    let snapshot = journal.get(Word::Snapshot);
    let removals = removals(worker, now);
    let (mut subjects, mut state) = (HashSet::new(), StoreState::default());
    let (mut changes, mut entry) = (Vec::new(), journal.entry_at(snapshot)?);
    while !entry.closes(snapshot) {
        let next = journal.entry_at(entry.end())?;
        if entry.snapshot == snapshot {
            journal.each_record(&entry, |record| {
                match record {
                    Record::Store(it) => state = it,
                    _ if removals.is_empty() => {}
                    _ => subjects.extend(subject(&record)),
                }
                apply(&record);
            })?;
        } else if entry.snapshot == CHANGE {
            changes.push(entry);
        }
        entry = next;
    }

    // What the snapshot does not mention was deleted, in a part of the journal that is gone.
    let removals = removals.iter();
    for mut removal in removals.filter_map(|it| nchan_storage::decode(0, it).ok()?.record) {
        if subject(&removal).is_some_and(|it| !subjects.contains(&it)) {
            if let Record::Channel(it) = &mut removal {
                it.buffer.horizon = it.buffer.horizon.max(state.horizon);
            }
            apply(&removal);
        }
    }

    // A channel's records have to come in order, so what changed during the export comes last.
    for change in &changes {
        journal.each_record(change, |record| apply(&record))?;
    }
    Ok(entry.end())
}
