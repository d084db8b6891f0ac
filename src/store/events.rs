//! Storing events.

use std::{collections::HashMap, time::Duration};

use chrono::{DateTime, Utc};
use serde_json::json;
use sqlx::{Connection, PgConnection, types::Json};
use uuid::Uuid;

use super::{
    Error, Result, Store, column,
    idempotency::{FirstUse, IdempotencyKey},
};
use crate::model::{Event, Expiry, Matched, Properties, Schedule, Source, lifecycle::SLACK};

pub struct NewMessage<'a> {
    pub id: Uuid,
    pub source: &'a Source,
    pub event: &'a Event,
}

/// Where new messages start out.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// Those that are neither scheduled nor expire are stored with a claim of this length, if there is one.
    Outbox { claim: Option<Duration> },
    /// They are in these subscriptions' queues already.
    Queued(&'a Matched),
}

/// A stored message, for comparing a copy with.
#[derive(sqlx::FromRow)]
pub struct Original {
    pub id: Uuid,
    pub exchange: String,
    pub routing_key: String,
    /// The payload's SHA-256.
    pub digest: [u8; 32],
    #[sqlx(json(nullable))]
    pub properties: Option<Properties>,
    /// Those that have a delivery of it.
    pub subscriptions: Vec<String>,
}

/// The database's state at the insert.
#[derive(sqlx::FromRow)]
pub struct Inserted {
    pub now: DateTime<Utc>,
    pub catalog_version: Uuid,
}

/// The fields that most events lack. They travel as one value, so those events pay for one NULL.
#[derive(Default, PartialEq, serde::Serialize)]
struct Rare<'a> {
    properties: Option<&'a Properties>,
    delay: Option<f64>,
    /// In seconds since 1970, or else from now.
    expires_at: Option<f64>,
    ttl: Option<f64>,
    ordering_key: Option<&'a str>,
    /// Which of the statement's keyed events this is, from 1 and in the order of their sending.
    rank: Option<i32>,
}

impl<'a> Rare<'a> {
    fn of(event: &'a Event, keyed_so_far: &mut i32) -> Option<Self> {
        let ordering_key = event.ordering_key.as_deref();
        *keyed_so_far += i32::from(ordering_key.is_some());
        let rare = Self {
            properties: event.properties.as_deref(),
            delay: match event.schedule {
                Schedule::After(delay) => Some(delay.as_secs_f64()),
                _ => None,
            },
            expires_at: match event.expiry {
                Some(Expiry::At(time)) => Some(time.timestamp_micros() as f64 / 1e6),
                _ => None,
            },
            ttl: match event.expiry {
                Some(Expiry::After(ttl)) => Some(ttl.as_secs_f64()),
                _ => None,
            },
            ordering_key,
            rank: ordering_key.map(|_| *keyed_so_far),
        };
        (rare != Self::default()).then_some(rare)
    }
}

