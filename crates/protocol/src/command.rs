//! What a client of the subprotocol `ws+json.nchan` asks for, and the answers.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::value::RawValue;

use crate::envelope::write_string;
use crate::text::{write_all, write_number};
use crate::websocket::write_text;
use crate::{Message, Position};

#[derive(Debug, PartialEq, Eq)]
pub struct Command {
    /// The client's name for the channel. It is not empty, and has no control characters.
    pub channel: String,
    pub action: Action,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Subscribe { after: Option<Position> },
    Unsubscribe,
    Publish(Post),
}

/// A message to publish.
#[derive(Debug, PartialEq, Eq)]
pub struct Post {
    body: Vec<u8>,
    content_type: String,
    event: String,
}

impl Post {
    pub fn message(&self) -> Message<'_> {
        Message {
            body: &self.body,
            content_type: self.content_type.as_bytes(),
            event: self.event.as_bytes(),
            ..Message::default()
        }
    }
}

/// A command's `ref`, as it was written.
#[derive(Debug, Default)]
pub struct Reference(Option<Box<RawValue>>);

/// Reads a command. An error is the reason to give with status 400.
pub fn parse(text: &[u8]) -> (Reference, Result<Command, String>) {
    match serde_json::from_slice(text).map(Members) {
        Ok(members) => (
            Reference(members.get("ref").map(ToOwned::to_owned)),
            members.command(),
        ),
        Err(_) => (
            Reference::default(),
            Err("a command must be a JSON object".into()),
        ),
    }
}

struct Members<'a>(BTreeMap<String, &'a RawValue>);

impl Members<'_> {
    /// A member that is `null` counts as missing.
    fn get(&self, name: &str) -> Option<&RawValue> {
        let value = self.0.get(name).copied();
        value.filter(|value| value.get() != "null")
    }

    fn string(&self, name: &str) -> Result<Option<String>, String> {
        let read = |value: &RawValue| serde_json::from_str(value.get());
        let text = self.get(name).map(read).transpose();
        text.map_err(|_| format!("\"{name}\" must be a string of valid Unicode"))
    }

    /// Text that the configuration may put in a header. Empty if it is missing.
    fn label(&self, name: &str) -> Result<String, String> {
        let text = self.string(name)?.unwrap_or_default();
        match text.contains(char::is_control) {
            true => Err(format!("\"{name}\" must not have control characters")),
            false => Ok(text),
        }
    }

    fn command(&self) -> Result<Command, String> {
        let action = match self.string("type")?.as_deref() {
            Some("subscribe") => Action::Subscribe {
                after: self.after()?,
            },
            Some("unsubscribe") => Action::Unsubscribe,
            Some("publish") => Action::Publish(self.post()?),
            _ => return Err(r#""type" must be "subscribe", "unsubscribe" or "publish""#.into()),
        };
        match self.label("channel")? {
            channel if channel.is_empty() => Err("\"channel\" is missing".into()),
            channel => Ok(Command { channel, action }),
        }
    }

    fn after(&self) -> Result<Option<Position>, String> {
        let read = |id: String| match Position::parse(id.as_bytes()) {
            Ok(Some(position)) if position.channels() == 1 => Ok(position),
            _ => Err("\"after\" must be the id of a message".into()),
        };
        self.string("after")?.map(read).transpose()
    }

    fn post(&self) -> Result<Post, String> {
        let mut content_type = self.label("content_type")?;
        let body = match (self.get("data"), self.string("data_base64")?) {
            (Some(data), None) if data.get().starts_with('"') => {
                self.string("data")?.unwrap_or_default().into_bytes()
            }
            (Some(data), None) => {
                if content_type.is_empty() {
                    content_type.push_str("application/json");
                }
                data.get().into()
            }
            (None, Some(encoded)) => BASE64
                .decode(encoded)
                .map_err(|_| "\"data_base64\" is not base64")?,
            _ => return Err(r#"there must be either "data" or "data_base64""#.into()),
        };
        Ok(Post {
            body,
            content_type,
            event: self.label("event")?,
        })
    }
}

impl Reference {
    /// Appends the frame that confirms the command. A subscription's has the id that it starts after.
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
            write_all([br#","ref":"#, reference.get().as_bytes()], &mut answer);
        }
        answer
    }
}
