//! The second half of a message's life: its progress in one subscription, in any of the modes.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{
    Applied, Context, DeliveryChange, EventFacts, Facts, NewCopy, Outcome, Publish, Report, Retry,
    Turn,
};
use crate::model::{
    DeliveryStatus, Event, Failure,
    healing::HandOut,
    limits,
    subscription::{Mode, Subscription},
};

/// The shortest and the longest wait before a copy that the broker dropped is sent again.
const AFTER_A_DROP: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

#[derive(Debug, Clone, PartialEq)]
pub struct Delivery {
    pub status: DeliveryStatus,
    /// The attempts that have begun.
    pub attempts: i32,
    /// How many of the ladder's delays are used up.
    pub rung: i32,
    pub lease_expires_at: Option<DateTime<Utc>>,
    pub retry_at: Option<DateTime<Utc>>,
    pub consumed_at: Option<DateTime<Utc>>,
    pub failures: Vec<Failure>,
}

impl NewCopy {
    pub(super) fn to_queue(subscription: &Subscription, attempt: i32, after: Duration) -> Self {
        let exchange = subscription.work_exchange();
        Self { subscription: subscription.name.clone(), exchange, attempt, after }
    }
}

impl Facts {
    pub(super) fn change_delivery(&mut self, report: &Report, context: Context) -> Outcome {
        let Report { subscription: name, change, joins_subscription } = report;
        let Context { catalog, now } = context;
        if self.unreadable_deliveries.contains(name) || catalog.is_unreadable(name) {
            return Outcome::Unreadable;
        }
        let subscription = catalog.get(name);
        let is_arrival =
            matches!(change, DeliveryChange::Arrived { .. } | DeliveryChange::HandedBack { .. });
        // Ignore reports on an unpublished message, unless we read it from the queue ourselves.
        let may_be_published = self.subscriptions.is_some() || self.event.due_at <= now;
        if self.publish == Publish::Cancelled || !may_be_published && !is_arrival {
            return if is_arrival { Outcome::Ignored } else { Outcome::NotFound };
        }
        // A consumer can be quicker than the record of the broker's confirm.
        let mut listed = (self.subscriptions.clone())
            .unwrap_or_else(|| catalog.matching(&self.event.exchange, &self.event.routing_key));
        let is_tracked_if_unlisted =
            subscription.filter(|_| *joins_subscription).map(|each| each.is_tracked());
        let Some(was_tracked) = listed.is_tracked(name).or(is_tracked_if_unlisted) else {
            return Outcome::NotFound;
        };
        // Once the gateway leases a message it acks the broker, so Postgres must see it through.
        let is_tracked = was_tracked || is_arrival;
        let mut delivery = (self.deliveries.get(name).cloned())
            .unwrap_or_else(|| Delivery::new(self.delivery_status(name, was_tracked)));
        let is_hand_out = subscription.is_some_and(|each| delivery.is_hand_out(report, each.mode));
        let open_since = self.open.get(name).map_or(self.event.due_at, |open| open.since);
        let since_due = (now - open_since).to_std().unwrap_or_default();
        let EventFacts { priority, expires_at, .. } = self.event;
        let is_out_of_turn = change.needs_the_turn() && self.lacks_its_turn(name, catalog);
        // Only an AMQP consumer can have the awaited copy without the gateway's knowing.
        let is_read_directly =
            subscription.is_some_and(|each| matches!(each.mode, Mode::Amqp { .. }));
        let is_repeat = delivery.repeats_success(change, is_read_directly && !self.is_held(name));
        let copy = match (change, subscription) {
            // A discard needs no settings, so it also works while the subscription is pruned.
            (DeliveryChange::Discarded, _) if !delivery.has_ended() => {
                delivery.enter(DeliveryStatus::Discarded);
                None
            }
            (_, Some(subscription))
                if !is_out_of_turn && !is_repeat && delivery.accepts(change, now) =>
            {
                let delivery = &mut delivery;
                Step { delivery, subscription, is_tracked, priority, since_due, expires_at, now }
                    .take(change)
            }
            _ => return Outcome::Ignored,
        };
        // A rejection can overtake the receipts for earlier copies, so it says nothing about those.
        let is_rejection = matches!(change, DeliveryChange::Rejected { .. });
        let sent_after = self.open.get(name).filter(|_| !is_rejection).and_then(|it| it.sent_after);
        let applied = Applied {
            copies: Vec::from_iter(copy),
            is_recovery: is_tracked && matches!(change, DeliveryChange::Dropped { .. }),
            hand_out: is_hand_out.then_some(HandOut { priority, sent_after }),
            since_due,
            accepted_at: self.event.accepted_at,
            ordering_key: self.event.ordering.as_ref().map(|ordering| ordering.key.clone()),
            sequence: self.turn(name).and_then(Turn::sequence),
            expiry: expires_at.map(|at| (at, (at - now).to_std().unwrap_or_default())),
            delivery_status: Some(delivery.status),
            lease_expires_at: delivery.lease_expires_at,
            ..Applied::default()
        };
        listed.add(name, is_tracked);
        self.subscriptions = Some(listed);
        self.deliveries.insert(name.clone(), delivery);
        // An unsent copy was for the state that the delivery has just left.
        self.unsent_copies.remove(name);
        self.index(self.first_sent_after(), context);
        if let (Some(open), Some(copy)) = (self.open.get_mut(name), applied.copies.first()) {
            open.expect(copy, change.begins_another_attempt(), now);
            if change.reopens() {
                open.since = now + copy.after;
            }
        }
        Outcome::Applied(applied)
    }
}

