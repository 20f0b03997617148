//! Idempotency keys and final messages on servers that were not listening at the time.

mod convergence;
mod doubts;
mod transfer;
mod unfollowed;

use std::rc::Rc;

use nchan_backend::{Channel, Error, RetentionOptions};
use nchan_protocol::{IdempotencyKey, Label, LabelsBuf, MessageId};
use nchan_store::KeySource::Accepted;

use super::deployment::{CHANNELS, Deployment};
use super::nginx::Nginx;
use super::{any_format, mend, pause, settings, settled_deployment};
use crate::sim::{self, World, for_seeds, ms};

/// A message that can be sent more than once.
#[derive(Clone)]
struct Attempts {
    channel: &'static str,
    number: usize,
    labels: LabelsBuf,
    retention: RetentionOptions,
}

impl Attempts {
    fn plain(deployment: &Deployment, channel: &'static str) -> Self {
        Self {
            channel,
            number: deployment.model.publishing(channel, "a publisher"),
            labels: LabelsBuf::default(),
            retention: deployment.retention,
        }
    }

    fn keyed(deployment: &Deployment, channel: &'static str, key: usize) -> Self {
        let mut message = Self::plain(deployment, channel);
        let key = IdempotencyKey::new(key.to_string().as_bytes()).unwrap();
        message.labels.set_key(key);
        message
    }

    fn last(deployment: &Deployment, channel: &'static str) -> Self {
        let mut message = Self::plain(deployment, channel);
        message.labels.set(Label::Final, b"");
        message
    }

    /// For the wildcard `*`, once this message has got that id.
    fn copy(&self, deployment: &Deployment, id: MessageId) -> Self {
        let (mut copy, channel) = (Self::plain(deployment, "*\0"), self.channel.as_bytes());
        let key = self.labels.as_labels().key().unwrap();
        copy.labels.set(Label::Channel, channel);
        copy.labels.set(Label::OriginalKey, &key.0);
        copy.labels.set_key(key.for_copy(channel, id));
        copy
    }

    fn send(
        &self,
        deployment: &Deployment,
        nginx: &Nginx,
    ) -> impl Future<Output = Result<MessageId, Error>> + use<> {
        let (this, model) = (self.clone(), deployment.model.clone());
        let worker = nginx.server.any_worker().expect("a server has workers");
        async move {
            let message = (this.channel, this.number);
            sim::publish_labelled(&model, &worker, message, &this.labels, this.retention).await
        }
    }

    /// Gives the first answer that is not 503.
    async fn insist(&self, deployment: &Deployment, nginx: &Nginx) -> Result<MessageId, Error> {
        let mut answer = Err(Error::Unavailable);
        let is_answered = async || {
            answer = self.send(deployment, nginx).await;
            answer != Err(Error::Unavailable)
        };
        deployment.wait_until("an answer", is_answered).await;
        answer
    }
}

const FILLER: Channel = Channel {
    group: b"",
    id: b"filler",
};

/// Takes all of the server's room for keys.
fn fill(nginx: &Nginx) {
    let store = nginx.server.any_worker().unwrap().local(0);
    let has_room = |key: u128| {
        let seen = (IdempotencyKey(key.to_be_bytes()), Default::default());
        store.remember_key(FILLER, seen, u32::MAX, Accepted)
    };
    (0..).find(|&key| !has_room(key));
}

/// The store frees the keys within two seconds.
fn make_room(nginx: &Nginx) {
    let store = nginx.server.any_worker().unwrap().local(0);
    store.forget_keys(FILLER);
}

fn cut_off(deployment: &Deployment, nginx: &Nginx) {
    deployment.route(nginx).cut();
    deployment.route(nginx).reset();
}

/// The server hears nothing of `events`. It may have lost its store too.
async fn behind_its_back<T>(
    deployment: &Deployment,
    nginx: &Nginx,
    events: impl Future<Output = T>,
) -> T {
    let (world, route) = (&deployment.world, deployment.route(nginx));
    cut_off(deployment, nginx);
    let outcome = events.await;
    if world.one_in(2) {
        nginx.restart();
    }
    route.mend();
    if world.one_in(3) {
        world.pause(1500).await;
        nginx.reload();
    }
    outcome
}

/// Resolves once it feeds a channel.
async fn let_back(deployment: &Deployment, nginx: &Nginx) {
    deployment.route(nginx).mend();
    let is_back = async || deployment.publish(nginx, CHANNELS[0], 0).await;
    deployment.wait_until("a publish", is_back).await;
}

