//! The job that sends again what the broker has lost or holds back.

use std::{sync::Arc, time::Duration};

use uuid::Uuid;

use crate::{
    consume::reports::Reports,
    model::lifecycle::{DeliveryChange, Report},
    runtime::job::{Job, Run},
    store::{self, Store},
    subscriptions::Topology,
};

const CHECK_EVERY: Duration = Duration::from_millis(500);
const DELIVERIES_PER_PASS: usize = 500;
/// A broker takes connections a little before the last of its queues is up.
const BROKER_BOOTS_WITHIN: Duration = Duration::from_secs(5);
const RETRY_PATIENCE: Duration = Duration::from_secs(10);

pub struct Refills {
    pub store: Store,
    pub topology: Arc<Topology>,
    pub reports: Arc<Reports>,
}

impl Job for Refills {
    fn name(&self) -> &'static str {
        "refills"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        let has_more = self.refill().await? | self.resend_stalled().await?;
        Ok(if has_more { Duration::ZERO } else { CHECK_EVERY })
    }
}

impl Refills {
    async fn refill(&self) -> store::Result<bool> {
        let Some(refill) = self.store.claim_refill().await? else { return Ok(false) };
        self.resend(&refill.subscription, &refill.message_ids).await?;
        self.store.finish_refill_page(&refill).await?;
        Ok(true)
    }

    /// A booting RabbitMQ may pass an expired retry to a work queue that is not up yet, and then
    /// holds it until its next restart. Looking only at retries that were due when this session
    /// began, and only while their queue is empty, spares most slow consumers a second copy.
    async fn resend_stalled(&self) -> store::Result<bool> {
        let Ok(declared) = self.topology.declared() else { return Ok(false) };
        let since_boot = declared.session.opened_at.elapsed().saturating_sub(BROKER_BOOTS_WITHIN);
        if since_boot < RETRY_PATIENCE {
            return Ok(false);
        }
        let mut has_more = false;
        for (name, queue) in &declared.queues {
            if queue.found.is_some_and(|found| found.messages == 0) {
                let ids = self.store.overdue_retries(name, since_boot, DELIVERIES_PER_PASS).await?;
                has_more |= self.resend(name, &ids).await? == DELIVERIES_PER_PASS;
            }
        }
        Ok(has_more)
    }

    /// Gives how many were sent.
    async fn resend(&self, subscription: &str, ids: &[Uuid]) -> store::Result<usize> {
        let again = DeliveryChange::SentAgain { after: Duration::ZERO };
        let reports = ids.iter().map(|id| (*id, Report::new(subscription, again.clone())));
        let outcomes = self.reports.record(reports.collect()).await?;
        Ok(outcomes.iter().flatten().filter(|outcome| outcome.has_copies()).count())
    }
}
