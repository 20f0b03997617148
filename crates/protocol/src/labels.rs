//! What the server notes on a message, beside its content.
//!
//! Each label is a tag (`u8`), a length (`u16`, little-endian) and a value. The store, its files and
//! the backends carry these bytes as they are, so a tag's meaning never changes, and one that this
//! release does not know is passed on. No publisher supplies them: only the module makes labels.

use std::num::NonZeroU64;

use sha1::{Digest, Sha1};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Label {
    /// The publisher's user, in UTF-8.
    User = 1,
    /// The [`ConnectionId`] to leave out of delivery, little-endian.
    Except = 2,
    /// It is its channel's last message. The value is empty.
    Final = 3,
    /// Its [`IdempotencyKey`](crate::IdempotencyKey).
    Key = 4,
    /// In a wildcard's log: the part of its own channel's id that the `*` stands for.
    Channel = 5,
    /// In a wildcard's log on a backend: the idempotency key that it has in its own channel.
    OriginalKey = 6,
}

/// Names a connection among those of all servers. It is random, so they need not agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId(pub NonZeroU64);

impl ConnectionId {
    pub fn from_random(bytes: [u8; 8]) -> Self {
        Self(NonZeroU64::new(u64::from_le_bytes(bytes)).unwrap_or(NonZeroU64::MIN))
    }

    /// The id of each connection of the client that has this secret. It is a hash, so no client can
    /// take an id that it has only seen.
    pub fn from_secret(secret: &[u8]) -> Self {
        let digest = Sha1::digest(secret);
        Self::from_random(*digest.first_chunk().expect("SHA-1 has 20 bytes"))
    }
}

/// A message's labels, encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Labels<'a>(&'a [u8]);

impl<'a> Labels<'a> {
    /// Any bytes will do: a label that is cut short, and what follows it, count as missing.
    #[inline]
    pub const fn new(encoded: &'a [u8]) -> Self {
        Self(encoded)
    }

    #[inline]
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    fn iter(self) -> impl Iterator<Item = (u8, &'a [u8])> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let &[tag, low, high] = rest.split_off(..3)?.as_array()?;
            let value = rest.split_off(..usize::from(u16::from_le_bytes([low, high])))?;
            Some((tag, value))
        })
    }

    #[inline]
    pub fn get(self, label: Label) -> Option<&'a [u8]> {
        let (_, value) = self.iter().find(|&(tag, _)| tag == label as u8)?;
        Some(value)
    }

    #[inline]
    pub fn has(self, label: Label) -> bool {
        self.get(label).is_some()
    }

    pub fn user(self) -> Option<&'a str> {
        str::from_utf8(self.get(Label::User)?).ok()
    }

    #[inline]
    pub fn except(self) -> Option<ConnectionId> {
        let id = u64::from_le_bytes(*self.get(Label::Except)?.as_array()?);
        NonZeroU64::new(id).map(ConnectionId)
    }
}

/// Labels that are being put together. It allocates nothing while there are none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelsBuf(Vec<u8>);

impl LabelsBuf {
    /// Gives a label this value, in place of any other.
    ///
    /// # Panics
    ///
    /// If the value has 64 kB or more. Callers limit what clients bring to far less.
    pub fn set(&mut self, label: Label, value: &[u8]) {
        if self.as_labels().has(label) {
            let old = std::mem::take(self);
            let others = old.as_labels().iter().filter(|it| it.0 != label as u8);
            others.for_each(|(tag, value)| self.push(tag, value));
        }
        self.push(label as u8, value);
    }

    pub fn set_except(&mut self, connection: ConnectionId) {
        self.set(Label::Except, &connection.0.get().to_le_bytes());
    }

    fn push(&mut self, tag: u8, value: &[u8]) {
        let length = u16::try_from(value.len()).expect("a label's value is limited");
        self.0.reserve(3 + value.len());
        self.0.push(tag);
        self.0.extend_from_slice(&length.to_le_bytes());
        self.0.extend_from_slice(value);
    }

    #[inline]
    pub fn as_labels(&self) -> Labels<'_> {
        Labels(&self.0)
    }
}

impl From<Labels<'_>> for LabelsBuf {
    #[inline]
    fn from(labels: Labels<'_>) -> Self {
        Self(labels.0.to_vec())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENCODED: &[u8] = b"\x01\x03\0ann\x02\x08\0\x07\0\0\0\0\0\0\0\x03\0\0";

    #[test]
    fn the_encoding_stays_what_is_stored() {
        let connection = ConnectionId::from_random(7u64.to_le_bytes());
        let mut labels = LabelsBuf::default();
        labels.set(Label::User, b"ann");
        labels.set_except(connection);
        labels.set(Label::Final, b"");
        let labels = labels.as_labels();
        assert_eq!(labels.as_bytes(), ENCODED);
        assert_eq!(labels.user(), Some("ann"));
        assert_eq!(labels.except(), Some(connection));
        assert!(labels.has(Label::Final) && !labels.has(Label::Key));
    }

    #[test]
    fn setting_replaces_one_label_and_keeps_unknown_ones() {
        let mut labels = LabelsBuf::from(Labels::new(b"\x01\x03\0ann\xfe\x01\0?"));
        labels.set(Label::User, b"bo");
        assert_eq!(labels.as_labels().as_bytes(), b"\xfe\x01\0?\x01\x02\0bo");
    }

    #[test]
    fn a_label_that_is_cut_short_is_missing() {
        for length in 0..ENCODED.len() {
            let labels = Labels::new(&ENCODED[..length]);
            assert_eq!(labels.user().is_some(), length >= 6);
            assert_eq!(labels.except().is_some(), length >= 17);
            assert!(!labels.has(Label::Final));
        }
    }
}
