//! What nchan says and understands on the wire. No nginx, no I/O.

#![forbid(unsafe_code)]

mod id;
mod message;

pub use id::MessageId;
pub use message::{ChannelInfo, GroupInfo, Message, Usage};
