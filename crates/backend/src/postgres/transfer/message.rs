//! What servers say in a transfer. It has a channel of its own, which version 0.1.0 does not listen to.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::postgres::context::Context;
use crate::postgres::doubts::Doubts;
use crate::postgres::ipc::Identity;
use crate::postgres::once::Note;
use crate::postgres::session::notify_statement;

/// This many fit in a notification, whatever their names.
pub const NOTES_AT_ONCE: usize = 48;
/// Begins a `More`. That answers no random id, so a stray payload could otherwise pass for one.
pub const MAGIC: u64 = u64::from_be_bytes(*b"morekeys");

/// Servers of different versions share a database, so add variants only at the end.
#[derive(Serialize, Deserialize)]
pub enum Message {
    Hello(u64),
    Offer(Offer),
    /// Asks the server with this address for a page. That comes in one transaction, and bears the id.
    Ask {
        address: u64,
        id: u64,
        cursor: usize,
    },
    Notes(u64, Vec<Note>),
    /// Ends a page, and says where the next begins.
    End(u64, Option<usize>),
    /// This server has keys that the one it copied from lacks.
    More(u64, Identity),
    /// Begins a page.
    Doubts(u64, Doubts),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Offer {
    pub hello: u64,
    pub from: Identity,
    pub has_keys: bool,
}

impl Message {
    pub fn decode(payload: &[u8]) -> Option<Self> {
        postcard::from_bytes(&BASE64_STANDARD.decode(payload).ok()?).ok()
    }

    fn encode(&self) -> String {
        BASE64_STANDARD.encode(postcard::to_vec(self).expect("every variant has an encoding"))
    }

    pub fn statement(&self, context: &Context) -> String {
        notify_statement(&context.keys_channel, &self.encode())
    }
}

#[cfg(test)]
mod tests {
    use nchan_protocol::{ChannelInfo, MessageId};

    use super::*;
    use crate::postgres::format::MAX_PAYLOAD;
    use crate::postgres::name::MAX_NAME;

    #[test]
    fn the_largest_notes_fit_in_a_notification() {
        let (time, tag) = (u32::MAX, u32::MAX);
        let note = Note {
            name: "n".repeat(MAX_NAME),
            key: [255; 16],
            // The store keeps 32 bits of each count.
            answer: ChannelInfo {
                messages: u32::MAX.into(),
                subscribers: u32::MAX.into(),
                last_seen: u32::MAX,
                last_id: MessageId { time, tag },
            },
            seconds: u32::MAX,
        };
        let message = Message::Notes(u64::MAX, vec![note; NOTES_AT_ONCE]);
        assert!(message.encode().len() <= MAX_PAYLOAD);
    }
}
