//! The bytes of each stream.

use nchan_protocol::transport::{Boundary, Encoding, Ending, eventsource_ping, raw_separator};
use nchan_protocol::websocket::{self, Close, DeflateSettings, Deflater};
use nchan_protocol::{Message, Position};
use proptest::collection::vec;
use proptest::prelude::*;
use tungstenite::protocol::Role;

use crate::peer::{
    BINARY, CLOSE, PING, PONG, Received, TEXT, inflate, read_frame, tungstenite_reads,
};
use crate::{bytes, seeded, text};

const EVENTSOURCE: Encoding = Encoding::EventSource { event: b"" };
const WEBSOCKET: Encoding = Encoding::WebSocket {
    meta: false,
    deflate: false,
};
const META: Encoding = Encoding::WebSocket {
    meta: true,
    deflate: false,
};
const MULTIPART: Encoding = Encoding::Multipart { compound: false };
const RAW: Encoding = Encoding::Raw { separator: b"|\n" };

const HELLO: Message = Message {
    body: b"hello",
    content_type: b"text/x",
    event: b"greeting",
    deflated: b"",
    labels: nchan_protocol::Labels::new(b""),
};

fn plain(body: &[u8]) -> Message<'_> {
    Message {
        body,
        ..Message::default()
    }
}

fn wire(encoding: Encoding, message: &Message) -> Vec<u8> {
    let id = Position::parse(b"784111777:-,[2]").unwrap().unwrap();
    let payload = bytes(|out| encoding.payload(message, out));
    [bytes(|out| encoding.head(message, &id, out)), payload].concat()
}

fn wire_text(encoding: Encoding, message: &Message) -> String {
    String::from_utf8(wire(encoding, message)).unwrap()
}

fn client_reads(wire: &[u8]) -> Vec<Received> {
    tungstenite_reads(wire, Role::Client, 1 << 20)
}

#[test]
fn the_subscribers_event_name_beats_the_messages() {
    let rest = "id: 784111777:-,[2]\ndata: hello\n\n";
    assert_eq!(wire_text(EVENTSOURCE, &plain(b"hello")), rest);
    assert_eq!(
        wire_text(EVENTSOURCE, &HELLO),
        format!("event: greeting\n{rest}")
    );
    let named = Encoding::EventSource { event: b"mine" };
    assert_eq!(wire_text(named, &HELLO), format!("event: mine\n{rest}"));
}

#[test]
fn every_line_of_a_body_is_a_data_field() {
    for (body, expected) in [
        ("", "data: \n\n"),
        ("\n a\n\n", "data: \ndata:  a\ndata: \ndata: \n\n"),
        ("dos\r\nlines", "data: dos\r\ndata: lines\n\n"),
        (
            "a\r\revent: admin\r",
            "data: a\ndata: \ndata: event: admin\ndata: \n\n",
        ),
    ] {
        assert_eq!(
            text(|out| EVENTSOURCE.payload(&plain(body.as_bytes()), out)),
            expected
        );
    }
}

#[test]
fn a_ping_has_the_fields_that_are_not_empty() {
    assert_eq!(
        eventsource_ping(b"c", b"e", b"d"),
        b":c\nevent: e\ndata: d\n\n"
    );
    assert_eq!(eventsource_ping(b"", b"ping", b""), b"event: ping\n\n");
    assert_eq!(eventsource_ping(b"", b"", b""), b":\n\n");
}

#[test]
fn a_message_is_one_chunk_and_an_empty_one_is_none() {
    assert_eq!(wire(Encoding::Chunked, &plain(b"")), b"");
    for length in [1, 15, 16, 255, 256, 0xabcde] {
        let body = "x".repeat(length);
        let chunk = wire_text(Encoding::Chunked, &plain(body.as_bytes()));
        assert_eq!(chunk, format!("{length:x}\r\n{body}\r\n"));
    }
}

#[test]
fn a_part_of_a_stream_carries_its_id() {
    assert_eq!(
        wire_text(MULTIPART, &HELLO),
        "\r\nLast-Modified: Sun, 06 Nov 1994 08:49:37 GMT\r\nEtag: -,[2]\r\n\
         Content-Type: text/x\r\n\r\nhello"
    );
    let compound = Encoding::Multipart { compound: true };
    assert_eq!(
        wire_text(compound, &plain(b"a")),
        "\r\nEtag: 784111777:-,[2]\r\n\r\na"
    );
}

