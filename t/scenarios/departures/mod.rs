//! Where this module differs from C nchan on purpose: its faults, and the cookie rule.

mod commands;
mod envelopes;
mod faults;
mod filters;
mod footprint;
mod gaps;
mod hooks;
mod http;
mod origins;
mod store;
mod tokens;
mod unsubscribe;
mod websocket;
mod workers;

use nchan_t::Suite;

pub fn tests(suite: &mut Suite) {
    suite.blocks("departures");
    faults::tests(suite);
    commands::tests(suite);
    envelopes::tests(suite);
    filters::tests(suite);
    footprint::tests(suite);
    gaps::tests(suite);
    tokens::tests(suite);
    hooks::tests(suite);
    http::tests(suite);
    origins::tests(suite);
    store::tests(suite);
    unsubscribe::tests(suite);
    websocket::tests(suite);
    workers::tests(suite);
}
