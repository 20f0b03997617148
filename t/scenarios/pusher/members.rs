//! Members, watchlists, and what the API tells of them.

use nchan_t::{Config, Nginx, Request, Suite, wait_until};
use serde_json::{Value, json};

use super::client::{Socket, URL, get, signed, trigger};
use super::fleet::{Fleet, app};
use crate::stores::Store;

pub fn tests(suite: &mut Suite) {
    suite.each(
        [Store::Cluster, Store::Nostore],
        members_and_events_cross_servers,
    );
    suite.test(a_member_who_is_back_in_time_has_not_left);
    suite.test(the_api_lists_many_channels_of_one_app);
    suite.test(a_signed_in_socket_is_a_user_of_the_apps_group);
    suite.test(a_long_watchlist_is_cut);
}

/// The official clients' tests have the other stores.
fn members_and_events_cross_servers(store: Store) {
    let fleet = Fleet::start(store, |config| config.server(app("client_events", "")));
    let [mut ann, mut bob] = fleet.ends().map(Socket::open);
    ann.join("presence-a", "ann");
    let both = json!({"users": [{"id": "ann"}]});
    wait_until("ann", || {
        get(fleet.ends()[1], "/channels/presence-a/users", "") == both
    });
    assert_eq!(bob.join("presence-a", "bob"), json!(["ann", "bob"]));
    assert_eq!(
        ann.expect("pusher_internal:member_added"),
        json!({"user_id": "bob", "user_info": null})
    );
    bob.whisper("presence-a", json!(1));
    assert_eq!(ann.receive()["user_id"], "bob");
    trigger(fleet.ends()[0], "presence-a", "next");
    assert_eq!(bob.expect("event"), "next");
}

fn a_member_who_is_back_in_time_has_not_left() {
    // A worker would otherwise wait out the grace time before it exits.
    let config = Config::new(app("", "nchan_presence_grace 1m;"));
    let nginx = config.main("worker_shutdown_timeout 100ms;").start();
    let [mut ann, mut bob, mut again] = [&nginx; 3].map(Socket::open);
    ann.join("presence-a", "ann");
    bob.join("presence-a", "bob");
    ann.expect("pusher_internal:member_added");
    drop(bob);
    nginx.wait_for_metrics(&[("pusher_sockets", 2)]);
    again.join("presence-a", "bob");
    // A repeated subscription gets the list again.
    assert_eq!(ann.join("presence-a", "ann"), json!(["ann", "bob"]));

    let mut cat = Socket::open(&nginx);
    cat.join("presence-a", "cat");
    assert_eq!(ann.expect("pusher_internal:member_added")["user_id"], "cat");
    cat.send("pusher:unsubscribe", json!({"channel": "presence-a"}));
    assert_eq!(
        ann.expect("pusher_internal:member_removed")["user_id"],
        "cat"
    );
}

fn the_api_lists_many_channels_of_one_app() {
    let nginx = Nginx::start(app("", ""));
    let open = |&worker| Socket::open_at(&nginx, Request::get(URL).worker(worker));
    let workers = nginx.workers();
    let mut sockets: Vec<_> = workers.iter().map(open).collect();
    (0..300).for_each(|number| sockets[number % 2].subscribe(&format!("a{number}")));
    sockets[0].subscribe("a1");
    let mut stranger = Socket::open_at(&nginx, "/app/other-key?protocol=7");
    stranger.subscribe("a1");
    stranger.subscribe("b");
    // Each worker hears of the other's subscriptions in its own time.
    for worker in workers {
        wait_until("all channels", || {
            let answer = nginx.request(signed("/channels", "", "").worker(worker));
            let answer: Value = answer.expect(200).text().parse().unwrap();
            answer["channels"].as_object().unwrap().len() == 300
        });
    }
    let list = |query| get(&nginx, "/channels", query)["channels"].take();
    assert_eq!(list("&filter_by_prefix=a299"), json!({"a299": {}}));
    assert_eq!(get(&nginx, "/channels/b", ""), json!({"occupied": false}));
    assert_eq!(
        get(&nginx, "/channels/cache-b", "&info=cache"),
        json!({"occupied": false, "cache": null})
    );

    let body = json!({"name": "e", "data": "", "channels": ["a1", "presence-b"], "info": "user_count,subscription_count"});
    let counts = r#"{"channels":{"a1":{"subscription_count":2},"presence-b":{"user_count":0,"subscription_count":0}}}"#;
    wait_until("the counts", || {
        nginx
            .request(signed("/events", "", &body.to_string()))
            .text()
            == counts
    });
}

fn a_signed_in_socket_is_a_user_of_the_apps_group() {
    let control =
        "location = /control { nchan_user_control; nchan_user ann; nchan_channel_group 1; }";
    let nginx = Nginx::start(app("", "") + control);
    let mut socket = Socket::on(&nginx, "private-a");
    socket.ask_to_sign_in(json!({"id": "ann"}));
    socket.expect("pusher:signin_success");
    nginx.request(Request::delete("/control?channel=private-a"));
    socket.expect_refusal(403);
    trigger(&nginx, "private-a", "not for ann");
    socket.sync();
    nginx.request(Request::delete("/control"));
    socket.expect_error(4009);
    socket.raw.expect_close(4009);
    nginx.wait_for_metrics(&[
        ("user_connections", 0),
        ("pusher_events_total{source=api}", 1),
    ]);
}

fn a_long_watchlist_is_cut() {
    let nginx = Nginx::start(app("", ""));
    let [mut watcher, mut unwatched, mut watched] = [&nginx; 3].map(Socket::open);
    watcher.ask_to_sign_in(json!({"id": "watcher", "watchlist": Vec::from_iter(1..=101)}));
    watcher.expect("pusher:signin_success");
    watcher.expect_error(4302);
    for (socket, id) in [(&mut unwatched, "101"), (&mut watched, "100")] {
        socket.ask_to_sign_in(json!({"id": id}));
        socket.expect("pusher:signin_success");
    }
    let online = json!({"events": [{"name": "online", "user_ids": ["100"]}]});
    assert_eq!(watcher.expect("pusher_internal:watchlist_events"), online);
}
