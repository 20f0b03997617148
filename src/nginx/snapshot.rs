//! A request packed into a few hundred bytes, from which its variables can be worked out again.

use std::cell::OnceCell;
use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use nchan_protocol::pack::{Packer, Unpacker};
use nginx_sys::*;

use super::bits::{self, Bitfield};
use super::cleanups::Slot;
use super::local::Local;
use super::prefetch::prefetch;
use super::raw::{OK, allocated};
use super::request::Request;

const BITFIELDS: [Bitfield; 4] = [
    bits::INTERNAL,
    bits::LIMIT_CONN_STATUS,
    bits::LIMIT_REQ_STATUS,
    bits::PIPELINE,
];

/// What nginx has made of `User-Agent`. Searching that again would be the costliest part of a restore.
const BROWSER: [Bitfield; 7] = [
    bits::HEADERS_IN_MSIE,
    bits::HEADERS_IN_MSIE6,
    bits::HEADERS_IN_OPERA,
    bits::HEADERS_IN_GECKO,
    bits::HEADERS_IN_CHROME,
    bits::HEADERS_IN_SAFARI,
    bits::HEADERS_IN_KONQUEROR,
];

/// Variables whose sources a snapshot leaves out: the HTTP/2 or HTTP/3 stream, random numbers, and
/// other modules' state.
const PERISHABLE: &[&str] = &["http2", "http3", "request_id", "realip_"];
static PERISHABLE_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());
/// A snapshot leaves the response out too, but its variables must not be settled before the head is
/// sent.
static RESPONSE_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());

/// The variables of an upstream that redirected the request here. They are kept for its access log
/// alone: a hook shares a copy's variables, and has an upstream of its own.
static UPSTREAM_INDEXES: Local<OnceCell<Vec<usize>>> = Local::new(OnceCell::new());

pub(super) struct Snapshot(Box<[u8]>);

/// Calls `$visit!` for each number and each string that is kept, in one order for both directions.
macro_rules! each_field {
    ($number:ident, $text:ident) => {
        $number!(
            start_sec,
            start_msec,
            method,
            http_version,
            header_size,
            request_length,
            headers_out.status
        );
        $text!(uri, args, unparsed_uri, method_name, http_protocol);
    };
}

impl Snapshot {
    pub fn take(request: &Request) -> Self {
        Self::new(request, upstream_variables(request), [].into_iter())
    }

    /// For a request that is about to be freed. It takes over the request's slots of `limit_conn`.
    pub fn replacing(request: &Request) -> Self {
        if request.has_been_upstream() {
            request.settle_variables(upstream_variables(request));
        }
        Self::new(request, &[], request.take_slots().into_iter())
    }

