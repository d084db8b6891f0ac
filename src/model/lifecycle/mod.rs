//! A message's whole life as one pure state machine. No other module decides a status.
//!
//! A message has [`Facts`]. A [`Change`] is anything that can happen to it, and [`Facts::apply`]
//! gives the new facts and the work for the outbox. [`Facts::status`] follows from the facts alone.
//! `Store::apply` is the one function that runs this machine against Postgres.

mod delivery;
mod expiry;
mod history;
mod line;
mod open;
mod publish;
mod report;
#[cfg(test)]
pub mod simulation;
mod status;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use chrono::{DateTime, Utc};
pub use delivery::Delivery;
pub use history::Backfill;
pub use line::{Ordering, Turn, TurnCame};
pub use open::{Missing, Open, SLACK};
pub use publish::{CLAIM_FOR, Publish, PublishChange, Setback, SetbackCause, Unsent};
pub use report::{DeliveryChange, Report, Retry};

use super::{Catalog, DeliveryStatus, Matched, Operation, Status, healing::HandOut};

/// All that is known of one message.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Facts {
    pub event: EventFacts,
    /// How the first publish stands. That is the one to the event's own exchange.
    pub publish: Publish,
    pub publish_attempts: i32,
    /// Why the last try at the first publish did not succeed.
    pub last_error: Option<String>,
    /// `None` until the broker confirms the message, or a consumer reports on it.
    pub subscriptions: Option<Matched>,
    /// Only the deliveries to which something has happened, by subscription.
    pub deliveries: BTreeMap<String, Delivery>,
    /// The subscriptions whose delivery has a status that only a newer version knows.
    pub unreadable_deliveries: BTreeSet<String>,
    /// The subscriptions for which the outbox holds a copy.
    pub unsent_copies: BTreeSet<String>,
    /// The tracked deliveries that have not ended, or that stop a line, by subscription.
    pub open: BTreeMap<String, Open>,
    pub erased_at: Option<DateTime<Utc>>,
    /// Only a record: nothing follows from these.
    pub operations: Vec<Operation>,
}

/// The parts of the event that the machine reads. They never change.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct EventFacts {
    pub exchange: String,
    pub routing_key: String,
    pub priority: i16,
    pub accepted_at: DateTime<Utc>,
    /// When it was accepted or, if that is later, its `deliver_at`.
    pub due_at: DateTime<Utc>,
    pub ordering: Option<Ordering>,
    pub expires_at: Option<DateTime<Utc>>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Change {
    Publish(PublishChange),
    Delivery(Report),
    Missing(Missing),
    TurnCame(TurnCame),
    Backfill(Backfill),
    Erased,
    /// `expires_at` has passed. A relay that finds so gives its claim.
    Expired {
        claim: Option<DateTime<Utc>>,
    },
    /// `Facts::open` may be out of date: the first release does not keep it, and settings change.
    Reindex,
}

/// What the machine must know beside the message.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The subscriptions as they are recorded now.
    pub catalog: &'a Catalog,
    /// By the database's clock.
    pub now: DateTime<Utc>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Applied(Applied),
    /// The change was late, repeated or beside the point. The facts are as they were.
    Ignored,
    /// There is no such message, or it has no delivery in the report's subscription.
    NotFound,
    /// Only a newer version knows the status or the subscription, so the change is left to it.
    Unreadable,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Applied {
    /// Copies to put in the outbox. Each takes the place of an unsent one for its subscription.
    pub copies: Vec<NewCopy>,
    /// The status of the delivery that a report was about.
    pub delivery_status: Option<DeliveryStatus>,
    /// The end of that delivery's lease, if it has one.
    pub lease_expires_at: Option<DateTime<Utc>>,
    /// The message's status has just become `consumed`.
    pub is_now_consumed: bool,
    /// The copies take the place of ones that the broker has lost.
    pub is_recovery: bool,
    /// The report was about the awaited copy, which has thus come out of its queue.
    pub hand_out: Option<HandOut>,
    /// How long ago the message was due, or was replayed or backfilled.
    pub since_due: Duration,
    pub accepted_at: DateTime<Utc>,
    pub ordering_key: Option<String>,
    /// `expires_at`, and how long it is until then.
    pub expiry: Option<(DateTime<Utc>, Duration)>,
    /// That of the delivery, if it is at the head of a line.
    pub sequence: Option<i64>,
}

/// A copy of the message for one subscription alone, such as a retry or a replay.
#[derive(Debug, Clone, PartialEq)]
pub struct NewCopy {
    pub subscription: String,
    /// One of the subscription's own exchanges.
    pub exchange: String,
    pub attempt: i32,
    /// How long the copy waits in the outbox.
    pub after: Duration,
}

impl Facts {
    pub fn apply(&mut self, change: &Change, context: Context) -> Outcome {
        let was_consumed = self.status() == Status::Consumed;
        let is_past_expiry = self.is_past_expiry(context.now);
        let mut outcome = match change {
            // An erased message must never go out again, nor gain a failure's text.
            _ if self.erased_at.is_some() && !change.is_a_success() => Outcome::Ignored,
            Change::Backfill(_)
            | Change::Delivery(Report { change: DeliveryChange::Reprocessed { .. }, .. })
                if is_past_expiry =>
            {
                Outcome::Ignored
            }
            Change::Expired { claim } => {
                Outcome::applied_if(is_past_expiry && self.expire(*claim, context))
            }
            Change::Backfill(backfill) => self.backfill(backfill, context),
            Change::Erased => self.erase(context),
            Change::Publish(change) => self.change_publish(change, context),
            Change::Delivery(report) => self.change_delivery(report, context),
            Change::Missing(missing) => self.heal(missing, context),
            Change::TurnCame(came) => self.take_turn(came, context),
            Change::Reindex => Outcome::applied_if(self.index(None, context)),
        };
        if let Outcome::Applied(applied) = &mut outcome {
            self.note_operation(change, context);
            // A held delivery gets its copy when its turn comes.
            applied.copies.retain(|copy| !self.is_held(&copy.subscription));
            self.unsent_copies.extend(applied.copies.iter().map(|copy| copy.subscription.clone()));
            // The relay ends an expired head, in a transaction that gives the next one its turn.
            let is_a_turn = matches!(change, Change::TurnCame(_));
            if is_past_expiry && !is_a_turn && self.expire(None, context) {
                applied.copies.retain(|copy| self.unsent_copies.contains(&copy.subscription));
                applied.is_recovery = false;
            }
            applied.is_now_consumed = !was_consumed && self.status() == Status::Consumed;
        }
        outcome
    }
}

impl Change {
    fn is_a_success(&self) -> bool {
        matches!(self, Self::Delivery(Report { change: DeliveryChange::Consumed { .. }, .. }))
    }

    /// Whether it may change or end the first publish.
    pub fn reaches_first_publish(&self) -> bool {
        matches!(self, Self::Publish(_) | Self::Erased | Self::Expired { .. })
    }
}

impl Outcome {
    /// Why a job sets an `Unreadable` message aside.
    pub const UNREADABLE: &str = "only a newer version can read its state";

    fn applied_if(has_changed: bool) -> Self {
        if has_changed { Self::Applied(Applied::default()) } else { Self::Ignored }
    }

    pub fn applied(&self) -> Option<&Applied> {
        match self {
            Self::Applied(applied) => Some(applied),
            Self::Ignored | Self::NotFound | Self::Unreadable => None,
        }
    }
}
