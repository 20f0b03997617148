//! A request's path, query string and signature.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::LazyLock;

use md5::{Digest, Md5};
use memchr::memmem::{self, Finder};
use nchan_protocol::http::percent_decode;

use super::error::Error;
use super::info::Attributes;
use crate::App;
use crate::channel::{Channel, Kind, check_user};

/// More would keep the event loop for too long while it is hashed and parsed.
pub const MAX_BODY: usize = 1 << 20;
/// How many seconds a request's timestamp may be off.
const TOLERANCE: u64 = 600;
const SIGNATURE: &[u8] = b"auth_signature";

/// A request that the app has signed.
pub struct Request<'app, 'a> {
    pub app: &'app App,
    pub operation: Operation<'a>,
    body_md5: Option<Cow<'a, [u8]>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    Trigger {
        is_batch: bool,
    },
    ListChannels {
        prefix: String,
        attributes: Attributes,
    },
    Describe {
        channel: Channel<'a>,
        attributes: Attributes,
    },
    ListUsers {
        channel: Channel<'a>,
    },
    Terminate {
        user: &'a str,
    },
}

/// The parameters, decoded, with their names in lower case and in order.
struct Query<'a>(Vec<(Decoded<'a>, Decoded<'a>)>);

type Decoded<'a> = Cow<'a, [u8]>;

impl<'a> Query<'a> {
    fn parse(text: &'a [u8]) -> Self {
        let parameter = |pair: &'a [u8]| {
            let mut parts = pair.splitn(2, |&byte| byte == b'=');
            let mut next = || percent_decode(parts.next().unwrap_or_default());
            let (mut name, value) = (next(), next());
            if name.iter().any(u8::is_ascii_uppercase) {
                name.to_mut().make_ascii_lowercase();
            }
            (name, value)
        };
        let pairs = text.split(|&byte| byte == b'&').filter(|it| !it.is_empty());
        let mut parameters: Vec<_> = pairs.map(parameter).collect();
        parameters.sort_by(|a, b| a.0.cmp(&b.0));
        Self(parameters)
    }

    fn get(&self, name: impl AsRef<[u8]>) -> Option<&Cow<'a, [u8]>> {
        let (_, value) = self.0.iter().find(|it| *it.0 == *name.as_ref())?;
        Some(value)
    }

    fn text(&self, name: &str) -> Cow<'_, str> {
        String::from_utf8_lossy(self.get(name).map_or(&[], |it| it))
    }

    fn required(&self, name: &str) -> Result<&[u8], Error> {
        let missing = || Error::unauthorized(format!("the query string lacks {name}"));
        self.get(name).map(|it| &**it).ok_or_else(missing)
    }

    /// As it is signed.
    fn canonical(&self) -> Vec<u8> {
        let mut text = Vec::with_capacity(256);
        for (name, value) in self.0.iter().filter(|it| *it.0 != *SIGNATURE) {
            for part in [&b"&"[..text.len().min(1)], name, b"=", value] {
                text.extend_from_slice(part);
            }
        }
        text
    }
}

impl<'app, 'a> Request<'app, 'a> {
    /// `path` is decoded, and may have a prefix. `target` is the path and query string as they came.
    pub fn parse(
        apps: &'app [App],
        method: &str,
        path: &'a [u8],
        target: &'a [u8],
        now: u32,
    ) -> Result<Self, Error> {
        let path = str::from_utf8(path).map_err(|_| Error::invalid("the path is not UTF-8"))?;
        let mut parts = target.splitn(2, |&byte| byte == b'?');
        let raw_path = parts.next().unwrap_or_default();
        let query = Query::parse(parts.next().unwrap_or_default());
        let (app, start, rest) =
            find_app(apps, path).or_else(|error| find_by_key(apps, path, &query).ok_or(error))?;
        // Some SDKs sign the prefix too, and some the path as it is in the URL.
        // An end of the raw path counts only if it is what will be served: a `#` or a `..` could
        // put any operation beside a path that has been signed.
        let served = &path.as_bytes()[start..];
        let raw_end = memmem::find(raw_path, b"/apps/").map(|at| &raw_path[at..]);
        let raw_end = raw_end.filter(|it| *percent_decode(it) == *served);
        let paths = [served, path.as_bytes(), raw_end.unwrap_or(served), raw_path];
        authenticate(app, method, paths, &query, now)?;
        let (operation, allowed) = Operation::parse(rest, &query)?;
        if method != allowed {
            return Err(Error(405, format!("this path takes {allowed}").into()));
        }
        let body_md5 = query.get("body_md5").cloned();
        Ok(Self {
            app,
            operation,
            body_md5,
        })
    }

    /// The signature covers the body only by way of its digest.
    pub fn check_body(&self, body: &[u8]) -> Result<(), Error> {
        let is_digest = |hex: &[u8]| {
            base16ct::mixed::decode(hex, &mut [0; 16]).is_ok_and(|it| *it == *Md5::digest(body))
        };
        match &self.body_md5 {
            None if body.is_empty() => Ok(()),
            None => Err(Error::unauthorized("a request with a body needs body_md5")),
            Some(hex) if is_digest(hex) => Ok(()),
            Some(_) => Err(Error::unauthorized(
                "body_md5 is not the digest of the body",
            )),
        }
    }
}

