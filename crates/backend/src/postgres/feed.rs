//! What the listening worker does with each notification.

use std::collections::BTreeMap;
use std::rc::Rc;

use nchan_protocol::{ChannelInfo, Labels, Message};

use super::channels::Channels;
use super::clock::{StreamClock, message_id};
use super::context::{Context, Trouble};
use super::control::{ControlMessage, Header, Marker};
use super::format::{Format, unflag};
use super::ipc::ToWorker;
use super::once::{self, Unfollowed};
use super::reassembly::{Loss, ReassemblyBuffer};
use super::socket::Notification;
use super::transfer::Transfer;
use crate::interface::{Channel, Error, Publication};

const ABANDONED: &str = "its sender abandoned it before the last segment";
const LACKING: &str = "there was no room for an idempotency key, so a message may come again";
const UNFLAGGED: &str = "it is malformed for nchan_postgres_format segmented";

pub struct Feed {
    context: Rc<Context>,
    pub channels: Channels,
    pub reassembly: ReassemblyBuffer,
    pub clock: StreamClock,
    /// Whether the clock should be set soon: ids are being given, or servers may disagree on it.
    pub needs_marker: bool,
    /// By a marker's id, the names that were listened to in its transaction.
    pub starting: BTreeMap<u64, Vec<String>>,
    pub transfer: Rc<Transfer>,
    /// The last notification, if it was a header, with its sender.
    header: Option<(i32, Header)>,
    unfollowed: Unfollowed,
}

impl Feed {
    pub fn new(context: Rc<Context>) -> Self {
        Self {
            channels: Channels::new(context.clone()),
            transfer: Rc::new(Transfer::new(context.clone())),
            context,
            reassembly: ReassemblyBuffer::default(),
            clock: StreamClock::default(),
            needs_marker: false,
            starting: BTreeMap::new(),
            header: None,
            unfollowed: Unfollowed::default(),
        }
    }

    /// The payload of a marker with this id.
    pub fn marker(&self, id: u64) -> String {
        ControlMessage::Marker(self.clock.marker(id, self.context.host.wall_clock())).encode()
    }

    pub fn expire_segments(&mut self) {
        let context = &self.context;
        self.reassembly
            .expire(context.host.now(), |name| skip(context, name, ABANDONED));
    }

    /// Stops feeding the channel at this index, but goes on counting its headers.
    pub fn suspend(&mut self, index: usize) {
        if let Some((name, position)) = self.channels.suspend(index) {
            let header = self.header.take_if(|(_, header)| header.name == name);
            self.unfollowed.count_from(name, position);
            if let Some((_, header)) = header {
                self.unfollowed.hear(&self.context, &self.clock, header);
            }
        }
    }

    /// For a notification that comes between a newcomer's `Hello` and this server's offer of keys. If
    /// it is a retry, the newcomer may deliver it, also to a subscriber who had the first attempt here
    /// and resumes there. So the gap comes now, while every id is too old to resume from there.
    pub fn foresee(&mut self, notification: &Notification) {
        let context = &self.context;
        if notification.name == context.control_channel
            && let Some(ControlMessage::Header(header)) =
                ControlMessage::decode(&notification.payload)
            && (once::is_repeat(context, &header) || once::may_be_unknown_repeat(context, &header))
            && let Some(entry) = self.channels.get(&header.name).filter(|it| it.is_fed())
        {
            let channel = entry.request.channel();
            context.report_gap(
                channel,
                "a retry came before a new server had the idempotency keys",
            );
            entry.make_gap(&*context.local);
        }
    }

    /// Acts on a notification. If it is a marker, gives its id.
    pub fn hear(&mut self, notification: &Notification) -> Option<u64> {
        let Notification {
            sender,
            name,
            payload,
        } = notification;
        let (header, name) = (self.header.take(), str::from_utf8(name).ok()?);
        if name != self.context.control_channel {
            let header = header.filter(|(from, header)| from == sender && header.name == name);
            self.take(*sender, name, payload, header.map(|(_, header)| header));
            return None;
        }
        let (context, local) = (&self.context, &self.context.local);
        match ControlMessage::decode(payload) {
            Some(ControlMessage::Header(header)) => match self.channels.get(&header.name) {
                Some(entry) if entry.is_fed() => self.header = Some((*sender, header)),
                _ => {
                    self.transfer.note_header(&header);
                    self.unfollowed.hear(context, &self.clock, header);
                }
            },
            Some(ControlMessage::Delete { name, request }) => {
                once::forget(context, &name);
                self.transfer.note_delete(&name);
                let before = self.channels.get(&name).map(|entry| {
                    let before = local.state(entry.request.channel()).info;
                    local.delete(entry.request.channel());
                    before
                });
                let receipt = ToWorker::Receipt(request.number, before.unwrap_or_default());
                context.ipc.write(request.worker, &receipt);
            }
            Some(ControlMessage::Inquire { name, inquiry, .. }) => {
                if let Some(entry) = self.channels.get(&name) {
                    local.inquire(entry.request.channel(), inquiry);
                }
            }
            Some(ControlMessage::Marker(marker)) => {
                self.pass(&marker);
                return Some(marker.id);
            }
            None => skip(context, name, "that channel is for nginx's own use"),
        }
        None
    }

