//! nchan's own WebSocket: it gets the messages of the channels that its request names, publishes
//! what the client sends, or both.

use std::rc::Rc;

use nchan_connection::Budget;
use nchan_hub::{Batch, Progress};
use nchan_protocol::info::Format;
use nchan_protocol::transport::Transport;
use nchan_protocol::websocket::{BINARY_CONTENT_TYPE, Close};
use nchan_protocol::{ChannelInfo, Message, Position};
use nchan_store::{Resource, Retention};
use smallvec::SmallVec;

use super::driver::{AT_ONCE, Answers, Incoming, Session, Socket, WebSocket, close_frame};
use super::handshake::{negotiate, switch_protocols};
use crate::broker::{self, Access, Admitted, Context, Failure, Publisher, Receipt, budget};
use crate::config::Located;
use crate::config::endpoint::Kinds;
use crate::delivery::Subscription;
use crate::endpoint::stream::{Outgoing, TURN, refuse_subrequest};
use crate::endpoint::{publisher, subscriber};
use crate::nginx::executor::Slice;
use crate::nginx::{Outcome, Request, now};

const TRANSPORT: Transport = Transport::WebSocket;

struct Plain {
    outgoing: Outgoing<WebSocket<Self>>,
    publishing: Option<Box<Publishing>>,
}

/// What the handshake settled for the messages that the client publishes.
struct Publishing {
    publisher: Publisher,
    content_type: Box<[u8]>,
    event: Box<[u8]>,
    /// How each message is acknowledged. Only a socket that does not subscribe has that done.
    acknowledgement: Option<Format>,
}

/// Publishes that a backend has yet to confirm, in order.
#[derive(Default)]
struct Unconfirmed {
    receipts: Vec<Receipt>,
    size: usize,
}

/// `retention` is there if the location takes publishers of any kind.
pub async fn serve(
    request: &Request,
    position: Option<Position>,
    retention: Option<Retention>,
) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let kinds = request.location().endpoint.kinds;
    let retention = retention.filter(|_| kinds.contains(Kinds::WEBSOCKET_PUBLISHER));
    if !kinds.contains(Kinds::WEBSOCKET) {
        return serve_publisher(request, retention.ok_or(Failure::FORBIDDEN)?).await;
    }
    let handshake = negotiate(request)?;
    let admitted = subscriber::admit(request, TRANSPORT).await?;
    let mut publishing = None;
    if let Some(retention) = retention {
        match Box::pin(admitted.extend(request, Access::Publish)).await {
            Ok(admitted) => publishing = Some(Publishing::new(request, admitted, retention, None)),
            // It may still listen.
            Err(failure) if failure.status() == Some(403) => {}
            Err(failure) => return Err(failure),
        }
    }
    let subscribed = subscriber::subscribe(request, TRANSPORT, admitted, position).await?;
    switch_protocols(request, &handshake)?;
    let session = Plain {
        outgoing: Outgoing::default(),
        publishing,
    };
    let open = |subscription| WebSocket::open(request, &handshake, subscription, session);
    Ok(Outgoing::open(subscribed, open, |it| {
        (&it.protocol.session.outgoing, it.protocol.framing())
    }))
}

async fn serve_publisher(request: &Request, retention: Retention) -> Result<Outcome, Failure> {
    let handshake = negotiate(request)?;
    Context::update(request, |context| {
        context.subscriber_type = Some(TRANSPORT.name());
        context.publisher_type = Some(TRANSPORT.name());
    });
    let admitted = broker::admit(request, Access::Publish).await?;
    switch_protocols(request, &handshake)?;
    let format = Format::negotiate(&request.header_list("Accept"));
    let session = Plain {
        outgoing: Outgoing::default(),
        publishing: Some(Publishing::new(request, admitted, retention, Some(format))),
    };
    Ok(WebSocket::open(request, &handshake, Subscription::open(TRANSPORT), session).1)
}

impl Publishing {
    fn new(
        request: &Request,
        admitted: Admitted,
        retention: Retention,
        acknowledgement: Option<Format>,
    ) -> Box<Self> {
        let headers = publisher::headers(request);
        Box::new(Self {
            publisher: Publisher::new(admitted, retention),
            content_type: headers.content_type.into(),
            event: headers.event.into(),
            acknowledgement,
        })
    }

