//! Any text as a message id: what parses is written in the grammar of ids and reads back the same,
//! and keeps its meaning when it is padded or advanced.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use nchan_protocol::channel::MAX_CHANNELS;
use nchan_protocol::{MessageId, Position};
use regex::bytes::Regex;

static ID: LazyLock<Regex> = LazyLock::new(|| {
    let tag = "([0-9]+|-)";
    Regex::new(&format!(
        r"^[0-9]+:([0-9]+|-1|({tag},)*\[{tag}\](,{tag})*)$"
    ))
    .unwrap()
});

fn assert_reads_back(position: &Position) {
    let mut id = Vec::new();
    position.write(&mut id);
    assert!(ID.is_match(&id));
    assert_eq!(Position::parse(&id), Ok(Some(position.clone())));

    let mut etag = b"W/\"".to_vec();
    position.write_tags(&mut etag);
    etag.push(b'"');
    assert_eq!(
        Position::from_parts(position.time(), &etag).as_ref(),
        Ok(position)
    );
}

fuzz_target!(|data: &[u8]| {
    let &[channels, slot, ref text @ ..] = data else {
        return;
    };
    let parsed = Position::parse(text);
    assert_eq!(parsed == Ok(None), !text.contains(&b':'));
    let Ok(Some(position)) = parsed else {
        return;
    };
    assert!((1..=MAX_CHANNELS).contains(&position.channels()));
    assert_reads_back(&position);

    let channels = usize::from(channels);
    let Some(mut fitted) = position.clone().fit(channels) else {
        return assert!(position.channels() > channels);
    };
    assert_eq!(fitted.channels(), channels);
    assert_reads_back(&fitted);
    for slot in 0..channels {
        let tag = if slot < position.channels() {
            position.first_wanted(slot).tag
        } else {
            0
        };
        assert_eq!(
            fitted.first_wanted(slot),
            MessageId {
                time: position.time(),
                tag
            }
        );
    }

    let slot = usize::from(slot) % channels;
    let next = fitted.first_wanted(slot);
    fitted.advance(slot, next);
    assert_reads_back(&fitted);
    assert!(fitted.first_wanted(slot) > next || fitted.is_start() || next.tag == u32::MAX);
});
