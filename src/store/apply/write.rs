//! Writes the facts that have changed: one statement for each kind of row, and none for a kind
//! that is unchanged.

use sqlx::{PgConnection, types::Json};

use super::{Locked, Messages};
use crate::{
    model::lifecycle::{Delivery, Facts, Open, Publish, Turn, Unsent},
    store::{array_literal, column},
};

pub(super) async fn all(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    trackers(db, messages).await?;
    deliveries(db, messages).await?;
    open_deliveries(db, messages).await?;
    ended_deliveries(db, messages).await?;
    first_publishes(db, messages).await?;
    finished_outbox_rows(db, messages).await?;
    erasures(db, messages).await
}

impl Locked {
    fn changed_deliveries(&self) -> impl Iterator<Item = (&String, &Delivery)> {
        let deliveries = self.facts.deliveries.iter();
        deliveries.filter(|(name, delivery)| self.stored.deliveries.get(*name) != Some(delivery))
    }

    /// A lease alone leaves the tracker row as it was, which spares each pull a write. Any other
    /// change must reach that row, because retention counts from its `changed_at`.
    fn needs_tracker_write(&self) -> bool {
        self.facts.publish != self.stored.publish
            || self.facts.subscriptions != self.stored.subscriptions
            || self.facts.erased_at != self.stored.erased_at
            || self.facts.operations != self.stored.operations
            || self.facts.status() != self.stored_status
            || self.changed_deliveries().any(|(_, delivery)| delivery.lease_expires_at.is_none())
    }
}

fn unsent(facts: &Facts) -> Option<&Unsent> {
    match &facts.publish {
        Publish::Unsent(unsent) => Some(unsent),
        _ => None,
    }
}

async fn trackers(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().filter(|(_, message)| message.needs_tracker_write());
    let (ids, facts): (Vec<_>, Vec<_>) = changed.map(|(id, message)| (*id, &message.facts)).unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "UPDATE ackgate.tracker
        SET changed_at = now(), status = given.status, published_at = given.published_at,
            publish_attempts = given.publish_attempts, last_error = given.last_error,
            tracked = given.tracked::text[], untracked = given.untracked::text[], erased_at = given.erased_at,
            operations = given.operations
        FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::integer[], $5::text[], $6::text[], $7::text[],
            $8::timestamptz[], $9::jsonb[])
            AS given (id, status, published_at, publish_attempts, last_error, tracked, untracked, erased_at, operations)
        WHERE tracker.id = ANY (ARRAY[given.id])",
    )
    .bind(ids)
    .bind(column(&facts, |facts| facts.status()))
    .bind(column(&facts, |facts| match facts.publish {
        Publish::Confirmed { at } => Some(at),
        _ => None,
    }))
    .bind(column(&facts, |facts| facts.publish_attempts))
    .bind(column(&facts, |facts| facts.last_error.as_deref()))
    .bind(column(&facts, |facts| Some(array_literal(&facts.subscriptions.as_ref()?.tracked))))
    .bind(column(&facts, |facts| Some(array_literal(&facts.subscriptions.as_ref()?.untracked))))
    .bind(column(&facts, |facts| facts.erased_at))
    .bind(column(&facts, |facts| (!facts.operations.is_empty()).then_some(Json(&facts.operations))));
    query.execute(db).await.map(drop)
}

async fn deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().flat_map(|(id, message)| {
        message.changed_deliveries().map(move |(name, delivery)| {
            ((*id, name.as_str(), message.stored.deliveries.contains_key(name)), delivery)
        })
    });
    let (keys, deliveries): (Vec<_>, Vec<_>) = changed.unzip();
    if keys.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "WITH given AS (
            SELECT unnest($1::uuid[]) AS message_id, unnest($2::text[]) AS subscription, unnest($3::text[]) AS status,
                unnest($4::integer[]) AS attempts, unnest($5::integer[]) AS rung,
                unnest($6::timestamptz[]) AS lease_expires_at, unnest($7::timestamptz[]) AS retry_at,
                unnest($8::timestamptz[]) AS consumed_at, unnest($9::jsonb[]) AS failures, unnest($10::boolean[]) AS is_stored
        ), added AS (
            INSERT INTO ackgate.deliveries (message_id, subscription, status, attempts, rung,
                lease_expires_at, retry_at, consumed_at, failures)
            SELECT message_id, subscription, status, attempts, rung, lease_expires_at, retry_at, consumed_at, failures
            FROM given WHERE NOT is_stored
        )
        UPDATE ackgate.deliveries
        SET changed_at = now(), status = given.status, attempts = given.attempts, rung = given.rung,
            lease_expires_at = given.lease_expires_at, retry_at = given.retry_at,
            consumed_at = given.consumed_at, failures = given.failures
        FROM given WHERE is_stored AND deliveries.message_id = ANY (ARRAY[given.message_id])
            AND deliveries.subscription = ANY (ARRAY[given.subscription])",
    )
    .bind(column(&keys, |(id, ..)| *id))
    .bind(column(&keys, |(_, name, _)| *name))
    .bind(column(&deliveries, |delivery| delivery.status))
    .bind(column(&deliveries, |delivery| delivery.attempts))
    .bind(column(&deliveries, |delivery| delivery.rung))
    .bind(column(&deliveries, |delivery| delivery.lease_expires_at))
    .bind(column(&deliveries, |delivery| delivery.retry_at))
    .bind(column(&deliveries, |delivery| delivery.consumed_at))
    .bind(column(&deliveries, |delivery| Json(&delivery.failures)))
