//! What a newer version stores is passed over where it must be, and is never spoilt.

use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{World, until},
};

#[tokio::test]
async fn a_mode_from_a_newer_version_is_listed_and_left_alone() {
    let world = World::new().await;
    let settings = format!("{PULLED}{}", ORDERS.replace("orders", "streamed"));
    drop(world.gateway(&settings).await);
    world
        .sql(
            r#"UPDATE ackgate.subscriptions SET settings = settings || '{"mode": {"stream": {}}}' WHERE name = 'streamed';
            UPDATE ackgate.subscriptions SET settings = settings || '{"colour": "red"}' WHERE name = 'orders'"#,
        )
        .await;

    let gateway =
        world.gateway(&settings.replace("mode = 'pull'", "mode = 'pull'\nlease = '1m'")).await;

    let id = gateway.send("order.created").await;
    gateway.pull(1).await;
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    let message = gateway.until_status(&id, "published").await;
    assert_eq!(message["deliveries"][1]["subscription"], "streamed");
    assert_eq!(gateway.get("/stats").await.ok()["subscriptions"][1]["state"], "unknown");
    let kept = "ackgate.subscriptions WHERE settings -> 'mode' ? 'stream' OR settings ->> 'colour' = 'red'";
    assert_eq!(world.count(kept).await, 2);

    let receipt = json!({"message_id": id, "outcome": "consumed"}).to_string();
    world.publish("ackgate.receipts", "streamed", None, receipt.as_bytes()).await;
    gateway.until_logged("set a message aside").await;
    drop(gateway);
    until("the receipt is back", async || world.depth("ackgate.receipts").await == Some(1)).await;
}

#[tokio::test]
async fn a_status_from_a_newer_version_is_shown_as_it_is_and_holds_up_nothing() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}{}", PULLED.replace("orders", "other"))).await;
    let keyed = async || gateway.post_raw("/topics/order.x?idempotency_key=k", &[], "1").await;
    let (frozen, half_frozen) = (keyed().await.id(), gateway.send("order.x").await);
    world.until_outbox_is_empty().await;

    world
        .sql(&format!(
            "ALTER TABLE ackgate.tracker DROP CONSTRAINT status_fits_published_at;
            ALTER TABLE ackgate.deliveries DROP CONSTRAINT deliveries_status_check;
            UPDATE ackgate.tracker SET status = 'frozen' WHERE id = '{frozen}';
            INSERT INTO ackgate.deliveries (message_id, subscription, status, attempts, rung, failures)
            VALUES ('{half_frozen}', 'other', 'frozen', 0, 0, '[]')"
        ))
        .await;

    assert_eq!(keyed().await.json["status"], "frozen");
    assert_eq!(gateway.get("/messages").await.ok()["messages"][1]["status"], "frozen");
    assert_eq!(gateway.pull(1).await[0]["message_id"], half_frozen);
    let acked = gateway.consume("ack", json!({"message_ids": [frozen, half_frozen]})).await.ok();
    assert_eq!(acked["unknown"], json!([frozen]));
    let message = gateway.message(&half_frozen).await;
    assert_eq!(
        [
            &message["status"],
            &message["deliveries"][0]["status"],
            &message["deliveries"][1]["status"]
        ],
        ["published", "consumed", "frozen"]
    );
    assert_eq!(gateway.message(&frozen).await["status"], "frozen");
}
