//! A libpq connection string, as written in the configuration.

use std::error::Error as _;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, Host, SslMode, SslNegotiation};

use crate::{Address, Tls};

const DEFAULT_PORT: u16 = 5432;
const SCHEMES: [&str; 2] = ["postgresql://", "postgres://"];
const MALFORMED: &str = "it is neither a postgresql:// URL nor key=value pairs";
/// The options that `tokio-postgres` reads and that have an effect here.
const OPTIONS: [&str; 10] = [
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "options",
    "application_name",
    "connect_timeout",
    "channel_binding",
];
/// Those that we read ourselves.
const TLS_OPTIONS: [&str; 4] = ["sslmode", "sslrootcert", "sslcert", "sslkey"];
/// Those that are accepted since they are in so many strings, though we always do as we see fit.
const IDLE_OPTIONS: [&str; 6] = [
    "target_session_attrs",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
];

/// One server. It has no `Debug`, so that the password cannot reach a log.
#[derive(Clone)]
pub struct Server {
    pub(super) address: Address,
    /// What its certificate should be for.
    pub(super) name: String,
    pub(super) config: Config,
    pub(super) tls: Option<Tls>,
}

/// What `sslmode` and its kin ask for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsOptions {
    pub is_required: bool,
    pub checks_authority: bool,
    pub checks_name: bool,
    /// Without one, the system's authorities are trusted.
    pub root_certificate: Option<String>,
    pub certificate: Option<String>,
    pub key: Option<String>,
}

impl Server {
    /// The servers that a string names, in order. `load` may give `None` unless TLS is required.
    ///
    /// Errors never quote the string: in one that is mistyped, any part may be the password's.
    pub fn parse(
        text: &str,
        load: impl FnOnce(TlsOptions) -> Result<Option<Tls>, String>,
    ) -> Result<Vec<Self>, String> {
        let (config, tls) = read(text.trim())?;
        let mode = match &tls {
            Some(tls) if tls.is_required => SslMode::Require,
            _ => SslMode::Prefer,
        };
        let tls = tls.map(load).transpose()?.flatten();
        let server = |(address, name)| {
            let tls = tls.clone().filter(|_| !matches!(address, Address::Unix(_)));
            let mut config = config.clone();
            config.ssl_mode(if tls.is_some() {
                mode
            } else {
                SslMode::Disable
            });
            Self {
                address,
                name,
                config,
                tls,
            }
        };
        Ok(addresses(&config)?.into_iter().map(server).collect())
    }
}

/// An option of a connection string.
struct Pair<'a> {
    key: &'a str,
    value: String,
    /// As it was written, with its key.
    text: &'a str,
}

fn read(text: &str) -> Result<(Config, Option<TlsOptions>), String> {
    let scheme = SCHEMES.into_iter().find(|scheme| {
        let start = text.get(..scheme.len());
        start.is_some_and(|start| start.eq_ignore_ascii_case(scheme))
    });
    let (start, pairs, separator) = match scheme {
        Some(scheme) => {
            let rest = &text[scheme.len()..];
            let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
            if place.matches('@').count() > 1 || query.contains('@') {
                return Err(
                    "write \"@\" as %40 and \"?\" as %3F in a password or an option".into(),
                );
            }
            (format!("{scheme}{place}?"), url_pairs(query), "&")
        }
        None => (String::new(), keyword_pairs(text), " "),
    };
    let pairs = pairs.ok_or(MALFORMED)?;
    let known = [&OPTIONS[..], &TLS_OPTIONS, &IDLE_OPTIONS].concat();
    if let Some(index) = pairs.iter().position(|pair| !known.contains(&pair.key)) {
        let (number, known) = (index + 1, known.join(", "));
        return Err(format!("its option number {number} is none of {known}"));
    }

    let theirs = pairs.iter().filter(|pair| OPTIONS.contains(&pair.key));
    let theirs: Vec<_> = theirs.map(|pair| pair.text).collect();
    let mut config: Config = (start + &theirs.join(separator)).parse().map_err(explain)?;
    config.ssl_negotiation(SslNegotiation::Postgres);
    if config.get_user().is_none_or(str::is_empty) {
        return Err("it names no user".into());
    }
    if config.get_channel_binding() == ChannelBinding::Require {
        return Err("channel_binding=require is not supported; use sslmode=verify-full".into());
    }
    Ok((config, tls_options(&pairs)?))
}

