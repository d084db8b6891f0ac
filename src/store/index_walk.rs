//! The walk that finds where the index of open deliveries is out of step with the tracker.

use uuid::Uuid;

use super::{Result, Store};

/// One page of the walk over the tracker.
#[derive(sqlx::FromRow)]
pub struct WalkedPage {
    /// The messages whose entries in the index, or whose status, do not follow from their facts.
    pub out_of_step: Vec<Uuid>,
    after: Uuid,
    /// `None` on the last page.
    last_id: Option<Uuid>,
}

impl Store {
    /// Where the walk stands, or `None` if none is needed. Only the first release sets `seen_at`, so
    /// another walk begins if that release may have been running since the last one began.
    pub async fn walked_up_to(&self) -> Result<Option<Uuid>> {
        let query = sqlx::query_scalar(
            "WITH begun AS (
                UPDATE ackgate.index_walk SET began_at = DEFAULT, last_id = DEFAULT
                WHERE last_id IS NULL AND began_at < (SELECT max(seen_at) + '1min' FROM ackgate.subscriptions)
                RETURNING last_id
            )
            SELECT coalesce((SELECT last_id FROM begun), last_id) FROM ackgate.index_walk",
        );
        self.run(async |db| query.fetch_one(db).await).await
    }

    pub async fn walk_page(&self, after: Uuid, limit: usize) -> Result<WalkedPage> {
        let query = sqlx::query_as(
            "WITH page AS MATERIALIZED (
                SELECT id, status, tracked FROM ackgate.tracker WHERE id > $1 ORDER BY id LIMIT $2
            ), last AS MATERIALIZED (
                SELECT (SELECT id FROM page ORDER BY id OFFSET $2 - 1) AS last_id
            ), entries AS (
                SELECT id, subscription FROM page, LATERAL (
                    SELECT subscription FROM ackgate.delivery_states
                    WHERE message_id = id AND is_tracked AND status IN ('held', 'queued', 'processing', 'retrying')
                    OFFSET 0) AS open
                WHERE status NOT IN ('consumed', 'cancelled', 'discarded', 'expired') AND tracked <> '{}'
                UNION ALL
                SELECT message_id, subscription COLLATE \"C\" FROM ackgate.open_deliveries
                WHERE message_id > $1 AND message_id <= (SELECT coalesce(last_id, $3) FROM last) AND stopped_at IS NULL
            )
            SELECT ARRAY(SELECT DISTINCT id FROM entries GROUP BY id, subscription HAVING count(*) = 1)
                || ARRAY(
                    -- The first release can let a consumer's report hide that a message is parked.
                    SELECT message_id FROM ackgate.outbox
                    WHERE message_id > $1 AND message_id <= coalesce(last_id, $3) AND NOT isfinite(due_at)
                        AND (SELECT status <> 'failed' FROM ackgate.tracker WHERE id = message_id)
                ) AS out_of_step, $1 AS after, last_id
            FROM last",
        );
        let query = query.bind(after).bind(limit as i64).bind(Uuid::max());
        self.run(async |db| query.fetch_one(db).await).await
    }

    /// Moves the walk on, unless another instance has. False once the walk has ended.
    pub async fn finish_walked_page(&self, page: &WalkedPage) -> Result<bool> {
        let query = sqlx::query("UPDATE ackgate.index_walk SET last_id = $2 WHERE last_id = $1");
        self.run(async |db| query.bind(page.after).bind(page.last_id).execute(db).await).await?;
        Ok(page.last_id.is_some())
    }
}
