//! The part of the simulation that is the same for every backend.

mod client;
mod kicks;
mod model;
mod multiplexed;
mod network;
mod presence;
mod replay;
mod retries;
mod server;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::time::Duration;

pub use client::{delete, publish, subscribe};
pub use kicks::Moderator;
pub use model::{Ids, Model, Subscriber};
pub use multiplexed::subscribe_multiplexed;
pub use network::{Network, Route, Socket};
pub use presence::Presence;
pub use replay::replay;
pub use retries::{publish_labelled, publish_with_retries};
pub use server::{Process, Server};
pub use world::{Owner, World};

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// The seeds in `NCHAN_SEEDS`, if that is set.
fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("NCHAN_SEEDS").ok()?;
    let number = |text: &str| text.parse::<u64>().expect("NCHAN_SEEDS is N or N..M");
    Some(match text.split_once("..") {
        Some((start, end)) => number(start)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs the scenario in a new world for each of the first `count` seeds, or those of `NCHAN_SEEDS`.
pub fn for_seeds(count: u64, scenario: impl AsyncFn(Rc<World>) + Copy + 'static) {
    let seeds = chosen_seeds().unwrap_or(0..count);
    let is_traced = seeds.end - seeds.start == 1;
    let fails = |&seed: &u64| {
        let world = World::new(seed, is_traced);
        let main = world.clone();
        let run = || world.run(async move { scenario(main).await });
        catch_unwind(AssertUnwindSafe(run)).is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(10).collect();
    assert!(
        failed.is_empty(),
        "it fails with NCHAN_SEEDS set to {failed:?}"
    );
}
