//! The schema, embedded in the binary.
//!
//! Running instances take their tables in every order, so a transaction that held one table and asked
//! for another would nearly always deadlock with them. Each migration therefore commits by itself, and
//! locks at most one table or view that they use.

use anyhow::Context;
use sqlx::{
    Connection, PgConnection,
    migrate::{MigrateError, Migrator},
};

use super::{LOCK_NOT_AVAILABLE, Store};

/// How often a migration tries to get the table that it changes.
const TRIES: usize = 30;

/// Whoever migrates, the new tables must belong to the role that owns the old ones.
///
/// Postgres stops an autovacuum for a lock that has waited a second. This kind of lock can wait so long,
/// because it holds up no reader or writer. The kind that changes a table holds up all of them, so it
/// waits only briefly.
const TAKE_TURN: &str = "
    SELECT pg_advisory_xact_lock(hashtext('ackgate.migrations'));
    SELECT set_config('role', tableowner, true) FROM pg_tables WHERE (schemaname, tablename) = ('ackgate', 'events');
    SET LOCAL lock_timeout = '2s';
    DO $$ DECLARE name text; BEGIN
        FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'ackgate' AND tableowner = current_user LOOP
            BEGIN
                EXECUTE format('LOCK ackgate.%I IN SHARE UPDATE EXCLUSIVE MODE', name);
            -- The migration may well have no need of this table.
            EXCEPTION WHEN lock_not_available THEN NULL;
            END;
        END LOOP;
    END $$;
    SET LOCAL lock_timeout = '250ms'";

pub(super) fn migrator() -> Migrator {
    let mut migrator = sqlx::migrate!();
    migrator.dangerous_set_table_name("ackgate.migrations");
    // During a rolling deploy an older instance may start after a newer one has migrated.
    migrator.set_ignore_missing(true);
    // Its lock belongs to the session, which behind a pooler is not ours.
    migrator.set_locking(false);
    migrator
}

async fn try_to_apply(version: i64, db: &mut PgConnection) -> Result<(), MigrateError> {
    let mut transaction = db.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    sqlx::raw_sql(TAKE_TURN).execute(&mut *transaction).await?;
    let mut migrator = migrator();
    // `CREATE SCHEMA IF NOT EXISTS` needs rights on the database even if the schema is there.
    let has_schema =
        sqlx::query_scalar("SELECT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'ackgate')");
    if !has_schema.fetch_one(&mut *transaction).await? {
        migrator.create_schema("ackgate");
    }
    migrator.run_to(version, &mut *transaction).await?;
    Ok(transaction.commit().await?)
}

fn found_a_table_busy(error: &MigrateError) -> bool {
    let MigrateError::ExecuteMigration(sqlx::Error::Database(error), _) = error else {
        return false;
    };
    error.code().is_some_and(|code| code == LOCK_NOT_AVAILABLE)
}

async fn apply(version: i64, db: &mut PgConnection) -> Result<(), MigrateError> {
    for _ in 1..TRIES {
        match try_to_apply(version, db).await {
            Err(error) if found_a_table_busy(&error) => {
                tracing::warn!(%error, "another session holds a table that a migration needs; trying again");
                // The ping sends the rollback.
                db.ping().await?;
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            }
            result => return result,
        }
    }
    try_to_apply(version, db).await
}

async fn pending(db: &mut PgConnection) -> sqlx::Result<Vec<i64>> {
    let has_table = sqlx::query_scalar("SELECT to_regclass('ackgate.migrations') IS NOT NULL");
    let mut applied = Vec::new();
    if has_table.fetch_one(&mut *db).await? {
        applied =
            sqlx::query_scalar("SELECT version FROM ackgate.migrations").fetch_all(db).await?;
    }
    Ok(migrator().iter().map(|each| each.version).filter(|each| !applied.contains(each)).collect())
}

impl Store {
    /// The last release works at every step, so an upgrade that breaks off can simply be run again.
    pub async fn migrate(&self) -> anyhow::Result<()> {
        let mut session = self.connections.open().await?;
        let all = async {
            let mut transaction = session.begin().await?;
            let pending = pending(&mut transaction).await?;
            transaction.commit().await?;
            for version in pending {
                apply(version, &mut session.db).await?;
            }
            // All that is left for this is to check that no applied migration has been edited.
            let mut transaction = session.begin().await?;
            migrator().run(&mut *transaction).await?;
            anyhow::Ok(transaction.commit().await?)
        };
        all.await.context("cannot migrate the database")?;
        Ok(session.db.close().await?)
    }

    /// How many of this version's migrations the database lacks.
    pub async fn pending_migrations(&self) -> super::Result<usize> {
        Ok(self.run(pending).await?.len())
    }
}
