//! The `nchan` package from npm, in Chromium.

use std::fs;

use nchan_t::{Browser, Config, PUBSUB, Suite, repository};
use serde_json::json;

/// As the client names them.
const TRANSPORTS: [&str; 3] = ["websocket", "eventsource", "longpoll"];

pub fn tests(suite: &mut Suite) {
    suite.test(the_npm_client_receives_and_resumes);
}

fn the_npm_client_receives_and_resumes() {
    let client = fs::read(repository().join("t/node_modules/nchan/NchanSubscriber.js"));
    let nginx = Config::new(PUBSUB)
        .file("html/client.js", client.expect("`npm ci` has run in t/"))
        .file("html/index.html", "<script src=client.js></script>")
        .start();
    let browser = Browser::open(&nginx.url("/"));

    for transport in TRANSPORTS {
        let publisher = &*format!("/pub?id={transport}");
        let publish = |body| json!([body, nginx.publish(publisher, body).last_message_id]);
        // With `reconnect: "session"` the client keeps its position across page loads.
        let start = format!(
            "window.received = [];
             window.client = new NchanSubscriber('{}', {{ subscriber: '{transport}', reconnect: 'session' }});
             client.on('message', (body, meta) => received.push([body, meta.id]));
             client.start();",
            nginx.url(&format!("/sub?id={transport}")),
        );

        let stored = publish("stored");
        browser.run(&start);
        nginx.wait_for_subscribers(publisher, 1);
        let live = publish("live\nin two lines");
        browser.wait_for("received", json!([stored, live]));

        browser.run("client.stop()");
        nginx.wait_for_subscribers(publisher, 0);
        let missed = publish("while stopped");
        browser.run("client.start()");
        browser.wait_for("received", json!([stored, live, missed]));

        // The client's long-poller does not ask for the position that an earlier page left.
        if transport == "longpoll" {
            continue;
        }
        browser.run("location.reload()");
        nginx.wait_for_subscribers(publisher, 0);
        let missed = publish("while the page was gone");
        browser.run(&start);
        browser.wait_for("received", json!([missed]));
        browser.run("client.stop()");
    }
}
