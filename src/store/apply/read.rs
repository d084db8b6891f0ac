//! Locks messages and reads their facts.
//!
//! Locks are taken in one order everywhere, which is also the first release's: the ordering key, the
//! outbox row of a first publish, the tracker row, then the rest.

use std::collections::HashMap;

use chrono::{DateTime, Utc};
use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Locked, Messages};
use crate::{
    model::{
        DeliveryStatus, Failure, Matched, MaybeNewer, Operation, Status,
        lifecycle::{Change, Delivery, EventFacts, Facts, Open, Ordering, Publish, Turn, Unsent},
    },
    store::column,
};

pub(in crate::store) struct Snapshot {
    pub messages: Messages,
    /// The messages whose status only a newer version knows, which this one must leave alone.
    pub unreadable: Vec<Uuid>,
    pub now: DateTime<Utc>,
    pub catalog_version: Uuid,
}

/// `None` if none of the messages exists.
pub(in crate::store) async fn lock(
    db: &mut PgConnection,
    changes: &[(Uuid, Change)],
) -> sqlx::Result<Option<Snapshot>> {
    if changes.is_empty() {
        return Ok(None);
    }
    let ids = column(changes, |(id, _)| *id);
    let events = lock_keys(db, &ids).await?;
    lock_first_publishes(db, changes, &events).await?;
    let Some(mut snapshot) = lock_trackers(db, &ids, events).await? else { return Ok(None) };
    // This is a statement of its own, so that it sees what was committed while we waited.
    add_other_rows(db, &mut snapshot.messages).await?;
    for message in snapshot.messages.values_mut() {
        message.stored = message.facts.clone();
    }
    Ok(Some(snapshot))
}

/// Keeps a relay from claiming a row that is about to change. A consumer's report changes none,
/// unless it finds the message expired.
async fn lock_first_publishes(
    db: &mut PgConnection,
    changes: &[(Uuid, Change)],
    events: &Events,
) -> sqlx::Result<()> {
    let may_expire = |id| events.get(id).is_some_and(|(event, _)| event.expires_at.is_some());
    let of_publishes =
        changes.iter().filter(|(id, change)| change.reaches_first_publish() || may_expire(id));
    let ids = Vec::from_iter(of_publishes.map(|(id, _)| *id));
    if !ids.is_empty() {
        let query = sqlx::query(
            "SELECT FROM ackgate.outbox WHERE message_id = ANY ($1) AND subscription = ''
            ORDER BY message_id FOR UPDATE",
        );
        query.bind(ids).execute(db).await?;
    }
    Ok(())
}

async fn lock_trackers(
    db: &mut PgConnection,
    ids: &[Uuid],
    mut events: Events,
) -> sqlx::Result<Option<Snapshot>> {
    #[derive(sqlx::FromRow)]
    struct Row {
        id: Uuid,
        status: MaybeNewer<Status>,
        published_at: Option<DateTime<Utc>>,
        publish_attempts: i32,
        last_error: Option<String>,
        tracked: Option<Vec<String>>,
        untracked: Option<Vec<String>>,
        erased_at: Option<DateTime<Utc>>,
        #[sqlx(json(nullable))]
        operations: Option<Vec<Operation>>,
        now: DateTime<Utc>,
        catalog_version: Uuid,
    }
    let query = sqlx::query_as(
        "SELECT id, status, published_at, publish_attempts, last_error, tracked, untracked, erased_at,
            operations, now(), (SELECT version FROM ackgate.catalog_version) AS catalog_version
        FROM (
            SELECT id, status, published_at, publish_attempts, last_error, tracked, untracked, erased_at, operations
            FROM ackgate.tracker WHERE id = ANY ($1) ORDER BY id FOR NO KEY UPDATE
        ) AS locked",
    );
    let rows: Vec<Row> = query.bind(ids).fetch_all(db).await?;
    let Some(&Row { now, catalog_version, .. }) = rows.first() else { return Ok(None) };
    let unreadable =
        rows.iter().filter(|row| row.status.known().is_none()).map(|row| row.id).collect();
    let locked = |row: Row| {
        let stored_status = row.status.known()?;
        let (event, payload_bytes) = events.remove(&row.id)?;
        let untracked = row.untracked.unwrap_or_default();
        let facts = Facts {
            event,
            // An outbox row, if there is one, overrules this.
            publish: match row.published_at {
                Some(at) => Publish::Confirmed { at },
                None if stored_status == Status::Cancelled => Publish::Cancelled,
                None if stored_status == Status::Expired => Publish::Expired,
                None => Publish::Discarded,
            },
            publish_attempts: row.publish_attempts,
            last_error: row.last_error,
            erased_at: row.erased_at,
            operations: row.operations.unwrap_or_default(),
            subscriptions: row.tracked.map(|tracked| Matched { tracked, untracked }),
            ..Facts::default()
        };
        let (stored, copies) = Default::default();
        Some((row.id, Locked { stored_status, stored, facts, copies, payload_bytes }))
    };
    Ok(Some(Snapshot {
        messages: rows.into_iter().filter_map(locked).collect(),
        unreadable,
        now,
        catalog_version,
    }))
}

