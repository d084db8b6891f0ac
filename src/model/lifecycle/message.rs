//! The changes that reach a message as a whole: its first publish, and which deliveries it has.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{
    Context, Delivery, DeliveryChange, Lane, Outcome, Publish, PublishChange, Report, SetbackCause,
    State, transition::Transition,
};
use crate::model::{Catalog, DeliveryStatus, Status, subscription::Subscription};

#[derive(Debug, Clone, PartialEq)]
pub struct LockedMessage {
    pub event: EventFacts,
    pub publish: Publish,
    /// The store takes the event's content out once this is set.
    pub is_erased: bool,
}

/// The parts of the event that the machine reads.
#[derive(Debug, Clone, Default, PartialEq, sqlx::FromRow)]
pub struct EventFacts {
    pub exchange: String,
    pub routing_key: String,
    pub priority: i16,
    pub event_bytes: i32,
    /// When it was accepted or, if that is later, its `deliver_at`.
    pub due_at: DateTime<Utc>,
    pub expires_at: Option<DateTime<Utc>>,
    pub ordering_key: Option<String>,
    /// Set for an event with an ordering key, from a sequence that grows with each such event.
    pub ordering_number: Option<i64>,
    /// The subscriptions whose topics match it, but whose `where` does not. The store works these out only for a
    /// change that `may_route`.
    #[sqlx(skip)]
    pub filtered_out: Vec<String>,
}

impl EventFacts {
    fn destinations<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a Subscription> {
        let matching = catalog.matching(&self.exchange, &self.routing_key);
        matching.filter(|each| !self.filtered_out.contains(&each.name))
    }

    fn is_past_expiry(&self, now: DateTime<Utc>) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }
}

impl State {
    pub(super) fn change_publish(
        &mut self,
        id: Uuid,
        change: &PublishChange,
        context: Context,
    ) -> Outcome {
        use PublishChange::*;
        let now = context.now;
        let has_started = self.deliveries_of(id).any(|((_, name), delivery)| {
            context.catalog.get(name).is_some_and(|it| delivery.has_started(it))
        });
        let Some(LockedMessage { event, publish, .. }) = self.messages.get_mut(&id) else {
            return Outcome::NotFound;
        };
        let is_due = publish.lane == Some(Lane::Routing) && publish.due_at <= now;
        let is_outdated = publish.routed_under != Some(context.catalog.version);
        match change {
            _ if !publish.is_unsent() => return Outcome::Ignored,
            Confirmed { claim, .. } | NotConfirmed { claim, .. }
                if publish.claimed_until != Some(*claim) =>
            {
                return Outcome::Ignored;
            }
            Routed if is_due || is_outdated && publish.may_join_lines && publish.lane.is_some() => {
                self.route(id, context);
            }
            Confirmed { bound, .. } => self.confirm(id, bound, context),
            // A subscription began to get the event from Postgres while this try was under way, so
            // the event is not unroutable after all.
            NotConfirmed { setback, .. }
                if setback.cause == SetbackCause::Unroutable && publish.needs_no_queue =>
            {
                self.confirm(id, &[], context);
            }
            NotConfirmed { setback, .. } => {
                let was_taken_before = has_started && publish.maybe_sent;
                publish.put_back(setback, was_taken_before, now);
                if setback.cause == SetbackCause::QueueSilent {
                    self.send_separate_copies(id, context);
                }
            }
            // A claimed row may be on its way to the broker, so only the relay that holds the claim
            // may expire it.
            Expired { claim }
                if event.is_past_expiry(now)
                    && publish.claimed_until.is_none_or(|it| Some(it) == *claim) =>
            {
                self.expire(id, context);
            }
            Cancelled if !has_started && !publish.may_have_reached_a_queue() => {
                publish.history.add_operation("cancel", None, now);
                publish.end(Status::Cancelled, now);
                self.deliveries.retain(|(message_id, _), _| *message_id != id);
            }
            Replayed { after } if matches!(publish.status, Status::Failed | Status::Unroutable) => {
                publish.history.add_operation("replay", None, now);
                (publish.status, publish.lane) = (Status::Pending, Some(Lane::Routing));
                (publish.due_at, publish.setbacks, publish.unroutable_since) =
                    (now + *after, 0, None);
            }
            Discarded => {
                publish.history.add_operation("discard", None, now);
                publish.end(Status::Discarded, now);
                self.for_each_delivery(id, context, |transition| {
                    if transition.delivery.is_open() || transition.delivery.is_waiting() {
                        transition.discard();
                    }
                });
            }
            _ => return Outcome::Ignored,
        }
        Outcome::applied_if(true)
    }

