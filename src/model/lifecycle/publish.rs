//! The first half of a message's life: from the outbox to the broker's confirm.

use std::time::Duration;

use chrono::{DateTime, Utc};

use super::{Applied, Context, DeliveryChange, Facts, NewCopy, Outcome, Report, SLACK};
use crate::model::{Catalog, Matched, Status};

/// How long a relay has a row to itself, and so how long a dead instance's rows wait.
pub const CLAIM_FOR: Duration = Duration::from_secs(20);
/// How long an unroutable message is tried before it fails.
const UNROUTABLE_FOR: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, PartialEq)]
pub enum Publish {
    Unsent(Unsent),
    Confirmed {
        at: DateTime<Utc>,
    },
    Cancelled,
    /// An operator took the message out of the outbox.
    Discarded,
    Expired,
}

impl Default for Publish {
    fn default() -> Self {
        Self::Unsent(Unsent::default())
    }
}

/// The outbox row of a first publish.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Unsent {
    /// When the relay should try. `None` parks the message until it is replayed.
    pub due_at: Option<DateTime<Utc>>,
    /// The end of a relay's claim, which is also the token that the relay's result must bear.
    pub claimed_until: Option<DateTime<Utc>>,
    pub unroutable_since: Option<DateTime<Utc>>,
    /// The tries that have gone wrong since the message was accepted or replayed.
    pub setbacks: i32,
    /// A copy may be in a queue, which rules out cancelling.
    pub maybe_sent: bool,
    /// A queue has refused it, so the others have it.
    pub was_nacked: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PublishChange {
    Confirmed {
        claim: DateTime<Utc>,
        /// The subscriptions whose queues the relay knew to be bound before it published.
        bound: Matched,
    },
    NotConfirmed {
        claim: DateTime<Utc>,
        setback: Setback,
    },
    Cancelled,
    /// An operator wants a failed or unroutable message tried again.
    Replayed {
        after: Duration,
    },
    Discarded,
}

/// A publish that did not put the message in all its queues for certain.
#[derive(Debug, Clone, PartialEq)]
pub struct Setback {
    pub cause: SetbackCause,
    pub error: String,
    pub maybe_sent: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SetbackCause {
    /// No queue is bound for the routing key.
    Unroutable,
    /// The broker turns down this very message.
    Refused,
    /// An exchange or queue that the gateway declares is missing, and will be put back.
    TopologyMissing,
    /// A queue would not take the message, though others may have.
    QueueFull,
    NoAnswer,
    /// The message was not sent, because one of its queues confirms nothing.
    QueueSilent,
}

impl SetbackCause {
    /// The wait before the next try, which doubles with each earlier setback.
    pub fn retry_after(self, earlier_setbacks: i32) -> Duration {
        let (first_ms, longest_seconds) = match self {
            Self::Unroutable | Self::Refused => (1000, 300),
            Self::TopologyMissing => (1000, 30),
            // Each try puts another copy in the queues that do have room.
            Self::QueueFull => (2000, 120),
            Self::NoAnswer => (500, 60),
            Self::QueueSilent => (5000, 60),
        };
        Duration::from_millis(first_ms << earlier_setbacks.clamp(0, 16))
            .min(Duration::from_secs(longest_seconds))
    }
}

impl Facts {
    pub(super) fn change_publish(&mut self, change: &PublishChange, context: Context) -> Outcome {
        let status = self.status();
        let is_in_no_known_queue = self.subscriptions.is_none();
        let Publish::Unsent(unsent) = &mut self.publish else { return Outcome::Ignored };
        let mut applied = Applied::default();
        match change {
            PublishChange::Confirmed { claim, bound } if unsent.claimed_until == Some(*claim) => {
                applied.copies = self.confirm(bound, context);
            }
            PublishChange::NotConfirmed { claim, setback }
                if unsent.claimed_until == Some(*claim) =>
            {
                unsent.put_back(setback, is_in_no_known_queue, context.now);
                self.publish_attempts += 1;
                self.last_error = Some(setback.error.clone());
                if is_in_no_known_queue && setback.cause == SetbackCause::QueueSilent {
                    applied.copies = self.go_round_a_silent_queue(context);
                }
                // Lines are fed apart from the first publish, so they need not wait for it.
                if self.subscriptions.is_none()
                    && self.matching_lines(context.catalog).next().is_some()
                {
                    self.list_matching(context.catalog);
                    self.index(None, context);
                }
            }
            PublishChange::Cancelled
                if is_in_no_known_queue && unsent.claimed_until.is_none() && !unsent.maybe_sent =>
            {
                self.publish = Publish::Cancelled;
            }
            PublishChange::Replayed { after }
                if matches!(status, Status::Failed | Status::Unroutable) =>
            {
                unsent.due_at = Some(context.now + *after);
                (unsent.setbacks, unsent.unroutable_since) = (0, None);
            }
            PublishChange::Discarded
                if matches!(status, Status::Pending | Status::Failed | Status::Unroutable) =>
            {
                self.discard(context);
            }
            _ => return Outcome::Ignored,
        }
        Outcome::Applied(applied)
    }

