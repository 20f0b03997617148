//! `nchan_benchmark`, and the load that it makes unless its client asks for another.

use std::time::Duration;

use nchan_benchmark::Load;

use super::endpoint::{Endpoint, Kinds, serve};
use super::setting::{count, keyword, last, once, seconds, settings};
use crate::nginx::conf::{Conf, Directive, Error, LOCATION, directive};
use crate::nginx::random;

settings! {
    pub struct Settings {
        time: Duration = Duration::from_secs(10),
        channels: u64 = 1000,
        subscribers_per_channel: u64 = 100,
        messages_per_minute: u64 = 120,
        padding: u64 = 0,
        spreads_subscribers: bool = true,
        spreads_publishers: bool = true,
        /// Names the location to the other workers. Those from before a reload do not know it.
        key: u64 = 0,
    }
}

impl Settings {
    pub fn load(&self) -> Load {
        Load {
            seconds: self.time.as_secs(),
            channels: *self.channels,
            subscribers_per_channel: *self.subscribers_per_channel,
            messages_per_minute: *self.messages_per_minute,
            padding: *self.padding,
        }
    }

    /// Lists the block being merged, if it is a benchmark's.
    pub(super) fn complete(conf: &mut Conf<'_>) {
        if *conf.location().endpoint.handler == Some(Endpoint::Benchmark) {
            conf.location()
                .benchmark
                .key
                .replace(u64::from_ne_bytes(random()));
            let block = conf.block();
            conf.main().benchmarks.push(block);
        }
    }
}

#[rustfmt::skip]
pub(super) const DIRECTIVES: &[Directive] = &[
    directive(&[c"nchan_benchmark"], LOCATION, 0..=0, |conf| serve(conf, Endpoint::Benchmark, Kinds::empty())),
    directive(&[c"nchan_benchmark_time"], LOCATION, 1..=1, once!(location.benchmark.time, seconds)),
    directive(&[c"nchan_benchmark_channels"], LOCATION, 1..=1, once!(location.benchmark.channels, count)),
    directive(&[c"nchan_benchmark_subscribers_per_channel"], LOCATION, 1..=1, once!(location.benchmark.subscribers_per_channel, count)),
    directive(&[c"nchan_benchmark_messages_per_channel_per_minute"], LOCATION, 1..=1, once!(location.benchmark.messages_per_minute, count)),
    directive(&[c"nchan_benchmark_message_padding_bytes"], LOCATION, 1..=1, once!(location.benchmark.padding, count)),
    directive(&[c"nchan_benchmark_subscriber_distribution"], LOCATION, 1..=1, last!(location.benchmark.spreads_subscribers, spreads)),
    directive(&[c"nchan_benchmark_publisher_distribution"], LOCATION, 1..=1, last!(location.benchmark.spreads_publishers, spreads)),
];

fn spreads(conf: &mut Conf<'_>) -> Result<bool, Error> {
    keyword(
        conf.argument(),
        &[("random", true), ("optimal", false), ("best", false)],
    )
}
