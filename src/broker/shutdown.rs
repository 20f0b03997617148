//! A worker's graceful exit, at a reload or a stop.
//!
//! nginx exits once no timer is running, whatever connections are open. So this sleeps, in short
//! steps, for as long as there is anyone to serve.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;

use super::{backend, kicks, presence};
use crate::config;
use crate::delivery::{
    Notice, Subscriber, clients, has_clients, has_lasting_clients, lasting_clients, refresh,
};
use crate::nginx::event::sleep;
use crate::nginx::executor::{Slice, start};
use crate::nginx::exit::{self, Unfinished};
use crate::nginx::process::shutdown_timeout;
use crate::nginx::{Local, uptime};
use crate::worker::{caught_up, shared, worker};

const STEP: Duration = Duration::from_millis(10);
/// The step of a worker that only keeps clients that outlast reloads, which may go on for days.
const LONG_STEP: Duration = Duration::from_millis(200);
/// How long a dismissed client has to take the rest of its output. One that stalls is closed sooner.
const GRACE: Duration = Duration::from_secs(10);
/// How often to dismiss the clients whose requests were still on their way at the last dismissal.
const LATECOMERS: Duration = Duration::from_millis(100);

static IS_EXITING: Local<Cell<bool>> = Local::new(Cell::new(false));
static IS_RUNNING: Local<Cell<bool>> = Local::new(Cell::new(false));

pub fn begin() {
    if !IS_EXITING.replace(true) {
        exit::begin();
        if shared().has_successors() {
            kicks::stop_relays();
        }
        presence::retire();
        run(*config::main().drain, lasting_drain());
    }
}

/// Call it for each request: one that was still arriving may come after all others are done.
#[inline]
pub fn wait_for_request() {
    if IS_EXITING.get() {
        run(Duration::ZERO, lasting_drain().and(Some(Duration::ZERO)));
    }
}

/// The time over which the clients that outlast reloads are dismissed, if they are at all.
fn lasting_drain() -> Option<Duration> {
    // At the timeout nginx drops them without a word, so they have to be gone a little earlier.
    let timeout = shutdown_timeout().map(|it| it - (it / 4).min(Duration::from_secs(1)));
    let drain = Some(*config::main().drain).filter(|it| !it.is_zero());
    drain.into_iter().chain(timeout).min()
}

fn run(drain: Duration, lasting_drain: Option<Duration>) {
    if !IS_RUNNING.replace(true) {
        start(async move {
            let keep_awake = async {
                loop {
                    sleep(GRACE).await;
                }
            };
            let work = future::or(wind_down(drain, lasting_drain), exit::overdue());
            future::or(keep_awake, work).await;
            IS_RUNNING.set(false);
        });
    }
}

async fn wind_down(drain: Duration, lasting_drain: Option<Duration>) {
    let others = spread_dismissals(lasting_clients(false), drain);
    match lasting_drain {
        Some(time) => _ = future::zip(others, spread_dismissals(lasting_clients(true), time)).await,
        None => {
            others.await;
            keep_lasting_clients().await;
        }
    }
    loop {
        let dismissed = dismiss_all().await;
        let (deadline, mut dismissed_at) = (uptime() + GRACE, uptime());
        while has_clients() && uptime() < deadline {
            sleep(STEP).await;
            if uptime() >= dismissed_at + LATECOMERS {
                dismiss_all().await;
                dismissed_at = uptime();
            }
        }
        let mut slice = Slice::start();
        for client in dismissed {
            client.notify(Notice::Abort);
            slice.pace().await;
        }
        if !is_busy() {
            presence::finish().await;
            for backend in backend::all() {
                backend.shut_down().await;
            }
            if !is_busy() {
                return;
            }
        }
        sleep(STEP).await;
    }
}

/// Returns the clients. Those that are dismissed already do not mind.
async fn dismiss_all() -> Vec<Rc<dyn Subscriber>> {
    let (clients, mut slice) = (clients(), Slice::start());
    caught_up();
    refresh();
    for client in &clients {
        client.clone().notify(Notice::Dismiss);
        slice.pace().await;
    }
    clients
}

fn is_busy() -> bool {
    has_clients() || Unfinished::any()
}

/// Serves them until they have all left, or until the store may no longer get all messages.
async fn keep_lasting_clients() {
    while has_lasting_clients() && !worker().store().is_retired() {
        sleep(LONG_STEP).await;
        // Their requests were still on their way when the others were dismissed.
        for client in lasting_clients(false) {
            client.notify(Notice::Dismiss);
        }
    }
}

/// Dismisses the clients evenly over `drain`, so that they do not all come back at once.
async fn spread_dismissals(clients: Vec<Rc<dyn Subscriber>>, drain: Duration) {
    let began = uptime();
    let count = clients.len() as f64;
    for (index, client) in clients.into_iter().enumerate() {
        let due = began + drain.mul_f64((index + 1) as f64 / count);
        // A store that has been replaced may not get all messages, so its clients are dismissed at
        // once.
        while uptime() < due && has_clients() && !worker().store().is_retired() {
            sleep(STEP).await;
        }
        client.notify(Notice::Dismiss);
    }
}
