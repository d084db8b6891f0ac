//! Sending again what was in a queue that has vanished.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Result, Store};

/// Messages looked at in one statement, and so the most that one page resends.
const PAGE: i64 = 2000;

/// One page of a refill, claimed by this instance.
#[derive(sqlx::FromRow)]
pub struct Refill {
    pub subscription: String,
    pub message_ids: Vec<Uuid>,
    until: DateTime<Utc>,
    /// `None` once no message is left.
    last_id: Option<Uuid>,
}

/// What is known of a subscription's parts in the broker.
#[derive(sqlx::FromRow)]
pub struct Sighting {
    pub name: String,
    /// The parts that have been seen to exist.
    pub seen: Vec<String>,
    /// One of them was found gone, and no refill has begun.
    pub is_lost: bool,
    /// The database's time when this was read.
    pub read_at: DateTime<Utc>,
}

impl Store {
    pub async fn sightings(&self) -> Result<Vec<Sighting>> {
        let query = sqlx::query_as(
            "SELECT name, seen, lost_since IS NOT NULL AS is_lost, now() AS read_at FROM ackgate.subscriptions",
        );
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// Notes that these parts of a subscription were in the broker at `time` or later.
    pub async fn mark_seen(&self, name: &str, parts: &[String], time: DateTime<Utc>) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions
            SET seen = ARRAY(SELECT DISTINCT unnest(seen || $2)), seen_at = greatest(seen_at, $3)
            WHERE name = $1",
        );
        self.run(async |db| query.bind(name).bind(parts).bind(time).execute(db).await.map(drop))
            .await
    }

    /// Messages whose retry has been due for `overdue_by`, and has not been heard of.
    pub async fn overdue_retries(
        &self,
        subscription: &str,
        overdue_by: std::time::Duration,
        limit: usize,
    ) -> Result<Vec<Uuid>> {
        let query = sqlx::query_scalar(
            "SELECT message_id FROM ackgate.deliveries
            WHERE status = 'retrying' AND subscription = $1 AND retry_at < now() - make_interval(secs => $2)
            ORDER BY retry_at LIMIT $3",
        );
        let query = query.bind(subscription).bind(overdue_by.as_secs_f64()).bind(limit as i64);
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// Notes that one of these parts is gone. False if it was pruned, and so should stay gone.
    pub async fn mark_lost(&self, name: &str, parts: &[String]) -> Result<bool> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions SET lost_since = least(lost_since, seen_at)
            WHERE name = $1 AND seen && $2 AND NOT is_pruned",
        );
        let done = self.run(async |db| query.bind(name).bind(parts).execute(db).await).await?;
        Ok(done.rows_affected() > 0)
    }

    /// Starts to refill a subscription whose lost parts are back.
    pub async fn begin_refill(&self, name: &str) -> Result<()> {
        // What is in flight may have missed the queue, yet be recorded too late for the refill to
        // see. Voiding the claims has it sent again.
        let void_claims = sqlx::query(
            "UPDATE ackgate.outbox SET claimed_until = NULL, maybe_sent = true
            WHERE resend = ANY (ARRAY[false, true]) AND due_at <= now() AND claimed_until IS NOT NULL",
        );
        let begin = sqlx::query(
            "UPDATE ackgate.subscriptions
            SET refill_since = least(refill_since, lost_since), refill_until = now(),
                refill_cursor = NULL, refill_claimed_until = NULL, lost_since = NULL
            WHERE name = $1 AND lost_since IS NOT NULL",
        );
        self.run(async |db| {
            void_claims.execute(&mut *db).await?;
            begin.bind(name).execute(db).await.map(drop)
        })
        .await
    }

    /// The next page of any refill that is under way.
    ///
    /// A tracked delivery is resent if it is still awaited. Of an untracked one nothing is known,
    /// so it is resent only if it was due after the queue was last seen.
    pub async fn claim_refill(&self) -> Result<Option<Refill>> {
        let query = sqlx::query_as(
            "WITH claimed AS (
                UPDATE ackgate.subscriptions SET refill_claimed_until = now() + interval '15s'
                WHERE name = (
                    SELECT name FROM ackgate.subscriptions
                    WHERE refill_until IS NOT NULL AND coalesce(refill_claimed_until < now(), true)
                    LIMIT 1 FOR UPDATE SKIP LOCKED)
                RETURNING name, refill_since, refill_until, refill_cursor
            ), page AS (
                SELECT page.* FROM claimed, LATERAL (
                    SELECT id FROM ackgate.tracker
                    WHERE id > coalesce(refill_cursor, '00000000-0000-0000-0000-000000000000')
                    ORDER BY id LIMIT $1) AS page
            )
            SELECT name AS subscription, refill_until AS until,
                (SELECT id FROM page ORDER BY id DESC LIMIT 1) AS last_id,
                ARRAY(
                    SELECT id FROM page, LATERAL (SELECT * FROM ackgate.delivery_states WHERE message_id = id OFFSET 0) AS d
                    WHERE subscription = name AND changed_at <= refill_until
                        AND (d.status IN ('queued', 'retrying') OR d.status = 'untracked'
                            AND coalesce(retry_at, changed_at) >= refill_since)
                ) AS message_ids
            FROM claimed",
        );
        self.run(async |db| query.bind(PAGE).fetch_optional(db).await).await
    }

    /// Moves past a page, unless another loss has started the refill afresh.
    pub async fn finish_refill_page(&self, refill: &Refill) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.subscriptions
            SET refill_claimed_until = NULL, refill_cursor = $3,
                refill_since = CASE WHEN $3::uuid IS NOT NULL THEN refill_since END,
                refill_until = CASE WHEN $3 IS NOT NULL THEN refill_until END
            WHERE name = $1 AND refill_until = $2",
        )
        .bind(&refill.subscription)
        .bind(refill.until)
        .bind(refill.last_id);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }
}
