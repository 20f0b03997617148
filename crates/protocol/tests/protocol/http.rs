//! Header values.

use std::time::{Duration, UNIX_EPOCH};

use nchan_protocol::http::*;

use crate::text;

#[test]
fn accept_must_name_the_type_itself() {
    assert!(accepts(
        b"text/html, Text/Event-Stream;q=0.5",
        "text/event-stream"
    ));
    assert!(!accepts(b"text/*, */*", "text/event-stream"));
    assert!(!accepts(b"", "multipart/mixed"));
}

#[test]
fn te_allows_chunked_unless_its_weight_is_zero() {
    for te in [
        "CHUNKED",
        "trailers, chunked",
        "chunked, trailers",
        "chunked;q=1",
        "chunked ; Q=0.001",
    ] {
        assert!(te_allows_chunked(te.as_bytes()), "{te}");
    }
    for te in [
        "",
        "trailers",
        "unchunked",
        "chunked;q=0",
        "chunked;q=0.000, gzip;q=1",
        "chunked;q=-1",
    ] {
        assert!(!te_allows_chunked(te.as_bytes()), "{te}");
    }
}

#[test]
fn an_upgrade_needs_both_headers() {
    assert!(is_websocket_upgrade(b"keep-alive, Upgrade", b"WebSocket"));
    assert!(!is_websocket_upgrade(b"keep-alive", b"websocket"));
    assert!(!is_websocket_upgrade(b"upgrade", b"h2c"));
}

#[test]
fn listed_origins_match_exactly() {
    let list = b"https://a.test  https://b.test\nhttps://c.test";
    assert!(origin_listed(list, b"https://b.test") && origin_listed(list, b"https://c.test"));
    for origin in [
        "",
        "*",
        "https://b",
        "https://b.test.c.test",
        "http://a.test",
    ] {
        assert!(!origin_listed(list, origin.as_bytes()), "{origin}");
    }
    assert!(origin_listed(b"https://a.test *", b"null"));
}

#[test]
fn the_same_host_may_differ_in_case_scheme_and_port_only() {
    for (origin, host, same) in [
        ("https://a.test", "a.test", true),
        ("http://A.test:8080", "a.TEST:443", true),
        ("http://a.test.", "a.test", true),
        ("http://[::1]:80", "[::1]", true),
        ("http://[::1]", "[::1]:81", true),
        ("http://[::1]", "[::2]", false),
        ("null", "null", false),
        ("a.test", "a.test", false),
        ("file://", "", false),
        ("https://b.a.test", "a.test", false),
        ("https://a.test.b.test", "a.test", false),
        ("https://a.test:80@b.test", "a.test", false),
    ] {
        assert_eq!(
            is_same_host(origin.as_bytes(), host.as_bytes()),
            same,
            "{origin} {host}"
        );
    }
}

#[test]
fn percent_decoding_leaves_other_text_alone() {
    assert_eq!(&*percent_decode(b"7%3A0%2c%5B1%5D+%zz%4"), b"7:0,[1]+%zz%4");
}

#[test]
fn a_header_value_cannot_leave_its_line() {
    assert_eq!(
        &*header_safe(b"a\r\nSet-Cookie: b\0\t\xff"),
        b"a  Set-Cookie: b \t\xff"
    );
}

#[test]
fn every_day_is_written_as_httpdate_writes_it() {
    for time in (0..u32::MAX).step_by(86_399).chain([u32::MAX]) {
        let expected = httpdate::fmt_http_date(UNIX_EPOCH + Duration::from_secs(time.into()));
        assert_eq!(text(|out| out.extend(http_date(time))), expected);
    }
}
