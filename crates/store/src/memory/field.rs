//! The fields that records are made of.
//!
//! They are atomics so that sharing them is sound. An arena's mutex orders every access that
//! matters, so they are all relaxed.

use std::marker::PhantomData;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Record;

/// What a journal can restore.
pub trait Field {
    type Value: Copy + PartialEq + Into<u64>;

    fn load(&self) -> Self::Value;
    fn store(&self, value: Self::Value);
}

macro_rules! integer_field {
    ($name:ident, $atomic:ty, $value:ty) => {
        #[repr(transparent)]
        pub struct $name($atomic);

        // SAFETY: it is an atomic integer.
        unsafe impl Record for $name {}

        impl $name {
            #[inline]
            pub fn get(&self) -> $value {
                self.0.load(Relaxed)
            }

            /// Writes without the journal: for a record allocated in this transaction, or a value
            /// that need not agree with any other.
            #[inline]
            pub fn init(&self, value: $value) {
                self.0.store(value, Relaxed);
            }
        }

        impl Field for $name {
            type Value = $value;

            #[inline]
            fn load(&self) -> $value {
                self.get()
            }

            #[inline]
            fn store(&self, value: $value) {
                self.init(value);
            }
        }
    };
}

integer_field!(Word, AtomicU32, u32);
integer_field!(Long, AtomicU64, u64);

/// An optional reference to a record.
#[repr(transparent)]
pub struct Link<T>(pub(super) Word, PhantomData<fn() -> T>);

// SAFETY: it is a `Word`, and is checked against the zone's bounds when followed.
unsafe impl<T: 'static> Record for Link<T> {}

impl<T> Link<T> {
    #[inline]
    pub fn address(&self) -> Option<NonZeroU32> {
        NonZeroU32::new(self.0.get())
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.address().is_some()
    }
}
