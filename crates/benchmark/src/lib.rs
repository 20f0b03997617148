//! What `nchan_benchmark` is told, and what it reports. No nginx, no I/O.

#![forbid(unsafe_code)]

mod plan;
mod tally;

pub use plan::{Command, Load, Plan, sent_at};
pub use tally::Tally;
