//! Real clients in Chromium: the demo page, and the `nchan` package from npm.

use std::fs;

use nchan_t::{Browser, Config, PUBSUB, Suite, repository};
use serde_json::json;

/// As both the demo page and the npm client name them.
const TRANSPORTS: [&str; 3] = ["websocket", "eventsource", "longpoll"];

pub fn tests(suite: &mut Suite) {
    suite.test(the_demo_page_publishes_and_receives);
    suite.test(the_npm_client_receives_and_resumes);
}

fn the_demo_page_publishes_and_receives() {
    let root = format!("root {:?};", repository().join("nginx-conf/demo"));
    let nginx = Config::example_with("demo.conf", &[("root demo;", &root)])
        .http("types { text/html html; text/css css; text/javascript js; }")
        .start();
    let mut expected = vec!["stored before the page opened".to_owned()];
    nginx.publish("/pub?id=demo", &expected[0]);

    let browser = Browser::open(&nginx.url("/"));
    let shown = "[...document.querySelectorAll('#messages span')].map(span => span.textContent)";
    browser.wait_for(shown, json!(expected));

    // Each switch resumes, so the list neither repeats nor misses a message.
    for transport in TRANSPORTS {
        browser.click(&format!("option[value={transport}]"));
        browser.wait_for("document.querySelector('#status').value", json!("live"));

        let published = format!("<b>markup stays text</b>\n\nover {transport} ✓");
        nginx.publish("/pub?id=demo", &published);
        let typed = format!("typed for {transport}");
        browser.type_in("#text", &format!("{typed}\n"));
        expected.extend([published, typed]);
        browser.wait_for(shown, json!(expected));
    }

    nginx.publish("/pub?id=demo2", "on another channel");
    browser.type_in("#channel", "2\n");
    browser.wait_for(shown, json!(["on another channel"]));
    let curl = format!("curl -d 'Hello, world' '{}'", nginx.url("/pub?id=demo2"));
    browser.wait_for("document.querySelector('#curl').textContent", json!(curl));
    nginx.wait_for_subscribers("/pub?id=demo", 0);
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
