//! The state of the whole system, as one instance sees it.

use std::{sync::Arc, time::Duration};

use serde::Serialize;
use tokio::{sync::Mutex, time::Instant};
use utoipa::ToSchema;

use crate::{
    consume::push::Pusher,
    model::subscription::{Mode, Subscription},
    runtime::health::{JobState, Jobs},
    store::{
        self, Store,
        counts::{Counts, DeadLetterGroup},
    },
    subscriptions::{QueueState, Topology},
};

const FRESH_FOR: Duration = Duration::from_secs(1);
/// Counts are kept this many times as long as they took, so that watching costs Postgres little.
const THRIFT: u32 = 20;

pub struct StatsReader {
    store: Store,
    topology: Arc<Topology>,
    pushers: Vec<Arc<Pusher>>,
    jobs: Jobs,
    counts: Mutex<Option<(Instant, store::Result<Counts>)>>,
    /// Held while they are grouped, so that many viewers take one connection between them.
    grouping: Mutex<()>,
}

#[derive(Serialize, ToSchema)]
pub struct Stats {
    #[serde(flatten)]
    pub counts: Counts,
    pub broker: BrokerStats,
    pub subscriptions: Vec<SubscriptionStats>,
    /// This instance's background jobs.
    pub jobs: Vec<JobState>,
}

#[derive(Serialize, ToSchema)]
pub struct BrokerStats {
    pub state: BrokerState,
    /// Why it is not up.
    pub detail: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BrokerState {
    Up,
    Alarm,
    Down,
}

#[derive(Serialize, ToSchema)]
pub struct SubscriptionStats {
    pub name: String,
    #[schema(examples("pull"))]
    pub mode: &'static str,
    pub queue: String,
    pub state: SubscriptionState,
    /// Why it is not `ok`.
    pub detail: Option<String>,
    /// Messages ready in the queue a few seconds ago. Null while the broker is down.
    pub depth: Option<u32>,
    /// AMQP consumers. In pull and push these are gateways.
    pub consumers: Option<u32>,
    pub dead: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SubscriptionState {
    Ok,
    Paused,
    Misconfigured,
    Unknown,
}

impl StatsReader {
    pub fn new(
        store: Store,
        topology: Arc<Topology>,
        pushers: Vec<Arc<Pusher>>,
        jobs: Jobs,
    ) -> Self {
        Self {
            store,
            topology,
            pushers,
            jobs,
            counts: Mutex::default(),
            grouping: Mutex::default(),
        }
    }

    pub async fn stats(&self) -> store::Result<Stats> {
        let counts = self.counts().await?;
        Ok(Stats {
            broker: self.broker(),
            subscriptions: self.subscriptions(&counts),
            jobs: self.jobs(),
            counts,
        })
    }

    pub fn jobs(&self) -> Vec<JobState> {
        self.jobs.states()
    }

    pub async fn dead_letters(&self) -> store::Result<Vec<DeadLetterGroup>> {
        let _turn = self.grouping.lock().await;
        self.store.dead_letter_groups().await
    }

    pub fn broker(&self) -> BrokerStats {
        match self.topology.declared() {
            Err(reason) => BrokerStats { state: BrokerState::Down, detail: Some(reason) },
            Ok(declared) => {
                let detail = declared.session.publishing.alarm();
                BrokerStats {
                    state: if detail.is_some() { BrokerState::Alarm } else { BrokerState::Up },
                    detail,
                }
            }
        }
    }

    /// An error is kept too, or each caller in the queue would wait out a deadline of its own.
    async fn counts(&self) -> store::Result<Counts> {
        let mut cache = self.counts.lock().await;
        if let Some((_, counts)) = cache.as_ref().filter(|(expiry, _)| *expiry > Instant::now()) {
            return counts.clone();
        }
        let started = Instant::now();
        let counts = self.store.counts().await;
        let keep_for = if counts.is_ok() {
            (started.elapsed() * THRIFT).min(30 * FRESH_FOR)
        } else {
            Duration::ZERO
        };
        *cache = Some((Instant::now() + keep_for.max(FRESH_FOR), counts.clone()));
        counts
    }

    fn subscriptions(&self, counts: &Counts) -> Vec<SubscriptionStats> {
        let (catalog, declared) = (self.store.catalog(), self.topology.declared().ok());
        let dead = |name: &str| counts.dead.get(name).copied().unwrap_or(0);
        let known = catalog.subscriptions.iter().map(|subscription| {
            let queue = declared.as_ref().and_then(|all| all.queues.get(&subscription.name));
            let (state, detail) = self.state(subscription, queue);
            let found = queue.and_then(|queue| queue.found);
            SubscriptionStats {
                name: subscription.name.clone(),
                mode: subscription.mode.name(),
                queue: subscription.queue.clone(),
                state,
                detail,
                depth: found.map(|found| found.messages),
                consumers: found.map(|found| found.consumers),
                dead: dead(&subscription.name),
            }
        });
        let unreadable = catalog.unreadable.iter().map(|newer| SubscriptionStats {
            name: newer.name.clone(),
            mode: "unknown",
            queue: String::new(),
            state: SubscriptionState::Unknown,
            detail: Some(newer.reason.clone()),
            depth: None,
            consumers: None,
            dead: dead(&newer.name),
        });
        known.chain(unreadable).collect()
    }

    fn state(
        &self,
        subscription: &Subscription,
        queue: Option<&QueueState>,
    ) -> (SubscriptionState, Option<String>) {
        let Some(queue) = queue else { return (SubscriptionState::Unknown, None) };
        let pusher = self.pushers.iter().find(|pusher| pusher.subscription() == subscription.name);
        let is_read = queue.found.is_some_and(|found| found.consumers > 0);
        let unserved = match (subscription.mode, pusher) {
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
        match (unserved.or(queue.problem.clone()), pusher.and_then(|pusher| pusher.pause())) {
            (Some(problem), _) => (SubscriptionState::Misconfigured, Some(problem)),
            (None, Some(cause)) => (SubscriptionState::Paused, Some(cause)),
            (None, None) => (SubscriptionState::Ok, None),
        }
    }
}
