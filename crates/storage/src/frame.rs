//! Records as bytes. `docs/storage.md` specifies the format, and `tests/format-1` pins it.
//!
//! A later release may add kinds of records, flags, and fields at the end of a record, all of which
//! this one passes over. Any other change needs a new [`VERSION`].

use bytes::{Buf, BufMut};
use crc32fast::Hasher;
use nchan_protocol::{ChannelInfo, IdempotencyKey, Labels, Message, MessageId};

use crate::record::{
    Buffer, ChannelState, Limits, Name, Record, StoreState, StoredKey, StoredMessage,
};

pub const VERSION: u8 = 1;

const MAGIC: [u8; 2] = [0xf5, b'N'];
/// The magic, the version, the kind, the body's length and checksum, and the checksum of those.
const HEADER: usize = 16;

const MESSAGE: u8 = 1;
const CHANNEL: u8 = 2;
const LIMITS: u8 = 3;
const STORE: u8 = 4;
const KEY: u8 = 5;
/// Added to a kind whose fields come after a space, so that a release without spaces passes it over.
const WITH_SPACE: u8 = 0x80;

/// One record's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    /// `None` if it is of a kind that a later release has added.
    pub record: Option<Record<'a>>,
    pub stamp: u64,
    pub len: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    /// The bytes end before the frame does.
    Incomplete,
    Damaged,
    /// The frame is intact, and of this other version.
    Version(u8),
}

fn checksum(seed: u32, bytes: &[u8]) -> [u8; 4] {
    let mut hasher = Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

/// Sets the checksum of a frame's header. A secret `salt` keeps a reader who searches for the next
/// frame after damage from finding one that a client has put in a message.
pub(crate) fn sign(salt: u32, frame: &mut [u8]) {
    let sum = checksum(salt, &frame[..12]);
    frame[12..HEADER].copy_from_slice(&sum);
}

fn flags<const N: usize>(bits: [bool; N]) -> u8 {
    (0..).zip(bits).map(|(at, bit)| u8::from(bit) << at).sum()
}

fn put_id(out: &mut Vec<u8>, id: MessageId) {
    out.put_u32_le(id.time);
    out.put_u32_le(id.tag);
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    out.put_u32_le(bytes.len() as u32);
    out.put_slice(bytes);
}

fn put_channel(out: &mut Vec<u8>, name: Name<'_>, buffer: Buffer) {
    put_bytes(out, name.group);
    put_bytes(out, name.id);
    put_id(out, buffer.first.unwrap_or_default());
    put_id(out, buffer.horizon);
}

impl Record<'_> {
    /// Appends the record's frame. The reader needs the same `salt`.
    pub fn encode(&self, salt: u32, out: &mut Vec<u8>) {
        let start = out.len();
        self.encode_unsigned(out);
        sign(salt, &mut out[start..]);
    }

    /// Appends a frame that has yet to be [signed](sign).
    pub(crate) fn encode_unsigned(&self, out: &mut Vec<u8>) {
        let start = out.len();
        out.put_bytes(0, HEADER);
        out.put_u64_le(self.stamp());
        let kind = match self.space() {
            0 => self.put_fields(out),
            space => {
                out.put_u32_le(space);
                WITH_SPACE | self.put_fields(out)
            }
        };
        let (mut header, body) = out[start..].split_at_mut(HEADER);
        header.put_slice(&[MAGIC[0], MAGIC[1], VERSION, kind]);
        header.put_u32_le(body.len() as u32);
        header.put_slice(&checksum(0, body));
    }

    /// Returns the record's kind.
    fn put_fields(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Message(it) => {
                put_channel(out, it.channel, it.buffer);
                put_id(out, it.id);
                put_id(out, it.previous);
                out.put_u32_le(it.expires);
                let is_labelled = !it.message.labels.is_empty();
                out.put_u8(flags([
                    it.follows_gap,
                    it.accounting,
                    it.spooled,
                    is_labelled,
                    it.buffer_length > 0,
                ]));
                put_bytes(out, it.message.content_type);
                put_bytes(out, it.message.event);
                put_bytes(out, it.message.body);
                put_bytes(out, it.message.deflated);
                if is_labelled {
                    put_bytes(out, it.message.labels.as_bytes());
                }
                if it.buffer_length > 0 {
                    out.put_u32_le(it.buffer_length);
                }
                MESSAGE
            }
            Self::Channel(it) => {
                put_channel(out, it.channel, it.buffer);
                put_id(out, it.last);
                out.put_u8(flags([it.ends_in_gap, it.accounting, it.deleted]));
                CHANNEL
            }
            Self::Limits(it) => {
                put_bytes(out, it.group);
                it.values.iter().for_each(|&value| out.put_u64_le(value));
                LIMITS
            }
            Self::Store(it) => {
                put_id(out, it.horizon);
                out.put_u64_le(it.lost_before);
                if it.complete_since != 0 {
                    out.put_u64_le(it.complete_since);
                }
                STORE
            }
            Self::Key(it) => {
                put_bytes(out, it.channel.group);
                put_bytes(out, it.channel.id);
                out.put_u32_le(it.expires);
                out.put_u8(flags([it.seen.is_some()]));
                if let Some((key, answer)) = it.seen {
                    out.put_slice(&key.0);
                    put_id(out, answer.last_id);
                    out.put_u64_le(answer.messages);
                    out.put_u64_le(answer.subscribers);
                    out.put_u32_le(answer.last_seen);
                }
                KEY
            }
        }
    }
}

