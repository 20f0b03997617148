//! Pings and timeouts. A stream has one timer, and a delivery only moves a deadline.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::transport::{Ending, eventsource_ping};
use nchan_protocol::websocket::write_ping;
use nchan_store::Departure;

use super::Stream;
use crate::config::Location;
use crate::delivery::with_batch;
use crate::endpoint::subscriber::Transport;
use crate::nginx::log::Level;
use crate::nginx::{client, uptime};

/// How long the server waits for the answer to its close frame.
const CLOSE_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Deadlines {
    idle: Cell<Option<Duration>>,
    ping: Cell<Option<Duration>>,
}

fn after(interval: Duration) -> Option<Duration> {
    (!interval.is_zero()).then(|| uptime().saturating_add(interval))
}

fn ping_interval(location: &Location, transport: Transport) -> Duration {
    match transport {
        Transport::EventSource => *location.subscriber.eventsource_ping,
        Transport::WebSocket => *location.subscriber.websocket_ping,
        _ => Duration::ZERO,
    }
}

impl Deadlines {
    /// Returns whether there are any.
    pub fn start(&self, location: &Location, transport: Transport) -> bool {
        self.idle.set(after(*location.subscriber.timeout));
        self.ping.set(after(ping_interval(location, transport)));
        self.next().is_some()
    }

    fn next(&self) -> Option<Duration> {
        self.idle.get().into_iter().chain(self.ping.get()).min()
    }
}

impl Stream {
    #[inline]
    pub(super) fn note_activity(&self) {
        if let Some(extras) = &self.extras {
            extras
                .deadlines
                .idle
                .set(after(*self.location.subscriber.timeout));
        }
    }

    pub(super) fn set_timer(&self) {
        let Some(extras) = &self.extras else {
            return;
        };
        let next = extras
            .deadlines
            .next()
            .map(|next| next.saturating_sub(uptime()));
        let expiry = self.grant().and_then(|grant| grant.time_left());
        if let Some(after) = next.into_iter().chain(expiry).min() {
            self.client.set_timer(after);
        }
    }

    pub(super) fn await_close(&self) {
        self.is_timer_due.set(false);
        self.client.set_timer(CLOSE_WAIT);
    }

    pub(super) fn keep_time(self: &Rc<Self>) {
        if !self.is_open() {
            return if self.socket.is_busy() {
                self.await_close()
            } else {
                client::finish(self)
            };
        }
        let Some(deadlines) = self.extras.as_ref().map(|extras| &extras.deadlines) else {
            return;
        };
        let is_due =
            |deadline: &Cell<Option<Duration>>| deadline.get().is_some_and(|time| time <= uptime());
        if self.grant().is_some_and(|grant| grant.has_expired()) {
            return with_batch(|batch| self.end(Ending::Expired, batch));
        }
        if is_due(&deadlines.idle) {
            return with_batch(|batch| self.end(Ending::TimedOut, batch));
        }
        if is_due(&deadlines.ping) {
            deadlines
                .ping
                .set(after(ping_interval(self.location, self.transport)));
            self.ping();
        }
        self.set_timer();
    }

    fn ping(self: &Rc<Self>) {
        let settings = &self.location.subscriber;
        with_batch(|batch| {
            if self.transport == Transport::EventSource {
                if self.client.is_blocked() {
                    return;
                }
                batch.buffer().extend(eventsource_ping(
                    *settings.ping_comment,
                    *settings.ping_event,
                    *settings.ping_data,
                ));
            } else if self.socket.owes_pong.replace(true) && !self.socket.is_busy() {
                self.client.log(
                    Level::Info,
                    format_args!("the client did not answer a ping"),
                );
                self.subscription.depart(Departure::NoPong);
                return client::abort(self);
            } else {
                write_ping(batch.buffer());
            }
            client::send(self, batch);
        });
    }
}
