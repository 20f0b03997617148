//! Pub/sub for the web, as an nginx module. `docs/architecture.md` is the map.

#![deny(unsafe_code)]

mod backend;
mod config;
mod delivery;
mod endpoint;
mod monitor;
#[allow(unsafe_code, reason = "it wraps nginx for all the others")]
mod nginx;

use std::io;

use nginx::log::{Level, log};

fn start_worker(main: &'static config::Main) -> io::Result<()> {
    // A panic aborts the worker, and the master starts another.
    std::panic::set_hook(Box::new(|panic| log(Level::Alert, format_args!("{panic}"))));
    if let Some(shared) = &main.shared {
        delivery::start(main, shared)?;
        backend::start();
        monitor::upstreams::watch();
        endpoint::benchmark::enlist();
    }
    Ok(())
}
