//! One copy of a request on which many channel names are judged in turn. Rolling its variables back
//! costs far less than a new copy for each.

use std::rc::Rc;

use super::context::Context;
use crate::config::Location;
use crate::nginx::checkpoint::Checkpoint;
use crate::nginx::{DetachedRequest, Request};

/// How many names share one copy, whose pool grows with each.
const USES: usize = 256;

#[derive(Default)]
pub struct ReusedRequest {
    copy: Option<DetachedRequest>,
    uses: usize,
}

impl ReusedRequest {
    /// A hook leaves more in a request than the values of variables, so its copy is not reused.
    pub fn suits(location: &Location) -> bool {
        location.hooks.authorize.is_none() && location.hooks.upstream.is_none()
    }

    /// A request that has worked out nothing for any other name. `new` makes a fresh copy.
    #[inline]
    pub fn for_name<E>(
        &mut self,
        location: &Location,
        name: &Rc<str>,
        new: impl FnOnce() -> Result<DetachedRequest, E>,
    ) -> Result<&Request, E> {
        let copy = match self.copy.take() {
            Some(copy) if self.uses < USES => {
                Checkpoint::roll_back(&copy);
                copy
            }
            used => {
                drop(used);
                let copy = new()?;
                // A copy that is not to be reused starts as used up.
                self.uses = if Self::suits(location) { 0 } else { USES };
                Checkpoint::set(&copy);
                copy
            }
        };
        self.uses += 1;
        Context::update(&copy, |context| {
            (context.command_channel, context.channels) = (Some(name.clone()), None);
        });
        Ok(self.copy.insert(copy))
    }

    /// The request for the latest name.
    pub fn latest(&self) -> Option<&Request> {
        self.copy.as_deref()
    }
}
