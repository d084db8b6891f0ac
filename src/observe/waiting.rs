//! Waiting for a message to get somewhere, whichever instance takes it there.
//!
//! All of an instance's waiters share one poll, so none holds a database connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::{
    model::{Status, limits},
    runtime::{
        batch::{self, Batches, Submitter, Weights},
        job::{Job, Run},
    },
    store::{self, Store},
};

/// Between polls, so that waiters gather. Also the least that one of them waits.
const POLL_GAP: Duration = Duration::from_millis(5);
/// A waiter asks less often as it ages, down to this.
const LONGEST_GAP: Duration = Duration::from_millis(500);

#[derive(
    Debug, Clone, Copy, PartialEq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Published,
    Consumed,
}

impl Goal {
    /// Whether a message has got there, or has ended without.
    fn is_settled_by(self, status: Status) -> bool {
        !matches!(status, Status::Scheduled | Status::Pending | Status::Unroutable)
            && (status != Status::Published || self == Self::Published)
    }
}

/// `None` if the message is gone.
type Polled = store::Result<Option<Status>>;

pub struct Waiters {
    places: Semaphore,
    poll: Submitter<Uuid, Polled>,
    stop: CancellationToken,
}

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    goal: Goal,
    patience: Duration,
    _place: SemaphorePermit<'a>,
}

impl Waiters {
    pub fn new(store: Store, stop: CancellationToken) -> (Self, Poller) {
        let (poll, batches) =
            batch::channel(Weights { batch: limits::WAITERS, queue: 2 * limits::WAITERS });
        (Self { places: Semaphore::new(limits::WAITERS), poll, stop }, Poller { store, batches })
    }

    /// `None` if too many are waiting.
    pub fn join(&self, goal: Goal, patience: Duration) -> Option<Waiter<'_>> {
        Some(Waiter { waiters: self, goal, patience, _place: self.places.try_acquire().ok()? })
    }
}

impl Waiter<'_> {
    /// The last status seen. Neither a timeout, nor a stop, nor an outage is an error.
    pub async fn follow(self, id: Uuid, mut status: Status) -> Status {
        let started = Instant::now();
        let polling = async {
            while !self.goal.is_settled_by(status) {
                // Whole steps, so that old waiters wake together and share their polls.
                let gap = (started.elapsed() / 4).clamp(POLL_GAP, LONGEST_GAP).as_millis() as u64;
                let step = gap.next_power_of_two();
                sleep(Duration::from_millis(
                    step - chrono::Utc::now().timestamp_millis() as u64 % step,
                ))
                .await;
                match self.waiters.poll.submit(id, 1).await {
                    Ok(Ok(Some(now))) => status = now,
                    Ok(Ok(None)) => return,
                    Ok(Err(_)) | Err(_) => {}
                }
            }
        };
        self.waiters.stop.run_until_cancelled(timeout(self.patience, polling)).await;
        status
    }
}

/// The job that reads the statuses of all waiters' messages at once.
pub struct Poller {
    store: Store,
    batches: Batches<Uuid, Polled>,
}

impl Job for Poller {
    fn name(&self) -> &'static str {
        "waiting"
    }

    async fn wait(&mut self, run: &Run) {
        self.batches.wait(run).await;
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        let (ids, replies) = self.batches.take();
        let statuses = self.store.statuses(&ids).await;
        batch::answer(replies, statuses)?;
        Ok(POLL_GAP)
    }
}
