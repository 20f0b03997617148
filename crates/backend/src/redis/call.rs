//! Gets a command to the master of its slot, through redirects, reconnects and lost scripts.

use std::rc::Rc;
use std::time::Duration;

use redis::{Cmd, ServerError, Value, cmd};

use super::cluster;
use super::fleet::Fleet;
use super::key::Key;
use super::payload::Reader;
use super::script::Script;
use super::session::Session;
use super::stats::Kind;
use super::topology::redirect;
use crate::{Error, Level, or_never};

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

impl Fleet {
    /// A repeatable call about a channel, made now.
    pub fn call(&self, kind: Kind, key: &Key) -> Call {
        Call {
            kind,
            slot: key.slot(),
            is_repeatable: true,
            since: self.host.now(),
        }
    }

    pub fn script(&self, script: Script, key: &Key) -> Cmd {
        script.call(key, self.is_sharded(), self.settings.accurate_count)
    }

    /// When a request that began to wait at `since` is given up.
    pub fn deadline(&self, since: Duration) -> Duration {
        let deadline = match self.settings.retry {
            true => since + or_never(self.settings.retry_max_wait),
            false => since,
        };
        deadline.max(self.starting_until().unwrap_or_default())
    }

    pub async fn await_master(&self, slot: u16, since: Duration) -> Result<Rc<Session>, Error> {
        loop {
            if let Some(master) = self.master(slot) {
                return Ok(master);
            }
            let left = self.deadline(since).saturating_sub(self.host.now());
            if left.is_zero() {
                return Err(Error::Unavailable);
            }
            self.host.timeout(left, self.changed.notified()).await;
        }
    }

    /// Runs the command that `build` makes for the master, and gives its reply unless that is an
    /// error. Each attempt builds it anew, as the master may have changed.
    pub async fn run(
        self: &Rc<Self>,
        call: Call,
        build: impl Fn(&Rc<Session>) -> Cmd,
    ) -> Result<Value, Error> {
        // The first redirect and the first missing script cost no waiting, so they are always made good.
        let mut is_first_try = true;
        loop {
            let mut master = self.await_master(call.slot, call.since).await?;
            let mut reply = master.commands.send(call.kind, &build(&master)).await;
            if let Some(Value::ServerError(error)) = &reply
                && error.code() == "ASK"
                && let Some(target) = self.importer(&master, call.slot, error).await
            {
                master = target;
                master.commands.post(Kind::Other, &cmd("ASKING"));
                reply = master.commands.send(call.kind, &build(&master)).await;
            }
            let mut pause = PAUSE;
            match reply {
                None if call.is_repeatable => pause = Duration::ZERO,
                None => return Err(Error::Unavailable),
                Some(Value::ServerError(error)) => {
                    let is_mended = self.mend(&master, call.slot, &error)?;
                    let is_allowed = self.settings.retry || error.code() == "NOSCRIPT";
                    if is_mended && is_allowed && std::mem::take(&mut is_first_try) {
                        continue;
                    }
                }
                Some(reply) => return Ok(reply),
            }
            if self.host.now() + pause >= self.deadline(call.since) {
                return Err(Error::Unavailable);
            }
            self.host.sleep(pause).await;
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
    pub fn mend(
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
                cluster::moved(self, session, slot, details);
                Ok(true)
            }
            "ASK" | "TRYAGAIN" | "BUSY" => Ok(false),
            code => match self.refusal(&format!("{code} {details}")) {
                Error::Unavailable => Ok(false),
                error => Err(error),
            },
        }
    }

    /// What an error means for the request. One from inside a script has its code somewhere in the text.
    pub fn refusal(&self, text: &str) -> Error {
        const PASSING: [&str; 5] = [
            "READONLY",
            "LOADING",
            "CLUSTERDOWN",
            "MASTERDOWN",
            "NOREPLICAS",
        ];
        if PASSING.iter().any(|code| text.contains(code)) {
            self.recheck();
            return Error::Unavailable;
        }
        self.complain(format_args!("a command failed: {}", text.escape_debug()));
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
        read: impl FnOnce(Reader<'a>) -> Option<T>,
    ) -> Result<T, Error> {
        let decoded = match reply {
            Value::BulkString(bytes) => read(Reader(bytes)),
            _ => None,
        };
        decoded.ok_or_else(|| {
            self.complain(format_args!("a channel's keys hold malformed values"));
            Error::Failed
        })
    }

    /// Logs an error that each request might repeat, at most once a second.
    pub fn complain(&self, message: std::fmt::Arguments) {
        let second = Some(self.host.now().as_secs());
        if self.complained.replace(second) != second {
            self.log(Level::Error, message);
        }
    }
}
