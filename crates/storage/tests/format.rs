//! `format-1/` holds a segment as version 1 of the format was released. It must never change.

use std::fs;

use nchan_protocol::{Message, MessageId};
use nchan_storage::*;
use tempfile::TempDir;

const NAME: &str = "0123456789abcdef.log";
const SALT: u32 = 0x89ab_cdef;
const SAMPLE: &[u8] = include_bytes!("format-1/0123456789abcdef.log");
const TIME: u32 = 1_800_000_000;

fn records() -> [Record<'static>; 4] {
    let id = |tag| MessageId { time: TIME, tag };
    let stamp = |count| u64::from(TIME) << 32 | count;
    let channel = Name {
        space: 0,
        group: b"shop",
        id: b"orders",
    };
    let buffer = Buffer {
        first: Some(id(7)),
        horizon: id(5),
    };
    [
        Record::Store(StoreState {
            stamp: stamp(1),
            horizon: id(2),
            lost_before: 3 << 32,
            complete_since: 0,
        }),
        Record::Message(StoredMessage {
            buffer_length: 0,
            stamp: stamp(2),
            channel,
            buffer,
            id: id(7),
            previous: id(4),
            expires: TIME + 3600,
            follows_gap: true,
            accounting: true,
            spooled: false,
            message: Message {
                body: b"hello",
                content_type: b"text/plain",
                event: b"new",
                deflated: b"\xca\x48\xcd\xc9\xc9\x07\x00",
                labels: nchan_protocol::Labels::new(b""),
            },
        }),
        Record::Channel(ChannelState {
            stamp: stamp(3),
            channel,
            buffer,
            last: id(7),
            ends_in_gap: true,
            accounting: true,
            deleted: false,
        }),
        Record::Limits(Limits {
            stamp: stamp(4),
            group: b"shop",
            values: [1, 2, 3, 4, 5],
        }),
    ]
}

/// A frame as `docs/storage.md` specifies it.
fn frame(version: u8, kind: u8, body: &[u8]) -> Vec<u8> {
    let sum = crc32fast::hash(body).to_le_bytes();
    let start = [
        &[0xf5, b'N', version, kind][..],
        &(body.len() as u32).to_le_bytes(),
        &sum,
    ]
    .concat();
    let mut hasher = crc32fast::Hasher::new_with_initial(SALT);
    hasher.update(&start);
    [&start[..], &hasher.finalize().to_le_bytes(), body].concat()
}

fn directory_with(bytes: &[u8]) -> TempDir {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join(NAME), bytes).unwrap();
    directory
}

#[test]
fn the_sample_loads_and_is_what_this_release_writes() {
    let mut bytes = Vec::new();
    records().iter().for_each(|it| it.encode(SALT, &mut bytes));
    assert_eq!(bytes, SAMPLE);

    let (directory, mut expected) = (directory_with(SAMPLE), records().into_iter().skip(1));
    let check = |record: &Record<'_>| {
        assert!(matches!(record, Record::Store(_)) || Some(*record) == expected.next());
        Ok(())
    };
    assert!(
        load(directory.path(), TIME, check)
            .unwrap()
            .warnings
            .is_empty()
    );
    assert_eq!(expected.next(), None);
}

#[test]
fn new_kinds_and_fields_are_passed_over_and_kept() {
    let mut message = Vec::new();
    records()[1].encode(SALT, &mut message);
    let longer = frame(1, 1, &[&message[16..], b"a new field"].concat());
    let unknown = frame(1, 200, b"\0\0\0\0\0\0\0\0a new kind");
    assert_eq!(decode(SALT, &longer).unwrap().record, Some(records()[1]));
    assert_eq!(decode(SALT, &unknown).unwrap().record, None);

    let directory = directory_with(&[unknown, longer].concat());
    compact(directory.path(), TIME).unwrap();
    assert!(!directory.path().join(NAME).exists());
    let files = fs::read_dir(&directory).unwrap();
    let bytes: Vec<_> = files
        .flat_map(|it| fs::read(it.unwrap().path()).unwrap())
        .collect();
    let text = String::from_utf8_lossy(&bytes);
    assert!(text.contains("a new field") && text.contains("a new kind"));
}

#[test]
fn a_later_version_is_refused_and_left_alone() {
    let directory = directory_with(&frame(2, 1, b"anything"));
    let error = load(directory.path(), TIME, |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("version 2"), "{error}");
    assert!(compact(directory.path(), TIME).is_err());
    assert!(directory.path().join(NAME).exists());
}

#[test]
fn a_frame_within_a_damaged_message_is_not_taken_for_one() {
    let (mut forged, mut bytes) = (Vec::new(), Vec::new());
    records()[3].encode(0, &mut forged);
    let Record::Message(mut message) = records()[1] else {
        unreachable!()
    };
    message.message.body = &forged;
    Record::Message(message).encode(SALT, &mut bytes);
    bytes[0] = 0;
    let damage = scan(SALT, &bytes, |_, frame| panic!("{frame:?}")).unwrap();
    assert_eq!(damage[0].len, bytes.len());
}
