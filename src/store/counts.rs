//! Counts for the stats. None reads the finished messages, and each stops at a limit.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Result, Store};

/// Keeps the queries within their deadline however much has piled up.
pub(super) const COUNT_LIMIT: i64 = 1_000_000;
/// Grouping reads each one's failures, which costs far more than counting.
const GROUPED_LIMIT: i64 = 100_000;
/// Finding an error's shape costs more still.
const SHAPED_LIMIT: i64 = 10_000;

/// Each count stops at 1,000,000.
#[derive(Clone, Serialize, ToSchema, sqlx::FromRow)]
pub struct Counts {
    /// Messages that are `pending`.
    pub backlog: i64,
    /// Null if there is none.
    pub oldest_pending_seconds: Option<f64>,
    pub scheduled: i64,
    pub unroutable: i64,
    pub failed: i64,
    /// Retries and replays that have yet to reach the broker.
    pub resends: i64,
    #[sqlx(flatten)]
    pub totals: Totals,
    /// These are cached, for longer the longer they took.
    pub counted_at: DateTime<Utc>,
    #[serde(skip)]
    #[sqlx(json)]
    pub subscriptions: BTreeMap<String, SubscriptionCounts>,
}

#[derive(Clone, Copy, Default, Deserialize)]
pub struct SubscriptionCounts {
    pub dead: i64,
    pub retrying: i64,
    pub blocked_keys: i64,
    pub oldest_open_seconds: Option<f64>,
}

/// Over all instances since the first start. For rates, not for accounts: a crash loses a second.
#[derive(Clone, Copy, Default, PartialEq, Serialize, ToSchema, sqlx::FromRow)]
pub struct Totals {
    pub accepted: i64,
    pub published: i64,
    pub consumed: i64,
}

#[derive(Clone, Copy, Serialize, ToSchema, sqlx::FromRow)]
pub struct TotalsAt {
    pub counted_at: DateTime<Utc>,
    #[sqlx(flatten)]
    pub totals: Totals,
}

#[derive(Clone, Serialize, ToSchema, sqlx::FromRow)]
pub struct DeadLetterGroup {
    pub subscription: String,
    /// The last failure's text or, with `alike`, that of one in the group.
    pub error: String,
    pub count: i64,
    pub first_at: DateTime<Utc>,
    pub last_at: DateTime<Utc>,
}

impl Store {
    pub async fn counts(&self) -> Result<Counts> {
        let query = sqlx::query_as(
            "WITH fresh AS (
                SELECT count(*), min(due_at) AS since FROM (
                    SELECT due_at FROM ackgate.outbox WHERE NOT resend AND due_at <= now() ORDER BY due_at LIMIT $1) AS due
            ), again AS (
                SELECT count(*) FILTER (WHERE subscription <> '') AS resends, count(*) FILTER (WHERE is_pending),
                    min(message_id::text) FILTER (WHERE is_pending)::uuid AS oldest
                FROM (
                    SELECT message_id, subscription, subscription = '' AND unroutable_since IS NULL AS is_pending
                    FROM ackgate.outbox WHERE resend AND due_at < 'infinity' LIMIT $1) AS due
            )
            SELECT least(fresh.count + again.count, $1) AS backlog, resends, now() AS counted_at,
                extract(epoch FROM now() - least(since, (
                    SELECT greatest(accepted_at, deliver_at) FROM ackgate.events WHERE id = oldest)))::float8
                    AS oldest_pending_seconds,
                (SELECT count(*) FROM (SELECT FROM ackgate.outbox WHERE NOT resend AND due_at > now() LIMIT $1) AS r) AS scheduled,
                (SELECT count(*) FROM (SELECT FROM ackgate.tracker WHERE rare_status = 'unroutable' LIMIT $1) AS r) AS unroutable,
                (SELECT count(*) FROM (SELECT FROM ackgate.tracker WHERE rare_status = 'failed' LIMIT $1) AS r) AS failed,
                (SELECT coalesce(jsonb_object_agg(name, jsonb_build_object(
                    'dead', (SELECT count(*) FROM (
                        SELECT FROM ackgate.deliveries WHERE status = 'dead' AND subscription = name LIMIT $1) AS r),
                    'retrying', (SELECT count(*) FROM (
                        SELECT FROM ackgate.deliveries WHERE status = 'retrying' AND subscription = name LIMIT $1) AS r),
                    'blocked_keys', (SELECT count(*) FROM (
                        SELECT FROM ackgate.open_deliveries WHERE stopped_at IS NOT NULL AND subscription = name LIMIT $1) AS r),
                    'oldest_open_seconds', (
                        SELECT greatest(extract(epoch FROM now() - open_since), 0) FROM ackgate.open_deliveries
                        WHERE subscription = name AND open_since < 'infinity' AND stopped_at IS NULL
                        ORDER BY open_since LIMIT 1)
                    )), '{}') FROM ackgate.subscriptions) AS subscriptions,
                accepted + (SELECT last_value - (NOT is_called)::integer FROM ackgate.enqueued) AS accepted,
                published, consumed
            FROM fresh, again, ackgate.totals",
        );
        self.run(async |db| query.bind(COUNT_LIMIT).fetch_one(db).await).await
    }

    pub async fn add_to_totals(&self, more: Totals) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.totals SET accepted = accepted + $1, published = published + $2, consumed = consumed + $3",
        );
        let query = query.bind(more.accepted).bind(more.published).bind(more.consumed);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    /// The 100 largest groups among each subscription's newest dead letters.
    pub async fn dead_letter_groups(&self, joins_alike: bool) -> Result<Vec<DeadLetterGroup>> {
        let query = sqlx::query_as(
            "SELECT subscription, min(error) AS error, sum(count)::bigint AS count,
                min(first_at) AS first_at, max(last_at) AS last_at
            FROM (
                SELECT name AS subscription, error, count(*), min(changed_at) AS first_at, max(changed_at) AS last_at
                FROM ackgate.subscriptions, LATERAL (
                    SELECT failures -> -1 ->> 'error' AS error, changed_at FROM ackgate.deliveries
                    WHERE status = 'dead' AND subscription = name ORDER BY message_id DESC LIMIT $1) AS dead
                GROUP BY name, error
            ) AS exact
            GROUP BY subscription, CASE WHEN $2 THEN ackgate.error_shape(error) ELSE error COLLATE \"C\" END
            ORDER BY 3 DESC, 5 DESC LIMIT 100",
        );
        let query =
            query.bind(if joins_alike { SHAPED_LIMIT } else { GROUPED_LIMIT }).bind(joins_alike);
        self.run(async |db| query.fetch_all(db).await).await
    }

    pub async fn totals(&self) -> Result<TotalsAt> {
        let query = sqlx::query_as(
            "SELECT now() AS counted_at, published, consumed,
                accepted + (SELECT last_value - (NOT is_called)::integer FROM ackgate.enqueued) AS accepted
            FROM ackgate.totals",
        );
        self.run(async |db| query.fetch_one(db).await).await
    }
}
