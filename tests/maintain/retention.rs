//! Retention deletes what has run its course, and nothing else.

use std::collections::BTreeSet;

use serde_json::json;

use crate::{PULLED, maintain::replays::dead_letters, support::World};

#[tokio::test]
async fn only_finished_messages_go_and_their_keys_with_them() {
    let world = World::new().await;
    let settings = format!(
        "other_exchanges = ['missing']\n{PULLED}[subscriptions.plain]\ntopics = ['user.*']"
    );
    let gateway = world.gateway(&settings).await;
    let send = async |path: &str| gateway.post_raw(path, &[], "1").await.id();
    let [dead, discarded] = dead_letters(&gateway, &["a", "b"]).await.try_into().unwrap();
    gateway.post("/discards", json!({"message_ids": [discarded]})).await.ok();
    let events =
        r#"{"routing_key": "order.x", "payload": 1} {"routing_key": "order.x", "payload": 2}"#;
    let send_batch =
        async || gateway.post_raw("/events/batch", &[("idempotency-key", "k")], events).await.ids();
    let batch = send_batch().await;
    gateway.pull(2).await;
    gateway.consume("ack", json!({"message_ids": [batch[0]]})).await.ok();
    let cancelled = send("/topics/order.x?delay_seconds=3600").await;
    gateway.post(&format!("/messages/{cancelled}/cancel"), json!({})).await.ok();
    gateway.send_many(&["user.untracked"], 4500).await;
    let mut spared = BTreeSet::from([dead, batch[1].clone()]);
    for path in [
        "/topics/order.queued",
        "/topics/order.x?delay_seconds=3600",
        "/topics/unroutable",
        "/topics/a?exchange=missing",
    ] {
        spared.insert(send(path).await);
    }
    world.until_count("ackgate.outbox", 3).await;
    assert_eq!(world.count("ackgate.events").await, 4509);

    let _sweeper = world.gateway(&format!("retention = '1s'\n{settings}")).await;

    world.until_count("ackgate.events", spared.len()).await;
    for id in &spared {
        gateway.message(id).await;
    }
    assert_eq!(
        (world.count("ackgate.tracker").await, world.count("ackgate.deliveries").await),
        (3, 3)
    );
    assert_eq!(send_batch().await, batch);
    gateway.consume("ack", json!({"message_ids": [batch[1]]})).await.ok();
    world.until_count("ackgate.batches", 0).await;
    assert_ne!(send_batch().await, batch);
}

#[tokio::test]
async fn it_counts_from_the_last_change() {
    let world = World::new().await;
    let gateway = world.gateway("retention = '1s'\n[subscriptions.plain]\ntopics = ['#']").await;
    let changed_later = gateway.post_raw("/topics/a?delay_seconds=3600", &[], "1").await.id();
    world.sql("WITH ended AS (DELETE FROM ackgate.outbox RETURNING message_id)
        INSERT INTO ackgate.tracker (message_id, subscription, status, attempts, ended_at)
        SELECT message_id, name, status, 1, now() + later::interval
        FROM ended, (VALUES ('', 'published', '0'), ('plain', 'consumed', '1h')) AS rows (name, status, later)").await;

    let younger = gateway.send("a").await;

    world.until_count(&format!("ackgate.events WHERE id = '{younger}'"), 0).await;
    gateway.message(&changed_later).await;
}
