//! The bitfields of a request, and what else only C can reach, through the C accessors that `build.rs` generates.

use std::ffi::c_uint;

use nginx_sys::{ngx_connection_t, ngx_http_request_t, ngx_http_variable_value_t};

#[derive(Clone, Copy)]
pub(super) struct Bitfield {
    pub get: unsafe extern "C" fn(*mut ngx_http_request_t) -> c_uint,
    pub set: unsafe extern "C" fn(*mut ngx_http_request_t, c_uint),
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

#[allow(improper_ctypes, reason = "only pointers are passed")]
unsafe extern "C" {
    /// The connection that an HTTP/2 or HTTP/3 stream belongs to, or else the request's own.
    #[link_name = "nchan_shared_connection"]
    pub(super) fn shared_connection(request: *mut ngx_http_request_t) -> *mut ngx_connection_t;

    /// Makes the value valid and cacheable, with this text.
    #[link_name = "nchan_set_value"]
    pub(super) fn set_value(value: *mut ngx_http_variable_value_t, data: *mut u8, len: usize);
}
