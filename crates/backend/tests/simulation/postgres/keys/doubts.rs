//! A server lacks keys, or has some that a DELETE has voided. The model fails if that goes untold.

use futures_lite::future::zip;
use nchan_backend::{Interest, Publication};
use nchan_protocol::{ChannelInfo, Message};

use super::*;
use crate::sim::Subscriber;

/// Publishes without a key, so that the server follows the channel and subscribers have a new id.
async fn advance(deployment: &Deployment, nginx: &Nginx, channel: &'static str) {
    let message = Attempts::plain(deployment, channel);
    message.insist(deployment, nginx).await.unwrap();
    deployment.world.sleep(ms(100)).await;
}

/// A subscriber of the channel `c` that resumes on either server.
async fn subscribe(deployment: &Deployment, servers: [&Nginx; 2]) -> Rc<Subscriber> {
    let servers = servers.map(|it| it.server.clone());
    let interest = Interest {
        retention: deployment.retention,
        ..Interest::default()
    };
    let subscriber = sim::subscribe(&deployment.model, &servers, "c", interest);
    let is_in = async || subscriber.connections() > 0;
    deployment.wait_until("a subscriber", is_in).await;
    subscriber
}

/// Lets this subscriber and the deployment's choose a server anew.
async fn move_subscribers(deployment: &Deployment, subscriber: &Rc<Subscriber>) {
    let all = deployment.subscribers.iter().chain([subscriber]);
    all.for_each(|it| it.hang_up(ms(0)));
    deployment.world.sleep(ms(600)).await;
}

#[test]
fn a_retry_whose_key_had_no_room_is_told_wherever_a_subscriber_comes_from() {
    for_seeds(60, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (full, other) = (&deployment.servers[0], &deployment.servers[1]);
        // Only this one can make the full server follow its channel before the first attempt.
        let subscriber = subscribe(&deployment, [full, other]).await;
        let channel = *world.pick(&[CHANNELS[0], "c"]);
        let message = Attempts::keyed(&deployment, channel, 0);
        fill(full);
        // It either hears the key, or copies it.
        if world.one_in(2) {
            cut_off(&deployment, full);
        }
        message.send(&deployment, other).await.unwrap();
        let_back(&deployment, full).await;
        make_room(full);

        let mut last = full;
        match world.below(3) {
            0 => full.reload(),
            1 => {
                other.restart();
                last = other;
            }
            _ => {}
        }
        world.sleep(ms(2000)).await;
        advance(&deployment, last, channel).await;
        move_subscribers(&deployment, &subscriber).await;
        message.insist(&deployment, last).await.unwrap();
        deployment.settle().await;
        assert!(last.has_logged("no room for an idempotency key"));
    });
}

#[test]
fn a_lack_of_room_makes_gaps_only_for_keys_and_only_while_they_last() {
    for_seeds(2, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (full, other) = (&deployment.servers[0], &deployment.servers[1]);
        fill(full);
        let message = Attempts::keyed(&deployment, "c", 0);
        message.send(&deployment, other).await.unwrap();
        deployment.settle().await;
        make_room(full);
        let lifetime = u64::from(IdempotencyKey::LIFETIME);
        world.sleep(ms((lifetime + 5) * 1000)).await;
        let message = Attempts::keyed(&deployment, CHANNELS[0], 0);
        message.send(&deployment, other).await.unwrap();
        deployment.settle().await;
        assert_eq!(deployment.model.notices(), 0);
    });
}

#[test]
fn a_lack_of_room_ends_although_servers_pass_it_back_and_forth() {
    for_seeds(2, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let servers = &deployment.servers;
        servers[1].server.skew.set(world.rng().i64(-3000..3000));
        fill(&servers[0]);
        let message = Attempts::keyed(&deployment, "c", 0);
        message.send(&deployment, &servers[1]).await.unwrap();
        deployment.settle().await;
        make_room(&servers[0]);
        let makes_gap = async |key| {
            servers[0].server.log.take();
            let message = Attempts::keyed(&deployment, "c", key);
            message.insist(&deployment, &servers[0]).await.unwrap();
            servers[0].has_logged("no room for an idempotency key")
        };
        for round in 1..=32 {
            servers[round % 2].restart();
            world.sleep(ms(10_000)).await;
            if round == 28 {
                assert!(makes_gap(1).await);
            }
        }
        assert!(!makes_gap(2).await);
    });
}

