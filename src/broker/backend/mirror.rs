//! Gives backends this worker's store to feed.

use std::ops::Deref;
use std::rc::Rc;

use nchan_backend::{Local, Mirror, StoreAccess};
use nchan_store::{Key, Refusal, Worker};

use super::store::{deflate, report};
use crate::delivery::{inquiry, metering};
use crate::nginx::now;
use crate::worker::{caught_up, change, shared};

/// The channels of the backend whose space this is.
pub fn mirror(space: u32) -> Rc<dyn Local> {
    let store = ThisWorker;
    Rc::new(Mirror { store, space })
}

#[derive(Clone)]
struct ThisWorker;

impl StoreAccess for ThisWorker {
    fn worker(&self) -> impl Deref<Target = Worker> {
        caught_up()
    }

    fn has_others(&self) -> bool {
        shared().replica().is_some_and(|it| it.has_others())
    }

    fn change<T>(&self, work: impl FnOnce(&Worker) -> T) -> T {
        change(work)
    }

    fn has_successors(&self) -> bool {
        shared().has_successors()
    }

    fn now(&self) -> u32 {
        now()
    }

    fn deflate(&self, body: &[u8], wanted: bool) -> Vec<u8> {
        deflate(body, wanted)
    }

    fn before_storing(&self) {
        metering::before_storing();
    }

    fn report(&self, refusal: &Refusal) {
        report(refusal);
    }

    fn inquire(&self, key: Key<'_>, number: u64) {
        inquiry::ask(key, number).unwrap_or_else(|refusal| report(&refusal));
    }
}
