//! Workers that race each other, and are killed at whatever instruction they have reached.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::check::{check, check_all_is_released};
use super::support::{
    ALL, Exit, Mapping, NOW, Rig, fork, key, number_of, numbered, post, wait_until,
};
use crate::{Admission, Publication, Refusal, Start, Worker};

const WRITERS: usize = 3;
const KILLS: u64 = 300;

/// Publishes the numbers after `acknowledged` to the log, between changes of other kinds.
fn write(worker: &Worker, writer: u64, acknowledged: &AtomicU64) {
    let terms = Admission {
        accounting: true,
        ..Admission::default()
    };
    for number in acknowledged.load(SeqCst) + 1.. {
        let id = (number % 7).to_string();
        let joined = worker
            .join(key(&id), Start::Nth(1), &terms, 0, NOW)
            .unwrap();
        let body = numbered(number, [20, 700, 20, 5000, 20_000][number as usize % 5]);
        let max_in_memory = if number % 31 == 0 { 0 } else { usize::MAX };
        let side = Publication {
            accounting: true,
            max_in_memory,
            ..post(&body, 3)
        };
        assert!(matches!(
            worker.publish(key(&id), &side, NOW),
            Ok(_) | Err(Refusal::Busy)
        ));
        worker.take_marks(|_, _| ());
        if number % 11 == 0 {
            worker.delete(key(&id), NOW);
            worker.tick(NOW);
        }
        worker.unwatch(joined.watch, NOW);

        let body = numbered(number << 8 | writer, 24);
        worker
            .publish(key("log"), &post(&body, u32::MAX), NOW)
            .unwrap();
        acknowledged.store(number, SeqCst);
    }
}

#[test]
fn no_acknowledged_message_is_lost_among_random_kills() {
    let (rig, board) = (Rig::new(64 << 20), Mapping::new(8 * WRITERS));
    let (worker, acknowledged) = (rig.worker(), board.numbers());
    let start = |writer: usize| fork(|| write(&rig.worker(), writer as u64, &acknowledged[writer]));
    let mut writers: Vec<_> = (0..WRITERS).map(start).collect();
    for kill in 0..KILLS {
        let writer = kill as usize % WRITERS;
        let target = acknowledged[writer].load(SeqCst) + 1;
        wait_until("a writer gets on", || {
            acknowledged[writer].load(SeqCst) >= target
        });
        assert_eq!(writers.remove(0).kill(), Exit::Killed);
        writers.push(start(writer));
    }
    writers
        .into_iter()
        .for_each(|writer| assert_eq!(writer.kill(), Exit::Killed));
    check(&worker);

    let joined = worker
        .join(key("log"), Start::Nth(1), &Admission::default(), 0, NOW)
        .unwrap();
    let run = worker.read(joined.watch, 1, ALL, NOW).unwrap().unwrap();
    let mut last = [0; WRITERS];
    for index in 0..run.items().len() {
        let number = number_of(run.message(index).body);
        let (last, number) = (&mut last[usize::from(number as u8)], number >> 8);
        // One that was published but not acknowledged is published again.
        assert!(number == *last + 1 || number == *last);
        *last = number;
    }
    for (last, acknowledged) in last.into_iter().zip(acknowledged) {
        assert!(last >= acknowledged.load(SeqCst));
    }
    worker.unwatch(joined.watch, NOW);
    check_all_is_released(&worker, NOW);
}
