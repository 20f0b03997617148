//! The body of a request to `nchan_batch_publisher`, and its answer.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::MessageId;
use crate::command::{Members, Post, has_controls};
use crate::envelope::write_string;
use crate::json::Value;
use crate::text::write_number;

/// The most messages in a batch. An item counts once for each of its channels, and at least once.
pub const MAX_MESSAGES: usize = 25_000;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// A message, and the client's names for the channels that are to get it.
#[derive(Debug, PartialEq, Eq)]
pub struct Item<'a> {
    names: Names<'a>,
    pub post: Post<'a>,
}

#[derive(Debug, PartialEq, Eq)]
enum Names<'a> {
    One(Cow<'a, str>),
    List(Vec<Cow<'a, str>>),
}

impl<'a> Item<'a> {
    /// None is empty, or has control characters.
    pub fn names(&self) -> &[Cow<'a, str>] {
        match &self.names {
            Names::One(name) => std::slice::from_ref(name),
            Names::List(names) => names,
        }
    }
}

/// Why nothing of a body is published. It quotes nothing that the client sent.
#[derive(Debug, PartialEq, Eq)]
pub enum InvalidBatch {
    Utf16,
    /// The line and the column count from 1, the column in bytes.
    Syntax {
        cause: String,
        line: usize,
        column: usize,
    },
    TooManyMessages,
}

impl InvalidBatch {
    pub fn status(&self) -> u16 {
        match self {
            Self::Utf16 | Self::Syntax { .. } => 400,
            Self::TooManyMessages => 413,
        }
    }

    /// For a fault in what follows the bytes `before`.
    fn after(before: &[u8], cause: &str) -> Self {
        let line_start = memchr::memrchr(b'\n', before).map_or(0, |at| at + 1);
        Self::Syntax {
            cause: cause.into(),
            line: memchr::memchr_iter(b'\n', before).count() + 1,
            column: before.len() - line_start + 1,
        }
    }
}

impl fmt::Display for InvalidBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Utf16 => f.write_str("the body is in UTF-16, and has to be in UTF-8"),
            Self::Syntax {
                cause,
                line,
                column,
            } => write!(
                f,
                "the body is neither a JSON array nor JSON lines: {cause} at line {line}, \
                 column {column}"
            ),
            Self::TooManyMessages => write!(f, "a batch has at most {MAX_MESSAGES} messages"),
        }
    }
}

impl std::error::Error for InvalidBatch {}

/// Steps through the elements of an array, or through values that stand one after another. serde
/// would read an array in one go, and the caller has other work to do in between.
struct Values<'a> {
    text: &'a str,
    at: usize,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Lines,
    ArrayStart,
    AfterElement,
}

impl<'a> Values<'a> {
    fn new(text: &'a str) -> Self {
        let (at, state) = (0, State::Lines);
        let mut values = Self { text, at, state };
        if values.take(b'[') {
            values.state = State::ArrayStart;
        }
        values
    }

    /// Skips white space, and gives the byte after it.
    fn peek(&mut self) -> Option<u8> {
        let bytes = self.text.as_bytes();
        while let Some(b' ' | b'\t' | b'\r' | b'\n') = bytes.get(self.at) {
            self.at += 1;
        }
        bytes.get(self.at).copied()
    }

    fn take(&mut self, byte: u8) -> bool {
        let is_there = self.peek() == Some(byte);
        self.at += usize::from(is_there);
        is_there
    }

    fn fault(&self, at: usize, cause: &str) -> InvalidBatch {
        InvalidBatch::after(&self.text.as_bytes()[..at], cause)
    }

    /// Moves on to the next value, and gives its first byte. `None` at the end.
    fn advance(&mut self) -> Result<Option<u8>, InvalidBatch> {
        let state = self.state;
        let cause = match state {
            State::Lines => return Ok(self.peek()),
            _ if self.take(b']') => match self.peek() {
                None => return Ok(None),
                Some(_) => "text follows the array",
            },
            _ if self.peek().is_none() => "the array does not end",
            State::AfterElement if !self.take(b',') => "expected `,` or `]`",
            _ => match self.peek() {
                None => "the array does not end",
                Some(b']') => "trailing comma",
                first => {
                    self.state = State::AfterElement;
                    return Ok(first);
                }
            },
        };
        Err(self.fault(self.at, cause))
    }

    /// Reads the value that [`advance`](Self::advance) has found.
    fn read<T: Deserialize<'a>>(&mut self) -> Result<T, InvalidBatch> {
        let rest = &self.text[self.at..];
        let mut stream = serde_json::Deserializer::from_str(rest).into_iter();
        let value = stream.next().expect("the text goes on").map_err(|error| {
            let lines = rest.split_inclusive('\n');
            let earlier: usize = lines.take(error.line().max(1) - 1).map(str::len).sum();
            let offset = (earlier + error.column()).saturating_sub(1).min(rest.len());
            // The place in serde's own words counts from the start of this value.
            let text = error.to_string();
            let cause = text.split(" at line ").next().unwrap_or_default();
            self.fault(self.at + offset, cause)
        })?;
        self.at += stream.byte_offset();
        Ok(value)
    }
}

/// Reads a batch, an item at a time.
pub struct Parser<'a> {
    values: Values<'a>,
    messages: usize,
}

