//! What PostgreSQL calls a channel.

use std::fmt::Write;

use sha2::{Digest, Sha256};

use crate::interface::Channel;

/// The most bytes in an identifier. `LISTEN` would cut a longer one short.
pub const MAX_NAME: usize = 63;
const HASH_DIGITS: usize = 32;
/// After the namespace and `#`, the name of the channel that carries control messages.
const CONTROL_CHANNEL: &str = "nchan";

/// The prefix of all of an upstream's channel names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace(String);

impl Default for Namespace {
    fn default() -> Self {
        Self("nchan:".into())
    }
}

impl Namespace {
    /// The longest that leaves room for a hash.
    pub const MAX: usize = MAX_NAME - 1 - HASH_DIGITS;

    /// `None` if it is not text, or is longer than [`Self::MAX`].
    pub fn new(prefix: &[u8]) -> Option<Self> {
        let prefix = as_text(prefix).filter(|prefix| prefix.len() <= Self::MAX)?;
        Some(Self(prefix.into()))
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// A name that no channel has.
    pub(super) fn control_channel(&self) -> String {
        format!("{}#{CONTROL_CHANNEL}", self.0)
    }

    /// Another such name. It looks like a hash, so version 0.1.0 gives it to no channel either.
    pub(super) fn keys_channel(&self) -> String {
        format!("{}#{:0HASH_DIGITS$}", self.0, 0)
    }

    /// No two channels get the same name.
    pub(super) fn name(&self, Channel { group, id }: Channel) -> String {
        // A group has no slash, so the first one always ends the group, even an empty one.
        let path = match group.is_empty() && !id.contains(&b'/') {
            true => id,
            false => &[group, b"/", id].concat(),
        };
        let fits = (1..=MAX_NAME).contains(&(self.0.len() + path.len()));
        match as_text(path) {
            Some(path) if fits && !is_reserved(path) => [&self.0, path].concat(),
            _ => {
                let mut name = format!("{}#", self.0);
                for byte in &Sha256::digest(path)[..HASH_DIGITS / 2] {
                    write!(name, "{byte:02x}").expect("a String takes any write");
                }
                name
            }
        }
    }
}

fn is_reserved(path: &str) -> bool {
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    path.strip_prefix('#').is_some_and(|rest| {
        rest == CONTROL_CHANNEL || (rest.len() == HASH_DIGITS && rest.bytes().all(is_digit))
    })
}

/// The bytes, if PostgreSQL takes them for text.
pub fn as_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|_| !bytes.contains(&0))
}

/// The name as an SQL identifier, for the commands that take no parameters.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn name(group: &str, id: impl AsRef<[u8]>) -> String {
        let (group, id) = (group.as_bytes(), id.as_ref());
        Namespace::default().name(Channel { group, id })
    }

    #[test]
    fn a_name_that_fits_is_readable() {
        assert_eq!(name("", "Orders"), "nchan:Orders");
        assert_eq!(name("shop", "a/b"), "nchan:shop/a/b");
        assert_eq!(name("", "a/b"), "nchan:/a/b");
        assert_eq!(name("", "#général"), "nchan:#général");
        assert_eq!(name("", "x".repeat(57)).len(), 63);
    }

    #[test]
    fn any_other_name_is_hashed() {
        let long = "abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
        let (namespace, id) = (Namespace::new(b"12345678").unwrap(), long.as_bytes());
        // The second example of FIPS 180-2.
        let expected = "12345678#248d6a61d20638b8e5c026930c3e6039";
        assert_eq!(namespace.name(Channel { group: b"", id }), expected);
        for id in [&b"\0"[..], b"\xff", b"#nchan", &[b'x'; 58]] {
            assert!(name("", id).starts_with("nchan:#") && name("", id).len() == 39);
        }
    }

    #[test]
    fn distinct_channels_never_share_a_name() {
        for prefix in ["", "nchan:", &"n".repeat(Namespace::MAX)] {
            let namespace = Namespace::new(prefix.as_bytes()).unwrap();
            let mut owners = HashMap::from([(namespace.control_channel(), None)]);
            let long = "x".repeat(70);
            let hashed = &name("", &long)["nchan:".len()..];
            for group in ["", "a", "#nchan", &long] {
                for id in ["", "a", "b", "/", "a/b", "/a/b", "#nchan", &long, hashed] {
                    let (group, id) = (group.as_bytes(), id.as_bytes());
                    let name = namespace.name(Channel { group, id });
                    assert!((1..=MAX_NAME).contains(&name.len()), "{name}");
                    assert_eq!(owners.insert(name, Some((group, id))), None);
                }
            }
        }
    }

    #[test]
    fn a_quote_cannot_end_an_identifier() {
        assert_eq!(quoted(r#"a"; DROP"#), r#""a""; DROP""#);
    }
}
