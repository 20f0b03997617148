//! What only the log of a backup does: it is loaded once, and the store rules on its ids and keys.

use nchan_protocol::{ChannelInfo, IdempotencyKey, Label, MessageId};
use nchan_store::KeySource;

use super::{ChannelLog, START};
use crate::redis::payload::{Entry, Link, Page};
use crate::redis::settings::Mode;

impl ChannelLog {
    /// Whether a page of a backup adds nothing to the store. If so, the log goes on from what that has.
    pub(super) fn needs_none_of(&mut self, page: &Page) -> bool {
        let state = self.local.state(self.channel.name());
        // The other store of a hand-over has loaded it meanwhile, and may have gone on.
        let is_overtaken = state.info.last_id > self.position;
        // A second look, as after a reload, would record its gaps again for those who came since.
        let is_known = state.head != START || state.gap_until.is_some();
        let is_empty = page.entries.is_empty() && self.position == START;
        if is_overtaken || (is_empty && (is_known || matches!(page.head, Link::Origin(_)))) {
            (self.position, self.is_following) = (state.info.last_id, true);
        }
        self.is_following
    }

    /// A backup counts the keys that were valid at its last message. One that has expired since is no loss.
    pub(super) fn count_expired_keys(&mut self, page: &Page) {
        let since = page.head.id().time..self.context.host.unix_time();
        for (entry, _) in &page.entries {
            let has_expired = entry.message.labels.key().is_some()
                && since.contains(&entry.id.time.saturating_add(IdempotencyKey::LIFETIME));
            self.expired_keys += u32::from(has_expired);
        }
    }

    /// Whether a backup has had keys that its buffer has not brought back. A wildcard counts on the
    /// keys of the channels below it, of which it knows nothing.
    pub(super) fn lacks_keys(&self, page: &Page) -> bool {
        let is_copy = |(entry, _): &(Entry, _)| entry.message.labels.has(Label::Channel);
        self.context.settings.mode == Mode::Backup
            && self.had_keys(self.context.host.unix_time())
            && (self.local.state(self.channel.name()).keys.count + self.expired_keys < page.keys
                || page.entries.last().is_some_and(is_copy))
    }

    /// In backup mode the store rules on idempotency keys, so it gets back those of the buffer.
    pub(super) fn restore_key(&self, key: IdempotencyKey, last_id: MessageId) {
        let expires = last_id.time.saturating_add(IdempotencyKey::LIFETIME);
        if expires >= self.context.host.unix_time() {
            let channel = self.channel.name();
            let answer = ChannelInfo {
                last_id,
                ..self.local.state(channel).info
            };
            (self.local).remember_key(channel, (key, answer), expires, KeySource::Accepted);
        }
    }
}
