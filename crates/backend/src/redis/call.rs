//! Gets a command to the master of its slot, through redirects, reconnects and lost scripts.

use std::rc::Rc;
use std::time::Duration;

use redis::{Cmd, ServerError, Value, cmd};

use super::key::{Key, key_in_slot};
use super::payload::Decoder;
use super::pool::Pool;
use super::script::Script;
use super::session::Session;
use super::stats::Kind;
use super::topology::redirect;
use crate::backoff::or_never;
use crate::host::Level;
use crate::interface::Error;

/// The wait before a server that said "not now" is asked again.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub slot: u16,
    /// Whether it may be sent again when nobody knows if it ran.
    pub is_repeatable: bool,
    /// When it began to wait.
    pub since: Duration,
}

impl Call {
    /// A repeatable call.
    pub fn new(kind: Kind, slot: u16, since: Duration) -> Self {
        Self {
            kind,
            slot,
            is_repeatable: true,
            since,
        }
    }
}

impl Pool {
    /// A repeatable call about a channel, made now.
    pub fn call(&self, kind: Kind, key: &Key) -> Call {
        Call::new(kind, key.slot(), self.context.host.now())
    }

    /// The start of a script's call about a channel. The script's own arguments follow.
    ///
    /// The one declared key never exists, so a cluster node whose slot is being moved always
    /// answers ASK instead of running the script on the keys that it has left.
    pub fn script(&self, script: Script, key: &Key) -> Cmd {
        self.script_declaring(script, &key.with(":subscribers"))
    }

    /// The start of a script's call, with the arguments that `common.lua` reads.
    pub fn script_declaring(&self, script: Script, key: &[u8]) -> Cmd {
        let mut command = Cmd::with_capacity(24, 512);
        command.arg("EVALSHA").arg(script.hash()).arg(1).arg(key);
        command.arg(if self.is_sharded() {
            "SPUBLISH"
        } else {
            "PUBLISH"
        });
        command
            .arg(self.context.settings.accurate_count)
            .arg(self.context.settings.database());
        command
    }

    /// The hash of recent publishes that a script about this slot may use.
    pub fn recent_key(&self, slot: u16) -> Vec<u8> {
        key_in_slot(
            &self.context.settings.namespace,
            "nchan:recent",
            self.is_cluster().then_some(slot),
        )
    }

    /// When a request that began to wait at `since` is given up.
    pub fn deadline(&self, since: Duration) -> Duration {
        let deadline = match self.context.settings.retry {
            true => since + or_never(self.context.settings.retry_max_wait),
            false => since,
        };
        deadline.max(self.starting_until().unwrap_or_default())
    }

    pub async fn await_master(&self, slot: u16, since: Duration) -> Result<Rc<Session>, Error> {
        loop {
            if let Some(master) = self.master(slot) {
                return Ok(master);
            }
            let left = self.deadline(since).saturating_sub(self.context.host.now());
            if left.is_zero() {
                return Err(Error::Unavailable);
            }
            self.context
                .host
                .timeout(left, self.changed.notified())
                .await;
        }
    }

    /// Runs the command that `build` makes for the master, and gives its reply unless that is an
    /// error. Each attempt builds it anew, as the master may have changed.
    pub async fn run(
        self: &Rc<Self>,
        call: Call,
        build: impl Fn(&Rc<Session>) -> Cmd,
    ) -> Result<Value, Error> {
        Ok(self.run_on_master(call, |master, _| build(master)).await?.0)
    }

