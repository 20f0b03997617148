//! What servers have of keys and their ids, once all transfers are over.

use nchan_protocol::{ChannelInfo, Position};
use nchan_store::Start;

use super::*;

/// What the server's store has under a key of the backend's own.
fn find(nginx: &Nginx, group: &[u8], id: &str, key: IdempotencyKey) -> Option<ChannelInfo> {
    let (store, id) = (nginx.server.any_worker()?.local(nginx.space), id.as_bytes());
    store.find_key(Channel { group, id }, key)
}

fn is_forgotten_or_in_doubt(nginx: &Nginx, message: &Attempts) -> bool {
    let name = format!("nchan:{}", message.channel);
    let key = message.labels.as_labels().key().unwrap();
    let doubts = find(nginx, b"//", "doubts", IdempotencyKey([0; 16])).unwrap();
    let (stale_until, last_stale) = (doubts.messages, doubts.last_id);
    find(nginx, b"/", &name, key).is_none_or(|first| {
        stale_until > nginx.server.unix_time().into() && first.last_id <= last_stale
    })
}

/// One server never loses its connection. Keys and DELETEs go through it, while anything happens to the others.
#[test]
fn every_server_ends_up_with_the_keys_of_one_that_has_missed_nothing() {
    for_seeds(30, async |world| {
        let deployment = settled_deployment(&world, 3 + world.below(2)).await;
        let (steady, others) = deployment.servers.split_first().unwrap();
        let (mut routes, mut known, mut voided) = (Vec::new(), Vec::new(), Vec::new());
        for key in 0..24 {
            let channel = *world.pick(&["c", "d", "e"]);
            if world.one_in(5) {
                delete(&deployment, steady, channel).await;
                voided.extend(
                    known.extract_if(.., |(it, _): &mut (Attempts, _)| it.channel == channel),
                );
            } else {
                deployment.notify(channel, steady);
                let message = Attempts::keyed(&deployment, channel, key);
                let first = message.insist(&deployment, steady).await.unwrap();
                known.push((message, first));
            }
            let nginx = world.pick(others);
            let route = deployment.route(nginx);
            match world.below(14) {
                0..3 => route.reset(),
                3 => route.cut(),
                4 => route.stall(),
                5 => route.delay(ms(world.below(600) as u64)),
                6 => nginx.kill_worker(),
                7 => nginx.restart(),
                8 => nginx.reload(),
                9 => nginx.server.skew.set(world.rng().i64(-3000..3000)),
                10 => {
                    routes.push(deployment.route(steady));
                    deployment.route(steady).delay(ms(world.below(600) as u64));
                }
                _ => mend(&deployment, &mut routes),
            }
            routes.push(route);
            pause(&world).await;
        }
        mend(&deployment, &mut routes);
        world.sleep(ms(20_000)).await;
        deployment.settle().await;
        for nginx in &deployment.servers {
            for (message, first) in &known {
                assert_eq!(message.insist(&deployment, nginx).await, Ok(*first));
            }
            for (message, _) in &voided {
                assert!(is_forgotten_or_in_doubt(nginx, message));
            }
        }
    });
}

/// Sends keys through the first server while the second connects, and has no stream clock for a while.
/// Resolves before that one has copied any.
async fn keys_amid_a_start(deployment: &Deployment) -> Vec<(Attempts, MessageId)> {
    let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
    let (mut sent, asks) = (Vec::new(), deployment.database().asks.get());
    // So the channel's LISTEN brings no marker later.
    assert!(deployment.publish(early, "c", 0).await);
    deployment.route(late).delay(ms(40));
    late.restart();
    while deployment.database().asks.get() == asks {
        let message = Attempts::keyed(deployment, "c", sent.len());
        sent.push((
            message.clone(),
            message.send(deployment, early).await.unwrap(),
        ));
        deployment.world.sleep(ms(10)).await;
    }
    sent
}

fn is_told_of_gap(nginx: &Nginx, id: MessageId) -> bool {
    let start = Start::From(Position::from(id).resumes_at(0));
    sim::replay(&nginx.server, "c", start).0
}

#[test]
fn an_id_from_before_a_server_had_the_clock_replaces_no_true_one() {
    for_seeds(10, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        let sent = keys_amid_a_start(&deployment).await;
        cut_off(&deployment, late);
        cut_off(&deployment, early);
        for nginx in [late, early] {
            let_back(&deployment, nginx).await;
        }
        world.sleep(ms(1000)).await;
        assert!(deployment.publish(early, "c", 0).await);
        for (message, first) in sent {
            let id = message.insist(&deployment, early).await.unwrap();
            // The newcomer's own marker may have been behind. An id from that clock names no message.
            let is_disputed = id.time.abs_diff(first.time) <= 1 && is_told_of_gap(early, id);
            assert!(id == first || is_disputed, "{id} for {first}");
        }
    });
}

#[test]
fn an_id_from_before_a_server_had_the_clock_is_told_of_a_gap() {
    for_seeds(10, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        let sent = keys_amid_a_start(&deployment).await;
        cut_off(&deployment, late);
        early.server.stop();
        let_back(&deployment, late).await;
        assert!(deployment.publish(late, "c", 0).await);
        let ids = sent.iter().filter_map(|(message, _)| {
            let key = message.labels.as_labels().key()?;
            Some(find(late, b"/", "nchan:c", key)?.last_id)
        });
        let id = ids.min().expect("it has heard some");
        // A publisher gets no id of the second 0.
        assert!(id.time > 0 && is_told_of_gap(late, id));
    });
}
