//! Messages in JSON envelopes, made once for all readers who know their channel by one name.

use std::rc::Rc;

use nchan_protocol::{Message, envelope};

use crate::Messages;

/// Clients may choose the names, so a run keeps its envelopes for no more than this many.
const MAX_NAMES: usize = 8;

/// Compresses a body for WebSocket subscribers.
pub type Deflate = fn(&[u8]) -> Vec<u8>;

pub(crate) struct Enveloped {
    channel: Box<[u8]>,
    is_compressed: bool,
    pub messages: Rc<Messages>,
}

impl Messages {
    /// The same messages, each with its envelope as its body. With `deflate`, those that were
    /// stored compressed are compressed again.
    pub fn enveloped(&self, channel: &[u8], deflate: Option<Deflate>) -> Rc<Messages> {
        let mut known = self.envelopes.borrow_mut();
        let is_compressed = deflate.is_some();
        let is_wanted =
            |it: &&Enveloped| *it.channel == *channel && it.is_compressed == is_compressed;
        if let Some(found) = known.iter().find(is_wanted) {
            return found.messages.clone();
        }
        let messages = Rc::new(self.wrap(channel, deflate));
        known.truncate(MAX_NAMES - 1);
        known.push(Enveloped {
            channel: channel.into(),
            is_compressed,
            messages: messages.clone(),
        });
        messages
    }

    fn wrap(&self, channel: &[u8], deflate: Option<Deflate>) -> Messages {
        let mut body = Vec::new();
        Messages::new(self.rewritten(|id, message, replace| {
            body.clear();
            envelope::write_message(channel, id, &message, &mut body);
            let deflate = deflate.filter(|_| !message.deflated.is_empty());
            replace(Message {
                body: &body,
                content_type: envelope::CONTENT_TYPE,
                event: b"",
                deflated: &deflate.map_or_else(Vec::new, |deflate| deflate(&body)),
            });
        }))
    }
}
