//! Frames from a client (RFC 6455).

use nchan_protocol::websocket::{Close, Compression, Decoder};
use proptest::collection::vec;
use proptest::prelude::*;
use tungstenite::protocol::Role;

use crate::peer::*;
use crate::{noise, seeded};

/// The outcome, which must be the same however the bytes are split into reads.
pub fn outcome(
    wire: &[u8],
    compression: Compression,
    limit: usize,
) -> (Vec<Received>, Option<Close>) {
    let whole = decode(wire, compression, limit, usize::MAX);
    for read in [1, 2, 3, 7, 13, 4096] {
        assert_eq!(
            decode(wire, compression, limit, read),
            whole,
            "reads of {read}"
        );
    }
    whole
}

fn events(frames: &[Vec<u8>]) -> Vec<Received> {
    let (events, error) = outcome(&frames.concat(), Compression::None, 100_000);
    assert_eq!(error, None);
    events
}

/// The error, under a limit of 10 bytes.
fn refusal(frames: &[Vec<u8>]) -> Option<Close> {
    let (events, error) = outcome(&frames.concat(), Compression::None, 10);
    assert_eq!(events, []);
    error
}

#[test]
fn each_edge_of_the_length_encodings_is_read() {
    for body in [0, 1, 125, 126, 127, 65_535, 65_536].map(noise) {
        assert_eq!(events(&[frame(FIN | BINARY, &body)]), [(BINARY, body)]);
    }
}

#[test]
fn a_length_in_a_longer_form_than_it_needs_is_tolerated() {
    for opcode in [TEXT, PING] {
        let wire = vec![FIN | opcode, 0xfe, 0, 1, 0, 0, 0, 0, b'a'];
        assert_eq!(events(&[wire]), [(opcode, b"a".to_vec())]);
    }
}

#[test]
fn control_frames_may_come_between_fragments() {
    let frames = [
        frame(TEXT, b"caf\xc3"),
        frame(FIN | PING, &[b'p'; 125]),
        frame(CONTINUATION, b""),
        frame(FIN | PONG, b"stray"),
        frame(FIN | CONTINUATION, b"\xa9"),
        frame(FIN | TEXT, b"next"),
    ];
    let expected = [
        (PING, vec![b'p'; 125]),
        (PONG, vec![]),
        (TEXT, "café".into()),
        (TEXT, "next".into()),
    ];
    assert_eq!(events(&frames), expected);
}

#[test]
fn malformed_frames_are_protocol_errors() {
    let mut cases = vec![
        vec![b"\x81\x01a".to_vec()],
        vec![frame(PING, b"")],
        vec![frame(FIN | PING, &[0; 126])],
        vec![frame(FIN | CLOSE, b"\x03")],
        vec![frame(FIN | CONTINUATION, b"a")],
        vec![frame(TEXT, b"a"), frame(FIN | TEXT, b"b")],
        vec![header(FIN | BINARY, 1 << 63)],
    ];
    cases.extend([0x40, 0x20, 0x10].map(|bit| vec![frame(FIN | bit | TEXT, b"a")]));
    cases.extend(
        (3..8)
            .chain(11..16)
            .map(|opcode| vec![frame(FIN | opcode, b"")]),
    );
    for frames in cases {
        assert_eq!(refusal(&frames), Some(Close::PROTOCOL_ERROR), "{frames:x?}");
    }
}

#[test]
fn a_stray_high_byte_is_found_wherever_it_is() {
    for at in 0..70 {
        let mut body = [b'a'; 70];
        body[at] = 0x80;
        let (_, error) = outcome(&frame(FIN | TEXT, &body), Compression::None, 100);
        assert_eq!(error, Some(Close::INVALID_DATA), "at {at}");
    }
}

#[test]
fn text_must_be_utf8() {
    for body in [&b"\xff"[..], b"\xc0\x80", b"\xed\xa0\x80", b"cut \xe2\x98"] {
        assert_eq!(
            refusal(&[frame(FIN | TEXT, body)]),
            Some(Close::INVALID_DATA)
        );
    }
    let cut = [frame(TEXT, b"\xe2\x98"), frame(FIN | CONTINUATION, b"")];
    assert_eq!(refusal(&cut), Some(Close::INVALID_DATA));
    assert_eq!(
        refusal(&[frame(FIN | CLOSE, b"\x03\xe8\xff")]),
        Some(Close::INVALID_DATA)
    );
}

