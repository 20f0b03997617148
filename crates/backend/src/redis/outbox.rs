//! Publishes on their way to Redis, gathered into few script calls.
//!
//! A lane has one call in flight at a time. That keeps its messages in order through any retry,
//! and makes batches grow by themselves under load while a lone message waits for nothing.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, MessageId};
use redis::Cmd;
use tokio::sync::{Notify, oneshot};

use super::call::Call;
use super::fleet::Fleet;
use super::key::Key;
use super::payload::Reader;
use super::script::Script;
use super::session::Session;
use super::settings::Mode;
use super::stats::Kind;
use crate::{Error, Publication};

/// Redis serves nobody else during a call, so a batch ends at either limit.
const BATCH_MESSAGES: usize = 256;
const BATCH_BYTES: usize = 1 << 20;
/// What may wait for one master in one worker. A single larger message is still let through.
const QUEUE_BYTES: usize = 64 << 20;
/// Roughly what a waiting publish costs besides its bytes.
const OVERHEAD: usize = 512;
/// C nchan reads tags as 16 signed bits.
const LAST_TAG: u32 = 32_767;

pub type Outcome = Result<ChannelInfo, Error>;

pub struct Outbox {
    fleet: Rc<Fleet>,
    /// By slot in a cluster, where a script keeps to one; else just one. A lane ends when empty.
    lanes: RefCell<HashMap<Option<u16>, Lane>>,
    /// Bytes waiting, by shard, so that one that hangs cannot crowd out the others.
    load: RefCell<HashMap<usize, usize>>,
    /// Numbers the publishes; a batch goes by the number of its first.
    sequence: Cell<u64>,
    progress: Notify,
}

struct Lane {
    queue: VecDeque<Publish>,
    /// The first publish that is not finished.
    oldest: u64,
}

struct Publish {
    number: u64,
    since: Duration,
    shard: usize,
    key: Key,
    /// Body, content type and event name.
    parts: [Box<[u8]>; 3],
    buffer_length: u32,
    timeout: u32,
    deflate: bool,
    outcome: oneshot::Sender<Outcome>,
}

impl Publish {
    fn size(&self) -> usize {
        OVERHEAD + self.parts.iter().map(|part| part.len()).sum::<usize>()
    }

    /// Whether the script can store the two in one pass.
    fn runs_with(&self, next: &Self) -> bool {
        self.key == next.key
            && self.buffer_length == next.buffer_length
            && self.timeout == next.timeout
    }
}

impl Outbox {
    pub fn new(fleet: Rc<Fleet>) -> Rc<Self> {
        Rc::new(Self {
            fleet,
            lanes: RefCell::default(),
            load: RefCell::default(),
            sequence: Cell::new(0),
            progress: Notify::new(),
        })
    }

    pub fn submit(
        self: &Rc<Self>,
        key: Key,
        publication: &Publication,
    ) -> Result<oneshot::Receiver<Outcome>, Error> {
        let slot = key.slot();
        let shard = self.fleet.slots.borrow().shard_of(slot).unwrap_or(0);
        let mut load = self.load.borrow_mut();
        let load = load.entry(shard).or_default();
        if *load >= QUEUE_BYTES {
            let message = format_args!("too many publishes are waiting; refusing more");
            self.fleet.complain(message);
            return Err(Error::Unavailable);
        }
        let (outcome, receiver) = oneshot::channel();
        let message = publication.message;
        let number = self.sequence.replace(self.sequence.get() + 1);
        let publish = Publish {
            number,
            since: self.fleet.host.now(),
            shard,
            key,
            parts: [message.body, message.content_type, message.event].map(Box::from),
            buffer_length: publication.buffer_length,
            // C nchan reads it as 32 signed bits.
            timeout: publication.timeout.min(i32::MAX as u32),
            deflate: publication.deflate,
            outcome,
        };
        *load += publish.size();
        let mut lanes = self.lanes.borrow_mut();
        // The common lane takes everything until the first connection shows a cluster, and until
        // it has drained: a later publish must not overtake it.
        let name = (self.fleet.is_cluster() && !lanes.contains_key(&None)).then_some(slot);
        let lane = lanes.entry(name).or_insert_with(|| {
            self.fleet.host.spawn(Box::pin(self.clone().drain(name)));
            let (queue, oldest) = (VecDeque::new(), number);
            Lane { queue, oldest }
        });
        lane.queue.push_back(publish);
        Ok(receiver)
    }

    /// Resolves once the publishes submitted so far are done: those for a slot, or all.
    pub fn flushed(self: &Rc<Self>, slot: Option<u16>) -> impl Future<Output = ()> + use<> {
        let (outbox, end) = (self.clone(), self.sequence.get());
        let is_behind = move |(name, lane): (&Option<u16>, &Lane)| {
            lane.oldest < end && (slot.is_none() || name.is_none() || *name == slot)
        };
        async move {
            while outbox.lanes.borrow().iter().any(is_behind) {
                outbox.progress.notified().await;
            }
        }
    }