fn explain(error: tokio_postgres::Error) -> String {
    let cause = error.source().map(ToString::to_string);
    let names_an_option = |cause: &String| cause.starts_with("invalid value for option");
    cause.filter(names_an_option).unwrap_or(MALFORMED.into())
}

fn url_pairs(query: &str) -> Option<Vec<Pair<'_>>> {
    let pair = |text| {
        let (key, value) = str::split_once(text, '=')?;
        let value = percent_decode_str(value).decode_utf8().ok()?.into();
        Some(Pair { key, value, text })
    };
    query
        .split('&')
        .filter(|text| !text.is_empty())
        .map(pair)
        .collect()
}

/// Values may stand in single quotes, and a backslash escapes the next character.
fn keyword_pairs(mut rest: &str) -> Option<Vec<Pair<'_>>> {
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let (key, after) = rest.split_once('=')?;
        let quoted = after.trim_start().strip_prefix('\'');
        let (mut characters, mut value) =
            (quoted.unwrap_or(after.trim_start()).chars(), String::new());
        loop {
            match (characters.next(), quoted.is_some()) {
                (Some('\\'), _) => value.push(characters.next()?),
                (Some('\''), true) | (None, false) => break,
                (Some(space), false) if space.is_whitespace() => break,
                (character, _) => value.push(character?),
            }
        }
        let (key, text) = (
            key.trim_end(),
            &rest[..rest.len() - characters.as_str().len()],
        );
        pairs.push(Pair { key, value, text });
        rest = characters.as_str().trim_start();
    }
    Some(pairs)
}

/// `None` for `sslmode=disable`. The rules are libpq's.
fn tls_options(pairs: &[Pair]) -> Result<Option<TlsOptions>, &'static str> {
    let [mode, root, certificate, key] = TLS_OPTIONS.map(|key| {
        let pair = pairs.iter().rfind(|pair| pair.key == key);
        pair.map(|pair| pair.value.clone())
            .filter(|value| !value.is_empty())
    });
    let is_system = root.as_deref() == Some("system");
    let root_certificate = root.filter(|_| !is_system);
    let mode = mode
        .as_deref()
        .unwrap_or(if is_system { "verify-full" } else { "prefer" });
    let (is_required, checks_authority) = match mode {
        "verify-full" => (true, true),
        _ if is_system => return Err("sslrootcert=system needs sslmode=verify-full"),
        "disable" => return Ok(None),
        "allow" | "prefer" => (false, false),
        "require" => (true, root_certificate.is_some()),
        "verify-ca" if root_certificate.is_some() => (true, true),
        "verify-ca" => return Err("sslmode=verify-ca needs a file in sslrootcert"),
        _ => {
            return Err(
                "sslmode must be disable, allow, prefer, require, verify-ca or verify-full",
            );
        }
    };
    let checks_name = mode == "verify-full";
    Ok(Some(TlsOptions {
        is_required,
        checks_authority,
        checks_name,
        root_certificate,
        certificate,
        key,
    }))
}

