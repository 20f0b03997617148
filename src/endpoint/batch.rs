//! `nchan_batch_publisher`: many messages in one request.
//!
//! Each is judged and published on a copy of the request, as a command on a WebSocket is.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use nchan_connection::Budget;
use nchan_protocol::batch::{self, InvalidBatch, Item, Parser, Refusal, Results};
use nchan_protocol::command::Post;
use nchan_protocol::{IdempotencyKey, LabelsBuf, Message, MessageId};
use nchan_store::{Counter, PREFETCH, Resource, Retention};

use super::{publisher, reply};
use crate::broker::{
    self, Access, Caller, Context, Failure, Publisher, Receipt, ReusedRequest, Saved, budget,
};
use crate::config::{Located, Location};
use crate::nginx::executor::Slice;
use crate::nginx::exit::Unfinished;
use crate::nginx::{Outcome, Request, uptime};
use crate::worker::worker;

/// Each message may wait for a hook or for room, so the whole batch needs a limit of its own.
const PATIENCE: Duration = Duration::from_secs(60);

const DROPPED: Refusal = Refusal {
    status: 204,
    reason: Cow::Borrowed("dropped by the application"),
};

pub async fn serve(request: &Request) -> Result<Outcome, Failure> {
    Context::update(request, |context| context.publisher_type = Some("http"));
    if (request.header("Content-Encoding")).is_some_and(|it| !it.eq_ignore_ascii_case(b"identity"))
    {
        return Err(Failure::text(415, "a batch cannot have a Content-Encoding"));
    }
    let conditions = publisher::conditions(request)?;
    if conditions.as_labels().ends_log() {
        let reason = "a batch cannot have X-Nchan-Final: give an item \"final\":true";
        return Err(Failure::text(400, reason));
    }
    let batch_key = conditions.as_labels().key();
    request.read_body().await?;
    let _unfinished = Unfinished::new();
    let budget = Context::budget(request);
    let _turn = budget::turn_for_batch(&budget).await;
    let body = publisher::body(request)?;

    let mut slice = Slice::start();
    let items = parse(&body, &mut slice)
        .await
        .map_err(|invalid| Failure::text(invalid.status(), invalid.to_string()))?;
    worker().count(Counter::Batches, 1);

    let original = Saved::of(request);
    let mut batch = Batch::new(request, &original, items.len());
    let posts = (items.iter().flatten())
        .flat_map(|item| item.names().iter().map(|name| (&**name, &item.post)));
    batch.publish_all(posts, batch_key, &mut slice).await;
    let outcomes = batch.finish().await;

    let (mut results, mut outcomes) = (Results::new(outcomes.len()), &outcomes[..]);
    for item in &items {
        match item {
            Ok(item) => {
                let own = outcomes.split_off(..item.names().len());
                results.push(item, own.expect("each name has an outcome"));
            }
            Err(reason) => {
                Failure::Empty(400).count();
                results.refuse(400, reason);
            }
        }
        if slice.is_due_after(0) {
            slice.pace().await;
        }
    }
    Ok(reply::json(request, results.finish()))
}

async fn parse<'a>(
    body: &'a [u8],
    slice: &mut Slice,
) -> Result<Vec<Result<Item<'a>, String>>, InvalidBatch> {
    let (mut parser, mut items) = (Parser::new(body)?, Vec::new());
    let mut left = parser.left();
    while let Some(item) = parser.next_item()? {
        items.push(item);
        let length = std::mem::replace(&mut left, parser.left()) - left;
        if slice.is_due_after(length) {
            slice.pace().await;
        }
    }
    Ok(items)
}

/// A batch that is being carried out.
pub struct Batch<'a> {
    original: &'a Saved,
    location: &'static Location,
    copy: ReusedRequest,
    deadline: Duration,
    /// For the messages that are next.
    admitted: VecDeque<(Named<'a>, Result<Publisher, Failure>)>,
    /// One for each message so far. That of an unconfirmed one has yet to be filled in.
    outcomes: Vec<batch::Outcome>,
    unconfirmed: Vec<Unconfirmed<'a>>,
    /// The bytes of memory that those take.
    unconfirmed_size: usize,
}

/// A publish that a backend, or the disk, has yet to confirm.
struct Unconfirmed<'a> {
    /// Among the outcomes.
    index: usize,
    caller: Named<'a>,
    publisher: Publisher,
    receipt: Receipt,
}

/// The batch's client as the caller of one publish.
struct Named<'a> {
    original: &'a Saved,
    name: Rc<str>,
}

impl Caller for Named<'_> {
    fn with_request<T>(&self, work: impl FnOnce(&Request) -> T) -> Option<T> {
        let copy = self.original.restore();
        Context::update(&copy, |it| it.command_channel = Some(self.name.clone()));
        Some(work(&copy))
    }
}

impl<'a> Batch<'a> {
    pub fn new(request: &Request, original: &'a Saved, items: usize) -> Self {
        Self {
            original,
            location: request.location(),
            copy: ReusedRequest::default(),
            deadline: uptime() + PATIENCE,
            admitted: VecDeque::new(),
            outcomes: Vec::with_capacity(items),
            unconfirmed: Vec::new(),
            unconfirmed_size: 0,
        }
    }