#[test]
fn publishes_that_race_for_the_last_room_make_no_gap() {
    for_seeds(3, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let servers = &deployment.servers;
        // Leaves publishers room for one key.
        for nginx in servers {
            let store = nginx.server.any_worker().unwrap().local(0);
            let [last, empty] = [&b"last"[..], b"empty"].map(|id| Channel { id, ..FILLER });
            let seen = |key: u128| (IdempotencyKey(key.to_be_bytes()), Default::default());
            store.remember_key(last, seen(0), u32::MAX, Accepted);
            for key in (0..).take_while(|&it| store.check_key(empty, seen(it).0).is_ok()) {
                store.remember_key(FILLER, seen(key), u32::MAX, Accepted);
            }
            store.forget_keys(last);
        }
        world.sleep(ms(2000)).await;
        let send = |key| {
            Attempts::keyed(&deployment, CHANNELS[key % 2], key)
                .send(&deployment, world.pick(servers))
        };
        let answers = zip(send(0), zip(send(1), send(2))).await;
        assert!(matches!(answers, (Ok(_), (Ok(_), Ok(_)))), "{answers:?}");
        assert_eq!(send(3).await, Err(Error::TooManyKeys));
        deployment.settle().await;
        assert_eq!(deployment.model.notices(), 0);
    });
}

#[test]
fn an_end_needs_no_room_for_keys() {
    for_seeds(5, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (full, other) = (&deployment.servers[0], &deployment.servers[1]);
        fill(full);
        advance(&deployment, full, "c").await;
        let end = Attempts::last(&deployment, "c");
        end.send(&deployment, other).await.unwrap();
        world.sleep(ms(100)).await;
        let further = Attempts::plain(&deployment, "c");
        assert_eq!(further.send(&deployment, full).await, Err(Error::Ended));
    });
}

#[test]
fn a_lack_of_room_is_not_logged_before_a_key_is_refused() {
    for_seeds(2, async |world| {
        let deployment = settled_deployment(&world, 1).await;
        let nginx = &deployment.servers[0];
        let store = nginx.server.any_worker().unwrap().local(nginx.space);
        let (group, id) = (&b"/"[..], &b"nchan:a"[..]);
        // The channel has more keys than there is room left.
        for key in (2u128..).map(|it| IdempotencyKey(it.to_be_bytes())) {
            store.remember_key(
                Channel { group, id },
                (key, Default::default()),
                u32::MAX,
                Accepted,
            );
            if (store.check_key(Channel { group, id }, IdempotencyKey([9; 16]))).is_err() {
                break;
            }
        }
        nginx.server.log.take();
        deployment.settle().await;
        assert!(!nginx.has_logged("TooManyKeys"));
    });
}

#[test]
fn a_retry_is_told_while_a_server_waits_for_one_that_has_stopped() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let [waiting, newcomer, source] = &deployment.servers[..] else {
            unreachable!()
        };
        // The stream clock may be ahead, and then the newcomer would know none of the others' ids.
        world.sleep(ms(3000)).await;
        newcomer.server.stop();
        deployment.route(source).stall();
        waiting.restart();
        let subscriber = subscribe(&deployment, [waiting, newcomer]).await;
        let message = Attempts::keyed(&deployment, "c", 0);
        message.send(&deployment, waiting).await.unwrap();
        // Its offer is late and has no keys, and it stops before the first page.
        deployment.database().drops_an_ask.set(true);
        deployment.route(source).mend();
        world.sleep(ms(100)).await;
        source.server.stop();

        newcomer.restart();
        advance(&deployment, newcomer, "c").await;
        move_subscribers(&deployment, &subscriber).await;
        message.insist(&deployment, newcomer).await.unwrap();
        source.restart();
        deployment.settle().await;
    });
}

