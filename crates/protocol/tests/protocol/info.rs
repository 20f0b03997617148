//! Channel and group information, byte for byte as C nchan writes it.

use nchan_protocol::info::Format;
use nchan_protocol::websocket::write_text;
use nchan_protocol::{ChannelInfo, GroupInfo, MessageId, Usage};

use crate::{bytes, text};

const CHANNEL: ChannelInfo = ChannelInfo {
    messages: 4,
    subscribers: 2,
    last_seen: 95,
    last_id: MessageId { time: 90, tag: 3 },
};

#[test]
fn the_first_recognised_accept_entry_picks_the_format() {
    for (accept, expected) in [
        ("", "text/plain"),
        ("*/*", "text/plain"),
        ("image/json", "text/plain"),
        ("text/plain, text/json", "text/plain"),
        ("Application/JSON; charset=utf-8", "text/json"),
        ("text/x-json", "text/json"),
        ("text/json;q=0.1, text/yaml", "text/json"),
        ("application/x-yaml", "text/yaml"),
        (
            "text/html,application/xhtml+xml,\tapplication/xml;q=0.9",
            "text/xml",
        ),
        (r#"text/html;a="\",text/json", text/yaml"#, "text/yaml"),
    ] {
        assert_eq!(
            Format::negotiate(accept.as_bytes()).content_type(),
            expected,
            "{accept}"
        );
    }
}

#[test]
fn successive_states_are_framed_as_each_would_be_alone() {
    // The plain format's frames cross from the shortest header to the next as these grow.
    for subscribers in (0..20).map(|digits| 10_u64.pow(digits)) {
        let states = [
            (3, 90, 8),
            (4, 90, 9),
            (4, 90, 10),
            (4, 90, u32::MAX),
            (4, 90, 7),
            (4, 91, 0),
        ];
        let infos = states.map(|(messages, time, tag)| ChannelInfo {
            messages,
            subscribers,
            last_id: MessageId { time, tag },
            ..CHANNEL
        });
        for format in [Format::Plain, Format::Json, Format::Yaml, Format::Xml] {
            let alone = infos.map(|info| {
                let payload = bytes(|out| format.channel(&info, u32::MAX, out));
                bytes(|out| write_text(&payload, out))
            });
            let together = bytes(|out| format.channel_frames(&infos, u32::MAX, out));
            assert_eq!(together, alone.concat());
        }
    }
}

#[test]
fn a_channel_is_described_in_each_format() {
    let lines = |format: Format| text(|out| format.channel(&CHANNEL, 100, out));
    assert_eq!(
        lines(Format::Plain),
        "queued messages: 4\r\nlast requested: 5 sec. ago\r\nactive subscribers: 2\r\n\
         last message id: 90:3"
    );
    assert_eq!(
        lines(Format::Json),
        r#"{"messages": 4, "requested": 5, "subscribers": 2, "last_message_id": "90:3" }"#
    );
    assert_eq!(
        lines(Format::Yaml),
        "---\r\nmessages: 4\r\nrequested: 5\r\nsubscribers: 2\r\nlast_message_id: \"90:3\"\r\n\r\n"
    );
    let xml = r#"<?xml version="1.0" encoding="UTF-8" ?>
<channel>
  <messages>4</messages>
  <requested>5</requested>
  <subscribers>2</subscribers>
  <last_message_id>90:3</last_message_id>
</channel>"#;
    assert_eq!(lines(Format::Xml), xml.replace('\n', "\r\n"));
}

#[test]
fn only_a_channel_never_requested_reports_minus_one() {
    let json = |info: &ChannelInfo, now| text(|out| Format::Json.channel(info, now, out));
    assert!(json(&ChannelInfo::default(), 100).contains(r#""requested": -1,"#));
    assert!(json(&CHANNEL, 94).contains(r#""requested": 0,"#));
}

#[test]
fn merged_info_has_the_most_messages_all_subscribers_and_no_id() {
    let other = ChannelInfo {
        messages: 1,
        subscribers: 5,
        last_seen: 99,
        ..CHANNEL
    };
    let merged = ChannelInfo {
        messages: 4,
        subscribers: 7,
        last_seen: 99,
        ..Default::default()
    };
    assert_eq!(
        (CHANNEL.merge(other), other.merge(CHANNEL)),
        (merged, merged)
    );
}

#[test]
fn a_group_is_described_in_each_format() {
    let group = GroupInfo {
        usage: Usage {
            channels: 1,
            subscribers: 2,
            messages: 3,
            memory: 4,
            disk: 5,
        },
        limits: Usage {
            channels: 11,
            subscribers: 22,
            messages: 33,
            memory: 44,
            disk: 55,
        },
    };
    for (format, expected) in [
        (Format::Plain, PLAIN_GROUP),
        (Format::Json, JSON_GROUP),
        (Format::Yaml, YAML_GROUP),
        (Format::Xml, XML_GROUP),
    ] {
        assert_eq!(
            text(|out| format.group(&group, out)),
            expected.replace('\n', "\r\n")
        );
    }
}

const PLAIN_GROUP: &str = "channels: 1
subscribers: 2
messages: 3
shared memory used by messages: 4 bytes
disk space used by messages: 5 bytes
limits:
  max channels: 11
  max subscribers: 22
  max messages: 33
  max messages shared memory: 44
  max messages disk space: 55
";

const JSON_GROUP: &str = r#"{
  "channels": 1,
  "subscribers": 2,
  "messages": 3,
  "messages_memory": 4,
  "messages_disk": 5,
  "limits": {
    "channels": 11,
    "subscribers": 22,
    "messages": 33,
    "messages_memory": 44,
    "messages_disk": 55
  }
}"#;

const YAML_GROUP: &str = "---
channels: 1
subscribers: 2
messages: 3
messages_memory: 4
messages_disk: 5
limits:
  channels: 11
  subscribers: 22
  messages: 33
  messages_memory: 44
  messages_disk: 55

";

const XML_GROUP: &str = r#"<?xml version="1.0" encoding="UTF-8" ?>
<group>
  <channels>1</channels>
  <subscribers>2</subscribers>
  <messages>3</messages>
  <messages_memory>4</messages_memory>
  <messages_disk>5</messages_disk>
  <limits>
    <channels>11</channels>
    <subscribers>22</subscribers>
    <messages>33</messages>
    <messages_memory>44</messages_memory>
    <messages_disk>55</messages_disk>
  </limits>
</group>"#;
