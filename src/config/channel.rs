//! Channel ids and groups.

use std::time::Duration;

use super::setting::{count, flag, last, once, seconds, settings, template, templates, text};
use crate::nginx::conf::{Directive, HTTP, IF, LOCATION, SERVER, directive};
use crate::nginx::variable::Template;

#[derive(Clone, Copy)]
pub enum Role {
    Publisher,
    Subscriber,
}

settings! {
    pub struct Settings {
        ids: Vec<Template> = Vec::new(),
        publisher_ids: Vec<Template> = Vec::new(),
        subscriber_ids: Vec<Template> = Vec::new(),
        delimiter: Option<&'static [u8]> = None,
        max_id_length: u64 = 1024,
        /// How long a backend keeps a channel that is empty and unused.
        timeout: Duration = Duration::from_secs(5),
        group: Option<Template> = None,
        accounting: bool = false,
        max_channels: Option<Template> = None,
        max_subscribers: Option<Template> = None,
        max_messages: Option<Template> = None,
        max_memory: Option<Template> = None,
        max_disk: Option<Template> = None,
    }
}

impl Settings {
    /// If there are none, `$push_channel_id` is the id.
    pub fn ids_for(&self, role: Role) -> &[Template] {
        let own = match role {
            Role::Publisher => &self.publisher_ids,
            Role::Subscriber => &self.subscriber_ids,
        };
        if own.is_empty() { &self.ids } else { own }
    }

    pub(super) fn depends_on_cookie(&self) -> bool {
        let ids = self
            .ids
            .iter()
            .chain(&*self.publisher_ids)
            .chain(&*self.subscriber_ids);
        ids.chain(&*self.group)
            .any(|template| template.reads_cookie())
    }
}

const NEAR: u32 = SERVER | LOCATION | IF;

#[rustfmt::skip]
pub(super) const DIRECTIVES: &[Directive] = &[
    directive(&[c"nchan_channel_id", c"nchan_pubsub_channel_id"], NEAR, 1..=7, last!(location.channel.ids, templates)),
    directive(&[c"nchan_publisher_channel_id", c"nchan_pub_channel_id"], NEAR, 1..=7, last!(location.channel.publisher_ids, templates)),
    directive(&[c"nchan_subscriber_channel_id", c"nchan_sub_channel_id", c"nchan_channel_subscriber_id"], NEAR, 1..=7, last!(location.channel.subscriber_ids, templates)),
    directive(&[c"nchan_channel_id_split_delimiter"], NEAR, 1..=1, once!(location.channel.delimiter, text)),
    directive(&[c"nchan_max_channel_id_length", c"push_max_channel_id_length"], HTTP | SERVER | LOCATION, 1..=1, once!(location.channel.max_id_length, count)),
    directive(&[c"nchan_channel_timeout", c"push_channel_timeout"], HTTP | SERVER | LOCATION, 1..=1, once!(location.channel.timeout, seconds)),
    directive(&[c"nchan_channel_group", c"push_channel_group"], NEAR, 1..=1, once!(location.channel.group, template)),
    directive(&[c"nchan_channel_group_accounting"], SERVER | LOCATION, 1..=1, once!(location.channel.accounting, flag)),
    directive(&[c"nchan_group_max_channels"], LOCATION, 1..=1, once!(location.channel.max_channels, template)),
    directive(&[c"nchan_group_max_subscribers"], LOCATION, 1..=1, once!(location.channel.max_subscribers, template)),
    directive(&[c"nchan_group_max_messages"], LOCATION, 1..=1, once!(location.channel.max_messages, template)),
    directive(&[c"nchan_group_max_messages_memory"], LOCATION, 1..=1, once!(location.channel.max_memory, template)),
    directive(&[c"nchan_group_max_messages_disk"], LOCATION, 1..=1, once!(location.channel.max_disk, template)),
];
