//! The publishers' closed loop: each sends again as soon as it has its answer.

use std::time::Instant;

use anyhow::Result;

use super::client::{Client, Role};
use super::{Load, TIME_LIMIT, dial, nanoseconds, reset_at_close};
use crate::wire::Publishing;

impl Load<'_> {
    /// Publishes `count` messages, to each channel in turn, and waits for every answer and delivery.
    pub fn publish(&mut self, count: u32) -> Result<()> {
        let publishers = self.row.publishers;
        let share = |index| count / publishers + u32::from(index < count % publishers);
        let mut shares: Vec<_> = (0..publishers).map(share).collect();
        let mut body = Vec::new();
        let start = Instant::now();
        self.run(|load| {
            if start.elapsed() > TIME_LIMIT {
                return Ok(true);
            }
            for (index, share) in shares.iter_mut().enumerate() {
                load.top_up(index, share, &mut body)?;
            }
            load.ping_if_due()?;
            Ok(shares.iter().all(|&share| share == 0) && load.shared.verifier.owed() == 0)
        })
    }

    /// Has a publisher send as much of its `share` as its pipeline and the row's window allow.
    fn top_up(&mut self, index: usize, share: &mut u32, body: &mut Vec<u8>) -> Result<()> {
        let (row, epoch, verifier) = (self.row, self.epoch, &mut self.shared.verifier);
        let Some(Client {
            socket,
            output,
            hung_up,
            role: Role::Publisher { unanswered },
            ..
        }) = &mut self.clients[index]
        else {
            unreachable!("publishers come first, and stay");
        };
        let is_bound = row.publishing == Publishing::WebSocket;
        let pipelined = is_bound || (row.pipeline > 1 && row.publishing != Publishing::Batch);
        let (start, mut now) = (output.len(), None);
        while *share > 0 && unanswered.len() < row.pipeline {
            let channel = if pipelined {
                index as u32
            } else {
                verifier.published() % row.channels
            };
            let audience = u64::from(verifier.audience(channel));
            if row
                .window
                .is_some_and(|window| verifier.owed() + audience > window * audience)
            {
                break;
            }
            let now = *now.get_or_insert_with(|| nanoseconds(epoch));
            unanswered.push_back(verifier.publish(channel, pipelined, now, body));
            row.publishing.encode(channel, body, output)?;
            self.shared.unanswered += 1;
            *share -= 1;
        }
        if now.is_some() {
            row.publishing.finish(start, output);
            if row.publishing == Publishing::Pusher {
                reset_at_close(socket);
                *socket = dial(&self.poll, self.ports.publish, None, index)?;
                *hung_up = false;
            }
            socket.flush(output)?;
        }
        Ok(())
    }
}
