//! Each subscription's state, and since when it has been so. The times are kept in Postgres, so they outlast a
//! restart and are the same on every instance.

use std::{collections::HashMap, sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    consume::{push::Pushers, receipt::Receipts},
    model::subscription::{Mode, Pause, Subscription},
    runtime::{
        job::{Job, Run},
        watch::Watch,
    },
    store::{
        self, Store,
        outages::Outage,
        troubles::{ENDS_AFTER, Sighting, Trouble, TroublePeriod},
    },
    subscriptions::{QueueState, Topology},
    telemetry::metrics::METRICS,
};

/// After a start or an outage of Postgres, instances need time to find an ongoing trouble again. Until then, none may
/// take it for ended.
const NOTICES_TROUBLE_WITHIN: Duration = Duration::from_secs(10);
const STALLED_ELSEWHERE: &str =
    "the endpoint answers HTTP 429, or has asked for a pause with Retry-After";

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum SubscriptionState {
    Ok,
    Paused,
    Failing,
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
    /// What all instances share, as it was a second ago.
    shared: Mutex<Shared>,
    last_seen: Mutex<HashMap<String, Condition>>,
}

/// Both are by subscription.
#[derive(Default)]
struct Shared {
    outages: HashMap<String, Outage>,
    troubles: HashMap<String, Vec<TroublePeriod>>,
}

/// What an instance finds by itself.
enum Finding {
    Well,
    /// The instance has no link to the broker, which says nothing of the subscription.
    Unknown,
    /// `since` is set where the cause itself is stored with its time.
    Trouble {
        trouble: Trouble,
        detail: String,
        since: Option<DateTime<Utc>>,
    },
}

/// The job that records each change of state, whether or not anyone is asking.
pub struct StateClock {
    states: Arc<States>,
    watch: Watch,
}

impl StateClock {
    pub fn new(states: Arc<States>) -> Self {
        Self { states, watch: Watch::new(ENDS_AFTER) }
    }
}

