//! The ways to subscribe.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    LongPoll,
    IntervalPoll,
    EventSource,
    WebSocket,
    Chunked,
    Multipart,
    Raw,
}

impl Transport {
    pub const ALL: [Self; 7] = [
        Self::LongPoll,
        Self::IntervalPoll,
        Self::EventSource,
        Self::WebSocket,
        Self::Chunked,
        Self::Multipart,
        Self::Raw,
    ];

    pub fn is_poll(self) -> bool {
        matches!(self, Self::LongPoll | Self::IntervalPoll)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::LongPoll => "longpoll",
            Self::IntervalPoll => "intervalpoll",
            Self::EventSource => "eventsource",
            Self::WebSocket => "websocket",
            Self::Chunked => "http-chunked",
            Self::Multipart => "http-multipart",
            Self::Raw => "http-raw-stream",
        }
    }
}
