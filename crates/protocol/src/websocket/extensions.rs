//! Choosing among the compression extensions that a client offers.
//!
//! A message is compressed once for all subscribers, so the server's window is not negotiable,
//! and it never uses context from earlier messages.

use crate::text::{Parameter, items, name_and_parameters, write_all, write_number};

/// The compression extension in use on a connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None,
    /// `permessage-deflate`.
    PerMessage,
    /// Its forerunners, `deflate-frame` and `x-webkit-deflate-frame`.
    PerFrame,
}

/// In order of preference.
const EXTENSIONS: [(&[u8], Compression); 3] = [
    (b"permessage-deflate", Compression::PerMessage),
    (b"x-webkit-deflate-frame", Compression::PerFrame),
    (b"deflate-frame", Compression::PerFrame),
];

/// The first offer of the best extension that can be met, and the header that accepts it.
pub(super) fn negotiate(offers: &[u8], window_bits: u8) -> Option<(Compression, Vec<u8>)> {
    EXTENSIONS.into_iter().find_map(|(extension, compression)| {
        items(offers, b',')
            .map(name_and_parameters)
            .filter(|(name, _)| name.eq_ignore_ascii_case(extension))
            .find_map(|(_, parameters)| {
                let mut answer = extension.to_vec();
                if compression == Compression::PerMessage {
                    answer_per_message(parameters, window_bits, &mut answer)?;
                } else {
                    answer_per_frame(parameters, window_bits, &mut answer)?;
                }
                Some((compression, answer))
            })
    })
}

/// RFC 7692 section 7 has an offer declined for an unknown, repeated or invalid parameter.
fn answer_per_message<'a>(
    parameters: impl Iterator<Item = Parameter<'a>>,
    window_bits: u8,
    answer: &mut Vec<u8>,
) -> Option<()> {
    const KEYS: [&[u8]; 4] = [
        b"server_no_context_takeover",
        b"client_no_context_takeover",
        b"server_max_window_bits",
        b"client_max_window_bits",
    ];
    let mut offered = [None; 4];
    for (key, value) in parameters {
        let known = KEYS
            .iter()
            .position(|known| key.eq_ignore_ascii_case(known))?;
        if offered[known].replace(value).is_some() {
            return None;
        }
    }
    let [server_context, client_context, server_window, client_window] = offered;
    for (key, offered) in KEYS.into_iter().zip([server_context, client_context]) {
        match offered {
            Some(Some(_)) => return None,
            Some(None) => write_all([b"; ", key], answer),
            None => {}
        }
    }
    if let Some(limit) = server_window {
        accept_window(KEYS[2], limit?, window_bits, answer)?;
    }
    if let Some(Some(limit)) = client_window {
        accept_window(KEYS[3], limit, parse_window_bits(limit)?, answer)?;
    }
    Some(())
}

/// The drafts have unknown parameters ignored, and `no_context_takeover` needs no answer.
fn answer_per_frame<'a>(
    mut parameters: impl Iterator<Item = Parameter<'a>>,
    window_bits: u8,
    answer: &mut Vec<u8>,
) -> Option<()> {
    const KEY: &[u8] = b"max_window_bits";
    match parameters.find(|(key, _)| key.eq_ignore_ascii_case(KEY)) {
        Some((_, Some(limit))) => accept_window(KEY, limit, window_bits, answer),
        _ => Some(()),
    }
}

/// Answers `key=bits`, if that is within the offered `limit`.
fn accept_window(key: &[u8], limit: &[u8], bits: u8, answer: &mut Vec<u8>) -> Option<()> {
    (bits <= parse_window_bits(limit)?).then(|| {
        write_all([b"; ", key, b"="], answer);
        write_number(bits, answer);
    })
}

fn parse_window_bits(value: &[u8]) -> Option<u8> {
    match *value {
        [digit @ (b'8' | b'9')] => Some(digit - b'0'),
        [b'1', digit @ b'0'..=b'5'] => Some(10 + digit - b'0'),
        _ => None,
    }
}
