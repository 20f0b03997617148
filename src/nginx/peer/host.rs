//! This worker's event loop, as the [`Host`] that backends' clients run on.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use nchan_backend::{Address, Host, Level, Stream, Task, Tls};
use socket2::SockAddr;

use super::connection::Peer;
use super::dns;
#[cfg(ngx_feature = "ssl")]
use super::openssl;
use crate::nginx::process::random;
use crate::nginx::time::uptime;
use crate::nginx::{event, executor, log};

/// How long one of a name's addresses may take before the next is tried.
const ATTEMPT: Duration = Duration::from_secs(2);

/// This worker, as the place where backends run.
pub struct EventLoop;

impl Host for EventLoop {
    fn spawn(&self, task: Task<'static, ()>) {
        executor::spawn(task).detach();
    }

    fn sleep(&self, duration: Duration) -> Task<'static, ()> {
        Box::pin(event::cancelable_sleep(duration))
    }

    fn yield_now(&self) -> Task<'static, ()> {
        Box::pin(executor::yield_now())
    }

    fn now(&self) -> Duration {
        uptime()
    }

    fn wall_clock(&self) -> Duration {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn random(&self) -> u64 {
        u64::from_ne_bytes(random())
    }

    fn connect(&self, address: &Address) -> Task<'static, io::Result<Box<dyn Stream>>> {
        let address = address.clone();
        Box::pin(async move { Ok(Box::new(connect(&address).await?) as _) })
    }

    fn resolve(&self, address: &Address) -> Task<'static, io::Result<Vec<Address>>> {
        Box::pin(addresses(address.clone()))
    }

    fn log(&self, level: Level, message: fmt::Arguments) {
        let level = match level {
            Level::Error => log::Level::Error,
            Level::Warn => log::Level::Warn,
            Level::Notice => log::Level::Notice,
        };
        log::log(level, message);
    }
}

/// What a name stands for; any other address stands for itself.
async fn addresses(address: Address) -> io::Result<Vec<Address>> {
    let (Address::Tcp { host, port }, None) = (&address, address.literal()) else {
        return Ok(vec![address]);
    };
    let literal = |target: SocketAddr| Address::Tcp {
        host: match target {
            SocketAddr::V6(it) if it.scope_id() != 0 => format!("{}%{}", it.ip(), it.scope_id()),
            _ => target.ip().to_string(),
        },
        port: *port,
    };
    let targets = dns::resolve(host, *port).await?;
    Ok(targets
        .iter()
        .filter_map(SockAddr::as_socket)
        .map(literal)
        .collect())
}

/// Resolves the address anew, and tries what it stands for in turn.
async fn connect(address: &Address) -> io::Result<Peer> {
    let mut targets = match (address, address.literal()) {
        (_, Some(literal)) => vec![literal.into()],
        (Address::Unix(path), _) => vec![SockAddr::unix(path)?],
        (Address::Tcp { host, port }, _) => dns::resolve(host, *port).await?,
    };
    let last = targets.pop().ok_or(io::ErrorKind::AddrNotAvailable)?;
    for target in &targets {
        let expiry = async {
            event::cancelable_sleep(ATTEMPT).await;
            Err(io::ErrorKind::TimedOut.into())
        };
        if let Ok(peer) = futures_lite::future::or(Peer::connect(target), expiry).await {
            return Ok(peer);
        }
    }
    Peer::connect(&last).await
}

impl Stream for Peer {
    #[cfg(ngx_feature = "ssl")]
    fn start_tls<'a>(&'a mut self, tls: &'a Tls, name: &'a str) -> Task<'a, io::Result<()>> {
        Box::pin(openssl::handshake(self, tls, name))
    }

    #[cfg(ngx_feature = "ssl")]
    fn certificate_hash(&self) -> Option<Vec<u8>> {
        openssl::certificate_hash(self)
    }

    #[cfg(not(ngx_feature = "ssl"))]
    fn start_tls<'a>(&'a mut self, _: &'a Tls, _: &'a str) -> Task<'a, io::Result<()>> {
        Box::pin(async { Err(io::Error::other("nginx was built without TLS")) })
    }
}
