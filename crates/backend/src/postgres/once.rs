//! Idempotency keys and final messages, without a table.
//!
//! Every listener hears every header, in one order, whether or not it listens to the header's
//! channel. So each notes all keys and final messages in its own store, and all of them drop the same
//! publishes. A publisher looks there first, so only publishes that race are sent and then dropped.
//!
//! A server that was not listening gets these notes by a [transfer](super::transfer). Where servers
//! differ all the same, a header shows that: it says how far its server had heard the channel.
//! Where a server cannot vouch for its own notes, it has [`doubts`].

use std::collections::HashMap;

use futures_lite::future;
use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, Labels, MessageId, wildcard};
use nchan_store::KeySource;
use serde::{Deserialize, Serialize};

use super::clock::{StreamClock, StreamTime, is_without_clock, message_id};
use super::context::Context;
use super::control::Header;
use super::doubts::{self, Doubts};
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
/// Has one key, whose id is the [origin](super::ipc::Identity::origin) of the notes.
const ORIGIN: Channel = Channel {
    group: b"//",
    id: b"origin",
};
const ORIGIN_KEY: IdempotencyKey = IdempotencyKey([0; 16]);

/// Where the store has the keys of the channel with this name. A hashed name does not tell its
/// channel, so they are kept apart, in a group that no client can name.
fn notes(name: &str) -> Channel<'_> {
    Channel {
        group: NOTES_GROUP,
        id: name.as_bytes(),
    }
}

/// The id of the message that has left this key or mark.
fn marked(context: &Context, name: &str, mark: IdempotencyKey) -> Option<MessageId> {
    Some(context.local.find_key(notes(name), mark)?.last_id)
}

fn remember(context: &Context, name: &str, seen: (IdempotencyKey, ChannelInfo), seconds: u32) {
    let expires = context.host.unix_time().saturating_add(seconds);
    context.keys_until.update(|until| until.max(expires));
    let source = match seen.0 {
        // Without these it would accept a publish that the other servers drop.
        ENDED | JUST_ENDED | LATELY_ENDED => KeySource::Mark,
        _ => KeySource::Accepted,
    };
    if !(context.local).remember_key(notes(name), seen, expires, source) {
        doubts::add(context, Doubts::lacking());
    }
}

