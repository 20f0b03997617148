//! Reading `nchan_metrics`.

use std::collections::BTreeMap;
use std::ops::Index;

use crate::{Nginx, note, wait_until};

/// The location that [`Nginx::metrics`] asks.
pub const METRICS: &str = "location = /metrics { nchan_metrics; }";

/// Values by series, which is as in the text but without `nchan_` and quotes:
/// `subscribers{transport=websocket}`.
#[derive(Debug)]
pub struct Metrics(pub BTreeMap<String, f64>);

impl Index<&str> for Metrics {
    type Output = f64;

    #[track_caller]
    fn index(&self, series: &str) -> &f64 {
        let value = self.0.get(series);
        value.unwrap_or_else(|| panic!("there is no {series} in {self:#?}"))
    }
}

impl Metrics {
    /// The sum of a metric's series.
    pub fn sum(&self, name: &str) -> f64 {
        let series = self.0.iter();
        let series = series.filter(|(series, _)| series.split('{').next() == Some(name));
        series.map(|(_, value)| value).sum()
    }
}

impl Nginx {
    #[track_caller]
    pub fn metrics(&self) -> Metrics {
        let text = self.request("/metrics").expect(200).text();
        let sample = |line: &str| {
            let (series, value) = line.strip_prefix("nchan_")?.rsplit_once(' ')?;
            Some((series.replace('"', ""), value.parse().unwrap()))
        };
        Metrics(text.lines().filter_map(sample).collect())
    }

    /// A worker counts just after it writes, so a client can be ahead of the metrics.
    #[track_caller]
    pub fn wait_for_metrics(&self, expected: &[(&str, u64)]) {
        let mut last = Vec::new();
        wait_until(&format!("the metrics {expected:?}"), || {
            let metrics = self.metrics();
            let read = |&(series, _)| (series, metrics[series] as u64);
            let found: Vec<_> = expected.iter().map(read).collect();
            if found != last {
                note(format_args!("the metrics are {found:?}"));
            }
            last = found;
            last == expected
        });
    }
}
