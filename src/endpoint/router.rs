//! Chooses the front end for a request.

use nchan_protocol::websocket::Subprotocol;

use super::reply::{self, not_allowed};
use super::{
    batch, benchmark, cors, group, history, monitor, poll, presence_list, publisher, pusher,
    redis_stats, status, stream, subscriber, user_control, websocket,
};
use crate::broker::{self, Context, Failure, address, budget, shutdown};
use crate::config::Located;
use crate::config::endpoint::{Endpoint, Kinds};
use crate::nginx::{Handler, Method, Outcome, Request};

pub struct Router;

impl Handler for Router {
    async fn handle(request: &Request) -> Outcome {
        shutdown::wait_for_request();
        Context::default().attach_to(request);
        match route(request).await {
            Ok(outcome) => outcome,
            Err(failure) => {
                let outcome = reply::refuse(request, failure);
                request.skip_body_before_post_action().await;
                outcome
            }
        }
    }
}

/// Work that few requests need is boxed, so that the others' futures stay small.
async fn route(request: &Request) -> Result<Outcome, Failure> {
    let method = request.method();
    budget::share_time(request).await;
    if !matches!(method, Method::Post | Method::Put) {
        request.skip_body().await?;
    }
    match request
        .location()
        .endpoint
        .handler
        .ok_or(Failure::Page(404))?
    {
        Endpoint::PubSub | Endpoint::SubscriberInfo => pubsub(request, method).await,
        Endpoint::Batch => Box::pin(only(Method::Post, request, batch::serve)).await,
        Endpoint::History => Box::pin(only(Method::Get, request, history::serve)).await,
        Endpoint::PresenceList => Box::pin(only(Method::Get, request, presence_list::serve)).await,
        Endpoint::Benchmark => Box::pin(benchmark::serve(request)).await,
        Endpoint::Pusher => Box::pin(pusher::serve(request, method)).await,
        Endpoint::Group => Box::pin(group::serve(request)).await,
        Endpoint::UserControl => Box::pin(user_control::serve(request)).await,
        Endpoint::RedisStats => redis_stats::serve(request),
        Endpoint::Status => status::serve(request),
        Endpoint::Monitor(view) => Ok(Box::pin(monitor::serve(request, view)).await),
    }
}

/// For an endpoint that has one method, GET or POST, and the guards of publishers and subscribers.
async fn only(
    method: Method,
    request: &Request,
    serve: impl AsyncFnOnce(&Request) -> Result<Outcome, Failure>,
) -> Result<Outcome, Failure> {
    let allowed = if method == Method::Get { "GET" } else { "POST" };
    cors::check(request)?;
    match request.method() {
        Method::Options => Ok(reply::options(request, allowed, "Content-Type")),
        other if other != method => Err(not_allowed(request, allowed)),
        _ => {
            broker::authenticate(request).await?;
            serve(request).await
        }
    }
}

async fn pubsub(request: &Request, method: Method) -> Result<Outcome, Failure> {
    let kinds = request.location().endpoint.kinds;
    cors::check(request)?;
    if method != Method::Options {
        broker::authenticate(request).await?;
    }
    let is_websocket = method == Method::Get && websocket::is_requested(request);
    if let Some(verbs) = *request.location().envelope.commands
        && is_websocket
        && Subprotocol::Json.is_among(&request.header_list("Sec-WebSocket-Protocol"))
    {
        return websocket::commands::serve(request, verbs);
    }
    let position = address::position(request)?;
    let retention = kinds
        .intersects(Kinds::PUBLISHERS)
        .then(|| broker::retention(request))
        .transpose()?;

    if is_websocket {
        return Box::pin(websocket::plain::serve(request, position, retention)).await;
    }
    if method == Method::Get {
        match subscriber::choose_transport(request) {
            Some(transport) if transport.is_poll() => {
                return poll::serve(request, transport, position).await;
            }
            Some(transport) => {
                return Box::pin(stream::http::serve(request, transport, position)).await;
            }
            None => {}
        }
    }

    let retention = retention.filter(|_| kinds.contains(Kinds::HTTP_PUBLISHER));
    let allowed = match retention {
        Some(_) => "GET, POST, PUT, DELETE",
        None => "GET",
    };
    match method {
        Method::Options if kinds.intersects(Kinds::SUBSCRIBERS) => {
            Ok(reply::options(request, allowed, cors::SUBSCRIBER_HEADERS))
        }
        Method::Options if retention.is_some() => {
            Ok(reply::options(request, allowed, "Content-Type"))
        }
        Method::Other => Err(not_allowed(request, allowed)),
        _ => publisher::serve(request, method, retention.ok_or(Failure::FORBIDDEN)?).await,
    }
}
