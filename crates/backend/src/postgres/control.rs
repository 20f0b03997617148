//! What nginx servers tell each other on the control channel, unseen by other listeners.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::interface::RetentionOptions;

/// The payload of a marker that nobody waits for, and that moves the stream clock as little as any can.
pub const NEXT_STEP: &str = "AwAAAA==";

/// Servers of different versions share a database. So add variants at the end, and fields only at
/// the end of a message: older servers ignore those. Each message is unique, since equal ones in a
/// transaction would be delivered once.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum ControlMessage {
    Header(Header),
    Delete {
        name: String,
        request: RequestId,
    },
    Inquire {
        name: String,
        request: RequestId,
        inquiry: u64,
    },
    Marker(Marker),
}

/// Names a request, so that its worker can be told when the local store has it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RequestId {
    /// The worker's IPC address.
    pub worker: u64,
    pub number: u64,
}

/// Describes the message that the next notification completes, in the same transaction.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub name: String,
    pub request: RequestId,
    /// The body's, which shows whether all of its segments have been heard.
    pub length: usize,
    pub content_type: Vec<u8>,
    pub event: Vec<u8>,
    pub retention: RetentionOptions,
    pub labels: Vec<u8>,
    pub keeps_longer: bool,
    /// For a wildcard's copy of a message with a key, the name of that message's channel. Else empty.
    pub original: String,
    /// The time and tag of an id. Its server had heard the channel that far, and had found no reason
    /// to refuse the publish. `None` from version 0.1.0, which refuses none.
    pub heard: Option<(u32, u32)>,
}

/// A place among the notifications that all listeners hear, and that its sender waits for.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub id: u64,
    /// For the stream clock; 0 for none.
    pub time: u64,
    /// Its sender has only just begun to listen, and may not know the stream clock yet.
    pub is_from_newcomer: bool,
}

impl Marker {
    pub fn without_time(id: u64) -> Self {
        Self {
            id,
            time: 0,
            is_from_newcomer: false,
        }
    }
}

impl ControlMessage {
    pub fn encode(&self) -> String {
        BASE64_STANDARD.encode(postcard::to_vec(self).expect("every variant has an encoding"))
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(payload).ok()?;
        // An older server's marker ends after its id, and its header before the labels.
        let padded = || postcard::from_bytes(&[&*bytes, &[0; 4]].concat()).ok();
        let has_grown = |it: &Self| matches!(it, Self::Marker(_) | Self::Header(_));
        postcard::from_bytes(&bytes)
            .ok()
            .or_else(|| padded().filter(has_grown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_stays_what_other_servers_expect() {
        let header = ControlMessage::Header(Header {
            name: "n".into(),
            request: RequestId {
                worker: 1,
                number: 2,
            },
            length: 3,
            content_type: b"t".into(),
            event: b"e".into(),
            retention: RetentionOptions {
                buffer_length: 4,
                timeout: 5,
                deflate: true,
                accounting: false,
            },
            labels: Vec::new(),
            keeps_longer: false,
            original: String::new(),
            heard: None,
        });
        let bytes = [
            0, 1, b'n', 1, 2, 3, 1, b't', 1, b'e', 4, 5, 1, 0, 0, 0, 0, 0,
        ];
        assert_eq!(header.encode(), BASE64_STANDARD.encode(bytes));
        let older = BASE64_STANDARD.encode(&bytes[..bytes.len() - 4]);
        assert_eq!(
            ControlMessage::decode(older.as_bytes()).as_ref(),
            Some(&header)
        );
        assert_eq!(
            ControlMessage::decode(header.encode().as_bytes()),
            Some(header)
        );
        assert_eq!(ControlMessage::decode(b"fw=="), None);
        assert_eq!(ControlMessage::decode(b"hello?"), None);
    }

    #[test]
    fn a_markers_time_is_an_addition_at_its_end() {
        let (id, time, is_from_newcomer) = (7, 9, true);
        let marker = ControlMessage::Marker(Marker {
            id,
            time,
            is_from_newcomer,
        });
        assert_eq!(marker.encode(), BASE64_STANDARD.encode([3, 7, 9, 1]));
        let older = ControlMessage::decode(BASE64_STANDARD.encode([3, 7]).as_bytes());
        assert_eq!(older, Some(ControlMessage::Marker(Marker::without_time(7))));
        let next_step = ControlMessage::Marker(Marker::without_time(0));
        assert_eq!(next_step.encode(), NEXT_STEP);
    }
}
