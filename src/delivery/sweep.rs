//! Gives a turn to each subscriber that is behind, in slices between which nginx serves others.
//! What is published meanwhile joins the same write, so batches grow with the load.

use std::cell::Cell;
use std::rc::Rc;

use nchan_hub::Hub;
use nchan_store::prefetch_line;

use super::hub::{Notice, report_orphans, with_hub};
use crate::nginx::event::Posted;
use crate::nginx::executor::Slice;
use crate::nginx::process::accepted_connections;
use crate::nginx::{Local, now};

static SWEEP: Local<Posted> = Local::new(Posted::new(sweep));
static IS_SWEEPING: Local<Cell<bool>> = Local::new(Cell::new(false));
static HAS_NEWS: Local<Cell<bool>> = Local::new(Cell::new(false));
/// Between two slices: the time for others, and the count of connections at the last look.
static PAUSE: Local<Cell<Option<(Slice, usize)>>> = Local::new(Cell::new(None));

/// The store has marked a channel for this worker.
pub fn alert() {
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
    if prolongs_pause() {
        return SWEEP.post_later();
    }
    IS_SWEEPING.set(true);
    if HAS_NEWS.take() {
        with_hub(Hub::refresh);
    }
    let (slice, now) = (Slice::start(), now());
    while let Some(due) = with_hub(|hub| hub.next_due(now).map(|owner| owner.subscriber.clone())) {
        with_hub(|hub| {
            let soon = hub.soon_due().and_then(|owner| owner.subscriber.as_ref());
            soon.inspect(|it| prefetch_line(Rc::as_ptr(it).cast()));
        });
        if let Some(subscriber) = due {
            subscriber.notify(Notice::Turn);
        }
        if slice.is_over() {
            break;
        }
    }
    report_orphans();
    IS_SWEEPING.set(false);
    if HAS_NEWS.get() || with_hub(|hub| hub.has_work()) {
        PAUSE.set(Some((Slice::start(), accepted_connections())));
        SWEEP.post_later();
    }
}

/// nginx accepts one connection in each iteration of its loop, which would be one for each slice.
/// So the pause between two slices lasts, for up to a slice, while connections keep coming.
fn prolongs_pause() -> bool {
    let now = accepted_connections();
    match PAUSE.take() {
        Some((slice, before)) if before != now && !slice.is_over() => {
            PAUSE.set(Some((slice, now)));
            true
        }
        _ => false,
    }
}
