//! Copying a message into the logs of the wildcards above its channel, once the channel has taken it.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};

use nchan_backend::{Backend, Channel, Error, Reply};
use nchan_connection::Budget;
use nchan_protocol::{ChannelInfo, Label, Labels, LabelsBuf, Message, MessageId};
use nchan_store::{Counter, Key, Publication, Refusal, Retention};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::backend::{health::timed, key_of, report, retention_options, store_patiently};
use super::budget::ask_for_each;
use crate::config::Location;
use crate::config::channel::Wildcards;
use crate::nginx::executor::{Slice, spawn};
use crate::nginx::exit::Unfinished;
use crate::nginx::{Local, now};
use crate::worker::{change, worker};

/// How one publisher's messages are copied.
#[derive(Clone, Copy)]
pub struct Copier {
    location: &'static Location,
    wildcards: Wildcards,
    retention: Retention,
    /// Without a length of its own, a log that many publishers share keeps the longest of theirs.
    keeps_longer: bool,
}

impl Copier {
    /// `None` where there are no wildcards.
    #[inline]
    pub fn new(location: &'static Location, own: Retention) -> Option<Self> {
        location.channel.wildcards.map(|wildcards| Self {
            location,
            wildcards,
            retention: Retention {
                messages: wildcards.buffer_length.unwrap_or(own.messages),
                ..own
            },
            keeps_longer: wildcards.buffer_length.is_none(),
        })
    }

    pub fn count(self, channel: Channel<'_>) -> usize {
        self.wildcards.separator.levels(channel.id)
    }

    /// The log and the labels of each copy of the message that has this id in its own channel.
    ///
    /// If it has an idempotency key, so do they. A retry then makes just the copies that the first
    /// attempt did not get to.
    fn copies(
        self,
        channel: &[u8],
        labels: Labels<'_>,
        id: MessageId,
    ) -> impl Iterator<Item = (Vec<u8>, LabelsBuf)> {
        let key = labels.key().map(|key| key.for_copy(channel, id));
        let above = self.wildcards.separator.above(channel);
        above.map(move |(log, rest)| {
            let mut labels = LabelsBuf::from(labels);
            labels.set(Label::Channel, rest);
            if let Some(key) = key {
                labels.set_key(key);
            }
            (log, labels)
        })
    }

    /// Without a backend. The copies are made even if the future is dropped once it has begun.
    pub async fn store(
        self,
        channel: Channel<'_>,
        original: &Publication<'_>,
        id: MessageId,
    ) -> Result<(), Refusal> {
        let mut slice = (original.message.body.len() > 16 << 10).then(Slice::start);
        let mut pending = Pending {
            location: self.location,
            group: channel.group,
            publication: Publication {
                retention: self.retention,
                keeps_longer: self.keeps_longer,
                ..*original
            },
            copies: (self.copies(channel.id, original.message.labels, id)).collect(),
        };
        while let Some((key, copy)) = pending.next() {
            let stored = store_patiently(key, &copy).await;
            if let Err(Refusal::Busy) = stored {
                return pending.force();
            }
            pending.advance(stored)?;
            if let Some(slice) = &mut slice {
                slice.pace().await;
            }
        }
        Ok(())
    }

    /// Sends the copies as soon as the backend has given `reply`, even if the publisher has gone by
    /// then. Resolves to that reply once they are accepted too.
    pub fn send_after(
        self,
        reply: Reply<ChannelInfo>,
        backend: &'static dyn Backend,
        channel: Channel<'_>,
        message: &Message<'_>,
    ) -> Reply<ChannelInfo> {
        let labels = message.labels.as_bytes();
        let names = [channel.group, channel.id].map(<[u8]>::to_vec);
        let parts = [message.body, message.content_type, message.event, labels].map(<[u8]>::to_vec);
        let (unfinished, (sender, outcome)) = (Unfinished::new(), oneshot::channel());
        let mut place = PlaceInQueue::next((backend.space(), names.clone()));
        let task = async move {
            let (_unfinished, mut outcome) = (unfinished, reply.await);
            place.wait().await;
            if let Ok(info) | Err(Error::Repeated(info)) = outcome {
                let ([group, id], [body, content_type, event, labels]) = (&names, &parts);
                let message = Message {
                    body,
                    content_type,
                    event,
                    labels: Labels::new(labels),
                    deflated: &[],
                };
                let sent = self.send(backend, Channel { group, id }, message, info.last_id);
                drop(place);
                outcome = sent.await.and(outcome);
            }
            sender.send(outcome).ok();
        };
        spawn(task).detach();
        Box::pin(async { outcome.await.unwrap_or(Err(Error::Unavailable)) })
    }

