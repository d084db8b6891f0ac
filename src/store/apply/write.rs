//! Writes the facts that have changed: one statement for each kind of row, and none for a kind
//! that is unchanged.

use sqlx::{PgConnection, types::Json};

use super::{Locked, Messages};
use crate::{
    model::lifecycle::{Delivery, Facts, Open, Publish, Unsent},
    store::{array_literal, column},
};

pub(super) async fn all(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    trackers(db, messages).await?;
    deliveries(db, messages).await?;
    open_deliveries(db, messages).await?;
    ended_deliveries(db, messages).await?;
    first_publishes(db, messages).await?;
    lock_copies(db, messages).await?;
    finished_outbox_rows(db, messages).await?;
    new_copies(db, messages).await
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
            tracked = given.tracked::text[], untracked = given.untracked::text[]
        FROM unnest($1::uuid[], $2::text[], $3::timestamptz[], $4::integer[], $5::text[], $6::text[], $7::text[])
            AS given (id, status, published_at, publish_attempts, last_error, tracked, untracked)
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
    .bind(column(&facts, |facts| Some(array_literal(&facts.subscriptions.as_ref()?.untracked))));
    query.execute(db).await.map(drop)
}

async fn deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().flat_map(|(id, message)| {
        message.changed_deliveries().map(move |(name, delivery)| ((*id, name.as_str()), delivery))
    });
    let (keys, deliveries): (Vec<_>, Vec<_>) = changed.unzip();
    if keys.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "INSERT INTO ackgate.deliveries (message_id, subscription, status, attempts, rung,
            lease_expires_at, retry_at, consumed_at, failures)
        SELECT unnest($1::uuid[]), unnest($2::text[]), unnest($3::text[]), unnest($4::integer[]),
            unnest($5::integer[]), unnest($6::timestamptz[]), unnest($7::timestamptz[]),
            unnest($8::timestamptz[]), unnest($9::jsonb[])
        ON CONFLICT (message_id, subscription) DO UPDATE
        SET changed_at = now(), status = excluded.status, attempts = excluded.attempts,
            rung = excluded.rung, lease_expires_at = excluded.lease_expires_at,
            retry_at = excluded.retry_at, consumed_at = excluded.consumed_at,
            failures = excluded.failures",
    )
    .bind(column(&keys, |(id, _)| *id))
    .bind(column(&keys, |(_, name)| *name))
    .bind(column(&deliveries, |delivery| delivery.status))
    .bind(column(&deliveries, |delivery| delivery.attempts))
    .bind(column(&deliveries, |delivery| delivery.rung))
    .bind(column(&deliveries, |delivery| delivery.lease_expires_at))
    .bind(column(&deliveries, |delivery| delivery.retry_at))
    .bind(column(&deliveries, |delivery| delivery.consumed_at))
    .bind(column(&deliveries, |delivery| Json(&delivery.failures)));
    query.execute(db).await.map(drop)
}

async fn open_deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let changed = messages.iter().flat_map(|(id, Locked { stored, facts, .. })| {
        let changed = facts.open.iter().filter(|(name, open)| stored.open.get(*name) != Some(open));
        changed.map(|(name, open)| ((*id, name.as_str(), facts.event.priority), open))
    });
    let (keys, entries): (Vec<_>, Vec<&Open>) = changed.unzip();
    if keys.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "INSERT INTO ackgate.open_deliveries (message_id, subscription, priority, open_since, sent_after,
            expected_by, resends)
        SELECT unnest($1::uuid[]), unnest($2::text[]), least(unnest($3::smallint[]), 10), unnest($4::timestamptz[]),
            unnest($5::timestamptz[]), unnest($6::timestamptz[]), unnest($7::smallint[])
        ON CONFLICT (message_id, subscription) DO UPDATE
        SET open_since = excluded.open_since, sent_after = excluded.sent_after,
            expected_by = excluded.expected_by, resends = excluded.resends",
    )
    .bind(column(&keys, |(id, ..)| *id))
    .bind(column(&keys, |(_, name, _)| *name))
    .bind(column(&keys, |(.., priority)| *priority))
    .bind(column(&entries, |open| open.since))
    .bind(column(&entries, |open| open.sent_after))
    .bind(column(&entries, |open| open.expected_by))
    .bind(column(&entries, |open| open.resends));
    query.execute(db).await.map(drop)
}

