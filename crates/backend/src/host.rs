//! What a backend needs from the event loop that it runs on.

use std::any::Any;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use futures_lite::future;
use tokio::io::{AsyncRead, AsyncWrite};

/// A future that stays on its worker's one thread.
pub type Task<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A single-threaded event loop: an nginx worker, or a simulated one in tests. Backends get all
/// their time and randomness from it, so that a simulation can be repeated from its seed.
pub trait Host {
    /// Runs the task to its end. It starts after the events at hand, never within this call.
    fn spawn(&self, task: Task<'static, ()>);

    /// A sleep does not keep an exiting worker alive.
    fn sleep(&self, duration: Duration) -> Task<'static, ()>;

    /// Lets the event loop see to what has happened meanwhile. It never waits for more.
    fn yield_now(&self) -> Task<'static, ()> {
        Box::pin(future::yield_now())
    }

    /// Time since some fixed moment. It never goes back.
    fn now(&self) -> Duration;

    /// The time of day, since 1970. It can jump, and differs between servers.
    fn wall_clock(&self) -> Duration;

    /// Random bits, which differ between workers.
    fn random(&self) -> u64;

    /// Resolves the name anew, and tries its addresses in turn.
    fn connect(&self, address: &Address) -> Task<'static, io::Result<Box<dyn Stream>>>;

    /// The addresses that a name stands for, for a caller that has to try each by itself.
    fn resolve(&self, address: &Address) -> Task<'static, io::Result<Vec<Address>>> {
        Box::pin(future::ready(Ok(vec![address.clone()])))
    }

    fn log(&self, level: Level, message: fmt::Arguments);
}

impl dyn Host {
    /// [`Host::wall_clock`] in whole seconds.
    pub fn unix_time(&self) -> u32 {
        self.wall_clock().as_secs() as u32
    }

    /// The future's output, or `None` if it takes longer than `limit`.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            self.sleep(limit).await;
            None
        };
        future::or(async { Some(work.await) }, expiry).await
    }
}

/// A connection, closed when dropped.
pub trait Stream: AsyncRead + AsyncWrite + Unpin {
    /// Makes the TLS handshake; what is read and written afterwards is encrypted. `name` is the
    /// host name or IP address that the server's certificate should be for.
    fn start_tls<'a>(&'a mut self, tls: &'a Tls, name: &'a str) -> Task<'a, io::Result<()>>;

    /// The hash of the server's certificate for channel binding (`tls-server-end-point` of
    /// RFC 5929). `None` without TLS, or if that RFC defines none for the certificate.
    fn certificate_hash(&self) -> Option<Vec<u8>> {
        None
    }
}

/// Certificates and verification rules, loaded with the configuration. Only the host looks inside.
#[derive(Clone)]
pub struct Tls(pub Rc<dyn Any>);

/// Where a server listens.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Address {
    /// `host` is a name or an IP address, without brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Unix(PathBuf),
}

impl Address {
    /// The socket address, if there is no name to resolve.
    pub fn literal(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp { host, port } => Some(SocketAddr::new(host.parse().ok()?, *port)),
            Self::Unix(_) => None,
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// The levels of nginx's error log that backends use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Error,
    Warn,
    Notice,
}
