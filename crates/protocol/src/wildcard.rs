//! Ids such as `prices.eu.*`, which stand for all channels below a prefix.
//!
//! A publish also enters the log of each wildcard above its channel, so a wildcard is read like any
//! channel. That log's id is the wildcard and a NUL, which no request can carry. So a location
//! without wildcards, where `*` is an ordinary character, can neither read nor write it.

use std::borrow::Cow;
use std::fmt;

use memchr::memmem;

/// The most levels that an id may have. Each costs a copy of every message.
const MAX_LEVELS: usize = 16;
/// A copy's labels hold most of its channel's id.
const MAX_LENGTH: usize = 2048;

/// What stands between the levels of an id. It is not empty, and has no `*`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Separator<'a>(&'a [u8]);

/// Why an id cannot be used where there are wildcards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InvalidId {
    MisplacedStar,
    TooManyLevels,
    TooLong,
}

impl<'a> Separator<'a> {
    pub fn new(text: &'a [u8]) -> Option<Self> {
        (!text.is_empty() && !text.contains(&b'*')).then_some(Self(text))
    }

    /// Where each level of `id` begins.
    fn starts(self, id: &[u8]) -> impl Iterator<Item = usize> {
        let later = memmem::find_iter(id, self.0).map(move |at| at + self.0.len());
        std::iter::once(0).chain(later)
    }

    /// Refuses an id that is past a limit, or that looks like a pattern which would match nothing.
    pub fn check(self, id: &[u8]) -> Result<(), InvalidId> {
        if id.len() > MAX_LENGTH {
            return Err(InvalidId::TooLong);
        }
        if self.starts(id).nth(MAX_LEVELS).is_some() {
            return Err(InvalidId::TooManyLevels);
        }
        let is_inner_star =
            |start| matches!(&id[start..], [b'*', rest @ ..] if rest.starts_with(self.0));
        if self.starts(id).any(is_inner_star) || (id.ends_with(b"*") && !self.is_wildcard(id)) {
            return Err(InvalidId::MisplacedStar);
        }
        Ok(())
    }

    pub fn is_wildcard(self, id: &[u8]) -> bool {
        id.ends_with(b"*") && self.starts(id).last() == Some(id.len() - 1)
    }

    /// The id of the log that a subscriber of `id` reads.
    pub fn log_of(self, id: &[u8]) -> Cow<'_, [u8]> {
        match self.is_wildcard(id) {
            true => [id, b"\0"].concat().into(),
            false => id.into(),
        }
    }

    /// For each wildcard above a channel: the id of its log, and what its `*` stands for.
    pub fn above(self, id: &[u8]) -> impl Iterator<Item = (Vec<u8>, &[u8])> {
        self.starts(id).map(|start| {
            let (prefix, rest) = id.split_at(start);
            ([prefix, b"*\0"].concat(), rest)
        })
    }

    /// How many wildcards are above a channel.
    pub fn levels(self, id: &[u8]) -> usize {
        self.starts(id).count()
    }
}

/// The channel whose message a wildcard's log has a copy of. `rest` is what the `*` stands for.
pub fn original(log: &[u8], rest: &[u8]) -> Option<Vec<u8>> {
    Some([log.strip_suffix(b"*\0")?, rest].concat())
}

/// A log's id as users know it.
pub fn shown(id: &[u8]) -> &[u8] {
    match id {
        [.., b'*', 0] => &id[..id.len() - 1],
        _ => id,
    }
}

impl fmt::Display for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::MisplacedStar => {
                f.write_str("a wildcard's \"*\" must be the whole last level of the channel id")
            }
            Self::TooManyLevels => write!(
                f,
                "with nchan_channel_wildcards, a channel id has at most {MAX_LEVELS} levels"
            ),
            Self::TooLong => write!(
                f,
                "with nchan_channel_wildcards, a channel id has at most {MAX_LENGTH} bytes"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOT: Separator = Separator(b".");

    fn above(separator: &str, id: &str) -> Vec<String> {
        let separator = Separator::new(separator.as_bytes()).unwrap();
        let show = |(log, rest): (Vec<u8>, &[u8])| {
            assert_eq!(separator.log_of(shown(&log)), log);
            format!("{} {}", shown(&log).escape_ascii(), rest.escape_ascii())
        };
        separator.above(id.as_bytes()).map(show).collect()
    }

    #[test]
    fn each_level_has_a_wildcard() {
        assert_eq!(above(".", "a.b.c"), ["* a.b.c", "a.* b.c", "a.b.* c"]);
        assert_eq!(above(".", "a"), ["* a"]);
        assert_eq!(above(".", "a."), ["* a.", "a.* "]);
        assert_eq!(above("::", "a:::b"), ["* a:::b", "a::* :b"]);
    }

    #[test]
    fn only_a_whole_last_level_is_a_wildcard() {
        for id in ["*", "a.*", "a.b.*", ".*"].map(str::as_bytes) {
            assert!(DOT.is_wildcard(id) && DOT.check(id).is_ok());
        }
        for id in ["", "a", "a.", "a*b", "a.*b.c", "a*.b"].map(str::as_bytes) {
            assert!(!DOT.is_wildcard(id) && DOT.check(id).is_ok());
            assert_eq!(DOT.log_of(id), id);
        }
        for id in ["a*", "a.b*", "a.**", "*.b", "a.*.c", "a.*.*"].map(str::as_bytes) {
            assert_eq!(DOT.check(id), Err(InvalidId::MisplacedStar));
        }
    }

    #[test]
    fn levels_and_length_are_limited() {
        assert_eq!(DOT.check(&[b'.'; 15]), Ok(()));
        assert_eq!(DOT.check(&[b'.'; 16]), Err(InvalidId::TooManyLevels));
        assert_eq!(DOT.check(&[b'a'; 2048]), Ok(()));
        assert_eq!(DOT.check(&[b'a'; 2049]), Err(InvalidId::TooLong));
    }
}
