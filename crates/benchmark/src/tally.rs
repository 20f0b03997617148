//! What a run measured.

use hdrhistogram::Histogram;
use nchan_protocol::pack::{Packer, Unpacker};
use serde_json::{Value, json};

use crate::Load;

/// Latencies are in microseconds. One beyond 10 s counts as about that.
pub struct Tally {
    pub sent: u64,
    pub failed: u64,
    pub publishing: Histogram<u64>,
    pub delivery: Histogram<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        let histogram = || Histogram::new_with_max(10_000_000, 3).expect("the bounds are valid");
        Self {
            sent: 0,
            failed: 0,
            publishing: histogram(),
            delivery: histogram(),
        }
    }
}

impl Tally {
    pub fn pack(&self) -> Box<[u8]> {
        let mut packer = Packer::new(&[]);
        packer.number(self.sent);
        packer.number(self.failed);
        for histogram in [&self.publishing, &self.delivery] {
            packer.number(histogram.iter_recorded().count() as u64);
            for step in histogram.iter_recorded() {
                packer.number(step.value_iterated_to());
                packer.number(step.count_at_value());
            }
        }
        packer.finish()
    }

    /// Adds what another worker [packed](Self::pack).
    pub fn add(&mut self, packed: &[u8]) {
        let mut unpacker = Unpacker::new(packed);
        self.sent += unpacker.number();
        self.failed += unpacker.number();
        for histogram in [&mut self.publishing, &mut self.delivery] {
            for _ in 0..unpacker.number() {
                histogram.saturating_record_n(unpacker.number(), unpacker.number());
            }
        }
    }

    pub fn results(&self, load: &Load, start_time: u32, with_histograms: bool) -> String {
        let (confirmed, received) = (self.publishing.len(), self.delivery.len());
        let mut results = json!({
            "start_time": start_time,
            "run_time_sec": load.seconds,
            "channels": load.channels,
            "subscribers": load.channels * load.subscribers_per_channel,
            // Not the true length, but the one that C nchan reports.
            "message_length": load.padding + 5,
            "messages": {
                "sent": self.sent,
                "send_confirmed": confirmed,
                "send_unconfirmed": self.sent - confirmed,
                "send_failed": self.failed,
                "received": received,
                "unreceived": (self.sent * load.subscribers_per_channel).saturating_sub(received),
            },
            "message_publishing_latency": summary(&self.publishing),
            "message_delivery_latency": summary(&self.delivery),
        });
        if with_histograms {
            results["message_publishing_histogram"] = text(&self.publishing).into();
            results["message_delivery_histogram"] = text(&self.delivery).into();
        }
        format!("RESULTS\n{results:#}")
    }
}

fn summary(latency: &Histogram<u64>) -> Value {
    let time = |microseconds: f64| format!("{:.3}ms", microseconds / 1000.0);
    json!({
        "min": time(latency.min() as f64),
        "avg": time(latency.mean()),
        "99th_percentile": time(latency.value_at_quantile(0.99) as f64),
        "max": time(latency.max() as f64),
        "stddev": time(latency.stdev()),
        "samples": latency.len(),
    })
}

/// The form that C nchan's benchmark client reads: the histogram's fields, then its counters, with
/// a symbol and a length for each run of a small count.
fn text(histogram: &Histogram<u64>) -> String {
    let counts: Vec<_> = histogram
        .iter_all()
        .map(|step| step.count_at_value())
        .collect();
    let run = |run: &[u64]| match b"~!@#$%^&*".get(run[0] as usize) {
        Some(&symbol) if run.len() > 1 => format!("{}{} ", char::from(symbol), run.len()),
        _ => format!("{} ", run[0]).repeat(run.len()),
    };
    format!(
        "1 10000000 0 3 10 1024 2047 2048 {} {} {} 0 1.000000 {} {} [{}]",
        histogram.buckets(),
        histogram.min(),
        histogram.max(),
        counts.len(),
        histogram.len(),
        counts.chunk_by(PartialEq::eq).map(run).collect::<String>(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_add_up() {
        let mut own = Tally {
            sent: 3,
            failed: 1,
            ..Tally::default()
        };
        own.publishing.saturating_record(20);
        own.delivery.saturating_record_n(1500, 2);
        let mut all = Tally::default();
        all.add(&own.pack());
        all.add(&own.pack());
        let load = Load {
            subscribers_per_channel: 2,
            ..Load::default()
        };
        let results: Value = all.results(&load, 0, false)["RESULTS\n".len()..]
            .parse()
            .unwrap();
        assert_eq!(
            results["messages"],
            json!({ "sent": 6, "send_confirmed": 2, "send_unconfirmed": 4, "send_failed": 2, "received": 4, "unreceived": 8 })
        );
        assert_eq!(results["message_delivery_latency"]["avg"], "1.500ms");
    }

    #[test]
    fn runs_of_small_counts_are_abbreviated() {
        let mut histogram = Tally::default().delivery;
        for (value, count) in [(32, 1), (35, 2), (36, 2), (37, 9), (38, 9)] {
            histogram.saturating_record_n(value, count);
        }
        assert_eq!(
            text(&histogram),
            "1 10000000 0 3 10 1024 2047 2048 14 32 38 0 1.000000 15360 23 [~32 1 ~2 @2 9 9 ~15321 ]"
        );
    }
}
