//! The channels of a WebSocket whose client names them one at a time.
//!
//! Each is judged on a copy of the handshake's request, so that variables, hooks and limits work as
//! for a request of its own.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

use nchan_connection::Budget;
use nchan_hub::{Batch, Progress};
use nchan_protocol::Position;
use nchan_protocol::channel::MAX_CHANNELS;
use nchan_protocol::presence::Wish;

use super::driver::{Session, Socket};
use crate::broker::{
    self, Access, Admitted, Caller, Context, Failure, Member, Membership, Saved, Wakeable, budget,
};
use crate::config::Location;
use crate::delivery::Subscription;
use crate::nginx::executor::{Slice, spawn};
use crate::nginx::exit::Unfinished;
use crate::nginx::{DetachedRequest, Request};

/// The socket has ended while an operation was waiting.
pub const CLOSED: Failure = Failure::Empty(503);

/// A socket's memberships, in the order of its subscription's channels.
pub struct Joined<S: Session>(RefCell<Vec<Membership<Named<S>>>>);

/// The socket as the caller of one operation on one channel.
pub struct Named<S: Session> {
    pub socket: Rc<Socket<S>>,
    /// The client's name for the channel.
    pub name: Rc<str>,
    access: Access,
    has_hooks: bool,
    /// For a subscription, the index of its channel.
    index: Cell<usize>,
    /// The socket's connection may be gone by the time that it leaves.
    budget: Option<Rc<Budget>>,
}

/// A channel that has just been joined.
pub struct Added {
    pub index: usize,
    pub has_gap: bool,
}

impl<S: Session> Default for Joined<S> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<S: Session> Joined<S> {
    pub fn all(&self) -> Ref<'_, Vec<Membership<Named<S>>>> {
        self.0.borrow()
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.all().iter().position(|it| *it.member().name == *name)
    }

    /// Call it before admission, so that no hook is asked in vain.
    pub fn check_room(&self) -> Result<(), Failure> {
        if self.all().len() < MAX_CHANNELS {
            return Ok(());
        }
        let reason = format!("a socket has at most {MAX_CHANNELS} channels");
        Err(Failure::text(403, reason))
    }

    /// `caller` is what was admitted. The channel's messages come with the socket's next turn.
    pub async fn join(
        &self,
        caller: &impl Caller,
        named: Named<S>,
        admitted: Admitted,
        after: Option<Position>,
    ) -> Result<Added, Failure> {
        let socket = named.socket.clone();
        let subscribed = broker::subscribe(caller, named, admitted, after).await?;
        if !socket.is_open() {
            return Err(CLOSED);
        }
        let (index, has_gap) = (self.all().len(), !subscribed.gaps.is_empty());
        subscribed.membership.member().index.set(index);
        let mut memberships = self.0.borrow_mut();
        if memberships.is_empty() {
            // Many sockets never have a second.
            memberships.reserve_exact(1);
        }
        memberships.push(subscribed.membership);
        socket.subscription.wake();
        Ok(Added { index, has_gap })
    }

    /// See [`Membership::watch`].
    pub fn watch(&self, index: usize, wish: Wish) {
        let membership = &mut self.0.borrow_mut()[index];
        let Named { socket, name, .. } = membership.member();
        let (name, framing) = (name.clone(), socket.protocol.framing());
        membership.watch(Some(name.as_bytes()), wish, framing);
    }

    /// See [`Membership::gather_presence`].
    pub fn gather_presence(&self, limit: usize, batch: &mut Batch) -> Progress {
        let all = self.all();
        let mut each = all.iter().map(|it| it.gather_presence(limit, batch));
        let unfinished = each.find(|progress| *progress != Progress::CaughtUp);
        unfinished.unwrap_or(Progress::CaughtUp)
    }

    /// Leaves a channel at the client's wish. Returns whether it had joined that.
    pub async fn unsubscribe(&self, socket: &Socket<S>, name: &str) -> Result<bool, Failure> {
        if socket.location.hooks.unsubscribe.is_some()
            && let Some(budget) = socket.client.connection_value::<Rc<Budget>>()
        {
            budget::room_for_calls(&budget).await;
        }
        if !socket.is_open() {
            return Err(CLOSED);
        }
        Ok(self.index_of(name).map(|index| self.leave(index)).is_some())
    }

    pub fn leave(&self, index: usize) {
        let mut memberships = self.0.borrow_mut();
        let membership = memberships.remove(index);
        for later in &memberships[index..] {
            later.member().index.update(|index| index - 1);
        }
        drop(memberships);
        membership.leave_now();
    }

    /// Leaves the channels whose ids are not to be kept, and returns the client's names for them.
    pub fn retain(&self, keep: impl Fn(&[u8]) -> bool) -> Vec<Rc<str>> {
        let is_unwanted = |it: &Membership<_>| !it.channels().ids().all(&keep);
        let leave_next = || {
            let index = self.all().iter().position(is_unwanted)?;
            let name = self.all()[index].member().name.clone();
            self.leave(index);
            Some(name)
        };
        std::iter::from_fn(leave_next).collect()
    }

    /// For [`Session::on_closed`]. Up to 255 hooks and events are too many for one go, so it leaves
    /// in the background.
    pub fn close(&self, socket: &Socket<S>) {
        let memberships = self.0.take();
        let hooks = &socket.location.hooks;
        if hooks.unsubscribe.is_none() && hooks.events_channel.is_none() {
            return;
        }
        socket.client.save_request_at_close();
        let unfinished = Unfinished::new();
        spawn(async move {
            let (_unfinished, mut slice) = (unfinished, Slice::start());
            for membership in memberships {
                if let Some(budget) = &membership.member().budget {
                    budget.queued_calls.available().await;
                }
                drop(membership);
                slice.pace().await;
            }
        })
        .detach();
    }
}

impl<S: Session> Named<S> {
    pub fn new(socket: &Rc<Socket<S>>, name: &str, access: Access) -> Result<Self, Failure> {
        if name.len() as u64 > *socket.location.channel.max_id_length {
            return Err(Failure::text(403, "the channel's name is too long"));
        }
        Ok(Self {
            socket: socket.clone(),
            name: name.into(),
            access,
            has_hooks: true,
            index: Cell::new(0),
            budget: socket.client.connection_value(),
        })
    }

    /// For a channel that the application does not know of.
    pub fn without_hooks(self) -> Self {
        Self {
            has_hooks: false,
            ..self
        }
    }

    /// A request of the operation's own.
    pub fn request(&self) -> Result<DetachedRequest, Failure> {
        Ok(self.with_request(Saved::of).ok_or(CLOSED)?.restore())
    }
}

impl<S: Session> Caller for Named<S> {
    fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        if !self.has_hooks {
            return None;
        }
        self.socket.with_request(|request| {
            Context::update(request, |context| {
                context.command_channel = Some(self.name.clone());
                context.budget.clone_from(&self.budget);
                if self.access == Access::Publish {
                    context.publisher_type = context.subscriber_type.take();
                }
            });
            work(request)
        })
    }
}

impl<S: Session> Wakeable for Named<S> {
    fn waker(&self) -> impl Fn() + Clone + 'static + use<S> {
        self.socket.waker()
    }
}

impl<S: Session> Member for Named<S> {
    fn location(&self) -> &'static Location {
        self.socket.location
    }

    fn subscription(&self) -> &Subscription {
        &self.socket.subscription
    }

    /// A socket that has ended has left all of its channels.
    fn index(&self) -> Option<usize> {
        self.socket.is_open().then(|| self.index.get())
    }
}
