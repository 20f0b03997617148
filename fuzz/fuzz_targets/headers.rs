//! Any text as `Accept`, `TE` or `Origin`: the answers are those of regular expressions written
//! from the same rules. And no text can break out of a header.

#![no_main]

use std::sync::LazyLock;

use libfuzzer_sys::fuzz_target;
use nchan_protocol::http::{accepts, header_safe, is_same_host, te_allows_chunked};
use nchan_protocol::info::Format;
use regex::bytes::Regex;

/// `~` stands for optional white space.
fn regex(pattern: &str) -> Regex {
    Regex::new(&format!("(?i-u){}", pattern.replace('~', r"[ \t\r\n\f]*"))).unwrap()
}

static EVENT_STREAM: LazyLock<Regex> = LazyLock::new(|| regex("text/event-stream"));
static FORMAT: LazyLock<Regex> =
    LazyLock::new(|| regex("(?:^|,)~(?:text|application)/(?:(plain|xml)|(?:x-)?(json|yaml))"));
static CHUNKED: LazyLock<Regex> = LazyLock::new(|| regex("^~chunked~(;|$)"));
static WEIGHT: LazyLock<Regex> = LazyLock::new(|| regex(";~q~(=[^;]*)?(;|$)"));
static ABOVE_ZERO: LazyLock<Regex> =
    LazyLock::new(|| regex(r"^;~q~=~(0*[1-9][0-9]*(\.[0-9]*)?|0*\.0*[1-9][0-9]*)~;?$"));
static OUR_ORIGIN: LazyLock<Regex> = LazyLock::new(|| regex(r"^[^:]*://a\.b\.?(:[0-9]*)?$"));

fuzz_target!(|header: &[u8]| {
    assert_eq!(
        accepts(header, "text/event-stream"),
        EVENT_STREAM.is_match(header)
    );
    assert_eq!(is_same_host(header, b"a.b:80"), OUR_ORIGIN.is_match(header));

    let safe = header_safe(header);
    assert_eq!(safe.len(), header.len());
    for (&before, &after) in header.iter().zip(safe.iter()) {
        assert_eq!(
            after,
            if b"\r\n\0".contains(&before) {
                b' '
            } else {
                before
            }
        );
    }

    let (format, chunked) = (Format::negotiate(header), te_allows_chunked(header));
    // Quotes hide separators, which these expressions do not know.
    if header.contains(&b'"') {
        return;
    }
    let subtype = FORMAT
        .captures(header)
        .and_then(|found| found.get(1).or(found.get(2)));
    let subtype = subtype.map_or(&b"plain"[..], |subtype| subtype.as_bytes());
    assert!(format.content_type().as_bytes()["text/".len()..].eq_ignore_ascii_case(subtype));

    let allows = |coding: &[u8]| {
        CHUNKED.is_match(coding)
            && WEIGHT
                .find(coding)
                .is_none_or(|q| ABOVE_ZERO.is_match(q.as_bytes()))
    };
    assert_eq!(chunked, header.split(|&byte| byte == b',').any(allows));
});
