//! What a message's open deliveries await from the broker, and what happens when it does not come.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Applied, Context, DeliveryChange, Facts, NewCopy, Outcome, Report, Turn};
use crate::model::{
    DeliveryStatus,
    subscription::{self, Mode},
};

/// Allows for the time between a decision to send a copy and its place in the queue, in which other
/// copies may pass it.
pub const SLACK: Duration = Duration::from_secs(5);
/// An AMQP consumer that never sends receipts would otherwise get each message for ever.
const MOST_AMQP_RESENDS: i16 = 3;

/// A tracked delivery that is held, queued, processing or retrying, or a dead one that stops a line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Open {
    pub since: DateTime<Utc>,
    /// No copy of the awaited attempt was in the queue before this time, if that is known.
    pub sent_after: Option<DateTime<Utc>>,
    /// The newest copy is in the queue by this time, unless it is still in the outbox.
    pub expected_by: DateTime<Utc>,
    /// How often healing has sent the awaited attempt again.
    pub resends: i16,
    /// `None` outside a line.
    pub turn: Option<Turn>,
}

/// Says that a subscription's queue no longer has the copies that were expected before a time.
#[derive(Debug, Clone, PartialEq)]
pub struct Missing {
    pub subscription: String,
    pub expected_before: DateTime<Utc>,
}

impl Open {
    pub fn awaits_a_copy(&self) -> bool {
        matches!(self.turn, None | Some(Turn::Head { .. }))
    }

    /// Awaits a copy that is about to go into the outbox.
    pub(super) fn expect(&mut self, copy: &NewCopy, is_new_attempt: bool, now: DateTime<Utc>) {
        let planned = now + copy.after + subscription::delay_behind(&copy.exchange);
        self.expected_by = planned + SLACK;
        if is_new_attempt {
            (self.sent_after, self.resends) = (Some(planned), 0);
        } else {
            // The earlier copy may yet come.
            self.sent_after = self.sent_after.min(Some(planned));
        }
    }
}

impl Facts {
    /// Gives each open delivery an entry, and takes away the others'. True if that changed anything.
    pub(super) fn index(&mut self, sent_after: Option<DateTime<Utc>>, context: Context) -> bool {
        use DeliveryStatus::{Dead, Processing, Queued, Retrying};
        let mut before = std::mem::take(&mut self.open);
        let mut has_changed = false;
        for name in self.subscriptions.iter().flat_map(|listed| &listed.tracked) {
            let status = self.delivery_status(name, true);
            let is_open = matches!(status, Queued | Processing | Retrying);
            let old = before.remove(name);
            let new = match old {
                Some(open) if is_open => {
                    Some(Open { turn: open.turn.map(Turn::while_open), ..open })
                }
                Some(open) if status == Dead => {
                    let turn = open.turn.and_then(|turn| turn.while_dead(name, context));
                    turn.map(|_| Open { turn, ..open })
                }
                None if is_open && !self.unreadable_deliveries.contains(name) => Some(Open {
                    since: self.event.due_at,
                    sent_after,
                    expected_by: context.now + SLACK,
                    resends: 0,
                    turn: self.first_turn(name, context.catalog),
                }),
                _ => None,
            };
            has_changed |= new != old;
            self.open.extend(new.map(|open| (name.clone(), open)));
        }
        has_changed || !before.is_empty()
    }

    /// Sends a missing copy again, which uses no attempt.
    pub(super) fn heal(&mut self, missing: &Missing, context: Context) -> Outcome {
        let (name, now) = (&missing.subscription, context.now);
        let subscription = context.catalog.get(name);
        let Some(subscription) =
            subscription.filter(|_| !self.unreadable_deliveries.contains(name))
        else {
            return Outcome::Unreadable;
        };
        // The first release may have ended the delivery and left its entry.
        let mut applied = Applied::default();
        let was_reindexed = self.index(None, context);
        let Some(open) = self
            .open
            .get_mut(name)
            .filter(|open| open.awaits_a_copy() && open.expected_by < missing.expected_before)
        else {
            return Outcome::applied_if(was_reindexed);
        };
        let delivery = self.deliveries.get(name);
        let not_missed_before = [
            delivery.and_then(|delivery| delivery.lease_expires_at).map(|end| end.max(now)),
            delivery.and_then(|delivery| delivery.retry_at).filter(|at| *at > open.expected_by),
            self.unsent_copies.contains(name).then_some(now),
        ];
        if let Some(time) = not_missed_before.into_iter().max().flatten() {
            open.expected_by = time + SLACK;
        } else if open.resends >= MOST_AMQP_RESENDS
            && matches!(subscription.mode, Mode::Amqp { .. })
        {
            let error = format!("no receipt came, though it was sent {} more times", open.resends);
            let give_up = DeliveryChange::Rejected { attempt: None, error, retry: false };
            return self.change_delivery(&Report::new(name, give_up), context);
        } else {
            let attempt = delivery.map_or(0, |delivery| delivery.attempts) + 1;
            let copy = NewCopy::to_queue(subscription, attempt, Duration::ZERO);
            open.expect(&copy, false, now);
            open.resends = open.resends.saturating_add(1);
            (applied.copies, applied.is_recovery) = (vec![copy], true);
        }
        Outcome::Applied(applied)
    }
}
