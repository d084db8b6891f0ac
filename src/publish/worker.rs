//! One of the relay's workers. Each pass takes a batch, publishes it and records the answers.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::Context;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{BATCH_BYTES, BATCH_ROWS, CLAIM_FOR, Relay, settle::Sent};
use crate::{
    broker::{Answer, Publisher, Reply},
    model::{Outgoing, lifecycle::Change},
    runtime::job::{Job, Run},
    store::{
        self,
        outbox::{Claim, Claimed, Lane},
    },
    telemetry::{
        metrics::METRICS,
        traces::{Span, Step},
    },
};

/// A batch of two costs the broker and Postgres nearly as much as one of twenty. Workers that
/// never rested would fill the machine at a tenth of its capacity, and slow the 202s.
const SHORTEST_PASS: Duration = Duration::from_millis(10);
/// Finds what nobody woke us for: schedules, back-offs, SQL enqueues and other instances' rows.
const POLL_EVERY: Duration = Duration::from_millis(200);
/// However much intake hands over, the outbox gets its turn this often.
const CLAIM_AT_LEAST_EVERY: Duration = Duration::from_millis(600);
/// After a stop, how long the relay keeps sending before it hands its rows back.
const FINISH_WITHIN: Duration = Duration::from_secs(2);
/// Copies that have waited longer in memory might not be confirmed before their claim runs out.
const STALE_AFTER: Duration = Duration::from_secs(5);

pub struct Worker {
    relay: Arc<Relay>,
    lane: Lane,
    publisher: Publisher,
    claim_by: Instant,
    /// The last batch was full, so the next pass need not wait to be woken.
    has_more: bool,
    /// A batch whose answers Postgres has yet to take. Dropping it would have it published again.
    unsettled: Option<Sent>,
}

impl Job for Worker {
    /// A broker alarm holds a pass for as long as it lasts. Each other wait has its own deadline.
    const DEADLINE: Duration = Duration::MAX;

    fn name(&self) -> &'static str {
        match self.lane {
            Lane::Fresh => "publish",
            Lane::Resend => "resend",
        }
    }

    async fn wait(&mut self, _: &Run) {
        if !self.has_more && self.unsettled.is_none() {
            let _ = timeout(POLL_EVERY, self.relay.signal(self.lane).notified()).await;
        }
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        self.settle(run).await?;
        let copies = self.next_batch(run).await?;
        let copies = self.end_expired(copies).await?;
        if copies.is_empty() {
            return Ok(Duration::ZERO);
        }
        let started = Instant::now();
        self.unsettled = Some(self.publish(copies, run).await);
        self.settle(run).await?;
        Ok(if self.has_more {
            Duration::ZERO
        } else {
            SHORTEST_PASS.saturating_sub(started.elapsed())
        })
    }

    /// Sends one last batch, and hands back what is left so that it need not wait out its claim.
    async fn finish(&mut self, run: &Run) {
        let mut has_time = self.relay.finish_by.get().is_none_or(|by| Instant::now() < *by);
        loop {
            let result = if std::mem::take(&mut has_time) {
                self.claim_by = Instant::now() + FINISH_WITHIN;
                self.pass(run).await.map(drop)
            } else {
                self.give_back(self.relay.hand_over.take().0, run).await
            };
            match result {
                Ok(()) if self.relay.hand_over.is_empty() => return,
                Ok(()) => {}
                Err(_) => sleep(POLL_EVERY).await,
            }
        }
    }
}

impl Worker {
    pub fn new(relay: Arc<Relay>, lane: Lane) -> Self {
        let (publisher, claim_by) = (Publisher::default(), Instant::now());
        Self { relay, lane, publisher, claim_by, has_more: false, unsettled: None }
    }

    async fn next_batch(&mut self, run: &Run) -> anyhow::Result<Vec<Outgoing>> {
        self.has_more = false;
        let can_publish = self.relay.topology.can_publish();
        if self.lane == Lane::Fresh && (Instant::now() < self.claim_by || !can_publish) {
            let (copies, waited) = self.relay.hand_over.take();
            if !can_publish || waited > STALE_AFTER {
                self.give_back(copies, run).await?;
            } else if !copies.is_empty() {
                return Ok(copies);
            }
        }
        if !can_publish {
            return Ok(Vec::new());
        }
        self.claim(run).await.context("cannot read the outbox")
    }

