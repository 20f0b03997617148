//! The channels that the listening worker feeds, each from its first request until it is idle.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use indexmap::IndexMap;

use super::clock::{StreamTime, message_id};
use super::commands::Change;
use super::context::Context;
use super::ipc::{ListenRequest, ReleasedChannel, ToWorker};
use crate::local::{Lease, Local};

pub struct Channels {
    context: Rc<Context>,
    /// By name.
    entries: IndexMap<String, Entry>,
    /// What the connection has yet to be told, in order.
    pub changes: VecDeque<Change>,
}

pub struct Entry {
    pub request: ListenRequest,
    /// The stream time of its last message, or else of the marker at which it began to be fed.
    pub position: StreamTime,
    lease: Box<dyn Lease>,
    state: State,
    /// When it will have been idle for long enough.
    expiry: Duration,
    /// The successor that has been told this channel's name.
    named_to: Option<u64>,
}

enum State {
    /// These workers wait for LISTEN to take effect.
    Requested(Vec<u64>),
    Ready,
    /// Idle. It is still fed, for whoever has just found it ready, but the next user has to ask.
    Closing,
}

impl Entry {
    pub fn is_fed(&self) -> bool {
        !matches!(self.state, State::Requested(_))
    }

    /// Lets subscribers join, and tells the store that nothing is missing after the position.
    pub fn open(&mut self) {
        self.lease.mark(Some(message_id(self.position)));
        self.state = State::Ready;
    }

    /// Closes its subscribers, and has a resume from up to the position told of a gap.
    pub fn make_gap(&mut self, local: &dyn Local) {
        local.record_gap(self.request.channel());
        // No message has an even id, so whoever got the last one elsewhere is told too.
        self.position = self.position.next_multiple_of(2);
        self.open();
    }
}

impl Channels {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            entries: IndexMap::new(),
            changes: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn get(&mut self, name: &str) -> Option<&mut Entry> {
        self.entries.get_mut(name)
    }

    /// Uses are reported, and subscribers seen, up to one check late.
    fn expiry(&self) -> Duration {
        let settings = &self.context.settings;
        self.context.host.now() + settings.idle_channel_timeout + settings.idle_check()
    }

    /// Listens to the channel, or goes on doing so, and tells `worker` when it does. A worker that
    /// is told nothing asks again.
    pub fn request(&mut self, request: ListenRequest, worker: Option<u64>, may_add: bool) {
        let (context, expiry) = (&self.context, self.expiry());
        let name = context.name(request.channel());
        let Some(entry) = self.entries.get_mut(&name) else {
            if may_add {
                self.add(name, request, worker);
            }
            return;
        };
        entry.expiry = expiry;
        if request.is_subscriber {
            entry.request = request;
        }
        if let State::Closing = entry.state {
            entry.open();
        }
        match (&mut entry.state, worker) {
            (_, None) => {}
            (State::Requested(workers), Some(worker)) if workers.contains(&worker) => {}
            (State::Requested(workers), Some(worker)) => workers.push(worker),
            (_, Some(worker)) => context.ipc.write(worker, &ToWorker::Listening(name)),
        }
    }

    fn add(&mut self, name: String, request: ListenRequest, worker: Option<u64>) {
        match (self.context.local.lease(request.channel()), worker) {
            (Ok(Some(lease)), _) => {
                let entry = Entry {
                    request,
                    position: 0,
                    lease,
                    state: State::Requested(worker.into_iter().collect()),
                    expiry: self.expiry(),
                    named_to: None,
                };
                self.context.start_afresh(entry.request.channel());
                self.changes.push_back(Change::Listen(name.clone()));
                self.entries.insert(name, entry);
            }
            (Err(_), Some(worker)) => self.context.ipc.write(worker, &ToWorker::Full(name)),
            // A dead worker's lease has yet to be released.
            _ => {}
        }
    }

    /// Feeds a channel from this marker on, which came with its LISTEN.
    pub fn start(&mut self, name: String, time: StreamTime) {
        let (context, entry) = (&self.context, self.entries.get_mut(&name));
        if let Some(entry) = entry
            && let State::Requested(workers) = &mut entry.state
        {
            let (workers, channel) = (std::mem::take(workers), entry.request.channel());
            // A subscriber may have joined since, having found the channel ready under an earlier
            // listener.
            if context.local.state(channel).info.subscribers > 0 {
                context.start_afresh(channel);
            }
            entry.position = time;
            entry.open();
            self.tell(workers, &ToWorker::Listening(name));
        }
    }

