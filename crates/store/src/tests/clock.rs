//! Workers that disagree about the time, and a time of day that jumps.

use nchan_protocol::MessageId;

use super::check::{check, check_all_is_released};
use super::support::{NOW, Rig, key, post, tick_fully};
use crate::Worker;

const JUMPS: [u32; 6] = [1, 7, 200, 256, 300, 40_000_000];

fn publish(worker: &Worker, id: &str, seconds: u32, now: u32) -> MessageId {
    let mut publication = post(b"x", 10);
    publication.retention.seconds = seconds;
    worker.publish(key(id), &publication, now).unwrap().last_id
}

/// Ticks through each second, and returns the first in which no channel is left.
fn emptied(worker: &Worker, from: u32) -> Option<u32> {
    (from..from + 1000).find(|&now| {
        tick_fully(worker, now);
        worker.store.totals().channels == 0
    })
}

#[test]
fn ids_of_different_channels_never_go_back_a_second() {
    let rig = Rig::new(1 << 20);
    let worker = rig.worker();
    assert_eq!(publish(&worker, "a", 60, NOW + 1).time, NOW + 1);
    assert_eq!(publish(&worker, "b", 60, NOW).time, NOW + 1);
}

#[test]
fn a_message_goes_in_the_second_after_its_last_however_far_off() {
    for seconds in [6, 254, 255, 256, 257, 700] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        publish(&worker, "a", seconds, NOW);
        assert_eq!(emptied(&worker, NOW), Some(NOW + seconds + 1));
    }
}

#[test]
fn no_id_repeats_when_a_channel_comes_back_after_the_clock_was_set_back() {
    for jump in JUMPS {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        tick_fully(&worker, NOW - jump);
        let mut last = publish(&worker, "a", 60, NOW);
        for now in [NOW - jump, NOW - jump + 300] {
            worker.delete(key("a"), now);
            (now..now + 300).for_each(|now| tick_fully(&worker, now));
            let id = publish(&worker, "a", 60, now + 300);
            assert!(id > last, "{id} after {last}");
            last = id;
        }
    }
}

#[test]
fn messages_go_on_expiring_after_the_clock_was_set_back() {
    for jump in JUMPS {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        tick_fully(&worker, NOW);
        publish(&worker, "a", 10, NOW - jump);
        check(&worker);
        assert_eq!(
            emptied(&worker, NOW - jump),
            Some(NOW - jump + 11),
            "set back by {jump}"
        );
    }
}

#[test]
fn a_jump_forwards_expires_what_is_due_and_no_more() {
    for jump in JUMPS {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        tick_fully(&worker, NOW);
        publish(&worker, "due", jump - 1, NOW);
        publish(&worker, "kept", jump, NOW);
        tick_fully(&worker, NOW + jump);
        assert_eq!(rig.store.totals().messages, 1, "set forward by {jump}");
        check_all_is_released(&worker, NOW + jump);
    }
}
