//! Keys: their formats, which one a token is checked with, and those that are refused.

use std::process::Command;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use nchan_t::{Config, Suite, run};
use serde_json::{Value, json};

use super::{Issuer, SECRET, expect_401, expect_admitted, guarded, poll};

const ALGORITHMS: [&str; 3] = ["RS256", "ES256", "EdDSA"];

pub fn tests(suite: &mut Suite) {
    suite.test(a_pem_key_decides_the_algorithm);
    suite.test(a_jwks_has_keys_by_id_and_skips_those_for_other_uses);
    suite.test(a_modulus_may_have_a_sign_byte);
    suite.test(a_compressed_point_has_to_name_p256);
    suite.test(a_reload_rotates_keys);
    suite.test(a_wrong_key_or_setting_is_named);
}

fn with_file(content: impl Into<Vec<u8>>) -> Config {
    guarded("nchan_jwt_key_file keys;").file("keys", content)
}

impl Issuer {
    fn pem(&mut self, key: &str) -> String {
        self.call("pem", json!({"key": key}))
    }

    /// The public key, with more members.
    fn jwk(&mut self, key: &str, members: Value) -> Value {
        let mut jwk: Value = serde_json::from_str(&self.call("jwk", json!({"key": key}))).unwrap();
        let members = members.as_object().unwrap().clone();
        jwk.as_object_mut().unwrap().extend(members);
        jwk
    }

    fn sign_with(&mut self, key: &str, algorithm: &str, headers: Value) -> String {
        let claims = json!({"subscribe": ["a"]});
        self.call(
            "sign",
            json!({"claims": claims, "algorithm": algorithm, "key": key, "headers": headers}),
        )
    }
}

fn a_pem_key_decides_the_algorithm() {
    let mut issuer = Issuer::start();
    for own in ALGORITHMS {
        let nginx = with_file(issuer.pem(own).replace('\n', "\r\n")).start();
        for algorithm in ALGORITHMS {
            let request = poll(&issuer.sign_with(algorithm, algorithm, json!({"kid": "any"})));
            match algorithm == own {
                true => expect_admitted(&nginx, request),
                false => expect_401(&nginx, request, "no key"),
            }
        }
        let foreign = issuer.sign_with(&format!("{own} foreign"), own, json!({}));
        expect_401(&nginx, poll(&foreign), "signature");
        let confused = json!({"claims": {"subscribe": ["a"]}, "key": own});
        expect_401(
            &nginx,
            poll(&issuer.call("sign_with_public_key", confused)),
            "no key",
        );
        expect_401(
            &nginx,
            poll(&issuer.sign_with("RS256", "PS256", json!({}))),
            "no key",
        );
    }
}

fn a_jwks_has_keys_by_id_and_skips_those_for_other_uses() {
    let mut issuer = Issuer::start();
    let mut keys = ALGORITHMS
        .map(|key| issuer.jwk(key, json!({"kid": key, "alg": key})))
        .to_vec();
    keys.extend([
        issuer.jwk("ES256 second", json!({"kid": "second", "use": "sig"})),
        issuer.jwk("ES256 secrecy", json!({"kid": "secrecy", "use": "enc"})),
        issuer.jwk("RS256", json!({"kid": "pss", "alg": "PS256"})),
        issuer.jwk("ES384", json!({})),
        json!({"kty": "OKP", "crv": "Ed25519", "x": "AAAA", "kid": "short"}),
        json!({"kty": "novel"}),
    ]);
    let nginx = with_file(json!({"keys": keys}).to_string()).start();
    let mut request = |key: &str, kid: Option<&str>| {
        let headers = kid.map_or(json!({}), |kid| json!({"kid": kid}));
        poll(&issuer.sign_with(key, &key[..5], headers))
    };
    for key in ALGORITHMS {
        expect_admitted(&nginx, request(key, Some(key)));
    }
    expect_admitted(&nginx, request("ES256 second", Some("second")));
    expect_admitted(&nginx, request("ES256 second", None));
    expect_401(&nginx, request("ES256 second", Some("ES256")), "signature");
    for (key, kid) in [
        ("ES256 secrecy", "secrecy"),
        ("RS256", "pss"),
        ("EdDSA", "short"),
    ] {
        expect_401(&nginx, request(key, Some(kid)), "no key");
    }
    expect_401(&nginx, request("ES384", None), "no key");
}

