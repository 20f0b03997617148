//! From a request to a stream.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use nchan_hub::Trail;
use nchan_protocol::Position;
use nchan_protocol::transport::Boundary;
use nchan_protocol::websocket::{Handshake, Offer, Subprotocol};
use nchan_store::Retention;

use super::commands::Commands;
use super::websocket::{Publisher, Socket};
use super::{Extras, Phase, Stream};
use crate::config::channel::Role;
use crate::config::endpoint::Kinds;
use crate::config::envelope::Verbs;
use crate::delivery::{self, Subscription};
use crate::endpoint::subscriber::{Member, Transport, admit, channels};
use crate::endpoint::{Facts, Failure, address, cors, events, hooks, token};
use crate::nginx::client::Client;
use crate::nginx::log::Level;
use crate::nginx::{Outcome, Request, random};

/// A stream takes its connection over, which is not a subrequest's to give.
fn refuse_subrequest(request: &Request) -> Result<(), Failure> {
    if request.parent().is_none() {
        return Ok(());
    }
    request.log(
        Level::Error,
        format_args!("a subrequest can subscribe only by polling"),
    );
    Err(Failure::FORBIDDEN)
}

pub async fn serve(
    request: &Request,
    transport: Transport,
    position: Option<Position>,
) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let member = admit(
        request,
        transport,
        channels(request, transport)?,
        position,
        || {},
    )
    .await?;
    let boundary = (transport == Transport::Multipart).then(|| Boundary::new(random()));
    let content_type = match transport {
        Transport::EventSource => b"text/event-stream; charset=utf-8".to_vec(),
        _ => boundary
            .map(|boundary| boundary.content_type())
            .unwrap_or_default(),
    };
    if transport == Transport::Chunked {
        request.announce_chunks();
    }
    cors::allow(request);
    request.start_stream(200, &content_type)?;
    let extras = Extras {
        boundary,
        ..Extras::default()
    };
    Ok(open(request, transport, Some(member), Socket::default(), extras).1)
}

/// `retention` is there if the location takes publishers of any kind.
pub async fn serve_websocket(
    request: &Request,
    position: Option<Position>,
    retention: Option<Retention>,
) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let kinds = request.location().endpoint.kinds;
    if !kinds.intersects(Kinds::WEBSOCKET | Kinds::WEBSOCKET_PUBLISHER) {
        return Err(Failure::FORBIDDEN);
    }
    let subscribes = kinds.contains(Kinds::WEBSOCKET);
    let publisher = match retention.filter(|_| kinds.contains(Kinds::WEBSOCKET_PUBLISHER)) {
        Some(retention) => {
            let channels = address::channels(request, Role::Publisher)?;
            match token::permit(request, Role::Publisher, &channels) {
                Ok(()) => Some(Publisher::new(request, channels, retention, !subscribes)),
                // Its token may still let it listen.
                Err(_) if subscribes => None,
                Err(failure) => return Err(failure),
            }
        }
        None => None,
    };
    let handshake = handshake(request)?;
    let member = if subscribes {
        let channels = channels(request, Transport::WebSocket)?;
        Some(admit(request, Transport::WebSocket, channels, position, || {}).await?)
    } else {
        let name = Some(Transport::WebSocket.name());
        Facts::update(request, |facts| {
            (facts.subscriber_type, facts.publisher_type) = (name, name)
        });
        hooks::authorize_publisher(request).await?;
        None
    };
    let extras = Extras {
        publisher,
        ..Extras::default()
    };
    accept(request, &handshake, member, extras)
}

/// The socket starts with no channel. Each command is authorized by itself.
pub fn serve_commands(request: &Request, verbs: Verbs) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let handshake = Handshake {
        protocol: Some(Subprotocol::Json),
        ..handshake(request)?
    };
    let extras = Extras {
        commands: Some(Box::new(Commands::new(verbs))),
        ..Extras::default()
    };
    accept(request, &handshake, None, extras)
}

fn accept(
    request: &Request,
    handshake: &Handshake,
    member: Option<Member>,
    extras: Extras,
) -> Result<Outcome, Failure> {
    switch_protocols(request, handshake)?;
    let early_input = Client::take_early_input(request);
    let (stream, outcome) = open(
        request,
        Transport::WebSocket,
        member,
        Socket::new(handshake),
        extras,
    );
    if !early_input.is_empty() {
        stream.receive(early_input);
    }
    Ok(outcome)
}

pub fn switch_protocols(request: &Request, handshake: &Handshake) -> Result<(), Outcome> {
    request.add_header("Upgrade", "websocket");
    request.add_header("Sec-WebSocket-Accept", handshake.accept);
    if let Some(protocol) = handshake.protocol {
        request.add_header("Sec-WebSocket-Protocol", protocol.name());
    }
    if let Some(extensions) = &handshake.extensions {
        request.add_header("Sec-WebSocket-Extensions", extensions);
    }
    cors::allow(request);
    request.start_stream(101, b"")
}

pub fn handshake(request: &Request) -> Result<Handshake, Failure> {
    let offer = Offer {
        version: request.header("Sec-WebSocket-Version"),
        key: request.header("Sec-WebSocket-Key"),
        protocols: &request.header_list("Sec-WebSocket-Protocol"),
        extensions: &request.header_list("Sec-WebSocket-Extensions"),
    };
    Handshake::new(offer, delivery::main().deflate.window_bits)
        .map_err(|error| Failure::text(400, error.text()))
}

fn open(
    request: &Request,
    transport: Transport,
    member: Option<Member>,
    socket: Socket,
    mut extras: Extras,
) -> (Rc<Stream>, Outcome) {
    let location = request.location();
    let position = member
        .as_ref()
        .map_or_else(|| Position::start(1), Member::start);
    let previous = delivery::main()
        .uses_previous_id
        .then(|| Box::new(position.clone()));
    let lacks_id = member
        .as_ref()
        .is_some_and(|member| member.position.is_none());
    let (channels, subscription) = match member {
        Some(member) => {
            extras.gaps.set(member.gaps.into());
            (Some(member.channels), member.subscription)
        }
        None => (None, Subscription::open(transport)),
    };
    if channels.is_some() {
        events::emit(request, events::ENQUEUE);
        *extras.announcement.get_mut() = location
            .hooks
            .subscribe
            .map(|hook| hooks::notify(request, hook, None));
    }
    let has_deadlines = extras.deadlines.start(location, transport);
    extras.grant = token::grant(request);
    let has_extras = has_deadlines
        || extras.grant.is_some()
        || extras.commands.is_some()
        || !extras.gaps.get_mut().is_empty()
        || extras.boundary.is_some()
        || extras.publisher.is_some()
        || extras.announcement.get_mut().is_some();
    let (stream, outcome) = Client::adopt(request, |client| Stream {
        client,
        location,
        transport,
        phase: Cell::new(Phase::New),
        is_dismissed: Cell::new(false),
        is_timer_due: Cell::new(false),
        lacks_id: Cell::new(lacks_id),
        has_delivered: Cell::new(false),
        subscription,
        channels,
        trail: RefCell::new(Trail { position, previous }),
        socket,
        extras: has_extras.then(|| Box::new(extras)),
    });
    stream.subscription.report_to(stream.clone());
    stream.subscription.wake();
    stream.set_timer();
    (stream, outcome)
}
