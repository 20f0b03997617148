//! What a client asked for.

use std::borrow::Cow;
use std::cell::UnsafeCell;
use std::ffi::c_uint;
use std::{fmt, io};

use nginx_sys::*;
use ngx::core::Pool;
use ngx::http::{HttpModule, HttpModuleConfExt, HttpModuleMainConf, NgxHttpCoreModule};

use super::bits::{self, Bitfield};
use super::log::{Level, log_to};
use super::raw::{
    OK, allocated, append_buffer, bytes, contiguous_memory_of, header_entries, header_parts,
    ngx_str,
};
use super::settings;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Get,
    Post,
    Put,
    Delete,
    Options,
    Other,
}

impl Method {
    fn named(name: &[u8]) -> Self {
        match name {
            b"GET" => Self::Get,
            b"POST" => Self::Post,
            b"PUT" => Self::Put,
            b"DELETE" => Self::Delete,
            b"OPTIONS" => Self::Options,
            _ => Self::Other,
        }
    }
}

/// An HTTP request or subrequest. What it lends out lives in its pool.
#[repr(transparent)]
pub struct Request(UnsafeCell<ngx_http_request_t>);

impl Request {
    /// # Safety
    ///
    /// The request is not freed while the reference is in use.
    pub(super) unsafe fn from_raw<'a>(request: *mut ngx_http_request_t) -> &'a Self {
        // SAFETY: the layouts are the same, and the caller vouches for the lifetime.
        unsafe { &*request.cast() }
    }

    pub(super) fn raw(&self) -> *mut ngx_http_request_t {
        self.0.get()
    }

    /// For reading a field. Do not keep the reference across a call into nginx.
    pub(super) fn fields(&self) -> &ngx_http_request_t {
        // SAFETY: the request is live, and nginx does not run while the reference is used.
        unsafe { &*self.raw() }
    }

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

    pub(super) fn pool(&self) -> Pool {
        // SAFETY: a live request has its pool.
        unsafe { Pool::from_ngx_pool(self.fields().pool) }
    }

    pub(super) fn connection(&self) -> *mut ngx_connection_t {
        self.fields().connection
    }

    /// One of the request's own strings.
    pub(super) fn text(&self, text: ngx_str_t) -> &[u8] {
        // SAFETY: they point into its pool, its connection's buffers or the configuration.
        unsafe { bytes(text) }
    }

    /// A copy in the pool, followed by the NUL that nginx expects after a header.
    pub(super) fn copy(&self, text: &[u8]) -> ngx_str_t {
        // SAFETY: the allocation has room for the text and one byte more.
        unsafe {
            let data = allocated(self.pool().alloc_unaligned(text.len() + 1)).cast::<u8>();
            data.copy_from_nonoverlapping(text.as_ptr(), text.len());
            data.add(text.len()).write(0);
            ngx_str_t {
                len: text.len(),
                data,
            }
        }
    }

    /// A zeroed C struct in the pool.
    pub(super) fn zeroed<T: Copy>(&self) -> *mut T {
        allocated(self.pool().calloc_type())
    }

    /// The module's settings for the location that the request is in.
    #[inline]
    pub fn settings<T: 'static>(&self) -> &'static T {
        // SAFETY: requests exist only in workers, whose configuration neither changes nor goes away.
        unsafe { settings::location(self.fields()).as_ref() }
    }

    pub(super) fn core_conf(&self) -> *mut ngx_http_core_loc_conf_t {
        // SAFETY: that is the type of the core module's settings, which every request has.
        let conf = unsafe {
            self.fields()
                .http_location_conf_unchecked(NgxHttpCoreModule::module())
        };
        conf.expect("every location has core settings").as_ptr()
    }

    pub(super) fn is_rate_limited(&self) -> bool {
        // SAFETY: it is the request's configuration.
        self.fields().limit_rate != 0 || !unsafe { (*self.core_conf()).limit_rate }.is_null()
    }

    pub(super) fn has_post_action(&self) -> bool {
        // SAFETY: it is the request's configuration.
        unsafe { !(*self.core_conf()).post_action.data.is_null() }
    }

    pub(super) fn has_tcp_nodelay(&self) -> bool {
        // SAFETY: it is the request's configuration.
        unsafe { (*self.core_conf()).tcp_nodelay != 0 }
    }

