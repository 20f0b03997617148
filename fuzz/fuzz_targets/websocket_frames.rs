//! Any bytes from a client: the events are valid and within the limit, do not depend on how the
//! bytes are split into reads, and are those that tungstenite finds.

#![no_main]

use libfuzzer_sys::fuzz_target;
use nchan_fuzz::peer::{BINARY, CLOSE, Received, TEXT, decode, tungstenite_reads};
use nchan_protocol::websocket::Compression;
use tungstenite::protocol::Role;

const COMPRESSIONS: [Compression; 3] = [
    Compression::None,
    Compression::PerMessage,
    Compression::PerFrame,
];

fuzz_target!(|data: &[u8]| {
    let &[compression, limit, read, ref wire @ ..] = data else {
        return;
    };
    let compression = COMPRESSIONS[usize::from(compression) % 3];
    let limit = usize::from(limit).pow(2);

    let (events, error) = decode(wire, compression, limit, usize::MAX);
    for (opcode, payload) in &events {
        assert!(
            payload.len()
                <= if matches!(*opcode, TEXT | BINARY) {
                    limit
                } else {
                    125
                }
        );
        assert!(*opcode != TEXT || str::from_utf8(payload).is_ok());
    }

    // Which of two faults in one compressed frame is noticed first does depend on the reads.
    let (split_events, split_error) = decode(wire, compression, limit, usize::from(read) + 1);
    assert_eq!(events, split_events);
    assert_eq!(error.is_some(), split_error.is_some());

    if compression == Compression::None {
        assert_eq!(error, split_error);
        // tungstenite reports a close frame with a bad code as one with a good code.
        let theirs = tungstenite_reads(wire, Role::Server, limit);
        assert_eq!(before_close(&events), before_close(&theirs));
    }
});

fn before_close(events: &[Received]) -> &[Received] {
    events.split(|(opcode, _)| *opcode == CLOSE).next().unwrap()
}
