//! `nchan_dashboard`, in Chromium.

use nchan_t::{Browser, Config, PUBSUB, Request, Suite, Transport, letters, wait_until};
use serde_json::json;

pub fn tests(suite: &mut Suite) {
    suite.test(the_page_follows_live_traffic);
    suite.test(the_demo_serves_all_three);
}

/// An expression for the texts of some elements.
pub fn texts(selector: &str) -> String {
    format!("[...document.querySelectorAll('{selector}')].map(it => it.textContent)")
}

fn the_page_follows_live_traffic() {
    let nginx = Config::new(PUBSUB)
        .server("location = /dashboard { nchan_dashboard; }")
        .server("location = /named { nchan_publisher; nchan_channel_id $http_x_id; }")
        .start();
    let browser = Browser::open(&nginx.url("/dashboard"));
    let shows = |selector, expected| browser.wait_for(&texts(selector), expected);
    shows("#status, #subscribers b", json!(["live", "0"]));

    let _subscribers = [
        Transport::WebSocket,
        Transport::WebSocket,
        Transport::EventSource,
    ]
    .map(|transport| nginx.subscribe(transport, "news"));
    shows("#subscribers b", json!(["3"]));
    shows(
        "#transports dt, #transports dd",
        json!(["websocket", "2", "eventsource", "1"]),
    );

    let are_moving = "return ['published', 'delivered', 'delay'].every(id =>
        parseFloat(document.querySelector(`#${id} b`).textContent) > 0 &&
        document.querySelector(`#${id} .line`).getBBox().width > 0)";
    let mut published = 0;
    wait_until("the rates to be drawn", || {
        nginx.publish("/pub?id=news", "x");
        published += 1;
        browser.run(are_moving) == true
    });
    let notes = [published, 3 * published].map(|count| format!("0 B/s · {count}\u{a0}in\u{a0}all"));
    shows("#published .note, #delivered .note", json!(notes));

    let markup = "<img src=x onerror=\"document.title='ran'\"></script>&amp;";
    nginx.publish(Request::get("/named").header("X-Id", markup), letters(9000));
    shows("#list code", json!([markup, "news"]));
    browser.click("label:has([value=subscribers])");
    shows("#list code", json!(["news", markup]));
    browser.type_in("#prefix", "<img s");
    shows("#list code", json!([markup]));
    assert_eq!(browser.run("return document.images.length"), 0);

    nginx
        .request(Request::post("/sub?id=news", "x"))
        .expect(403);
    shows("#refusals dt, #refusals dd", json!(["forbidden", "1"]));

    let asked = "return [...new Set(performance.getEntriesByType('resource').map(it => it.name.split('?')[0]))]";
    assert_eq!(browser.run(asked), json!([nginx.url("/dashboard")]));
    nginx.stop();
    shows("#status", json!(["no answer"]));
}

fn the_demo_serves_all_three() {
    let nginx = Config::example("demo.conf").start();
    nginx.publish("/pub?id=demo", "hello");
    for (name, text) in [
        ("dashboard", "<h2>Top channels</h2>"),
        ("metrics", "\nnchan_published_messages_total 1\n"),
        ("channels", "\"id\":\"demo\""),
    ] {
        let page = nginx.request(format!("/admin/{name}")).expect(200).text();
        assert!(page.contains(text), "{page}");
    }
}
