//! The PostgreSQL backend through faults.

mod database;
mod deployment;
mod keys;
mod kicks;
mod multiplexed;
mod nginx;

use std::rc::Rc;
use std::time::Duration;

use nchan_backend::postgres::{Format, Settings};
use nchan_backend::{Channel, Interest};

use self::deployment::{CHANNELS, Deployment, LARGE};
use crate::sim::{self, World, for_seeds, ms};

fn settings(format: Format) -> Settings {
    Settings {
        format,
        ..Settings::default()
    }
}

fn any_format(world: &World) -> Format {
    *world.pick(&[Format::Plain, Format::Segmented])
}

/// Mostly short, so that a fault meets the handling of the one before; now and then past a timeout.
async fn pause(world: &Rc<World>) {
    let longest = match world.below(40) {
        0 => 12_000,
        1..8 => 700,
        8..24 => 120,
        _ => 3,
    };
    world.pause(longest).await;
}

#[test]
fn no_fault_goes_untold() {
    for_seeds(1000, async |world| {
        let format = any_format(&world);
        let settings = |_| Settings {
            ping_interval: ms(*world.pick(&[1000, 5000])),
            idle_channel_timeout: ms(*world.pick(&[400, 300_000, 300_000])),
            // A server with the smaller limit has to drop the others' large messages.
            max_message_size: *world.pick(&[LARGE - 1, LARGE]),
            ..settings(format)
        };
        let settings = (0..2 + usize::from(world.one_in(4)))
            .map(settings)
            .collect();
        let mut deployment = Deployment::start(&world, settings, *world.pick(&[1, 3, 12]));
        deployment.subscribe();
        let (mut routes, mut is_up) = (Vec::new(), true);
        for _ in 0..16 {
            deployment.make_traffic(is_up);
            world.pause(2).await;
            let (nginx, database) = (world.pick(&deployment.servers), deployment.database());
            let (route, fault) = (deployment.route(nginx), world.below(24));
            world.trace(format_args!("fault {fault} for {}", nginx.server.name));
            match fault {
                0 => route.reset(),
                1 => route.cut(),
                2 => route.stall(),
                3 => route.delay(ms(world.below(600) as u64)),
                4 => database.terminate("listener"),
                5 => database.terminate("publisher"),
                6 => nginx.kill_worker(),
                7 => nginx.restart(),
                8..11 => nginx.reload(),
                11 => nginx.server.skew.set(world.rng().i64(-3000..3000)),
                12 => nginx.ipc.is_lossy.set(true),
                13 => database.listen_time.set(ms(world.below(200) as u64)),
                14 => {
                    database.stop();
                    is_up = false;
                }
                15 => {
                    database.stop();
                    database.is_standby.set(true);
                    database.run();
                    deployment.primary.update(|index| 1 - index);
                    deployment.database().is_standby.set(false);
                    is_up = true;
                }
                16 => {
                    let worker = nginx.server.any_worker().unwrap();
                    let channel = *world.pick(&CHANNELS);
                    drop(sim::delete(&deployment.model, &worker, channel));
                }
                17..21 => world
                    .pick(&deployment.subscribers)
                    .hang_up(ms(world.below(1500) as u64)),
                _ => {
                    mend(&deployment, &mut routes);
                    is_up = true;
                }
            }
            routes.push(route);
            pause(&world).await;
        }
        mend(&deployment, &mut routes);
        deployment.settle().await;
    });
}

#[test]
fn retries_are_stored_once_while_the_listeners_stay() {
    for_seeds(100, async |world| {
        let format = any_format(&world);
        let mut deployment = Deployment::start(&world, vec![settings(format); 3], 100);
        deployment.subscribe();
        deployment.settle().await;
        let mut routes = Vec::new();
        for round in ["c", "d", "e", "f", "g", "h", "i", "j"] {
            deployment.make_traffic(true);
            deployment.publish_with_retries(world.pick(&CHANNELS));
            // Nobody follows this one, and each server first listens to it when a retry comes.
            (0..2).for_each(|_| deployment.publish_with_retries(round));
            world.pause(2).await;
            let nginx = world.pick(&deployment.servers);
            let route = deployment.route(nginx);
            match world.below(4) {
                0 => route.delay(ms(world.below(300) as u64)),
                1 => deployment.database().terminate("publisher"),
                2 => nginx.reload(),
                _ => mend(&deployment, &mut routes),
            }
            routes.push(route);
            world.pause(700).await;
        }
        mend(&deployment, &mut routes);
        world.sleep(ms(5000)).await;
        deployment.settle().await;
        deployment.model.assert_each_stored_once();
    });
}

