//! Writes one channel's messages into the local store, following each message's link to the one
//! before. Where a link does not lead to the last message taken, subscribers are told of a gap.

mod backup;

use std::rc::Rc;

use nchan_protocol::{IdempotencyKey, MessageId};
use nchan_store::FeedOrder;

use super::context::Context;
use super::key::RemoteChannel;
use super::payload::{Entry, Link, Page};
use super::session::HIGH_TAG;
use super::settings::Mode;
use crate::host::Level;
use crate::interface::Publication;
use crate::local::{Lease, Local};

/// Comes before every message. As a position, it means that the channel's origin is not known.
pub const START: MessageId = MessageId { time: 0, tag: 0 };

const LOST: &str = "Redis has lost messages or their keys";
const LOST_KEYS: &str = "idempotency keys are lost, so a retry may repeat a message";
const REPLACED: &str = "Redis was replaced while it could not be reached";
const GONE: &str = "messages that it missed are no longer in Redis";

/// What has happened to Redis since the log last fetched from it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MasterChange {
    None,
    /// It has restarted or failed over. If that lost messages, their publishers will say so.
    Seen,
    /// The same, while this worker could not reach it: anything may have been lost since.
    Unseen,
}

/// What [`ChannelLog::apply`] leaves to be done.
#[derive(PartialEq, Eq)]
pub enum Progress {
    CaughtUp,
    FetchMore,
}

pub struct ChannelLog {
    context: Rc<Context>,
    local: Rc<dyn Local>,
    channel: Rc<RemoteChannel>,
    lease: Box<dyn Lease>,
    /// The last id taken, or the origin of a channel that has had no message.
    pub position: MessageId,
    /// Whether it goes on from the position. If not, it has yet to load the buffer.
    pub is_following: bool,
    /// Whether it is loading the buffer again after a loss. Its subscribers will then be back.
    pub has_started_over: bool,
    /// The latest delete that it has acted on, or that came before it began.
    pub tombstone: MessageId,
    /// The highest id that Redis has lost and that subscribers here were told of. It is not enough
    /// that they got it, since one that passed it by on another server can resume here.
    /// `None` if that is known only to the feed that this one took over from.
    known_loss: Option<MessageId>,
    /// The last second in which the channel is known to have got an idempotency key.
    keyed: Option<u32>,
    /// How many of the keys that a backup counted have expired since.
    expired_keys: u32,
    buffer_length: u32,
    /// What the lease was last told.
    marked: Option<MessageId>,
    /// Whether the next message is the first of all, or the first after a gap.
    starts_anew: bool,
    /// What multiplexed subscribers were last told. It decides how much their ids have to say.
    order: FeedOrder,
}

impl ChannelLog {
    /// Goes on from whatever an earlier feed has left in the store.
    pub fn new(
        context: Rc<Context>,
        local: Rc<dyn Local>,
        channel: Rc<RemoteChannel>,
        lease: Box<dyn Lease>,
    ) -> Self {
        let state = local.state(channel.name());
        let has_messages = state.info.last_id != START;
        let position = match context.settings.mode {
            Mode::Distributed => state.head,
            Mode::Backup => state.info.last_id,
            Mode::NoStore => START,
        };
        let mut log = Self {
            context,
            local,
            channel,
            lease,
            position,
            is_following: position != START,
            has_started_over: false,
            tombstone: if has_messages { START } else { position },
            known_loss: None,
            keyed: None,
            expired_keys: 0,
            buffer_length: u32::MAX,
            marked: None,
            starts_anew: !has_messages,
            order: FeedOrder::default(),
        };
        if !log.is_following
            && log.has_subscribers()
            && log.context.settings.mode == Mode::Distributed
        {
            log.start_over("it is not known how far they have come");
        }
        log
    }

    pub fn has_subscribers(&self) -> bool {
        self.local.state(self.channel.name()).info.subscribers > 0
    }

    /// Whether the position is a message that this server has had.
    pub fn is_at_message(&self) -> bool {
        self.position != START
            && self.position == self.local.state(self.channel.name()).info.last_id
    }

