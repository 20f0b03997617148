//! The channels that a request addresses.

use std::fmt;

use memchr::memmem;
use smallvec::SmallVec;

use crate::http::percent_decode;
use crate::wildcard::{self, Separator};

/// The most channels that one request can multiplex.
pub const MAX_CHANNELS: usize = 255;

/// The group that no configuration can name.
pub const RESERVED_GROUP: &[u8] = b"m";

/// A group and the ids of some of its channels, in order. Ids are arbitrary bytes.
#[derive(PartialEq, Eq)]
pub struct Channels {
    /// The number of ids, then the group and each id behind its length in LEB128. Every
    /// subscriber keeps one of these, so short names stay off the heap.
    packed: SmallVec<u8, 24>,
}

/// Why a request's channels were refused. The text is for the response's body, and quotes nothing
/// that the client sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InvalidChannel {
    ReservedGroup,
    SlashInGroup,
    IdTooLong { length: usize, max_length: usize },
    TooManyChannels,
    EscapedDelimiter,
    Wildcard(wildcard::InvalidId),
}

impl Channels {
    /// No channels yet, in `group`.
    #[inline]
    pub fn new(group: &[u8]) -> Result<Channels, InvalidChannel> {
        if group == RESERVED_GROUP {
            Err(InvalidChannel::ReservedGroup)
        } else if group.contains(&b'/') {
            Err(InvalidChannel::SlashInGroup)
        } else {
            Ok(Channels::in_group(group))
        }
    }

    /// A channel that the module itself has named.
    pub fn one(group: &[u8], id: &[u8]) -> Channels {
        let mut channels = Channels::in_group(group);
        channels.append_id(id);
        channels
    }

    /// Adds the ids in `value`, which `max_length` limits as a whole. An error adds nothing.
    pub fn push(
        &mut self,
        value: &[u8],
        delimiter: Option<&[u8]>,
        max_length: usize,
    ) -> Result<(), InvalidChannel> {
        let length = value.len();
        if length > max_length {
            return Err(InvalidChannel::IdTooLong { length, max_length });
        }
        let room = MAX_CHANNELS - self.len();
        let delimiter = delimiter.filter(|delimiter| !delimiter.is_empty());
        let splits = delimiter.map_or(0, |it| memmem::find_iter(value, it).take(room).count());
        if splits >= room {
            return Err(InvalidChannel::TooManyChannels);
        }
        self.packed.reserve_exact(length + 1);
        let mut start = 0;
        if let Some(delimiter) = delimiter {
            for end in memmem::find_iter(value, delimiter) {
                self.append_id(&value[start..end]);
                start = end + delimiter.len();
            }
        }
        self.append_id(&value[start..]);
        Ok(())
    }

    #[inline]
    pub fn group(&self) -> &[u8] {
        take_name(&mut &self.packed[1..])
    }

    pub fn len(&self) -> usize {
        usize::from(self.packed[0])
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn ids(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        let mut rest = &self.packed[1..];
        take_name(&mut rest);
        (0..self.len()).map(move |_| take_name(&mut rest))
    }

    /// The logs that these channels are read from, where there are wildcards.
    #[must_use]
    pub fn logs(&self, separator: Separator<'_>) -> Channels {
        let mut logs = Channels::in_group(self.group());
        self.ids()
            .for_each(|id| logs.append_id(&separator.log_of(id)));
        logs
    }

    #[inline]
    fn in_group(group: &[u8]) -> Channels {
        let mut channels = Channels {
            packed: SmallVec::from([0]),
        };
        channels.append_name(group);
        channels
    }

    fn append_id(&mut self, id: &[u8]) {
        self.packed[0] += 1;
        self.append_name(id);
    }

    #[inline]
    fn append_name(&mut self, name: &[u8]) {
        let mut length = name.len();
        while length >= 0x80 {
            self.packed.push(length as u8 | 0x80);
            length >>= 7;
        }
        self.packed.push(length as u8);
        if !name.is_empty() {
            self.packed.extend_from_slice_copy(name);
        }
    }
}

/// A derived `Clone` would copy the bytes one at a time.
impl Clone for Channels {
    fn clone(&self) -> Self {
        Self {
            packed: SmallVec::from(&self.packed[..]),
        }
    }
}

/// `value` with the delimiter in place of each percent-encoded form of it, if it has any.
pub fn unescape_delimiter(value: &[u8], delimiter: &[u8]) -> Option<Vec<u8>> {
    memchr::memchr(b'%', value).filter(|_| !delimiter.is_empty())?;
    let (mut rest, mut unescaped) = (value, Vec::new());
    while let [first, later @ ..] = rest {
        let step = |text, &byte| skip_byte(text, byte);
        let after = rest.strip_prefix(delimiter);
        match after.or_else(|| delimiter.iter().try_fold(rest, step)) {
            Some(after) => {
                unescaped.extend_from_slice(delimiter);
                rest = after;
            }
            None => {
                unescaped.push(*first);
                rest = later;
            }
        }
    }
    (unescaped.len() < value.len()).then_some(unescaped)
}

/// What follows `byte`, if `text` starts with it or with its escape.
fn skip_byte(text: &[u8], byte: u8) -> Option<&[u8]> {
    match text.split_at_checked(3) {
        Some((escape @ [b'%', ..], rest)) if *percent_decode(escape) == [byte] => Some(rest),
        _ => text.strip_prefix(&[byte]),
    }
}

#[inline]
fn take_name<'a>(packed: &mut &'a [u8]) -> &'a [u8] {
    let (mut length, mut at) = (usize::from(packed[0] & 0x7f), 1);
    while packed[at - 1] >= 0x80 {
        length |= usize::from(packed[at] & 0x7f) << (7 * at);
        at += 1;
    }
    let (name, rest) = packed[at..].split_at(length);
    *packed = rest;
    name
}

impl fmt::Debug for Channels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut list = f.debug_list();
        for id in self.ids() {
            list.entry(&format_args!(
                "{}/{}",
                self.group().escape_ascii(),
                id.escape_ascii()
            ));
        }
        list.finish()
    }
}

impl fmt::Display for InvalidChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReservedGroup => f.write_str("the channel group \"m\" is reserved"),
            Self::SlashInGroup => f.write_str("a channel group may not contain \"/\""),
            Self::IdTooLong { length, max_length } => write!(
                f,
                "the channel id is too long: it has {length} bytes, and \
                 nchan_max_channel_id_length is {max_length}"
            ),
            Self::EscapedDelimiter => f.write_str(
                "the channel id has its delimiter percent-encoded, as %2C is a comma: send the \
                 delimiter as it is, or set nchan_channel_id_escaped_delimiter",
            ),
            Self::TooManyChannels => write!(f, "too many channel ids: the limit is {MAX_CHANNELS}"),
            Self::Wildcard(reason) => reason.fmt(f),
        }
    }
}

impl std::error::Error for InvalidChannel {}
