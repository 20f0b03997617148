//! Who is in which channel, on all workers of all servers. It has no sockets and no clocks.
//!
//! Each worker is a [`Participant`]. It is the authority for the members whose connections it has,
//! and tells all others of them in numbered messages. So each has the whole [`Roster`], and reads it
//! without asking anyone. One that starts late, or finds a number missing, asks for a snapshot.
//!
//! A [`Watcher`] follows one topic of the roster, and the application is told of each [`Event`] by
//! one participant for the whole fleet.

#![forbid(unsafe_code)]

mod format;
mod member;
mod notifier;
mod participant;
mod peers;
mod roster;
mod watch;
mod wire;

pub use format::Format;
pub use member::{Hook, Member, Topic};
pub use notifier::{Event, Kind};
pub use participant::{Identity, Participant, Path, Reach, Refusal, Surroundings};
pub use roster::{Change, Members, Roster};
pub use watch::{Detail, MAX_LISTED, MAX_LISTED_BYTES, Progress, Watcher, is_listable};
pub use wire::{MAX_MESSAGE, MAX_RECORD};
