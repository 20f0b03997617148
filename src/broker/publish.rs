//! Publishing: the upstream hook, the store or the backend, the counters and the channel event.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;

use nchan_backend::{Backend, Error, Reply};
use nchan_connection::Budget;
use nchan_protocol::channel::Channels;
use nchan_protocol::{ChannelInfo, Label, LabelsBuf, Message};
use nchan_storage::Ticket;
use nchan_store::{Counter, Key, KeyHash, Publication, Refusal, Resource, Retention};
use smallvec::SmallVec;

use super::admit::{Admitted, check_final};
use super::backend::{
    self, each, health::timed, key_of, retention_options, store_patiently, try_store,
};
use super::caller::Caller;
use super::context::{Context, Saved};
use super::copies::Copier;
use super::failure::Failure;
use super::hooks::{self, Verdict};
use super::steps::Steps;
use super::{budget, events, storage, user, wildcard};
use crate::config::channel::Role;
use crate::config::message::{Number, parse_buffer_length, parse_timeout};
use crate::config::{Located, Location};
use crate::nginx::executor::Slice;
use crate::nginx::variable::Template;
use crate::nginx::{Request, now};
use crate::worker::worker;

/// About what a publish takes of memory, beside its body, while a backend has it.
const OVERHEAD: usize = 512;

/// How long this request's messages are kept.
pub fn retention(request: &Request) -> Result<Retention, Failure> {
    let number = |number, name: &str, parse: fn(&[u8]) -> Option<u32>| match number {
        Number::Constant(number) => Ok(number),
        Number::Variable(value) => match request.evaluate(value) {
            [] => Err(Failure::text(403, format!("missing {name} value"))),
            text => parse(text).ok_or_else(|| Failure::text(403, format!("invalid {name} value"))),
        },
    };
    let settings = &request.location().message;
    let seconds = number(*settings.timeout, "nchan_message_timeout", parse_timeout)?;
    let messages = number(
        *settings.buffer_length,
        "nchan_message_buffer_length",
        parse_buffer_length,
    )?;
    Ok(Retention { messages, seconds })
}

/// A client that may publish to some channels, once or many times.
pub struct Publisher {
    location: &'static Location,
    channels: Channels,
    retention: Retention,
    /// Whether a channel whose buffer length is greater than that of `retention` keeps it.
    keeps_longer: bool,
    original: Option<Rc<Saved>>,
    steps: Steps,
    /// That of its first channel.
    hash: OnceCell<KeyHash>,
    /// What the store or the backend said of its last message.
    last: Cell<ChannelInfo>,
}

/// A publish that has taken its place in the order of publishes. A backend, or the disk, may have
/// yet to confirm it.
#[must_use = "a publish is counted only when it is confirmed"]
pub struct Receipt {
    /// The sum of the channels that have confirmed it.
    info: Option<ChannelInfo>,
    awaited: SmallVec<Reply<ChannelInfo>, 1>,
    /// How many copies for wildcards those stand for too.
    awaited_copies: usize,
    /// Whether a channel has stored it, and not just recognized its idempotency key.
    is_new: bool,
    is_final: bool,
    /// The flush that puts it on the disk.
    flush: Option<Ticket>,
    length: usize,
}

impl Receipt {
    /// The bytes of memory that it takes until it is confirmed: 0 if it is already.
    pub fn size(&self) -> usize {
        (self.awaited.len() + self.awaited_copies) * (self.length + OVERHEAD)
            + self.flush.map_or(0, |_| OVERHEAD)
    }

    fn add(&mut self, mut next: ChannelInfo, is_new: bool) {
        // A tag without a time is no id; see `once.lua`.
        if next.last_id.time == 0 {
            next.last_id.tag = 0;
        }
        self.is_new |= is_new;
        self.info = Some(self.info.map_or(next, |all| all.merge(next)));
    }

    async fn wait(&mut self) -> Result<(), Failure> {
        self.awaited_copies = 0;
        for reply in std::mem::take(&mut self.awaited) {
            match reply.await {
                Err(Error::Repeated(first)) => self.add(first, false),
                outcome => self.add(outcome?, true),
            }
        }
        if let Some(ticket) = self.flush.take() {
            Box::pin(storage::flushed(ticket)).await?;
        }
        Ok(())
    }
}

