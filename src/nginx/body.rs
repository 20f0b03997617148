//! Having nginx read a request's body, or throw it away.

use std::cell::Cell;
use std::time::Duration;

use futures_lite::future;
use nginx_sys::*;

use super::bits;
use super::event::{cancelable_sleep, sleep};
use super::executor::Signal;
use super::local::Local;
use super::outcome::Outcome;
use super::raw::{OK, memory_of};
use super::request::Request;

/// The memory that this worker has left for bodies beyond `client_body_buffer_size`.
static ROOM: Local<Cell<usize>> = Local::new(Cell::new(16 << 20));

struct Loan(usize);

impl Drop for Loan {
    fn drop(&mut self) {
        ROOM.set(ROOM.get() + self.0);
    }
}

struct BodyRead(Signal);

impl Request {
    /// While the worker has room, a large body is read into memory, which spares it nginx's
    /// temporary file.
    fn buffer_size(&self, usual: usize) -> usize {
        let len = usize::try_from(self.body_len()).unwrap_or(usize::MAX);
        if len <= usual || len > ROOM.get() {
            return usual;
        }
        ROOM.set(ROOM.get() - len);
        self.attach(Loan(len));
        len
    }

    /// The start of a body comes with the headers, and nginx puts the rest behind it only if that
    /// buffer has room. So `read` sees one that has, if the body is at most `limit` bytes, and the
    /// body need not be copied together afterwards.
    ///
    /// # Safety
    ///
    /// `read` does not finalize the request.
    unsafe fn with_room_for_body<T>(&self, limit: usize, read: impl FnOnce() -> T) -> T {
        let (raw, len) = (self.raw(), self.body_len());
        let is_unread = self.fields().request_body.is_null() && self.get(bits::DISCARD_BODY) == 0;
        if !self.is_http_1() || self.parent().is_some() || !is_unread || len > limit as u64 {
            return read();
        }
        // SAFETY: an HTTP/1.x client's request has its header buffer, which is put back before
        // nginx looks there for the next request. The new one is longer than `start`.
        unsafe {
            let original = (*raw).header_in;
            let start = memory_of(&*original);
            let room = (*original).end.addr() - (*original).pos.addr();
            if start.is_empty() || len <= room as u64 {
                return read();
            }
            let roomy = ngx_create_temp_buf((*raw).pool, len as usize);
            if roomy.is_null() {
                return read();
            }
            (*roomy).pos.copy_from(start.as_ptr(), start.len());
            (*roomy).last = (*roomy).pos.add(start.len());
            (*raw).header_in = roomy;
            let result = read();
            (*raw).header_in = original;
            let taken = (*roomy).pos.addr() - (*roomy).start.addr();
            (*original).pos = (*original).pos.add(taken);
            result
        }
    }

