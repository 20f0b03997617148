//! What a server has missed and no later announcement shows. Chance seldom makes these cases.

use super::deployment::{Deployment, Layout};
use super::settled;
use super::site::{Plan, Site};
use crate::sim::{self, for_seeds, ms};

#[test]
fn delivery_is_back_two_seconds_after_an_empty_redis_is() {
    for_seeds(20, async |world| {
        let plan = Plan {
            may_refuse_info: false,
            ..Plan::distributed(&world).keeping_all()
        };
        let site = settled(&world, Layout::Single, plan).await;
        site.assert_recovery().await;
        let master = site.redis.master(0);
        master.kill();
        master.databases.take();
        world.pause(100).await;
        master.start();
        let deadline = world.now() + ms(2000);
        let worker = site.servers[0].any_worker().unwrap();
        while !sim::publish(&site.model, &worker, "a", 0, site.retention).await {
            assert!(world.now() < deadline, "publishes are still refused");
        }
        world.sleep(deadline - world.now()).await;
        site.model.assert_all_delivered();
    });
}

#[test]
fn what_a_replica_skips_when_it_reloads_is_fetched() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Replicated, Plan::distributed(&world)).await;
        let (master, replica) = (&site.redis.nodes[0], &site.redis.nodes[1]);
        replica.is_link_stalled.set(true);
        site.publish_to("a").await;
        replica.is_link_stalled.set(false);
        replica.follow(master);
        site.await_delivery().await;
    });
}

#[test]
fn a_channel_that_is_loaded_again_empty_shows_a_second_flush() {
    for_seeds(20, async |world| {
        let site = settled(&world, Layout::Single, Plan::distributed(&world)).await;
        let (redis, other) = (&site.redis.nodes[0], site.servers[1].any_worker().unwrap());
        site.assert_recovery().await;
        // The first server finds the channel lost while it has no subscribers.
        site.subscribers.iter().for_each(|it| it.hang_up(ms(1500)));
        world.sleep(ms(200)).await;
        redis.flush();
        site.routes(0).iter().for_each(|route| route.reset());
        world.sleep(ms(3000)).await;
        site.routes(0).iter().for_each(|route| route.reset());
        site.routes(0).iter().for_each(|route| route.cut());
        for _ in 0..2 {
            redis.flush();
            assert!(sim::publish(&site.model, &other, "a", 0, site.retention).await);
        }
        site.routes(0).iter().for_each(|route| route.mend());
        site.assert_recovery().await;
    });
}

#[test]
fn a_wait_on_an_empty_channel_is_judged_by_the_clock_of_redis() {
    for_seeds(40, async |world| {
        let network = sim::Network::new(&world);
        let redis = Deployment::start(&world, &network, Layout::Single);
        // So the channels begin with a gap, and have no id for a subscriber to resume from.
        redis.nodes[0].refuses_info.set(true);
        let plan = Plan {
            buffer_length: 0,
            ..Plan::distributed(&world)
        };
        let site = Site::on(&world, &network, &redis, plan);
        site.servers[0].skew.set(4000);
        site.await_delivery().await;
        world.pause(3000).await;
        site.subscribers.iter().for_each(|it| it.hang_up(ms(100)));
        site.publish_to("a").await;
        site.assert_recovery().await;
    });
}

#[test]
fn a_delete_reaches_a_server_that_was_cut_off() {
    for_seeds(40, async |world| {
        let plan = Plan {
            subscribers_roam: false,
            ..Plan::distributed(&world)
        };
        let layout = *world.pick(&[Layout::Single, Layout::Replicated, Layout::Cluster]);
        let site = settled(&world, layout, plan).await;
        let perhaps_publish = async || {
            if world.one_in(2) {
                site.publish_to("a").await;
            }
            world.sleep(ms(10)).await;
        };
        perhaps_publish().await;
        site.routes(1).iter().for_each(|route| route.cut());
        perhaps_publish().await;
        let worker = site.servers[0].any_worker().unwrap();
        assert!(sim::delete(&site.model, &worker, "a").await);
        perhaps_publish().await;
        site.routes(1).iter().for_each(|route| route.mend());
        world.sleep(ms(2000)).await;
        for subscriber in &site.subscribers {
            assert_eq!(subscriber.deletes(), usize::from(subscriber.channel == "a"));
        }
        site.assert_recovery().await;
    });
}
