//! Which Redis, if any, carries a location's channels.

mod upstream;

use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use nchan_backend::redis::{self, Mode, Server};

use super::endpoint::{Endpoint, Kinds, serve};
use super::setting::{Setting, flag, invalid, keyword, milliseconds, once, seconds, size};
use super::upstream::{Pass, Upstreams};
use crate::backend::LazyBackend;
use crate::backend::redis::Client;
use crate::nginx::conf::{Conf, Directive, Error, HTTP, LOCATION, SERVER, directive};
use crate::nginx::upstream::UPSTREAM;
use crate::nginx::variable::Template;
pub use upstream::DIRECTIVES as UPSTREAM_DIRECTIVES;
use upstream::Upstream;

const DEFAULT_URL: &str = "127.0.0.1:6379";
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

const MODES: &[(&str, Mode)] = &[
    ("backup", Mode::Backup),
    ("distributed", Mode::Distributed),
    ("nostore", Mode::NoStore),
    ("distributed-nostore", Mode::NoStore),
];

/// What holds for the whole `http` block.
#[derive(Default)]
pub struct Main {
    upstreams: Upstreams<Upstream>,
    count_interval: Setting<Option<Duration>>,
    inline_limit: Setting<Option<u64>>,
    has_stats_endpoint: bool,
    backends: HashMap<(Source, Usage), LazyBackend>,
    pub clients: Vec<Rc<Client>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Source {
    Upstream(Vec<u8>),
    Url(Server),
}

/// What can be set in an upstream as well as where it is used.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Usage {
    namespace: Option<&'static [u8]>,
    mode: Option<Mode>,
    ping_interval: Option<Duration>,
    fast_publish: Option<bool>,
}

impl Usage {
    fn or(self, other: Self) -> Self {
        Self {
            namespace: self.namespace.or(other.namespace),
            mode: self.mode.or(other.mode),
            ping_interval: self.ping_interval.or(other.ping_interval),
            fast_publish: self.fast_publish.or(other.fast_publish),
        }
    }
}

#[derive(Default)]
pub struct Settings {
    pass: Option<Pass>,
    /// The block has its `pass` only because that is inherited by default. C nchan has none here.
    is_pass_implied: bool,
    inheritable: Setting<Option<bool>>,
    url: Setting<Option<Server>>,
    uses_url: Setting<Option<bool>>,
    /// `nchan_storage_engine redis`.
    uses_engine: bool,
    usage: Usage,
    idle_timeout: Setting<Option<Duration>>,
    /// The argument of `nchan_redis_upstream_stats`.
    pub stats_of: Setting<Option<Template>>,
}

impl Settings {
    pub fn idle_timeout(&self) -> Duration {
        self.idle_timeout.unwrap_or(IDLE_TIMEOUT)
    }

    /// Whether the block itself asks for Redis. Ask before it has inherited.
    pub(super) fn is_named(&self) -> bool {
        self.pass.is_some() || *self.uses_url == Some(true) || self.uses_engine
    }

    /// Tells whether the block names an upstream that the enclosing one does not.
    fn inherit(&mut self, outer: &Self) -> bool {
        self.inheritable.inherit(&outer.inheritable);
        let outer_pass = outer.pass.as_ref().filter(|_| !outer.is_pass_implied);
        let is_new = self.pass.is_some() && self.pass.as_ref() != outer_pass;
        if self.pass.is_none() && self.inheritable.unwrap_or(self.uses_url.is_none()) {
            self.pass.clone_from(&outer.pass);
            self.is_pass_implied = outer.is_pass_implied || self.inheritable.is_none();
        }
        self.url.inherit(&outer.url);
        self.uses_url.inherit(&outer.uses_url);
        self.uses_engine |= outer.uses_engine;
        self.idle_timeout.inherit(&outer.idle_timeout);
        self.stats_of.inherit(&outer.stats_of);
        is_new
    }
}

