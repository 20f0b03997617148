//! Small writes to many sockets, which are collected and then made one right after another.
//!
//! That saves time even without [io_uring](super::io_uring): the kernel's code and the module's each
//! stay in the processor's cache, and a proxy on this machine is woken once for all of them.

use std::cell::Cell;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use nginx_sys::ngx_connection_t;

use super::event::Posted;
use super::exit::Unfinished;
use super::io_uring::{DEPTH, Send, send_all};
use super::local::Local;
use super::raw::is_tls;

/// A larger write is not worth the copy that queueing it takes.
pub(super) const MAX_WRITE: usize = 4 << 10;

/// How long writes may wait for others, in a worker that has been writing within that time.
const LINGER: Duration = Duration::from_micros(300);

pub(super) trait Writer {
    /// Its socket took the first `sent` of its bytes.
    fn wrote(self: Rc<Self>, bytes: &[u8], sent: usize);

    /// Loads what [`wrote`](Self::wrote) needs, which the kernel's work has pushed out of the cache.
    fn prefetch(&self) {}
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    sends: Vec<Send>,
    /// One for each send.
    writers: Vec<Rc<dyn Writer>>,
    /// Set while its writes wait for nginx to look for more work.
    lingering: Option<Lingering>,
    /// Set from the first write on: an exiting worker may take its last look before the queue lingers.
    unfinished: Option<Unfinished>,
}

struct Lingering {
    until: Instant,
    /// How many writes there were before that look.
    writes: usize,
}

static FLUSH: Local<Posted> = Local::new(Posted::new(flush_or_linger));
/// When a queue was last left to [`flush_or_linger`].
static LAST_FLUSH: Local<Cell<Option<Instant>>> = Local::new(Cell::new(None));
/// nginx runs the events that were left for later ahead of the new ones, and the flush is to follow those.
static IS_DUE: Local<Posted> = Local::new(Posted::new(|| FLUSH.post()));
static QUEUE: Local<Cell<Option<Box<Queue>>>> = Local::new(Cell::new(None));

/// The descriptor to [`push`] for, unless TLS lies in between.
///
/// # Safety
///
/// The connection is open.
#[inline]
pub(super) unsafe fn socket_of(connection: *mut ngx_connection_t) -> Option<RawFd> {
    // SAFETY: the caller's promise.
    let connection = unsafe { &*connection };
    (!is_tls(connection)).then_some(connection.fd)
}

/// Nothing else may write to the socket, or close it, before the next [`flush`]. One comes before
/// nginx next sleeps.
#[inline]
pub(super) fn push<'a>(
    writer: Rc<dyn Writer>,
    socket: RawFd,
    slices: impl Iterator<Item = &'a [u8]>,
) {
    let mut queue = QUEUE.take().unwrap_or_default();
    let start = queue.bytes.len();
    slices.for_each(|slice| queue.bytes.extend_from_slice(slice));
    queue.sends.push(Send {
        socket,
        range: start..queue.bytes.len(),
        sent: 0,
    });
    queue.writers.push(writer);
    queue.unfinished.get_or_insert_with(Unfinished::new);
    let (is_first, is_full) = (queue.sends.len() == 1, queue.sends.len() == DEPTH);
    QUEUE.set(Some(queue));
    if is_full {
        flush();
    } else if is_first {
        FLUSH.post();
    }
}

/// A busy worker often has just one write in each iteration of its loop, since nginx accepts one
/// connection at a time. So its queue lingers for as long as each further iteration adds to it.
fn flush_or_linger() {
    let Some(mut queue) = QUEUE.take() else {
        return;
    };
    let (now, writes) = (Instant::now(), queue.sends.len());
    let until = match queue.lingering.take() {
        Some(it) => (writes > it.writes).then_some(it.until),
        None => (LAST_FLUSH.get().is_some_and(|last| now < last + LINGER)).then(|| now + LINGER),
    };
    let until = until.filter(|&until| now < until && writes > 0);
    queue.lingering = until.map(|until| Lingering { until, writes });
    QUEUE.set(Some(queue));
    if until.is_some() {
        IS_DUE.post_later();
    } else if writes > 0 {
        flush();
        LAST_FLUSH.set(Some(Instant::now()));
    }
}

/// Makes the writes, and tells each writer how its own went.
pub fn flush() {
    let Some(mut queue) = QUEUE.take() else {
        return;
    };
    let Queue {
        bytes,
        sends,
        writers,
        lingering,
        unfinished,
    } = &mut *queue;
    (*lingering, *unfinished) = (None, None);
    send_all(bytes, sends);
    let mut writers = writers.drain(..);
    for Send { range, sent, .. } in sends.drain(..) {
        let writer = writers.next().expect("each send has one");
        writers.as_slice().first().inspect(|next| next.prefetch());
        writer.wrote(&bytes[range], sent);
    }
    drop(writers);
    bytes.clear();
    // A writer may have begun a new queue.
    QUEUE.set(QUEUE.take().or(Some(queue)));
}
