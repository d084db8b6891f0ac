//! Claiming the outbox's rows, and asking what is left in it.

use std::time::Duration;

use sqlx::{FromRow, Row, postgres::PgRow};
use uuid::Uuid;

use super::{Error, Result, Store, bookmark::Bookmark};
use crate::model::{Outgoing, lifecycle::Lane};

pub struct Claim {
    pub lane: Lane,
    pub rows: usize,
    /// The last row may pass this, so that a large one is not stuck.
    pub bytes: usize,
    pub duration: Duration,
}

#[derive(Default)]
pub struct Claimed {
    pub copies: Vec<Outgoing>,
    /// Rows that cannot be read. They come up again when their claim runs out.
    pub unreadable: Vec<(Uuid, Error)>,
    /// More may be due.
    pub is_full: bool,
}

impl Claimed {
    pub(super) fn read(rows: &[PgRow]) -> sqlx::Result<Self> {
        let mut claimed = Self::default();
        for row in rows {
            match Outgoing::from_row(row) {
                Ok(copy) => claimed.copies.push(copy),
                Err(error) => claimed.unreadable.push((row.try_get("message_id")?, error.into())),
            }
        }
        Ok(claimed)
    }
}

impl Store {
    /// Takes the rows that have been due longest.
    pub async fn claim(&self, claim: &Claim, bookmark: &mut Bookmark) -> Result<Claimed> {
        let query = sqlx::query(
            "WITH due AS MATERIALIZED (
                SELECT ctid, payload_bytes FROM ackgate.outbox
                WHERE lane = $1 AND due_at BETWEEN coalesce(now() - make_interval(secs => $5), '-infinity') AND now()
                    AND (claimed_until IS NULL OR claimed_until < now())
                ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED
            ), claimed AS (
                UPDATE ackgate.outbox
                SET claimed_until = now() + make_interval(secs => $4),
                    maybe_sent = maybe_sent OR claimed_until IS NOT NULL
                WHERE ctid = ANY (ARRAY(
                    SELECT ctid FROM (
                        SELECT ctid, sum(payload_bytes) OVER (ROWS UNBOUNDED PRECEDING)
                            - payload_bytes AS bytes_before
                        FROM due
                    ) AS sized WHERE bytes_before < $3))
                RETURNING message_id, subscription, attempts, exchange, setbacks, was_nacked, needs_no_queue, claimed_until,
                    expires_at, sequence, extract(epoch FROM now() - due_at)::float8 AS age
            )
            SELECT message_id, subscription, CASE WHEN subscription <> '' THEN attempts END AS attempt, setbacks, was_nacked,
                needs_no_queue, claimed_until, age, coalesce(claimed.exchange, events.exchange) AS exchange, routing_key, payload,
                priority, correlation_id, headers, properties, traceparent, accepted_at, claimed.expires_at, ordering_key, sequence,
                (SELECT catalog_version FROM ackgate.deployment)
            FROM claimed, LATERAL (SELECT * FROM ackgate.events WHERE id = message_id OFFSET 0) AS events",
        )
        .bind(claim.lane)
        .bind(claim.rows as i64)
        .bind(claim.bytes as i64)
        .bind(claim.duration.as_secs_f64());
        let scan = async |look_back| {
            let rows = self.run(async |db| query.bind(look_back).fetch_all(db).await).await?;
            let claimed = Claimed::read(&rows)?;
            let bytes: usize = claimed.copies.iter().map(|copy| copy.event.payload.len()).sum();
            let is_full = rows.len() == claim.rows || bytes >= claim.bytes;
            let youngest = rows.iter().map(|row| row.get("age")).reduce(f64::min);
            Ok((Claimed { is_full, ..claimed }, youngest.filter(|_| is_full)))
        };
        bookmark.scan(scan).await
    }

    /// Whether a resend has been due for this long, and no relay has got to it.
    pub async fn are_resends_behind_by(&self, time: Duration) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM ackgate.outbox
                WHERE lane = 'resend' AND due_at < now() - make_interval(secs => $1) AND claimed_until IS NULL)",
        );
        self.run(async |db| query.bind(time.as_secs_f64()).fetch_one(db).await).await
    }

    /// Whether a retry has yet to be sent to this exchange of ours.
    pub async fn has_copies_for(&self, exchange: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM ackgate.outbox WHERE lane = 'resend' AND exchange = $1)",
        );
        self.run(async |db| query.bind(exchange).fetch_one(db).await).await
    }

    pub async fn drop_copies_of(&self, subscription: &str) -> Result<()> {
        let query =
            sqlx::query("DELETE FROM ackgate.outbox WHERE lane = 'resend' AND subscription = $1");
        self.run(async |db| query.bind(subscription).execute(db).await.map(drop)).await
    }
}
