//! One process's way to add records to a directory.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use crate::compactor::Compactor;
use crate::flusher::{Flusher, Ticket};
use crate::record::Record;
use crate::report::{Report, lock};
use crate::segment::{Appender, MAX_SIZE};
use crate::space;

/// The segments that are being written cannot be compacted, so together they stay within this size.
const OPEN_BYTES: u64 = 8 << 20;
/// A larger buffer is not kept for the next record.
const MAX_BUFFER: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The longest time from one flush to the next.
    pub interval: Duration,
    /// How many processes write to the directory.
    pub writers: usize,
}

/// A record is in the kernel's cache once it is written, so it outlives the process. Threads flush and
/// compact; they touch nothing but the directory. Dropping the writer waits for a last flush.
pub struct Writer {
    segment: Option<Appender>,
    segment_size: u64,
    frame: Vec<u8>,
    /// Frames of changes that were made although they could not be written.
    backlog: VecDeque<Vec<u8>>,
    flusher: Arc<Flusher>,
    flusher_thread: Option<JoinHandle<()>>,
    compactor: Arc<Compactor>,
    compactor_thread: Thread,
}

impl Writer {
    /// `notify` is called on another thread when a [requested](Self::request_flush) flush is over.
    pub fn start(
        directory: &Path,
        settings: Settings,
        notify: impl Fn() + Send + 'static,
    ) -> io::Result<Self> {
        let flusher = Arc::new(Flusher::default());
        let compactor = Arc::new(Compactor {
            directory: directory.into(),
            ..Compactor::default()
        });
        let named = |name: &str| thread::Builder::new().name(name.into());
        let (it, shared) = (flusher.clone(), compactor.clone());
        let flush = move || it.run(&shared.directory, settings.interval, &shared.report, notify);
        let flusher_thread = Some(named("nchan flush").spawn(flush)?);
        let it = compactor.clone();
        let compactor_thread = named("nchan compact").spawn(move || it.run())?;
        Ok(Self {
            segment: None,
            segment_size: (OPEN_BYTES / settings.writers.max(1) as u64).min(MAX_SIZE),
            frame: Vec::new(),
            backlog: VecDeque::new(),
            flusher,
            flusher_thread,
            compactor,
            compactor_thread: compactor_thread.thread().clone(),
        })
    }

    /// A message is refused with `WouldBlock` while compaction is too far behind. Any other record
    /// that cannot be written is kept, and tried again before the next.
    pub fn write(&mut self, record: &Record<'_>) -> io::Result<()> {
        match record {
            Record::Message(_) if self.is_overdue() => Err(ErrorKind::WouldBlock.into()),
            Record::Message(_) => self.write_now(record),
            _ => {
                let mut frame = Vec::new();
                record.encode_unsigned(&mut frame);
                self.backlog.push_back(frame);
                self.catch_up()
            }
        }
    }

    /// Writes a record whatever the state of compaction, and does not keep it if that fails.
    pub fn write_now(&mut self, record: &Record<'_>) -> io::Result<()> {
        let mut frame = std::mem::take(&mut self.frame);
        frame.clear();
        record.encode_unsigned(&mut frame);
        let result = self.catch_up().and_then(|()| self.append(&mut frame));
        if frame.capacity() <= MAX_BUFFER {
            self.frame = frame;
        }
        result
    }

    /// Writes the records that could not be written before, if need be in reserved space.
    pub fn catch_up(&mut self) -> io::Result<()> {
        while let Some(mut frame) = self.backlog.pop_front() {
            let result = self.append(&mut frame).or_else(|_| {
                space::release(&self.compactor.directory, frame.len())?;
                self.append(&mut frame)
            });
            if let Err(error) = result {
                self.backlog.push_front(frame);
                return Err(error);
            }
        }
        Ok(())
    }

    fn append(&mut self, frame: &mut [u8]) -> io::Result<()> {
        if self.flusher.wants_new_segment.load(Relaxed) {
            self.flusher.wants_new_segment.store(false, Relaxed);
            self.finish_segment();
        }
        let result = self.open_segment().and_then(|it| it.append(frame));
        let len = self.segment.as_ref().map_or(0, |segment| segment.len);
        let has_failed = result.is_err();
        if has_failed {
            self.compactor.has_write_failed.store(true, Relaxed);
        }
        match has_failed {
            true => lock(&self.compactor.report).failures += 1,
            false => self.flusher.count_record(),
        }
        // On a full disk, compaction gets the segment early.
        if len >= self.segment_size || (has_failed && len > 0) {
            self.finish_segment();
        }
        result
    }

    fn open_segment(&mut self) -> io::Result<&mut Appender> {
        match &mut self.segment {
            Some(segment) => Ok(segment),
            none => {
                let segment = Appender::create(&self.compactor.directory)?;
                self.flusher.set_segment(Some(segment.file.clone()));
                // It lists the new segment in the manifest.
                self.compactor_thread.unpark();
                Ok(none.insert(segment))
            }
        }
    }

    fn finish_segment(&mut self) {
        self.segment = None;
        self.flusher.set_segment(None);
        self.compactor_thread.unpark();
    }

    /// Has all records so far flushed. Requests that come during a flush share the next one.
    /// `None` if there has been no record.
    pub fn request_flush(&self) -> Option<Ticket> {
        self.flusher.request()
    }

    /// `None` until the ticket's flush is over, and then whether it has succeeded.
    pub fn outcome(&self, ticket: Ticket) -> Option<bool> {
        self.flusher.outcome(ticket)
    }

    /// Whether compaction is too far behind for more messages.
    pub fn is_overdue(&self) -> bool {
        self.compactor.is_overdue.load(Relaxed)
    }

    /// Call it if the store changes, or may change, without the directory.
    pub fn mark_for_repair(&self) {
        self.flusher.request_mark();
    }

    /// Whether a [`Repair`](crate::Repair) was due at most a second ago.
    pub fn needs_repair(&self) -> bool {
        self.compactor.needs_repair.load(Relaxed)
    }

    /// The bytes in the directory, as of at most a second ago.
    pub fn directory_size(&self) -> u64 {
        self.compactor.size.load(Relaxed)
    }

    pub fn take_report(&self) -> Report {
        std::mem::take(&mut lock(&self.compactor.report))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let _ = self.catch_up();
        // A compaction in progress is not waited for. It can be cut off at any point.
        self.compactor.is_closed.store(true, Relaxed);
        self.finish_segment();
        self.flusher.close();
        if let Some(thread) = self.flusher_thread.take() {
            let _ = thread.join();
        }
    }
}