    /// Marks the message as erased, and ends its publish and all its open deliveries.
    pub(super) fn erase(&mut self, id: Uuid, context: Context) -> Outcome {
        let Some(message) = self.messages.get_mut(&id) else { return Outcome::NotFound };
        if std::mem::replace(&mut message.is_erased, true) {
            return Outcome::Ignored;
        }
        let publish = &mut message.publish;
        let reached_no_queue =
            publish.is_unsent() && !publish.may_have_reached_a_queue() && !publish.was_nacked;
        if publish.is_unsent() {
            publish.end(Status::Discarded, context.now);
        }
        publish.history.erase();
        // A replay or a backfill with a rate holds a copy back until the delivery is due. A retry may have had an
        // earlier copy.
        let has_not_left = |it: &Delivery| {
            reached_no_queue && it.attempts == 0
                || it.due_at > context.now && it.attempts == it.history.ladder_start
        };
        self.for_each_delivery(id, context, |transition| match transition.delivery.status {
            DeliveryStatus::Untracked if has_not_left(transition.delivery) => transition.discard(),
            // The gateway cannot know whether an untracked delivery was consumed, so the delivery
            // keeps its status.
            DeliveryStatus::Untracked => {
                transition.end(DeliveryStatus::Untracked);
                transition.delivery.history.is_withdrawn = true;
            }
            _ if transition.delivery.is_open() => transition.discard(),
            _ => {}
        });
        // Deliveries in a subscription that is being removed are left out, because writing them
        // could restore rows that have just been deleted.
        self.deliveries.retain(|key, _| key.0 != id || context.catalog.get(&key.1).is_some());
        let of_message = self.deliveries.range_mut((id, String::new())..);
        of_message.take_while(|(key, _)| key.0 == id).for_each(|(_, it)| it.history.erase());
        Outcome::applied_if(true)
    }

    /// Opens the delivery that a report is about, if the message should have one there.
    pub(super) fn join_late(
        &mut self,
        id: Uuid,
        subscription: &Subscription,
        report: &Report,
        context: Context,
    ) -> bool {
        let Some(LockedMessage { event, publish, is_erased: false }) = self.messages.get(&id)
        else {
            return false;
        };
        let is_match = subscription.matches(&event.exchange, &event.routing_key);
        let is_published = publish.status == Status::Published;
        let may_join = match report.change {
            // A pending publish will still reach a queue that is bound to the exchange, so only
            // other subscriptions have missed the event.
            DeliveryChange::Backfilled { .. } => {
                let is_missed =
                    publish.status == Status::Pending && !subscription.is_bound_to_exchange();
                is_match && (is_published || is_missed) && !event.is_past_expiry(context.now)
            }
            _ if !report.change.comes_from_a_copy() => false,
            // An unexpected copy must not add a delivery to a line, where it would be out of order.
            _ if subscription.ordered && event.ordering_key.is_some() => false,
            _ if is_published => report.joins_subscription,
            // The consumer of a new subscription can be quicker than the record of the broker's confirm.
            _ => {
                publish.may_have_reached_a_queue()
                    && (report.joins_subscription
                        || is_match && subscription.is_bound_to_exchange())
            }
        };
        may_join && self.open_delivery(id, subscription, context)
    }

    /// Gives the message a delivery in the subscription. Returns false if it has one there already.
    fn open_delivery(&mut self, id: Uuid, subscription: &Subscription, context: Context) -> bool {
        let LockedMessage { event, publish, .. } =
            self.messages.get_mut(&id).expect("it is locked");
        publish.needs_no_queue |= publish.is_unsent() && !subscription.is_bound_to_exchange();
        // An event that has yet to be routed still holds back the later ones of its key.
        publish.may_join_lines &= publish.lane == Some(Lane::Routing);
        let Some(delivery) = self.deliveries.get_mut(&(id, subscription.name.clone())) else {
            let delivery = Delivery::routed(event, subscription, context.now);
            self.deliveries.insert((id, subscription.name.clone()), delivery);
            if subscription.needs_own_copy(&event.exchange) {
                self.send_own_copy(id, subscription, context);
            }
            return true;
        };
        // The subscription was in mode `amqp` when the event came. The first publish will no longer
        // reach its consumers, so the delivery must become one that they can lease.
        if delivery.status == DeliveryStatus::Untracked && subscription.is_leased() {
            let mut transition = Transition::new(delivery, subscription, context.now);
            transition.wait(DeliveryStatus::Queued, Duration::ZERO);
        }
        false
    }