/// Also gives where `/apps/` starts in the path, and what follows the app's id.
fn find_app<'app, 'a>(
    apps: &'app [App],
    path: &'a str,
) -> Result<(&'app App, usize, &'a str), Error> {
    let mut reason = "the API is under /apps/ID/, and /app/KEY takes only WebSockets";
    for (start, _) in path.match_indices("/apps") {
        if let Some(below) = path[start..].strip_prefix("/apps/") {
            let (id, rest) = below.split_once('/').unwrap_or((below, ""));
            if let Some(app) = apps.iter().find(|app| app.id == id) {
                return Ok((app, start, rest));
            }
            reason = "no app has this id";
        }
    }
    Err(Error(404, reason.into()))
}

/// Like [`find_app`]. The SDK for Python leaves `/apps/ID` out of this one request.
fn find_by_key<'app, 'a>(
    apps: &'app [App],
    path: &'a str,
    query: &Query<'_>,
) -> Option<(&'app App, usize, &'a str)> {
    let start = path.find("/users/").filter(|_| !path.contains("/apps/"))?;
    let app = apps.iter().find(|app| app.key == query.text("auth_key"))?;
    Some((app, start, &path[start + 1..]))
}

fn authenticate(
    app: &App,
    method: &str,
    paths: [&[u8]; 4],
    query: &Query<'_>,
    now: u32,
) -> Result<(), Error> {
    if query.required("auth_key")? != app.key.as_bytes() {
        return Err(Error::unauthorized("auth_key is not this app's key"));
    }
    if query.required("auth_version")? != b"1.0" {
        return Err(Error::unauthorized("auth_version must be 1.0"));
    }
    let timestamp = str::from_utf8(query.required("auth_timestamp")?).ok();
    let timestamp = timestamp.and_then(|it| it.parse::<u64>().ok());
    if timestamp.is_none_or(|it| it.abs_diff(now.into()) > TOLERANCE) {
        return Err(Error::unauthorized(format!(
            "auth_timestamp must be within {TOLERANCE} seconds of the server's time, {now}"
        )));
    }
    let (signature, parameters) = (query.required("auth_signature")?, query.canonical());
    let is_signed = |path| {
        app.has_signed(
            &[method.as_bytes(), b"\n", path, b"\n", &parameters],
            signature,
        )
    };
    match paths.into_iter().any(is_signed) {
        true => Ok(()),
        false => Err(Error::unauthorized(
            "auth_signature is wrong; check the app's secret",
        )),
    }
}

impl<'a> Operation<'a> {
    /// `path` is what follows `/apps/ID/`. It also gives the method that goes with it.
    fn parse(path: &'a str, query: &Query<'_>) -> Result<(Self, &'static str), Error> {
        let attributes = || Attributes::parse(&query.text("info"));
        let channel = |name| Channel::parse(name).map_err(Error::invalid);
        let path = path.strip_suffix('/').unwrap_or(path);
        Ok(match path.split_once('/').unwrap_or((path, "")) {
            ("events", "") => (Self::Trigger { is_batch: false }, "POST"),
            ("batch_events", "") => (Self::Trigger { is_batch: true }, "POST"),
            ("channels", "") => {
                let (prefix, attributes) =
                    (query.text("filter_by_prefix").into_owned(), attributes()?);
                attributes.check_for_list(&prefix)?;
                (Self::ListChannels { prefix, attributes }, "GET")
            }
            ("channels", rest) if let Some(name) = rest.strip_suffix("/users") => {
                let channel = channel(name)?;
                if channel.kind != Kind::Presence {
                    return Err(Error::invalid("only a presence channel has users"));
                }
                (Self::ListUsers { channel }, "GET")
            }
            ("channels", name) => {
                let (channel, attributes) = (channel(name)?, attributes()?);
                attributes.check_for(channel)?;
                (
                    Self::Describe {
                        channel,
                        attributes,
                    },
                    "GET",
                )
            }
            ("users", rest) if let Some(user) = rest.strip_suffix("/terminate_connections") => {
                check_user(user).map_err(Error::invalid)?;
                (Self::Terminate { user }, "POST")
            }
            _ => return Err(Error(404, "the API has no such path".into())),
        })
    }
}

/// Where the first signature of a request lies in a line of a log. Its reader could repeat that request.
pub fn find_signature(text: &[u8]) -> Option<Range<usize>> {
    static NAME: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(b"auth_signature="));
    NAME.find_iter(text).find_map(|at| {
        let start = at + SIGNATURE.len() + 1;
        // Without a branch for each range, since digits and letters come at random.
        let is_hex = |it: &&u8| it.is_ascii_digit() | ((**it | 0x20).wrapping_sub(b'a') < 6);
        let length = text[start..].iter().take_while(is_hex).count();
        (length > 0).then_some(start..start + length)
    })
}
