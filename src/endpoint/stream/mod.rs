//! Clients that stay connected: every transport but the polls.

mod commands;
mod envelopes;
mod open;
mod timer;
mod turn;
mod websocket;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use nchan_hub::Trail;
use nchan_protocol::channel::Channels;
use nchan_protocol::transport::{Boundary, Encoding};
use nchan_store::Departure;
use nchan_token::Grant;

use super::subscriber::Transport;
use super::{Facts, events, hooks};
use crate::config::Location;
use crate::config::channel::Role;
use crate::delivery::{Notice, Subscriber, Subscription};
use crate::nginx::Request;
use crate::nginx::client::{self, Client, Peer};
use crate::nginx::executor::Task;
pub use open::{handshake, serve, serve_commands, serve_websocket, switch_protocols};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Its first turn is yet to come.
    New,
    Open,
    /// It has been sent its last bytes.
    Closing,
    /// Like `Closing`, through no fault of the client's: what that still publishes is taken.
    Leaving,
}

/// There is one for each idle subscriber, so it is kept small.
struct Stream {
    client: Client,
    location: &'static Location,
    transport: Transport,
    phase: Cell<Phase>,
    /// It ends once it has caught up.
    is_dismissed: Cell<bool>,
    /// Its timer has run out, and its next turn sees to that.
    is_timer_due: Cell<bool>,
    /// The client brought no id, and has not been sent one.
    lacks_id: Cell<bool>,
    has_delivered: Cell<bool>,
    subscription: Subscription,
    /// `None` for a WebSocket that only publishes, or that takes commands.
    channels: Option<Channels>,
    trail: RefCell<Trail>,
    socket: websocket::Socket,
    extras: Option<Box<Extras>>,
}

/// What many streams do without.
#[derive(Default)]
struct Extras {
    boundary: Option<Boundary>,
    publisher: Option<websocket::Publisher>,
    deadlines: timer::Deadlines,
    /// The call of the subscribe hook.
    announcement: Cell<Option<Task<()>>>,
    grant: Option<Rc<Grant>>,
    commands: Option<Box<commands::Commands>>,
    /// The slots whose gap notices are yet to be sent.
    gaps: Cell<Box<[u8]>>,
}

impl Stream {
    fn encoding(&self) -> Encoding<'static> {
        let location = self.location;
        match self.transport {
            Transport::EventSource => Encoding::EventSource {
                event: *location.message.event,
            },
            Transport::WebSocket => self.socket.encoding(),
            Transport::Chunked => Encoding::Chunked,
            Transport::Multipart => Encoding::Multipart {
                compound: *location.subscriber.compound_etag,
            },
            _ => Encoding::Raw {
                separator: &location.subscriber.separator,
            },
        }
    }

    fn boundary(&self) -> Option<&Boundary> {
        self.extras.as_ref()?.boundary.as_ref()
    }

    fn publisher(&self) -> Option<&websocket::Publisher> {
        self.extras.as_ref()?.publisher.as_ref()
    }

    fn grant(&self) -> Option<&Rc<Grant>> {
        self.extras.as_ref()?.grant.as_ref()
    }

    fn is_open(&self) -> bool {
        matches!(self.phase.get(), Phase::New | Phase::Open)
    }

    fn facts(&self) -> Facts {
        let mut facts = Facts {
            subscriber_type: Some(self.transport.name()),
            grant: self.grant().cloned(),
            ..Facts::default()
        };
        if let Some(publisher) = self.publisher() {
            publisher.tell(&mut facts, self.channels.is_none());
        }
        if let Some(channels) = &self.channels {
            let trail = self.trail.borrow();
            let has_id = self.has_delivered.get() && self.transport != Transport::Raw;
            facts.channels = Some((Role::Subscriber, channels.clone()));
            facts.message_id = has_id.then(|| trail.position.clone());
            facts.previous_id = trail.previous.as_deref().cloned();
        }
        facts
    }

    /// Lends out the client's request as it would be now. `None` once the client is gone.
    fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        self.client.with_request(|request| {
            self.facts().attach_to(request);
            work(request)
        })
    }
}

impl Subscriber for Stream {
    fn notify(self: Rc<Self>, notice: Notice) {
        match notice {
            Notice::Turn => self.take_turn(),
            Notice::Dismiss => {
                self.is_dismissed.set(true);
                self.subscription.wake();
            }
            Notice::Abort => {
                self.subscription.depart(Departure::Shutdown);
                client::abort(&self);
            }
            Notice::Inquiry(number) => {
                _ = self.with_request(|request| events::describe(request, number))
            }
        }
    }
}

impl Peer for Stream {
    fn client(&self) -> &Client {
        &self.client
    }

    fn send_timeout(&self) -> Duration {
        self.location.core.send_timeout
    }

    fn reads(&self) -> bool {
        self.transport == Transport::WebSocket
    }

    fn on_readable(self: &Rc<Self>) {
        self.receive(Vec::new());
    }

    fn on_blocked(&self) {
        self.subscription.set_blocked(true);
    }

    fn on_drained(self: &Rc<Self>) {
        self.subscription.set_blocked(false);
        if self.reads() {
            self.resume_receiving();
        }
    }

    /// nginx runs all timers that are due in one go, so the work is left to the sweep's slices.
    fn on_timer(self: &Rc<Self>) {
        self.is_timer_due.set(true);
        self.subscription.wake();
    }

    fn on_closed(&self, request: &Request) {
        self.phase.set(Phase::Closing);
        self.subscription.depart(match request.has_timed_out() {
            true => Departure::Slow,
            false => Departure::Client,
        });
        self.subscription.close();
        self.facts().attach_to(request);
        if let Some(commands) = self.commands() {
            commands.leave_all(request);
        }
        if self.channels.is_none() {
            return;
        }
        let announcement = self
            .extras
            .as_ref()
            .and_then(|extras| extras.announcement.take());
        let last_call = match *self.location.hooks.unsubscribe {
            Some(hook) => Some(hooks::notify(request, hook, announcement)),
            None => announcement,
        };
        if let Some(call) = last_call {
            call.detach();
        }
        events::emit(request, events::DEQUEUE);
    }
}
