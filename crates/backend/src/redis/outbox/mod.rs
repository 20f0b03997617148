//! Publishes on their way to Redis, gathered into few script calls.
//!
//! Publishes wait in a queue, which has one call in flight at a time. That keeps its messages in
//! order through any retry, and makes batches grow under load while a lone message waits for nothing.

mod attempt;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, IdempotencyKey, Labels, Message, MessageId};
use nchan_store::KeySummary;
use tokio::sync::{Notify, oneshot};

use super::accepted::Accepted;
use super::key::Key;
use super::pool::Pool;
use super::registry::Registry;
use super::session::Session;
use crate::host::Level;
use crate::interface::{Error, Publication};

/// Redis serves nobody else during a call, so a batch ends at either limit.
const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 1 << 20;
/// A batch of fewer waits for this many iterations of the event loop.
const SMALL_BATCH: usize = 8;
const GATHER_TURNS: usize = 3;
/// What may wait for one master in one worker. A single larger message is still let through.
const QUEUE_BYTES: usize = 64 << 20;
/// Roughly what a waiting publish costs besides its bytes.
const OVERHEAD: usize = 512;
const COPY_RETRY: Duration = Duration::from_millis(200);
/// How long a publish may be deferred. Tags are free again in the next second.
const LONGEST_DEFERRAL: Duration = Duration::from_secs(2);

pub type Outcome = Result<ChannelInfo, Error>;

pub struct Outbox {
    pool: Rc<Pool>,
    /// Only in distributed mode.
    accepted: Option<Rc<Accepted>>,
    /// Only in backup mode.
    registry: Option<Rc<Registry>>,
    /// By slot in a cluster, where a script keeps to one; else just one. A queue ends when empty.
    queues: RefCell<BTreeMap<Option<u16>, Queue>>,
    /// Bytes waiting, by shard, so that one that hangs cannot crowd out the others.
    load: RefCell<BTreeMap<usize, usize>>,
    /// Numbers the publishes, and the batches.
    sequence: Cell<u64>,
    /// By shard, of any channel. If Redis loses one, its next id is above this. Another shard's ids
    /// would take it ahead of its own clock, which is all that keeps ids apart in the next loss.
    highest_ids: RefCell<BTreeMap<usize, MessageId>>,
    progress: Notify,
}

struct Queue {
    waiting: VecDeque<Publish>,
    /// The first publish that is not finished.
    oldest: u64,
}

struct Publish {
    number: u64,
    since: Duration,
    /// When Redis first said that its clock has not got to the publish's id.
    deferred: Option<Duration>,
    shard: usize,
    key: Key,
    /// Its [parts](Self::parts), one after another.
    bytes: Box<[u8]>,
    /// Of each part but the last.
    lengths: [usize; 3],
    buffer_length: u32,
    keeps_longer: bool,
    timeout: u32,
    deflate: bool,
    purpose: Purpose,
}

enum Purpose {
    Publish(oneshot::Sender<Outcome>),
    Copy(Place),
}

/// In backup mode, where a message stands in the local store.
#[derive(Clone, Copy)]
pub struct Place {
    pub id: MessageId,
    pub previous: MessageId,
    pub follows_gap: bool,
    /// The channel's, once it had the message.
    pub keys: KeySummary,
}

/// What became of each publish of a batch, and who said so.
struct Answer {
    verdicts: Vec<Verdict>,
    master: Rc<Session>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Done(Outcome),
    /// It is not stored, and has to be sent again after this long; see `publish.lua`.
    Early(Duration),
}

impl Publish {
    fn size(&self) -> usize {
        OVERHEAD + self.bytes.len()
    }

    /// Body, content type, event name and labels.
    fn parts(&self) -> [&[u8]; 4] {
        let (body, rest) = self.bytes.split_at(self.lengths[0]);
        let (content_type, rest) = rest.split_at(self.lengths[1]);
        let (event, labels) = rest.split_at(self.lengths[2]);
        [body, content_type, event, labels]
    }

    /// Its idempotency key and whether it is final, if Redis has to rule on either.
    fn conditions(&self) -> Option<(Option<IdempotencyKey>, bool)> {
        let labels = Labels::new(self.parts()[3]);
        let conditions = (labels.key(), labels.ends_log());
        (conditions != (None, false) && matches!(self.purpose, Purpose::Publish(_)))
            .then_some(conditions)
    }

    /// Whether the script can store the two in one pass.
    fn runs_with(&self, next: &Self) -> bool {
        self.key == next.key
            && self.buffer_length == next.buffer_length
            && self.keeps_longer == next.keeps_longer
            && self.timeout == next.timeout
            && self.conditions().or(next.conditions()).is_none()
    }
}