    async fn claim(&mut self, run: &Run) -> store::Result<Vec<Outgoing>> {
        let (relay, lane) = (&self.relay, self.lane);
        self.claim_by = Instant::now() + CLAIM_AT_LEAST_EVERY;
        let claim = Claim { lane, rows: BATCH_ROWS, bytes: BATCH_BYTES, duration: CLAIM_FOR };
        let Claimed { copies, unreadable } = relay.store.claim(&claim).await?;
        unreadable.iter().for_each(|(id, error)| run.health.set_aside(*id, error));
        let bytes: usize = copies.iter().map(|copy| copy.payload.len()).sum();
        let is_full = copies.len() + unreadable.len() == BATCH_ROWS || bytes >= BATCH_BYTES;
        if lane == Lane::Fresh {
            relay.hand_over.note_claim(copies.len(), is_full);
        }
        self.has_more = is_full || lane == Lane::Fresh && !relay.hand_over.is_empty();
        if self.has_more {
            relay.wake(lane);
        }
        Ok(copies)
    }

    /// Gives the copies that may still be sent.
    async fn end_expired(&self, mut copies: Vec<Outgoing>) -> store::Result<Vec<Outgoing>> {
        let expired = copies.extract_if(.., |copy| copy.time_to_live() == Some(Duration::ZERO));
        let change =
            |copy: Outgoing| (copy.message_id, Change::Expired { claim: Some(copy.claimed_until) });
        self.relay.store.apply(&Vec::from_iter(expired.map(change))).await?;
        Ok(copies)
    }

    async fn publish(&mut self, mut copies: Vec<Outgoing>, run: &Run) -> Sent {
        let Self { relay, publisher, .. } = self;
        let spans: Vec<Span> = copies.iter().map_while(span).collect();
        let publishing = async {
            let newest = copies.last().map(|copy| copy.catalog_version).unwrap_or_default();
            let declared = relay.topology.declared_at(newest).await?;
            for copy in copies.iter_mut().filter(|copy| copy.is_first_publish()) {
                copy.needs_no_queue =
                    declared.bindings.are_all_ordered_for(&copy.exchange, &copy.routing_key);
            }
            let answers = publisher.publish(&declared.session.publishing, &copies).await;
            Some((answers, declared.bindings.clone()))
        };
        let out_of_time = async {
            run.stop.cancelled().await;
            sleep_until(*relay.finish_by.get_or_init(|| Instant::now() + FINISH_WITHIN)).await;
        };
        let published = tokio::select! {
            biased;
            () = out_of_time => Err("the gateway stopped before the broker confirmed"),
            published = publishing => published.ok_or(BROKER_IS_AWAY),
        };
        let sent = match published {
            Ok((answers, bindings)) => Sent { copies, answers, bindings },
            Err(reason) => Sent::unanswered(copies, reason),
        };
        relay.observe(&sent, spans);
        sent
    }

    async fn give_back(&mut self, copies: Vec<Outgoing>, run: &Run) -> anyhow::Result<()> {
        self.settle(run).await?;
        self.unsettled = Some(Sent::unanswered(copies, BROKER_IS_AWAY));
        self.settle(run).await
    }

    async fn settle(&mut self, run: &Run) -> anyhow::Result<()> {
        if let Some(sent) = &self.unsettled {
            self.relay
                .settle(sent, &run.health)
                .await
                .context("cannot record what was published")?;
            self.unsettled = None;
        }
        Ok(())
    }
}

const BROKER_IS_AWAY: &str = "the broker was not available";

fn span(copy: &Outgoing) -> Option<Span> {
    let span = Span::start(Step::Publish, || copy.traceparent().map(str::to_owned))?;
    Some(span.about(copy.message_id, &copy.exchange, &copy.routing_key))
}

impl Relay {
    /// Counts the answers, and ends the spans.
    fn observe(&self, sent: &Sent, mut spans: Vec<Span>) {
        let mut published = 0;
        for (index, (copy, Answer { reply, .. })) in
            sent.copies.iter().zip(&sent.answers).enumerate()
        {
            let reason = match reply {
                Reply::Confirmed => {
                    published += u64::from(copy.is_first_publish());
                    continue;
                }
                Reply::Returned => "unroutable",
                Reply::Nacked => "nacked",
                Reply::NoExchange(_) | Reply::Refused(_) => "refused",
                Reply::Missing(_) => "unknown",
            };
            METRICS.setbacks.with_label_values(&[reason]).inc();
            if let Some(span) = spans.get_mut(index) {
                span.fail(reason);
            }
        }
        self.published.fetch_add(published, Relaxed);
        METRICS.published.inc_by(published);
    }
}