/// Counts a new message with a body of this length.
#[inline]
fn count(length: usize) {
    let worker = worker();
    worker.count(Counter::Published, 1);
    worker.count(Counter::PublishedBytes, length as u64);
}

impl Publisher {
    #[inline]
    pub fn new(admitted: Admitted, retention: Retention) -> Self {
        let location = admitted.location;
        Self {
            location,
            steps: Steps::new(
                location,
                admitted.channels.len(),
                admitted.user,
                admitted.quota,
            ),
            channels: admitted.channels,
            retention,
            keeps_longer: false,
            original: admitted.original,
            hash: OnceCell::new(),
            last: Cell::default(),
        }
    }

    /// For a command, or an item of a batch. If the location names no buffer length, it does not cut
    /// a history that another publisher has asked for. nchan's own endpoints do, as in C.
    #[inline]
    pub fn for_command(admitted: Admitted, request: &Request) -> Result<Self, Failure> {
        Ok(Self {
            keeps_longer: admitted.location.message.buffer_length.is_default(),
            ..Self::new(admitted, retention(request)?)
        })
    }

    /// Keeps messages at least this long, whatever the location says.
    pub fn keeping(mut self, least: Option<Retention>) -> Self {
        if let Some(Retention { messages, seconds }) = least {
            self.retention.messages = self.retention.messages.max(messages);
            self.retention.seconds = self.retention.seconds.max(seconds);
        }
        self
    }

