//! Drives a streaming client: gives it its turns, and carries out what its [`Lifecycle`] decides.
//! What the bytes are is up to its [`Protocol`].

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use nchan_connection::{Action, Closure, Lifecycle, Timeouts};
use nchan_hub::{Batch, Progress};
use nchan_protocol::transport::Ending;
use nchan_store::{Departure, End, ReadLimit};
use nchan_token::Grant;
use nchan_users::User;

use super::share::Share;
use crate::broker::kicks::Verdict;
use crate::broker::{Caller, Context, Failure, Identity, Member, Wakeable, events, token};
use crate::config::channel::Role;
use crate::config::{Located, Location};
use crate::delivery::{Notice, Subscriber, Subscription, with_batch};
use crate::nginx::client::{self, Client, Closing, Filters, Gone, Owner};
use crate::nginx::executor::{spawn, yield_now};
use crate::nginx::log::Level;
use crate::nginx::{Outcome, Request, uptime};

/// The most that one write carries.
pub const TURN: ReadLimit = ReadLimit {
    messages: usize::MAX,
    bytes: 256 << 10,
};

/// What differs between the kinds of streams.
pub trait Protocol: Sized + 'static {
    fn timeouts(&self, location: &Location) -> Timeouts;
    /// Fills in what the `$nchan_*` variables say of it.
    fn describe(&self, context: &mut Context);

    /// `None` if it has its connection to itself.
    #[inline]
    fn share(&self) -> Option<&Share> {
        None
    }

    /// Appends what precedes its first message.
    fn greet(&self, _location: &Location, _out: &mut Vec<u8>) {}
    /// Appends the messages that the client lacks, or a turn's worth of them.
    fn gather(stream: &Stream<Self>, batch: &mut Batch) -> Progress;
    fn write_ping(stream: &Stream<Self>, out: &mut Vec<u8>);
    fn write_ending(stream: &Stream<Self>, ending: Ending, out: &mut Vec<u8>);
    /// Appends the last bytes for a client that has not answered a ping, which is not waited for.
    fn write_ping_timeout(_out: &mut Vec<u8>) {}

    /// Its user has been kicked from the channels with these ids. If it can leave them and go on,
    /// it does, and appends what tells the client.
    fn leave(_stream: &Stream<Self>, _ids: &[Box<[u8]>], _out: &mut Vec<u8>) {}

    fn on_readable(stream: &Rc<Stream<Self>>);
    /// Output has begun to wait for the client.
    fn on_paused(_stream: &Rc<Stream<Self>>) {}
    /// The client has taken that output.
    fn on_resumed(stream: &Rc<Stream<Self>>);
    /// It has to drop its memberships, which refer to the stream.
    fn on_closed(stream: &Rc<Stream<Self>>);

    /// Whether input is being handled, so that more of it may be waiting.
    fn is_busy(&self) -> bool {
        false
    }

    /// Whether a restart has to wait. The protocol then wakes the subscription when it need not.
    fn owes_answers(&self) -> bool {
        false
    }
}

/// There is one for each idle subscriber, so it is kept small.
pub struct Stream<P> {
    pub client: Client,
    pub location: &'static Location,
    pub subscription: Subscription,
    /// Its timer has run out, and its next turn sees to that.
    is_timer_due: Cell<bool>,
    /// Likewise, its user may have been kicked.
    is_kick_due: Cell<bool>,
    lifecycle: RefCell<Lifecycle>,
    identity: OnceCell<Box<Identity>>,
    pub protocol: P,
}

/// A stream takes its connection over, which is not a subrequest's to give.
pub fn refuse_subrequest(request: &Request) -> Result<(), Failure> {
    if request.parent().is_none() {
        return Ok(());
    }
    request.log(
        Level::Error,
        format_args!("a subrequest can subscribe only by polling"),
    );
    Err(Failure::FORBIDDEN)
}

fn expiry(grant: Option<&Grant>) -> Option<Duration> {
    Some(uptime().saturating_add(grant?.time_left()?))
}

