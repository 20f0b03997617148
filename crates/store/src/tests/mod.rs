//! Tests that look inside the zone.

mod check;
mod clock;
mod compact;
pub mod crash;
mod full;
mod gap;
mod groups;
mod idempotency;
mod kills;
mod marks;
mod model;
mod mutations;
mod prefetch;
mod repairs;
#[path = "../../tests/support/mod.rs"]
mod support;
