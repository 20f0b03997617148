//! Compares the layout of every nginx struct in `nginx-sys` with the C compiler's.
//!
//! A C program measures each field, and the numbers become assertions in `src/nginx/layout.rs`.
//! Rust cannot list a struct's fields, nor place a bitfield at compile time. So both are read from
//! a second run of bindgen, which Cargo resolves to the version that `nginx-sys` ran.

use std::collections::HashMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use syn::visit_mut::{self, VisitMut};
use syn::{Expr, ExprLit, ExprMethodCall, ImplItemFn, ItemImpl, ItemStruct, Lit, Member, Type};

use crate::{HEADERS, Result};

const REQUEST: &str = "ngx_http_request_s";
const WRAPPERS: &str = "src/nginx";

/// Each macro prints two numbers. A bitfield is found by setting all of its bits.
const PROBE: &str = r#"
#define SHOW(a, b) printf("%zu %zu\n", (size_t) (a), (size_t) (b));
#define WHOLE(type) SHOW(sizeof(type), __alignof__(type))
#define FIELD(type, name) SHOW(offsetof(type, name), sizeof(((type *) 0)->name))
#define BITS(type, name) { static type v; v.name = -1; show_bits((u_char *) &v, sizeof v); }

static void show_bits(u_char *bytes, size_t size) {
    size_t end = 0, width = 0, flip = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 7 : 0;
    for (size_t bit = 0; bit < 8 * size; bit++) {
        if (bytes[bit / 8] >> (bit % 8 ^ flip) & 1) { end = bit + 1; width++; }
    }
    SHOW(end - width, width)
}
"#;

enum Part {
    Whole,
    Field(String),
    Bits(Bits),
}

/// Where bindgen's accessor looks: `width` bits, `offset` bits into the field `unit`.
struct Bits {
    name: String,
    unit: String,
    offset: usize,
    width: usize,
}

/// Writes `layout.rs` into `out`. `flags` are nginx's own `-I` and `-D` options.
pub fn write_assertions(out: &Path, flags: &[String]) -> Result<()> {
    let parts = list_parts(flags)?;
    let mut assertions = String::new();
    let mut unit_starts = HashMap::new();
    for ((of, part), (a, b)) in parts.iter().zip(measure(&parts, out, flags)?) {
        match part {
            Part::Whole => writeln!(assertions, "whole!({of}, {a}, {b});")?,
            Part::Field(name) => writeln!(assertions, "field!({of}.{name}, {a}, {b});")?,
            Part::Bits(bits) => {
                let Bits {
                    name,
                    unit,
                    offset,
                    width,
                } = bits;
                let start = a.wrapping_sub(*offset);
                let is_skewed = *unit_starts.entry((of, unit)).or_insert(start) != start;
                // The C accessors make up for these, provided that nothing goes around them.
                if of == REQUEST && is_skewed && !is_called(name, Path::new(WRAPPERS))? {
                    continue;
                }
                writeln!(
                    assertions,
                    "bits!({of}.{name}, {unit} + {offset}, {width}, {a}, {b});"
                )?;
            }
        }
    }
    Ok(fs::write(out.join("layout.rs"), assertions)?)
}

fn list_parts(flags: &[String]) -> Result<Vec<(String, Part)>> {
    let bindings = bindgen::builder()
        .header_contents("nginx.h", HEADERS)
        .clang_args(flags)
        .allowlist_type("ngx_.*")
        .with_codegen_config(bindgen::CodegenConfig::TYPES)
        .layout_tests(false)
        .formatter(bindgen::Formatter::None)
        .generate()?;
    let mut lister = Lister::default();
    lister.visit_file_mut(&mut syn::parse_file(&bindings.to_string())?);
    let mut parts = lister.parts;
    parts.retain(|(of, _)| of.starts_with("ngx_") && !of.contains("bindgen"));
    if !parts.iter().any(|(_, part)| matches!(part, Part::Bits(_))) {
        return Err("bindgen's bitfield accessors have changed their form".into());
    }
    Ok(parts)
}

#[derive(Default)]
struct Lister {
    parts: Vec<(String, Part)>,
    within_type: String,
    within_method: String,
}

