//! The bitfields of a request, through the C accessors that `build.rs` generates.

use std::ffi::c_uint;

use nginx_sys::ngx_http_request_t;

use super::Request;

#[derive(Clone, Copy)]
pub(super) struct Bitfield {
    get: unsafe extern "C" fn(*mut ngx_http_request_t) -> c_uint,
    set: unsafe extern "C" fn(*mut ngx_http_request_t, c_uint),
}

macro_rules! bitfield {
    ($name:ident, $get:ident, $set:ident) => {
        #[allow(improper_ctypes, reason = "only a pointer is passed")]
        unsafe extern "C" {
            fn $get(request: *mut ngx_http_request_t) -> c_uint;
            fn $set(request: *mut ngx_http_request_t, value: c_uint);
        }
        pub(super) const $name: Bitfield = Bitfield {
            get: $get,
            set: $set,
        };
    };
}

include!(concat!(env!("OUT_DIR"), "/bitfields.rs"));

impl Request {
    #[inline]
    pub(super) fn get(&self, field: Bitfield) -> c_uint {
        // SAFETY: it reads a field of a live request.
        unsafe { (field.get)(self.raw()) }
    }

    #[inline]
    pub(super) fn set(&self, field: Bitfield, value: c_uint) {
        // SAFETY: it writes a field of a live request.
        unsafe { (field.set)(self.raw(), value) }
    }
}
