//! Which PostgreSQL database, if any, carries a location's channels.

use std::ffi::CString;
use std::time::Duration;

use nchan_backend::Tls;
use nchan_backend::postgres::{self, Format, Namespace, Server, TlsOptions};

use super::Location;
use super::setting::{Setting, invalid, keyword, milliseconds, once, read, saturate, size};
use super::upstream::{Pass, Upstreams};
use crate::backend::{self, LazyBackend};
use crate::nginx::conf::{Conf, Directive, Error, HTTP, LOCATION, SERVER, directive};
use crate::nginx::peer::tls::{Options, Verify};
use crate::nginx::upstream::UPSTREAM;

const FORMATS: &[(&str, Format)] = &[("plain", Format::Plain), ("segmented", Format::Segmented)];

/// What holds for the whole `http` block.
pub type Main = Upstreams<Upstream>;

#[derive(Default)]
pub struct Upstream {
    servers: Vec<Server>,
    namespace: Setting<Namespace>,
    format: Setting<Format>,
    ping_interval: Setting<Option<Duration>>,
    idle_channel_timeout: Setting<Option<Duration>>,
    max_message_size: Setting<Option<u64>>,
    /// There once a location uses it.
    backend: Option<LazyBackend>,
}

#[derive(Default)]
pub struct Settings {
    pass: Setting<Option<Pass>>,
    /// All blocks but `http` get merged.
    is_merged: bool,
}

/// Like [`once`], for the `upstream` block being read.
macro_rules! in_upstream {
    ($field:ident, $read:expr) => {
        |conf| {
            let value = read(conf, $read)?;
            upstream(conf).$field.set_once(value.into())
        }
    };
}

#[rustfmt::skip]
pub(super) const DIRECTIVES: &[Directive] = &[
    directive(&[c"nchan_postgres_pass"], HTTP | SERVER | LOCATION, 1..=1, once!(location.postgres.pass, pass)),
    directive(&[c"nchan_postgres_server"], UPSTREAM, 1..=1, server),
    directive(&[c"nchan_postgres_namespace"], UPSTREAM, 1..=1, in_upstream!(namespace, namespace)),
    directive(&[c"nchan_postgres_format"], UPSTREAM, 1..=1, in_upstream!(format, |conf| keyword(conf.argument(), FORMATS))),
    directive(&[c"nchan_postgres_ping_interval"], UPSTREAM, 1..=1, in_upstream!(ping_interval, milliseconds)),
    directive(&[c"nchan_postgres_idle_channel_timeout"], UPSTREAM, 1..=1, in_upstream!(idle_channel_timeout, milliseconds)),
    directive(&[c"nchan_postgres_max_message_size"], UPSTREAM, 1..=1, in_upstream!(max_message_size, size)),
];

fn upstream<'a>(conf: &'a mut Conf<'_>) -> &'a mut Upstream {
    let name = conf
        .upstream_name()
        .expect("the directive has no other context");
    conf.hold_upstream();
    conf.main().postgres.entry(name)
}

fn pass(conf: &mut Conf<'_>) -> Result<Option<Pass>, Error> {
    let is_off = conf.argument().eq_ignore_ascii_case(b"off");
    (!is_off).then(|| Pass::read(conf)).transpose()
}

fn namespace(conf: &mut Conf<'_>) -> Result<Namespace, Error> {
    let (word, most) = (conf.argument(), Namespace::MAX);
    Namespace::new(word).ok_or_else(|| invalid(word, &format!("text of at most {most} bytes")))
}

fn server(conf: &mut Conf<'_>) -> Result<(), Error> {
    let text = str::from_utf8(conf.argument()).or(Err("must be UTF-8"))?;
    let servers = Server::parse(text, |options| load_tls(conf, options));
    let servers = servers.map_err(|cause| format!("cannot be used: {cause}"))?;
    upstream(conf).servers.extend(servers);
    Ok(())
}

fn load_tls(conf: &Conf<'_>, tls: TlsOptions) -> Result<Option<Tls>, Error> {
    if cfg!(not(ngx_feature = "ssl")) && !tls.is_required {
        return Ok(None);
    }
    let file = |name: Option<String>| {
        let path = name.map(|name| CString::new(conf.file(name.as_bytes())));
        path.transpose().or(Err("a file's name has a NUL"))
    };
    let options = Options {
        verify: match (tls.checks_authority, tls.checks_name) {
            (_, true) => Verify::Name,
            (true, _) => Verify::Authority,
            _ => Verify::Nothing,
        },
        trusted_file: file(tls.root_certificate)?,
        certificate: file(tls.certificate)?,
        key: file(tls.key)?,
        ..Options::default()
    };
    options.load().map(Some)
}

/// Comes after the endpoint has been inherited, and before Redis's settings are: of the two
/// backends, the one that the innermost block names carries the channels.
pub(super) fn merge(conf: &mut Conf<'_>, outer: &Location) -> Result<(), Error> {
    let location = conf.location();
    for block in [&*location, outer]
        .into_iter()
        .filter(|block| !block.postgres.is_merged)
    {
        if let Some(pass) = block
            .postgres
            .pass
            .as_ref()
            .filter(|_| block.redis.is_named())
        {
            return Err(pass.error("cannot serve a block that also names Redis"));
        }
    }
    location.postgres.is_merged = true;
    if !location.redis.is_named() {
        location.postgres.pass.inherit(&outer.postgres.pass);
    }
    let has_channels = location.endpoint.has_channels();
    let Some(pass) = (*location.postgres.pass).clone() else {
        return Ok(());
    };
    // This fails if there is no such block.
    pass.servers(conf)?;
    let main = conf.main();
    let upstream = main.postgres.entry(pass.name);
    if upstream.servers.is_empty() {
        return Err(pass.error("has no \"nchan_postgres_server\""));
    }
    if has_channels {
        let (existing, settings) = (upstream.backend.clone(), upstream.settings(pass.name));
        let backend =
            existing.unwrap_or_else(|| main.add_backend(|| backend::postgres::start(settings)));
        main.postgres.entry(pass.name).backend = Some(backend.clone());
        conf.location().backend = Some(backend);
    }
    Ok(())
}

impl Upstream {
    fn settings(&self, name: &[u8]) -> postgres::Settings {
        let base = postgres::Settings::default();
        postgres::Settings {
            name: String::from_utf8_lossy(name).to_lowercase(),
            servers: self.servers.clone(),
            namespace: (*self.namespace).clone(),
            format: *self.format,
            ping_interval: self.ping_interval.unwrap_or(base.ping_interval),
            idle_channel_timeout: self
                .idle_channel_timeout
                .unwrap_or(base.idle_channel_timeout),
            max_message_size: self
                .max_message_size
                .map_or(base.max_message_size, |size| saturate(size) as usize),
        }
    }
}
