//! What names a channel: its backend's space, its group and its id.

/// What names a channel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key<'a> {
    /// 0 for channels that live only here. Each backend has a [`space`] of its own.
    pub space: u32,
    pub group: &'a [u8],
    pub id: &'a [u8],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct OwnedKey {
    pub space: u32,
    pub group: Box<[u8]>,
    pub id: Box<[u8]>,
}

impl OwnedKey {
    pub fn key(&self) -> Key<'_> {
        Key {
            space: self.space,
            group: &self.group,
            id: &self.id,
        }
    }
}

impl From<Key<'_>> for OwnedKey {
    fn from(key: Key<'_>) -> Self {
        Self {
            space: key.space,
            group: key.group.into(),
            id: key.id.into(),
        }
    }
}

/// How the ids of a backend's messages relate to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbering {
    /// The store gives them, as it does without a backend. So a hand-over takes these channels along.
    Store = 0,
    /// An id means the same on every server, and ids rise within each channel.
    Shared = 1,
    /// Like `Shared`, and the messages of all channels arrive in one order. An id with an even tag
    /// is no message's: it marks a place in that order, between all lower and all higher ids.
    Ordered = 2,
    /// Each server numbers the messages for itself. Its tags start at a random number in each
    /// second, so that it does not take another server's id for one of its own.
    PerServer = 3,
}

impl Numbering {
    /// The bits of a space that hold its numbering.
    const BITS: u32 = 3;

    pub fn applies_to(self, space: u32) -> bool {
        space & Self::BITS == self as u32
    }
}

/// A [`Key::space`] for the backend whose settings have this hash.
pub const fn space(hash: u32, numbering: Numbering) -> u32 {
    match hash & !Numbering::BITS | numbering as u32 {
        // That is the space of channels without a backend.
        0 => !Numbering::BITS,
        space => space,
    }
}
