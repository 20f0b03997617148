//! Rust values that live as long as a request does.
//!
//! They hang on the pool's cleanups and not on the module's context, which an internal redirect wipes.

use std::any::TypeId;
use std::ffi::c_void;
use std::ptr;

use nginx_sys::{ngx_http_request_t, ngx_pool_cleanup_add, ngx_pool_cleanup_t, ngx_pool_t};

use super::{Request, allocated};

struct Label {
    owner: *const ngx_http_request_t,
    kind: TypeId,
    drop: unsafe fn(*mut c_void),
}

#[repr(C)]
struct Attachment<T> {
    label: Label,
    value: T,
}

unsafe extern "C" fn cleanup(attachment: *mut c_void) {
    // SAFETY: every attachment starts with its label, whose function is the one for its type.
    unsafe { ((*attachment.cast::<Label>()).drop)(attachment) }
}

/// Compared by address, so there has to be just one.
static CLEANUP: unsafe extern "C" fn(*mut c_void) = cleanup;

fn is_attachment(cleanup: &ngx_pool_cleanup_t) -> bool {
    cleanup
        .handler
        .is_some_and(|handler| ptr::fn_addr_eq(handler, CLEANUP))
}

/// Moves `value` into the pool, which drops it.
///
/// # Safety
///
/// `pool` is live.
pub(super) unsafe fn attach<T: 'static>(
    pool: *mut ngx_pool_t,
    owner: *const ngx_http_request_t,
    value: T,
) -> *mut T {
    unsafe fn drop<T>(attachment: *mut c_void) {
        // SAFETY: the pool runs each cleanup once, on what was written below.
        unsafe { attachment.cast::<Attachment<T>>().drop_in_place() }
    }
    let attachment = Attachment {
        label: Label {
            owner,
            kind: TypeId::of::<T>(),
            drop: drop::<T>,
        },
        value,
    };
    // The pool aligns only to a word.
    let (size, align) = (size_of_val(&attachment), align_of_val(&attachment));
    // SAFETY: the caller's promise; the allocation has room for the attachment once it is aligned.
    unsafe {
        let cleanup = &mut *allocated(ngx_pool_cleanup_add(
            pool,
            size + align - align_of::<usize>(),
        ));
        let place = cleanup
            .data
            .map_addr(|address| address.next_multiple_of(align))
            .cast::<Attachment<T>>();
        place.write(attachment);
        cleanup.data = place.cast();
        cleanup.handler = Some(CLEANUP);
        &raw mut (*place).value
    }
}

impl Request {
    fn pool_cleanups(&self) -> impl Iterator<Item = &ngx_pool_cleanup_t> {
        // SAFETY: the list lives in the request's pool.
        unsafe {
            std::iter::successors((*self.pool()).cleanup.as_ref(), |cleanup| {
                cleanup.next.as_ref()
            })
        }
    }

    /// Keeps `value` until the request is freed.
    pub fn attach<T: 'static>(&self, value: T) -> &T {
        // SAFETY: the pool lives as long as the request.
        unsafe { &*attach(self.pool(), self.raw(), value) }
    }

    /// The value of this type that was last attached to this very request.
    pub fn attached<T: 'static>(&self) -> Option<&T> {
        self.pool_cleanups()
            .filter(|cleanup| is_attachment(cleanup))
            .find_map(|cleanup| {
                // SAFETY: it starts with a label, and is cast further only if that names the type.
                unsafe {
                    let label = &*cleanup.data.cast::<Label>();
                    let is_wanted = label.kind == TypeId::of::<T>() && label.owner == self.raw();
                    is_wanted.then(|| &(*cleanup.data.cast::<Attachment<T>>()).value)
                }
            })
    }

    /// Whether another module has something to do when the request's pool goes.
    pub(super) fn has_foreign_pool_cleanup(&self) -> bool {
        self.pool_cleanups()
            .any(|cleanup| cleanup.handler.is_some() && !is_attachment(cleanup))
    }
}
