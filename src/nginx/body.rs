//! Having nginx read a request's body, or throw it away.

use std::cell::Cell;

use nginx_sys::*;

use super::executor::Signal;
use super::{Local, Outcome, Request, bits};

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
    /// A large message ends up in a file of the store's. While there is room, it gets there without
    /// passing through one of nginx's first.
    fn buffer_size(&self, usual: usize) -> usize {
        let len = usize::try_from(self.body_len()).unwrap_or(usize::MAX);
        if len <= usual || len > ROOM.get() {
            return usual;
        }
        ROOM.set(ROOM.get() - len);
        self.attach(Loan(len));
        len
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
            let code = ngx_http_read_client_request_body(self.raw(), Some(done));
            (*conf).client_body_buffer_size = usual;
            code
        };
        if code >= NGX_HTTP_SPECIAL_RESPONSE as ngx_int_t {
            return Err(Outcome::code(code));
        }
        // It took a reference. Should it finalize the request, that must be the last one.
        self.main()
            .set(bits::COUNT, self.main().get(bits::COUNT) - 1);
        signal.wait().await;
        Ok(())
    }

    pub fn discard_body(&self) -> Result<(), Outcome> {
        // SAFETY: it does not finalize the request before it returns.
        match unsafe { ngx_http_discard_request_body(self.raw()) } {
            super::OK => Ok(()),
            code => Err(Outcome::code(code)),
        }
    }
}
