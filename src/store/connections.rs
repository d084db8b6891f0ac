//! Connections that cannot hang or go stale.
//!
//! The pool is deadpool's. sqlx's own pings a returned connection with no deadline, so a silent
//! link takes its slots for good, and it reports "timed out" in place of why connecting failed.

use std::time::Duration;

use deadpool::managed::{Object, Pool, PoolError, QueueMode};
use sqlx::{Connection, PgConnection};
use tokio::time::timeout;

use super::{
    Error, Result, Store,
    connector::{Connector, Session},
    database_url::DatabaseUrl,
};

/// For one store call, from waiting for a connection to the last row.
pub const DEADLINE: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 12;
/// Firewalls drop idle connections without a word.
const MAX_IDLE: Duration = Duration::from_secs(30);

pub struct Connections(Pool<Connector>);

impl Connections {
    pub fn new(url: DatabaseUrl) -> anyhow::Result<Self> {
        let pool = Pool::builder(Connector::new(url));
        Ok(Self(pool.max_size(MAX_CONNECTIONS).queue_mode(QueueMode::Lifo).build()?))
    }

    /// A session with the server's own settings, outside the pool.
    pub async fn open(&self) -> Result<Session> {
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
    /// Runs statements that need not commit together.
    pub(super) async fn run<T>(
        &self,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        self.on_connection(false, work).await
    }

    pub(super) async fn run_atomically<T>(
        &self,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        self.on_connection(true, work).await
    }

    /// The connection is used again only if it is known to be idle. So neither an error nor a caller
    /// that goes away can leave a transaction open.
    async fn on_connection<T>(
        &self,
        is_atomic: bool,
        work: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        let is_server_well = |error: &Error| error.is_race() || error.may_be_one_rows_fault();
        let attempt = async {
            let pooled = self.connections.take().await?;
            let mut connection = scopeguard::guard(pooled, |busy| drop(Object::take(busy)));
            let result = async {
                if !is_atomic && !connection.is_behind_pooler {
                    return work(&mut connection.db).await;
                }
                let mut transaction = connection.begin().await?;
                let value = work(&mut transaction).await?;
                transaction.commit().await.map(|()| value)
            };
            let result = result.await.map_err(Error::from);
            // The ping sends the rollback of a transaction that was dropped.
            if match &result {
                Ok(_) => true,
                Err(error) => is_server_well(error) && connection.db.ping().await.is_ok(),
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
