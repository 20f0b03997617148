//! A subscriber's cursors, for as long as it has them.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use nchan_backend::Following;
use nchan_hub::{Hub, Messages, Progress, ReaderId};
use nchan_protocol::Position;
use nchan_store::{Admission, End, Gauge, Key, ReadLimit, Refusal, Start};

use super::{sweep, with_hub, worker};
use crate::nginx::log::{Level, Throttle};
use crate::nginx::{Local, now};

pub enum Notice {
    /// It has something to read, was woken, or is blocked and has lost its place.
    Turn,
    /// The worker is exiting: deliver what is due, and have the client resume elsewhere.
    Dismiss,
    /// The worker will wait no longer.
    Abort,
    /// Describe yourself, in the channel of the inquiry with this number.
    Inquiry(u64),
}

pub trait Subscriber {
    fn notify(self: Rc<Self>, notice: Notice);
}

/// What the hub keeps for each reader.
#[derive(Default)]
pub(super) struct Owner {
    pub subscriber: Option<Rc<dyn Subscriber>>,
    following: Option<Box<Followed>>,
    /// The module's own, which a shutdown does not wait for.
    pub is_internal: bool,
}

/// By slot, what counts the subscriber with a backend.
#[derive(Default)]
struct Followed(Vec<Following>);

/// Once it is closed or dropped, its methods do nothing.
pub struct Subscription {
    reader: Cell<Option<ReaderId>>,
    channels: Cell<u8>,
}

static UNREADABLE: Local<Throttle> = Local::new(Throttle::new());

impl Subscription {
    /// It has no channels yet, and gets no notices.
    pub fn open() -> Self {
        Self::owned_by(Owner::default())
    }

    pub(super) fn internal() -> Self {
        Self::owned_by(Owner {
            is_internal: true,
            ..Owner::default()
        })
    }

    fn owned_by(owner: Owner) -> Self {
        Self {
            reader: Cell::new(Some(with_hub(|hub| hub.open(owner)))),
            channels: Cell::new(0),
        }
    }

    #[inline]
    fn with_reader<T>(&self, work: impl FnOnce(&mut Hub<Owner>, ReaderId) -> T) -> Option<T> {
        self.reader
            .get()
            .map(|reader| with_hub(|hub| work(hub, reader)))
    }

    /// Like `with_reader`, for what may give the sweep work.
    #[inline]
    fn change<T>(&self, work: impl FnOnce(&mut Hub<Owner>, ReaderId) -> T) -> Option<T> {
        self.with_reader(|hub, reader| {
            let result = work(hub, reader);
            if hub.has_work() {
                sweep::schedule();
            }
            result
        })
    }

    /// The subscriber is kept until this is closed.
    pub fn report_to(&self, subscriber: Rc<dyn Subscriber>) {
        self.with_reader(|hub, reader| hub.owner_mut(reader).subscriber = Some(subscriber));
    }

    /// Adds a channel, in the next slot. There is room for 255.
    pub fn join(
        &self,
        key: Key<'_>,
        start: Start,
        terms: &Admission,
        following: Option<Following>,
    ) -> Result<(), Refusal> {
        let joined = self.change(|hub, reader| hub.join(reader, key, start, terms, now()));
        joined.ok_or(Refusal::NoSuchChannel)??;
        self.with_reader(|hub, reader| {
            let owner = hub.owner_mut(reader);
            if let Some(following) = following {
                owner.following.get_or_insert_default().0.push(following);
            }
            if self.channels.replace(self.channels.get() + 1) == 0 && !owner.is_internal {
                worker().adjust(Gauge::Subscribers, 1);
            }
        });
        Ok(())
    }

    /// Gives up a channel. The later ones each move down a slot.
    pub fn leave(&self, slot: usize) {
        let following = self.change(|hub, reader| {
            hub.leave(reader, slot, now());
            let owner = hub.owner_mut(reader);
            if self.channels.replace(self.channels.get() - 1) == 1 && !owner.is_internal {
                worker().adjust(Gauge::Subscribers, -1);
            }
            owner
                .following
                .as_mut()
                .map(|followed| followed.0.remove(slot))
        });
        // A backend may use the hub as it lets go.
        drop(following);
    }

    /// It still gets the notices of a shutdown.
    pub fn leave_all(&self) {
        (0..self.channels.get())
            .rev()
            .for_each(|slot| self.leave(slot.into()));
    }

    pub fn close(&self) {
        self.leave_all();
        let owner = self.with_reader(|hub, reader| hub.close(reader, now()));
        self.reader.set(None);
        drop(owner);
    }

    /// Passes what the subscriber lacks to `emit`, which must not use any subscription.
    #[inline]
    pub fn read(
        &self,
        limit: ReadLimit,
        emit: impl FnMut(usize, &Messages, Range<usize>),
    ) -> Progress {
        let progress = self.change(|hub, reader| hub.read(reader, limit, now(), emit));
        progress
            .unwrap_or(Ok(Progress::CaughtUp))
            .unwrap_or_else(|error| {
                UNREADABLE.log(
                    Level::Error,
                    format_args!("cannot read a message's file: {error}"),
                );
                Progress::Ended {
                    slot: 0,
                    end: End::Lost,
                }
            })
    }

    /// Asks for a turn.
    pub fn wake(&self) {
        self.change(Hub::wake);
    }

    #[inline]
    pub fn set_blocked(&self, is_blocked: bool) {
        self.change(|hub, reader| hub.set_blocked(reader, is_blocked));
    }

    pub fn has_lost_its_place(&self) -> bool {
        self.with_reader(|hub, reader| hub.has_lost_its_place(reader))
            .unwrap_or(false)
    }

    /// An id from which a subscriber that has had nothing yet can resume without loss.
    pub fn starting_position(&self) -> Option<Position> {
        self.with_reader(|hub, reader| hub.starting_position(reader))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.close();
    }
}
