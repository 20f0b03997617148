//! Pusher's protocol, whose encoding is in `crates/pusher`. An app's channels are ordinary ones, in
//! the group of its id.

mod api;
mod cache;
mod client;
pub(super) mod copies;
mod presence;
mod queries;
mod refusal;
mod relay;
mod session;
mod webhooks;

use super::{cors, websocket};
use crate::broker::{self, Failure};
use crate::nginx::{Method, Outcome, Request};

/// Call it as the worker starts, after the broker's parts have.
pub fn start() {
    copies::start();
    webhooks::start();
}

pub async fn serve(request: &Request, method: Method) -> Result<Outcome, Failure> {
    cors::check(request)?;
    broker::authenticate(request).await?;
    match method == Method::Get && websocket::is_requested(request) {
        true => session::serve(request),
        false => api::serve(request, method).await,
    }
}
