//! Reading keys from a secret, PEM or a JWKS. An error's text continues the sentence "The file ...".

use std::ops::RangeInclusive;

use aws_lc_rs::rsa::{PublicKey, PublicKeyComponents};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, ParsedPublicKey, RSA_PKCS1_2048_8192_SHA256};
use curve25519_dalek::edwards::CompressedEdwardsY;
use jsonwebtoken::jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyAlgorithm, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind, Header};
use serde::Deserialize;

const KINDS: &str = "RSA (2048 to 8192 bits), P-256 or Ed25519";

const RSA_BITS: RangeInclusive<usize> = 2048..=8192;
/// The curve's object identifier, 1.2.840.10045.3.1.7, in DER.
const P256: &[u8] = b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07";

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
                .filter(|key| !key.is_compressed_point() || names_p256(pem))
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
        let mut material = DecodingKey::from_jwk(&jwk).ok()?;
        if let DecodingKeyKind::RsaModulusExponent { n, e } = material.kind() {
            // Issuers written in Java often leave a sign byte in front, which the library refuses.
            let [n, e] = [n, e].map(|it| &it[it.iter().take_while(|&&byte| byte == 0).count()..]);
            material = DecodingKey::from_rsa_raw_components(n, e);
        }
        let key = Self::new(algorithm, material)?;
        let terms = jwk.common;
        let is_meant = terms.key_algorithm.is_none_or(|it| it == name)
            && matches!(terms.public_key_use, None | Some(PublicKeyUse::Signature));
        is_meant.then_some(Self {
            id: terms.key_id,
            ..key
        })
    }

    /// `None` unless the key has the algorithm's size and curve. The library would load any key, and
    /// fail only when a token comes.
    fn new(algorithm: Algorithm, material: DecodingKey) -> Option<Self> {
        let bytes = || material.try_get_as_bytes().ok();
        let fits = match algorithm {
            Algorithm::RS256 => RSA_BITS.contains(&rsa_bits(&material)?),
            // Parsing fails for a point that is not on the curve.
            Algorithm::ES256 => ParsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, bytes()?).is_ok(),
            Algorithm::EdDSA => is_ed25519_key(bytes()?),
            _ => true,
        };
        fits.then_some(Self {
            algorithm,
            material,
            id: None,
        })
    }

    /// Such a point has only one coordinate, so half of another curve's would pass for P-256.
    fn is_compressed_point(&self) -> bool {
        let size = self.material.try_get_as_bytes().map_or(0, <[u8]>::len);
        self.algorithm == Algorithm::ES256 && size == 33
    }

    pub(crate) fn suits(&self, header: &Header) -> bool {
        let ids = self.id.as_ref().zip(header.kid.as_ref());
        header.alg == self.algorithm && ids.is_none_or(|(own, wanted)| own == wanted)
    }
}

/// AWS-LC takes any 32 bytes. Anyone can sign for a point of small order, such as all zeros.
fn is_ed25519_key(bytes: &[u8]) -> bool {
    let point = CompressedEdwardsY::from_slice(bytes).ok();
    (point.and_then(|it| it.decompress())).is_some_and(|it| !it.is_small_order())
}

fn names_p256(pem: &[u8]) -> bool {
    pem::parse(pem).is_ok_and(|pem| pem.contents().windows(P256.len()).any(|it| it == P256))
}

/// `None` for a key that the library could not verify with.
fn rsa_bits(material: &DecodingKey) -> Option<usize> {
    let bits = |modulus: &[u8]| Some(8 * modulus.len() - modulus.first()?.leading_zeros() as usize);
    match material.kind() {
        DecodingKeyKind::SecretOrDer(der) => {
            let key = PublicKey::from_der(der).ok()?;
            bits(key.modulus().big_endian_without_leading_zero())
        }
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            let components = PublicKeyComponents { n, e };
            components
                .to_parsed_public_key(&RSA_PKCS1_2048_8192_SHA256)
                .ok()?;
            bits(n)
        }
    }
}
