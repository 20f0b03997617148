//! This worker's backends, and which of them carries a location's channels.

use std::cell::OnceCell;

use nchan_backend::{Backend, Channel, RetentionOptions};
use nchan_protocol::channel::Channels;
use nchan_store::{Key, Retention};

use crate::config::Location;
use crate::nginx::Local;

static BACKENDS: Local<OnceCell<Vec<Box<dyn Backend>>>> = Local::new(OnceCell::new());

pub(super) fn set(backends: Vec<Box<dyn Backend>>) {
    BACKENDS.get_or_init(|| backends);
}

/// In the order of the configuration's.
pub fn all() -> &'static [Box<dyn Backend>] {
    BACKENDS.get().map_or(&[], Vec::as_slice)
}

/// `None` if the location's channels live in this server alone.
#[inline]
pub fn of(location: &Location) -> Option<&'static dyn Backend> {
    location.backend.index.map(|index| &*all()[index])
}

#[inline]
pub fn each(channels: &Channels) -> impl Iterator<Item = Channel<'_>> {
    let group = channels.group();
    channels.ids().map(move |id| Channel { group, id })
}

/// What the store calls one of the location's channels.
#[inline]
pub fn key_of<'a>(location: &Location, Channel { group, id }: Channel<'a>) -> Key<'a> {
    let space = of(location).map_or(0, Backend::space);
    Key { space, group, id }
}

pub fn retention_options(location: &Location, retention: Retention) -> RetentionOptions {
    RetentionOptions {
        buffer_length: retention.messages,
        timeout: retention.seconds,
        deflate: *location.message.deflate,
        accounting: *location.channel.accounting,
    }
}

/// No worker feeds this channel any more, and this one has subscribers there.
pub fn feed_ended(Key { space, group, id }: Key<'_>) {
    let backends = all().iter().filter(|backend| backend.space() == space);
    backends.for_each(|backend| backend.feed_ended(Channel { group, id }));
}
