//! The block of shared memory, and the step from offsets to references.

use std::num::NonZeroU32;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

/// Records start at multiples of this, which lets a 32-bit offset reach 64 GiB.
pub const UNIT: usize = 16;

/// A type that can live in the zone.
///
/// # Safety
///
/// It is valid when zeroed or holding any other bits, all of it is interiorly mutable, and it holds
/// no pointer. A stale reference to such a type reads nonsense, but is not undefined behaviour.
pub unsafe trait Record: 'static {}

// SAFETY: atomic integers are valid for any bits, and interiorly mutable.
unsafe impl Record for AtomicU8 {}
// SAFETY: as above.
unsafe impl Record for AtomicU32 {}
// SAFETY: as above.
unsafe impl Record for AtomicU64 {}
// SAFETY: an array adds nothing to its elements.
unsafe impl<T: Record, const N: usize> Record for [T; N] {}

/// Declares a struct for the zone, and has the compiler check that every field may live there.
#[macro_export]
#[doc(hidden)]
macro_rules! record {
    ($(#[$meta:meta])* $vis:vis struct $name:ident { $($(#[$doc:meta])* $fvis:vis $field:ident: $ty:ty,)* }) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name { $($(#[$doc])* $fvis $field: $ty,)* }

        // SAFETY: the bounds require the same of every field.
        unsafe impl $crate::memory::Record for $name where $($ty: $crate::memory::Record,)* {}
    };
}

/// Starts to load the memory at any address into the processor's cache.
#[inline]
pub fn prefetch_line(address: *const u8) {
    cfg_select! {
        // SAFETY: a prefetch never faults, and every x86-64 has it.
        target_arch = "x86_64" => unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        }
        _ => _ = address,
    }
}

#[derive(Clone, Copy)]
pub struct Zone {
    base: NonNull<u8>,
    len: usize,
}

impl Zone {
    /// # Safety
    ///
    /// `base` is aligned to 64 bytes and points to `len` writable bytes, which stay mapped while
    /// anything derived from the zone is in use, and which only this crate touches.
    pub unsafe fn new(base: NonNull<u8>, len: usize) -> Self {
        Self { base, len }
    }

    pub fn len(self) -> usize {
        self.len
    }

    #[inline]
    fn span(self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            len <= self.len && offset <= self.len - len,
            "outside the zone"
        );
        // SAFETY: just checked to be inside the zone.
        unsafe { self.base.as_ptr().add(offset) }
    }

    /// The record that starts `offset` bytes into the zone.
    #[inline]
    pub fn at<T: Record>(self, offset: usize) -> &'static T {
        &self.array(offset, 1)[0]
    }

    #[inline]
    fn array<T: Record>(self, offset: usize, count: usize) -> &'static [T] {
        let first = self.span(offset, count * size_of::<T>()).cast::<T>();
        assert!(first.is_aligned());
        // SAFETY: in bounds and aligned; a `Record` is valid whatever is there, and may be shared.
        unsafe { slice::from_raw_parts(first, count) }
    }

    #[inline]
    pub fn offset<T>(self, inside: &T) -> usize {
        ptr::from_ref(inside).addr() - self.base.addr().get()
    }

    /// The short form of a record's address, as links hold it.
    #[inline]
    pub fn address<T>(self, record: &T) -> NonZeroU32 {
        NonZeroU32::new((self.offset(record) / UNIT) as u32).expect("the header is never linked to")
    }

    #[inline]
    pub fn resolve<T: Record>(self, address: NonZeroU32) -> &'static T {
        self.at(address.get() as usize * UNIT)
    }

    /// Follows a link without the lock. The record may be nonsense, and is good only for prefetching.
    #[inline]
    pub fn peek<T: Record>(self, address: Option<NonZeroU32>) -> Option<&'static T> {
        let offset = address?.get() as usize * UNIT;
        (offset + size_of::<T>() <= self.len).then(|| self.at(offset))
    }

    /// Starts to load `len` bytes into the processor's cache. The address may be out of date.
    #[inline]
    pub fn prefetch(self, address: Option<NonZeroU32>, len: usize) {
        let Some(start) = address.map(|it| it.get() as usize * UNIT) else {
            return;
        };
        for line in (start & !63..start + len).step_by(64) {
            prefetch_line(self.base.as_ptr().wrapping_add(line));
        }
    }

    /// # Safety
    ///
    /// Nobody writes these bytes during `'a`.
    #[inline]
    pub(super) unsafe fn bytes<'a>(self, offset: usize, len: usize) -> &'a [u8] {
        // SAFETY: in bounds, and unchanging by the caller's promise.
        unsafe { slice::from_raw_parts(self.span(offset, len), len) }
    }

    /// # Safety
    ///
    /// Nobody else reads or writes these bytes meanwhile, and `bytes` lies elsewhere.
    #[inline]
    pub(super) unsafe fn write(self, offset: usize, bytes: &[u8]) {
        // SAFETY: in bounds, and exclusive by the caller's promise.
        unsafe {
            ptr::copy_nonoverlapping(bytes.as_ptr(), self.span(offset, bytes.len()), bytes.len())
        }
    }

    /// # Safety
    ///
    /// Nobody else reads or writes these bytes meanwhile.
    #[inline]
    pub unsafe fn zero(self, offset: usize, len: usize) {
        // SAFETY: in bounds, and exclusive by the caller's promise.
        unsafe { ptr::write_bytes(self.span(offset, len), 0, len) }
    }
}

/// Lays out fixed tables one after another from the start of a zone.
pub struct Carver {
    pub zone: Zone,
    pub used: usize,
}

impl Carver {
    pub fn take<T: Record>(&mut self, count: usize) -> &'static [T] {
        let start = self.used;
        self.used = (start + count * size_of::<T>()).next_multiple_of(64);
        self.zone.array(start, count)
    }
}
