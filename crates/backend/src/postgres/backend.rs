//! One worker's backend for one upstream: it turns the broker's requests into notifications.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::ready;
use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::history::{Page, Query};
use nchan_protocol::{ChannelInfo, MessageId};
use tokio::sync::oneshot;

use super::batch::Outgoing;
use super::context::{Context, Trouble};
use super::control::{ControlMessage, Header, RequestId};
use super::format::{Format, MAX_PAYLOAD};
use super::ipc::{ListenRequest, ToWorker, Workers};
use super::listener::Listener;
use super::once;
use super::outbox::{Outbox, Pending};
use super::requests::ListenRequests;
use super::settings::Settings;
use super::timing::{POLL_INTERVAL, TIMEOUT};
use crate::host::{Host, Task};
use crate::interface::{
    Backend, Channel, Error, Following, Health, Interest, Publication, Reply, RetentionOptions,
};
use crate::local::Local;

const OVERSIZED: Error =
    Error::TooLarge("the message is larger than nchan_postgres_max_message_size");
const LONG_HEADER: Error =
    Error::TooLarge("the content type and the event name are too long for PostgreSQL");
/// The most that [`Header::heard`] adds to a payload.
const HEARD_LENGTH: usize = 16;
/// The pauses, in milliseconds, of a subscriber whose last message this server has yet to hear.
const CATCH_UP: [u64; 7] = [2, 8, 20, 70, 150, 250, 500];

#[derive(Clone)]
pub struct Postgres(Rc<Parts>);

struct Parts {
    context: Rc<Context>,
    requests: ListenRequests,
    outbox: Outbox,
    listener: Listener,
    /// Who waits for the listener's receipt, by the request's number.
    receipts: RefCell<HashMap<u64, oneshot::Sender<Result<ChannelInfo, Error>>>>,
    next_request: Cell<u64>,
    space: u32,
}

impl Postgres {
    /// Starts to connect. Requests can be made at once; they wait for the first connections.
    pub fn start(
        host: Rc<dyn Host>,
        local: Rc<dyn Local>,
        workers: Rc<dyn Workers>,
        settings: Settings,
    ) -> Self {
        let space = settings.space();
        let context = Rc::new(Context::new(host, local, workers, settings));
        let backend = Self(Rc::new(Parts {
            requests: ListenRequests::new(context.clone()),
            outbox: Outbox::new(context.clone()),
            listener: Listener::new(context.clone()),
            context,
            receipts: RefCell::default(),
            next_request: Cell::new(0),
            space,
        }));
        backend.spawn(async |parts| parts.read_inbox().await);
        backend.spawn(async |parts| parts.context.ipc.run().await);
        backend.spawn(async |parts| parts.outbox.run().await);
        backend.spawn(async |parts| parts.listener.run(&parts.outbox).await);
        backend.spawn(async |parts| parts.poll().await);
        backend
    }

    fn spawn(&self, job: impl AsyncFnOnce(Rc<Parts>) + 'static) {
        self.0.context.host.spawn(Box::pin(job(self.0.clone())));
    }

    /// Sends a request, and resolves to the listener's receipt for it. Without a receipt, nothing
    /// shows that any subscriber was reached, so that is a failure even after a commit.
    fn submit(
        &self,
        request: RequestId,
        outgoing: Outgoing,
        pending: Pending,
    ) -> Reply<ChannelInfo> {
        let (parts, (sender, receipt)) = (self.0.clone(), oneshot::channel());
        parts.receipts.borrow_mut().insert(request.number, sender);
        let commit = parts.outbox.submit(outgoing, pending);
        Box::pin(async move {
            commit.await?;
            let (context, committed) = (&parts.context, parts.context.host.now());
            let receipt = context.host.timeout(TIMEOUT, receipt).await;
            receipt.and_then(Result::ok).ok_or_else(|| {
                context.complain(
                    Trouble::Publishing,
                    format_args!("the listener has not heard what was committed"),
                );
                parts.outbox.distrust(committed);
                Error::Unavailable
            })?
        })
    }

