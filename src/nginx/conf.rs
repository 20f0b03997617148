//! Reading the configuration: directives as data, their arguments, and the blocks they stand in.

use std::ffi::{OsStr, c_char, c_void};
use std::fmt;
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{self, NonNull};
use std::time::Duration;

use nginx_sys::*;
use ngx::core::{NGX_CONF_ERROR, NGX_CONF_OK, Pool};
use ngx::http::{HttpModuleLocationConf, HttpModuleMainConf, NgxHttpCoreModule};
use ngx::ngx_conf_log_error;

use super::detached::blank::ServerBlock;
use super::phase::{self, PhaseHandler};
use super::raw::{OK, allocated, bytes, ngx_str};
use super::redaction::{self, ErrorLog, Secrets};
use super::serve::{Handler, content_handler};
use super::settings;
use super::variable::{self, Compiled, Family, Template, Variable};

pub const HTTP: u32 = NGX_HTTP_MAIN_CONF;
pub const SERVER: u32 = NGX_HTTP_SRV_CONF;
pub const LOCATION: u32 = NGX_HTTP_LOC_CONF;
pub const IF: u32 = NGX_HTTP_LIF_CONF;

/// The end of a sentence that begins with the directive's name.
pub type Error = String;

pub struct Directive {
    /// Its own, then its aliases.
    pub names: &'static [&'static std::ffi::CStr],
    pub contexts: u32,
    pub arguments: RangeInclusive<u32>,
    pub set: fn(&mut Conf<'_>) -> Result<(), Error>,
}

pub const fn directive(
    names: &'static [&'static std::ffi::CStr],
    contexts: u32,
    arguments: RangeInclusive<u32>,
    set: fn(&mut Conf<'_>) -> Result<(), Error>,
) -> Directive {
    Directive {
        names,
        contexts,
        arguments,
        set,
    }
}

/// The parser, as it reads a directive or merges a block.
///
/// What it lends out as `'static` lives as long as the configuration: for good in a worker, but in
/// the master only until the next reload. So keep it in the settings, and never in a static.
pub struct Conf<'a>(pub(super) &'a mut ngx_conf_t);

/// A block's settings, to be read once the configuration is complete.
pub struct Block<T>(NonNull<T>);

impl<T> Block<T> {
    pub fn get(&self) -> &'static T {
        settings::assert_complete();
        // SAFETY: a worker's configuration neither changes nor goes away.
        unsafe { self.0.as_ref() }
    }
}

/// What nginx's own directives say for a location.
#[derive(Clone, Copy, Default)]
pub struct CoreSettings {
    pub send_timeout: Duration,
    /// 0 for any size.
    pub client_max_body_size: u64,
    /// nginx puts a larger body in a file.
    pub max_body_in_memory: usize,
    /// It is an `if` or `limit_except` block.
    pub is_anonymous: bool,
    /// The server block that it is in. `http` itself has none.
    pub server: Option<ServerBlock>,
}

/// How many names the tables have.
pub const fn count_names(tables: &[&[Directive]]) -> usize {
    let (mut count, mut table) = (0, 0);
    while table < tables.len() {
        let mut row = 0;
        while row < tables[table].len() {
            count += tables[table][row].names.len();
            row += 1;
        }
        table += 1;
    }
    count
}

/// nginx's form of the tables: a command for each name, and an empty one.
pub const fn commands<const N: usize>(
    tables: &'static [&'static [Directive]],
) -> [ngx_command_t; N] {
    let mut commands = [ngx_command_t::empty(); N];
    let (mut count, mut table) = (0, 0);
    while table < tables.len() {
        let mut row = 0;
        while row < tables[table].len() {
            let directive = &tables[table][row];
            // A bit for each number of arguments that is allowed.
            let arguments = (2 << *directive.arguments.end()) - (1 << *directive.arguments.start());
            let mut name = 0;
            while name < directive.names.len() {
                commands[count] = ngx_command_t {
                    name: ngx_str(directive.names[name].to_bytes()),
                    type_: (directive.contexts | arguments) as ngx_uint_t,
                    set: Some(set),
                    conf: NGX_HTTP_LOC_CONF_OFFSET,
                    offset: 0,
                    post: ptr::from_ref(directive).cast_mut().cast(),
                };
                count += 1;
                name += 1;
            }
            row += 1;
        }
        table += 1;
    }
    commands
}

