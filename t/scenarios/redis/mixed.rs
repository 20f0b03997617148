//! This module and C nchan as two servers that share a Redis.

use nchan_t::Transport::{EventSource, WebSocket};
use nchan_t::{Config, Nginx, Relay, Request, Suite, wait_until};

use super::server::{Cluster, Redis};
use super::{config, key, start, start_as_is, through};

#[derive(Clone, Copy, Debug)]
enum Deployment {
    Standalone,
    Cluster,
}

pub fn tests(suite: &mut Suite) {
    let deployments = [Deployment::Standalone, Deployment::Cluster];
    suite.each(deployments, messages_ids_and_deletes_pass_both_ways);
    suite.test(each_reads_whole_what_the_other_stored);
    suite.test(c_nchan_resumes_a_multiplexed_id_with_letters);
    suite.test(both_take_the_namespace_from_the_same_block);
    suite.test(both_count_each_others_subscribers);
    suite.test(subscriber_info_crosses_both_ways);
    suite.each([0, 1], only_servers_of_the_same_database_are_heard);
    suite.test(unstored_messages_pass_both_ways);
    suite.test(c_nchan_passes_over_the_news_of_a_loss);
}

/// Ours, then C's.
fn both_modules(upstream: impl AsRef<str>) -> [Nginx; 2] {
    [start(config(&upstream)), start_c(config(&upstream))]
}

fn start_c(config: Config) -> Nginx {
    let nginx = start_as_is(config.c_nchan().workers(1));
    // What it says of its own exit is not under test.
    for text in ["open socket", "aborting"] {
        nginx.allow_log(text);
    }
    nginx
}

fn messages_ids_and_deletes_pass_both_ways(deployment: Deployment) {
    let nodes = match deployment {
        Deployment::Standalone => vec![Redis::start()],
        Deployment::Cluster => Cluster::start().0,
    };
    let [ours, theirs] = &both_modules(nodes[0].directive() + "nchan_redis_namespace app;");
    let large = "x".repeat(6000);
    for (name, from, to) in [
        ("a}", ours, theirs),
        ("b", theirs, ours),
        ("c", ours, theirs),
        ("d", theirs, ours),
    ] {
        let publisher = format!("/pub?id={name}");
        from.publish(&*publisher, "stored");
        let mut subscribers = [from, to].map(|nginx| nginx.subscribe(EventSource, name));
        let [first, _] = subscribers
            .each_mut()
            .map(|subscriber| subscriber.expect(["stored"]));
        for (nginx, body) in [(from, "one"), (to, "two"), (from, &large), (to, "four")] {
            let id = nginx.publish(&*publisher, body).last_message_id;
            for subscriber in &mut subscribers {
                assert_eq!(subscriber.expect([body]).id.as_ref(), Some(&id));
            }
        }

        let resume = EventSource
            .of(name)
            .header("Last-Event-ID", first.id.unwrap());
        to.subscribe_at(EventSource, resume)
            .expect(["one", "two", &large, "four"]);

        from.request(Request::delete(&publisher)).expect(200);
        // On a sharded cluster C nchan does not hear its own alert, so only our side is checked.
        let [near, far] = &mut subscribers;
        assert!(far.expect_end().contains("410"));
        if std::ptr::eq(from, ours) {
            assert!(near.expect_end().contains("410"));
        }
    }
}

fn each_reads_whole_what_the_other_stored() {
    let redis = Redis::start();
    let [ours, theirs] = &both_modules(redis.directive());
    let binary: Vec<u8> = (0..=255).cycle().take(20_000).collect();
    for (name, writer, reader) in [("a", theirs, ours), ("b", ours, theirs)] {
        let target = format!("/pub?id={name}");
        let typed = |kind: &str| Request::get(&target).header("Content-Type", kind);
        let mut stored = Vec::new();
        for number in 0..300 {
            let body = number.to_string().into_bytes();
            stored.push((
                writer.publish(typed("text/plain"), &body),
                body,
                "text/plain",
            ));
        }
        for (body, kind) in [
            (Vec::new(), "a/b"),
            (binary.clone(), "application/octet-stream"),
        ] {
            stored.push((writer.publish(typed(kind), &body), body, kind));
        }
        let mut subscriber = reader.subscribe(WebSocket, name);
        for (info, body, kind) in stored {
            let message = subscriber.expect([body]);
            assert_eq!(message.id, Some(info.last_message_id));
            assert_eq!(message.content_type.as_deref(), Some(kind));
        }
        assert_eq!(reader.info(&*target).unwrap().messages, 302);

        let named = Request::get(format!("{target}2")).header("X-EventSource-Event", "news");
        writer.publish(named, "named");
        let message = reader
            .subscribe(EventSource, &format!("{name}2"))
            .expect(["named"]);
        assert_eq!(message.event.as_deref(), Some("news"));
    }
}

fn c_nchan_resumes_a_multiplexed_id_with_letters() {
    let redis = Redis::start();
    let [ours, theirs] = &both_modules(redis.directive());
    ours.publish("/pub?id=a", "had");
    let second = || redis.query::<(u64, u64)>("TIME").0;
    let published = second();
    wait_until("the next second", || second() > published);
    ours.publish("/pub?id=b", "wanted");
    let mut subscriber = ours.subscribe(EventSource, "a,b");
    let id = subscriber.expect(["had"]).id.unwrap();
    assert!(id.ends_with(char::is_uppercase), "{id}");
    let resume = EventSource.of("a,b").header("Last-Event-ID", id);
    theirs.subscribe_at(EventSource, resume).expect(["wanted"]);
}

