//! A worker's side of listening: it asks for channels, and waits until they are listened to.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

use super::mail::{LISTENER, ToListener, Want};
use super::{PATIENCE, Shared, handover};
use crate::{Channel, Error};

/// How long a subscriber waits for a database that is known to be down.
const PATIENCE_WHILE_DOWN: Duration = Duration::from_secs(1);

pub struct Wants {
    shared: Rc<Shared>,
    /// By name.
    waiting: RefCell<HashMap<String, Rc<Wait>>>,
    /// What the listener need not hear again before its next look for idle channels.
    told: RefCell<HashSet<Want>>,
    told_since: Cell<Duration>,
    /// Channels with subscribers here, as group and id, whose lease has ended.
    orphans: RefCell<Vec<[Vec<u8>; 2]>>,
}

/// For one channel to be listened to.
pub struct Wait {
    want: Want,
    since: Duration,
    pub outcome: Cell<Option<Result<(), Error>>>,
    ended: Notify,
}

impl Wait {
    pub async fn end(&self) -> Result<(), Error> {
        loop {
            match self.outcome.get() {
                Some(outcome) => return outcome,
                None => self.ended.notified().await,
            }
        }
    }

    fn settle(&self, outcome: Result<(), Error>) {
        self.outcome.set(Some(outcome));
        self.ended.notify_waiters();
    }
}

impl Wants {
    pub fn new(shared: Rc<Shared>) -> Self {
        Self {
            shared,
            waiting: RefCell::default(),
            told: RefCell::default(),
            told_since: Cell::default(),
            orphans: RefCell::default(),
        }
    }

    /// Notes a use of a channel. `None` if it is listened to already.
    pub fn ask(&self, want: Want) -> Option<Rc<Wait>> {
        let shared = &self.shared;
        if !self.told.borrow().contains(&want) {
            shared
                .mail
                .write(LISTENER, &ToListener::Want(want.clone(), None));
            self.told.borrow_mut().insert(want.clone());
        }
        if self.is_ready(&want) {
            return None;
        }
        let mut waiting = self.waiting.borrow_mut();
        let wait = waiting
            .entry(shared.name(want.channel()))
            .or_insert_with(|| {
                self.request(&want);
                let (since, outcome, ended) = (shared.host.now(), Cell::new(None), Notify::new());
                Rc::new(Wait {
                    want,
                    since,
                    outcome,
                    ended,
                })
            });
        Some(wait.clone())
    }

    fn is_ready(&self, want: &Want) -> bool {
        self.shared.local.state(want.channel()).position.is_some()
    }

    fn request(&self, want: &Want) {
        let request = ToListener::Want(want.clone(), Some(self.shared.address));
        self.shared.mail.write(LISTENER, &request);
    }

    pub fn answer(&self, name: &str, outcome: Result<(), Error>) {
        if let Some(wait) = self.waiting.borrow_mut().remove(name) {
            wait.settle(outcome);
        }
    }

    pub fn orphan(&self, Channel { group, id }: Channel) {
        self.orphans.borrow_mut().push([group.into(), id.into()]);
    }

    /// Asks again, since requests are lost while there is no listener or it is being relieved.
    pub fn tick(&self, is_down: bool) {
        let now = self.shared.host.now();
        let patience = if is_down {
            PATIENCE_WHILE_DOWN
        } else {
            PATIENCE
        };
        self.waiting.borrow_mut().retain(|_, wait| {
            if self.is_ready(&wait.want) {
                wait.settle(Ok(()));
            } else if now - wait.since >= patience {
                wait.settle(Err(Error::Unavailable));
            } else {
                self.request(&wait.want);
            }
            wait.outcome.get().is_none()
        });
        if now - self.told_since.get() >= self.shared.settings.idle_check() {
            self.told.take();
            self.told_since.set(now);
        }
        self.close_orphans();
    }

    /// A lease that ends in a hand-over is taken up again. Any other end is a gap.
    fn close_orphans(&self) {
        let shared = &self.shared;
        if self.orphans.borrow().is_empty() || handover::is_under_way(shared) {
            return;
        }
        for [group, id] in &self.orphans.take() {
            let channel = Channel { group, id };
            // The lease keeps a new listener from feeding the channel meanwhile.
            if shared.local.state(channel).info.subscribers > 0
                && let lease @ (Ok(Some(_)) | Err(_)) = shared.local.lease(channel)
            {
                shared.start_afresh(channel);
                drop(lease);
            }
        }
    }
}
