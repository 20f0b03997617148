//! What servers tell each other of kicks, and what each keeps in its log.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::kick::{Kick, KickKey, Kicks, SKEW};

/// The most bytes in a message. In base64, that fits in a notification of PostgreSQL.
pub const MAX_MESSAGE: usize = 5900;
const BUCKETS: usize = 32;

/// It is stored, and servers of different versions share it. So add variants, here and to `Scope`,
/// only at the end. A server passes over a message that it cannot read.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Message {
    Kicks(Vec<Kick>),
    /// When its sender hears it, that has heard all that the backend had buffered.
    Marker {
        session: u64,
    },
    /// From a server that has begun to listen, and may have missed anything.
    Hello {
        session: u64,
        digest: Digest,
    },
    /// Follows the kicks that the senders of these sessions' `Hello` lacked.
    Welcome {
        sessions: Vec<u64>,
        digest: Digest,
        /// Whether the sender is past its own start, so that it can speak for the others.
        is_in_sync: bool,
    },
    /// What its sender has. A server that has something else says `Hello` again.
    Summary(Digest),
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_vec(self).expect("every variant has an encoding")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    /// The seconds until its last kick is over.
    pub fn lifetime(&self, now: Duration) -> u32 {
        let end = match self {
            Self::Kicks(kicks) => kicks.iter().map(|kick| kick.key().0).max(),
            _ => None,
        };
        seconds_until(end, now)
    }
}

/// At least 1, and within what every store can add to the time.
pub(crate) fn seconds_until(end: Option<u64>, now: Duration) -> u32 {
    let left = end.unwrap_or_default().saturating_sub(now.as_secs());
    left.clamp(1, 1 << 30) as u32
}

/// Sums up a server's kicks, so that another can tell roughly which it lacks.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    /// It leaves out those that end before this second, which others may have forgotten already.
    from: u64,
    /// Each is the XOR of a share of the ids.
    buckets: Box<[u64; BUCKETS]>,
}

fn bucket((_, id): KickKey) -> usize {
    (id % BUCKETS as u64) as usize
}

impl Digest {
    pub(crate) fn of(kicks: &Kicks, now: Duration) -> Self {
        Self::from(kicks, (now + SKEW * 2).as_secs())
    }

    fn from(kicks: &Kicks, from: u64) -> Self {
        let mut buckets = Box::new([0; BUCKETS]);
        (kicks.keys_from(from)).for_each(|key| buckets[bucket(key)] ^= key.1);
        Self { from, buckets }
    }

    pub(crate) fn matches(&self, kicks: &Kicks) -> bool {
        *self == Self::from(kicks, self.from)
    }

    /// Those of `kicks` that the digest's server may lack.
    pub(crate) fn missing(&self, kicks: &Kicks) -> impl Iterator<Item = KickKey> {
        let own = Self::from(kicks, self.from);
        let differs = move |&key: &_| own.buckets[bucket(key)] != self.buckets[bucket(key)];
        kicks.keys_from(0).filter(differs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Scope, User};

    fn kick(id: u64, scope: Scope) -> Kick {
        let user = User::new(b"g", b"ann").unwrap().unwrap();
        let at = Duration::new(3, 4);
        Kick {
            id,
            user,
            at,
            scope,
        }
    }

    #[test]
    fn the_encoding_stays_what_is_stored() {
        let revocation = Duration::from_secs(5);
        let scopes = [Scope::User { revocation }, Scope::Channel(b"c"[..].into())];
        let message = Message::Kicks(scopes.map(|scope| kick(9, scope)).into());
        let bytes = b"\0\x02\x09\x01g\x03ann\x03\x04\0\x05\0\x09\x01g\x03ann\x03\x04\x01\x01c";
        assert_eq!(message.encode(), bytes);
        assert_eq!(Message::decode(bytes), Some(message));
        assert!((0..bytes.len()).all(|length| Message::decode(&bytes[..length]).is_none()));
    }

    #[test]
    fn a_digest_narrows_down_what_is_missing() {
        let (revocation, now) = (Duration::from_hours(1), Duration::ZERO);
        let [mut ours, mut theirs] = [(); 2].map(|()| Kicks::default());
        for id in 1..=3200 {
            ours.insert(kick(id, Scope::User { revocation }), now);
            theirs.insert(kick(id, Scope::User { revocation }), now);
        }
        let digest = Digest::of(&theirs, now);
        assert_eq!(digest.missing(&ours).count(), 0);
        assert!(digest.matches(&ours));
        ours.insert(kick(5000, Scope::User { revocation }), now);
        assert_eq!(digest.missing(&ours).count(), 101);
        assert!(!digest.matches(&ours));
        assert!(digest.missing(&ours).any(|(_, id)| id == 5000));
    }
}
