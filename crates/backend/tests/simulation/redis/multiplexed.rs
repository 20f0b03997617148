//! Multiplexed ids, where one server is behind on one of the channels.

use std::rc::Rc;

use super::deployment::Layout;
use super::settled;
use super::site::{Plan, Site};
use crate::sim::{World, for_seeds, ms};

async fn multiplexed_cluster(world: &Rc<World>) -> Rc<Site> {
    let plan = Plan {
        buffer_length: 100,
        has_multiplexed: true,
        ..Plan::distributed(world)
    };
    settled(world, Layout::Cluster, plan).await
}

#[test]
fn a_multiplexed_id_does_not_go_back_to_what_one_server_has_missed() {
    for_seeds(20, async |world| {
        let site = multiplexed_cluster(&world).await;
        site.assert_recovery().await;
        site.routes(1)[..2].iter().for_each(|route| route.cut());
        site.publish_to("b").await;
        let keys = site.redis.nodes[0].databases.borrow()[0]
            .0
            .clone()
            .into_keys();
        keys.filter(|key| key.starts_with(b"{channel:/b}:msg:"))
            .for_each(|key| site.redis.nodes[0].evict(key));
        for round in 0..20 {
            if round == 8 {
                site.routes(1).iter().for_each(|route| route.mend());
            }
            site.publish_to("a").await;
            world.sleep(ms(200)).await;
        }
        site.assert_recovery().await;
    });
}

#[test]
fn a_multiplexed_resume_repeats_nothing_where_one_channel_is_behind() {
    for_seeds(20, async |world| {
        let site = multiplexed_cluster(&world).await;
        // The first two nodes are the shard of "b".
        site.routes(1)[..2].iter().for_each(|route| route.cut());
        site.publish_to("b").await;
        for _ in 0..3 {
            // In the second of a fetch, an id says no more of "b" than that nothing of it is missing.
            world.sleep(ms(1100)).await;
            site.routes(0).iter().for_each(|route| route.reset());
            world.sleep(ms(50)).await;
            for _ in 0..4 {
                site.publish_to("a").await;
            }
        }
        site.routes(1).iter().for_each(|route| route.mend());
        world.sleep(ms(2000)).await;
        site.assert_recovery().await;
        assert_eq!(site.model.notices(), 0);
    });
}
