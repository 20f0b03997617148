//! Where INFO gives no `run_id`, `describe.lua` tells a server's role and gives it a name.
//!
//! The name has to change whenever the master may have lost data, and all workers need the same. An
//! address in the process is not enough: a restart can repeat it, and a second promotion keeps it. So
//! the name includes a random token, which a key holds and to whose topic each session subscribes.
//! Once nobody is subscribed, nobody can say that the master has stayed, and the next session's own
//! token takes over. A worker that sees the master lose its role revokes the token at once.

use std::cell::Cell;

use redis::{Value, cmd};

use super::{Fault, LOST, Session, ask, ask_optional};
use crate::redis::connection::Connection;
use crate::redis::key::key_in_slot;
use crate::redis::script::Script;
use crate::redis::topology::{Info, SlotMap};

/// How many revoked tokens a worker remembers.
const REVOKED: usize = 16;
/// The token of a master on which no subscription shows.
const NO_TOKEN: u64 = 0;

/// What a session knows of a server that `describe.lua` answers for.
#[derive(Default)]
pub struct Description {
    token: Cell<u64>,
    /// Whether the token is the one in the key. Until then, it is the session's alone.
    is_agreed: Cell<bool>,
    is_revoked: Cell<bool>,
}

impl Description {
    pub fn is_agreed(&self) -> bool {
        self.is_agreed.get() && !self.is_revoked()
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.get()
    }

    pub fn has_token(&self) -> bool {
        self.token.get() != NO_TOKEN
    }
}

impl Session {
    /// Asks without a token, so the name tells only which process answers.
    pub(super) async fn describe(&self, connection: &Connection) -> Result<Info, Fault> {
        self.run_describe(connection, NO_TOKEN, &[]).await
    }

    /// Takes the master's token, or gives it one. The slots are those of a cluster.
    pub(super) async fn describe_with_token(
        &self,
        description: &Description,
        slots: Option<Vec<u16>>,
    ) -> Result<Info, Fault> {
        let mut proposed = description.token.get();
        if proposed == NO_TOKEN {
            proposed = self.context.host.random() | 1 << 63;
            self.subscribe_to_token("SUBSCRIBE", proposed).await?;
        }
        let key = |slot| key_in_slot(&self.context.settings.namespace, "nchan:token", slot);
        let keys = match slots {
            Some(slots) => slots.into_iter().map(Some).map(key).collect(),
            None => vec![key(None)],
        };
        let info = self.run_describe(&self.commands, proposed, &keys).await?;
        // A session keeps the token that its name is made of.
        let is_first = self.identity.get().is_none();
        if is_first {
            description
                .token
                .set(info.get("token").parse().unwrap_or(NO_TOKEN));
        }
        if description.token.get() != proposed {
            if description.has_token() {
                self.subscribe_to_token("SUBSCRIBE", description.token.get())
                    .await?;
            }
            self.subscribe_to_token("UNSUBSCRIBE", proposed).await?;
        }
        (description.is_agreed).update(|was| was || info.get("is_agreed") == "1");
        Ok(info)
    }

    /// The slot map as this server has it, for a handshake, which may come before the pool has one.
    pub(super) async fn read_outer_slots(&self) -> Result<Vec<u16>, Fault> {
        let reply = ask_optional::<Value>(&self.commands, cmd("CLUSTER").arg("SLOTS")).await?;
        let map = reply.and_then(|it| SlotMap::parse(&it, &self.server.address));
        Ok(map.unwrap_or_default().outer_slots())
    }

    /// For a server that has ceased to be master. If it is promoted again, it needs another name.
    pub fn revoke_token(&self) {
        let Some(description) = self.description.get() else {
            return;
        };
        let mut revoked = self.context.revoked_tokens.borrow_mut();
        if description.has_token() && !revoked.contains(&description.token.get()) {
            revoked.truncate(REVOKED - 1);
            revoked.push_front(description.token.get());
        }
        description.is_revoked.set(true);
        self.replication.borrow_mut().awaits_name = true;
        // The session ends once it has had time to answer, or publishes would be left in doubt.
        self.demoted.notify_one();
    }

    fn prefix(&self) -> Vec<u8> {
        key_in_slot(&self.context.settings.namespace, "nchan", None)
    }

    async fn subscribe_to_token(&self, verb: &str, token: u64) -> Result<(), Fault> {
        let topic = [self.prefix(), format!(":token:{token}").into()].concat();
        ask_optional::<Value>(&self.events, cmd(verb).arg(topic))
            .await
            .map(drop)
    }

    async fn run_describe(
        &self,
        connection: &Connection,
        token: u64,
        keys: &[Vec<u8>],
    ) -> Result<Info, Fault> {
        let revoked = Vec::from_iter(
            self.context
                .revoked_tokens
                .borrow()
                .iter()
                .map(u64::to_string),
        );
        let mut command = cmd("EVALSHA");
        command.arg(Script::Describe.hash()).arg(0).arg(&[""; 3]);
        command
            .arg(self.prefix())
            .arg(token)
            .arg(revoked.join(" "))
            .arg(keys);
        if let Some(text) = ask_optional(connection, &command).await? {
            return Ok(Info(text));
        }
        let load_and_run = async {
            ask::<Value>(connection, &Script::Describe.load()).await?;
            ask(connection, &command).await
        };
        match load_and_run.await {
            // A poll may go unanswered. At the handshake, the server would then pass for a master.
            Err(fault) if fault != LOST && self.identity.get().is_some() => Ok(Info(String::new())),
            text => text.map(Info),
        }
    }
}