impl Delivery {
    pub(super) fn new(status: DeliveryStatus) -> Self {
        Self {
            status,
            attempts: 0,
            rung: 0,
            lease_expires_at: None,
            retry_at: None,
            consumed_at: None,
            failures: Vec::new(),
        }
    }

    fn has_ended(&self) -> bool {
        matches!(
            self.status,
            DeliveryStatus::Consumed | DeliveryStatus::Discarded | DeliveryStatus::Expired
        )
    }

    /// Whether a copy is in the broker or on its way there.
    fn is_waiting(&self) -> bool {
        use DeliveryStatus::{Queued, Retrying, Untracked};
        matches!(self.status, Queued | Retrying | Untracked)
    }

    /// The attempt that is under way or awaited.
    fn current_attempt(&self) -> i32 {
        self.attempts + i32::from(self.is_waiting())
    }

    /// Whether the report shows that the queue has handed out the awaited copy. A late ack, which is
    /// for an earlier copy, shows nothing of how far the queue has got.
    fn is_hand_out(&self, report: &Report, mode: Mode) -> bool {
        use DeliveryChange::{Arrived, Consumed, Rejected};
        let attempt = match (&report.change, mode) {
            (Arrived { attempt, .. }, _) => *attempt,
            (Consumed { attempt } | Rejected { attempt, .. }, Mode::Amqp { .. }) => {
                attempt.unwrap_or(1)
            }
            _ => return false,
        };
        self.is_waiting() && attempt == self.current_attempt()
    }

    /// Whether an ack is for the success that an operator has since asked to have done again. Taking it
    /// would end the delivery before the consumer has had the new copy.
    fn repeats_success(&self, change: &DeliveryChange, may_have_new_copy: bool) -> bool {
        let DeliveryChange::Consumed { attempt } = *change else { return false };
        let last_failed = self.failures.last().map_or(0, |failure| failure.attempt);
        let is_reprocessed = self.is_waiting() && self.attempts > last_failed;
        is_reprocessed && attempt.map_or(!may_have_new_copy, |attempt| attempt <= self.attempts)
    }

    /// Whether the change fits the delivery's state, rather than being late or repeated.
    fn accepts(&self, change: &DeliveryChange, now: DateTime<Utc>) -> bool {
        use DeliveryChange::*;
        let current = self.current_attempt();
        // An older copy is a duplicate, and must not start a second chain of retries. A newer one
        // counts, because it means that Postgres was restored and has forgotten an attempt.
        let is_awaited = |attempt: i32| self.is_waiting() && attempt >= current;
        match *change {
            Arrived { attempt, .. } | HandedBack { attempt } | Dropped { attempt, .. } => {
                is_awaited(attempt)
            }
            Rejected { attempt, .. } => is_awaited(attempt.unwrap_or(current)),
            Extended { attempt, .. } | Nacked { attempt, .. } | Released { attempt, .. } => {
                self.status == DeliveryStatus::Processing && attempt == current
            }
            Consumed { .. } => self.status != DeliveryStatus::Consumed,
            LeaseRanOut { .. } => self.lease_expires_at.is_some_and(|expiry| expiry <= now),
            Replayed { .. } => self.status == DeliveryStatus::Dead,
            Reprocessed { consumed_before, .. } => {
                self.consumed_at.is_some_and(|at| at < consumed_before)
            }
            SentAgain { .. } => self.is_waiting(),
            Discarded => false,
        }
    }

    pub(super) fn enter(&mut self, status: DeliveryStatus) {
        (self.status, self.lease_expires_at, self.retry_at) = (status, None, None);
    }
}

/// Makes one change that the delivery accepts.
struct Step<'a> {
    delivery: &'a mut Delivery,
    subscription: &'a Subscription,
    /// As the message lists the subscription, whatever its settings say now.
    is_tracked: bool,
    priority: i16,
    since_due: Duration,
    expires_at: Option<DateTime<Utc>>,
    now: DateTime<Utc>,
}

