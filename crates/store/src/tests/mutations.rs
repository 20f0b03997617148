//! Each kind of change, cut short by SIGKILL at each of its steps.

use nchan_protocol::MessageId;

use super::crash::{Scenario, WATCHED};
use super::support::{NOW, Rig, key, numbered, post, tick_fully};
use crate::{
    Admission, Claim, Joined, Key, Lease, Limit, Publication, Refusal, Scan, Start, WatchId, Worker,
};

const SMALL: usize = 40;
pub const PAGES: usize = 40_000;
/// More than the smallest zone keeps in memory.
const SPOOLED: usize = 70_000;

const COUNTED: Admission = Admission {
    existing_only: false,
    max_subscribers: 0,
    accounting: true,
    max_backlog: 1 << 20,
};
const FED: Key<'_> = Key {
    space: 1,
    group: b"g",
    id: b"fed",
};

pub fn unwatched<T>(prepare: fn(&Rig, &Worker) -> T, mutate: fn(&Worker, T)) -> Scenario<T> {
    Scenario {
        survivor: None,
        prepare,
        mutate,
        now: NOW,
        is_atomic: true,
    }
}

fn watched<T>(prepare: fn(&Rig, &Worker) -> T, mutate: fn(&Worker, T)) -> Scenario<T> {
    Scenario {
        survivor: Some(COUNTED),
        ..unwatched(prepare, mutate)
    }
}

fn try_publish(worker: &Worker, id: &str, len: usize, keep: u32) -> Result<(), Refusal> {
    let body = numbered(0x0102_0304_0506_0708, len);
    let publication = Publication {
        accounting: true,
        ..post(&body, keep)
    };
    worker.publish(key(id), &publication, NOW).map(drop)
}

fn publish(worker: &Worker, id: &str, len: usize, keep: u32) {
    try_publish(worker, id, len, keep).unwrap();
}

/// Buffers messages of every kind.
fn fill(worker: &Worker, id: &str) {
    for len in [SMALL, PAGES, SPOOLED, SMALL] {
        publish(worker, id, len, 10);
    }
}

fn join(worker: &Worker, id: &str) -> Joined {
    worker
        .join(key(id), Start::Nth(1), &COUNTED, 1, NOW)
        .unwrap()
}

fn lease(worker: &Worker) -> Lease {
    match worker.lease(FED, NOW).unwrap() {
        Claim::Granted(lease) => lease,
        taken => panic!("{taken:?}"),
    }
}

/// A watch that alone holds messages of every kind.
fn hold(_: &Rig, worker: &Worker) -> WatchId {
    let watch = join(worker, "a").watch;
    fill(worker, "a");
    publish(worker, "a", SMALL, 1);
    watch
}

