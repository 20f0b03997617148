//! A non-blocking connection, plain or TLS, for the generator and the floor alike.

use std::io::{self, ErrorKind, Read, Write};

use anyhow::Result;
use mio::net::TcpStream;
use openssl::ssl::{Ssl, SslContext, SslContextBuilder, SslMethod, SslMode, SslStream};

/// Large enough to empty most sockets in one call, small enough to stay in cache.
pub const READ_SIZE: usize = 256 << 10;

pub enum Socket {
    Plain(TcpStream),
    Tls(SslStream<TcpStream>),
}

/// The TLS settings that [`Socket`] relies on.
pub fn tls_context() -> Result<SslContextBuilder> {
    let mut context = SslContext::builder(SslMethod::tls())?;
    context.set_mode(SslMode::ENABLE_PARTIAL_WRITE | SslMode::ACCEPT_MOVING_WRITE_BUFFER);
    context.set_read_ahead(true);
    Ok(context)
}

impl Socket {
    /// `side` makes this the client or the server of a handshake, which reads and writes drive.
    pub fn new(tcp: TcpStream, tls: Option<&SslContext>, side: fn(&mut Ssl)) -> Result<Self> {
        let Some(context) = tls else {
            return Ok(Self::Plain(tcp));
        };
        let mut ssl = Ssl::new(context)?;
        side(&mut ssl);
        Ok(Self::Tls(SslStream::new(ssl, tcp)?))
    }

    pub fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(tcp) => tcp,
            Self::Tls(tls) => tls.get_ref(),
        }
    }

    /// Passes all that has arrived to `take`. The end of the stream is left for epoll to report.
    pub fn drain(
        &mut self,
        buffer: &mut [u8],
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        loop {
            // A short read has emptied a socket, but under TLS it only ends a record.
            let (len, more) = match self {
                Self::Plain(tcp) => unblocked(tcp.read(buffer)).map(|n| (n, n == buffer.len()))?,
                Self::Tls(tls) => unblocked(tls.read(buffer)).map(|n| (n, n > 0))?,
            };
            if len > 0 {
                take(&buffer[..len])?;
            }
            if !more {
                return Ok(());
            }
        }
    }

    /// Writes as much as the socket takes, and returns how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut written = 0;
        while written < bytes.len() {
            let result = match self {
                Self::Plain(tcp) => tcp.write(&bytes[written..]),
                Self::Tls(tls) => tls.write(&bytes[written..]),
            };
            match unblocked(result)? {
                0 => break,
                len => written += len,
            }
        }
        Ok(written)
    }

    /// Writes from the front of `pending`, and leaves the rest there.
    pub fn flush(&mut self, pending: &mut Vec<u8>) -> io::Result<()> {
        let written = self.write(pending)?;
        pending.drain(..written);
        Ok(())
    }
}

fn unblocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        other => other,
    }
}
