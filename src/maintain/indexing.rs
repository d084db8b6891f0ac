//! The job that fills the index of open deliveries for what the first release has written. It walks
//! the tracker once after the upgrade, and again for as long as that release runs beside this one.

use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::{
    model::lifecycle::{Applied, Change, Outcome},
    runtime::{
        health::Health,
        job::{Job, Run},
    },
    store::{self, Store},
};

const PAGE: usize = 1000;
const BETWEEN_WALKS: Duration = Duration::from_secs(10);
/// The walk rests this many times as long as it works.
const REST: u32 = 3;

pub struct Indexer(pub Store);

impl Job for Indexer {
    fn name(&self) -> &'static str {
        "indexing"
    }

    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let (store, started) = (&self.0, Instant::now());
        let Some(last_id) = store.walked_up_to().await? else { return Ok(BETWEEN_WALKS) };
        let page = store.walk_page(last_id, PAGE).await?;
        let changes = Vec::from_iter(page.out_of_step.iter().map(|id| (*id, Change::Reindex)));
        apply(store, &changes, &run.health).await?;
        let has_more = store.finish_walked_page(&page).await?;
        Ok(if has_more { started.elapsed() * REST } else { BETWEEN_WALKS })
    }
}

/// Applies changes to messages that were found through the index, which may have outlived some.
pub(super) async fn apply(
    store: &Store,
    changes: &[(Uuid, Change)],
    health: &Health,
) -> store::Result<Vec<Applied>> {
    let (mut applied, mut not_found) = (Vec::new(), Vec::new());
    for ((id, _), outcome) in changes.iter().zip(store.apply(changes).await?) {
        match outcome {
            Ok(Outcome::Applied(outcome)) => applied.push(outcome),
            Ok(Outcome::Ignored) => {}
            Ok(Outcome::NotFound) => not_found.push(*id),
            Ok(Outcome::Unreadable) => health.set_aside(*id, Outcome::UNREADABLE),
            Err(error) => health.set_aside(*id, error),
        }
    }
    if !not_found.is_empty() {
        store.delete_orphaned_entries(&not_found).await?;
    }
    Ok(applied)
}