pub fn forget_key(context: &Context, name: &str, key: IdempotencyKey) {
    let cleared = (key, ChannelInfo::default());
    (context.local).remember_key(notes(name), cleared, 0, KeySource::Accepted);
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
pub fn key_of(context: &Context, header: &Header) -> Option<IdempotencyKey> {
    let (labels, original) = (Labels::new(&header.labels), &header.original);
    if let Some(key) = labels.original_key()
        && let Some(first) = marked(context, original, key)
    {
        return Some(key.for_copy(original.as_bytes(), first));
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
        match context.local.check_key(notes(name), key) {
            // It is sent, so that every server makes a gap where it drops it.
            Err(Error::Repeated(first)) if doubts::load(context).may_be_stale(first.last_id) => {
                return Ok(());
            }
            outcome => outcome?,
        }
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

/// Whether a publish with the key of `first` may be a new message, or be kept as one by its own server.
pub fn is_disputed(
    context: &Context,
    header: &Header,
    first: MessageId,
    clock: &StreamClock,
) -> bool {
    // Servers do not forget an old key at the very same moment.
    let age = message_id(clock.time).time.saturating_sub(first.time);
    !has_raced(header, first)
        || age > IdempotencyKey::LIFETIME - RACE_SECONDS
        || doubts::load(context).may_be_stale(first)
}

/// The key of a publish and its id here, if the publish shows that its own server lacks that key.
pub fn unknown_to_sender(
    context: &Context,
    header: &Header,
) -> Option<(IdempotencyKey, MessageId)> {
    let key = key_of(context, header)?;
    let first = marked(context, &header.name, key)?;
    (!has_raced(header, first)).then_some((key, first))
}

pub fn is_repeat(context: &Context, header: &Header) -> bool {
    key_of(context, header).is_some_and(|key| marked(context, &header.name, key).is_some())
}

/// Whether a publish has a key that this server may have failed to note.
pub fn may_be_unknown_repeat(context: &Context, header: &Header) -> bool {
    Labels::new(&header.labels).key().is_some() && doubts::load(context).may_lack_keys()
}

/// Whether to keep a publish that has been heard.
pub fn judge(context: &Context, header @ Header { name, .. }: &Header) -> Result<(), Error> {
    if let Some(key) = key_of(context, header)
        && let Some(first) = context.local.find_key(notes(name), key)
    {
        return Err(Error::Repeated(first));
    }
    if marked(context, name, JUST_ENDED).is_some_and(|end| has_raced(header, end)) {
        return Err(Error::Ended);
    }
    if has_ended(context, name) {
        // Its server knows of no end, and answers with success. So the channel goes on.
        forget_key(context, name, ENDED);
    }
    Ok(())
}

/// Whether every server has to know the id of a message with these labels. See [`Unfollowed`].
pub fn is_noted(labels: Labels) -> bool {
    labels.key().is_some() || labels.ends_log()
}

/// Notes a publish that was kept, and the answer to it.
pub fn note(context: &Context, header: &Header, answer: ChannelInfo) {
    let labels = Labels::new(&header.labels);
    let remember = |key, seconds| remember(context, &header.name, (key, answer), seconds);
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

/// Goes through all of this server's notes, and lets other tasks run meanwhile.
pub async fn for_each(context: &Context, mut visit: impl FnMut(Note)) {
    let (mut list, mut next) = (Vec::new(), Some(0));
    while let Some(cursor) = next {
        next = list_some(context, cursor, &mut list);
        list.drain(..).for_each(&mut visit);
        future::yield_now().await;
    }
}

/// Has [`Context::keys_until`] cover the notes that earlier listeners have left in the store. Gives
/// the latest of their ids.
pub async fn survey(context: &Context) -> Option<MessageId> {
    let mut latest = None;
    for_each(context, |note| {
        let expires = context.host.unix_time().saturating_add(note.seconds);
        context.keys_until.update(|until| until.max(expires));
        latest = latest.max(Some(note.answer.last_id));
    })
    .await;
    latest
}

/// Adds a note to the store. One whose id was counted without the stream clock takes the answer
/// that the store has for its key, if any.
pub fn adopt(context: &Context, note: &mut Note) {
    if note.name.len() <= MAX_NAME {
        let key = IdempotencyKey(note.key);
        if is_without_clock(note.answer.last_id)
            && let Some(own) = context.local.find_key(notes(&note.name), key)
        {
            note.answer = own;
        }
        remember(context, &note.name, (key, note.answer), note.seconds);
    }
}

/// It is kept in the store, so that it lasts just as long as the notes do.
pub fn origin(context: &Context) -> Option<u64> {
    let MessageId { time, tag } = context.local.find_key(ORIGIN, ORIGIN_KEY)?.last_id;
    Some(u64::from(time) << 32 | u64::from(tag))
}

pub fn set_origin(context: &Context, origin: u64) {
    let (time, tag) = ((origin >> 32) as u32, origin as u32);
    let answer = ChannelInfo {
        last_id: MessageId { time, tag },
        ..ChannelInfo::default()
    };
    (context.local).remember_key(ORIGIN, (ORIGIN_KEY, answer), u32::MAX, KeySource::Mark);
}

/// The channels that this server does not listen to. It counts their headers, to know the ids that
/// the other servers give.
///
/// Other programs' messages take ids too, and have no header. So a message that [`is_noted`] comes after
/// a marker in its own transaction: the count begins anew there, and nothing can come in between.
#[derive(Default)]
pub struct Unfollowed {
    /// By name, since the last marker.
    positions: HashMap<String, StreamTime>,
}

impl Unfollowed {
    /// For a channel that has been fed up to here.
    pub fn count_from(&mut self, name: String, position: StreamTime) {
        self.positions.insert(name, position);
    }

    pub fn hear(&mut self, context: &Context, clock: &StreamClock, header: Header) {
        let last = self.positions.get(&header.name).copied().unwrap_or(0);
        let Some(position) = clock.next_after(last) else {
            return;
        };
        if judge(context, &header).is_ok() {
            let id = message_id(position);
            // Without the clock it names no message, which a subscriber who starts from it has to be
            // told. The second 0 would stand for no id at all.
            let time = id.time.max(1);
            let answer = ChannelInfo {
                last_id: MessageId { time, ..id },
                ..ChannelInfo::default()
            };
            note(context, &header, answer);
        }
        self.positions.insert(header.name, position);
    }
}
