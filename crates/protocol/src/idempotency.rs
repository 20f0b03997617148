//! The keys by which a channel tells a retry from a new publish.

use std::fmt;

use sha1::{Digest, Sha1};

use crate::{Label, Labels, LabelsBuf, MessageId};

/// The digest of a publisher's key, so that all keys take the same room. It is stored, and servers
/// compare it, so the way that it is made never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IdempotencyKey(pub [u8; 16]);

/// A key that is empty or too long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidKey;

impl IdempotencyKey {
    /// The seconds for which a channel remembers a key.
    pub const LIFETIME: u32 = 300;
    const MAX_LENGTH: usize = 255;

    pub fn new(text: &[u8]) -> Result<Self, InvalidKey> {
        match text.len() {
            1..=Self::MAX_LENGTH => Ok(Self::of([text])),
            _ => Err(InvalidKey),
        }
    }

    /// Reads the header `Idempotency-Key`. Its specification has the key in quotes, and most
    /// clients leave them out.
    pub fn from_header(value: &[u8]) -> Result<Self, InvalidKey> {
        let value = value.trim_ascii();
        Self::new(value.strip_circumfix(b"\"", b"\"").unwrap_or(value))
    }

    /// The key for a copy of the message that has this key, and this id in this channel. Other
    /// channels may use the same key, and so may this one after a DELETE.
    #[must_use]
    pub fn for_copy(self, channel: &[u8], id: MessageId) -> Self {
        let [time, tag] = [id.time, id.tag].map(u32::to_le_bytes);
        Self::of([&self.0, &time, &tag, channel])
    }

    /// The key for the message at this index of the batch that has this key.
    #[must_use]
    pub fn for_part(self, index: usize) -> Self {
        Self::of([&self.0, &(index as u64).to_le_bytes()])
    }

    fn of<const N: usize>(parts: [&[u8]; N]) -> Self {
        let digest = parts.iter().fold(Sha1::new(), Sha1::chain_update);
        let digest = digest.finalize();
        Self(*digest.first_chunk().expect("SHA-1 has 20 bytes"))
    }
}

impl fmt::Display for IdempotencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Display for InvalidKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let most = IdempotencyKey::MAX_LENGTH;
        write!(f, "an idempotency key must have 1 to {most} bytes")
    }
}

impl std::error::Error for InvalidKey {}

impl Labels<'_> {
    #[inline]
    pub fn key(self) -> Option<IdempotencyKey> {
        Some(IdempotencyKey(*self.get(Label::Key)?.as_array()?))
    }

    pub fn original_key(self) -> Option<IdempotencyKey> {
        Some(IdempotencyKey(*self.get(Label::OriginalKey)?.as_array()?))
    }

    /// Whether the message is the last of the log that it is in. A wildcard's goes on after the last
    /// message of any one channel.
    #[inline]
    pub fn ends_log(self) -> bool {
        self.has(Label::Final) && !self.has(Label::Channel)
    }
}

impl LabelsBuf {
    pub fn set_key(&mut self, key: IdempotencyKey) {
        self.set(Label::Key, &key.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digest_stays_what_is_stored() {
        let key = IdempotencyKey::new(b"abc").unwrap();
        assert_eq!(key.to_string(), "a9993e364706816aba3e25717850c26c");
    }

    #[test]
    fn a_header_may_have_quotes() {
        for header in ["abc", "\"abc\"", " abc\t"] {
            let key = IdempotencyKey::from_header(header.as_bytes());
            assert_eq!(key, IdempotencyKey::new(b"abc"));
        }
        assert!(IdempotencyKey::from_header(b"\"").is_ok());
        assert_eq!(IdempotencyKey::from_header(b"\"\""), Err(InvalidKey));
    }

    #[test]
    fn a_key_has_1_to_255_bytes() {
        let is_valid = |length| IdempotencyKey::new(&vec![b'k'; length]).is_ok();
        assert_eq!([0, 1, 255, 256].map(is_valid), [false, true, true, false]);
    }
}
