//! Prefetching takes no lock, so it has to bear whatever it reads.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::support::{Exit, Rig, fork, key};
use crate::layout::Channel;
use crate::memory::Zone;

fn fill(zone: Zone, word: u32) {
    for offset in (0..zone.len()).step_by(size_of::<u32>()) {
        zone.at::<AtomicU32>(offset).store(word, Relaxed);
    }
}

#[test]
fn links_may_lead_anywhere() {
    let rig = Rig::new(1 << 19);
    // A worker of this zone cannot be dropped.
    let child = fork(|| {
        let (worker, zone) = (rig.worker(), rig.store.zone);
        let end = zone.len() as u32 / 16;
        // Each of these is a chain without end, or one that leads to the edge of the zone or past it.
        for word in (end - 32..=end).chain([1, u32::MAX]) {
            fill(zone, word);
            let hash = rig.store.hash(key("a"));
            worker.prefetch([hash].into_iter());
            // And now its channel is found.
            if let Some(channel) = zone.peek::<Channel>(word.try_into().ok()) {
                channel.name.hash.init(hash.0 as u32);
                worker.prefetch([hash].into_iter());
            }
        }
        std::mem::forget(worker);
    });
    assert_eq!(child.wait(), Exit::Finished);
}
