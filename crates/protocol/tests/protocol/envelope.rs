//! Envelopes, read back by a JSON parser.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use nchan_protocol::{Message, MessageId, envelope};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{bytes, seeded, text};

const ID: MessageId = MessageId { time: 17, tag: 3 };

#[test]
fn an_envelope_has_only_the_labels_that_are_set() {
    let write = |message| text(|out| envelope::write_message(b"a", ID, &message, out));
    assert_eq!(
        write(Message::default()),
        r#"{"type":"message","channel":"a","id":"17:3","data":""}"#
    );
    let message = Message {
        body: b"\xff\0",
        content_type: b"x/y",
        event: b"e\xff",
        ..Message::default()
    };
    assert_eq!(
        write(message),
        r#"{"type":"message","channel":"a","id":"17:3","content_type":"x/y","event":"e�","data_base64":"/wA="}"#
    );
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn any_message_is_one_line_of_json(
        channel in "(?s).*",
        body in prop_oneof![any::<Vec<u8>>(), "(?s).*".prop_map(String::into_bytes)],
    ) {
        let message = Message { body: &body, ..Message::default() };
        let line = bytes(|out| envelope::write_message(channel.as_bytes(), ID, &message, out));
        prop_assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
        let mut expected = json!({"type": "message", "channel": channel, "id": "17:3"});
        match str::from_utf8(&body) {
            Ok(text) => expected["data"] = text.into(),
            Err(_) => expected["data_base64"] = BASE64.encode(&body).into(),
        }
        prop_assert_eq!(serde_json::from_slice::<Value>(&line)?, expected);
        let gap = serde_json::from_slice::<Value>(&envelope::gap(channel.as_bytes()))?;
        prop_assert_eq!(gap, json!({"type": "gap", "channel": channel}));
    }
}
