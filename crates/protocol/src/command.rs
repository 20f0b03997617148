//! What a client of the subprotocol `ws+json.nchan` asks for, and the answers.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use smallvec::SmallVec;

use crate::envelope::write_string;
use crate::history::{Page, Query};
use crate::json::{Value, WHITE_SPACE, skim_object};
use crate::presence::Wish;
use crate::text::{write_all, write_number};
use crate::websocket::write_text;
use crate::{ConnectionId, IdempotencyKey, Label, LabelsBuf, Message, Position};

/// The bytes of JSON that a `ref` may have. The answer repeats it, and waits in memory until the
/// client reads.
const MAX_REFERENCE: usize = 1024;

/// The members that a command can have. Others are skipped.
const NAMES: &[&str] = &[
    "type",
    "channel",
    "channels",
    "before",
    "limit",
    "ref",
    "after",
    "presence",
    "data",
    "data_base64",
    "content_type",
    "event",
    "echo",
    "token",
    "key",
    "final",
    "secret",
];

#[derive(Debug, PartialEq, Eq)]
pub struct Command<'a> {
    /// The client's name for the channel. It has no control characters, and is empty only if the
    /// action concerns no channel.
    pub channel: String,
    pub action: Action<'a>,
}

impl<'a> Command<'a> {
    fn without_channel(action: Action<'a>) -> Self {
        let channel = String::new();
        Self { channel, action }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action<'a> {
    Subscribe {
        after: Option<Position>,
        presence: Option<Wish>,
    },
    Unsubscribe,
    History(Query),
    Publish(Post<'a>),
    Ping,
    /// Replaces the socket's token.
    Token(String),
    /// Gives the socket the id that the client's earlier ones had.
    Client(ConnectionId),
}

/// A message to publish.
#[derive(Debug, PartialEq, Eq)]
pub struct Post<'a> {
    body: Cow<'a, [u8]>,
    content_type: Cow<'a, str>,
    event: Cow<'a, str>,
    /// Whether the publisher's own socket is to get it too.
    pub echo: bool,
    labels: LabelsBuf,
}

impl Post<'_> {
    pub fn message(&self) -> Message<'_> {
        Message {
            body: &self.body,
            content_type: self.content_type.as_bytes(),
            event: self.event.as_bytes(),
            labels: self.labels.as_labels(),
            ..Message::default()
        }
    }
}

/// A command's `ref`, as it was written.
#[derive(Debug, Default)]
pub struct Reference(Option<Box<str>>);

/// Reads a command. An error is the reason to give with status 400.
pub fn parse(text: &[u8]) -> (Reference, Result<Command<'_>, String>) {
    let refuse = |reason| (Reference::default(), Err(reason));
    let Some(members) = Members::of(text) else {
        return refuse("a command must be a JSON object".into());
    };
    match members.get("ref") {
        Some(reference) if reference.text.len() > MAX_REFERENCE => refuse(format!(
            "\"ref\" must not have more than {MAX_REFERENCE} bytes"
        )),
        reference => (
            Reference(reference.map(|it| it.text.into())),
            members.command(),
        ),
    }
}

/// The values of those of [`NAMES`] that an object has. One that is `null` counts as missing.
#[derive(Default)]
pub(crate) struct Members<'a> {
    /// For each name, its index among the values.
    places: [Option<u8>; NAMES.len()],
    values: SmallVec<Option<Value<'a>>, 5>,
}

/// A member's name, as its index in [`NAMES`] if it is there.
struct Name(Option<usize>);

impl Name {
    #[inline(always)]
    fn of(text: &str) -> Self {
        Self(NAMES.iter().position(|&name| name == text))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Name(None))
    }
}

impl Visitor<'_> for Name {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self::of(text))
    }
}

/// A derived implementation would take an array too, and refuse a repeated member.
impl<'de> Deserialize<'de> for Members<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Members::default())
    }
}

