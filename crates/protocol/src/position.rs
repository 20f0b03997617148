//! A subscriber's place in its channels: the id that it is sent, and later resumes from.

use std::ops::Range;
use std::{fmt, slice};

use crate::MessageId;
use crate::channel::MAX_CHANNELS;
use crate::letters;
use crate::text::{split_once, write_number};
use crate::value::parse_count;

/// A second, and for each channel how much of that second has been delivered.
///
/// It reads `time:tag` for one channel and like `time:0,[3],-` for several, where brackets mark
/// the channel of the latest message and `-` one that has delivered nothing in that second.
///
/// A bare `-` claims that the channel has delivered all of the seconds before, and none of those
/// after. Where that may be untrue, letters follow it that say which id the channel has reached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    time: u32,
    /// The first tag not yet delivered, if there is one channel; else 0.
    next_tag: u32,
    multiplexed: Option<Box<Parts>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Parts {
    next_tags: Vec<u32>,
    latest: usize,
    /// For each channel, the least id not yet delivered. Empty where the second says that.
    wanted: Vec<MessageId>,
    /// The seconds that one channel may reach while another has yet to deliver an earlier message.
    unordered: Range<u32>,
}

impl Parts {
    fn new(next_tags: Vec<u32>, latest: usize) -> Self {
        Self {
            next_tags,
            latest,
            wanted: Vec::new(),
            unordered: 0..u32::MAX,
        }
    }

    /// What a channel wants next, if a bare `-` in an id of this second could misstate that.
    fn own_place(&self, index: usize, time: u32) -> Option<MessageId> {
        let (wanted, claimed) = (*self.wanted.get(index)?, MessageId { time, tag: 0 });
        let differs = wanted > claimed || (wanted < claimed && self.unordered.contains(&time));
        (differs && time != 0 && self.next_tags[index] == 0).then_some(wanted)
    }
}

/// What a client sent as a message id is not one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidId;

impl Position {
    /// Reads a whole id. Text without a colon names no position.
    pub fn parse(id: &[u8]) -> Result<Option<Position>, InvalidId> {
        let Some((time, tags)) = split_once(id, b':') else {
            return Ok(None);
        };
        let time = parse_count(time).ok_or(InvalidId)?;
        Position::from_parts(time.try_into().unwrap_or(u32::MAX), tags).map(Some)
    }

    /// Reads an id that came as a date and an ETag. Proxies quote and weaken ETags, so characters
    /// that mean nothing in a tag are skipped.
    pub fn from_parts(time: u32, tags: &[u8]) -> Result<Position, InvalidId> {
        let parts = || tags.split(|&byte| byte == b',');
        let channels = parts().count();
        let mut brackets = memchr::memchr_iter(b'[', tags);
        let bracket = brackets.next();
        if channels > MAX_CHANNELS || brackets.next().is_some() {
            return Err(InvalidId);
        }
        if channels == 1 {
            return Ok(Position::single(time, parse_next_tag(tags)?));
        }
        let latest = memchr::memchr_iter(b',', &tags[..bracket.ok_or(InvalidId)?]).count();
        let next_tags = parts().map(parse_next_tag).collect::<Result<_, _>>()?;
        let mut position = Position::multiplexed(time, Parts::new(next_tags, latest));
        if parts().any(|part| letters::parse(part, time).is_some()) {
            let wanted = |(index, part)| {
                letters::parse(part, time).unwrap_or_else(|| position.resumes_at(index))
            };
            position.track(parts().enumerate().map(wanted).collect());
        }
        Ok(position)
    }

    /// `0:0`, which comes before every message.
    pub fn start(channels: usize) -> Position {
        Position::from(MessageId::default()).padded(channels)
    }

    /// The position whose next message is `id`.
    pub fn before(id: MessageId) -> Position {
        Position::single(id.time, id.tag)
    }

    /// `0:time`, for a subscriber who found its channel empty in that second. It comes before every
    /// message, whatever clock gives the ids, and still tells how far back a gap concerns it.
    pub fn waiting_since(time: u32) -> Position {
        Position::from(MessageId { time: 0, tag: time })
    }

    /// Gives the position a part for each of `channels`, unless it has more than that already.
    pub fn fit(self, channels: usize) -> Option<Position> {
        (self.channels() <= channels).then(|| self.padded(channels))
    }

    pub fn channels(&self) -> usize {
        self.next_tags().len()
    }

    pub fn time(&self) -> u32 {
        self.time
    }

    /// Whether it lies before every message.
    pub fn is_start(&self) -> bool {
        self.time == 0
    }

    /// The least id that resuming from here must deliver on the channel at `index`.
    pub fn first_wanted(&self, index: usize) -> MessageId {
        match self.resumes_at(index) {
            MessageId { time: 0, .. } => MessageId::default(),
            wanted => wanted,
        }
    }

