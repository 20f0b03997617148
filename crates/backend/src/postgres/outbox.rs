//! A worker's publishing connection.
//!
//! One is enough: PostgreSQL commits notifying transactions one at a time anyway, and all that
//! gathers during a round trip shares the next. It also keeps a worker's messages in order.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::batch::{Outgoing, pack};
use super::context::{Context, Trouble};
use super::control::{ControlMessage, Header};
use super::dial::{Connection, Dialler, Purpose};
use super::format::{NOT_TEXT, TOO_LARGE};
use super::ipc::ListenRequest;
use super::once;
use super::requests::Wait;
use super::session::Session;
use super::socket::Failure;
use super::timing::TIMEOUT;
use crate::backoff::or_never;
use crate::host::Level;
use crate::interface::Error;

/// With this many bytes queued, publishers are refused.
const QUEUE_BYTES: usize = 64 << 20;
/// A round is what is sent before waiting for the answers. It takes no more jobs at this size.
const ROUND_BYTES: usize = 512 << 10;
/// What a job costs apart from its payloads.
const OVERHEAD: usize = 512;

type Outcome = Result<(), Error>;

/// What has to happen before a publish is sent.
#[derive(Default)]
pub struct Pending {
    /// The message would miss the local buffer if it went before its channel is listened to.
    pub wait: Option<Rc<Wait>>,
    /// Its channel and its header, if [`once::check`] is due after that.
    pub unchecked: Option<Box<(ListenRequest, Header)>>,
}

struct Job {
    outgoing: Outgoing,
    pending: Pending,
    done: Cell<Option<oneshot::Sender<Outcome>>>,
}

impl Job {
    fn cost(&self) -> usize {
        OVERHEAD + self.outgoing.bytes()
    }

    fn listening(&self) -> Option<Outcome> {
        self.pending
            .wait
            .as_ref()
            .map_or(Some(Ok(())), |wait| wait.outcome.get())
    }

    fn check(&mut self, context: &Context) -> Outcome {
        if let Some((request, mut header)) = self.pending.unchecked.take().map(|it| *it) {
            let position = context.local.state(request.channel()).position;
            once::check(context, &mut header, position.unwrap_or_default())?;
            self.outgoing.control = ControlMessage::Header(header).encode();
        }
        Ok(())
    }

    fn settle(&self, outcome: Outcome) {
        self.done.take().map(|done| done.send(outcome));
    }
}

pub struct Outbox {
    context: Rc<Context>,
    queue: RefCell<VecDeque<Job>>,
    queued_bytes: Cell<usize>,
    submitted: Notify,
    is_sending: Cell<bool>,
    /// See [`Self::distrust`].
    distrusted: Cell<Option<Duration>>,
    /// The last attempt to connect failed.
    pub is_down: Cell<bool>,
}

