//! Which other sites' pages may use a location.

use nchan_protocol::http::{is_same_host, origin_listed};
use nchan_store::{Counter, Refused};

use super::{Failure, respond};
use crate::delivery::worker;
use crate::nginx::log::{Level, Throttle};
use crate::nginx::{Local, Outcome, Request};

pub const SUBSCRIBER_HEADERS: &str =
    "If-None-Match, If-Modified-Since, Content-Type, Cache-Control, X-EventSource-Event";

static FOREIGN_COOKIES: Local<Throttle> = Local::new(Throttle::new());

/// The refusal has no CORS headers.
pub fn check(request: &Request) -> Result<(), Failure> {
    let Some(origin) = request.header("Origin") else {
        return Ok(());
    };
    let is_allowed = match *request.location().hooks.allow_origin {
        Some(list) => origin_listed(request.evaluate(list), origin),
        None => !rides_on_a_cookie(request, origin),
    };
    if is_allowed {
        return Ok(());
    }
    worker().count(Counter::Refused(Refused::Forbidden), 1);
    request.discard_body()?;
    Err(request.respond(403, b"", b"").into())
}

/// Whether another site's page would get in on its visitor's cookie.
fn rides_on_a_cookie(request: &Request, origin: &[u8]) -> bool {
    let is_guarded = request.location().is_guarded || request.is_accel_redirect();
    let does =
        is_guarded && request.header("Cookie").is_some() && !is_same_host(origin, request.host());
    if does {
        FOREIGN_COOKIES.log(
            Level::Error,
            format_args!(
                "refused a request with a cookie from the origin \"{}\"; to allow it, name it in nchan_access_control_allow_origin",
                origin.escape_ascii()
            ),
        );
    }
    does
}

/// Adds the headers that let the request's origin, which has been checked, read the response.
pub fn allow(request: &Request) {
    let Some(origin) = request.header("Origin") else {
        return;
    };
    let hooks = &request.location().hooks;
    let is_open = hooks
        .allow_origin
        .is_some_and(|list| request.evaluate(list) == b"*");
    request.add_header(
        "Access-Control-Allow-Origin",
        if is_open { b"*" } else { origin },
    );
    if *hooks.allow_credentials {
        request.add_header("Access-Control-Allow-Credentials", "true");
    }
}

/// Whether [`allow`] has the say on this header.
pub fn is_ours(name: &[u8]) -> bool {
    name.eq_ignore_ascii_case(b"Access-Control-Allow-Origin")
        || name.eq_ignore_ascii_case(b"Access-Control-Allow-Credentials")
}

/// Lets a page read a poll's id.
pub fn expose_id(request: &Request) {
    if request.header("Origin").is_some() {
        let names = [
            b"Last-Modified, ",
            *request.location().subscriber.etag_header,
            b", Content-Type",
        ];
        request.add_header("Access-Control-Expose-Headers", names.concat());
    }
}

pub fn options(request: &Request, methods: &str, headers: &str) -> Outcome {
    request.add_header("Allow", methods);
    if request.header("Origin").is_some() {
        request.add_header("Access-Control-Allow-Methods", methods);
        let token = match request.location().token.is_required() {
            true => ", Authorization",
            false => "",
        };
        request.add_header("Access-Control-Allow-Headers", [headers, token].concat());
    }
    respond(request, 200, "", b"")
}
