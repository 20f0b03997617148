//! What a publish involves beyond an append to one channel of the store.

use std::rc::Rc;

use nchan_backend::Backend;
use nchan_users::User;

use super::rate::Quota;
use super::{backend, storage};
use crate::config::Location;
use crate::nginx::variable::Template;

/// A publisher decides by these alone, and not by its location's settings. So a step cannot be
/// added without ruling out the short way for those who need it.
pub struct Steps {
    pub has_several_channels: bool,
    pub has_wildcards: bool,
    pub user: Option<Rc<User>>,
    pub quota: Option<Quota>,
    /// Takes the place of each message's own event name.
    pub event_name: Option<&'static [u8]>,
    pub upstream_hook: Option<Template>,
    pub backend: Option<&'static dyn Backend>,
    pub deflates: bool,
    pub flushes: bool,
    pub emits_event: bool,
}

impl Steps {
    #[inline]
    pub fn new(
        location: &'static Location,
        channels: usize,
        user: Option<Rc<User>>,
        quota: Option<Quota>,
    ) -> Self {
        Self {
            has_several_channels: channels > 1,
            has_wildcards: location.channel.wildcards.is_some(),
            user,
            quota,
            event_name: Some(*location.message.event).filter(|it| !it.is_empty()),
            upstream_hook: *location.hooks.upstream,
            backend: backend::of(location),
            deflates: *location.message.deflate,
            flushes: storage::always_flushes(),
            emits_event: location.hooks.events_channel.is_some(),
        }
    }

    #[inline]
    pub fn are_none(&self) -> bool {
        matches!(
            self,
            Self {
                has_several_channels: false,
                has_wildcards: false,
                user: None,
                quota: None,
                event_name: None,
                upstream_hook: None,
                backend: None,
                deflates: false,
                flushes: false,
                emits_event: false,
            }
        )
    }

    /// Whether a publish can take much longer than its size suggests.
    pub fn are_costly(&self) -> bool {
        self.has_several_channels || self.upstream_hook.is_some() || self.emits_event
    }
}
