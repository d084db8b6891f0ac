//! A message's status stays true, and its outbox row within reach, however changes cross.

use reqwest::Method;
use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{Proxy, World, until},
};

async fn add_exchange(world: &World, name: &str) {
    let topic = json!({"type": "topic", "durable": true});
    world.manage(Method::PUT, &format!("exchanges/VHOST/{name}"), topic).await;
}

#[tokio::test]
async fn an_ack_does_not_hide_a_message_that_another_queue_still_lacks() {
    let world = World::new().await;
    add_exchange(&world, "legacy").await;
    let gateway =
        world.gateway(&format!("other_exchanges = ['legacy']\n{PULLED}exchange = 'legacy'")).await;
    world.add_queue("full", json!({"x-max-length": 0, "x-overflow": "reject-publish"})).await;
    world.bind("legacy", "#", "full").await;
    let id = gateway.post("/topics/order.created?exchange=legacy", json!(1)).await.id();
    gateway.until_message(&id, "is nacked", |message| message["last_error"].is_string()).await;
    world.delete("exchanges/VHOST/legacy").await;
    gateway.until_status(&id, "failed").await;

    gateway.pull(1).await;
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();

    assert_eq!(gateway.message(&id).await["status"], "failed");
    add_exchange(&world, "legacy").await;
    world.add_queue("roomy", json!({})).await;
    world.bind("legacy", "#", "roomy").await;
    assert_eq!(gateway.post("/replays", json!({"message_ids": [id]})).await.ok()["matched"], 1);
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("roomy").await, [id.as_str()]);
    assert_eq!(gateway.message(&id).await["status"], "consumed");
}

#[tokio::test]
async fn of_two_replays_that_cross_the_brokers_refusal_one_counts() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("other_exchanges = ['late']\n{ORDERS}")).await;
    let id = gateway.post_raw("/topics/a?exchange=late", &[], "1").await.id();
    gateway.until_status(&id, "failed").await;
    // The first replay, and the broker's refusal of it, which is recorded but not yet committed.
    let mut first = world.db().await;
    sqlx::raw_sql("BEGIN; UPDATE ackgate.outbox SET setbacks = 0")
        .execute(&mut first)
        .await
        .unwrap();
    let second = gateway.post("/replays", json!({"message_ids": [id]}));
    let refusal = async {
        world
            .until_count(
                "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'",
                1,
            )
            .await;
        add_exchange(&world, "late").await;
        world.bind("late", "#", "orders").await;
        sqlx::raw_sql("COMMIT").execute(&mut first).await.unwrap();
    };
    assert_eq!(tokio::join!(second, refusal).0.ok()["matched"], 1);
    gateway.until_status(&id, "published").await;
    assert_eq!(world.drain_ids("orders").await, [id]);
}

#[tokio::test]
async fn retention_spares_an_untracked_message_that_is_leased_or_awaits_a_retry() {
    let world = World::new().await;
    let amqp = world
        .gateway(&format!("{ORDERS}[subscriptions.plain]\ntopics = ['user.*']\nretry = ['1h']"))
        .await;
    let leased = amqp.send("order.created").await;
    let retrying = amqp.send("user.created").await;
    world.until_outbox_is_empty().await;
    let channel = world.channel().await;
    let copy = channel.basic_get("plain".into(), Default::default()).await;
    copy.unwrap().unwrap().reject(Default::default()).await.unwrap();
    amqp.until_message(&retrying, "is retrying", |each| {
        each["deliveries"][0]["status"] == "retrying"
    })
    .await;
    drop(amqp);
    let gateway = world.gateway(&format!("{PULLED}lease = '1h'")).await;
    gateway.pull(1).await;
    let younger = gateway.send("user.created").await;

    let _sweeper = world.gateway(&format!("retention = '1s'\n{PULLED}lease = '1h'")).await;

    world.until_count(&format!("ackgate.events WHERE id = '{younger}'"), 0).await;
    gateway.message(&retrying).await;
    gateway.consume("nack", json!({"message_id": leased, "attempt": 1})).await.ok();
    assert_eq!(gateway.pull(1).await[0]["message_id"], leased);
}

#[tokio::test]
async fn what_a_new_subscriptions_queue_gets_is_listed_and_what_is_listed_arrives() {
    let world = World::new().await;
    let old = world.gateway(ORDERS).await;

    crate::publish::broker_faults::under_load(&old, async {
        let _new = world.gateway(&format!("{ORDERS}{}", ORDERS.replace("orders", "added"))).await;
        let listed = "ackgate.delivery_states WHERE subscription = 'added'";
        until("many list it", async || world.count(listed).await > 300).await;
    })
    .await;

    world.until_outbox_is_empty().await;
    let listed = "SELECT message_id::text FROM ackgate.delivery_states WHERE subscription = 'added' ORDER BY 1";
    let listed: Vec<String> =
        sqlx::query_scalar(listed).fetch_all(&mut world.db().await).await.unwrap();
    let mut queued = world.drain_ids("added").await;
    queued.dedup();
    assert!(queued == listed, "{} are queued and {} listed", queued.len(), listed.len());
}

#[tokio::test]
async fn a_lease_that_runs_out_while_postgres_is_away_uses_no_attempt_after_a_restart() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.database_url).await;
    let settings = format!("{PULLED}retry = []\nlease = '1h'");
    let before = world.launch(&settings).env("DATABASE_URL", &proxy.url).connected().await;
    let id = before.send("order.created").await;
    before.pull(1).await;
    proxy.cut();
    world.sql("UPDATE ackgate.deliveries SET due_at = now()").await;
    drop(before);

    let after = world.gateway(&settings).await;

    world.until_count("ackgate.deliveries WHERE status = 'processing'", 0).await;
    assert_eq!(after.message(&id).await["deliveries"][0]["failures"], json!([]));
    assert_eq!(after.pull(1).await[0]["attempt"], 1);
}