impl<P: Protocol> Stream<P> {
    /// Takes over a request whose response has begun. Its handler has to return the outcome.
    pub fn open(
        request: &Request,
        filters: Filters,
        subscription: Subscription,
        protocol: P,
    ) -> (Rc<Self>, Outcome) {
        let (location, grant) = (request.location(), token::grant(request));
        let lifecycle = Lifecycle::new(
            &protocol.timeouts(location),
            expiry(grant.as_deref()),
            uptime(),
        );
        let (stream, outcome) = client::adopt(request, filters, |client| Self {
            client,
            location,
            subscription,
            is_timer_due: Cell::new(false),
            is_kick_due: Cell::new(false),
            lifecycle: RefCell::new(lifecycle),
            identity: Identity::of(request).map_or_else(OnceCell::new, OnceCell::from),
            protocol,
        });
        stream.subscription.report_to(stream.clone());
        if let Some(identity) = stream.identity.get() {
            identity.watch(request, stream.clone());
        }
        stream.subscription.wake();
        stream.set_timer();
        (stream, outcome)
    }

    /// Whether it may still be sent messages and answers.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.lifecycle.borrow().is_open()
    }

    /// Whether what the client publishes is still taken.
    #[inline]
    pub fn takes_messages(&self) -> bool {
        self.lifecycle.borrow().takes_messages()
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.lifecycle.borrow().is_blocked()
    }

    /// Whether it is to end, once it has caught up, so that its client resumes.
    #[inline]
    pub fn is_dismissed(&self) -> bool {
        self.lifecycle.borrow().is_dismissed()
    }

    pub fn note_input(&self) {
        self.lifecycle.borrow_mut().on_input();
    }

    #[inline]
    pub fn note_message(&self) {
        let idle = *self.location.subscriber.timeout;
        self.lifecycle.borrow_mut().on_message(idle, uptime());
    }

    /// Sends something other than the subscription's messages, unless the stream has ended.
    pub fn send(self: &Rc<Self>, batch: &Batch) {
        if self.is_open() {
            self.write(Some(batch));
        }
    }

    /// Sends the stream's last bytes. If it has had those already, only the reason changes.
    pub fn finish(self: &Rc<Self>, last: &Batch, closure: Closure) {
        self.subscription.leave_all();
        self.send(last);
        let (timeouts, progress) = (self.timeouts(), || self.client.progress());
        let action = self
            .lifecycle
            .borrow_mut()
            .close(closure, &timeouts, progress, uptime());
        self.act(action);
    }

    /// Closes the connection now.
    pub fn abort(self: &Rc<Self>, reason: Departure) {
        self.subscription.depart(reason);
        client::close(self, Closing::Abort);
    }

    /// For a protocol in which a client signs in after it has connected.
    pub fn set_user(self: &Rc<Self>, user: Rc<User>) {
        let identity = self.identity.get_or_init(Box::default);
        identity.set_user(self.location, user, None, self.clone());
    }

    /// Goes by another token from now on.
    pub fn renew(self: &Rc<Self>, grant: Rc<Grant>) {
        self.lifecycle.borrow_mut().set_expiry(expiry(Some(&grant)));
        self.set_timer();
        self.identity
            .get_or_init(Box::default)
            .grant
            .replace(Some(grant));
    }

    fn grant(&self) -> Option<Rc<Grant>> {
        self.identity.get()?.grant.borrow().clone()
    }

    fn timeouts(&self) -> Timeouts {
        self.protocol.timeouts(self.location)
    }

    /// Every write passes here, so that none can block or drain the client unnoticed.
    #[inline]
    fn write(self: &Rc<Self>, batch: Option<&Batch>) {
        let is_blocked = match self.client.write(batch) {
            Ok(is_blocked) => is_blocked,
            Err(Gone) => return self.abort(Departure::Client),
        };
        let (timeouts, progress) = (|| self.timeouts(), || self.client.progress());
        let action = self
            .lifecycle
            .borrow_mut()
            .on_write(is_blocked, timeouts, progress, uptime());
        if action.is_some() {
            self.act(action);
        }
    }

    fn act(self: &Rc<Self>, action: Option<Action>) {
        let log = |problem| self.client.log(Level::Info, format_args!("{problem}"));
        match action {
            None => {}
            Some(Action::Pause) => {
                self.subscription.set_blocked(true);
                P::on_paused(self);
            }
            Some(Action::Resume) => {
                self.subscription.set_blocked(false);
                // The hub knows which messages it lacks, but not which changes of presence.
                self.subscription.wake();
                P::on_resumed(self);
            }
            Some(Action::Ping) => with_batch(|batch| {
                P::write_ping(self, batch.buffer());
                self.send(batch);
            }),
            Some(Action::EndIdle) => with_batch(|batch| self.end(Ending::TimedOut, batch)),
            Some(Action::EndExpired) => {
                match self.grant().as_deref().filter(|it| !it.has_expired()) {
                    None => with_batch(|batch| self.end(Ending::Expired, batch)),
                    grant => self.lifecycle.borrow_mut().set_expiry(expiry(grant)),
                }
            }
            Some(Action::Close) => client::close(self, Closing::Complete),
            Some(Action::AbortForced) => self.abort(Departure::Kicked),
            Some(Action::AbortStalled) => {
                log("the client has taken nothing for the whole of send_timeout");
                let is_dismissed = self.is_dismissed();
                self.subscription.depart(if is_dismissed {
                    Departure::Shutdown
                } else {
                    Departure::Slow
                });
                client::close(self, Closing::TimedOut);
            }
            Some(Action::AbortSilent) => {
                log("the client did not answer a ping");
                self.subscription.depart(Departure::NoPong);
                with_batch(|batch| {
                    P::write_ping_timeout(batch.buffer());
                    self.send(batch);
                });
                self.abort(Departure::NoPong);
            }
        }
        self.set_timer();
    }

    fn set_timer(self: &Rc<Self>) {
        let deadline = self.lifecycle.borrow().deadline();
        Client::set_timer(self, deadline.map(|at| at.saturating_sub(uptime())));
    }

    /// Only the sweep calls this.
    fn take_turn(self: &Rc<Self>) {
        if self.is_kick_due.take() {
            self.obey_kicks();
        }
        if self.is_timer_due.take() {
            self.client.flush();
            let (timeouts, progress, is_busy) = (
                self.timeouts(),
                self.client.progress(),
                self.protocol.is_busy(),
            );
            let action =
                self.lifecycle
                    .borrow_mut()
                    .on_timer(&timeouts, progress, is_busy, uptime());
            self.act(action);
        }
        if !self.is_open() {
            return;
        }
        match self.protocol.share() {
            None => self.deliver(),
            Some(share) => self.deliver_within(share),
        }
    }

    #[cold]
    fn obey_kicks(self: &Rc<Self>) {
        let Some(verdict) = self.identity.get().and_then(|it| it.verdict()) else {
            return;
        };
        let subscribed = self
            .context()
            .channels
            .filter(|it| it.0 == Role::Subscriber);
        with_batch(|batch| match &verdict {
            _ if verdict.ends(subscribed.as_ref().map(|it| &it.1)) => {
                self.end(Ending::Kicked, batch)
            }
            Verdict::Leave(ids) if self.is_open() => {
                P::leave(self, ids, batch.buffer());
                if !batch.is_empty() {
                    self.send(batch);
                }
            }
            _ => {}
        });
    }

    /// However many streams a connection has, others wait for no more than its budget of time.
    fn deliver_within(self: &Rc<Self>, share: &Share) {
        if !share.take_turn(|| self.deliver()) {
            return;
        }
        let stream = self.clone();
        spawn(async move {
            yield_now().await;
            if let Some(share) = stream.protocol.share() {
                share.end_wait();
            }
            stream.subscription.wake();
        })
        .detach();
    }

    #[inline]
    fn deliver(self: &Rc<Self>) {
        let is_first = self.lifecycle.borrow_mut().begin_turn();
        if !is_first && self.is_blocked() {
            return self.stay_blocked();
        }
        with_batch(|batch| {
            if is_first {
                client::release(self, batch.buffer());
                self.protocol.greet(self.location, batch.buffer());
            }
            match P::gather(self, batch) {
                Progress::Behind => self.subscription.wake(),
                Progress::Ended {
                    end: End::Deleted, ..
                } => return self.end(Ending::Deleted, batch),
                Progress::Ended {
                    end: End::Final, ..
                } => return self.end(Ending::Final, batch),
                Progress::CaughtUp if !self.is_dismissed() => {}
                _ if self.protocol.owes_answers() => self.dismiss(),
                _ => return self.end(Ending::Restart, batch),
            }
            // A kept request's head waits in nginx for the first write, even an empty one.
            if is_first || !batch.is_empty() {
                self.note_message();
                if !client::queue(self, batch) {
                    self.write(Some(batch));
                }
            }
        });
    }

    fn stay_blocked(self: &Rc<Self>) {
        if self.subscription.has_lost_its_place() {
            let problem = "closing a subscriber that has fallen too far behind";
            self.client.log(Level::Info, format_args!("{problem}"));
            self.abort(Departure::Slow);
        }
    }

    fn dismiss(self: &Rc<Self>) {
        self.lifecycle
            .borrow_mut()
            .dismiss(&self.timeouts(), uptime());
        self.set_timer();
    }

    /// Sends the batch, and the stream's last bytes after it.
    fn end(self: &Rc<Self>, ending: Ending, batch: &mut Batch) {
        let (reason, closure) = match ending {
            Ending::Final => (Departure::Final, Closure::Final),
            Ending::Deleted => (Departure::Deleted, Closure::Final),
            Ending::TimedOut => (Departure::Timeout, Closure::Final),
            Ending::Expired => (Departure::Expired, Closure::Final),
            Ending::Kicked => (Departure::Kicked, Closure::Forced),
            Ending::Restart if self.is_dismissed() => (Departure::Shutdown, Closure::Restart),
            Ending::Restart => (Departure::Gap, Closure::Restart),
        };
        self.subscription.depart(reason);
        P::write_ending(self, ending, batch.buffer());
        self.finish(batch, closure);
    }

    fn context(&self) -> Context {
        let mut context = Context::default();
        if let Some(identity) = self.identity.get() {
            identity.describe(&mut context);
        }
        self.protocol.describe(&mut context);
        context
    }
}

