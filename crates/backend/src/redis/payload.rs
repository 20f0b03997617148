//! MessagePack: the announcements on a channel's topic, and the replies of our scripts.

use nchan_protocol::{ChannelInfo, Labels, Message, MessageId};
use rmp::decode;

use super::session::HIGH_TAG;

/// What a server tells the others about a channel.
#[derive(Debug, PartialEq)]
pub struct Announcement<'a> {
    pub notice: Notice<'a>,
    /// The sender's database. C nchan and version 0.1 do not say.
    pub database: Option<u32>,
    /// The short name of the master that made it. Only messages in `nostore` mode have one.
    pub master: Option<&'a [u8]>,
    /// In `nostore` mode: the message has an idempotency key, and Redis can vouch for no earlier one.
    pub is_first_key: bool,
}

#[derive(Debug, PartialEq)]
pub enum Notice<'a> {
    /// `buffer_length` comes with a channel's first message, and when it changes.
    Message {
        buffer_length: Option<u32>,
        entry: Entry<'a>,
    },
    /// A message too large to come along, which has to be fetched.
    Stored(MessageId),
    /// With the id at which the channel ended, if the sender says and there is one.
    Deleted(Option<MessageId>),
    /// Redis has lost messages.
    Gap,
    Inquiry(u64),
    /// An alert that no server needs to act on.
    Other,
}

/// What comes just before a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    Previous(MessageId),
    /// No message, but the channel's origin. It is `0:0` if that is not known.
    Origin(MessageId),
}

impl Link {
    fn new(id: MessageId, is_origin: bool) -> Self {
        if is_origin {
            Self::Origin(id)
        } else {
            Self::Previous(id)
        }
    }

    pub fn id(self) -> MessageId {
        let (Self::Previous(id) | Self::Origin(id)) = self;
        id
    }
}

/// A message with its place in the channel.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    pub timeout: u32,
    pub id: MessageId,
    pub link: Link,
    pub message: Message<'a>,
    pub deflate: bool,
    /// Only in `nostore` mode, where Redis does not know the channel's buffer length.
    pub keeps_longer: bool,
}

impl Entry<'_> {
    /// Whether its id is neither the first of a second, nor the next after its link.
    pub fn skips_ids(&self) -> bool {
        let next_to = |tag| MessageId { tag, ..self.id } == self.link.id();
        self.id.tag >= HIGH_TAG && !next_to(self.id.tag - 1)
    }
}

impl<'a> Announcement<'a> {
    /// A payload is an array, as C nchan reads it. What this module adds follows the array.
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let mut decoder = Decoder(payload);
        let length = decoder.array()?;
        let kind = decoder.bytes()?;
        let (kind, buffer_length) = match kind.strip_prefix(b"max_msgs+") {
            Some(kind) => (kind, Some(decoder.count()?)),
            None => (kind, None),
        };
        let (mut notice, known_length) = match kind {
            b"msg" => (
                Notice::Message {
                    buffer_length,
                    entry: decoder.entry()?,
                },
                10,
            ),
            b"msgkey" => (
                Notice::Stored(decoder.id()?),
                decoder.bytes().map_or(0, |_key| 4),
            ),
            // Some servers announce a gap like this, and not by the id 0:0.
            b"gap" => (Notice::Gap, 1),
            b"alert" => match decoder.bytes()? {
                b"delete channel" => (Notice::Deleted(None), decoder.bytes().map_or(0, |_name| 3)),
                b"subscriber info" => (Notice::Inquiry(decode::read_int(&mut decoder.0).ok()?), 3),
                _ => (Notice::Other, 0),
            },
            _ => return None,
        };
        let is_at_end = length == known_length + u32::from(buffer_length.is_some());
        let database = decoder.number().filter(|_| is_at_end);
        let (mut master, mut is_first_key) = (None, false);
        match &mut notice {
            _ if database.is_none() => {}
            Notice::Message { entry, .. } if entry.id.time == 0 => notice = Notice::Gap,
            Notice::Message { entry, .. } => {
                if let Some(id) = decoder.optional(Decoder::id) {
                    entry.link = Link::new(id, decoder.flag()?);
                }
                entry.message.labels = Labels::new(decoder.bytes().unwrap_or_default());
                entry.keeps_longer = decoder.flag() == Some(true);
                master = decoder.bytes();
                is_first_key = decoder.flag() == Some(true);
            }
            Notice::Deleted(tombstone) => *tombstone = decoder.id().filter(|id| id.time != 0),
            _ => {}
        }
        Some(Self {
            notice,
            database,
            master,
            is_first_key,
        })
    }
}

