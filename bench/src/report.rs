//! The medians over all rounds, as Markdown tables.

use std::collections::BTreeMap;
use std::iter::zip;

use crate::rows::{Floor, Metric, Row, Target};
use crate::sample::Sample;
use crate::server::Contender;

/// A figure that misses its target still counts when it is this close to the floor.
const NEAR_FLOOR: f64 = 1.1;

/// A geometric mean of headline ratios.
struct Mean {
    title: &'static str,
    other: Contender,
    /// Whether it is over the site's rows, or over the others.
    site: bool,
    target: Option<f64>,
}

const MEANS: [Mean; 5] = [
    Mean {
        title: "C nchan, in a bare configuration",
        other: Contender::C,
        site: false,
        target: Some(4.5),
    },
    Mean {
        title: "C nchan, on a public site",
        other: Contender::C,
        site: true,
        target: None,
    },
    Mean {
        title: "Bun",
        other: Contender::Bun,
        site: false,
        target: Some(2.0),
    },
    Mean {
        title: "NATS",
        other: Contender::Nats,
        site: false,
        target: None,
    },
    Mean {
        title: "Sockudo",
        other: Contender::Sockudo,
        site: false,
        target: Some(5.0),
    },
];

impl Mean {
    fn cells(&self, outcomes: &[Outcome]) -> Option<Vec<String>> {
        let ratios: Vec<_> = headlines(outcomes, self.other)
            .filter(|(line, _)| line.outcome.row.site == self.site)
            .collect();
        let (weakest, least) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1))?;
        let logs: f64 = ratios.iter().map(|(_, ratio)| ratio.ln()).sum();
        (ratios.len() > 1).then(|| {
            vec![
                self.title.to_owned(),
                ratios.len().to_string(),
                format!("**{:.2}×**", (logs / ratios.len() as f64).exp()),
                self.target
                    .map(|target| format!("{target}×"))
                    .unwrap_or_default(),
                format!("`{}`, {least:.2}×", weakest.outcome.row.name),
            ]
        })
    }
}

/// All rounds of one row.
pub struct Outcome {
    pub row: Row,
    /// A server that fails any round has its error here, and no figures.
    pub rounds: BTreeMap<Contender, anyhow::Result<Vec<Sample>>>,
}

impl Outcome {
    fn median(&self, contender: Contender, figure: impl Fn(&Sample) -> f64) -> Option<f64> {
        Some(median(self.samples(contender)?.iter().map(figure)))
    }

    fn samples(&self, contender: Contender) -> Option<&[Sample]> {
        self.rounds.get(&contender)?.as_deref().ok()
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// One figure of one row, with its target.
pub struct Line<'a> {
    outcome: &'a Outcome,
    metric: Metric,
    pub target: Target,
}

pub fn lines(outcomes: &[Outcome]) -> impl Iterator<Item = Line<'_>> {
    outcomes.iter().flat_map(|outcome| {
        outcome
            .row
            .targets
            .iter()
            .map(move |&(metric, target)| Line {
                outcome,
                metric,
                target,
            })
    })
}

impl Metric {
    pub fn of(self, sample: &Sample) -> f64 {
        match self {
            Self::Cpu => sample.cpu,
            Self::ByteCpu => sample.byte_cpu,
            Self::RedisCpu => sample.redis_cpu,
            Self::Memory => sample.memory,
            Self::P99 => sample.p99,
            Self::Throughput => sample.throughput,
        }
    }

    pub fn unit(self, row: &Row) -> String {
        match self {
            Self::Cpu => format!("µs per {}", row.unit()),
            Self::ByteCpu => "ns per byte".to_owned(),
            Self::RedisCpu => format!("Redis's µs per {}", row.unit()),
            Self::Memory => format!("bytes per {}", row.unit()),
            Self::P99 => "ms at p99".to_owned(),
            Self::Throughput => "messages per second".to_owned(),
        }
    }
}

