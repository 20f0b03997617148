//! Why a request or a message is not served, and how each kind of client is told.

use std::borrow::Cow;

use nchan_protocol::websocket::Close;
use nchan_store::{Counter, Limit, Refusal, Refused};

use super::respond;
use crate::backend;
use crate::delivery::worker;
use crate::nginx::{Outcome, Request};

pub enum Failure {
    /// This status, with no body.
    Empty(u16),
    Text(u16, Cow<'static, str>),
    /// 403 for a limit of a group or a channel, which the body may name.
    Limit(Option<Limit>),
    /// nginx's own page for this status.
    Page(u16),
    /// The response is settled already.
    Answered(Outcome),
}

impl Failure {
    pub const FORBIDDEN: Self = Self::Empty(403);

    pub fn text(status: u16, text: impl Into<Cow<'static, str>>) -> Self {
        Self::Text(status, text.into())
    }

    pub fn respond(self, request: &Request) -> Outcome {
        self.count();
        match self {
            Self::Limit(None) => respond(request, 403, "", b""),
            Self::Limit(Some(limit)) => {
                respond(request, 403, "text/plain", limit_reached(limit).as_bytes())
            }
            Self::Empty(status) => respond(request, status, "", b""),
            Self::Text(status, text) => respond(request, status, "text/plain", text.as_bytes()),
            Self::Page(status) => Outcome::page(status),
            Self::Answered(outcome) => outcome,
        }
    }

    pub fn status(&self) -> Option<u16> {
        match *self {
            Self::Empty(status) | Self::Text(status, _) | Self::Page(status) => Some(status),
            Self::Limit(_) => Some(403),
            Self::Answered(_) => None,
        }
    }

    /// Call it once, as the client is told.
    pub fn count(&self) {
        let reason = match (self, self.status()) {
            (Self::Limit(_), _) => Refused::Limit,
            // That a channel does not exist is an answer.
            (Self::Empty(404), _) | (_, None) => return,
            (_, Some(401)) => Refused::Unauthorized,
            (_, Some(403)) => Refused::Forbidden,
            (_, Some(413)) => Refused::TooLarge,
            (_, Some(503)) => Refused::Unavailable,
            (_, Some(507)) => Refused::NoStorage,
            (_, Some(..500)) => Refused::BadRequest,
            (_, Some(_)) => Refused::Error,
        };
        worker().count(Counter::Refused(reason), 1);
    }

    /// What a WebSocket publisher gets.
    pub fn close(self) -> Close {
        self.count();
        match self.status() {
            Some(400) => Close::INVALID_DATA,
            Some(403) => Close::FORBIDDEN,
            Some(413) => Close::TOO_BIG,
            Some(503) => Close::UNAVAILABLE,
            Some(507) => Close::NO_STORAGE,
            _ => Close::INTERNAL_ERROR,
        }
    }
}

impl From<Outcome> for Failure {
    fn from(outcome: Outcome) -> Self {
        Self::Answered(outcome)
    }
}

impl From<backend::Error> for Failure {
    fn from(error: backend::Error) -> Self {
        use nchan_backend::Error;
        match error {
            backend::Error::Store(refusal) => match refusal {
                Refusal::Busy | Refusal::Full | Refusal::Disk(_) => Self::Page(507),
                Refusal::TooLarge => Self::Page(413),
                Refusal::Group(limit) => Self::Limit(Some(limit)),
                Refusal::Crowded => Self::Limit(None),
                Refusal::NoSuchChannel => Self::FORBIDDEN,
            },
            backend::Error::Backend(error) => match error {
                Error::Unavailable => Self::Page(503),
                Error::Full => Self::Page(507),
                Error::TooLarge(text) => Self::text(413, text),
                Error::Invalid(text) => Self::text(400, text),
                Error::Forbidden => Self::FORBIDDEN,
                Error::Failed => Self::Page(500),
            },
        }
    }
}

pub fn limit_reached(limit: Limit) -> &'static str {
    match limit {
        Limit::Channels => "Group limit reached for number of channels.",
        Limit::Subscribers => "Group limit reached for number of subscribers.",
        Limit::Messages => "Group limit reached for number of messages.",
        Limit::Memory => "Group limit reached for memory used by messages.",
        Limit::Disk => "Group limit reached for disk space used by messages.",
    }
}
