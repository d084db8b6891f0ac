//! Waiting for a message to get somewhere, whichever instance takes it there.
//!
//! Waiters poll as any other caller does, so none holds a database connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::statuses::Statuses;
use crate::model::{Status, limits};

const SHORTEST_GAP: Duration = Duration::from_millis(5);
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

pub struct Waiters {
    places: Semaphore,
    statuses: Statuses,
    stop: CancellationToken,
}

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    goal: Goal,
    patience: Duration,
    _place: SemaphorePermit<'a>,
}

impl Waiters {
    pub fn new(statuses: Statuses, stop: CancellationToken) -> Self {
        Self { places: Semaphore::new(limits::WAITERS), statuses, stop }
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
                let gap =
                    (started.elapsed() / 4).clamp(SHORTEST_GAP, LONGEST_GAP).as_millis() as u64;
                let step = gap.next_power_of_two();
                sleep(Duration::from_millis(
                    step - chrono::Utc::now().timestamp_millis() as u64 % step,
                ))
                .await;
                match self.waiters.statuses.read(id).await {
                    Ok(Some(Ok((message, _)))) => status = message.status,
                    Ok(None) => return,
                    Ok(Some(Err(_))) | Err(_) => {}
                }
            }
        };
        self.waiters.stop.run_until_cancelled(timeout(self.patience, polling)).await;
        status
    }
}
