//! Connections that cannot hang or go stale.
//!
//! The pool is deadpool's. sqlx's own pings a returned connection with no deadline, so a silent
//! link takes its slots for good, and it reports "timed out" in place of why connecting failed.

use std::time::Duration;

use deadpool::managed::{self, Metrics, Object, Pool, PoolError, QueueMode, RecycleResult};
use sqlx::{ConnectOptions, Connection, PgConnection, postgres::PgConnectOptions};
use tokio::time::timeout;

use super::{Error, Result, Store};

/// For one store call, from waiting for a connection to the last row.
pub const DEADLINE: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 12;
/// Firewalls drop idle connections without a word.
const MAX_IDLE: Duration = Duration::from_secs(30);

/// Every query here is meant to walk an index in a nested loop. The outbox swings between empty
/// and huge faster than statistics follow, so the planner is left no other choice. That also
/// makes statements take row locks in the order of their input, which is sorted by id.
///
/// One choice remains: to walk a whole table that looks empty, and scan the input for each row.
/// Joins rule it out with `LATERAL (… OFFSET 0)` or, in an update, `id = ANY (ARRAY[given.id])`.
///
/// The timeouts free the locks of an instance that froze or gave up. And a 202 must mean "on
/// disk", whatever the database's other users have settled for.
const SESSION: &str = "
    SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off;
    SET jit = off; SET max_parallel_workers_per_gather = 0;
    SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed';
    SET statement_timeout = '5s'; SET idle_in_transaction_session_timeout = '4s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Connections(Pool<Connector>);

struct Connector(PgConnectOptions);

impl Connector {
    async fn open(&self) -> Result<PgConnection> {
        Ok(timeout(DEADLINE, self.0.connect()).await.map_err(|_| Error::Timeout)??)
    }
}

impl managed::Manager for Connector {
    type Type = PgConnection;
    type Error = Error;

    async fn create(&self) -> Result<PgConnection> {
        let mut connection = self.open().await?;
        // No timeout ends a commit's wait for a synchronous standby. Each call that we gave up on
        // would leave a session behind, until Postgres had no connection left for anyone.
        let is_standby_stalled = sqlx::query_scalar(
            "SELECT EXISTS (SELECT FROM pg_stat_get_activity(NULL)
                WHERE wait_event = 'SyncRep' AND query_start < now() - interval '4s')",
        );
        if is_standby_stalled.fetch_one(&mut connection).await? {
            return Err(Error::StandbyStalled);
        }
        sqlx::raw_sql(SESSION).execute(&mut connection).await?;
        Ok(connection)
    }

    async fn recycle(&self, _: &mut PgConnection, _: &Metrics) -> RecycleResult<Error> {
        Ok(())
    }
}

impl Connections {
    pub fn new(options: PgConnectOptions) -> anyhow::Result<Self> {
        let pool = Pool::builder(Connector(options.disable_statement_logging()));
        Ok(Self(pool.max_size(MAX_CONNECTIONS).queue_mode(QueueMode::Lifo).build()?))
    }

    /// A connection with the server's own settings, outside the pool.
    pub async fn open(&self) -> Result<PgConnection> {
        self.0.manager().open().await
    }

    async fn take(&self) -> Result<Object<Connector>> {
        self.0.retain(|_, metrics| metrics.last_used() < MAX_IDLE);
        self.0.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            _ => Error::Timeout,
        })
    }
}

impl Store {
    /// Runs `work` on a connection, which is used again only if it is known to be idle. So neither
    /// an error nor a caller that goes away can leave a transaction open.
    pub(super) async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        let is_server_well = |error: &Error| error.is_race() || error.may_be_one_rows_fault();
        let attempt = async {
            let pooled = self.connections.take().await?;
            let mut connection = scopeguard::guard(pooled, |busy| drop(Object::take(busy)));
            let result = work(&mut connection).await.map_err(Error::from);
            // The ping sends the rollback of a transaction that was dropped.
            if match &result {
                Ok(_) => true,
                Err(error) => is_server_well(error) && connection.ping().await.is_ok(),
            } {
                drop(scopeguard::ScopeGuard::into_inner(connection));
            }
            result
        };
        let result = timeout(DEADLINE, attempt).await.unwrap_or(Err(Error::Timeout));
        if result.as_ref().is_err_and(|error| !is_server_well(error)) {
            // After a restart or a failover, the others are as dead or read-only as this one.
            self.connections.0.retain(|_, _| false);
        }
        result
    }
}
