//! Cases that the simulation cannot reach, because its settings never change and its events start out routed.

use std::sync::Arc;

use super::{
    simulation::{self, LEASE, Story},
    *,
};
use crate::model::{DeliveryStatus::*, Status, subscription::Subscription};

const IDS: [Uuid; 2] = [Uuid::from_u128(1), Uuid::from_u128(2)];
const NOW: DateTime<Utc> = DateTime::UNIX_EPOCH;
const ROUTED: Change = Change::Publish(PublishChange::Routed);

/// Two events of one key that have yet to be routed.
fn stored() -> State {
    let message = |(number, id)| {
        let event = EventFacts {
            exchange: "events".to_owned(),
            ordering_key: Some("key".to_owned()),
            ordering_number: Some(number),
            routing_key: "a".to_owned(),
            ..EventFacts::default()
        };
        let new = Publish::new(Status::Pending, 0, NOW, History::default());
        let publish = Publish { lane: Some(Lane::Routing), may_join_lines: true, ..new };
        (id, LockedMessage { event, publish, is_erased: false })
    };
    State { messages: (1..).zip(IDS).map(message).collect(), ..State::default() }
}

/// Each subscription is given by its name and by the one of the simulation whose settings it has.
fn apply(state: &mut State, subscriptions: &[(&str, &str)], changes: &[(Uuid, Change)]) {
    let known = simulation::catalog(&Story::default());
    let renamed = |(name, like): &(&str, &str)| {
        Arc::new(Subscription {
            name: (*name).to_owned(),
            ..Subscription::clone(known.get(like).unwrap())
        })
    };
    let subscriptions = subscriptions.iter().map(renamed).collect();
    let catalog = Catalog { subscriptions, ..Catalog::default() };
    state.apply(changes, Context { catalog: &catalog, now: NOW, next_sequence: 9, next_place: 9 });
}

fn report(id: Uuid, change: DeliveryChange) -> (Uuid, Change) {
    (id, Change::to_delivery("a", change))
}

fn status(state: &State, id: Uuid, name: &str) -> Option<DeliveryStatus> {
    Some(state.deliveries.get(&(id, name.to_owned()))?.status)
}

#[test]
fn a_backfill_that_comes_before_routing_keeps_the_event_from_no_line() {
    let (mut state, settings) = (stored(), [("a", "pull"), ("b", "pull-ordered")]);
    let backfill = report(IDS[0], DeliveryChange::Backfilled { after: Duration::ZERO });

    apply(&mut state, &settings, &[backfill, (IDS[0], ROUTED)]);

    assert_eq!(status(&state, IDS[0], "b"), Some(Queued));
}

#[test]
fn a_subscription_that_turns_to_pull_before_the_confirm_gets_the_event() {
    let mut state = stored();
    apply(&mut state, &[("a", "amqp-plain"), ("b", "pull")], &[(IDS[0], ROUTED)]);
    state.messages.get_mut(&IDS[0]).unwrap().publish.claimed_until = Some(NOW);

    let confirmed = Change::Publish(PublishChange::Confirmed { claim: NOW, bound: [].into() });
    apply(&mut state, &[("a", "pull"), ("b", "pull"), ("c", "pull")], &[(IDS[0], confirmed)]);

    assert_eq!(["a", "c"].map(|name| status(&state, IDS[0], name)), [Some(Queued); 2]);
}

#[test]
fn only_the_first_in_a_line_gets_a_copy_when_leases_outlast_a_change_to_amqp() {
    let (mut state, pulled) = (stored(), [("a", "pull-ordered")]);
    apply(&mut state, &pulled, &IDS.map(|id| (id, ROUTED)));
    let lease = |id, behind| report(id, DeliveryChange::Leased { duration: LEASE, behind });
    apply(&mut state, &pulled, &[lease(IDS[0], None), lease(IDS[1], Some(NOW))]);
    state.deliveries.values_mut().for_each(|delivery| delivery.due_at = NOW);

    let ran_out = IDS.map(|id| report(id, DeliveryChange::LeaseRanOut { is_excused: false }));
    apply(&mut state, &[("a", "amqp-ordered")], &ran_out);

    assert_eq!(IDS.map(|id| status(&state, id, "a")), [Some(Retrying), Some(Held)]);
    let with_copy = state.copies.iter().filter(|(_, copy)| copy.is_some());
    assert_eq!(Vec::from_iter(with_copy.map(|((id, _), _)| *id)), [IDS[0]]);
}
