//! Runs an operator's call on all the messages that a filter selects, a page at a time, so that
//! memory does not grow with the count.
//!
//! Pages go in the order of the ids, so a message that dies again meanwhile is not met twice.
//!
//! A dry run stores what it has counted. A call that gives the dry run's `as_of` changes nothing else, however many
//! other messages have come to match since.

use std::{collections::BTreeSet, time::Duration};

use chrono::{DateTime, DurationRound, TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use uuid::Uuid;

use super::action::{Action, Pass};
use crate::{
    model::{
        DeliveryStatus, Filter, Status,
        lifecycle::{Change, Outcome},
    },
    store::{
        self, Store,
        audit::Audit,
        dry_runs::{CallDigest, DryRun, Target},
        effects::Effects,
        search::Direction,
    },
};

const PAGE: usize = 1000;
/// Erasing reads each payload, so its transactions are kept shorter.
const PAGE_OF_ERASURES: usize = 50;

pub struct BulkCall<'a> {
    pub store: &'a Store,
    pub action: Action,
    pub filter: Filter,
    pub dry_run: bool,
    pub per_second: Option<f64>,
    /// With a dry run's `as_of`, this tells one dry run from another.
    pub digest: CallDigest,
    /// An earlier time for the call to count as beginning at.
    pub as_of: Option<DateTime<Utc>>,
    pub audit: Option<&'a mut Audit>,
}

/// How far a call has got. A caller that takes it in steps hands this back.
#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// What is accepted later, or dies or fails later, is left alone.
    began_at: DateTime<Utc>,
    /// Only what the dry run of that time has counted may be changed.
    keeps_to_dry_run: bool,
    pass: usize,
    /// The caller may have no right to this message, so its id travels apart.
    #[serde(skip)]
    pub last_id: Option<Uuid>,
    /// When the next copy should go out, under `per_second`.
    next_due_at: DateTime<Utc>,
    /// How many messages could not be changed.
    refused: u64,
}

#[derive(Default)]
pub struct Done {
    /// The number of messages that were changed, or in a dry run would be.
    pub matched: u64,
    /// How many of those a replay has ended instead, because they were past their expiry.
    pub expired: u64,
    /// Only for a discard or an erasure.
    pub effects: Effects,
    pub as_of: DateTime<Utc>,
    /// `None` if nothing is left.
    pub next: Option<Progress>,
}

