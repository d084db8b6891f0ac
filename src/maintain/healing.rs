//! The job that sends again what Postgres awaits and the broker no longer has. `model::healing`
//! has the rule.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::indexing;
use crate::{
    consume::reports::QueueProgress,
    model::{
        DeliveryStatus,
        healing::ByPriority,
        lifecycle::{Change, Missing, SLACK},
        subscription::{Mode, Subscription},
    },
    runtime::job::{Job, Run},
    store::{self, Store},
    subscriptions::{Declared, Topology},
    telemetry::metrics::METRICS,
};

const CHECK_EVERY: Duration = Duration::from_millis(250);
const PAGE: usize = 1000;
/// In pull and push, a copy that has left its queue is leased or given back well within this.
const PREFETCH_PATIENCE: Duration = Duration::from_secs(15);
/// After a longer gap between two looks, receipts may be waiting that nobody could record.
const LONGEST_GAP: Duration = Duration::from_secs(30);
/// Healing waits while resends are this far behind, so that a large loss holds up no one's retries.
const RESENDS_BEHIND: Duration = Duration::from_secs(1);
/// No transaction that is still open can add a delivery that was expected longer ago than this.
const SETTLED_AFTER: Duration = Duration::from_secs(10);
/// A restore or a failover may bring older ones back.
const FROM_START_EVERY: Duration = Duration::from_secs(300);

pub struct Healer {
    store: Store,
    topology: Arc<Topology>,
    progress: QueueProgress,
    last_look: Option<(Instant, Arc<Declared>)>,
    /// When each queue was last found gone. No patience is needed for what it held.
    vanished_at: HashMap<String, DateTime<Utc>>,
    /// The subscriptions that may have lost copies, and the times before which those were expected.
    losses: HashMap<String, ByPriority>,
    /// By subscription, where the next search may begin. Behind that are only ended deliveries, which
    /// stay in the index for as long as someone holds an old snapshot.
    searched: HashMap<String, Searched>,
    /// The last pass has left more to send.
    is_healing: bool,
}

struct Searched {
    up_to: ByPriority,
    from_start_at: Instant,
}

impl Job for Healer {
    fn name(&self) -> &'static str {
        "healing"
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let Ok(declared) = self.topology.declared() else { return Ok(CHECK_EVERY) };
        if self.last_look.as_ref().is_none_or(|(_, last)| !Arc::ptr_eq(last, &declared)) {
            self.look(declared);
        }
        if self.losses.is_empty()
            || self.is_healing && self.store.are_resends_behind_by(RESENDS_BEHIND).await?
        {
            return Ok(CHECK_EVERY);
        }
        self.is_healing = false;
        // A page for each in turn, so that a large loss holds up no small one.
        for (name, lost_before) in std::mem::take(&mut self.losses) {
            if self.heal_page(&name, &lost_before, run).await? == PAGE {
                self.losses.insert(name, lost_before);
                self.is_healing = true;
            }
        }
        Ok(Duration::ZERO)
    }
}

impl Healer {
    pub fn new(store: Store, topology: Arc<Topology>, progress: QueueProgress) -> Self {
        let (last_look, vanished_at, losses, searched, is_healing) = Default::default();
        Self { store, topology, progress, last_look, vanished_at, losses, searched, is_healing }
    }