impl Line<'_> {
    pub fn label(&self) -> String {
        let row = &self.outcome.row;
        match self.metric {
            _ if row.site => format!("{} (site)", row.title),
            Metric::Cpu if row.redis => format!("{} (nginx)", row.title),
            Metric::RedisCpu => format!("{} (Redis)", row.title),
            Metric::P99 => format!("{} (p99)", row.title),
            _ => row.title.to_owned(),
        }
    }

    fn figure(&self, contender: Contender) -> Option<f64> {
        // The floor has no Redis.
        if contender == Contender::Floor && self.metric == Metric::RedisCpu {
            return None;
        }
        self.outcome
            .median(contender, |sample| self.metric.of(sample))
    }

    /// The other's figure ÷ ours. Each round gives one, since the machine's speed differs between them.
    fn ratio(&self, other: Contender) -> Option<f64> {
        self.figure(other)?;
        let pairs = zip(
            self.outcome.samples(other)?,
            self.outcome.samples(Contender::Ours)?,
        );
        Some(median(pairs.map(|(other, ours)| {
            self.metric.of(other) / self.metric.of(ours)
        })))
    }

    /// Whether a headline figure is worse than that of any other server.
    fn is_behind(&self) -> bool {
        let mut others = Contender::OTHERS.into_iter().chain([Contender::C]);
        matches!(self.target, Target::Headline(_))
            && others.any(|other| self.ratio(other).is_some_and(|ratio| ratio < 1.0))
    }

    fn verdict(&self) -> Option<&'static str> {
        let ours = self.figure(Contender::Ours)?;
        let met = match self.target {
            Target::Headline(ratio) if self.outcome.row.is_pusher() => {
                self.ratio(Contender::Sockudo)? >= ratio
            }
            Target::Headline(ratio) | Target::Ratio(ratio) => self.ratio(Contender::C)? >= ratio,
            Target::AtMost(limit) => ours <= limit,
            Target::ShareOfFloor(share) => share * self.ratio(Contender::Floor)? <= 1.0,
            Target::AboveFloor(most) => ours <= most + self.figure(Contender::Floor)?,
            Target::TimesFloor(factor) => factor * self.ratio(Contender::Floor)? >= 1.0,
        };
        Some(match self.ratio(Contender::Floor) {
            _ if self.is_behind() => "**behind**",
            _ if met => "yes",
            // The target says itself how near to the floor is near enough.
            _ if matches!(self.target, Target::TimesFloor(_)) => "**no**",
            Some(floor) if self.metric != Metric::Throughput && floor * NEAR_FLOOR >= 1.0 => {
                "at the floor"
            }
            _ => "**no**",
        })
    }

    fn cell(&self, contender: Contender) -> String {
        if let Some(Err(_)) = self.outcome.rounds.get(&contender) {
            return "failed".to_owned();
        }
        let Some(figure) = self.figure(contender).map(number) else {
            return String::new();
        };
        let is_beside = !matches!(contender, Contender::Ours | Contender::C);
        let figure = match self.ratio(contender).filter(|_| is_beside) {
            Some(ratio) => format!("{figure}, {ratio:.2}×"),
            None => figure,
        };
        match (contender, self.outcome.row.floor, self.metric) {
            (Contender::Floor, Some(Floor::Bare { per_send }), _) => {
                format!("{figure} ({per_send} per send)")
            }
            (Contender::Floor, Some(Floor::Postgres), Metric::P99) => format!("{figure} (LISTEN)"),
            (Contender::Floor, Some(Floor::Postgres), _) => format!("{figure} (pgbench)"),
            (Contender::Floor, Some(Floor::Plain), _) => format!("{figure} (no envelopes)"),
            (Contender::Floor, Some(Floor::Unbatched), _) => format!("{figure} (one by one)"),
            (Contender::Floor, Some(Floor::Featureless), _) => format!("{figure} (without)"),
            (Contender::Floor, Some(Floor::Direct), _) => format!("{figure} (no wildcard)"),
            (Contender::Floor, Some(Floor::Unstored), _) => format!("{figure} (no storage)"),
            (Contender::Floor, _, Metric::Memory) => format!("{figure} (keep-alive)"),
            (Contender::Floor, ..) => format!("{figure} (`return 202`)"),
            _ => figure,
        }
    }

    fn metrics_cells(&self) -> Option<Vec<String>> {
        let (off, on) = (
            self.figure(Contender::Ours)?,
            self.figure(Contender::Metrics)?,
        );
        let row = &self.outcome.row;
        Some(vec![
            format!("`{}`", row.name),
            self.metric.unit(row),
            number(off),
            number(on),
            format!("**{:.2}×**", self.ratio(Contender::Metrics)?),
        ])
    }

    fn cells(&self) -> Vec<String> {
        let row = &self.outcome.row;
        vec![
            format!("`{}`", row.name),
            self.label(),
            self.metric.unit(row),
            self.cell(Contender::Ours),
            self.cell(Contender::C),
            self.ratio(Contender::C)
                .map(|ratio| format!("**{ratio:.2}×**"))
                .unwrap_or_default(),
            match self.target {
                Target::Headline(ratio) | Target::Ratio(ratio) => format!("{ratio}×"),
                Target::AtMost(limit) => format!("≤ {limit}"),
                Target::ShareOfFloor(share) => format!("≥ {share} × floor"),
                Target::AboveFloor(most) => format!("≤ floor + {most}"),
                Target::TimesFloor(factor) => format!("≤ {factor} × floor"),
            },
            self.verdict().unwrap_or_default().to_owned(),
            self.cell(Contender::Floor),
            self.cell(Contender::Nginx),
            self.cell(Contender::Bun),
            self.cell(Contender::Nats),
            self.cell(Contender::Sockudo),
        ]
    }
}