const ANYWHERE: u32 = HTTP | SERVER | LOCATION;

#[rustfmt::skip]
pub(super) const DIRECTIVES: &[Directive] = &[
    directive(&[c"nchan_redis_pass"], ANYWHERE, 1..=1, |conf| Pass::read(conf).and_then(|pass| fill(&mut conf.location().redis.pass, pass))),
    directive(&[c"nchan_redis_pass_inheritable"], ANYWHERE, 1..=1, once!(location.redis.inheritable, flag)),
    directive(&[c"nchan_redis_namespace"], ANYWHERE | UPSTREAM, 1..=1, |conf| namespace(conf).and_then(|it| fill(&mut usage(conf).namespace, it))),
    directive(&[c"nchan_redis_storage_mode"], ANYWHERE | UPSTREAM, 1..=1, |conf| keyword(conf.argument(), MODES).and_then(|it| fill(&mut usage(conf).mode, it))),
    directive(&[c"nchan_redis_ping_interval"], ANYWHERE | UPSTREAM, 1..=1, |conf| seconds(conf).and_then(|it| fill(&mut usage(conf).ping_interval, it))),
    directive(&[c"nchan_redis_nostore_fastpublish"], HTTP | SERVER | UPSTREAM, 1..=1, |conf| flag(conf).and_then(|it| fill(&mut usage(conf).fast_publish, it))),
    directive(&[c"nchan_redis_idle_channel_cache_timeout"], ANYWHERE, 1..=1, once!(location.redis.idle_timeout, seconds)),
    directive(&[c"nchan_redis_fakesub_timer_interval"], HTTP, 1..=1, once!(main.redis.count_interval, milliseconds)),
    directive(&[c"nchan_redis_publish_msgpacked_max_size"], HTTP, 1..=1, once!(main.redis.inline_limit, size)),
    directive(&[c"nchan_redis_upstream_stats"], SERVER | LOCATION, 1..=1, upstream_stats),
    directive(&[c"nchan_redis_url"], ANYWHERE, 1..=1, once!(location.redis.url, url)),
    directive(&[c"nchan_use_redis"], ANYWHERE, 1..=1, once!(location.redis.uses_url, |conf| flag(conf).inspect(|_| deprecate(conf)))),
    directive(&[c"nchan_storage_engine"], ANYWHERE, 1..=1, storage_engine),
    directive(&[c"nchan_redis_wait_after_connecting"], ANYWHERE, 1..=1, super::ignore),
];

fn fill<T>(slot: &mut Option<T>, value: T) -> Result<(), Error> {
    slot.replace(value)
        .map_or(Ok(()), |_| Err("is duplicate".into()))
}

/// That of the block being read.
fn usage<'a>(conf: &'a mut Conf<'_>) -> &'a mut Usage {
    match conf.upstream_name() {
        Some(name) => &mut conf.main().redis.upstreams.entry(name).usage,
        None => &mut conf.location().redis.usage,
    }
}

