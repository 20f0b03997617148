//! What nchan says and understands on the wire. No nginx, no I/O.
//!
//! Encoders append to the caller's `out`, so that one buffer serves every message.

#![forbid(unsafe_code)]

pub mod batch;
pub mod channel;
pub mod command;
pub mod envelope;
pub mod history;
pub mod http;
mod id;
mod idempotency;
pub mod info;
mod json;
mod labels;
mod letters;
mod message;
pub mod pack;
mod position;
pub mod presence;
mod text;
pub mod transport;
pub mod value;
pub mod websocket;
pub mod wildcard;

pub use id::MessageId;
pub use idempotency::{IdempotencyKey, InvalidKey};
pub use labels::{ConnectionId, Label, Labels, LabelsBuf};
pub use message::{ChannelInfo, GroupInfo, Message, Usage};
pub use position::{InvalidId, Position};
