//! Answers the requests to an nchan location.

mod address;
pub mod benchmark;
mod cors;
mod events;
mod facts;
mod failure;
mod group;
mod hooks;
mod monitor;
mod poll;
mod publisher;
mod redis_stats;
mod status;
mod stream;
mod subscriber;
mod token;
pub mod variables;

use nchan_protocol::http::is_websocket_upgrade;
use nchan_protocol::websocket::Subprotocol;

use crate::config::endpoint::{Endpoint, Kinds};
use crate::delivery::shutdown;
use crate::nginx::{Handler, Method, Outcome, Request};
use facts::Facts;
use failure::Failure;

pub struct Router;

impl Handler for Router {
    async fn handle(request: &Request) -> Outcome {
        shutdown::wait_for_request();
        Facts::default().attach_to(request);
        route(request)
            .await
            .unwrap_or_else(|failure| failure.respond(request))
    }
}

/// Work that few requests need is boxed, so that the others' futures stay small.
async fn route(request: &Request) -> Result<Outcome, Failure> {
    let method = request.method();
    if !matches!(method, Method::Post | Method::Put) {
        request.discard_body()?;
    }
    match request
        .location()
        .endpoint
        .handler
        .ok_or(Failure::Page(404))?
    {
        Endpoint::PubSub | Endpoint::SubscriberInfo => pubsub(request, method).await,
        Endpoint::Benchmark => Box::pin(benchmark::serve(request)).await,
        Endpoint::Group => Box::pin(group::serve(request)).await,
        Endpoint::RedisStats => redis_stats::serve(request),
        Endpoint::Status => status::serve(request),
        Endpoint::Monitor(view) => Ok(Box::pin(monitor::serve(request, view)).await),
    }
}

async fn pubsub(request: &Request, method: Method) -> Result<Outcome, Failure> {
    let kinds = request.location().endpoint.kinds;
    cors::check(request)?;
    if request.location().token.is_required() && method != Method::Options {
        token::authenticate(request)?;
    }
    if let Some(verbs) = *request.location().envelope.commands
        && method == Method::Get
        && wants_websocket(request)
        && Subprotocol::Json.is_among(&request.header_list("Sec-WebSocket-Protocol"))
    {
        return stream::serve_commands(request, verbs);
    }
    let position = address::position(request)?;
    group::apply_limits(request)?;
    let retention = kinds
        .intersects(Kinds::PUBLISHERS)
        .then(|| publisher::retention(request))
        .transpose()?;

    if method == Method::Get {
        if wants_websocket(request) {
            return Box::pin(stream::serve_websocket(request, position, retention)).await;
        }
        match subscriber::choose_transport(request) {
            Some(transport) if transport.is_poll() => {
                return Box::pin(poll::serve(request, transport, position)).await;
            }
            Some(transport) => return Box::pin(stream::serve(request, transport, position)).await,
            None => {}
        }
    }

    let retention = retention.filter(|_| kinds.contains(Kinds::HTTP_PUBLISHER));
    let allowed = if retention.is_some() {
        "GET, POST, PUT, DELETE"
    } else {
        "GET"
    };
    match method {
        Method::Options if kinds.intersects(Kinds::SUBSCRIBERS) => {
            Ok(cors::options(request, allowed, cors::SUBSCRIBER_HEADERS))
        }
        Method::Options if retention.is_some() => {
            Ok(cors::options(request, allowed, "Content-Type"))
        }
        Method::Other => Err(not_allowed(request, allowed)),
        _ => publisher::serve(request, method, retention.ok_or(Failure::FORBIDDEN)?).await,
    }
}

fn wants_websocket(request: &Request) -> bool {
    let upgrade = request.header("Upgrade").filter(|_| request.is_http_1());
    upgrade.is_some_and(|upgrade| is_websocket_upgrade(&request.header_list("Connection"), upgrade))
}

fn not_allowed(request: &Request, allowed: &str) -> Failure {
    request.add_header("Allow", allowed);
    Failure::Empty(405)
}

/// Sends a whole response of the module's own.
fn respond(request: &Request, status: u16, content_type: &str, body: &[u8]) -> Outcome {
    cors::allow(request);
    if let Err(outcome) = request.discard_body() {
        return outcome;
    }
    request.respond(status, content_type.as_bytes(), body)
}
