//! A publish whose idempotency key the channel has seen stores nothing, and is answered like the first.

use nchan_t::Transport::{EventSource, WebSocket};
use nchan_t::{Nginx, Request, Suite, wait_until};
use serde_json::json;
use tempfile::TempDir;

use super::{Site, Store, buffer, config, json_of, keyed, last, post, start_and_wait};

pub fn tests(suite: &mut Suite) {
    suite.each(Store::ALL, a_key_counts_once_in_its_channel);
    suite.test(a_repeat_is_counted_and_makes_no_event);
    suite.test(a_refused_publish_does_not_use_up_its_key);
    suite.test(a_batch_may_have_one_key_for_all);
    suite.test(a_bad_key_or_flag_is_refused);
    suite.test(one_channel_cannot_take_the_room_of_all_keys);
    suite.test(keys_and_the_end_outlive_a_reload_a_resize_and_an_upgrade);
    suite.test(keys_and_the_end_outlive_a_kill_with_storage);
    suite.each(
        [Store::Redis, Store::Nostore],
        a_retry_whose_key_redis_has_evicted_is_told,
    );
    suite.test(a_poller_has_no_gap_when_a_message_with_a_key_expires_in_redis);
    suite.test(a_backup_brings_back_keys_and_the_end);
    suite.test(postgres_drops_a_retry_from_a_server_that_started_later);
    suite.test(postgres_passes_keys_and_the_end_to_a_server_that_starts);
}

fn a_key_counts_once_in_its_channel(store: Store) {
    let site = Site::start(store);
    let neighbour = site.neighbour(store);
    let far = neighbour.as_ref().unwrap_or(&site);

    // Nobody follows this channel, and the other server has never heard its name.
    let first = site.publish(keyed("quiet", "k"), "first");
    for nginx in [&*site, far] {
        for worker in nginx.workers() {
            let again = nginx.publish(keyed("quiet", "k").worker(worker), "again");
            assert_eq!(again.last_message_id, first.last_message_id);
        }
    }

    let mut subscriber = far.subscribe(WebSocket, "a");
    let first = site.publish(keyed("a", "k"), "one");
    site.publish("/pub?id=a", "two");
    let again = site.publish(keyed("a", "\"k\""), "again");
    assert_eq!(again.messages, first.messages);
    assert_eq!(again.last_message_id, first.last_message_id);

    // Commands share the keys of HTTP, and a pipeline may have the same key twice.
    let mut socket = far.commander("/socket");
    for key in ["k", "three", "three", "four"] {
        socket.send(json!({"type": "publish", "channel": "a", "data": key, "key": key}));
    }
    let answers = [(); 4].map(|()| socket.receive());
    assert!(answers.iter().all(|it| it["type"] == "ok"), "{answers:?}");
    let three = subscriber.expect(["one", "two", "three"]);
    subscriber.expect(["four"]);
    if store != Store::Nostore {
        assert_eq!(answers[0]["id"], first.last_message_id);
        assert_eq!(answers[1]["id"], three.id.unwrap());
        assert_eq!(answers[2], answers[1]);
    }

    let items = json!([
        {"channel": "a", "data": "again", "key": "three"},
        {"channels": ["a", "b"], "data": "five", "key": "5"},
        {"channel": "b", "data": "bye", "final": true},
        {"channel": "b", "data": "late"},
    ]);
    let results = post(&site, "/batch", items.clone());
    assert_eq!(results[0]["id"], answers[1]["id"]);
    assert_eq!(results[3]["status"], 409);
    assert_eq!(post(far, "/batch", items)[..2], results[..2]);
    subscriber.expect(["five"]);

    far.request(Request::delete("/pub?id=a")).expect(200);
    subscriber.expect_end();
    let mut subscriber = far.subscribe(WebSocket, "a");
    far.publish(keyed("a", "k"), "anew");
    subscriber.expect(["anew"]);
}

