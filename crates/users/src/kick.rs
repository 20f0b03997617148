//! A kick, and the table of those that a worker knows of.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::user::User;

/// A kick is kept at least this long, for servers that are cut off just then.
pub const MIN_LIFETIME: Duration = Duration::from_mins(1);
/// How far apart servers' clocks may be.
pub const SKEW: Duration = Duration::from_secs(5);

/// An order to disconnect a user. Its times are since 1970, by the clock of the server that took it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kick {
    /// Random.
    pub id: u64,
    pub user: User,
    pub at: Duration,
    pub scope: Scope,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// All connections end. Tokens from before the kick are refused for this long, which may be 0.
    User { revocation: Duration },
    /// The subscriptions to the channel with this id end.
    Channel(Box<[u8]>),
}

/// The second in which a kick is forgotten, and its id.
pub(crate) type KickKey = (u64, u64);

impl Kick {
    fn revocation(&self) -> Duration {
        match self.scope {
            Scope::User { revocation } => revocation,
            Scope::Channel(_) => Duration::ZERO,
        }
    }

    pub(crate) fn key(&self) -> KickKey {
        let end = self.at.saturating_add(self.revocation().max(MIN_LIFETIME));
        (end.as_secs().saturating_add(1), self.id)
    }

    /// `issued` is a token's `iat`. That is mostly a whole second, so a token from the second of the
    /// kick is refused even if it came just after. One in the future, as when it is in milliseconds,
    /// does not show that the token is new.
    pub fn revokes(&self, issued: Option<f64>, now: Duration) -> bool {
        let credible = |&issued: &f64| issued <= (now + SKEW).as_secs_f64();
        !self.revocation().is_zero()
            && now < self.at.saturating_add(self.revocation())
            && (issued.filter(credible)).is_none_or(|issued| issued <= self.at.as_secs_f64())
    }

    /// Whether it is meant for a client that was admitted before this server heard of it. A kick
    /// that comes late, as after an outage, spares those who have clearly connected since.
    pub fn reaches(&self, admitted: Duration) -> bool {
        admitted <= self.at.saturating_add(SKEW)
    }
}

/// Numbers the kicks in the order in which one worker has learnt of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Serial(u64);

/// Tells the kicks that may be meant for a client from those that are not.
#[derive(Clone, Copy, Debug)]
pub struct Seen {
    /// The last kick that the client has acted on, or that came before its authentication.
    pub serial: Serial,
    /// A Unix second.
    authenticated: u32,
}

impl Seen {
    pub fn authenticated(self) -> Duration {
        Duration::from_secs(self.authenticated.into())
    }
}

/// B-trees, because a hash table would hold up the worker whenever it grows.
#[derive(Default)]
pub struct Kicks {
    by_expiry: BTreeMap<KickKey, (Serial, Rc<Kick>)>,
    /// By a hash of the user.
    by_user: BTreeMap<(u64, Serial), Rc<Kick>>,
    hasher: RandomState,
    last: Serial,
}

impl Kicks {
    /// The most that are taken. Those of other servers are kept even past it.
    pub const LIMIT: usize = 100_000;

    pub fn is_full(&self) -> bool {
        self.by_expiry.len() >= Self::LIMIT
    }

    /// That of the latest kick.
    pub(crate) fn serial(&self) -> Serial {
        self.last
    }

    /// All so far, for a client that was authenticated at this time.
    pub fn seen(&self, authenticated: Duration) -> Seen {
        Seen {
            serial: self.last,
            authenticated: authenticated.as_secs() as u32,
        }
    }

    /// Whether the kick is neither here nor over.
    pub(crate) fn lacks(&self, kick: &Kick, now: Duration) -> bool {
        kick.key().0 > now.as_secs() && !self.by_expiry.contains_key(&kick.key())
    }

    /// Returns the kick if it is new.
    pub fn insert(&mut self, kick: Kick, now: Duration) -> Option<Rc<Kick>> {
        if !self.lacks(&kick, now) {
            return None;
        }
        self.last.0 += 1;
        let kick = Rc::new(kick);
        self.by_expiry.insert(kick.key(), (self.last, kick.clone()));
        let hash = self.hasher.hash_one(&kick.user);
        self.by_user.insert((hash, self.last), kick.clone());
        Some(kick)
    }

