//! Where the events of one statement go.

use std::collections::{BTreeMap, HashMap};

use uuid::Uuid;

use super::{NewMessage, Start};
use crate::{
    model::{Catalog, Schedule, subscription::Subscription},
    store::column,
};

pub(super) struct Routes<'a> {
    pub catalog_version: Uuid,
    /// One for each distinct exchange and routing key.
    pub all: Vec<Route<'a>>,
    /// For each message, its place in `all`. A scheduled message is routed when it is due.
    pub of_message: Vec<Option<usize>>,
}

pub(super) struct Route<'a> {
    pub subscriptions: Vec<&'a Subscription>,
    /// Many publishes by this route have just failed, so new ones stay out of the live lane.
    pub is_failing: bool,
}

impl Route<'_> {
    pub fn needs_no_queue(&self) -> bool {
        self.subscriptions.iter().any(|each| !each.is_bound_to_exchange())
    }
}

impl<'a> Routes<'a> {
    pub fn new(messages: &[NewMessage<'_>], catalog: &'a Catalog, start: Start<'a>) -> Self {
        let catalog_version = catalog.version;
        let is_failing = match start {
            Start::Outbox { is_failing, .. } => is_failing,
            Start::Adopted(subscription) => {
                let all = vec![Route { subscriptions: vec![subscription], is_failing: false }];
                return Self { catalog_version, all, of_message: vec![Some(0); messages.len()] };
            }
        };
        let (mut all, mut known) = (Vec::new(), HashMap::new());
        let of_message = column(messages, |NewMessage { event, .. }| {
            let (exchange, key) = (&*event.exchange, &*event.routing_key);
            (event.schedule == Schedule::Now).then(|| {
                *known.entry((exchange, key)).or_insert_with(|| {
                    let subscriptions = catalog.matching(exchange, key).collect();
                    all.push(Route { subscriptions, is_failing: is_failing(exchange, key) });
                    all.len() - 1
                })
            })
        });
        Self { catalog_version, all, of_message }
    }

    /// The lines that the messages join, in the order in which they are locked. Each comes with the first to join.
    pub fn lines(&self, messages: &[NewMessage<'a>]) -> BTreeMap<(&'a str, &'a str), Uuid> {
        let mut lines = BTreeMap::new();
        for (new, route) in messages.iter().zip(&self.of_message) {
            let Some((key, route)) = new.event.ordering_key.as_deref().zip(*route) else {
                continue;
            };
            for subscription in self.all[route].subscriptions.iter().filter(|each| each.ordered) {
                lines.entry((subscription.name.as_str(), key)).or_insert(new.id);
            }
        }
        lines
    }
}