/// Each with the length of its payload.
type Events = HashMap<Uuid, (EventFacts, i32)>;

/// Reads the events, and locks their ordering keys. Keys share 64 locks, because Postgres has room for
/// only so many in a transaction.
///
/// Postgres grants a lock to whoever has waited longest. Without `lock_timeout`, a long queue would give
/// each transaction its locks just before its deadline, and none would ever commit.
async fn lock_keys(db: &mut PgConnection, ids: &[Uuid]) -> sqlx::Result<Events> {
    let query = sqlx::query_as(
        "WITH found AS MATERIALIZED (
            SELECT id, exchange, routing_key, priority, accepted_at, greatest(accepted_at, deliver_at),
                ordering_key, ordering_number, expires_at, length(payload)
            FROM ackgate.events WHERE id = ANY ($1)
        )
        SELECT * FROM found WHERE 0 <= (
            SELECT count(pg_advisory_xact_lock(hashtext('ackgate.lines'), stripe))
            FROM set_config('lock_timeout', '2s', true), (
                SELECT DISTINCT hashtext(ordering_key) & 63 AS stripe FROM found
                WHERE ordering_key IS NOT NULL ORDER BY 1) AS stripes)",
    );
    let event = |(
        id,
        exchange,
        routing_key,
        priority,
        accepted_at,
        due_at,
        key,
        number,
        expires_at,
        bytes,
    )| {
        let ordering = Option::zip(key, number).map(|(key, number)| Ordering { key, number });
        (
            id,
            (
                EventFacts {
                    exchange,
                    routing_key,
                    priority,
                    accepted_at,
                    due_at,
                    ordering,
                    expires_at,
                },
                bytes,
            ),
        )
    };
    Ok(query.bind(ids).fetch_all(db).await?.into_iter().map(event).collect())
}

type Time = DateTime<Utc>;
/// Each of these begins with its subscription.
type OutboxRow = (String, Option<Time>, Option<Time>, Option<Time>, i32, bool, bool);
type DeliveryRow = (
    String,
    MaybeNewer<DeliveryStatus>,
    i32,
    i32,
    Option<Time>,
    Option<Time>,
    Option<Time>,
    Json<Vec<Failure>>,
);
type OpenRow = (String, Time, Option<Time>, Time, i16, Option<i64>, Option<i64>, Option<Time>);

async fn add_other_rows(db: &mut PgConnection, messages: &mut Messages) -> sqlx::Result<()> {
    let query = sqlx::query_as(
        "SELECT id,
            ARRAY(SELECT (subscription, nullif(due_at, 'infinity'), claimed_until, unroutable_since, setbacks, maybe_sent, was_nacked)
                FROM ackgate.outbox WHERE message_id = id),
            ARRAY(SELECT (subscription, status, attempts, rung, lease_expires_at, retry_at, consumed_at, failures)
                FROM ackgate.deliveries WHERE message_id = id),
            ARRAY(SELECT (subscription, open_since, sent_after, coalesce(expected_by, open_since), resends,
                    place, sequence, stopped_at)
                FROM ackgate.open_deliveries WHERE message_id = id)
        FROM unnest($1::uuid[]) AS id",
    );
    let query = query.bind(Vec::from_iter(messages.keys().copied()));
    let rows: Vec<(Uuid, Vec<_>, Vec<_>, Vec<_>)> = query.fetch_all(db).await?;
    for (id, outbox, deliveries, open) in rows {
        let Some(Locked { facts, .. }) = messages.get_mut(&id) else { continue };
        outbox.into_iter().for_each(|row| add_outbox_row(facts, row));
        deliveries.into_iter().for_each(|row| add_delivery(facts, row));
        open.into_iter().for_each(|row| add_open_delivery(facts, row));
    }
    Ok(())
}

fn add_outbox_row(facts: &mut Facts, row: OutboxRow) {
    let (subscription, due_at, claimed_until, unroutable_since, setbacks, maybe_sent, was_nacked) =
        row;
    if subscription.is_empty() {
        let unsent =
            Unsent { due_at, claimed_until, unroutable_since, setbacks, maybe_sent, was_nacked };
        facts.publish = Publish::Unsent(unsent);
    } else {
        facts.unsent_copies.insert(subscription);
    }
}

fn add_delivery(facts: &mut Facts, row: DeliveryRow) {
    let (name, status, attempts, rung, lease_expires_at, retry_at, consumed_at, Json(failures)) =
        row;
    let Some(status) = status.known() else {
        facts.unreadable_deliveries.insert(name);
        return;
    };
    let delivery =
        Delivery { status, attempts, rung, lease_expires_at, retry_at, consumed_at, failures };
    facts.deliveries.insert(name, delivery);
}

fn add_open_delivery(facts: &mut Facts, row: OpenRow) {
    let (name, since, sent_after, expected_by, resends, place, sequence, stopped_at) = row;
    let turn = match (sequence, stopped_at) {
        (Some(sequence), Some(at)) => Some(Turn::Stopped { sequence, at }),
        (Some(sequence), None) => Some(Turn::Head { sequence }),
        (None, _) => place.map(|_| Turn::Held { place }),
    };
    facts.open.insert(name, Open { since, sent_after, expected_by, resends, turn });
}
