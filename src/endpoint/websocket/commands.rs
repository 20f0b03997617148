//! A WebSocket that subscribes and publishes by command. Commands are answered in order.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::UNIX_EPOCH;

use nchan_connection::Budget;
use nchan_hub::{Batch, Progress, SentId};
use nchan_protocol::command::{self, Action, Command, Post, Reference};
use nchan_protocol::envelope::Removal;
use nchan_protocol::history::{Page, Query};
use nchan_protocol::presence::Wish;
use nchan_protocol::transport::Transport;
use nchan_protocol::websocket::{Close, Handshake, Subprotocol};
use nchan_protocol::{ConnectionId, LabelsBuf, Message, MessageId, Position, envelope};
use nchan_store::{End, Resource};
use nchan_token::Grant;

use super::channels::{Added, CLOSED, Joined, Named};
use super::driver::{Answers, Incoming, Session, Socket, WebSocket};
use super::handshake::{negotiate, switch_protocols};
use crate::broker::{
    self, Access, Caller, Context, Failure, Publisher, Receipt, ReusedRequest, Saved, budget,
    presence, user,
};
use crate::config::envelope::Verbs;
use crate::delivery::Subscription;
use crate::endpoint::stream::{TURN, read_envelopes, refuse_subrequest, write_notice};
use crate::nginx::executor::{Slice, yield_now};
use crate::nginx::{Outcome, Request, random};

/// The largest command where none can carry a message.
const MAX_SUBSCRIBE: usize = 64 << 10;

struct Commands {
    verbs: Verbs,
    channels: Joined<Self>,
    /// Its messages have their ids in their envelopes, so this is only the last of any channel.
    sent_id: RefCell<SentId>,
    /// It has one once it has asked to be left out of a message's delivery, or named its client.
    id: Cell<Option<ConnectionId>>,
}

/// The publishes that a backend has yet to confirm, in order.
#[derive(Default)]
struct Unconfirmed {
    publishes: Vec<(Reference, Published)>,
    size: usize,
    /// What admits the publishes that follow each other.
    request: ReusedRequest,
}

struct Published {
    caller: Named<Commands>,
    publisher: Publisher,
    receipt: Receipt,
}

/// A command that has been carried out, or handed to a backend.
#[allow(clippy::large_enum_variant, reason = "it is only ever returned")]
enum Done {
    Plain,
    Pinged,
    Renewed(Rc<Grant>),
    Subscribed { start: Position, has_gap: bool },
    Published(Published),
    Stored(MessageId),
    Paged(Page),
}

/// The socket starts with no channel. Each command is authorized by itself.
pub fn serve(request: &Request, verbs: Verbs) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let handshake = Handshake {
        protocol: Some(Subprotocol::Json),
        ..negotiate(request)?
    };
    switch_protocols(request, &handshake)?;
    let session = Commands {
        verbs,
        channels: Joined::default(),
        id: Cell::new(None),
        sent_id: RefCell::new(SentId {
            position: Position::start(1),
            previous: None,
        }),
    };
    let subscription = Subscription::open(Transport::WebSocket);
    Ok(WebSocket::open(request, &handshake, subscription, session).1)
}

impl Session for Commands {
    type Pending = Unconfirmed;
    /// So that a client may repeat whatever it has had no answer to.
    const ANSWERS_BEFORE_RESTART: bool = true;

    fn max_message(&self) -> Option<usize> {
        Some(if self.verbs.publish {
            usize::MAX
        } else {
            MAX_SUBSCRIBE
        })
    }

