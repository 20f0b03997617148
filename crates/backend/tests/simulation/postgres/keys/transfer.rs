//! Servers copy their keys from each other, while the copy is disturbed.

use std::cell::RefCell;

use super::*;

/// A key and an end, which every server has to know in the end.
struct Known {
    message: Attempts,
    first: MessageId,
    ended: &'static str,
}

impl Known {
    async fn publish(
        deployment: &Deployment,
        nginx: &Nginx,
        [keyed, ended]: [&'static str; 2],
    ) -> Self {
        let message = Attempts::keyed(deployment, keyed, 0);
        let first = message.insist(deployment, nginx).await.unwrap();
        let end = Attempts::last(deployment, ended);
        end.insist(deployment, nginx).await.unwrap();
        Self {
            message,
            first,
            ended,
        }
    }

    async fn assert_on(&self, deployment: &Deployment, nginx: &Nginx) {
        assert_eq!(self.message.insist(deployment, nginx).await, Ok(self.first));
        let further = Attempts::plain(deployment, self.ended);
        assert_eq!(further.insist(deployment, nginx).await, Err(Error::Ended));
    }
}

#[test]
fn servers_that_were_apart_pool_their_keys_in_any_order() {
    for_seeds(60, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let (servers, mut known) = (&deployment.servers, Vec::new());
        servers.iter().for_each(|it| cut_off(&deployment, it));
        for (nginx, channels) in servers.iter().zip([["c", "d"], ["e", "f"]]) {
            let_back(&deployment, nginx).await;
            known.push(Known::publish(&deployment, nginx, channels).await);
            cut_off(&deployment, nginx);
        }
        let mut order: Vec<_> = servers.iter().collect();
        world.rng().shuffle(&mut order);
        for nginx in order {
            deployment.route(nginx).mend();
            world.pause(*world.pick(&[1, 3000])).await;
        }
        world.sleep(ms(4000)).await;
        for nginx in servers {
            for known in &known {
                known.assert_on(&deployment, nginx).await;
            }
        }
        deployment.settle().await;
    });
}

#[test]
fn servers_that_greet_together_share_their_keys() {
    for_seeds(40, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (full, empty) = (&deployment.servers[0], &deployment.servers[1]);
        let known = Known::publish(&deployment, full, ["c", "d"]).await;
        empty.server.stop();
        cut_off(&deployment, full);
        world.sleep(ms(100)).await;
        for nginx in [full, empty] {
            deployment.route(nginx).mend();
            deployment.route(nginx).stall();
        }
        empty.restart();
        world.sleep(ms(1500)).await;
        for nginx in [full, empty] {
            deployment.route(nginx).mend();
        }
        world.sleep(ms(3000)).await;
        for nginx in [empty, full] {
            known.assert_on(&deployment, nginx).await;
        }
        deployment.settle().await;
    });
}

#[test]
fn a_restart_of_the_database_makes_no_second_gap() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let known = Known::publish(&deployment, &deployment.servers[0], ["c", "d"]).await;
        world.sleep(ms(100)).await;
        deployment.database().stop();
        world.pause(2000).await;
        deployment.database().run();
        deployment.settle().await;
        for nginx in &deployment.servers {
            known.assert_on(&deployment, nginx).await;
            assert!(!nginx.has_logged("was late to pass on"));
        }
    });
}

/// Has the server connect anew, and resolves when it has sent its first request for keys.
async fn until_it_asks(deployment: &Deployment, nginx: &Nginx) {
    let (database, world) = (deployment.database(), &deployment.world);
    let before = database.asks.get();
    deployment.route(nginx).reset();
    for _ in 0..5000 {
        if database.asks.get() > before {
            return;
        }
        world.sleep(ms(1)).await;
    }
    panic!("it has not asked");
}

#[test]
fn a_newcomer_keeps_its_keys_when_the_other_stops() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (newcomer, source) = (&deployment.servers[0], &deployment.servers[1]);
        let known = Known::publish(&deployment, newcomer, ["c", "d"]).await;
        deployment.route(source).delay(ms(20));
        until_it_asks(&deployment, newcomer).await;
        source.server.stop();
        known.assert_on(&deployment, newcomer).await;
        assert!(newcomer.has_logged("has stopped passing on its idempotency keys"));
    });
}

#[test]
fn a_server_whose_copy_breaks_off_gets_the_keys_from_a_third() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let [slow, quick, source] = &deployment.servers[..] else {
            unreachable!()
        };
        cut_off(&deployment, slow);
        cut_off(&deployment, quick);
        let known = Known::publish(&deployment, source, ["c", "d"]).await;
        cut_off(&deployment, source);
        for nginx in [quick, slow] {
            let_back(&deployment, nginx).await;
        }
        deployment.route(slow).stall();
        let_back(&deployment, source).await;
        world.sleep(ms(200)).await;
        source.server.stop();
        deployment.route(slow).mend();
        world.sleep(ms(6000)).await;
        known.assert_on(&deployment, slow).await;
        assert!(slow.has_logged("has stopped passing on its idempotency keys"));
    });
}