impl BulkCall<'_> {
    /// Stops after the page on which `step` runs out. If a message cannot be changed, the call fails
    /// in its last step, once it has done the rest.
    pub async fn run(
        mut self,
        from: Option<Progress>,
        step: Option<Duration>,
    ) -> store::Result<Done> {
        let (started, now) = (Instant::now(), self.store.now().await?);
        let is_first_step = from.is_none();
        let mut progress = match from {
            Some(progress) => progress,
            None => self.begin(now).await?,
        };
        self.filter.until = Some(self.filter.until.unwrap_or(now).min(progress.began_at));
        (self.filter.skips_erased, self.filter.skips_expired) = (true, self.sends_the_past());
        self.filter.stopped_by = Some(progress.began_at);
        let dry_run = DryRun { as_of: progress.began_at, call: self.digest };
        let may_be_deleted = progress.keeps_to_dry_run && !is_first_step;
        if may_be_deleted && !self.store.has_dry_run(dry_run).await? {
            return Err(store::Error::DryRunTooOld);
        }
        self.begin_audit(is_first_step).await?;
        let passes = self.action.passes(&self.filter);
        let mut done = Done { as_of: progress.began_at, ..Done::default() };
        while let Some(&pass) = passes.get(progress.pass) {
            let among = Filter { status: pass.among, ..self.filter.clone() };
            let ids = self.next_page(&among, &mut progress).await?;
            let targets =
                self.targets((pass, &among), &ids, dry_run, progress.keeps_to_dry_run).await?;
            self.add_effects(pass, &targets, &mut done.effects).await?;
            let changes =
                self.changes((pass, &among), &targets, &mut progress, now + started.elapsed());
            self.apply(&changes, &mut done, &mut progress.refused).await?;
            if progress.pass < passes.len() && step.is_some_and(|step| started.elapsed() >= step) {
                return Ok(Done { next: Some(progress), ..done });
            }
        }
        if progress.refused > 0 {
            Err(store::Error::SomeRefused(progress.refused))
        } else {
            Ok(done)
        }
    }

    async fn begin(&self, now: DateTime<Utc>) -> store::Result<Progress> {
        // Many clients keep only the milliseconds of a time, and must still give `as_of` back as it was.
        let rounded_now = now.duration_round_up(TimeDelta::milliseconds(1)).unwrap_or(now);
        let began_at = self.as_of.unwrap_or(rounded_now).min(rounded_now);
        let dry_run = DryRun { as_of: began_at, call: self.digest };
        dry_run.check_age(now)?;
        // If no dry run had this `as_of` and this selector, only the time counts.
        let keeps_to_dry_run = self.as_of.is_some() && self.store.has_dry_run(dry_run).await?;
        if self.dry_run && !keeps_to_dry_run {
            // The empty page shows that this dry run was made, even if it finds nothing.
            self.store.add_to_dry_run(dry_run, &[]).await?;
        }
        Ok(Progress {
            began_at,
            keeps_to_dry_run,
            pass: 0,
            last_id: None,
            next_due_at: now,
            refused: 0,
        })
    }

    /// What the call changes among these messages. A dry run records that, unless it repeats an earlier one.
    async fn targets(
        &self,
        (pass, among): (Pass, &Filter),
        ids: &[Uuid],
        dry_run: DryRun,
        keeps_to_dry_run: bool,
    ) -> store::Result<Vec<Target>> {
        let mut targets = self.action.targets(self.store, (pass, among), ids).await?;
        let counted = match keeps_to_dry_run {
            true => Some(self.store.counted_among(dry_run, ids).await?),
            false => None,
        };
        let was_counted = |target: &Target| counted.as_ref().is_none_or(|all| all.contains(target));
        targets.retain(was_counted);
        let mut whole = self.action.unsent_messages_to_stop(self.store, among, &targets).await?;
        whole.retain(was_counted);
        if self.dry_run && !keeps_to_dry_run && !targets.is_empty() {
            self.store.add_to_dry_run(dry_run, &[&*targets, &whole].concat()).await?;
        }
        let whole_ids = BTreeSet::from_iter(whole.iter().map(|target| target.message_id));
        targets.retain(|target| !whole_ids.contains(&target.message_id));
        Ok([targets, whole].concat())
    }

    /// A later step gets an entry only once it changes something.
    async fn begin_audit(&mut self, is_first_step: bool) -> store::Result<()> {
        let Some(audit) = &mut self.audit else { return Ok(()) };
        if self.action == Action::Erase {
            self.store.forget_quotes_in_audit(audit).await?;
        }
        if is_first_step {
            self.store.begin_audit(audit).await?;
        }
        Ok(())
    }

    async fn next_page(&self, among: &Filter, progress: &mut Progress) -> store::Result<Vec<Uuid>> {
        let (store, direction) = (self.store, self.action.direction());
        let size =
            if self.action == Action::Erase && !self.dry_run { PAGE_OF_ERASURES } else { PAGE };
        let mut page = store.search(among, direction, progress.last_id, size).await?;
        progress.last_id = page.next;
        progress.pass += usize::from(page.next.is_none());
        let may_fill_lines = direction == Direction::OldestFirst
            && store.catalog().subscriptions.iter().any(|each| each.ordered)
            && among.status != Some(Status::Published);
        if may_fill_lines && !self.dry_run && page.next.is_some() {
            // These must join their lines no later than the page does.
            let mut ids = store.earlier_in_their_keys(&page.ids).await?;
            ids.retain(|id| among.message_ids.as_ref().is_none_or(|named| named.contains(id)));
            for ids in ids.chunks(PAGE) {
                let earlier = Filter { message_ids: Some(ids.to_vec()), ..among.clone() };
                page.ids.extend(store.search(&earlier, direction, None, PAGE).await?.ids);
            }
        }
        Ok(page.ids)
    }

    async fn add_effects(
        &self,
        pass: Pass,
        targets: &[Target],
        effects: &mut Effects,
    ) -> store::Result<()> {
        if matches!(self.action, Action::Replay | Action::Backfill) || targets.is_empty() {
            return Ok(());
        }
        // Whoever discards all that is open of a message should also hear of its untracked copies.
        let with_untracked =
            pass.changes == Some(Status::Published) && self.filter.is_for_all_subscriptions();
        let is_erasure = self.action == Action::Erase;
        effects.add(self.store.effects_of_ending(targets, is_erasure, with_untracked).await?);
        Ok(())
    }

    /// Under `per_second`, each message goes out a little later than the one before.
    fn changes(
        &self,
        walk: (Pass, &Filter),
        targets: &[Target],
        progress: &mut Progress,
        now: DateTime<Utc>,
    ) -> Vec<(Uuid, Change)> {
        let gap =
            self.per_second.map_or(Duration::ZERO, |rate| Duration::from_secs(1).div_f64(rate));
        let change = |target: &Target| {
            let due_at = progress.next_due_at.clamp(now, now + crate::model::limits::DELAY);
            progress.next_due_at = due_at + gap;
            let after = (due_at - now).to_std().unwrap_or_default();
            (target.message_id, self.action.change(walk, target, progress.began_at, after))
        };
        targets.iter().map(change).collect()
    }

    /// Counts the messages that the changes reach.
    async fn apply(
        &mut self,
        changes: &[(Uuid, Change)],
        done: &mut Done,
        refused: &mut u64,
    ) -> store::Result<()> {
        let ids = changes.iter().map(|(id, _)| *id);
        if self.dry_run || changes.is_empty() {
            done.matched += BTreeSet::from_iter(ids).len() as u64;
            return Ok(());
        }
        self.store.signals.deferred.keep_pace(changes.len()).await;
        let outcomes = self.store.apply_audited(changes, self.audit.as_deref_mut()).await?;
        let (mut changed, mut expired) = (BTreeSet::new(), BTreeSet::new());
        for (message_id, outcome) in ids.zip(outcomes) {
            match outcome {
                Ok(Outcome::Applied(applied)) => {
                    changed.insert(message_id);
                    if applied.delivery_status == Some(DeliveryStatus::Expired) {
                        expired.insert(message_id);
                    }
                }
                Ok(_) => {}
                Err(error) => {
                    let (error, action) = (error.to_string(), self.action.name());
                    tracing::error!(%message_id, error, action, "cannot change a message");
                    *refused += 1;
                }
            }
        }
        done.matched += changed.len() as u64;
        done.expired += expired.len() as u64;
        Ok(())
    }

    fn sends_the_past(&self) -> bool {
        self.action == Action::Backfill
            || self.action == Action::Replay && self.filter.status == Some(Status::Consumed)
    }
}
