//! The AMQP consumer behind a subscription's pulls, and its window of prefetched messages.
//!
//! It exists only while someone pulls, and prefetches only about what they ask for, so that
//! messages are not stranded on one instance while consumers wait at another.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, timeout_at},
};

use super::{Error, adopt, pull::Puller};
use crate::{
    broker::{self, Consumer, Incoming},
    model::{
        lifecycle::{DeliveryChange, Outcome, Report},
        limits::MIB,
        subscription::Subscription,
    },
    runtime::job::{Job, Run},
};

const MAX_PREFETCH: usize = 1024;
/// AMQP can limit prefetching only by count, so the count follows the sizes last seen.
const PREFETCH_BYTES: usize = 16 * MIB;
/// What a subscription may have on its way to consumers, in pushes and in pulls' answers.
const HANDED_OUT_BYTES: usize = 16 * MIB;
/// The most that a window can hold, should small messages be followed by the largest allowed.
const WORST_PREFETCH_BYTES: usize = 256 * MIB;
const SIZE_BEFORE_ANY_IS_SEEN: usize = 128 * 1024;
/// How long a prefetch window that nobody needs stays open.
const IDLE: Duration = Duration::from_secs(1);
/// A new consumer is empty at first, even if its queue is not.
const WARM_UP: Duration = Duration::from_millis(250);

/// By subscription.
pub type Prefetches = Mutex<HashMap<String, Arc<Prefetch>>>;

pub struct Prefetch {
    /// Pullers queue for this lock, so they are served in turn.
    window: tokio::sync::Mutex<Option<Window>>,
    /// The messages that pullers are asking for between them.
    demand: AtomicUsize,
    largest_payload: AtomicUsize,
    /// A permit for each byte.
    room: Arc<Semaphore>,
}

impl Default for Prefetch {
    fn default() -> Self {
        Self {
            window: Default::default(),
            demand: 0.into(),
            largest_payload: 0.into(),
            room: Semaphore::new(HANDED_OUT_BYTES).into(),
        }
    }
}

pub(super) struct Window {
    subscription: Arc<Subscription>,
    consumer: Consumer,
    size: usize,
    opened: Instant,
    last_needed: Instant,
}

pub struct Take {
    pub count: usize,
    pub bytes: usize,
    /// For the first message.
    pub deadline: Instant,
    /// For more, after the first.
    pub linger: Duration,
}

#[derive(Default)]
pub struct Taken {
    pub batch: Vec<Incoming>,
    /// The window was the limit, so more will come once these are acked.
    pub filled_window: bool,
    pub memory: Option<OwnedSemaphorePermit>,
}

/// A puller's part of the demand, withdrawn however it leaves.
struct Demand<'a>(&'a Prefetch, usize);

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.demand.fetch_sub(self.1, Relaxed);
    }
}

impl Prefetch {
    fn size_for_demand(&self) -> usize {
        (2 * self.demand.load(Relaxed)).next_power_of_two().min(self.size_for_payloads())
    }

    fn size_for_payloads(&self) -> usize {
        let size = Some(self.largest_payload.load(Relaxed)).filter(|size| *size > 0);
        (PREFETCH_BYTES / size.unwrap_or(SIZE_BEFORE_ANY_IS_SEEN).next_power_of_two())
            .clamp(1, MAX_PREFETCH)
    }

    /// Remembers a large message for a while, so that mixed sizes do not resize the window each time.
    fn note_sizes(&self, batch: &[Incoming]) {
        if let Some(largest) = batch.iter().map(|incoming| incoming.event.payload.len()).max() {
            let faded = self.largest_payload.load(Relaxed) / 16 * 15;
            self.largest_payload.store(largest.max(faded).max(1), Relaxed);
        }
    }
}

impl Puller {
    pub(super) async fn take(
        &self,
        subscription: &Arc<Subscription>,
        take: &Take,
    ) -> Result<Taken, Error> {
        let prefetch = self.prefetches.lock().entry(subscription.name.clone()).or_default().clone();
        prefetch.demand.fetch_add(take.count, Relaxed);
        let _demand = Demand(&prefetch, take.count);
        let turn = async {
            self.topology.until_checked(&subscription.name).await;
            prefetch.window.lock().await
        };
        let Ok(mut slot) = timeout_at(take.deadline.max(Instant::now() + WARM_UP), turn).await
        else {
            return Ok(Taken::default());
        };
        let largest = self.config.borrow().largest_payload();
        let wanted = prefetch.size_for_demand().min(WORST_PREFETCH_BYTES / largest);
        self.retire(slot.take_if(|window| {
            window.size < wanted || window.size > 2 * prefetch.size_for_payloads()
        }));
        let window = match &mut *slot {
            Some(window) => window,
            None => slot.insert(self.open_window(subscription, wanted).await?),
        };
        match window.take(take).await {
            Ok(batch) => {
                if wanted * 8 > window.size {
                    window.last_needed = Instant::now();
                }
                prefetch.note_sizes(&batch);
                let bytes: usize = batch.iter().map(|incoming| incoming.event.payload.len()).sum();
                let room =
                    prefetch.room.clone().acquire_many_owned(bytes.min(HANDED_OUT_BYTES) as u32);
                // Without room in time, the batch goes back to the queue.
                let Ok(memory) = timeout_at(take.deadline, room).await else {
                    self.hand_back(subscription, batch).await?;
                    return Ok(Taken::default());
                };
                Ok(Taken { filled_window: batch.len() >= window.size, batch, memory: memory.ok() })
            }
            Err(error) => {
                *slot = None;
                self.topology.check_soon();
                Err(error.into())
            }
        }
    }

