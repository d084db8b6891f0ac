//! Expiry: from `expires_at` on, no attempt begins. One that is under way may still end.

use chrono::{DateTime, Utc};

use super::{Context, Delivery, Facts, Publish};
use crate::model::DeliveryStatus;

impl Facts {
    pub(super) fn is_past_expiry(&self, now: DateTime<Utc>) -> bool {
        self.event.expires_at.is_some_and(|at| at <= now)
    }

    /// Ends all that is waiting. True if that changed anything.
    ///
    /// A first publish that a relay has in hand, other than under `own_claim`, is left for its answer.
    pub(super) fn expire(&mut self, own_claim: Option<DateTime<Utc>>, context: Context) -> bool {
        use DeliveryStatus::{Expired, Queued, Retrying, Untracked};
        let mut has_changed = false;
        if let Publish::Unsent(unsent) = &self.publish
            && unsent.claimed_until.is_none_or(|claim| Some(claim) == own_claim)
        {
            (self.publish, has_changed) = (Publish::Expired, true);
        }
        for (name, is_tracked) in self.subscriptions.clone().unwrap_or_default().iter() {
            let is_waiting = match self.delivery_status(name, is_tracked) {
                _ if self.unreadable_deliveries.contains(name) => false,
                Queued | Retrying => true,
                // Without receipts, only a copy that has yet to go out is known not to be consumed.
                Untracked => self.unsent_copies.contains(name),
                Expired => !self.deliveries.contains_key(name),
                _ => false,
            };
            if is_waiting {
                self.deliveries
                    .entry(name.to_owned())
                    .or_insert(Delivery::new(Expired))
                    .enter(Expired);
                self.unsent_copies.remove(name);
                has_changed = true;
            }
        }
        self.index(None, context) || has_changed
    }
}
