//! Handing messages out under a lease.
//!
//! The lease is recorded in Postgres before the broker is acked. From then on Postgres alone
//! answers for the message, which is why any instance can take the consumer's ack.

use std::{sync::Arc, time::Duration};

use chrono::{DateTime, Utc};
use parking_lot::Mutex;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{
    Error, adopt,
    prefetch::{IdleCloser, Prefetches, Take, Taken, Window},
    reports::Reports,
};
use crate::{
    broker::{self, Incoming},
    config::LiveConfig,
    model::{
        Event, headers,
        lifecycle::{Applied, DeliveryChange, Outcome, Report},
        limits::MIB,
        subscription::Subscription,
        traceparent,
    },
    runtime::health::SET_ASIDE_FOR,
    store::{self, Store},
    subscriptions::Topology,
    telemetry::traces::{Span, Step},
};

/// An answer ends with the message that takes it past this.
const PULL_BYTES: usize = 4 * MIB;
/// How long the broker takes to top up a prefetch window once it is acked.
const TOP_UP: Duration = Duration::from_millis(50);
const PAUSE_CHECK: Duration = Duration::from_millis(200);

pub struct Pull {
    pub max: usize,
    pub wait: Duration,
    /// How long to wait for more, once there is one.
    pub linger: Duration,
    pub lease: Duration,
}

pub struct Leased {
    pub message_id: Uuid,
    pub event: Event,
    pub attempt: i32,
    pub sequence: Option<i64>,
    pub accepted_at: DateTime<Utc>,
    pub lease_expires_at: DateTime<Utc>,
    /// `expires_at`, and the same moment by this instance's clock.
    pub expiry: Option<(DateTime<Utc>, Instant)>,
    pub span: Option<Span>,
    /// To be kept for as long as the payload is.
    pub memory: Option<OwnedSemaphorePermit>,
}

/// Serves the pulls of all subscriptions, whether a consumer or a pusher makes them.
pub struct Puller {
    pub(super) store: Store,
    pub(super) topology: Arc<Topology>,
    pub(super) reports: Arc<Reports>,
    pub(super) config: LiveConfig,
    pub(super) prefetches: Prefetches,
    /// Windows whose messages have yet to be handed back.
    pub(super) retired: Mutex<Vec<Window>>,
}

impl Puller {
    pub fn new(
        store: Store,
        topology: Arc<Topology>,
        reports: Arc<Reports>,
        config: LiveConfig,
    ) -> (Arc<Self>, IdleCloser) {
        let (prefetches, retired) = Default::default();
        let puller = Arc::new(Self { store, topology, reports, config, prefetches, retired });
        (puller.clone(), IdleCloser(puller))
    }

    /// `stop` ends the waiting, but never drops a message that is being leased.
    pub async fn pull(
        &self,
        subscription: &Arc<Subscription>,
        pull: &Pull,
        stop: &CancellationToken,
    ) -> Result<Vec<Leased>, Error> {
        let mut take = Take {
            count: pull.max,
            bytes: PULL_BYTES,
            deadline: Instant::now() + pull.wait,
            linger: pull.linger,
        };
        let mut leased: Vec<Leased> = Vec::new();
        loop {
            // The state machine is what enforces a pause. This only spares it the work.
            if self.store.catalog().get(&subscription.name).is_some_and(|now| now.pause().is_some())
            {
                if !leased.is_empty() || Instant::now() >= take.deadline || stop.is_cancelled() {
                    return Ok(leased);
                }
                sleep_until(take.deadline.min(Instant::now() + PAUSE_CHECK)).await;
                continue;
            }
            let round = async {
                let Some(taken) =
                    stop.run_until_cancelled(self.take(subscription, &take)).await.transpose()?
                else {
                    return Ok(None);
                };
                if taken.batch.is_empty() {
                    return Ok(None);
                }
                let filled_window = taken.filled_window;
                let granted = self.lease(subscription, taken, pull.lease).await;
                Ok(Some((granted.inspect_err(|_| self.close_window(subscription))?, filled_window)))
            };
            let (granted, filled_window) = match round.await {
                Ok(Some(round)) => round,
                Err(error) if leased.is_empty() => return Err(error),
                _ => return Ok(leased),
            };
            take.count -= granted.len();
            take.bytes = take
                .bytes
                .saturating_sub(granted.iter().map(|each| each.event.payload.len()).sum());
            leased.extend(granted);
            if leased.is_empty() {
                // All were duplicates, which says nothing of what is behind them.
                take.deadline = take.deadline.max(Instant::now() + TOP_UP);
            } else if filled_window && take.count > 0 && take.bytes > 0 && !pull.linger.is_zero() {
                take.deadline = Instant::now() + TOP_UP;
            } else {
                return Ok(leased);
            }
        }
    }

