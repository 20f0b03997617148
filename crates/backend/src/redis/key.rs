//! The names that a channel has in Redis.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::LazyLock;

use crate::interface::{Channel, Interest};

pub const SLOTS: usize = 16_384;

/// Stands for `}`, which would end the hash tag.
const BRACE: u8 = 0x19;

/// `namespace{channel:group/id}`. The channel's other names are this with a suffix, so that all of
/// them share a cluster slot.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Vec<u8>);

impl Key {
    /// `None` if the channel's name has the byte that stands for `}`: it would be another's too.
    pub fn new(namespace: &[u8], channel: Channel) -> Option<Self> {
        if channel.group.contains(&BRACE) || channel.id.contains(&BRACE) {
            return None;
        }
        let parts = [
            namespace,
            b"{channel:",
            channel.group,
            b"/",
            channel.id,
            b"}",
        ];
        let mut key = parts.concat();
        let last = key.len() - 1;
        for byte in key[..last].iter_mut().filter(|byte| **byte == b'}') {
            *byte = BRACE;
        }
        Some(Self(key))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn with(&self, suffix: &str) -> Vec<u8> {
        [&self.0, suffix.as_bytes()].concat()
    }

    /// The pub/sub channel of its announcements.
    pub fn topic(&self) -> Vec<u8> {
        self.with(":pubsub")
    }

    /// The channel's name as alerts give it: `group/id`.
    pub fn name(&self) -> &[u8] {
        &self.tag()["channel:".len()..]
    }

    pub fn slot(&self) -> u16 {
        slot_of(self.tag())
    }

    fn tag(&self) -> &[u8] {
        let open = self.0.iter().position(|&byte| byte == b'{').unwrap_or(0);
        &self.0[open + 1..self.0.len() - 1]
    }
}

/// A channel under its names here and in Redis.
pub struct RemoteChannel {
    group: Box<[u8]>,
    id: Box<[u8]>,
    pub key: Key,
    pub slot: u16,
    /// The settings of the latest subscriber.
    pub interest: Cell<Interest>,
}

impl RemoteChannel {
    pub fn new(name: Channel, key: Key) -> Rc<Self> {
        Rc::new(Self {
            group: name.group.into(),
            id: name.id.into(),
            slot: key.slot(),
            key,
            interest: Cell::default(),
        })
    }

    pub fn name(&self) -> Channel<'_> {
        let (group, id) = (&*self.group, &*self.id);
        Channel { group, id }
    }
}

/// A key that belongs to no channel. In a cluster, it gets a hash tag that puts it in `slot`.
pub fn key_in_slot(namespace: &[u8], name: &str, slot: Option<u16>) -> Vec<u8> {
    /// For each slot, the least number that is a hash tag of it.
    static TAGS: LazyLock<Vec<u32>> = LazyLock::new(|| {
        let (mut tags, mut missing, mut number) = (vec![0; SLOTS], SLOTS, 0u32);
        while missing > 0 {
            number += 1;
            let tag = &mut tags[usize::from(slot_of(number.to_string().as_bytes()))];
            if *tag == 0 {
                (*tag, missing) = (number, missing - 1);
            }
        }
        tags
    });
    let tag = slot.map(|slot| format!(":{{{}}}", TAGS[usize::from(slot)]));
    [
        namespace,
        name.as_bytes(),
        tag.unwrap_or_default().as_bytes(),
    ]
    .concat()
}

/// The cluster slot of a hash tag, or of a key that has none.
pub fn slot_of(tag: &[u8]) -> u16 {
    crc16::State::<crc16::XMODEM>::calculate(tag) % SLOTS as u16
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(namespace: &str, group: &str, id: &str) -> Option<Key> {
        let (group, id) = (group.as_bytes(), id.as_bytes());
        Key::new(namespace.as_bytes(), Channel { group, id })
    }

    #[test]
    fn a_closing_brace_is_rewritten() {
        let key = key("app:", "g", "{a}").unwrap();
        assert_eq!(key.topic(), b"app:{channel:g/{a\x19}:pubsub");
        assert_eq!(key.name(), b"g/{a\x19");
    }

    #[test]
    fn the_stand_in_for_a_brace_is_refused() {
        assert!(key("", "", "a\x19").is_none());
    }

    #[test]
    fn a_key_can_be_put_in_each_slot() {
        assert_eq!(key_in_slot(b"app:", "name", None), b"app:name");
        for slot in 0..SLOTS as u16 {
            assert_eq!(Key(key_in_slot(b"app:", "name", Some(slot))).slot(), slot);
        }
    }

    #[test]
    fn the_slot_is_that_of_the_hash_tag() {
        assert_eq!(slot_of(b"123456789"), 0x31c3);
        let slot = key("app:", "", "foo").unwrap().slot();
        assert_eq!(slot, slot_of(b"channel:/foo"));
    }
}
