//! Leads the workers through one run, from the worker that has the client.

use std::time::Duration;

use futures_lite::future;
use nchan_benchmark::{Plan, Tally};
use nchan_store::Refusal;

use super::line::{Line, PLANS, Side, Stage};
use super::{SETTLING, STEP};
use crate::delivery::mail;
use crate::nginx::event::doze;

/// How long a worker may take to subscribe, and how late its tally may be.
const PATIENCE: Duration = Duration::from_secs(60);

/// Dropping it ends the run.
pub struct Director {
    plan: Plan,
    line: Line,
    workers: usize,
}

fn undeliverable(_: Refusal) -> String {
    "shared memory is full".into()
}

async fn within<T>(
    time: Duration,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    future::or(work, async {
        doze(time).await;
        Err("a worker did not answer".into())
    })
    .await
}

impl Director {
    /// Resolves once all subscribers have joined.
    pub async fn prepare(plan: Plan) -> Result<Self, String> {
        let line = Side::Director.listen(&plan).map_err(undeliverable)?;
        mail::send(PLANS, &plan.pack()).map_err(undeliverable)?;
        let next_slot = || async { Ok(line.next(Stage::Roll).await) };
        let mut roll = vec![within(PATIENCE, next_slot()).await?];
        // A worker that is too busy to answer soon is left out.
        while let Ok(slot) = within(STEP, next_slot()).await {
            roll.push(slot);
        }
        let director = Self {
            plan,
            line,
            workers: roll.len(),
        };
        within(
            PATIENCE,
            director.order(Stage::Subscribe, &roll.concat(), |problem| match problem {
                [] => Ok(()),
                _ => Err(String::from_utf8_lossy(problem).into()),
            }),
        )
        .await?;
        Ok(director)
    }

    pub async fn run(self) -> Result<Tally, String> {
        let mut all = Tally::default();
        let add = |tally: &[u8]| {
            all.add(tally);
            Ok(())
        };
        within(
            self.plan.load.duration() + SETTLING + PATIENCE,
            self.order(Stage::Run, b"", add),
        )
        .await?;
        Ok(all)
    }

    /// Passes each worker's answer to `take`.
    async fn order(
        &self,
        stage: Stage,
        order: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), String>,
    ) -> Result<(), String> {
        Side::Crew
            .tell(&self.plan, stage, order)
            .map_err(undeliverable)?;
        for _ in 0..self.workers {
            take(&self.line.next(stage).await)?;
        }
        Ok(())
    }
}
