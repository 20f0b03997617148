//! The values of HTTP headers: what a request's mean, and what may go into a response's.

use std::borrow::Cow;

use crate::text::{
    contains_ignore_case, is_digits, items, name_and_parameters, split_once, write_all,
};

/// Whether an `Accept` header mentions `media_type`. Wildcards do not count.
pub fn accepts(accept: &[u8], media_type: &str) -> bool {
    contains_ignore_case(accept, media_type.as_bytes())
}

/// Whether a `TE` header lists `chunked` with no q-value, or one above 0.
pub fn te_allows_chunked(te: &[u8]) -> bool {
    items(te, b',')
        .map(name_and_parameters)
        .any(|(name, mut parameters)| {
            name.eq_ignore_ascii_case(b"chunked")
                && parameters
                    .find(|(key, _)| key.eq_ignore_ascii_case(b"q"))
                    .is_none_or(|(_, weight)| weight.is_some_and(is_above_zero))
        })
}

fn is_above_zero(weight: &[u8]) -> bool {
    let (whole, fraction) = split_once(weight, b'.').unwrap_or((weight, b""));
    is_digits(whole)
        && is_digits(fraction)
        && weight.iter().any(|digit| matches!(digit, b'1'..=b'9'))
}

/// Whether the `Connection` and `Upgrade` headers ask for a WebSocket.
pub fn is_websocket_upgrade(connection: &[u8], upgrade: &[u8]) -> bool {
    upgrade.eq_ignore_ascii_case(b"websocket") && contains_ignore_case(connection, b"upgrade")
}

/// Whether a space-separated list holds `origin` or `*`.
pub fn origin_listed(list: &[u8], origin: &[u8]) -> bool {
    list.split(u8::is_ascii_whitespace)
        .any(|entry| entry == b"*" || (!entry.is_empty() && entry == origin))
}

/// Whether an `Origin` header names the same host as a `Host` header, on any scheme and port.
pub fn is_same_host(origin: &[u8], host: &[u8]) -> bool {
    let authority = split_once(origin, b':').and_then(|(_, rest)| rest.strip_prefix(b"//"));
    match (authority.map(host_name), host_name(host)) {
        (Some(theirs), ours) => !ours.is_empty() && theirs.eq_ignore_ascii_case(ours),
        (None, _) => false,
    }
}

/// Drops the port and a final dot. An IPv6 literal ends in `]`, so none of it passes for a port.
fn host_name(authority: &[u8]) -> &[u8] {
    let name = match memchr::memrchr(b':', authority) {
        Some(colon) if is_digits(&authority[colon + 1..]) => &authority[..colon],
        _ => authority,
    };
    name.strip_suffix(b".").unwrap_or(name)
}

/// Decodes `%XX`. A `+`, and a `%` that starts no escape, stay as they are.
pub fn percent_decode(text: &[u8]) -> Cow<'_, [u8]> {
    percent_encoding::percent_decode(text).into()
}

/// Turns CR, LF and NUL into spaces, so that `value` cannot leave its line.
pub fn header_safe(value: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr3(b'\r', b'\n', 0, value).is_none() {
        return Cow::Borrowed(value);
    }
    let safe = |&byte| {
        if matches!(byte, b'\r' | b'\n' | 0) {
            b' '
        } else {
            byte
        }
    };
    value.iter().map(safe).collect()
}

/// Appends a line of `label`, `value` and `end`, unless there is no value.
#[inline]
pub(crate) fn write_field(label: &[u8], value: &[u8], end: &[u8], out: &mut Vec<u8>) {
    if !value.is_empty() {
        write_all([label, &header_safe(value), end], out);
    }
}

/// A Unix time as in `Sun, 06 Nov 1994 08:49:37 GMT`.
pub fn http_date(time: u32) -> [u8; 29] {
    const WEEKDAYS: &[u8] = b"ThuFriSatSunMonTueWed";
    const MONTHS: &[u8] = b"MarAprMayJunJulAugSepOctNovDecJanFeb";
    let (days, seconds) = (time / 86_400, time % 86_400);

    // Neri and Schneider's calendar arithmetic. Years start in March, so a leap day comes last.
    let quarter_days = 4 * (days + 719_468) + 3;
    let in_century = (quarter_days % 146_097) | 3;
    let day_of_year = in_century % 1461 / 4;
    let month = (5 * day_of_year + 2) / 153;
    let day = day_of_year - (153 * month + 2) / 5 + 1;
    let year = quarter_days / 146_097 * 100 + in_century / 1461 + u32::from(month >= 10);

    let mut date = *b"Www, dd Mmm yyyy hh:mm:ss GMT";
    date[..3].copy_from_slice(&WEEKDAYS[(days % 7 * 3) as usize..][..3]);
    date[8..11].copy_from_slice(&MONTHS[(month * 3) as usize..][..3]);
    let (hour, minute, second) = (seconds / 3600, seconds / 60 % 60, seconds % 60);
    for (at, number) in [
        (5, day),
        (12, year / 100),
        (14, year % 100),
        (17, hour),
        (20, minute),
        (23, second),
    ] {
        date[at] = b'0' + (number / 10) as u8;
        date[at + 1] = b'0' + (number % 10) as u8;
    }
    date
}
