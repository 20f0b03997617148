//! The small steps that parsers and encoders share.

#[inline]
pub fn write_number(number: impl itoa::Integer, out: &mut Vec<u8>) {
    // A copy of unknown length is a call, which takes longer than most numbers' digits do.
    match *itoa::Buffer::new().format(number).as_bytes() {
        [digit] => out.push(digit),
        [first, second] => out.extend_from_slice(&[first, second]),
        // A Unix second.
        ref digits if let Ok(ten) = <&[u8; 10]>::try_from(digits) => out.extend_from_slice(ten),
        ref digits => out.extend_from_slice(digits),
    }
}

#[inline]
pub fn write_all<const N: usize>(pieces: [&[u8]; N], out: &mut Vec<u8>) {
    for piece in pieces {
        out.extend_from_slice(piece);
    }
}

/// Puts a length or another short header in front of the bytes that it describes.
pub fn insert(at: usize, header: &[u8], out: &mut Vec<u8>) {
    let end = out.len();
    out.extend_from_slice(header);
    out.copy_within(at..end, at + header.len());
    out[at..at + header.len()].copy_from_slice(header);
}

pub fn is_digits(text: &[u8]) -> bool {
    text.iter().all(u8::is_ascii_digit)
}

#[inline]
pub fn is_utf8(text: &[u8]) -> bool {
    simdutf8::basic::from_utf8(text).is_ok()
}

pub fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

pub fn strip_prefix_ignore_case<'a>(text: &'a [u8], prefix: &[u8]) -> Option<&'a [u8]> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    start.eq_ignore_ascii_case(prefix).then_some(rest)
}

pub fn contains_ignore_case(text: &[u8], word: &[u8]) -> bool {
    word.is_empty()
        || text
            .windows(word.len())
            .any(|window| window.eq_ignore_ascii_case(word))
}

/// The trimmed, non-empty items of a list in a header. A quoted string may hold the separator.
pub fn items(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut quoted, mut escaped) = (false, false);
    list.split(move |&byte| {
        let literal = escaped;
        escaped = quoted && !literal && byte == b'\\';
        quoted ^= !literal && byte == b'"';
        !quoted && byte == separator
    })
    .map(<[u8]>::trim_ascii)
    .filter(|item| !item.is_empty())
}

/// A `key` or `key=value` in a header, the value without its quotes.
pub type Parameter<'a> = (&'a [u8], Option<&'a [u8]>);

/// Takes `name; key=value; key` apart.
pub fn name_and_parameters(item: &[u8]) -> (&[u8], impl Iterator<Item = Parameter<'_>>) {
    let (name, parameters) = split_once(item, b';').unwrap_or((item, b""));
    let parameters = items(parameters, b';').map(|parameter| match split_once(parameter, b'=') {
        Some((key, value)) => match value.trim_ascii() {
            [b'"', value @ .., b'"'] | value => (key.trim_ascii(), Some(value)),
        },
        None => (parameter, None),
    });
    (name.trim_ascii(), parameters)
}