    fn pass(&mut self, marker: &Marker) {
        self.unfollowed = Unfollowed::default();
        self.needs_marker = !self.clock.advance(marker, self.context.host.wall_clock());
        for name in self.starting.remove(&marker.id).unwrap_or_default() {
            self.clock.is_in_use = true;
            self.channels.start(name, self.clock.time);
        }
    }

    /// Every message takes an id, even one that is dropped or lost here, so that all servers count alike.
    fn take(&mut self, sender: i32, name: &str, payload: &[u8], header: Option<Header>) {
        let (context, settings) = (&self.context, &self.context.settings);
        let Some(entry) = self.channels.get(name).filter(|entry| entry.is_fed()) else {
            return;
        };
        let joined;
        let message = match settings.format {
            Format::Plain => Ok(Message {
                body: payload,
                ..Message::default()
            }),
            Format::Segmented if !matches!(payload, [] | [b'!' | b'@' | b'#' | b'$', ..]) => {
                return skip(context, name, UNFLAGGED);
            }
            Format::Segmented => {
                let (limit, abandoned) =
                    (settings.max_message_size, || skip(context, name, ABANDONED));
                joined = self
                    .reassembly
                    .push((sender, name), payload, limit, abandoned);
                match joined.as_ref().map(|it| it.as_deref().map(unflag)) {
                    None => return,
                    Some(Ok(Some(message))) if message.body.len() <= limit => Ok(message),
                    Some(Ok(Some(_))) => Err(Loss::Oversized),
                    Some(Ok(None)) => Err(Loss::Malformed),
                    Some(Err(&loss)) => Err(loss),
                }
            }
        };
        let publication = message.and_then(|message| match &header {
            None => Ok(Publication::new(message, entry.request.retention)),
            Some(header) if header.length != message.body.len() => Err(Loss::Malformed),
            Some(Header {
                content_type,
                event,
                retention,
                labels,
                keeps_longer,
                ..
            }) => Ok(Publication {
                keeps_longer: *keeps_longer,
                ..Publication::new(
                    Message {
                        content_type,
                        event,
                        labels: Labels::new(labels),
                        ..message
                    },
                    *retention,
                )
            }),
        });

        let report_gap = |channel: Channel, reason| {
            context.report_gap(
                channel,
                format_args!("dropped a message on {name:?}: {reason}"),
            )
        };
        let Some(position) = self.clock.next_after(entry.position) else {
            report_gap(
                entry.request.channel(),
                "half a million came at once, and there is no id left for it",
            );
            return self.channels.restart(name);
        };
        (entry.position, self.needs_marker) = (position, true);
        if let Some(header) = &header
            && let Err(refusal) = once::judge(context, header)
        {
            if let Error::Repeated(first) = refusal
                && once::is_disputed(context, header, first.last_id, &self.clock)
            {
                report_gap(
                    entry.request.channel(),
                    "it repeats a key that its own server lacks, or that a DELETE may have voided",
                );
                entry.make_gap(&*context.local);
            }
            let receipt = match refusal {
                Error::Repeated(answer) => ToWorker::Repeated(header.request.number, answer),
                _ => ToWorker::Ended(header.request.number),
            };
            return context.ipc.write(header.request.worker, &receipt);
        }
        if let Some(header) = &header
            && once::may_be_unknown_repeat(context, header)
        {
            context.report_gap(entry.request.channel(), LACKING);
            // The gap takes the even id before the message's.
            entry.position = position - 1;
            entry.make_gap(&*context.local);
            entry.position = position;
        }
        let channel = entry.request.channel();
        let stored = match publication {
            Ok(publication) => {
                let stored =
                    context
                        .local
                        .append(channel, Some(message_id(position)), &publication);
                stored.map_err(|_| {
                    report_gap(channel, "there is no room for it");
                    // An empty buffer leaves room for the next message.
                    context.local.reset(channel);
                })
            }
            Err(loss) => {
                report_gap(channel, loss.reason());
                context.local.record_gap(channel);
                Err(())
            }
        };
        let info = stored.unwrap_or_else(|()| {
            let info = context.local.state(channel).info;
            ChannelInfo {
                last_id: message_id(position),
                ..info
            }
        });
        if stored.is_err() {
            entry.open();
        }
        if let Some(header @ Header { request, .. }) = &header {
            once::note(context, header, info);
            context
                .ipc
                .write(request.worker, &ToWorker::Receipt(request.number, info));
        }
    }
}

/// Logs a payload that is no message, and so leaves no gap.
fn skip(context: &Context, name: &str, reason: &str) {
    context.complain(
        Trouble::BadPayload,
        format_args!("skipped a payload on {name:?}: {reason}"),
    );
}