fn a_repeat_is_counted_and_makes_no_event() {
    let nginx = (config().server(
        "nchan_channel_events_channel_id events;
        location = /events { nchan_subscriber; nchan_channel_group meta; nchan_channel_id events; }",
    ))
    .start();
    let first = nginx.request(keyed("a", "k").body("x")).expect(202);
    let again = nginx.request(keyed("a", "k").body("y")).expect(202);
    assert_eq!(again.body, first.body);
    // Of several channels, only those that have not seen the key get the message.
    nginx.publish(keyed("a,b", "k"), "z");
    assert_eq!(nginx.request("/poll?id=b").text(), "z");
    assert_eq!(nginx.info("/pub?id=a").unwrap().messages, 1);
    nginx.wait_for_metrics(&[
        ("published_messages_total", 2),
        ("repeated_publishes_total", 1),
        ("idempotency_keys", 2),
    ]);
    let mut events = nginx.subscribe_at(EventSource, "/events");
    events.expect(["channel_publish a"]);
    assert!(events.receive().text().starts_with("channel_publish "));
    assert!(!events.receive().text().starts_with("channel_publish "));
    nginx.request(Request::delete("/pub?id=a,b")).expect(200);
    nginx.wait_for_metrics(&[("idempotency_keys", 0)]);
}

fn a_refused_publish_does_not_use_up_its_key() {
    let nginx = (config().server(
        "nchan_channel_group_accounting on;
        location = /group { nchan_group_location; nchan_group_max_messages $arg_n; }",
    ))
    .start();
    nginx.request(Request::post("/group?n=1", "")).expect(200);
    let first = nginx.publish(keyed("a", "1"), "one");
    nginx.request(keyed("a", "2")).expect(403);
    assert_eq!(nginx.publish(keyed("a", "1"), "one"), first);
    nginx.request(Request::post("/group?n=2", "")).expect(200);
    assert_eq!(nginx.publish(keyed("a", "2"), "two").messages, 2);
}

fn a_batch_may_have_one_key_for_all() {
    let nginx = config().start();
    nginx.publish(keyed("a", "own"), "0");
    let items = json!([
        {"channel": "a", "data": "again", "key": "own"},
        {"channels": ["a", "b"], "data": "1"},
        {"channel": "a", "data": "2"},
    ]);
    let batch = || Request::post("/batch", items.to_string());
    let send = |key| json_of(&nginx, batch().header("Idempotency-Key", key));
    assert_eq!(send("first"), send("first"));
    send("second");
    nginx
        .request(batch().header("X-Nchan-Final", "1"))
        .expect(400);
    assert_eq!(buffer(&nginx, "a"), ["0", "1", "2", "1", "2"]);
}

fn a_bad_key_or_flag_is_refused() {
    let nginx = config().start();
    let mut socket = nginx.commander("/socket");
    for key in ["", &"k".repeat(256)] {
        let response = nginx.request(keyed("a", &format!("\"{key}\""))).expect(400);
        assert!(response.text().contains("1 to 255 bytes"));
        let answer = socket.ask(json!({"type": "publish", "channel": "a", "data": "", "key": key}));
        assert_eq!(answer["reason"], response.text());
    }
    let response = nginx.request(last("a").header("X-Nchan-Final", "soon"));
    assert!(response.expect(400).text().contains("X-Nchan-Final"));
    let answer = socket.ask(json!({"type": "publish", "channel": "a", "data": "", "final": "no"}));
    assert_eq!(answer["status"], 400);
    assert_eq!(nginx.info("/pub?id=a"), None);

    nginx.publish(last("a").header("x-nchan-final", "False"), "");
    nginx.publish(last("a").header("X-Nchan-Final", "TRUE"), "");
    nginx.request(last("a")).expect(409);

    let preflight = Request::new("OPTIONS", "/pub?id=a")
        .header("Origin", "https://example.com")
        .header(
            "Access-Control-Request-Headers",
            "idempotency-key,x-nchan-final",
        );
    let response = nginx.request(preflight);
    let allowed = response.header("Access-Control-Allow-Headers").unwrap();
    assert!(allowed.ends_with(", Idempotency-Key, X-Nchan-Final"));
}

