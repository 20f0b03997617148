//! The list of workers that a storage mode keeps in Redis. From it, a feed learns of losses that have
//! left no trace in its channel.

use std::rc::Rc;

use nchan_protocol::MessageId;

use super::channel_log::START;
use super::publishers::Publishers;
use super::registry::Registry;
use super::session::Session;
use crate::interface::Error;

#[derive(Clone)]
pub enum Workers {
    Distributed(Rc<Publishers>),
    Backup(Rc<Registry>),
    /// Without storage, every interruption is a gap.
    NoStore,
}

impl Workers {
    /// Waits until the slot's channels may be fetched. If that holds for one master only, gives it.
    pub async fn ready(&self, slot: u16) -> Result<Option<Rc<Session>>, Error> {
        match self {
            Self::Distributed(publishers) => publishers.settled(slot).await.map(Some),
            Self::Backup(registry) => registry.joined().await.map(|()| None),
            Self::NoStore => Ok(None),
        }
    }

    /// The highest id after which messages may be missing from a buffer that `master` has just given.
    pub fn suspect_on_load(&self, master: &Session) -> MessageId {
        match self {
            Self::Distributed(publishers) => publishers.last_suspect_id_on_load(master),
            Self::Backup(registry) => registry.last_suspect_id(master),
            Self::NoStore => START,
        }
    }

    /// The same for a channel that has changed masters, and so perhaps shards.
    pub fn suspect_after_move(&self) -> MessageId {
        match self {
            Self::Distributed(publishers) => publishers.last_suspect_id_anywhere(),
            Self::Backup(_) | Self::NoStore => START,
        }
    }

    /// The same for a channel that is being followed on `master`.
    pub fn suspect_while_following(&self, master: &Session) -> MessageId {
        match self {
            Self::Distributed(publishers) => publishers.last_suspect_id(master).unwrap_or(START),
            Self::Backup(_) | Self::NoStore => START,
        }
    }

    /// Something has been published to the worker's own topic.
    pub fn wake(&self) {
        if let Self::Distributed(publishers) = self {
            publishers.wake();
        }
    }

    /// To be called after the worker's last publish has been answered.
    pub async fn leave(&self, has_successors: bool) {
        match self {
            Self::Distributed(publishers) => publishers.leave(has_successors).await,
            Self::Backup(registry) => registry.leave().await,
            Self::NoStore => {}
        }
    }
}
