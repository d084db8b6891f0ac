//! `ackgate.enqueue`: the event is part of the application's own transaction.

use serde_json::{Value, json};
use sqlx::{Connection, Executor, PgConnection};
use uuid::Uuid;

use crate::{
    AWKWARD_PAYLOADS, ORDERS,
    accept::bad_input::{bad_fields, nested},
    support::World,
};

/// Calls it with an envelope's fields as its arguments.
pub async fn enqueue(db: &mut PgConnection, event: &Value) -> sqlx::Result<String> {
    let query = sqlx::query_scalar(
        "SELECT ackgate.enqueue(routing_key, $1::json -> 'payload', exchange => exchange, headers => headers,
            correlation_id => correlation_id, priority => priority, idempotency_key => idempotency_key,
            deliver_at => deliver_at, delay_seconds => delay_seconds, ordering_key => ordering_key,
            properties => properties, expires_at => expires_at, ttl_seconds => ttl_seconds)::text
        FROM json_to_record($1::json) AS (routing_key text, exchange text, headers json, correlation_id text,
            priority integer, idempotency_key text, deliver_at timestamptz, delay_seconds float8, ordering_key text,
            properties json, expires_at timestamptz, ttl_seconds float8)",
    );
    query.bind(event.to_string()).fetch_one(db).await
}

#[tokio::test]
async fn a_commit_sends_however_late_and_a_rollback_sends_nothing() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("exchange = 'shop'\n{ORDERS}")).await;
    let mut db = world.db().await;
    let event = json!({"routing_key": "order.created", "payload": 1, "headers": {"a": 1.5, "b": "é"}, "correlation_id": "c", "priority": 9});
    let mut abandoned = db.begin().await.unwrap();
    enqueue(&mut abandoned, &event).await.unwrap();
    abandoned.rollback().await.unwrap();
    let mut slow = db.begin().await.unwrap();
    let early = enqueue(&mut slow, &event).await.unwrap();
    let later = gateway.send("order.created").await;
    gateway.until_status(&later, "published").await;

    slow.commit().await.unwrap();

    let message = gateway.until_status(&early, "published").await;
    for field in ["routing_key", "headers", "correlation_id", "priority"] {
        assert_eq!(message[field], event[field]);
    }
    assert_eq!(early.parse::<Uuid>().unwrap().get_version_num(), 7);
    assert_eq!(world.drain_ids("orders").await, [early, later]);
}

#[tokio::test]
async fn payloads_keep_their_bytes_and_keys_their_own_scope() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let mut db = world.db().await;
    for (payload, key) in AWKWARD_PAYLOADS.into_iter().zip('a'..) {
        let mut send = async |payload| {
            let query = sqlx::query_scalar::<_, Uuid>(
                "SELECT ackgate.enqueue('order.x', $1::json, idempotency_key => $2)",
            );
            query.bind(payload).bind(key.to_string()).fetch_one(&mut db).await
        };
        let over_http = gateway
            .post_raw(&format!("/topics/order.x?idempotency_key={key}"), &[], "0")
            .await
            .id();

        let id = send(payload).await.unwrap();

        assert_ne!(id.to_string(), over_http);
        assert_eq!(send(payload).await.unwrap(), id);
        assert!(send("0").await.unwrap_err().to_string().contains("already used"));
        assert_eq!(gateway.get(&format!("/messages/{id}/payload")).await.text, payload);
    }
}

#[tokio::test]
async fn it_refuses_what_http_refuses() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("max_payload = '1KiB'\n{ORDERS}")).await;
    let mut db = world.db().await;
    let good = json!({"routing_key": "order.created", "payload": [nested(99), "\\\"[[{"], "delay_seconds": 3600});
    let only_in_sql = [
        ("routing_key", json!(null)),
        ("payload", json!("x".repeat(1023))),
        ("deliver_at", json!("infinity")),
        ("delay_seconds", json!("NaN")),
    ];

    for (field, value) in bad_fields().into_iter().chain(only_in_sql) {
        let mut event = json!({"routing_key": "order.created", "payload": 1});
        event[field] = value;
        let error = enqueue(&mut db, &event).await.expect_err(&event.to_string());
        assert!(error.as_database_error().unwrap().message().starts_with(field), "{error}");
    }

    assert_eq!(world.count("ackgate.events").await, 0);
    gateway.until_status(&enqueue(&mut db, &good).await.unwrap(), "scheduled").await;
}

#[tokio::test]
async fn grants_and_old_calls_outlast_the_upgrade() {
    let world = World::new().await;
    world.migrate_to(3).await;
    let role = &world.name;
    world.sql(&format!(
        "CREATE ROLE {role}; GRANT USAGE ON SCHEMA ackgate TO {role}; GRANT EXECUTE ON FUNCTION ackgate.enqueue TO {role};
        CREATE FUNCTION public.bound() RETURNS uuid RETURN ackgate.enqueue('order.a', '1')"
    )).await;

    let _gateway = world.gateway(ORDERS).await;

    world.sql(&format!(
        "SET ROLE {role}; SELECT bound(), ackgate.enqueue('order.a', '1', NULL, NULL, 'c', 4, 'k', NULL, NULL),
            ackgate.enqueue(payload => '1', routing_key => 'order.a'), ackgate.enqueue('order.a', '1', ordering_key => 'a')"
    )).await;
    world.until_count("ackgate.messages WHERE status = 'published'", 4).await;
}

#[tokio::test]
async fn the_documented_grant_allows_the_call_and_nothing_else() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let mut db = world.db().await;
    let role = &world.name;
    let event = json!({"routing_key": "order.created", "payload": 1});
    world.sql(&format!("CREATE ROLE {role}; GRANT USAGE ON SCHEMA ackgate TO {role}")).await;
    db.execute(sqlx::AssertSqlSafe(format!("SET ROLE {role}"))).await.unwrap();
    assert!(enqueue(&mut db, &event).await.unwrap_err().to_string().contains("permission denied"));

    world.sql(&format!("GRANT EXECUTE ON FUNCTION ackgate.enqueue TO {role}")).await;

    gateway.until_status(&enqueue(&mut db, &event).await.unwrap(), "published").await;
    let tables = format!(
        "pg_class WHERE relnamespace = 'ackgate'::regnamespace AND CASE WHEN relkind IN ('r', 'v', 'S')
            THEN has_table_privilege('{role}', oid, 'SELECT, INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER') END"
    );
    let functions = format!(
        "pg_proc WHERE pronamespace = 'ackgate'::regnamespace AND has_function_privilege('{role}', oid, 'EXECUTE')"
    );
    assert_eq!((world.count(&tables).await, world.count(&functions).await), (0, 1));
}
