//! What each bulk call selects, and the change that it makes to each message.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use crate::{
    model::{
        DeliveryStatus, Filter, Invalid, Status,
        lifecycle::{Change, DeliveryChange, PublishChange},
    },
    store::{self, Store, dry_runs::Target, search::Direction},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Replay,
    Discard,
    Erase,
    /// For the filter's `missed_by`.
    Backfill,
}

/// One walk over the messages. `among` is the message status to search for, and `changes` the status of
/// the deliveries or publishes to change. The two differ where a message's status hides a delivery's.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub among: Option<Status>,
    pub changes: Option<Status>,
}

impl Action {
    /// As in the audit log.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::Discard => "discard",
            Self::Erase => "erase",
            Self::Backfill => "backfill",
        }
    }

    pub fn check(self, filter: &Filter) -> Result<(), Invalid> {
        use Status::{Consumed, Dead, Failed, Pending, Published, Scheduled, Unroutable};
        filter.check()?;
        if *filter == Filter::default() || filter.message_ids.as_ref().is_some_and(Vec::is_empty) {
            let reason = "give some, or a filter such as {\"status\": \"dead\"}";
            return Err(Invalid::field("message_ids", reason));
        }
        let (field, reason) = match (self, filter.status, &filter.subscription) {
            (_, Some(Pending | Scheduled | Failed | Unroutable), Some(_)) => (
                "subscription",
                "cannot go with this status: an unsent message is for all its subscriptions",
            ),
            (Self::Erase | Self::Backfill, ..)
            | (_, None | Some(Dead | Failed | Unroutable | Published), _)
            | (Self::Discard, Some(Pending | Scheduled), _)
            | (Self::Replay, Some(Consumed), Some(_)) => return Ok(()),
            (Self::Replay, Some(Consumed), None) => {
                ("subscription", "must name the one that is to handle consumed messages again")
            }
            (Self::Discard, ..) => ("status", "a message with this status has already ended"),
            _ => ("status", "must be dead, failed, unroutable, published or consumed"),
        };
        Err(Invalid::field(field, reason))
    }

    pub(super) fn direction(self) -> Direction {
        match self {
            Self::Replay | Self::Backfill => Direction::OldestFirst,
            // From the end of a line, so that no message gets its turn just before it is ended.
            Self::Discard | Self::Erase => Direction::NewestFirst,
        }
    }

    pub(super) fn passes(self, filter: &Filter) -> Vec<Pass> {
        use Status::{Dead, Failed, Published, Unroutable};
        let plain = |status| Pass { among: status, changes: status };
        match (self, filter.status, &filter.subscription) {
            // A message's status may be another team's doing, so a team goes by its own deliveries alone.
            (_, Some(Published), None) if filter.reader.is_some() => {
                vec![Pass { among: None, changes: Some(Published) }]
            }
            // One subscription's dead letter must not hide another's open delivery.
            (Self::Replay, Some(Published), None) => {
                vec![plain(Some(Published)), Pass { among: Some(Dead), changes: Some(Published) }]
            }
            (Self::Erase | Self::Backfill, status, _) | (_, status @ Some(_), _) => {
                vec![plain(status)]
            }
            (_, None, name) if name.is_some() || filter.reader.is_some() => vec![plain(Some(Dead))],
            // A failed message may be unroutable once it is replayed, and must not be met again.
            (_, None, _) => [Dead, Unroutable, Failed].map(|status| plain(Some(status))).into(),
        }
    }

    /// What the action would change among these messages: some of their deliveries, or each as a whole.
    pub(super) async fn targets(
        self,
        store: &Store,
        (pass, filter): (Pass, &Filter),
        ids: &[Uuid],
    ) -> store::Result<Vec<Target>> {
        use DeliveryStatus::{Consumed, Dead, Held, Processing, Queued, Retrying, Untracked};
        let statuses: &[DeliveryStatus] = match (self, pass.changes) {
            (Self::Erase | Self::Backfill, _) => &[],
            (_, Some(Status::Dead)) => &[Dead],
            (_, Some(Status::Consumed)) => &[Consumed],
            (Self::Replay, Some(Status::Published)) => &[Queued, Retrying],
            (Self::Discard, Some(Status::Published)) => {
                &[Held, Queued, Processing, Retrying, Untracked]
            }
            _ => &[],
        };
        if statuses.is_empty() {
            return Ok(ids.iter().copied().map(Target::message).collect());
        }
        let (deliveries, catalog) =
            (store.deliveries_among(ids, statuses, filter).await?, store.catalog());
        // A subscription that is being pruned loses its deliveries anyway.
        let kept = deliveries.into_iter().filter(|(_, name)| catalog.get(name).is_some());
        Ok(kept.map(|(message_id, subscription)| Target { message_id, subscription }).collect())
    }

    /// A discard that names no subscription, and leaves nothing open, is of the whole message. So it also stops a
    /// publish that is still to come.
    pub(super) async fn unsent_messages_to_stop(
        self,
        store: &Store,
        filter: &Filter,
        targets: &[Target],
    ) -> store::Result<Vec<Target>> {
        let is_of_deliveries = targets.iter().any(|target| !target.is_whole_message());
        if self != Self::Discard || !is_of_deliveries || !filter.is_for_all_subscriptions() {
            return Ok(Vec::new());
        }
        Ok(store.unsent_with_only(targets).await?.into_iter().map(Target::message).collect())
    }

    /// `after` is how long the message waits before it goes out, if the action sends it.
    pub(super) fn change(
        self,
        (pass, filter): (Pass, &Filter),
        target: &Target,
        began_at: DateTime<Utc>,
        after: Duration,
    ) -> Change {
        let to_delivery = |change| Change::to_delivery(&target.subscription, change);
        match (self, pass.changes) {
            (Self::Erase, _) => Change::Erased,
            (Self::Backfill, _) => {
                let subscription = filter.missed_by.as_ref().map_or("", |each| &each.name);
                Change::to_delivery(subscription, DeliveryChange::Backfilled { after })
            }
            (Self::Discard, _) if target.is_whole_message() => {
                Change::Publish(PublishChange::Discarded)
            }
            (Self::Discard, _) => to_delivery(DeliveryChange::Discarded),
            (Self::Replay, _) if target.is_whole_message() => {
                Change::Publish(PublishChange::Replayed { after })
            }
            (Self::Replay, Some(Status::Dead)) => to_delivery(DeliveryChange::Replayed { after }),
            (Self::Replay, Some(Status::Consumed)) => {
                to_delivery(DeliveryChange::Reprocessed { consumed_before: began_at, after })
            }
            (Self::Replay, _) => to_delivery(DeliveryChange::SentAgain { after }),
        }
    }
}
