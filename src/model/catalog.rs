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
        let place = self.subscriptions.binary_search_by_key(&name, |each| &each.name).ok()?;
        Some(&self.subscriptions[place])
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
