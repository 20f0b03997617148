//! Directive values.

use nchan_protocol::value::{keyword, parse_count, parse_size};

#[test]
fn sizes_take_a_fraction_and_a_unit() {
    for (text, size) in [
        ("0", 0),
        ("4k", 4096),
        ("1.5M", 1_572_864),
        ("1.5G", 1_610_612_736),
        (".5K", 512),
        ("1.", 1),
        ("1.9", 1),
        ("0.1k", 102),
        ("0.0009765625k", 1),
        ("0.99999999999999999999999g", (1 << 30) - 1),
        ("18446744073709551615", u64::MAX),
    ] {
        assert_eq!(parse_size(text.as_bytes()), Some(size), "{text}");
    }
    for text in [
        "",
        "k",
        ".",
        "-1",
        "1kb",
        "1t",
        "1e3",
        "1.2.3",
        "1 k",
        "17179869184g",
    ] {
        assert_eq!(parse_size(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn counts_are_digits_only() {
    assert_eq!(parse_count(b"0042"), Some(42));
    for text in ["", "+1", "-1", "1k", "1.5", "18446744073709551616"] {
        assert_eq!(parse_count(text.as_bytes()), None, "{text}");
    }
}

#[test]
fn a_keyword_is_the_first_that_starts_with_the_word() {
    let find = |word: &str| keyword(word.as_bytes(), &[("on", 1), ("off", 2), ("oldest", 3)]);
    assert_eq!(["o", "OF", "oldest"].map(find), [Some(1), Some(2), Some(3)]);
    assert_eq!(["", "once", "ff"].map(find), [Some(1), None, None]);
}
