//! Whose turn it is. A changed feed makes a lap of its members, and busy feeds take turns, so that a
//! large broadcast does not hold up a small channel.

use crate::{Hub, ReaderId};

/// Members that a feed serves before the next in the queue has its turn.
const STRETCH: u32 = 32;

/// An entry may outlast what it names. It then does nothing, or gives a newcomer an early turn.
#[derive(Clone, Copy)]
pub(crate) enum Due {
    Reader(u32),
    Feed(u32),
}

#[derive(Default)]
pub(crate) struct Lap {
    is_running: bool,
    /// The feed changed meanwhile, so another lap follows.
    again: bool,
    /// The members below this index are yet to be looked at. Going downwards, the lap misses nobody
    /// when the last member fills the place of one that leaves.
    left: u32,
    /// The last lap left a reader behind that was not blocked.
    has_stragglers: bool,
}

impl<T> Hub<T> {
    /// Learns which channels have changed. If they are very many, the store rings again for the rest.
    pub fn refresh(&mut self) {
        let worker = self.worker.clone();
        let mut orphaned = Vec::new();
        let watermark = worker.take_marks(|index, tail| {
            let feed = &mut self.feeds[index as usize];
            feed.tail = tail;
            feed.lap.again = true;
            if tail.is_orphaned {
                orphaned.push(feed.watch);
            }
            self.start_lap(index);
        });
        self.watermark = watermark.unwrap_or(self.watermark);
        self.orphans
            .extend(orphaned.into_iter().map(|watch| worker.watched_key(watch)));
    }

    fn start_lap(&mut self, index: u32) {
        let feed = &mut self.feeds[index as usize];
        if !feed.lap.is_running {
            feed.lap = Lap {
                is_running: true,
                again: false,
                left: feed.members.len() as u32,
                has_stragglers: false,
            };
            self.due.push_back(Due::Feed(index));
        }
    }

    /// The end of a lap reports progress to the store. That is worth a lap of its own only if
    /// publishers may be waiting for it; otherwise the store asks each second while it holds messages.
    #[inline]
    pub(crate) fn cursor_moved(&mut self, index: u32) {
        let feed = &self.feeds[index as usize];
        if feed.tail.is_holding && feed.lap.has_stragglers {
            self.start_lap(index);
        }
    }

    /// Gives a reader a turn, whether or not it is behind.
    pub fn wake(&mut self, id: ReaderId) {
        let reader = &mut self.readers[id.0 as usize];
        if !reader.is_queued {
            reader.is_queued = true;
            self.due.push_back(Due::Reader(id.0));
        }
    }

    /// A blocked reader does not slow publishers, and gets no turn until it has lost its place.
    pub fn set_blocked(&mut self, id: ReaderId, is_blocked: bool) {
        let reader = &mut self.readers[id.0 as usize];
        if std::mem::replace(&mut reader.is_blocked, is_blocked) == is_blocked {
            return;
        }
        if is_blocked {
            for slot in 0..reader.places.len() {
                self.cursor_moved(self.readers[id.0 as usize].places[slot].feed);
            }
        } else {
            self.wake(id);
        }
    }

    /// Whether a message that the reader has yet to get was evicted.
    pub fn has_lost_its_place(&self, id: ReaderId) -> bool {
        let mut places = self.readers[id.0 as usize].places.iter();
        places.any(|place| place.cursor.seq + 1 < self.feeds[place.feed as usize].tail.first_seq)
    }

    pub fn has_work(&self) -> bool {
        !self.due.is_empty() || !self.orphans.is_empty()
    }

    /// The owner of the next reader to have a turn.
    pub fn next_due(&mut self, now: u32) -> Option<&T> {
        let reader = loop {
            let found = match self.due.pop_front()? {
                Due::Reader(index) => {
                    let reader = self.readers.get_mut(index as usize);
                    reader
                        .is_some_and(|reader| std::mem::take(&mut reader.is_queued))
                        .then_some(index)
                }
                Due::Feed(index) => self.continue_lap(index, now),
            };
            if let Some(reader) = found {
                break reader;
            }
        };
        Some(&self.readers[reader as usize].owner)
    }

    fn continue_lap(&mut self, index: u32, now: u32) -> Option<u32> {
        let feed = self
            .feeds
            .get_mut(index as usize)
            .filter(|feed| feed.lap.is_running)?;
        feed.lap.left = feed.lap.left.min(feed.members.len() as u32);
        while feed.lap.left > 0 {
            feed.lap.left -= 1;
            let member = feed.members[feed.lap.left as usize];
            let reader = &self.readers[member.reader as usize];
            let cursor = reader.places[member.slot as usize].cursor;
            let is_due = match reader.is_blocked {
                true => cursor.seq + 1 < feed.tail.first_seq,
                false => cursor.seq < feed.tail.last_seq || cursor.epoch != feed.tail.epoch,
            };
            if is_due && !reader.is_queued {
                match feed.lap.left % STRETCH {
                    0 if feed.lap.left > 0 => self.due.push_back(Due::Feed(index)),
                    _ => self.due.push_front(Due::Feed(index)),
                }
                return Some(member.reader);
            }
        }
        self.end_lap(index, now);
        None
    }

    fn end_lap(&mut self, index: u32, now: u32) {
        let feed = &mut self.feeds[index as usize];
        let (mut delivered, mut offered) = (feed.tail.last_seq, feed.tail.last_seq);
        for member in &feed.members {
            let reader = &self.readers[member.reader as usize];
            let seq = reader.places[member.slot as usize].cursor.seq;
            delivered = delivered.min(seq);
            offered = if reader.is_blocked {
                offered
            } else {
                offered.min(seq)
            };
        }
        feed.cache.forget_through(offered);
        if feed.tail.is_holding {
            // Whatever else has changed in the channel comes with a mark.
            feed.tail.is_holding = self
                .worker
                .advance(feed.watch, delivered, offered, now)
                .is_holding;
        }
        feed.lap.is_running = false;
        feed.lap.has_stragglers = offered < feed.tail.last_seq;
        if feed.lap.again {
            self.start_lap(index);
        }
    }
}