async fn ended_deliveries(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let ended = messages.iter().flat_map(|(id, Locked { stored, facts, .. })| {
        let ended = stored.open.keys().filter(|name| !facts.open.contains_key(*name));
        ended.map(|name| (*id, name.as_str()))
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
        Some((*id, row))
    });
    let (ids, rows): (Vec<_>, Vec<_>) = changed.unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "UPDATE ackgate.outbox
        SET resend = true, due_at = coalesce(given.due_at, 'infinity'), claimed_until = given.claimed_until,
            unroutable_since = given.unroutable_since, setbacks = given.setbacks, maybe_sent = given.maybe_sent
        FROM unnest($1::uuid[], $2::timestamptz[], $3::timestamptz[], $4::timestamptz[], $5::integer[], $6::boolean[])
            AS given (id, due_at, claimed_until, unroutable_since, setbacks, maybe_sent)
        WHERE message_id = ANY (ARRAY[id]) AND length(subscription) = 0",
    )
    .bind(ids)
    .bind(column(&rows, |row| row.due_at))
    .bind(column(&rows, |row| row.claimed_until))
    .bind(column(&rows, |row| row.unroutable_since))
    .bind(column(&rows, |row| row.setbacks))
    .bind(column(&rows, |row| row.maybe_sent));
    query.execute(db).await.map(drop)
}

/// Some unsent copies are about to be deleted and others replaced. The relay locks such rows in the
/// order of their keys, so locking them in two statements could deadlock with it.
async fn lock_copies(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let with_copies =
        messages.iter().filter(|(_, message)| !message.stored.unsent_copies.is_empty());
    let ids = Vec::from_iter(with_copies.map(|(id, _)| *id));
    if ids.is_empty() || messages.values().all(|message| message.copies.is_empty()) {
        return Ok(());
    }
    let query = sqlx::query(
        "SELECT FROM ackgate.outbox WHERE message_id = ANY ($1) AND subscription <> ''
        ORDER BY message_id, subscription FOR UPDATE",
    );
    query.bind(ids).execute(db).await.map(drop)
}

/// Deletes the first publishes that have ended, and the copies that are no longer wanted.
async fn finished_outbox_rows(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    let finished = messages.iter().flat_map(|(id, Locked { stored, facts, .. })| {
        let first = (unsent(stored).is_some() && unsent(facts).is_none()).then_some("");
        let copies = stored.unsent_copies.difference(&facts.unsent_copies).map(String::as_str);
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

async fn new_copies(db: &mut PgConnection, messages: &Messages) -> sqlx::Result<()> {
    // A later change in the same transaction may have taken a copy back.
    let wanted = messages.iter().flat_map(|(id, Locked { copies, facts, .. })| {
        let wanted =
            copies.values().filter(|copy| facts.unsent_copies.contains(&copy.subscription));
        wanted.map(|copy| (*id, copy))
    });
    let (ids, copies): (Vec<_>, Vec<_>) = wanted.unzip();
    if ids.is_empty() {
        return Ok(());
    }
    let query = sqlx::query(
        "INSERT INTO ackgate.outbox (message_id, subscription, exchange, attempt, due_at, resend, payload_bytes)
        SELECT id, name, given.exchange, attempt, now() + make_interval(secs => after), true,
            (SELECT length(payload) FROM ackgate.events WHERE events.id = given.id)
        FROM unnest($1::uuid[], $2::text[], $3::text[], $4::integer[], $5::float8[])
            AS given (id, name, exchange, attempt, after)
        -- The newer copy takes the place of one that is unsent, and voids any claim on it.
        ON CONFLICT (message_id, subscription) DO UPDATE
        SET exchange = excluded.exchange, attempt = excluded.attempt, due_at = excluded.due_at,
            claimed_until = NULL, setbacks = 0",
    )
    .bind(ids)
    .bind(column(&copies, |copy| copy.subscription.as_str()))
    .bind(column(&copies, |copy| copy.exchange.as_str()))
    .bind(column(&copies, |copy| copy.attempt))
    .bind(column(&copies, |copy| copy.after.as_secs_f64()));
    query.execute(db).await.map(drop)
}