    /// Submits the copies before it returns.
    fn send(
        self,
        backend: &dyn Backend,
        channel: Channel<'_>,
        message: Message<'_>,
        id: MessageId,
    ) -> impl Future<Output = Result<(), Error>> {
        let options = retention_options(self.location, self.retention);
        let send = |(log, mut labels): (Vec<u8>, LabelsBuf)| {
            if let Some(key) = message.labels.key() {
                labels.set(Label::OriginalKey, &key.0);
            }
            let labels = labels.as_labels();
            let copy = nchan_backend::Publication {
                keeps_longer: self.keeps_longer,
                ..nchan_backend::Publication::new(Message { labels, ..message }, options)
            };
            let channel = Channel {
                id: &log,
                ..channel
            };
            timed(self.location, backend.publish(channel, &copy))
        };
        let replies: Vec<_> = self
            .copies(channel.id, message.labels, id)
            .map(send)
            .collect();
        async move {
            for reply in replies {
                match reply.await {
                    Ok(_) => worker().count(Counter::WildcardCopies, 1),
                    Err(Error::Repeated(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            Ok(())
        }
    }
}

/// Tells the wildcards above these channels that they have been deleted. Where that fails, a key that is
/// used again soon only brings the wildcard's subscribers a gap notice that they do not need.
pub async fn void_keys(
    location: &Location,
    backend: &dyn Backend,
    budget: Option<&Budget>,
    deleted: impl Iterator<Item = Channel<'_>>,
) {
    let Some(Wildcards { separator, .. }) = *location.channel.wildcards else {
        return;
    };
    let logs = deleted.flat_map(|it| separator.above(it.id).map(move |log| (it.group, log)));
    let void = |(group, (id, source)): (_, (Vec<u8>, _))| {
        backend.void_copied_keys(Channel { group, id: &id }, source)
    };
    ask_for_each(budget, logs, void).await.ok();
}

/// A backend's space, and a channel's group and id.
type Origin = (u32, [Vec<u8>; 2]);

/// For each channel with copies yet to be sent: closes when the last of its places ends.
static LAST_PLACES: Local<RefCell<BTreeMap<Origin, oneshot::Receiver<()>>>> =
    Local::new(RefCell::new(BTreeMap::new()));

/// Has a channel's copies sent in the order of publishing, since the tasks that await the backend's
/// answers can run in any order. It ends when it is dropped.
struct PlaceInQueue {
    origin: Origin,
    previous: Option<oneshot::Receiver<()>>,
    own: Option<oneshot::Sender<()>>,
}

impl PlaceInQueue {
    fn next(origin: Origin) -> Self {
        let (own, ended) = oneshot::channel();
        Self {
            previous: LAST_PLACES.borrow_mut().insert(origin.clone(), ended),
            own: Some(own),
            origin,
        }
    }

    async fn wait(&mut self) {
        if let Some(previous) = self.previous.take() {
            previous.await.ok();
        }
    }
}

impl Drop for PlaceInQueue {
    fn drop(&mut self) {
        self.own.take();
        let mut places = LAST_PLACES.borrow_mut();
        if places
            .get_mut(&self.origin)
            .is_some_and(|last| last.try_recv() == Err(TryRecvError::Closed))
        {
            places.remove(&self.origin);
        }
    }
}

/// The copies that the store has yet to get.
struct Pending<'a> {
    location: &'static Location,
    group: &'a [u8],
    publication: Publication<'a>,
    copies: VecDeque<(Vec<u8>, LabelsBuf)>,
}

impl Pending<'_> {
    fn next(&self) -> Option<(Key<'_>, Publication<'_>)> {
        let (id, labels) = self.copies.front()?;
        let (group, mut copy) = (self.group, self.publication);
        copy.message.labels = labels.as_labels();
        Some((key_of(self.location, Channel { group, id }), copy))
    }

    /// Takes the store's answer to the next copy. After a refusal there are no more.
    fn advance(&mut self, stored: Result<ChannelInfo, Refusal>) -> Result<(), Refusal> {
        match stored {
            Ok(_) => worker().count(Counter::WildcardCopies, 1),
            Err(Refusal::Repeated(_)) => {}
            Err(refusal) => {
                self.copies.clear();
                return Err(refusal);
            }
        }
        self.copies.pop_front();
        Ok(())
    }

    /// Stores the rest without waiting for delivery. The channel has the message, so its wildcards
    /// must not skip it: the subscribers of a worker that lags are closed instead, and resume.
    fn force(&mut self) -> Result<(), Refusal> {
        self.publication.urgent = true;
        while let Some((key, copy)) = self.next() {
            let stored = change(|worker| worker.publish(key, &copy, now()));
            self.advance(stored)?;
        }
        Ok(())
    }
}

/// nginx can end the publisher's request while a copy waits.
impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Err(refusal) = self.force() {
            report(&refusal);
        }
    }
}