    /// Like [`Pool::run`], and also gives the master that answered. `build` is also given the first
    /// master that left an attempt unanswered, and may have run it.
    pub async fn run_on_master(
        self: &Rc<Self>,
        call: Call,
        build: impl Fn(&Rc<Session>, Option<&Session>) -> Cmd,
    ) -> Result<(Value, Rc<Session>), Error> {
        // The first redirect and the first missing script cost no waiting, so they are always
        // retried.
        let (mut is_first_try, mut silent) = (true, None::<Rc<Session>>);
        loop {
            let mut master = self.await_master(call.slot, call.since).await?;
            let mut reply = master
                .commands
                .send(call.kind, &build(&master, silent.as_deref()))
                .await;
            if let Some(Value::ServerError(error)) = &reply
                && error.code() == "ASK"
                && let Some(target) = self.importer(&master, call.slot, error).await
            {
                master = target;
                master.commands.post(Kind::Other, &cmd("ASKING"));
                reply = master
                    .commands
                    .send(call.kind, &build(&master, silent.as_deref()))
                    .await;
            }
            let mut pause = PAUSE;
            match reply {
                None if call.is_repeatable => {
                    pause = Duration::ZERO;
                    silent.get_or_insert(master);
                }
                None => return Err(Error::Unavailable),
                Some(Value::ServerError(error)) => {
                    let is_recovered = self.recover(&master, call.slot, &error)?;
                    let is_allowed = self.context.settings.retry || error.code() == "NOSCRIPT";
                    if is_recovered && is_allowed && std::mem::take(&mut is_first_try) {
                        continue;
                    }
                }
                Some(reply) => return Ok((reply, master)),
            }
            if self.context.host.now() + pause >= self.deadline(call.since) {
                return Err(Error::Unavailable);
            }
            self.context.host.sleep(pause).await;
        }
    }

    /// The node that ASK points to, once it has all of the slot's keys. Before that, a script
    /// would see half a channel on either node.
    async fn importer(
        self: &Rc<Self>,
        source: &Session,
        slot: u16,
        ask: &ServerError,
    ) -> Option<Rc<Session>> {
        let target = self.discover(&redirect(ask.details()?, &source.server.address)?)?;
        let mut count = cmd("CLUSTER");
        count.arg("COUNTKEYSINSLOT").arg(slot);
        let left = source.commands.send(Kind::Other, &count).await?;
        target.session().filter(|_| left == Value::Int(0))
    }

    /// Deals with an error. Tells whether its cause is gone, or fails if waiting will not help.
    pub fn recover(
        self: &Rc<Self>,
        session: &Session,
        slot: u16,
        error: &ServerError,
    ) -> Result<bool, Error> {
        let details = error.details().unwrap_or_default();
        match error.code() {
            "NOSCRIPT" => {
                for script in Script::ALL {
                    session.commands.post(Kind::Other, &script.load());
                }
                Ok(true)
            }
            "MOVED" => {
                self.moved(session, slot, details);
                Ok(true)
            }
            "ASK" | "TRYAGAIN" | "BUSY" => Ok(false),
            code => match self.refusal(session, &format!("{code} {details}")) {
                Error::Unavailable => Ok(false),
                error => Err(error),
            },
        }
    }

    /// What an error means for the request. One from inside a script has its code somewhere in the text.
    pub fn refusal(&self, session: &Session, text: &str) -> Error {
        const PASSING: [&str; 6] = [
            // Our own: see `batch.lua`.
            "INDOUBT",
            "READONLY",
            "LOADING",
            "CLUSTERDOWN",
            "MASTERDOWN",
            "NOREPLICAS",
        ];
        let is_role_unchecked =
            session.server.role.is_some() || session.identity().run_id.is_empty();
        if text.contains("READONLY") && is_role_unchecked {
            session.end("it has become a replica, so the address is dialled again");
        }
        if PASSING.iter().any(|code| text.contains(code)) {
            self.recheck();
            return Error::Unavailable;
        }
        self.context.log_throttled(
            Level::Error,
            format_args!("a command failed: {}", text.escape_debug()),
        );
        if text.contains("OOM ") {
            Error::Full
        } else {
            Error::Failed
        }
    }

    /// The bytes of a script's reply, as read by `read`.
    pub fn decode<'a, T>(
        &self,
        reply: &'a Value,
        read: impl FnOnce(Decoder<'a>) -> Option<T>,
    ) -> Result<T, Error> {
        let decoded = match reply {
            Value::BulkString(bytes) => read(Decoder(bytes)),
            _ => None,
        };
        decoded.ok_or_else(|| {
            self.context.log_throttled(
                Level::Error,
                format_args!("a channel's keys hold malformed values"),
            );
            Error::Failed
        })
    }
}
