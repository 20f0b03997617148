//! Message ids.

/// A message's place in its channel. The default, `0:0`, comes before every message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId {
    /// Unix second of the publish.
    pub time: u32,
    /// Counts the channel's messages within that second, from 0.
    pub tag: u32,
}