    fn route(&mut self, id: Uuid, context: Context) {
        let LockedMessage { event, publish, .. } =
            self.messages.get_mut(&id).expect("it is locked");
        if event.is_past_expiry(context.now) && publish.claimed_until.is_none() {
            return self.expire(id, context);
        }
        publish.routed_under = Some(context.catalog.version);
        if publish.lane == Some(Lane::Routing) {
            publish.lane = Some(Lane::Deferred);
        }
        publish.needs_no_queue |= !event.filtered_out.is_empty();
        let (event, may_join_lines) = (event.clone(), publish.may_join_lines);
        for subscription in event.destinations(context.catalog) {
            // Later events with the same key wait only for an event that has no delivery yet. Once
            // this event has one, they may have passed it, so it is too late to join a line.
            let needs_line = subscription.ordered && event.ordering_key.is_some();
            let is_listed = self.deliveries.contains_key(&(id, subscription.name.clone()));
            if !needs_line || may_join_lines || is_listed {
                self.open_delivery(id, subscription, context);
            }
        }
        let publish = &mut self.messages.get_mut(&id).expect("it is locked").publish;
        if publish.status == Status::Scheduled || publish.needs_no_queue {
            (publish.status, publish.unroutable_since) = (Status::Pending, None);
            publish.due_at = publish.due_at.min(context.now);
        }
    }

    /// The broker has routed the event by the bindings of this moment, which may be newer than the
    /// deliveries. A queue that may have been bound too late is sent a copy of its own.
    fn confirm(&mut self, id: Uuid, bound: &[String], context: Context) {
        let event = self.messages[&id].event.clone();
        for subscription in event.destinations(context.catalog).filter(|each| !each.ordered) {
            self.open_delivery(id, subscription, context);
            if subscription.is_bound_to_exchange() && !bound.contains(&subscription.name) {
                self.send_own_copy(id, subscription, context);
            }
        }
        let publish = &mut self.messages.get_mut(&id).expect("it is locked").publish;
        publish.attempts += 1;
        publish.history.last_error = None;
        publish.end(Status::Published, context.now);
    }

    /// Sends each bound queue a copy of its own, so that a queue that never confirms delays only
    /// its own subscription. The first publish is still retried, for any queue that belongs to no
    /// subscription.
    fn send_separate_copies(&mut self, id: Uuid, context: Context) {
        let LockedMessage { event, publish, .. } =
            self.messages.get_mut(&id).expect("it is locked");
        let matching = context.catalog.matching(&event.exchange, &event.routing_key);
        let bound = Vec::from_iter(matching.filter(|each| each.is_bound_to_exchange()));
        if bound.len() > 1 && !std::mem::replace(&mut publish.history.was_sent_apart, true) {
            publish.maybe_sent = true;
            for subscription in bound {
                self.open_delivery(id, subscription, context);
                self.send_own_copy(id, subscription, context);
            }
        }
    }

    /// Does nothing if the delivery is held, or if a consumer has reported on it already.
    fn send_own_copy(&mut self, id: Uuid, subscription: &Subscription, context: Context) {
        let key = (id, subscription.name.clone());
        let delivery = self.deliveries.get_mut(&key);
        if let Some(delivery) = delivery.filter(|it| it.is_waiting() && it.attempts == 0) {
            let mut transition = Transition::new(delivery, subscription, context.now);
            transition.wait(DeliveryStatus::Queued, Duration::ZERO);
            self.copies.extend(transition.into_copy().map(|copy| (key, copy)));
        }
    }

    /// Expires an unsent publish. Its untracked deliveries expire too, because this is the only
    /// case in which the gateway knows that they were not consumed.
    fn expire(&mut self, id: Uuid, context: Context) {
        let publish = &mut self.messages.get_mut(&id).expect("it is locked").publish;
        publish.end(Status::Expired, context.now);
        self.for_each_delivery(id, context, |transition| {
            let delivery = &transition.delivery;
            if delivery.status == DeliveryStatus::Untracked && delivery.attempts == 0 {
                transition.end(DeliveryStatus::Expired);
            } else {
                transition.review();
            }
        });
    }

    fn deliveries_of(&self, id: Uuid) -> impl Iterator<Item = (&(Uuid, String), &Delivery)> {
        self.deliveries.range((id, String::new())..).take_while(move |(key, _)| key.0 == id)
    }

    fn for_each_delivery(&mut self, id: Uuid, context: Context, change: impl Fn(&mut Transition)) {
        let of_message = self.deliveries.range_mut((id, String::new())..);
        for (key, delivery) in of_message.take_while(|(key, _)| key.0 == id) {
            let Some(subscription) = context.catalog.get(&key.1) else { continue };
            let mut transition = Transition::new(delivery, subscription, context.now);
            change(&mut transition);
            self.copies.extend(transition.into_copy().map(|copy| (key.clone(), copy)));
        }
    }
}
