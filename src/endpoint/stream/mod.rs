//! Clients that stay connected: every transport but the polls.

mod driver;
pub mod http;
mod outgoing;
mod share;

pub use driver::{Protocol, Stream, TURN, refuse_subrequest};
pub use outgoing::{Outgoing, deflate_for, read_envelopes, write_notice};
