//! Runs the configuration's backends in this worker, and gives them its event loop and its store.

pub mod health;
mod mirror;
mod postgres;
pub mod redis;
mod running;
mod startup;
mod store;

pub use mirror::mirror;
pub use running::{all, each, feed_ended, key_of, of, retention_options};
pub use startup::{counters, start};
pub use store::{deflate, deflate_in_slices, report, store_patiently, try_store};