    /// The database has refused LISTEN for the sake of this name.
    pub fn refuse(&mut self, name: String) {
        let state = self.entries.swap_remove(&name).map(|entry| entry.state);
        if let Some(State::Requested(workers)) = state {
            self.tell(workers, &ToWorker::Unnameable(name));
        }
    }

    fn tell(&self, workers: Vec<u64>, news: &ToWorker) {
        for worker in workers {
            self.context.ipc.write(worker, news);
        }
    }

    /// Closes a channel's subscribers, and feeds it again from the next marker on.
    pub fn restart(&mut self, name: &str) {
        if let Some(entry) = self.entries.get_mut(name) {
            entry.lease.mark(None);
            entry.state = State::Requested(Vec::new());
            self.context.local.reset(entry.request.channel());
            self.changes.push_back(Change::Listen(name.into()));
        }
    }

    /// Restarts the channel at this index if it is fed, and gives its name and position.
    pub fn suspend(&mut self, index: usize) -> Option<(String, StreamTime)> {
        let (name, entry) = (self.entries.get_index(index)).filter(|(_, it)| it.is_fed())?;
        let (name, channel, position) = (name.clone(), entry.request.channel(), entry.position);
        self.context.report_gap(
            channel,
            "another server was late to pass on its idempotency keys",
        );
        self.restart(&name);
        Some((name, position))
    }

    /// Ends the channel at this index in two steps if it is idle. The last channel takes its index.
    pub fn check_idle(&mut self, index: usize) {
        let (context, expiry) = (&self.context, self.expiry());
        let Some((_, entry)) = self.entries.get_index_mut(index) else {
            return;
        };
        let info = context.local.state(entry.request.channel()).info;
        // A long-poll may have come and gone since the last check.
        let since_seen = context.host.unix_time().saturating_sub(info.last_seen);
        entry.expiry = match info.subscribers {
            0 => entry
                .expiry
                .max(expiry.saturating_sub(Duration::from_secs(since_seen.into()))),
            _ => expiry,
        };
        match (&entry.state, context.host.now() >= entry.expiry) {
            (State::Ready, true) => {
                entry.lease.mark(None);
                entry.state = State::Closing;
            }
            (State::Closing, true) => {
                context.local.reset(entry.request.channel());
                let removed = self.entries.swap_remove_index(index);
                self.changes
                    .extend(removed.map(|(name, _)| Change::Unlisten(name)));
            }
            (State::Closing, false) => entry.open(),
            _ => {}
        }
    }

    /// Up to `most` names that this successor has not been given yet.
    pub fn names_for(&mut self, successor: u64, most: usize) -> Vec<String> {
        let entries = self.entries.iter_mut();
        let unnamed = entries.filter(|(_, entry)| entry.named_to != Some(successor));
        let give = |(name, entry): (&String, &mut Entry)| {
            entry.named_to = Some(successor);
            name.clone()
        };
        unnamed.take(most).map(give).collect()
    }

    /// Ends one channel's lease, and leaves its buffer and subscribers to a successor.
    pub fn release_one(&mut self) -> Option<ReleasedChannel> {
        let (_, entry) = self.entries.pop()?;
        Some(ReleasedChannel {
            position: entry.is_fed().then_some(entry.position),
            time_left: entry.expiry.saturating_sub(self.context.host.now()),
            request: entry.request,
        })
    }

    /// Goes on with a channel that the listener before has fed up to the marker at `time`.
    /// Returns `false` if there is no room for that.
    pub fn adopt(&mut self, name: String, released: ReleasedChannel, time: StreamTime) -> bool {
        let context = &self.context;
        let Ok(Some(lease)) = context.local.lease(released.request.channel()) else {
            return false;
        };
        if released.position.is_none() {
            context.start_afresh(released.request.channel());
        }
        let mut entry = Entry {
            request: released.request,
            position: released.position.unwrap_or(time),
            lease,
            state: State::Ready,
            expiry: context.host.now() + released.time_left,
            named_to: None,
        };
        entry.open();
        self.entries.insert(name, entry);
        true
    }

    /// Empties one channel and closes its subscribers. Returns `false` if there is none left.
    pub fn abandon_one(&mut self) -> bool {
        let Some((_, entry)) = self.entries.pop() else {
            return false;
        };
        entry.lease.mark(None);
        self.context.local.reset(entry.request.channel());
        true
    }
}
