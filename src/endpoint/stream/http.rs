//! Streams that are one long HTTP response: EventSource, chunked, multipart and raw.

use std::rc::Rc;
use std::time::Duration;

use nchan_connection::Timeouts;
use nchan_hub::{Batch, Framing, Progress};
use nchan_protocol::Position;
use nchan_protocol::transport::{
    Boundary, EVENTSOURCE_GREETING, EVENTSOURCE_PROMPT_RETRY, Encoding, Ending, Transport,
    eventsource_id, eventsource_ping,
};
use nchan_store::Departure;

use super::driver::{Protocol, Stream, TURN, refuse_subrequest};
use super::outgoing::Outgoing;
use super::share::Share;
use crate::broker::{Context, Failure, budget};
use crate::config::Location;
use crate::endpoint::{cors, reply, subscriber};
use crate::nginx::client::{Filters, Gone};
use crate::nginx::{Outcome, Request, random};

const EVENT_STREAM: &[u8] = b"text/event-stream; charset=utf-8";

struct HttpStream {
    transport: Transport,
    boundary: Option<Box<Boundary>>,
    /// For one of the streams of an HTTP/2 or HTTP/3 connection.
    share: Option<Box<Share>>,
    outgoing: Outgoing<Self>,
}

pub async fn serve(
    request: &Request,
    transport: Transport,
    position: Option<Position>,
) -> Result<Outcome, Failure> {
    refuse_subrequest(request)?;
    let subscribe = async {
        let admitted = subscriber::admit(request, transport).await?;
        subscriber::subscribe(request, transport, admitted, position).await
    };
    let subscribed = match subscribe.await {
        Err(failure @ Failure::Page(503)) if transport == Transport::EventSource => {
            failure.count();
            return Ok(ask_to_retry(request));
        }
        subscribed => subscribed?,
    };
    if subscribed.membership.member().subscription.is_at_the_end() {
        cors::allow(request);
        return Ok(subscriber::answer_after_the_end(request));
    }
    let boundary = (transport == Transport::Multipart).then(|| Box::new(Boundary::new(random())));
    let content_type = match &boundary {
        Some(boundary) => &boundary.content_type()[..],
        None if transport == Transport::EventSource => EVENT_STREAM,
        None => b"",
    };
    if transport != Transport::EventSource {
        reply::sandbox(request);
    }
    let mut filters = Filters::All;
    if transport == Transport::Chunked {
        request.announce_chunks();
        filters = Filters::WriteOnly;
    }
    // Or an nginx in front of this one would hold messages back until its buffer is full.
    request.add_static_header("X-Accel-Buffering", "no");
    cors::allow(request);
    request.start_stream(200, content_type)?;
    let share = budget::of_stream(request).map(|it| Box::new(Share::new(it)));
    let protocol = HttpStream {
        transport,
        boundary,
        share,
        outgoing: Outgoing::default(),
    };
    let open = |subscription| Stream::open(request, filters, subscription, protocol);
    Ok(Outgoing::open(subscribed, open, |it| {
        (&it.protocol.outgoing, it.protocol.framing(it.location))
    }))
}

/// A browser's EventSource gives up for good at any status but 200, and comes back after a stream
/// that ends.
fn ask_to_retry(request: &Request) -> Outcome {
    let mut body = Vec::new();
    Encoding::EventSource { event: b"" }.ending(Ending::Restart, &mut body);
    request.add_static_header("Cache-Control", "no-store");
    reply::respond(request, 200, EVENT_STREAM, &body)
}

impl HttpStream {
    #[inline]
    fn framing(&self, location: &'static Location) -> Framing<'_> {
        let encoding = match self.transport {
            Transport::EventSource => Encoding::EventSource {
                event: *location.message.event,
            },
            Transport::Chunked => Encoding::Chunked,
            Transport::Multipart => Encoding::Multipart {
                compound: *location.subscriber.compound_etag,
            },
            _ => Encoding::Raw {
                separator: &location.subscriber.separator,
            },
        };
        let boundary = self.boundary.as_deref();
        Framing { encoding, boundary }
    }
}

impl Protocol for HttpStream {
    fn timeouts(&self, location: &Location) -> Timeouts {
        Timeouts {
            send: location.core.send_timeout,
            idle: *location.subscriber.timeout,
            ping: match self.transport {
                Transport::EventSource => *location.subscriber.eventsource_ping,
                _ => Duration::ZERO,
            },
            has_replies: false,
        }
    }

    fn describe(&self, context: &mut Context) {
        context.subscriber_type = Some(self.transport.name());
        self.outgoing.describe(context);
        context
            .message_id
            .take_if(|_| self.transport == Transport::Raw);
    }

    #[inline]
    fn share(&self) -> Option<&Share> {
        self.share.as_deref()
    }

    fn greet(&self, location: &Location, out: &mut Vec<u8>) {
        if self.transport == Transport::EventSource {
            out.extend_from_slice(EVENTSOURCE_GREETING);
            // A browser's own pause would outlast the default grace time.
            if location.has_presence() {
                out.extend_from_slice(EVENTSOURCE_PROMPT_RETRY);
            }
        } else if let Some(boundary) = &self.boundary {
            boundary.opening(out);
        }
    }

    #[inline]
    fn gather(stream: &Stream<Self>, batch: &mut Batch) -> Progress {
        let this = &stream.protocol;
        let limit = match &this.share {
            Some(share) => budget::output_limit(&share.budget, TURN),
            None => TURN,
        };
        this.outgoing
            .gather(stream, this.framing(stream.location), limit, batch)
    }

    fn write_ping(stream: &Stream<Self>, out: &mut Vec<u8>) {
        let settings = &stream.location.subscriber;
        out.extend(eventsource_ping(
            *settings.ping_comment,
            *settings.ping_event,
            *settings.ping_data,
        ));
    }

    fn write_ending(stream: &Stream<Self>, ending: Ending, out: &mut Vec<u8>) {
        let this = &stream.protocol;
        // Without an id, a browser would come back as a newcomer and miss what is published meanwhile.
        if ending == Ending::Restart
            && this.transport == Transport::EventSource
            && this.outgoing.lacks_id()
            && let Some(start) = stream.subscription.starting_position()
        {
            eventsource_id(&start, out);
        }
        this.framing(stream.location).encoding.ending(ending, out);
    }

    fn on_readable(stream: &Rc<Stream<Self>>) {
        match stream.client.discard_input() {
            Ok(true) => stream.note_input(),
            Ok(false) => {}
            Err(Gone) => stream.abort(Departure::Client),
        }
    }

    fn on_paused(stream: &Rc<Stream<Self>>) {
        if let Some(share) = &stream.protocol.share {
            let charge = share.budget.output.charge(stream.client.unsent_size());
            share.charge.set(Some(charge));
        }
    }

    fn on_resumed(stream: &Rc<Stream<Self>>) {
        if let Some(share) = &stream.protocol.share {
            share.charge.take();
        }
    }

    fn on_closed(stream: &Rc<Stream<Self>>) {
        stream.protocol.outgoing.close();
    }
}