    /// Forgets one kick that is over. Returns whether there was any.
    pub fn expire_one(&mut self, now: Duration) -> bool {
        let first = self.by_expiry.first_entry();
        let Some(entry) = first.filter(|it| it.key().0 <= now.as_secs()) else {
            return false;
        };
        let (serial, kick) = entry.remove();
        self.by_user
            .remove(&(self.hasher.hash_one(&kick.user), serial));
        true
    }

    /// The user's kicks after the one with this serial.
    pub fn after<'a>(&'a self, serial: Serial, user: &'a User) -> impl Iterator<Item = &'a Kick> {
        let hash = (serial < self.last).then(|| self.hasher.hash_one(user));
        let range =
            move |hash| (self.by_user).range((hash, Serial(serial.0 + 1))..=(hash, self.last));
        let alike = hash.into_iter().flat_map(range).map(|(_, kick)| &**kick);
        alike.filter(move |kick| kick.user == *user)
    }

    /// Whether any kick [revokes](Kick::revokes) a token of this user.
    pub fn revoke(&self, user: &User, issued: Option<f64>, now: Duration) -> bool {
        (self.after(Serial::default(), user)).any(|kick| kick.revokes(issued, now))
    }

    pub(crate) fn get(&self, key: KickKey) -> Option<&Kick> {
        self.by_expiry.get(&key).map(|(_, kick)| &**kick)
    }

    /// Those that are kept until this second or longer, the last to go last.
    pub(crate) fn keys_from(&self, second: u64) -> impl DoubleEndedIterator<Item = KickKey> {
        self.by_expiry.range((second, 0)..).map(|(&key, _)| key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT: Duration = Duration::from_millis(1_000_500);
    const HOUR: Duration = Duration::from_hours(1);

    fn user(group: &str, name: &str) -> User {
        User::new(group.as_bytes(), name.as_bytes())
            .unwrap()
            .unwrap()
    }

    fn kick(id: u64, scope: Scope) -> Kick {
        let (user, at) = (user("", "ann"), AT);
        Kick {
            id,
            user,
            at,
            scope,
        }
    }

    #[test]
    fn a_kick_revokes_that_user_s_older_tokens_for_its_time() {
        let (mut kicks, ann) = (Kicks::default(), user("", "ann"));
        kicks.insert(kick(1, Scope::User { revocation: HOUR }), AT);
        for (issued, is_revoked) in [(None, true), (Some(1000.0), true), (Some(1000.6), false)] {
            assert_eq!(kicks.revoke(&ann, issued, AT), is_revoked);
        }
        assert!(kicks.revoke(&ann, Some(999_000.0), AT), "in milliseconds");
        assert!(!kicks.revoke(&user("", "bob"), None, AT));
        assert!(!kicks.revoke(&user("other", "ann"), None, AT));
        assert!(!kicks.revoke(&ann, None, AT + HOUR));
        assert!(!kicks.expire_one(AT + HOUR / 2) && kicks.expire_one(AT + HOUR * 2));
        assert!(kicks.by_user.is_empty());
    }

    #[test]
    fn some_kicks_leave_tokens_alone_even_where_the_clock_is_behind() {
        let revocation = Duration::ZERO;
        for scope in [Scope::User { revocation }, Scope::Channel(b"a"[..].into())] {
            assert!(!kick(1, scope).revokes(None, AT - SKEW));
        }
    }

    #[test]
    fn a_client_sees_each_kick_since_its_admission_once() {
        let (mut kicks, ann) = (Kicks::default(), user("", "ann"));
        let numbered = |id| kick(id, Scope::User { revocation: HOUR });
        kicks.insert(numbered(1), AT);
        let admitted = kicks.seen(AT).serial;
        assert!(kicks.insert(numbered(1), AT).is_none());
        assert!(kicks.insert(numbered(2), AT + HOUR * 2).is_none());
        assert_eq!(kicks.after(admitted, &ann).count(), 0);
        kicks.insert(numbered(3), AT);
        assert!(kicks.after(admitted, &ann).map(|it| it.id).eq([3]));
        assert!(numbered(3).reaches(AT + SKEW) && !numbered(3).reaches(AT + SKEW * 2));
    }
}
