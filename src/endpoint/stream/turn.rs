//! What a stream is sent: its greeting, its messages and its end.

use std::rc::Rc;

use nchan_hub::{Batch, Framing, Progress};
use nchan_protocol::transport::{EVENTSOURCE_GREETING, Ending, eventsource_id};
use nchan_store::{Departure, End, ReadLimit};

use super::{Phase, Stream};
use crate::delivery::with_batch;
use crate::endpoint::subscriber::Transport;
use crate::nginx::client;
use crate::nginx::log::Level;

/// The most that one write carries.
pub(super) const TURN: ReadLimit = ReadLimit {
    messages: usize::MAX,
    bytes: 256 << 10,
};

impl Stream {
    /// Only the sweep calls this.
    pub(super) fn take_turn(self: &Rc<Self>) {
        if self.is_timer_due.take() {
            self.keep_time();
        }
        if !self.is_open() {
            return;
        }
        with_batch(|batch| {
            let is_first = self.phase.replace(Phase::Open) == Phase::New;
            if is_first {
                client::release(self, batch.buffer());
                self.greet(batch.buffer());
            } else if self.client.is_blocked() {
                return self.stay_blocked();
            }
            match self.gather(batch) {
                Progress::Ended {
                    end: End::Deleted, ..
                } => return self.end(Ending::Deleted, batch),
                Progress::Ended { end: End::Lost, .. } => return self.end(Ending::Restart, batch),
                Progress::CaughtUp if self.is_dismissed.get() && !self.owes_answers() => {
                    return self.end(Ending::Restart, batch);
                }
                Progress::CaughtUp => {}
                Progress::Behind => self.subscription.wake(),
            }
            // A held request's head waits in nginx for the first write, even an empty one.
            if is_first || !batch.is_empty() {
                client::send_soon(self, batch);
            }
        });
    }

    fn stay_blocked(self: &Rc<Self>) {
        if self.subscription.has_lost_its_place() {
            self.client.log(
                Level::Info,
                format_args!("closing a subscriber that has fallen too far behind"),
            );
            self.subscription.depart(Departure::Slow);
            client::abort(self);
        }
    }

    fn greet(&self, out: &mut Vec<u8>) {
        if self.transport == Transport::EventSource {
            out.extend_from_slice(EVENTSOURCE_GREETING);
        } else if let Some(boundary) = self.boundary() {
            boundary.opening(out);
        }
    }

    /// Appends the messages that the client lacks, or a turn's worth of them.
    #[inline]
    pub(super) fn gather(&self, batch: &mut Batch) -> Progress {
        if self.has_envelopes() {
            return self.gather_envelopes(batch);
        }
        let framing = Framing {
            encoding: self.encoding(),
            boundary: self.boundary(),
        };
        let mut trail = self.trail.borrow_mut();
        self.subscription.read(TURN, |slot, run, range| {
            batch.push_messages(framing, &mut trail, slot, run, range);
            self.has_delivered.set(true);
            self.note_activity();
        })
    }

    /// Sends the batch, and the stream's last bytes after it.
    pub(super) fn end(self: &Rc<Self>, ending: Ending, batch: &mut Batch) {
        self.subscription.depart(match ending {
            Ending::Deleted => Departure::Deleted,
            Ending::TimedOut => Departure::Timeout,
            Ending::Expired => Departure::Expired,
            Ending::Restart if self.is_dismissed.get() => Departure::Shutdown,
            Ending::Restart => Departure::Gap,
        });
        // Without an id, a browser would come back as a newcomer and miss what is published meanwhile.
        let needs_id = ending == Ending::Restart
            && self.transport == Transport::EventSource
            && self.lacks_id.get()
            && !self.has_delivered.get();
        if needs_id && let Some(start) = self.subscription.starting_position() {
            eventsource_id(&start, batch.buffer());
        }
        self.encoding().ending(ending, batch.buffer());
        self.send_last(
            batch,
            if ending == Ending::Restart {
                Phase::Leaving
            } else {
                Phase::Closing
            },
        );
    }

    pub(super) fn send_last(self: &Rc<Self>, batch: &Batch, phase: Phase) {
        self.phase.set(phase);
        self.subscription.leave_all();
        client::send(self, batch);
        match self.transport {
            Transport::WebSocket => self.await_close(),
            _ => client::finish(self),
        }
    }
}
