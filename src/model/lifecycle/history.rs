//! What an operator does with the stored past: giving it to a new subscription, and erasing it. Also
//! the record of other operations.

use std::time::Duration;

use super::{
    Applied, Change, Context, DeliveryChange, Facts, NewCopy, Outcome, Publish, PublishChange,
    Report,
};
use crate::model::{DeliveryStatus, Operation, limits};

/// Stands in for each failure's text.
const ERASED: &str = "(erased)";

/// Gives a message to a subscription that never had it.
#[derive(Debug, Clone, PartialEq)]
pub struct Backfill {
    pub subscription: String,
    /// How long the copy waits in the outbox.
    pub after: Duration,
}

impl Facts {
    pub(super) fn note_operation(&mut self, change: &Change, context: Context) {
        use DeliveryChange::{Discarded, Replayed, Reprocessed, SentAgain};
        let (action, subscription) = match change {
            Change::Publish(PublishChange::Replayed { .. }) => ("replay", None),
            Change::Publish(PublishChange::Discarded) => ("discard", None),
            Change::Publish(PublishChange::Cancelled) => ("cancel", None),
            Change::Delivery(Report { change, subscription, .. }) => match change {
                Replayed { .. } | Reprocessed { .. } | SentAgain { .. } => {
                    ("replay", Some(subscription.clone()))
                }
                Discarded => ("discard", Some(subscription.clone())),
                _ => return,
            },
            _ => return,
        };
        if self.operations.len() >= limits::OPERATIONS {
            self.operations.remove(0);
        }
        self.operations.push(Operation {
            at: context.now,
            action: action.to_owned(),
            subscription,
        });
    }

    /// A message that is still unsent will list the subscription when it is published.
    pub(super) fn backfill(&mut self, backfill: &Backfill, context: Context) -> Outcome {
        let (name, event) = (&backfill.subscription, &self.event);
        let wanting = context
            .catalog
            .get(name)
            .filter(|each| each.matches(&event.exchange, &event.routing_key));
        let lacking = self.subscriptions.as_mut().filter(|listed| !listed.includes(name));
        let (Some(subscription), Some(listed), Publish::Confirmed { .. }) =
            (wanting, lacking, &self.publish)
        else {
            return Outcome::Ignored;
        };
        listed.add(name, subscription.is_tracked());
        self.index(None, context);
        let copy = NewCopy::to_queue(subscription, 1, backfill.after);
        if let Some(open) = self.open.get_mut(name) {
            open.since = context.now + backfill.after;
            open.expect(&copy, true, context.now);
        }
        Outcome::Applied(Applied { copies: vec![copy], ..Applied::default() })
    }

    /// Ends all that is open. The store takes the event's content out once `erased_at` is set.
    pub(super) fn erase(&mut self, context: Context) -> Outcome {
        let listed = self.subscriptions.clone().unwrap_or_default();
        let is_unreadable = |(name, _)| context.catalog.is_unreadable(name);
        if !self.unreadable_deliveries.is_empty() || listed.iter().any(is_unreadable) {
            return Outcome::Unreadable;
        }
        for (name, is_tracked) in listed.iter() {
            if self.delivery_status(name, is_tracked) != DeliveryStatus::Untracked {
                self.change_delivery(&Report::new(name, DeliveryChange::Discarded), context);
            }
        }
        if let Publish::Unsent(_) = self.publish {
            self.publish = Publish::Discarded;
        }
        let failures = self.deliveries.values_mut().flat_map(|delivery| &mut delivery.failures);
        failures.for_each(|failure| failure.error = ERASED.to_owned());
        self.unsent_copies.clear();
        (self.last_error, self.erased_at) = (None, Some(context.now));
        Outcome::Applied(Applied::default())
    }
}