    #[inline]
    fn message<'a>(&'a self, Incoming { body, is_binary }: Incoming<'a>) -> Message<'a> {
        Message {
            body,
            content_type: if is_binary {
                BINARY_CONTENT_TYPE
            } else {
                &self.content_type
            },
            event: &self.event,
            ..Message::default()
        }
    }

    async fn confirm(
        &self,
        socket: &Rc<Socket<Plain>>,
        receipt: Receipt,
        out: &mut Vec<u8>,
    ) -> Result<(), Close> {
        let confirmed = self.publisher.confirm(socket, receipt).await;
        self.acknowledge(&[confirmed.map_err(close_frame)?], out);
        Ok(())
    }

    #[inline]
    fn acknowledge(&self, infos: &[ChannelInfo], out: &mut Vec<u8>) {
        if let Some(format) = self.acknowledgement {
            format.channel_frames(infos, now(), out);
        }
    }
}

impl Session for Plain {
    type Pending = Unconfirmed;

    fn max_message(&self) -> Option<usize> {
        self.publishing.as_ref().map(|_| usize::MAX)
    }

    fn has_costly_messages(&self) -> bool {
        (self.publishing.as_ref()).is_some_and(|it| it.publisher.is_costly())
    }

    fn takes_several(&self) -> bool {
        (self.publishing.as_ref()).is_some_and(|it| it.publisher.is_direct())
    }

    fn try_messages(&self, messages: &[Incoming<'_>], answers: &mut Vec<u8>) -> usize {
        let mut infos = SmallVec::<_, AT_ONCE>::new();
        if let Some(publishing) = &self.publishing {
            let messages = messages.iter().map(|&it| publishing.message(it));
            (publishing.publisher).try_publish_all(messages, |info| infos.push(info));
            publishing.acknowledge(&infos, answers);
        }
        infos.len()
    }

    async fn on_message(
        socket: &Rc<Socket<Self>>,
        incoming: Incoming<'_>,
        pending: &mut Unconfirmed,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close> {
        let publishing = socket
            .protocol
            .session
            .publishing
            .as_ref()
            .ok_or(Close::FORBIDDEN)?;
        let session = &socket.protocol.session;
        if session.takes_several() && session.try_messages(&[incoming], answers.buffer()) > 0 {
            return Ok(());
        }
        let message = publishing.message(incoming);
        let Some(receipt) = publishing
            .publisher
            .publish(socket, message)
            .await
            .map_err(close_frame)?
        else {
            return Ok(());
        };
        if receipt.size() == 0 {
            return publishing.confirm(socket, receipt, answers.buffer()).await;
        }
        pending.size += receipt.size();
        pending.receipts.push(receipt);
        if pending.size > Budget::UNCONFIRMED {
            budget::count_wait(Resource::Memory);
            Self::settle(socket, pending, answers).await?;
        }
        Ok(())
    }

    async fn settle(
        socket: &Rc<Socket<Self>>,
        pending: &mut Unconfirmed,
        answers: &mut Answers<'_, Self>,
    ) -> Result<(), Close> {
        if let Some(publishing) = &socket.protocol.session.publishing {
            pending.size = 0;
            let is_long = pending.receipts.len() > 1 && publishing.publisher.is_costly();
            let mut slice = is_long.then(Slice::start);
            for receipt in pending.receipts.drain(..) {
                if let Some(slice) = &mut slice {
                    slice.pace().await;
                }
                publishing
                    .confirm(socket, receipt, answers.buffer())
                    .await?;
            }
        }
        Ok(())
    }

    #[inline]
    fn gather(socket: &Socket<Self>, batch: &mut Batch) -> Progress {
        let protocol = &socket.protocol;
        protocol
            .session
            .outgoing
            .gather(socket, protocol.framing(), TURN, batch)
    }

    fn describe(&self, context: &mut Context) {
        if let Some(publishing) = &self.publishing {
            publishing.publisher.describe(context);
            if publishing.acknowledgement.is_some() {
                return context.publisher_type = Some(TRANSPORT.name());
            }
        }
        self.outgoing.describe(context);
    }

    fn on_closed(socket: &Rc<Socket<Self>>) {
        socket.protocol.session.outgoing.close();
    }
}
