//! From its expiry on, a message is handed out no more.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    ORDERED, ORDERS, PULLED,
    accept::enqueue::enqueue,
    support::{Consumer, Gateway, MODES, Proxy, Reply, World, until},
};

fn event(more: Value) -> Value {
    let mut event = json!({"routing_key": "order.a", "payload": 1, "ttl_seconds": 3600});
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

/// Brings the expiry forward, so that a test need not race the clock to reach a state before it.
async fn expire(world: &World, id: &str) {
    let set = "SET expires_at = now() WHERE";
    world.sql(&format!("UPDATE ackgate.events {set} id = '{id}'; UPDATE ackgate.deliveries {set} message_id = '{id}'")).await;
}

async fn until_delivery(gateway: &Gateway, id: &str, status: &str) {
    gateway.until_message(id, status, |message| message["deliveries"][0]["status"] == status).await;
}

#[tokio::test]
async fn a_message_that_is_scheduled_or_pending_expires_and_is_never_published() {
    let world = World::new().await;
    let link = Proxy::to(&world.amqp_url).await;
    link.cut();
    let gateway = world.launch(ORDERED).env("AMQP_URL", &link.url).listening().await;
    let past = json!({"ttl_seconds": null, "expires_at": "2020-01-01T00:00:00.000001Z"});
    let ids = [
        gateway
            .post("/events", event(json!({"ttl_seconds": 0.2, "delay_seconds": 999})))
            .await
            .id(),
        gateway.post("/topics/order.a?ttl_seconds=0.2&ordering_key=a", json!(1)).await.id(),
        enqueue(&mut world.db().await, &event(json!({"ttl_seconds": 0.2}))).await.unwrap(),
        gateway.post("/events", event(past.clone())).await.id(),
    ];
    let next = gateway.send_keyed(&["a"]).await.remove(0);

    for id in &ids {
        gateway.until_status(id, "expired").await;
    }

    assert_eq!(gateway.message(&ids[3]).await["expires_at"], past["expires_at"]);
    gateway.consume_next(&next).await;
    world.until_count("ackgate.outbox", 1).await;
    link.heal();
    world.until_outbox_is_empty().await;
    assert_eq!(gateway.post("/events?wait=published", event(past)).await.json["status"], "expired");
    assert_eq!(world.count("ackgate.messages WHERE published_at IS NOT NULL").await, 1);
}

#[tokio::test]
async fn one_that_is_held_retrying_paused_or_queued_expires_and_lets_its_key_go_on() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERED}retry = ['1h']")).await;
    let ids = gateway
        .post("/events/batch", json!(vec![event(json!({"ordering_key": "a"})); 5]))
        .await
        .ids();
    assert!(gateway.pull(1).await[0]["expires_at"].is_string());
    gateway.consume("nack", json!({"message_id": ids[0], "attempt": 1})).await.ok();

    for (at, status, is_paused) in
        [(1, "held", false), (0, "retrying", false), (2, "queued", true), (3, "queued", false)]
    {
        gateway.consume(if is_paused { "pause" } else { "resume" }, json!({})).await.ok();
        until_delivery(&gateway, &ids[at], status).await;
        expire(&world, &ids[at]).await;
        until_delivery(&gateway, &ids[at], "expired").await;
    }

    gateway.consume_next(&ids[4]).await;
    assert_eq!(world.ids_with_status("expired").await.len(), 4);
    assert_eq!(gateway.post("/replays", json!({"message_ids": ids})).await.ok()["matched"], 0);
}

#[tokio::test]
async fn an_attempt_under_way_may_succeed_but_is_not_retried_and_none_begins() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("retention = '5s'\n{PULLED}")).await;
    let mut ids = gateway.post("/events/batch", json!(vec![event(json!({})); 2])).await.ids();
    gateway.pull(2).await;
    ids.push(gateway.post("/events", event(json!({}))).await.id());
    world.until_outbox_is_empty().await;
    world.sql("UPDATE ackgate.deliveries SET expires_at = now()").await;

    gateway.consume("ack", json!({"message_ids": [ids[0]]})).await.ok();
    gateway.consume("nack", json!({"message_id": ids[1], "attempt": 1})).await.ok();

    assert!(world.ids_with_status("expired").await.contains(&ids[1]));
    assert_eq!(world.ids_with_status("consumed").await, [ids[0].clone()].into());
    gateway.consume_next(&gateway.send("order.a").await).await;
    world.until_count("ackgate.events", 0).await;
}

#[tokio::test]
async fn no_mode_hands_out_what_has_expired_in_its_queue() {
    let world = World::new().await;
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, |_| Reply::Succeed))).await;
    consumers.iter().for_each(|consumer| consumer.set_away(true));
    let settings = String::from_iter(consumers.iter().map(|each| &*each.settings).chain([ORDERS]));
    let gateway = world.gateway(&settings).await;
    // The broker drops an expired copy only at the head of its queue, so this one must arrive first.
    let expiring =
        gateway.post("/events?wait=published", event(json!({"ttl_seconds": 3}))).await.id();
    let lasting = gateway.post("/events", event(json!({}))).await.id();
    gateway.until_status(&expiring, "expired").await;
    until("the broker has dropped its copies", async || {
        world.depth("amqp").await == Some(1) && world.depth("orders").await == Some(1)
    })
    .await;

    for consumer in &mut consumers {
        consumer.set_away(false);
        consumer.start(&world.amqp_url, &gateway.url);
    }

    gateway.until_status(&lasting, "consumed").await;
    let is_expired = |each: &Value| each["status"] == "expired" && each["failures"] == json!([]);
    gateway
        .until_message(&expiring, "is expired everywhere", |message| {
            message["deliveries"].as_array().unwrap().iter().all(is_expired)
        })
        .await;
    assert!(consumers.iter().all(|consumer| consumer.numbers(&expiring).is_empty()));
    assert_eq!(world.drain_ids("orders").await, [lasting]);
}

#[tokio::test]
async fn a_key_goes_on_past_messages_whose_turn_comes_after_their_expiry() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    let ids = gateway.send_keyed(&["a"; 4]).await;
    world.until_outbox_is_empty().await;
    let middle = format!("message_id IN ('{}', '{}')", ids[1], ids[2]);
    world.sql(&format!("UPDATE ackgate.deliveries SET expires_at = now() WHERE {middle}")).await;

    gateway.consume_next(&ids[0]).await;

    gateway.consume_next(&ids[3]).await;
    assert_eq!(world.ids_with_status("expired").await.len(), 2);
}

#[tokio::test]
async fn a_message_that_expires_in_an_amqp_consumers_hand_holds_its_key_until_its_receipt() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true\nordered = true")).await;
    let ids = gateway
        .post("/events/batch", json!(vec![event(json!({"ordering_key": "a"})); 3]))
        .await
        .ids();
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, ids[..1]);

    // The held one shows that the job has seen the first one's time pass.
    for id in [&ids[0], &ids[2]] {
        expire(&world, id).await;
    }
    until_delivery(&gateway, &ids[2], "expired").await;

    assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["held_by"], ids[0]);
    world.send_receipt("orders", &ids[0], "consumed").await;
    until("the next is sent", async || world.depth("orders").await == Some(1)).await;
    assert_eq!(gateway.message(&ids[0]).await["status"], "consumed");
}
