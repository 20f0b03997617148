//! Generates accessors for the bitfields of `ngx_http_request_t`.
//!
//! The bindgen that `nginx-sys` uses misplaces them, silently, from nginx 1.29.3 on. So they are
//! reached only through these functions, whose layout is the C compiler's.

use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

const BITFIELDS: &[&str] = &[
    "blocked",
    "buffered",
    "count",
    "disable_not_modified",
    "done",
    "header_only",
    "headers_in.chunked",
    "internal",
    "keepalive",
    "limit_conn_status",
    "limit_req_status",
    "logged",
    "pipeline",
    "request_complete",
    "stat_reading",
    "stat_writing",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut c =
        String::from("#include <ngx_config.h>\n#include <ngx_core.h>\n#include <ngx_http.h>\n");
    let mut rust = String::new();
    for field in BITFIELDS {
        let name = field.replace('.', "_");
        writeln!(
            c,
            "unsigned nchan_get_{name}(ngx_http_request_t *r) {{ return r->{field}; }}"
        )?;
        writeln!(
            c,
            "void nchan_set_{name}(ngx_http_request_t *r, unsigned v) {{ r->{field} = v; }}"
        )?;
        writeln!(
            rust,
            "bitfield!({}, nchan_get_{name}, nchan_set_{name});",
            name.to_uppercase()
        )?;
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("bitfields.c"), c)?;
    fs::write(out.join("bitfields.rs"), rust)?;

    let mut build = cc::Build::new();
    build
        .file(out.join("bitfields.c"))
        .includes(env::split_paths(&env::var("DEP_NGINX_INCLUDE")?));
    for flag in env::var("DEP_NGINX_CFLAGS")
        .unwrap_or_default()
        .split_whitespace()
    {
        build.flag(flag);
    }
    build.warnings(false).try_compile("nchan_bitfields")?;

    // What this nginx was configured with, as `cfg(ngx_feature = "ssl")` and so on.
    let known = env::var("DEP_NGINX_FEATURES_CHECK")?;
    println!("cargo::rustc-check-cfg=cfg(ngx_feature, values({known}))");
    for feature in env::var("DEP_NGINX_FEATURES")?.split(',') {
        println!("cargo::rustc-cfg=ngx_feature=\"{feature}\"");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
