//! A feed's subscription to its channel's topic, on one of the shard's servers.

use std::cell::RefCell;
use std::rc::Rc;

use redis::{Value, cmd};

use super::key::RemoteChannel;
use super::pool::Pool;
use super::session::Session;
use super::settings::Mode;
use super::stats::Kind;
use crate::interface::Error;

struct Open {
    session: Rc<Session>,
    /// Whether there is a sharded subscription too.
    is_sharded: bool,
    /// The server's [term](Session::term) when it was opened.
    term: String,
    /// The term that the last announcement named, if that was another.
    announcer: Option<Vec<u8>>,
}

pub struct Subscription {
    pool: Rc<Pool>,
    channel: Rc<RemoteChannel>,
    open: RefCell<Option<Open>>,
}

impl Subscription {
    /// It is closed until it is [opened](Self::open).
    pub fn new(pool: Rc<Pool>, channel: Rc<RemoteChannel>) -> Self {
        let open = RefCell::default();
        Self {
            pool,
            channel,
            open,
        }
    }

    pub fn is_on(&self, session: &Rc<Session>) -> bool {
        let open = self.open.borrow();
        open.as_ref()
            .is_some_and(|it| Rc::ptr_eq(&it.session, session))
    }

    /// Whether it is closed, or on a server that should no longer have it.
    pub fn must_move(&self) -> bool {
        let Some(open) = &*self.open.borrow() else {
            return true;
        };
        // While the shard has no master, there is nowhere better to go.
        let best = self
            .pool
            .to_listen_on(self.channel.slot, Some(&open.session));
        best.is_some_and(|best| {
            // A master that has been a replica in between may have skipped messages.
            let has_missed =
                || self.pool.context.settings.mode == Mode::NoStore && best.term() != open.term;
            !Rc::ptr_eq(&best, &open.session)
                || open.is_sharded != self.pool.is_sharded()
                || has_missed()
        })
    }

    /// Notes the master that an announcement names, and tells whether that has changed.
    pub fn note_announcer(&self, master: &[u8]) -> bool {
        let Some(open) = &mut *self.open.borrow_mut() else {
            return false;
        };
        let own = open.term.as_bytes();
        let has_changed = master != open.announcer.as_deref().unwrap_or(own);
        if has_changed {
            open.announcer = Some(master.into());
        }
        has_changed
    }

    /// Leaves the server that it is on, and subscribes on one that is drawn anew.
    pub async fn open(&self) -> Result<(), Error> {
        let (pool, channel) = (&self.pool, &self.channel);
        self.close();
        let session = pool
            .to_listen_on(channel.slot, None)
            .ok_or(Error::Unavailable)?;
        let is_sharded = pool.is_sharded();
        self.open.replace(Some(Open {
            session: session.clone(),
            is_sharded,
            term: session.term(),
            announcer: None,
        }));
        let subscribe = |verb| {
            session
                .events
                .send(Kind::Subscribe, cmd(verb).arg(channel.key.topic()))
        };
        // C nchan sends its alerts by PUBLISH even where messages go by SPUBLISH.
        let replies = [
            Some(subscribe("SUBSCRIBE")),
            is_sharded.then(|| subscribe("SSUBSCRIBE")),
        ];
        for reply in replies.into_iter().flatten() {
            let refusal = match reply.await {
                Some(Value::ServerError(error)) => {
                    pool.recover(&session, channel.slot, &error).err()
                }
                Some(_) => continue,
                None => None,
            };
            self.close();
            return Err(refusal.unwrap_or(Error::Unavailable));
        }
        Ok(())
    }

    pub fn close(&self) {
        if let Some(open) = self.open.take() {
            let (events, topic) = (&open.session.events, self.channel.key.topic());
            events.post(Kind::Unsubscribe, cmd("UNSUBSCRIBE").arg(&topic));
            if open.is_sharded {
                events.leave_shard(topic);
            }
        }
    }
}
