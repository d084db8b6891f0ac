//! Who may migrate a database.

use sqlx::AssertSqlSafe;

use super::store_without_schema;
use crate::store::migrations::migrator;

const LAST_OF_THE_FIRST_RELEASE: i64 = 3;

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
