//! The relay, which moves the outbox to the broker: claim, publish, settle.
//!
//! Any number of workers on any number of instances may do this at once. No transaction is open
//! while the broker is awaited, and nothing is claimed while it is away.

pub mod router;
mod routes;
mod send;
mod settle;
mod worker;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::Instant;
use worker::{POLL_EVERY, Worker};

use crate::{
    model::lifecycle::{CLAIM_FOR, Lane},
    runtime::{hand_over::HandOver, job::Job},
    store::Store,
    subscriptions::Topology,
};

/// Several for each lane, so that the broker has work while some of them talk to Postgres. Each comes with
/// how often it looks for rows that nobody has told it of. Those that seldom look are for floods.
const WORKERS: [(usize, Lane, Duration); 3] = [
    (3, Lane::Fresh, POLL_EVERY),
    (3, Lane::Fresh, Duration::from_secs(60)),
    (3, Lane::Resend, POLL_EVERY),
];

/// What the workers share, and what the rest of the gateway knows of them.
pub struct Relay {
    store: Store,
    topology: Arc<Topology>,
    /// The exchange that the gateway declares, and so can put back.
    exchange: Arc<str>,
    routes: routes::Routes,
    published: AtomicU64,
    /// After a stop, the time at which all workers give up waiting for the broker.
    finish_by: OnceLock<Instant>,
}

impl Relay {
    pub fn new(store: Store, topology: Arc<Topology>, exchange: Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            store,
            topology,
            exchange,
            routes: Default::default(),
            published: AtomicU64::new(0),
            finish_by: OnceLock::new(),
        })
    }

    pub fn workers(self: &Arc<Self>) -> impl Iterator<Item = impl Job> {
        WORKERS.into_iter().flat_map(move |(count, lane, poll_every)| {
            (0..count).map(move |_| Worker::new(self.clone(), lane, poll_every))
        })
    }

    /// For how long intake should claim new messages, if it may hand them over in memory.
    pub fn claim_for_hand_over(&self) -> Option<Duration> {
        (self.topology.can_publish() && self.store.signals.fresh.is_open()).then_some(CLAIM_FOR)
    }

    /// Waits a little if the relay is working, but falling behind.
    pub async fn keep_pace(&self, events: usize) {
        if events > 0 && self.topology.can_publish() {
            self.store.signals.fresh.keep_pace(events).await;
        }
    }

    /// How many first publishes the broker has confirmed to this instance.
    pub fn published(&self) -> u64 {
        self.published.load(Relaxed)
    }

    fn way_in(&self, lane: Lane) -> &HandOver {
        match lane {
            Lane::Resend => &self.store.signals.copies,
            _ => &self.store.signals.fresh,
        }
    }
}
