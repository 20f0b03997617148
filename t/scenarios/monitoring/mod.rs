//! What operators see. C nchan has none of it.

mod backend;
mod counters;
mod dashboard;
mod list;

use nchan_t::Suite;

pub use backend::check_backend;

pub fn tests(suite: &mut Suite) {
    counters::tests(suite);
    dashboard::tests(suite);
    list::tests(suite);
}
