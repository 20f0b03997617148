//! What a subscriber who resumes is told of the messages that it missed.

use nchan_protocol::{MessageId, Position};

use super::support::{NOW, Rig, key, post, tick_fully};
use crate::{Admission, Claim, End, Key, Lease, Numbering, Publication, Start, Worker, space};

const fn fed(numbering: Numbering, id: &'static [u8]) -> Key<'static> {
    Key {
        space: space(7, numbering),
        group: b"",
        id,
    }
}

const FED: Key<'static> = fed(Numbering::Shared, b"fed");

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
    resume(worker, key, Start::resuming(&from.into(), 0), now).0
}

/// Whether there is a gap, and how many messages follow.
fn resume(worker: &Worker, key: Key<'_>, start: Start, now: u32) -> (bool, u64) {
    let joined = worker.join(key, start, &Admission::default(), 0, now);
    let joined = joined.unwrap();
    worker.unwatch(joined.watch, now);
    (joined.has_gap, joined.tail.last_seq - joined.cursor.seq)
}

fn after(id: MessageId) -> Start {
    Start::resuming(&id.into(), 0)
}

/// A lease whose feed has caught up as far as `position`.
fn feed(worker: &Worker, key: Key<'_>, position: MessageId) -> Lease {
    let Ok(Claim::Granted(lease)) = worker.lease(key, NOW) else {
        panic!("nobody has the lease");
    };
    if Numbering::Shared.applies_to(key.space) {
        worker.set_clock(&lease, NOW, NOW);
    }
    worker.report(&lease, Some(position));
    lease
}

fn append(worker: &Worker, key: Key<'_>, id: Option<MessageId>, buffer: u32) -> MessageId {
    let publication = Publication {
        id,
        ..post(b"x", buffer)
    };
    worker.publish(key, &publication, NOW).unwrap().last_id
}

/// The resume point of a subscriber who comes now, and wants only what is published from now on.
fn newcomer(worker: &Worker, key: Key<'_>) -> Position {
    let joined = worker.join(key, Start::Nth(0), &Admission::default(), 0, NOW);
    let joined = joined.unwrap();
    let point = worker.resume_point(joined.watch, joined.cursor, NOW);
    worker.unwatch(joined.watch, NOW);
    point
}

/// The start in the second channel of a subscriber who has had only `latest`, of the first.
fn beside(latest: MessageId) -> Start {
    let mut position = Position::start(2);
    position.advance(0, latest);
    Start::resuming(&position, 1)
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
    let _lease = feed(&worker, FED, id(NOW - 9, 1));
    let gaps = [0, 1].map(|tag| has_gap(&worker, FED, id(NOW - 9, tag), NOW));
    assert_eq!(gaps, [true, false]);
}

#[test]
fn a_resume_across_a_recorded_gap_is_told_and_gets_both_sides() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let _lease = feed(&worker, FED, MessageId::default());
    let ids = [id(NOW, 0), id(NOW, 1), id(NOW, 5), id(NOW, 6)];
    for (index, id) in ids.into_iter().enumerate() {
        if index == 2 {
            worker.record_gap(FED, NOW);
            assert!(has_gap(&worker, FED, ids[1], NOW));
        }
        append(&worker, FED, Some(id), 9);
    }
    let resumes = ids.map(|id| resume(&worker, FED, after(id), NOW));
    assert_eq!(resumes, [(true, 3), (true, 2), (false, 1), (false, 0)]);
    let replays = [2, 3].map(|nth| resume(&worker, FED, Start::Nth(nth), NOW));
    assert_eq!(replays, [(true, 3), (false, 2)]);

    for length in (0..4).rev() {
        worker.trim(FED, length, NOW);
        let gaps = ids.map(|id| has_gap(&worker, FED, id, NOW));
        assert_eq!(gaps, [true, true, length == 0, false], "with {length}");
    }
}

#[test]
fn a_recorded_gap_ends_the_subscribers_with_a_point_that_tells_of_it() {
    for (stored, deletes) in [(0, false), (1, false), (0, true), (1, true)] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        let _lease = feed(&worker, FED, MessageId::default());
        (0..stored).for_each(|tag| _ = append(&worker, FED, Some(id(NOW, tag)), 9));
        let earlier = newcomer(&worker, FED);
        let joined = worker.join(FED, Start::Nth(0), &Admission::default(), 0, NOW);
        let joined = joined.unwrap();
        worker.record_gap(FED, NOW);

        let mut ends = Vec::new();
        worker.take_marks(|_, tail| ends.push((joined.cursor.ends_before(tail.epoch), tail.end)));
        assert_eq!(ends, [(true, End::Lost)]);
        assert_eq!(worker.info(FED, NOW).unwrap().subscribers, 0);
        let later = worker.resume_point(joined.watch, joined.cursor, NOW);
        worker.unwatch(joined.watch, NOW);
        if deletes {
            worker.delete(FED, NOW);
        }
        assert!(has_gap(&worker, FED, earlier, NOW) && has_gap(&worker, FED, later, NOW));
    }
}

