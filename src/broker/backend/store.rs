//! What publishers and backends alike need to write to the store.

use std::cell::RefCell;
use std::time::Duration;

use nchan_protocol::ChannelInfo;
use nchan_protocol::websocket::{Deflater, FLUSH_TAIL};
use nchan_store::{Key, KeyHash, Publication, Refusal};

use crate::config;
use crate::delivery::metering;
use crate::nginx::event::sleep;
use crate::nginx::executor::{Slice, yield_now};
use crate::nginx::log::{Level, Throttle};
use crate::nginx::{Local, now, uptime};
use crate::worker::change;

/// How long a publisher waits for delivery to catch up.
const PATIENCE: Duration = Duration::from_secs(5);

static DEFLATER: Local<RefCell<Option<Deflater>>> = Local::new(RefCell::new(None));
static REFUSALS: Local<Throttle> = Local::new(Throttle::new());

/// The body as WebSocket subscribers get it compressed; empty unless that is `wanted`.
pub fn deflate(body: &[u8], wanted: bool) -> Vec<u8> {
    let mut deflated = Vec::new();
    if wanted {
        let new = || Deflater::new(config::main().deflate);
        DEFLATER
            .borrow_mut()
            .get_or_insert_with(new)
            .compress(body, &mut deflated);
    }
    deflated
}

/// Like [`deflate`], and lets nginx serve others between the pieces of a large body.
pub async fn deflate_in_slices(body: &[u8]) -> Vec<u8> {
    /// At worst, this takes a few milliseconds.
    const PIECE: usize = 64 << 10;
    if body.len() <= PIECE {
        return deflate(body, true);
    }
    let (mut pieces, mut slice) = (Vec::new(), Slice::start());
    for piece in body.chunks(PIECE) {
        pieces.push(deflate(piece, true));
        slice.pace().await;
    }
    pieces.join(FLUSH_TAIL)
}

/// See [`nchan_store::Worker::try_publish`].
#[inline]
pub fn try_store<'a>(
    key: (Key<'_>, KeyHash),
    publications: impl IntoIterator<Item = Publication<'a>>,
    stored: impl FnMut(ChannelInfo),
) {
    metering::before_storing();
    change(|worker| worker.try_publish(key, publications, now(), stored));
}

/// Tries again while the workers are behind with the channel's delivery.
pub async fn store_patiently(
    key: Key<'_>,
    publication: &Publication<'_>,
) -> Result<ChannelInfo, Refusal> {
    let began = uptime();
    loop {
        metering::before_storing();
        match change(|worker| worker.publish(key, publication, now())) {
            Err(Refusal::Busy) if uptime() == began => yield_now().await,
            Err(Refusal::Busy) if uptime() < began + PATIENCE => {
                sleep(Duration::from_millis(1)).await
            }
            result => return result,
        }
    }
}

/// Logs a refusal that is the operator's concern and not the client's.
pub fn report(refusal: &Refusal) {
    let log = |message| REFUSALS.log(Level::Error, message);
    match refusal {
        Refusal::Full => log(format_args!(
            "shared memory is full; see nchan_shared_memory_size"
        )),
        Refusal::Busy => log(format_args!(
            "a message was refused: a worker is too far behind with delivery, or storage with compaction"
        )),
        Refusal::Disk(error) => {
            REFUSALS.log(
                Level::Error,
                format_args!("cannot write a message to its file: {error}"),
            );
        }
        Refusal::Unrecorded(error) => {
            REFUSALS.log(Level::Error, format_args!("cannot store a change: {error}"));
        }
        Refusal::TooManyKeys => log(format_args!(
            "there is no room for a channel's idempotency keys; see nchan_shared_memory_size"
        )),
        Refusal::TooLarge | Refusal::Group(_) | Refusal::NoSuchChannel | Refusal::Crowded => {}
        Refusal::Repeated(_) | Refusal::Ended => {}
    }
}
