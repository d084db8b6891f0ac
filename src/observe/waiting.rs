//! Waiting for a message to get somewhere, whichever instance takes it there.
//!
//! Waiters poll as any other caller does, so none holds a database connection.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::statuses::Statuses;
use crate::model::{DeliveryStatus, Message, Status, limits, subscription::Subscription};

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

/// Whether the message's delivery in this subscription has ended or died, or it will have none there.
fn is_settled_in(subscription: &Subscription, message: &Message) -> bool {
    use DeliveryStatus::{Consumed, Dead, Discarded, Expired};
    match message.deliveries.iter().find(|each| each.subscription == subscription.name) {
        Some(delivery) => matches!(delivery.status, Consumed | Dead | Discarded | Expired),
        // Such a message joins the subscription when it is first heard of there.
        None if subscription.is_bound_elsewhere() && message.published_at.is_some() => false,
        None => Goal::Published.is_settled_by(message.publish_status),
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
    /// Set if only this subscription's delivery is awaited.
    subscription: Option<Arc<Subscription>>,
    patience: Duration,
    _place: SemaphorePermit<'a>,
}

impl Waiters {
    pub fn new(statuses: Statuses, stop: CancellationToken) -> Self {
        Self { places: Semaphore::new(limits::WAITERS), statuses, stop }
    }

    /// `None` if too many are waiting.
    pub fn join(
        &self,
        goal: Goal,
        subscription: Option<Arc<Subscription>>,
        patience: Duration,
    ) -> Option<Waiter<'_>> {
        Some(Waiter {
            waiters: self,
            goal,
            subscription,
            patience,
            _place: self.places.try_acquire().ok()?,
        })
    }
}

impl Waiter<'_> {
    /// The last status seen. Neither a timeout, nor a stop, nor an outage is an error.
    pub async fn follow(self, id: Uuid, mut status: Status) -> Status {
        let started = Instant::now();
        let mut is_settled = self.subscription.is_none() && self.goal.is_settled_by(status);
        let polling = async {
            while !is_settled {
                // Whole steps, so that old waiters wake together and share their polls.
                let gap =
                    (started.elapsed() / 4).clamp(SHORTEST_GAP, LONGEST_GAP).as_millis() as u64;
                let step = gap.next_power_of_two();
                sleep(Duration::from_millis(
                    step - chrono::Utc::now().timestamp_millis() as u64 % step,
                ))
                .await;
                match self.waiters.statuses.read(id).await {
                    Ok(Some(Ok((message, _)))) => {
                        status = message.status;
                        is_settled = match &self.subscription {
                            Some(subscription) => is_settled_in(subscription, &message),
                            None => self.goal.is_settled_by(status),
                        };
                    }
                    Ok(None) => return,
                    Ok(Some(Err(_))) | Err(_) => {}
                }
            }
        };
        self.waiters.stop.run_until_cancelled(timeout(self.patience, polling)).await;
        status
    }
}
