//! Looking messages up.

use std::collections::HashMap;

use sqlx::types::Json;
use uuid::Uuid;

use super::{Result, Store};
use crate::model::{Event, Message, Properties, Status, limits};

/// A stored message, for comparing a copy with.
#[derive(sqlx::FromRow)]
pub struct Original {
    pub id: Uuid,
    pub exchange: String,
    pub routing_key: String,
    /// The payload's SHA-256. `None` if only a tombstone is left of the message.
    pub digest: Option<[u8; 32]>,
    /// Whether it has a delivery in the subscription that was asked about.
    pub has_delivery: bool,
}

impl Store {
    /// What tells a copy of each of these messages from a foreign message, if anything of it is stored.
    pub async fn originals(
        &self,
        ids: &[Uuid],
        subscription: &str,
    ) -> Result<HashMap<Uuid, Original>> {
        let query = sqlx::query_as(
            "SELECT wanted AS id, coalesce(exchange, '') AS exchange, coalesce(routing_key, '') AS routing_key,
                coalesce(erased_payload_digest, sha256(payload)) AS digest, has_delivery
            FROM unnest($1::uuid[]) AS wanted
            LEFT JOIN LATERAL (SELECT * FROM ackgate.events WHERE id = wanted OFFSET 0) AS events ON true,
            LATERAL (SELECT EXISTS (
                SELECT FROM ackgate.delivery_states WHERE message_id = wanted AND subscription = $2) OFFSET 0) AS found (has_delivery)
            WHERE events.id IS NOT NULL OR has_delivery",
        );
        let query = query.bind(ids).bind(subscription);
        let rows: Vec<Original> = self.run(async |db| query.fetch_all(db).await).await?;
        Ok(rows.into_iter().map(|row| (row.id, row)).collect())
    }

    /// Those of the messages that exist, newest first.
    pub async fn messages(&self, ids: &[Uuid]) -> Result<Vec<Message>> {
        let query = sqlx::query_as(
            "SELECT id, status, source, exchange, routing_key, priority, correlation_id, idempotency_key,
                coalesce(headers, '{}') AS headers, accepted_at, deliver_at, published_at,
                publish_status, publish_attempts, last_error, ordering_key, erased_at, expires_at,
                coalesce(properties - '{kind,timestamp,is_binary,raw_attributes}'::text[] || jsonb_build_object('type', properties -> 'kind'),
                    '{\"content_type\": \"application/json\"}') AS properties,
                (SELECT coalesce(jsonb_agg(jsonb_build_object(
                    'subscription', subscription, 'status', status, 'attempts', attempts,
                    'consumed_at', CASE status WHEN 'consumed' THEN due_at END, 'failures', coalesce(history -> 'failures', '[]'),
                    'held_by', CASE status WHEN 'held' THEN nullif((
                        SELECT message_id FROM ackgate.deliveries WHERE subscription = own.subscription AND ordering_key = m.ordering_key
                        ORDER BY sequence, place LIMIT 1), id) END
                ) ORDER BY subscription), '[]') FROM ackgate.delivery_states AS own WHERE message_id = id) AS deliveries,
                to_jsonb(ARRAY(
                    SELECT operation FROM (
                        SELECT operation, (operation ->> 'at')::timestamptz AS at, row_number() OVER () AS place
                        FROM (SELECT m.history UNION ALL SELECT history FROM ackgate.delivery_states WHERE message_id = id) AS histories,
                            jsonb_array_elements(histories.history -> 'operations') AS operation
                        ORDER BY at DESC, place DESC LIMIT $2) AS latest
                    ORDER BY at, place)) AS operations
            FROM unnest($1::uuid[]) AS wanted, LATERAL (SELECT * FROM ackgate.messages WHERE id = wanted OFFSET 0) AS m
            ORDER BY id DESC",
        );
        let query = query.bind(ids).bind(limits::OPERATIONS as i64);
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// One for each id, in the same order.
    pub async fn statuses(&self, ids: &[Uuid]) -> Result<Vec<Option<Status>>> {
        let query = sqlx::query_scalar(
            "SELECT (SELECT status FROM ackgate.messages WHERE id = wanted)
            FROM unnest($1::uuid[]) WITH ORDINALITY AS given (wanted, place) ORDER BY place",
        );
        self.run(async |db| query.bind(ids).fetch_all(db).await).await
    }

    /// An event with only its payload and properties. `None` if the message is gone or erased.
    pub async fn payload(&self, id: Uuid) -> Result<Option<Event>> {
        let query = sqlx::query_as(
            "SELECT payload, properties FROM ackgate.events WHERE id = $1 AND erased_payload_digest IS NULL",
        );
        let row: Option<(Vec<u8>, Option<Json<Properties>>)> =
            self.run(async |db| query.bind(id).fetch_optional(db).await).await?;
        Ok(row.map(|(payload, properties)| Event {
            payload: payload.into(),
            properties: properties.map(|Json(properties)| Box::new(properties)),
            ..Event::default()
        }))
    }
}
