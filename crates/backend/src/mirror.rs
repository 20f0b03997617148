//! [`Local`] on the shared-memory store: the same code in nginx and in the simulation.

use std::ops::Deref;

use nchan_protocol::history::Query;
use nchan_protocol::{ChannelInfo, IdempotencyKey, Message, MessageId};
use nchan_store::{
    Claim, FeedOrder, FeedState, Key, KeySource, Numbering, Refusal, Retention, Worker,
};

use crate::interface::{Channel, Error, Publication};
use crate::local::{KeyVisitor, Lease, Local};

/// A worker's handle on the store, with the parts of a publish that the store leaves to its caller.
pub trait StoreAccess: Clone + 'static {
    fn worker(&self) -> impl Deref<Target = Worker>;

    /// Whether a hand-over is under way, so that there is another store.
    fn has_others(&self) -> bool;

    /// Runs a change so that it holds for those stores too.
    fn change<T>(&self, change: impl FnOnce(&Worker) -> T) -> T;

    /// See [`Local::has_successors`].
    fn has_successors(&self) -> bool;

    /// The Unix second that the store is to go by.
    fn now(&self) -> u32;

    /// The body as WebSocket subscribers get it compressed; empty unless that is `wanted`.
    fn deflate(&self, body: &[u8], wanted: bool) -> Vec<u8>;

    /// Called just before a message is stored, so that its delivery can be timed.
    fn before_storing(&self);

    /// Logs why the store refused something.
    fn report(&self, refusal: &Refusal);

    /// See [`Local::inquire`].
    fn inquire(&self, key: Key<'_>, inquiry: u64);
}

/// One backend's channels in the store.
pub struct Mirror<S> {
    pub store: S,
    /// See [`crate::Backend::space`].
    pub space: u32,
}

impl<S: StoreAccess> Mirror<S> {
    fn key<'a>(&self, Channel { group, id }: Channel<'a>) -> Key<'a> {
        let space = self.space;
        Key { space, group, id }
    }

    fn refuse(&self, refusal: Refusal) -> Error {
        self.store.report(&refusal);
        match refusal {
            Refusal::Repeated(answer) => Error::Repeated(answer),
            Refusal::TooManyKeys => Error::TooManyKeys,
            Refusal::Ended => Error::Ended,
            _ => Error::Full,
        }
    }

    fn store_message(
        &self,
        channel: Channel,
        id: Option<MessageId>,
        publication: &Publication,
        unconditional: bool,
    ) -> Result<ChannelInfo, Error> {
        let deflated = &self
            .store
            .deflate(publication.message.body, publication.deflate);
        let retention = Retention {
            messages: publication.buffer_length,
            seconds: publication.timeout,
        };
        let publication = nchan_store::Publication {
            id,
            keeps_longer: publication.keeps_longer,
            urgent: true,
            accounting: publication.accounting,
            committed: true,
            unconditional,
            ..nchan_store::Publication::new(
                Message {
                    deflated,
                    ..publication.message
                },
                retention,
            )
        };
        self.store.before_storing();
        let (key, now) = (self.key(channel), self.store.now());
        let publish = |worker: &Worker| worker.publish(key, &publication, now);
        let stored = match unconditional {
            true => publish(&self.store.worker()),
            false => self.store.change(publish),
        };
        stored.map_err(|refusal| self.refuse(refusal))
    }
}

impl<S: StoreAccess> Local for Mirror<S> {
    fn append(
        &self,
        channel: Channel,
        id: Option<MessageId>,
        publication: &Publication,
    ) -> Result<ChannelInfo, Error> {
        self.store_message(channel, id, publication, true)
    }

    fn publish(&self, channel: Channel, publication: &Publication) -> Result<ChannelInfo, Error> {
        self.store_message(channel, None, publication, false)
    }

    fn share(&self, channel: Channel) {
        if self.store.has_others() {
            let (key, now) = (self.key(channel), self.store.now());
            self.store.change(|worker| worker.record_channel(key, now));
        }
    }

    fn check_key(&self, channel: Channel, key: IdempotencyKey) -> Result<(), Error> {
        let (worker, now) = (self.store.worker(), self.store.now());
        let checked = worker.check_key(self.key(channel), key, now);
        match checked.and_then(|()| worker.check_room_for_key(now)) {
            // As in `check_room`.
            Err(Refusal::Busy) => Ok(()),
            outcome => outcome.map_err(|refusal| self.refuse(refusal)),
        }
    }

    fn find_key(&self, channel: Channel, key: IdempotencyKey) -> Option<ChannelInfo> {
        let (worker, now) = (self.store.worker(), self.store.now());
        match worker.check_key(self.key(channel), key, now) {
            Err(Refusal::Repeated(answer)) => Some(answer),
            _ => None,
        }
    }

