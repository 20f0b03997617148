//! Idempotency keys and final messages, without a table.
//!
//! Every listener hears every header, in one order, whether or not it listens to the header's
//! channel. So each notes all keys and final messages in its own store, and all of them drop the same
//! publishes. A publisher looks there first, so only publishes that race are sent and then dropped.
//!
//! A server that was not listening gets these notes by a [transfer](super::transfer). Where servers
//! differ all the same, a header shows that: it says how far its server had heard the channel.

use std::collections::HashMap;

use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, Labels, MessageId, wildcard};
use serde::{Deserialize, Serialize};

use super::clock::{StreamClock, StreamTime, message_id};
use super::context::Context;
use super::control::Header;
use super::ipc::Info;
use super::name::MAX_NAME;
use crate::interface::{Channel, Error};

/// Noted like a key, for as long as a final message lasts.
const ENDED: IdempotencyKey = IdempotencyKey([0; 16]);
/// The same, for as long as publishes that were sent before it was heard can still arrive.
const JUST_ENDED: IdempotencyKey = IdempotencyKey([1; 16]);
/// The same, until no server has [`JUST_ENDED`] any more.
const LATELY_ENDED: IdempotencyKey = IdempotencyKey([2; 16]);
const RACE_SECONDS: u32 = 30;
const NOTES_GROUP: &[u8] = b"/";

/// Where the store has the keys of the channel with this name. A hashed name does not tell its
/// channel, so they are kept apart, in a group that no client can name.
fn notes(name: &str) -> Channel<'_> {
    Channel {
        group: NOTES_GROUP,
        id: name.as_bytes(),
    }
}

/// The id of the final message that has left this mark.
fn marked(context: &Context, name: &str, mark: IdempotencyKey) -> Option<MessageId> {
    match context.local.check_key(notes(name), mark) {
        Err(Error::Repeated(answer)) => Some(answer.last_id),
        _ => None,
    }
}

pub fn has_ended(context: &Context, name: &str) -> bool {
    marked(context, name, ENDED).is_some()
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

/// Whether to send a publish, to a channel that is fed up to `position`. Fills in [`Header::heard`].
pub fn check(context: &Context, header: &mut Header, position: MessageId) -> Result<(), Error> {
    // The listener notes a message after it has stored it, so it may be in the middle of the last.
    let tag = position.tag.saturating_sub(1);
    let end = marked(context, &header.name, LATELY_ENDED).unwrap_or_default();
    let heard = end.max(MessageId { tag, ..position });
    header.heard = Some((heard.time, heard.tag));
    let name = &header.name;
    if let Some(key) = key_of(context, header) {
        context.local.check_key(notes(name), key)?;
    }
    match has_ended(context, name) {
        true => Err(Error::Ended),
        false => Ok(()),
    }
}

/// Whether the publish was sent before its server had heard the message with this id.
fn has_raced(header: &Header, id: MessageId) -> bool {
    header.heard.is_some_and(|heard| heard < (id.time, id.tag))
}

/// Whether the server of a publish that repeats `first` may lack its key, and so keep it.
pub fn is_disputed(header: &Header, first: MessageId, clock: &StreamClock) -> bool {
    // Servers do not forget an old key at the very same moment.
    let age = message_id(clock.time).time.saturating_sub(first.time);
    !has_raced(header, first) || age > IdempotencyKey::LIFETIME - RACE_SECONDS
}

/// Whether to keep a publish that has been heard.
pub fn judge(context: &Context, header @ Header { name, .. }: &Header) -> Result<(), Error> {
    if let Some(key) = key_of(context, header)
        && let repeat @ Err(Error::Repeated(_)) = context.local.check_key(notes(name), key)
    {
        return repeat;
    }
    if marked(context, name, JUST_ENDED).is_some_and(|end| has_raced(header, end)) {
        return Err(Error::Ended);
    }
    if has_ended(context, name) {
        // Its server knows of no end, and answers with success. So the channel goes on.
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
        remember(LATELY_ENDED, 2 * RACE_SECONDS);
    }
}

/// For a DELETE.
pub fn forget(context: &Context, name: &str) {
    context.local.forget_keys(notes(name));
}

/// A key or a mark, on its way to another server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub name: String,
    pub key: [u8; 16],
    #[serde(with = "Info")]
    pub answer: ChannelInfo,
    /// How long it still counts. Servers' clocks may differ.
    pub seconds: u32,
}

/// One step through this server's notes, from cursor 0 on. Gives the next cursor.
pub fn list_some(context: &Context, cursor: usize, list: &mut Vec<Note>) -> Option<usize> {
    let now = context.host.unix_time();
    (context.local).scan_keys(cursor, &mut |channel, (key, answer), expires| {
        if channel.group == NOTES_GROUP {
            list.push(Note {
                name: String::from_utf8_lossy(channel.id).into(),
                key: key.0,
                answer,
                seconds: expires.saturating_sub(now),
            });
        }
    })
}

/// Like [`list_some`], but forgets them.
pub fn forget_some(context: &Context, cursor: usize) -> Option<usize> {
    let mut list = Vec::new();
    let next = list_some(context, cursor, &mut list);
    list.iter().for_each(|note| forget(context, &note.name));
    next
}

pub fn adopt(context: &Context, note: &Note) {
    if note.name.len() <= MAX_NAME {
        let seen = (IdempotencyKey(note.key), note.answer);
        let expires = context.host.unix_time().saturating_add(note.seconds);
        context.local.remember_key(notes(&note.name), seen, expires);
    }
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