fn namespace(conf: &mut Conf<'_>) -> Result<&'static [u8], Error> {
    match conf.argument() {
        word if word.iter().any(|byte| b"{}".contains(byte)) => {
            Err(invalid(word, "free of braces"))
        }
        word => Ok(word),
    }
}

/// An error does not quote the URL, which may hold a password.
fn parse_url(text: &[u8]) -> Result<Server, Error> {
    let server = str::from_utf8(text)
        .or(Err("it must be UTF-8"))
        .and_then(str::parse);
    server.map_err(|cause| format!("has an invalid URL: {cause}"))
}

fn deprecate(conf: &mut Conf<'_>) {
    conf.warn(format_args!(
        "is deprecated; use \"nchan_redis_pass\" and an upstream block"
    ));
}

fn url(conf: &mut Conf<'_>) -> Result<Server, Error> {
    if conf.location().redis.pass.is_some() {
        return Err("cannot follow \"nchan_redis_pass\"".into());
    }
    deprecate(conf);
    parse_url(conf.argument())
}

fn storage_engine(conf: &mut Conf<'_>) -> Result<(), Error> {
    if keyword(conf.argument(), &[("memory", false), ("redis", true)])? {
        conf.location().redis.uses_engine = true;
    }
    Ok(())
}

fn upstream_stats(conf: &mut Conf<'_>) -> Result<(), Error> {
    let name = conf.template(conf.argument())?;
    conf.location().redis.stats_of.replace(Some(name));
    conf.main().redis.has_stats_endpoint = true;
    serve(conf, Endpoint::RedisStats, Kinds::empty())
}

/// Comes after the endpoint has been inherited.
pub(super) fn merge(conf: &mut Conf<'_>, outer: &Settings) -> Result<(), Error> {
    let is_new = conf.location().redis.inherit(outer);
    let pass = conf.location().redis.pass.clone();
    let upstream = pass.as_ref().map(|pass| upstream::complete(conf, pass));
    let upstream = upstream.transpose()?.unwrap_or_default();

    let location = conf.location();
    let settings = &mut location.redis;
    let named = if is_new { upstream } else { Usage::default() };
    settings.usage = settings.usage.or(named).or(outer.usage);
    if location.backend.is_some() || !location.endpoint.has_channels() {
        return Ok(());
    }
    let (mut usage, is_pass_implied) = (settings.usage, settings.is_pass_implied);
    let source = match &pass {
        Some(pass) => Source::Upstream(pass.name.to_ascii_lowercase()),
        None if settings.uses_url.unwrap_or(false) || settings.uses_engine => Source::Url(
            (*settings.url)
                .clone()
                .map_or_else(|| parse_url(DEFAULT_URL.as_bytes()), Ok)?,
        ),
        None => return Ok(()),
    };
    // Values that only the upstream has are missing if `pass` stands in `http`. C nchan goes
    // without them, and a fleet that it shares has to agree on the keys.
    if is_pass_implied {
        usage = usage.or(upstream);
    }
    let key = (source, usage);
    if !conf.main().redis.backends.contains_key(&key) {
        if let Some(pass) = pass.filter(|_| usage != usage.or(upstream)) {
            conf.caution(&pass.error(
                "has its namespace, storage mode, ping interval and fast publishing ignored there; set them in \"http\" too",
            ));
        }
        let client = conf.main().redis.client(&key.0, usage)?;
        let backend = conf.main().add_backend(move || client.start());
        conf.main().redis.backends.insert(key.clone(), backend);
    }
    conf.location().backend = Some(conf.main().redis.backends[&key].clone());
    Ok(())
}

impl Main {
    fn client(&mut self, source: &Source, usage: Usage) -> Result<Rc<Client>, Error> {
        let (base, retention) = match source {
            Source::Upstream(name) => {
                let upstream = self.upstreams.entry(name);
                (
                    upstream.settings.clone(),
                    upstream.stats_retention(self.has_stats_endpoint),
                )
            }
            Source::Url(server) => (upstream::of_url(server)?, None),
        };
        let namespace = match usage.namespace.unwrap_or_default() {
            whole @ ([] | [.., b':']) => whole.to_vec(),
            name => [name, b":"].concat(),
        };
        let settings = redis::Settings {
            namespace,
            mode: usage.mode.unwrap_or(base.mode),
            ping_interval: usage.ping_interval.unwrap_or(base.ping_interval),
            fast_publish: usage.fast_publish.unwrap_or(base.fast_publish),
            count_interval: self.count_interval.unwrap_or(base.count_interval),
            inline_limit: self
                .inline_limit
                .map_or(base.inline_limit, |size| super::saturate(size) as usize),
            ..base
        };
        let client = Rc::new(Client::new(settings, retention));
        self.clients.push(client.clone());
        Ok(client)
    }
}