/// Publishes a new message with the key of `earlier`. Gives the id in the answer.
async fn reuse_key(deployment: &Deployment, nginx: &Nginx, earlier: &Attempts) -> MessageId {
    let number = deployment.model.publishing(earlier.channel, "a publisher");
    let body = number.to_string();
    let message = Message {
        body: body.as_bytes(),
        labels: earlier.labels.as_labels(),
        ..Message::default()
    };
    let channel = Channel {
        group: b"",
        id: earlier.channel.as_bytes(),
    };
    let backend = nginx.server.any_worker().unwrap().backend();
    let reply = backend.publish(channel, &Publication::new(message, deployment.retention));
    let (Ok(info) | Err(Error::Repeated(info))) = reply.await else {
        panic!("it is refused");
    };
    // The model would take the old id for one that names two messages.
    (deployment.model).answered(number, &nginx.server, Ok(MessageId::default()));
    info.last_id
}

#[test]
fn a_key_whose_delete_was_missed_drops_nothing_untold() {
    for_seeds(60, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let [absent, one, other] = &deployment.servers[..] else {
            unreachable!()
        };
        let earlier = Attempts::keyed(&deployment, CHANNELS[0], 0);
        let id = earlier.send(&deployment, absent).await.unwrap();
        cut_off(&deployment, absent);
        delete(&deployment, one, CHANNELS[0]).await;
        // So no server can show that it has listened all through the absence.
        for nginx in [one, other] {
            cut_off(&deployment, nginx);
            if world.one_in(2) {
                nginx.restart();
            }
        }
        let mut order = [absent, one, other];
        world.rng().shuffle(&mut order);
        for nginx in order {
            nginx.server.skew.set(world.rng().i64(-3000..3000));
            deployment.route(nginx).mend();
            world.pause(*world.pick(&[1, 3000])).await;
        }
        world.sleep(ms(3000)).await;
        match world.below(3) {
            0 => world.pick(&deployment.servers).reload(),
            1 => world.pick(&deployment.servers).restart(),
            _ => {}
        }
        let have_reloaded = async || order.iter().all(|it| it.has_reloaded());
        deployment.wait_until("the reload", have_reloaded).await;
        deployment.settle().await;
        let nginx = world.pick(&deployment.servers);
        assert_eq!(reuse_key(&deployment, nginx, &earlier).await, id);
        deployment.settle().await;
    });
}

#[test]
fn a_retry_makes_no_gap_if_some_server_has_listened_since_its_first_attempt() {
    for_seeds(40, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let servers = &deployment.servers;
        let message = Attempts::keyed(&deployment, "c", 0);
        message.send(&deployment, &servers[0]).await.unwrap();
        // The stream clock may be a second ahead, and would go back with the listeners.
        world.sleep(ms(2000)).await;
        // The keys from before this may be stale.
        deployment.database().terminate("listener");
        world.sleep(ms(3000)).await;

        let message = Attempts::keyed(&deployment, CHANNELS[0], 0);
        let first = message.insist(&deployment, &servers[0]).await;
        for nginx in servers {
            match world.one_in(2) {
                true => deployment.route(nginx).reset(),
                false => nginx.restart(),
            }
            world.sleep(ms(2000)).await;
        }
        deployment.settle().await;
        let notices = deployment.model.notices();
        for nginx in servers {
            assert_eq!(message.insist(&deployment, nginx).await, first);
        }
        deployment.settle().await;
        assert_eq!(deployment.model.notices(), notices);
    });
}

#[test]
fn a_server_that_starts_does_not_doubt_a_key_that_it_has_just_heard() {
    for_seeds(5, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        let message = Attempts::keyed(&deployment, CHANNELS[0], 0);
        let last_id = message.send(&deployment, early).await.unwrap();
        late.restart();
        // A real listener can hear it while it looks for older keys. Here that takes no time.
        let store = late.server.any_worker().unwrap().local(late.space);
        let (group, id) = (&b"/"[..], &b"nchan:a"[..]);
        let key = message.labels.as_labels().key().unwrap();
        let answer = ChannelInfo {
            last_id,
            ..ChannelInfo::default()
        };
        let expires = late.server.unix_time() + IdempotencyKey::LIFETIME;
        store.remember_key(Channel { group, id }, (key, answer), expires, Accepted);
        drop(store);

        assert_eq!(message.insist(&deployment, late).await, Ok(last_id));
        deployment.settle().await;
        assert!(!early.has_logged("a gap") && !late.has_logged("a gap"));
    });
}
