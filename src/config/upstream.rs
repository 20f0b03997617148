//! What all backends do with `upstream` blocks: keep settings by block, and refer to a block by name.

use std::collections::HashMap;

use crate::nginx::conf::{Conf, Error};

/// One backend's settings in each block that has any. Like nginx, it ignores the case of names.
#[derive(Default)]
pub struct Upstreams<T>(HashMap<Vec<u8>, T>);

impl<T: Default> Upstreams<T> {
    /// The settings of the block that [`Conf::upstream_name`] named.
    pub fn entry(&mut self, name: &[u8]) -> &mut T {
        self.0.entry(name.to_ascii_lowercase()).or_default()
    }
}

/// The argument of a `*_pass` directive. Its block may come later in the file.
#[derive(Clone)]
pub struct Pass {
    pub name: &'static [u8],
    position: String,
}

impl PartialEq for Pass {
    fn eq(&self, other: &Self) -> bool {
        self.name.eq_ignore_ascii_case(other.name)
    }
}

impl Pass {
    pub fn read(conf: &Conf<'_>) -> Result<Self, Error> {
        let name = conf.argument();
        // A URL may hold a password, so this does not quote it.
        if name.iter().any(|byte| b"$/@=".contains(byte)) {
            return Err("takes the name of an upstream block, not a URL or a variable".into());
        }
        Ok(Self {
            name,
            position: conf.position(),
        })
    }

    /// The block's own `server` addresses, once all of `http` has been read.
    pub fn servers(&self, conf: &Conf<'_>) -> Result<Vec<&'static [u8]>, Error> {
        conf.upstream_servers(self.name)
            .ok_or_else(|| self.error("is not defined"))
    }

    /// `problem` continues a sentence that begins with the block.
    pub fn error(&self, problem: &str) -> Error {
        format!(
            "upstream \"{}\", used at {}, {problem}",
            self.name.escape_ascii(),
            self.position
        )
    }
}