async fn delete(deployment: &Deployment, nginx: &Nginx, channel: &'static str) {
    let worker = nginx.server.any_worker().unwrap();
    assert!(sim::delete(&deployment.model, &worker, channel).await);
}

#[test]
fn a_server_that_missed_the_first_attempt_knows_the_retry() {
    for_seeds(40, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        // Every subscriber may use the first server, so that is the one to stay.
        let (late, early) = (&deployment.servers[0], &deployment.servers[1]);
        late.server.skew.set(world.rng().i64(-3000..3000));
        let message = Attempts::keyed(&deployment, CHANNELS[0], 0);
        let first = behind_its_back(&deployment, late, message.send(&deployment, early)).await;
        deployment.settle().await;
        if world.one_in(2) {
            early.server.stop();
        }
        deployment.subscribers[0].hang_up(ms(0));
        world.pause(2000).await;
        let retry = message.insist(&deployment, late).await;
        world.sleep(ms(100)).await;
        assert_eq!(retry, Ok(first.unwrap()));
        deployment.model.assert_each_stored_once();
    });
}

#[test]
fn a_server_that_missed_the_end_refuses_what_follows() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        let end = Attempts::last(&deployment, "c").send(&deployment, early);
        behind_its_back(&deployment, late, end).await.unwrap();
        world.pause(*world.pick(&[1, 60_000])).await;
        let further = Attempts::plain(&deployment, "c");
        assert_eq!(further.insist(&deployment, late).await, Err(Error::Ended));
    });
}

#[test]
fn a_server_that_missed_a_delete_takes_its_keys_anew() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        for message in [
            Attempts::keyed(&deployment, "c", 0),
            Attempts::last(&deployment, "c"),
        ] {
            message.send(&deployment, late).await.unwrap();
        }
        behind_its_back(&deployment, late, delete(&deployment, early, "c")).await;
        // The model fails if the answer has the id of the message before.
        let message = Attempts::keyed(&deployment, "c", 0);
        message.insist(&deployment, late).await.unwrap();
    });
}

/// Whether the server has the message in its buffer.
fn has(nginx: &Nginx, message: &Attempts) -> bool {
    let (_, buffer) = sim::replay(&nginx.server, message.channel, nchan_store::Start::Nth(1));
    buffer.iter().any(|&(number, _)| number == message.number)
}

#[test]
fn what_follows_an_expired_end_is_kept_everywhere_or_nowhere() {
    for_seeds(40, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let servers = &deployment.servers;
        servers[1].server.skew.set(world.rng().i64(0..1000));
        let mut end = Attempts::last(&deployment, CHANNELS[0]);
        end.retention.timeout = 1;
        end.send(&deployment, &servers[0]).await.unwrap();
        let is_accepted = async || {
            let message = Attempts::plain(&deployment, CHANNELS[0]);
            let answer = message.send(&deployment, world.pick(servers)).await;
            world.sleep(ms(20)).await;
            assert!(servers.iter().all(|it| has(it, &message) == answer.is_ok()));
            answer.is_ok()
        };
        let began = world.now();
        deployment
            .wait_until("the end to expire", is_accepted)
            .await;
        assert!(world.now() - began < ms(3000));
    });
}

#[test]
fn a_key_that_servers_forget_at_different_times_loses_nothing_untold() {
    for_seeds(10, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let servers = &deployment.servers;
        let first = Attempts::keyed(&deployment, CHANNELS[0], 0);
        first.send(&deployment, &servers[0]).await.unwrap();
        world
            .sleep(ms(u64::from(IdempotencyKey::LIFETIME) * 1000 - 1000))
            .await;
        servers[1].server.skew.set(3000);
        let second = Attempts::keyed(&deployment, CHANNELS[0], 0);
        second.send(&deployment, &servers[1]).await.unwrap();
        deployment.settle().await;
    });
}

#[test]
fn an_offer_that_comes_late_makes_a_gap_and_is_taken() {
    for_seeds(20, async |world| {
        let deployment = settled_deployment(&world, 3).await;
        let [late, later, early] = &deployment.servers[..] else {
            unreachable!()
        };
        let message = Attempts::keyed(&deployment, "c", 0);
        let first = message.send(&deployment, early).await.unwrap();
        later.server.stop();
        deployment.route(early).stall();
        // The second copies the keys of the first, which has none.
        for nginx in [late, later] {
            nginx.restart();
            assert!(deployment.publish(nginx, CHANNELS[0], 0).await);
        }
        deployment.route(early).mend();
        world.sleep(ms(500)).await;
        for nginx in [late, later] {
            assert!(nginx.has_logged("was late to pass on its idempotency keys"));
            assert_eq!(message.insist(&deployment, nginx).await, Ok(first));
        }
        deployment.settle().await;
    });
}

