//! A WebSocket that subscribes and publishes by command.
//!
//! Each command is judged on a copy of the handshake's request, so that variables, hooks and limits
//! work as for a request of its own. Commands are answered in order.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_hub::{Batch, Progress};
use nchan_protocol::channel::{Channels, MAX_CHANNELS};
use nchan_protocol::command::{self, Action, Command, Post, Reference};
use nchan_protocol::{Message, Position, envelope};
use nchan_store::{Counter, End};

use super::Stream;
use crate::backend::Receipt;
use crate::config::channel::Role;
use crate::config::envelope::Verbs;
use crate::delivery::worker;
use crate::endpoint::failure::limit_reached;
use crate::endpoint::hooks::{self, Verdict};
use crate::endpoint::subscriber::{Transport, feed_retention};
use crate::endpoint::{Facts, Failure, address, events, group, publisher, token};
use crate::nginx::executor::Task;
use crate::nginx::subrequest::Payload;
use crate::nginx::{Request, StandIn};

/// What a socket has asked for so far.
pub struct Commands {
    verbs: Verbs,
    /// By slot.
    memberships: RefCell<Vec<Membership>>,
}

struct Membership {
    name: Rc<str>,
    channels: Channels,
    /// The call of the subscribe hook.
    announcement: Option<Task<()>>,
}

impl Commands {
    pub fn new(verbs: Verbs) -> Self {
        Self {
            verbs,
            memberships: RefCell::default(),
        }
    }

    fn slot_of(&self, name: &str) -> Option<usize> {
        let memberships = self.memberships.borrow();
        memberships.iter().position(|it| *it.name == *name)
    }

    /// The socket has closed. `request` is its handshake.
    pub fn leave_all(&self, request: &Request) {
        for membership in self.memberships.take() {
            membership.end(request);
        }
    }
}

impl Membership {
    /// Tells the application. `request` is the socket's handshake.
    fn end(self, request: &Request) {
        let settings = &request.location().hooks;
        let mut last_call = self.announcement;
        if settings.unsubscribe.is_some() || settings.events_channel.is_some() {
            let request = hooks::detach(request);
            Facts::update(&request, |facts| {
                facts.command_channel = Some(self.name);
                facts.channels = Some((Role::Subscriber, self.channels));
            });
            if let Some(hook) = *settings.unsubscribe {
                last_call = Some(hooks::notify(&request, hook, last_call));
            }
            events::emit(&request, events::DEQUEUE);
        }
        if let Some(call) = last_call {
            call.detach();
        }
    }
}

impl Stream {
    #[inline]
    pub(super) fn commands(&self) -> Option<&Commands> {
        self.extras.as_ref()?.commands.as_deref()
    }

    /// A restart waits for them, so that a client may repeat whatever it has had no answer to.
    pub(super) fn owes_answers(&self) -> bool {
        self.commands().is_some() && self.socket.is_busy()
    }

    /// Like `gather`, where a deleted channel ends just its own subscription.
    pub(super) fn gather_for_commands(&self, commands: &Commands, batch: &mut Batch) -> Progress {
        let memberships = commands.memberships.borrow();
        let progress = self.read_envelopes(batch, |slot| (memberships[slot].name.as_bytes(), 0));
        match progress {
            Progress::Ended {
                slot,
                end: End::Deleted,
            } => {
                let notice = envelope::deleted(memberships[slot].name.as_bytes());
                self.write_notice(&notice, batch.buffer());
                drop(memberships);
                self.leave(commands, slot);
                Progress::Behind
            }
            Progress::Ended { .. } if self.owes_answers() => {
                self.is_dismissed.set(true);
                Progress::CaughtUp
            }
            _ => progress,
        }
    }

    fn leave(&self, commands: &Commands, slot: usize) {
        self.subscription.leave(slot);
        let membership = commands.memberships.borrow_mut().remove(slot);
        self.with_request(|request| membership.end(request));
    }
}