impl Job for StateClock {
    fn name(&self) -> &'static str {
        "states"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        let shared = self.states.share(&mut self.watch).await;
        self.states.now();
        shared?;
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
        let (shared, last_seen) = Default::default();
        Self { store, topology, pushers, receipts, shared, last_seen }
    }

    /// Tells the other instances what this one finds, and learns what they have found.
    async fn share(&self, watch: &mut Watch) -> store::Result<()> {
        // Reading the catalog is also how a pause on another instance gets known within a second.
        let catalog = self.store.current_catalog().await?;
        self.note_outages(self.store.outages().await?);
        let (mut sightings, mut watched_names) = (Vec::new(), Vec::new());
        for each in &catalog.subscriptions {
            match self.find(each, &self.shared.lock().outages) {
                Finding::Trouble { trouble, since, .. } => {
                    sightings.push(Sighting { subscription: each.name.clone(), trouble, since });
                }
                Finding::Well => {}
                Finding::Unknown => continue,
            }
            watched_names.push(each.name.as_str());
        }
        if watch.look() < NOTICES_TROUBLE_WITHIN {
            watched_names.clear();
        }
        let mut troubles = HashMap::<_, Vec<_>>::new();
        for period in self.store.share_troubles(&sightings, &watched_names).await? {
            troubles.entry(period.subscription.clone()).or_default().push(period);
        }
        self.shared.lock().troubles = troubles;
        Ok(())
    }

    fn note_outages(&self, outages: Vec<Outage>) {
        let now = HashMap::from_iter(outages.into_iter().map(|it| (it.subscription.clone(), it)));
        let known = &mut self.shared.lock().outages;
        // The error may quote a message, and a log cannot be erased.
        for subscription in now.keys().filter(|name| !known.contains_key(*name)) {
            tracing::warn!(subscription, "the consumer is failing; /stats has the error");
        }
        for subscription in known.keys().filter(|name| !now.contains_key(*name)) {
            tracing::info!(subscription, "the consumer is no longer failing");
        }
        *known = now;
    }

    /// By subscription.
    pub fn now(&self) -> HashMap<String, Condition> {
        let (mut last_seen, shared) = (self.last_seen.lock(), self.shared.lock());
        let catalog = self.store.catalog();
        let conditions = catalog.subscriptions.iter().map(|each| {
            (each.name.clone(), self.condition(each, &shared, last_seen.get(&each.name)))
        });
        let conditions = conditions.collect();
        for name in std::mem::replace(&mut *last_seen, conditions).keys() {
            if catalog.get(name).is_none() {
                self.receipts.forget(name);
                METRICS.forget(name);
            }
        }
        last_seen.clone()
    }

    fn condition(
        &self,
        subscription: &Subscription,
        shared: &Shared,
        before: Option<&Condition>,
    ) -> Condition {
        let periods = shared.troubles.get(&subscription.name).map_or(&[][..], Vec::as_slice);
        let ongoing = |trouble| periods.iter().find(|it| it.trouble == trouble && !it.has_ended);
        let (state, detail, since) = match self.find(subscription, &shared.outages) {
            Finding::Trouble { trouble, detail, since } => {
                let since = since.or(ongoing(trouble).map(|period| period.since));
                (trouble.into(), Some(detail), since)
            }
            Finding::Unknown => (SubscriptionState::Unknown, None, None),
            // Only an instance that has something to push finds a stall by itself.
            Finding::Well => match ongoing(Trouble::Stalled) {
                Some(stall) => {
                    (SubscriptionState::Paused, Some(STALLED_ELSEWHERE.into()), Some(stall.since))
                }
                None => {
                    // A misconfiguration that goes on is another instance's own.
                    let is_over =
                        |it: &&TroublePeriod| it.has_ended || it.trouble != Trouble::Misconfigured;
                    let last_trouble =
                        periods.iter().filter(is_over).map(|period| period.seen_at).max();
                    (SubscriptionState::Ok, None, last_trouble.or(Some(subscription.created_at)))
                }
            },
        };
        let seen_here_since = before.filter(|it| it.state == state).map(|it| it.since);
        Condition { state, detail, since: since.or(seen_here_since).unwrap_or_else(Utc::now) }
    }

    fn find(&self, subscription: &Subscription, outages: &HashMap<String, Outage>) -> Finding {
        let found = |trouble, detail: &str, since| Finding::Trouble {
            trouble,
            detail: detail.to_owned(),
            since,
        };
        if let Some(Pause { reason, at, .. }) = subscription.pause() {
            let reason = reason.as_deref().unwrap_or("no reason was given");
            return found(Trouble::Paused, reason, Some(*at));
        }
        let declared = self.topology.declared().ok();
        let queue = declared.as_ref().and_then(|all| all.queues.get(&subscription.name));
        // Pull and push go on while the broker is away.
        if queue.is_none() && !subscription.is_leased() {
            return Finding::Unknown;
        }
        if let Some(problem) = self.misconfiguration(subscription, queue) {
            return found(Trouble::Misconfigured, &problem, None);
        }
        if let Some(cause) = self.pushers.get(&subscription.name).and_then(|it| it.stall()) {
            return found(Trouble::Stalled, &cause, None);
        }
        match outages.get(&subscription.name).filter(|_| subscription.is_tracked()) {
            Some(Outage { failing_since, error, .. }) => {
                let error = error.as_deref().unwrap_or("its messages fail");
                found(Trouble::Failing, error, Some(*failing_since))
            }
            None => Finding::Well,
        }
    }

    fn misconfiguration(
        &self,
        subscription: &Subscription,
        queue: Option<&QueueState>,
    ) -> Option<String> {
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
        unserved
            .or(queue.and_then(|queue| queue.problem.clone()))
            .or_else(|| self.receipts.mistake(&subscription.name))
    }
}

impl From<Trouble> for SubscriptionState {
    fn from(trouble: Trouble) -> Self {
        match trouble {
            Trouble::Paused | Trouble::Stalled => Self::Paused,
            Trouble::Failing => Self::Failing,
            Trouble::Misconfigured => Self::Misconfigured,
        }
    }
}
