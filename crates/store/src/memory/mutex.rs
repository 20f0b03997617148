//! A mutex shared between processes, which the kernel passes on when its holder dies.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;

use super::Record;

/// Critical sections take well under a microsecond, much less than going to sleep does.
const SPINS: u32 = 100;

#[repr(transparent)]
pub struct RobustMutex(UnsafeCell<libc::pthread_mutex_t>);

// SAFETY: plain bytes in a cell. The links that libc keeps inside mean something only to the holder.
unsafe impl Record for RobustMutex {}

/// Proof of holding the mutex.
pub struct Guard {
    mutex: &'static RobustMutex,
    /// The previous holder died holding it.
    pub inherited: bool,
}

impl RobustMutex {
    /// # Safety
    ///
    /// Nobody uses the mutex yet.
    pub unsafe fn init(&self) {
        let mut attributes = MaybeUninit::uninit();
        let attributes = attributes.as_mut_ptr();
        // SAFETY: the attributes are initialised first and destroyed last; the mutex is unused.
        let codes = unsafe {
            [
                libc::pthread_mutexattr_init(attributes),
                libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED),
                libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST),
                libc::pthread_mutex_init(self.0.get(), attributes),
                libc::pthread_mutexattr_destroy(attributes),
            ]
        };
        assert_eq!(
            codes, [0; 5],
            "robust process-shared mutexes are not supported"
        );
    }

    #[inline]
    pub fn lock(&'static self) -> Guard {
        for _ in 0..SPINS {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            std::hint::spin_loop();
        }
        // SAFETY: the mutex was initialised when the zone was formatted.
        self.acquired(unsafe { libc::pthread_mutex_lock(self.0.get()) })
    }

    #[inline]
    pub fn try_lock(&'static self) -> Option<Guard> {
        // SAFETY: the mutex was initialised when the zone was formatted.
        let code = unsafe { libc::pthread_mutex_trylock(self.0.get()) };
        (code != libc::EBUSY).then(|| self.acquired(code))
    }

    #[inline]
    fn acquired(&'static self, code: libc::c_int) -> Guard {
        let inherited = code == libc::EOWNERDEAD;
        assert!(
            code == 0 || inherited,
            "cannot lock shared memory: error {code}"
        );
        if inherited {
            // Should we die before the repair is done, the next holder inherits in turn.
            // SAFETY: we hold the mutex.
            unsafe { libc::pthread_mutex_consistent(self.0.get()) };
        }
        Guard {
            mutex: self,
            inherited,
        }
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex: a guard is not `Send`.
        unsafe { libc::pthread_mutex_unlock(self.mutex.0.get()) };
    }
}