    fn remember_key(
        &self,
        channel: Channel,
        seen: (IdempotencyKey, ChannelInfo),
        expires: u32,
        source: KeySource,
    ) -> bool {
        let (worker, now) = (self.store.worker(), self.store.now());
        let outcome = worker.remember_key(self.key(channel), seen, expires, source, now);
        outcome.inspect_err(|it| self.store.report(it)).is_ok()
    }

    fn forget_keys(&self, channel: Channel) {
        let (worker, now) = (self.store.worker(), self.store.now());
        worker.forget_keys(self.key(channel), now);
    }

    fn scan_keys(&self, cursor: usize, visit: &mut KeyVisitor) -> Option<usize> {
        let (worker, now) = (self.store.worker(), self.store.now());
        worker.scan_keys(cursor, now, |Key { space, group, id }, seen, expires| {
            if space == self.space {
                visit(Channel { group, id }, seen, expires);
            }
        })
    }

    fn set_ended(&self, channel: Channel, has_ended: bool) {
        let (worker, now) = (self.store.worker(), self.store.now());
        worker.set_ended(self.key(channel), has_ended, now);
    }

    fn check_room(&self, channel: Channel, message: &Message) -> Result<(), Error> {
        match self
            .store
            .worker()
            .check_room(self.key(channel), message, false, self.store.now())
        {
            // A feed cannot wait for delivery, so subscribers that lag are closed to make room.
            Err(Refusal::Busy) => Ok(()),
            outcome => outcome.map_err(|refusal| self.refuse(refusal)),
        }
    }

    fn state(&self, channel: Channel) -> FeedState {
        self.store
            .worker()
            .feed_state(self.key(channel), self.store.now())
    }

    fn read(&self, channel: Channel, visit: &mut dyn FnMut(MessageId, &[u8])) {
        let all = Query {
            before: None,
            messages: usize::MAX,
            bytes: usize::MAX,
        };
        let (key, now) = (self.key(channel), self.store.now());
        let visit = |id, message: &Message| visit(id, message.body);
        // Only a message in a file can fail, and a backend appends none.
        self.store.worker().history(key, all, now, visit).ok();
    }

    fn has_successors(&self) -> bool {
        self.store.has_successors()
    }

    fn second(&self) -> u32 {
        self.store.worker().store().second(self.store.now())
    }

    fn expect(&self, channel: Channel, id: MessageId) -> u64 {
        self.store.worker().expect(self.key(channel), id).into()
    }

    fn lease(&self, channel: Channel) -> Result<Option<Box<dyn Lease>>, Error> {
        Ok(
            match self
                .store
                .worker()
                .lease(self.key(channel), self.store.now())
                .map_err(|refusal| self.refuse(refusal))?
            {
                Claim::Granted(lease) => Some(Box::new(StoreLease {
                    store: self.store.clone(),
                    lease: Some(lease),
                })),
                _ => None,
            },
        )
    }

    fn trim(&self, channel: Channel, length: u32) {
        self.store
            .worker()
            .trim(self.key(channel), length, self.store.now());
    }

    fn delete(&self, channel: Channel) {
        let delete = |worker: &Worker| worker.delete(self.key(channel), self.store.now());
        // Elsewhere each store has a feed of its own, which hears of the delete.
        match Numbering::Store.applies_to(self.space) {
            true => self.store.change(delete),
            false => delete(&self.store.worker()),
        };
    }

    fn record_gap(&self, channel: Channel) {
        self.store
            .worker()
            .record_gap(self.key(channel), self.store.now());
    }

    fn reset(&self, channel: Channel) {
        self.store
            .worker()
            .reset(self.key(channel), self.store.now());
    }

    fn inquire(&self, channel: Channel, number: u64) {
        self.store.inquire(self.key(channel), number);
    }
}

struct StoreLease<S: StoreAccess> {
    store: S,
    /// `None` only while it is being dropped.
    lease: Option<nchan_store::Lease>,
}

impl<S: StoreAccess> Lease for StoreLease<S> {
    fn follows(&self, previous: MessageId) {
        if let Some(lease) = &self.lease {
            self.store.worker().follows(lease, previous);
        }
    }

    fn set_clock(&self, second: u32) {
        if let Some(lease) = &self.lease {
            self.store
                .worker()
                .set_clock(lease, second, self.store.now());
        }
    }

    fn set_order(&self, order: FeedOrder) {
        if let Some(lease) = &self.lease {
            self.store.worker().set_order(lease, order);
        }
    }

    fn mark(&self, position: Option<MessageId>) {
        if let Some(lease) = &self.lease {
            self.store.worker().report(lease, position);
        }
    }
}

impl<S: StoreAccess> Drop for StoreLease<S> {
    fn drop(&mut self) {
        if let Some(lease) = self.lease.take() {
            self.store.worker().release(lease, self.store.now());
        }
    }
}
