//! What all parts of one worker's backend use: the host, the store, the settings and the log.

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use super::ipc::{Ipc, LISTENER, Workers};
use super::settings::Settings;
use super::socket::Failure;
use crate::host::{Host, Level};
use crate::interface::Channel;
use crate::local::Local;
use crate::throttle::Throttle;

/// Kinds of errors. A flood of one kind does not keep the others out of the log.
#[derive(Clone, Copy)]
pub enum Trouble {
    Gap,
    BadPayload,
    Publishing,
}

pub struct Context {
    pub host: Rc<dyn Host>,
    pub local: Rc<dyn Local>,
    pub ipc: Ipc,
    pub settings: Settings,
    pub control_channel: String,
    pub keys_channel: String,
    /// This worker's IPC address.
    pub address: u64,
    /// No key or final message that this worker has noted or found counts after this second.
    pub keys_until: Cell<u32>,
    /// One for each [`Trouble`].
    throttles: [Throttle; 3],
}

fn new_id(host: &dyn Host) -> u64 {
    host.random().max(LISTENER + 1)
}

impl Context {
    pub fn new(
        host: Rc<dyn Host>,
        local: Rc<dyn Local>,
        workers: Rc<dyn Workers>,
        settings: Settings,
    ) -> Self {
        Self {
            address: new_id(&*host),
            host,
            local,
            ipc: Ipc::new(workers),
            control_channel: settings.namespace.control_channel(),
            keys_channel: settings.namespace.keys_channel(),
            settings,
            keys_until: Cell::new(0),
            throttles: Default::default(),
        }
    }

    /// For a marker or an IPC address. No other worker, on any server, has the same.
    pub fn new_id(&self) -> u64 {
        new_id(&*self.host)
    }

    pub async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        self.host
            .timeout(limit, work)
            .await
            .unwrap_or(Err(Failure::Silence))
    }

    pub fn name(&self, channel: Channel) -> String {
        self.settings.namespace.name(channel)
    }

    pub fn log(&self, level: Level, message: fmt::Arguments) {
        let upstream = &self.settings.name;
        self.host.log(
            level,
            format_args!("PostgreSQL upstream \"{upstream}\": {message}"),
        );
    }

    /// Logs an error that can happen to every message or channel.
    pub fn complain(&self, trouble: Trouble, message: fmt::Arguments) {
        let write = |line: fmt::Arguments| self.log(Level::Error, line);
        self.throttles[trouble as usize].log(self.host.now(), message, write);
    }

    pub fn report_gap(&self, channel: Channel, reason: impl fmt::Display) {
        let message =
            format_args!("a gap in channel {channel}, so its subscribers are closed: {reason}");
        self.complain(Trouble::Gap, message);
    }

    /// Forgets a channel that nobody has listened to for a while: what it has may lack messages.
    pub fn start_afresh(&self, channel: Channel) {
        let info = self.local.state(channel).info;
        if info.subscribers > 0 || info.messages > 0 {
            self.complain(Trouble::Gap, format_args!(
                "a gap in channel {channel}: its listener has ended, so its subscribers are closed"
            ));
        }
        self.local.reset(channel);
    }
}
