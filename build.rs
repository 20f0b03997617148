//! Fits the module to the nginx that it is built for: its options, and the layout of its structs.

#[path = "build/layout.rs"]
mod layout;

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const HEADERS: &str = "#include <ngx_config.h>\n#include <ngx_core.h>\n#include <ngx_http.h>\n";

/// The bindgen that `nginx-sys` uses misplaces the bitfields of `ngx_http_request_t`, silently, from
/// nginx 1.29.3 on. So they are reached only through functions that the C compiler lays out.
const BITFIELDS: &[&str] = &[
    "add_uri_to_alias",
    "blocked",
    "buffered",
    "count",
    "disable_not_modified",
    "discard_body",
    "done",
    "error_page",
    "header_only",
    "header_sent",
    "headers_in.chrome",
    "headers_in.chunked",
    "headers_in.gecko",
    "headers_in.konqueror",
    "headers_in.msie",
    "headers_in.msie6",
    "headers_in.opera",
    "headers_in.safari",
    "internal",
    "keepalive",
    "limit_conn_status",
    "limit_req_status",
    "lingering_close",
    "logged",
    "pipeline",
    "post_action",
    "request_complete",
    "stat_reading",
    "stat_writing",
    "uri_changes",
    "valid_unparsed_uri",
];

/// Bitfields that exist only in an nginx with regular expressions.
const PCRE_BITFIELDS: &[&str] = &["realloc_captures"];

/// Which of these structs exist depends on nginx's version and options, as only the C compiler knows.
const SHARED_CONNECTION: &str = "
ngx_connection_t *nchan_shared_connection(ngx_http_request_t *r) {
#if (NGX_HTTP_V2)
    if (r->stream) return r->stream->connection->connection;
#endif
#if (NGX_QUIC)
    if (r->connection->quic) return r->connection->quic->parent;
#endif
    return r->connection;
}
";

/// bindgen's accessors would set the length one bit at a time.
const SET_VALUE: &str = "
void nchan_set_value(ngx_http_variable_value_t *v, u_char *data, size_t len) {
    v->data = data;
    v->len = len;
    v->valid = 1;
    v->not_found = 0;
    v->no_cacheable = 0;
}
";

fn main() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let flags = compiler_flags()?;
    compile_accessors(&out, &flags)?;
    layout::write_assertions(&out, &flags)?;

    // What this nginx was configured with, as `cfg(ngx_feature = "ssl")` and so on.
    let known = env::var("DEP_NGINX_FEATURES_CHECK")?;
    println!("cargo::rustc-check-cfg=cfg(ngx_feature, values({known}))");
    for feature in env::var("DEP_NGINX_FEATURES")?.split(',') {
        println!("cargo::rustc-cfg=ngx_feature=\"{feature}\"");
    }
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}

/// The `-I` and `-D` options that nginx itself is compiled with.
fn compiler_flags() -> Result<Vec<String>> {
    let directories = env::var("DEP_NGINX_INCLUDE")?;
    let includes = env::split_paths(&directories).map(|path| format!("-I{}", path.display()));
    // `nginx-sys` 0.5.0 means to set DEP_NGINX_CFLAGS, but leaves a colon out of its instruction.
    let defines = env::var("DEP_NGINX_CFLAGS").or_else(|_| env::var("DEP_NGINX_METADATA"))?;
    let defines = defines.trim_start_matches("cflags=").split_whitespace();
    Ok(includes.chain(defines.map(String::from)).collect())
}

fn compile_accessors(out: &Path, flags: &[String]) -> Result<()> {
    let (mut c, mut rust) = (
        [HEADERS, SHARED_CONNECTION, SET_VALUE].concat(),
        String::new(),
    );
    let features = env::var("DEP_NGINX_FEATURES")?;
    let has_pcre = features.split(',').any(|feature| feature == "pcre");
    for field in BITFIELDS
        .iter()
        .chain(PCRE_BITFIELDS.iter().filter(|_| has_pcre))
    {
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
    fs::write(out.join("bitfields.c"), c)?;
    fs::write(out.join("bitfields.rs"), rust)?;

    cc::Build::new()
        .file(out.join("bitfields.c"))
        .flags(flags)
        .warnings(false)
        .try_compile("nchan_bitfields")?;
    Ok(())
}
