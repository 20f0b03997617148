//! JSON Web Tokens: the keys that verify them, and the channels that they grant. No nginx, no I/O.

#![forbid(unsafe_code)]

mod grant;
mod key;

use std::fmt;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Validation, decode, decode_header};

pub use grant::Grant;
pub use key::Key;

/// Seconds by which the issuer's clock may be ahead, for `nbf`.
const SKEW: u64 = 5;

/// The claims that a token has to have.
#[derive(Clone, Copy, Default)]
pub struct Required<'a> {
    pub issuer: Option<&'a str>,
    /// Without one, a token that names an audience is meant for someone else.
    pub audience: Option<&'a str>,
}

/// Why a token is not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invalid {
    Missing,
    Malformed,
    NoKey,
    Signature,
    Claims,
    Expired,
    Early,
    Issuer,
    Audience,
}

/// Checks a token. Its header only narrows the choice of keys, each of which has one algorithm.
pub fn verify(token: &[u8], keys: &[Key], required: Required<'_>) -> Result<Grant, Invalid> {
    if token.is_empty() {
        return Err(Invalid::Missing);
    }
    let header = decode_header(token).map_err(|_| Invalid::Malformed)?;
    let mut failure = Invalid::NoKey;
    for key in keys.iter().filter(|key| key.suits(&header)) {
        match decode::<Grant>(token, &key.material, &validation(key, required)) {
            Ok(token) if token.claims.has_expired() => return Err(Invalid::Expired),
            Ok(token) => return Ok(token.claims),
            Err(error) => failure = error.kind().into(),
        }
        if failure != Invalid::Signature {
            break;
        }
    }
    Err(failure)
}

fn validation(key: &Key, required: Required<'_>) -> Validation {
    let mut validation = Validation::new(key.algorithm);
    validation.required_spec_claims.clear();
    validation.validate_nbf = true;
    validation.leeway = SKEW;
    // The grant judges that, without leeway, for as long as it is in use.
    validation.validate_exp = false;
    if let Some(issuer) = required.issuer {
        validation.set_issuer(&[issuer]);
        validation.required_spec_claims.insert("iss".into());
    }
    if let Some(audience) = required.audience {
        validation.set_audience(&[audience]);
        validation.required_spec_claims.insert("aud".into());
    }
    validation
}

impl From<&ErrorKind> for Invalid {
    fn from(kind: &ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidSignature => Self::Signature,
            ErrorKind::ImmatureSignature => Self::Early,
            ErrorKind::MissingRequiredClaim(claim) if claim == "iss" => Self::Issuer,
            ErrorKind::InvalidIssuer => Self::Issuer,
            ErrorKind::MissingRequiredClaim(_) | ErrorKind::InvalidAudience => Self::Audience,
            ErrorKind::Json(_) | ErrorKind::InvalidClaimFormat(_) => Self::Claims,
            _ => Self::Malformed,
        }
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "there is no token",
            Self::Malformed => "the token is not a signed JWT",
            Self::NoKey => "no key has the token's algorithm and key id",
            Self::Signature => "the token's signature is wrong",
            Self::Claims => "a claim of the token has the wrong type",
            Self::Expired => "the token has expired",
            Self::Early => "the token is not valid yet",
            Self::Issuer => "the token is from another issuer",
            Self::Audience => "the token is for another audience",
        })
    }
}

impl std::error::Error for Invalid {}

/// The token in a value like `Bearer TOKEN`.
pub fn bearer(value: &[u8]) -> Option<&[u8]> {
    let (scheme, token) = value.split_at_checked("Bearer ".len())?;
    scheme
        .eq_ignore_ascii_case(b"Bearer ")
        .then_some(token.trim_ascii())
}