fn a_modulus_may_have_a_sign_byte() {
    let mut issuer = Issuer::start();
    let mut key = issuer.jwk("RS256", json!({}));
    let modulus = BASE64.decode(key["n"].as_str().unwrap()).unwrap();
    key["n"] = BASE64.encode([&[0][..], &modulus].concat()).into();
    let nginx = with_file(json!({"keys": [key]}).to_string()).start();
    expect_admitted(&nginx, poll(&issuer.sign_with("RS256", "RS256", json!({}))));
}

fn a_compressed_point_has_to_name_p256() {
    let mut issuer = Issuer::start();
    let mut compressed = |key: &str| {
        let pem = issuer.pem(key);
        let script = "echo \"$0\" | openssl ec -pubin -conv_form compressed";
        with_file(run(Command::new("sh").args(["-c", script, &pem])))
    };
    compressed("ES256").check().unwrap();
    // Each of these is a point of P-256 too, with a chance of one half.
    for n in 0..8 {
        let error = compressed(&format!("ES256K {n}")).check().unwrap_err();
        assert!(error.contains("P-256"), "{error}");
    }
}

fn a_reload_rotates_keys() {
    let mut issuer = Issuer::start();
    let [old, new] = ["ES256 old", "ES256 new"]
        .map(|key| (issuer.pem(key), issuer.sign_with(key, "ES256", json!({}))));
    let by_secret = issuer.sign(json!({"subscribe": ["a"]}));
    let both = with_file(format!("{}{}", old.0, new.0));
    let nginx = both.server(format!("nchan_jwt_secret {SECRET};")).start();
    for token in [&old.1, &new.1, &by_secret] {
        expect_admitted(&nginx, poll(token));
    }
    nginx.reload_with(&with_file(new.0));
    expect_admitted(&nginx, poll(&new.1));
    expect_401(&nginx, poll(&old.1), "signature");
    expect_401(&nginx, poll(&by_secret), "no key");
}

fn a_wrong_key_or_setting_is_named() {
    let mut issuer = Issuer::start();
    let ed25519 = |y: u8| {
        let x = BASE64.encode([&[y][..], &[0; 31]].concat());
        with_file(json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "x": x}]}).to_string())
    };
    ed25519(3).check().unwrap();
    for (config, cause) in [
        (
            guarded("nchan_jwt_key_file nowhere;"),
            "nowhere\", which cannot be read",
        ),
        (with_file(""), "has no RSA"),
        (with_file("{"), "is not a JWKS"),
        (
            with_file(r#"{"keys": [{"kty": "oct", "k": "AAAA"}]}"#),
            "has no RSA",
        ),
        (with_file(issuer.pem("RSA1024")), "2048 to 8192 bits"),
        (with_file(issuer.pem("RSA2040")), "2048 to 8192 bits"),
        // One is not on the curve, and the other is of small order.
        (ed25519(2), "Ed25519"),
        (ed25519(0), "Ed25519"),
        (with_file(issuer.pem("ES384")), "P-256"),
        (with_file(issuer.pem("ES256K")), "P-256"),
        (
            with_file(issuer.call("private_pem", json!({"key": "ES256"}))),
            "private key",
        ),
        (guarded("nchan_jwt_secret '';"), "is empty"),
        (guarded("nchan_jwt_secret $secret;"), "takes no variables"),
        (
            guarded("nchan_subscriber_envelope xml;"),
            "\"json\" or \"off\"",
        ),
        (
            guarded("location /x { nchan_websocket_commands delete; }"),
            "\"subscribe\", \"publish\"",
        ),
    ] {
        let error = config.check().unwrap_err();
        assert!(
            error.contains(cause) && error.contains("nginx.conf:"),
            "{error}"
        );
    }
    let warning = guarded("nchan_jwt_secret hunter2;").check().unwrap();
    assert!(warning.contains("fewer than 32 bytes") && !warning.contains("hunter2"));
}
