//! Joining channels and leaving them, with the hooks and channel events that go with that.

use nchan_backend::{Backend, Following, Interest};
use nchan_connection::Budget;
use nchan_hub::{Batch, Framing, Progress};
use nchan_protocol::Position;
use nchan_protocol::channel::Channels;
use nchan_protocol::presence::Wish;
use nchan_store::{Admission, Refusal, Resource, Retention, Start};

use super::admit::{Access, Admitted};
use super::backend::{self, each, key_of, retention_options};
use super::caller::Caller;
use super::context::Context;
use super::events::{self, META, META_RETENTION, answers_to};
use super::failure::Failure;
use super::presence::Presence;
use super::publish::retention;
use super::{budget, hooks, user, wildcard};
use crate::config::channel::Role;
use crate::config::message::DEFAULT_RETENTION;
use crate::config::{Location, saturate};
use crate::delivery::{Subscription, inquiry};
use crate::nginx::executor::Task;
use crate::nginx::{now, random};
use crate::worker::worker;

/// Who holds a [`Membership`].
pub trait Member: Caller {
    fn location(&self) -> &'static Location;
    fn subscription(&self) -> &Subscription;

    /// The index of the membership's one channel, if the subscription has other memberships too.
    fn index(&self) -> Option<usize> {
        None
    }
}

/// A member that outlives its request.
pub trait Wakeable {
    /// Asks for a turn whenever it is called.
    fn waker(&self) -> impl Fn() + Clone + 'static + use<Self>;
}

/// A subscriber's place in some channels. Dropping it leaves them, and tells the application.
pub struct Membership<M: Member> {
    /// `None` only once it has been [transferred](Self::transfer).
    member: Option<M>,
    channels: Channels,
    extras: Option<Box<Extras>>,
}

/// What only some memberships have.
#[derive(Default)]
struct Extras {
    /// The call of the subscribe hook, which that of the unsubscribe hook must not overtake.
    announcement: Option<Task<()>>,
    presence: Presence,
    /// See [`Membership::owe_gap_notices`].
    gaps: Box<[u8]>,
}

pub struct Subscribed<M: Member> {
    pub membership: Membership<M>,
    /// Where the client asked to resume, with a part for each channel.
    pub position: Option<Position>,
    /// The indexes of the channels that the client is to be told have a gap.
    pub gaps: Vec<u8>,
}

/// Adds the channels to the member's subscription, from `position` or else from the location's
/// first message. `caller` made the request that was admitted.
pub async fn subscribe<M: Member>(
    caller: &impl Caller,
    member: M,
    admitted: Admitted,
    position: Option<Position>,
) -> Result<Subscribed<M>, Failure> {
    let (location, subscription) = (admitted.location, member.subscription());
    let has_hooks = has_hooks(&member);
    if has_hooks && let Some(budget) = caller.with_request(Context::budget) {
        budget::room_for_calls(&budget).await;
    }
    let user = admitted.user.as_ref();
    let user = user.filter(|_| location.has_presence() && !subscription.is_poll());
    let info = user.and_then(|_| caller.with_request(user::info));
    let info = info.transpose()?.flatten().unwrap_or_default();
    // Any other subscriber is the last on its connection.
    let is_stream = caller.own_request().is_some_and(|it| !it.is_http_1());
    let can_repeat = is_stream || member.index().is_some();
    if location.has_presence() && can_repeat && !subscription.is_poll() {
        pace_joins(caller, admitted.channels.len(), &info).await;
    }
    let (channels, position, mut gaps) = if admitted.access == Access::Inquire {
        let answers = inquire(caller, location, subscription, &admitted.channels);
        let answers = Box::pin(answers).await?;
        (answers, None, Vec::new())
    } else {
        let channels = admitted.channels;
        let fit = |position: Position| position.fit(channels.len()).ok_or(Failure::Empty(400));
        let position = position.map(fit).transpose()?;
        let terms = Admission {
            existing_only: *location.subscriber.existing_only,
            max_subscribers: saturate(*location.subscriber.max_per_channel),
            accounting: *location.channel.accounting,
            max_backlog: *location.subscriber.max_backlog,
        };
        // The module's own subscribers are no clients, and so are not limited.
        let mut terms = if caller.is_internal() {
            Admission::default()
        } else {
            terms
        };
        let logs = wildcard::logs(location, &channels);
        let followings = match backend::of(location) {
            Some(backend) => {
                if can_repeat || subscription.is_poll() {
                    pace_new_channels(caller, location, &logs).await;
                }
                let start = position.as_ref();
                Box::pin(follow_for(
                    caller, location, backend, &logs, start, &mut terms,
                ))
                .await?
            }
            None => Vec::new(),
        };
        // A socket that is open already has acted on a kick before it had this channel.
        if admitted.user.is_some() && member.index().is_some() {
            let check = |request: &_| user::refuse_if_kicked(request, Some(&channels));
            caller.with_request(check).transpose()?;
        }
        let start = position.as_ref();
        let gaps = join(location, subscription, &logs, start, &terms, followings)?;
        drop(logs);
        (channels, position, gaps)
    };
    let presence = user.map(|user| Presence::join(location, &channels, user.name(), &info));
    let undo = |_: &_| subscription.leave_last(channels.len());
    let presence = presence.transpose().inspect_err(undo)?;
    if !*location.envelope.gap_notice {
        gaps.clear();
    }
    if let Some(request) = caller.own_request() {
        let start = (position.clone()).unwrap_or_else(|| Position::start(channels.len()));
        Context::update(request, |context| context.previous_id = Some(start));
    }
    events::emit(location, caller, events::ENQUEUE);
    let hook = location.hooks.subscribe.filter(|_| has_hooks);
    let announcement =
        hook.and_then(|hook| caller.with_request(|it| hooks::notify(it, hook, None)));
    let extras = (announcement.is_some() || presence.is_some()).then(|| Extras {
        announcement,
        presence: presence.unwrap_or_default(),
        gaps: Box::default(),
    });
    let membership = Membership {
        member: Some(member),
        channels,
        extras: extras.map(Box::new),
    };
    Ok(Subscribed {
        membership,
        position,
        gaps,
    })
}

