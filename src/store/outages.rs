//! Finding the subscriptions whose consumer has an outage or has just had one, and the suspects among deliveries.

use std::time::Duration;

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Result, Store};
use crate::model::lifecycle::{Delivery, MOST_SPARINGS, PARKED_FOR, RECOVERY_SPREAD};

#[derive(Clone, sqlx::FromRow)]
pub struct Outage {
    pub subscription: String,
    pub failing_since: DateTime<Utc>,
    /// The commonest among the latest messages that have failed. `None` if those are all gone.
    pub error: Option<String>,
}

/// An outage that has ended, and whose waiting retries have yet to be brought forward.
#[derive(sqlx::FromRow)]
pub struct Recovery {
    pub subscription: String,
    pub recovered_at: DateTime<Utc>,
}

/// In the order of the index.
#[derive(Clone, Copy, sqlx::FromRow)]
pub struct WaitingRetry {
    rank: i16,
    due_at: DateTime<Utc>,
    pub message_id: Uuid,
}

#[derive(sqlx::FromRow)]
pub struct Suspects {
    pub subscription: String,
    /// How many have had their turn for less than `longest_turn`.
    pub unparked: i64,
    /// Those that are due but for their parking, in order.
    pub parked: Vec<Uuid>,
}

impl Store {
    pub async fn outages(&self) -> Result<Vec<Outage>> {
        let query = sqlx::query_as(
            "SELECT subscription, failing_since, coalesce(connect_error, (
                SELECT mode() WITHIN GROUP (ORDER BY last_error) FROM unnest(messages) AS id, LATERAL (
                    SELECT last_error FROM ackgate.delivery_states
                    WHERE message_id = id AND subscription = streak.subscription OFFSET 0) AS failed
                WHERE last_error IS NOT NULL
                GROUP BY ackgate.error_shape(last_error) ORDER BY count(*) DESC, 1 LIMIT 1)) AS error
            FROM ackgate.subscriptions, LATERAL (
                SELECT * FROM ackgate.streaks WHERE subscription BETWEEN name AND name ORDER BY subscription DESC LIMIT 1) AS streak
            WHERE failing_since IS NOT NULL",
        );
        self.run(async |db| query.fetch_all(db).await).await
    }

    pub async fn recoveries(&self) -> Result<Vec<Recovery>> {
        let query = sqlx::query_as(
            "SELECT subscription, recovered_at FROM ackgate.subscriptions, LATERAL (
                SELECT * FROM ackgate.streaks WHERE subscription BETWEEN name AND name ORDER BY subscription DESC LIMIT 1) AS streak
            WHERE recovered_at > coalesce(hastened_for, '-infinity') AND NOT is_pruned",
        );
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// The next retries that the end of an outage may bring forward. The state machine has the last word.
    pub async fn waiting_retries(
        &self,
        recovery: &Recovery,
        after: Option<WaitingRetry>,
        limit: usize,
    ) -> Result<Vec<WaitingRetry>> {
        let query = sqlx::query_as(
            "SELECT found.* FROM generate_series($2::smallint, $8::integer) AS wanted, LATERAL (
                SELECT rank, due_at, message_id FROM ackgate.deliveries
                WHERE subscription = $1 AND rank = wanted::smallint AND status IN ('queued', 'retrying') AND status || '' = 'retrying'
                    AND due_at >= greatest(now() + make_interval(secs => $5), CASE wanted WHEN $2 THEN $3::timestamptz END)
                    AND ((rank, due_at, message_id) <= ($2, $3, $4::uuid)) IS NOT TRUE
                    AND (jsonb_array_length(history -> 'spared_after') >= $6 OR (history ->> 'not_before')::timestamptz >= due_at) IS NOT TRUE
                ORDER BY due_at, message_id LIMIT $7) AS found
            LIMIT $7",
        )
        .bind(&recovery.subscription)
        .bind(after.map_or(*Delivery::RANKS.start(), |last| last.rank))
        .bind(after.map(|last| last.due_at))
        .bind(after.map(|last| last.message_id))
        .bind(RECOVERY_SPREAD.as_secs_f64())
        .bind(MOST_SPARINGS as i32)
        .bind(limit as i64)
        .bind(i32::from(*Delivery::RANKS.end()));
        self.run(async |db| query.fetch_all(db).await).await
    }

    pub async fn finish_recovery(&self, recovery: &Recovery) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.streaks SET hastened_for = greatest(hastened_for, $2) WHERE subscription = $1",
        );
        let query = query.bind(&recovery.subscription).bind(recovery.recovered_at);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    /// For each subscription in which a suspect waits for its turn. It looks at no more than `limit` in each.
    pub async fn suspects(
        &self,
        longest_turn: Duration,
        except: &[Uuid],
        limit: usize,
    ) -> Result<Vec<Suspects>> {
        let query = sqlx::query_as(
            "SELECT name AS subscription, unparked, parked FROM ackgate.subscriptions, LATERAL (
                SELECT count(*) FILTER (WHERE NOT is_parked AND since > now() - make_interval(secs => $4)) AS unparked,
                    array_agg(message_id) FILTER (WHERE is_parked) AS parked
                FROM (
                    SELECT message_id, due_at > now() + make_interval(secs => $1::float8 / 2) AS is_parked,
                        CASE status WHEN 'processing' THEN leased_at ELSE due_at END AS since
                    FROM ackgate.deliveries
                    WHERE subscription = name AND history ? 'is_suspect' AND due_at <= now() + make_interval(secs => $1)
                        AND message_id <> ALL ($2)
                    ORDER BY due_at LIMIT $3) AS first) AS suspects
            WHERE parked IS NOT NULL AND NOT is_pruned",
        );
        let query = query
            .bind(PARKED_FOR.as_secs_f64())
            .bind(except)
            .bind(limit as i64)
            .bind(longest_turn.as_secs_f64());
        self.run(async |db| query.fetch_all(db).await).await
    }
}
