//! Push: a puller inside the gateway that POSTs each message to the subscription's endpoint.

mod load;
mod outage;
mod request;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use load::Load;
use outage::Outage;
use parking_lot::Mutex;
use request::Answer;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::pull::{Leased, Pull, Puller};
use crate::{
    config::Endpoint,
    model::{
        lifecycle::{DeliveryChange, Report},
        subscription::{Mode, Subscription},
    },
    runtime::job::{Job, Run},
};

/// On top of the request's timeout, for awaiting its turn and recording its outcome.
const LEASE_MARGIN: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(500);
/// After a stop, how long a request in progress may take before its message is handed back.
const FINISH_WITHIN: Duration = Duration::from_millis(2500);

/// Pushes one subscription's messages.
pub struct Pusher {
    puller: Arc<Puller>,
    endpoint: Endpoint,
    client: reqwest::Client,
    slots: Semaphore,
    load: watch::Sender<Load>,
    outage: Mutex<Outage>,
}

/// The job that leases a pusher's messages, and starts a request for each.
pub struct PushJob {
    pusher: Arc<Pusher>,
    requests: TaskTracker,
    /// What the last wait found: the subscription, and how many messages may be pushed.
    room: Option<(Arc<Subscription>, usize)>,
}

impl Job for PushJob {
    fn name(&self) -> &'static str {
        "push"
    }

    async fn wait(&mut self, _: &Run) {
        self.pusher.puller.topology.until_connected().await;
        self.room = Some(self.pusher.room().await);
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let Some((subscription, max)) = self.room.take() else { return Ok(Duration::ZERO) };
        let pusher = &self.pusher;
        let lease = pusher.endpoint.timeout + LEASE_MARGIN;
        let pull = Pull { max, wait: Duration::from_secs(1), linger: Duration::ZERO, lease };
        let leased = (pusher.puller.pull(&subscription, &pull, &run.stop).await)
            .with_context(|| format!("cannot take messages for {}", subscription.name))?;
        pusher.load.send_modify(|load| load.in_hand += leased.len());
        for message in leased {
            self.requests.spawn(pusher.clone().push(
                subscription.clone(),
                message,
                run.stop.clone(),
            ));
        }
        Ok(Duration::ZERO)
    }

    async fn finish(&mut self, _: &Run) {
        self.requests.close();
        self.requests.wait().await;
    }
}

impl Pusher {
    pub fn new(puller: Arc<Puller>, endpoint: Endpoint) -> reqwest::Result<(Arc<Self>, PushJob)> {
        let pusher = Arc::new(Self {
            puller,
            client: request::client(&endpoint)?,
            slots: Semaphore::new(endpoint.concurrency),
            load: watch::Sender::default(),
            endpoint,
            outage: Mutex::default(),
        });
        Ok((pusher.clone(), PushJob { pusher, requests: TaskTracker::new(), room: None }))
    }

    pub fn subscription(&self) -> &str {
        &self.endpoint.subscription
    }

    /// Why pushing is paused, if it is.
    pub fn pause(&self) -> Option<String> {
        self.outage.lock().cause()
    }

    /// `None` if another instance has changed the mode, or the subscription is pruned.
    fn recorded(&self) -> Option<Arc<Subscription>> {
        let catalog = self.puller.store.catalog();
        catalog.get(&self.endpoint.subscription).filter(|each| each.mode == Mode::Push).cloned()
    }

    /// Waits until messages may be pushed, and says how many.
    async fn room(&self) -> (Arc<Subscription>, usize) {
        loop {
            let concurrency = self.endpoint.concurrency;
            let room = self
                .load
                .subscribe()
                .wait_for(|load| load.room(concurrency) > 0)
                .await
                .map_or(1, |load| load.room(concurrency));
            let subscription = self.recorded();
            let paused_until = self.outage.lock().paused_until();
            match (subscription, paused_until) {
                (None, _) => sleep(PAUSE_AFTER_ERROR).await,
                (Some(subscription), None) => {
                    return (subscription, room.max(1));
                }
                // In steps, because a request still in progress may succeed and end the pause.
                (_, Some(until)) if until > Instant::now() => {
                    sleep_until(until.min(Instant::now() + PAUSE_AFTER_ERROR)).await
                }
                // One message finds out whether the endpoint is back.
                (Some(subscription), Some(_)) => {
                    self.outage.lock().probe();
                    return (subscription, 1);
                }
            }
        }
    }

    /// `None` if it was leased ahead, and is better handed back than sent.
    async fn send_in_turn(&self, message: Leased, stop: &CancellationToken) -> Option<Answer> {
        let _slot = match self.slots.try_acquire() {
            Ok(slot) => slot,
            Err(_) => {
                let slot = stop
                    .run_until_cancelled(timeout(LEASE_MARGIN / 2, self.slots.acquire()))
                    .await?
                    .ok()?
                    .ok()?;
                self.outage.lock().paused_until().is_none().then_some(slot)?
            }
        };
        self.recorded()?;
        Some(request::send(&self.client, &self.endpoint, message).await)
    }

    async fn push(
        self: Arc<Self>,
        subscription: Arc<Subscription>,
        mut message: Leased,
        stop: CancellationToken,
    ) {
        let (message_id, attempt) = (message.message_id, message.attempt);
        let mut span = message.span.take();
        let memory = message.memory.take();
        let answer = tokio::select! {
            answer = self.send_in_turn(message, &stop) => answer,
            () = async { stop.cancelled().await; sleep(FINISH_WITHIN).await } => None,
        };
        if let (Some(span), Some(Answer::Failure { error, .. } | Answer::Down { error, .. })) =
            (&mut span, &answer)
        {
            span.fail(error);
        }
        drop((span, memory));
        let change = match answer {
            Some(Answer::Success) => {
                self.outage.lock().note_success(&subscription.name);
                DeliveryChange::Consumed { attempt: Some(attempt) }
            }
            Some(Answer::Failure { error, retry }) => {
                self.outage.lock().note_answer(&subscription.name);
                DeliveryChange::Nacked { attempt, error, retry }
            }
            Some(Answer::Down { error, .. }) if self.outage.lock().is_its_own_fault(message_id) => {
                DeliveryChange::Nacked { attempt, error, retry: true }
            }
            Some(Answer::Down { error, retry_after }) => {
                self.outage.lock().pause(&subscription.name, &error, retry_after);
                DeliveryChange::Released { attempt }
            }
            None => DeliveryChange::Released { attempt },
        };
        self.load.send_modify(Load::finish_one);
        let report = || vec![(message_id, Report::from_queue(&subscription.name, change.clone()))];
        // Nothing new is leased while Postgres is away, so these do not pile up.
        while self.puller.reports.record(report()).await.is_err() && !stop.is_cancelled() {
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}