unsafe extern "C" fn set(
    parser: *mut ngx_conf_t,
    command: *mut ngx_command_t,
    _: *mut c_void,
) -> *mut c_char {
    // SAFETY: nginx passes its parser, and one of the commands made above.
    let (mut conf, directive) =
        unsafe { (Conf(&mut *parser), &*(*command).post.cast::<Directive>()) };
    let result = (directive.set)(&mut conf)
        .map_err(|error| format!("\"{}\" directive {error}", conf.name()));
    conf.report(result)
}

impl Conf<'_> {
    fn log(&mut self, level: u32, message: &str) {
        ngx_conf_log_error!(level, ptr::from_mut(self.0), "{message}");
    }

    /// Reports an error, with the file and line.
    pub(super) fn report(&mut self, result: Result<(), Error>) -> *mut c_char {
        result.map_or_else(
            |message| {
                self.log(NGX_LOG_EMERG, &message);
                NGX_CONF_ERROR
            },
            |()| NGX_CONF_OK,
        )
    }

    /// Warns of the directive being read. `message` continues a sentence that begins with its name.
    pub fn warn(&mut self, message: fmt::Arguments<'_>) {
        self.log(
            NGX_LOG_WARN,
            &format!("\"{}\" directive {message}", self.name()),
        );
    }

    /// Warns of something that shows only as blocks are merged.
    pub fn caution(&mut self, message: &str) {
        self.log(NGX_LOG_WARN, message);
    }

    fn words(&self) -> impl Iterator<Item = &'static [u8]> + '_ {
        // SAFETY: the words live in the cycle's pool, as does all that refers to them.
        unsafe {
            (*self.0.args)
                .as_slice::<ngx_str_t>()
                .iter()
                .map(|&word| bytes(word))
        }
    }

    fn name(&self) -> impl fmt::Display + use<> {
        self.words().next().unwrap_or_default().escape_ascii()
    }

    pub fn arguments(&self) -> Vec<&'static [u8]> {
        self.words().skip(1).collect()
    }

    /// The first argument.
    pub fn argument(&self) -> &'static [u8] {
        self.words().nth(1).unwrap_or_default()
    }

    pub(super) fn pool(&self) -> Pool {
        // SAFETY: the parser has the cycle's pool.
        unsafe { Pool::from_ngx_pool(self.0.pool) }
    }

    /// The module's settings for all of `http`.
    pub fn main_settings<T: 'static>(&mut self) -> &mut T {
        // SAFETY: the borrow of the parser keeps the reference unique.
        unsafe { settings::main(self.0).as_mut() }
    }

    /// The module's settings for the block being read.
    pub fn block_settings<T: 'static>(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { settings::location(self.0).as_mut() }
    }

    pub fn block<T: 'static>(&self) -> Block<T> {
        Block(settings::location(self.0))
    }

    fn core_conf(&mut self) -> &mut ngx_http_core_loc_conf_t {
        NgxHttpCoreModule::location_conf_mut(self.0).expect("every block has core settings")
    }

    fn core_main_conf(&mut self) -> &mut ngx_http_core_main_conf_t {
        NgxHttpCoreModule::main_conf_mut(self.0).expect("`http` has core settings")
    }

    /// Has `H` see every request in its phase, ahead of nginx's own modules. Call it once all of
    /// `http` has been read.
    pub fn add_phase_handler<H: PhaseHandler>(&mut self) {
        phase::add::<H>(self.core_main_conf());
    }

    /// Keeps what `S` finds in request lines out of the access log. Call it once all of `http` has
    /// been read, and [`redaction::start`] in each worker.
    pub fn redact_logs<S: Secrets>(&mut self) {
        redaction::install::<S>(self.core_main_conf());
    }

    /// Long variable names crowd the default buckets, and nginx 1.30 would warn at every start.
    pub fn widen_variable_buckets(&mut self) {
        let core = self.core_main_conf();
        core.variables_hash_bucket_size = core.variables_hash_bucket_size.max(128);
    }

    /// For the block being merged.
    pub fn core_settings(&mut self) -> CoreSettings {
        // SAFETY: while a block of `http` is merged, the context is that of `http`.
        let server = unsafe { (*self.0.ctx.cast::<ngx_http_conf_ctx_t>()).srv_conf };
        let core = self.core_conf();
        CoreSettings {
            server: NonNull::new(server).map(ServerBlock),
            send_timeout: Duration::from_millis(core.send_timeout as u64),
            client_max_body_size: core.client_max_body_size as u64,
            max_body_in_memory: match core.client_body_in_file_only {
                0 => core.client_body_buffer_size + core.client_body_buffer_size / 4,
                _ => 0,
            },
            is_anonymous: core.noname() != 0,
        }
    }

    /// For the block being merged.
    pub fn error_log(&mut self) -> ErrorLog {
        ErrorLog(self.core_conf().error_log)
    }

    /// The `client_body_temp_path` of the block being merged.
    pub fn client_body_temp_path(&mut self) -> PathBuf {
        let path = self.core_conf().client_body_temp_path;
        assert!(!path.is_null(), "nginx has yet to merge its own settings");
        // SAFETY: the path lives in the cycle's pool.
        OsStr::from_bytes(unsafe { bytes((*path).name) }).into()
    }

    /// Makes `H` the content handler of the block being merged.
    pub fn set_handler<H: Handler>(&mut self) {
        self.core_conf().handler = Some(content_handler::<H>);
    }

    /// Has nginx create a directory for its workers at start. A relative name starts at the prefix.
    pub fn directory(&mut self, name: &'static [u8]) -> Result<PathBuf, Error> {
        if name.is_empty() {
            return Err("has an empty path".into());
        }
        // SAFETY: the path lives in the cycle's pool, and the name is one of the parser's words.
        unsafe {
            let mut path = allocated(self.pool().calloc_type::<ngx_path_t>());
            (*path).name = ngx_str(name);
            ((*path).conf_file, (*path).line) =
                ((*self.0.conf_file).file.name.data, (*self.0.conf_file).line);
            if ngx_conf_full_name(self.0.cycle, &mut (*path).name, 0) != OK
                || ngx_add_path(self.0, &mut path) != OK
            {
                return Err("names a path that cannot be used".into());
            }
            Ok(OsStr::from_bytes(bytes((*path).name)).into())
        }
    }

    /// The full name of a file. A relative one starts at the configuration's directory.
    pub fn file(&self, name: &[u8]) -> Vec<u8> {
        // SAFETY: the cycle has its prefixes before the configuration is read.
        let prefix = unsafe { bytes((*self.0.cycle).conf_prefix) };
        [if name.starts_with(b"/") { b"" } else { prefix }, name].concat()
    }

    pub fn template(&mut self, text: &'static [u8]) -> Result<Template, Error> {
        // SAFETY: nginx only reads the text; the result lives in the cycle's pool, as its users do.
        unsafe {
            let mut value = std::mem::zeroed();
            let mut text = ngx_str(text);
            let mut compiler = ngx_http_compile_complex_value_t {
                cf: self.0,
                value: &mut text,
                complex_value: &mut value,
                ..std::mem::zeroed()
            };
            if ngx_http_compile_complex_value(&mut compiler) != OK {
                return Err("has a variable that is not well formed".into());
            }
            let compiled = allocated(self.pool().allocate(Compiled::new(value)));
            Ok(Template(&*compiled))
        }
    }

    /// `set` may assign to it, and it is worked out anew at each use.
    pub fn add_variable(&mut self, variable: &'static Variable) -> Result<(), Error> {
        let entry = self.variable_entry(variable.name, 0)?;
        entry.get_handler = Some(variable::get_handler);
        entry.data = ptr::from_ref(variable).expose_provenance();
        Ok(())
    }

    pub fn add_variable_family<F: Family>(&mut self) -> Result<(), Error> {
        let entry = self.variable_entry(F::PREFIX, NGX_HTTP_VAR_PREFIX)?;
        entry.get_handler = Some(variable::family_handler::<F>);
        Ok(())
    }

    fn variable_entry(&mut self, name: &str, kind: u32) -> Result<&mut ngx_http_variable_t, Error> {
        let flags = (kind | NGX_HTTP_VAR_CHANGEABLE | NGX_HTTP_VAR_NOCACHEABLE) as ngx_uint_t;
        // SAFETY: nginx copies the name, and returns null or its entry for the variable.
        let entry =
            unsafe { ngx_http_add_variable(self.0, &mut ngx_str(name.as_bytes()), flags).as_mut() };
        entry.ok_or_else(|| format!("cannot add the variable ${name}"))
    }

    /// What follows `prefix` in the names of the variables that the configuration mentions.
    pub fn variables_in_family(&mut self, prefix: &str) -> Vec<Box<str>> {
        let rest = |name| Some(str::from_utf8(name).ok()?.strip_prefix(prefix)?.into());
        variable::indexed(self.core_main_conf())
            .filter_map(rest)
            .collect()
    }

    /// Whether the configuration, as far as it has been read, mentions a variable.
    pub fn uses_variable(&mut self, name: &str) -> bool {
        variable::indexed(self.core_main_conf()).any(|used| used == name.as_bytes())
    }
}
