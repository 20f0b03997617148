//! What the module itself publishes: channel events, and subscribers' descriptions.

use nchan_protocol::Message;

use super::Facts;
use crate::backend::{META, answers_to};
use crate::nginx::Request;

pub const ENQUEUE: &str = "subscriber_enqueue";
pub const DEQUEUE: &str = "subscriber_dequeue";
pub const PUBLISH: &str = "channel_publish";
pub const DELETE: &str = "channel_delete";

const MAX_DESCRIPTION: usize = 4096;

/// Does nothing unless the location has `nchan_channel_events_channel_id`.
pub fn emit(request: &Request, event: &'static str) {
    let location = request.location();
    let (Some(channel), Some(text)) = (*location.hooks.events_channel, *location.hooks.event)
    else {
        return;
    };
    let is_meta = |facts: &Facts, _: &Request| {
        facts
            .channels
            .as_ref()
            .is_some_and(|(_, it)| it.group() == META)
    };
    if matches!(event, ENQUEUE | DEQUEUE) && Facts::read(request, is_meta) == Some(true) {
        return;
    }
    Facts::update(request, |facts| facts.event = Some(event));
    location.announce(
        request.evaluate(channel),
        Message {
            body: request.evaluate(text),
            ..Message::default()
        },
    );
}

/// Emits the [`DEQUEUE`] that an [`ENQUEUE`] still lacks.
pub fn dequeue(request: &Request) {
    if Facts::read(request, |facts, _| facts.event).flatten() == Some(ENQUEUE) {
        emit(request, DEQUEUE);
    }
}

/// Answers an inquiry for the subscriber who made this request.
pub fn describe(request: &Request, inquiry: u64) {
    let location = request.location();
    if let Some(description) = location
        .hooks
        .description
        .map(|text| request.evaluate(text))
    {
        let body = description.get(..MAX_DESCRIPTION).unwrap_or(description);
        location.announce(
            answers_to(inquiry).as_bytes(),
            Message {
                body,
                content_type: b"text/plain",
                ..Message::default()
            },
        );
    }
}