fn one_channel_cannot_take_the_room_of_all_keys() {
    let nginx = config().http("nchan_shared_memory_size 512k;").start();
    let mut socket = nginx.commander("/socket");
    let mut publish = |key: usize| {
        socket.ask(json!({"type": "publish", "channel": "a", "data": "", "key": key.to_string()}))
    };
    let first = publish(0);
    let refused = (1..10_000).map(&mut publish).find(|it| it["type"] != "ok");
    assert_eq!(refused.unwrap()["status"], 429);
    assert_eq!(publish(0)["id"], first["id"]);
    nginx.publish(keyed("b", "k"), "");
    nginx.publish("/pub?id=a", "");
}

/// Leaves a key whose message is out of the buffer, one that a DELETE has voided, and a channel that
/// has ended. Returns a check of all three.
fn prepare(nginx: &Nginx) -> impl Fn(&Nginx) + use<> {
    let first = nginx.publish(keyed("a", "k"), "first");
    (0..10).for_each(|_| drop(nginx.publish("/pub?id=a", "later")));
    nginx.publish(keyed("deleted", "k"), "old");
    nginx
        .request(Request::delete("/pub?id=deleted"))
        .expect(200);
    nginx.publish(last("ended"), "bye");
    move |nginx| {
        assert_eq!(nginx.publish(keyed("a", "k"), "again"), first);
        nginx.publish(keyed("deleted", "k"), "new");
        assert_eq!(nginx.request("/poll?id=deleted").text(), "new");
        nginx
            .request(Request::delete("/pub?id=deleted"))
            .expect(200);
        expect_ended(nginx);
    }
}

#[track_caller]
fn expect_ended(nginx: &Nginx) {
    nginx
        .request(Request::post("/pub?id=ended", ""))
        .expect(409);
    let mut subscriber = nginx.subscribe(EventSource, "ended");
    subscriber.expect(["bye"]);
    assert!(subscriber.expect_end().contains("204"));
}

fn keys_and_the_end_outlive_a_reload_a_resize_and_an_upgrade() {
    let sized = |size| (config().daemon()).http(format!("nchan_shared_memory_size {size};"));
    let nginx = sized("8m").start();
    let check = prepare(&nginx);
    nginx.reload();
    check(&nginx);
    nginx.reload_with(&sized("16m"));
    nginx.wait_for_handover_to_end();
    check(&nginx);

    let (old, new) = nginx.upgrade_with(&sized("16m"));
    let [old_worker, new_worker] = [old, new].map(|master| nginx.workers_of(master)[0]);
    for (key, one, other) in [("1", old_worker, new_worker), ("2", new_worker, old_worker)] {
        let first = nginx.publish(keyed("both", key).worker(one), "");
        assert_eq!(nginx.publish(keyed("both", key).worker(other), ""), first);
    }
    nginx.stop_master(old);
    check(&nginx);
}

fn keys_and_the_end_outlive_a_kill_with_storage() {
    let directory = TempDir::with_prefix("nchan-t-storage-").unwrap();
    let config = config().http(format!(
        "nchan_storage_path {};",
        directory.path().display()
    ));
    let nginx = config.start();
    let check = prepare(&nginx);
    nginx.kill_all();
    let nginx = config.start();
    check(&nginx);
    nginx.stop();
    check(&config.start());
}

/// The wildcard has lost nothing, and its copy of the retry has a new key.
fn a_retry_whose_key_redis_has_evicted_is_told(store: Store) {
    let site = Site::start_with(store, "nchan_channel_wildcards .;");
    let mut subscribers = ["a.b", "a.*"].map(|id| site.subscribe(EventSource, id));
    site.publish(keyed("a.b", "k"), "first");
    let had = subscribers.each_mut().map(|it| it.expect(["first"]).id);
    for key in site.redis().query::<Vec<String>>("KEYS *a.b}:key:*") {
        site.redis().call(format!("DEL {key}"));
    }
    site.publish(keyed("a.b", "k"), "again");
    for ((subscriber, id), had) in subscribers.iter_mut().zip(["a.b", "a.*"]).zip(had) {
        subscriber.expect_end();
        let resume = EventSource.of(id).header("Last-Event-ID", had.unwrap());
        let mut resumed = site.subscribe_at(EventSource, resume);
        assert!(resumed.head.header("X-Nchan-Gap").is_some(), "{id}");
        resumed.expect(["again"]);
    }
}

