//! Message ids that all servers agree on, although PostgreSQL gives a notification none.
//!
//! All listeners hear the same markers at the same places among the notifications, and each marker
//! sets the *stream clock*. A channel's messages count up from there. So a server that begins to
//! listen at a marker gives the same ids as one that has listened all along. The clock's readings
//! are even and messages' are odd, as [`nchan_store::Numbering::Ordered`] has it.
//!
//! A new listener whose time of day is behind can disagree with the others until their next marker.
//! The clock's low bits are random, so its ids are then unknown to them, which makes a resume
//! come with a gap notice.

use std::time::Duration;

use nchan_protocol::MessageId;
use serde::{Deserialize, Serialize};

use super::control::Marker;

/// The clock's units in a second. An id's tag is the remainder, and so has to fit 32 bits.
const SECOND: u64 = 4_000_000_000;
/// Each marker moves the clock at least this far, which is the room for one channel's messages
/// between two markers.
const STEP: u64 = 1 << 20;
/// A marker that is further ahead of the time of day than this is not believed.
const MAX_LEAD: Duration = Duration::from_secs(86_400);

/// A reading of the stream clock, or the number that a message is given after one.
pub type StreamTime = u64;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct StreamClock {
    pub time: StreamTime,
    /// Whether this listener has begun to give ids.
    pub is_in_use: bool,
    /// A newcomer's marker was behind, so the newcomer disagrees with this clock.
    is_disputed: bool,
}

impl StreamClock {
    /// A marker that sets the clock to the time of day, or else as little ahead as it may.
    pub fn marker(&self, id: u64, wall_clock: Duration) -> Marker {
        Marker {
            id,
            time: units(wall_clock).max(self.earliest()) + id % STEP,
            is_from_newcomer: !self.is_in_use,
        }
    }

    /// The least time that a marker can set.
    fn earliest(&self) -> StreamTime {
        match self.is_disputed {
            // A multiplexed id says nothing of the seconds before its own. So no disputed id may
            // share its second with an agreed one, or a resume could repeat the disputed message.
            true => (self.time + STEP).next_multiple_of(SECOND),
            false => self.time + STEP,
        }
    }

    /// Returns whether the marker's own time was taken. If not, the new reading depends on earlier
    /// markers, which a new listener has not heard.
    pub fn advance(&mut self, marker: &Marker, wall_clock: Duration) -> bool {
        let is_taken = (self.earliest()..units(wall_clock + MAX_LEAD)).contains(&marker.time);
        self.is_disputed = !is_taken && (self.is_disputed || marker.is_from_newcomer);
        let time = match is_taken {
            true => marker.time,
            false => self.time + STEP + marker.id % STEP,
        };
        // A multiplexed id has one second for all channels, so they all enter a second together.
        let fits_second = time % SECOND < SECOND - STEP;
        self.time = if fits_second { time } else { time + STEP }.next_multiple_of(2);
        is_taken
    }

    /// The time of a channel's next message. `None` if it has used up its room since the marker.
    pub fn next_after(&self, last: StreamTime) -> Option<StreamTime> {
        Some((last.max(self.time) + 1) | 1).filter(|&next| next < self.time + STEP)
    }
}

fn units(time: Duration) -> StreamTime {
    time.as_secs() * SECOND + u64::from(time.subsec_nanos()) * (SECOND / 1_000_000_000)
}

pub fn message_id(time: StreamTime) -> MessageId {
    MessageId {
        time: (time / SECOND) as u32,
        tag: (time % SECOND) as u32,
    }
}

/// Whether the id was given before any marker had set the clock, which then counts from 1970.
pub fn is_without_clock(id: MessageId) -> bool {
    u64::from(id.time) < MAX_LEAD.as_secs()
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(1_800_000_000);

    #[test]
    fn a_listener_that_begins_at_a_marker_agrees_with_an_older_one() {
        let (mut old, mut new) = (StreamClock::default(), StreamClock::default());
        old.advance(&old.marker(1, NOW), NOW);
        let last = (0..1000).fold(0, |last, _| old.next_after(last).unwrap());
        let marker = new.marker(2, NOW + Duration::from_millis(1));
        assert!(old.advance(&marker, NOW) && new.advance(&marker, NOW));
        assert_eq!(old.next_after(last), new.next_after(0));
        assert_eq!(message_id(new.time).time, NOW.as_secs() as u32);
    }

    #[test]
    fn a_newcomer_that_is_behind_agrees_from_a_later_second_on() {
        let (mut old, mut new) = (StreamClock::default(), StreamClock::default());
        old.advance(&old.marker(1, NOW), NOW);
        let in_flight = old.marker(2, NOW + Duration::from_millis(5));
        for marker in [new.marker(3, NOW - Duration::from_secs(3)), in_flight] {
            assert!(!old.advance(&marker, NOW) && new.advance(&marker, NOW));
            assert_ne!(old.time, new.time);
        }
        let (disputed, answer) = (message_id(old.time), old.marker(4, NOW));
        assert!(old.advance(&answer, NOW) && new.advance(&answer, NOW));
        assert_eq!(
            (old.time, message_id(old.time).time),
            (new.time, disputed.time + 1)
        );
    }

    #[test]
    fn any_marker_moves_the_clock_past_all_ids_and_none_moves_it_far() {
        let mut clock = StreamClock {
            time: units(NOW),
            ..StreamClock::default()
        };
        for time in [0, units(NOW), clock.time + STEP, u64::MAX] {
            let last = clock.time + STEP - 1;
            assert_eq!(clock.next_after(last - 2), Some(last));
            assert_eq!(clock.next_after(last), None);
            assert!(!clock.advance(
                &Marker {
                    time,
                    ..Marker::without_time(time)
                },
                NOW
            ));
            assert!(clock.time > last && clock.time < units(NOW) + SECOND);
        }
    }

    #[test]
    fn the_ids_between_two_markers_are_odd_and_of_one_second() {
        for lead in [1, 2, STEP - 1, STEP, STEP + 1, STEP + 2] {
            let mut clock = StreamClock::default();
            clock.advance(
                &Marker {
                    time: units(NOW) - lead,
                    ..Marker::without_time(1)
                },
                NOW,
            );
            let [start, last] = [clock.time, clock.time + STEP - 1].map(message_id);
            assert_eq!((start.time, start.tag % 2), (last.time, 0));
            assert_eq!(clock.next_after(0), Some(clock.time + 1));
            assert_eq!(clock.next_after(clock.time), clock.next_after(0));
        }
    }
}