#[test]
fn an_immediate_resume_on_an_empty_channel_has_no_gap() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let (ordered, own) = (
        fed(Numbering::Ordered, b"a"),
        fed(Numbering::PerServer, b"a"),
    );
    let _leases = [FED, own].map(|key| feed(&worker, key, MessageId::default()));
    let lease = feed(&worker, ordered, MessageId::default());
    worker.reset(ordered, NOW);
    worker.report(&lease, Some(id(NOW - 3, 900)));
    worker.reset(own, NOW);
    publish(&worker, "deleted", 5, NOW);
    worker.delete(key("deleted"), NOW);
    for key in [key("new"), key("deleted"), FED, ordered, own] {
        assert!(
            !has_gap(&worker, key, newcomer(&worker, key), NOW),
            "{key:?}"
        );
    }
}

#[test]
fn a_wait_is_dated_by_the_backend_s_clock() {
    for second in [NOW - 60, NOW + 60] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        let Ok(Claim::Granted(lease)) = worker.lease(FED, NOW) else {
            panic!("nobody has the lease");
        };
        worker.set_clock(&lease, second, NOW);
        worker.report(&lease, Some(MessageId::default()));
        let waiting = newcomer(&worker, FED);
        assert!(!has_gap(&worker, FED, waiting.clone(), NOW));
        assert!(has_gap(
            &worker,
            FED,
            Position::waiting_since(second - 5),
            NOW
        ));
        append(&worker, FED, Some(id(second, 0)), 1);
        append(&worker, FED, Some(id(second, 1)), 1);
        assert!(has_gap(&worker, FED, waiting, NOW));
    }
}

#[test]
fn a_server_that_numbers_for_itself_knows_no_other_server_s_ids() {
    const OWN: Key<'_> = fed(Numbering::PerServer, b"a");
    let rigs = [1, 2].map(|secret| Rig::with_secret(1 << 20, secret));
    let servers = rigs.each_ref().map(Rig::worker);
    let ids = (servers.each_ref()).map(|it| [(); 3].map(|()| append(it, OWN, None, 9)));
    for (server, own, other) in [(&servers[0], ids[0], ids[1]), (&servers[1], ids[1], ids[0])] {
        assert_eq!(resume(server, OWN, after(own[0]), NOW), (false, 2));
        assert_eq!(resume(server, OWN, after(other[0]), NOW), (true, 3));
    }
}

#[test]
fn sparse_ids_are_known_exactly() {
    const SPARSE: Key<'_> = fed(Numbering::Ordered, b"a");
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let at = |tag| id(NOW + 3, tag);
    let _lease = feed(&worker, SPARSE, at(100));
    let gaps = |tags: [u32; 4]| tags.map(|tag| has_gap(&worker, SPARSE, at(tag), NOW));
    assert!(has_gap(
        &worker,
        SPARSE,
        Position::waiting_since(NOW + 9),
        NOW
    ));
    let beside = |tag| resume(&worker, SPARSE, beside(at(tag)), NOW);
    append(&worker, SPARSE, Some(at(201)), 1);
    assert_eq!(gaps([100, 201, 199, 99]), [false, false, true, true]);
    // Another channel's id shows whether the subscriber was there when this one began.
    assert_eq!([51, 151].map(beside), [(true, 1), (false, 1)]);

    append(&worker, SPARSE, Some(at(301)), 1);
    assert_eq!(gaps([201, 301, 100, 303]), [false, false, true, true]);
    // It does not show whether it came before or after a message of this one.
    assert_eq!([151, 251].map(beside), [(true, 1), (true, 1)]);
}

#[test]
fn another_channel_s_id_does_not_show_that_a_gap_was_passed() {
    const SPARSE: Key<'_> = fed(Numbering::Ordered, b"a");
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let at = |tag| id(NOW + 3, tag);
    let is_told = || resume(&worker, SPARSE, beside(at(105)), NOW).0;
    let lease = feed(&worker, SPARSE, at(100));
    assert!(!is_told());
    worker.record_gap(SPARSE, NOW);
    worker.report(&lease, Some(at(102)));
    assert!(is_told());
    worker.reset(SPARSE, NOW);
    worker.report(&lease, Some(at(104)));
    assert!(!is_told());
}