    /// Like [`first_wanted`](Self::first_wanted), but it keeps the tag of a position in second 0.
    pub fn resumes_at(&self, index: usize) -> MessageId {
        let parts = self.multiplexed.as_ref();
        let own = parts.and_then(|parts| parts.own_place(index, self.time));
        own.unwrap_or(MessageId {
            time: self.time,
            tag: self.next_tags()[index],
        })
    }

    /// The message that was last delivered on the channel at `index`, if the position says.
    pub fn last_delivered(&self, index: usize) -> Option<MessageId> {
        let MessageId { time, tag } = self.first_wanted(index);
        tag.checked_sub(1).map(|tag| MessageId { time, tag })
    }

    /// The message that was delivered last, on whichever channel.
    pub fn latest(&self) -> Option<MessageId> {
        self.last_delivered(self.latest_channel())
    }

    /// The index of that message's channel.
    pub fn latest_channel(&self) -> usize {
        self.multiplexed.as_ref().map_or(0, |parts| parts.latest)
    }

    /// Keeps each channel's own place from now on, starting from the id that each wants next.
    pub fn track(&mut self, wanted: Vec<MessageId>) {
        if let Some(parts) = &mut self.multiplexed {
            parts.wanted = wanted;
        }
    }

    /// Says in which seconds a channel that is [tracked](Self::track) may yet deliver a message of
    /// an earlier one. Until this is called, that is all of them.
    pub fn set_unordered(&mut self, seconds: Range<u32>) {
        if let Some(parts) = &mut self.multiplexed {
            parts.unordered = seconds;
        }
    }

    /// Records the delivery of `id` on the channel at `index`. It may be of an earlier second.
    #[inline]
    pub fn advance(&mut self, index: usize, id: MessageId) {
        let next_tag = id.tag.saturating_add(1);
        match &mut self.multiplexed {
            None => self.next_tag = next_tag,
            Some(parts) => {
                if id.time != self.time {
                    parts.next_tags.fill(0);
                }
                parts.next_tags[index] = next_tag;
                parts.latest = index;
                if let Some(wanted) = parts.wanted.get_mut(index) {
                    (wanted.time, wanted.tag) = (id.time, next_tag);
                }
            }
        }
        self.time = id.time;
    }

    /// Appends the whole id.
    pub fn write(&self, out: &mut Vec<u8>) {
        write_number(self.time, out);
        out.push(b':');
        self.write_tags(out);
    }

    /// Appends what follows the colon.
    pub fn write_tags(&self, out: &mut Vec<u8>) {
        let Some(parts) = &self.multiplexed else {
            return write_number(i64::from(self.next_tag) - 1, out);
        };
        for (index, next_tag) in parts.next_tags.iter().enumerate() {
            if index > 0 {
                out.push(b',');
            }
            if index == parts.latest {
                out.push(b'[');
            }
            match next_tag.checked_sub(1) {
                Some(tag) => write_number(tag, out),
                None => out.push(b'-'),
            }
            if let Some(wanted) = parts.own_place(index, self.time) {
                letters::write(wanted, self.time, out);
            }
            if index == parts.latest {
                out.push(b']');
            }
        }
    }

    fn single(time: u32, next_tag: u32) -> Position {
        Position {
            time,
            next_tag,
            multiplexed: None,
        }
    }

    fn multiplexed(time: u32, parts: Parts) -> Position {
        Position {
            time,
            next_tag: 0,
            multiplexed: Some(Box::new(parts)),
        }
    }

    fn next_tags(&self) -> &[u32] {
        match &self.multiplexed {
            Some(parts) => &parts.next_tags,
            None => slice::from_ref(&self.next_tag),
        }
    }

    fn padded(self, channels: usize) -> Position {
        if channels <= self.channels() {
            return self;
        }
        let mut parts = match self.multiplexed {
            Some(parts) => *parts,
            None => Parts::new(vec![self.next_tag], 0),
        };
        parts.next_tags.resize(channels, 0);
        Position::multiplexed(self.time, parts)
    }
}

/// The tag after the one in `part`. A bare `-`, `-1` and `-2` all stand before tag 0.
fn parse_next_tag(part: &[u8]) -> Result<u32, InvalidId> {
    let number = saturating_number(part);
    let mut before_digits = part.iter().take_while(|byte| !byte.is_ascii_digit());
    if before_digits.any(|&byte| byte == b'-') {
        (number <= 2).then_some(0).ok_or(InvalidId)
    } else {
        number.checked_add(1).ok_or(InvalidId)
    }
}

/// The number that the digits among `text` spell.
fn saturating_number(text: &[u8]) -> u32 {
    text.iter()
        .filter(|byte| byte.is_ascii_digit())
        .fold(0, |number, digit| {
            number
                .saturating_mul(10)
                .saturating_add(u32::from(digit - b'0'))
        })
}

impl From<MessageId> for Position {
    /// The position of a subscriber of one channel who has just been sent `id`.
    #[inline]
    fn from(id: MessageId) -> Position {
        Position::single(id.time, id.tag.saturating_add(1))
    }
}

impl fmt::Display for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Message ID invalid")
    }
}

impl std::error::Error for InvalidId {}
