//! Looking messages up.

use sqlx::types::Json;
use uuid::Uuid;

use super::{Result, Store};
use crate::model::{Event, MaybeNewer, Message, Properties, Status};

impl Store {
    /// Those of the messages that exist, newest first.
    pub async fn messages(&self, ids: &[Uuid]) -> Result<Vec<Message>> {
        let query = sqlx::query_as(
            "SELECT id, status, source, exchange, routing_key, priority, correlation_id, idempotency_key,
                coalesce(headers, '{}') AS headers, accepted_at, deliver_at, published_at,
                publish_attempts, last_error, ordering_key, erased_at, expires_at, coalesce(operations, '[]') AS operations,
                coalesce(properties - '{kind,timestamp,is_binary,raw_attributes}'::text[] || jsonb_build_object('type', properties -> 'kind'),
                    '{\"content_type\": \"application/json\"}') AS properties,
                (SELECT coalesce(jsonb_agg(d ORDER BY subscription), '[]') FROM (
                    SELECT *, CASE WHEN status = 'held' THEN coalesce(
                        (SELECT message_id FROM ackgate.open_deliveries
                            WHERE subscription = own.subscription AND ordering_key = m.ordering_key AND place = 0),
                        (SELECT message_id FROM ackgate.outbox
                            WHERE ordering_key = m.ordering_key AND message_id <> id AND unroutable_since IS NULL AND isfinite(due_at)
                            ORDER BY ordering_number LIMIT 1)
                    ) END AS held_by
                    FROM ackgate.delivery_states AS own WHERE message_id = id) AS d) AS deliveries
            FROM unnest($1::uuid[]) AS wanted, LATERAL (SELECT * FROM ackgate.messages WHERE id = wanted OFFSET 0) AS m
            ORDER BY id DESC",
        );
        self.run(async |db| query.bind(ids).fetch_all(db).await).await
    }

    /// One for each id, in the same order.
    pub async fn statuses(&self, ids: &[Uuid]) -> Result<Vec<Option<MaybeNewer<Status>>>> {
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
