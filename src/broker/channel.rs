//! Reading a channel's state, and deleting it.

use nchan_protocol::ChannelInfo;

use super::admit::Admitted;
use super::backend::{self, each, health::timed, key_of};
use super::budget;
use super::caller::Caller;
use super::failure::Failure;
use super::{copies, events, storage, wildcard};
use crate::nginx::executor::Slice;
use crate::nginx::now;
use crate::worker::{caught_up, change};

/// `None` unless there is just one channel, and it exists.
pub async fn info(admitted: &Admitted) -> Result<Option<ChannelInfo>, Failure> {
    let location = admitted.location;
    let channels = &*wildcard::logs(location, &admitted.channels);
    let Some(channel) = each(channels).next().filter(|_| channels.len() == 1) else {
        return Ok(None);
    };
    match backend::of(location) {
        Some(backend) => Ok(timed(location, backend.info(channel)).await?),
        None => Ok(caught_up().info(key_of(location, channel), now())),
    }
}

/// Gives the state from just before; `None` if there is just one channel, and it did not exist.
pub async fn delete(
    caller: &impl Caller,
    admitted: &Admitted,
) -> Result<Option<ChannelInfo>, Failure> {
    let location = admitted.location;
    let channels = &*wildcard::logs(location, &admitted.channels);
    let mut deleted = Vec::new();
    if let Some(backend) = backend::of(location) {
        let budget = caller.own_request().and_then(budget::of_stream);
        let delete = |channel| timed(location, backend.delete(channel));
        let found = budget::ask_for_each(budget.as_deref(), each(channels), delete).await?;
        deleted.extend(found.into_iter().flatten());
        copies::void_keys(location, backend, budget.as_deref(), each(channels)).await;
    } else {
        let mut slice = Slice::start();
        for channel in each(channels) {
            slice.pace().await;
            let key = key_of(location, channel);
            deleted.extend(change(|worker| worker.delete(key, now())));
        }
        storage::confirm_changes().await?;
    }
    events::emit(location, caller, events::DELETE);
    if channels.len() == 1 {
        return Ok(deleted.pop());
    }
    let all = deleted
        .into_iter()
        .fold(ChannelInfo::default(), ChannelInfo::merge);
    Ok(Some(ChannelInfo { messages: 0, ..all }))
}