    /// Has nginx read the body. If that fails midway, nginx answers by itself and this never resolves.
    pub async fn read_body(&self) -> Result<(), Outcome> {
        unsafe extern "C" fn done(request: *mut ngx_http_request_t) {
            // SAFETY: nginx passes a live request.
            if let Some(BodyRead(signal)) = unsafe { Request::from_raw(request) }.attached() {
                signal.raise();
            }
        }
        let BodyRead(signal) = self.attach(BodyRead(Signal::default()));
        let conf = self.core_conf();
        // SAFETY: it does not finalize the request before it returns. The setting is put back
        // before any other request can see it.
        let code = unsafe {
            let usual = (*conf).client_body_buffer_size;
            (*conf).client_body_buffer_size = self.buffer_size(usual);
            let code = self.with_room_for_body((*conf).client_body_buffer_size, || {
                ngx_http_read_client_request_body(self.raw(), Some(done))
            });
            (*conf).client_body_buffer_size = usual;
            code
        };
        if code >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
            return Err(Outcome::code(code));
        }
        // nginx took a reference for the reading. If that fails, nginx finalizes the request just
        // once, so the handler's own reference has to be the only one.
        self.main()
            .set(bits::COUNT, self.main().get(bits::COUNT) - 1);
        let keep_timing = async {
            cancelable_sleep(Duration::from_secs(1)).await;
            if self.status() == 0 && self.fields().err_status == 0 {
                // SAFETY: it is the request's configuration.
                self.ensure_read_timer(unsafe { (*conf).client_body_timeout });
            }
            future::pending().await
        };
        future::or(signal.wait(), keep_timing).await;
        // This client sends no more, so nginx need not linger over the close, just as after a body
        // that it has discarded. It still does if there is unread input.
        let is_close = |value: &[u8]| value.eq_ignore_ascii_case(b"close");
        if self.get(bits::KEEPALIVE) == 0 && self.header("Connection").is_some_and(is_close) {
            self.set(bits::LINGERING_CLOSE, 0);
        }
        Ok(())
    }

    /// A `mirror` stops the connection's read timer as its subrequest starts, so a client that
    /// never sent its body would be waited for without end.
    fn ensure_read_timer(&self, timeout: ngx_msec_t) {
        // SAFETY: the connection outlives the request.
        unsafe {
            let read = (*self.connection()).read;
            if (*read).timer_set() == 0 {
                ngx_add_timer(read, timeout);
            }
        }
    }

    /// Throws the body away, and waits until all of it has come. Until then nginx keeps the
    /// connection's read handler and timer for itself, and would not notice a client that leaves.
    pub async fn skip_body(&self) -> Result<(), Outcome> {
        self.discard_body()?;
        if self.parent().is_some() || self.get(bits::DISCARD_BODY) == 0 {
            return Ok(());
        }
        // If the body is faulty or never comes, nginx has to end the request at once. It would keep
        // discarding during a `post_action`, and so let go of the request twice. It starts none for
        // a request that looks like the last possible one.
        let before = [bits::POST_ACTION, bits::URI_CHANGES].map(|field| self.get(field));
        self.set(bits::POST_ACTION, 1);
        self.set(bits::URI_CHANGES, 0);
        let mut pause = Duration::from_millis(2);
        // nginx tells nobody when it is done. It gives up after `lingering_timeout`.
        while self.get(bits::DISCARD_BODY) != 0 {
            self.start_lingering_timer();
            sleep(pause).await;
            pause = (2 * pause).min(Duration::from_millis(100));
        }
        self.set(bits::POST_ACTION, before[0]);
        self.set(bits::URI_CHANGES, before[1]);
        self.stop_lingering_timer();
        Ok(())
    }

    /// For a request that is refused unread. nginx would go on discarding during a `post_action`, and
    /// let go of the request twice if the client then shut its side down.
    pub async fn skip_body_before_post_action(&self) {
        if self.has_post_action() {
            // The request has its answer, whatever is wrong with its body.
            let _ = Box::pin(self.skip_body()).await;
        }
    }

    /// nginx starts it only as a content handler returns, and this one may have done so already.
    fn start_lingering_timer(&self) {
        // SAFETY: plain fields of the request and its configuration, and its connection's event.
        unsafe {
            let (raw, conf) = (self.raw(), &*self.core_conf());
            if (*raw).lingering_time == 0 {
                (*raw).lingering_time = ngx_time() + (conf.lingering_time / 1000) as time_t;
            }
            self.ensure_read_timer(conf.lingering_timeout);
        }
    }

    /// nginx leaves it running, and would close the connection at its next request if it ran out.
    fn stop_lingering_timer(&self) {
        // SAFETY: the connection outlives the request.
        unsafe {
            let read = (*self.connection()).read;
            if (*read).timer_set() != 0 {
                ngx_del_timer(read);
            }
            (*read).set_timedout(0);
        }
    }

    /// Starts to throw the body away. That is enough for a request that is answered at once.
    pub fn discard_body(&self) -> Result<(), Outcome> {
        // SAFETY: it does not finalize the request before it returns.
        match unsafe { ngx_http_discard_request_body(self.raw()) } {
            OK => Ok(()),
            code => Err(Outcome::code(code)),
        }
    }
}
