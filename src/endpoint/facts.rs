//! What the module knows of a request, for the `$nchan_*` variables.

use std::cell::RefCell;
use std::rc::Rc;

use nchan_protocol::channel::Channels;
use nchan_protocol::{ChannelInfo, Position};
use nchan_token::Grant;

use crate::config::channel::Role;
use crate::nginx::Request;

#[derive(Clone, Default)]
pub struct Facts {
    pub channels: Option<(Role, Channels)>,
    pub subscriber_type: Option<&'static str>,
    pub publisher_type: Option<&'static str>,
    pub message_id: Option<Position>,
    pub previous_id: Option<Position>,
    pub event: Option<&'static str>,
    pub info: ChannelInfo,
    pub grant: Option<Rc<Grant>>,
    pub command_channel: Option<Rc<str>>,
}

impl Facts {
    /// They take the place of any that the request had.
    pub fn attach_to(self, request: &Request) {
        request.attach(RefCell::new(self));
    }

    /// `change` must not evaluate variables.
    pub fn update(request: &Request, change: impl FnOnce(&mut Self)) {
        if let Some(facts) = request.attached::<RefCell<Self>>() {
            change(&mut facts.borrow_mut());
        }
    }

    /// A subrequest sees the facts of the request that made it, which `read` is also given.
    pub fn read<T>(request: &Request, read: impl FnOnce(&Self, &Request) -> T) -> Option<T> {
        let mut lineage = std::iter::successors(Some(request), |request| request.parent());
        let (facts, owner) =
            lineage.find_map(|request| Some((request.attached::<RefCell<Self>>()?, request)))?;
        Some(read(&facts.borrow(), owner))
    }

    /// Notes a publisher's answer. That to a multiplexed publish has no id.
    pub fn published(&mut self, info: ChannelInfo) {
        self.info = info;
        self.message_id = (info.last_id.time != 0).then(|| info.last_id.into());
    }
}
