//! What every part of one worker's Redis backend needs: the event loop, the settings and the log.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::fmt;
use std::rc::Rc;

use super::settings::Settings;
use super::stats::Stats;
use crate::host::{Host, Level};
use crate::throttle::Throttle;

pub struct Context {
    pub host: Rc<dyn Host>,
    pub settings: Settings,
    pub stats: Stats,
    /// Names this worker in Redis. It is a pub/sub topic too, so it lies within the namespace.
    pub worker_id: Vec<u8>,
    /// The latest first. See `session::description`.
    pub revoked_tokens: RefCell<VecDeque<u64>>,
    throttle: Throttle,
}

impl Context {
    pub fn new(host: Rc<dyn Host>, settings: Settings, stats: Stats) -> Rc<Self> {
        let (pid, time) = (std::process::id(), host.unix_time());
        let (high, low) = (host.random(), host.random());
        let name = format!("nchan_worker:{{{pid}:time:{time}:{high:016x}{low:016x}}}");
        Rc::new(Self {
            worker_id: [&settings.namespace, name.as_bytes()].concat(),
            host,
            settings,
            stats,
            revoked_tokens: RefCell::default(),
            throttle: Throttle::new(),
        })
    }

    pub fn log(&self, level: Level, message: fmt::Arguments) {
        let name = &self.settings.name;
        let message = format_args!("Redis upstream \"{name}\": {message}");
        self.host.log(level, message);
    }

    /// For trouble that each request or channel might report again.
    pub fn log_throttled(&self, level: Level, message: fmt::Arguments) {
        let write = |line: fmt::Arguments| self.log(level, line);
        self.throttle.log(self.host.now(), message, write);
    }
}
