//! Publishing, reading a channel's state and deleting it, over HTTP.

use std::borrow::Cow;

use nchan_protocol::info::Format;
use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, LabelsBuf, Message};
use nchan_store::Retention;

use super::pusher::copies;
use super::reply::respond;
use super::subscriber::FINAL_HEADER;
use crate::broker::{self, Access, Admitted, Context, Failure, Publisher, channel};
use crate::config::Located;
use crate::delivery::with_batch;
use crate::nginx::executor::yield_now;
use crate::nginx::log::Level;
use crate::nginx::{Method, Outcome, Request, now};

/// A message without a body, with the content type and event name that the request gives it.
pub fn headers(request: &Request) -> Message<'_> {
    Message {
        content_type: request.header("Content-Type").unwrap_or_default(),
        event: request.header("X-EventSource-Event").unwrap_or_default(),
        ..Message::default()
    }
}

/// The body, once it has been read.
pub fn body(request: &Request) -> Result<Cow<'_, [u8]>, Failure> {
    request.body().map_err(|error| {
        request.log(
            Level::Error,
            format_args!("cannot read the request's body: {error}"),
        );
        Failure::Page(500)
    })
}

/// The labels for the request's idempotency key, and for whether its message is final.
pub fn conditions(request: &Request) -> Result<LabelsBuf, Failure> {
    let mut labels = LabelsBuf::default();
    if let Some(value) = request.header("Idempotency-Key") {
        let key = IdempotencyKey::from_header(value);
        labels.set_key(key.map_err(|invalid| Failure::text(400, invalid.to_string()))?);
    }
    if let Some(value) = request.header(FINAL_HEADER) {
        match value.trim_ascii().to_ascii_lowercase().as_slice() {
            b"1" | b"true" => labels.set(Label::Final, b""),
            b"0" | b"false" => {}
            _ => return Err(Failure::text(400, "X-Nchan-Final must be 1 or 0")),
        }
    }
    Ok(labels)
}

pub async fn serve(
    request: &Request,
    method: Method,
    retention: Retention,
) -> Result<Outcome, Failure> {
    Context::update(request, |context| context.publisher_type = Some("http"));
    let access = match method {
        Method::Delete => Access::Delete,
        _ => Access::Publish,
    };
    let admitted = broker::admit(request, access).await?;
    let info = match method {
        Method::Get => channel::info(&admitted).await?,
        Method::Delete => Box::pin(delete(request, &admitted)).await?,
        _ => return publish(request, &Publisher::new(admitted, retention)).await,
    };
    let info = info.ok_or(Failure::Empty(404))?;
    Context::update(request, |context| context.info = info);
    Ok(report(request, 200, &info))
}

async fn delete(request: &Request, admitted: &Admitted) -> Result<Option<ChannelInfo>, Failure> {
    let before = channel::delete(request, admitted).await?;
    copies::withdraw(request.location(), admitted.channels()).await?;
    Ok(before)
}

async fn publish(request: &Request, publisher: &Publisher) -> Result<Outcome, Failure> {
    let labels = conditions(request)?;
    request.read_body().await?;
    // The bodies of all of a connection's streams can end at once. Others' tasks then go first.
    if !request.is_http_1() && (publisher.is_costly() || request.body_len() > 16 << 10) {
        yield_now().await;
    }
    // The body is read first, because nginx closes the body's file once the upstream hook has taken
    // it.
    let body = &body(request)?;
    let message = Message {
        body,
        labels: labels.as_labels(),
        ..headers(request)
    };
    let info = if let Some(info) = publisher.try_publish(message) {
        Context::update(request, |context| context.published(info));
        info
    } else if let Some(receipt) = Box::pin(publisher.publish(request, message)).await? {
        publisher.confirm(request, receipt).await?
    } else {
        return Ok(respond(request, 204, "", b""));
    };
    let status = if info.subscribers > 0 { 201 } else { 202 };
    Ok(report(request, status, &info))
}

fn report(request: &Request, status: u16, info: &ChannelInfo) -> Outcome {
    let format = Format::negotiate(&request.header_list("Accept"));
    with_batch(|batch| {
        format.channel(info, now(), batch.buffer());
        respond(request, status, format.content_type(), batch.buffer())
    })
}
