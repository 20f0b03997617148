//! Keys and JSON Web Tokens, signed by OpenSSL.

use std::sync::OnceLock;

use anyhow::Result;
use openssl::base64::encode_block;
use openssl::ec::{EcGroup, EcKey};
use openssl::ecdsa::EcdsaSig;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::rsa::Rsa;
use openssl::sign::Signer;

/// Where nginx finds the public key.
pub const KEY_FILE: &str = "jwt.pem";
const SECRET: &str = "thirty-two-bytes-for-a-benchmark";
const CLAIMS: &str = r#"{"sub":"4711","exp":4102444800,"subscribe":["news","room.*","0"]}"#;

#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    HS256,
    RS256,
    ES256,
    EdDSA,
}

pub struct Credentials {
    /// A whole line of a request.
    pub header: String,
    pub directive: String,
    /// Empty for a secret.
    pub public_key: Vec<u8>,
}

impl Algorithm {
    /// All clients bring the same token. The module keeps nothing of one that it has checked.
    pub fn credentials(self) -> &'static Credentials {
        static MADE: [OnceLock<Credentials>; 4] = [const { OnceLock::new() }; 4];
        MADE[self as usize].get_or_init(|| self.make().expect("OpenSSL has these algorithms"))
    }

    fn make(self) -> Result<Credentials> {
        let key = match self {
            Self::HS256 => PKey::hmac(SECRET.as_bytes())?,
            Self::RS256 => PKey::from_rsa(Rsa::generate(2048)?)?,
            Self::ES256 => {
                let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
                PKey::from_ec_key(EcKey::generate(&curve)?)?
            }
            Self::EdDSA => PKey::generate_ed25519()?,
        };
        let mut signer = match self {
            Self::EdDSA => Signer::new_without_digest(&key)?,
            _ => Signer::new(MessageDigest::sha256(), &key)?,
        };
        let head = format!(r#"{{"alg":"{self:?}","typ":"JWT"}}"#);
        let signed = [&*head, CLAIMS].map(|it| encode(it.as_bytes())).join(".");
        let mut signature = signer.sign_oneshot_to_vec(signed.as_bytes())?;
        if let Self::ES256 = self {
            let parts = EcdsaSig::from_der(&signature)?;
            signature = [parts.r().to_vec_padded(32)?, parts.s().to_vec_padded(32)?].concat();
        }
        let (directive, public_key) = match self {
            Self::HS256 => (format!("nchan_jwt_secret {SECRET};"), Vec::new()),
            _ => (
                format!("nchan_jwt_key_file {KEY_FILE};"),
                key.public_key_to_pem()?,
            ),
        };
        Ok(Credentials {
            header: format!("Authorization: Bearer {signed}.{}\r\n", encode(&signature)),
            directive,
            public_key,
        })
    }
}

/// In base64url.
fn encode(bytes: &[u8]) -> String {
    let standard = encode_block(bytes);
    (standard.trim_end_matches('=').replace('+', "-")).replace('/', "_")
}