impl Outbox {
    pub fn new(
        pool: Rc<Pool>,
        accepted: Option<Rc<Accepted>>,
        registry: Option<Rc<Registry>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            accepted,
            pool,
            registry,
            queues: RefCell::default(),
            load: RefCell::default(),
            sequence: Cell::new(0),
            highest_ids: RefCell::default(),
            progress: Notify::new(),
        })
    }

    pub fn submit(
        self: &Rc<Self>,
        key: Key,
        publication: &Publication,
    ) -> Result<oneshot::Receiver<Outcome>, Error> {
        let (sender, outcome) = oneshot::channel();
        self.enqueue(key, publication, Purpose::Publish(sender))?;
        Ok(outcome)
    }

    /// Sends the copy of a message that the local store has, for as long as it takes.
    pub fn submit_copy(self: &Rc<Self>, key: Key, publication: &Publication, place: Place) {
        if self
            .enqueue(key, publication, Purpose::Copy(place))
            .is_err()
        {
            self.note_lost_copy();
        }
    }

    fn next_number(&self) -> u64 {
        self.sequence.replace(self.sequence.get() + 1)
    }

    fn shard_of(&self, slot: u16) -> usize {
        self.pool.slots.borrow().shard_of(slot).unwrap_or(0)
    }

    fn note_lost_copy(&self) {
        self.registry
            .iter()
            .for_each(|registry| registry.note_lost_copy());
    }

    fn enqueue(
        self: &Rc<Self>,
        key: Key,
        publication: &Publication,
        purpose: Purpose,
    ) -> Result<(), Error> {
        let slot = key.slot();
        let shard = self.shard_of(slot);
        let mut load = self.load.borrow_mut();
        let load = load.entry(shard).or_default();
        if *load >= QUEUE_BYTES {
            let message = format_args!("too many publishes are waiting; refusing more");
            self.pool.context.log_throttled(Level::Error, message);
            return Err(Error::Unavailable);
        }
        let message @ Message {
            body,
            content_type,
            event,
            ..
        } = publication.message;
        let number = self.next_number();
        let publish = Publish {
            number,
            since: self.pool.context.host.now(),
            deferred: None,
            shard,
            key,
            bytes: [body, content_type, event, message.labels.as_bytes()]
                .concat()
                .into(),
            lengths: [body, content_type, event].map(<[u8]>::len),
            buffer_length: publication.buffer_length,
            keeps_longer: publication.keeps_longer,
            // C nchan reads it as 32 signed bits.
            timeout: publication.timeout.min(i32::MAX as u32),
            deflate: publication.deflate,
            purpose,
        };
        *load += publish.size();
        let mut queues = self.queues.borrow_mut();
        // The common queue takes everything until the first connection shows a cluster, and until
        // it has drained: a later publish must not overtake it.
        let name = (self.pool.is_cluster() && !queues.contains_key(&None)).then_some(slot);
        let queue = queues.entry(name).or_insert_with(|| {
            self.pool
                .context
                .host
                .spawn(Box::pin(self.clone().drain(name)));
            let (waiting, oldest) = (VecDeque::new(), number);
            Queue { waiting, oldest }
        });
        queue.waiting.push_back(publish);
        Ok(())
    }

    /// Resolves once the publishes submitted so far are done: those for a slot, or all.
    pub fn flushed(self: &Rc<Self>, slot: Option<u16>) -> impl Future<Output = ()> + use<> {
        let (outbox, end) = (self.clone(), self.sequence.get());
        let is_behind = move |(name, queue): (&Option<u16>, &Queue)| {
            queue.oldest < end && (slot.is_none() || name.is_none() || *name == slot)
        };
        async move {
            while outbox.queues.borrow().iter().any(is_behind) {
                outbox.progress.notified().await;
            }
        }
    }

    async fn drain(self: Rc<Self>, name: Option<u16>) {
        while let Some((slot, since)) = self.head(name) {
            // Only a connection tells whether a batch may span slots.
            let master = self.await_master(slot, since).await;
            let batch = self.take_batch(name, master.is_ok());
            let sent = match master {
                Ok(()) => self.send(&batch).await,
                Err(error) => Err(error),
            };
            match self.finish(name, batch, sent) {
                Some(wait) => self.pool.context.host.sleep(wait).await,
                None => self.gather(name).await,
            }
            self.progress.notify_waiters();
        }
    }

    /// A call costs Redis as much as a few publishes do. So the few that came during the last one
    /// wait while this worker answers that, since those publishers may be quick to send more.
    async fn gather(&self, name: Option<u16>) {
        let waiting = || {
            self.queues
                .borrow()
                .get(&name)
                .map_or(0, |it| it.waiting.len())
        };
        for _ in 0..GATHER_TURNS {
            if !(1..SMALL_BATCH).contains(&waiting()) || self.pool.is_cluster() {
                return;
            }
            self.pool.context.host.yield_now().await;
        }
    }

    async fn await_master(&self, slot: u16, since: Duration) -> Result<(), Error> {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        while self.registry.is_some() && pool.master(slot).is_none() {
            pool.changed.notified().await;
        }
        let master = pool.await_master(slot, since).await?;
        // Redis may have restarted, and given ids in this very second. If this worker knew the
        // master before, it can skip those; otherwise only the next second is safe.
        if let Some(end) = master.identity().first_second_ends
            && self.accepted.is_some()
            && master.predecessor_id.get() == MessageId::default()
            && end > host.now()
        {
            host.sleep(end - host.now()).await;
        }
        Ok(())
    }

    /// Publishes that were early go back to the head of the queue. Gives how long those have to wait.
    fn finish(
        &self,
        name: Option<u16>,
        batch: Vec<Publish>,
        sent: Result<Answer, Error>,
    ) -> Option<Duration> {
        let now = self.pool.context.host.now();
        let shard = batch.first().map_or(0, |it| self.shard_of(it.key.slot()));
        let mut highest_ids = self.highest_ids.borrow_mut();
        let highest = highest_ids.entry(shard).or_default();
        let mut early = Vec::new();
        for (index, mut publish) in batch.into_iter().enumerate() {
            let outcome = match sent.as_ref().map(|sent| sent.verdicts[index]) {
                Err(&error) => Err(error),
                Ok(Verdict::Done(outcome)) => outcome,
                Ok(Verdict::Early(wait)) => {
                    if now - *publish.deferred.get_or_insert(now) < LONGEST_DEFERRAL {
                        early.push((publish, wait));
                        continue;
                    }
                    Err(Error::Unavailable)
                }
            };
            *self.load.borrow_mut().entry(publish.shard).or_default() -= publish.size();
            if let (Ok(info), Ok(sent), Some(accepted)) = (outcome, &sent, &self.accepted) {
                *highest = info.last_id.max(*highest);
                accepted.note(publish.key, info.last_id, &sent.master, now);
            }
            match publish.purpose {
                // The publisher may have gone.
                Purpose::Publish(sender) => drop(sender.send(outcome)),
                Purpose::Copy(_) if outcome.is_err() => self.note_lost_copy(),
                Purpose::Copy(_) => {}
            }
        }
        let wait = early.iter().map(|&(_, wait)| wait).min()?;
        let mut queues = self.queues.borrow_mut();
        let queue = queues.get_mut(&name).expect("only its own task ends it");
        for (publish, _) in early.into_iter().rev() {
            queue.waiting.push_front(publish);
        }
        Some(wait)
    }

    /// The slot and waiting time of the queue's next publish. Ends the queue if there is none.
    fn head(&self, name: Option<u16>) -> Option<(u16, Duration)> {
        let mut queues = self.queues.borrow_mut();
        let queue = queues.get_mut(&name)?;
        let Some(next) = queue.waiting.front() else {
            queues.remove(&name);
            return None;
        };
        queue.oldest = next.number;
        Some((next.key.slot(), next.since))
    }

    /// The next publishes to send; or just the first, whose time is up, if there is nobody to send to.
    fn take_batch(&self, name: Option<u16>, can_send: bool) -> Vec<Publish> {
        let mut queues = self.queues.borrow_mut();
        let Some(Queue { waiting: queue, .. }) = queues.get_mut(&name) else {
            return Vec::new();
        };
        let (is_cluster, slot) = (self.pool.is_cluster(), queue[0].key.slot());
        let mut bytes = queue[0].size();
        let followers = queue
            .iter()
            .take(BATCH_MESSAGES)
            .skip(1)
            .take_while(|publish| {
                bytes += publish.size();
                can_send && bytes <= BATCH_BYTES && (!is_cluster || publish.key.slot() == slot)
            });
        let count = 1 + followers.count();
        queue.drain(..count).collect()
    }

    async fn send(&self, batch: &[Publish]) -> Result<Answer, Error> {
        let (host, mut since) = (&self.pool.context.host, batch[0].since);
        loop {
            let sent = self.attempt(batch, since).await;
            let unavailable = Verdict::Done(Err(Error::Unavailable));
            let may_pass = sent.as_ref().map_or_else(
                |error| *error == Error::Unavailable,
                |sent| sent.verdicts.contains(&unavailable),
            );
            // Nobody waits for a copy, and sending it twice does no harm.
            if self.registry.is_none() || !may_pass {
                return sent;
            }
            host.timeout(COPY_RETRY, self.pool.changed.notified()).await;
            since = host.now();
        }
    }
}
