//! Replaying and discarding, a page at a time, so that memory does not grow with the count.
//!
//! Pages go in the order of the ids, so a message that dies again meanwhile is not met twice.

use std::time::{Duration, Instant};

use uuid::Uuid;

use crate::{
    model::{
        DeliveryStatus, Filter, Invalid, Status,
        lifecycle::{Change, DeliveryChange, Outcome, PublishChange, Report},
    },
    store::{self, Store, search::Direction},
};

const PAGE: usize = 500;

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Replay { per_second: Option<f64> },
    Discard,
}

/// An operator's call on all the messages that a filter selects.
pub struct OperatorCall<'a> {
    pub store: &'a Store,
    pub action: Action,
    pub dry_run: bool,
}

impl Action {
    pub fn check(self, filter: &Filter) -> Result<(), Invalid> {
        use Status::{Dead, Failed, Pending, Published, Scheduled, Unroutable};
        filter.check()?;
        if *filter == Filter::default() || filter.message_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(Invalid::field(
                "message_ids",
                "give some, or a filter such as {\"status\": \"dead\"}",
            ));
        }
        match (self, filter.status) {
            (_, Some(Pending | Scheduled | Failed | Unroutable))
                if filter.subscription.is_some() =>
            {
                Err(Invalid::field(
                    "subscription",
                    "cannot go with this status: an unsent message is for all its subscriptions",
                ))
            }
            (_, None | Some(Dead | Failed | Unroutable | Published))
            | (Self::Discard, Some(Pending | Scheduled)) => Ok(()),
            (Self::Discard, _) => {
                Err(Invalid::field("status", "a message with this status has already ended"))
            }
            _ => Err(Invalid::field("status", "must be dead, failed, unroutable or published")),
        }
    }
}

/// Spreads due times evenly, however quickly the pages are written.
struct Stagger {
    started: Instant,
    gap: Duration,
    next: Duration,
}

impl Stagger {
    fn next_delay(&mut self) -> Duration {
        let due = self.next.max(self.started.elapsed());
        self.next = due + self.gap;
        due.saturating_sub(self.started.elapsed())
    }
}

impl OperatorCall<'_> {
    /// Gives the number of messages that were changed, or in a dry run would be. If Postgres refuses
    /// the change to one message, the call fails once it has done the rest.
    pub async fn run(&self, filter: &Filter) -> store::Result<u64> {
        use Status::{Dead, Failed, Published, Unroutable};
        // Each pass searches for messages with the first status, and changes what has the second.
        let passes = match (filter.status, &filter.subscription) {
            // One subscription's dead letter must not hide another's open delivery.
            (Some(Published), None) if self.action != Action::Discard => {
                vec![(Published, Published), (Dead, Published)]
            }
            (Some(status), _) => vec![(status, status)],
            (None, Some(_)) => vec![(Dead, Dead)],
            (None, None) => vec![(Dead, Dead), (Failed, Failed), (Unroutable, Unroutable)],
        };
        let gap = match self.action {
            Action::Replay { per_second: Some(rate) } => Duration::from_secs(1).div_f64(rate),
            _ => Duration::ZERO,
        };
        let mut stagger = Stagger { started: Instant::now(), gap, next: Duration::ZERO };
        let (mut matched, mut refusal) = (0, None);
        let now = self.store.now().await?;
        let filter = Filter { until: Some(filter.until.unwrap_or(now).min(now)), ..filter.clone() };
        let direction = match self.action {
            Action::Replay { .. } => Direction::OldestFirst,
            // From the end of a line, so that no message gets its turn just before it is discarded.
            Action::Discard => Direction::NewestFirst,
        };
        for (among, status) in passes {
            let among = Filter { status: Some(among), ..filter.clone() };
            let filter = Filter { status: Some(status), ..filter.clone() };
            let mut cursor = None;
            loop {
                let page = self.store.search(&among, direction, cursor, PAGE).await?;
                let changes = match status {
                    Status::Dead | Status::Published => {
                        self.delivery_changes(&page.ids, &filter, &mut stagger).await?
                    }
                    _ => self.publish_changes(&page.ids, &mut stagger),
                };
                matched += self.apply(&changes, &mut refusal).await?;
                cursor = page.next;
                if cursor.is_none() {
                    break;
                }
            }
        }
        refusal.map_or(Ok(matched), Err)
    }

    /// Gives the number of messages that the changes reached.
    async fn apply(
        &self,
        changes: &[(Uuid, Change)],
        refusal: &mut Option<store::Error>,
    ) -> store::Result<u64> {
        let mut changed: Vec<Uuid> = changes.iter().map(|(id, _)| *id).collect();
        if !self.dry_run {
            let mut outcomes = self.store.apply(changes).await?.into_iter();
            changed.retain(|message_id| match outcomes.next() {
                Some(Err(error)) => {
                    tracing::error!(%message_id, %error, "cannot replay or discard a message");
                    *refusal = Some(error);
                    false
                }
                outcome => matches!(outcome, Some(Ok(Outcome::Applied(_)))),
            });
        }
        changed.dedup();
        Ok(changed.len() as u64)
    }

    fn publish_changes(&self, ids: &[Uuid], stagger: &mut Stagger) -> Vec<(Uuid, Change)> {
        let mut change = || match self.action {
            Action::Discard => PublishChange::Discarded,
            Action::Replay { .. } => PublishChange::Replayed { after: stagger.next_delay() },
        };
        ids.iter().map(|id| (*id, Change::Publish(change()))).collect()
    }

    async fn delivery_changes(
        &self,
        ids: &[Uuid],
        filter: &Filter,
        stagger: &mut Stagger,
    ) -> store::Result<Vec<(Uuid, Change)>> {
        use DeliveryStatus::{Dead, Held, Processing, Queued, Retrying};
        let is_for_dead = filter.status == Some(Status::Dead);
        let statuses: &[_] = match self.action {
            _ if is_for_dead => &[Dead],
            Action::Replay { .. } => &[Queued, Retrying],
            Action::Discard => &[Held, Queued, Processing, Retrying],
        };
        let mut deliveries = self.store.deliveries_among(ids, statuses, filter).await?;
        if self.action != Action::Discard {
            // A pruned subscription has no queue to replay into.
            let catalog = self.store.catalog();
            deliveries.retain(|(_, name)| catalog.get(name).is_some());
        }
        let change = |(id, name): (Uuid, String)| {
            let change = match self.action {
                Action::Discard => DeliveryChange::Discarded,
                _ if is_for_dead => DeliveryChange::Replayed { after: stagger.next_delay() },
                _ => DeliveryChange::SentAgain { after: stagger.next_delay() },
            };
            (id, Change::Delivery(Report::new(&name, change)))
        };
        Ok(deliveries.into_iter().map(change).collect())
    }
}
