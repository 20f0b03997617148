//! One call of a script for a batch of publishes: its arguments, and what its reply says of each.

use std::rc::Rc;
use std::time::Duration;

use nchan_protocol::{IdempotencyKey, Label, Labels, MessageId};
use redis::Cmd;

use super::{Answer, Outbox, Publish, Purpose, Verdict};
use crate::interface::Error;
use crate::redis::call::Call;
use crate::redis::payload::Decoder;
use crate::redis::routes::is_same_server;
use crate::redis::script::Script;
use crate::redis::session::Session;
use crate::redis::settings::Mode;
use crate::redis::stats::Kind;

/// C nchan reads tags as 16 signed bits.
const LAST_TAG: u32 = 32_767;

impl Outbox {
    pub(super) async fn attempt(
        &self,
        batch: &[Publish],
        since: Duration,
    ) -> Result<Answer, Error> {
        let (pool, settings) = (&self.pool, &self.pool.context.settings);
        let is_stored = settings.mode != Mode::NoStore;
        let call = Call {
            is_repeatable: is_stored || !settings.fast_publish,
            ..Call::new(Kind::Publish, batch[0].key.slot(), since)
        };
        let number = self.next_number();
        let build = |master: &Rc<Session>, silent: Option<&Session>| {
            self.command(batch, number, call, master, silent)
        };
        let (reply, master) = pool.run_on_master(call, build).await?;
        let verdicts = pool.decode(&reply, |mut reply| {
            reply.array()?;
            let mut verdicts = Vec::with_capacity(batch.len());
            for run in batch.chunk_by(Publish::runs_with) {
                self.read_run(&mut reply, &master, run, &mut verdicts)?;
            }
            Some(verdicts)
        })?;
        Ok(Answer { verdicts, master })
    }

    /// See `batch.lua`. `silent` is a master that has left this batch unanswered.
    fn command(
        &self,
        batch: &[Publish],
        number: u64,
        call: Call,
        master: &Session,
        silent: Option<&Session>,
    ) -> Cmd {
        let (pool, first) = (&self.pool, &batch[0]);
        let (settings, worker) = (&pool.context.settings, &pool.context.worker_id);
        let script = match settings.mode {
            Mode::Distributed => Script::Publish,
            Mode::Backup => Script::Copy,
            Mode::NoStore => Script::Announce,
        };
        let has_receipt = call.is_repeatable && settings.mode != Mode::Backup;
        let (namespace, worker) = worker.split_at(settings.namespace.len());
        let receipt = match (has_receipt, pool.is_cluster()) {
            (false, _) => Vec::new(),
            (true, true) => [first.key.as_bytes(), b":receipt:", worker].concat(),
            (true, false) => [namespace, b"nchan:receipt:", worker].concat(),
        };
        let attempted = match silent.filter(|_| has_receipt) {
            None => "",
            Some(silent) if is_same_server(silent, master) => "here",
            Some(_) => "elsewhere",
        };
        let predecessor_id = master.predecessor_id.get();
        let mut command = pool.script(script, &first.key);
        command.arg(receipt).arg(number).arg(attempted);
        match settings.mode {
            Mode::NoStore => command.arg(master.term()),
            _ => command.arg(master.identity().short_name()),
        };
        command.arg(pool.recent_key(call.slot));
        let highest = self
            .highest_ids
            .borrow()
            .get(&self.shard_of(call.slot))
            .copied();
        command.arg(highest.unwrap_or_default().max(predecessor_id).to_string());
        command.arg(predecessor_id.time).arg(settings.inline_limit);
        for run in batch.chunk_by(Publish::runs_with) {
            if let Some((key, is_final)) = run[0].conditions() {
                let digests = key.map(|key| digests(key, Labels::new(run[0].parts()[3])));
                command
                    .arg("")
                    .arg(digests.unwrap_or_default())
                    .arg(is_final);
            }
            command.arg(run[0].key.as_bytes()).arg(run.len());
            // See `Batch.buffer_length`.
            match run[0].keeps_longer {
                true => command.arg(format!("+{}", run[0].buffer_length)),
                false => command.arg(run[0].buffer_length),
            };
            command.arg(run[0].timeout);
            for publish in run {
                let [body, content_type, event, labels] = publish.parts();
                command.arg(body).arg(content_type).arg(event);
                // See `Batch.options`.
                match labels {
                    [] => command.arg(publish.deflate),
                    labels => command.arg([&[b'0' + u8::from(publish.deflate)], labels].concat()),
                };
                if let Purpose::Copy(place) = publish.purpose {
                    command
                        .arg(place.id.to_string())
                        .arg(place.previous.to_string());
                    command.arg(place.follows_gap).arg(place.keys.count);
                    command.arg(place.keys.expires.saturating_sub(IdempotencyKey::LIFETIME));
                }
            }
        }
        command
    }

    /// A run's reply is an error text, empty if none, then the info after its first message.
    fn read_run(
        &self,
        reply: &mut Decoder,
        master: &Session,
        run: &[Publish],
        verdicts: &mut Vec<Verdict>,
    ) -> Option<()> {
        let mut outcome = match reply.bytes()? {
            [] => Ok(reply.info()?),
            b"REPEATED" => Err(Error::Repeated(reply.info()?)),
            b"TOOMANYKEYS" => Err(Error::TooManyKeys),
            b"ENDED" => Err(Error::Ended),
            text if let Some(wait) = text.strip_prefix(b"EARLY ") => {
                let wait = Duration::from_millis(str::from_utf8(wait).ok()?.parse().ok()?);
                verdicts.extend(run.iter().map(|_| Verdict::Early(wait)));
                return Some(());
            }
            error => Err(self.pool.refusal(master, &String::from_utf8_lossy(error))),
        };
        for publish in run {
            verdicts.push(Verdict::Done(outcome));
            if self.accepted.is_some()
                && let Ok(info) = &mut outcome
            {
                // A count above the publisher's length is that of a longer buffer, which was kept.
                info.messages += u64::from(info.messages < publish.buffer_length.into());
                info.last_id = successor(info.last_id);
            }
        }
        Some(())
    }
}

/// See `Once.publish`.
fn digests(key: IdempotencyKey, labels: Labels) -> Vec<u8> {
    match labels.original_key().zip(labels.get(Label::Channel)) {
        Some((original, source)) => {
            let lasting = original.for_copy(source, MessageId::default());
            [format!("{key}{lasting}").as_bytes(), source].concat()
        }
        None => key.to_string().into(),
    }
}

fn successor(MessageId { time, tag }: MessageId) -> MessageId {
    match tag {
        ..LAST_TAG => MessageId { time, tag: tag + 1 },
        _ => MessageId {
            time: time.saturating_add(1),
            tag: 0,
        },
    }
}
