//! MessagePack: the announcements on a channel's topic, and the replies of our scripts.

use nchan_protocol::{ChannelInfo, Message, MessageId};
use rmp::decode;

/// What a server tells the others about a channel.
#[derive(Debug, PartialEq)]
pub enum Announcement<'a> {
    /// `buffer_length` comes with a channel's first message, and when it changes.
    Message {
        buffer_length: Option<u32>,
        entry: Entry<'a>,
    },
    /// A message too large to come along, which has to be fetched.
    Stored(MessageId),
    Deleted,
    Inquiry(u64),
    /// An alert that no server needs to act on.
    Other,
}

/// A message with its place in the channel.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    pub timeout: u32,
    pub id: MessageId,
    /// `0:0` if there is none, or if it has expired.
    pub previous: MessageId,
    pub message: Message<'a>,
    pub deflate: bool,
}

impl<'a> Announcement<'a> {
    pub fn parse(payload: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(payload);
        reader.array()?;
        let kind = reader.bytes()?;
        let (kind, buffer_length) = match kind.strip_prefix(b"max_msgs+") {
            Some(kind) => (kind, Some(reader.count()?)),
            None => (kind, None),
        };
        Some(match kind {
            b"msg" => Self::Message {
                buffer_length,
                entry: reader.entry()?,
            },
            b"msgkey" => Self::Stored(reader.id()?),
            b"alert" => match reader.bytes()? {
                b"delete channel" => Self::Deleted,
                b"subscriber info" => Self::Inquiry(decode::read_int(&mut reader.0).ok()?),
                _ => Self::Other,
            },
            _ => return None,
        })
    }
}

/// Reads values one after another. Each method gives `None` if the next value is of another kind.
pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    /// Steps into an array.
    pub fn array(&mut self) -> Option<u32> {
        decode::read_array_len(&mut self.0).ok()
    }

    pub fn number(&mut self) -> Option<u32> {
        decode::read_int(&mut self.0).ok()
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
            previous: self.id()?,
            message: Message {
                body: self.bytes()?,
                content_type: self.bytes()?,
                event: self.bytes()?,
                deflated: &[],
            },
            deflate: self.number()? != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: u32 = 0x6b39_2a61;
    const FIRST: &[u8] =
        b"\x9b\xacmax_msgs+msg\x03\xcd\x0e\x10\xcek9*a\x00\x00\x00\xa3o\xffe\xaatext/plain\xa0\x01";

    #[test]
    fn a_first_message_brings_the_buffer_length() {
        let entry = Entry {
            timeout: 3600,
            id: MessageId { time: TIME, tag: 0 },
            previous: MessageId::default(),
            message: Message {
                body: b"o\xffe",
                content_type: b"text/plain",
                ..Message::default()
            },
            deflate: true,
        };
        let buffer_length = Some(3);
        let expected = Announcement::Message {
            buffer_length,
            entry,
        };
        assert_eq!(Announcement::parse(FIRST), Some(expected));
    }

    #[test]
    fn every_width_of_number_and_string_is_read() {
        let payload = b"\x9a\xa3msg\xce\0\0\x0e\x10\xcf\0\0\0\0k9*a\xd0\x05\0\0\
            \xdb\0\0\0\x02hi\xd9\x01t\xda\0\0\0";
        let Some(Announcement::Message { entry, .. }) = Announcement::parse(payload) else {
            panic!("not a message");
        };
        assert_eq!(entry.id, MessageId { time: TIME, tag: 5 });
        assert_eq!(entry.message.body, b"hi");
    }

    #[test]
    fn keys_and_alerts_are_told_apart() {
        let stored = Announcement::Stored(MessageId { time: TIME, tag: 2 });
        for (payload, expected) in [
            (&b"\x94\xa6msgkey\xcek9*a\x02\xa1k"[..], stored),
            (
                b"\x93\xa5alert\xaedelete channel\xa1/",
                Announcement::Deleted,
            ),
            (
                b"\x93\xa5alert\xafsubscriber info\x07",
                Announcement::Inquiry(7),
            ),
            (b"\x93\xa5alert\xa9unsub all\xa1/", Announcement::Other),
        ] {
            assert_eq!(Announcement::parse(payload), Some(expected));
        }
    }

    #[test]
    fn a_payload_cut_anywhere_is_malformed() {
        for length in 0..FIRST.len() {
            assert_eq!(Announcement::parse(&FIRST[..length]), None);
        }
    }
}
