//! Runs the state machine against Postgres: lock, apply, write.
//!
//! Every change to a stored message goes through [`Store::apply`]. The one exception is
//! [`Store::confirm_plainly`], a shortcut that a test holds to the machine's answer.

mod copies;
pub(super) mod read;
mod turns;
mod write;

use std::collections::BTreeMap;

use copies::DueCopies;
use sqlx::PgConnection;
use uuid::Uuid;

use super::{Result, Store, audit::Audit};
use crate::{
    model::{
        Catalog, Status,
        lifecycle::{Change, Context, Facts, NewCopy, Outcome},
    },
    runtime::hand_over::HandOver,
};

/// How often a transaction that lost a race, such as a deadlock, is tried again.
const RACES: usize = 3;

/// A message whose tracker row is locked.
pub(super) struct Locked {
    pub stored_status: Status,
    stored: Facts,
    pub facts: Facts,
    /// The copies to put in the outbox, by subscription.
    copies: BTreeMap<String, NewCopy>,
    payload_bytes: i32,
}

/// In the order of their ids, which is the order in which all rows are locked.
pub(super) type Messages = BTreeMap<Uuid, Locked>;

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
                let done = self.apply_together(db, part).await?;
                let changed = count_changed(part, &done.0);
                Ok((done, (changed > 0).then_some(changed)))
            };
            match self.run_audited(audit.as_deref_mut(), work).await {
                Ok((applied, DueCopies { claimed, has_unclaimed })) => {
                    outcomes.extend(applied.into_iter().map(Ok));
                    self.new_copies.put(claimed, has_unclaimed);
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

    async fn apply_together(
        &self,
        db: &mut PgConnection,
        changes: &[(Uuid, Change)],
    ) -> sqlx::Result<(Vec<Outcome>, DueCopies)> {
        let Some(mut snapshot) = read::lock(db, changes).await? else {
            return Ok((vec![Outcome::NotFound; changes.len()], DueCopies::default()));
        };
        let catalog = self.catalog_at(db, snapshot.catalog_version).await?;
        let outcomes = snapshot.apply(changes, &catalog);
        write::all(db, &snapshot.messages).await?;
        let turns = turns::that_have_come(db, &snapshot.messages, &catalog).await?;
        let mut due = DueCopies::default();
        due.insert(db, &snapshot.messages, self.new_copies.is_open()).await?;
        if let Some(mut next) = read::lock(db, &turns).await? {
            next.apply(&turns, &catalog);
            write::all(db, &next.messages).await?;
            due.insert(db, &next.messages, self.new_copies.is_open()).await?;
        }
        Ok((outcomes, due))
    }

    /// How the relay hears of the copies that this instance puts in the outbox.
    pub fn new_copies(&self) -> &HandOver {
        &self.new_copies
    }
}

/// The changes to one message follow one another.
fn count_changed(changes: &[(Uuid, Change)], outcomes: &[Outcome]) -> u64 {
    let applied = changes.iter().zip(outcomes).filter(|(_, outcome)| outcome.applied().is_some());
    let mut ids = Vec::from_iter(applied.map(|((id, _), _)| id));
    ids.dedup();
    ids.len() as u64
}

impl read::Snapshot {
    fn apply(&mut self, changes: &[(Uuid, Change)], catalog: &Catalog) -> Vec<Outcome> {
        let context = Context { catalog, now: self.now };
        let apply = |(id, change): &(Uuid, Change)| match self.messages.get_mut(id) {
            Some(message) => message.apply(change, context),
            None if self.unreadable.contains(id) => Outcome::Unreadable,
            None => Outcome::NotFound,
        };
        changes.iter().map(apply).collect()
    }
}

impl Locked {
    fn apply(&mut self, change: &Change, context: Context) -> Outcome {
        let outcome = self.facts.apply(change, context);
        for copy in outcome.applied().into_iter().flat_map(|applied| &applied.copies) {
            self.copies.insert(copy.subscription.clone(), copy.clone());
        }
        outcome
    }
}