    /// Lists every subscription that matches now, since a subscription is recorded before its queue
    /// is bound. A queue that may have been bound too late is sent a copy of its own.
    fn confirm(&mut self, bound: &Matched, context: Context) -> Vec<NewCopy> {
        let Context { catalog, now } = context;
        let sent_after = self.first_sent_after();
        let publish = std::mem::replace(&mut self.publish, Publish::Confirmed { at: now });
        self.publish_attempts += 1;
        self.last_error = None;
        let listed = self.list_matching(catalog).clone();
        self.index(sent_after, context);
        if matches!(publish, Publish::Unsent(Unsent { maybe_sent: true, .. })) {
            // This try may be the first that some of the queues took.
            for open in self.open.values_mut() {
                open.expected_by = open.expected_by.max(now + SLACK);
            }
        }
        let has_reported = |name: &str| {
            self.deliveries.contains_key(name) || self.unreadable_deliveries.contains(name)
        };
        listed
            .iter()
            .filter(|(name, _)| !bound.includes(name) && !has_reported(name))
            // In a line, the copy goes out when its turn comes, which may have been already.
            .filter(|(name, _)| self.turn(name).is_none())
            .filter_map(|(name, _)| catalog.get(name))
            .map(|subscription| NewCopy::to_queue(subscription, 1, Duration::ZERO))
            .collect()
    }

    /// Gives each subscription a copy of its own, so that only the silent one waits. The first publish
    /// still follows, for any queue that no subscription names.
    fn go_round_a_silent_queue(&mut self, context: Context) -> Vec<NewCopy> {
        let Context { catalog, .. } = context;
        let matching = catalog.matching(&self.event.exchange, &self.event.routing_key);
        if matching.iter().count() < 2 {
            return Vec::new();
        }
        self.list_matching(catalog);
        self.index(None, context);
        let subscriptions = matching.iter().filter_map(|(name, _)| catalog.get(name));
        subscriptions.map(|each| NewCopy::to_queue(each, 1, Duration::ZERO)).collect()
    }

    /// A message joins all its lines at once. Later messages do not wait for it after that, so it
    /// stays out of any ordered subscription that is added later.
    fn list_matching(&mut self, catalog: &Catalog) -> &Matched {
        let has_joined = self.subscriptions.is_some();
        let mut listed = self.subscriptions.take().unwrap_or_default();
        let matching = catalog.matching(&self.event.exchange, &self.event.routing_key);
        for (name, is_tracked) in matching.iter() {
            if !(listed.includes(name) || has_joined && self.needs_a_turn(name, catalog)) {
                listed.add(name, is_tracked);
            }
        }
        self.subscriptions.insert(listed)
    }

    /// The earliest time at which the first publish can have reached a queue, while it is unconfirmed.
    pub(super) fn first_sent_after(&self) -> Option<DateTime<Utc>> {
        match self.publish {
            Publish::Unsent(Unsent { maybe_sent: true, .. }) => Some(self.event.due_at),
            Publish::Unsent(Unsent { claimed_until, .. }) => Some(claimed_until? - CLAIM_FOR),
            _ => None,
        }
    }

    /// Ends the deliveries too. Some queues may have the message, and their next report would
    /// otherwise reopen it.
    fn discard(&mut self, context: Context) {
        for (name, _) in self.subscriptions.clone().unwrap_or_default().iter() {
            self.change_delivery(&Report::new(name, DeliveryChange::Discarded), context);
        }
        self.publish = Publish::Discarded;
        self.index(None, context);
    }
}

impl Unsent {
    fn put_back(&mut self, setback: &Setback, is_in_no_known_queue: bool, now: DateTime<Utc>) {
        let cause = match setback.cause {
            // The broker has taken this message before, so the fault is in its route and may pass.
            SetbackCause::Refused if !is_in_no_known_queue => SetbackCause::Unroutable,
            cause => cause,
        };
        self.unroutable_since =
            (cause == SetbackCause::Unroutable).then(|| self.unroutable_since.unwrap_or(now));
        let has_failed = cause == SetbackCause::Refused
            || self.unroutable_since.is_some_and(|since| since + UNROUTABLE_FOR < now);
        self.due_at = (!has_failed).then(|| now + cause.retry_after(self.setbacks));
        self.claimed_until = None;
        self.setbacks += 1;
        self.maybe_sent |= setback.maybe_sent;
        self.was_nacked |= cause == SetbackCause::QueueFull;
    }
}