    /// Resolves once this server listens to the channel, and has had time to hear `position`.
    fn listen(
        &self,
        request: ListenRequest,
        position: Option<MessageId>,
    ) -> impl Future<Output = Result<(), Error>> + use<> {
        let (parts, began) = (self.0.clone(), self.0.context.host.now());
        let wait = parts.requests.ask(request.clone());
        async move {
            if let Some(wait) = wait {
                wait.end().await?;
            }
            let (context, channel) = (&parts.context, request.channel());
            if let Some(position) = position {
                parts.catch_up(channel, position, began).await;
            }
            // The final message may have come before this server listened to the channel.
            let has_ended = once::has_ended(context, &context.name(channel));
            context.local.set_ended(channel, has_ended);
            Ok(())
        }
    }

    fn try_publish(
        &self,
        channel: Channel,
        publication: &Publication,
    ) -> Result<Reply<ChannelInfo>, Error> {
        let (context, settings) = (&self.0.context, &self.0.context.settings);
        let (message, retention) = (&publication.message, publication.retention());
        if settings.format == Format::Segmented && message.body.len() > settings.max_message_size {
            return Err(OVERSIZED);
        }
        let payloads = settings.format.encode(message)?;
        let (name, request) = (context.name(channel), self.0.new_request());
        let mut header = Header {
            name: name.clone(),
            request,
            length: message.body.len(),
            content_type: message.content_type.into(),
            event: message.event.into(),
            retention,
            labels: message.labels.as_bytes().into(),
            keeps_longer: publication.keeps_longer,
            original: once::original(context, channel, message.labels).unwrap_or_default(),
            heard: None,
        };
        // Until the channel is fed, this server may lack keys, or have some that are void.
        let position = context.local.state(channel).position;
        if let Some(position) = position {
            once::check(context, &mut header, position)?;
        }
        let listen = ListenRequest::new(channel, retention, false);
        let unchecked = position
            .is_none()
            .then(|| Box::new((listen.clone(), header.clone())));
        let control = ControlMessage::Header(header).encode();
        if control.len() + HEARD_LENGTH > MAX_PAYLOAD {
            return Err(LONG_HEADER);
        }
        context.local.check_room(channel, message)?;
        let wait = self.0.requests.ask(listen);
        Ok(self.submit(
            request,
            Outgoing {
                name,
                payloads,
                control,
                is_noted: once::is_noted(message.labels),
            },
            Pending { wait, unchecked },
        ))
    }
}

impl Parts {
    fn new_request(&self) -> RequestId {
        RequestId {
            worker: self.context.address,
            number: self.next_request.replace(self.next_request.get() + 1),
        }
    }

    /// Another server may have delivered a message that this one is about to hear. A subscriber
    /// that joined before that would get a gap notice, and the message again.
    async fn catch_up(&self, channel: Channel<'_>, position: MessageId, began: Duration) {
        let Context { host, local, .. } = &*self.context;
        let mut due = began;
        for pause in CATCH_UP {
            // There is no position for a moment during a hand-over.
            if local.state(channel).position >= Some(position) {
                return;
            }
            due += Duration::from_millis(pause);
            host.sleep(due.saturating_sub(host.now())).await;
        }
    }

    fn settle(&self, request: u64, outcome: Result<ChannelInfo, Error>) {
        let sender = self.receipts.borrow_mut().remove(&request);
        sender.map(|sender| sender.send(outcome));
    }

    async fn read_inbox(&self) {
        loop {
            let mut inbox = self.context.ipc.open(self.context.address);
            while let Some(inbox) = &mut inbox
                && let Some(item) = inbox.next().await
            {
                match item {
                    ToWorker::Listening(name) => self.requests.answer(&name, Ok(())),
                    ToWorker::Unnameable(name) => {
                        self.requests.answer(&name, Err(Error::Forbidden))
                    }
                    ToWorker::Full(name) => self.requests.answer(&name, Err(Error::Full)),
                    ToWorker::Receipt(number, info) => self.settle(number, Ok(info)),
                    ToWorker::Repeated(number, info) => {
                        self.settle(number, Err(Error::Repeated(info)))
                    }
                    ToWorker::Ended(number) => self.settle(number, Err(Error::Ended)),
                }
            }
            self.context.host.sleep(POLL_INTERVAL).await;
        }
    }

