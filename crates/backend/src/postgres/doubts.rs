//! The two ways in which a server's idempotency keys can be wrong, for as long as a key lasts.
//!
//! - It may *lack* keys, because it had no room for them. Any message with a key may then be a retry,
//!   so it makes a gap before each.
//! - It may have *stale* keys, whose DELETE it missed while it was not listening. A publish with one may
//!   be a new message, so all servers make a gap where they drop it.
//!
//! Both are kept in the store beside the keys, and go with the keys in a [transfer](super::transfer).

use nchan_protocol::{ChannelInfo, IdempotencyKey, MessageId};
use nchan_store::KeySource;
use serde::{Deserialize, Serialize};

use super::context::Context;
use super::ipc::Id;
use crate::interface::Channel;

/// A little longer than a key, since servers do not forget one at the very same moment.
const SECONDS: u32 = IdempotencyKey::LIFETIME + 5;
/// Has one key, whose answer holds the doubts. It is made ahead, as it is needed when there is no room.
const RECORD: Channel = Channel {
    group: b"//",
    id: b"doubts",
};
const RECORD_KEY: IdempotencyKey = IdempotencyKey([0; 16]);

/// Times are counted from now, because servers' clocks may differ.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Doubts {
    lacking_seconds: u32,
    stale_seconds: u32,
    /// The keys of messages up to this one may be stale.
    #[serde(with = "Id")]
    last_stale: MessageId,
}

impl Doubts {
    pub fn lacking() -> Self {
        Self {
            lacking_seconds: SECONDS,
            ..Self::default()
        }
    }

    pub fn stale_up_to(last_stale: MessageId) -> Self {
        Self {
            lacking_seconds: 0,
            stale_seconds: SECONDS,
            last_stale,
        }
    }

    pub fn may_lack_keys(self) -> bool {
        self.lacking_seconds > 0
    }

    /// For the key of the message with this id.
    pub fn may_be_stale(self, id: MessageId) -> bool {
        self.stale_seconds > 0 && id <= self.last_stale
    }

    pub fn union(self, other: Self) -> Self {
        let last_stale = |it: Self| (it.stale_seconds > 0).then_some(it.last_stale);
        Self {
            lacking_seconds: self.lacking_seconds.max(other.lacking_seconds),
            stale_seconds: self.stale_seconds.max(other.stale_seconds),
            last_stale: last_stale(self).max(last_stale(other)).unwrap_or_default(),
        }
    }
}

/// Call it before a listener notes any key. Returns whether the store has had no listener yet.
pub fn prepare(context: &Context) -> bool {
    let is_first = context.local.find_key(RECORD, RECORD_KEY).is_none();
    if is_first {
        save(context, Doubts::default());
    }
    is_first
}

pub fn load(context: &Context) -> Doubts {
    let Some(record) = context.local.find_key(RECORD, RECORD_KEY) else {
        // There was no room even for the record.
        let doubts = Doubts::lacking();
        save(context, doubts);
        return doubts;
    };
    let seconds_to = |end: u32| end.saturating_sub(context.host.unix_time());
    Doubts {
        lacking_seconds: seconds_to(record.last_seen),
        stale_seconds: seconds_to(record.messages as u32),
        last_stale: record.last_id,
    }
}

pub fn add(context: &Context, doubts: Doubts) {
    save(context, load(context).union(doubts));
}

fn save(context: &Context, doubts: Doubts) {
    let end_of = |seconds: u32| match seconds {
        // Not the present second, which would lie ahead once the clock is set back.
        0 => 0,
        _ => (context.host.unix_time()).saturating_add(seconds.min(SECONDS)),
    };
    let record = ChannelInfo {
        last_seen: end_of(doubts.lacking_seconds),
        messages: end_of(doubts.stale_seconds).into(),
        last_id: doubts.last_stale,
        ..ChannelInfo::default()
    };
    (context.local).remember_key(RECORD, (RECORD_KEY, record), u32::MAX, KeySource::Mark);
}
