//! The schema, embedded in the binary.

use anyhow::Context;
use sqlx::{
    Connection, PgConnection,
    migrate::{MigrateError, Migrator},
};

use super::Store;

/// A migration waits only briefly for a table, since all other work on that table queues behind it.
/// It gives way before Postgres would look for a deadlock, and tries this many times.
const TRIES: usize = 30;
const LOCK_NOT_AVAILABLE: &str = "55P03";

fn migrator() -> Migrator {
    let mut migrator = sqlx::migrate!();
    migrator.dangerous_set_table_name("ackgate.migrations");
    // During a rolling deploy an older instance may start after a newer one has migrated.
    migrator.set_ignore_missing(true);
    // Its lock belongs to the session, which behind a pooler is not ours.
    migrator.set_locking(false);
    migrator
}

async fn migrate_together(db: &mut PgConnection) -> Result<(), MigrateError> {
    let mut transaction = db.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    let take_turn = "SELECT pg_advisory_xact_lock(hashtext('ackgate.migrations')); SET LOCAL lock_timeout = '250ms'";
    sqlx::raw_sql(take_turn).execute(&mut *transaction).await?;
    let mut migrator = migrator();
    // `CREATE SCHEMA IF NOT EXISTS` needs rights on the database even if the schema is there.
    let has_schema =
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'ackgate')");
    if !has_schema.fetch_one(&mut *transaction).await? {
        migrator.create_schema("ackgate");
    }
    migrator.run(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}

fn found_a_table_busy(error: &MigrateError) -> bool {
    let MigrateError::ExecuteMigration(sqlx::Error::Database(error), _) = error else {
        return false;
    };
    error.code().is_some_and(|code| code == LOCK_NOT_AVAILABLE)
}

impl Store {
    /// Applies all that are pending, or none.
    pub async fn migrate(&self) -> anyhow::Result<()> {
        let mut db = self.connections.open().await?.db;
        let mut result = migrate_together(&mut db).await;
        for _ in 1..TRIES {
            let Some(error) = result.as_ref().err().filter(|error| found_a_table_busy(error))
            else {
                break;
            };
            tracing::warn!(%error, "another session holds a table that a migration needs; trying again");
            db.ping().await?;
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            result = migrate_together(&mut db).await;
        }
        result.context("cannot migrate the database")?;
        Ok(db.close().await?)
    }

    /// How many of this version's migrations the database lacks.
    pub async fn pending_migrations(&self) -> super::Result<usize> {
        let applied = self.run(async |db| {
            sqlx::query_scalar("SELECT version FROM ackgate.migrations").fetch_all(db).await
        });
        let applied: Vec<i64> = match applied.await {
            Err(no_such_table) if no_such_table.has_code(&["42P01"]) => Vec::new(),
            applied => applied?,
        };
        Ok(migrator().iter().filter(|migration| !applied.contains(&migration.version)).count())
    }
}