    /// `left_out` are indexes of variables.
    fn new(
        request: &Request,
        left_out: &[usize],
        slots: impl ExactSizeIterator<Item = Slot>,
    ) -> Self {
        request.settle_variables(
            PERISHABLE_INDEXES.get_or_init(|| request.variables_named(PERISHABLE)),
        );
        if request.get(bits::HEADER_SENT) != 0 {
            request.settle_variables(
                RESPONSE_INDEXES.get_or_init(|| request.variables_named(&["sent_http_"])),
            );
        }
        let fields = request.fields();
        let mut packer = Packer::new(request.text(fields.request_line));
        packer.number(pack_conf(fields.srv_conf));
        packer.number(slots.len() as u64);
        slots.for_each(|slot| slot.pack(&mut packer));
        packer.text(request.forwarded_address().unwrap_or_default());
        packer.number(pack_conf(fields.loc_conf));
        macro_rules! number { ($($($field:ident).+),*) => { $(packer.number(fields.$($field).+ as u64);)* } }
        macro_rules! text { ($($($field:ident).+),*) => { $(packer.text(request.text(fields.$($field).+));)* } }
        each_field!(number, text);
        packer.number(pack_bits(request, &BITFIELDS, 4));
        packer.number(pack_bits(request, &BROWSER, 1));

        packer.number(request.headers().count() as u64);
        for (name, value) in request.headers() {
            packer.text(name);
            packer.text(value);
        }
        // This is nearly always `Host` without its port, and is then left out.
        match request
            .header("Host")
            .unwrap_or_default()
            .starts_with(request.host())
        {
            true => packer.number(1 + request.host().len() as u64),
            false => {
                packer.number(0);
                packer.text(request.host());
            }
        }
        pack_captures(request, &mut packer);
        // SAFETY: nginx does not run while the values are read.
        for (index, value) in unsafe { &*request.values() }.iter().enumerate() {
            if value.valid() != 0
                && value.not_found() == 0
                && value.no_cacheable() == 0
                && !left_out.contains(&index)
            {
                packer.number(index as u64);
                packer.text(value.as_bytes());
            }
        }
        Self(packer.finish())
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn prefetch(&self) {
        prefetch(self.0.as_ptr().addr(), self.0.len());
    }

    /// The configuration of the server block, which a request has to be created with.
    pub fn server_conf(&self) -> *mut *mut c_void {
        unpack_conf(Unpacker::new(&self.0).number())
    }

    /// Passes the slots of `limit_conn` on to the last copy of the request.
    pub fn pass_slots_to(self, request: &Request) {
        let mut unpacker = Unpacker::new(&self.0);
        unpacker.number();
        for _ in 0..unpacker.number() {
            // SAFETY: `new` has packed them, and this consumes the snapshot.
            unsafe { Slot::unpack(&mut unpacker) }.give_to(request);
        }
    }

    /// Fills in a request that nginx has just created, and gives its connection the forwarded
    /// address, if there was one.
    pub fn restore(&self, request: &Request) {
        let mut unpacker = Unpacker::new(&self.0);
        let raw = request.raw();
        // SAFETY: the fields get the values that they had in this same process, or copies in the pool.
        unsafe {
            (*raw).request_line = request.copy(unpacker.base());
            (*raw).srv_conf = unpack_conf(unpacker.number());
            for _ in 0..unpacker.number() {
                Slot::unpack(&mut unpacker);
            }
            if let address @ [_, ..] = unpacker.text() {
                let copy = allocated(request.pool().alloc(address.len()));
                copy.cast::<u8>()
                    .copy_from_nonoverlapping(address.as_ptr(), address.len());
                (*(*raw).connection).sockaddr = copy.cast();
                (*(*raw).connection).socklen = address.len() as socklen_t;
            }
            (*raw).loc_conf = unpack_conf(unpacker.number());
            macro_rules! number { ($($($field:ident).+),*) => { $((*raw).$($field).+ = unpacker.number() as _;)* } }
            macro_rules! text { ($($($field:ident).+),*) => { $((*raw).$($field).+ = request.copy(unpacker.text());)* } }
            each_field!(number, text);
            unpack_bits(request, &BITFIELDS, 4, unpacker.number());
            unpack_bits(request, &BROWSER, 1, unpacker.number());

            let (count, list) = (
                unpacker.number() as usize,
                &raw mut (*raw).headers_in.headers,
            );
            assert!(
                ngx_list_init(
                    list,
                    request.pool().as_ptr(),
                    count + 1,
                    size_of::<ngx_table_elt_t>()
                ) == OK
            );
            for _ in 0..count {
                index_header(
                    request,
                    request.push_header(list, unpacker.text(), unpacker.text()),
                );
            }
            (*raw).headers_in.server = request.copy(match unpacker.number().checked_sub(1) {
                Some(len) => &request.header("Host").unwrap_or_default()[..len as usize],
                None => unpacker.text(),
            });
            unpack_captures(request, &mut unpacker);
            while !unpacker.is_empty() {
                request.store_value(
                    &mut (*request.values())[unpacker.number() as usize],
                    unpacker.text(),
                );
            }
            ngx_http_set_exten(raw);
            ngx_http_update_location_config(raw);
        }
    }
}

/// The configuration lies near the cycle, so this leaves a small number.
fn pack_conf(conf: *mut *mut c_void) -> u64 {
    (conf.expose_provenance() ^ cycle_address()) as u64
}

fn unpack_conf(packed: u64) -> *mut *mut c_void {
    ptr::with_exposed_provenance_mut(packed as usize ^ cycle_address())
}

fn cycle_address() -> usize {
    // SAFETY: a plain read of a global, which does not change in a worker.
    unsafe { ngx_cycle.addr() }
}

/// Each field has at most `width` bits.
fn pack_bits(request: &Request, fields: &[Bitfield], width: usize) -> u64 {
    let add = |all: u64, &field| all << width | u64::from(request.get(field));
    fields.iter().rev().fold(0, add)
}

fn unpack_bits(request: &Request, fields: &[Bitfield], width: usize, packed: u64) {
    for (index, &field) in fields.iter().enumerate() {
        request.set(
            field,
            (packed >> (width * index)) as u32 & ((1 << width) - 1),
        );
    }
}

fn upstream_variables(request: &Request) -> &'static [usize] {
    UPSTREAM_INDEXES.get_or_init(|| request.variables_named(&["upstream_"]))
}

