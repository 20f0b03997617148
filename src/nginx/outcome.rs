//! How a handler leaves its request.

use nginx_sys::ngx_int_t;

use super::executor::Runnable;

#[must_use]
pub struct Outcome(pub(super) Next);

pub(super) enum Next {
    Finalize(ngx_int_t),
    /// The response lacks only its end.
    BatchedFinalize,
    /// A client has adopted the request.
    Nothing,
    /// A task that takes over the handler's reference, and has to be run at once.
    Successor(Runnable),
}

impl Outcome {
    pub(super) fn code(code: ngx_int_t) -> Self {
        Self(Next::Finalize(code))
    }

    /// nginx's own error page, open to `error_page`.
    pub fn page(status: u16) -> Self {
        Self::code(status as ngx_int_t)
    }
}
