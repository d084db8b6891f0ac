//! Counts for the stats. None reads the finished messages, and each stops at a limit.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Result, Store, Use};

/// Keeps the queries within their deadline however much has piled up.
pub(super) const COUNT_LIMIT: i64 = 1_000_000;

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
    /// Copies for a single queue that have yet to reach the broker. These are retries, replays, and all messages
    /// for an ordered subscription in mode `amqp`.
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
    /// Deliveries that are due, and wait for a consumer.
    pub ready: i64,
    pub dead: i64,
    pub retrying: i64,
    pub blocked_keys: i64,
    pub paced: i64,
    pub paced_until: Option<DateTime<Utc>>,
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

impl Store {
    pub async fn counts(&self) -> Result<Counts> {
        let query = sqlx::query_as(
            "WITH unsent AS MATERIALIZED (
                SELECT subscription = '' AS is_first, status, count(*), min(message_id::text)::uuid AS oldest,
                    min(due_at) FILTER (WHERE setbacks = 0 AND due_at <= now()) AS due_since
                FROM unnest('{live,deferred,routing}'::text[]) AS wanted, LATERAL (
                    SELECT message_id, subscription, status, setbacks, due_at FROM ackgate.outbox
                    WHERE lane = wanted ORDER BY flow, due_at LIMIT $1) AS rows
                GROUP BY 1, 2
            ), share AS MATERIALIZED (
                -- Subscriptions with long queues share the limit, so that many of them cannot make this late.
                SELECT least($1, 4 * $1 / greatest(count(*), 1)) AS most FROM ackgate.subscriptions WHERE EXISTS (
                    SELECT FROM ackgate.deliveries WHERE subscription = name AND status IN ('queued', 'retrying') OFFSET 10000)
            ), untracked AS MATERIALIZED (
                SELECT name FROM ackgate.subscriptions WHERE settings -> 'mode' -> 'amqp' ->> 'receipts' = 'false'
            ), paced_copies AS MATERIALIZED (
                -- An untracked delivery has no open row, so only its copy shows that it waits.
                SELECT subscription, count(*), max(due_at) AS last FROM (
                    SELECT later.* FROM generate_series(64, 95) AS retry_flow, LATERAL (
                        SELECT message_id, subscription, due_at, setbacks FROM ackgate.outbox
                        WHERE lane = 'deferred' AND flow = retry_flow AND due_at > now() OFFSET 0) AS later
                    WHERE EXISTS (SELECT FROM untracked) LIMIT $1) AS copy
                WHERE setbacks = 0 AND subscription IN (SELECT name FROM untracked) AND NOT EXISTS (
                    SELECT FROM ackgate.deliveries WHERE message_id = copy.message_id AND subscription = copy.subscription OFFSET 0)
                GROUP BY 1
            ), leased AS MATERIALIZED (
                SELECT subscription, min(open_since) AS since FROM ackgate.deliveries WHERE status = 'processing' GROUP BY 1
            )
            SELECT now() AS counted_at,
                least($1, coalesce((SELECT count FROM unsent WHERE is_first AND status = 'pending'), 0)) AS backlog,
                coalesce((SELECT count FROM unsent WHERE status = 'scheduled'), 0) AS scheduled,
                coalesce((SELECT count FROM unsent WHERE NOT is_first), 0) AS resends,
                (SELECT extract(epoch FROM now() - least(due_since, (
                        SELECT greatest(accepted_at, deliver_at) FROM ackgate.events WHERE id = oldest)))::float8
                    FROM unsent WHERE is_first AND status = 'pending') AS oldest_pending_seconds,
                (SELECT count(*) FROM (SELECT FROM ackgate.outbox WHERE status = 'unroutable' LIMIT $1) AS r) AS unroutable,
                (SELECT count(*) FROM (SELECT FROM ackgate.outbox WHERE status = 'failed' LIMIT $1) AS r) AS failed,
                (SELECT coalesce(jsonb_object_agg(name, jsonb_build_object(
                    'ready', ready, 'retrying', retrying, 'blocked_keys', blocked_keys,
                    'paced', least($1, waiting.paced + held.paced + coalesce(copies.count, 0)),
                    'paced_until', greatest(waiting.paced_until, held.paced_until, copies.last),
                    'dead', (SELECT count(*) FROM (
                        SELECT FROM ackgate.deliveries WHERE status = 'dead' AND subscription = name LIMIT $1) AS r),
                    'oldest_open_seconds', CASE WHEN since IS NOT NULL THEN greatest(extract(epoch FROM now() - since), 0) END
                    )), '{}')
                    FROM ackgate.subscriptions LEFT JOIN paced_copies AS copies ON copies.subscription = name, LATERAL (
                        SELECT count(*) FILTER (WHERE due_at <= now()) AS ready, count(*) FILTER (WHERE status = 'retrying') AS retrying,
                            min(open_since) AS waiting_since,
                            count(*) FILTER (WHERE is_paced) AS paced, max(due_at) FILTER (WHERE is_paced) AS paced_until
                        FROM (
                            -- A replay of an open delivery leaves `open_since` as it is. A copy that a consumer holds is not waiting.
                            SELECT status, due_at, open_since, status = 'queued' AND due_at > now() AND (open_since > now()
                                OR history ? 'operations' AND (leased_at IS NULL OR sent_after IS NULL)) AS is_paced
                            FROM ackgate.deliveries
                            WHERE subscription = name AND status IN ('queued', 'retrying')
                            ORDER BY rank, due_at LIMIT (SELECT most FROM share)) AS r
                    ) AS waiting, LATERAL (
                        SELECT count(*) AS paced, max(due_at) AS paced_until FROM (
                            SELECT due_at FROM ackgate.deliveries WHERE subscription = name AND status = 'held' AND rank < 0 AND due_at > now()
                            ORDER BY due_at DESC LIMIT (SELECT most FROM share)) AS r
                    ) AS held, LATERAL (
                        SELECT count(*) AS blocked_keys, min((
                            SELECT open_since FROM ackgate.deliveries WHERE subscription = name AND ordering_key = key AND status = 'held'
                            ORDER BY sequence, place LIMIT 1)) AS held_since
                        FROM (
                            SELECT DISTINCT ordering_key AS key FROM ackgate.deliveries
                            WHERE subscription = name AND status = 'dead' AND ordering_key IS NOT NULL LIMIT $1 / 10) AS r
                    ) AS blocked, LATERAL (
                        SELECT least(waiting_since, held_since, (SELECT since FROM leased WHERE subscription = name)) AS since
                    ) AS oldest) AS subscriptions,
                accepted + (SELECT last_value - (NOT is_called)::integer FROM ackgate.enqueued) AS accepted,
                published, consumed
            FROM ackgate.totals",
        );
        self.read(Use::Query, async |db| query.bind(COUNT_LIMIT).fetch_one(db).await).await
    }

    pub async fn add_to_totals(&self, more: Totals) -> Result<()> {
        let query = sqlx::query(
            "UPDATE ackgate.totals SET accepted = accepted + $1, published = published + $2, consumed = consumed + $3",
        );
        let query = query.bind(more.accepted).bind(more.published).bind(more.consumed);
        self.run(async |db| query.execute(db).await.map(drop)).await
    }

    pub async fn totals(&self) -> Result<TotalsAt> {
        let query = sqlx::query_as(
            "SELECT now() AS counted_at, published, consumed,
                accepted + (SELECT last_value - (NOT is_called)::integer FROM ackgate.enqueued) AS accepted
            FROM ackgate.totals",
        );
        self.read(Use::Query, async |db| query.fetch_one(db).await).await
    }
}