/// The part of a record's body that has yet to be read.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn u32(&mut self) -> Result<u32, Invalid> {
        self.0.try_get_u32_le().or(Err(Invalid::Damaged))
    }

    fn u64(&mut self) -> Result<u64, Invalid> {
        self.0.try_get_u64_le().or(Err(Invalid::Damaged))
    }

    fn flags<const N: usize>(&mut self) -> Result<[bool; N], Invalid> {
        let byte = self.0.try_get_u8().or(Err(Invalid::Damaged))?;
        Ok(std::array::from_fn(|at| byte >> at & 1 == 1))
    }

    fn id(&mut self) -> Result<MessageId, Invalid> {
        let (time, tag) = (self.u32()?, self.u32()?);
        Ok(MessageId { time, tag })
    }

    fn bytes(&mut self) -> Result<&'a [u8], Invalid> {
        let len = self.u32()? as usize;
        self.0.split_off(..len).ok_or(Invalid::Damaged)
    }

    fn channel(&mut self, space: u32) -> Result<(Name<'a>, Buffer), Invalid> {
        let (group, id) = (self.bytes()?, self.bytes()?);
        let first = Some(self.id()?).filter(|&id| id != MessageId::default());
        let horizon = self.id()?;
        Ok((Name { space, group, id }, Buffer { first, horizon }))
    }

    fn seen_key(&mut self) -> Result<(IdempotencyKey, ChannelInfo), Invalid> {
        let mut key = [0; _];
        self.0
            .try_copy_to_slice(&mut key)
            .or(Err(Invalid::Damaged))?;
        let answer = ChannelInfo {
            last_id: self.id()?,
            messages: self.u64()?,
            subscribers: self.u64()?,
            last_seen: self.u32()?,
        };
        Ok((IdempotencyKey(key), answer))
    }

    fn record(&mut self, kind: u8, stamp: u64) -> Result<Option<Record<'a>>, Invalid> {
        let (kind, space) = match kind.wrapping_sub(WITH_SPACE) {
            plain @ (MESSAGE | CHANNEL | KEY) => (plain, self.u32()?),
            _ => (kind, 0),
        };
        Ok(Some(match kind {
            MESSAGE => {
                let (channel, buffer) = self.channel(space)?;
                let (id, previous, expires) = (self.id()?, self.id()?, self.u32()?);
                let [follows_gap, accounting, spooled, is_labelled, has_length] = self.flags()?;
                let message = Message {
                    content_type: self.bytes()?,
                    event: self.bytes()?,
                    body: self.bytes()?,
                    deflated: self.bytes()?,
                    labels: Labels::new(if is_labelled { self.bytes()? } else { &[] }),
                };
                Record::Message(StoredMessage {
                    stamp,
                    channel,
                    buffer,
                    id,
                    previous,
                    buffer_length: if has_length { self.u32()? } else { 0 },
                    expires,
                    follows_gap,
                    accounting,
                    spooled,
                    message,
                })
            }
            CHANNEL => {
                let ((channel, buffer), last) = (self.channel(space)?, self.id()?);
                let [ends_in_gap, accounting, deleted] = self.flags()?;
                Record::Channel(ChannelState {
                    stamp,
                    channel,
                    buffer,
                    last,
                    ends_in_gap,
                    accounting,
                    deleted,
                })
            }
            LIMITS => {
                let (group, mut values) = (self.bytes()?, [0; 5]);
                for value in &mut values {
                    *value = self.u64()?;
                }
                Record::Limits(Limits {
                    stamp,
                    group,
                    values,
                })
            }
            STORE => Record::Store(StoreState {
                stamp,
                horizon: self.id()?,
                lost_before: self.u64()?,
                complete_since: self.u64().unwrap_or(0),
            }),
            KEY => {
                let (group, id, expires) = (self.bytes()?, self.bytes()?, self.u32()?);
                let [has_key] = self.flags()?;
                Record::Key(StoredKey {
                    stamp,
                    channel: Name { space, group, id },
                    expires,
                    seen: has_key.then(|| self.seen_key()).transpose()?,
                })
            }
            _ => return Ok(None),
        }))
    }
}

/// Reads the frame that `bytes` begin with.
pub fn decode(salt: u32, bytes: &[u8]) -> Result<Frame<'_>, Invalid> {
    let (header, rest) = bytes.split_at_checked(HEADER).ok_or(Invalid::Incomplete)?;
    if header[..2] != MAGIC || header[12..] != checksum(salt, &header[..12]) {
        return Err(Invalid::Damaged);
    }
    if header[2] != VERSION {
        return Err(Invalid::Version(header[2]));
    }
    let len = Fields(&header[4..]).u32()? as usize;
    let body = rest.get(..len).ok_or(Invalid::Incomplete)?;
    if header[8..12] != checksum(0, body) {
        return Err(Invalid::Damaged);
    }
    let mut fields = Fields(body);
    let stamp = fields.u64()?;
    Ok(Frame {
        record: fields.record(header[3], stamp)?,
        stamp,
        len: HEADER + len,
    })
}
