//! An event's AMQP properties and headers reach its consumer on every attempt.

use serde_json::{Value, json};

use crate::{PULLED, accept::enqueue::enqueue, support::World};

#[tokio::test]
async fn properties_and_nested_headers_outlast_a_retry_a_replay_and_a_refill_by_every_way_in() {
    let world = World::new().await;
    let plain = "[subscriptions.plain]\ntopics = ['#']\n";
    let gateway = world.gateway(&format!("{plain}{PULLED}retry = ['10ms']")).await;
    let properties =
        json!({"type": "t", "reply_to": "r", "app_id": "é", "content_encoding": "utf-8"});
    let headers = json!({"eta": null, "timelimit": [null, 1.5], "stamps": {"a": [{"b": true}]}});
    let event = json!({"routing_key": "order.a", "payload": 1, "headers": headers, "properties": properties});
    let mut shown = properties.clone();
    shown["content_type"] = json!("application/json");
    let query = serde_urlencoded::to_string([("properties", properties.to_string())]).unwrap();
    let ids = [
        gateway.post("/events", event.clone()).await.id(),
        enqueue(&mut world.db().await, &event).await.unwrap(),
        gateway.command().input(event.to_string()).output(&["send"]).await.trim().to_owned(),
        gateway.post(&format!("/topics/order.a?{query}"), json!(1)).await.id(),
    ];
    let check = |message: &Value| {
        assert_eq!(message["properties"], shown);
        assert!(message["headers"] == headers || message["message_id"] == ids[3], "{message}");
    };

    for attempt in 1..=2 {
        for message in gateway.pull(4).await {
            check(&message);
            gateway
                .consume("nack", json!({"message_id": message["message_id"], "attempt": attempt}))
                .await
                .ok();
        }
    }
    gateway.post("/replays", json!({"status": "dead"})).await.ok();
    world.until_outbox_is_empty().await;
    world.delete("queues/VHOST/orders").await;

    gateway.pull(4).await.iter().for_each(check);
    for id in &ids {
        check(&gateway.message(id).await);
    }
    let read = world.drain("plain").await;
    assert!(read.len() == 4 && read.iter().all(|each| each.properties.kind() == &Some("t".into())));
}
