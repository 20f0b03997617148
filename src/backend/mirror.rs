//! The store as a backend feeds it.

use nchan_backend::{Channel, Error, Lease, Local as LocalStore, Publication};
use nchan_protocol::{ChannelInfo, Message, MessageId};
use nchan_store::{Claim, FeedState, Key, Refusal, Retention};

use super::local::{deflate, report};
use crate::delivery::{inquiry, worker};
use crate::monitor;
use crate::nginx::now;

fn full(refusal: Refusal) -> Error {
    report(&refusal);
    Error::Full
}

/// One backend's channels in the store.
pub struct Mirror {
    pub space: u32,
}

impl Mirror {
    fn key<'a>(&self, Channel { group, id }: Channel<'a>) -> Key<'a> {
        Key {
            space: self.space,
            group,
            id,
        }
    }
}

impl LocalStore for Mirror {
    fn append(
        &self,
        channel: Channel,
        id: Option<MessageId>,
        publication: &Publication,
    ) -> Result<ChannelInfo, Error> {
        let deflated = &deflate(publication.message.body, publication.deflate);
        let retention = Retention {
            messages: publication.buffer_length,
            seconds: publication.timeout,
        };
        let publication = nchan_store::Publication {
            id,
            urgent: true,
            accounting: publication.accounting,
            committed: true,
            ..nchan_store::Publication::new(
                Message {
                    deflated,
                    ..publication.message
                },
                retention,
            )
        };
        monitor::before_storing();
        worker()
            .publish(self.key(channel), &publication, now())
            .map_err(full)
    }

    fn check_room(&self, channel: Channel, message: &Message) -> Result<(), Error> {
        match worker().check_room(self.key(channel), message, false, now()) {
            // A feed takes its room from the subscribers that lag.
            Err(Refusal::Busy) => Ok(()),
            outcome => outcome.map_err(full),
        }
    }

    fn state(&self, channel: Channel) -> FeedState {
        worker().feed_state(self.key(channel), now())
    }

    fn expect(&self, channel: Channel, id: MessageId) -> u64 {
        worker().expect(self.key(channel), id).into()
    }

    fn lease(&self, channel: Channel) -> Result<Option<Box<dyn Lease>>, Error> {
        Ok(
            match worker().lease(self.key(channel), now()).map_err(full)? {
                Claim::Granted(lease) => Some(Box::new(Held(Some(lease)))),
                _ => None,
            },
        )
    }

    fn trim(&self, channel: Channel, length: u32) {
        worker().trim(self.key(channel), length, now());
    }

    fn delete(&self, channel: Channel) {
        worker().delete(self.key(channel), now());
    }

    fn reset(&self, channel: Channel) {
        worker().reset(self.key(channel), now());
    }

    fn inquire(&self, channel: Channel, number: u64) {
        inquiry::ask(self.key(channel), number).unwrap_or_else(|refusal| report(&refusal));
    }
}

/// Empty only while it is dropped.
struct Held(Option<nchan_store::Lease>);

impl Lease for Held {
    fn mark(&self, position: Option<MessageId>) {
        if let Some(lease) = &self.0 {
            worker().report(lease, position);
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            worker().release(lease, now());
        }
    }
}
