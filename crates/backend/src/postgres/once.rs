//! Idempotency keys and final messages, without a table.
//!
//! Every listener hears every header, in one order, whether or not it listens to the header's
//! channel. So each notes all keys and final messages in its own store, and all of them drop the same
//! publishes. A publisher looks there first, so only publishes that race are sent and then dropped.

use std::collections::HashMap;

use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, Labels, wildcard};

use super::clock::{StreamClock, StreamTime, message_id};
use super::context::Context;
use super::control::Header;
use crate::interface::{Channel, Error};

/// Noted like a key, for as long as a final message lasts.
const ENDED: IdempotencyKey = IdempotencyKey([0; 16]);
/// The same, for as long as publishes that were sent before it was heard can still arrive.
const JUST_ENDED: IdempotencyKey = IdempotencyKey([1; 16]);
const RACE_SECONDS: u32 = 30;

/// Where the store has the keys of the channel with this name. A hashed name does not tell its
/// channel, so they are kept apart, in a group that no client can name.
fn notes(name: &str) -> Channel<'_> {
    Channel {
        group: b"/",
        id: name.as_bytes(),
    }
}

fn has(context: &Context, name: &str, mark: IdempotencyKey) -> bool {
    let outcome = context.local.check_key(notes(name), mark);
    matches!(outcome, Err(Error::Repeated(_)))
}

pub fn has_ended(context: &Context, name: &str) -> bool {
    has(context, name, ENDED)
}

/// See [`Header::original`].
pub fn original(context: &Context, log: Channel, labels: Labels) -> Option<String> {
    labels.original_key()?;
    let id = &wildcard::original(log.id, labels.get(Label::Channel)?)?;
    Some(context.name(Channel { id, ..log }))
}

/// The key that a publish goes by here. A copy's depends on the id of its original, and a server that
/// missed the first attempt gives the retry another id. So each server puts in the id that it knows.
fn key_of(context: &Context, header: &Header) -> Option<IdempotencyKey> {
    let (labels, original) = (Labels::new(&header.labels), &header.original);
    if let Some(key) = labels.original_key()
        && let Err(Error::Repeated(first)) = context.local.check_key(notes(original), key)
    {
        return Some(key.for_copy(original.as_bytes(), first.last_id));
    }
    labels.key()
}

/// Whether to send a publish.
pub fn check(context: &Context, header @ Header { name, .. }: &Header) -> Result<(), Error> {
    if let Some(key) = key_of(context, header) {
        context.local.check_key(notes(name), key)?;
    }
    match has_ended(context, name) {
        true => Err(Error::Ended),
        false => Ok(()),
    }
}

/// Whether to keep a publish that has been heard.
pub fn judge(context: &Context, header @ Header { name, .. }: &Header) -> Result<(), Error> {
    if let Some(key) = key_of(context, header)
        && let repeat @ Err(Error::Repeated(_)) = context.local.check_key(notes(name), key)
    {
        return repeat;
    }
    if has_ended(context, name) {
        if has(context, name, JUST_ENDED) {
            return Err(Error::Ended);
        }
        // Its server has started since the end, and answers with success. So the channel goes on.
        let cleared = (ENDED, ChannelInfo::default());
        context.local.remember_key(notes(name), cleared, 0);
    }
    Ok(())
}

/// Notes a publish that was kept, and the answer to it.
pub fn note(context: &Context, header: &Header, answer: ChannelInfo) {
    let labels = Labels::new(&header.labels);
    let remember = |key, seconds| {
        let expires = context.host.unix_time().saturating_add(seconds);
        (context.local).remember_key(notes(&header.name), (key, answer), expires);
    };
    if let Some(key) = key_of(context, header) {
        remember(key, IdempotencyKey::LIFETIME);
    }
    if labels.ends_log() {
        remember(JUST_ENDED, RACE_SECONDS);
        remember(ENDED, header.retention.timeout);
    }
}

/// For a DELETE.
pub fn forget(context: &Context, name: &str) {
    context.local.forget_keys(notes(name));
}

/// The channels that this server does not listen to. It counts their headers, to know the ids that
/// the other servers give.
#[derive(Default)]
pub struct Unfollowed {
    /// By name, since the last marker.
    positions: HashMap<String, StreamTime>,
}

impl Unfollowed {
    pub fn hear(&mut self, context: &Context, clock: &StreamClock, header: Header) {
        let last = self.positions.get(&header.name).copied().unwrap_or(0);
        let Some(position) = clock.next_after(last) else {
            return;
        };
        if judge(context, &header).is_ok() {
            let answer = ChannelInfo {
                last_id: message_id(position),
                ..ChannelInfo::default()
            };
            note(context, &header, answer);
        }
        self.positions.insert(header.name, position);
    }
}