    async fn poll(&self) {
        loop {
            self.context.host.sleep(POLL_INTERVAL).await;
            if self.context.local.has_successors() {
                self.listener.stop();
            }
            self.requests.tick(self.outbox.is_down.get());
            self.receipts
                .borrow_mut()
                .retain(|_, sender| !sender.is_closed());
        }
    }
}

/// The store has nothing to say of a channel that does not exist.
fn existing(info: ChannelInfo) -> Option<ChannelInfo> {
    (info != ChannelInfo::default()).then_some(info)
}

impl Backend for Postgres {
    fn space(&self) -> u32 {
        self.0.space
    }

    fn health(&self) -> Health<'_> {
        Health {
            backend: "postgres",
            upstream: &self.0.context.settings.name,
            is_up: !self.0.outbox.is_down.get() && !self.0.listener.is_down(),
        }
    }

    fn follow(&self, channel: Channel, interest: Interest) -> Reply<Following> {
        let request = ListenRequest::new(channel, interest.retention, true);
        let (ready, parts) = (self.listen(request, interest.position), self.0.clone());
        Box::pin(async { ready.await.map(|()| parts as Following) })
    }

    fn publish(&self, channel: Channel, publication: &Publication) -> Reply<ChannelInfo> {
        self.try_publish(channel, publication)
            .unwrap_or_else(|error| Box::pin(ready(Err(error))))
    }

    fn info(&self, channel: Channel) -> Reply<Option<ChannelInfo>> {
        Box::pin(ready(Ok(existing(
            self.0.context.local.state(channel).info,
        ))))
    }

    fn history(
        &self,
        channel: Channel,
        _: &[u8],
        query: Query,
        retention: RetentionOptions,
    ) -> Reply<Option<Page>> {
        let ready = self.listen(ListenRequest::new(channel, retention, false), query.before);
        Box::pin(async { ready.await.map(|()| None) })
    }

    fn delete(&self, channel: Channel) -> Reply<Option<ChannelInfo>> {
        let (name, request) = (self.0.context.name(channel), self.0.new_request());
        let control = ControlMessage::Delete { name, request }.encode();
        let before = self.submit(request, Outgoing::control(control), Pending::default());
        Box::pin(async { before.await.map(existing) })
    }

    fn open_inquiry(&self) -> Reply<u64> {
        // There is no shared counter. This many bits are exact in JavaScript too.
        Box::pin(ready(Ok(self.0.context.new_id() >> 11)))
    }

    fn inquire(&self, channel: Channel, inquiry: u64) -> Reply<()> {
        let (name, request) = (self.0.context.name(channel), self.0.new_request());
        let control = ControlMessage::Inquire {
            name,
            request,
            inquiry,
        }
        .encode();
        Box::pin(
            self.0
                .outbox
                .submit(Outgoing::control(control), Pending::default()),
        )
    }

    fn feed_ended(&self, channel: Channel) {
        self.0.requests.orphan(channel);
    }

    fn shut_down(&self) -> Task<'static, ()> {
        let (parts, has_successors) = (self.0.clone(), self.0.context.local.has_successors());
        parts.listener.stop();
        Box::pin(async move {
            let (host, listener) = (&parts.context.host, &parts.listener);
            let deadline = host.now() + TIMEOUT;
            loop {
                let (now, is_needed) = (host.now(), listener.is_serving.get() && has_successors);
                let is_handing_over =
                    is_needed && (now < deadline || listener.hand_over.is_recent(now));
                if !is_handing_over && (parts.outbox.is_empty() || now >= deadline) {
                    return;
                }
                host.sleep(POLL_INTERVAL / 10).await;
            }
        })
    }
}
