//! What nginx loads, and the hooks through which it reaches the configuration and the workers.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_void};
use std::ptr;

use nginx_sys::*;

use super::attachment::attach;
use super::conf::{CONF_OK, Conf, Error, commands, count_names};
use super::log::{Level, log};
use super::{ERROR, Local, OK, Request, subrequest, zone};
use crate::config::{self, DIRECTIVES, Location, Main};

static COMMANDS: Local<[ngx_command_t; count_names(DIRECTIVES) + 1]> =
    Local::new(commands(DIRECTIVES));

static CONTEXT: ngx_http_module_t = ngx_http_module_t {
    preconfiguration: Some(before),
    postconfiguration: Some(after),
    create_main_conf: Some(create::<Main>),
    init_main_conf: None,
    create_srv_conf: None,
    merge_srv_conf: None,
    create_loc_conf: Some(create::<Location>),
    merge_loc_conf: Some(merge_location),
};

/// It has the C module's name, so that nginx refuses to load both.
#[unsafe(export_name = "ngx_nchan_module")]
static MODULE: Local<UnsafeCell<ngx_module_t>> = Local::new(UnsafeCell::new(ngx_module_t {
    ctx: (&raw const CONTEXT).cast_mut().cast(),
    commands: (&raw const COMMANDS).cast_mut().cast(),
    type_: NGX_HTTP_MODULE as ngx_uint_t,
    init_module: Some(zone::begin_generation),
    init_process: Some(init_process),
    exit_process: Some(zone::let_go),
    ..ngx_module_t::default()
}));

#[unsafe(export_name = "ngx_modules")]
static MODULES: Local<[*const ngx_module_t; 2]> =
    Local::new([(&raw const MODULE).cast(), ptr::null()]);

#[unsafe(export_name = "ngx_module_names")]
static NAMES: Local<[*const c_char; 2]> = Local::new([c"ngx_nchan_module".as_ptr(), ptr::null()]);

pub(super) fn address() -> *mut ngx_module_t {
    MODULE.get()
}

pub(super) fn context_index() -> usize {
    // SAFETY: nginx sets it before it reads any of our directives.
    unsafe { (*address()).ctx_index }
}

unsafe extern "C" fn create<T: Default + 'static>(parser: *mut ngx_conf_t) -> *mut c_void {
    // SAFETY: the parser's pool is the cycle's.
    unsafe { attach((*parser).pool, ptr::null(), T::default()).cast() }
}

/// # Safety
///
/// nginx passed the parser.
unsafe fn step(parser: *mut ngx_conf_t, step: fn(&mut Conf<'_>) -> Result<(), Error>) -> ngx_int_t {
    // SAFETY: the caller's promise.
    let mut conf = Conf(unsafe { &mut *parser });
    let result = step(&mut conf);
    if conf.conclude(result) == CONF_OK {
        OK
    } else {
        ERROR
    }
}

unsafe extern "C" fn before(parser: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes it.
    unsafe { step(parser, config::begin) }
}

unsafe extern "C" fn after(parser: *mut ngx_conf_t) -> ngx_int_t {
    // SAFETY: nginx passes it, in the post-configuration step.
    unsafe {
        subrequest::install_filter();
        widen_variable_buckets(parser);
        step(parser, config::finish)
    }
}

/// nchan's long variable names crowd the default buckets, and nginx 1.30 would warn at every start.
///
/// # Safety
///
/// nginx passed the parser, at the level of `http`, and has yet to build its table of variables.
unsafe fn widen_variable_buckets(parser: *mut ngx_conf_t) {
    // SAFETY: the caller's promise.
    let core = unsafe {
        let http = &*(*parser).ctx.cast::<ngx_http_conf_ctx_t>();
        &mut *(*http.main_conf.add(ngx_http_core_module.ctx_index))
            .cast::<ngx_http_core_main_conf_t>()
    };
    core.variables_hash_bucket_size = core.variables_hash_bucket_size.max(128);
}

unsafe extern "C" fn merge_location(
    parser: *mut ngx_conf_t,
    outer: *mut c_void,
    _: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes the enclosing block's settings. The parser's are those of the inner one.
    let (mut conf, outer) = unsafe { (Conf(&mut *parser), &*outer.cast::<Location>()) };
    let result = config::merge(&mut conf, outer);
    conf.conclude(result)
}

unsafe extern "C" fn init_process(cycle: *mut ngx_cycle_t) -> ngx_int_t {
    // SAFETY: the configuration lasts as long as the worker. There may be no `http` block.
    let (main, serves_clients) = unsafe {
        let http = (*(*cycle).conf_ctx.add(ngx_http_module.index))
            .cast::<ngx_http_conf_ctx_t>()
            .as_ref();
        let main = http.map(|http| &*(*http.main_conf.add(context_index())).cast::<Main>());
        (main, ngx_process != NGX_PROCESS_HELPER as ngx_uint_t)
    };
    match main
        .filter(|_| serves_clients)
        .map_or(Ok(()), crate::start_worker)
    {
        Ok(()) => OK,
        Err(error) => {
            log(Level::Alert, format_args!("cannot start: {error}"));
            ERROR
        }
    }
}

impl Request {
    /// The module's settings for the location that the request is in.
    pub fn location(&self) -> &'static Location {
        // SAFETY: a worker's configuration neither changes nor goes away.
        unsafe { &*(*self.fields().loc_conf.add(context_index())).cast() }
    }
}