impl Step<'_> {
    /// Gives the copy that must now be sent, if any.
    fn take(&mut self, change: &DeliveryChange) -> Option<NewCopy> {
        use DeliveryChange::*;
        let current = self.delivery.current_attempt();
        match *change {
            // `Facts::expire` ends the delivery as soon as it is waiting again.
            Arrived { .. } | Dropped { .. } if self.expires_at.is_some_and(|at| at <= self.now) => {
                Some(self.queue(Duration::ZERO))
            }
            Arrived { .. } if self.subscription.pause().is_some() => {
                Some(self.queue(Duration::ZERO))
            }
            Arrived { attempt, lease } | Extended { attempt, lease } => {
                self.delivery.enter(DeliveryStatus::Processing);
                self.delivery.attempts = attempt;
                self.delivery.lease_expires_at = Some(self.now + lease);
                None
            }
            Consumed { attempt } => {
                self.delivery.enter(DeliveryStatus::Consumed);
                self.delivery.attempts = self.delivery.attempts.max(attempt.unwrap_or(current));
                self.delivery.consumed_at = Some(self.now);
                None
            }
            Nacked { attempt, ref error, retry } => self.fail(attempt, error, retry),
            Rejected { attempt, ref error, retry } => {
                self.fail(attempt.unwrap_or(current), error, Retry::by_ladder_if(retry))
            }
            // Only the ladder bounds how often an untracked message goes round.
            Dropped { attempt, ref error } if !self.is_tracked => {
                self.fail(attempt, error, Retry::by_ladder_if(true))
            }
            // The limit may well drop the next copy too, so the waits grow with the message's age.
            Dropped { .. } => {
                Some(self.queue((self.since_due / 4).clamp(AFTER_A_DROP.0, AFTER_A_DROP.1)))
            }
            LeaseRanOut { is_excused: false } => {
                self.fail(current, "the lease ran out", Retry::by_ladder_if(true))
            }
            Released { after, .. } => Some(self.release(after)),
            LeaseRanOut { is_excused: true } => Some(self.release(Duration::ZERO)),
            Replayed { after } | Reprocessed { after, .. } => {
                (self.delivery.rung, self.delivery.consumed_at) = (0, None);
                Some(self.queue(after))
            }
            SentAgain { after } => Some(self.queue(after)),
            HandedBack { .. } => Some(self.queue(Duration::ZERO)),
            Discarded => None,
        }
    }

    fn wait_as(&mut self, status: DeliveryStatus) {
        // Without receipts, nothing would ever end the wait.
        self.delivery.enter(if self.is_tracked { status } else { DeliveryStatus::Untracked });
    }

    fn queue(&mut self, after: Duration) -> NewCopy {
        self.wait_as(DeliveryStatus::Queued);
        NewCopy::to_queue(self.subscription, self.delivery.attempts + 1, after)
    }

    fn release(&mut self, after: Duration) -> NewCopy {
        self.delivery.attempts -= 1;
        self.queue(after)
    }

    fn fail(&mut self, attempt: i32, error: &str, retry: Retry) -> Option<NewCopy> {
        let (subscription, failures) = (self.subscription, &mut self.delivery.failures);
        if failures.len() >= limits::FAILURES {
            failures.remove(0);
        }
        let error = if error.trim().is_empty() { "no reason was given" } else { error };
        failures.push(Failure { attempt, at: self.now, error: limits::storable(error) });
        self.delivery.attempts = attempt;
        let next = NewCopy::to_queue(subscription, attempt + 1, Duration::ZERO);
        let of_ladder = subscription.retry.get(self.delivery.rung as usize).copied();
        let delay = of_ladder.and_then(|of_ladder| match retry {
            Retry::Never => None,
            Retry::ByLadder { at_least } => Some(of_ladder.max(at_least)),
            Retry::After(delay) => Some(delay),
        });
        let Some(delay) = delay else {
            self.delivery.enter(DeliveryStatus::Dead);
            let dead_letter = NewCopy { exchange: subscription.dead_exchange(), attempt, ..next };
            return subscription.dead_letter_queue.then_some(dead_letter);
        };
        self.wait_as(DeliveryStatus::Retrying);
        self.delivery.rung += 1;
        self.delivery.retry_at = Some(self.now + delay);
        // A TTL expires only at the head of a queue, where urgent messages would keep the others
        // waiting. So a wait queue holds one priority, and all other retries wait in the outbox.
        // So do those that expire, since a message's own TTL would not outlast a wait queue.
        let has_queue = Some(delay) == of_ladder && !delay.is_zero() && self.expires_at.is_none();
        Some(match has_queue && self.priority == i16::from(Event::DEFAULT_PRIORITY) {
            true => NewCopy { exchange: subscription.wait_queue(delay), ..next },
            false => NewCopy { after: delay, ..next },
        })
    }
}