impl<'a> Parser<'a> {
    pub fn new(body: &'a [u8]) -> Result<Self, InvalidBatch> {
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'[' | b'{', 0, ..] | [0, b'[' | b'{', ..] =
            body
        {
            return Err(InvalidBatch::Utf16);
        }
        let text = simdutf8::compat::from_utf8(body)
            .map_err(|error| InvalidBatch::after(&body[..error.valid_up_to()], "invalid UTF-8"))?;
        Ok(Self {
            values: Values::new(text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)),
            messages: 0,
        })
    }

    /// The bytes that it has yet to read.
    pub fn left(&self) -> usize {
        self.values.text.len() - self.values.at
    }

    /// The next item, or the reason to refuse just that one with status 400. `None` at the end,
    /// after which it must not be called again.
    pub fn next_item(&mut self) -> Result<Option<Result<Item<'a>, String>>, InvalidBatch> {
        let item = match self.values.advance()? {
            None => return Ok(None),
            Some(b'{') => {
                let (mut members, text) = (Members::default(), self.values.text);
                match members.skim(&text[self.values.at..]) {
                    Some(rest) => self.values.at = text.len() - rest.len(),
                    None => members = self.values.read()?,
                }
                item(&members)
            }
            Some(_) => {
                self.values.read::<IgnoredAny>()?;
                Err("an item must be a JSON object".into())
            }
        };
        self.messages += item.as_ref().map_or(1, |it| it.names().len().max(1));
        if self.messages > MAX_MESSAGES {
            return Err(InvalidBatch::TooManyMessages);
        }
        Ok(Some(item))
    }
}

fn item<'a>(members: &Members<'a>) -> Result<Item<'a>, String> {
    if (members.get("type")).is_some_and(|kind| kind.string().as_deref() != Some("publish")) {
        return Err(r#"in a batch, "type" can only be "publish""#.into());
    }
    let names = match (members.get("channel"), members.get("channels")) {
        (Some(one), None) => Names::One(
            name(one)
                .ok_or(r#""channel" must be a string, not empty, without control characters"#)?,
        ),
        (None, Some(list)) => Names::List(names(list).ok_or(
            r#""channels" must be an array of strings, not empty, without control characters"#,
        )?),
        _ => return Err(r#"there must be either "channel" or "channels""#.into()),
    };
    let post = members.post()?;
    Ok(Item { names, post })
}

#[inline]
fn name(value: Value<'_>) -> Option<Cow<'_, str>> {
    value
        .string()
        .filter(|name| !name.is_empty() && !has_controls(name))
}

/// It stops at the first name that is too many for a batch.
fn names(list: Value<'_>) -> Option<Vec<Cow<'_, str>>> {
    let (mut values, mut names) = (Values::new(list.text), Vec::new());
    if !matches!(values.state, State::ArrayStart) {
        return None;
    }
    while names.len() <= MAX_MESSAGES && values.advance().ok()?.is_some() {
        names.push(name(values.read().ok()?)?);
    }
    Some(names)
}

/// Why a message was not published.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub status: u16,
    pub reason: Cow<'static, str>,
}

/// What became of an item's message under one name. A name for several channels gives no id.
pub type Outcome = Result<Option<MessageId>, Refusal>;

/// The answer to a batch, written an item at a time.
pub struct Results(Vec<u8>);

impl Results {
    pub fn new(messages: usize) -> Self {
        let mut json = Vec::with_capacity(24 * messages + 16);
        json.extend_from_slice(br#"{"results":["#);
        Self(json)
    }

    /// Adds an item that could be read, with an outcome for each of its names.
    pub fn push(&mut self, item: &Item<'_>, outcomes: &[Outcome]) {
        match (&item.names, outcomes) {
            (Names::One(_), [Err(refusal)]) => return self.refuse(refusal.status, &refusal.reason),
            (Names::One(_), [outcome]) => {
                self.0.extend_from_slice(br#"{"id":"#);
                self.write_id(outcome);
            }
            _ => {
                self.0.extend_from_slice(br#"{"ids":["#);
                for outcome in outcomes {
                    self.write_id(outcome);
                    self.0.push(b',');
                }
                self.close(b"]");
                if let Some(refusal) = outcomes.iter().find_map(|it| it.as_ref().err()) {
                    self.0.push(b',');
                    self.write_refusal(refusal.status, &refusal.reason);
                }
            }
        }
        self.0.extend_from_slice(b"},");
    }

    /// Adds an item of which nothing was published.
    pub fn refuse(&mut self, status: u16, reason: &str) {
        self.0.push(b'{');
        self.write_refusal(status, reason);
        self.0.extend_from_slice(b"},");
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.close(b"]}");
        self.0
    }

    /// Ends an array, each of whose elements has a comma after it.
    fn close(&mut self, end: &[u8]) {
        self.0.pop_if(|last| *last == b',');
        self.0.extend_from_slice(end);
    }

    fn write_id(&mut self, outcome: &Outcome) {
        let Ok(Some(id)) = outcome else {
            return self.0.extend_from_slice(b"null");
        };
        self.0.push(b'"');
        id.write(&mut self.0);
        self.0.push(b'"');
    }

    fn write_refusal(&mut self, status: u16, reason: &str) {
        self.0.extend_from_slice(br#""status":"#);
        write_number(status, &mut self.0);
        self.0.extend_from_slice(br#","reason":"#);
        write_string(reason, &mut self.0);
    }
}