    /// Whether the channel has had idempotency keys that count in this second. If Redis loses those,
    /// a subscriber that has missed nothing can get a message again.
    pub fn had_keys(&self, now: u32) -> bool {
        (self.keyed).is_some_and(|it| it.saturating_add(IdempotencyKey::LIFETIME) >= now)
    }

    /// Redis knows of no key before that of the next message.
    pub fn begin_keys(&mut self, now: u32) {
        if self.had_keys(now) {
            self.distrust(LOST_KEYS);
        }
    }

    /// Whether nothing lies between the position and a message with this link.
    pub fn leads_here(&self, link: Link) -> bool {
        match link {
            Link::Previous(id) => id == self.position,
            Link::Origin(id) => id == self.position || self.position == START,
        }
    }

    /// Takes a page of `fetch.lua`. `heard` are the messages announced meanwhile, which can fill a
    /// gap that Redis no longer can. Subscribers may have missed what followed `suspect`.
    pub fn apply(
        &mut self,
        page: &Page,
        heard: &[Entry],
        change: MasterChange,
        suspect: MessageId,
    ) -> Progress {
        if self.context.settings.mode == Mode::Backup {
            if self.needs_none_of(page) {
                return Progress::CaughtUp;
            }
            self.count_expired_keys(page);
        } else {
            self.lease.set_clock(page.now);
        }
        let first = page.entries.first();
        let next = first.map_or(page.head, |(entry, _)| entry.link);
        self.buffer_length = page.buffer_length;
        if page.is_deleted || (page.has_delete_flag && self.is_following && !self.leads_here(next))
        {
            return self.apply_delete(page, heard);
        }
        self.tombstone = self.tombstone.max(page.tombstone);
        let reached = self.position;
        if self.is_following && !self.rejoin(page, next, change) {
            return Progress::FetchMore;
        }
        self.keyed = self.keyed.max(Some(page.keyed).filter(|&it| it > 0));
        // An earlier page may have got past the suspect id already.
        let suspect = if self.position <= suspect {
            suspect
        } else {
            START
        };
        let mut suspect = Some(suspect.max(self.unreported_loss(page))).filter(|&id| id != START);
        // Subscribers that have not yet passed a lost message are stopped before they do.
        let mut lost =
            Some(page.lost).filter(|&lost| lost >= reached && self.unreported_loss(page) != START);
        // Redis notes only its latest loss. After an earlier one, any message may be a retry.
        if suspect.is_some() && self.is_following && self.had_keys(page.now) {
            lost = Some(self.position);
        }
        // No announcement may take them past the gap either.
        let stop = lost.into_iter().chain(suspect).min();
        let is_early = |entry: &&Entry| stop.is_none_or(|stop| entry.id <= stop);
        let heard = &heard[..heard.iter().take_while(is_early).count()];
        for (entry, is_buffered) in &page.entries {
            self.reach(entry.link, heard);
            for pending in [&mut lost, &mut suspect] {
                if let Some(id) = pending.take_if(|id| entry.id > *id)
                    && (self.position != START || entry.link.id() <= id)
                {
                    self.distrust(LOST);
                }
            }
            self.take(entry, if *is_buffered { page.buffer_length } else { 0 });
        }
        if suspect.is_none() || page.is_last {
            self.known_loss = self.known_loss.max(Some(page.lost));
        }
        if !page.is_last {
            return Progress::FetchMore;
        }
        self.reach(page.head, heard);
        self.position = self.position.max(page.head.id());
        self.local.trim(self.channel.name(), page.buffered);
        // With nothing loaded from before the head, any earlier id gets its notice anyway.
        let gap = suspect
            .filter(|&id| self.is_following || self.position <= id)
            .map(|_| LOST);
        let gap = gap.or_else(|| self.lacks_keys(page).then_some(LOST_KEYS));
        if let Some(reason) = gap.filter(|_| self.position != START) {
            // Marking a position vouches for it, so that has to come first.
            self.mark(Some(self.position));
            self.distrust(reason);
        }
        (self.is_following, self.has_started_over) = (true, false);
        if self.context.settings.mode == Mode::Distributed {
            self.set_order(page.now, 0);
        }
        Progress::CaughtUp
    }

