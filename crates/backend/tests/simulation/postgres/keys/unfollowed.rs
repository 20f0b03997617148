//! A server notes the keys and ends of a channel that it does not follow, and that `pg_notify` feeds too.

use futures_lite::future::zip;

use super::*;

/// Two servers. Only the first follows the channel `c`.
async fn with_one_follower(world: &Rc<World>) -> Deployment {
    let deployment = settled_deployment(world, 2).await;
    assert!(deployment.publish(&deployment.servers[0], "c", 0).await);
    deployment
}

#[test]
fn the_answer_to_a_retry_has_the_id_of_the_first_attempt() {
    for_seeds(20, async |world| {
        let deployment = with_one_follower(&world).await;
        let (follower, other) = (&deployment.servers[0], &deployment.servers[1]);
        let mut firsts = Vec::new();
        for key in [0, 2, 4] {
            deployment.notify("c", follower);
            world.pause(2).await;
            // They may share a transaction.
            let [one, next] = [key, key + 1].map(|key| Attempts::keyed(&deployment, "c", key));
            let send = |message: &Attempts| message.send(&deployment, follower);
            let ids = zip(send(&one), send(&next)).await;
            firsts.extend([(one, ids.0.unwrap()), (next, ids.1.unwrap())]);
        }
        if world.one_in(2) {
            follower.server.stop();
        }
        for (message, first) in firsts {
            assert_eq!(message.insist(&deployment, other).await, Ok(first));
        }
    });
}

#[test]
fn a_publish_that_races_with_the_end_does_not_undo_it() {
    for_seeds(20, async |world| {
        let deployment = with_one_follower(&world).await;
        let (follower, other) = (&deployment.servers[0], &deployment.servers[1]);
        (0..5).for_each(|_| deployment.notify("c", follower));
        world.sleep(ms(20)).await;
        let end = Attempts::last(&deployment, "c").send(&deployment, follower);
        let racing = Attempts::plain(&deployment, "c").send(&deployment, follower);
        zip(end, racing).await.0.unwrap();
        let further = Attempts::plain(&deployment, "c");
        assert_eq!(further.insist(&deployment, other).await, Err(Error::Ended));
    });
}

#[test]
fn servers_agree_on_ids_that_run_ahead_of_the_time_of_day() {
    for_seeds(5, async |world| {
        let deployment = Rc::new(settled_deployment(&world, 2).await);
        let (database, busy) = (deployment.database().clone(), world.clone());
        // The markers of 6,000 transactions a second.
        world.spawn(async move {
            for _ in 0..4000 {
                (0..6).for_each(|_| database.notify(0, "nchan:#nchan", "AwAAAA=="));
                busy.sleep(ms(1)).await;
            }
        });
        world.pause(2000).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        late.restart();
        for key in 0..20 {
            let channel = format!("c{key}").leak();
            let message = Attempts::keyed(&deployment, channel, key);
            let mut servers = [early, late];
            world.rng().shuffle(&mut servers);
            for nginx in servers {
                message.insist(&deployment, nginx).await.unwrap();
            }
            world.pause(200).await;
        }
        deployment.settle().await;
        deployment.model.assert_each_stored_once();
    });
}
