//! What a subscriber who resumes is told of the messages that it missed.

use nchan_protocol::{MessageId, Position};

use super::support::{NOW, Rig, key, post, tick_fully};
use crate::{Admission, Claim, Key, Publication, Start, Worker};

const FED: Key<'static> = Key {
    space: 7,
    group: b"",
    id: b"fed",
};

fn id(time: u32, tag: u32) -> MessageId {
    MessageId { time, tag }
}

fn publish(worker: &Worker, name: &str, buffer: u32, now: u32) -> MessageId {
    let mut publication = post(b"x", buffer);
    publication.retention.seconds = 10;
    let info = worker.publish(key(name), &publication, now);
    info.unwrap().last_id
}

fn has_gap(worker: &Worker, key: Key<'_>, from: impl Into<Position>, now: u32) -> bool {
    let start = Start::From(from.into().resumes_at(0));
    let joined = worker.join(key, start, &Admission::default(), 0, now);
    let joined = joined.unwrap();
    worker.unwatch(joined.watch, now);
    joined.has_gap
}

fn resume_point(worker: &Worker, name: &str, first_message: i32, now: u32) -> Position {
    let start = Start::Nth(first_message);
    let joined = worker.join(key(name), start, &Admission::default(), 0, now);
    let joined = joined.unwrap();
    let point = worker.resume_point(joined.watch, joined.cursor, now);
    worker.unwatch(joined.watch, now);
    point
}

#[test]
fn there_is_a_gap_exactly_if_the_next_message_was_trimmed() {
    for (buffer, per_second) in [(0, 1), (1, 1), (3, 1), (0, 4), (1, 4), (3, 4)] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        let mut ids = Vec::new();
        for count in 0..9 {
            let now = NOW + count / per_second;
            ids.push(publish(&worker, "a", buffer, now));
            for (later, &id) in (0..).zip(ids.iter().rev()) {
                assert_eq!(has_gap(&worker, key("a"), id, now), later > buffer);
            }
        }
    }
}

#[test]
fn expiry_and_deletion_are_remembered_after_the_record_is_gone() {
    for deletes in [false, true] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        let [first, last] = [NOW, NOW + 1].map(|now| publish(&worker, "a", 5, now));
        if deletes {
            worker.delete(key("a"), NOW + 1);
        }
        for now in [NOW + 12, NOW + 100] {
            tick_fully(&worker, now);
            assert!(has_gap(&worker, key("a"), first, now));
            assert!(!has_gap(&worker, key("a"), last, now));
        }
    }
}

#[test]
fn an_id_from_another_store_cannot_be_trusted() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    for foreign in [id(NOW - 1, 0), id(NOW, 3), id(NOW + 9, 0)] {
        assert!(has_gap(&worker, key("empty"), foreign, NOW));
        publish(&worker, "a", 5, NOW);
        assert!(has_gap(&worker, key("a"), foreign, NOW));
    }
}

#[test]
fn a_channel_that_never_spoke_has_no_gap_in_a_multiplexed_id() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    publish(&worker, "busy", 5, NOW);
    let quiet = Position::before(id(NOW, 0));
    assert!(!has_gap(&worker, key("quiet"), quiet, NOW + 3));
}

#[test]
fn a_resume_point_shows_a_gap_once_there_is_one() {
    for (stored, first_message) in [(0, 0), (0, 1), (1, 0), (2, 0), (5, 0), (2, 1), (5, 1)] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        (0..stored).for_each(|_| _ = publish(&worker, "a", 2, NOW));
        let point = resume_point(&worker, "a", first_message, NOW);
        let owed = if first_message == 1 { stored.min(2) } else { 0 };
        for owed in owed..5 {
            let found = has_gap(&worker, key("a"), point.clone(), NOW + 1);
            assert_eq!(found, owed > 2, "{stored} {first_message} {owed}");
            publish(&worker, "a", 2, NOW + 1);
        }
    }
}

#[test]
fn a_reset_leaves_a_gap_even_within_its_second() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let before = publish(&worker, "a", 5, NOW);
    worker.reset(key("a"), NOW);
    assert!(has_gap(&worker, key("a"), before, NOW));
    let after = publish(&worker, "a", 5, NOW);
    assert!(has_gap(&worker, key("a"), before, NOW));
    assert!(!has_gap(&worker, key("a"), after, NOW));
}

#[test]
fn a_backend_s_buffer_vouches_only_for_what_it_holds() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    for id in [id(NOW - 9, 2), id(NOW - 5, 0)] {
        let publication = Publication {
            id: Some(id),
            ..post(b"x", 5)
        };
        worker.publish(FED, &publication, NOW).unwrap();
    }
    let gaps = [0, 1, 2].map(|tag| has_gap(&worker, FED, id(NOW - 9, tag), NOW));
    assert_eq!(gaps, [true, false, false]);
}

#[test]
fn a_backend_with_an_empty_buffer_still_knows_its_last_id() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let Ok(Claim::Granted(lease)) = worker.lease(FED, NOW) else {
        panic!("nobody has the lease");
    };
    worker.report(&lease, Some(id(NOW - 9, 1)));
    let gaps = [0, 1].map(|tag| has_gap(&worker, FED, id(NOW - 9, tag), NOW));
    assert_eq!(gaps, [true, false]);
}