impl Outbox {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            context,
            queue: RefCell::default(),
            queued_bytes: Cell::new(0),
            submitted: Notify::new(),
            is_sending: Cell::new(false),
            distrusted: Cell::new(None),
            is_down: Cell::new(false),
        }
    }

    /// Queues the request at once. Resolves when it has committed.
    pub fn submit(
        &self,
        outgoing: Outgoing,
        pending: Pending,
    ) -> impl Future<Output = Outcome> + use<> {
        let (done, outcome) = oneshot::channel();
        if !self.is_down.get() && self.queued_bytes.get() < QUEUE_BYTES {
            let job = Job {
                outgoing,
                pending,
                done: Cell::new(Some(done)),
            };
            self.queued_bytes.update(|bytes| bytes + job.cost());
            self.queue.borrow_mut().push_back(job);
            self.submitted.notify_one();
        }
        async { outcome.await.unwrap_or(Err(Error::Unavailable)) }
    }

    pub fn is_empty(&self) -> bool {
        self.queue.borrow().is_empty() && !self.is_sending.get()
    }

    /// The listener has not heard what was committed at that moment. The two may be on different
    /// servers, so the connection is made anew unless that has happened since.
    pub fn distrust(&self, committed: Duration) {
        self.distrusted.update(|before| before.max(Some(committed)));
        self.submitted.notify_one();
    }

    pub async fn run(&self) {
        let mut dialler = Dialler::new(&self.context, Purpose::Publisher);
        loop {
            let connection = dialler.connect().await;
            self.is_down.set(connection.is_none());
            let Some(Connection {
                session,
                mut driver,
                address,
            }) = connection
            else {
                self.fail_all();
                continue;
            };
            // What was under way is not sent again: it may have committed.
            let Err(failure) = driver.during(self.serve(&session)).await;
            self.is_sending.set(false);
            if let Failure::Silence = failure {
                self.is_down.set(true);
                self.fail_all();
            }
            self.context.log(
                Level::Error,
                format_args!("the publisher has lost {address}: {failure}"),
            );
        }
    }

    fn fail_all(&self) {
        self.queue.take();
        self.queued_bytes.set(0);
    }

    async fn serve(&self, session: &Session) -> Result<Infallible, Failure> {
        let connected = self.context.host.now();
        while self.distrusted.get() < Some(connected) {
            let first = self
                .queue
                .borrow()
                .front()
                .map(|job| job.pending.wait.clone());
            match first {
                Some(Some(wait)) => drop(wait.end().await),
                Some(None) => {}
                None => {
                    let idle = or_never(self.context.settings.ping_interval);
                    let submitted = self.submitted.notified();
                    if self.context.host.timeout(idle, submitted).await.is_none() {
                        self.context.within(TIMEOUT, session.execute("")).await?;
                    }
                    continue;
                }
            }
            self.is_sending.set(true);
            self.send(session, &self.next_round()).await?;
            self.is_sending.set(false);
        }
        Err("the listener does not hear what is sent there".into())
    }

    /// Either one message of several segments, or messages of one payload each.
    fn next_round(&self) -> Vec<Job> {
        let mut queue = self.queue.borrow_mut();
        let (mut round, mut bytes) = (Vec::<Job>::new(), 0);
        while let Some(job) = queue.front()
            && let Some(listening) = job.listening()
            && round
                .first()
                .is_none_or(|first| !first.outgoing.is_segmented() && !job.outgoing.is_segmented())
            && bytes < ROUND_BYTES
            && let Some(mut job) = queue.pop_front()
        {
            bytes += job.cost();
            match listening.and_then(|()| job.check(&self.context)) {
                Ok(()) => round.push(job),
                refusal => job.settle(refusal),
            }
        }
        self.queued_bytes.update(|queued| queued - bytes);
        round
    }

    async fn send(&self, session: &Session, round: &[Job]) -> Result<(), Failure> {
        let context = &self.context;
        let requests = round.iter().map(|job| &job.outgoing);
        let transactions = pack(requests, &context.control_channel, |it| session.is_safe(it));
        if let [job] = round
            && job.outgoing.is_segmented()
        {
            // No segment may follow one that failed, nor may the next message be taken for the
            // rest of this one. So a failure ends the connection.
            for transaction in &transactions {
                context
                    .within(TIMEOUT, session.notify(&transaction.notifications))
                    .await?;
            }
            job.settle(Ok(()));
            return Ok(());
        }

        let answers = transactions
            .iter()
            .map(|it| session.notify(&it.notifications));
        for (transaction, answer) in transactions.iter().zip(answers.collect::<Vec<_>>()) {
            let answer = context.host.timeout(TIMEOUT, answer).await;
            let outcome = answer
                .ok_or(Failure::Silence)?
                .map(drop)
                .map_err(|it| self.refusal(it));
            let jobs = &round[transaction.completes.clone()];
            jobs.iter().for_each(|job| job.settle(outcome));
        }
        Ok(())
    }

    fn refusal(&self, failure: Failure) -> Error {
        if failure.is(Failure::UNTRANSLATABLE) {
            NOT_TEXT
        } else if failure.is(Failure::INVALID_PARAMETER) {
            // It has grown on its way into the database's encoding.
            TOO_LARGE
        } else {
            self.context.complain(
                Trouble::Publishing,
                format_args!("cannot publish: {failure}"),
            );
            Error::Unavailable
        }
    }
}