/// A command that has been carried out, or handed to a backend.
enum Done {
    Plain,
    Subscribed {
        start: Position,
        has_gap: bool,
    },
    /// With the request, if it is needed for the channel event.
    Published(Receipt, Option<StandIn>),
}

/// Serves the commands of one spell of reading.
pub struct Desk<'a> {
    stream: &'a Stream,
    commands: &'a Commands,
    /// The publishes that are yet to be answered, in order.
    awaited: Vec<(Reference, Receipt, Option<StandIn>)>,
}

impl<'a> Desk<'a> {
    /// `None` unless the stream takes commands.
    pub fn of(stream: &'a Stream) -> Option<Box<Self>> {
        let commands = stream.commands()?;
        Some(Box::new(Self {
            stream,
            commands,
            awaited: Vec::new(),
        }))
    }

    /// Returns whether the answers have to be sent at once, ahead of a new channel's messages.
    pub async fn obey(&mut self, text: &[u8], answers: &mut Vec<u8>) -> bool {
        if !self.stream.is_open() || self.stream.is_dismissed.get() {
            return false;
        }
        let (reference, command) = command::parse(text);
        let is_publish = |it: &Command| matches!(it.action, Action::Publish(_));
        if !command.as_ref().is_ok_and(is_publish) {
            self.settle(answers).await;
        }
        let outcome = match &command {
            Ok(command) => self.carry_out(command).await,
            Err(reason) => Err(Failure::text(400, reason.clone())),
        };
        let is_urgent = matches!(outcome, Ok(Done::Subscribed { .. }));
        match outcome {
            Ok(Done::Published(receipt, request)) => {
                self.awaited.push((reference, receipt, request));
                return false;
            }
            Ok(Done::Subscribed { start, has_gap }) => {
                reference.confirm(Some(&start), answers);
                if let Some(command) = command.ok().filter(|_| has_gap) {
                    let notice = envelope::gap(command.channel.as_bytes());
                    self.stream.write_notice(&notice, answers);
                }
            }
            Ok(Done::Plain) => {
                self.settle(answers).await;
                reference.confirm(None, answers);
            }
            Err(failure) => {
                self.settle(answers).await;
                refuse(&reference, &failure, answers);
            }
        }
        is_urgent
    }

    /// Answers the publishes so far.
    pub async fn settle(&mut self, answers: &mut Vec<u8>) {
        for (reference, receipt, request) in std::mem::take(&mut self.awaited) {
            match receipt.settle().await {
                Ok(info) => {
                    worker().count(Counter::Published, 1);
                    if let Some(request) = request {
                        Facts::update(&request, |facts| facts.published(info));
                        events::emit(&request, events::PUBLISH);
                    }
                    reference.confirm(None, answers);
                }
                Err(error) => refuse(&reference, &error.into(), answers),
            }
        }
    }

    async fn carry_out(&self, Command { channel, action }: &Command) -> Result<Done, Failure> {
        let verbs = self.commands.verbs;
        match action {
            Action::Publish(post) if verbs.publish => self.publish(channel, post).await,
            Action::Publish(_) => Err(Failure::text(403, "this location takes no publishes")),
            _ if !verbs.subscribe => Err(Failure::text(403, "this location takes no subscribers")),
            Action::Subscribe { after } => self.subscribe(channel, after.as_ref()).await,
            Action::Unsubscribe => {
                self.check_open()?;
                let slot = self.commands.slot_of(channel);
                let slot = slot.ok_or(Failure::text(404, "not subscribed to this channel"))?;
                self.stream.leave(self.commands, slot);
                Ok(Done::Plain)
            }
        }
    }

    /// The socket may have ended, and given up its slots, while a command was waiting.
    fn check_open(&self) -> Result<(), Failure> {
        self.stream
            .is_open()
            .then_some(())
            .ok_or(Failure::Empty(503))
    }

