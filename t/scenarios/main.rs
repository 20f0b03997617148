//! The one test program of `t/`. A new module of scenarios gets a `mod` line and a `tests` line.

mod benchmark;
mod browser;
mod buffer;
mod delivery;
mod departures;
mod examples;
mod freed_requests;
mod hooks;
mod http3;
mod introspection;
mod monitoring;
mod multiplex;
mod other_modules;
mod postgres;
mod redis;
mod reference;
mod websocket;

use std::process::ExitCode;

use nchan_t::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.blocks("");
    benchmark::tests(&mut suite);
    browser::tests(&mut suite);
    delivery::tests(&mut suite);
    buffer::tests(&mut suite);
    departures::tests(&mut suite);
    examples::tests(&mut suite);
    freed_requests::tests(&mut suite);
    hooks::tests(&mut suite);
    http3::tests(&mut suite);
    introspection::tests(&mut suite);
    monitoring::tests(&mut suite);
    multiplex::tests(&mut suite);
    other_modules::tests(&mut suite);
    postgres::tests(&mut suite);
    reference::tests(&mut suite);
    redis::tests(&mut suite);
    websocket::tests(&mut suite);
    suite.run()
}
