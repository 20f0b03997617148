//! What a directory gives back after compaction, crashes, cuts and corruption.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nchan_protocol::{Message, MessageId};
use nchan_storage::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, contextualize_config};
use tempfile::TempDir;

const NOW: u32 = 1_700_000_000;

fn writer(directory: &Path) -> Writer {
    let settings = Settings {
        interval: Duration::from_secs(60),
        // This makes for segments of 2 kB.
        writers: 4096,
    };
    Writer::start(directory, settings, || ()).unwrap()
}

fn segments(directory: &Path) -> Vec<PathBuf> {
    let files = fs::read_dir(directory)
        .unwrap()
        .map(|it| it.unwrap().path());
    let mut files: Vec<_> = files
        .filter(|it| it.extension() == Some("log".as_ref()))
        .collect();
    // Their names are random, and their contents are not. The first record's stamp is at 16.
    files.sort_by_cached_key(|it| fs::read(it).unwrap().get(16..24).map(<[u8]>::to_vec));
    files
}

fn id(tag: u32) -> MessageId {
    MessageId { time: NOW, tag }
}

fn body(tag: u32) -> Vec<u8> {
    tag.to_le_bytes().repeat(tag as usize % 60)
}

/// Stands in for the store. A message's tag is the number of its step.
#[derive(Default)]
struct Model {
    step: u32,
    /// Each channel's last id, and the tags in its buffer.
    channels: BTreeMap<u8, (MessageId, Vec<u32>)>,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Publish {
        length: usize,
    },
    /// A worker writes a message, and dies before its commit. Another then publishes.
    Die,
    Delete,
}

fn steps() -> impl Strategy<Value = Vec<(u8, bool, Step)>> {
    let step = prop_oneof![
        12 => (0..40_usize).prop_map(|length| Step::Publish { length }),
        1 => Just(Step::Die),
        1 => Just(Step::Delete),
    ];
    prop::collection::vec((0..4_u8, any::<bool>(), step), 1..120)
}

impl Model {
    fn play(&mut self, writer: &mut Writer, channel: u8, step: Step) {
        self.step += 1;
        let (tag, name) = (self.step, [channel]);
        let (previous, mut tags) = self.channels.get(&channel).cloned().unwrap_or_default();
        tags.push(tag);
        let length = match step {
            Step::Publish { length } => length,
            Step::Die => 1,
            Step::Delete => 0,
        };
        tags.drain(..tags.len().saturating_sub(length));
        let first = tags.first().copied().map(id);
        let (stamp, body) = (u64::from(NOW) << 32 | u64::from(tag), body(tag));
        let message = StoredMessage {
            buffer_length: 0,
            stamp,
            channel: Name {
                space: 0,
                group: b"g",
                id: &name,
            },
            buffer: Buffer {
                first,
                horizon: first.unwrap_or(id(tag + 1)),
            },
            id: id(tag),
            previous,
            expires: NOW + 10,
            follows_gap: false,
            accounting: false,
            spooled: false,
            message: Message {
                body: &body,
                ..Message::default()
            },
        };
        let (record, last) = match step {
            Step::Delete => {
                let state = ChannelState {
                    stamp,
                    channel: message.channel,
                    buffer: message.buffer,
                    last: previous,
                    ends_in_gap: false,
                    accounting: false,
                    deleted: true,
                };
                (Record::Channel(state), previous)
            }
            _ => (Record::Message(message), id(tag)),
        };
        writer.write(&record).unwrap();
        match step {
            Step::Die => self.play(writer, channel, Step::Publish { length: 40 }),
            _ => drop(self.channels.insert(channel, (last, tags))),
        }
    }

    fn play_all(&mut self, directory: &Path, steps: &[(u8, bool, Step)]) {
        let mut writers = [writer(directory), writer(directory)];
        for &(channel, which, step) in steps {
            self.play(&mut writers[usize::from(which)], channel, step);
        }
    }

