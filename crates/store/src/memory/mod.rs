//! Shared memory with transactions: the unsafe core of the crate, which knows nothing of channels.
//!
//! Memory is divided among arenas. An [`Arena`] is a robust mutex, an undo journal and a heap.
//! Whoever holds the mutex changes fields through [`Locked`], which journals each old value first.
//! Committing is a single write, and whoever inherits the mutex from a dead process rolls back.

mod arena;
#[cfg(test)]
pub mod audit;
mod field;
mod heap;
mod list;
mod mutex;
mod pages;
mod zone;

pub use arena::{Arena, Locked};
pub use field::{Link, Long, Word};
pub use heap::{Exhausted, block_size};
pub use list::{List, Node};
pub use mutex::{Guard, RobustMutex};
pub use pages::{PAGE, Pages};
pub use zone::{Carver, Record, Zone, prefetch_line};

/// A moment at which tests can kill the process.
#[inline(always)]
pub fn crash_point() {
    #[cfg(test)]
    crate::tests::crash::step();
}
