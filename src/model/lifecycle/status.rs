//! A message's status, as it follows from its facts.

use super::{Facts, Publish, Unsent};
use crate::model::{DeliveryStatus, Status};

impl Facts {
    /// Never `scheduled`: that is a pending message whose time has not come, which needs a clock.
    pub fn status(&self) -> Status {
        use DeliveryStatus::{Consumed, Dead, Discarded, Expired, Processing, Queued, Retrying};
        let of_publish = match &self.publish {
            Publish::Cancelled => return Status::Cancelled,
            // Only a replay moves a parked message on, so no delivery's status may hide it.
            Publish::Unsent(Unsent { due_at: None, .. }) => return Status::Failed,
            Publish::Unsent(Unsent { unroutable_since: Some(_), .. }) => Status::Unroutable,
            Publish::Unsent(_) => Status::Pending,
            Publish::Confirmed { .. } => Status::Published,
            Publish::Discarded => Status::Discarded,
            Publish::Expired => Status::Expired,
        };
        let Some(subscriptions) = &self.subscriptions else { return of_publish };
        let statuses =
            subscriptions.iter().map(|(name, is_tracked)| self.delivery_status(name, is_tracked));
        let by_precedence: [(&[DeliveryStatus], Status); 5] = [
            (&[Dead], Status::Dead),
            (&[Queued, Processing, Retrying], of_publish),
            (&[Discarded], Status::Discarded),
            (&[Expired], Status::Expired),
            (&[Consumed], Status::Consumed),
        ];
        by_precedence
            .into_iter()
            .find(|(wanted, _)| statuses.clone().any(|status| wanted.contains(&status)))
            .map_or(of_publish, |(_, status)| status)
    }

    /// The status of a listed subscription's delivery, whether or not anything has happened to it.
    pub(super) fn delivery_status(&self, subscription: &str, is_tracked: bool) -> DeliveryStatus {
        match self.deliveries.get(subscription) {
            Some(delivery) => delivery.status,
            // Counting it as open keeps the message from retention, which is the safe mistake.
            None if self.unreadable_deliveries.contains(subscription) => DeliveryStatus::Queued,
            // The message was discarded from the outbox, but a copy had already got out.
            None if self.publish == Publish::Discarded => DeliveryStatus::Discarded,
            None if self.publish == Publish::Expired => DeliveryStatus::Expired,
            None if is_tracked => DeliveryStatus::Queued,
            None => DeliveryStatus::Untracked,
        }
    }
}