    /// The bytes of memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.original.as_ref().map_or(0, |it| it.size())
    }

    /// Whether a publish can take much longer than its size suggests.
    pub fn is_costly(&self) -> bool {
        self.steps.are_costly()
    }

    /// Whether its messages, unless they have labels, need nothing but an append to one channel.
    pub fn is_direct(&self) -> bool {
        self.steps.are_none()
    }

    #[inline]
    fn first_key(&self) -> Option<(Key<'_>, KeyHash)> {
        let key = key_of(self.location, each(&self.channels).next()?);
        Some((key, *self.hash.get_or_init(|| worker().store().hash(key))))
    }

    /// Has the store load the channels of a few publishers that are about to publish.
    pub fn prefetch<'a>(publishers: impl Iterator<Item = &'a Self>) {
        let local = publishers.filter(|it| it.steps.backend.is_none());
        worker().prefetch(local.filter_map(Self::first_key).map(|(_, hash)| hash));
    }

    /// Fills in what the variables say of a connection that publishes.
    pub fn describe(&self, context: &mut Context) {
        context.channels = Some((Role::Publisher, self.channels.clone()));
        context.published(self.last.get());
    }

    /// Publishes and confirms a message that needs nothing but the store, without the cost of the
    /// futures that the others need. `None` if it has to be [published](Self::publish) instead.
    #[inline]
    pub fn try_publish(&self, message: Message<'_>) -> Option<ChannelInfo> {
        let mut stored = None;
        self.try_publish_all([message], |info| stored = Some(info));
        stored
    }

    /// Does the same for a few messages, up to the first that has to be published instead. `stored`
    /// is called under the store's lock.
    #[inline]
    pub fn try_publish_all<'a>(
        &self,
        messages: impl IntoIterator<Item = Message<'a>>,
        mut stored: impl FnMut(ChannelInfo),
    ) {
        let Some(key) = self.is_direct().then(|| self.first_key()).flatten() else {
            return;
        };
        let length = Cell::new(0);
        let mut publications = (messages.into_iter())
            .take_while(|message| message.labels.is_empty())
            .inspect(|message| length.set(message.body.len()))
            .map(|message| self.publication(message, self.retention));
        try_store(key, &mut publications, |info| {
            self.last.set(info);
            count(length.get());
            stored(info);
        });
    }

    /// Gives each channel its own copy of the message. `None` if the upstream hook has dropped it.
    /// A caller may publish more before it has this one [confirmed](Self::confirm).
    pub async fn publish(
        &self,
        caller: &impl Caller,
        message: Message<'_>,
    ) -> Result<Option<Receipt>, Failure> {
        let (location, steps) = (self.location, &self.steps);
        if steps.has_wildcards {
            wildcard::check_publish(location, &self.channels)?;
        }
        let is_final = message.labels.ends_log();
        if is_final {
            (caller.with_request(|it| check_final(it, &self.channels))).transpose()?;
        }
        if let Some(request) = caller.own_request().filter(|_| steps.user.is_some()) {
            user::refuse_if_kicked(request, None)?;
        }
        if let Some((quota, rate)) = steps.quota.zip(*location.user.publish_rate) {
            quota.take(rate)?;
        }
        let labels = steps.user.as_ref().map(|user| {
            let mut labels = LabelsBuf::from(message.labels);
            labels.set(Label::User, user.name().as_bytes());
            labels
        });
        let mut message = Message {
            labels: labels.as_ref().map_or(message.labels, LabelsBuf::as_labels),
            ..message
        };
        message.event = steps.event_name.unwrap_or(message.event);
        let verdict = match steps.upstream_hook {
            Some(hook) if !caller.is_internal() => {
                Box::pin(self.review(caller, hook, message.body)).await?
            }
            _ => Verdict::Keep,
        };
        match &verdict {
            Verdict::Keep => {}
            Verdict::Drop => return Ok(None),
            Verdict::Replace { body, content_type } => {
                message.body = body;
                if caller.own_request().is_some() {
                    // A plain WebSocket's type says whether its frames are text or binary, and stays.
                    message.content_type = content_type;
                }
            }
        }
        let mut receipt = Receipt {
            info: None,
            awaited: SmallVec::new(),
            awaited_copies: 0,
            is_new: false,
            is_final,
            flush: None,
            length: message.body.len(),
        };
        match steps.backend {
            Some(backend) => {
                let budget = caller.own_request().and_then(budget::of_stream);
                Box::pin(self.send(backend, budget.as_deref(), message, &mut receipt)).await?
            }
            None => self.store(message, &mut receipt).await?,
        }
        Ok(Some(receipt))
    }

    /// Waits until the message is accepted, counts it, and emits its event. A repeat of an
    /// idempotency key gives what the first publish gave, and has no event.
    pub async fn confirm(
        &self,
        caller: &impl Caller,
        mut receipt: Receipt,
    ) -> Result<ChannelInfo, Failure> {
        if receipt.size() > 0 {
            receipt.wait().await?;
            caller.own_request().inspect(|it| it.prefetch());
        }
        let (info, worker) = (receipt.info.unwrap_or_default(), worker());
        self.last.set(info);
        if let Some(request) = caller.own_request() {
            Context::update(request, |context| context.published(info));
        }
        if !receipt.is_new {
            worker.count(Counter::Repeats, 1);
            return Ok(info);
        }
        count(receipt.length);
        if receipt.is_final {
            worker.count(Counter::FinalMessages, 1);
        }
        if self.steps.emits_event {
            caller.with_request(|request| {
                Context::update(request, |context| {
                    // A socket that also subscribes goes by its subscriber's id, as in C nchan.
                    if context.channels.is_none() {
                        self.describe(context);
                    }
                });
                events::emit(self.location, request, events::PUBLISH);
            });
        }
        Ok(info)
    }

    async fn review(
        &self,
        caller: &impl Caller,
        hook: Template,
        body: &[u8],
    ) -> Result<Verdict, Failure> {
        // The hook may well store the message, so it is repeated only for ids that the client has
        // added with the delimiter, and that the configuration's author did not reckon with.
        let settings = &self.location.channel;
        let has_added_ids = self.channels.len() > settings.ids_for(Role::Publisher).len();
        let may_have_other_ids = settings.has_ids_by_role() && caller.own_request().is_none();
        let original = (self.original.as_ref()).filter(|_| has_added_ids || may_have_other_ids);
        let copy;
        let request = match (original, caller.own_request()) {
            // The authorize hook may have had a `map` of the id cached, so that this hook would seem
            // to read no id. And a socket that also subscribes goes by its subscriber's ids.
            (Some(original), _) => {
                copy = original.restore();
                let channels = Some((Role::Publisher, self.channels.clone()));
                Context::update(&copy, |context| context.channels = channels);
                &copy
            }
            (None, Some(request)) => request,
            // A long-lived request's pool would grow with each call, so such a caller's is copied.
            (None, None) => {
                let Some(saved) = caller.with_request(Saved::of) else {
                    return Ok(Verdict::Drop);
                };
                copy = saved.restore();
                &copy
            }
        };
        let verdict = hooks::review(request, hook, body).await?;
        if let Some(original) = original.filter(|_| has_added_ids) {
            for id in hooks::unjudged_ids(request, Role::Publisher, &self.channels) {
                let copy = original.restore();
                hooks::narrow(&copy, Role::Publisher, id);
                if let Verdict::Drop = hooks::review(&copy, hook, body).await? {
                    return Ok(Verdict::Drop);
                }
            }
        }
        Ok(verdict)
    }

    /// A final message stays in the buffer, however short: it is what says that the channel has ended.
    fn retention_of(&self, receipt: &Receipt) -> Retention {
        let mut retention = self.retention;
        retention.messages = retention.messages.max(receipt.is_final.into());
        retention
    }

    fn copier(&self) -> Option<Copier> {
        (self.steps.has_wildcards).then(|| Copier::new(self.location, self.retention))?
    }

    async fn send(
        &self,
        backend: &'static dyn Backend,
        budget: Option<&Budget>,
        message: Message<'_>,
        receipt: &mut Receipt,
    ) -> Result<(), Failure> {
        let location = self.location;
        if *location.channel.accounting {
            // Once a backend has taken the message, it is too late to refuse it.
            each(&self.channels).try_for_each(|channel| {
                worker().check_room(key_of(location, channel), &message, true, now())
            })?;
        }
        let options = retention_options(location, self.retention_of(receipt));
        let publication = nchan_backend::Publication {
            keeps_longer: self.keeps_longer,
            ..nchan_backend::Publication::new(message, options)
        };
        let copier = self.copier();
        for channel in each(&self.channels) {
            let copies = copier.map_or(0, |it| it.count(channel));
            let size = (1 + copies) * (receipt.length + OVERHEAD);
            // Replies take memory too, until they are added up.
            let is_full = receipt.size() + size > Budget::UNCONFIRMED
                || budget.is_some_and(|it| it.unconfirmed.left() == 0);
            if is_full && !receipt.awaited.is_empty() {
                budget::count_wait(Resource::Memory);
                receipt.wait().await?;
            }
            let publish = || {
                let reply = timed(location, backend.publish(channel, &publication));
                match copier {
                    Some(copier) => copier.send_after(reply, backend, channel, &message),
                    None => reply,
                }
            };
            let reply = budget::submit(budget, size, publish).await;
            receipt.awaited.push(reply);
            receipt.awaited_copies += copies;
        }
        Ok(())
    }

    #[inline]
    fn publication<'a>(&self, message: Message<'a>, retention: Retention) -> Publication<'a> {
        Publication {
            keeps_longer: self.keeps_longer,
            accounting: *self.location.channel.accounting,
            max_in_memory: self.location.core.max_body_in_memory,
            ..Publication::new(message, retention)
        }
    }

    async fn store(&self, message: Message<'_>, receipt: &mut Receipt) -> Result<(), Refusal> {
        let location = self.location;
        let deflated = &match self.steps.deflates {
            true => backend::deflate_in_slices(message.body).await,
            false => Vec::new(),
        };
        let message = Message {
            deflated,
            ..message
        };
        let publication = self.publication(message, self.retention_of(receipt));
        let mut outcome = Ok(());
        let mut slice = self.steps.has_several_channels.then(Slice::start);
        for channel in each(&self.channels) {
            if let Some(slice) = &mut slice {
                slice.pace().await;
            }
            let (info, is_new) =
                match store_patiently(key_of(location, channel), &publication).await {
                    Err(Refusal::Repeated(first)) => (first, false),
                    // As on a backend, a channel that has ended does not keep the message from the others.
                    Err(Refusal::Ended) => {
                        outcome = Err(Refusal::Ended);
                        continue;
                    }
                    stored => (stored?, true),
                };
            receipt.add(info, is_new);
            if let Some(copier) = self.copier() {
                Box::pin(copier.store(channel, &publication, info.last_id)).await?;
            }
        }
        receipt.flush = self.steps.flushes.then(storage::request_flush).flatten();
        outcome
    }
}