/// The reply of `fetch.lua`. An id that Redis does not have is `0:0`.
pub struct Page<'a> {
    /// What the channel's next message will link to.
    pub head: Link,
    /// Where the channel ended when it was last deleted.
    pub tombstone: MessageId,
    /// The highest id that was lost, and yet followed by others, and the last id when that was found.
    pub lost: MessageId,
    pub lost_noticed: MessageId,
    /// The channel was deleted after the reader's position. The messages are those before the delete.
    pub is_deleted: bool,
    /// C nchan has just deleted the channel, which may have been before the position or after.
    pub has_delete_flag: bool,
    pub buffer_length: u32,
    pub buffered: u32,
    pub is_last: bool,
    /// The second by Redis's clock.
    pub now: u32,
    /// The master is new to the reader, and has been flushed or has evicted keys.
    pub may_have_dropped_keys: bool,
    /// The last second in which the channel got an idempotency key, or 0.
    pub keyed: u32,
    /// In backup mode, how many keys it had.
    pub keys: u32,
    /// Each with whether it belongs in the buffer.
    pub entries: Vec<(Entry<'a>, bool)>,
}

impl<'a> Page<'a> {
    pub fn read(mut reply: Decoder<'a>) -> Option<Self> {
        let mut page = Self {
            head: Link::new(reply.id()?, reply.flag()?),
            tombstone: reply.id()?,
            lost: reply.id()?,
            lost_noticed: reply.id()?,
            is_deleted: reply.flag()?,
            has_delete_flag: reply.flag()?,
            buffer_length: reply.count()?,
            buffered: reply.count()?,
            is_last: reply.flag()?,
            now: reply.number()?,
            may_have_dropped_keys: reply.flag()?,
            keyed: reply.count()?,
            keys: reply.count()?,
            entries: Vec::new(),
        };
        while !reply.0.is_empty() {
            let mut entry = reply.entry()?;
            entry.link = Link::new(entry.link.id(), reply.flag()?);
            let is_buffered = reply.flag()?;
            entry.message.labels = Labels::new(reply.bytes()?);
            page.entries.push((entry, is_buffered));
        }
        Some(page)
    }
}

/// Reads values one after another. Each method gives `None` if the next value is of another kind.
pub struct Decoder<'a>(pub &'a [u8]);