#[test]
fn a_boundary_frames_streams_and_batches() {
    let boundary = Boundary::new(std::array::from_fn(|index| 8 * index as u8 + 7));
    let content_type = String::from_utf8(boundary.content_type()).unwrap();
    let b = content_type
        .strip_prefix("multipart/mixed; boundary=")
        .unwrap();
    assert!(b.len() == 32 && b.bytes().all(|byte| byte.is_ascii_alphanumeric()));
    assert_eq!(text(|out| boundary.opening(out)), format!("--{b}"));
    assert_eq!(text(|out| boundary.delimiter(out)), format!("\r\n--{b}"));
    let batch = text(|out| {
        boundary.part(&HELLO, out);
        boundary.part(&plain(b"two"), out);
        boundary.finish(out);
    });
    assert_eq!(
        batch,
        format!("--{b}\r\nContent-Type: text/x\r\n\r\nhello\r\n--{b}\r\n\r\ntwo\r\n--{b}--\r\n")
    );
}

#[test]
fn a_raw_separator_is_a_whole_line_or_nothing() {
    assert_eq!(raw_separator(b""), b"");
    assert_eq!(raw_separator(b"|"), b"|\n");
    assert_eq!(raw_separator(b"|\n"), b"|\n");
    assert_eq!(wire(RAW, &HELLO), b"hello|\n");
    assert_eq!(wire(RAW, &plain(b"")), b"|\n");
}

#[test]
fn content_types_and_event_names_cannot_add_a_field() {
    let forged = Message {
        content_type: b"a\r\nid: 1",
        event: b"a\r\nid: 1",
        ..HELLO
    };
    let mut batch = Vec::new();
    Boundary::new([0; 32]).part(&forged, &mut batch);
    let named = Encoding::EventSource {
        event: forged.event,
    };
    let streams = [EVENTSOURCE, named, META, MULTIPART].map(|encoding| wire(encoding, &forged));
    for stream in streams.iter().chain([&batch]) {
        assert!(String::from_utf8_lossy(stream).contains(": a  id: 1"));
    }
}

#[test]
fn the_head_depends_on_the_position_exactly_where_ids_are_carried() {
    for encoding in [
        EVENTSOURCE,
        WEBSOCKET,
        META,
        Encoding::Chunked,
        MULTIPART,
        RAW,
    ] {
        let head = |channels| bytes(|out| encoding.head(&HELLO, &Position::start(channels), out));
        assert_eq!(head(1) != head(2), encoding.carries_id(), "{encoding:?}");
    }
}

#[test]
fn frames_use_the_shortest_length_at_every_edge() {
    for (length, header) in [(0, 2), (125, 2), (126, 4), (65_535, 4), (65_536, 10)] {
        let body = vec![b'x'; length];
        let wire = wire(WEBSOCKET, &plain(&body));
        assert_eq!(wire.len(), header + length);
        assert_eq!(client_reads(&wire), [(TEXT, body)]);
    }
}

#[test]
fn a_frame_is_binary_for_the_exact_type_or_for_what_is_not_utf8() {
    let opcode = |encoding, content_type, body| {
        client_reads(&wire(
            encoding,
            &Message {
                content_type,
                body,
                ..HELLO
            },
        ))[0]
            .0
    };
    assert_eq!(opcode(WEBSOCKET, b"application/octet-stream", b"a"), BINARY);
    assert_eq!(
        opcode(WEBSOCKET, b"application/octet-stream; a=b", b"a"),
        TEXT
    );
    assert_eq!(opcode(WEBSOCKET, b"text/plain", b"\xff"), BINARY);
    assert_eq!(opcode(WEBSOCKET, b"text/\xff", b"a"), TEXT);
    assert_eq!(opcode(META, b"text/\xff", b"a"), BINARY);
}

#[test]
fn the_meta_subprotocol_prefixes_id_and_content_type() {
    let read = |message| client_reads(&wire(META, message)).remove(0).1;
    assert_eq!(
        read(&HELLO),
        b"id: 784111777:-,[2]\ncontent-type: text/x\n\nhello"
    );
    assert_eq!(read(&plain(b"")), b"id: 784111777:-,[2]\n\n");
}

