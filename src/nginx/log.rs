//! nginx's error log.

use std::cell::Cell;
use std::fmt;

use nginx_sys::{ngx_cycle, ngx_log_error_core, ngx_log_t, ngx_uint_t};

#[derive(Clone, Copy)]
pub enum Level {
    Alert = nginx_sys::NGX_LOG_ALERT as isize,
    Error = nginx_sys::NGX_LOG_ERR as isize,
    Warn = nginx_sys::NGX_LOG_WARN as isize,
    Notice = nginx_sys::NGX_LOG_NOTICE as isize,
    Info = nginx_sys::NGX_LOG_INFO as isize,
}

/// Logs something that concerns no request. Escape whatever text came from a client.
pub fn log(level: Level, message: fmt::Arguments<'_>) {
    // SAFETY: a cycle, and its log, exist for as long as the module is loaded.
    unsafe { log_to((*ngx_cycle).log, level, message) }
}

/// # Safety
///
/// `log` is live.
pub(super) unsafe fn log_to(log: *mut ngx_log_t, level: Level, message: fmt::Arguments<'_>) {
    // SAFETY: the caller's promise; the format takes a length and that many bytes.
    unsafe {
        if (*log).log_level >= level as ngx_uint_t {
            let text = message.to_string();
            ngx_log_error_core(
                level as ngx_uint_t,
                log,
                0,
                c"nchan: %*s".as_ptr(),
                text.len(),
                text.as_ptr(),
            );
        }
    }
}

/// Lets a line through once a second, for trouble that every request would report.
pub struct Throttle {
    second: Cell<u32>,
    skipped: Cell<u64>,
}

impl Throttle {
    pub const fn new() -> Self {
        Self {
            second: Cell::new(0),
            skipped: Cell::new(0),
        }
    }

    pub fn log(&self, level: Level, message: fmt::Arguments<'_>) {
        if self.second.replace(super::now()) == super::now() {
            return self.skipped.set(self.skipped.get() + 1);
        }
        match self.skipped.take() {
            0 => log(level, message),
            skipped => log(
                level,
                format_args!("{message} ({skipped} more since the last such line)"),
            ),
        }
    }
}
