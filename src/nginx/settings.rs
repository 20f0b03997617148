//! Where nginx keeps the module's settings. Each value is stored with its type, so that this layer
//! can lend it out safely without knowing the type.

use std::any::TypeId;
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::NonNull;

use nginx_sys::{ngx_cycle, ngx_module_t};
use ngx::core::Pool;
use ngx::http::HttpModuleConfExt;

use super::local::Local;

static MODULE: Local<Cell<Option<&'static ngx_module_t>>> = Local::new(Cell::new(None));
static IS_COMPLETE: Local<Cell<bool>> = Local::new(Cell::new(false));

#[repr(C)]
struct Typed<T> {
    kind: TypeId,
    value: T,
}

/// Names the module whose settings the other functions find.
pub(super) fn register(module: &'static ngx_module_t) {
    MODULE.set(Some(module));
}

pub(super) fn module() -> &'static ngx_module_t {
    MODULE.get().expect("nginx has created the main settings")
}

/// Call it as a worker starts. Its configuration neither changes nor goes away from then on.
pub(super) fn complete() {
    IS_COMPLETE.set(true);
}

/// Panics anywhere but on a worker's main thread.
pub(super) fn assert_complete() {
    assert!(
        IS_COMPLETE.get(),
        "only a worker that has started can do this"
    );
}

/// Default settings, which the pool drops.
pub(super) fn create<T: Default + 'static>(pool: &Pool) -> *mut c_void {
    const {
        assert!(
            align_of::<Typed<T>>() <= align_of::<usize>(),
            "a pool aligns to a word"
        )
    };
    let (kind, value) = (TypeId::of::<T>(), T::default());
    pool.allocate(Typed { kind, value }).cast()
}

/// # Safety
///
/// [`create`] made `settings`, and their pool is live.
#[inline]
pub(super) unsafe fn typed<T: 'static>(settings: Option<NonNull<c_void>>) -> NonNull<T> {
    let settings = settings.expect("the block has the module's settings");
    // SAFETY: all settings start with their type, and are cast further only if that is `T`.
    unsafe {
        assert!(settings.cast::<TypeId>().read() == TypeId::of::<T>());
        settings
            .byte_add(std::mem::offset_of!(Typed<T>, value))
            .cast()
    }
}

#[inline]
pub(super) fn main<T: 'static>(source: &impl HttpModuleConfExt) -> NonNull<T> {
    // SAFETY: what nginx keeps for the module came from `create`.
    unsafe { typed(source.http_main_conf_unchecked(module())) }
}

#[inline]
pub(super) fn location<T: 'static>(source: &impl HttpModuleConfExt) -> NonNull<T> {
    // SAFETY: as above.
    unsafe { typed(source.http_location_conf_unchecked(module())) }
}

/// This worker's settings for all of `http`.
#[inline]
pub fn of_worker<T: 'static>() -> &'static T {
    assert_complete();
    // SAFETY: a worker's configuration neither changes nor goes away.
    unsafe { main(&*ngx_cycle).as_ref() }
}
