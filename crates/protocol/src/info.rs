//! Channel and group information, in the four formats that a publisher can ask for.

use crate::text::{items, strip_prefix_ignore_case, write_number};
use crate::websocket::write_text_with;
use crate::{ChannelInfo, GroupInfo};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Plain,
    Json,
    Yaml,
    Xml,
}

const SUBTYPES: [(&[u8], Format); 6] = [
    (b"plain", Format::Plain),
    (b"json", Format::Json),
    (b"x-json", Format::Json),
    (b"yaml", Format::Yaml),
    (b"x-yaml", Format::Yaml),
    (b"xml", Format::Xml),
];

impl Format {
    /// The first format that an `Accept` header names. Its q-values play no part.
    pub fn negotiate(accept: &[u8]) -> Format {
        items(accept, b',')
            .find_map(Format::named_by)
            .unwrap_or_default()
    }

    fn named_by(media_type: &[u8]) -> Option<Format> {
        let subtype = strip_prefix_ignore_case(media_type, b"text/")
            .or_else(|| strip_prefix_ignore_case(media_type, b"application/"))?;
        SUBTYPES
            .iter()
            .find_map(|&(name, format)| strip_prefix_ignore_case(subtype, name).map(|_| format))
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Format::Plain => "text/plain",
            Format::Json => "text/json",
            Format::Yaml => "text/yaml",
            Format::Xml => "text/xml",
        }
    }

    /// Appends a channel's state as of the Unix second `now`.
    pub fn channel(self, info: &ChannelInfo, now: u32, out: &mut Vec<u8>) {
        self.write_up_to_tag(info, now, out);
        self.write_from_tag(info, out);
    }

    /// Appends a WebSocket frame for each of a channel's successive states. Most differ only in
    /// their tag, so what comes before that is copied.
    pub fn channel_frames(self, infos: &[ChannelInfo], now: u32, out: &mut Vec<u8>) {
        let without_tag = |mut info: ChannelInfo| {
            info.last_id.tag = 0;
            info
        };
        for alike in infos.chunk_by(|&a, &b| without_tag(a) == without_tag(b)) {
            // How many bytes the frame before has up to its tag, and from there on.
            let mut lengths = None;
            for info in alike {
                let previous_end = out.len();
                write_text_with(out, |out| {
                    let start = out.len();
                    match lengths {
                        Some((head, tail)) => {
                            let tag = previous_end - tail;
                            out.extend_from_within(tag - head..tag);
                        }
                        None => self.write_up_to_tag(info, now, out),
                    }
                    let tag = out.len();
                    self.write_from_tag(info, out);
                    lengths = Some((tag - start, out.len() - tag));
                });
            }
        }
    }

    fn write_up_to_tag(self, info: &ChannelInfo, now: u32, out: &mut Vec<u8>) {
        // With a copy of the code for each format, its labels are constants.
        match self {
            Format::Plain => Format::Plain.write_values(info, now, out),
            Format::Json => Format::Json.write_values(info, now, out),
            other => other.write_values(info, now, out),
        }
    }

    #[inline(always)]
    fn write_values(self, info: &ChannelInfo, now: u32, out: &mut Vec<u8>) {
        let [messages, requested, subscribers, id, _] = self.around_channel_values();
        let idle = match info.last_seen {
            0 => -1,
            seen => i64::from(now.saturating_sub(seen)),
        };
        labelled(messages, info.messages, out);
        labelled(requested, idle, out);
        labelled(subscribers, info.subscribers, out);
        out.extend_from_slice(id.as_bytes());
        info.last_id.write_up_to_tag(out);
    }

    #[inline]
    fn write_from_tag(self, info: &ChannelInfo, out: &mut Vec<u8>) {
        let [.., end] = self.around_channel_values();
        write_number(info.last_id.tag, out);
        out.extend_from_slice(end.as_bytes());
    }

    /// Appends a group's usage and limits.
    pub fn group(self, info: &GroupInfo, out: &mut Vec<u8>) {
        let [labels @ .., end] = self.around_group_values();
        let values = [info.usage, info.limits]
            .map(|it| [it.channels, it.subscribers, it.messages, it.memory, it.disk]);
        for (label, &value) in labels.iter().zip(values.as_flattened()) {
            labelled(label, value, out);
        }
        out.extend_from_slice(end.as_bytes());
    }

    #[inline(always)]
    fn around_channel_values(self) -> &'static [&'static str; 5] {
        match self {
            Format::Plain => &[
                "queued messages: ",
                "\r\nlast requested: ",
                " sec. ago\r\nactive subscribers: ",
                "\r\nlast message id: ",
                "",
            ],
            Format::Json => &[
                "{\"messages\": ",
                ", \"requested\": ",
                ", \"subscribers\": ",
                ", \"last_message_id\": \"",
                "\" }",
            ],
            Format::Yaml => &[
                "---\r\nmessages: ",
                "\r\nrequested: ",
                "\r\nsubscribers: ",
                "\r\nlast_message_id: \"",
                "\"\r\n\r\n",
            ],
            Format::Xml => &[
                "<?xml version=\"1.0\" encoding=\"UTF-8\" ?>\r\n<channel>\r\n  <messages>",
                "</messages>\r\n  <requested>",
                "</requested>\r\n  <subscribers>",
                "</subscribers>\r\n  <last_message_id>",
                "</last_message_id>\r\n</channel>",
            ],
        }
    }

    fn around_group_values(self) -> &'static [&'static str; 11] {
        match self {
            Format::Plain => &[
                "channels: ",
                "\r\nsubscribers: ",
                "\r\nmessages: ",
                "\r\nshared memory used by messages: ",
                " bytes\r\ndisk space used by messages: ",
                " bytes\r\nlimits:\r\n  max channels: ",
                "\r\n  max subscribers: ",
                "\r\n  max messages: ",
                "\r\n  max messages shared memory: ",
                "\r\n  max messages disk space: ",
                "\r\n",
            ],
            Format::Json => &[
                "{\r\n  \"channels\": ",
                ",\r\n  \"subscribers\": ",
                ",\r\n  \"messages\": ",
                ",\r\n  \"messages_memory\": ",
                ",\r\n  \"messages_disk\": ",
                ",\r\n  \"limits\": {\r\n    \"channels\": ",
                ",\r\n    \"subscribers\": ",
                ",\r\n    \"messages\": ",
                ",\r\n    \"messages_memory\": ",
                ",\r\n    \"messages_disk\": ",
                "\r\n  }\r\n}",
            ],
            Format::Yaml => &[
                "---\r\nchannels: ",
                "\r\nsubscribers: ",
                "\r\nmessages: ",
                "\r\nmessages_memory: ",
                "\r\nmessages_disk: ",
                "\r\nlimits:\r\n  channels: ",
                "\r\n  subscribers: ",
                "\r\n  messages: ",
                "\r\n  messages_memory: ",
                "\r\n  messages_disk: ",
                "\r\n\r\n",
            ],
            Format::Xml => &[
                "<?xml version=\"1.0\" encoding=\"UTF-8\" ?>\r\n<group>\r\n  <channels>",
                "</channels>\r\n  <subscribers>",
                "</subscribers>\r\n  <messages>",
                "</messages>\r\n  <messages_memory>",
                "</messages_memory>\r\n  <messages_disk>",
                "</messages_disk>\r\n  <limits>\r\n    <channels>",
                "</channels>\r\n    <subscribers>",
                "</subscribers>\r\n    <messages>",
                "</messages>\r\n    <messages_memory>",
                "</messages_memory>\r\n    <messages_disk>",
                "</messages_disk>\r\n  </limits>\r\n</group>",
            ],
        }
    }
}

#[inline(always)]
fn labelled(label: &str, value: impl itoa::Integer, out: &mut Vec<u8>) {
    out.extend_from_slice(label.as_bytes());
    write_number(value, out);
}