/// Where each server listens, and its name.
fn addresses(config: &Config) -> Result<Vec<(Address, String)>, &'static str> {
    let is_given = |host: &&Host| !matches!(host, Host::Tcp(name) if name.is_empty());
    let hosts: Vec<_> = config.get_hosts().iter().filter(is_given).collect();
    let (ips, ports) = (config.get_hostaddrs(), config.get_ports());
    let count = hosts.len().max(ips.len());
    if count == 0 {
        return Err("it names no host; for a Unix socket, give its directory as the host");
    }
    // An option `port` overrides the default that a URL's one host has been given.
    let ports = &ports[if count == 1 {
        ports.len().saturating_sub(1)
    } else {
        0
    }..];
    if ![hosts.len(), ips.len()]
        .iter()
        .all(|&given| given == 0 || given == count)
        || (ports.len() > 1 && ports.len() != count)
    {
        return Err("its lists of hosts and ports differ in length");
    }
    let address = |index: usize| {
        let port = *ports.get(index).or(ports.first()).unwrap_or(&DEFAULT_PORT);
        let ip = ips.get(index).map(ToString::to_string);
        let name = match (hosts.get(index), &ip) {
            (Some(Host::Tcp(name)), _) => name.clone(),
            (Some(Host::Unix(directory)), None) => {
                return (
                    Address::Unix(directory.join(format!(".s.PGSQL.{port}"))),
                    String::new(),
                );
            }
            _ => ip.clone().unwrap_or_default(),
        };
        let host = ip.unwrap_or(name.clone());
        (Address::Tcp { host, port }, name)
    };
    Ok((0..count).map(address).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(text: &str) -> Result<String, String> {
        let servers = Server::parse(text, |_| Ok(None))?;
        let places: Vec<_> = servers.iter().map(|it| it.address.to_string()).collect();
        Ok(places.join(" "))
    }

    #[test]
    fn both_syntaxes_name_servers() {
        for (text, expected) in [
            ("postgresql://app@db/shop", "db:5432"),
            (
                " Postgres://app@db:1,[::1]:2/shop?target_session_attrs=any",
                "db:1 [::1]:2",
            ),
            ("postgresql://app@db/shop?port=7", "db:7"),
            (
                "postgresql://app@:7/shop?host=/run/pg",
                "unix:/run/pg/.s.PGSQL.7",
            ),
            ("postgresql://app@%2Frun/shop", "unix:/run/.s.PGSQL.5432"),
            ("user = app\n host=a,b port='7'", "a:7 b:7"),
            ("user=app host=db hostaddr=127.0.0.1", "127.0.0.1:5432"),
        ] {
            assert_eq!(places(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn tls_options_are_taken_out_and_the_rest_stays_whole() {
        for text in [
            r"user=app sslmode=verify-full password='it\'s sslkey=x' sslrootcert=my\ ca",
            "postgresql://app:it's%20sslkey=x@db?sslrootcert=my%20ca&sslmode=verify-full",
        ] {
            let (config, tls) = read(text).unwrap();
            assert_eq!(config.get_password(), Some(&b"it's sslkey=x"[..]));
            let tls = tls.unwrap();
            assert_eq!(
                (tls.root_certificate.as_deref(), tls.key),
                (Some("my ca"), None)
            );
            assert!(tls.checks_name);
        }
    }

    #[test]
    fn each_sslmode_checks_what_libpq_checks() {
        for (options, expected) in [
            ("sslmode=disable", None),
            ("", Some([false, false, false])),
            ("sslmode=require", Some([true, false, false])),
            ("sslmode=require sslrootcert=ca", Some([true, true, false])),
            (
                "sslmode=verify-ca sslrootcert=ca",
                Some([true, true, false]),
            ),
            ("sslmode=verify-full", Some([true, true, true])),
            ("sslrootcert=system", Some([true, true, true])),
        ] {
            let (_, tls) = read(&format!("user=app {options}")).unwrap();
            let checks = tls.map(|tls| [tls.is_required, tls.checks_authority, tls.checks_name]);
            assert_eq!(checks, expected, "{options}");
        }
    }

    #[test]
    fn errors_name_the_cause_and_never_the_password() {
        for (text, cause) in [
            ("postgresql://app:a@secret@db/shop", "%40"),
            ("postgresql://app:a?secret@db/shop", "%3F"),
            ("postgresql://app:secret/shop", "`port`"),
            ("mysql://app:secret@db/shop", "neither"),
            ("user=app host=db password='secret", "neither"),
            ("user=app host=db password=a secret=b", "number 4"),
            ("host=db password=secret", "no user"),
            ("user=app password=secret", "no host"),
            ("user=app host=a,b,c port=1,2", "differ"),
            ("user=app host=db sslmode=secret", "sslmode must be"),
            ("user=app host=db sslmode=verify-ca", "sslrootcert"),
        ] {
            let error = places(text).unwrap_err();
            assert!(
                error.contains(cause) && !error.contains("secret"),
                "{text}: {error}"
            );
        }
    }
}
