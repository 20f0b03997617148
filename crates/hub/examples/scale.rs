//! Prints what channels and subscribers cost at two sizes, and the longest single calls:
//! `cargo run --release -p nchan-hub --example scale`. Times are processor time.

#[path = "../../store/tests/support/mod.rs"]
mod support;

use std::rc::Rc;

use nchan_hub::{Hub, ReaderId};
use nchan_store::{Admission, Publication, Scan, Start, Worker};
use support::{ALL, NOW, Rig, key, post, tick_fully};

const BODY: [u8; 64] = [b'x'; 64];
const EXPIRED: u32 = NOW + 3601;

fn nanoseconds() -> u64 {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Repeats `call`, which is given its number, while it returns true.
fn measure(what: &str, items: usize, mut call: impl FnMut(usize) -> bool) {
    let start = nanoseconds();
    let (mut last, mut longest, mut calls, mut more) = (start, 0, 0, true);
    while more {
        more = call(calls);
        let now = nanoseconds();
        (longest, last, calls) = (longest.max(now - last), now, calls + 1);
    }
    let (each, longest) = ((last - start) / items as u64, longest as f64 / 1e6);
    println!("  {what:<44} {each:>7} ns each {calls:>8} calls, longest {longest:>6.2} ms");
}

fn measure_each(what: &str, items: usize, mut call: impl FnMut(usize)) {
    measure(what, items, |index| {
        call(index);
        index + 1 < items
    });
}

fn publish(worker: &Worker, id: usize, keep: u32) {
    let publication = Publication {
        accounting: true,
        ..post(&BODY, keep)
    };
    worker
        .publish(key(&id.to_string()), &publication, NOW)
        .unwrap();
}

fn start(rig: &Rig) -> Worker {
    let worker = rig.worker();
    tick_fully(&worker, NOW);
    worker
}

fn delete_group(worker: &Worker, items: usize) {
    let mut scan = Scan::default();
    measure("delete_group", items, |_| {
        worker
            .delete_group(b"g", scan, NOW)
            .map(|next| scan = next)
            .is_some()
    });
}

fn channels(count: usize) {
    println!("{count} channels");
    let rig = Rig::new(count * 512);
    let (worker, watcher) = (start(&rig), rig.worker());
    let empty = rig.store.totals().memory;
    measure_each("publish to a new channel", count, |id| {
        publish(&worker, id, 1)
    });
    println!(
        "  {} bytes each",
        (rig.store.totals().memory - empty) / count as u64
    );
    measure_each("join", count, |id| {
        watcher
            .join(
                key(&id.to_string()),
                Start::Nth(0),
                &Admission::default(),
                0,
                NOW,
            )
            .unwrap();
    });
    measure_each("publish to a watched channel", count, |id| {
        publish(&worker, id, 1)
    });
    measure("take_marks", count, |_| {
        watcher.take_marks(|_, _| ()).is_none()
    });
    drop(watcher);
    measure("tick: bury the watcher", count, |_| worker.tick(NOW));
    delete_group(&worker, count);
    (0..count).for_each(|id| publish(&worker, id, 1));
    measure("tick: expire and remove", count, |_| worker.tick(EXPIRED));
    assert_eq!(rig.store.totals().memory, empty);
}

/// Their messages are interleaved, as they would be in use, so that each is a miss in the cache.
fn buffers(channels: usize, length: usize) {
    println!("{channels} buffers of {length} messages");
    let rig = Rig::new(channels * length * 160);
    let worker = start(&rig);
    let total = channels * length;
    measure_each("publish", total, |index| {
        publish(&worker, index % channels, u32::MAX)
    });
    measure_each("publish that trims to 10", 1, |_| publish(&worker, 0, 10));
    measure_each("publish that trims by half", 1, |_| {
        publish(&worker, 1, length as u32 / 2)
    });
    measure_each("delete", 1, |_| _ = worker.delete(key("2"), NOW));
    measure_each("info once all have expired", 1, |_| {
        assert_eq!(worker.info(key("3"), EXPIRED).unwrap().messages, 0)
    });
    measure("tick: expire and remove", total, |_| worker.tick(EXPIRED));
}

fn full(count: usize) {
    println!("a full store with {count} channels that hold a message for a lagging worker");
    let rig = Rig::new(count * 512);
    let worker = start(&rig);
    for id in 0..count {
        worker
            .join(
                key(&id.to_string()),
                Start::Nth(0),
                &Admission::default(),
                0,
                NOW,
            )
            .unwrap();
        publish(&worker, id, 0);
    }
    let is_accepted = || {
        worker
            .publish(key("filler"), &post(&[0; 4000], u32::MAX), NOW)
            .is_ok()
    };
    while is_accepted() {}
    measure_each("refused publish", 100, |_| assert!(!is_accepted()));
}

fn subscribers(count: usize) {
    println!("{count} subscribers of one channel");
    let rig = Rig::new(8 << 20);
    let worker = Rc::new(start(&rig));
    let mut hub = Hub::<Option<ReaderId>>::new(worker.clone());
    let mut readers = Vec::new();
    measure_each("subscribe", count, |_| {
        let reader = hub.open(None);
        *hub.owner_mut(reader) = Some(reader);
        hub.join(reader, key("0"), Start::Nth(0), &Admission::default(), NOW)
            .unwrap();
        readers.push(reader);
    });
    hub.set_blocked(readers[count - 1], true);
    publish(&worker, 0, 0);
    hub.refresh();
    measure("turn", count, |_| {
        let reader = hub.next_due(NOW).copied().flatten();
        reader
            .map(|reader| hub.read(reader, ALL, NOW, |_, _, _| ()))
            .is_some()
    });
    measure_each(
        "close and sweep, beside a blocked one",
        count / 10,
        |index| {
            hub.close(readers[index], NOW);
            assert!(hub.next_due(NOW).is_none());
        },
    );
}

fn main() {
    measure_each("(reading the clock)", 100_000, |_| ());
    for count in [100_000, 1_000_000] {
        channels(count);
    }
    buffers(16, 100_000);
    println!("10000 buffers of 300 messages");
    let rig = Rig::new(512 << 20);
    let worker = start(&rig);
    (0..3_000_000).for_each(|index| publish(&worker, index % 10_000, 300));
    delete_group(&worker, 3_000_000);
    full(1_000_000);
    for count in [10_000, 100_000] {
        subscribers(count);
    }
}
