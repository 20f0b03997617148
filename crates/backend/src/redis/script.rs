//! The Lua scripts, through which every change to Redis is made.

use std::sync::LazyLock;

use redis::{Cmd, cmd};

#[derive(Clone, Copy)]
pub enum Script {
    Publish,
    Announce,
    Copy,
    Fetch,
    History,
    Check,
    Info,
    Delete,
    Void,
    Inquire,
    Attach,
    Register,
    Publishers,
    Describe,
}

/// Redis has no way to share code between scripts, so each is joined from its parts.
macro_rules! joined {
    ($($part:literal),*) => {
        concat!(include_str!("lua/common.lua"), $(include_str!(concat!("lua/", $part, ".lua"))),*)
    };
}

const SOURCES: [&str; Script::ALL.len()] = [
    joined!("channel", "digests", "once", "batch", "publish"),
    joined!("digests", "once", "batch", "announce"),
    joined!("channel", "digests", "once", "batch", "copy"),
    joined!("channel", "fetch"),
    joined!("channel", "history"),
    joined!("channel", "check"),
    joined!("info"),
    joined!("channel", "delete"),
    joined!("digests", "void"),
    joined!("inquire"),
    joined!("channel", "attach"),
    joined!("register"),
    joined!("publishers"),
    joined!("describe"),
];

static HASHED: LazyLock<[redis::Script; Script::ALL.len()]> =
    LazyLock::new(|| SOURCES.map(redis::Script::new));

impl Script {
    pub const ALL: [Self; 14] = [
        Self::Publish,
        Self::Announce,
        Self::Copy,
        Self::Fetch,
        Self::History,
        Self::Check,
        Self::Info,
        Self::Delete,
        Self::Void,
        Self::Inquire,
        Self::Attach,
        Self::Register,
        Self::Publishers,
        Self::Describe,
    ];

    pub fn hash(self) -> &'static str {
        HASHED[self as usize].get_hash()
    }

    pub fn load(self) -> Cmd {
        let mut command = cmd("SCRIPT");
        command.arg("LOAD").arg(SOURCES[self as usize]);
        command
    }
}

#[cfg(test)]
mod tests {
    use nchan_protocol::IdempotencyKey;

    #[test]
    fn the_lifetimes_of_digests_follow_from_that_of_a_key() {
        let key = IdempotencyKey::LIFETIME;
        let (list, hash) = (key + 2, 2 * key + 1);
        for line in [
            format!("local KEY_LIFETIME = {key}"),
            format!("local LIST_LIFETIME, HASH_LIFETIME = '{list}', '{hash}'"),
        ] {
            let mut lines = include_str!("lua/digests.lua").lines();
            assert!(lines.any(|it| it == line), "digests.lua lacks: {line}");
        }
    }
}