impl<P: Protocol> Caller for Rc<Stream<P>> {
    /// The client's request as it would be now.
    fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        self.client.with_request(|request| {
            let budget = self.client.connection_value();
            Context {
                budget,
                ..self.context()
            }
            .attach_to(request);
            work(request)
        })
    }
}

impl<P: Protocol> Member for Rc<Stream<P>> {
    fn location(&self) -> &'static Location {
        self.location
    }

    fn subscription(&self) -> &Subscription {
        &self.subscription
    }
}

impl<P: Protocol> Wakeable for Rc<Stream<P>> {
    fn waker(&self) -> impl Fn() + Clone + 'static + use<P> {
        let stream = self.clone();
        move || stream.subscription.wake()
    }
}

impl<P: Protocol> Subscriber for Stream<P> {
    fn notify(self: Rc<Self>, notice: Notice) {
        match notice {
            Notice::Turn => self.take_turn(),
            Notice::Dismiss => {
                self.dismiss();
                self.subscription.wake();
            }
            Notice::Kick => {
                self.is_kick_due.set(true);
                self.subscription.wake();
            }
            Notice::Abort => self.abort(Departure::Shutdown),
            Notice::Inquiry(number) => _ = self.with_request(|it| events::describe(it, number)),
        }
    }
}

impl<P: Protocol> Owner for Stream<P> {
    fn client(&self) -> &Client {
        &self.client
    }

    fn on_readable(self: &Rc<Self>) {
        P::on_readable(self);
    }

    fn on_writable(self: &Rc<Self>) {
        if self.is_blocked() {
            self.write(None);
        }
    }

    /// The socket is full or broken. An ordinary write of the rest finds out which.
    fn on_short_write(self: &Rc<Self>, rest: &[u8]) {
        let mut batch = Batch::default();
        batch.buffer().extend_from_slice(rest);
        self.write(Some(&batch));
    }

    /// nginx runs all timers that are due in one go, so the work is left to the sweep's slices.
    fn on_timer(self: &Rc<Self>) {
        self.is_timer_due.set(true);
        self.subscription.wake();
    }

    fn on_closed(self: &Rc<Self>, request: &Request) {
        self.lifecycle.borrow_mut().on_closed();
        self.subscription.depart(Departure::Client);
        self.subscription.close();
        self.context().attach_to(request);
        P::on_closed(self);
    }
}
