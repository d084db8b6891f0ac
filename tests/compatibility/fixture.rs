//! A database and queues that the first release wrote open whole, and their messages go on.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::launch_first_release;
use crate::support::{Gateway, World};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/compatibility/release-1/state.json");
const SETTINGS: &str = "other_exchanges = ['missing']\nretention = '10years'
    [subscriptions.orders]\ntopics = ['order.*']\nmode = 'pull'\nretry = ['1h']\nlease = '12h'
    [subscriptions.plain]\ntopics = ['user.*']\n";
const TABLES: [&str; 8] = [
    "events",
    "tracker",
    "outbox",
    "deliveries",
    "batches",
    "subscriptions",
    "event_rules",
    "totals",
];
const WAIT_QUEUE: &str = "ackgate.wait.3600000ms.orders";
const BATCH: &str = r#"{"routing_key": "user.batched", "payload": 1}"#;

#[derive(Serialize, Deserialize)]
struct Recording {
    /// The first release's answer for each message, by the correlation id that names its case.
    answers: BTreeMap<String, Value>,
    tables: BTreeMap<String, Value>,
    /// The broker's queues, exchanges and bindings, as its management API exports them.
    definitions: Value,
    queues: BTreeMap<String, Vec<Value>>,
}

async fn send(gateway: &Gateway, case: &str, routing_key: &str, more: Value) -> String {
    let mut event = json!({
        "routing_key": routing_key, "payload": {"case": case, "é": [1.5]}, "correlation_id": case,
        "idempotency_key": case, "headers": {"shop": 7},
    });
    event.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
    gateway.post("/events", event).await.id()
}

/// Has the first release put a message into every status, and every delivery status.
async fn record() -> Recording {
    let world = World::new().await;
    let mut gateway = launch_first_release(&world, SETTINGS).connected().await;
    for case in ["consumed", "dead", "discarded", "retrying", "processing"] {
        let id = send(&gateway, case, "order.x", json!({})).await;
        gateway.pull(1).await;
        let nack =
            json!({"message_id": id, "attempt": 1, "error": case, "retry": case == "retrying"});
        match case {
            "consumed" => drop(gateway.consume("ack", json!({"message_ids": [id]})).await.ok()),
            "processing" => {}
            _ => drop(gateway.consume("nack", nack).await.ok()),
        }
    }
    gateway.post("/discards", json!({"correlation_id": "discarded"})).await.ok();
    let far_off = json!({"deliver_at": "2999-01-01T00:00:00Z"});
    send(&gateway, "scheduled", "order.x", far_off.clone()).await;
    let cancelled = send(&gateway, "cancelled", "order.x", far_off).await;
    gateway.post(&format!("/messages/{cancelled}/cancel"), json!({})).await.ok();
    gateway.post_raw("/events/batch", &[("idempotency-key", "batch")], BATCH).await.ids();
    for (case, routing_key, more, status) in [
        ("queued", "order.x", json!({"priority": 9}), "published"),
        ("untracked", "user.x", json!({}), "published"),
        ("failed", "order.x", json!({"exchange": "missing"}), "failed"),
        ("unroutable", "late.x", json!({}), "unroutable"),
    ] {
        gateway.until_status(&send(&gateway, case, routing_key, more).await, status).await;
    }
    world.until_count("ackgate.outbox WHERE subscription <> ''", 0).await;
    assert!(gateway.terminate().await.success());
    world.sql("SELECT ackgate.enqueue('order.x', '1', correlation_id => 'pending')").await;

    let offline = launch_first_release(&world, SETTINGS).env("AMQP_URL", "amqp://127.0.0.1:1");
    let listed = offline.listening().await.get("/messages").await.ok()["messages"].take();
    let case = |message: &Value| {
        (message["correlation_id"].as_str().unwrap_or("batch").to_owned(), message.clone())
    };
    let mut recording = Recording {
        answers: listed.as_array().unwrap().iter().map(case).collect(),
        tables: BTreeMap::new(),
        definitions: json!({}),
        queues: BTreeMap::new(),
    };
    let exported = world.manage(Method::GET, "definitions/VHOST", json!({})).await;
    for part in ["queues", "exchanges", "bindings"] {
        recording.definitions[part] = exported[part].clone();
    }
    for table in TABLES {
        let query = sqlx::query_scalar(sqlx::AssertSqlSafe(format!(
            "SELECT json_agg(t) FROM ackgate.{table} AS t"
        )));
        recording
            .tables
            .insert(table.to_owned(), query.fetch_one(&mut world.db().await).await.unwrap());
    }
    for queue in ["orders", "plain", WAIT_QUEUE] {
        let all = json!({"count": 100, "ackmode": "ack_requeue_false", "encoding": "auto"});
        let messages = world.manage(Method::POST, &format!("queues/VHOST/{queue}/get"), all).await;
        recording.queues.insert(queue.to_owned(), messages.as_array().unwrap().clone());
    }
    recording
}

