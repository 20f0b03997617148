//! Starts the PostgreSQL client in each worker, and carries its messages between workers.

use std::any::Any;
use std::rc::Rc;

use nchan_backend::Backend;
use nchan_backend::postgres::{Deliver, Postgres, Settings, Workers};

use super::mirror::mirror;
use super::store::report;
use crate::delivery::ipc;
use crate::nginx::peer::EventLoop;

pub(super) fn start(settings: Settings) -> Box<dyn Backend> {
    let space = settings.space();
    let (mirror, workers) = (mirror(space), Rc::new(SameUpstream { space }));
    Box::new(Postgres::start(
        Rc::new(EventLoop),
        mirror,
        workers,
        settings,
    ))
}

/// The workers that have the same upstream.
struct SameUpstream {
    space: u32,
}

impl SameUpstream {
    fn address(&self, address: u64) -> Vec<u8> {
        [&self.space.to_ne_bytes()[..], &address.to_ne_bytes()].concat()
    }
}

impl Workers for SameUpstream {
    fn send(&self, address: u64, message: &[u8]) {
        ipc::send(&self.address(address), message).unwrap_or_else(|refusal| report(&refusal));
    }

    fn open(&self, address: u64, deliver: Deliver) -> Option<Box<dyn Any>> {
        let receiver = ipc::open(&self.address(address), deliver);
        Some(Box::new(receiver.inspect_err(report).ok()?))
    }
}