impl VisitMut for Lister {
    fn visit_item_struct_mut(&mut self, item: &mut ItemStruct) {
        let names = item.fields.iter().flat_map(|field| &field.ident);
        let names: Vec<_> = names.map(ToString::to_string).collect();
        // A struct that is only declared has no layout.
        if names != ["_unused"] && names != ["_address"] {
            let real = names.into_iter().filter(|name| !name.starts_with('_'));
            let parts = [Part::Whole].into_iter().chain(real.map(Part::Field));
            self.parts
                .extend(parts.map(|part| (item.ident.to_string(), part)));
        }
    }

    fn visit_item_impl_mut(&mut self, item: &mut ItemImpl) {
        if let Type::Path(of) = &*item.self_ty {
            self.within_type = of.path.segments[0].ident.to_string();
            visit_mut::visit_item_impl_mut(self, item);
        }
    }

    fn visit_impl_item_fn_mut(&mut self, method: &mut ImplItemFn) {
        self.within_method = method.sig.ident.to_string();
        visit_mut::visit_impl_item_fn_mut(self, method);
    }

    /// Looks for `self.UNIT.get(OFFSET, WIDTH)`.
    fn visit_expr_method_call_mut(&mut self, call: &mut ExprMethodCall) {
        let numbers = call.args.iter().filter_map(|argument| match argument {
            Expr::Lit(ExprLit {
                lit: Lit::Int(number),
                ..
            }) => number.base10_parse().ok(),
            _ => None,
        });
        if call.method == "get"
            && let [offset, width] = numbers.collect::<Vec<_>>()[..]
            && let Expr::Field(receiver) = &*call.receiver
            && let Member::Named(unit) = &receiver.member
        {
            let (name, unit) = (self.within_method.clone(), unit.to_string());
            let bits = Bits {
                name,
                unit,
                offset,
                width,
            };
            self.parts
                .push((self.within_type.clone(), Part::Bits(bits)));
        }
    }
}

/// The C compiler's two numbers for each part.
fn measure(parts: &[(String, Part)], out: &Path, flags: &[String]) -> Result<Vec<(usize, usize)>> {
    let mut c = format!("{HEADERS}{PROBE}int main(void) {{\n");
    for (of, part) in parts {
        let tag = if of.ends_with("_s") { "struct " } else { "" };
        // bindgen appends an underscore to Rust's keywords.
        let in_c = |name: &str| name.trim_end_matches('_').to_owned();
        match part {
            Part::Whole => writeln!(c, "WHOLE({tag}{of})")?,
            Part::Field(name) => writeln!(c, "FIELD({tag}{of}, {})", in_c(name))?,
            Part::Bits(bits) => writeln!(c, "BITS({tag}{of}, {})", in_c(&bits.name))?,
        }
    }
    let (source, program) = (out.join("layout.c"), out.join("layout"));
    fs::write(&source, c + "}\n")?;
    let mut compile = cc::Build::new().try_get_compiler()?.to_command();
    run(compile
        .args(flags)
        .args(["-O0", "-w", "-o"])
        .args([&program, &source]))?;
    let pair = |line: &str| {
        let (a, b) = line.split_once(' ').ok_or("two numbers")?;
        Ok((a.parse()?, b.parse()?))
    };
    run(&mut Command::new(program))?.lines().map(pair).collect()
}

fn run(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        let program = command.get_program().display();
        return Err(format!("{program} ended with {}", output.status).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// Whether any source under `path` may be calling bindgen's accessors of a request's bitfield.
/// This goes by name alone, so another type's method of that name is called by path.
fn is_called(name: &str, path: &Path) -> Result<bool> {
    if path.is_dir() {
        println!("cargo::rerun-if-changed={}", path.display());
        let mut entries = fs::read_dir(path)?;
        return entries.try_fold(false, |found, entry| {
            Ok(found || is_called(name, &entry?.path())?)
        });
    }
    let source = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    let forms = [
        format!(".{name}()"),
        format!(".set_{name}("),
        format!("request_t::{name}"),
        format!("request_t::set_{name}"),
    ];
    Ok(forms.iter().any(|form| source.contains(form)))
}