#[test]
fn presence_ends_as_the_truth() {
    for_seeds(30, async |world| {
        let deployment = Deployment::start(&world, vec![settings(any_format(&world)); 3], 0);
        let servers = deployment.servers.iter().map(|it| it.server.clone());
        let (presence, mut routes) = (sim::Presence::start(servers.collect()), Vec::new());
        for _ in 0..16 {
            let (nginx, database) = (world.pick(&deployment.servers), deployment.database());
            let route = deployment.route(nginx);
            match world.below(10) {
                0 => route.reset(),
                1 => route.cut(),
                2 => route.stall(),
                3 => database.terminate("listener"),
                4 => nginx.kill_worker(),
                5 => nginx.restart(),
                6 => nginx.reload(),
                7 => database.stop(),
                _ => mend(&deployment, &mut routes),
            }
            routes.push(route);
            pause(&world).await;
        }
        mend(&deployment, &mut routes);
        presence.assert_all_know_the_truth().await;
    });
}

/// Ends all lasting faults.
fn mend(deployment: &Deployment, routes: &mut Vec<Rc<sim::Route>>) {
    routes.drain(..).for_each(|route| route.mend());
    deployment
        .servers
        .iter()
        .for_each(|nginx| nginx.ipc.is_lossy.set(false));
    deployment.database().run();
}

/// A deployment whose servers all listen, and whose subscribers have each had a message since.
async fn settled_deployment(world: &Rc<World>, servers: usize) -> Deployment {
    let mut deployment = Deployment::start(world, vec![settings(any_format(world)); servers], 1000);
    deployment.settle().await;
    deployment.subscribe();
    deployment.settle().await;
    deployment
}

#[test]
fn reloads_and_moves_between_servers_cost_nothing() {
    for_seeds(200, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        for _ in 0..10 {
            deployment.make_traffic(true);
            world.pause(2).await;
            let nginx = world.pick(&deployment.servers);
            match world.below(8) {
                0..3 => nginx.reload(),
                3 => deployment.database().terminate("publisher"),
                4 => deployment.route(nginx).delay(ms(world.below(150) as u64)),
                5 => nginx.server.skew.set(world.rng().i64(-3000..3000)),
                _ => world.pick(&deployment.subscribers).hang_up(Duration::ZERO),
            }
            world.pause(*world.pick(&[3, 300])).await;
        }
        deployment
            .servers
            .iter()
            .for_each(|nginx| deployment.route(nginx).mend());
        deployment
            .wait_until("the reloads", async || {
                deployment.servers.iter().all(|it| it.has_reloaded())
            })
            .await;
        deployment.settle().await;
        assert_eq!(deployment.model.notices(), 0);
    });
}

#[test]
fn a_hand_over_may_take_long_while_all_goes_on() {
    for_seeds(3, async |world| {
        let deployment = settled_deployment(&world, 1).await;
        let nginx = &deployment.servers[0];
        let ids: Vec<_> = (0..1200).map(|id| id.to_string()).collect();
        let channel = |index: usize| Channel {
            group: b"",
            id: ids[index].as_bytes(),
        };
        let worker = || nginx.server.any_worker().unwrap();
        let follow = |index| {
            worker()
                .backend()
                .follow(channel(index), Interest::default())
        };
        for reply in (0..1100).map(follow).collect::<Vec<_>>() {
            reply.await.unwrap();
        }
        deployment.database().listen_time.set(ms(12));
        nginx.reload();
        world.sleep(ms(200)).await;
        let (began, mut count) = (world.now(), 1100);
        let step = async || {
            deployment.make_traffic(true);
            // A new channel need not wait for the hand-over.
            follow(count).await.unwrap();
            count += 1;
            world.sleep(ms(300)).await;
            nginx.has_reloaded()
        };
        deployment.wait_until("the hand-over", step).await;
        assert!(world.now() - began > Duration::from_secs(12));
        let local = worker().local(worker().backend().space());
        assert!((0..count).all(|index| local.state(channel(index)).position.is_some()));
        deployment.settle().await;
        assert_eq!(deployment.model.notices(), 0);
    });
}

#[test]
fn a_pooler_that_turns_to_transaction_mode_is_noticed() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        world.pause(5000).await;
        deployment.database().is_pooled.set(true);
        for _ in 0..15 {
            deployment.make_traffic(true);
            world.sleep(ms(1000)).await;
        }
        assert!(
            deployment
                .servers
                .iter()
                .all(|it| it.has_logged("a pooler in transaction mode"))
        );
        // Nobody is let in to be deaf again.
        let connections = || {
            deployment
                .subscribers
                .iter()
                .map(|it| it.connections())
                .sum::<usize>()
        };
        let before = connections();
        world.sleep(ms(10_000)).await;
        assert_eq!(connections(), before);

        deployment.database().is_pooled.set(false);
        deployment.database().stop();
        deployment.database().run();
        deployment.settle().await;
    });
}

#[test]
fn a_publish_to_another_primary_than_the_listeners_is_not_accepted() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 1).await;
        let (nginx, old) = (&deployment.servers[0], deployment.database());
        deployment
            .databases
            .iter()
            .for_each(|it| it.is_standby.set(false));
        // The listener keeps its connection, but the publishers have to go to the other.
        nginx.server.network.unlisten(&old.address);
        old.terminate("publisher");
        world.sleep(ms(600)).await;
        assert!(!deployment.publish(nginx, CHANNELS[0], 0).await);
        deployment.settle().await;
    });
}
