//! The fault run: send and consume while faults strike, then heal, drain and judge the history.
//! `tests/faults.rs` runs a short one, and `scripts/faults` a long one.

pub mod checker;
pub mod events;
mod losses;
mod nemesis;
pub mod order;
mod producers;
mod system;

use std::time::Instant;

use checker::{History, Stored};
use futures_util::TryStreamExt;
pub use nemesis::{FAULTS, Fault, Struck};
use producers::Producers;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use system::System;

use crate::support::{PATIENCE, World, pause};

pub struct Plan {
    pub seed: u64,
    /// Dealt from these, shuffled anew each time round, so that every kind has its turn.
    pub kinds: Vec<Fault>,
    pub faults: usize,
    /// The run goes on until it has had both its faults and this many accepted events.
    pub events: usize,
    pub per_second: u32,
    pub is_cluster: bool,
    /// The gateways go through PgBouncer in this mode, and every table is in a publication.
    pub pool_mode: Option<String>,
}

pub async fn run(plan: &Plan) -> (History, Vec<Struck>) {
    let mut system = System::start(plan).await;
    let producers = Producers::start(&system, plan);
    let mut random = StdRng::seed_from_u64(plan.seed);
    let mut deck = Vec::new();
    let mut struck = Vec::new();
    for _ in 0..plan.faults {
        if deck.is_empty() {
            deck.clone_from(&plan.kinds);
            deck.shuffle(&mut random);
        }
        pause(500).await;
        struck.push(deck.pop().unwrap().strike(&mut system, &mut random).await);
        eprintln!("{:>8} accepted; {:?}", producers.accepted(), struck.last().unwrap());
    }
    while producers.accepted() < plan.events {
        pause(100).await;
    }
    let sent = producers.stop().await;
    drain(&system.world).await;
    let attempts =
        system.consumers.iter().map(|each| (each.name.clone(), each.attempts())).collect();
    (History { sent, attempts, stored: stored(&system.world).await }, struck)
}

/// Waits for as long as anything moves. What is still open after that is the checker's to name.
async fn drain(world: &World) {
    let open = "ackgate.tracker AS t WHERE status NOT IN ('consumed', 'dead') OR status = 'dead' AND EXISTS (
        SELECT FROM ackgate.delivery_states WHERE message_id = t.id AND is_tracked AND status NOT IN ('consumed', 'dead') OFFSET 0)";
    let mut fewest = usize::MAX;
    let mut last_progress = Instant::now();
    while fewest > 0 && last_progress.elapsed() < PATIENCE {
        let asked = Instant::now();
        let count = world.count(open).await;
        if count < fewest {
            (fewest, last_progress) = (count, Instant::now());
        }
        tokio::time::sleep(asked.elapsed() * 5).await;
    }
}

async fn stored(world: &World) -> std::collections::HashMap<String, Stored> {
    let query = sqlx::query_as(
        "SELECT id::text, status, (
            SELECT coalesce(jsonb_object_agg(subscription, jsonb_build_array(status, jsonb_array_length(failures))), '{}')
            FROM ackgate.delivery_states WHERE message_id = id AND is_tracked)
        FROM ackgate.tracker",
    );
    let row = |(id, status, sqlx::types::Json(deliveries))| (id, Stored { status, deliveries });
    query.fetch(&mut world.db().await).map_ok(row).try_collect().await.unwrap()
}
