//! Deleting what is past retention.

use std::time::Duration;

use uuid::Uuid;

use super::{Result, Store};

pub struct Page {
    pub deleted: u64,
    pub last_id: Option<Uuid>,
    pub is_full: bool,
}

impl Store {
    /// Looks at the next messages that are old enough to be past retention. An id begins with its
    /// time, so this needs no index beyond the primary key.
    pub async fn delete_past_retention(
        &self,
        after: Uuid,
        period: Duration,
        limit: u64,
    ) -> Result<Page> {
        let query = sqlx::query_as(
            "WITH page AS MATERIALIZED (
                SELECT id, ctid FROM ackgate.tracker
                WHERE id > $1 AND id < (SELECT rpad(lpad(to_hex(
                    (extract(epoch FROM now() - make_interval(secs => $2)) * 1000)::bigint), 12, '0'), 32, '0')::uuid)
                ORDER BY id LIMIT $3
            ), finished AS MATERIALIZED (
                -- Whatever revives a message moves `changed_at`, so the lock settles any race.
                SELECT id, ctid FROM ackgate.tracker
                WHERE ctid = ANY (ARRAY(SELECT ctid FROM page)) AND changed_at < now() - make_interval(secs => $2)
                    AND (status IN ('consumed', 'cancelled', 'discarded', 'expired') OR status = 'published' AND tracked = '{}')
                    AND NOT EXISTS (SELECT FROM ackgate.outbox WHERE message_id = tracker.id OFFSET 0)
                    -- An untracked delivery has no say in the status, but may await a retry or an ack.
                    AND (untracked = '{}' OR NOT EXISTS (
                        SELECT FROM ackgate.deliveries
                        WHERE message_id = tracker.id AND (lease_expires_at IS NOT NULL OR retry_at > now()) OFFSET 0))
                FOR UPDATE SKIP LOCKED
            ), trackers AS (
                DELETE FROM ackgate.tracker WHERE ctid = ANY (ARRAY(SELECT ctid FROM finished))
            ), events AS (
                DELETE FROM ackgate.events WHERE id = ANY (ARRAY(SELECT id FROM finished)) RETURNING id, ordering_key, expires_at, erased_payload_digest
            ), expiries AS (
                DELETE FROM ackgate.expiries WHERE ctid = ANY (ARRAY(
                    SELECT (SELECT ctid FROM ackgate.expiries WHERE expires_at = events.expires_at AND message_id = id)
                    FROM events WHERE expires_at IS NOT NULL))
            ), erased AS (
                DELETE FROM ackgate.erased_keys
                WHERE message_id = ANY (ARRAY(SELECT id FROM events WHERE erased_payload_digest IS NOT NULL))
            ), keyed AS (
                DELETE FROM ackgate.keyed_messages WHERE ctid = ANY (ARRAY(
                    SELECT (SELECT ctid FROM ackgate.keyed_messages WHERE ordering_key = events.ordering_key AND message_id = id)
                    FROM events WHERE ordering_key IS NOT NULL))
            ), deliveries AS (
                DELETE FROM ackgate.deliveries WHERE message_id = ANY (ARRAY(SELECT id FROM finished))
            )
            SELECT (SELECT count(*) FROM finished), (SELECT id FROM page ORDER BY id DESC LIMIT 1),
                (SELECT count(*) = $3 FROM page)",
        )
        .bind(after)
        .bind(period.as_secs_f64())
        .bind(limit as i64);
        let (deleted, last_id, is_full): (i64, _, _) =
            self.run(async |db| query.fetch_one(db).await).await?;
        Ok(Page { deleted: deleted as u64, last_id, is_full })
    }

    pub async fn next_message_id(&self, after: Uuid) -> Result<Option<Uuid>> {
        let query =
            sqlx::query_scalar("SELECT id FROM ackgate.tracker WHERE id > $1 ORDER BY id LIMIT 1");
        self.run(async |db| query.bind(after).fetch_optional(db).await).await
    }

    /// A batch's key lasts as long as any of its messages. Gives how many were looked at.
    pub async fn delete_old_batch_keys(&self, period: Duration, limit: u64) -> Result<u64> {
        let query = sqlx::query_scalar(
            "WITH due AS MATERIALIZED (
                SELECT ctid, EXISTS (SELECT FROM ackgate.tracker WHERE id = ANY (message_ids)) AS is_needed
                FROM ackgate.batches WHERE checked_at < now() - make_interval(secs => $1)
                ORDER BY checked_at LIMIT $2 FOR UPDATE SKIP LOCKED
            ), kept AS (
                UPDATE ackgate.batches SET checked_at = now()
                WHERE ctid = ANY (ARRAY(SELECT ctid FROM due WHERE is_needed))
            ), deleted AS (
                DELETE FROM ackgate.batches WHERE ctid = ANY (ARRAY(SELECT ctid FROM due WHERE NOT is_needed))
            )
            SELECT count(*) FROM due",
        )
        .bind(period.as_secs_f64())
        .bind(limit as i64);
        self.run(async |db| query.fetch_one(db).await).await.map(i64::unsigned_abs)
    }
}
