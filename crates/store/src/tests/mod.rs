//! Tests that look inside the zone.

mod check;
mod clock;
pub mod crash;
mod full;
mod gap;
mod kills;
mod marks;
mod model;
mod mutations;
mod repairs;
#[path = "../../tests/support/mod.rs"]
mod support;