.bind(column(&keys, |(.., is_stored)| *is_stored));
    query.execute(db).await.map(drop)
}

async fn open_deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().flat_map(|(id, Locked { stored, facts, .. })| {
        let changed = facts.open.iter().filter(|(name, open)| stored.open.get(*name) != Some(open));
        changed.map(|(name, open)| {
            ((*id, name.as_str(), stored.open.contains_key(name)), (&facts.event, open))
        })
    });
    let mut changed = Vec::from_iter(changed);
    // Those that join the end of one line together keep the order in which they were sent.
    changed.sort_by_key(|(_, (event, _))| event.ordering.as_ref().map(|ordering| ordering.number));
    let (keys, entries): (Vec<_>, Vec<(_, &Open)>) = changed.into_iter().unzip();
    if keys.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "WITH given AS (
            SELECT unnest($1::uuid[]) AS message_id, unnest($2::text[]) AS subscription,
                unnest($3::boolean[]) AS is_stored, unnest($4::smallint[]) AS priority,
                unnest($5::timestamptz[]) AS open_since, unnest($6::timestamptz[]) AS sent_after,
                unnest($7::timestamptz[]) AS expected_by, unnest($8::smallint[]) AS resends,
                unnest($9::text[]) AS ordering_key, unnest($10::bigint[]) AS place,
                unnest($11::bigint[]) AS sequence, unnest($12::timestamptz[]) AS stopped_at
        ), added AS (
            INSERT INTO ackgate.open_deliveries (message_id, subscription, priority, open_since, sent_after,
                expected_by, resends, ordering_key, place)
            SELECT message_id, subscription, least(priority, 10), open_since, sent_after, expected_by, resends,
                ordering_key, CASE WHEN ordering_key IS NOT NULL THEN coalesce(place, nextval('ackgate.ordering_numbers')) END
            FROM given WHERE NOT is_stored
        )
        UPDATE ackgate.open_deliveries
        SET open_since = given.open_since, sent_after = given.sent_after, expected_by = given.expected_by,
            resends = given.resends, sequence = given.sequence, stopped_at = given.stopped_at,
            place = CASE WHEN given.ordering_key IS NOT NULL THEN coalesce(given.place, nextval('ackgate.ordering_numbers')) END
        FROM given WHERE is_stored AND open_deliveries.message_id = ANY (ARRAY[given.message_id])
            AND open_deliveries.subscription = ANY (ARRAY[given.subscription])",
    )
    .bind(column(&keys, |(id, ..)| *id))
    .bind(column(&keys, |(_, name, _)| *name))
    .bind(column(&keys, |(.., is_stored)| *is_stored))
    .bind(column(&entries, |(event, _)| event.priority))
    .bind(column(&entries, |(_, open)| open.since))
    .bind(column(&entries, |(_, open)| open.sent_after))
    .bind(column(&entries, |(_, open)| open.awaits_a_copy().then_some(open.expected_by)))
    .bind(column(&entries, |(_, open)| open.resends))
    .bind(column(&entries, |(event, open)| Some(&open.turn.and(event.ordering.as_ref())?.key)))
    .bind(column(&entries, |(_, open)| match open.turn? {
        Turn::Held { place } => place,
        Turn::Head { .. } | Turn::Stopped { .. } => Some(0),
    }))
    .bind(column(&entries, |(_, open)| open.turn?.sequence()))
    .bind(column(&entries, |(_, open)| match open.turn? {
        Turn::Stopped { at, .. } => Some(at),
        Turn::Held { .. } | Turn::Head { .. } => None,
    }));
    query.execute(db).await.map(drop)
}

