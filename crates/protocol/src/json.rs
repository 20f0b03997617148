//! JSON values as they were written, and a quick way through the objects that clients mostly send.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

/// A larger object is left to serde, which is the quicker one with many tiny members.
const MAX_MEMBERS: usize = 12;

/// The text of one valid value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value<'a> {
    pub text: &'a str,
    /// Whether it is known to be a string without escapes.
    is_plain: bool,
}

impl<'de> Deserialize<'de> for Value<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (text, is_plain) = (<&RawValue>::deserialize(deserializer)?.get(), false);
        Ok(Self { text, is_plain })
    }
}

impl<'a> Value<'a> {
    /// What it says, if it is a string and is valid Unicode.
    #[inline(always)]
    pub fn string(self) -> Option<Cow<'a, str>> {
        let inner = self.text.strip_prefix('"')?.strip_suffix('"')?;
        match self.is_plain {
            true => Some(inner.into()),
            false => self.unescape(inner),
        }
    }

    fn unescape(self, inner: &'a str) -> Option<Cow<'a, str>> {
        match memchr::memchr(b'\\', inner.as_bytes()) {
            None => Some(inner.into()),
            Some(_) => serde_json::from_str(self.text).ok().map(Cow::Owned),
        }
    }
}

pub const WHITE_SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

/// Passes on the members of the object that `text` starts with, and returns what follows it. A
/// member that is `null` has no value.
///
/// It gives up on faults, on escapes in names, and on objects that are empty or large. serde then
/// has to read the object from its start.
#[inline]
pub fn skim_object<'a>(
    mut text: &'a str,
    mut member: impl FnMut(&'a str, Option<Value<'a>>),
) -> Option<&'a str> {
    text = after('{', text)?;
    for _ in 0..MAX_MEMBERS {
        let (name, rest) = split_plain_string(skip_space(text))?;
        let (value, rest) = split_value(skip_space(after(':', rest)?))?;
        member(
            &name[1..name.len() - 1],
            (value.text != "null").then_some(value),
        );
        match after(',', rest) {
            Some(rest) => text = rest,
            None => return after('}', rest),
        }
    }
    None
}

#[inline]
fn skip_space(text: &str) -> &str {
    match text.as_bytes() {
        [..=b' ', ..] => text.trim_start_matches(WHITE_SPACE),
        _ => text,
    }
}

#[inline]
fn after(sign: char, text: &str) -> Option<&str> {
    skip_space(text).strip_prefix(sign)
}

#[inline]
fn split_value(text: &str) -> Option<(Value<'_>, &str)> {
    let plain = split_plain_string(text);
    let is_plain = plain.is_some();
    let (text, rest) = plain.or_else(|| split_any_value(text))?;
    Some((Value { text, is_plain }, rest))
}

#[inline(never)]
fn split_any_value(text: &str) -> Option<(&str, &str)> {
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<IgnoredAny>();
    stream.next()?.ok()?;
    text.split_at_checked(stream.byte_offset())
}

/// Splits off a string without escapes, in its quotes.
#[inline]
fn split_plain_string(text: &str) -> Option<(&str, &str)> {
    let inner = text.strip_prefix('"')?.as_bytes();
    let length = plain_length(inner);
    (inner.get(length) == Some(&b'"')).then(|| text.split_at(length + 2))
}

/// How many bytes come before the first quote, backslash or control character.
#[inline]
fn plain_length(bytes: &[u8]) -> usize {
    const ONES: u64 = u64::MAX / 255;
    // The lowest bit that is set is right. Those above it may come from its borrow.
    let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word;
    let (words, rest) = bytes.as_chunks();
    for (index, &word) in words.iter().enumerate() {
        let word = u64::from_le_bytes(word);
        let equal = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let found = (equal(b'"') | equal(b'\\') | below(word, b' ')) & (ONES << 7);
        if found != 0 {
            return 8 * index + found.trailing_zeros() as usize / 8;
        }
    }
    let is_plain = |byte: &&u8| !matches!(byte, b'"' | b'\\' | ..b' ');
    8 * words.len() + rest.iter().take_while(is_plain).count()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Object<'a> = BTreeMap<String, Option<(&'a str, Option<Cow<'a, str>>)>>;

    /// The members, and the length of the object.
    fn skimmed(text: &str) -> Option<(Object<'_>, usize)> {
        let mut object = Object::new();
        let rest = skim_object(text, |name, value| {
            object.insert(name.into(), value.map(|it| (it.text, it.string())));
        })?;
        Some((object, text.len() - rest.len()))
    }

    fn read_by_serde(text: &str) -> Option<(Object<'_>, usize)> {
        let mut stream = serde_json::Deserializer::from_str(text).into_iter();
        let members: BTreeMap<String, Option<Value>> = stream.next()?.ok()?;
        let members = (members.into_iter())
            .map(|(name, value)| (name, value.map(|it| (it.text, it.string()))));
        Some((members.collect(), stream.byte_offset()))
    }

    #[test]
    fn what_is_skimmed_is_what_serde_reads() {
        let text = r#"{"a":"0123456789 é 0123456789", "b" : [1,{"c":"}"}],"":null,"a":-1.5e3,
            "d":"x\"\u00e9","e":true,"f":"" } "next""#;
        assert!(skimmed(text).is_some());
        for (at, old) in text.char_indices() {
            let (before, after) = (&text[..at], &text[at + old.len_utf8()..]);
            let changes = ('\0'..='\u{a2}').flat_map(|new| {
                [
                    format!("{before}{new}{after}"),
                    format!("{before}{new}{old}{after}"),
                ]
            });
            for text in changes.chain([before.into(), format!("{before}{after}")]) {
                if let Some(object) = skimmed(&text) {
                    assert_eq!(Some(object), read_by_serde(&text), "{text}");
                }
            }
        }
    }

    #[test]
    fn unusual_objects_are_left_to_serde() {
        let large = format!("{{{}\"a\":1}}", "\"a\":1,".repeat(MAX_MEMBERS));
        for text in ["{}", r#"{"\u0061":1}"#, &large] {
            assert!(skimmed(text).is_none() && read_by_serde(text).is_some());
        }
    }
}
