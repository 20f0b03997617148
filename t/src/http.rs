//! HTTP requests and responses as values.

use std::fmt;
use std::io::{self, BufRead};

use crate::Pid;

/// How a request reaches nginx.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    Tcp,
    Tls,
    Unix,
    /// HTTP/2 over TLS, spoken by curl.
    Http2,
    /// Spoken by curl too. The test adds a `quic` listener with the number of the plain port.
    Http3,
}

/// A `&str` converts to a GET of that target.
#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub version: &'static str,
    pub headers: Headers,
    pub body: Vec<u8>,
    pub via: Via,
    pub worker: Option<Pid>,
}

impl Request {
    pub fn new(method: &str, target: impl Into<String>) -> Self {
        Self {
            method: method.into(),
            target: target.into(),
            version: "HTTP/1.1",
            headers: Headers::default(),
            body: Vec::new(),
            via: Via::Tcp,
            worker: None,
        }
    }

    pub fn get(target: impl Into<String>) -> Self {
        Self::new("GET", target)
    }

    pub fn post(target: impl Into<String>, body: impl AsRef<[u8]>) -> Self {
        Self::new("POST", target).body(body)
    }

    pub fn delete(target: impl Into<String>) -> Self {
        Self::new("DELETE", target)
    }

    /// Sets a header, in place of any earlier one of that name.
    pub fn header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.0.retain(|h| !h.0.eq_ignore_ascii_case(name));
        self.headers.0.push((name.into(), value.into()));
        self
    }

    /// Sets a header unless there is one of that name.
    pub fn default_header(self, name: &str, value: impl Into<String>) -> Self {
        match self.headers.get(name) {
            Some(_) => self,
            None => self.header(name, value),
        }
    }

    pub fn body(mut self, body: impl AsRef<[u8]>) -> Self {
        self.body = body.as_ref().into();
        self
    }

    pub fn http_1_0(mut self) -> Self {
        self.version = "HTTP/1.0";
        self
    }

    pub fn via(mut self, via: Via) -> Self {
        self.via = via;
        self
    }

    /// Sends the request to this worker. That works over `Via::Tcp` and `Via::Tls`.
    pub fn worker(mut self, worker: Pid) -> Self {
        self.worker = Some(worker);
        self
    }

    /// The request in HTTP/1. With a `Transfer-Encoding`, the body has to be encoded already.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut request = self.clone().default_header("Host", "localhost");
        let has_body = !self.body.is_empty() || ["POST", "PUT"].contains(&&*self.method);
        if has_body && self.headers.get("Transfer-Encoding").is_none() {
            request = request.default_header("Content-Length", self.body.len().to_string());
        }
        let (method, target, version) = (&self.method, &self.target, self.version);
        let head = format!("{method} {target} {version}\r\n{}\r\n", request.headers);
        [head.as_bytes(), &self.body].concat()
    }
}

impl From<&str> for Request {
    fn from(target: &str) -> Self {
        Self::get(target)
    }
}

impl From<String> for Request {
    fn from(target: String) -> Self {
        Self::get(target)
    }
}

impl From<&Request> for Request {
    fn from(request: &Request) -> Self {
        request.clone()
    }
}

/// Header fields in order, with their names as they were spelt.
#[derive(Clone, Debug, Default)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    /// The first value of a name, in any case.
    pub fn get(&self, name: &str) -> Option<&str> {
        let field = self.0.iter().find(|h| h.0.eq_ignore_ascii_case(name))?;
        Some(&field.1)
    }

    /// Reads fields up to and including the empty line.
    pub(crate) fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut headers = Vec::new();
        loop {
            let line = read_line(reader)?;
            if line.is_empty() {
                return Ok(Self(headers));
            }
            let field = line.split_once(':');
            let (name, value) = field.ok_or_else(|| malformed("header", &line))?;
            headers.push((name.into(), value.trim().into()));
        }
    }
}

impl fmt::Display for Headers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        (self.0.iter()).try_for_each(|(name, value)| write!(f, "{name}: {value}\r\n"))
    }
}

#[derive(Clone, Default)]
pub struct Response {
    pub status: u16,
    pub headers: Headers,
    pub body: Vec<u8>,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Asserts the status.
    #[track_caller]
    pub fn expect(self, status: u16) -> Self {
        assert!(self.status == status, "expected {status}, got {self:?}");
        self
    }
}

impl fmt::Debug for Response {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}\n{}\n{:.500}", self.status, self.headers, self.text())
    }
}

/// Reads a line, and returns it without its end.
pub(crate) fn read_line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    let line = line.strip_suffix(b"\n");
    let line = line.ok_or(io::ErrorKind::UnexpectedEof)?;
    Ok(String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(line)).into())
}

/// The error for bytes that break a protocol, as opposed to a connection that broke.
pub(crate) fn malformed(what: &str, found: impl fmt::Debug) -> io::Error {
    let message = format!("malformed {what}: {found:?}");
    io::Error::new(io::ErrorKind::InvalidData, message)
}