async fn restore(world: &World, recording: &Recording) {
    let mut migrator = sqlx::migrate!();
    migrator.dangerous_set_table_name("ackgate.migrations");
    migrator.create_schema("ackgate");
    migrator.run_to(3, &mut world.db().await).await.unwrap();
    world.sql("DELETE FROM ackgate.totals").await;
    for (table, rows) in &recording.tables {
        let columns = rows[0].as_object().unwrap().keys().filter(|name| *name != "rare_status");
        let columns = Vec::from_iter(columns.cloned()).join(", ");
        let rows = format!("json_populate_recordset(NULL::ackgate.{table}, $rows${rows}$rows$)");
        world
            .sql(&format!("INSERT INTO ackgate.{table} ({columns}) SELECT {columns} FROM {rows}"))
            .await;
    }
    world.manage(Method::POST, "definitions/VHOST", recording.definitions.clone()).await;
    for (queue, messages) in &recording.queues {
        // The retry's hour is taken to be over.
        let queue = if queue == WAIT_QUEUE { "orders" } else { queue };
        for message in messages {
            let path = format!("exchanges/VHOST/ackgate.work.{queue}/publish");
            world.manage(Method::POST, &path, message.clone()).await;
        }
    }
}

#[tokio::test]
async fn what_the_first_release_stored_opens_whole_and_goes_on() {
    if std::env::var_os("ACKGATE_RECORD_FIXTURE").is_some() {
        std::fs::write(PATH, serde_json::to_string_pretty(&record().await).unwrap() + "\n")
            .unwrap();
    }
    let recording: Recording = serde_json::from_slice(&std::fs::read(PATH).unwrap()).unwrap();
    let id = |case: &str| recording.answers[case]["message_id"].as_str().unwrap();
    let statuses =
        BTreeSet::from_iter(recording.answers.values().map(|each| each["status"].as_str()));
    assert_eq!(statuses.len(), 9);
    let world = World::new().await;
    restore(&world, &recording).await;
    // Its lease must not run out, and its day of being unroutable must not end, as the file ages.
    world
        .sql(
            "UPDATE ackgate.deliveries SET lease_expires_at = now() + '1h' WHERE status = 'processing';
            UPDATE ackgate.outbox SET unroutable_since = now() WHERE unroutable_since IS NOT NULL",
        )
        .await;

    let without_broker =
        world.launch(SETTINGS).env("AMQP_URL", "amqp://127.0.0.1:1").listening().await;

    for (case, then) in &recording.answers {
        let now = without_broker.message(id(case)).await;
        for (field, value) in then.as_object().unwrap() {
            assert_eq!(now[field], *value, "{case}: {field}");
        }
    }
    drop(without_broker);
    let gateway = world.gateway(&SETTINGS.replace("'user.*'", "'user.*', 'late.*'")).await;
    assert_eq!(send(&gateway, "consumed", "order.x", json!({})).await, id("consumed"));
    assert_eq!(
        gateway.post_raw("/events/batch", &[("idempotency-key", "batch")], BATCH).await.ids(),
        [id("batch")]
    );
    world.manage(Method::PUT, "exchanges/VHOST/missing", json!({"type": "fanout"})).await;
    world.bind("missing", "", "orders").await;
    let replay = json!({"message_ids": [id("dead"), id("failed")]});
    assert_eq!(gateway.post("/replays", replay).await.ok()["matched"], 2);
    let pulled = gateway.pull(5).await;
    let attempts = pulled
        .iter()
        .map(|each| (each["correlation_id"].as_str().unwrap(), each["attempt"].as_i64().unwrap()));
    let expected = [("dead", 2), ("failed", 1), ("pending", 1), ("queued", 1), ("retrying", 2)];
    assert_eq!(BTreeMap::from_iter(attempts), expected.into());
    let open = Vec::from_iter(expected.iter().map(|(case, _)| id(case)).chain([id("processing")]));
    gateway.consume("ack", json!({"message_ids": open})).await.ok();
    world.until_count("ackgate.tracker WHERE status = 'consumed'", 7).await;
    gateway.until_status(id("unroutable"), "published").await;
    assert_eq!(world.drain_ids("plain").await, [id("batch"), id("untracked"), id("unroutable")]);
    assert!(!gateway.log().contains("ERROR"), "{}", gateway.log());
}

#[test]
fn the_released_migrations_are_unchanged() {
    let released = sqlx::migrate!()
        .iter()
        .take(3)
        .map(|each| hex::encode(&each.checksum[..8]))
        .collect::<Vec<_>>();
    assert_eq!(released, ["14b9c7577adfd90e", "41260ac6f7d453af", "c9ec823f034198b8",]);
}
