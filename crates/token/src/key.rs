//! Reading keys. An error ends a sentence like "the file ...".

use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyAlgorithm, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Header};
use serde::Deserialize;

const KINDS: &str = "RSA (2048 bits or more), P-256 or Ed25519";

/// A key, and the one algorithm that it is used with.
#[derive(Clone)]
pub struct Key {
    pub(crate) algorithm: Algorithm,
    pub(crate) material: DecodingKey,
    id: Option<String>,
}

/// A JWKS. Its keys are read one by one, since it may have kinds that are unknown here.
#[derive(Deserialize)]
struct Set {
    keys: Vec<serde_json::Value>,
}

impl Key {
    /// For HS256. `None` if it is empty.
    pub fn from_secret(secret: &[u8]) -> Option<Self> {
        Self::new(Algorithm::HS256, DecodingKey::from_secret(secret).ok()?)
    }

    /// Reads a JWKS, or public keys in PEM.
    pub fn from_file(content: &[u8]) -> Result<Vec<Self>, String> {
        let text = String::from_utf8_lossy(content);
        let text = text.trim_start_matches('\u{feff}').trim_start();
        let keys = match text.starts_with('{') {
            true => Self::from_jwks(text)?,
            false => Self::from_pem(text)?,
        };
        match keys.is_empty() {
            true => Err(format!("has no {KINDS} key for signatures, in PEM or JWKS")),
            false => Ok(keys),
        }
    }

    fn from_pem(text: &str) -> Result<Vec<Self>, String> {
        let read = |(start, _)| {
            let block = &text[start..];
            let label = block.lines().next().unwrap_or_default();
            if label.contains("PRIVATE") {
                return Err(
                    "has a private key; \"openssl pkey -pubout\" gives the public one".into(),
                );
            }
            let pem = block.as_bytes();
            let readings = [
                (Algorithm::RS256, DecodingKey::from_rsa_pem(pem)),
                (Algorithm::ES256, DecodingKey::from_ec_pem(pem)),
                (Algorithm::EdDSA, DecodingKey::from_ed_pem(pem)),
            ];
            readings
                .into_iter()
                .find_map(|(algorithm, material)| Self::new(algorithm, material.ok()?))
                .ok_or_else(|| format!("has something other than a public {KINDS} key"))
        };
        text.match_indices("-----BEGIN ").map(read).collect()
    }

    fn from_jwks(text: &str) -> Result<Vec<Self>, String> {
        let Set { keys } =
            serde_json::from_str(text).map_err(|error| format!("is not a JWKS: {error}"))?;
        let read = |key| Self::from_jwk(serde_json::from_value(key).ok()?);
        Ok(keys.into_iter().filter_map(read).collect())
    }

    /// `None` for a key that is meant for anything else.
    fn from_jwk(jwk: Jwk) -> Option<Self> {
        use AlgorithmParameters::{EllipticCurve as Curve, OctetKeyPair, RSA};
        let (algorithm, name) = match &jwk.algorithm {
            RSA(_) => (Algorithm::RS256, KeyAlgorithm::RS256),
            Curve(key) if key.curve == EllipticCurve::P256 => {
                (Algorithm::ES256, KeyAlgorithm::ES256)
            }
            OctetKeyPair(key) if key.curve == EllipticCurve::Ed25519 => {
                (Algorithm::EdDSA, KeyAlgorithm::EdDSA)
            }
            _ => return None,
        };
        let key = Self::new(algorithm, DecodingKey::from_jwk(&jwk).ok()?)?;
        let terms = jwk.common;
        let is_meant = terms.key_algorithm.is_none_or(|it| it == name)
            && matches!(terms.public_key_use, None | Some(PublicKeyUse::Signature));
        is_meant.then_some(Self {
            id: terms.key_id,
            ..key
        })
    }

    /// `None` unless the key has the algorithm's size. The library would take a point on another
    /// curve, and panic at a short Ed25519 key.
    fn new(algorithm: Algorithm, material: DecodingKey) -> Option<Self> {
        let size = match material.kind() {
            DecodingKeyKind::SecretOrDer(bytes) => bytes.len(),
            DecodingKeyKind::RsaModulusExponent { n, .. } => n.len(),
        };
        let fits = match algorithm {
            Algorithm::RS256 => size >= 2048 / 8,
            Algorithm::ES256 => matches!(size, 33 | 65),
            Algorithm::EdDSA => size == 32,
            _ => true,
        };
        fits.then_some(Self {
            algorithm,
            material,
            id: None,
        })
    }

    pub(crate) fn suits(&self, header: &Header) -> bool {
        let ids = self.id.as_ref().zip(header.kid.as_ref());
        header.alg == self.algorithm && ids.is_none_or(|(own, wanted)| own == wanted)
    }
}
