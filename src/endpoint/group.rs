//! A group's limits, and its endpoint.

use nchan_protocol::info::Format;
use nchan_protocol::value::{parse_count, parse_size};
use nchan_store::Limit;
use smallvec::SmallVec;

use super::{Failure, address, cors, not_allowed, respond};
use crate::backend;
use crate::config::endpoint::Kinds;
use crate::delivery::worker;
use crate::nginx::{Method, Outcome, Request};

const METHODS: &str = "GET, POST, DELETE";

/// Writes those of the location's limits that have a value to the request's group.
pub fn apply_limits(request: &Request) -> Result<(), Failure> {
    let settings = &request.location().channel;
    let directives = [
        (Limit::Channels, "channels", &settings.max_channels),
        (Limit::Subscribers, "subscribers", &settings.max_subscribers),
        (Limit::Messages, "messages", &settings.max_messages),
        (Limit::Memory, "messages_memory", &settings.max_memory),
        (Limit::Disk, "messages_disk", &settings.max_disk),
    ];
    if directives.iter().all(|(.., setting)| setting.is_none()) {
        return Ok(());
    }
    let mut limits = SmallVec::<[_; 5]>::new();
    for (limit, name, setting) in directives {
        let Some(text @ [_, ..]) = setting.map(|value| request.evaluate(value)) else {
            continue;
        };
        let value = match limit {
            Limit::Memory | Limit::Disk => parse_size(text),
            _ => parse_count(text),
        };
        limits.push((
            limit,
            value.ok_or_else(|| {
                Failure::text(403, format!("invalid nchan_group_max_{name} value"))
            })?,
        ));
    }
    if *settings.accounting && !limits.is_empty() {
        worker()
            .limit_group(address::group(request)?.group(), &limits)
            .map_err(backend::Error::from)?;
    }
    Ok(())
}

pub async fn serve(request: &Request) -> Result<Outcome, Failure> {
    // Through `X-Accel-Redirect`, a client only reads.
    let method = request.current_method();
    let location = request.location();
    cors::check(request)?;
    if !*location.channel.accounting {
        return Err(Failure::text(403, "Channel group accounting is disabled."));
    }
    let group = address::group(request)?;
    let allows = |verb| location.endpoint.kinds.contains(verb);
    match method {
        Method::Get if allows(Kinds::GROUP_GET) => {}
        Method::Post if allows(Kinds::GROUP_SET) => apply_limits(request)?,
        Method::Delete if allows(Kinds::GROUP_DELETE) => {
            backend::delete_group(group.group()).await?
        }
        Method::Get | Method::Post | Method::Delete => return Err(Failure::FORBIDDEN),
        Method::Options => return Ok(cors::options(request, METHODS, "Accept, Content-Type")),
        Method::Put | Method::Other => return Err(not_allowed(request, METHODS)),
    }
    let (format, mut body) = (
        Format::negotiate(&request.header_list("Accept")),
        Vec::new(),
    );
    format.group(&worker().group(group.group()), &mut body);
    Ok(respond(request, 200, format.content_type(), &body))
}
