//! What the broker returns or refuses is told truthfully, and harms no other message.

use std::collections::BTreeSet;

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    ORDERS,
    support::{Proxy, World, pause},
};

#[tokio::test]
async fn an_unroutable_message_is_published_once_a_queue_is_bound() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let id = gateway.send("order.created").await;
    let message = gateway.until_status(&id, "unroutable").await;
    assert!(message["last_error"].as_str().unwrap().contains("no queue"));

    world.add_queue("late", json!({})).await;
    world.bind("events", "order.#", "late").await;

    assert_eq!(gateway.until_status(&id, "published").await["last_error"], Value::Null);
    assert_eq!(world.drain_ids("late").await, [id]);
}

#[tokio::test]
async fn a_message_fails_after_a_day_of_being_unroutable() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let id = gateway.send("nobody.listens").await;
    gateway.until_status(&id, "unroutable").await;

    world.sql("UPDATE ackgate.outbox SET unroutable_since = now() - interval '24 hours'").await;

    gateway.until_status(&id, "failed").await;
}

/// Fails if a return is credited to the confirm that lapin hangs it on.
#[tokio::test]
async fn in_a_mixed_backlog_the_published_ids_are_those_in_the_queue() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    proxy.cut();
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).listening().await;
    let ids = gateway.send_many(&["order.created", "order.paid", "nobody.listens"], 18_000).await;

    proxy.heal();

    world.until_count("ackgate.messages WHERE status = 'pending'", 0).await;
    let queued: BTreeSet<String> = world.drain_ids("orders").await.into_iter().collect();
    assert_eq!(world.ids_with_status("published").await.symmetric_difference(&queued).count(), 0);
    assert_eq!(
        world.ids_with_status("unroutable").await,
        ids.into_iter().skip(2).step_by(3).collect()
    );
}

#[tokio::test]
async fn only_the_message_that_the_broker_refuses_fails() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    proxy.cut();
    let settings = format!("other_exchanges = ['deleted']\nmax_payload = '20MiB'\n{ORDERS}");
    let gateway = world.launch(&settings).env("AMQP_URL", &proxy.url).listening().await;
    let mut good = gateway.send_many(&["order.created"], 100).await;
    let astray = gateway.post_raw("/topics/order.created?exchange=deleted", &[], "1").await.id();
    let oversized = gateway.post_raw("/topics/order.created", &[], "1".repeat(17 << 20)).await.id();
    good.extend(gateway.send_many(&["order.created"], 100).await);

    proxy.heal();

    for (id, cause) in [(astray, "no exchange 'deleted'"), (oversized, "size")] {
        let message = gateway.until_status(&id, "failed").await;
        assert!(message["last_error"].as_str().unwrap().contains(cause), "{message}");
    }
    world
        .until_count("ackgate.messages WHERE status = 'published' AND last_error IS NULL", 200)
        .await;
    assert_eq!(BTreeSet::from_iter(world.drain_ids("orders").await), BTreeSet::from_iter(good));
}

#[tokio::test]
async fn the_gateways_own_exchange_is_put_back_and_fails_nothing() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    world.delete("exchanges/VHOST/events").await;

    let id = gateway.send("order.created").await;

    gateway.until_status(&id, "published").await;
    assert!(world.drain_ids("orders").await.contains(&id));
}

#[tokio::test]
async fn a_full_queue_keeps_a_message_pending_with_slow_resends() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    world.add_queue("full", json!({"x-max-length": 1, "x-overflow": "reject-publish"})).await;
    world.bind("events", "order.*", "full").await;
    gateway.until_status(&gateway.send("order.first").await, "published").await;

    let id = gateway.send("order.second").await;

    let message = gateway
        .until_message(&id, "has an error", |message| message["last_error"].is_string())
        .await;
    assert_eq!(message["status"], "pending");
    pause(3000).await;
    assert!(gateway.message(&id).await["publish_attempts"].as_u64().unwrap() <= 3);
    world.manage(Method::DELETE, "queues/VHOST/full/contents", json!({})).await;
    gateway.until_status(&id, "published").await;
    assert_eq!(world.drain_ids("full").await, [id]);
}

#[tokio::test]
async fn a_queue_with_other_arguments_is_reported_and_kept() {
    let world = World::new().await;
    world.add_queue("orders", json!({"x-queue-type": "classic"})).await;
    let gateway = world.gateway(ORDERS).await;

    let id = gateway.send("order.created").await;

    gateway.until_status(&id, "published").await;
    let log = gateway.log();
    assert!(log.contains("inequivalent arg 'x-") && log.contains("for queue 'orders'"), "{log}");
    assert_eq!(world.drain_ids("orders").await, [id]);
}

#[tokio::test]
async fn a_consumed_message_that_a_full_queue_lacks_is_never_given_up() {
    let world = World::new().await;
    let add_exchange = async || {
        let topic = json!({"type": "topic", "durable": true});
        world.manage(reqwest::Method::PUT, "exchanges/VHOST/legacy", topic).await
    };
    add_exchange().await;
    let settings = format!("other_exchanges = ['legacy']\n{}exchange = 'legacy'", crate::PULLED);
    let gateway = world.gateway(&settings).await;
    world.add_queue("full", json!({"x-max-length": 0, "x-overflow": "reject-publish"})).await;
    world.bind("legacy", "#", "full").await;
    let id = gateway.post("/topics/order.created?exchange=legacy", json!(1)).await.id();
    gateway.pull(1).await;
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    // A pull does not wait for the publish, which could otherwise meet the exchange as it loses its bindings.
    gateway.until_logged("a queue is full").await;

    world.delete("exchanges/VHOST/legacy").await;

    let is_refused = |message: &serde_json::Value| {
        message["last_error"].as_str().is_some_and(|error| error.contains("NOT_FOUND"))
    };
    gateway.until_message(&id, "is refused", is_refused).await;
    add_exchange().await;
    world.add_queue("roomy", json!({})).await;
    world.bind("legacy", "#", "roomy").await;
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("roomy").await, [id]);
}
