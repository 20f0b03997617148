//! The module beside nginx's own features.

mod closing;
pub mod crowd;
mod filters;
mod footprint;
mod freed_requests;
mod other_modules;
mod parked_polls;
mod regexes;
mod site;
pub mod subrequests;
mod write_queue;

use nchan_t::Suite;

pub fn tests(suite: &mut Suite) {
    freed_requests::tests(suite);
    other_modules::tests(suite);

    let suite = &mut suite.rs_only();
    closing::tests(suite);
    filters::tests(suite);
    footprint::tests(suite);
    parked_polls::tests(suite);
    regexes::tests(suite);
    subrequests::tests(suite);
    write_queue::tests(suite);
}
