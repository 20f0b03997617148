//! One worker's share of a run: publishers and subscribers that have no sockets.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use nchan_benchmark::{Plan, Tally, sent_at};
use nchan_hub::Progress;
use nchan_protocol::Message;
use nchan_protocol::channel::Channels;
use nchan_protocol::transport::Transport;
use nchan_store::{Admission, Counter, ReadLimit, Retention};

use super::line::{Line, PLANS, Side, Stage};
use super::{SETTLING, STEP, microseconds};
use crate::backend;
use crate::config::Location;
use crate::config::message::DEFAULT_RETENTION;
use crate::delivery::{self, Notice, Subscriber, Subscription, mail, worker};
use crate::nginx::event::{Slice, doze};
use crate::nginx::executor::{Unfinished, spawn, start};
use crate::nginx::uptime;

/// How long past the end a publisher that is behind goes on.
const OVERTIME: Duration = Duration::from_secs(1);

/// Has this worker take part in every run from now on.
pub fn enlist() {
    if delivery::main().benchmarks.is_empty() {
        return;
    }
    start(async {
        loop {
            let mailbox = mail::open(PLANS, |plan| spawn(take_part(Plan::unpack(plan))).detach());
            doze(STEP).await;
            while mailbox.as_ref().is_ok_and(|it| it.is_open()) {
                doze(Duration::from_secs(1)).await;
            }
        }
    });
}

async fn take_part(plan: Plan) {
    let mut locations = delivery::main().benchmarks.iter().map(|block| block.get());
    let location = locations.find(|it| *it.benchmark.key == plan.location);
    let (Some(location), Ok(line)) = (location, Side::Crew.listen(&plan)) else {
        return;
    };
    let _unfinished = Unfinished::new();
    let mut share = Share {
        location,
        meter: Rc::new(Meter {
            plan,
            tally: RefCell::default(),
        }),
        channels: Vec::new(),
        listeners: Vec::new(),
    };
    let work = async {
        // The director notices a missing answer.
        let _ = share.work(&line).await;
        future::pending().await
    };
    let until_dismissed = async {
        while Side::Director.is_listening(&plan) {
            doze(STEP).await;
        }
    };
    future::or(until_dismissed, work).await;
    share.clean_up().await;
}

struct Meter {
    plan: Plan,
    tally: RefCell<Tally>,
}

impl Meter {
    fn time(&self) -> u64 {
        microseconds().saturating_sub(self.plan.init_time)
    }
}

struct Share {
    location: &'static Location,
    meter: Rc<Meter>,
    /// Those that this worker publishes to.
    channels: Vec<Channels>,
    listeners: Vec<Rc<Listener>>,
}

impl Share {
    async fn work(&mut self, line: &Line) -> Option<()> {
        let plan = self.meter.plan;
        let answer = |stage, letter: &[u8]| Side::Director.tell(&plan, stage, letter).ok();
        let own = (worker().slot() as u64).to_ne_bytes();
        answer(Stage::Roll, &own)?;
        let roll = line.next(Stage::Subscribe).await;
        let (slots, _) = roll.as_chunks();
        let rank = slots.iter().position(|slot| *slot == own)?;
        match self.subscribe(rank as u64, slots.len() as u64).await {
            Ok(()) => answer(Stage::Subscribe, b"")?,
            Err(error) => {
                return answer(
                    Stage::Subscribe,
                    format!("cannot subscribe: {error:?}").as_bytes(),
                );
            }
        }
        line.next(Stage::Run).await;
        let end = uptime() + plan.load.duration();
        self.publish(end + OVERTIME).await;
        doze((end + SETTLING).saturating_sub(uptime())).await;
        answer(Stage::Run, &self.meter.tally.borrow().pack())
    }

    /// Unless they are spread, a channel's publisher and subscribers are all in one worker.
    async fn subscribe(&mut self, rank: u64, workers: u64) -> Result<(), backend::Error> {
        let (plan, settings) = (self.meter.plan, &self.location.benchmark);
        let mut slice = Slice::start();
        for number in 0..plan.load.channels {
            let channel = Channels::one(b"", plan.channel_id(number).as_bytes());
            let is_here =
                |spreads: bool, turn: u64| (number + u64::from(spreads) * turn) % workers == rank;
            for turn in 0..plan.load.subscribers_per_channel {
                if is_here(*settings.spreads_subscribers, turn) {
                    // The metrics know only real transports.
                    let subscription = Subscription::open(Transport::WebSocket);
                    self.location
                        .join(
                            &subscription,
                            &channel,
                            None,
                            Admission::default(),
                            DEFAULT_RETENTION,
                        )
                        .await?;
                    let listener = Rc::new(Listener {
                        subscription,
                        meter: self.meter.clone(),
                    });
                    listener.subscription.report_to(listener.clone());
                    self.listeners.push(listener);
                }
                slice.pace().await;
            }
            if is_here(*settings.spreads_publishers, number / workers) {
                self.channels.push(channel);
            }
            slice.pace().await;
        }
        Ok(())
    }

    async fn publish(&self, deadline: Duration) {
        let (began, mut slice) = (uptime(), Slice::start());
        let schedule = self.meter.plan.load.schedule(self.channels.len());
        for (sequence, (due, channel)) in schedule.zip(self.channels.iter().cycle()).enumerate() {
            if uptime() > deadline {
                return;
            }
            if let Some(wait) = (began + due).checked_sub(uptime()) {
                doze(wait).await;
            }
            self.send(channel, sequence).await;
            slice.pace().await;
        }
    }

    async fn send(&self, channel: &Channels, sequence: usize) {
        let meter = self.meter.clone();
        let retention = Retention {
            messages: meter.plan.buffer_length,
            seconds: meter.plan.message_timeout,
        };
        let sent = meter.time();
        let message = Message {
            body: &meter.plan.body(sent, sequence),
            ..Message::default()
        };
        meter.tally.borrow_mut().sent += 1;
        let receipt = self.location.publish(channel, message, retention).await;
        // The next message does not wait for a backend's answer to this one.
        start(async move {
            if let Ok(receipt) = receipt
                && receipt.settle().await.is_ok()
            {
                worker().count(Counter::Published, 1);
                let latency = meter.time().saturating_sub(sent);
                meter
                    .tally
                    .borrow_mut()
                    .publishing
                    .saturating_record(latency);
            } else {
                meter.tally.borrow_mut().failed += 1;
            }
        });
    }

    async fn clean_up(self) {
        let mut slice = Slice::start();
        for listener in self.listeners {
            listener.subscription.close();
            slice.pace().await;
        }
        for channel in self.channels {
            // A backend that is down has its own expiry.
            if self.location.delete(&channel).await.is_err() {
                return;
            }
            slice.pace().await;
        }
    }
}

struct Listener {
    subscription: Subscription,
    meter: Rc<Meter>,
}

impl Subscriber for Listener {
    fn notify(self: Rc<Self>, _: Notice) {
        let limit = ReadLimit {
            messages: 1024,
            bytes: 256 << 10,
        };
        let progress = self.subscription.read(limit, |_, run, range| {
            let (time, latencies) = (
                self.meter.time(),
                &mut self.meter.tally.borrow_mut().delivery,
            );
            for sent in range.filter_map(|index| sent_at(run.message(index).body)) {
                latencies.saturating_record(time.saturating_sub(sent));
            }
        });
        match progress {
            Progress::CaughtUp => {}
            Progress::Behind => self.subscription.wake(),
            Progress::Ended { .. } => self.subscription.close(),
        }
    }
}
