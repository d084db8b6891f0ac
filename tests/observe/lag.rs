//! How far behind each subscription is.

use serde_json::{Value, json};

use crate::{
    ORDERS, PULLED,
    support::{Proxy, World},
};

#[tokio::test]
async fn the_oldest_open_delivery_counts_from_when_it_was_due_until_it_ends() {
    let world = World::new().await;
    let gateway = world
        .gateway(&format!(
            "{PULLED}retry = ['1h']\n{}",
            ORDERS.replace("orders", "plain") + "retry = ['1h']"
        ))
        .await;
    let age = |stats: &Value| stats["subscriptions"][0]["oldest_open_seconds"].as_f64();
    let gauge = "oldest_open_seconds{subscription=\"orders\"}";
    assert_eq!(gateway.metric(gauge).await, Some(0.0));
    let id = gateway.post_raw("/topics/order.x?delay_seconds=3600", &[], "1").await.id();
    world
        .sql("UPDATE ackgate.events SET accepted_at = now() - interval '1day', deliver_at = now() - interval '1000s';
            UPDATE ackgate.outbox SET due_at = now()")
        .await;
    gateway.pull(1).await;
    gateway.consume("nack", json!({"message_id": id, "attempt": 1})).await.ok();
    world.until_outbox_is_empty().await;
    let channel = world.channel().await;
    let copy = channel.basic_get("plain".into(), Default::default()).await;
    copy.unwrap().unwrap().reject(Default::default()).await.unwrap();

    let stats = gateway
        .until_stats(|stats| (0..2).all(|n| stats["subscriptions"][n]["retrying"] == 1))
        .await;

    assert!(age(&stats).is_some_and(|age| (1000.0..2000.0).contains(&age)), "{stats}");
    assert_eq!(stats["subscriptions"][1]["oldest_open_seconds"], Value::Null);
    assert!(gateway.metric(gauge).await > Some(1000.0));
    assert_eq!(gateway.metric(&gauge.replace("orders", "plain")).await, None);
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    gateway
        .until_stats(|stats| age(stats).is_none() && stats["subscriptions"][0]["retrying"] == 0)
        .await;
    let latency = gateway.metric("consume_latency_seconds_sum{subscription=\"orders\"}").await;
    assert!(latency.is_some_and(|seconds| (1000.0..2000.0).contains(&seconds)));
}

#[tokio::test]
async fn a_state_says_since_when_it_has_held() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    let since = async |state: &str| {
        let stats = gateway.until_stats(|stats| stats["subscriptions"][0]["state"] == state).await;
        let since = stats["subscriptions"][0]["state_since"].as_str().unwrap();
        since.parse::<chrono::DateTime<chrono::Utc>>().unwrap()
    };
    let ok_since = since("ok").await;
    assert_eq!(since("ok").await, ok_since);
    let before_the_cut = chrono::Utc::now();

    proxy.cut();

    assert!(since("unknown").await > before_the_cut);
}
