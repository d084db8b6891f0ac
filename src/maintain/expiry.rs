//! The job that ends the messages whose `expires_at` has passed while they wait. The state machine
//! would refuse to hand them out anyway, but until this runs they hold up their keys.

use std::time::Duration;

use crate::{
    model::lifecycle::{Change, Outcome},
    runtime::job::{Job, Run},
    store::{Store, bookmark::Bookmark},
};

const CHECK_EVERY: Duration = Duration::from_millis(500);
const PAGE: usize = 1000;

pub struct Expirer {
    store: Store,
    bookmark: Bookmark,
}

impl Expirer {
    pub fn new(store: Store) -> Self {
        Self { store, bookmark: Bookmark::default() }
    }
}

impl Job for Expirer {
    fn name(&self) -> &'static str {
        "expiry"
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let due = self
            .store
            .due_expiries(&run.health.messages_set_aside(), PAGE, &mut self.bookmark)
            .await?;
        let changes =
            Vec::from_iter(due.iter().map(|(id, _)| (*id, Change::Expired { claim: None })));
        let mut done = Vec::new();
        for (&(id, at), outcome) in due.iter().zip(self.store.apply(&changes).await?) {
            match outcome {
                Err(error) => run.health.set_aside(id, error),
                Ok(Outcome::Unreadable) => run.health.set_aside(id, Outcome::UNREADABLE),
                Ok(_) => done.push((id, at)),
            }
        }
        if !done.is_empty() {
            self.store.forget_expiries(&done).await?;
        }
        Ok(if due.len() == PAGE { Duration::ZERO } else { CHECK_EVERY })
    }
}
