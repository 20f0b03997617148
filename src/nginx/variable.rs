//! nginx variables: reading them, and providing ours.

use std::cell::Cell;
use std::slice;

use nginx_sys::*;

use super::bits;
use super::local::Local;
use super::raw::{ERROR, OK, bytes, ngx_str};
use super::request::Request;

/// A directive's argument that may contain variables.
#[derive(Clone, Copy)]
pub struct Template(pub(super) &'static Compiled);

#[derive(Clone, Copy)]
pub(super) struct Compiled {
    value: ngx_http_complex_value_t,
    /// The index of the variable, if the text is one and nothing else. Most are.
    sole_variable: Option<usize>,
}

impl Compiled {
    /// # Safety
    ///
    /// nginx has compiled the value.
    pub unsafe fn new(value: ngx_http_complex_value_t) -> Self {
        // SAFETY: the caller's promise. `flushes` is null, or lists the indexes of the variables.
        let (text, first) = unsafe { (bytes(value.value), value.flushes.as_ref().copied()) };
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let is_sole = matches!(text, [b'$', first, rest @ ..]
            if first.is_ascii_alphabetic() && rest.iter().all(is_in_name));
        Self {
            value,
            sole_variable: first.filter(|_| is_sole),
        }
    }
}

impl Template {
    fn source(self) -> &'static [u8] {
        // SAFETY: the text as written lives as long as the configuration.
        unsafe { bytes(self.0.value.value) }
    }

    /// Its text, if that has no variables.
    pub fn constant(self) -> Option<&'static [u8]> {
        self.0.value.lengths.is_null().then(|| self.source())
    }

    pub fn reads_cookie(self) -> bool {
        let source = self.source().to_ascii_lowercase();
        let mut names = source
            .split(|&byte| byte == b'$')
            .skip(1)
            .map(|name| name.strip_prefix(b"{").unwrap_or(name));
        names.any(|name| name.starts_with(b"cookie_") || name.starts_with(b"http_cookie"))
    }
}

/// A variable of ours. `get` appends the value and returns whether there is one.
pub struct Variable {
    pub name: &'static str,
    pub get: fn(&Request, &mut Vec<u8>) -> bool,
}

pub(super) unsafe extern "C" fn get_handler(
    request: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    variable: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a place for the value, and the static that we registered.
    let (request, value, variable) = unsafe {
        (
            Request::from_raw(request),
            &mut *value,
            &*std::ptr::with_exposed_provenance::<Variable>(variable),
        )
    };
    answer(request, value, |out| (variable.get)(request, out))
}

/// Variables of ours whose names begin alike, as those of `$arg_NAME` do.
pub trait Family {
    const PREFIX: &str;

    /// Like [`Variable::get`]. `name` is what follows the prefix, in lower case.
    fn get(request: &Request, name: &[u8], out: &mut Vec<u8>) -> bool;
}

pub(super) unsafe extern "C" fn family_handler<F: Family>(
    request: *mut ngx_http_request_t,
    value: *mut ngx_http_variable_value_t,
    name: usize,
) -> ngx_int_t {
    // SAFETY: nginx passes a live request, a place for the value, and the variable's whole name.
    let (request, value, name) = unsafe {
        let name = bytes(*std::ptr::with_exposed_provenance::<ngx_str_t>(name));
        (Request::from_raw(request), &mut *value, name)
    };
    let name = name.get(F::PREFIX.len()..).unwrap_or_default();
    answer(request, value, |out| F::get(request, name, out))
}

fn answer(
    request: &Request,
    value: &mut ngx_http_variable_value_t,
    get: impl FnOnce(&mut Vec<u8>) -> bool,
) -> ngx_int_t {
    static SPARE: Local<Cell<Vec<u8>>> = Local::new(Cell::new(Vec::new()));
    let mut text = SPARE.take();
    if get(&mut text) {
        request.store_value(value, &text);
    } else {
        value.set_valid(0);
        value.set_not_found(1);
    }
    text.clear();
    text.shrink_to(4096);
    SPARE.set(text);
    OK
}

/// The variables that the configuration uses, in the order of a request's values for them.
pub(super) fn indexed(conf: &ngx_http_core_main_conf_t) -> impl Iterator<Item = &[u8]> {
    // SAFETY: that is the array's type, and the names live as long as the configuration.
    unsafe {
        conf.variables
            .as_slice::<ngx_http_variable_t>()
            .iter()
            .map(|variable| bytes(variable.name))
    }
}

impl Request {
    pub(super) fn store_value(&self, value: &mut ngx_http_variable_value_t, text: &[u8]) {
        // SAFETY: it writes only the value, whose text lives in the pool.
        unsafe { bits::set_value(value, self.copy(text).data, text.len()) }
    }

    /// The values that nginx has worked out so far, by index.
    pub(super) fn values(&self) -> *mut [ngx_http_variable_value_t] {
        std::ptr::slice_from_raw_parts_mut(
            self.fields().variables,
            self.core_main_conf().variables.nelts,
        )
    }

    /// The indexes of the variables in use whose names start with one of `prefixes`.
    pub(super) fn variables_named(&self, prefixes: &[&str]) -> Vec<usize> {
        let matches = |name: &[u8]| {
            prefixes
                .iter()
                .any(|prefix| name.starts_with(prefix.as_bytes()))
        };
        indexed(self.core_main_conf())
            .enumerate()
            .filter(|(_, name)| matches(name))
            .map(|(index, _)| index)
            .collect()
    }

    /// Works variables out now, so that they keep their values when their source is gone.
    pub(super) fn settle_variables(&self, indexes: &[usize]) {
        for &index in indexes {
            // SAFETY: nginx checks the index, and returns null or an entry of the request's.
            let value = unsafe { ngx_http_get_flushed_variable(self.raw(), index).as_mut() };
            if let Some(value) = value {
                value.set_no_cacheable(0);
            }
        }
    }

    /// Has nginx work variables out anew.
    pub(super) fn forget_variables(&self, indexes: &[usize]) {
        for &index in indexes {
            // SAFETY: the request has a value for every index.
            let value = unsafe { &mut (*self.values())[index] };
            value.set_valid(0);
            value.set_not_found(0);
        }
    }

    pub fn evaluate(&self, template: Template) -> &[u8] {
        if let Some(index) = template.0.sole_variable {
            // SAFETY: the index is the configuration's, and the text lives as long as the request.
            let value = unsafe { ngx_http_get_flushed_variable(self.raw(), index).as_ref() };
            let found = value.filter(|it| it.not_found() == 0);
            return found.map_or(&[], |it| it.as_bytes());
        }
        let mut value = ngx_str(&[]);
        // SAFETY: nginx only reads the template, and the value lives in the pool or the configuration.
        let code = unsafe {
            ngx_http_complex_value(
                self.raw(),
                std::ptr::from_ref(&template.0.value).cast_mut(),
                &mut value,
            )
        };
        assert!(code != ERROR, "out of memory");
        self.text(value)
    }

    /// A variable that the configuration may not even define. `name` is in lower case.
    pub fn variable(&self, name: &'static str) -> Option<&[u8]> {
        let mut name = ngx_str(name.as_bytes());
        // SAFETY: nginx only reads the name, and the value lives in the pool or the configuration.
        unsafe {
            let hash = ngx_hash_key(name.data, name.len);
            let value = ngx_http_get_variable(self.raw(), &mut name, hash).as_ref()?;
            (value.not_found() == 0 && value.len() > 0)
                .then(|| slice::from_raw_parts(value.data, value.len() as usize))
        }
    }
}