    async fn open_window(
        &self,
        subscription: &Arc<Subscription>,
        size: usize,
    ) -> Result<Window, Error> {
        let declared = self.topology.declared().map_err(|_| {
            broker::Error::Connection("the gateway is not connected to the broker".to_owned())
        })?;
        // Reading what cannot be leased would only raise the messages' delivery counts, and a
        // queue that is not ours may drop them at a limit.
        self.store.check_writable().await?;
        let connection = declared.session.reader(&subscription.name).await?;
        let consumer = Consumer::open(connection, &subscription.queue, size as u16).await;
        let consumer = consumer.inspect_err(|_| {
            self.topology.doubt_bindings(&subscription.name);
            self.topology.check_soon();
        })?;
        let (subscription, opened) = (subscription.clone(), Instant::now());
        Ok(Window { subscription, consumer, size, opened, last_needed: opened })
    }

    /// Gives back what is prefetched, after a failure to lease.
    pub(super) fn close_window(&self, subscription: &Subscription) {
        self.prefetches.lock().remove(&subscription.name);
    }

    /// A window on a queue of our own is simply dropped, which requeues what it holds.
    fn retire(&self, window: Option<Window>) {
        self.retired
            .lock()
            .extend(window.filter(|window| window.subscription.queue_type.is_none()));
    }

    /// A queue that is someone else's may drop a message that is requeued often, as RabbitMQ 4 does
    /// after 20 times. So such a queue's messages are stored, acked, and sent to it afresh.
    async fn hand_back(
        &self,
        subscription: &Subscription,
        mut batch: Vec<Incoming>,
    ) -> Result<(), Error> {
        if subscription.queue_type.is_some() || batch.is_empty() {
            return Ok(());
        }
        let ids = adopt::identify(&self.store, subscription, &mut batch).await?;
        let stored = ids.into_iter().zip(batch).filter_map(|(id, each)| Some((id.ok()?, each)));
        let (mut reports, mut acks) = (Vec::new(), Vec::new());
        for (id, Incoming { attempt, ack, .. }) in stored {
            reports.push((
                id,
                Report::from_queue(&subscription.name, DeliveryChange::HandedBack { attempt }),
            ));
            acks.push(ack);
        }
        let outcomes = self.reports.record(reports).await?;
        let recorded = acks.into_iter().zip(outcomes);
        broker::ack_all(recorded.filter_map(|(ack, outcome)| {
            matches!(outcome, Ok(Outcome::Applied(_) | Outcome::Ignored)).then_some(ack)
        }));
        Ok(())
    }

    async fn close_windows_idle_for(&self, time: Duration) -> Result<(), Error> {
        for prefetch in self.prefetches.lock().values() {
            if let Ok(mut slot) = prefetch.window.try_lock() {
                self.retire(slot.take_if(|window| window.last_needed.elapsed() >= time));
            }
        }
        let retired = std::mem::take(&mut *self.retired.lock());
        for Window { subscription, consumer, .. } in retired {
            self.hand_back(&subscription, consumer.stop().await?).await?;
        }
        Ok(())
    }
}

/// The job that gives back what was prefetched for pullers that have gone.
pub struct IdleCloser(pub(super) Arc<Puller>);

impl Job for IdleCloser {
    fn name(&self) -> &'static str {
        "prefetch"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        self.0.close_windows_idle_for(IDLE).await?;
        Ok(IDLE / 4)
    }

    async fn finish(&mut self, _: &Run) {
        let _ = self.0.close_windows_idle_for(Duration::ZERO).await;
    }
}

impl Window {
    async fn take(&mut self, take: &Take) -> broker::Result<Vec<Incoming>> {
        let mut batch = Vec::new();
        self.consumer
            .fill(&mut batch, 1, take.bytes, take.deadline.max(self.opened + WARM_UP))
            .await?;
        if !batch.is_empty() {
            self.consumer
                .fill(
                    &mut batch,
                    take.count.min(self.size),
                    take.bytes,
                    Instant::now() + take.linger,
                )
                .await?;
        }
        Ok(batch)
    }
}