    pub(super) fn core_main_conf(&self) -> &'static ngx_http_core_main_conf_t {
        NgxHttpCoreModule::main_conf(self.fields()).expect("`http` has core settings")
    }

    pub(super) fn main(&self) -> &Self {
        // SAFETY: the main request outlives its subrequests.
        unsafe { Self::from_raw(self.fields().main) }
    }

    /// The request that this one is a subrequest of.
    pub fn parent(&self) -> Option<&Self> {
        let parent = self.fields().parent;
        // SAFETY: they share a pool.
        (!parent.is_null()).then(|| unsafe { Self::from_raw(parent) })
    }

    /// Whether it has no client: it is a [detached request](super::detached), or a subrequest of one.
    pub fn is_detached(&self) -> bool {
        // SAFETY: the connection outlives the request.
        unsafe { (*self.connection()).fd == -1 }
    }

    /// Whether it has been passed to an application, and was then redirected here.
    pub fn has_been_upstream(&self) -> bool {
        !self.fields().upstream.is_null()
    }

    /// Whether its connection has others waiting: it is pipelined, or one of several streams.
    pub fn shares_connection(&self) -> bool {
        !self.is_http_1() || self.get(bits::PIPELINE) != 0
    }

    /// Whether an application sent it here with `X-Accel-Redirect`.
    fn is_accel_redirect(&self) -> bool {
        // SAFETY: the upstream lives in the pool.
        let upstream = unsafe { self.fields().upstream.as_ref() };
        self.get(bits::INTERNAL) != 0
            && upstream.is_some_and(|it| !it.headers_in.x_accel_redirect.is_null())
            && self.fields().err_status == 0
    }

    /// The client's method, even if `X-Accel-Redirect` has since made it GET.
    pub fn method(&self) -> Method {
        if !self.is_accel_redirect() || self.parent().is_some() {
            return self.current_method();
        }
        let mut words = self
            .text(self.fields().request_line)
            .split(|&byte| byte == b' ');
        Method::named(words.next().unwrap_or_default())
    }

    /// The method as nginx has it now.
    pub fn current_method(&self) -> Method {
        Method::named(self.text(self.fields().method_name))
    }

    pub fn is_get_or_head(&self) -> bool {
        self.fields().method & (NGX_HTTP_GET | NGX_HTTP_HEAD) as ngx_uint_t != 0
    }

    pub fn is_http_11(&self) -> bool {
        self.fields().http_version == NGX_HTTP_VERSION_11 as ngx_uint_t
    }

    /// Whether it has its connection to itself.
    pub fn is_http_1(&self) -> bool {
        self.fields().http_version < NGX_HTTP_VERSION_20 as ngx_uint_t
    }

    /// The host that the client asked for, without a port.
    pub fn host(&self) -> &[u8] {
        self.text(self.fields().headers_in.server)
    }

    pub fn headers(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        // SAFETY: the list lives in the pool.
        let entries = unsafe { header_entries(&raw const (*self.raw()).headers_in.headers) };
        entries.map(|header| (self.text(header.key), self.text(header.value)))
    }

    /// Passes the lines of a header to `visit`, until that has a result. Each request makes about
    /// ten such searches, and plain loops are several times faster here than an iterator.
    #[inline]
    fn find_header<'a, T>(
        &'a self,
        name: &str,
        mut visit: impl FnMut(&'a [u8]) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: the list lives in the pool.
        for part in unsafe { header_parts(&raw const (*self.raw()).headers_in.headers) } {
            for header in part {
                if header.hash != 0
                    && self.text(header.key).eq_ignore_ascii_case(name.as_bytes())
                    && let Some(result) = visit(self.text(header.value))
                {
                    return Some(result);
                }
            }
        }
        None
    }

    /// Takes headers out of the list that other modules forward. The entries themselves stay where
    /// they are, because fields of `headers_in`, and a parent request, point at them.
    pub(super) fn drop_headers(&self, is_dropped: impl Fn(&ngx_table_elt_t) -> bool) {
        // SAFETY: the old list and the new one both live in the pool. A subrequest's copy of its
        // parent's list is only walked from its first part, so its stale `last` does not matter.
        unsafe {
            let list = &raw mut (*self.raw()).headers_in.headers;
            let (old, size) = (list.read(), size_of::<ngx_table_elt_t>());
            assert!(ngx_list_init(list, self.pool().as_ptr(), 20, size) == OK);
            for header in header_entries(&old).filter(|header| !is_dropped(header)) {
                allocated(ngx_list_push(list))
                    .cast::<ngx_table_elt_t>()
                    .write(*header);
            }
        }
    }

    #[inline]
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.find_header(name, Some)
    }

    /// A header that is a list, all of its lines joined. Empty if there is none.
    pub fn header_list(&self, name: &str) -> Cow<'_, [u8]> {
        let mut list = Cow::Borrowed(&[][..]);
        self.find_header(name, |line| {
            if list.is_empty() {
                list = Cow::Borrowed(line);
            } else {
                list.to_mut().extend(b",".iter().chain(line));
            }
            None::<()>
        });
        list
    }

    /// The path, decoded, and as any rewrites have left it.
    pub fn path(&self) -> &[u8] {
        self.text(self.fields().uri)
    }

    /// The path and the query string, as the client sent them.
    pub fn target(&self) -> &[u8] {
        self.text(self.fields().unparsed_uri)
    }

    /// The query string, not decoded.
    pub fn query(&self) -> &[u8] {
        self.text(self.fields().args)
    }

    /// An argument of the query string, not decoded.
    pub fn argument(&self, name: &str) -> Option<&[u8]> {
        let mut value = ngx_str(&[]);
        // SAFETY: nginx only reads the name, and points the value into the query string.
        let found =
            unsafe { ngx_http_arg(self.raw(), name.as_ptr().cast_mut(), name.len(), &mut value) };
        (found == OK).then(|| self.text(value))
    }

    /// The body, once it [has been read](Self::read_body). It is copied only if it is in pieces or in a file.
    pub fn body(&self) -> io::Result<Cow<'_, [u8]>> {
        // SAFETY: the chain and its buffers live in the pool, and nginx has finished with them.
        unsafe {
            let first = self
                .fields()
                .request_body
                .as_ref()
                .and_then(|body| body.bufs.as_ref());
            let buffers =
                std::iter::successors(first, |link| link.next.as_ref()).map(|link| &*link.buf);
            if let Some(body) = contiguous_memory_of(buffers.clone()) {
                return Ok(Cow::Borrowed(body));
            }
            let mut body = Vec::with_capacity(self.body_len().try_into().unwrap_or(0));
            for buffer in buffers {
                append_buffer(buffer, &mut body)?;
            }
            Ok(Cow::Owned(body))
        }
    }

    /// The length of the body, once it has been read.
    pub fn body_len(&self) -> u64 {
        self.fields()
            .headers_in
            .content_length_n
            .try_into()
            .unwrap_or(0)
    }

    /// Escape whatever text came from the client.
    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        // SAFETY: the connection and its log outlive the request.
        unsafe { log_to((*self.connection()).log, level, message) }
    }
}