impl<'de> Visitor<'de> for Members<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(Name(index)) = map.next_key()? {
            match index {
                Some(index) => self.set(index, map.next_value()?),
                None => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

pub(crate) fn has_controls(text: &str) -> bool {
    let is_printable = |byte| matches!(byte, b' '..=b'~');
    !text.bytes().all(is_printable) && text.contains(char::is_control)
}

impl<'a> Members<'a> {
    /// Of an object that is all of `text`.
    fn of(text: &'a [u8]) -> Option<Self> {
        let mut members = Self::default();
        let rest = (simdutf8::basic::from_utf8(text).ok()).and_then(|text| members.skim(text));
        match rest {
            Some(rest) if rest.trim_start_matches(WHITE_SPACE).is_empty() => Some(members),
            _ => serde_json::from_slice(text).ok(),
        }
    }

    /// Fills in those of the object that `text` starts with. See [`skim_object`].
    #[inline]
    pub(crate) fn skim(&mut self, text: &'a str) -> Option<&'a str> {
        skim_object(text, |name, value| {
            if let Name(Some(index)) = Name::of(name) {
                self.set(index, value);
            }
        })
    }

    #[inline(always)]
    pub(crate) fn get(&self, name: &str) -> Option<Value<'a>> {
        self.values[usize::from(self.places[Name::of(name).0?]?)]
    }

    #[inline]
    fn set(&mut self, index: usize, value: Option<Value<'a>>) {
        match self.places[index] {
            Some(place) => self.values[usize::from(place)] = value,
            None => {
                self.places[index] = Some(self.values.len() as u8);
                self.values.push(value);
            }
        }
    }

    #[inline(always)]
    fn string(&self, name: &str) -> Result<Option<Cow<'a, str>>, String> {
        let invalid = || format!("\"{name}\" must be a string of valid Unicode");
        let read = |value: Value<'a>| value.string().ok_or_else(invalid);
        self.get(name).map(read).transpose()
    }

    #[inline(always)]
    fn flag(&self, name: &str) -> Result<Option<bool>, String> {
        let read = |value: Value| serde_json::from_str(value.text);
        let flag = self.get(name).map(read).transpose();
        flag.map_err(|_| format!("\"{name}\" must be true or false"))
    }

    /// Text that the configuration may put in a header. Empty if it is missing.
    #[inline(always)]
    fn label(&self, name: &str) -> Result<Cow<'a, str>, String> {
        let text = self.string(name)?.unwrap_or_default();
        match has_controls(&text) {
            true => Err(format!("\"{name}\" must not have control characters")),
            false => Ok(text),
        }
    }

    fn command(&self) -> Result<Command<'a>, String> {
        let action = match self.string("type")?.as_deref() {
            Some("subscribe") => Action::Subscribe {
                after: self.after()?,
                presence: self.presence()?,
            },
            Some("history") => Action::History(self.query()?),
            Some("unsubscribe") => Action::Unsubscribe,
            Some("publish") => Action::Publish(self.post()?),
            Some("token") => {
                let token = self.string("token")?.ok_or("\"token\" is missing")?;
                return Ok(Command::without_channel(Action::Token(token.into())));
            }
            Some("client") => return Ok(Command::without_channel(Action::Client(self.client()?))),
            Some("ping") => return Ok(Command::without_channel(Action::Ping)),
            _ => return Err(r#""type" must name a command, such as "subscribe""#.into()),
        };
        match self.label("channel")? {
            channel if channel.is_empty() => Err("\"channel\" is missing".into()),
            channel => Ok(Command {
                channel: channel.into(),
                action,
            }),
        }
    }

    fn client(&self) -> Result<ConnectionId, String> {
        match self.string("secret")? {
            Some(secret) if (16..=255).contains(&secret.len()) => {
                Ok(ConnectionId::from_secret(secret.as_bytes()))
            }
            _ => Err("\"secret\" must have 16 to 255 bytes".into()),
        }
    }

    fn presence(&self) -> Result<Option<Wish>, String> {
        let value = self.get("presence").map_or("", |it| it.text);
        Ok(Wish::parse(value.trim_matches('"').as_bytes())?)
    }

