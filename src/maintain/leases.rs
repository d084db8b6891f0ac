//! The job that ends the leases that have run out. It works whether or not the broker is up.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    consume::reports::Reports,
    model::{
        Catalog,
        lifecycle::{DeliveryChange, Outcome, Report},
        subscription::Mode,
    },
    runtime::job::{Job, Run},
    store::{self, Store, bookmark::Bookmark, leases::EndedLease},
};

const CHECK_EVERY: Duration = Duration::from_millis(500);
const LEASES_PER_PASS: usize = 500;

pub struct LeaseExpiry {
    store: Store,
    reports: Arc<Reports>,
    bookmark: Bookmark,
    started_at: Instant,
    postgres_failed_at: Option<Instant>,
}

impl Job for LeaseExpiry {
    fn name(&self) -> &'static str {
        "leases"
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let ended = self.end_leases(run).await;
        let ended = ended.inspect_err(|_| self.postgres_failed_at = Some(Instant::now()))?;
        Ok(if ended == LEASES_PER_PASS { Duration::ZERO } else { CHECK_EVERY })
    }
}

impl LeaseExpiry {
    pub fn new(store: Store, reports: Arc<Reports>) -> Self {
        Self {
            store,
            reports,
            bookmark: Bookmark::default(),
            started_at: Instant::now(),
            postgres_failed_at: None,
        }
    }

    /// Gives how many it has dealt with.
    async fn end_leases(&mut self, run: &Run) -> store::Result<usize> {
        let catalog = self.store.catalog();
        let names = Vec::from_iter(catalog.subscriptions.iter().map(|each| each.name.as_str()));
        let set_aside = run.health.messages_set_aside();
        let leases = self
            .store
            .ended_leases(&names, &set_aside, LEASES_PER_PASS, &mut self.bookmark)
            .await?;
        if !leases.is_empty() {
            // Reads go on working while commits wait, so only a write shows that outage.
            self.store.wait_for_standby().await?;
        }
        let report = |lease: &EndedLease| {
            let change =
                DeliveryChange::LeaseRanOut { is_excused: self.is_excused(lease, &catalog) };
            (lease.message_id, Report::new(&lease.subscription, change))
        };
        let outcomes = self.reports.record(leases.iter().map(report).collect()).await?;
        let mut dealt_with = leases.len();
        for (lease, outcome) in leases.iter().zip(outcomes) {
            match outcome {
                Err(error) => run.health.set_aside(lease.message_id, error),
                Ok(Outcome::Unreadable) => {
                    run.health.set_aside(lease.message_id, Outcome::UNREADABLE)
                }
                Ok(Outcome::Ignored | Outcome::NotFound) => dealt_with -= 1,
                Ok(Outcome::Applied(_)) => {}
            }
        }
        Ok(dealt_with)
    }

    /// A consumer is not to blame if it may have had nowhere to send its ack.
    fn is_excused(&self, lease: &EndedLease, catalog: &Catalog) -> bool {
        // In push the lease was a gateway's own.
        catalog.get(&lease.subscription).is_some_and(|each| each.mode == Mode::Push)
            || lease.spans_a_restart
            || self.postgres_failed_at.is_some_and(|at| lease.began_before(at.elapsed()))
            // It ran out before this instance started and is still open, so no gateway was there for the ack.
            || lease.ended_before(self.started_at.elapsed())
    }
}
