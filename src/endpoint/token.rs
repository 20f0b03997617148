//! Tokens, which admit a client without a word to the application.

use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::channel::Channels;
use nchan_token::{Grant, Invalid, Required, bearer, verify};

use super::{Facts, Failure};
use crate::config::channel::Role;
use crate::nginx::Request;
use crate::nginx::log::Level;

/// Checks the request's token, and keeps what that grants among the facts.
pub fn authenticate(request: &Request) -> Result<(), Failure> {
    let settings = &request.location().token;
    let token = match settings.source.map(|source| request.evaluate(source)) {
        Some(value) => bearer(value).or(Some(value)),
        None => {
            (request.header("Authorization").and_then(bearer)).or_else(|| request.argument("token"))
        }
    };
    let text = |value| String::from_utf8_lossy(request.evaluate(value));
    let (issuer, audience) = (settings.issuer.map(text), settings.audience.map(text));
    let required = Required {
        issuer: issuer.as_deref(),
        audience: audience.as_deref(),
    };
    let grant = verify(token.unwrap_or_default(), &settings.keys, required).map_err(|invalid| {
        challenge(request, invalid);
        Failure::text(401, invalid.to_string())
    })?;
    Facts::update(request, |facts| facts.grant = Some(Rc::new(grant)));
    Ok(())
}

/// Adds the header that RFC 6750 gives a 401.
pub fn challenge(request: &Request, invalid: Invalid) {
    request.log(Level::Info, format_args!("{invalid}"));
    let challenge = match invalid {
        Invalid::Missing => "Bearer",
        _ => "Bearer error=\"invalid_token\"",
    };
    request.add_header("WWW-Authenticate", challenge);
}

/// `None` where no token is needed.
#[inline]
pub fn grant(request: &Request) -> Option<Rc<Grant>> {
    let is_required = request.location().token.is_required();
    is_required.then(|| Facts::read(request, |facts, _| facts.grant.clone()))??
}

/// `None` unless the request has a token that expires.
#[inline]
pub fn time_left(request: &Request) -> Option<Duration> {
    grant(request)?.time_left()
}

/// Refuses unless the token, where one is needed, lists every one of the channels.
#[inline]
pub fn permit(request: &Request, role: Role, channels: &Channels) -> Result<(), Failure> {
    if !request.location().token.is_required() {
        return Ok(());
    }
    let (covers, refusal): (fn(&Grant, &[u8]) -> bool, _) = match role {
        Role::Subscriber => (
            Grant::may_subscribe,
            "the token's \"subscribe\" claim does not list the channel",
        ),
        Role::Publisher => (
            Grant::may_publish,
            "the token's \"publish\" claim does not list the channel",
        ),
    };
    match grant(request) {
        Some(grant) if channels.ids().all(|id| covers(&grant, id)) => Ok(()),
        _ => Err(Failure::text(403, refusal)),
    }
}