/// Whether a hook is called as it subscribes or leaves. Polls call none, since they do both for
/// every message.
fn has_hooks(member: &impl Member) -> bool {
    let hooks = &member.location().hooks;
    (hooks.subscribe.is_some() || hooks.unsubscribe.is_some()) && !member.subscription().is_poll()
}

impl<M: Member> Membership<M> {
    pub fn member(&self) -> &M {
        self.member
            .as_ref()
            .expect("a transfer consumes the membership")
    }

    pub fn channels(&self) -> &Channels {
        &self.channels
    }

    /// Has the member told who is in its channels, once [`check_wish`](super::presence::check_wish)
    /// has allowed that. `name` is its own name for its one channel, if it has one.
    pub fn watch(&mut self, name: Option<&[u8]>, wish: Wish, framing: Framing<'_>)
    where
        M: Wakeable,
    {
        let (location, wake) = (self.member().location(), self.member().waker());
        let presence = &mut self.extras.get_or_insert_default().presence;
        presence.watch(location, (&self.channels, name), wish, framing, wake);
    }

    /// Appends what it lacks of that, until the batch has `limit` bytes.
    #[inline]
    pub fn gather_presence(&self, limit: usize, batch: &mut Batch) -> Progress {
        let gather = |extras: &Extras| extras.presence.gather(limit, batch);
        self.extras.as_deref().map_or(Progress::CaughtUp, gather)
    }

    /// Keeps [`Subscribed::gaps`] until the member's first turn [takes](Self::take_gaps) them.
    pub fn owe_gap_notices(&mut self, gaps: Vec<u8>) {
        if !gaps.is_empty() {
            self.extras.get_or_insert_default().gaps = gaps.into();
        }
    }

    #[inline]
    pub fn take_gaps(&mut self) -> Box<[u8]> {
        let take = |extras: &mut Extras| std::mem::take(&mut extras.gaps);
        self.extras.as_deref_mut().map(take).unwrap_or_default()
    }

    /// Leaves without the grace time, which is for connections that break.
    pub fn leave_now(mut self) {
        if let Some(extras) = &mut self.extras {
            extras.presence.leave_now();
        }
    }

    /// Passes it from a request to the connection that the request becomes.
    pub fn transfer<N: Member, T>(
        mut self,
        successor: impl FnOnce(M) -> (N, T),
    ) -> (Membership<N>, T) {
        let (member, result) = successor(self.member.take().expect("it is transferred once"));
        let membership = Membership {
            member: Some(member),
            channels: self.channels.clone(),
            extras: self.extras.take(),
        };
        (membership, result)
    }
}

impl<M: Member> Drop for Membership<M> {
    fn drop(&mut self) {
        let Some(member) = &self.member else {
            return;
        };
        match member.index() {
            Some(index) => member.subscription().leave(index),
            None if member.subscription().is_poll() => member.subscription().close(),
            None => member.subscription().leave_all(),
        }
        let location = member.location();
        let hook = location.hooks.unsubscribe.filter(|_| has_hooks(member));
        let mut last_call = self.extras.take().and_then(|it| it.announcement);
        if hook.is_some() || location.hooks.events_channel.is_some() {
            member.with_request(|request| {
                let channels = Some((Role::Subscriber, self.channels.clone()));
                Context::update(request, |context| context.channels = channels);
                if let Some(hook) = hook {
                    last_call = Some(hooks::notify(request, hook, last_call.take()));
                }
                events::emit(location, request, events::DEQUEUE);
            });
        }
        if let Some(call) = last_call {
            call.detach();
        }
    }
}

/// Returns the indexes of the channels whose messages after `position` may not all be there.
fn join(
    location: &Location,
    subscription: &Subscription,
    channels: &Channels,
    position: Option<&Position>,
    terms: &Admission,
    followings: Vec<Following>,
) -> Result<Vec<u8>, Failure> {
    let (mut followings, mut gaps) = (followings.into_iter(), Vec::new());
    for (index, channel) in each(channels).enumerate() {
        let first = Start::Nth(*location.subscriber.first_message);
        let start = position.map_or(first, |position| Start::resuming(position, index));
        if subscription.join(key_of(location, channel), start, terms, followings.next())? {
            gaps.push(index as u8);
        }
    }
    Ok(gaps)
}

/// A connection can come and go in channels without pause. Each time all watchers hear of it, and
/// every worker of the fleet keeps the member for the grace time.
pub async fn pace_joins(caller: &impl Caller, channels: usize, info: &str) {
    /// As a share of the rate of new channels: 256 in a second.
    const COST: usize = 8;
    /// The changes that are kept for slow watchers each have the info, so this many bytes of it
    /// count as one more join.
    const INFO: usize = 256;
    if let Some(budget) = caller.with_request(Context::budget) {
        let cost = COST * channels * (1 + info.len() / INFO);
        Box::pin(budget::keep_to(&budget.new_channels, cost, Resource::Time)).await;
    }
}

pub(super) async fn pace_new_channels(
    caller: &impl Caller,
    location: &Location,
    channels: &Channels,
) {
    let is_new = |&channel: &_| worker().info(key_of(location, channel), now()).is_none();
    let count = each(channels).filter(is_new).count();
    if count > 0
        && let Some(budget) = caller.with_request(Context::budget)
    {
        Box::pin(budget::keep_to(
            &budget.new_channels,
            count,
            Resource::Memory,
        ))
        .await;
    }
}

/// [Follows](follow) a client's channels. The backend, not the store, knows whether they exist.
async fn follow_for(
    caller: &impl Caller,
    location: &Location,
    backend: &dyn Backend,
    channels: &Channels,
    position: Option<&Position>,
    terms: &mut Admission,
) -> Result<Vec<Following>, Failure> {
    let budget = caller.own_request().and_then(budget::of_stream);
    let budget = budget.as_deref();
    if let Some((request, budget)) = caller.own_request().zip(budget) {
        budget::take_remote_channels(request, budget, channels.len())?;
    }
    if std::mem::take(&mut terms.existing_only) {
        let found = budget::ask_for_each(budget, each(channels), |it| backend.info(it)).await?;
        if found.iter().any(Option::is_none) {
            return Err(Refusal::NoSuchChannel.into());
        }
    }
    // The variables in these settings may have values only for publishers, so a failure here
    // means the default.
    let retention = caller.with_request(retention).and_then(Result::ok);
    let retention = retention.unwrap_or(DEFAULT_RETENTION);
    follow(budget, location, backend, channels, position, retention).await
}

/// Has the backend feed the channels into the store. `retention` is for messages that reach it
/// from outside nginx.
pub(super) async fn follow(
    budget: Option<&Budget>,
    location: &Location,
    backend: &dyn Backend,
    channels: &Channels,
    position: Option<&Position>,
    retention: Retention,
) -> Result<Vec<Following>, Failure> {
    let follow = |(index, channel)| {
        let interest = Interest {
            position: position.and_then(|it| it.last_delivered(index)),
            channel_timeout: *location.channel.timeout,
            idle_timeout: *location.backend.idle_timeout,
            retention: retention_options(location, retention),
        };
        backend.follow(channel, interest)
    };
    let followings = budget::ask_for_each(budget, each(channels).enumerate(), follow).await?;
    if let Some(position) = position.filter(|it| it.channels() > 1) {
        (backend.reach_second(&Vec::from_iter(each(channels)), position)).await?;
    }
    Ok(followings)
}

/// Joins a private channel, which it returns, and has the subscribers of `asked` describe themselves there.
async fn inquire(
    caller: &impl Caller,
    location: &Location,
    subscription: &Subscription,
    asked: &Channels,
) -> Result<Channels, Failure> {
    if let Some(budget) = caller.with_request(Context::budget) {
        budget::keep_to(&budget.inquiries, 1, Resource::Time).await;
    }
    let backend = backend::of(location);
    let number = match backend {
        Some(backend) => backend.open_inquiry().await?,
        None => u64::from_ne_bytes(random()),
    };
    let answers = Channels::one(META, answers_to(number).as_bytes());
    let (start, terms) = (Some(&Position::start(1)), Admission::default());
    let followings = match backend {
        Some(backend) => follow(None, location, backend, &answers, start, META_RETENTION).await?,
        None => Vec::new(),
    };
    join(location, subscription, &answers, start, &terms, followings)?;
    for channel in each(&wildcard::logs(location, asked)) {
        match backend {
            Some(backend) => backend.inquire(channel, number).await?,
            None => inquiry::ask(key_of(location, channel), number)?,
        }
    }
    Ok(answers)
}