    fn buffers(&self) -> BTreeMap<u8, Vec<u32>> {
        let all = self
            .channels
            .iter()
            .map(|(&name, (_, tags))| (name, tags.clone()));
        all.filter(|(_, tags)| !tags.is_empty()).collect()
    }
}

#[derive(Debug, Default, PartialEq)]
struct Contents {
    buffers: BTreeMap<u8, Vec<u32>>,
    /// For each channel, the id before which the records admit that something may be missing.
    horizons: BTreeMap<u8, MessageId>,
    store: StoreState,
}

fn contents(directory: &Path, now: u32) -> (Contents, Vec<String>) {
    let mut found = Contents::default();
    let loaded = load(directory, now, |record| {
        let (name, horizon) = match record {
            Record::Message(it) => {
                assert_eq!(it.message.body, body(it.id.tag));
                let buffer = found.buffers.entry(it.channel.id[0]).or_default();
                let is_linked = buffer.last().copied().map(id) == Some(it.previous);
                buffer.push(it.id.tag);
                (
                    it.channel,
                    if is_linked { it.buffer.horizon } else { it.id },
                )
            }
            Record::Channel(it) => (it.channel, it.buffer.horizon),
            Record::Store(it) => {
                found.store = *it;
                return Ok(());
            }
            Record::Limits(_) | Record::Key(_) => unreachable!(),
        };
        let known = found.horizons.entry(name.id[0]).or_default();
        *known = horizon.max(*known);
        Ok(())
    });
    (found, loaded.unwrap().warnings)
}

proptest! {
    #![proptest_config(contextualize_config(Config {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }))]

    #[test]
    fn compaction_changes_no_buffer_even_if_it_is_cut_off(
        rounds in prop::collection::vec((steps(), any::<u64>()), 1..4),
    ) {
        let (directory, mut model) = (TempDir::new().unwrap(), Model::default());
        let path = directory.path();
        for (steps, survivors) in rounds {
            model.play_all(path, &steps);
            prop_assert_eq!(contents(path, NOW).0.buffers, model.buffers());
            let old: Vec<_> = segments(path).into_iter().map(|it| (fs::read(&it).unwrap(), it)).collect();
            prop_assert!(compact(path, NOW).unwrap().is_empty());
            prop_assert_eq!(contents(path, NOW).0.buffers, model.buffers());
            for (index, (bytes, file)) in old.iter().enumerate() {
                if survivors >> (index % 64) & 1 == 1 {
                    fs::write(file, bytes).unwrap();
                }
            }
            prop_assert_eq!(contents(path, NOW).0.buffers, model.buffers());
        }

        // Once all has expired, only the horizon is left.
        (0..2).for_each(|_| drop(compact(path, NOW + 11).unwrap()));
        let (found, _) = contents(path, NOW);
        prop_assert!(found.horizons.is_empty());
        prop_assert!(model.channels.values().all(|&(last, _)| last < found.store.horizon));
    }

    #[test]
    fn damage_loses_only_what_it_touches_and_leaves_a_gap(
        steps in prop::collection::vec((0..4_u8, any::<bool>()), 1..150),
        blows in prop::collection::vec(any::<(prop::sample::Index, prop::sample::Index, u8)>(), 1..4),
    ) {
        let (directory, mut model) = (TempDir::new().unwrap(), Model::default());
        let path = directory.path();
        let publish = |&(channel, which)| (channel, which, Step::Publish { length: usize::MAX });
        model.play_all(path, &steps.iter().map(publish).collect::<Vec<_>>());

        let (mut files, mut touched) = (segments(path), Vec::new());
        for (file, place, kind) in blows {
            if files.is_empty() {
                break;
            }
            let file = files.remove(file.index(files.len()));
            let mut bytes = fs::read(&file).unwrap();
            let salt = u64::from_str_radix(file.file_stem().unwrap().to_str().unwrap(), 16).unwrap();
            let mut frames = Vec::new();
            scan(salt as u32, &bytes, |at, it| frames.push((at..at + it.len, it.stamp as u32))).unwrap();
            let mut start = place.index(bytes.len());
            // A cut between two records shows only in the manifest, which may be a second behind.
            start += usize::from(frames.iter().any(|(range, _)| range.start == start));
            let end = match kind {
                200.. => bytes.len(),
                _ => bytes.len().min(start + 1 + usize::from(kind)),
            };
            match kind {
                200.. => bytes.truncate(start),
                _ => bytes[start..end].iter_mut().for_each(|byte| *byte ^= 1 + kind),
            }
            frames.retain(|(range, _)| range.start < end && start < range.end);
            touched.extend(frames.into_iter().map(|(_, tag)| tag));
            fs::write(file, bytes).unwrap();
        }

        let (found, warnings) = contents(path, NOW);
        prop_assert!(!warnings.is_empty());
        for (name, mut tags) in model.buffers() {
            let horizon = *found.horizons.get(&name).unwrap_or(&found.store.horizon);
            prop_assert!(tags.iter().all(|tag| !touched.contains(tag) || id(*tag) < horizon));
            tags.retain(|tag| !touched.contains(tag));
            prop_assert_eq!(found.buffers.get(&name).cloned().unwrap_or_default(), tags);
        }

        // Compaction removes the damage, and keeps the knowledge of it.
        compact(path, NOW).unwrap();
        prop_assert_eq!(contents(path, NOW), (found, Vec::new()));
    }
}

