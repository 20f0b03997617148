//! The operations, each written once. Every front end parses its client's request, calls these, and
//! replies in its own protocol.
//!
//! 1. [`authenticate`] settles who the client is.
//! 2. [`admit`] works out the channels, and has the token and the application judge them.
//! 3. With the result, a [`Publisher`] publishes, [`subscribe`] gives a [`Membership`], [`history`]
//!    reads a page of a channel's buffer, and [`channel`] reads a channel's state or deletes it.

pub mod address;
mod admit;
pub mod backend;
pub mod budget;
mod bus;
mod caller;
pub mod channel;
mod context;
mod copies;
pub mod events;
mod failure;
pub mod group;
mod history;
pub mod hooks;
mod identity;
pub mod kicks;
mod latest;
pub mod presence;
mod publish;
mod rate;
pub mod repair;
mod reused;
pub mod shutdown;
mod steps;
pub mod storage;
mod subscribe;
pub mod token;
pub mod user;
mod wildcard;

pub use admit::{Access, Admitted, admit, authorize};
pub use caller::{Caller, Internal};
pub use context::{Context, Saved};
pub use failure::{Failure, limit_reached};
pub use history::history;
pub use identity::Identity;
pub use latest::latest;
pub use publish::{Publisher, Receipt, retention};
pub use reused::ReusedRequest;
pub use subscribe::{Member, Membership, Subscribed, Wakeable, pace_joins, subscribe};
pub use user::authenticate;
