//! Migrating a database that is in use.

use sqlx::{AssertSqlSafe, Connection};

use super::store_without_schema;
use crate::store::migrations::migrator;

const LAST_OF_THE_FIRST_RELEASE: i64 = 3;
const TABLES_AND_VIEWS: &str = "SELECT relname::text FROM pg_class WHERE relnamespace = 'ackgate'::regnamespace AND relkind IN ('r', 'v')";
const LOCKED_AGAINST_WRITERS: &str = "
    SELECT DISTINCT relname::text FROM pg_locks JOIN pg_class ON relation = oid
    WHERE pid = pg_backend_pid() AND relname = ANY ($1)
        AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')";

#[tokio::test]
async fn each_migration_locks_at_most_one_table_that_was_there_before() {
    let mut db = store_without_schema().await.connections.open().await.unwrap().db;
    let mut migrator = migrator();
    migrator.create_schema("ackgate").run_to(LAST_OF_THE_FIRST_RELEASE, &mut db).await.unwrap();
    let mut all_locked = Vec::new();

    for migration in migrator.iter().filter(|each| each.version > LAST_OF_THE_FIRST_RELEASE) {
        let before: Vec<String> =
            sqlx::query_scalar(TABLES_AND_VIEWS).fetch_all(&mut db).await.unwrap();
        let mut transaction = db.begin().await.unwrap();
        migrator.run_to(migration.version, &mut *transaction).await.unwrap();
        let locked = sqlx::query_scalar(LOCKED_AGAINST_WRITERS).bind(before);
        let locked: Vec<String> = locked.fetch_all(&mut *transaction).await.unwrap();
        transaction.commit().await.unwrap();

        assert!(locked.len() <= 1, "{} locks {locked:?}", migration.description);
        all_locked.extend(locked);
    }

    assert!(all_locked.contains(&"events".to_owned()), "{all_locked:?}");
}

#[tokio::test]
async fn what_a_superuser_migrates_belongs_to_the_role_that_owns_the_rest() {
    let (store, owner) =
        (store_without_schema().await, format!("owner_{:x}", rand::random::<u64>()));
    let mut db = store.connections.open().await.unwrap().db;
    let become_owner = format!(
        "CREATE ROLE {owner}; CREATE SCHEMA ackgate AUTHORIZATION {owner}; SET ROLE {owner}"
    );
    sqlx::raw_sql(AssertSqlSafe(become_owner)).execute(&mut db).await.unwrap();
    migrator().run_to(LAST_OF_THE_FIRST_RELEASE, &mut db).await.unwrap();

    store.migrate().await.unwrap();

    let owners = sqlx::query_scalar::<_, String>(
        "SELECT relowner::regrole::text FROM pg_class WHERE relnamespace = 'ackgate'::regnamespace
        UNION SELECT proowner::regrole::text FROM pg_proc WHERE pronamespace = 'ackgate'::regnamespace",
    );
    assert_eq!(owners.fetch_all(&mut db).await.unwrap(), [owner]);
}

#[tokio::test]
async fn a_vacuum_that_does_not_give_way_holds_up_no_migration_of_another_table() {
    let store = store_without_schema().await;
    let mut db = store.connections.open().await.unwrap().db;
    let last_but_one = migrator().iter().rev().nth(1).unwrap().version;
    migrator().create_schema("ackgate").run_to(last_but_one, &mut db).await.unwrap();
    let as_a_vacuum_does = "BEGIN; LOCK ackgate.batches IN SHARE UPDATE EXCLUSIVE MODE";
    sqlx::raw_sql(as_a_vacuum_does).execute(&mut db).await.unwrap();

    store.migrate().await.unwrap();

    assert_eq!(store.pending_migrations().await.unwrap(), 0);
}