/// Five messages of one channel, in one segment that the manifest lists.
fn one_segment(directory: &Path) -> PathBuf {
    let steps = [(0, false, Step::Publish { length: 40 }); 5];
    Model::default().play_all(directory, &steps);
    contents(directory, NOW);
    segments(directory).pop().unwrap()
}

#[test]
fn a_cut_between_two_records_or_a_lost_file_leaves_a_gap() {
    for is_removed in [false, true] {
        let directory = TempDir::new().unwrap();
        let file = one_segment(directory.path());
        let bytes = fs::read(&file).unwrap();
        let first = 16 + u32::from_le_bytes(bytes[4..8].try_into().unwrap()) as usize;
        match is_removed {
            true => fs::remove_file(file).unwrap(),
            false => fs::write(file, &bytes[..first]).unwrap(),
        }
        let (found, warnings) = contents(directory.path(), NOW);
        assert!(!warnings.is_empty());
        assert!(*found.horizons.get(&0).unwrap_or(&found.store.horizon) > id(5));
        assert_eq!(contents(directory.path(), NOW), (found, Vec::new()));
    }
}

/// A copy of a store has an old message of one channel after a newer one of another.
#[test]
fn damage_in_a_copy_of_a_store_leaves_a_gap() {
    let directory = TempDir::new().unwrap();
    let (mut writer, mut model) = (writer(directory.path()), Model::default());
    for (channel, step) in [(0, 8), (1, 9), (2, 1)] {
        model.step = step;
        model.play(&mut writer, channel, Step::Publish { length: 1 });
    }
    drop(writer);
    let file = segments(directory.path()).pop().unwrap();
    let mut bytes = fs::read(&file).unwrap();
    let lost = bytes.windows(40).position(|it| it == body(10)).unwrap();
    bytes[lost] ^= 1;
    fs::write(file, bytes).unwrap();
    let (found, _) = contents(directory.path(), NOW);
    assert!(!found.buffers.contains_key(&1));
    assert!(found.store.lost_before > (u64::from(NOW) << 32 | 10));
}

#[test]
fn a_change_that_could_not_be_written_is_written_later() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("late");
    let limits = Record::Limits(Limits {
        stamp: 1,
        group: b"g",
        values: [1; 5],
    });
    let mut writer = writer(&path);
    assert!(writer.write(&limits).is_err() && writer.catch_up().is_err());
    fs::create_dir(&path).unwrap();
    writer.catch_up().unwrap();
    let mut count = 0;
    let counter = |record: &Record<'_>| {
        count += usize::from(*record == limits);
        Ok(())
    };
    load(&path, NOW, counter).unwrap();
    assert_eq!(count, 1);
}