fn a_poller_has_no_gap_when_a_message_with_a_key_expires_in_redis() {
    let site = Site::start_with(Store::Redis, "nchan_message_timeout 4s;");
    let redis = site.redis();
    let ttl = || redis.query::<i64>("TTL {channel:/a}");
    let had = site.publish(keyed("a", "1"), "one").last_message_id;
    assert!(ttl() > 5, "the channel outlasts its message");
    let poll = || site.request(Request::get("/poll?id=a").header("Last-Event-ID", &had));
    poll().expect(304);
    wait_until("the poller to be counted out", || {
        redis.query::<Option<u32>>("HGET {channel:/a} subscribers") == Some(0)
    });
    // The first poll may have kept the channel for many minutes. Let those be nearly over.
    redis.call("EXPIRE {channel:/a} 3");
    wait_until("the message to expire", || {
        poll().expect(304);
        !redis.query::<bool>(format!("EXISTS {{channel:/a}}:msg:{had}"))
    });
    site.publish(keyed("a", "2"), "two");
    wait_until("the next message", || {
        let response = poll();
        assert_eq!(response.header("X-Nchan-Gap"), None);
        response.text() == "two"
    });
}

fn a_backup_brings_back_keys_and_the_end() {
    let site = Site::start(Store::Backup);
    let first = site.publish(keyed("a", "k"), "first");
    site.publish(last("ended"), "bye");
    let redis = site.redis();
    wait_until("the copies", || {
        redis.buffer("a").len() + redis.buffer("ended").len() == 2
    });
    site.stop();
    let nginx = start_and_wait(&site.config);
    assert_eq!(nginx.publish(keyed("a", "k"), "again"), first);
    expect_ended(&nginx);
}

fn postgres_drops_a_retry_from_a_server_that_started_later() {
    let site = Site::start_with(Store::Postgres, "nchan_channel_wildcards .;");
    let mut subscriber = site.subscribe(WebSocket, "a.b");
    let mut wildcard = site.subscribe(WebSocket, "a.*");
    site.publish(keyed("a.b", "k"), "one");
    let later = start_and_wait(&site.config);
    later.publish(keyed("a.b", "k"), "one");
    let id = later.publish("/pub?id=a.b", "two").last_message_id;
    assert_eq!(subscriber.expect(["one", "two"]).id, Some(id));
    wildcard.expect(["one", "two"]);
}

fn postgres_passes_keys_and_the_end_to_a_server_that_starts() {
    let site = Site::start(Store::Postgres);
    let first = site.publish(keyed("a", "k"), "one");
    site.publish(last("ended"), "bye");
    // These take several pages.
    let publish_many = |nginx: &Nginx| {
        let item = |key: usize| json!({"channel": "b", "data": "", "key": key.to_string()});
        let batch = |n: usize| post(nginx, "/batch", Vec::from_iter((n..n + 500).map(item)));
        let results = (0..3000).step_by(500).flat_map(batch);
        Vec::from_iter(results.map(|it| it["id"].as_str().unwrap().to_owned()))
    };
    let ids = publish_many(&site);

    // As in a rolling restart: the subscriber moves, and the only server that heard all this stops.
    let later = start_and_wait(&site.config);
    let id = later.publish("/pub?id=a", "two").last_message_id;
    site.stop();
    let resume = Request::get("/sub?id=a").header("Last-Event-ID", &id);
    let mut subscriber = later.try_subscribe(WebSocket, &resume).unwrap();
    assert_eq!(subscriber.head.header("X-Nchan-Gap"), None);
    let retry = later.publish(keyed("a", "k"), "one");
    later.publish("/pub?id=a", "three");
    subscriber.expect(["three"]);
    assert_eq!(retry, first);
    later
        .request(Request::post("/pub?id=ended", ""))
        .expect(409);
    assert_eq!(publish_many(&later), ids);
}