#[test]
fn a_retry_that_comes_before_the_offer_is_told_wherever_a_subscriber_resumes() {
    for_seeds(40, async |world| {
        let deployment = settled_deployment(&world, 2).await;
        let (early, late) = (&deployment.servers[0], &deployment.servers[1]);
        let message = Attempts::keyed(&deployment, CHANNELS[0], 0);
        message.send(&deployment, early).await.unwrap();
        world.sleep(ms(100)).await;
        deployment.route(early).stall();
        late.restart();
        let_back(&deployment, late).await;
        message.insist(&deployment, late).await.unwrap();
        // The newcomer does not hear the offer, while the other server's subscribers come to it.
        deployment.route(late).stall();
        deployment.route(early).mend();
        world.sleep(ms(800)).await;
        deployment.route(late).mend();
        deployment.settle().await;
        assert!(early.has_logged("a retry came before a new server had"));
    });
}

#[test]
fn many_keys_come_in_pages_while_all_goes_on() {
    for_seeds(10, async |world| {
        let deployment = Deployment::start(&world, vec![settings(any_format(&world)); 3], 1);
        deployment.settle().await;
        let [late, one, other] = &deployment.servers[..] else {
            unreachable!()
        };
        let mut firsts = Vec::new();
        for key in 0..2500 {
            let message = Attempts::keyed(&deployment, ["c", "d"][key % 2], key);
            firsts.push((message.send(&deployment, one).await.unwrap(), message));
        }
        // So a page is on its way for long enough to be overtaken by the DELETE.
        for nginx in [one, other] {
            deployment.route(nginx).delay(ms(20));
        }
        late.restart();
        world.sleep(ms(10)).await;
        world.pause(200).await;
        delete(&deployment, late, "d").await;
        match world.below(3) {
            0 => world.pick(&[one, other]).server.stop(),
            1 => world.pick(&deployment.servers).reload(),
            _ => {}
        }
        for (key, (first, message)) in firsts.iter().enumerate() {
            if message.channel == "c" {
                assert_eq!(message.insist(&deployment, late).await, Ok(*first));
            } else if key % 50 == 1 {
                let anew = Attempts::keyed(&deployment, "d", key);
                assert!(anew.insist(&deployment, late).await.unwrap() > *first);
            }
        }
    });
}

/// Sends a message again and again for a few seconds, to any server.
fn repeat_for_a_while(world: &Rc<World>, deployment: &Rc<Deployment>, key: usize) {
    let (world, deployment) = (world.clone(), deployment.clone());
    let message = Attempts::keyed(&deployment, world.pick(&CHANNELS), key);
    world.clone().spawn(async move {
        for _ in 0..4 {
            let nginx = world.pick(&deployment.servers);
            message.send(&deployment, nginx).await.ok();
            world.pause(4000).await;
        }
    });
}

#[test]
fn no_retry_is_delivered_twice_untold() {
    for_seeds(200, async |world| {
        let deployment = Rc::new(settled_deployment(&world, 2 + world.below(2)).await);
        let mut routes = Vec::new();
        for key in 0..16 {
            repeat_for_a_while(&world, &deployment, key);
            deployment.make_traffic(true);
            world.pause(2).await;
            let nginx = world.pick(&deployment.servers);
            let route = deployment.route(nginx);
            match world.below(19) {
                0 => route.reset(),
                1 => route.cut(),
                2 => route.stall(),
                3 => route.delay(ms(world.below(600) as u64)),
                4 => nginx.kill_worker(),
                5..8 => nginx.restart(),
                8 => nginx.reload(),
                9 => nginx.server.skew.set(world.rng().i64(-3000..3000)),
                10..14 => world.pick(&deployment.subscribers).hang_up(ms(0)),
                14 => fill(nginx),
                15 | 16 => deployment.servers.iter().for_each(make_room),
                _ => mend(&deployment, &mut routes),
            }
            routes.push(route);
            world.pause(700).await;
            pause(&world).await;
        }
        mend(&deployment, &mut routes);
        world.sleep(ms(20_000)).await;
        deployment.settle().await;
    });
}