impl<'a> Decoder<'a> {
    /// Reads a value that may be left out, in which case it reads nothing.
    fn optional<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = Self(self.0);
        read(&mut ahead).inspect(|_| *self = ahead)
    }

    /// Steps into an array.
    pub fn array(&mut self) -> Option<u32> {
        decode::read_array_len(&mut self.0).ok()
    }

    pub fn number(&mut self) -> Option<u32> {
        decode::read_int(&mut self.0).ok()
    }

    fn flag(&mut self) -> Option<bool> {
        decode::read_bool(&mut self.0).ok()
    }

    /// A number that others may have driven out of range.
    pub fn count(&mut self) -> Option<u32> {
        let count: i64 = decode::read_int(&mut self.0).ok()?;
        Some(count.clamp(0, u32::MAX.into()) as u32)
    }

    /// Bodies travel as `str` although they are not UTF-8.
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = decode::read_str_len(&mut self.0).ok()?;
        self.0.split_off(..length as usize)
    }

    pub fn id(&mut self) -> Option<MessageId> {
        let (time, tag) = (self.number()?, self.number()?);
        Some(MessageId { time, tag })
    }

    pub fn info(&mut self) -> Option<ChannelInfo> {
        Some(ChannelInfo {
            messages: self.count()?.into(),
            subscribers: self.count()?.into(),
            last_seen: self.count()?,
            last_id: self.id()?,
        })
    }

    /// Nothing at all stands for a channel that does not exist.
    pub fn optional_info(&mut self) -> Option<Option<ChannelInfo>> {
        if self.0.is_empty() {
            Some(None)
        } else {
            self.info().map(Some)
        }
    }

    pub fn entry(&mut self) -> Option<Entry<'a>> {
        Some(Entry {
            timeout: self.number()?,
            id: self.id()?,
            link: self.id().map(|id| Link::new(id, id.time == 0))?,
            message: Message {
                body: self.bytes()?,
                content_type: self.bytes()?,
                event: self.bytes()?,
                ..Message::default()
            },
            deflate: self.number()? != 0,
            keeps_longer: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: u32 = 0x6b39_2a61;
    const FIRST: &[u8] =
        b"\x9b\xacmax_msgs+msg\x03\xcd\x0e\x10\xcek9*a\x00\x00\x00\xa3o\xffe\xaatext/plain\xa0\x01";

    fn notice(payload: &[u8]) -> Option<Notice<'_>> {
        Announcement::parse(payload).map(|announcement| announcement.notice)
    }

    #[test]
    fn the_database_and_the_true_link_follow_the_array() {
        assert_eq!(Announcement::parse(FIRST).unwrap().database, None);
        let payload = [FIRST, b"\x03\x07\x08\xc2"].concat();
        let announcement = Announcement::parse(&payload).unwrap();
        let link = Link::Previous(MessageId { time: 7, tag: 8 });
        assert_eq!(announcement.database, Some(3));
        assert!(matches!(announcement.notice, Notice::Message { entry, .. } if entry.link == link));
    }

    #[test]
    fn labels_come_last_with_or_without_a_link() {
        for link in [&b""[..], b"\x07\x08\xc2"] {
            let payload = [FIRST, b"\x03", link, b"\xa4\x01\x01\0a"].concat();
            let Some(Notice::Message { entry, .. }) = notice(&payload) else {
                panic!("not a message");
            };
            assert_eq!(entry.message.labels.user(), Some("a"));
        }
    }

    #[test]
    fn a_first_message_brings_the_buffer_length() {
        let entry = Entry {
            timeout: 3600,
            id: MessageId { time: TIME, tag: 0 },
            link: Link::Origin(MessageId::default()),
            message: Message {
                body: b"o\xffe",
                content_type: b"text/plain",
                ..Message::default()
            },
            deflate: true,
            keeps_longer: false,
        };
        let buffer_length = Some(3);
        let expected = Notice::Message {
            buffer_length,
            entry,
        };
        assert_eq!(notice(FIRST), Some(expected));
    }

    #[test]
    fn every_width_of_number_and_string_is_read() {
        let payload = b"\x9a\xa3msg\xce\0\0\x0e\x10\xcf\0\0\0\0k9*a\xd0\x05\0\0\
            \xdb\0\0\0\x02hi\xd9\x01t\xda\0\0\0";
        let Some(Notice::Message { entry, .. }) = notice(payload) else {
            panic!("not a message");
        };
        assert_eq!(entry.id, MessageId { time: TIME, tag: 5 });
        assert_eq!(entry.message.body, b"hi");
    }

    #[test]
    fn keys_and_alerts_are_told_apart() {
        let stored = Notice::Stored(MessageId { time: TIME, tag: 2 });
        for (payload, expected) in [
            (&b"\x94\xa6msgkey\xcek9*a\x02\xa1k"[..], stored),
            (
                b"\x93\xa5alert\xaedelete channel\xa1/",
                Notice::Deleted(None),
            ),
            (b"\x93\xa5alert\xafsubscriber info\x07", Notice::Inquiry(7)),
            (b"\x93\xa5alert\xa9unsub all\xa1/", Notice::Other),
        ] {
            assert_eq!(notice(payload), Some(expected));
        }
    }

    #[test]
    fn a_payload_cut_anywhere_is_malformed() {
        for length in 0..FIRST.len() {
            assert_eq!(Announcement::parse(&FIRST[..length]), None);
        }
    }
}
