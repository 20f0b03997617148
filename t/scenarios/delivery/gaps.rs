//! A subscriber who resumes learns that it has missed messages, and only then.

use nchan_t::{Config, Nginx, PUBSUB, Request, Suite, Transport, wait_until};
use serde_json::{Value, json};

const HEADER: &str = "X-Nchan-Gap";
const ENVELOPES: &str = "nchan_subscriber_envelope json;";

pub fn tests(suite: &mut Suite) {
    suite.each(Transport::ALL, the_head_tells_of_a_gap);
    suite.each(
        Transport::STREAMS,
        an_envelope_names_the_channel_with_the_gap,
    );
    suite.test(nobody_is_told_where_that_is_turned_off);
    suite.test(a_page_on_another_origin_can_read_the_header);
    suite.test(expiry_deletion_and_a_restart_leave_gaps_but_a_reload_does_not);
    suite.test(no_id_repeats_after_a_restart_that_keeps_no_file);
}

fn start(directives: &str) -> Nginx {
    let config = Config::new(PUBSUB).server("nchan_message_buffer_length 2;");
    config.server(directives).start()
}

/// Publishes the numbers from 0 to 3, of which the last two stay. Returns their ids.
fn overfill(nginx: &Nginx, channel: &str) -> [String; 4] {
    let target = &*format!("/pub?id={channel}");
    ["0", "1", "2", "3"].map(|body| nginx.publish(target, body).last_message_id)
}

fn has_gap(nginx: &Nginx, channel: &str, id: &str) -> bool {
    let response = nginx.request(format!("/poll?id={channel}&last_event_id={id}"));
    response.header(HEADER).is_some()
}

fn the_head_tells_of_a_gap(transport: Transport) {
    let nginx = start("");
    let ids = overfill(&nginx, "a");
    for (id, next, header) in [
        (&*ids[0], "2", Some("1")),
        (&ids[1], "2", None),
        (&ids[2], "3", None),
        ("", "2", None),
    ] {
        let request = transport.of(&format!("a&last_event_id={id}"));
        let mut subscriber = nginx.subscribe_at(transport, request);
        subscriber.expect([next]);
        assert_eq!(subscriber.head.header(HEADER), header, "after {id}");
    }
}

fn an_envelope_names_the_channel_with_the_gap(transport: Transport) {
    let nginx = start(ENVELOPES);
    nginx.publish("/pub?id=whole", "first");
    let id = nginx
        .subscribe(Transport::EventSource, "quiet,cut,whole")
        .receive()
        .id;
    overfill(&nginx, "cut");
    let request = transport
        .of("quiet,cut,whole")
        .header("Last-Event-ID", id.unwrap());
    let mut subscriber = nginx.subscribe_at(transport, request);
    assert_eq!(subscriber.head.header(HEADER), Some("1"));

    let notice = r#"{"type":"gap","channel":"cut"}"#;
    if transport == Transport::EventSource {
        // The harness skips events without an id.
        let start = subscriber.connection.read_through(b"}\n\n").unwrap();
        assert_eq!(start, Some(format!(": hi\n\ndata: {notice}\n\n").into()));
    } else {
        assert_eq!(subscriber.expect([notice]).id, None);
    }
    let next: Value = serde_json::from_slice(&subscriber.receive().body).unwrap();
    assert_eq!(
        [&next["channel"], &next["data"]],
        [&json!("cut"), &json!("2")]
    );
}

fn nobody_is_told_where_that_is_turned_off() {
    for directives in ["", ENVELOPES] {
        let nginx = start(&format!("{directives} nchan_subscriber_gap_notice off;"));
        let [id, ..] = overfill(&nginx, "a");
        let mut socket = nginx.websocket(format!("/sub?id=a&last_event_id={id}"));
        assert_eq!(socket.handshake.header(HEADER), None);
        assert!(!socket.receive_text().contains("gap"));
    }
}

fn a_page_on_another_origin_can_read_the_header() {
    let nginx = start("");
    let [id, ..] = overfill(&nginx, "a");
    let request = Request::get(format!("/sub?id=a&last_event_id={id}"));
    let response = nginx.request(request.header("Origin", "https://example.com"));
    let exposed = ("Access-Control-Expose-Headers".into(), HEADER.into());
    assert!(response.headers.0.contains(&exposed), "{response:?}");
}

fn expiry_deletion_and_a_restart_leave_gaps_but_a_reload_does_not() {
    let nginx = start(
        "location = /brief { nchan_publisher; nchan_channel_id brief; nchan_message_timeout 1s; }",
    );
    let brief = ["0", "1"].map(|body| nginx.publish("/brief", body).last_message_id);
    let kept = overfill(&nginx, "kept");
    let deleted = overfill(&nginx, "deleted");
    nginx
        .request(Request::delete("/pub?id=deleted"))
        .expect(200);
    nginx.reload();
    wait_until("the messages to expire", || {
        has_gap(&nginx, "brief", &brief[0])
    });
    assert!(!has_gap(&nginx, "brief", &brief[1]));
    assert!(has_gap(&nginx, "deleted", &deleted[2]));
    assert!(!has_gap(&nginx, "kept", &kept[1]));
    assert!(has_gap(&start(""), "kept", &kept[3]));
}

fn no_id_repeats_after_a_restart_that_keeps_no_file() {
    let config = Config::new(PUBSUB).http("nchan_message_temp_path new;");
    let [first, second] = [(); 2].map(|()| {
        let nginx = config.clone().start();
        let id = nginx.publish("/pub?id=a", "").last_message_id;
        nginx.kill_all();
        id
    });
    assert_ne!(first, second);
}
