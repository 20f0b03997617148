//! The rows of the benchmark.

mod extra;
mod features;
mod pusher;
mod row;
mod site;
mod standard;

pub use self::extra::EXTRA;
pub use self::features::FEATURES;
pub use self::pusher::PUSHER;
pub use self::row::{Engine, Floor, Metric, OPEN_FILES, Row, Target};
pub use self::site::SITE;
pub use self::standard::STANDARD;

pub fn find(name: &str) -> Option<&'static Row> {
    STANDARD
        .iter()
        .chain(SITE)
        .chain(PUSHER)
        .chain(EXTRA)
        .chain(FEATURES)
        .find(|row| row.name.eq_ignore_ascii_case(name))
}