fn both_count_each_others_subscribers() {
    for mode in ["off", "on"] {
        let redis = Redis::start();
        let setting = format!("nchan_redis_accurate_subscriber_count {mode};");
        let servers = both_modules(redis.directive() + &setting);
        let [ours, theirs] = &servers;
        let mut subscribers =
            Vec::from([ours, theirs, ours].map(|nginx| nginx.subscribe(EventSource, "a")));
        while !subscribers.is_empty() {
            for nginx in &servers {
                let count = || nginx.publish("/pub?id=a", "").subscribers as usize;
                wait_until("the count to settle", || count() == subscribers.len());
            }
            subscribers.pop();
        }
    }
}

fn subscriber_info_crosses_both_ways() {
    let redis = Redis::start();
    let servers = both_modules(redis.directive());
    let _subscribers = [(&servers[0], "ours"), (&servers[1], "theirs")]
        .map(|(nginx, name)| nginx.subscribe_at(EventSource, format!("/named?id=a&name={name}")));
    servers[0].wait_for_subscribers("/pub?id=a", 2);
    for nginx in &servers {
        let mut asker = nginx.subscribe_at(EventSource, "/who?id=a");
        let mut names = [asker.receive().text(), asker.receive().text()];
        names.sort();
        assert_eq!(names, ["ours", "theirs"]);
    }
}

fn only_servers_of_the_same_database_are_heard(database: u32) {
    let redis = Redis::start();
    let upstream = |database| format!("nchan_redis_server 127.0.0.1:{}/{database};", redis.port());
    let strangers = both_modules(upstream(2));
    strangers[0].publish("/pub?id=other", "so that the database is in use");
    let [ours, theirs] = &both_modules(upstream(database));
    let mut subscriber = ours.subscribe(EventSource, "a");
    for (nginx, body) in [(ours, "1"), (theirs, "2"), (theirs, "3"), (ours, "4")] {
        for stranger in &strangers {
            stranger.publish("/pub?id=a", "foreign");
            stranger.request(Request::delete("/pub?id=a")).expect(200);
        }
        nginx.publish("/pub?id=a", body);
        subscriber.expect([body]);
    }
    theirs.request(Request::delete("/pub?id=a")).expect(200);
    assert!(subscriber.expect_end().contains("410"));
}

fn unstored_messages_pass_both_ways() {
    let redis = Redis::start();
    let servers = both_modules(redis.directive() + "nchan_redis_storage_mode nostore;");
    let mut subscribers = servers
        .each_ref()
        .map(|nginx| nginx.subscribe(EventSource, "a"));
    wait_until("both to listen", || redis.listeners("a") == 2);
    servers[0].wait_for_subscribers("/pub?id=a", 2);
    for (number, nginx) in servers.iter().cycle().take(4).enumerate() {
        nginx.publish("/pub?id=a", number.to_string());
        for subscriber in &mut subscribers {
            subscriber.expect([number.to_string()]);
        }
    }
}

fn both_take_the_namespace_from_the_same_block() {
    const PASS: &str = "nchan_redis_pass store;";
    let redis = Redis::start();
    let upstream = format!(
        "upstream store {{ {} nchan_redis_namespace up; }}",
        redis.directive()
    );
    for (http, server, location, namespace) in [
        (PASS, "", PASS, "up:"),
        (
            "nchan_redis_pass store; nchan_redis_pass_inheritable on;",
            "",
            "",
            "",
        ),
        ("", "nchan_redis_namespace outer;", PASS, "up:"),
        (
            "",
            "nchan_redis_pass store; nchan_redis_namespace outer;",
            PASS,
            "outer:",
        ),
    ] {
        let location =
            format!("location = /pub {{ nchan_publisher; nchan_channel_id $arg_id; {location} }}");
        let config = Config::new(format!("{server} {location}")).http(format!("{upstream} {http}"));
        for nginx in [start(config.clone()), start_c(config)] {
            nginx.publish("/pub?id=a", "");
            let keys: Vec<String> = redis.query("KEYS *{channel:/a}");
            assert_eq!(keys, [format!("{namespace}{{channel:/a}}")]);
            redis.call("FLUSHALL");
        }
    }
}

fn c_nchan_passes_over_the_news_of_a_loss() {
    let redis = Redis::start();
    let relay = Relay::to(&[redis.port()]);
    let ours = start(config(through(&relay)));
    ours.publish("/pub?id=a", "lost");
    relay.cut();
    redis.kill();
    redis.run();
    let theirs = start_c(config(redis.directive()));
    let mut subscriber = theirs.subscribe(EventSource, "a");
    wait_until("its subscription", || redis.listeners("a") == 1);
    relay.lead_to(&[redis.port()]);
    let last = format!("HEXISTS {} current_message", key("a", ""));
    wait_until("the loss to be noted", || redis.query(&last));
    theirs.publish("/pub?id=a", "later");
    subscriber.expect(["later"]);
    assert!(!theirs.log().contains("[error]"));
}
