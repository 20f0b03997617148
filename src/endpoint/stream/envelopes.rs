//! A stream's messages and gap notices, in JSON envelopes.

use nchan_hub::{Batch, Deflate, Framing, Progress};
use nchan_protocol::transport::Encoding;
use nchan_protocol::{Message, envelope};

use super::Stream;
use super::turn::TURN;
use crate::backend;

impl Stream {
    #[inline]
    pub(super) fn has_envelopes(&self) -> bool {
        *self.location.envelope.json || self.commands().is_some()
    }

    /// Like `gather`.
    #[inline(never)]
    pub(super) fn gather_envelopes(&self, batch: &mut Batch) -> Progress {
        if let Some(commands) = self.commands() {
            return self.gather_for_commands(commands, batch);
        }
        let Some(channels) = &self.channels else {
            return Progress::CaughtUp;
        };
        let name = |slot| channels.ids().nth(slot).unwrap_or_default();
        let gaps = self.extras.as_ref().map(|extras| extras.gaps.take());
        for slot in gaps.unwrap_or_default() {
            self.write_notice(&envelope::gap(name(slot.into())), batch.buffer());
        }
        self.read_envelopes(batch, |slot| (name(slot), slot))
    }

    /// For each slot, `describe` gives the client's name for the channel, and its slot in the trail.
    pub(super) fn read_envelopes<'a>(
        &self,
        batch: &mut Batch,
        describe: impl Fn(usize) -> (&'a [u8], usize),
    ) -> Progress {
        let framing = Framing {
            encoding: self.encoding(),
            boundary: self.boundary(),
        };
        let is_compressed = matches!(framing.encoding, Encoding::WebSocket { deflate: true, .. });
        let deflate = is_compressed.then_some::<Deflate>(|body| backend::deflate(body, true));
        let mut trail = self.trail.borrow_mut();
        self.subscription.read(TURN, |slot, run, range| {
            let (name, slot) = describe(slot);
            let run = run.enveloped(name, deflate);
            batch.push_messages(framing, &mut trail, slot, &run, range);
            self.has_delivered.set(true);
            self.note_activity();
        })
    }

    pub(super) fn write_notice(&self, body: &[u8], out: &mut Vec<u8>) {
        let notice = Message {
            body,
            content_type: envelope::CONTENT_TYPE,
            ..Message::default()
        };
        self.encoding().notice(&notice, out);
        if let Some(boundary) = self.boundary() {
            boundary.delimiter(out);
        }
    }
}
