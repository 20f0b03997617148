//! Messages copied out of the store, and their encodings, shared by all readers of a feed.

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, Range};
use std::rc::Rc;

use bytes::Bytes;
use nchan_protocol::Position;
use nchan_protocol::transport::Encoding;
use nchan_store::{ReadLimit, Run};
use smallvec::SmallVec;

use crate::Hub;
use crate::envelope::Enveloped;

/// The most that is copied under one hold of the store's lock.
const RUN_BYTES: usize = 256 << 10;
/// Loading this much makes the hub forget what no output refers to.
const CACHE_BYTES: usize = 16 << 20;

/// A run's messages in one encoding, back to back, as a subscriber of that channel alone gets them.
pub(crate) struct Encoded {
    encoding: Encoding<'static>,
    pub bytes: Bytes,
    /// Where each message's payload lies. Its head starts where the one before ends.
    payloads: SmallVec<[Range<usize>; 1]>,
}

impl Encoded {
    fn new(run: &Run, encoding: Encoding<'static>) -> Self {
        let count = run.items().len();
        let mut bytes = Vec::with_capacity(run.weight(0..count));
        let mut payloads = SmallVec::with_capacity(count);
        let mut head = Vec::new();
        for (index, item) in run.items().iter().enumerate() {
            let (message, start) = (run.message(index), bytes.len());
            encoding.payload(&message, &mut bytes);
            let len = bytes.len() - start;
            // The head tells the payload's length. Making room for it spares a second large buffer.
            head.clear();
            encoding.head(&message, &Position::from(item.id), len, &mut head);
            bytes.extend_from_slice(&head);
            bytes.copy_within(start..start + len, start + head.len());
            bytes[start..][..head.len()].copy_from_slice(&head);
            payloads.push(start + head.len()..bytes.len());
        }
        Self {
            encoding,
            bytes: bytes.into(),
            payloads,
        }
    }

    pub fn payload(&self, index: usize) -> Range<usize> {
        self.payloads[index].clone()
    }

    pub fn whole(&self, messages: Range<usize>) -> Range<usize> {
        let start = messages
            .start
            .checked_sub(1)
            .map_or(0, |before| self.payloads[before].end);
        start..self.payloads[messages.end - 1].end
    }
}

/// Consecutive messages of one channel.
pub struct Messages {
    run: Run,
    encodings: RefCell<SmallVec<[Encoded; 1]>>,
    pub(crate) envelopes: RefCell<Vec<Enveloped>>,
}

impl Messages {
    pub(crate) fn new(run: Run) -> Self {
        Self {
            run,
            encodings: RefCell::default(),
            envelopes: RefCell::default(),
        }
    }

    #[inline]
    pub(crate) fn with_encoded(&self, encoding: Encoding<'static>, read: impl FnOnce(&Encoded)) {
        let mut encodings = self.encodings.borrow_mut();
        let index = encodings
            .iter()
            .position(|encoded| encoded.encoding == encoding)
            .unwrap_or_else(|| {
                encodings.push(Encoded::new(&self.run, encoding));
                encodings.len() - 1
            });
        read(&encodings[index]);
    }

    /// While a stalled client keeps these bytes alive, newcomers should share them, not copy anew.
    fn is_in_use(&self) -> bool {
        let is_shared = |encoded: &Encoded| !encoded.bytes.is_empty() && !encoded.bytes.is_unique();
        self.run.is_shared()
            || self.encodings.borrow().iter().any(is_shared)
            || (self.envelopes.borrow().iter()).any(|it| it.messages.is_in_use())
    }
}

impl Deref for Messages {
    type Target = Run;

    fn deref(&self) -> &Run {
        &self.run
    }
}

/// A feed's runs, in order and not overlapping.
#[derive(Default)]
pub(crate) struct Runs {
    runs: SmallVec<[Rc<Messages>; 2]>,
    is_listed: bool,
}

impl Runs {
    pub fn forget_through(&mut self, seq: u64) {
        self.runs
            .retain(|run| run.last_seq() > seq || run.is_in_use());
    }
}

/// Which feeds may have runs, and how much was loaded since they were last cleared.
#[derive(Default)]
pub(crate) struct Ledger {
    feeds: Vec<u32>,
    loaded: usize,
}

impl<T> Hub<T> {
    /// The run with entry `seq` of a feed, which is within its tail; `None` if that was evicted.
    #[inline]
    pub(crate) fn run(
        &mut self,
        index: u32,
        seq: u64,
        limit: ReadLimit,
        now: u32,
    ) -> io::Result<Option<Rc<Messages>>> {
        let runs = &self.feeds[index as usize].cache.runs;
        match runs.get(runs.partition_point(|run| run.last_seq() < seq)) {
            Some(run) if run.first_seq <= seq => Ok(Some(run.clone())),
            _ => self.load(index, seq, limit, now),
        }
    }

    fn load(
        &mut self,
        index: u32,
        seq: u64,
        limit: ReadLimit,
        now: u32,
    ) -> io::Result<Option<Rc<Messages>>> {
        if self.cached.loaded > CACHE_BYTES {
            self.forget_unused();
        }
        let feed = &mut self.feeds[index as usize];
        let at = feed.cache.runs.partition_point(|run| run.last_seq() < seq);
        let end = feed
            .cache
            .runs
            .get(at)
            .map_or(feed.tail.last_seq + 1, |next| next.first_seq);
        let limit = ReadLimit {
            messages: limit.messages.min((end - seq) as usize),
            bytes: limit.bytes.min(RUN_BYTES),
        };
        let Some(run) = self.worker.read(feed.watch, seq, limit, now)? else {
            return Ok(None);
        };
        self.cached.loaded += run.weight(0..run.items().len()) + size_of::<Messages>();
        if !std::mem::replace(&mut feed.cache.is_listed, true) {
            self.cached.feeds.push(index);
        }
        let run = Rc::new(Messages::new(run));
        feed.cache.runs.insert(at, run.clone());
        Ok(Some(run))
    }

    /// Frees cached messages. Call it now and then, so that an idle worker keeps none.
    pub fn forget_unused(&mut self) {
        self.cached.loaded = 0;
        self.cached.feeds.sort_unstable();
        self.cached.feeds.dedup();
        self.cached.feeds.retain(|&index| {
            self.feeds.get_mut(index as usize).is_some_and(|feed| {
                feed.cache.forget_through(u64::MAX);
                feed.cache.is_listed = !feed.cache.runs.is_empty();
                feed.cache.is_listed
            })
        });
    }
}