    /// Leases the messages that are awaited, and drops the duplicates.
    async fn lease(
        &self,
        subscription: &Arc<Subscription>,
        Taken { mut batch, mut memory, .. }: Taken,
        lease: Duration,
    ) -> store::Result<Vec<Leased>> {
        let ids = adopt::identify(&self.store, subscription, &mut batch).await?;
        let arrival = |(id, incoming): (&store::Result<Uuid>, &Incoming)| {
            let change = DeliveryChange::Arrived { attempt: incoming.attempt, lease };
            Some((*id.as_ref().ok()?, Report::from_queue(&subscription.name, change)))
        };
        let arrivals = ids.iter().zip(&batch).filter_map(arrival).collect();
        let mut outcomes = self.reports.record(arrivals).await?.into_iter();
        let (mut leased, mut acks) = (Vec::new(), Vec::new());
        for (id, Incoming { mut event, attempt, ack, .. }) in ids.into_iter().zip(batch) {
            let outcome =
                id.and_then(|id| Ok((id, outcomes.next().expect("one for each report")?)));
            match outcome {
                Ok((
                    message_id,
                    Outcome::Applied(Applied {
                        lease_expires_at: Some(end),
                        accepted_at,
                        ordering_key,
                        sequence,
                        expiry,
                        ..
                    }),
                )) => {
                    // An adopted message has these only in its headers.
                    let [key, number] = [headers::ORDERING_KEY, headers::SEQUENCE]
                        .map(|name| event.headers.remove(name).unwrap_or_default());
                    event.ordering_key = ordering_key.or(key.as_str().map(str::to_owned));
                    let sequence = sequence.or(number.as_i64());
                    let span = trace(message_id, subscription, &mut event);
                    let memory = memory
                        .as_mut()
                        .and_then(|all| all.split(event.payload.len().min(all.num_permits())));
                    leased.push(Leased {
                        message_id,
                        event,
                        attempt,
                        sequence,
                        accepted_at,
                        lease_expires_at: end,
                        expiry: expiry.map(|(at, left)| (at, Instant::now() + left)),
                        span,
                        memory,
                    });
                    acks.push(ack);
                }
                Ok((_, Outcome::Applied(_) | Outcome::Ignored)) => acks.push(ack),
                // Retention has just taken it. It goes back to its queue, and is adopted next time.
                Ok((_, Outcome::NotFound)) => drop(ack),
                // The next pull opens a new window, so that such messages cannot fill this one.
                Ok((_, Outcome::Unreadable)) | Err(_) => {
                    if let Err(error) = outcome {
                        tracing::warn!(subscription = subscription.name, %error, "cannot lease a message");
                    }
                    ack.put_back_after(SET_ASIDE_FOR);
                    self.close_window(subscription);
                }
            }
        }
        broker::ack_all(acks);
        Ok(leased)
    }
}

/// Starts the attempt's span, and makes it the parent of whatever the consumer does.
fn trace(message_id: Uuid, subscription: &Subscription, event: &mut Event) -> Option<Span> {
    let span = Span::start(Step::Deliver, || {
        Some(event.headers.get(traceparent::HEADER)?.as_str()?.to_owned())
    })?;
    event.headers.insert(traceparent::HEADER.to_owned(), span.traceparent().into());
    Some(span.about(message_id, &subscription.queue, &event.routing_key))
}
