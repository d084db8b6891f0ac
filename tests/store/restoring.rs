//! What must hold after the database has been restored or moved.

use serde_json::json;

use crate::{
    ORDERED,
    support::{Gateway, World, until},
};

/// Sends and consumes so many events of one key, and gives the `sequence` of the last.
async fn consume(gateway: &Gateway, count: usize) -> i64 {
    let mut sequence = None;
    for id in gateway.send_keyed(&vec!["k"; count]).await {
        sequence = gateway.consume_next(&id).await["sequence"].as_i64();
    }
    sequence.unwrap()
}

#[tokio::test]
async fn sequence_only_grows_through_a_restore_and_the_vhost_is_still_ours() {
    let world = World::new().await;
    let mut gateway = world.gateway(ORDERED).await;
    consume(&gateway, 1).await;
    gateway.terminate().await;
    let backup = world.with_another_database(&format!("TEMPLATE {}", world.name)).await;
    let after_the_backup = consume(&world.gateway(ORDERED).await, 20).await;

    let after_the_restore = consume(&backup.gateway(ORDERED).await, 1).await;

    assert!(after_the_restore > after_the_backup);
    assert!(after_the_restore < 1 << 53, "JavaScript would round it");
}

#[tokio::test]
async fn a_move_that_leaves_the_sequences_behind_keeps_order_and_the_audit_log() {
    let world = World::new().await;
    let mut gateway = world.gateway(ORDERED).await;
    let before = consume(&gateway, 5).await;
    gateway.post("/replays", json!({"status": "dead"})).await.ok();
    let mut ids = gateway.send_keyed(&["k"; 3]).await;
    world.until_outbox_is_empty().await;
    gateway.terminate().await;

    world.sql("SELECT setval(oid, 1, false) FROM pg_class WHERE relnamespace = 'ackgate'::regnamespace AND relkind = 'S'").await;

    let gateway = world.gateway(ORDERED).await;
    ids.extend(gateway.send_keyed(&["k"]).await);
    world.until_outbox_is_empty().await;
    let mut sequences = vec![before];
    for id in ids {
        sequences.push(gateway.consume_next(&id).await["sequence"].as_i64().unwrap());
    }
    assert!(sequences.is_sorted_by(|one, next| one < next), "{sequences:?}");
    gateway.post("/replays", json!({"status": "dead"})).await.ok();
}

#[tokio::test]
async fn sequence_grows_even_if_the_clock_has_been_set_back() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    let in_an_hour = (chrono::Utc::now() + chrono::TimeDelta::hours(1)).timestamp_micros();

    world.sql(&format!("SELECT setval('ackgate.sequences', {in_an_hour})")).await;

    assert!(consume(&gateway, 2).await >= in_an_hour + 2);
}

#[tokio::test]
async fn an_event_that_the_backup_lacks_keeps_its_key_and_sequence_for_the_fence() {
    let world = World::new().await;
    let settings = format!("{ORDERED}retry = ['10ms']");
    world.gateway(&settings).await.terminate().await;
    let backup = world.with_another_database(&format!("TEMPLATE {}", world.name)).await;
    let mut gateway = world.gateway(&settings.replace("mode = 'pull'", "receipts = true")).await;
    gateway.send_keyed(&["k"]).await;
    until("it is in the queue", async || world.depth("orders").await == Some(1)).await;
    gateway.terminate().await;

    let restored = backup.gateway(&settings).await;

    let first = restored.pull(1).await.remove(0);
    restored.consume("nack", json!({"message_id": first["message_id"], "attempt": 1})).await.ok();
    let retry = restored.pull(1).await.remove(0);
    assert!(first["ordering_key"] == "k" && first["sequence"].is_i64(), "{first}");
    assert_eq!((&retry["ordering_key"], &retry["sequence"]), (&json!("k"), &first["sequence"]));
}