/// The headline figures that were measured for `other` too, with its figure ÷ ours.
pub fn headlines(outcomes: &[Outcome], other: Contender) -> impl Iterator<Item = (Line<'_>, f64)> {
    lines(outcomes)
        .filter(|line| matches!(line.target, Target::Headline(_)))
        .filter_map(move |line| line.ratio(other).map(|ratio| (line, ratio)))
}

pub fn markdown(outcomes: &[Outcome]) -> String {
    let mut sections = Vec::new();
    sections.extend(speed_table(outcomes));
    sections.extend(table(
        "Row|Workload|Unit|Ours|C nchan|C ÷ ours|Target|Met|Floor|nginx alone|Bun|NATS|Sockudo",
        lines(outcomes).map(|line| line.cells()).collect(),
    ));
    sections.extend(table(
        "Row|Unit|Metrics off|Metrics on|On ÷ off",
        lines(outcomes)
            .filter_map(|line| line.metrics_cells())
            .collect(),
    ));
    sections.extend(table(
        "Against|Ratios|Geometric mean|Target|Weakest",
        MEANS
            .iter()
            .filter_map(|mean| mean.cells(outcomes))
            .collect(),
    ));
    sections.join("\n")
}

fn speed_table(outcomes: &[Outcome]) -> Option<String> {
    const FIGURES: [fn(&Sample) -> f64; 5] = [
        |s| s.throughput,
        |s| s.p50,
        |s| s.p99,
        |s| s.per_read,
        |s| s.generator,
    ];
    let mut rows = Vec::new();
    for outcome in outcomes
        .iter()
        .filter(|outcome| outcome.row.targets[0].0 != Metric::Memory)
    {
        for contender in Contender::ALL {
            let figures = FIGURES
                .iter()
                .map(|figure| outcome.median(contender, figure).map(number));
            if let Some(figures) = figures.collect() {
                let names = vec![
                    format!("`{}`", outcome.row.name),
                    contender.name().to_owned(),
                ];
                rows.push([names, figures].concat());
            }
        }
    }
    table(
        "Row|Server|Units per second|p50, ms|p99, ms|Units per read|Generator busy, %",
        rows,
    )
}

/// Pads the columns, so that the table reads in a terminal too.
fn table(heading: &str, mut rows: Vec<Vec<String>>) -> Option<String> {
    if rows.is_empty() {
        return None;
    }
    rows.insert(0, heading.split('|').map(str::to_owned).collect());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<_> = (0..rows[0].len()).filter_map(width).collect();
    rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("| {cell:width$} "));
        cells.collect::<String>() + "|\n"
    };
    Some(rows.iter().map(line).collect())
}

/// Three significant digits, or the whole number if it has more.
pub fn number(value: f64) -> String {
    if value.is_nan() {
        return String::new();
    }
    let decimals = (2.0 - value.abs().log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}
