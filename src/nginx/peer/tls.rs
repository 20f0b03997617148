//! The settings for TLS on outgoing connections.

use std::ffi::CString;

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Verify {
    Nothing,
    /// That a trusted authority signed it.
    Authority,
    /// That, and that it bears the server's name.
    #[default]
    Name,
}

/// Paths go to OpenSSL as they are.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub verify: Verify,
    /// With neither of these two, the system's authorities are trusted.
    pub trusted_file: Option<CString>,
    pub trusted_directory: Option<CString>,
    pub certificate: Option<CString>,
    /// The certificate's file if there is none.
    pub key: Option<CString>,
    pub ciphers: Option<CString>,
}

#[cfg(not(ngx_feature = "ssl"))]
impl Options {
    pub fn load(&self) -> Result<nchan_backend::Tls, String> {
        Err("needs TLS, which this nginx was built without".into())
    }
}
