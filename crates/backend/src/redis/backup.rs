//! Publishing in backup mode: into the local store, with a copy to Redis that nobody waits for.

use std::cell::RefCell;
use std::collections::HashMap;
use std::future::ready;
use std::rc::Rc;

use nchan_protocol::{ChannelInfo, Labels, Message, MessageId};
use nchan_store::FeedState;
use tokio::sync::oneshot;

use super::channels::Channels;
use super::key::{Key, RemoteChannel};
use super::outbox::{Outbox, Outcome, Place};
use super::registry::Registry;
use crate::interface::{Channel, Error, Publication, Reply};

/// Publishes that may wait for one channel's buffer to load.
const MAX_WAITING: usize = 4096;

/// Makes the publish, or passes on why the channel could not be loaded.
type Deferred = Box<dyn FnOnce(&Backup, &RemoteChannel, Result<(), Error>)>;

pub struct Backup {
    channels: Rc<Channels>,
    outbox: Rc<Outbox>,
    registry: Option<Rc<Registry>>,
    /// A channel's first publishes wait here, in order, until its buffer is loaded and this worker
    /// is in the registry.
    waiting: RefCell<HashMap<Key, Vec<Deferred>>>,
}

impl Backup {
    pub fn new(
        channels: Rc<Channels>,
        outbox: Rc<Outbox>,
        registry: Option<Rc<Registry>>,
    ) -> Rc<Self> {
        let waiting = RefCell::default();
        Rc::new(Self {
            channels,
            outbox,
            registry,
            waiting,
        })
    }

    pub fn publish(
        self: &Rc<Self>,
        channel: Channel,
        key: Key,
        publication: &Publication,
    ) -> Reply<ChannelInfo> {
        let state = self.channels.local.state(channel);
        let is_loaded = state.position.is_some() || (!state.leased && state.info.messages > 0);
        let mut waiting = self.waiting.borrow_mut();
        match waiting.get(&key) {
            None if is_loaded && self.registry.as_ref().is_none_or(|it| it.has_tried()) => {
                return Box::pin(ready(self.append(channel, key, publication, &state)));
            }
            Some(queue) if queue.len() >= MAX_WAITING => {
                return Box::pin(ready(Err(Error::Unavailable)));
            }
            _ => {}
        }
        let queue = waiting.entry(key).or_insert_with_key(|key| {
            let load = self
                .clone()
                .load(RemoteChannel::new(channel, key.clone()), is_loaded);
            self.channels.pool.context.host.spawn(Box::pin(load));
            Vec::new()
        });
        let (message, retention) = (publication.message, publication.retention());
        let labels = message.labels.as_bytes();
        let parts = [message.body, message.content_type, message.event, labels].map(<[u8]>::to_vec);
        let keeps_longer = publication.keeps_longer;
        let (sender, outcome) = oneshot::channel();
        queue.push(Box::new(move |backup, channel, loaded| {
            let [body, content_type, event, labels] = &parts;
            let message = Message {
                body,
                content_type,
                event,
                labels: Labels::new(labels),
                deflated: &[],
            };
            let publication = Publication {
                keeps_longer,
                ..Publication::new(message, retention)
            };
            let before = backup.channels.local.state(channel.name());
            let append =
                |()| backup.append(channel.name(), channel.key.clone(), &publication, &before);
            sender.send(loaded.and_then(append)).ok();
        }));
        Box::pin(async { outcome.await.unwrap_or(Err(Error::Unavailable)) })
    }

    async fn load(self: Rc<Self>, channel: Rc<RemoteChannel>, is_loaded: bool) {
        let loaded = match is_loaded {
            true => Ok(()),
            false => self.channels.catch_up(&channel, None).await,
        };
        if let Some(registry) = &self.registry {
            registry.first_try().await;
        }
        let queue = self.waiting.borrow_mut().remove(&channel.key);
        for publish in queue.unwrap_or_default() {
            publish(&self, &channel, loaded);
        }
    }

    /// `before` is the channel's state, as it was a moment ago.
    fn append(
        &self,
        channel: Channel,
        key: Key,
        publication: &Publication,
        before: &FeedState,
    ) -> Outcome {
        let info = self.channels.local.publish(channel, publication)?;
        let previous = before.info.last_id;
        let place = Place {
            id: info.last_id,
            previous,
            follows_gap: before.gap_until.is_some()
                && !before.is_past_gap
                && previous != MessageId::default(),
            keys: self.channels.local.state(channel).keys,
        };
        self.outbox.submit_copy(key, publication, place);
        Ok(info)
    }
}
