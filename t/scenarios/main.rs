//! The one test program of `t/`. A new module of scenarios gets a `mod` line and a `tests` line.

mod delivery;

use std::process::ExitCode;

use nchan_t::Suite;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    suite.blocks("");
    delivery::tests(&mut suite);
    suite.run()
}
