//! Reading and writing a client's socket, plain or TLS, with nothing in between.
//!
//! Every function here needs an open connection, which is all that makes it unsafe.

use std::cell::RefCell;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::RawFd;

use bytes::Buf;
use nchan_connection::OutputProgress;
use nginx_sys::*;
use smallvec::SmallVec;

use super::output::{Gone, Output, Unsent};
use super::sendfile_cache;
use crate::nginx::local::Local;
use crate::nginx::raw::{AGAIN, OK, is_tls};

/// Well below `IOV_MAX`.
const MAX_SLICES: usize = 128;
/// OpenSSL reports no progress until all of a write is done, so writes are cut to this size.
const TLS_WRITE: usize = 64 << 10;

/// The buffer to read into.
static INPUT: Local<RefCell<Vec<u8>>> = Local::new(RefCell::new(Vec::new()));

/// Returns whether the client is blocked.
#[inline]
pub(super) unsafe fn write(
    connection: *mut ngx_connection_t,
    unsent: &mut Option<Box<Unsent>>,
    output: Option<&impl Output>,
) -> Result<bool, Gone> {
    // SAFETY: the connection is open.
    let connection = unsafe { &mut *connection };
    let is_plain = !is_tls(connection);
    if let Some(output) = output {
        // OpenSSL insists that a write is repeated from the same address, so TLS starts from a copy.
        let is_direct = is_plain && unsent.is_none();
        let sent = if is_direct {
            output.shared().for_each(sendfile_cache::offer);
            write_plain(connection, output.slices())?
        } else {
            0
        };
        if sent < output.size() {
            unsent
                .get_or_insert_default()
                .pieces
                .extend(output.rest(sent));
        }
        if is_direct {
            return Ok(unsent.is_some());
        }
    }
    let Some(Unsent { pieces, .. }) = unsent.as_deref_mut() else {
        return Ok(false);
    };
    let slices = pieces.iter().map(|piece| &piece[..]);
    let mut sent = if is_plain {
        write_plain(connection, slices)?
    } else {
        write_tls(connection, slices)?
    };
    while let Some(piece) = pieces.front_mut() {
        if sent < piece.len() {
            piece.advance(sent);
            return Ok(true);
        }
        sent -= piece.len();
        pieces.pop_front();
    }
    *unsent = None;
    Ok(false)
}

/// Writes until the socket is full, and returns how much that was.
#[inline]
fn write_plain<'a>(
    connection: &mut ngx_connection_t,
    slices: impl Iterator<Item = &'a [u8]>,
) -> Result<usize, Gone> {
    let (mut slices, mut total) = (slices.peekable(), 0);
    while let Some(first) = slices.next() {
        let mut wanted = first.len();
        let sent = if let Some((file, offset)) = sendfile_cache::find(first) {
            send_file(connection.fd, file, offset, wanted)?
        } else if slices.peek().is_none() {
            // SAFETY: the kernel only reads the bytes.
            written(unsafe { libc::send(connection.fd, first.as_ptr().cast(), wanted, 0) })?
        } else {
            let others =
                std::iter::from_fn(|| slices.next_if(|next| sendfile_cache::find(next).is_none()));
            let some = [first]
                .into_iter()
                .chain(others)
                .take(MAX_SLICES)
                .map(IoSlice::new);
            let some: SmallVec<_, 16> = some.collect();
            wanted = some.iter().map(|slice| slice.len()).sum();
            // SAFETY: the kernel only reads the slices, and `IoSlice` has the layout of `iovec`.
            written(unsafe {
                libc::writev(connection.fd, some.as_ptr().cast(), some.len() as i32)
            })?
        };
        total += sent;
        connection.sent += sent as off_t;
        if sent < wanted {
            // SAFETY: a connection has its events.
            unsafe { (*connection.write).set_ready(0) };
            break;
        }
    }
    Ok(total)
}

/// How much a system call has just written.
#[inline]
fn written(result: isize) -> Result<usize, Gone> {
    match usize::try_from(result) {
        Ok(sent) => Ok(sent),
        Err(_) if io::Error::last_os_error().kind() == ErrorKind::WouldBlock => Ok(0),
        Err(_) => Err(Gone),
    }
}