#[test]
fn several_publishes_under_one_lock() {
    // Only the last is new, so the channel has two states to be found in.
    watched(
        |_, worker| publish(worker, WATCHED, SMALL, 1),
        |worker, ()| {
            let (key, body) = (key(WATCHED), numbered(1, SMALL));
            let publications = [0, 1].map(|tag| Publication {
                id: Some(MessageId { time: NOW, tag }),
                ..post(&body, 1)
            });
            worker.try_publish((key, worker.store.hash(key)), publications, NOW, drop);
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn a_first_publish() {
    unwatched(
        |_, _| (),
        |worker, ()| {
            worker
                .publish(key("a"), &post(&numbered(1, SMALL), 1), NOW)
                .unwrap();
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_of_several_pages_that_creates_a_group() {
    unwatched(|_, _| (), |worker, ()| publish(worker, "a", PAGES, 1)).survives_death_at_each_step();
}

#[test]
fn a_spooled_publish_that_replaces_another() {
    unwatched(
        |_, worker| publish(worker, "a", SPOOLED, 1),
        |worker, ()| publish(worker, "a", SPOOLED + 1, 1),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_into_a_block_that_was_freed() {
    unwatched(
        |_, worker| {
            // Three fill a page, so it leaves and rejoins the pages with room.
            (0..4).for_each(|_| publish(worker, "a", 5000, 2));
        },
        |worker, ()| publish(worker, "a", 5001, 2),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_into_one_of_several_blocks_that_were_freed() {
    unwatched(
        |_, worker| {
            [5, 5, 5, 1]
                .into_iter()
                .for_each(|keep| publish(worker, "a", SMALL, keep))
        },
        |worker, ()| publish(worker, "a", SMALL, 2),
    )
    .survives_death_at_each_step();
}

/// Without accounting, a publish frees the message that it pushes out in the same transaction.
fn displace(worker: &Worker, id: &str, len: usize, keep: u32) {
    let body = numbered(9, len);
    worker.publish(key(id), &post(&body, keep), NOW).unwrap();
}

#[test]
fn a_publish_in_place_of_the_only_message_and_its_pages() {
    unwatched(
        |_, worker| publish(worker, "a", PAGES, 1),
        |worker, ()| displace(worker, "a", SMALL, 1),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_in_place_of_a_delivered_message_in_a_full_page() {
    unwatched(
        |_, worker| {
            let watch = join(worker, "a").watch;
            (0..3).for_each(|_| publish(worker, "a", 5000, 3));
            worker.advance(watch, 1, 3, NOW);
        },
        |worker, ()| displace(worker, "a", 5001, 3),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_that_pushes_out_a_message_not_yet_delivered() {
    watched(
        |_, worker| publish(worker, WATCHED, SMALL, 1),
        |worker, ()| displace(worker, WATCHED, SMALL + 1, 1),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_without_a_buffer_to_several_watchers() {
    watched(
        |_, worker| join(worker, WATCHED),
        |worker, _| publish(worker, WATCHED, SMALL, 0),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_that_shortens_the_buffer() {
    unwatched(
        |_, worker| fill(worker, "a"),
        |worker, ()| publish(worker, "a", SMALL, 1),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_spooled_publish_that_the_group_refuses() {
    unwatched(
        |_, worker| {
            publish(worker, "a", SMALL, 1);
            worker.limit_group(b"g", &[(Limit::Channels, 1)]).unwrap();
        },
        |worker, ()| {
            let refusal = try_publish(worker, "b", SPOOLED, 1);
            assert!(matches!(refusal, Err(Refusal::Group(Limit::Channels))));
            worker.limit_group(b"g", &[(Limit::Channels, 0)]).unwrap();
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn a_publish_that_evicts_from_under_a_blocked_subscriber() {
    unwatched(
        |_, worker| {
            let watch = join(worker, "a").watch;
            worker.advance(watch, 0, u64::MAX, NOW);
            while worker.store.free_bytes() > PAGES as u64 {
                publish(worker, "a", PAGES, 0);
            }
            watch
        },
        |worker, watch| {
            publish(worker, "a", PAGES, 0);
            assert!(worker.advance(watch, 0, u64::MAX, NOW).first_seq > 1);
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn expiry_on_looking() {
    let scenario = watched(
        |_, worker| fill(worker, WATCHED),
        |worker, ()| {
            assert_eq!(worker.info(key(WATCHED), NOW + 3601).unwrap().messages, 0);
        },
    );
    Scenario {
        now: NOW + 3601,
        ..scenario
    }
    .survives_death_at_each_step();
}

#[test]
fn a_tick_that_expires_messages_and_removes_channels_and_their_group() {
    let scenario = unwatched(
        |_, worker| {
            fill(worker, "a");
            worker
                .publish(key("idle"), &post(b"x", 0), NOW + 3595)
                .unwrap();
            tick_fully(worker, NOW + 3600);
        },
        |worker, ()| {
            tick_fully(worker, NOW + 3601);
            assert_eq!(worker.store.totals().channels, 0);
        },
    );
    Scenario {
        now: NOW + 3601,
        is_atomic: false,
        ..scenario
    }
    .survives_death_at_each_step();
}

#[test]
fn a_trim() {
    unwatched(
        |_, worker| fill(worker, "a"),
        |worker, ()| {
            worker.trim(key("a"), 1, NOW);
            assert_eq!(worker.store.totals().messages, 1);
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn a_delete() {
    unwatched(
        |_, worker| fill(worker, "a"),
        |worker, ()| assert!(worker.delete(key("a"), NOW).is_some()),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_delete_with_subscribers() {
    watched(
        |_, worker| fill(worker, WATCHED),
        |worker, ()| assert!(worker.delete(key(WATCHED), NOW).is_some()),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_join_that_creates_a_channel() {
    unwatched(|_, _| (), |worker, ()| _ = join(worker, "a")).survives_death_at_each_step();
}

#[test]
fn a_join_beside_another_worker() {
    watched(
        |_, worker| fill(worker, WATCHED),
        |worker, ()| _ = join(worker, WATCHED),
    )
    .survives_death_at_each_step();
}

pub fn leaving() -> Scenario<Joined> {
    watched(
        |_, worker| {
            join(worker, WATCHED);
            join(worker, WATCHED)
        },
        |worker, joined| worker.leave(joined.watch, joined.cursor),
    )
}

#[test]
fn a_leave() {
    leaving().survives_death_at_each_step();
}

#[test]
fn the_last_leave() {
    unwatched(hold, |worker, watch| worker.unwatch(watch, NOW)).survives_death_at_each_step();
}

#[test]
fn an_advance() {
    unwatched(hold, |worker, watch| {
        assert_eq!(worker.advance(watch, 5, 5, NOW).held_bytes, 0)
    })
    .survives_death_at_each_step();
}

#[test]
fn taking_marks() {
    watched(
        |_, worker| {
            for id in ["a", WATCHED, "b"] {
                join(worker, id);
                publish(worker, id, SMALL, 1);
            }
        },
        |worker, ()| _ = worker.take_marks(|_, _| ()),
    )
    .survives_death_at_each_step();
}

#[test]
fn taking_a_lease() {
    unwatched(|_, _| (), |worker, ()| drop(lease(worker))).survives_death_at_each_step();
}

#[test]
fn reporting_on_a_lease() {
    unwatched(
        |_, worker| lease(worker),
        |worker, lease| worker.report(&lease, Some(MessageId { time: NOW, tag: 3 })),
    )
    .survives_death_at_each_step();
}

#[test]
fn releasing_a_lease() {
    unwatched(
        |_, worker| {
            worker.join(FED, Start::Nth(0), &COUNTED, 1, NOW).unwrap();
            lease(worker)
        },
        |worker, lease| worker.release(lease, NOW),
    )
    .survives_death_at_each_step();
}

#[test]
fn limiting_a_group() {
    unwatched(
        |_, _| (),
        |worker, ()| {
            worker
                .limit_group(b"g", &[(Limit::Messages, 50), (Limit::Channels, 60)])
                .unwrap()
        },
    )
    .survives_death_at_each_step();
}

#[test]
fn lifting_the_last_limit_of_a_group() {
    unwatched(
        |_, worker| worker.limit_group(b"g", &[(Limit::Messages, 50)]).unwrap(),
        |worker, ()| worker.limit_group(b"g", &[(Limit::Messages, 0)]).unwrap(),
    )
    .survives_death_at_each_step();
}

#[test]
fn deleting_a_group() {
    let scenario = watched(
        |_, worker| {
            ["a", WATCHED]
                .into_iter()
                .for_each(|id| publish(worker, id, SMALL, 1))
        },
        |worker, ()| {
            let mut scan = Some(Scan::default());
            while let Some(from) = scan {
                scan = worker.delete_group(b"g", from, NOW);
            }
        },
    );
    Scenario {
        is_atomic: false,
        ..scenario
    }
    .survives_death_at_each_step();
}

#[test]
fn burying_a_worker() {
    let scenario = watched(
        |rig, worker| {
            tick_fully(worker, NOW);
            let dead = rig.worker();
            hold(rig, &dead);
            join(&dead, WATCHED);
            drop(lease(&dead));
        },
        |worker, ()| tick_fully(worker, NOW),
    );
    Scenario {
        is_atomic: false,
        ..scenario
    }
    .survives_death_at_each_step();
}

#[test]
fn a_recorded_gap() {
    watched(
        |_, worker| fill(worker, WATCHED),
        |worker, ()| worker.record_gap(key(WATCHED), NOW),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_location_s_limits_that_push_out_another_group_s() {
    const LIMITS: &[(Limit, u64)] = &[(Limit::Channels, 3)];
    unwatched(
        |_, worker| {
            for name in [b"1", b"2", b"3", b"4"] {
                worker.limit_group_while_used(name, LIMITS, NOW).unwrap();
            }
        },
        |worker, ()| worker.limit_group_while_used(b"g", LIMITS, NOW).unwrap(),
    )
    .survives_death_at_each_step();
}

#[test]
fn a_tick_that_forgets_a_group_without_channels() {
    let scenario = unwatched(
        |_, worker| {
            let limits = [(Limit::Channels, 3)];
            worker.limit_group_while_used(b"g", &limits, NOW).unwrap();
        },
        |worker, ()| worker.expire_new_groups(NOW + 9),
    );
    scenario.survives_death_at_each_step();
}

#[test]
fn a_last_leave_that_removes_its_channel_at_once() {
    let scenario = unwatched(
        |_, worker| join(worker, &"a".repeat(5000)).watch,
        |worker, watch| {
            worker.unwatch(watch, NOW);
            assert_eq!(worker.store.totals().channels, 0);
        },
    );
    scenario.survives_death_at_each_step();
}