    /// `least` is for a message that has to be kept longer than the location may say.
    pub async fn publish(&mut self, name: &str, message: Message<'_>, least: Option<Retention>) {
        self.admit(name).await;
        self.submit(message, least).await;
    }

    /// Admits several messages before it publishes them, so that the store can load their channels
    /// together. A hook has to see each on the request that admitted it, so with one they go singly.
    async fn publish_all<'m>(
        &mut self,
        posts: impl Iterator<Item = (&'m str, &'m Post<'m>)> + Clone,
        batch_key: Option<IdempotencyKey>,
        slice: &mut Slice,
    ) {
        let ahead = match ReusedRequest::suits(self.location) {
            true => PREFETCH,
            false => 1,
        };
        let mut unadmitted = posts.clone();
        for (_, post) in posts {
            if self.admitted.is_empty() {
                for (name, _) in unadmitted.by_ref().take(ahead) {
                    self.admit(name).await;
                    // A token's patterns are matched against each channel that the name stands for.
                    if self.location.token.is_required() || slice.is_due_after(name.len()) {
                        slice.pace().await;
                    }
                }
                Publisher::prefetch(self.admitted.iter().flat_map(|(_, it)| it));
            }
            if let Some((_, Ok(publisher))) = self.admitted.front()
                && batch_key.is_none()
                && let Some(info) = publisher.try_publish(post.message())
            {
                self.outcomes.push(Ok(Some(info.last_id)));
                self.admitted.pop_front();
                if slice.is_due_after(post.message().body.len()) {
                    slice.pace().await;
                }
                continue;
            }
            let message = post.message();
            let key = batch_key.filter(|_| message.labels.key().is_none());
            let keyed = key.map(|key| {
                let mut labels = LabelsBuf::from(message.labels);
                labels.set_key(key.for_part(self.outcomes.len()));
                labels
            });
            let labels = keyed.as_ref().map_or(message.labels, LabelsBuf::as_labels);
            self.submit(Message { labels, ..message }, None).await;
            slice.pace().await;
        }
    }

    /// Adds the verdict to the queue. A publisher is large, so it is not passed back.
    async fn admit(&mut self, name: &str) {
        let caller = Named {
            original: self.original,
            name: name.into(),
        };
        if let Err(failure) = self.check_time() {
            return self.admitted.push_back((caller, Err(failure)));
        }
        let new = || Ok::<_, Infallible>(self.original.restore());
        let Ok(request) = self.copy.for_name(self.location, &caller.name, new);
        let admitted = broker::admit(request, Access::Publish).await;
        let publisher = admitted.and_then(|it| Publisher::for_command(it, request));
        self.admitted.push_back((caller, publisher));
    }

    fn check_time(&self) -> Result<(), Failure> {
        match uptime() > self.deadline {
            true => Err(Failure::text(503, "the batch has run out of time")),
            false => Ok(()),
        }
    }

    /// For the first of those admitted.
    async fn submit(&mut self, message: Message<'_>, least: Option<Retention>) {
        let (caller, publisher) = self.admitted.pop_front().expect("it has been admitted");
        let published = async {
            let publisher = publisher?.keeping(least);
            self.check_time()?;
            let request = self.copy.latest().expect("a request has admitted it");
            let receipt = publisher.publish(request, message).await?;
            Ok(receipt.map(|receipt| (publisher, receipt)))
        };
        let outcome = match published.await {
            Ok(Some((publisher, receipt))) if receipt.size() == 0 => {
                confirm(&caller, &publisher, receipt).await
            }
            Ok(Some((publisher, receipt))) => {
                self.unconfirmed_size += receipt.size() + publisher.size();
                self.unconfirmed.push(Unconfirmed {
                    index: self.outcomes.len(),
                    caller,
                    publisher,
                    receipt,
                });
                Ok(None)
            }
            Ok(None) => Err(DROPPED),
            Err(failure) => Err(refusal(failure)),
        };
        self.outcomes.push(outcome);
        if self.unconfirmed_size > Budget::UNCONFIRMED {
            budget::count_wait(Resource::Memory);
            self.settle().await;
        }
    }

    /// Gives an outcome for each message, in order. The refusals have been counted.
    pub async fn finish(mut self) -> Vec<batch::Outcome> {
        self.settle().await;
        self.outcomes
    }

    /// Waits for all that is unconfirmed. A backend has it by now, in as few round trips as it can.
    async fn settle(&mut self) {
        self.unconfirmed_size = 0;
        let mut slice = Slice::start();
        for it in self.unconfirmed.drain(..) {
            self.outcomes[it.index] = confirm(&it.caller, &it.publisher, it.receipt).await;
            slice.pace().await;
        }
    }
}

async fn confirm(caller: &Named<'_>, publisher: &Publisher, receipt: Receipt) -> batch::Outcome {
    let info = publisher.confirm(caller, receipt).await.map_err(refusal)?;
    Ok(Some(info.last_id).filter(|&id| id != MessageId::default()))
}

fn refusal(failure: Failure) -> Refusal {
    failure.count();
    let (status, reason) = failure.explain();
    Refusal { status, reason }
}
