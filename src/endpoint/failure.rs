//! Why a request or a message is not served, and how each kind of client is told.

use std::borrow::Cow;

use nchan_protocol::websocket::Close;
use nchan_store::{Limit, Refusal};

use super::respond;
use crate::backend;
use crate::nginx::{Outcome, Request};

pub enum Failure {
    /// This status, with no body.
    Empty(u16),
    Text(u16, Cow<'static, str>),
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
        match self {
            Self::Empty(status) => respond(request, status, "", b""),
            Self::Text(status, text) => respond(request, status, "text/plain", text.as_bytes()),
            Self::Page(status) => Outcome::page(status),
            Self::Answered(outcome) => outcome,
        }
    }

    pub fn status(&self) -> Option<u16> {
        match *self {
            Self::Empty(status) | Self::Text(status, _) | Self::Page(status) => Some(status),
            Self::Answered(_) => None,
        }
    }

    /// What a WebSocket publisher gets.
    pub fn close(&self) -> Close {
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
                Refusal::Group(limit) => Self::text(403, limit_reached(limit)),
                Refusal::NoSuchChannel | Refusal::Crowded => Self::FORBIDDEN,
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

fn limit_reached(limit: Limit) -> &'static str {
    match limit {
        Limit::Channels => "Group limit reached for number of channels.",
        Limit::Subscribers => "Group limit reached for number of subscribers.",
        Limit::Messages => "Group limit reached for number of messages.",
        Limit::Memory => "Group limit reached for memory used by messages.",
        Limit::Disk => "Group limit reached for disk space used by messages.",
    }
}