    fn after(&self) -> Result<Option<Position>, String> {
        let read = |id: Cow<'_, str>| match Position::parse(id.as_bytes()) {
            Ok(Some(position)) if position.channels() == 1 => Ok(position),
            _ => Err("\"after\" must be the id of a message".into()),
        };
        self.string("after")?.map(read).transpose()
    }

    fn query(&self) -> Result<Query, String> {
        let before = self.string("before")?.unwrap_or_default();
        let limit = self.get("limit").map_or("", |it| it.text);
        Query::parse(before.as_bytes(), limit.as_bytes())
    }

    pub(crate) fn post(&self) -> Result<Post<'a>, String> {
        let mut content_type = self.label("content_type")?;
        let body = match (self.get("data"), self.string("data_base64")?) {
            (Some(data), None) if data.text.starts_with('"') => {
                match self.string("data")?.unwrap_or_default() {
                    Cow::Borrowed(text) => text.as_bytes().into(),
                    Cow::Owned(text) => text.into_bytes().into(),
                }
            }
            (Some(data), None) => {
                if content_type.is_empty() {
                    content_type = "application/json".into();
                }
                data.text.as_bytes().into()
            }
            (None, Some(encoded)) => BASE64
                .decode(&*encoded)
                .map_err(|_| "\"data_base64\" is not base64")?
                .into(),
            _ => return Err(r#"there must be either "data" or "data_base64""#.into()),
        };
        Ok(Post {
            body,
            content_type,
            event: self.label("event")?,
            echo: self.flag("echo")?.unwrap_or(true),
            labels: self.conditions()?,
        })
    }

    /// The labels for `key` and `final`.
    fn conditions(&self) -> Result<LabelsBuf, String> {
        let mut labels = LabelsBuf::default();
        if let Some(key) = self.string("key")? {
            labels.set_key(IdempotencyKey::new(key.as_bytes()).map_err(|it| it.to_string())?);
        }
        if self.flag("final")? == Some(true) {
            labels.set(Label::Final, b"");
        }
        Ok(labels)
    }
}

impl Reference {
    /// Appends the frame that confirms the command. A subscription's has the id that it starts after,
    /// and a publish's the id of its message.
    pub fn confirm(&self, start: Option<&Position>, out: &mut Vec<u8>) {
        let mut answer = self.begin(b"ok");
        if let Some(start) = start {
            answer.extend_from_slice(br#","id":""#);
            start.write(&mut answer);
            answer.push(b'"');
        }
        answer.push(b'}');
        write_text(&answer, out);
    }

    /// Appends the answer to a ping. By its Unix `time`, a client whose clock is wrong can still
    /// tell when its token expires.
    pub fn pong(&self, time: Duration, out: &mut Vec<u8>) {
        let mut answer = self.begin(b"ok");
        answer.extend_from_slice(br#","time":"#);
        write_number(time.as_millis() as u64, &mut answer);
        answer.push(b'}');
        write_text(&answer, out);
    }

    /// Appends the answer to `history`.
    pub fn page(&self, page: &Page, out: &mut Vec<u8>) {
        let mut answer = self.begin(b"ok");
        answer.push(b',');
        page.complete(&mut answer);
        write_text(&answer, out);
    }

    /// Appends the frame that refuses the command.
    pub fn refuse(&self, status: u16, reason: &str, out: &mut Vec<u8>) {
        let mut answer = self.begin(b"error");
        answer.extend_from_slice(br#","status":"#);
        write_number(status, &mut answer);
        answer.extend_from_slice(br#","reason":"#);
        write_string(reason, &mut answer);
        answer.push(b'}');
        write_text(&answer, out);
    }

    fn begin(&self, kind: &[u8]) -> Vec<u8> {
        let mut answer = Vec::with_capacity(64);
        write_all([br#"{"type":""#, kind, b"\""], &mut answer);
        if let Some(reference) = &self.0 {
            write_all([br#","ref":"#, reference.as_bytes()], &mut answer);
        }
        answer
    }
}
