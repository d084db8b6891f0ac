//! Runs the state machine against Postgres: lock and read, apply, write.
//!
//! Every change to a stored message goes through [`Store::apply`], apart from three shortcuts of one statement
//! each: the plain confirm, the lease and the plain ack. The simulation holds each to the machine's answer.

mod lines;
pub(super) mod read;
mod write;

use std::collections::BTreeSet;

use lines::Need;
use read::Locked;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Result, Store, audit::Audit};
use crate::model::{
    Catalog, Outgoing,
    lifecycle::{Change, EventFacts, Outcome},
};

/// How often a transaction that lost a race, such as a deadlock, is tried again.
const RACES: usize = 3;

/// Who should hear of a transaction once it has committed.
#[derive(Default)]
pub struct News {
    /// Copies that were stored already claimed, for the relay.
    pub(super) claimed: Vec<Outgoing>,
    pub(super) has_unclaimed_copies: bool,
    pub(super) has_routed: bool,
    /// The subscriptions in which something can now be leased.
    pub(super) ready: BTreeSet<String>,
    /// How many messages had their last open delivery consumed.
    pub(super) consumed: u64,
}

impl Store {
    /// Applies the changes in order, and gives the outcome of each. A change that Postgres refuses
    /// fails alone. The whole call fails only if Postgres is unwell, and may then be half done.
    pub async fn apply(&self, changes: &[(Uuid, Change)]) -> Result<Vec<Result<Outcome>>> {
        self.apply_audited(changes, None).await
    }

    /// Also counts the messages that it changes in an audit entry.
    pub async fn apply_audited(
        &self,
        changes: &[(Uuid, Change)],
        mut audit: Option<&mut Audit>,
    ) -> Result<Vec<Result<Outcome>>> {
        let mut outcomes = Vec::with_capacity(changes.len());
        let mut parts = Vec::from_iter((!changes.is_empty()).then_some(changes));
        let mut races = 0;
        while let Some(part) = parts.pop() {
            let work = async |db: &mut PgConnection| {
                let mut locked = self.lock(db, part).await?;
                let outcomes = locked.apply(|state, context| state.apply(part, context));
                let news = write::all(db, &locked, self.signals.copies.is_open()).await?;
                let changed = count_changed(part, &outcomes);
                Ok(((outcomes, news), (changed > 0).then_some(changed)))
            };
            match self.run_audited(audit.as_deref_mut(), work).await {
                Ok((applied, news)) => {
                    outcomes.extend(applied.into_iter().map(Ok));
                    self.signals.announce(news);
                }
                Err(error) if error.is_race() && races < RACES => {
                    races += 1;
                    parts.push(part);
                }
                Err(error) if !error.may_be_one_rows_fault() => return Err(error),
                Err(error) if part.len() == 1 => outcomes.push(Err(error)),
                Err(_) => {
                    let (first, second) = part.split_at(part.len() / 2);
                    parts.extend([second, first]);
                }
            }
        }
        Ok(outcomes)
    }

    /// Gives events that this transaction has just stored their deliveries in ordered subscriptions.
    pub(super) async fn join_lines(
        &self,
        db: &mut PgConnection,
        events: &[(Uuid, EventFacts)],
        catalog: &std::sync::Arc<Catalog>,
    ) -> sqlx::Result<News> {
        let mut needs = Vec::new();
        for (_, event) in events {
            let ordered =
                catalog.matching(&event.exchange, &event.routing_key).filter(|each| each.ordered);
            let ordering_key = event.ordering_key.as_deref();
            needs.extend(ordered.map(|each| Need {
                subscription: &each.name,
                ordering_key,
                message_id: None,
            }));
        }
        let mut locked = Locked::new(catalog.clone());
        locked.lock_lines(db, &needs).await?;
        locked.apply(|state, context| state.join_lines(events, context));
        write::all(db, &locked, self.signals.copies.is_open()).await
    }
}

/// The changes to one message follow one another.
fn count_changed(changes: &[(Uuid, Change)], outcomes: &[Outcome]) -> u64 {
    let applied = changes.iter().zip(outcomes).filter(|(_, outcome)| outcome.applied().is_some());
    let mut ids = Vec::from_iter(applied.map(|((id, _), _)| id));
    ids.dedup();
    ids.len() as u64
}
