//! The Lua scripts, through which every change to Redis is made.

use std::sync::LazyLock;

use redis::{Cmd, cmd};

use super::key::Key;

#[derive(Clone, Copy)]
pub enum Script {
    Publish,
    Announce,
    Fetch,
    Info,
    Delete,
    Inquire,
    Presence,
}

macro_rules! sources {
    ($($name:literal),*) => {
        [$(concat!(include_str!("lua/common.lua"), include_str!(concat!("lua/", $name)))),*]
    };
}

const SOURCES: [&str; Script::ALL.len()] = sources![
    "publish.lua",
    "announce.lua",
    "fetch.lua",
    "info.lua",
    "delete.lua",
    "inquire.lua",
    "presence.lua"
];

static HASHED: LazyLock<[redis::Script; Script::ALL.len()]> =
    LazyLock::new(|| SOURCES.map(redis::Script::new));

impl Script {
    pub const ALL: [Self; 7] = [
        Self::Publish,
        Self::Announce,
        Self::Fetch,
        Self::Info,
        Self::Delete,
        Self::Inquire,
        Self::Presence,
    ];

    pub fn hash(self) -> &'static str {
        HASHED[self as usize].get_hash()
    }

    pub fn load(self) -> Cmd {
        let mut command = cmd("SCRIPT");
        command.arg("LOAD").arg(SOURCES[self as usize]);
        command
    }

    /// The start of a call: what `common.lua` reads. The script's own arguments follow.
    ///
    /// The one declared key never exists, so a cluster node whose slot is being moved always
    /// answers ASK instead of running the script on the keys that it has left.
    pub fn call(self, key: &Key, is_sharded: bool, is_accurate: bool) -> Cmd {
        let mut command = Cmd::with_capacity(16, 512);
        command.arg("EVALSHA").arg(self.hash());
        command.arg(1).arg(key.with(":subscribers"));
        command.arg(if is_sharded { "SPUBLISH" } else { "PUBLISH" });
        command.arg(is_accurate);
        command
    }
}
