//! Pub/sub for the web, as an nginx module. `docs/architecture.md` is the map.
//!
//! This file connects the parts to nginx. Each of them imports only from those listed below it.

#![deny(unsafe_code)]

mod endpoint;

mod broker;

mod delivery;

mod config;

mod worker;

#[allow(unsafe_code, reason = "it wraps nginx for all the others")]
mod nginx;

use std::io;

use config::{Blocks, Location, Main, directives};
use nginx::conf::{Conf, Error};
use nginx::log::{Level, log};
use nginx::module::{Module, declare_module};
use worker::zone::{self, Shared};

struct Nchan;

// It has the C module's name, so that nginx refuses to load both.
declare_module!(ngx_nchan_module: Nchan, directives::ALL);

impl Module for Nchan {
    type Main = Main;
    type Location = Location;
    type Shared = Shared;

    fn begin_configuration(conf: &mut Conf<'_>) -> Result<(), Error> {
        worker::handover::look_for_old_binary();
        conf.add_variable_family::<endpoint::variables::Claims>()?;
        let mut variables = endpoint::variables::ALL.iter();
        variables.try_for_each(|variable| conf.add_variable(variable))
    }

    fn merge(conf: &mut Conf<'_>, outer: &Location) -> Result<(), Error> {
        directives::merge(conf, outer)?;
        if conf.location().endpoint.handler.is_some() {
            conf.set_handler::<endpoint::Router>();
        }
        Ok(())
    }

    fn finish_configuration(conf: &mut Conf<'_>) -> Result<(), Error> {
        directives::finish(conf);
        conf.widen_variable_buckets();
        if conf.main().has_open_endpoints {
            conf.add_phase_handler::<endpoint::credentials::Checkpoint>();
            conf.add_phase_handler::<endpoint::credentials::Strip>();
        }
        if conf.main().has_tokens {
            conf.redact_logs::<broker::token::Tokens>();
        }
        let main = conf.main();
        // Without a server block there is nothing to serve.
        let Some(temp_path) = (*main.temp_path).clone() else {
            return Ok(());
        };
        let layout = zone::Layout {
            size: main.zone_size(),
            temp_path,
            storage: (*main.storage).clone(),
            has_publish_rates: main.has_publish_rates,
            counters: main
                .backends
                .iter()
                .map(broker::backend::counters)
                .collect(),
        };
        zone::add(conf, layout)
    }

    fn begin_generation(old: Option<&Shared>, new: Option<&Shared>) {
        zone::begin_generation(old, new);
    }

    fn start_worker(shared: &'static Shared) -> io::Result<()> {
        // A panic aborts the worker, and the master starts another.
        std::panic::set_hook(Box::new(|panic| log(Level::Alert, format_args!("{panic}"))));
        nginx::process::keep_free_heap();
        let on_wake = || {
            broker::storage::on_wake();
            delivery::alert();
        };
        worker::start(shared, on_wake, broker::shutdown::begin)?;
        broker::storage::start()?;
        broker::repair::start();
        if config::main().has_tokens {
            let logs = config::main().error_logs.iter().copied();
            nginx::redaction::start::<broker::token::Tokens>(logs);
        }
        if config::main().io_uring.unwrap_or(true) {
            nginx::io_uring::open();
        }
        delivery::start(broker::backend::feed_ended);
        broker::backend::start();
        broker::kicks::start();
        broker::presence::start();
        endpoint::benchmark::start();
        endpoint::pusher::start();
        Ok(())
    }

    fn exit_worker(shared: &Shared) {
        broker::storage::stop();
        shared.spool.release();
    }
}