    async fn on_message(
        socket: &Rc<Socket<Self>>,
        message: Incoming<'_>,
        pending: &mut Unconfirmed,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close> {
        if !socket.is_open() || socket.is_dismissed() {
            return Ok(());
        }
        let (reference, command) = command::parse(message.body);
        if !command
            .as_ref()
            .is_ok_and(|it| matches!(it.action, Action::Publish(_)))
        {
            Self::settle(socket, pending, answers).await?;
        }
        let outcome = match &command {
            Ok(command) => carry_out(socket, command, pending).await,
            Err(reason) => Err(Failure::text(400, reason.clone())),
        };
        match outcome {
            Ok(Done::Published(published)) => {
                pending.size +=
                    published.receipt.size() + published.publisher.size() + message.body.len();
                pending.publishes.push((reference, published));
                if pending.size > Budget::UNCONFIRMED {
                    budget::count_wait(Resource::Memory);
                    Self::settle(socket, pending, answers).await?;
                }
            }
            Ok(Done::Stored(id)) => reference.confirm(Some(&id.into()), answers.buffer()),
            Ok(Done::Subscribed { start, has_gap }) => {
                reference.confirm(Some(&start), answers.buffer());
                if let Some(command) = command.ok().filter(|_| has_gap) {
                    let notice = envelope::gap(command.channel.as_bytes());
                    write_notice(socket.protocol.framing(), &notice, answers.buffer());
                }
                answers.flush();
            }
            Ok(Done::Pinged) => {
                reference.pong(UNIX_EPOCH.elapsed().unwrap_or_default(), answers.buffer());
            }
            Ok(Done::Paged(page)) => {
                reference.page(&page, answers.buffer());
                answers.flush();
                // A page is far more work than the size of its command suggests.
                yield_now().await;
            }
            Ok(Done::Renewed(grant)) => {
                let is_granted = |id: &[u8]| grant.may_subscribe(id);
                Self::remove(socket, is_granted, Removal::Token, answers.buffer());
                reference.confirm(None, answers.buffer());
            }
            Ok(Done::Plain) => {
                Self::settle(socket, pending, answers).await?;
                reference.confirm(None, answers.buffer());
            }
            Err(failure) => {
                Self::settle(socket, pending, answers).await?;
                refuse(&reference, &failure, answers.buffer());
            }
        }
        Ok(())
    }

    async fn settle(
        _: &Rc<Socket<Self>>,
        pending: &mut Unconfirmed,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close> {
        (pending.size, pending.request) = Default::default();
        let mut slice = (pending.publishes.len() > 1).then(Slice::start);
        for (
            reference,
            Published {
                caller,
                publisher,
                receipt,
            },
        ) in pending.publishes.drain(..)
        {
            match publisher.confirm(&caller, receipt).await {
                Ok(info) => {
                    let id = (info.last_id.time != 0).then(|| info.last_id.into());
                    reference.confirm(id.as_ref(), answers.buffer());
                }
                Err(failure) => refuse(&reference, &failure, answers.buffer()),
            }
            if let Some(slice) = &mut slice {
                slice.pace().await;
            }
        }
        Ok(())
    }

    /// A DELETE or a final message ends just its own channel's subscription.
    fn gather(socket: &Socket<Self>, batch: &mut Batch) -> Progress {
        let (this, framing) = (&socket.protocol.session, socket.protocol.framing());
        if socket.location.has_presence() {
            match this.channels.gather_presence(TURN.bytes, batch) {
                Progress::CaughtUp => {}
                unfinished => return unfinished,
            }
        }
        let memberships = this.channels.all();
        let name = |index: usize| memberships[index].member().name.as_bytes();
        let sent_id = &mut this.sent_id.borrow_mut();
        let subscription = &socket.subscription;
        let progress = read_envelopes(
            subscription,
            framing,
            TURN,
            this.id.get(),
            sent_id,
            batch,
            |it| (name(it), 0),
        );
        let (index, notice) = match progress {
            Progress::Ended {
                index,
                end: End::Deleted,
            } => (index, envelope::deleted(name(index))),
            Progress::Ended { end: End::Lost, .. } => return progress,
            _ => match subscription.ended_channel() {
                Some(index) => (index, envelope::end(name(index))),
                None => return progress,
            },
        };
        write_notice(framing, &notice, batch.buffer());
        drop(memberships);
        this.channels.leave(index);
        Progress::Behind
    }

    fn leave(socket: &Socket<Self>, ids: &[Box<[u8]>], out: &mut Vec<u8>) {
        let is_spared = |id: &[u8]| ids.iter().all(|it| **it != *id);
        Self::remove(socket, is_spared, Removal::Kicked, out);
    }

    fn describe(&self, _: &mut Context) {}

    fn on_closed(socket: &Rc<Socket<Self>>) {
        socket.protocol.session.channels.close(socket);
    }
}

impl Commands {
    /// Ends the subscriptions to channel ids that are not to be kept, and appends their notices.
    fn remove(
        socket: &Socket<Self>,
        keep: impl Fn(&[u8]) -> bool,
        reason: Removal,
        out: &mut Vec<u8>,
    ) {
        for name in socket.protocol.session.channels.retain(keep) {
            let notice = envelope::unsubscribed(name.as_bytes(), reason);
            write_notice(socket.protocol.framing(), &notice, out);
        }
    }
}

async fn carry_out(
    socket: &Rc<Socket<Commands>>,
    Command { channel, action }: &Command<'_>,
    pending: &mut Unconfirmed,
) -> Result<Done, Failure> {
    let commands = &socket.protocol.session;
    let named = |access| Named::new(socket, channel, access);
    match action {
        Action::Ping => Ok(Done::Pinged),
        Action::Client(id) => {
            commands.id.set(Some(*id));
            Ok(Done::Plain)
        }
        Action::Token(token) => renew(socket, token).await,
        Action::Publish(post) if commands.verbs.publish => {
            publish(named(Access::Publish)?, post, pending).await
        }
        Action::Publish(_) => Err(Failure::text(403, "this location takes no publishes")),
        _ if !commands.verbs.subscribe => {
            Err(Failure::text(403, "this location takes no subscribers"))
        }
        Action::Subscribe { after, presence } => {
            subscribe(named(Access::Subscribe)?, after.clone(), *presence).await
        }
        Action::History(query) => Box::pin(history(named(Access::Subscribe)?, *query)).await,
        Action::Unsubscribe => match commands.channels.unsubscribe(socket, channel).await? {
            true => Ok(Done::Plain),
            false => Err(Failure::text(404, "not subscribed to this channel")),
        },
    }
}

async fn subscribe(
    named: Named<Commands>,
    after: Option<Position>,
    wish: Option<Wish>,
) -> Result<Done, Failure> {
    let socket = named.socket.clone();
    let channels = &socket.protocol.session.channels;
    if channels.index_of(&named.name).is_some() {
        return Err(Failure::text(409, "already subscribed to this channel"));
    }
    channels.check_room()?;
    let request = named.request()?;
    let admitted = broker::admit(&request, Access::Subscribe).await?;
    if let Some(wish) = wish {
        presence::check_wish(socket.location, admitted.channels(), wish)?;
    }
    let Added { index, has_gap } = channels.join(&*request, named, admitted, after).await?;
    if let Some(wish) = wish {
        channels.watch(index, wish);
    }
    let start = socket.subscription.resume_point(index).ok_or(CLOSED)?;
    Ok(Done::Subscribed { start, has_gap })
}

async fn history(named: Named<Commands>, query: Query) -> Result<Done, Failure> {
    let request = named.request()?;
    Context::update(&request, |it| it.subscriber_type = Some("history"));
    let admitted = broker::admit(&request, Access::Subscribe).await?;
    let page = broker::history(&request, &admitted, Some(named.name.as_bytes()), query).await?;
    Ok(Done::Paged(page))
}

async fn renew(socket: &Rc<Socket<Commands>>, token: &str) -> Result<Done, Failure> {
    let request = socket.with_request(Saved::of).ok_or(CLOSED)?.restore();
    let grant = user::renew(&request, token.trim().as_bytes()).await?;
    if !socket.is_open() {
        return Err(CLOSED);
    }
    socket.renew(grant.clone());
    Ok(Done::Renewed(grant))
}

async fn publish(
    caller: Named<Commands>,
    post: &Post<'_>,
    pending: &mut Unconfirmed,
) -> Result<Done, Failure> {
    let socket = &caller.socket;
    // Where there are tokens, the broker goes by their claims.
    let may_end = socket.protocol.session.verbs.end || socket.location.token.is_required();
    if post.message().labels.ends_log() && !may_end {
        let reason = "a final message needs \"final\" in nchan_websocket_commands";
        return Err(Failure::text(403, reason));
    }
    let request = (pending.request).for_name(socket.location, &caller.name, || caller.request())?;
    let admitted = broker::admit(request, Access::Publish).await?;
    let publisher = Publisher::for_command(admitted, request)?;
    let mut labels = LabelsBuf::from(post.message().labels);
    if !post.echo {
        let own = &socket.protocol.session.id;
        let id = own.get();
        let id = id.unwrap_or_else(|| ConnectionId::from_random(random()));
        own.set(Some(id));
        labels.set_except(id);
    }
    let message = Message {
        labels: labels.as_labels(),
        ..post.message()
    };
    // Its answer must not overtake those of earlier publishes.
    if pending.publishes.is_empty()
        && let Some(info) = publisher.try_publish(message)
    {
        return Ok(Done::Stored(info.last_id));
    }
    Ok(match publisher.publish(request, message).await? {
        Some(receipt) => Done::Published(Published {
            caller,
            publisher,
            receipt,
        }),
        None => Done::Plain,
    })
}

fn refuse(reference: &Reference, failure: &Failure, answers: &mut Vec<u8>) {
    failure.count();
    let (status, reason) = failure.explain();
    reference.refuse(status, &reason, answers);
}
