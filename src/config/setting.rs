//! A value that passes from a block to those inside it, and the readers of directives' arguments.

use std::ops::{Deref, RangeInclusive};
use std::time::Duration;

use nchan_protocol::value;

use crate::nginx::conf::{Conf, Error};
use crate::nginx::variable::Template;
use crate::nginx::{parse_milliseconds, parse_seconds};

#[derive(Clone, Default)]
pub struct Setting<T> {
    value: T,
    is_set: bool,
}

impl<T: Clone> Setting<T> {
    pub const fn new(default: T) -> Self {
        Self {
            value: default,
            is_set: false,
        }
    }

    pub fn set_once(&mut self, value: T) -> Result<(), Error> {
        if self.is_set {
            return Err("is duplicate".into());
        }
        self.replace(value);
        Ok(())
    }

    pub fn replace(&mut self, value: T) {
        *self = Self {
            value,
            is_set: true,
        };
    }

    pub fn inherit(&mut self, outer: &Self) {
        if !self.is_set {
            self.value.clone_from(&outer.value);
        }
    }
}

impl<T> Deref for Setting<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Declares a struct of [`Setting`]s with their defaults, and its `inherit`.
macro_rules! settings {
    ($(#[$doc:meta])* pub struct $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)*
    }) => {
        $(#[$doc])*
        pub struct $name {
            $($(#[$field_doc])* pub $field: $crate::config::setting::Setting<$type>,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $crate::config::setting::Setting::new($default),)* }
            }
        }

        impl $name {
            pub(in crate::config) fn inherit(&mut self, outer: &Self) {
                $(self.$field.inherit(&outer.$field);)*
            }
        }
    };
}

/// A directive's handler that reads its value with `$read` and refuses a repeat in the same block.
macro_rules! once {
    ($block:ident $(.$field:ident)+, $read:expr) => {
        |conf| {
            let value = $crate::config::setting::read(conf, $read)?;
            conf.$block()$(.$field)+.set_once(value.into())
        }
    };
}

/// Like [`once`], where a repeat replaces the value.
macro_rules! last {
    ($block:ident $(.$field:ident)+, $read:expr) => {
        |conf| {
            let value = $crate::config::setting::read(conf, $read)?;
            conf.$block()$(.$field)+.replace(value.into());
            Ok(())
        }
    };
}

pub(super) use {last, once, settings};

/// Gives a closure in the macros above its argument's type.
pub fn read<T>(
    conf: &mut Conf<'_>,
    reader: impl FnOnce(&mut Conf<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    reader(conf)
}

pub fn invalid(word: &[u8], accepted: &str) -> Error {
    format!(
        "has the invalid value \"{}\", it must be {accepted}",
        word.escape_ascii()
    )
}

pub fn text(conf: &mut Conf<'_>) -> Result<&'static [u8], Error> {
    Ok(conf.argument())
}

/// Text for a field of an event stream.
pub fn line(conf: &mut Conf<'_>) -> Result<&'static [u8], Error> {
    let text = conf.argument();
    match text.contains(&b'\n') {
        true => Err(invalid(text, "a single line")),
        false => Ok(text),
    }
}

pub fn template(conf: &mut Conf<'_>) -> Result<Template, Error> {
    conf.template(conf.argument())
}

pub fn templates(conf: &mut Conf<'_>) -> Result<Vec<Template>, Error> {
    conf.arguments()
        .into_iter()
        .map(|text| conf.template(text))
        .collect()
}

pub fn flag(conf: &mut Conf<'_>) -> Result<bool, Error> {
    match conf.argument() {
        word if word.eq_ignore_ascii_case(b"on") => Ok(true),
        word if word.eq_ignore_ascii_case(b"off") => Ok(false),
        word => Err(invalid(word, "\"on\" or \"off\"")),
    }
}

/// A keyword, in any case. A prefix stands for the first entry that starts with it.
pub fn keyword<T: Copy>(word: &[u8], table: &[(&str, T)]) -> Result<T, Error> {
    value::keyword(word, table).ok_or_else(|| {
        let names: Vec<_> = table.iter().map(|&(name, _)| name).collect();
        invalid(word, &format!("one of: {}", names.join(", ")))
    })
}

pub fn seconds(conf: &mut Conf<'_>) -> Result<Duration, Error> {
    let word = conf.argument();
    parse_seconds(word)
        .map(Duration::from_secs)
        .ok_or_else(|| invalid(word, "a time in whole seconds, such as 90s or 5m"))
}

pub fn milliseconds(conf: &mut Conf<'_>) -> Result<Duration, Error> {
    let word = conf.argument();
    parse_milliseconds(word)
        .map(Duration::from_millis)
        .ok_or_else(|| invalid(word, "a time, such as 500ms or 2s"))
}

pub fn size(conf: &mut Conf<'_>) -> Result<u64, Error> {
    let word = conf.argument();
    value::parse_size(word).ok_or_else(|| invalid(word, "a size, such as 512k, 64m or 1.5g"))
}

pub fn count(conf: &mut Conf<'_>) -> Result<u64, Error> {
    let word = conf.argument();
    value::parse_count(word).ok_or_else(|| invalid(word, "a whole number"))
}

pub fn within(conf: &mut Conf<'_>, range: RangeInclusive<u8>) -> Result<u8, Error> {
    let word = conf.argument();
    let number = value::parse_count(word).and_then(|number| u8::try_from(number).ok());
    number
        .filter(|number| range.contains(number))
        .ok_or_else(|| invalid(word, &format!("from {} to {}", range.start(), range.end())))
}

/// For counts beyond which a higher limit changes nothing.
pub fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