/// A signal can cut `sendfile` short, so only a refusal shows that the socket is full.
fn send_file(socket: RawFd, file: RawFd, offset: usize, len: usize) -> Result<usize, Gone> {
    let mut total = 0;
    while total < len {
        let mut offset = (offset + total) as libc::off_t;
        // SAFETY: the kernel writes only the offset.
        match unsafe { libc::sendfile(socket, file, &mut offset, len - total) } {
            -1 if io::Error::last_os_error().kind() == ErrorKind::Interrupted => {}
            result => match written(result)? {
                0 => break,
                sent => total += sent,
            },
        }
    }
    Ok(total)
}

fn write_tls<'a>(
    connection: &mut ngx_connection_t,
    slices: impl Iterator<Item = &'a [u8]>,
) -> Result<usize, Gone> {
    let send = connection.send.ok_or(Gone)?;
    let mut total = 0;
    for mut rest in slices {
        while !rest.is_empty() {
            // SAFETY: it only reads the bytes.
            match unsafe {
                send(
                    connection,
                    rest.as_ptr().cast_mut(),
                    rest.len().min(TLS_WRITE),
                )
            } {
                AGAIN => return Ok(total),
                sent @ 1.. => {
                    total += sent as usize;
                    rest = &rest[sent as usize..];
                }
                _ => return Err(Gone),
            }
        }
    }
    Ok(total)
}

pub(super) unsafe fn receive(
    connection: *mut ngx_connection_t,
    limit: usize,
) -> Result<Vec<u8>, Gone> {
    let mut input = INPUT.borrow_mut();
    input.clear();
    input.reserve_exact(limit);
    // SAFETY: the connection is open, and `recv` has written as many bytes as it says.
    unsafe {
        match (*connection).recv.ok_or(Gone)?(connection, input.as_mut_ptr(), limit) {
            AGAIN => {}
            len @ 1.. => input.set_len(len as usize),
            _ => return Err(Gone),
        }
        if ngx_handle_read_event((*connection).read, 0) != OK {
            return Err(Gone);
        }
    }
    // A client that waits for a hook keeps its input for a while, so that must not be much larger.
    Ok(match input.len() > input.capacity() / 2 {
        true => std::mem::take(&mut input),
        false => input.clone(),
    })
}

/// Returns whether there was any.
pub(super) unsafe fn discard_input(connection: *mut ngx_connection_t) -> Result<bool, Gone> {
    // SAFETY: the connection is open.
    unsafe {
        let input = receive(connection, 4096)?;
        if (*(*connection).read).ready() != 0 {
            ngx_post_event((*connection).read, &raw mut ngx_posted_next_events);
        }
        Ok(!input.is_empty())
    }
}

/// An HTTP/2 or HTTP/3 stream has no socket to ask, and a Unix socket has no such figures.
pub(super) unsafe fn progress(
    connection: *mut ngx_connection_t,
    has_socket: bool,
) -> OutputProgress {
    // SAFETY: the connection is open, and the kernel writes at most `len` bytes of the struct.
    unsafe {
        let (connection, mut info) = (&*connection, std::mem::zeroed::<libc::tcp_info>());
        let (place, mut len) = (
            (&raw mut info).cast(),
            size_of_val(&info) as libc::socklen_t,
        );
        let is_tcp = has_socket
            && libc::getsockopt(
                connection.fd,
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place,
                &mut len,
            ) == 0;
        OutputProgress {
            taken: if is_tcp {
                info.tcpi_bytes_acked
            } else {
                connection.sent as u64
            },
            is_in_flight: info.tcpi_unacked > 0 || info.tcpi_notsent_bytes > 0,
            is_delayed: (*connection.write).delayed() != 0,
        }
    }
}

pub(super) unsafe fn close(connection: *mut ngx_connection_t, is_complete: bool) {
    // SAFETY: the connection is open, and nothing refers to it afterwards.
    unsafe {
        // An error keeps nginx from lingering over a TLS shutdown that the client will not take.
        (*connection).set_error((!is_complete).into());
        (*(*connection).read).handler = Some(ngx_http_empty_handler);
        (*(*connection).write).handler = Some(ngx_http_empty_handler);
        ngx_http_close_connection(connection);
    }
}