async fn ended_deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let ended = messages.iter().flat_map(|(id, Locked { stored, facts, .. })| {
        let names = stored.open.keys().filter(|name| !facts.open.contains_key(*name));
        names.map(|name| (*id, name.as_str()))
    });
    let (ids, names): (Vec<_>, Vec<_>) = ended.unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "DELETE FROM ackgate.open_deliveries USING unnest($1::uuid[], $2::text[]) AS given (id, name)
        WHERE message_id = ANY (ARRAY[id]) AND subscription = ANY (ARRAY[name])",
    );
    query.bind(ids).bind(names).execute(db).await.map(drop)
}

/// A first publish whose row has changed is no longer fresh, so it moves to the lane for resends.
async fn first_publishes(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().filter_map(|(id, message)| {
        let row = unsent(&message.facts).filter(|row| unsent(&message.stored) != Some(row))?;
        Some(((*id, message.facts.subscriptions.is_some()), row))
    });
    let (keys, rows): (Vec<_>, Vec<_>) = changed.unzip();
    if keys.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "UPDATE ackgate.outbox
        SET resend = true, due_at = coalesce(given.due_at, 'infinity'), claimed_until = given.claimed_until,
            unroutable_since = given.unroutable_since, setbacks = given.setbacks, maybe_sent = given.maybe_sent,
            was_nacked = given.was_nacked, ordering_key = CASE WHEN NOT has_joined THEN ordering_key END
        FROM unnest($1::uuid[], $2::boolean[], $3::timestamptz[], $4::timestamptz[], $5::timestamptz[], $6::integer[],
            $7::boolean[], $8::boolean[])
            AS given (id, has_joined, due_at, claimed_until, unroutable_since, setbacks, maybe_sent, was_nacked)
        WHERE message_id = ANY (ARRAY[id]) AND length(subscription) = 0",
    )
    .bind(column(&keys, |(id, _)| *id))
    .bind(column(&keys, |(_, has_joined)| *has_joined))
    .bind(column(&rows, |row| row.due_at))
    .bind(column(&rows, |row| row.claimed_until))
    .bind(column(&rows, |row| row.unroutable_since))
    .bind(column(&rows, |row| row.setbacks))
    .bind(column(&rows, |row| row.maybe_sent))
    .bind(column(&rows, |row| row.was_nacked));
    query.execute(db).await.map(drop)
}

/// Deletes the first publishes that have ended, and the copies that are no longer wanted. A copy that
/// a newer one replaces goes too, which voids any claim on it.
async fn finished_outbox_rows(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let finished = messages.iter().flat_map(|(id, Locked { stored, facts, copies, .. })| {
        let first = (unsent(stored).is_some() && unsent(facts).is_none()).then_some("");
        let is_finished =
            |name: &&String| !facts.unsent_copies.contains(*name) || copies.contains_key(*name);
        let copies = stored.unsent_copies.iter().filter(is_finished).map(String::as_str);
        first.into_iter().chain(copies).map(|name| (*id, name))
    });
    let (ids, names): (Vec<_>, Vec<_>) = finished.unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "DELETE FROM ackgate.outbox USING unnest($1::uuid[], $2::text[]) AS given (id, name)
        WHERE message_id = ANY (ARRAY[id]) AND subscription = ANY (ARRAY[name])",
    );
    query.bind(ids).bind(names).execute(db).await.map(drop)
}

/// Takes out all of an event that could identify someone, and keeps digests to know it again by.
async fn erasures(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let erased = messages.iter().filter(|(_, each)| each.facts.erased_at != each.stored.erased_at);
    let ids = Vec::from_iter(erased.map(|(id, _)| *id));
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "WITH idempotency_keys AS (
            INSERT INTO ackgate.erased_keys (message_id, key_digest, fingerprint)
            SELECT id, ackgate.digest(source, idempotency_key, ''), ackgate.digest(exchange, routing_key, payload)
            FROM ackgate.events WHERE id = ANY ($1) AND length(idempotency_key) > 0
        ), ordering_keys AS (
            DELETE FROM ackgate.keyed_messages WHERE ctid = ANY (ARRAY(
                SELECT (SELECT ctid FROM ackgate.keyed_messages WHERE ordering_key = events.ordering_key AND message_id = id)
                FROM ackgate.events WHERE id = ANY ($1) AND ordering_key IS NOT NULL))
        )
        UPDATE ackgate.events
        SET erased_payload_digest = sha256(payload), payload = '', headers = NULL, properties = NULL,
            correlation_id = NULL, idempotency_key = NULL, ordering_key = NULL, traceparent = NULL
        WHERE id = ANY ($1)",
    );
    query.bind(ids).execute(db).await.map(drop)
}
