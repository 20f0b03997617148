//! What subscribers of all transports go through before they get anything.

use nchan_protocol::Position;
use nchan_protocol::channel::Channels;
use nchan_protocol::http::{accepts, te_allows_chunked};
pub use nchan_protocol::transport::Transport;
use nchan_store::{Admission, Refusal, Retention};

use super::{Facts, Failure, address, hooks, token};
use crate::backend::{self, META, answers_to};
use crate::config::channel::Role;
use crate::config::endpoint::{Endpoint, Kinds};
use crate::config::message::DEFAULT_RETENTION;
use crate::delivery::Subscription;
use crate::nginx::Request;

const GAP_HEADER: &str = "X-Nchan-Gap";

/// For a GET that does not ask for a WebSocket.
pub fn choose_transport(request: &Request) -> Option<Transport> {
    let has = |kind| request.location().endpoint.kinds.contains(kind);
    let accept = request.header_list("Accept");
    if has(Kinds::EVENTSOURCE) && accepts(&accept, "text/event-stream") {
        Some(Transport::EventSource)
    } else if has(Kinds::CHUNKED)
        && request.is_http_11()
        && te_allows_chunked(&request.header_list("TE"))
    {
        Some(Transport::Chunked)
    } else if has(Kinds::MULTIPART) && accepts(&accept, "multipart/mixed") {
        Some(Transport::Multipart)
    } else if has(Kinds::INTERVALPOLL) {
        Some(Transport::IntervalPoll)
    } else if has(Kinds::RAW_STREAM) {
        Some(Transport::Raw)
    } else {
        has(Kinds::LONGPOLL).then_some(Transport::LongPoll)
    }
}

/// A subscriber who has joined its channels.
pub struct Member {
    pub channels: Channels,
    /// Where the client asked to resume, with a slot for each channel.
    pub position: Option<Position>,
    pub subscription: Subscription,
    /// The slots for which a stream owes the client a gap notice.
    pub gaps: Vec<u8>,
}

impl Member {
    /// The id that the first message's is built on.
    pub fn start(&self) -> Position {
        self.position
            .clone()
            .unwrap_or_else(|| Position::start(self.channels.len()))
    }
}

pub fn channels(request: &Request, transport: Transport) -> Result<Channels, Failure> {
    Facts::update(request, |facts| {
        facts.subscriber_type = Some(transport.name())
    });
    address::channels(request, Role::Subscriber)
}

/// `decorate` adds headers to a refusal that comes from the authorize hook.
pub async fn admit(
    request: &Request,
    transport: Transport,
    channels: Channels,
    position: Option<Position>,
    decorate: impl FnOnce(),
) -> Result<Member, Failure> {
    let location = request.location();
    let is_inquiry = *location.endpoint.handler == Some(Endpoint::SubscriberInfo);
    // Who else listens is the business of those who publish.
    let role = if is_inquiry {
        Role::Publisher
    } else {
        Role::Subscriber
    };
    token::permit(request, role, &channels)?;
    hooks::authorize_subscriber(request, decorate).await?;
    let member = if is_inquiry {
        Box::pin(inquire(request, transport, &channels)).await?
    } else {
        let position = position
            .map(|it| it.fit(channels.len()).ok_or(Failure::Empty(400)))
            .transpose()?;
        let subscription = Subscription::open(transport);
        let retention = feed_retention(request);
        let mut gaps = location
            .join(
                &subscription,
                &channels,
                position.as_ref(),
                location.terms(),
                retention,
            )
            .await
            .map_err(refuse)?;
        if !gaps.is_empty() {
            report_gaps(request, &mut gaps);
        }
        Member {
            channels,
            position,
            subscription,
            gaps,
        }
    };
    Facts::update(request, |facts| facts.previous_id = Some(member.start()));
    Ok(member)
}

/// How long messages are kept that reach the location's backend from outside nginx.
pub fn feed_retention(request: &Request) -> Retention {
    let backend = request.location().backend.as_ref();
    // Its variables may have values only for publishers.
    let retention = backend.and_then(|_| super::publisher::retention(request).ok());
    retention.unwrap_or(DEFAULT_RETENTION)
}

/// Leaves those that the client is to get an envelope for.
fn report_gaps(request: &Request, gaps: &mut Vec<u8>) {
    let settings = &request.location().envelope;
    if settings.tells_gaps() {
        request.add_header(GAP_HEADER, "1");
        if request.header("Origin").is_some() {
            request.add_header("Access-Control-Expose-Headers", GAP_HEADER);
        }
    }
    if !(settings.tells_gaps() && *settings.json) {
        gaps.clear();
    }
}

fn refuse(error: backend::Error) -> Failure {
    match error {
        backend::Error::Store(Refusal::Group(_)) => Failure::Limit(None),
        other => other.into(),
    }
}

/// Joins a private channel, and has the subscribers of `asked` describe themselves there.
async fn inquire(
    request: &Request,
    transport: Transport,
    asked: &Channels,
) -> Result<Member, Failure> {
    let location = request.location();
    let number = location.open_inquiry().await?;
    let channels = Channels::one(META, answers_to(number).as_bytes());
    let subscription = Subscription::open(transport);
    location
        .join(
            &subscription,
            &channels,
            Some(&Position::start(1)),
            Admission::default(),
            backend::META_RETENTION,
        )
        .await?;
    location.inquire(asked, number).await?;
    Ok(Member {
        channels,
        position: None,
        subscription,
        gaps: Vec::new(),
    })
}