/// Gives a header its field in `headers_in`, as nginx did when it first accepted the request.
///
/// # Safety
///
/// `header` is in the request's list.
pub(super) unsafe fn index_header(request: &Request, header: *mut ngx_table_elt_t) {
    // SAFETY: the table holds `ngx_http_header_t`, whose handlers have passed these same headers before.
    unsafe {
        let table = ptr::from_ref(&request.core_main_conf().headers_in_hash).cast_mut();
        let name = ngx_str_t {
            data: (*header).lowcase_key,
            ..(*header).key
        };
        let known =
            ngx_hash_find(table, (*header).hash, name.data, name.len).cast::<ngx_http_header_t>();
        if request.text(name) == b"host" {
            // Its handler would choose the server again.
            (*request.raw()).headers_in.host = header;
        } else if request.text(name) == b"user-agent"
            && request.fields().headers_in.user_agent.is_null()
        {
            // See `BROWSER`. What becomes of a second one differs between versions of nginx.
            (*request.raw()).headers_in.user_agent = header;
        } else if let Some(&ngx_http_header_t {
            handler: Some(handler),
            offset,
            ..
        }) = known.as_ref()
        {
            handler(request.raw(), header, offset);
        }
    }
}

/// `$1` and so on: pairs of offsets into the text that the last regular expression matched.
///
/// The first pair is the whole match, which no variable reads. After an expression without groups
/// nginx counts that pair but does not write it, so the array is then missing or stale.
#[cfg(ngx_feature = "pcre")]
fn pack_captures(request: &Request, packer: &mut Packer<'_>) {
    let fields = request.fields();
    let count = fields.ncaptures.saturating_sub(2);
    packer.number(count as u64);
    if count > 0 {
        // SAFETY: an expression with groups has matched, and has written that many.
        let offsets = unsafe { slice::from_raw_parts(fields.captures.add(2), count) };
        // A group that took no part has -1.
        offsets
            .iter()
            .for_each(|&offset| packer.number(offset.max(0) as u64));
        let len = offsets.iter().fold(0, |len, &offset| len.max(offset)) as usize;
        packer.text(request.text(ngx_str_t {
            len,
            data: fields.captures_data,
        }));
    }
}

#[cfg(ngx_feature = "pcre")]
fn unpack_captures(request: &Request, unpacker: &mut Unpacker<'_>) {
    let count = unpacker.number() as usize;
    if count > 0 {
        let raw = request.raw();
        // SAFETY: later matches write into the same array, so it has the size that nginx would give it.
        unsafe {
            let room = request.core_main_conf().ncaptures.max(2 + count);
            let offsets =
                allocated(request.pool().calloc(room * size_of::<c_int>())).cast::<c_int>();
            slice::from_raw_parts_mut(offsets.add(2), count)
                .fill_with(|| unpacker.number() as c_int);
            ((*raw).ncaptures, (*raw).captures) = (2 + count, offsets);
            (*raw).captures_data = request.copy(unpacker.text()).data;
        }
    }
}

#[cfg(not(ngx_feature = "pcre"))]
fn pack_captures(_: &Request, _: &mut Packer<'_>) {}

#[cfg(not(ngx_feature = "pcre"))]
fn unpack_captures(_: &Request, _: &mut Unpacker<'_>) {}
