//! When each push endpoint may next be called, which all instances must agree on.

use std::time::Duration;

use super::{Result, Store};

/// Each counts from now, and is zero if its time has come.
#[derive(Default)]
pub struct Waits {
    pub for_next_turn: Duration,
    pub for_retry_after: Duration,
}

fn wait(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

impl Store {
    pub async fn push_waits(&self, subscription: &str) -> Result<Waits> {
        let query = sqlx::query_as(
            "SELECT extract(epoch FROM greatest(next_turn_at, now()) - now())::float8,
                extract(epoch FROM greatest(not_before, now()) - now())::float8
            FROM ackgate.push_turns WHERE subscription = $1",
        );
        let found = self.run(async |db| query.bind(subscription).fetch_optional(db).await).await?;
        let (turn, retry_after) = found.unwrap_or_default();
        Ok(Waits { for_next_turn: wait(turn), for_retry_after: wait(retry_after) })
    }

    /// Takes the next turns, which last for `span`, and says how long it is until the first. Takes
    /// none if that would be longer than `patience`.
    pub async fn take_push_turns(
        &self,
        subscription: &str,
        span: Duration,
        patience: Duration,
    ) -> Result<Option<Duration>> {
        let query = sqlx::query_scalar(
            "INSERT INTO ackgate.push_turns AS old (subscription, next_turn_at)
            VALUES ($1, clock_timestamp() + make_interval(secs => $2))
            ON CONFLICT (subscription) DO UPDATE
            SET next_turn_at = greatest(old.next_turn_at, clock_timestamp()) + make_interval(secs => $2)
            WHERE old.next_turn_at < clock_timestamp() + make_interval(secs => $3)
            RETURNING extract(epoch FROM next_turn_at - clock_timestamp())::float8 - $2",
        );
        let query = query.bind(subscription).bind(span.as_secs_f64()).bind(patience.as_secs_f64());
        Ok(self.run(async |db| query.fetch_optional(db).await).await?.map(wait))
    }

    pub async fn hold_pushes(&self, subscription: &str, time: Duration) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO ackgate.push_turns AS old (subscription, not_before)
            VALUES ($1, now() + make_interval(secs => $2))
            ON CONFLICT (subscription) DO UPDATE SET not_before = greatest(old.not_before, excluded.not_before)",
        );
        self.run(async |db| {
            query.bind(subscription).bind(time.as_secs_f64()).execute(db).await.map(drop)
        })
        .await
    }
}
