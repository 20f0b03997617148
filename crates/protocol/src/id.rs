//! Message ids.

use std::fmt;

use crate::text::write_number;

/// A message's place in its channel. The default, `0:0`, comes before every message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    /// Unix second of the publish.
    pub time: u32,
    /// Counts the channel's messages within that second, from 0.
    pub tag: u32,
}

impl MessageId {
    /// Appends `time:tag`.
    pub fn write(&self, out: &mut Vec<u8>) {
        self.write_up_to_tag(out);
        write_number(self.tag, out);
    }

    #[inline]
    pub(crate) fn write_up_to_tag(&self, out: &mut Vec<u8>) {
        write_number(self.time, out);
        out.push(b':');
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.time, self.tag)
    }
}