#[test]
fn a_request_that_is_dropped_is_soon_repeated() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let newcomer = &deployment.servers[0];
        let known = Known::publish(&deployment, newcomer, ["c", "d"]).await;
        // As by a listener that hands over just then.
        deployment.database().drops_an_ask.set(true);
        until_it_asks(&deployment, newcomer).await;
        let asked = world.now();
        known.assert_on(&deployment, newcomer).await;
        assert!(world.now() - asked < ms(2000));
    });
}

#[test]
fn a_copy_needs_no_room_for_keys_that_are_there() {
    for_seeds(5, async |world| {
        let deployment = Deployment::start(&world, vec![settings(any_format(&world)); 2], 1);
        deployment.settle().await;
        let newcomer = &deployment.servers[0];
        let stores = deployment.servers.iter().map(|nginx| {
            let worker = nginx.server.any_worker().unwrap();
            worker.local(nginx.space)
        });
        let stores: Vec<_> = stores.collect();
        let names: Vec<_> = (0..20).map(|it| format!("nchan:{it}")).collect();
        let notes = |key: u128| {
            let id = names[key as usize % names.len()].as_bytes();
            (
                Channel { group: b"/", id },
                IdempotencyKey(key.to_be_bytes()),
            )
        };
        let has_room = |&(channel, key): &_| stores[0].check_key(channel, key).is_ok();
        let (expires, mut keys) = (newcomer.server.unix_time() + 300, Vec::new());
        Known::publish(&deployment, newcomer, ["g", "h"]).await;
        for (channel, key) in (1..).map(notes).take_while(has_room) {
            for store in &stores {
                store.remember_key(channel, (key, Default::default()), expires, Accepted);
            }
            keys.push((channel, key));
        }
        // So the copy does not always meet the store's tick.
        world.pause(1000).await;
        until_it_asks(&deployment, newcomer).await;
        let_back(&deployment, newcomer).await;
        for (channel, key) in keys {
            assert!(matches!(
                stores[0].check_key(channel, key),
                Err(Error::Repeated(_))
            ));
        }
    });
}

#[test]
fn keys_of_other_backends_make_no_gap() {
    for_seeds(10, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (late, early) = (&deployment.servers[0], &deployment.servers[1]);
        let memory = early.server.any_worker().unwrap().local(0);
        let seen = (IdempotencyKey([7; 16]), Default::default());
        let (group, id) = (&b""[..], &b"m"[..]);
        memory.remember_key(Channel { group, id }, seen, u32::MAX, Accepted);
        deployment.route(early).stall();
        late.restart();
        let_back(&deployment, late).await;
        deployment.route(early).mend();
        deployment.settle().await;
        assert!(!late.has_logged("was late to pass on"));
    });
}

#[test]
fn a_server_without_keys_holds_nothing_back_for_a_newcomer() {
    for_seeds(10, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (slow, newcomer) = (&deployment.servers[0], &deployment.servers[1]);
        deployment.route(slow).delay(ms(1000));
        newcomer.restart();
        let message = Attempts::plain(&deployment, CHANNELS[0]);
        message.insist(&deployment, newcomer).await.unwrap();
        world.sleep(ms(1100)).await;
        assert!(has(slow, &message));
    });
}

#[test]
fn a_stray_payload_makes_no_gap() {
    for_seeds(5, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let name = format!("nchan:#{}", "0".repeat(32));
        // The bytes 5, 1, 1, 1, 0 have the shape of a `More`.
        deployment.database().notify(0, &name, "BQEBAQA=");
        deployment.settle().await;
        assert!(!deployment.servers[0].has_logged("a gap"));
    });
}

/// Restarts the second server while the first takes keys, and has it answer a retry of each.
async fn restart_amid_keys(world: &Rc<World>, has_wildcard: bool) {
    let deployment = Deployment::start(world, vec![settings(any_format(world)); 2], 1);
    let deployment = Rc::new(deployment);
    deployment.settle().await;
    let (busy, newcomer) = (&deployment.servers[0], &deployment.servers[1]);
    deployment.route(newcomer).delay(ms(5));
    newcomer.restart();
    let sent = Rc::new(RefCell::new(Vec::new()));
    for key in 0..100 {
        // Each channel's LISTEN brings a marker, and so the newcomer's ids begin to count.
        let channel = format!("c{}", key / 4).leak();
        let (deployment, sent) = (deployment.clone(), sent.clone());
        let message = Attempts::keyed(&deployment, channel, key);
        world.spawn(async move {
            let busy = &deployment.servers[0];
            let first = message.send(&deployment, busy).await.unwrap();
            if has_wildcard {
                let copy = message.copy(&deployment, first);
                copy.send(&deployment, busy).await.unwrap();
            }
            sent.borrow_mut().push(message);
        });
        world.pause(3).await;
    }
    world.sleep(ms(1000)).await;
    assert_eq!(sent.borrow().len(), 100);
    for message in sent.take() {
        message.insist(&deployment, newcomer).await.unwrap();
    }
    deployment.model.assert_each_stored_once();
    assert!(!busy.has_logged("a gap") && !newcomer.has_logged("a gap"));
}

#[test]
fn a_server_that_starts_amid_keys_makes_no_gap() {
    for_seeds(20, async |world| restart_amid_keys(&world, false).await);
}

#[test]
fn a_server_that_starts_amid_copies_for_wildcards_makes_no_gap() {
    for_seeds(20, async |world| restart_amid_keys(&world, true).await);
}
