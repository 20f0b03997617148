//! Several publishes under one hold of the lock.

mod support;

use nchan_protocol::ChannelInfo;
use nchan_store::{Admission, Limit, Publication, Start, Worker};
use support::{NOW, Rig, key, post};

fn try_publish(worker: &Worker, publications: &[Publication<'_>], now: u32) -> Vec<ChannelInfo> {
    let (key, mut infos) = ((key("a"), worker.store().hash(key("a"))), Vec::new());
    worker.try_publish(key, publications.iter().copied(), now, |it| infos.push(it));
    infos
}

#[test]
fn together_they_are_answered_as_they_would_be_singly() {
    let lasting = |seconds| {
        let mut publication = post(b"body", 3);
        publication.retention.seconds = seconds;
        publication
    };
    for is_watched in [false, true] {
        let rigs = [Rig::new(1 << 20), Rig::new(1 << 20)];
        let [together, singly] = rigs.each_ref().map(Rig::worker);
        for worker in [&together, &singly].into_iter().filter(|_| is_watched) {
            let terms = Admission::default();
            worker
                .join(key("a"), Start::Nth(0), &terms, 1, NOW)
                .unwrap();
        }
        // In the second round, displacing the oldest message uncovers two that have expired.
        for now in [NOW, NOW + 5, NOW + 100] {
            let publications = [9, 9, 9, 1, 1].map(lasting);
            let expected = publications.map(|it| singly.publish(key("a"), &it, now).unwrap());
            assert_eq!(try_publish(&together, &publications, now), expected);
        }
    }
}

#[test]
fn it_stops_before_a_message_that_needs_more() {
    let counted = Publication {
        accounting: true,
        ..post(b"body", 10)
    };
    let large = Publication {
        max_in_memory: 0,
        ..counted
    };
    for (publications, stored) in [([counted, large, counted], 1), ([counted; 3], 2)] {
        let rig = Rig::new(1 << 20);
        let worker = rig.worker();
        worker.limit_group(b"g", &[(Limit::Messages, 2)]).unwrap();
        let infos = try_publish(&worker, &publications, NOW);
        assert_eq!(infos.len(), stored);
        assert_eq!(worker.info(key("a"), NOW), infos.last().copied());
    }
}
