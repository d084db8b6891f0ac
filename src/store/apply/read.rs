//! Locks messages and reads their facts.
//!
//! Locks are taken in one order everywhere, as in the first release: the outbox row of a first
//! publish, then the tracker row, then the rest.

use chrono::{DateTime, Utc};
use sqlx::{PgConnection, types::Json};
use uuid::Uuid;

use super::{Locked, Messages, Places};
use crate::{
    model::{
        DeliveryStatus, Failure, Matched, MaybeNewer, Status,
        lifecycle::{Change, Delivery, EventFacts, Facts, Open, Publish, Unsent},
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
    lock_first_publishes(db, changes).await?;
    let ids = column(changes, |(id, _)| *id);
    let Some(mut snapshot) = lock_trackers(db, &ids).await? else { return Ok(None) };
    // These are statements of their own, so that they see what was committed while we waited.
    add_events(db, &ids, &mut snapshot.messages).await?;
    add_outbox_rows(db, &ids, &mut snapshot.messages).await?;
    add_deliveries(db, &ids, &mut snapshot.messages).await?;
    add_open_deliveries(db, &ids, &mut snapshot.messages).await?;
    for message in snapshot.messages.values_mut() {
        message.stored = message.facts.clone();
    }
    Ok(Some(snapshot))
}

/// Keeps a relay from claiming a row that is about to change. A consumer's report changes none.
async fn lock_first_publishes(
    db: &mut PgConnection,
    changes: &[(Uuid, Change)],
) -> sqlx::Result<()> {
    let of_publishes = changes.iter().filter(|(_, change)| matches!(change, Change::Publish(_)));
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

async fn lock_trackers(db: &mut PgConnection, ids: &[Uuid]) -> sqlx::Result<Option<Snapshot>> {
    #[derive(sqlx::FromRow)]
    struct Row {
        id: Uuid,
        status: MaybeNewer<Status>,
        published_at: Option<DateTime<Utc>>,
        publish_attempts: i32,
        last_error: Option<String>,
        tracked: Option<Vec<String>>,
        untracked: Option<Vec<String>>,
        place: String,
        now: DateTime<Utc>,
        catalog_version: Uuid,
    }
    let query = sqlx::query_as(
        "SELECT id, status, published_at, publish_attempts, last_error, tracked, untracked, ctid::text AS place,
            now(), (SELECT version FROM ackgate.catalog_version) AS catalog_version
        FROM (
            SELECT ctid, id, status, published_at, publish_attempts, last_error, tracked, untracked
            FROM ackgate.tracker WHERE id = ANY ($1) ORDER BY id FOR NO KEY UPDATE
        ) AS locked",
    );
    let rows: Vec<Row> = query.bind(ids).fetch_all(db).await?;
    let Some(&Row { now, catalog_version, .. }) = rows.first() else { return Ok(None) };
    let unreadable =
        rows.iter().filter(|row| row.status.known().is_none()).map(|row| row.id).collect();
    let locked = |row: Row| {
        let stored_status = row.status.known()?;
        let untracked = row.untracked.unwrap_or_default();
        let facts = Facts {
            // An outbox row, if there is one, overrules this.
            publish: match row.published_at {
                Some(at) => Publish::Confirmed { at },
                None if stored_status == Status::Cancelled => Publish::Cancelled,
                None => Publish::Discarded,
            },
            publish_attempts: row.publish_attempts,
            last_error: row.last_error,
            subscriptions: row.tracked.map(|tracked| Matched { tracked, untracked }),
            ..Facts::default()
        };
        let (stored, copies, payload_bytes) = Default::default();
        let places = Places { tracker: row.place, ..Places::default() };
        Some((row.id, Locked { stored_status, stored, facts, copies, payload_bytes, places }))
    };
    Ok(Some(Snapshot {
        messages: rows.into_iter().filter_map(locked).collect(),
        unreadable,
        now,
        catalog_version,
    }))
}

async fn add_events(
    db: &mut PgConnection,
    ids: &[Uuid],
    messages: &mut Messages,
) -> sqlx::Result<()> {
    let query = sqlx::query_as(
        "SELECT id, exchange, routing_key, priority, accepted_at, greatest(accepted_at, deliver_at), length(payload)
        FROM ackgate.events WHERE id = ANY ($1)",
    );
    let rows: Vec<(Uuid, _, _, _, _, _, _)> = query.bind(ids).fetch_all(db).await?;
    for (id, exchange, routing_key, priority, accepted_at, due_at, bytes) in rows {
        let Some(Locked { facts, payload_bytes, .. }) = messages.get_mut(&id) else { continue };
        *payload_bytes = bytes;
        facts.event = EventFacts { exchange, routing_key, priority, accepted_at, due_at };
    }
    Ok(())
}

async fn add_outbox_rows(
    db: &mut PgConnection,
    ids: &[Uuid],
    messages: &mut Messages,
) -> sqlx::Result<()> {
    let query = sqlx::query_as(
        "SELECT message_id, subscription, nullif(due_at, 'infinity'), claimed_until, unroutable_since,
            setbacks, maybe_sent
        FROM ackgate.outbox WHERE message_id = ANY ($1)",
    );
    let rows: Vec<(Uuid, String, _, _, _, _, _)> = query.bind(ids).fetch_all(db).await?;
    for (id, subscription, due_at, claimed_until, unroutable_since, setbacks, maybe_sent) in rows {
        let Some(Locked { facts, .. }) = messages.get_mut(&id) else { continue };
        if subscription.is_empty() {
            let unsent = Unsent { due_at, claimed_until, unroutable_since, setbacks, maybe_sent };
            facts.publish = Publish::Unsent(unsent);
        } else {
            facts.unsent_copies.insert(subscription);
        }
    }
    Ok(())
}

async fn add_deliveries(
    db: &mut PgConnection,
    ids: &[Uuid],
    messages: &mut Messages,
) -> sqlx::Result<()> {
    #[derive(sqlx::FromRow)]
    struct Row {
        message_id: Uuid,
        subscription: String,
        status: MaybeNewer<DeliveryStatus>,
        attempts: i32,
        rung: i32,
        lease_expires_at: Option<DateTime<Utc>>,
        retry_at: Option<DateTime<Utc>>,
        consumed_at: Option<DateTime<Utc>>,
        failures: Json<Vec<Failure>>,
        place: String,
    }
    let query = sqlx::query_as(
        "SELECT message_id, subscription, status, attempts, rung, lease_expires_at, retry_at,
            consumed_at, failures, ctid::text AS place
        FROM ackgate.deliveries WHERE message_id = ANY ($1)",
    );
    let rows: Vec<Row> = query.bind(ids).fetch_all(db).await?;
    for row in rows {
        let Some(Locked { facts, places, .. }) = messages.get_mut(&row.message_id) else {
            continue;
        };
        let Some(status) = row.status.known() else {
            facts.unreadable_deliveries.insert(row.subscription);
            continue;
        };
        let Row { attempts, rung, lease_expires_at, retry_at, consumed_at, .. } = row;
        let failures = row.failures.0;
        let delivery =
            Delivery { status, attempts, rung, lease_expires_at, retry_at, consumed_at, failures };
        places.deliveries.insert(row.subscription.clone(), row.place);
        facts.deliveries.insert(row.subscription, delivery);
    }
    Ok(())
}

async fn add_open_deliveries(
    db: &mut PgConnection,
    ids: &[Uuid],
    messages: &mut Messages,
) -> sqlx::Result<()> {
    let query = sqlx::query_as(
        "SELECT message_id, subscription, open_since, sent_after, expected_by, resends, ctid::text
        FROM ackgate.open_deliveries WHERE message_id = ANY ($1)",
    );
    let rows: Vec<(Uuid, String, _, _, _, _, _)> = query.bind(ids).fetch_all(db).await?;
    for (id, subscription, since, sent_after, expected_by, resends, place) in rows {
        let Some(Locked { facts, places, .. }) = messages.get_mut(&id) else { continue };
        places.open.insert(subscription.clone(), place);
        facts.open.insert(subscription, Open { since, sent_after, expected_by, resends });
    }
    Ok(())
}
