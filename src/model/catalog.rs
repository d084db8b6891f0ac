//! The subscriptions that are recorded in Postgres, and which of them an event matches.

use std::{collections::BTreeSet, sync::Arc};

use uuid::Uuid;

use super::subscription::{Binding, Subscription};

#[derive(Debug, Clone, Default)]
pub struct Catalog {
    /// Postgres renews this whenever a subscription changes.
    pub version: Uuid,
    /// In the order of their names' bytes.
    pub subscriptions: Vec<Arc<Subscription>>,
    pub unreadable: Vec<UnreadableSubscription>,
}

/// A subscription whose settings only a newer version understands. This version lists it on the
/// messages that match it, and leaves the rest to the newer one.
#[derive(Debug, Clone)]
pub struct UnreadableSubscription {
    pub name: String,
    pub bindings: BTreeSet<Binding>,
    pub reason: String,
}

/// The names of the subscriptions that a message is for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Matched {
    /// The subscriptions that report their successes.
    pub tracked: Vec<String>,
    pub untracked: Vec<String>,
}

impl Catalog {
    pub fn get(&self, name: &str) -> Option<&Arc<Subscription>> {
        let place = self.subscriptions.binary_search_by_key(&name, |each| &each.name).ok()?;
        Some(&self.subscriptions[place])
    }

    pub fn is_unreadable(&self, name: &str) -> bool {
        self.unreadable.iter().any(|newer| newer.name == name)
    }

    pub fn matching(&self, exchange: &str, routing_key: &str) -> Matched {
        let mut matched = Matched::default();
        for each in self.subscriptions.iter().filter(|each| each.matches(exchange, routing_key)) {
            matched.add(&each.name, each.is_tracked());
        }
        for each in &self.unreadable {
            if each.bindings.iter().any(|binding| binding.matches(exchange, routing_key)) {
                matched.add(&each.name, true);
            }
        }
        matched
    }
}

impl Matched {
    /// Each name, and whether it is tracked.
    pub fn iter(&self) -> impl Iterator<Item = (&str, bool)> + Clone {
        let tracked = self.tracked.iter().map(|name| (name.as_str(), true));
        tracked.chain(self.untracked.iter().map(|name| (name.as_str(), false)))
    }

    /// `None` if the subscription is not listed.
    pub fn is_tracked(&self, name: &str) -> Option<bool> {
        self.iter().find_map(|(listed, is_tracked)| (listed == name).then_some(is_tracked))
    }

    pub fn includes(&self, name: &str) -> bool {
        self.is_tracked(name).is_some()
    }

    /// Lists a subscription, or moves it if it is in the other list.
    pub fn add(&mut self, name: &str, is_tracked: bool) {
        let (to, from) = match is_tracked {
            true => (&mut self.tracked, &mut self.untracked),
            false => (&mut self.untracked, &mut self.tracked),
        };
        from.retain(|listed| listed != name);
        if !to.iter().any(|listed| listed == name) {
            to.push(name.to_owned());
        }
    }
}
