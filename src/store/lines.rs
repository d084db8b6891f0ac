//! Looking at an ordered subscription's lines as a whole.

use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;
use uuid::Uuid;

use super::{
    Result, Store,
    counts::COUNT_LIMIT,
    search::{CLOCK_SKEW, id_at},
};
use crate::model::lifecycle::Change;

const PAGE: i64 = 500;

/// An ordering key that a dead letter has stopped.
#[derive(Serialize, ToSchema, sqlx::FromRow)]
pub struct BlockedKey {
    pub ordering_key: String,
    /// The dead message. Replay or discard it to let the key go on.
    pub message_id: Uuid,
    /// How many messages are held behind it. The count stops at 1,000,000.
    pub waiting: i64,
    pub since: DateTime<Utc>,
}

impl Store {
    /// In the order of the keys' bytes.
    pub async fn blocked_keys(
        &self,
        subscription: &str,
        after: &str,
        limit: usize,
    ) -> Result<Vec<BlockedKey>> {
        let query = sqlx::query_as(
            "SELECT ordering_key, message_id, stopped_at AS since, (
                SELECT count(*) FROM (
                    SELECT FROM ackgate.open_deliveries
                    WHERE subscription = $1 AND ordering_key = head.ordering_key AND place > 0 LIMIT $4) AS held
                ) AS waiting
            FROM ackgate.open_deliveries AS head
            WHERE subscription = $1 AND stopped_at IS NOT NULL AND ordering_key > $2
            ORDER BY ordering_key LIMIT $3",
        );
        let query = query.bind(subscription).bind(after).bind(limit as i64).bind(COUNT_LIMIT);
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// The messages whose ids come after all of `ids`, though they come before one of them in the
    /// order of its key. Ids follow their instances' clocks, so the two orders can differ a little.
    pub async fn earlier_in_their_keys(&self, ids: &[Uuid]) -> Result<Vec<Uuid>> {
        let Some(last) = ids.iter().max() else { return Ok(Vec::new()) };
        let last_at =
            DateTime::from_timestamp_millis((last.as_u128() >> 80) as i64).unwrap_or_default();
        let query = sqlx::query_scalar(
            "SELECT message_id FROM (
                SELECT ordering_key AS key, max(ordering_number) AS highest FROM ackgate.events
                WHERE id = ANY ($1) AND ordering_key IS NOT NULL GROUP BY 1
            ) AS keys, LATERAL (
                SELECT message_id FROM ackgate.keyed_messages
                WHERE ordering_key = key AND message_id > $2 AND message_id < $3 AND number < highest OFFSET 0
            ) AS earlier",
        );
        let query = query.bind(ids).bind(last).bind(id_at(last_at + CLOCK_SKEW));
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// Dead letters count only if they stop a line.
    pub async fn has_open_deliveries(&self, subscription: &str) -> Result<bool> {
        let query = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM ackgate.open_deliveries
                    WHERE subscription = $1 AND open_since < 'infinity' AND stopped_at IS NULL)
                OR EXISTS (SELECT FROM ackgate.open_deliveries WHERE subscription = $1 AND stopped_at IS NOT NULL)",
        );
        self.run(async |db| query.bind(subscription).fetch_one(db).await).await
    }

    /// Has the machine look at the first in each line again, since a changed setting may let it go on.
    pub async fn review_lines(&self, subscription: &str) -> Result<()> {
        let mut after = String::new();
        loop {
            // Jumps from key to key, however long each line is.
            let query = sqlx::query_as(
                "WITH RECURSIVE line (key, first) AS (
                    SELECT $2::text COLLATE \"C\", NULL::uuid
                    UNION ALL
                    SELECT next.* FROM line, LATERAL (
                        SELECT ordering_key, message_id FROM ackgate.open_deliveries
                        WHERE subscription = $1 AND ordering_key > key ORDER BY ordering_key, place LIMIT 1) AS next
                )
                SELECT key, first FROM line OFFSET 1 LIMIT $3",
            );
            let query = query.bind(subscription).bind(after).bind(PAGE);
            let mut page: Vec<(String, Uuid)> =
                self.run(async |db| query.fetch_all(db).await).await?;
            self.apply(&Vec::from_iter(page.iter().map(|(_, id)| (*id, Change::Reindex)))).await?;
            let Some((last_key, _)) = page.pop() else { return Ok(()) };
            after = last_key;
        }
    }
}