#[test]
fn a_frame_is_compressed_only_where_both_ends_ask() {
    let deflated = &bytes(|out| Deflater::new(DeflateSettings::default()).compress(b"hello", out));
    // The longer prefix does not fit in one stored block.
    for content_type in [&b"text/x"[..], &[b'x'; 140_000]] {
        let uncompressed = Message {
            content_type,
            ..HELLO
        };
        let compressed = Message {
            deflated,
            ..uncompressed
        };
        for meta in [false, true] {
            let [off, on] = [false, true].map(|deflate| Encoding::WebSocket { meta, deflate });
            let expected = wire(off, &uncompressed);
            assert_eq!(wire(off, &compressed), expected);
            assert_eq!(wire(on, &uncompressed), expected);

            let wire = wire(on, &compressed);
            let (header, payload) = read_frame(&wire);
            assert!(header.rsv1 && header.is_final && u8::from(header.opcode) == TEXT);
            assert_eq!(inflate(payload), read_frame(&expected).1);
        }
    }
}

#[test]
fn a_text_written_in_place_is_the_same_frame() {
    for length in [0, 1, 125, 126, 65_535, 65_536] {
        let payload = vec![b'x'; length];
        let [mut copied, mut in_place] = [b"before".to_vec(), b"before".to_vec()];
        websocket::write_text(&payload, &mut copied);
        websocket::write_text_with(&mut in_place, |out| out.extend(&payload));
        assert_eq!(in_place, copied);
    }
}

#[test]
fn control_frames_and_replies_are_well_formed() {
    let wire = bytes(|out| {
        websocket::write_ping(out);
        websocket::write_pong(b"", out);
        websocket::write_text(b"who", out);
        Close::NO_STORAGE.write(out);
    });
    let close = b"\x03\xf3507 Insufficient Storage".to_vec();
    let expected = [
        (PING, vec![]),
        (PONG, vec![]),
        (TEXT, b"who".to_vec()),
        (CLOSE, close),
    ];
    assert_eq!(client_reads(&wire), expected);
    assert_eq!(
        bytes(|out| websocket::write_pong(b"abc", out)),
        b"\x8a\x03abc"
    );
    assert_eq!(
        bytes(|out| websocket::write_close_echo(b"\x0f\xa1", out)),
        b"\x88\x02\x0f\xa1"
    );
}

#[test]
fn each_stream_ends_in_its_own_way() {
    for (ending, comment, close) in [
        (
            Ending::Deleted,
            ":410: 410 Gone\n\n",
            &b"\x03\xe9410 Gone"[..],
        ),
        (
            Ending::TimedOut,
            ":408: 408 Request Timeout\n\n",
            b"\x03\xe8408 Request Timeout",
        ),
        (
            Ending::Restart,
            ":503: 503 Service Unavailable\n\n",
            b"\x03\xe9503 Service Unavailable",
        ),
    ] {
        let end = |encoding: Encoding| bytes(|out| encoding.ending(ending, out));
        assert_eq!(end(EVENTSOURCE), comment.as_bytes());
        assert_eq!(client_reads(&end(WEBSOCKET)), [(CLOSE, close.to_vec())]);
        assert_eq!(end(Encoding::Chunked), b"0\r\n\r\n");
        assert_eq!(end(MULTIPART), b"--\r\n");
        assert_eq!(end(RAW), b"");
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn an_eventsource_client_reads_one_event_with_the_whole_body(
        pieces in vec(prop::sample::select(&["\r", "\n", " ", ":", "id: 1", "é"][..]), 0..12),
    ) {
        // The standard's parser takes CRLF, CR and LF alike for the end of a line.
        let normalise = |text: &str| text.replace("\r\n", "\n").replace('\r', "\n");
        let body = pieces.concat();
        let stream = normalise(&text(|out| EVENTSOURCE.payload(&plain(body.as_bytes()), out)));
        let lines = stream.strip_suffix("\n\n").unwrap().split('\n');
        let data: Vec<_> = lines.map(|line| line.strip_prefix("data: ").unwrap()).collect();
        prop_assert_eq!(data.join("\n"), normalise(&body));
    }
}
