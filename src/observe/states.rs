//! Each subscription's state as this instance sees it, and since when it has been so.

use std::{collections::HashMap, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    consume::{push::Pushers, receipt::Receipts},
    model::subscription::{Mode, Subscription},
    runtime::job::{Job, Run},
    store::Store,
    subscriptions::{QueueState, Topology},
};

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SubscriptionState {
    Ok,
    Paused,
    Misconfigured,
    Unknown,
}

#[derive(Clone)]
pub struct Condition {
    pub state: SubscriptionState,
    pub detail: Option<String>,
    pub since: DateTime<Utc>,
}

pub struct States {
    store: Store,
    topology: Arc<Topology>,
    pushers: Pushers,
    receipts: Arc<Receipts>,
    last_seen: Mutex<HashMap<String, Condition>>,
}

/// The job that notes when a state changes, whether or not anyone is asking.
pub struct StateClock(pub Arc<States>);

impl Job for StateClock {
    fn name(&self) -> &'static str {
        "states"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        // This is also how a pause on another instance gets known within a second.
        let read = self.0.store.current_catalog().await;
        self.0.now();
        read?;
        Ok(Duration::from_secs(1))
    }
}

impl States {
    pub fn new(
        store: Store,
        topology: Arc<Topology>,
        pushers: Pushers,
        receipts: Arc<Receipts>,
    ) -> Self {
        Self { store, topology, pushers, receipts, last_seen: Mutex::default() }
    }

    /// By subscription.
    pub fn now(&self) -> HashMap<String, Condition> {
        let mut last_seen = self.last_seen.lock();
        let (catalog, declared) = (self.store.catalog(), self.topology.declared().ok());
        let known = catalog.subscriptions.iter().map(|each| {
            let queue = declared.as_ref().and_then(|all| all.queues.get(&each.name));
            (&each.name, self.state(each, queue))
        });
        let conditions = known.map(|(name, (state, detail))| {
            let unchanged = last_seen.get(name).filter(|before| before.state == state);
            let since = unchanged.map_or_else(Utc::now, |before| before.since);
            (name.clone(), Condition { state, detail, since })
        });
        *last_seen = conditions.collect();
        last_seen.clone()
    }

    fn state(
        &self,
        subscription: &Subscription,
        queue: Option<&QueueState>,
    ) -> (SubscriptionState, Option<String>) {
        if let Some(pause) = subscription.pause() {
            let reason = pause.reason.as_deref().unwrap_or("paused by an operator");
            return (SubscriptionState::Paused, Some(reason.to_owned()));
        }
        // Pull and push go on while the broker is away.
        if queue.is_none() && !subscription.is_leased() {
            return (SubscriptionState::Unknown, None);
        }
        let pusher = self.pushers.get(&subscription.name);
        let is_read =
            queue.is_none_or(|queue| queue.found.is_some_and(|found| found.consumers > 0));
        let unserved = match (subscription.mode, &pusher) {
            (Mode::Push, None) if !is_read => Some(
                "its mode is push, but this instance's settings have no URL for it, and no other instance is pushing"
                    .to_owned(),
            ),
            (Mode::Push, _) | (_, None) => None,
            (mode, Some(_)) => Some(format!(
                "this instance's settings say push, but another instance has recorded the mode {}, so nothing is pushed",
                mode.name()
            )),
        };
        let problem = unserved
            .or(queue.and_then(|queue| queue.problem.clone()))
            .or_else(|| self.receipts.mistake(&subscription.name));
        match (problem, pusher.and_then(|pusher| pusher.pause())) {
            (Some(problem), _) => (SubscriptionState::Misconfigured, Some(problem)),
            (None, Some(cause)) => (SubscriptionState::Paused, Some(cause)),
            (None, None) => (SubscriptionState::Ok, None),
        }
    }
}
