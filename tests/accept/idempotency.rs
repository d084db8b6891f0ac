//! An idempotency key stands for one message.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    ORDERS,
    support::{Proxy, World},
};

fn keyed(key: &str, payload: i32) -> Value {
    json!({"routing_key": "order.created", "payload": payload, "idempotency_key": key})
}

#[tokio::test]
async fn a_repeat_gets_the_first_id_and_the_current_status() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let id = gateway.post("/events", keyed("k", 1)).await.id();
    gateway.until_status(&id, "published").await;

    for key in ["k", "\"k\""] {
        let repeat =
            gateway.post_raw("/topics/order.created", &[("idempotency-key", key)], "1").await;
        assert_eq!(
            (repeat.status, repeat.json),
            (202, json!({"message_id": id, "status": "published", "duplicate": true}))
        );
    }
    gateway.post("/events", keyed("k", 2)).await.problem(422, "idempotency_key_reused");
    gateway
        .post_raw("/topics/order.other?idempotency_key=k", &[], "1")
        .await
        .problem(422, "idempotency_key_reused");
    gateway
        .post_raw("/events", &[("idempotency-key", "other")], keyed("k", 1).to_string())
        .await
        .problem(422, "invalid");
    assert_eq!(world.drain_ids("orders").await, [id]);
}

#[tokio::test]
async fn a_batch_is_stored_whole_or_not_at_all() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let first = gateway.post("/events", keyed("a", 1)).await.id();

    let clash = gateway.post("/events/batch", json!([keyed("b", 1), keyed("a", 2)])).await;
    assert_eq!(clash.problem(422, "idempotency_key_reused")["index"], 1);
    assert_eq!(world.count("ackgate.events").await, 1);

    let ids = gateway
        .post("/events/batch", json!([keyed("b", 2), keyed("a", 1), keyed("b", 2)]))
        .await
        .ids();
    assert_eq!((&ids[1], &ids[2]), (&first, &ids[0]));
    assert_eq!(world.count("ackgate.events").await, 2);
}

#[tokio::test]
async fn the_header_covers_a_whole_batch() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let event = r#"{"routing_key": "order.created", "payload": 1}"#;
    let send = async |count| {
        gateway.post_raw("/events/batch", &[("idempotency-key", "k")], event.repeat(count)).await
    };

    let (first, repeat) = (send(3).await, send(3).await);

    assert_eq!(first.ids(), repeat.ids());
    assert_eq!(repeat.json["messages"][2]["duplicate"], true);
    send(2).await.problem(422, "idempotency_key_reused");
    send(4).await.problem(422, "idempotency_key_reused");
    assert_eq!(world.count("ackgate.events").await, 3);
}

#[tokio::test]
async fn concurrent_repeats_over_two_instances_make_one_message() {
    let world = World::new().await;
    let gateways = [world.gateway(ORDERS).await, world.gateway(ORDERS).await];
    for round in 0..5 {
        let event = keyed(&round.to_string(), 1);

        let answers =
            join_all((0..100).map(|n| gateways[n % 2].post("/events", event.clone()))).await;

        assert_eq!(answers.iter().map(|answer| answer.id()).collect::<BTreeSet<_>>().len(), 1);
        assert_eq!(answers.iter().filter(|answer| answer.json["duplicate"] == false).count(), 1);
    }
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain("orders").await.len(), 5);
}

#[tokio::test]
async fn a_retry_after_a_lost_answer_finds_the_first_message() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let proxy = Proxy::to(&gateway.url.parse().unwrap()).await;
    proxy.hold_answers();
    let lost =
        reqwest::Client::new().post(proxy.url.join("/events").unwrap()).json(&keyed("k", 1)).send();
    let (lost, ()) = tokio::join!(lost, async {
        world.until_count("ackgate.events", 1).await;
        proxy.cut();
    });
    assert!(lost.is_err());

    let retry = gateway.post("/events", keyed("k", 1)).await;

    assert_eq!(retry.json["duplicate"], true);
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, [retry.id()]);
}

#[tokio::test]
async fn a_key_cannot_give_new_times_to_a_message_that_has_ended_unsent() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let at = |year| format!("deliver_at={year}-01-01T00:00:00Z");

    for (status, first, other) in [
        ("cancelled", at(2098), at(2099)),
        ("cancelled", "delay_seconds=3600.5".to_owned(), "delay_seconds=60".to_owned()),
        ("discarded", at(2097), "priority=4".to_owned()),
        (
            "expired",
            "delay_seconds=99&ttl_seconds=0.1".to_owned(),
            "delay_seconds=99&ttl_seconds=999".to_owned(),
        ),
    ] {
        let key = [("idempotency-key", &*first)];
        let send =
            async |times| gateway.post_raw(&format!("/topics/order.a?{times}"), &key, "1").await;
        let id = send(&first).await.id();
        match status {
            "cancelled" => {
                drop(gateway.post(&format!("/messages/{id}/cancel"), json!({})).await.ok())
            }
            "discarded" => {
                drop(gateway.post("/discards", json!({"status": "scheduled"})).await.ok())
            }
            _ => drop(gateway.until_status(&id, status).await),
        }

        let refusal = send(&other).await;

        let detail = refusal.problem(422, "idempotency_key_reused")["detail"].to_string();
        assert!(detail.contains(status) && detail.contains(&id), "{detail}");
        assert_eq!(
            send(&first).await.json,
            json!({"message_id": id, "status": status, "duplicate": true})
        );
    }
}

#[tokio::test]
async fn nor_can_a_batchs_key_or_one_in_sql() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let send_batch = async |delay| {
        let batch = json!([{"routing_key": "order.a", "payload": 1, "delay_seconds": delay}]);
        gateway.post_raw("/events/batch", &[("idempotency-key", "k")], batch.to_string()).await
    };
    let enqueue = async |delay: f64| {
        let call = "SELECT ackgate.enqueue('order.a', '1', idempotency_key => 'k', delay_seconds => $1)::text";
        sqlx::query_scalar::<_, String>(call).bind(delay).fetch_one(&mut world.db().await).await
    };
    let ids = [send_batch(3600).await.ids().remove(0), enqueue(3600.0).await.unwrap()];

    for id in &ids {
        gateway.post(&format!("/messages/{id}/cancel"), json!({})).await.ok();
    }

    assert_eq!(send_batch(60).await.problem(422, "idempotency_key_reused")["index"], 0);
    assert!(enqueue(60.0).await.unwrap_err().to_string().contains("cancelled"));
    assert_eq!([send_batch(3600).await.ids().remove(0), enqueue(3600.0).await.unwrap()], ids);
}
