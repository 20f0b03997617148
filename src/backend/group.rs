//! Groups whose channels a backend carries. A group knows only those that are in the local store.

use nchan_backend::Channel;
use nchan_store::{Key, Scan};

use super::Error;
use crate::delivery::{self, worker};
use crate::nginx::event::Slice;
use crate::nginx::now;

/// Deletes the group's channels, through their backends where they have one.
pub async fn delete_group(name: &[u8]) -> Result<(), Error> {
    let (mut scan, mut slice) = (Some(Scan::default()), Slice::start());
    while let Some(from) = scan {
        let mut carried = Vec::new();
        let is_carried = |key: Key<'_>| {
            let mut backends = delivery::main().backends.iter();
            let backend = backends.find(|backend| backend.space() == key.space);
            backend
                .map(|backend| carried.push((backend, key.id.to_vec())))
                .is_some()
        };
        scan = worker().delete_group_except(name, from, now(), is_carried);
        let replies = carried
            .iter()
            .map(|(backend, id)| backend.delete(Channel { group: name, id }));
        for reply in replies.collect::<Vec<_>>() {
            reply.await?;
        }
        slice.pace().await;
    }
    Ok(())
}
