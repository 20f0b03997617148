//! The syntax of directive values, where it differs from nginx's own.

use crate::text::{is_digits, split_once, strip_prefix_ignore_case};

/// Reads a number of bytes such as `512`, `4k` or `1.5G`, rounding down.
pub fn parse_size(text: &[u8]) -> Option<u64> {
    let (number, unit) = match text {
        [number @ .., b'k' | b'K'] => (number, 1 << 10),
        [number @ .., b'm' | b'M'] => (number, 1 << 20),
        [number @ .., b'g' | b'G'] => (number, 1 << 30),
        number => (number, 1),
    };
    let (whole, fraction) = split_once(number, b'.').unwrap_or((number, b""));
    let whole = match whole {
        [] if !fraction.is_empty() => 0,
        whole => parse_count(whole)?,
    };
    if !is_digits(fraction) {
        return None;
    }
    let part = fraction.iter().rfold(0, |part, digit| {
        (u64::from(digit - b'0') * unit + part) / 10
    });
    whole.checked_mul(unit)?.checked_add(part)
}

/// Reads decimal digits, and nothing else.
pub fn parse_count(text: &[u8]) -> Option<u64> {
    if text.is_empty() || !is_digits(text) {
        return None;
    }
    text.iter().try_fold(0u64, |count, digit| {
        count.checked_mul(10)?.checked_add(u64::from(digit - b'0'))
    })
}

/// The first entry of `table` whose name starts with `word`, in any case.
pub fn keyword<T: Copy>(word: &[u8], table: &[(&str, T)]) -> Option<T> {
    table
        .iter()
        .find_map(|&(name, value)| strip_prefix_ignore_case(name.as_bytes(), word).map(|_| value))
}
