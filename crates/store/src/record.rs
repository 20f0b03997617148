//! Describing channels and limits as records, and handing each change out as one.

use std::io::{self, ErrorKind};
use std::rc::Rc;

use nchan_protocol::{Message, MessageId};
use nchan_storage::{Buffer, ChannelState, Limits, Name, Record, StoredMessage};

use crate::layout::{Channel, Entry, Group, unpack};
use crate::memory::Locked;
use crate::table::Named;
use crate::worker::Txn;
use crate::{Numbering, Refusal, Worker};

/// Gets each publish and DELETE of a channel whose ids the store gives, and each change of lasting limits.
pub trait Recorder {
    /// It is called under a lock of the store, just before the change is committed. So the calls of
    /// all workers for one channel come in the order of its changes, and it must not call the store.
    ///
    /// An error refuses a publish; `WouldBlock` does so with [`Refusal::Busy`]. Any other change is
    /// made all the same.
    fn record(&self, record: &Record<'_>) -> io::Result<()>;
}

impl Channel {
    /// A backend that gives the ids feeds every store, and most of the module's own channels mean
    /// nothing to other processes.
    pub(crate) fn is_recorded(&self) -> bool {
        self.has(Numbering::Store) && (!self.is(Self::INTERNAL) || self.is(Self::LASTING))
    }
}

impl Group {
    pub(crate) fn lasting_values(&self) -> [u64; 5] {
        std::array::from_fn(|index| match self.lasting_limits.get() >> index & 1 {
            0 => 0,
            _ => self.limits[index].get(),
        })
    }

    pub(crate) fn to_record<'a>(&self, groups: &'a Locked, stamp: u64) -> Record<'a> {
        Record::Limits(Limits {
            stamp,
            group: self.key(groups).group,
            values: self.lasting_values(),
        })
    }
}

/// How a message joins the one before it.
#[derive(Clone, Copy)]
pub(crate) struct Predecessor {
    pub id: MessageId,
    pub has_gap: bool,
}

impl Txn<'_> {
    #[inline]
    pub fn is_recording(&self, channel: &Channel) -> bool {
        self.worker.is_recording() && channel.is_recorded()
    }

    /// What the channel's next message will follow.
    pub fn end_of_log(&self, channel: &Channel) -> Predecessor {
        let last = self.follow(&channel.last);
        Predecessor {
            id: channel.last_id(),
            has_gap: channel.buffered.get() > 0
                && last.is_some_and(|last| channel.has_gap_after(last)),
        }
    }

    fn describe(&self, channel: &Channel) -> (Name<'_>, Buffer) {
        let key = channel.key(self);
        let name = Name {
            space: key.space,
            group: key.group,
            id: key.id,
        };
        let buffer = Buffer {
            first: self.follow(&channel.first_buffered).map(Entry::id),
            horizon: unpack(&channel.horizon),
        };
        (name, buffer)
    }

    pub fn message_record<'a>(
        &'a self,
        channel: &Channel,
        entry: &Entry,
        previous: Predecessor,
        message: Message<'a>,
    ) -> StoredMessage<'a> {
        let (name, buffer) = self.describe(channel);
        StoredMessage {
            stamp: entry.stamp.get(),
            channel: name,
            buffer,
            id: entry.id(),
            previous: previous.id,
            buffer_length: channel.buffer_length.get(),
            expires: entry.expires.get(),
            follows_gap: previous.has_gap,
            accounting: channel.group.is_set(),
            spooled: entry.is_spooled(),
            message,
        }
    }

    pub fn channel_record(&self, channel: &Channel, stamp: u64) -> Record<'_> {
        let (name, buffer) = self.describe(channel);
        Record::Channel(ChannelState {
            stamp,
            channel: name,
            buffer,
            last: channel.last_id(),
            ends_in_gap: self.end_of_log(channel).has_gap,
            accounting: channel.group.is_set(),
            deleted: !channel.is(Channel::EXISTS),
        })
    }
}

impl Worker {
    /// From now on, `recorder` gets the changes that this worker makes, after any added before it.
    pub fn add_recorder(&self, recorder: Rc<dyn Recorder>) {
        self.recorders.borrow_mut().push(recorder);
    }

    /// Runs `change` with one more recorder, which comes last and so gets nothing that another refuses.
    pub fn with_recorder<T>(&self, recorder: Rc<dyn Recorder>, change: impl FnOnce() -> T) -> T {
        self.add_recorder(recorder);
        let result = change();
        self.recorders.borrow_mut().pop();
        result
    }

    #[inline]
    pub(crate) fn is_recording(&self) -> bool {
        !self.recorders.borrow().is_empty()
    }

    pub(crate) fn record_publish(&self, message: StoredMessage<'_>) -> Result<(), Refusal> {
        let (record, recorders) = (Record::Message(message), self.recorders.borrow());
        let result = recorders.iter().try_for_each(|it| it.record(&record));
        result.map_err(|error| match error.kind() {
            ErrorKind::WouldBlock => Refusal::Busy,
            _ => Refusal::Unrecorded(error),
        })
    }

    /// For a change that frees room or sets a limit, which has to work when the disk is full.
    pub(crate) fn record_anyway(&self, record: &Record<'_>) {
        for recorder in self.recorders.borrow().iter() {
            let _ = recorder.record(record);
        }
    }
}
