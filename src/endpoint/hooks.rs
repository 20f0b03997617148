//! Requests to the application: to authorize, to vet a message, and to tell it who comes and goes.

use super::{Facts, Failure, cors};
use crate::nginx::executor::{Task, Unfinished, spawn};
use crate::nginx::log::Level;
use crate::nginx::subrequest::{Answer, Payload};
use crate::nginx::variable::Template;
use crate::nginx::{Request, StandIn};

/// What the upstream hook makes of a message.
pub enum Verdict {
    Keep,
    Drop,
    Replace {
        body: Vec<u8>,
        content_type: Vec<u8>,
    },
}

async fn call<'a>(
    request: &'a Request,
    hook: Template,
    payload: Payload<'_>,
) -> Result<Answer<'a>, Failure> {
    let uri = request.evaluate(hook);
    // Through a variable, a client could lead the application to another path than the hook's.
    if uri
        .split(|&byte| byte == b'/')
        .any(|segment| segment == b"..")
    {
        request.log(
            Level::Error,
            format_args!("the hook's URI \"{}\" is unsafe", uri.escape_ascii()),
        );
        return Err(Failure::Page(403));
    }
    Box::pin(request.call(uri, payload))
        .await
        .map_err(Failure::Page)
}

/// The authorize hook's answer, if it is no.
pub async fn refusal(request: &Request) -> Result<Option<Answer<'_>>, Failure> {
    let Some(hook) = *request.location().hooks.authorize else {
        return Ok(None);
    };
    let answer = call(request, hook, Payload::None).await?;
    Ok(Some(answer).filter(|answer| !(200..300).contains(&answer.status)))
}

pub async fn authorize_publisher(request: &Request) -> Result<(), Failure> {
    refusal(request)
        .await?
        .map_or(Ok(()), |_| Err(Failure::Page(403)))
}

/// A refusal is relayed, with the headers that `decorate` adds.
pub async fn authorize_subscriber(
    request: &Request,
    decorate: impl FnOnce(),
) -> Result<(), Failure> {
    let Some(answer) = refusal(request).await? else {
        return Ok(());
    };
    for (name, value) in answer.headers().filter(|(name, _)| !cors::is_ours(name)) {
        request.relay_header(name, value);
    }
    decorate();
    cors::allow(request);
    let body = answer.body.as_deref().unwrap_or_default();
    Err(request
        .respond(answer.status, answer.content_type(), body)
        .into())
}

pub async fn vet(request: &Request, message: Payload<'_>) -> Result<Verdict, Failure> {
    let Some(hook) = *request.location().hooks.upstream else {
        return Ok(Verdict::Keep);
    };
    let answer = call(request, hook, message)
        .await
        .map_err(|failure| match failure {
            Failure::Page(500..) => Failure::Page(500),
            other => other,
        })?;
    match (answer.status, answer.content_type(), answer.body) {
        (200..=202, content_type, Some(body)) => Ok(Verdict::Replace {
            body,
            content_type: content_type.to_vec(),
        }),
        (200..=202, _, None) => {
            request.log(
                Level::Error,
                format_args!(
                    "the upstream hook's answer is larger than subrequest_output_buffer_size"
                ),
            );
            Err(Failure::Page(500))
        }
        (304, ..) => Ok(Verdict::Keep),
        (204, ..) => Ok(Verdict::Drop),
        _ => Err(Failure::Page(403)),
    }
}

/// A copy of the request, with its facts, that outlives the client.
pub fn detach(request: &Request) -> StandIn {
    let stand_in = StandIn::of(request);
    Facts::read(request, |facts, _| facts.clone())
        .unwrap_or_default()
        .attach_to(&stand_in);
    stand_in
}

/// Calls a hook in the background once the call `before` it has ended, and ignores the answer.
pub fn notify(request: &Request, hook: Template, before: Option<Task<()>>) -> Task<()> {
    let (request, unfinished) = (detach(request), Unfinished::new());
    // A finished task keeps the room that its future took, so the future is boxed.
    spawn(Box::pin(async move {
        if let Some(before) = before {
            before.await;
        }
        let _ = call(&request, hook, Payload::None).await;
        drop(unfinished);
    }))
}
