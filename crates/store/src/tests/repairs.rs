//! Repair after a death, cut short by SIGKILL in turn.

use super::mutations::{PAGES, leaving, unwatched};
use super::support::{NOW, key, numbered, post};
use crate::{Admission, Start};

#[test]
fn a_repair_that_begins_with_the_shard() {
    leaving().survives_death_during(|worker| {
        // A commit of its own must not pass for the one that the dead worker never made.
        worker.lock(0).commit();
        worker.group(b"g");
    });
}

#[test]
fn a_repair_that_begins_with_the_ledger() {
    leaving().survives_death_during(|worker| {
        worker.group(b"g");
        worker.info(key("a"), NOW);
    });
}

#[test]
fn a_repair_that_gives_pages_back() {
    unwatched(
        |_, worker| _ = worker.join(key("a"), Start::Nth(0), &Admission::default(), 1, NOW),
        |worker, ()| {
            worker
                .publish(key("a"), &post(&numbered(1, PAGES), 1), NOW)
                .unwrap();
        },
    )
    .survives_death_during(|worker| _ = worker.info(key("a"), NOW));
}