/// Gives `None`, and stores nothing, if any idempotency key has been used.
async fn insert(
    db: &mut PgConnection,
    messages: &[NewMessage<'_>],
    batch_keys: &mut [(IdempotencyKey<'_>, FirstUse)],
    start: Start<'_>,
) -> sqlx::Result<Option<Inserted>> {
    let (claim, already_queued) = match start {
        Start::Outbox { claim } => (claim, None),
        Start::Queued(matched) => (None, Some(matched)),
    };
    let mut keyed = 0;
    let mut rows =
        Vec::from_iter(messages.iter().map(|new| (new, Rare::of(new.event, &mut keyed))));
    // Instances that take the same keys in the same order cannot deadlock.
    rows.sort_by_key(|(new, _)| (&new.event.idempotency_key, new.source));
    batch_keys.sort_by_key(|(key, _)| *key);
    let events = column(&rows, |(new, _)| new.event);
    let query = sqlx::query_as(
            "WITH given AS (
            SELECT unnest($1::uuid[]) AS id, unnest($2::text[]) AS source,
                unnest($3::text[]) AS exchange, unnest($4::text[]) AS routing_key,
                unnest($5::bytea[]) AS payload, unnest($6::smallint[]) AS priority,
                unnest($7::text[]) AS idempotency_key, unnest($8::text[]) AS correlation_id,
                unnest($9::text[]) AS traceparent, unnest($10::jsonb[]) AS headers,
                unnest($11::timestamptz[]) AS deliver_at, unnest($12::jsonb[]) AS rare
        ), keys AS MATERIALIZED (
            SELECT NOT EXISTS (
                SELECT FROM unnest($7, $2) AS given (key, sender)
                WHERE key IS NOT NULL AND (
                    EXISTS (SELECT FROM ackgate.events WHERE idempotency_key = key AND source = sender OFFSET 0)
                    OR (SELECT true FROM ackgate.erased_keys ORDER BY message_id LIMIT 1) AND EXISTS (
                        SELECT FROM ackgate.erased_keys WHERE key_digest = ackgate.digest(sender, key, '') OFFSET 0))
            ) AND NOT EXISTS (
                SELECT FROM jsonb_to_recordset($14) AS given (key text, source text) WHERE EXISTS (
                    SELECT FROM ackgate.batches WHERE idempotency_key = key AND source = given.source OFFSET 0)
            ) AS are_new
        ), stored AS (
            INSERT INTO ackgate.events (id, source, exchange, routing_key, payload, priority,
                idempotency_key, correlation_id, traceparent, headers, properties, deliver_at,
                expires_at, ordering_key, ordering_number)
            SELECT id, source, exchange, routing_key, payload, priority,
                idempotency_key, correlation_id, traceparent, headers, nullif(rare -> 'properties', 'null'),
                coalesce(deliver_at, now() + make_interval(secs => (rare ->> 'delay')::float8)),
                coalesce(to_timestamp((rare ->> 'expires_at')::float8), now() + make_interval(secs => (rare ->> 'ttl')::float8)),
                rare ->> 'ordering_key',
                (ARRAY(SELECT nextval('ackgate.ordering_numbers') FROM generate_series(1, $13::integer)))
                    [(rare ->> 'rank')::integer]
            FROM given WHERE (SELECT are_new FROM keys)
            RETURNING id, deliver_at, expires_at, length(payload) AS payload_bytes, ordering_key, ordering_number
        ), expiring AS (
            INSERT INTO ackgate.expiries (expires_at, message_id) SELECT expires_at, id FROM stored WHERE expires_at IS NOT NULL
        ), keyed AS (
            INSERT INTO ackgate.keyed_messages (ordering_key, message_id, number)
            SELECT ordering_key, id, ordering_number FROM stored WHERE ordering_key IS NOT NULL
        ), tracked AS (
            INSERT INTO ackgate.tracker (id, status, published_at, tracked, untracked)
            SELECT id, CASE WHEN $15::text[] IS NULL THEN 'pending' ELSE 'published' END,
                CASE WHEN $15 IS NOT NULL THEN now() END, $15, $16::text[]
            FROM stored
        ), batches AS (
            INSERT INTO ackgate.batches (idempotency_key, source, fingerprint, message_ids)
            SELECT key, source, decode(fingerprint, 'hex'), ids
            FROM jsonb_to_recordset($14) AS given (key text, source text, fingerprint text, ids uuid[])
            WHERE (SELECT are_new FROM keys)
        ), outbox AS (
            INSERT INTO ackgate.outbox (message_id, due_at, payload_bytes, ordering_key, ordering_number, claimed_until)
            SELECT id, greatest(deliver_at, now()), payload_bytes, ordering_key, ordering_number,
                CASE WHEN deliver_at IS NULL AND expires_at IS NULL THEN now() + make_interval(secs => $17) END
            FROM stored WHERE $15 IS NULL
        )
        SELECT now(), version AS catalog_version FROM ackgate.catalog_version WHERE (SELECT are_new FROM keys)",
        )
        .bind(column(&rows, |(new, _)| new.id))
        .bind(column(&rows, |(new, _)| new.source.as_str()))
        .bind(column(&events, |event| &*event.exchange))
        .bind(column(&events, |event| event.routing_key.as_str()))
        .bind(column(&events, |event| &event.payload[..]))
        .bind(column(&events, |event| i16::from(event.priority)))
        .bind(column(&events, |event| event.idempotency_key.as_deref()))
        .bind(column(&events, |event| event.correlation_id.as_deref()))
        .bind(column(&events, |event| event.traceparent.as_deref()))
        .bind(column(&events, |event| (!event.headers.is_empty()).then_some(Json(&event.headers))))
        .bind(column(&events, |event| match event.schedule {
            Schedule::At(time) => Some(time),
            _ => None,
        }))
        .bind(column(&rows, |(_, rare)| rare.as_ref().map(Json)))
        .bind(keyed)
        .bind(Json(column(batch_keys, |(key, first)| {
            let (source, fingerprint) = (key.source.as_str(), hex::encode(first.fingerprint));
            let ids = column(&first.messages, |message| message.id);
            json!({"key": key.as_stored(), "source": source, "fingerprint": fingerprint, "ids": ids})
        })))
        .bind(already_queued.map(|matched| &matched.tracked))
        .bind(already_queued.map(|matched| &matched.untracked))
        .bind(claim.map(|duration| duration.as_secs_f64()));
    query.fetch_optional(db).await
}

impl Store {
    /// Stores every message with its tracker and outbox rows, or none. Fails as a race if an
    /// idempotency key is taken.
    pub async fn insert_messages(
        &self,
        messages: &[NewMessage<'_>],
        batch_keys: &mut [(IdempotencyKey<'_>, FirstUse)],
        start: Start<'_>,
    ) -> Result<Inserted> {
        let Start::Queued(Matched { tracked, .. }) = start else {
            return self
                .run(async |db| insert(db, messages, batch_keys, start).await)
                .await?
                .ok_or(Error::KeyTaken);
        };
        let open = sqlx::query(
            "INSERT INTO ackgate.open_deliveries (message_id, subscription, priority, open_since, expected_by)
            SELECT id, unnest($2::text[]), least(priority, 10), now(), now() + make_interval(secs => $3)
            FROM ackgate.events WHERE id = ANY ($1)",
        );
        let open =
            open.bind(column(messages, |new| new.id)).bind(tracked).bind(SLACK.as_secs_f64());
        self.run_atomically(async |db| {
            let inserted = insert(db, messages, batch_keys, start).await?;
            open.execute(db).await.map(|_| inserted)
        })
        .await?
        .ok_or(Error::KeyTaken)
    }

    /// Stores a made-up event and rolls it back, to see whether a real one could be stored.
    pub async fn rehearse_insert(&self) -> Result<()> {
        let (source, event) = (Source::anonymous(), Event::default());
        let messages = [NewMessage { id: Uuid::now_v7(), source: &source, event: &event }];
        self.run(async |db| {
            let mut transaction = db.begin().await?;
            insert(&mut transaction, &messages, &mut [], Start::Outbox { claim: None }).await?;
            transaction.rollback().await
        })
        .await
    }

    /// What tells a copy of each of these messages from a foreign message, if it is stored.
    pub async fn originals(&self, ids: &[Uuid]) -> Result<HashMap<Uuid, Original>> {
        let query = sqlx::query_as(
            "SELECT id, exchange, routing_key, coalesce(erased_payload_digest, sha256(payload)) AS digest, properties,
                coalesce((SELECT tracked || untracked FROM ackgate.tracker WHERE id = events.id), '{}') AS subscriptions
            FROM ackgate.events WHERE id = ANY ($1)",
        );
        let rows: Vec<Original> = self.run(async |db| query.bind(ids).fetch_all(db).await).await?;
        Ok(rows.into_iter().map(|row| (row.id, row)).collect())
    }
}
