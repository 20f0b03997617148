//! Whose turn it is. A channel that has changed makes a pass over its readers. Busy channels take
//! turns, so that a large broadcast does not hold up a small channel.

use nchan_store::prefetch_line;

use crate::hub::{Due, Hub, Pass, ReaderId};

/// Readers that a channel serves before the next in the queue has its turn.
const STRETCH: u32 = 32;

impl<T> Hub<T> {
    /// Learns which channels have changed. If they are very many, the store wakes the worker again
    /// for the rest.
    pub fn refresh(&mut self) {
        let worker = self.worker.clone();
        let mut orphaned = Vec::new();
        let watermark = worker.take_marks(|index, tail| {
            let channel = &mut self.channels[index as usize];
            channel.tail = tail;
            channel.pass.again = true;
            if tail.is_orphaned {
                orphaned.push(channel.watch);
            }
            self.start_pass(index);
        });
        self.watermark = watermark.unwrap_or(self.watermark);
        self.orphans
            .extend(orphaned.into_iter().map(|watch| worker.watched_key(watch)));
    }

    fn start_pass(&mut self, index: u32) {
        let channel = &mut self.channels[index as usize];
        if !channel.pass.is_running {
            channel.pass = Pass {
                is_running: true,
                again: false,
                left: channel.readers.len() as u32,
                has_stragglers: false,
            };
            self.due.push_back(Due::Channel(index));
        }
    }

    /// The end of a pass reports progress to the store. That is worth a pass of its own only if
    /// publishers may be waiting for it; otherwise the store asks each second while it holds messages.
    #[inline]
    pub(crate) fn cursor_moved(&mut self, index: u32) {
        let channel = &self.channels[index as usize];
        if channel.tail.held_bytes > 0 && channel.pass.has_stragglers {
            self.start_pass(index);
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
                Due::Channel(index) => self.continue_pass(index, now),
            };
            if let Some(reader) = found {
                break reader;
            }
        };
        Some(&self.readers[reader as usize].owner)
    }

    /// The owner of a reader whose turn is likely to come soon, so that it can be loaded into the cache.
    #[inline]
    pub fn soon_due(&self) -> Option<&T> {
        const AHEAD: u32 = 4;
        let Due::Channel(index) = *self.due.front()? else {
            return None;
        };
        let channel = self.channels.get(index as usize)?;
        let reader = |ahead| {
            let listed = channel
                .readers
                .get(channel.pass.left.checked_sub(ahead)? as usize)?;
            self.readers.get(listed.reader as usize)
        };
        if let Some(later) = reader(2 * AHEAD) {
            prefetch_line(std::ptr::from_ref(later).cast());
        }
        reader(AHEAD).map(|it| &it.owner)
    }

    fn continue_pass(&mut self, index: u32, now: u32) -> Option<u32> {
        let channel = self
            .channels
            .get_mut(index as usize)
            .filter(|channel| channel.pass.is_running)?;
        channel.pass.left = channel.pass.left.min(channel.readers.len() as u32);
        while channel.pass.left > 0 {
            channel.pass.left -= 1;
            let listed = channel.readers[channel.pass.left as usize];
            let reader = &self.readers[listed.reader as usize];
            let cursor = reader.cursors[listed.index as usize].cursor;
            let is_due = match reader.is_blocked {
                // Its backlog is added up in its turn, where the sweep can stop in between.
                true if reader.cursors.len() > 1 && channel.tail.held_bytes > 0 => {
                    cursor.seq < channel.tail.last_seq
                }
                true => cursor.seq + 1 < channel.tail.first_seq,
                false => cursor.seq < channel.tail.last_seq || cursor.epoch != channel.tail.epoch,
            };
            if is_due && !reader.is_queued {
                match channel.pass.left % STRETCH {
                    0 if channel.pass.left > 0 => self.due.push_back(Due::Channel(index)),
                    _ => self.due.push_front(Due::Channel(index)),
                }
                return Some(listed.reader);
            }
        }
        self.end_pass(index, now);
        None
    }

    fn end_pass(&mut self, index: u32, now: u32) {
        let channel = &mut self.channels[index as usize];
        let (mut delivered, mut offered) = (channel.tail.last_seq, channel.tail.last_seq);
        for listed in &channel.readers {
            let reader = &self.readers[listed.reader as usize];
            let seq = reader.cursors[listed.index as usize].cursor.seq;
            delivered = delivered.min(seq);
            offered = if reader.is_lagging() {
                offered
            } else {
                offered.min(seq)
            };
        }
        channel.forget_through(offered);
        if channel.tail.held_bytes > 0 {
            // Whatever else has changed in the channel comes with a mark.
            let tail = self.worker.advance(channel.watch, delivered, offered, now);
            channel.tail.held_bytes = tail.held_bytes;
        }
        channel.pass.is_running = false;
        channel.pass.has_stragglers = offered < channel.tail.last_seq;
        if channel.pass.again {
            self.start_pass(index);
        }
    }
}
