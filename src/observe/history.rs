//! The job that remembers the totals of the last few minutes, so that a chart need not start empty.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;

use crate::{
    runtime::job::{Job, Run},
    store::{Store, counts::TotalsAt},
};

const SAMPLE_EVERY: Duration = Duration::from_secs(3);
const SAMPLES: usize = 200;

#[derive(Clone)]
pub struct History {
    store: Store,
    samples: Arc<Mutex<VecDeque<TotalsAt>>>,
}

impl History {
    pub fn new(store: Store) -> Self {
        Self { store, samples: Arc::default() }
    }

    /// Oldest first.
    pub fn samples(&self) -> Vec<TotalsAt> {
        self.samples.lock().iter().copied().collect()
    }
}

impl Job for History {
    fn name(&self) -> &'static str {
        "totals"
    }

    async fn pass(&mut self, _: &Run) -> anyhow::Result<Duration> {
        let sample = self.store.totals().await?;
        let mut samples = self.samples.lock();
        if samples.len() == SAMPLES {
            samples.pop_front();
        }
        samples.push_back(sample);
        Ok(SAMPLE_EVERY)
    }
}