    /// Takes in what a check of the topology has found.
    fn look(&mut self, declared: Arc<Declared>) {
        let (catalog, now) = (self.store.catalog(), Instant::now());
        let mut all_progress = self.progress.lock();
        let is_unbroken = self.last_look.take().is_some_and(|(at, last)| {
            now - at < LONGEST_GAP && Arc::ptr_eq(&last.session, &declared.session)
        });
        all_progress.retain(|name, _| is_unbroken && catalog.get(name).is_some());
        let is_running = |name: &String| catalog.get(name).is_some_and(|it| it.pause().is_none());
        self.losses.retain(|name, _| is_unbroken && is_running(name));
        self.searched.retain(|name, _| is_unbroken && is_running(name));
        for subscription in catalog.subscriptions.iter().filter(|each| each.is_tracked()) {
            let name = &subscription.name;
            let Some(queue) = declared.queues.get(name) else { continue };
            // A series that begins at 1 would hide the first recovery from `increase`.
            METRICS.recovered.with_label_values(&[name]);
            self.vanished_at.extend(queue.vanished_at.map(|at| (name.clone(), at)));
            if subscription.pause().is_some() {
                all_progress.remove(name);
                continue;
            }
            let Some(found) = queue.found.filter(|_| queue.is_fresh) else { continue };
            let progress = all_progress.entry(name.clone()).or_default();
            // An AMQP consumer's report on a copy may be among those that nobody has read yet. While
            // receipts are unread, an empty queue proves nothing. The receipts that have been read still
            // show how far the queue has got, so a busy queue heals even if the gateway stays behind.
            let is_amqp = matches!(subscription.mode, Mode::Amqp { .. });
            let is_empty = found.messages == 0 && !(is_amqp && declared.unread_receipts > 0);
            if !(is_amqp && queue.unread_rejections > 0) {
                progress.look(is_empty.then_some(declared.checked_at), patience(subscription), now);
            }
            let vanished = self.vanished_at.get(name).map(|at| *at + SLACK);
            let lost_before = progress.lost_before().map(|time| time.max(vanished));
            if lost_before.iter().any(Option::is_some) {
                self.losses.insert(name.clone(), lost_before);
            }
        }
        self.last_look = Some((now, declared));
    }

    async fn find_overdue(
        &mut self,
        name: &str,
        lost_before: &ByPriority,
        except: &[Uuid],
    ) -> store::Result<Vec<(Uuid, DateTime<Utc>)>> {
        let now = Instant::now();
        let searched = (self.searched.entry(name.to_owned()))
            .or_insert(Searched { up_to: ByPriority::default(), from_start_at: now });
        let is_from_start = now >= searched.from_start_at;
        let from = if is_from_start { ByPriority::default() } else { searched.up_to };
        let overdue = self.store.overdue(name, &from, lost_before, except, PAGE).await;
        if is_from_start {
            // It may have failed by taking too long, so the short searches get some turns first.
            searched.from_start_at = now + FROM_START_EVERY / if overdue.is_ok() { 1 } else { 20 };
        }
        let overdue = overdue?;
        let settled = self.last_look.as_ref().map(|(_, look)| look.checked_at - SETTLED_AFTER);
        searched.up_to = match overdue.is_empty() && except.is_empty() {
            true => lost_before.map(|time| time.min(settled)),
            false => from,
        };
        Ok(overdue)
    }

    /// Gives how many deliveries it has looked at.
    async fn heal_page(
        &mut self,
        name: &str,
        lost_before: &ByPriority,
        run: &Run,
    ) -> store::Result<usize> {
        let set_aside = run.health.messages_set_aside();
        let overdue = self.find_overdue(name, lost_before, &set_aside).await?;
        let missing = |(id, expected_before)| {
            (id, Change::Missing(Missing { subscription: name.to_owned(), expected_before }))
        };
        let changes = Vec::from_iter(overdue.into_iter().map(missing));
        self.store.new_copies().keep_pace(changes.len()).await;
        let applied = indexing::apply(&self.store, &changes, &run.health).await?;
        let count = applied.iter().filter(|each| each.is_recovery).count() as u64;
        let dead = applied.iter().filter(|each| each.delivery_status == Some(DeliveryStatus::Dead));
        if let dead @ 1.. = dead.count() as u64 {
            tracing::warn!(
                subscription = name,
                dead,
                "gave up on messages for which no receipt came"
            );
            METRICS.attempts.with_label_values(&[name, "dead"]).inc_by(dead);
        }
        if count > 0 {
            tracing::warn!(
                subscription = name,
                count,
                "sending again what the broker no longer has"
            );
            METRICS.recovered.with_label_values(&[name]).inc_by(count);
            // A deleted binding may be the cause.
            self.topology.doubt_bindings(name);
        }
        Ok(changes.len())
    }
}

/// How long a copy may be out of its queue with nothing heard of it.
fn patience(subscription: &Subscription) -> Duration {
    match subscription.mode {
        Mode::Amqp { .. } => subscription.receipt_timeout,
        Mode::Pull { .. } | Mode::Push => PREFETCH_PATIENCE,
    }
}
