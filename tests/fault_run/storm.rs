//! Deals the faults. In a storm every target is struck at the same time, each by its own faults in turn.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

use super::{
    Plan,
    nemesis::{Fault, Target},
    outage,
    system::System,
};
use crate::support::{eventually, pause, until};

#[derive(Debug)]
pub struct Storm {
    pub faults: Vec<Fault>,
    /// From the end of the last fault until every gateway is ready and has published again.
    pub recovery: Duration,
}

/// The consumers are down in one of so many storms.
const STORMS_FOR_AN_OUTAGE: usize = 4;

pub struct Weather {
    decks: BTreeMap<Target, Deck>,
    has_outages: bool,
    storms: usize,
}

/// Shuffled anew each time round, so that every kind has its turn.
struct Deck {
    kinds: Vec<Fault>,
    left: Vec<Fault>,
    random: StdRng,
}

impl Weather {
    pub fn new(plan: &Plan) -> Self {
        let mut decks = BTreeMap::new();
        for &kind in &plan.kinds {
            let random = StdRng::seed_from_u64(plan.seed * 10 + kind.target() as u64);
            let empty = Deck { kinds: Vec::new(), left: Vec::new(), random };
            decks.entry(kind.target()).or_insert(empty).kinds.push(kind);
        }
        let has_outages = decks.remove(&Target::Consumers).is_some();
        Self { decks, has_outages, storms: 0 }
    }

    pub async fn storm(&mut self, system: &System) -> Storm {
        let strikes = self.decks.iter_mut().map(|(target, deck)| {
            // A server takes about as long to come back as two other faults do.
            deck.strike(
                if matches!(target, Target::Gateways | Target::Links) { 2 } else { 1 },
                system,
            )
        });
        let is_outage = self.has_outages && self.storms % STORMS_FOR_AN_OUTAGE == 1;
        self.storms += 1;
        let mut faults = match is_outage {
            true => outage::during(system, join_all(strikes)).await.concat(),
            false => join_all(strikes).await.concat(),
        };
        faults.extend(is_outage.then_some(Fault::ConsumersDown));
        let ended = Instant::now();
        join_all(system.instances.iter().map(async |instance| {
            let published = async || instance.metric("published_total").await;
            let before = eventually("it answers", &published).await;
            until("it is ready", async || instance.is_ready().await).await;
            until("it publishes", async || published().await > Some(before)).await;
        }))
        .await;
        Storm { faults, recovery: ended.elapsed() }
    }
}

impl Deck {
    async fn strike(&mut self, count: usize, system: &System) -> Vec<Fault> {
        let mut struck = Vec::new();
        for _ in 0..count {
            if self.left.is_empty() {
                self.left.clone_from(&self.kinds);
                self.left.shuffle(&mut self.random);
            }
            let fault = self.left.pop().unwrap();
            pause(self.random.random_range(0..1500)).await;
            fault.strike(system, &mut self.random).await;
            struck.push(fault);
        }
        struck
    }
}
