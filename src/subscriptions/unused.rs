//! What Postgres has recorded of the subscriptions, but the settings no longer have.

use std::{sync::Arc, time::Duration};

use crate::model::{
    Catalog,
    subscription::{Binding, Subscription},
};

pub struct Unused {
    pub of: Arc<Subscription>,
    pub part: UnusedPart,
}

pub enum UnusedPart {
    Whole,
    Binding(Binding),
    Delay(Duration),
}

pub fn find(catalog: &Catalog, wanted: &[Subscription]) -> Vec<Unused> {
    let mut found = Vec::new();
    for recorded in &catalog.subscriptions {
        let unused = |part| Unused { of: recorded.clone(), part };
        let Some(wanted) = wanted.iter().find(|wanted| wanted.name == recorded.name) else {
            found.push(unused(UnusedPart::Whole));
            continue;
        };
        let bindings = recorded.bindings.difference(&wanted.bindings).cloned();
        let delays = recorded.delays.difference(&wanted.delays).copied();
        found.extend(
            bindings.map(UnusedPart::Binding).chain(delays.map(UnusedPart::Delay)).map(unused),
        );
    }
    found
}

impl std::fmt::Display for Unused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.part {
            UnusedPart::Whole => {}
            UnusedPart::Binding(Binding { exchange, topic }) => {
                write!(f, "topic {topic:?} on {exchange} of ")?
            }
            UnusedPart::Delay(delay) => {
                write!(f, "delay {} of ", humantime::format_duration(*delay))?
            }
        }
        write!(f, "subscription {}", self.of.name)
    }
}
