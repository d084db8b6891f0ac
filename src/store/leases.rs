//! Finding the leases that have run out.

use std::time::Duration;

use uuid::Uuid;

use super::{Result, Store, bookmark::Bookmark};

#[derive(sqlx::FromRow)]
pub struct EndedLease {
    pub message_id: Uuid,
    pub subscription: String,
    /// How long ago it was granted or last extended.
    pub began_seconds_ago: f64,
    pub ended_seconds_ago: f64,
    /// Postgres has been restarted or replaced since the lease began.
    pub spans_a_restart: bool,
}

impl EndedLease {
    pub fn began_before(&self, ago: Duration) -> bool {
        self.began_seconds_ago > ago.as_secs_f64()
    }

    pub fn ended_before(&self, ago: Duration) -> bool {
        self.ended_seconds_ago > ago.as_secs_f64()
    }
}

impl Store {
    /// The leases in these subscriptions that ran out first.
    pub async fn ended_leases(
        &self,
        subscriptions: &[&str],
        except: &[Uuid],
        limit: usize,
        bookmark: &mut Bookmark,
    ) -> Result<Vec<EndedLease>> {
        let query = sqlx::query_as(
            "SELECT message_id, subscription,
                extract(epoch FROM now() - changed_at)::float8 AS began_seconds_ago,
                extract(epoch FROM now() - lease_expires_at)::float8 AS ended_seconds_ago,
                changed_at < pg_postmaster_start_time() AS spans_a_restart
            FROM ackgate.deliveries
            WHERE lease_expires_at BETWEEN coalesce(now() - make_interval(secs => $4), '-infinity') AND now()
                AND array_position($1::text[], subscription) IS NOT NULL AND message_id <> ALL ($2)
            ORDER BY lease_expires_at LIMIT $3",
        );
        let query = query.bind(subscriptions).bind(except).bind(limit as i64);
        let scan = async |look_back| {
            let leases: Vec<EndedLease> =
                self.run(async |db| query.bind(look_back).fetch_all(db).await).await?;
            // The first, since the caller may fail to end them.
            let age = leases.first().map(|lease| lease.ended_seconds_ago);
            Ok((leases, age))
        };
        bookmark.scan(scan).await
    }
}
