//! How a client's protocol writes lists, changes and counts.

use std::hash::Hash;

use bytes::Bytes;

use crate::member::Member;
use crate::roster::{Change, Members};

/// Writes whole frames for a client. Formats that hash alike must write alike.
pub trait Format: Hash + 'static {
    /// Whether its clients take a second list, in place of changes that they were too slow for.
    const CAN_LIST_AGAIN: bool;

    fn list(&self, members: Members<'_>, out: &mut Vec<u8>);
    fn change(&self, change: Change, member: &Member, out: &mut Vec<u8>);
    fn count(&self, count: usize, out: &mut Vec<u8>);
}

/// [`Format`] as a trait object.
pub(crate) trait Encode {
    fn can_list_again(&self) -> bool;
    fn encode_list(&self, members: Members<'_>) -> Bytes;
    fn encode_round(&self, changes: &[(Change, Member)]) -> Bytes;
    fn encode_count(&self, count: usize) -> Bytes;
}

impl<F: Format> Encode for F {
    fn can_list_again(&self) -> bool {
        F::CAN_LIST_AGAIN
    }

    fn encode_list(&self, members: Members<'_>) -> Bytes {
        written(|out| self.list(members, out))
    }

    fn encode_round(&self, changes: &[(Change, Member)]) -> Bytes {
        written(|out| {
            changes
                .iter()
                .for_each(|(it, who)| self.change(*it, who, out))
        })
    }

    fn encode_count(&self, count: usize) -> Bytes {
        written(|out| self.count(count, out))
    }
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut out = Vec::new();
    write(&mut out);
    out.into()
}
