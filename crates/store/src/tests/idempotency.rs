//! Idempotency keys and final messages.

use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, LabelsBuf};
use nchan_storage::{Record, decode};

use super::check::{check, check_all_is_released};
use super::mutations::unwatched;
use super::support::{NOW, Rig, key, numbered, post, tick_fully};
use crate::{Admission, Export, KeySource, Limit, Publication, Refusal, Restore, Start, Worker};

const LAST_SECOND: u32 = NOW + IdempotencyKey::LIFETIME;

fn labelled(
    worker: &Worker,
    id: &str,
    labels: &LabelsBuf,
    now: u32,
) -> Result<ChannelInfo, Refusal> {
    let body = numbered(1, 8);
    let mut publication = Publication {
        accounting: true,
        ..post(&body, 1)
    };
    publication.message.labels = labels.as_labels();
    worker.publish(key(id), &publication, now)
}

fn keyed(worker: &Worker, id: &str, number: u32, now: u32) -> Result<ChannelInfo, Refusal> {
    let mut labels = LabelsBuf::default();
    labels.set_key(IdempotencyKey::new(&number.to_le_bytes()).unwrap());
    labelled(worker, id, &labels, now)
}

fn repeat(outcome: Result<ChannelInfo, Refusal>) -> ChannelInfo {
    match outcome {
        Err(Refusal::Repeated(answer)) => answer,
        other => panic!("not a repeat: {other:?}"),
    }
}

#[test]
fn a_key_counts_for_five_minutes_in_its_own_channel() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let first = keyed(&worker, "a", 1, NOW).unwrap();
    keyed(&worker, "a", 2, NOW + 1).unwrap();
    keyed(&worker, "b", 1, NOW).unwrap();
    tick_fully(&worker, LAST_SECOND);
    assert_eq!(repeat(keyed(&worker, "a", 1, LAST_SECOND)), first);
    let second = keyed(&worker, "a", 1, LAST_SECOND + 1).unwrap();
    check(&worker);
    tick_fully(&worker, LAST_SECOND + 2);
    assert_eq!(rig.store.keys(), 1);
    assert_eq!(repeat(keyed(&worker, "a", 1, LAST_SECOND + 2)), second);
    check_all_is_released(&worker, LAST_SECOND + 2);
}

#[test]
fn a_delete_voids_keys_at_once() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    (0..1000).for_each(|number| _ = keyed(&worker, "a", number, NOW).unwrap());
    worker.delete(key("a"), NOW);
    let anew = keyed(&worker, "a", 999, NOW).unwrap();
    check(&worker);
    tick_fully(&worker, NOW + 1);
    assert_eq!(rig.store.keys(), 1);
    assert_eq!(repeat(keyed(&worker, "a", 999, NOW + 1)), anew);
    check_all_is_released(&worker, NOW + 1);
}

#[test]
fn each_channel_gets_half_of_the_room_that_is_left() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let fill = |id| {
        (0..)
            .take_while(|&it| keyed(&worker, id, it, NOW).is_ok())
            .count()
    };
    assert_eq!(["a", "b", "c"].map(fill), [4681, 2341, 1170]);
    assert!(matches!(
        keyed(&worker, "a", 4681, NOW),
        Err(Refusal::TooManyKeys)
    ));
    repeat(keyed(&worker, "a", 0, NOW));
    check_all_is_released(&worker, NOW);
}

#[test]
fn a_full_zone_refuses_publishers_keys_well_before_accepted_ones() {
    let rig = Rig::new(16 << 20);
    let worker = rig.worker();
    let body = numbered(1, 7000);
    while worker
        .publish(key("a"), &post(&body, u32::MAX), NOW)
        .is_ok()
    {}
    let remember = |number: &u128| {
        let seen = (IdempotencyKey(number.to_be_bytes()), ChannelInfo::default());
        (worker.remember_key(key("b"), seen, LAST_SECOND, KeySource::Accepted, NOW)).is_ok()
    };
    let mut numbers = 0..;
    while worker.check_room_for_key(NOW).is_ok() {
        assert!(remember(&numbers.next().unwrap()));
    }
    assert!(numbers.take_while(remember).count() > 500);
    assert!(rig.store.free_bytes() >= rig.store.reserve() / 2);
    check(&worker);
}

#[test]
fn keys_count_against_their_groups_memory() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    worker
        .set_lasting_limits(b"g", &[(Limit::Memory, 1000)], false)
        .unwrap();
    let refusal = (0..100).find_map(|it| keyed(&worker, "a", it, NOW).err());
    assert!(matches!(refusal, Some(Refusal::Group(Limit::Memory))));
    tick_fully(&worker, LAST_SECOND + 1);
    keyed(&worker, "a", 0, LAST_SECOND + 1).unwrap();
    check(&worker);
}

#[test]
fn an_export_in_slices_has_every_key_that_counts() {
    let (from, to) = (Rig::new(4 << 20), Rig::with_secret(4 << 20, 7));
    let (worker, other) = (from.worker(), to.worker());
    (9000..9010).for_each(|number| _ = keyed(&worker, "a", number, NOW).unwrap());
    keyed(&worker, "a", 0, NOW).unwrap();
    worker.delete(key("a"), NOW);
    let answers = Vec::from_iter((0..5000).map(|it| keyed(&worker, "a", it, NOW).unwrap()));
    let (mut export, mut restore) = (Export::default(), Restore::default());
    let mut copy = |record: &Record<'_>| {
        let mut frame = Vec::new();
        record.encode(0, &mut frame);
        let record = decode(0, &frame).unwrap().record.unwrap();
        other.apply(&mut restore, &record, NOW).unwrap();
    };
    while worker.export(&mut export, NOW, &mut copy) {}
    assert_eq!(to.store.keys(), 5000);
    for (number, answer) in (0..).zip(answers) {
        assert_eq!(repeat(keyed(&other, "a", number, LAST_SECOND)), answer);
    }
    check_all_is_released(&other, LAST_SECOND);
}

#[test]
fn a_channel_has_ended_until_its_last_subscriber_has_the_final_message() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    let mut labels = LabelsBuf::default();
    labels.set(Label::Final, b"");
    let joined = worker.join(key("a"), Start::Nth(1), &Admission::default(), 0, NOW);
    let watch = joined.unwrap().watch;
    labelled(&worker, "a", &labels, NOW).unwrap();
    let expired = NOW + 4000;
    assert!(matches!(
        keyed(&worker, "a", 1, expired),
        Err(Refusal::Ended)
    ));
    assert!(worker.advance(watch, 0, 0, expired).has_ended);
    assert!(!worker.advance(watch, 1, 1, expired).has_ended);
    keyed(&worker, "a", 1, expired).unwrap();
}

#[test]
fn a_first_key_survives_a_death_at_each_step() {
    unwatched(
        |_, _| (),
        |worker, ()| _ = keyed(worker, "a", 1, NOW).unwrap(),
    )
    .survives_death_at_each_step();
}

#[test]
fn freeing_keys_survives_a_death_at_each_step() {
    let mut scenario = unwatched(
        |_, worker| (0..3).for_each(|it| _ = keyed(worker, "a", it, NOW).unwrap()),
        |worker, ()| tick_fully(worker, LAST_SECOND + 1),
    );
    (scenario.now, scenario.is_atomic) = (LAST_SECOND + 1, false);
    scenario.survives_death_at_each_step();
}
