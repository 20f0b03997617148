//! The command line, and the alternating rounds.

mod chart;
mod floor;
mod load;
mod ports;
mod postgres;
mod report;
mod round;
mod rows;
mod sample;
mod server;
mod socket;
mod token;
mod turns;
mod wire;

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::ports::Ports;
use crate::report::Outcome;
use crate::rows::{EXTRA, FEATURES, OPEN_FILES, PUSHER, Row, SITE, STANDARD};
use crate::server::{Contender, SERVE_FLOOR, Setup};
use crate::turns::take_turns;

/// Runs this module and C nchan in alternating rounds on loopback, checks every delivery, and prints the medians as Markdown.
#[derive(argh::FromArgs)]
#[argh(
    help_triggers("-h", "--help"),
    example = "{command_name} burst replay --rounds 5",
    example = "{command_name} burst --only ours --rounds 1 --attach 'perf record -g -p $PIDS'"
)]
struct Options {
    /// the rows to run; by default all but the extra ones and the features
    #[argh(positional)]
    rows: Vec<String>,
    /// list the rows
    #[argh(switch)]
    list: bool,
    /// run all rows of the public site
    #[argh(switch)]
    site: bool,
    /// run all rows of Pusher's protocol
    #[argh(switch)]
    pusher: bool,
    /// print the names of the servers that would run, and stop
    #[argh(switch)]
    servers: bool,
    /// run all extra rows
    #[argh(switch)]
    extra: bool,
    /// run all rows of tokens and commands
    #[argh(switch)]
    features: bool,
    /// rounds for each row and server (3)
    #[argh(option, default = "NonZero::new(3).unwrap()")]
    rounds: NonZero<u32>,
    /// a factor for the amount of work in a round (1)
    #[argh(option, default = "1.0")]
    scale: f64,
    /// run just this server: ours, metrics, c, floor, nginx, nats, bun or sockudo; may be repeated
    #[argh(option)]
    only: Vec<Contender>,
    /// our module (target/ngx_nchan_module.so)
    #[argh(option, default = "\"target/ngx_nchan_module.so\".into()")]
    module: PathBuf,
    /// the module to compare it with (Debian's libnginx-mod-nchan)
    #[argh(
        option,
        default = "\"/usr/lib/nginx/modules/ngx_nchan_module.so\".into()"
    )]
    reference: PathBuf,
    /// the nginx binary (nginx)
    #[argh(option, default = "\"nginx\".into()")]
    nginx: PathBuf,
    /// directives to add to the http block, for both modules
    #[argh(option, default = "String::new()")]
    http: String,
    /// also run our module with nchan_metrics configured, and compare the two
    #[argh(switch)]
    metrics: bool,
    /// a shell command to run during the measured part of each round and then interrupt; it gets
    /// the workers' $PIDS, $ROW and $SERVER
    #[argh(option)]
    attach: Option<String>,
    /// write a bar chart of the ratios to this SVG file
    #[argh(option)]
    chart: Option<PathBuf>,
}

impl Options {
    fn includes(&self, contender: Contender) -> bool {
        self.only.contains(&contender)
            || match contender {
                Contender::Metrics => self.metrics,
                _ => self.only.is_empty(),
            }
    }

    fn module_path(&self, contender: Contender, path: &Path) -> Result<PathBuf> {
        ensure!(
            path.is_file() || !self.includes(contender),
            "there is no module at {}",
            path.display()
        );
        Ok(path::absolute(path)?)
    }

    /// Servers run in a directory of their own, where only a bare name still means the same.
    fn nginx_path(&self) -> Result<PathBuf> {
        let bare_name = self.nginx.components().count() == 1;
        Ok(if bare_name {
            self.nginx.clone()
        } else {
            path::absolute(&self.nginx)?
        })
    }

