//! Idempotency keys stay in a directory until they expire, whatever becomes of their messages.

use std::path::Path;
use std::time::Duration;

use nchan_protocol::{ChannelInfo, IdempotencyKey, MessageId};
use nchan_storage::{Name, Record, Settings, StoredKey, Writer, compact, load};
use tempfile::TempDir;

const NOW: u32 = 1_700_000_000;

/// Key number 2 stands for a DELETE. Each lasts a second longer than the one before.
fn record(number: u8) -> Record<'static> {
    let (time, tag) = (NOW, number.into());
    let answer = ChannelInfo {
        messages: 1,
        subscribers: 2,
        last_seen: 3,
        last_id: MessageId { time, tag },
    };
    Record::Key(StoredKey {
        stamp: u64::from(NOW) << 32 | u64::from(number),
        channel: Name {
            space: 0,
            group: b"g",
            id: b"a",
        },
        expires: NOW + tag,
        seen: (number != 2).then_some((IdempotencyKey([number; 16]), answer)),
    })
}

#[track_caller]
fn expect_keys(directory: &Path, now: u32, numbers: std::ops::Range<u8>) {
    let mut expected = numbers.map(record);
    let check = |found: &Record<'_>| {
        if !matches!(found, Record::Store(_)) {
            assert_eq!(Some(*found), expected.next());
        }
        Ok(())
    };
    load(directory, now, check).unwrap();
    assert_eq!(expected.next(), None);
}

#[test]
fn keys_are_loaded_in_order_and_compacted_away_once_they_expire() {
    let directory = TempDir::new().unwrap();
    let settings = Settings {
        interval: Duration::from_secs(60),
        writers: 1,
    };
    let (path, numbers) = (directory.path(), [3, 0, 2, 1]);
    let mut writer = Writer::start(path, settings, || ()).unwrap();
    (numbers.iter()).for_each(|&it| writer.write(&record(it)).unwrap());
    drop(writer);
    expect_keys(path, NOW, 0..4);
    expect_keys(path, NOW + 1, 1..4);
    compact(path, NOW + 2).unwrap();
    expect_keys(path, NOW, 2..4);
}
