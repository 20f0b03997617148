//! The PostgreSQL backend, on LISTEN and NOTIFY.
//!
//! Every worker publishes through its `outbox`. Messages reach the local store only by way of the
//! database, so all servers have them in one order. One worker runs the `listener`, whose `feed`
//! appends what it hears, with ids from the stream `clock`. By `ipc`, the other workers send it their
//! listen `requests`, and it sends them receipts. At a reload it makes a `handover`, and after a
//! break it gets the idempotency keys of `once` by a `transfer`. Where those may be wrong, it has `doubts`.
//!
//! `backend` ties these together, and is the place to start reading. Connections are made by `dial`
//! and `login`, and then used as a `session`.

mod backend;
mod batch;
mod channels;
mod clock;
mod commands;
mod conninfo;
mod context;
mod control;
mod dial;
mod doubts;
mod feed;
mod format;
mod handover;
mod ipc;
mod listener;
mod locks;
mod login;
mod name;
mod once;
mod outbox;
mod reassembly;
mod requests;
mod server;
mod session;
mod settings;
mod socket;
mod timing;
mod transfer;

pub use self::backend::Postgres;
pub use self::format::Format;
pub use self::ipc::{Deliver, Workers};
pub use self::name::Namespace;
pub use self::server::{Server, TlsOptions};
pub use self::settings::Settings;
