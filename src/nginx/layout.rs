//! Fails the build if the bindings lay out any nginx struct otherwise than the C compiler does.
//! `build/layout.rs` supplies the compiler's numbers.

use std::mem::offset_of;

use nginx_sys::*;

const fn size_of_field<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! agree {
    ($condition:expr, $($what:tt)*) => {
        const _: () = assert!(
            $condition,
            concat!("Rust and C disagree on the layout of ", $(stringify!($what),)* "; see CONTRIBUTING.md")
        );
    };
}

macro_rules! whole {
    ($of:ident, $size:literal, $alignment:literal) => {
        agree!(
            size_of::<$of>() == $size && align_of::<$of>() == $alignment,
            $of
        );
    };
}

macro_rules! field {
    ($of:ident.$name:ident, $offset:literal, $size:literal) => {
        agree!(
            offset_of!($of, $name) == $offset && size_of_field(|of: &$of| &of.$name) == $size,
            $of.$name
        );
    };
}

macro_rules! bits {
    ($of:ident.$name:ident, $unit:ident + $offset:literal, $width:literal, $c_start:literal, $c_width:literal) => {
        agree!(
            8 * offset_of!($of, $unit) + $offset == $c_start && $width == $c_width,
            $of.$name
        );
    };
}

include!(concat!(env!("OUT_DIR"), "/layout.rs"));