#[test]
fn bad_utf8_is_refused_at_the_byte_that_makes_it_so() {
    assert_eq!(refusal(&[frame(TEXT, b"a\xf4")]), None);
    let fragments = [frame(TEXT, b"a\xf4"), frame(CONTINUATION, b"\x90")];
    assert_eq!(refusal(&fragments), Some(Close::INVALID_DATA));
    let half_a_frame = frame(FIN | TEXT, b"a\xf4\x90\x80\x80")[..9].to_vec();
    assert_eq!(refusal(&[half_a_frame]), Some(Close::INVALID_DATA));
}

#[test]
fn only_close_codes_that_may_be_sent_are_accepted() {
    assert_eq!(events(&[frame(FIN | CLOSE, b"")]), [(CLOSE, vec![])]);
    let payload = |code: u16| [&code.to_be_bytes()[..], b"bye"].concat();
    for payload in [1000, 1003, 1007, 1011, 1014, 3000, 4999].map(payload) {
        assert_eq!(events(&[frame(FIN | CLOSE, &payload)]), [(CLOSE, payload)]);
    }
    for payload in [0, 999, 1004, 1005, 1006, 1015, 1100, 2999, 5000, 65_535].map(payload) {
        assert_eq!(
            refusal(&[frame(FIN | CLOSE, &payload)]),
            Some(Close::PROTOCOL_ERROR)
        );
    }
}

#[test]
fn nothing_is_read_after_a_close_or_an_error() {
    let late = frame(FIN | TEXT, b"late");
    let frames = [
        frame(TEXT, b"unfinished"),
        frame(FIN | CLOSE, b""),
        late.clone(),
    ];
    assert_eq!(events(&frames), [(CLOSE, vec![])]);

    let mut decoder = Decoder::new(Compression::None);
    let mut wire = [frame(FIN | TEXT, b"\xff"), late].concat();
    let mut input = &mut wire[..];
    assert_eq!(decoder.next(&mut input, 10), Err(Close::INVALID_DATA));
    assert_eq!(decoder.next(&mut input, 10), Ok(None));
    assert!(input.is_empty());
}

#[test]
fn the_limit_applies_from_the_header_on_and_to_the_sum_of_fragments() {
    assert_eq!(
        refusal(&[frame(FIN | BINARY, &[0; 11])]),
        Some(Close::TOO_BIG)
    );
    assert_eq!(
        refusal(&[header(FIN | BINARY, 200 << 20)]),
        Some(Close::TOO_BIG)
    );
    assert_eq!(
        refusal(&[frame(TEXT, b"123456"), header(CONTINUATION, 5)]),
        Some(Close::TOO_BIG)
    );
}

#[test]
fn messages_at_the_limit_and_longer_pings_pass() {
    let frames = [
        frame(FIN | TEXT, b"abc"),
        frame(TEXT, b"a"),
        frame(FIN | CONTINUATION, b"bc"),
        frame(FIN | PING, b"abcd"),
    ];
    let expected = vec![
        (TEXT, "abc".into()),
        (TEXT, "abc".into()),
        (PING, "abcd".into()),
    ];
    assert_eq!(
        outcome(&frames.concat(), Compression::None, 3),
        (expected, None)
    );
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn messages_survive_any_fragments_reads_and_compression(
        compression in prop::sample::select(
            &[Compression::None, Compression::PerMessage, Compression::PerFrame][..]
        ),
        messages in vec(
            (
                prop_oneof![vec(any::<u8>(), 0..300), "[abé☃😀]{0,200}".prop_map(String::into_bytes)],
                any::<bool>(),
                prop_oneof![5..200usize, Just(usize::MAX)],
            ),
            1..5,
        ),
        read in prop_oneof![1..20usize, 20..2000usize],
    ) {
        let mut sender = Sender::new(compression);
        for (body, compress, fragment) in messages {
            sender.send(&body, compress, fragment);
        }
        if compression == Compression::None {
            prop_assert_eq!(&tungstenite_reads(&sender.wire, Role::Server, 2000), &sender.expected);
        }
        prop_assert_eq!(decode(&sender.wire, compression, 2000, read), (sender.expected, None));
    }
}
