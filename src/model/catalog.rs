//! The subscriptions that are recorded in Postgres, and which of them an event matches.

use std::sync::Arc;

use uuid::Uuid;

use super::subscription::Subscription;

#[derive(Debug, Clone, Default)]
pub struct Catalog {
    /// Postgres renews this whenever a subscription changes.
    pub version: Uuid,
    /// In the order of their names' bytes.
    pub subscriptions: Vec<Arc<Subscription>>,
}

impl Catalog {
    pub fn get(&self, name: &str) -> Option<&Arc<Subscription>> {
        Some(&self.subscriptions[self.place_of(name).ok()?])
    }

    /// Replaces any subscription of the same name.
    pub fn insert(&mut self, subscription: Arc<Subscription>) {
        match self.place_of(&subscription.name) {
            Ok(place) => self.subscriptions[place] = subscription,
            Err(place) => self.subscriptions.insert(place, subscription),
        }
    }

    /// Whether it has this subscription, with no difference that the broker would see.
    pub fn has_topology_of(&self, subscription: &Subscription) -> bool {
        self.get(&subscription.name).is_some_and(|own| own.has_topology_of(subscription))
    }

    fn place_of(&self, name: &str) -> Result<usize, usize> {
        self.subscriptions.binary_search_by_key(&name, |each| &each.name)
    }

    pub fn matching<'a, 'key>(
        &'a self,
        exchange: &'key str,
        routing_key: &'key str,
    ) -> impl Iterator<Item = &'a Subscription> + Clone + use<'a, 'key> {
        let all = self.subscriptions.iter().map(Arc::as_ref);
        all.filter(move |each| each.matches(exchange, routing_key))
    }
}
