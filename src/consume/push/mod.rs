//! Push: a puller inside the gateway that POSTs each message to the subscription's endpoint.

mod answer;
mod blame;
mod health;
mod job;
mod load;
mod pace;
mod payloads;
mod pushers;
mod request;

use std::{sync::Arc, time::Duration};

use answer::{Answer, Kind};
use health::EndpointHealth;
use job::PushJob;
use load::Load;
use parking_lot::Mutex;
use payloads::Payloads;
pub use pushers::{PusherStarter, Pushers};
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, sleep_until, timeout_at},
};
use tokio_util::sync::CancellationToken;

use super::{leased::Leased, pull::Puller};
use crate::{
    config::Endpoint,
    model::{
        lifecycle::{DeliveryChange, Report},
        subscription::{Mode, Subscription},
    },
};

/// How long a leased message may wait for its turn. The lease allows as long again for recording
/// the answer.
const LONGEST_TURN: Duration = Duration::from_secs(5);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(500);
/// After a stop, how long a request in progress may take before its message is handed back.
const FINISH_WITHIN: Duration = Duration::from_millis(2500);

/// Pushes one subscription's messages.
pub struct Pusher {
    puller: Arc<Puller>,
    payloads: Arc<Payloads>,
    endpoint: Endpoint,
    client: reqwest::Client,
    slots: Semaphore,
    load: watch::Sender<Load>,
    health: Mutex<EndpointHealth>,
    /// The whole gateway's stop, which alone cuts a request short.
    shutdown: CancellationToken,
}

/// When a leased message may be sent.
#[derive(Clone, Copy)]
struct Turn {
    /// `None` if `rate_limit` has no turn for it.
    at: Option<Instant>,
    /// It is to find out whether the endpoint is back.
    is_probe: bool,
}

impl Pusher {
    fn new(
        puller: Arc<Puller>,
        payloads: Arc<Payloads>,
        endpoint: Endpoint,
        shutdown: CancellationToken,
    ) -> reqwest::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            puller,
            payloads,
            client: request::client(&endpoint)?,
            slots: Semaphore::new(endpoint.concurrency),
            load: watch::Sender::default(),
            endpoint,
            health: Mutex::default(),
            shutdown,
        }))
    }

    fn subscription(&self) -> &str {
        &self.endpoint.subscription
    }

    /// Why pushing is paused, if it is.
    pub fn pause(&self) -> Option<String> {
        self.health.lock().pause()
    }

    /// `None` if another instance has changed the mode, or the subscription is pruned or paused.
    fn recorded(&self) -> Option<Arc<Subscription>> {
        let catalog = self.puller.store.catalog();
        catalog
            .get(self.subscription())
            .filter(|each| each.mode == Mode::Push && each.pause().is_none())
            .cloned()
    }

    /// `None` if the message is better handed back than sent.
    async fn send_in_turn(
        &self,
        message: Leased,
        turn: Turn,
        stop: &CancellationToken,
    ) -> Option<Answer> {
        let (now, at) = (Instant::now(), turn.at?);
        let slot = timeout_at(now + LONGEST_TURN, async {
            if at > now {
                sleep_until(at).await;
            }
            self.slots.acquire().await
        });
        let _slot = stop.run_until_cancelled(slot).await?.ok()?.ok()?;
        let is_in_time = message.expiry.is_none_or(|(_, at)| Instant::now() < at);
        let is_admitted =
            is_in_time && self.recorded().is_some() && self.health.lock().admit(turn.is_probe);
        is_admitted.then_some(())?;
        Some(request::send(&self.client, &self.endpoint, message).await)
    }

    async fn push(self: Arc<Self>, mut message: Leased, turn: Turn, stop: CancellationToken) {
        let (name, message_id, holder) =
            (self.subscription(), message.message_id, message.holder());
        let mut span = message.span.take();
        self.payloads.share(&mut message);
        let answer = tokio::select! {
            answer = self.send_in_turn(message, turn, &stop) => answer,
            () = async { self.shutdown.cancelled().await; sleep(FINISH_WITHIN).await } => None,
        };
        if let (Some(span), Some(answer)) =
            (&mut span, answer.as_ref().filter(|each| each.kind != Kind::Success))
        {
            span.fail(&answer.error);
        }
        drop(span);
        let names_a_pause = answer.as_ref().is_some_and(|answer| !answer.retry_after.is_zero());
        let change = match answer {
            Some(answer) => self.health.lock().note(name, message_id, holder, answer),
            None => DeliveryChange::Released { holder, after: Duration::ZERO },
        };
        let held_for = self.health.lock().held_for();
        if names_a_pause && !held_for.is_zero() {
            // If this fails, the other instances get the same answer for themselves.
            let _ = self.puller.store.hold_pushes(&self.endpoint, held_for).await;
        }
        self.load.send_modify(Load::finish_one);
        let report = || vec![(message_id, Report::new(name, change.clone()))];
        // Nothing new is leased while Postgres is away, so these do not pile up.
        while self.puller.reports.record(report()).await.is_err() && !self.shutdown.is_cancelled() {
            sleep(PAUSE_AFTER_ERROR).await;
        }
    }
}
