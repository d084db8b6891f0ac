//! The index of open deliveries, as healing uses it.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Result, Store};
use crate::model::healing::ByPriority;

impl Store {
    /// The messages that were expected between `from` and `before` for their priority, each with its `before`.
    pub async fn overdue(
        &self,
        subscription: &str,
        from: &ByPriority,
        before: &ByPriority,
        except: &[Uuid],
        limit: usize,
    ) -> Result<Vec<(Uuid, DateTime<Utc>)>> {
        let query = sqlx::query_as(
            "SELECT message_id, before
            FROM unnest($5::timestamptz[], $2::timestamptz[]) WITH ORDINALITY AS given (after, before, position), LATERAL (
                SELECT message_id FROM ackgate.open_deliveries
                WHERE subscription = $1 AND priority = position - 1 AND expected_by < before
                    AND expected_by >= coalesce(after, '-infinity') AND expected_by < 'infinity' AND message_id <> ALL ($3)
                ORDER BY expected_by LIMIT $4
            ) AS overdue LIMIT $4",
        );
        let query =
            query.bind(subscription).bind(before).bind(except).bind(limit as i64).bind(from);
        self.run(async |db| query.fetch_all(db).await).await
    }

    /// Deletes the entries of those messages that the first release's retention has deleted.
    pub async fn delete_orphaned_entries(&self, ids: &[Uuid]) -> Result<()> {
        let query = sqlx::query(
            "DELETE FROM ackgate.open_deliveries WHERE message_id = ANY ($1)
                AND NOT EXISTS (SELECT FROM ackgate.tracker WHERE id = message_id OFFSET 0)",
        );
        self.run(async |db| query.bind(ids).execute(db).await.map(drop)).await
    }
}
