//! The last event of each cache channel, for a server that has not followed them all.

use std::collections::HashMap;

use nchan_protocol::{Message, MessageId};

/// The bytes that it takes at most, about. The channels that have been quiet for longest go first.
const MAX_SIZE: usize = 16 << 20;
/// About what an event takes of memory, beside its text.
const OVERHEAD: usize = 192;

struct Event {
    id: MessageId,
    name: Box<[u8]>,
    data: Box<[u8]>,
}

impl Event {
    fn size(&self, channel: &str) -> usize {
        OVERHEAD + channel.len() + self.name.len() + self.data.len()
    }
}

#[derive(Default)]
pub struct LastEvents {
    recent: HashMap<Box<str>, Event>,
    /// What was `recent` when that last reached half of the size.
    older: HashMap<Box<str>, Event>,
    size: usize,
}

impl LastEvents {
    /// Copies of events can overtake each other, so their ids decide which is the last.
    pub fn insert(&mut self, channel: &str, id: MessageId, message: Message<'_>) {
        if self.get(channel).is_some_and(|(known, _)| known >= id) {
            return;
        }
        if self.size > MAX_SIZE / 2 {
            (self.older, self.size) = (std::mem::take(&mut self.recent), 0);
        }
        let (name, data) = (message.event.into(), message.body.into());
        let event = Event { id, name, data };
        self.size += event.size(channel);
        let replaced = self.recent.insert(channel.into(), event);
        self.size -= replaced.map_or(0, |it| it.size(channel));
    }

    pub fn remove(&mut self, channel: &str) {
        self.older.remove(channel);
        let removed = self.recent.remove(channel);
        self.size -= removed.map_or(0, |it| it.size(channel));
    }

    pub fn get(&self, channel: &str) -> Option<(MessageId, Message<'_>)> {
        let event = self
            .recent
            .get(channel)
            .or_else(|| self.older.get(channel))?;
        let message = Message {
            body: &event.data,
            event: &event.name,
            ..Message::default()
        };
        Some((event.id, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn insert(events: &mut LastEvents, channel: &str, time: u32, body: &[u8]) {
        let id = MessageId {
            time,
            ..MessageId::default()
        };
        events.insert(
            channel,
            id,
            Message {
                body,
                ..Message::default()
            },
        );
    }

    #[test]
    fn the_newest_event_stays_until_other_channels_need_the_room() {
        let (mut events, large) = (LastEvents::default(), vec![0; 1 << 20]);
        insert(&mut events, "quiet", 2, b"new");
        insert(&mut events, "quiet", 1, b"old");
        (1..50).for_each(|time| insert(&mut events, "busy", time, &large));
        assert_eq!(events.get("quiet").unwrap().1.body, b"new");
        (0..17).for_each(|number| insert(&mut events, &number.to_string(), 1, &large));
        assert!(events.get("quiet").is_none() && events.get("16").is_some());
    }
}
