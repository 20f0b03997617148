//! Publishing, reading a channel's info and deleting it, over HTTP.

use nchan_protocol::channel::Channels;
use nchan_protocol::info::Format;
use nchan_protocol::{ChannelInfo, Message};
use nchan_store::{Counter, Retention};

use super::hooks::{self, Verdict};
use super::{Facts, Failure, address, events, respond, token};
use crate::config::channel::Role;
use crate::config::message::{Number, parse_buffer_length, parse_timeout};
use crate::delivery::{with_batch, worker};
use crate::nginx::log::Level;
use crate::nginx::subrequest::Payload;
use crate::nginx::{Method, Outcome, Request, now};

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

/// A message without a body, with the content type and event name that the request gives it.
pub fn labels(request: &Request) -> Message<'_> {
    let event = match *request.location().message.event {
        [] => request.header("X-EventSource-Event").unwrap_or_default(),
        event => event,
    };
    Message {
        content_type: request.header("Content-Type").unwrap_or_default(),
        event,
        ..Message::default()
    }
}

pub async fn serve(
    request: &Request,
    method: Method,
    retention: Retention,
) -> Result<Outcome, Failure> {
    let location = request.location();
    Facts::update(request, |facts| facts.publisher_type = Some("http"));
    let channels = address::channels(request, Role::Publisher)?;
    token::permit(request, Role::Publisher, &channels)?;
    if matches!(method, Method::Post | Method::Put) {
        request.read_body().await?;
    }
    hooks::authorize_publisher(request).await?;
    let info = match method {
        Method::Get => location.info(&channels).await?,
        Method::Delete => {
            let info = Box::pin(location.delete(&channels)).await?;
            events::emit(request, events::DELETE);
            info
        }
        _ => return publish(request, &channels, retention).await,
    };
    let info = info.ok_or(Failure::Empty(404))?;
    Facts::update(request, |facts| facts.info = info);
    Ok(report(request, 200, &info))
}

async fn publish(
    request: &Request,
    channels: &Channels,
    retention: Retention,
) -> Result<Outcome, Failure> {
    // nginx closes the body's file once the hook has taken it.
    let body = &request.body().map_err(|error| {
        request.log(
            Level::Error,
            format_args!("cannot read the request's body: {error}"),
        );
        Failure::Page(500)
    })?;
    let verdict = hooks::vet(request, Payload::RequestBody).await?;
    let message = match &verdict {
        Verdict::Keep => Message {
            body,
            ..labels(request)
        },
        Verdict::Replace { body, content_type } => Message {
            body,
            content_type,
            ..labels(request)
        },
        Verdict::Drop => return Ok(respond(request, 204, "", b"")),
    };
    let info = request
        .location()
        .publish(channels, message, retention)
        .await?
        .settle()
        .await?;
    worker().count(Counter::Published, 1);
    Facts::update(request, |facts| facts.published(info));
    events::emit(request, events::PUBLISH);
    Ok(report(
        request,
        if info.subscribers > 0 { 201 } else { 202 },
        &info,
    ))
}

fn report(request: &Request, status: u16, info: &ChannelInfo) -> Outcome {
    let format = Format::negotiate(&request.header_list("Accept"));
    with_batch(|batch| {
        format.channel(info, now(), batch.buffer());
        respond(request, status, format.content_type(), batch.buffer())
    })
}