    /// The command's own request, and the channels that the configuration makes of the name.
    async fn admit(&self, name: &str, role: Role) -> Result<(StandIn, Channels), Failure> {
        if name.len() as u64 > *self.stream.location.channel.max_id_length {
            return Err(Failure::text(403, "the channel's name is too long"));
        }
        let request = self.stream.with_request(hooks::detach);
        let request = request.ok_or(Failure::Empty(503))?;
        Facts::update(&request, |facts| {
            facts.command_channel = Some(name.into());
            if let Role::Publisher = role {
                facts.subscriber_type = None;
                facts.publisher_type = Some(Transport::WebSocket.name());
            }
        });
        let channels = address::channels(&request, role)?;
        if channels.ids().any(<[u8]>::is_empty) {
            return Err(Failure::text(403, "the name stands for no channel"));
        }
        token::permit(&request, role, &channels)?;
        group::apply_limits(&request)?;
        let status = match (hooks::refusal(&request).await?, role) {
            (None, _) => return Ok((request, channels)),
            (Some(answer), Role::Subscriber) => answer.status,
            (Some(_), Role::Publisher) => 403,
        };
        Err(Failure::text(status, "refused by the application"))
    }

    async fn subscribe(&self, name: &str, after: Option<&Position>) -> Result<Done, Failure> {
        let (location, subscription) = (self.stream.location, &self.stream.subscription);
        if self.commands.slot_of(name).is_some() {
            return Err(Failure::text(409, "already subscribed to this channel"));
        }
        if self.commands.memberships.borrow().len() == MAX_CHANNELS {
            let reason = format!("a socket has at most {MAX_CHANNELS} channels");
            return Err(Failure::text(403, reason));
        }
        let (request, channels) = self.admit(name, Role::Subscriber).await?;
        if channels.len() > 1 {
            return Err(Failure::text(400, "the name stands for several channels"));
        }
        let gaps = location
            .join(
                subscription,
                &channels,
                after,
                location.terms(),
                feed_retention(&request),
            )
            .await?;
        self.check_open()?;
        let slot = self.commands.memberships.borrow().len();
        let has_gap = !gaps.is_empty() && *location.envelope.gap_notice != Some(false);
        let start = subscription.resume_point(slot).ok_or(Failure::Empty(503))?;
        events::emit(&request, events::ENQUEUE);
        let announce = |hook| hooks::notify(&request, hook, None);
        self.commands.memberships.borrow_mut().push(Membership {
            name: name.into(),
            channels,
            announcement: location.hooks.subscribe.map(announce),
        });
        subscription.wake();
        Ok(Done::Subscribed { start, has_gap })
    }

    async fn publish(&self, name: &str, post: &Post) -> Result<Done, Failure> {
        let location = self.stream.location;
        let (request, channels) = self.admit(name, Role::Publisher).await?;
        let retention = publisher::retention(&request)?;
        let mut message = post.message();
        if !location.message.event.is_empty() {
            message.event = *location.message.event;
        }
        let verdict = hooks::vet(&request, Payload::Bytes(message.body)).await?;
        let message = match &verdict {
            Verdict::Keep => message,
            Verdict::Replace { body, content_type } => Message {
                body,
                content_type,
                ..message
            },
            Verdict::Drop => return Ok(Done::Plain),
        };
        let receipt = location.publish(&channels, message, retention).await?;
        let has_events = location.hooks.events_channel.is_some();
        Ok(Done::Published(receipt, has_events.then_some(request)))
    }
}

fn refuse(reference: &Reference, failure: &Failure, answers: &mut Vec<u8>) {
    failure.count();
    let status = failure.status().unwrap_or(500);
    let reason = match (failure, status) {
        (Failure::Text(_, text), _) => text,
        (Failure::Limit(Some(limit)), _) => limit_reached(*limit),
        (_, 403) => "forbidden",
        (_, 413) => "the message is too large",
        (_, 502..=504) => "a service is unavailable",
        (_, 507) => "there is no room",
        _ => "the server has failed",
    };
    reference.refuse(status, reason, answers);
}