    /// After a fetch: from here on, the session with this id brings all messages in their order.
    pub fn enter_order(&mut self, session: u32) {
        let (time, tag) = (self.order.fetched_in, HIGH_TAG);
        if self.position < (MessageId { time, tag }) {
            self.set_order(time, session);
        }
    }

    /// Until the next fetch, its messages may be overtaken by other channels', or overtake them.
    pub fn leave_order(&mut self) {
        self.set_order(self.order.fetched_in, 0);
    }

    fn set_order(&mut self, fetched_in: u32, connection: u32) {
        let order = FeedOrder {
            fetched_in,
            connection,
        };
        if std::mem::replace(&mut self.order, order) != order {
            self.lease.set_order(order);
        }
    }

    /// Delivers what it still can of a channel that was deleted, and then deletes it here.
    fn apply_delete(&mut self, page: &Page, heard: &[Entry]) -> Progress {
        for (entry, _) in page.entries.iter().filter(|_| page.is_deleted) {
            self.fill_from(heard, entry.link.id());
            if self.leads_here(entry.link) {
                self.take(entry, u32::MAX);
            }
        }
        self.fill_from(heard, page.tombstone);
        self.local.delete(self.channel.name());
        self.tombstone = self.tombstone.max(page.tombstone);
        self.unload();
        Progress::FetchMore
    }

    /// Deals with a Redis whose chain of messages may not pass through the position. `next` is the
    /// first link beyond it. Tells whether the log can go on; if not, it has to be loaded again.
    fn rejoin(&mut self, page: &Page, next: Link, change: MasterChange) -> bool {
        let is_on_chain =
            self.leads_here(next) || matches!(next, Link::Previous(id) if id > self.position);
        // Publishers ask a new master only for what the old one accepted. If it has dropped the channel
        // since, along with messages of its own, nobody reports those.
        let has_lost_channel = !is_on_chain || page.lost_noticed >= self.position;
        let change = match page.may_have_dropped_keys && has_lost_channel {
            true => MasterChange::Unseen,
            false => change,
        };
        match change {
            MasterChange::Unseen if is_on_chain && self.is_at_message() => {
                self.distrust(REPLACED);
            }
            MasterChange::Unseen => {
                self.start_over(REPLACED);
                return false;
            }
            _ if is_on_chain => {}
            MasterChange::Seen
                if !self.had_keys(page.now)
                    && (self.is_at_message() || matches!(next, Link::Origin(_))) =>
            {
                self.position = next.id()
            }
            MasterChange::Seen | MasterChange::None => {
                self.start_over("Redis has lost the channel");
                return false;
            }
        }
        true
    }

    /// The last id that had been published when Redis learned of a loss that is new to this log.
    fn unreported_loss(&self, page: &Page) -> MessageId {
        let is_new = match self.known_loss {
            Some(known) => page.lost > known,
            None => page.lost_noticed >= self.position,
        };
        if is_new { page.lost_noticed } else { START }
    }

    /// Gets to where a message with this link follows, or else records the gap.
    fn reach(&mut self, link: Link, heard: &[Entry]) {
        if self.is_following {
            self.fill_from(heard, link.id());
        }
        // A copy's link is read just before it is stored, and another worker's may come between.
        let is_overtaken = self.context.settings.mode == Mode::Backup && link.id() < self.position;
        let is_loading = !self.is_following && self.position == START;
        if !(self.leads_here(link) || is_overtaken || is_loading) {
            self.record_gap(GONE);
        }
    }

    /// Takes the announced messages that continue the log, up to `last`.
    fn fill_from(&mut self, heard: &[Entry], last: MessageId) {
        for entry in heard {
            if entry.id > self.position && entry.id <= last && self.leads_here(entry.link) {
                self.take(entry, self.buffer_length);
            }
        }
    }

