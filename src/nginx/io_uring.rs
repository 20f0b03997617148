//! Sending to many sockets with one system call.
//!
//! Nothing is ever in flight: each send either succeeds or is refused within that call.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::RawFd;

use io_uring::{IoUring, opcode, types};

use super::local::Local;

/// The most sends in one call. Making this many takes less than a slice.
pub(super) const DEPTH: usize = 32;

/// A part of a buffer for one socket.
pub(super) struct Send {
    pub socket: RawFd,
    pub range: Range<usize>,
    /// How much of it the socket has taken.
    pub sent: usize,
}

static RING: Local<RefCell<Option<IoUring>>> = Local::new(RefCell::new(None));

/// Linux before 6.1 and most containers refuse this. Each send is then a call of its own.
pub fn open() {
    let ring = IoUring::builder()
        .setup_single_issuer()
        .setup_defer_taskrun()
        .setup_submit_all()
        .build(DEPTH as u32);
    RING.replace(ring.ok());
}

/// Makes up to [`DEPTH`] sends. One that fails counts as having sent nothing.
pub(super) fn send_all(bytes: &[u8], sends: &mut [Send]) {
    let mut ring = RING.borrow_mut();
    if ring.is_some() && sends.len() > 1 {
        // A ring that has failed may still hold sends, so it is not used again.
        ring.take_if(|ring| submit(ring, bytes, sends).is_err());
        return;
    }
    for send in sends {
        let bytes = &bytes[send.range.clone()];
        // SAFETY: the kernel only reads the bytes.
        let sent = unsafe { libc::send(send.socket, bytes.as_ptr().cast(), bytes.len(), 0) };
        send.sent = sent.max(0) as usize;
    }
}

fn submit(ring: &mut IoUring, bytes: &[u8], sends: &mut [Send]) -> io::Result<()> {
    let mut submissions = ring.submission();
    for (index, send) in sends.iter().enumerate() {
        let bytes = &bytes[send.range.clone()];
        let send = opcode::Send::new(types::Fd(send.socket), bytes.as_ptr(), bytes.len() as u32);
        // SAFETY: with this flag the kernel is done with the bytes when the call below returns.
        unsafe {
            submissions.push(
                &send
                    .flags(libc::MSG_DONTWAIT)
                    .build()
                    .user_data(index as u64),
            )
        }
        .expect("there are no more sends than the ring holds");
    }
    drop(submissions);
    let mut left = sends.len();
    while left > 0 {
        let result = ring.submit_and_wait(left);
        for completion in ring.completion() {
            sends[completion.user_data() as usize].sent = completion.result().max(0) as usize;
            left -= 1;
        }
        match result {
            Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