    async fn drain(self: Rc<Self>, name: Option<u16>) {
        while let Some((slot, since)) = self.head(name) {
            // Only a connection tells whether a batch may span slots.
            let master = self.fleet.await_master(slot, since).await;
            let batch = self.take_batch(name, master.is_ok());
            let outcomes = match master {
                Ok(_) => self.send(&batch).await,
                Err(error) => Err(error),
            };
            for (index, publish) in batch.into_iter().enumerate() {
                *self.load.borrow_mut().entry(publish.shard).or_default() -= publish.size();
                let outcome = outcomes
                    .as_ref()
                    .map_or_else(|error| Err(*error), |all| all[index]);
                // The publisher may have gone.
                publish.outcome.send(outcome).ok();
            }
            self.progress.notify_waiters();
        }
    }

    /// The slot and waiting time of the lane's next publish. Ends the lane if there is none.
    fn head(&self, name: Option<u16>) -> Option<(u16, Duration)> {
        let mut lanes = self.lanes.borrow_mut();
        let lane = lanes.get_mut(&name)?;
        let Some(next) = lane.queue.front() else {
            lanes.remove(&name);
            return None;
        };
        lane.oldest = next.number;
        Some((next.key.slot(), next.since))
    }

    /// The next publishes to send; or just the first, whose time is up, if there is nobody to send to.
    fn take_batch(&self, name: Option<u16>, can_send: bool) -> Vec<Publish> {
        let mut lanes = self.lanes.borrow_mut();
        let Some(Lane { queue, .. }) = lanes.get_mut(&name) else {
            return Vec::new();
        };
        let (is_cluster, slot) = (self.fleet.is_cluster(), queue[0].key.slot());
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

    async fn send(&self, batch: &[Publish]) -> Result<Vec<Outcome>, Error> {
        let (fleet, first) = (&self.fleet, &batch[0]);
        let is_stored = fleet.settings.mode != Mode::NoStore;
        let call = Call {
            is_repeatable: is_stored || !fleet.settings.fast_publish,
            since: first.since,
            ..fleet.call(Kind::Publish, &first.key)
        };
        let reply = fleet.run(call, |master| {
            self.command(batch, master, call.is_repeatable)
        });
        fleet.decode(&reply.await?, |mut reply| {
            reply.array()?;
            let mut outcomes = Vec::with_capacity(batch.len());
            for run in batch.chunk_by(Publish::runs_with) {
                self.read_run(&mut reply, run, is_stored, &mut outcomes)?;
            }
            Some(outcomes)
        })
    }

    /// See `each_run` in `common.lua`.
    fn command(&self, batch: &[Publish], master: &Session, has_receipt: bool) -> Cmd {
        let (fleet, first) = (&self.fleet, &batch[0]);
        let script = match fleet.settings.mode {
            Mode::NoStore => Script::Announce,
            Mode::Distributed | Mode::Backup => Script::Publish,
        };
        let worker = fleet.worker_id.as_bytes();
        let receipt = match (has_receipt, fleet.is_cluster()) {
            (false, _) => Vec::new(),
            (true, true) => [first.key.as_bytes(), b":receipt:", worker].concat(),
            (true, false) => [&fleet.settings.namespace[..], b"nchan:receipt:", worker].concat(),
        };
        let mut command = fleet.script(script, &first.key);
        command.arg(receipt).arg(first.number);
        command
            .arg(master.floor.get())
            .arg(fleet.settings.inline_limit);
        for run in batch.chunk_by(Publish::runs_with) {
            command.arg(run[0].key.as_bytes()).arg(run.len());
            command.arg(run[0].buffer_length).arg(run[0].timeout);
            for publish in run {
                let [body, content_type, event] = &publish.parts;
                command.arg(&**body).arg(&**content_type).arg(&**event);
                command.arg(publish.deflate);
            }
        }
        command
    }

    /// A run's reply is an error text, empty if none, then the info after its first message.
    fn read_run(
        &self,
        reply: &mut Reader,
        run: &[Publish],
        is_stored: bool,
        outcomes: &mut Vec<Outcome>,
    ) -> Option<()> {
        let mut outcome = match reply.bytes()? {
            [] => Ok(reply.info()?),
            error => Err(self.fleet.refusal(&String::from_utf8_lossy(error))),
        };
        for publish in run {
            outcomes.push(outcome);
            if is_stored && let Ok(info) = &mut outcome {
                info.messages = (info.messages + 1).min(publish.buffer_length.into());
                info.last_id = successor(info.last_id);
            }
        }
        Some(())
    }
}

fn successor(MessageId { time, tag }: MessageId) -> MessageId {
    match tag {
        ..LAST_TAG => MessageId { time, tag: tag + 1 },
        _ => MessageId {
            time: time.saturating_add(1),
            tag: 0,
        },
    }
}
