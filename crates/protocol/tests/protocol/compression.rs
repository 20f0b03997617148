//! Compressed messages, in both directions (RFC 7692).

use nchan_protocol::websocket::{Close, Compression, DeflateSettings, Deflater, Strategy};

use crate::decoder::outcome;
use crate::peer::*;
use crate::{bytes, noise};

const COMPRESSED_TEXT: u8 = FIN | RSV1 | TEXT;

// The payloads of RFC 7692 section 7.2.3.
const HELLO: &[u8] = b"\xf2\x48\xcd\xc9\xc9\x07\x00";
const HELLO_AGAIN: &[u8] = b"\xf2\x00\x11\x00\x00";
const HELLO_STORED: &[u8] = b"\x00\x05\x00\xfa\xffHello\x00";
const HELLO_FINAL: &[u8] = b"\xf3\x48\xcd\xc9\xc9\x07\x00\x00";
const HELLO_IN_TWO_BLOCKS: &[u8] = b"\xf2\x48\x05\x00\x00\x00\xff\xff\xca\xc9\xc9\x07\x00";

fn texts(payloads: &[&[u8]]) -> Result<Vec<String>, Close> {
    let wire: Vec<_> = payloads
        .iter()
        .flat_map(|payload| frame(COMPRESSED_TEXT, payload))
        .collect();
    let (events, error) = outcome(&wire, Compression::PerMessage, 100);
    let texts = events
        .into_iter()
        .map(|(_, body)| String::from_utf8(body).unwrap());
    error.map_or(Ok(texts.collect()), Err)
}

#[test]
fn the_examples_of_the_rfc_are_read() {
    let examples = [
        HELLO,
        HELLO_AGAIN,
        HELLO_STORED,
        HELLO_FINAL,
        HELLO_IN_TWO_BLOCKS,
    ];
    assert_eq!(texts(&examples).unwrap(), ["Hello"; 5]);
    assert_eq!(texts(&[b"\x00"]).unwrap(), [""]);
}

#[test]
fn context_outlives_a_final_block() {
    assert_eq!(texts(&[HELLO_FINAL, HELLO_AGAIN]).unwrap(), ["Hello"; 2]);
    assert_eq!(
        texts(&[&[&HELLO_FINAL[..7], HELLO_AGAIN].concat()]).unwrap(),
        ["HelloHello"]
    );
}

#[test]
fn a_final_block_needs_no_empty_block_after_it() {
    assert_eq!(
        texts(&[&HELLO_FINAL[..7], b"", HELLO]).unwrap(),
        ["Hello", "", "Hello"]
    );
}

#[test]
fn context_reaches_back_a_whole_window() {
    let (old, recent) = (noise(50_000), &noise(50_000)[19_000..21_000]);
    let mut sender = Sender::new(Compression::PerMessage);
    sender.send(&old, true, usize::MAX);
    sender.send(b"not compressed, so not context", false, usize::MAX);
    let before = sender.wire.len();
    sender.send(recent, true, usize::MAX);
    assert!(sender.wire.len() - before < recent.len() / 4);
    assert_eq!(
        outcome(&sender.wire, Compression::PerMessage, 60_000),
        (sender.expected, None)
    );
}

#[test]
fn data_that_does_not_inflate_to_text_is_invalid() {
    let not_utf8 = Sender::new(Compression::PerMessage).deflate(b"\xff");
    let cut_short = b"\x00\x20\x00\xdf\xffHello";
    for payload in [&b"\x07"[..], HELLO_AGAIN, &HELLO[..3], cut_short, &not_utf8] {
        assert_eq!(texts(&[payload]), Err(Close::INVALID_DATA), "{payload:x?}");
        let wire = frame(FIN | RSV1 | BINARY, payload);
        let error = outcome(&wire, Compression::PerMessage, 100).1;
        assert_eq!(error.is_none(), payload == not_utf8);
    }
}

#[test]
fn only_the_first_frame_of_a_message_is_marked_compressed() {
    let continued = [
        frame(RSV1 | TEXT, &HELLO[..3]),
        frame(FIN | RSV1, &HELLO[3..]),
    ]
    .concat();
    for wire in [continued, frame(FIN | RSV1 | PING, HELLO)] {
        let refused = (vec![], Some(Close::PROTOCOL_ERROR));
        assert_eq!(outcome(&wire, Compression::PerMessage, 100), refused);
    }
}

#[test]
fn the_limit_applies_to_the_inflated_size() {
    let body = vec![b'a'; 512 << 10];
    for compression in [Compression::PerMessage, Compression::PerFrame] {
        // Per frame, the second and last fragment is not compressed.
        let mut sender = Sender::new(compression);
        sender.send(&body, true, body.len() - 10);
        assert_eq!(
            outcome(&sender.wire, compression, body.len()),
            (sender.expected, None)
        );
        assert_eq!(
            outcome(&sender.wire, compression, body.len() - 1).1,
            Some(Close::TOO_BIG)
        );
    }
}

#[test]
fn messages_are_compressed_as_c_nchan_does() {
    let mut deflater = Deflater::new(DeflateSettings::default());
    for _ in 0..2 {
        assert_eq!(
            bytes(|out| deflater.compress(b"hello", out)),
            b"\xca\x48\xcd\xc9\xc9\x07\x00"
        );
        assert_eq!(bytes(|out| deflater.compress(b"", out)), b"\x00");
    }
}

#[test]
fn every_setting_gives_messages_that_inflate_on_their_own() {
    let bodies = [vec![], noise(70_000), noise(300).repeat(30)];
    for (level, window_bits, mem_level, strategy) in [
        (0, 9, 1, Strategy::Default),
        (1, 9, 1, Strategy::Fixed),
        (3, 15, 9, Strategy::Filtered),
        (6, 10, 8, Strategy::HuffmanOnly),
        (9, 12, 2, Strategy::Rle),
        (200, 0, 0, Strategy::Default),
    ] {
        let mut deflater = Deflater::new(DeflateSettings {
            level,
            window_bits,
            mem_level,
            strategy,
        });
        for body in &bodies {
            assert!(
                inflate(&bytes(|out| deflater.compress(body, out))) == *body,
                "level {level}"
            );
        }
    }
}

#[test]
fn the_compressor_looks_no_further_back_than_its_window() {
    let body = noise(2000).repeat(2);
    let size = |window_bits| {
        let mut deflater = Deflater::new(DeflateSettings {
            window_bits,
            ..Default::default()
        });
        bytes(|out| deflater.compress(&body, out)).len()
    };
    assert!(size(10) > 3900 && size(12) < 2200);
}
