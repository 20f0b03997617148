//! In backup mode, lets a server that starts empty know whether copies have been lost.
//!
//! A copy that never reached Redis leaves no trace in its channel. So each worker is on a list in
//! Redis while it runs, and leaves it only after its last copy. One that has vanished, or has lost
//! a copy, makes the messages up to that second suspect.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::MessageId;
use redis::Value;
use tokio::sync::Notify;

use super::call::Call;
use super::key::slot_of;
use super::pool::Pool;
use super::script::Script;
use super::session::Session;
use super::stats::Kind;
use super::unlisted::Unlisted;
use crate::interface::Error;
use crate::local::Local;

/// A third of the time after which `register.lua` takes a worker for dead.
const RENEWAL: Duration = Duration::from_secs(5);
const SUCCESSOR_POLL: Duration = Duration::from_millis(20);

pub struct Registry {
    pool: Rc<Pool>,
    /// Losses are compared with ids, so their seconds are by its clock.
    local: Rc<dyn Local>,
    key: Vec<u8>,
    unlisted: Unlisted,
    /// The last second in which this worker lost a copy.
    own_loss: Cell<u32>,
    /// The last second in which any worker did; `None` until Redis has been asked.
    any_loss: Cell<Option<u32>>,
    /// The masters that `any_loss` takes into account.
    reported_masters: RefCell<BTreeSet<String>>,
    has_tried: Cell<bool>,
    has_left: Cell<bool>,
    updated: Notify,
}

impl Registry {
    pub fn start(pool: Rc<Pool>, local: Rc<dyn Local>) -> Rc<Self> {
        let registry = Rc::new(Self {
            key: [&pool.context.settings.namespace[..], b"nchan:backup"].concat(),
            unlisted: Unlisted::enter(local.clone(), &pool.context.worker_id),
            pool,
            local,
            own_loss: Cell::new(0),
            any_loss: Cell::new(None),
            reported_masters: RefCell::default(),
            has_tried: Cell::new(false),
            has_left: Cell::new(false),
            updated: Notify::new(),
        });
        registry
            .pool
            .context
            .host
            .spawn(Box::pin(registry.clone().run()));
        registry
    }

    pub fn note_lost_copy(&self) {
        self.own_loss.set(self.local.second());
    }

    /// Whether this worker is on the list, or has found Redis unavailable. If it took a message
    /// before that and died, its predecessors would have left the list, and nobody would know.
    pub fn has_tried(&self) -> bool {
        self.has_tried.get()
    }

    pub async fn first_try(&self) {
        if !self.has_tried() {
            self.updated.notified().await;
        }
    }

    /// Waits until this worker is on the list.
    pub async fn joined(&self) -> Result<(), Error> {
        if self.any_loss.get().is_none() {
            self.updated.notified().await;
        }
        self.any_loss.get().map(drop).ok_or(Error::Unavailable)
    }

    /// The highest id after which a copy may be missing from what `master` has just answered. It
    /// cannot be known earlier, since a command may wait through a failover.
    pub fn last_suspect_id(&self, master: &Session) -> MessageId {
        let reported = self.reported_masters.borrow();
        let is_current = reported.contains(master.identity().short_name())
            && reported.is_superset(&self.masters())
            && !master.hides_changes();
        let time = match self.any_loss.get().filter(|_| is_current) {
            Some(time) => time.max(self.own_loss.get()),
            None => self.local.second(),
        };
        MessageId {
            time,
            tag: u32::MAX,
        }
    }

    /// To be called when no copy is left to send. It waits for the workers that have yet to join, and
    /// if the caller gives up, this one stays on the list as if it had died.
    pub async fn leave(&self) {
        while !self.unlisted.is_empty() {
            self.pool.context.host.sleep(SUCCESSOR_POLL).await;
        }
        self.has_left.set(true);
        self.update("leave").await.ok();
    }

    /// The names of the masters that can be reached.
    fn masters(&self) -> BTreeSet<String> {
        let routes = self.pool.routes();
        routes
            .masters()
            .map(|it| it.identity().short_name().into())
            .collect()
    }

    async fn run(self: Rc<Self>) {
        let (pool, host) = (&self.pool, &self.pool.context.host);
        // Until then, a master that is not yet connected would seem to be gone.
        while let Some(left) = pool
            .starting_until()
            .and_then(|until| until.checked_sub(host.now()))
            && !left.is_zero()
        {
            host.timeout(left, pool.changed.notified()).await;
        }
        while !self.has_left.get() {
            let step = if self.any_loss.get().is_some() {
                "renew"
            } else {
                "join"
            };
            let masters = self.masters();
            if let Ok(Value::Int(second)) = self.update(step).await {
                self.any_loss.set(Some(second as u32));
                self.unlisted.leave();
                if self.unlisted.forget_dead() {
                    self.note_lost_copy();
                }
                self.reported_masters.borrow_mut().extend(masters.clone());
            }
            self.has_tried.set(true);
            self.updated.notify_waiters();
            if masters == self.masters() {
                host.timeout(RENEWAL, pool.changed.notified()).await;
            }
        }
    }

    async fn update(&self, step: &str) -> Result<Value, Error> {
        let (pool, context) = (&self.pool, &self.pool.context);
        let call = Call::new(Kind::Keepalive, slot_of(&self.key), context.host.now());
        let build = |_: &Rc<Session>| {
            let mut command = pool.script_declaring(Script::Register, &self.key);
            command.arg(&self.key).arg(&context.worker_id).arg(step);
            command
                .arg(self.local.second())
                .arg(self.own_loss.get())
                .arg(Vec::from_iter(self.masters()).join(" "));
            command
        };
        pool.run(call, build).await
    }
}
