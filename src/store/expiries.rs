//! The list of messages that have yet to expire.

use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{Result, Store, bookmark::Bookmark, column};

impl Store {
    /// Those whose time came first.
    pub async fn due_expiries(
        &self,
        except: &[Uuid],
        limit: usize,
        bookmark: &mut Bookmark,
    ) -> Result<Vec<(Uuid, DateTime<Utc>)>> {
        let query = sqlx::query_as(
            "SELECT message_id, expires_at, extract(epoch FROM now() - expires_at)::float8 FROM ackgate.expiries
            WHERE expires_at BETWEEN coalesce(now() - make_interval(secs => $3), '-infinity') AND now()
                AND message_id <> ALL ($1)
            ORDER BY expires_at LIMIT $2",
        );
        let query = query.bind(except).bind(limit as i64);
        let scan = async |look_back| {
            let due: Vec<(_, _, f64)> =
                self.run(async |db| query.bind(look_back).fetch_all(db).await).await?;
            Ok((column(&due, |(id, at, _)| (*id, *at)), due.first().map(|(.., age)| *age)))
        };
        bookmark.scan(scan).await
    }

    pub async fn forget_expiries(&self, done: &[(Uuid, DateTime<Utc>)]) -> Result<()> {
        let query = sqlx::query(
            "DELETE FROM ackgate.expiries WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM unnest($1::uuid[], $2::timestamptz[]) AS given (id, at), LATERAL (
                    SELECT ctid FROM ackgate.expiries WHERE expires_at = at AND message_id = id
                    OFFSET 0 FOR UPDATE SKIP LOCKED) AS found))",
        );
        let query = query.bind(column(done, |(id, _)| *id)).bind(column(done, |(_, at)| *at));
        self.run(async |db| query.execute(db).await.map(drop)).await
    }
}
