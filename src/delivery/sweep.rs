//! Gives a turn to each subscriber that is behind, in slices between which nginx serves others.
//! What is published meanwhile joins the same write, so batches grow with the load.

use std::cell::Cell;

use nchan_hub::{Batch, Hub};

use super::{Notice, with_hub};
use crate::backend;
use crate::nginx::event::{Posted, Slice};
use crate::nginx::{Local, now, ring};

static SWEEP: Local<Posted> = Local::new(Posted::new(sweep));
static IS_SWEEPING: Local<Cell<bool>> = Local::new(Cell::new(false));
static HAS_NEWS: Local<Cell<bool>> = Local::new(Cell::new(false));
static BATCH: Local<Cell<Option<Box<Batch>>>> = Local::new(Cell::new(None));

/// The store has marked a channel for this worker.
pub(super) fn alert() {
    HAS_NEWS.set(true);
    schedule();
}

/// Call it when the hub may have got work.
pub(super) fn schedule() {
    if !IS_SWEEPING.get() {
        SWEEP.post();
    }
}

/// Takes in what has been published, ahead of the sweep.
pub fn refresh() {
    with_hub(Hub::refresh);
    schedule();
}

fn sweep() {
    IS_SWEEPING.set(true);
    if HAS_NEWS.take() {
        with_hub(Hub::refresh);
    }
    let (slice, now) = (Slice::start(), now());
    while let Some(due) = with_hub(|hub| hub.next_due(now).map(|owner| owner.subscriber.clone())) {
        if let Some(subscriber) = due {
            subscriber.notify(Notice::Turn);
        }
        if slice.is_over() {
            break;
        }
    }
    ring::flush();
    for orphan in with_hub(Hub::take_orphans) {
        backend::feed_ended(orphan.key());
    }
    IS_SWEEPING.set(false);
    if HAS_NEWS.get() || with_hub(|hub| hub.has_work()) {
        SWEEP.post_later();
    }
}

/// Lends out an empty batch that has memory already.
#[inline]
pub fn with_batch<T>(work: impl FnOnce(&mut Batch) -> T) -> T {
    let mut batch = BATCH.take().unwrap_or_default();
    let result = work(&mut batch);
    batch.clear();
    BATCH.set(Some(batch));
    result
}