    fn selected_rows(&self) -> Result<Vec<&'static Row>> {
        let mut rows: Vec<_> = self
            .rows
            .iter()
            .map(|name| find_row(name))
            .collect::<Result<_>>()?;
        if self.site {
            rows.extend(SITE);
        }
        if self.pusher {
            rows.extend(PUSHER);
        }
        if self.extra {
            rows.extend(EXTRA);
        }
        if self.features {
            rows.extend(FEATURES);
        }
        Ok(if rows.is_empty() {
            STANDARD.iter().chain(SITE).chain(PUSHER).collect()
        } else {
            rows
        })
    }
}

fn find_row(name: &str) -> Result<&'static Row> {
    rows::find(name).with_context(|| format!("there is no row \"{name}\"; --list names them"))
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("nchan-bench: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<()> {
    if let [_, mode, row, per_send, publish, subscribe] = &std::env::args().collect::<Vec<_>>()[..]
        && mode == SERVE_FLOOR
    {
        let ports = Ports {
            publish: publish.parse()?,
            subscribe: subscribe.parse()?,
        };
        return floor::serve(find_row(row)?, per_send.parse()?, ports);
    }

    let options: Options = argh::from_env();
    if options.list {
        for (heading, rows) in [
            ("Standard", STANDARD),
            ("Site", SITE),
            ("Pusher", PUSHER),
            ("Extra", EXTRA),
            ("Features", FEATURES),
        ] {
            println!("{heading} rows:");
            rows.iter()
                .for_each(|row| println!("  {:25}{}", row.name, row.title));
        }
        return Ok(());
    }
    ensure!(
        options.scale > 0.0 && options.scale <= 100.0,
        "--scale must be above 0, and at most 100"
    );
    let rows = options.selected_rows()?;
    if options.servers {
        let runs = |&it: &Contender| options.includes(it) && rows.iter().any(|row| it.runs(row));
        Contender::ALL
            .into_iter()
            .filter(runs)
            .for_each(|it| println!("{}", it.name()));
        return Ok(());
    }

    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES, hard_limit).with_context(|| {
        format!("{OPEN_FILES} open files are needed; the limit is {hard_limit}")
    })?;
    let setup = Setup {
        nginx: options.nginx_path()?,
        ours: options.module_path(Contender::Ours, &options.module)?,
        c: options.module_path(Contender::C, &options.reference)?,
        http: options.http.clone(),
        cores: server::split_cores()?,
    };

    let run = |row: &Row| run_row(&options, &setup, row.scaled(options.scale));
    let outcomes: Vec<_> = rows.into_iter().map(run).collect();
    print!("{}", report::markdown(&outcomes));
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::svg(&outcomes))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let failures = outcomes
        .iter()
        .flat_map(|o| o.rounds.values())
        .filter(|r| r.is_err())
        .count();
    ensure!(
        failures == 0,
        "{failures} of the runs failed; the reasons are above the tables"
    );
    Ok(())
}

fn run_row(options: &Options, setup: &Setup, row: Row) -> Outcome {
    let mut contenders = Contender::ALL.to_vec();
    contenders.retain(|&contender| contender.runs(&row) && options.includes(contender));
    let mut rounds = BTreeMap::<_, Result<Vec<_>>>::new();
    for round in 1..=options.rounds.get() {
        let samples = take_turns(contenders.clone(), |contender, turn| {
            round::run(setup, contender, &row, options.attach.as_deref(), turn)
        });
        for (&contender, sample) in contenders.iter().zip(samples) {
            let earlier = rounds.remove(&contender).unwrap_or(Ok(Vec::new()));
            let heading = format!(
                "{} {round}/{} {}",
                row.name,
                options.rounds,
                contender.name()
            );
            match &sample {
                Ok(sample) => {
                    let (metric, _) = row.targets[0];
                    let figure = report::number(metric.of(sample));
                    eprintln!("{heading}: {figure} {}", metric.unit(&row));
                }
                Err(error) => eprintln!("{heading} failed: {}", format!("{error:#}").trim_end()),
            }
            let all = earlier.and_then(|mut samples| {
                samples.push(sample?);
                Ok(samples)
            });
            rounds.insert(contender, all);
        }
        contenders.retain(|contender| rounds[contender].is_ok());
        // Neither module always goes first.
        contenders.reverse();
    }
    Outcome { row, rounds }
}
