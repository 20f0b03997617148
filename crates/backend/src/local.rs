//! What a backend needs from this server's store, which all workers share.

use nchan_protocol::{ChannelInfo, IdempotencyKey, Message, MessageId};
use nchan_store::{FeedOrder, FeedState, KeySource};

use crate::interface::{Channel, Error, Publication};

/// Takes a channel, a key with its answer, and the key's last second.
pub type KeyVisitor<'a> = dyn FnMut(Channel, (IdempotencyKey, ChannelInfo), u32) + 'a;

/// One backend's channels in the local store.
pub trait Local {
    /// Adds a message and wakes its subscribers. Without an `id` the store assigns one.
    /// An `id` that is not above the channel's last is ignored.
    fn append(
        &self,
        channel: Channel,
        id: Option<MessageId>,
        publication: &Publication,
    ) -> Result<ChannelInfo, Error>;

    /// Like [`Local::append`], where the store has the last word: it assigns the id, and refuses a
    /// repeated key or a channel that has ended.
    fn publish(&self, channel: Channel, publication: &Publication) -> Result<ChannelInfo, Error>;

    /// For a channel that takes [`Local::publish`], once its buffer has been appended: during a
    /// hand-over, the other stores get all of it. Publishes and deletes reach them by themselves.
    fn share(&self, channel: Channel);

    /// The second of an id that the store would assign now. After a quick restart, or once the time of
    /// day has been set back, that is ahead of the host's clock.
    fn second(&self) -> u32;

    /// See [`nchan_store::Worker::check_key`] and [`nchan_store::Worker::check_room_for_key`].
    fn check_key(&self, channel: Channel, key: IdempotencyKey) -> Result<(), Error>;

    /// The answer that the key has had, if it still counts. Unlike [`Local::check_key`], this does not
    /// ask whether there is room for it.
    fn find_key(&self, channel: Channel, key: IdempotencyKey) -> Option<ChannelInfo>;

    /// See [`nchan_store::Worker::remember_key`]. A failure is logged, and gives `false`.
    fn remember_key(
        &self,
        channel: Channel,
        seen: (IdempotencyKey, ChannelInfo),
        expires: u32,
        source: KeySource,
    ) -> bool;

    fn forget_keys(&self, channel: Channel);

    /// See [`nchan_store::Worker::scan_keys`].
    fn scan_keys(&self, cursor: usize, visit: &mut KeyVisitor) -> Option<usize>;

    /// See [`nchan_store::Worker::set_ended`].
    fn set_ended(&self, channel: Channel, has_ended: bool);

    /// Refuses a message that [`Local::append`] would have no room for at present.
    fn check_room(&self, channel: Channel, message: &Message) -> Result<(), Error>;

    fn state(&self, channel: Channel) -> FeedState;

    /// Passes each buffered message's id and body to `visit`, oldest first.
    fn read(&self, channel: Channel, visit: &mut dyn FnMut(MessageId, &[u8]));

    /// Notes that the feed is about to bring `id`, so that a subscriber who comes after the
    /// publisher's answer can wait for it. Gives the channel's local subscriber count.
    fn expect(&self, channel: Channel, id: MessageId) -> u64;

    /// The right to feed the channel, unless some worker has it.
    fn lease(&self, channel: Channel) -> Result<Option<Box<dyn Lease>>, Error>;

    /// Keeps only the newest `length` messages for new subscribers.
    fn trim(&self, channel: Channel, length: u32);

    /// Empties the channel, and ends its subscribers with 410. Any id may come next.
    fn delete(&self, channel: Channel);

    /// Empties the channel, and closes its subscribers so that they resume. Any id may come next.
    fn reset(&self, channel: Channel);

    /// Messages are missing after the channel's last. Its subscribers get what came before, and are
    /// closed; a resume from before the gap gets a notice. The buffer stays.
    fn record_gap(&self, channel: Channel);

    /// Has the channel's subscribers in all workers answer an inquiry.
    fn inquire(&self, channel: Channel, inquiry: u64);

    /// Whether a reload has started newer workers on this store.
    fn has_successors(&self) -> bool;
}

/// Ends when dropped or when its worker dies; [`crate::Backend::feed_ended`] follows.
/// It outlasts [`Local::delete`] and [`Local::reset`].
pub trait Lease {
    /// Tells all workers how far the feed has got: `None` until subscribers may join.
    fn mark(&self, position: Option<MessageId>);

    /// See [`nchan_store::Worker::follows`].
    fn follows(&self, previous: MessageId);

    /// See [`nchan_store::Worker::set_clock`].
    fn set_clock(&self, second: u32);

    /// See [`nchan_store::Worker::set_order`].
    fn set_order(&self, order: FeedOrder);
}
