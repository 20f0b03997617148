//! Safe wrappers around nginx. Raw pointers stop here, and nothing here knows of pub/sub.
//!
//! nginx calls the module from one thread in each process. [`Local`] enforces that for our statics.

mod attachment;
mod batched_finalize;
mod bits;
mod body;
pub mod checkpoint;
mod cleanups;
pub mod client;
pub mod conf;
mod detached;
mod disconnect;
pub mod event;
pub mod executor;
pub mod exit;
mod finalize;
mod free;
pub mod io_uring;
mod layout;
mod local;
pub mod log;
pub mod module;
mod outcome;
mod park;
pub mod peer;
pub mod phase;
mod prefetch;
pub mod process;
mod raw;
pub mod redaction;
mod request;
mod response;
mod serve;
pub mod settings;
mod snapshot;
mod stats;
pub mod subrequest;
mod time;
pub mod upstream;
pub mod variable;
pub mod wake;
pub mod write_queue;
pub mod zone;

pub use detached::blank::ServerBlock;
pub use detached::{DetachedRequest, SavedRequest};
pub use local::Local;
pub use outcome::Outcome;
pub use park::Parked;
pub use process::random;
pub use request::{Method, Request};
pub use serve::Handler;
pub use time::{now, parse_date, parse_milliseconds, parse_seconds, time_since_wait, uptime};
