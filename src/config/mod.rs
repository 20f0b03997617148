//! The directives, and the settings that they leave for the workers.
//!
//! Each topic has its own settings and its own part of the directive table.

pub mod benchmark;
pub mod channel;
pub mod endpoint;
pub mod envelope;
pub mod hooks;
pub mod message;
mod postgres;
pub mod redis;
mod setting;
pub mod subscriber;
mod token;
mod upstream;

use std::cell::LazyCell;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use nchan_backend::Backend;
use nchan_protocol::websocket::DeflateSettings;

use crate::backend::LazyBackend;
use crate::endpoint::{Router, variables};
use crate::nginx::conf::{Block, Conf, CoreSettings, Directive, Error};
use crate::nginx::zone::{Core, Shared};
use setting::Setting;
pub use setting::saturate;

pub const DIRECTIVES: &[&[Directive]] = &[
    endpoint::DIRECTIVES,
    channel::DIRECTIVES,
    message::DIRECTIVES,
    subscriber::DIRECTIVES,
    benchmark::DIRECTIVES,
    hooks::DIRECTIVES,
    postgres::DIRECTIVES,
    envelope::DIRECTIVES,
    token::DIRECTIVES,
    redis::DIRECTIVES,
    redis::UPSTREAM_DIRECTIVES,
];

const DEFAULT_ZONE_SIZE: u64 = 128 << 20;

/// What holds for the whole `http` block.
#[derive(Default)]
pub struct Main {
    pub zone_size: Setting<Option<u64>>,
    /// Where large messages go. By default, the first server's `client_body_temp_path`.
    pub temp_path: Setting<Option<PathBuf>>,
    pub deflate: DeflateSettings,
    pub drain: Setting<Duration>,
    pub io_uring: Setting<Option<bool>>,
    pub backends: Vec<LazyBackend>,
    pub redis: redis::Main,
    pub postgres: postgres::Main,
    /// Whether anyone can ask this server's subscribers to describe themselves.
    pub has_inquiries: bool,
    pub benchmarks: Vec<Block>,
    /// Whether any location shows metrics.
    pub has_metrics: bool,
    pub uses_previous_id: bool,
    /// There once nginx has set the zone up.
    pub shared: Option<Shared>,
    pub core: Core,
}

impl Main {
    /// `start` runs in each worker, as that starts.
    fn add_backend(&mut self, start: impl FnOnce() -> Box<dyn Backend> + 'static) -> LazyBackend {
        let backend: LazyBackend = Rc::new(LazyCell::new(Box::new(start)));
        self.backends.push(backend.clone());
        backend
    }

    /// Sets up what the workers share besides the store. Only now is their number known.
    pub fn share(&self, workers: usize) -> io::Result<()> {
        self.redis
            .clients
            .iter()
            .try_for_each(|client| client.share(workers))
    }

    pub fn zone_size(&self) -> u64 {
        self.zone_size.unwrap_or(DEFAULT_ZONE_SIZE)
    }
}

/// The settings of a block, with what it inherits.
#[derive(Default)]
pub struct Location {
    pub endpoint: endpoint::Settings,
    pub channel: channel::Settings,
    pub benchmark: benchmark::Settings,
    pub message: message::Settings,
    pub subscriber: subscriber::Settings,
    pub hooks: hooks::Settings,
    pub envelope: envelope::Settings,
    pub token: token::Settings,
    pub redis: redis::Settings,
    pub postgres: postgres::Settings,
    pub core: CoreSettings,
    /// What carries its channels, unless they live in this server alone.
    pub backend: Option<LazyBackend>,
    /// Whether a cookie may decide what a client gets here.
    pub is_guarded: bool,
}

pub fn begin(conf: &mut Conf<'_>) -> Result<(), Error> {
    variables::ALL
        .iter()
        .try_for_each(|variable| conf.add_variable(variable))
}

pub fn merge(conf: &mut Conf<'_>, outer: &Location) -> Result<(), Error> {
    if conf.main().temp_path.is_none() {
        let path = conf.client_body_temp_path();
        conf.main().temp_path.replace(Some(path));
    }
    let core = conf.core_settings();
    let location = conf.location();
    location.core = core;
    location
        .endpoint
        .inherit(&outer.endpoint, core.is_anonymous)?;
    location.channel.inherit(&outer.channel);
    location.benchmark.inherit(&outer.benchmark);
    location.message.inherit(&outer.message);
    location.subscriber.inherit(&outer.subscriber);
    location.hooks.inherit(&outer.hooks);
    location.envelope.inherit(&outer.envelope);
    location.token.inherit(&outer.token);
    location.is_guarded = location.hooks.authorize.is_some()
        || location.channel.depends_on_cookie()
        || location.token.depends_on_cookie();
    if location.endpoint.handler.is_some() {
        hooks::Settings::complete(conf)?;
        benchmark::Settings::complete(conf);
        conf.set_handler::<Router>();
    }
    postgres::merge(conf, outer)?;
    redis::merge(conf, &outer.redis)?;
    Ok(())
}

pub fn finish(conf: &mut Conf<'_>) -> Result<(), Error> {
    let uses_previous_id = conf.uses_variable("nchan_prev_message_id");
    let main = conf.main();
    main.uses_previous_id = uses_previous_id;
    main.has_inquiries |= !main.backends.is_empty();
    let size = main
        .zone_size()
        .try_into()
        .map_err(|_| "nchan_shared_memory_size is too large")?;
    // Without a server block there is nothing to serve.
    if main.temp_path.is_some() {
        conf.add_zone(size)
    } else {
        Ok(())
    }
}

/// The handler of directives that have no effect.
fn ignore(conf: &mut Conf<'_>) -> Result<(), Error> {
    conf.warn(format_args!("is obsolete, and is ignored"));
    Ok(())
}