    /// Takes a message that was announced, and that is known to come next.
    pub fn append(&mut self, entry: &Entry, buffer_length: Option<u32>) {
        // After a high tag or C nchan's delete, ids can move on to a second that has not begun.
        if entry.id.tag >= HIGH_TAG || entry.link == Link::Origin(START) {
            self.leave_order();
        }
        self.buffer_length = buffer_length.unwrap_or(self.buffer_length);
        self.take(entry, self.buffer_length);
    }

    fn take(&mut self, entry: &Entry, buffer_length: u32) {
        let id = (self.context.settings.mode != Mode::NoStore).then_some(entry.id);
        let publication = Publication {
            message: entry.message,
            buffer_length,
            keeps_longer: entry.keeps_longer,
            timeout: entry.timeout.max(1),
            deflate: entry.deflate,
            accounting: false,
        };
        let append = || {
            self.local
                .append(self.channel.name(), id, &publication)
                .is_ok()
        };
        if !append() {
            self.close_subscribers("nchan_shared_memory_size is too small");
            if !append() {
                // Whoever has joined since would skip this message.
                self.local.reset(self.channel.name());
                self.lease.mark(self.marked.and(Some(id.unwrap_or(START))));
            }
        } else if self.starts_anew && id.is_some() && buffer_length > 0 && entry.link.id() != START
        {
            self.lease.follows(entry.link.id());
        }
        self.starts_anew = false;
        self.position = id.unwrap_or(START);
        if let Some(key) = entry.message.labels.key() {
            self.keyed = self.keyed.max(Some(entry.id.time));
            if self.context.settings.mode == Mode::Backup {
                self.restore_key(key, entry.id);
            }
        }
    }

    /// Acts on an announced delete. Only this module's says where the channel ended.
    pub fn delete(&mut self, tombstone: Option<MessageId>) {
        // A replica or the queue can bring a delete that a fetch has shown already.
        if tombstone.is_none_or(|id| id > self.tombstone) {
            self.local.delete(self.channel.name());
            self.tombstone = self.tombstone.max(tombstone.unwrap_or(self.position));
            (self.position, self.keyed) = (tombstone.unwrap_or(START), None);
        }
        self.lease.mark(Some(START));
        self.mark(Some(self.position));
    }

    /// See [`Local::set_ended`].
    pub fn set_ended(&self, has_ended: bool) {
        self.local.set_ended(self.channel.name(), has_ended);
    }

    /// Lets subscribers in.
    pub fn mark_ready(&mut self) {
        // Marking the same position again would take back a gap that was recorded after it.
        if self.marked != Some(self.position) {
            self.mark(Some(self.position));
        }
    }

    /// Closes the subscribers and empties the store, so that the buffer is loaded again.
    pub fn start_over(&mut self, reason: &str) {
        self.unload();
        self.has_started_over = true;
        self.close_subscribers(reason);
    }

    fn unload(&mut self) {
        self.mark(None);
        (self.position, self.is_following, self.starts_anew) = (START, false, true);
        (self.known_loss, self.keyed, self.expired_keys) = (None, None, 0);
    }

    /// Records a gap that the links do not show, so the next message's link must not close it.
    fn distrust(&mut self, reason: &str) {
        self.record_gap(reason);
        self.starts_anew = false;
    }

    /// Records a gap between the position and the next message's link.
    fn record_gap(&mut self, reason: &str) {
        self.warn(reason);
        self.local.record_gap(self.channel.name());
        self.starts_anew = true;
    }

    fn close_subscribers(&self, reason: &str) {
        self.warn(reason);
        self.local.reset(self.channel.name());
    }

    fn warn(&self, reason: &str) {
        if self.has_subscribers() {
            let channel = self.channel.name();
            let message = format_args!("closing the subscribers of channel {channel}: {reason}");
            self.context.log(Level::Warn, message);
        }
    }

    fn mark(&mut self, position: Option<MessageId>) {
        self.marked = position;
        self.lease.mark(position);
    }
}
