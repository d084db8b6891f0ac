//! Crashes, outages and changes of settings while messages are being consumed.

use std::collections::BTreeSet;

use futures_util::StreamExt;
use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{Attempt, Consumer, Mode, Proxy, Reply, World, pause},
};

fn fail_once(attempt: &Attempt) -> Reply {
    if attempt.number == 1 { Reply::Fail } else { Reply::Succeed }
}

async fn until_retries_wait(world: &World, count: usize) {
    world.until_count("ackgate.deliveries WHERE status = 'retrying'", count).await;
    world.until_outbox_is_empty().await;
}

#[tokio::test]
async fn retries_that_wait_outlive_the_broker() {
    let world = World::with_own_broker().await;
    let gateway = world.gateway(&format!("{PULLED}retry = ['8s']")).await;
    let ids = BTreeSet::from_iter(gateway.send_many(&["order.created"], 200).await);
    let nack = |id| gateway.consume("nack", json!({"message_id": id, "attempt": 1}));
    gateway.pull(200).await;
    futures_util::future::join_all(ids.iter().map(nack)).await;
    until_retries_wait(&world, 200).await;

    world.rabbitmq.command("kill").await;
    world.rabbitmq.command("start").await;

    let retries = gateway.pull(200).await;
    assert!(retries.iter().all(|retry| retry["attempt"] == 2));
    assert_eq!(
        BTreeSet::from_iter(
            retries.iter().map(|retry| retry["message_id"].as_str().unwrap().to_owned())
        ),
        ids
    );
}

#[tokio::test]
async fn a_message_that_crashes_its_consumer_ends_dead_and_alone() {
    let world = World::new().await;
    let gateway = world
        .gateway(&format!("{ORDERS}receipts = true\ndelivery_limit = 2\nretry = ['10ms']"))
        .await;
    let ids = gateway.send_many(&["order.fine", "order.poison", "order.fine"], 3).await;
    let crash_again_and_again = async {
        loop {
            let channel = world.channel().await;
            channel.basic_qos(1, Default::default()).await.unwrap();
            let consume = channel.basic_consume(
                "orders".into(),
                "".into(),
                Default::default(),
                Default::default(),
            );
            let mut deliveries = consume.await.unwrap();
            while let Some(Ok(delivery)) = deliveries.next().await
                && delivery.routing_key.as_str() == "order.fine"
            {
                gateway
                    .consume("ack", json!({"message_ids": [Attempt::from(&delivery).id]}))
                    .await
                    .ok();
                delivery.ack(Default::default()).await.unwrap();
            }
            channel.close(200, "".into()).await.unwrap();
        }
    };

    let dead = tokio::select! {
        () = crash_again_and_again => unreachable!(),
        (dead, ..) = async { tokio::join!(
            gateway.until_status(&ids[1], "dead"),
            gateway.until_status(&ids[0], "consumed"),
            gateway.until_status(&ids[2], "consumed"),
        ) } => dead,
    };

    assert!(
        dead["deliveries"][0]["failures"][1]["error"].as_str().unwrap().contains("delivery limit")
    );
}

#[tokio::test]
async fn a_huge_error_or_one_with_a_nul_is_cut_and_recorded() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}[subscriptions.plain]\ntopics = ['#']")).await;
    let id = gateway.send("order.created").await;
    let error = format!("a\0{}", "€".repeat(350_000));
    gateway.pull(1).await;

    gateway
        .consume("nack", json!({"message_id": id, "attempt": 1, "error": error, "retry": false}))
        .await
        .ok();
    world.publish("ackgate.receipts", "plain", None, b"not a receipt").await;
    let receipt = json!({"message_id": id, "outcome": "dead", "error": error});
    world.publish("ackgate.receipts", "plain", None, receipt.to_string().as_bytes()).await;

    world.until_count("ackgate.deliveries WHERE status = 'dead'", 2).await;
    for delivery in gateway.message(&id).await["deliveries"].as_array().unwrap() {
        let recorded = delivery["failures"][0]["error"].as_str().unwrap();
        assert!(recorded.starts_with("a\u{fffd}€") && recorded.len() < 2100);
    }
    assert!(gateway.log().contains("dropped a receipt"));
}

#[tokio::test]
async fn nothing_goes_dead_because_postgres_was_away() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.database_url).await;
    let push = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    let settings = format!("{PULLED}retry = []\nlease = '3s'\n{}retry = []", push.settings);
    let gateway = world.launch(&settings).env("DATABASE_URL", &proxy.url).connected().await;
    let id = gateway.send("order.created").await;
    push.until_attempts(1).await;
    gateway.pull(1).await;

    proxy.cut();
    gateway.consume("ack", json!({"message_ids": [id]})).await.problem(503, "database_unavailable");
    world.publish("", "push", None, b"{}").await;
    world
        .until_count("ackgate.deliveries WHERE subscription = 'orders' AND due_at < now()", 1)
        .await;
    assert_eq!(push.attempts().len(), 1);
    proxy.heal();

    assert_eq!(gateway.pull(1).await[0]["attempt"], 1);
    push.until_attempts(2).await;
    assert_eq!(world.count("ackgate.delivery_states WHERE last_error IS NOT NULL").await, 0);
}

#[tokio::test]
async fn a_consumer_that_beats_the_confirm_is_not_overruled() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    world
        .sql("ALTER TABLE ackgate.tracker ADD CONSTRAINT not_yet CHECK (subscription <> '')")
        .await;
    let id = gateway.send("order.created").await;

    gateway.pull(1).await;
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();

    world.sql("ALTER TABLE ackgate.tracker DROP CONSTRAINT not_yet").await;
    let message = gateway
        .until_message(&id, "is confirmed", |message| message["published_at"].is_string())
        .await;
    assert_eq!(message["status"], "consumed");
}

#[tokio::test]
async fn retries_on_an_old_ladder_finish_after_a_restart() {
    let world = World::new().await;
    let mut consumer = Consumer::new(Mode::Amqp, fail_once).await;
    let mut before = world.gateway(&format!("{}retry = ['5s']", consumer.settings)).await;
    consumer.start(&world.amqp_url, "");
    let id = before.send("order.created").await;
    until_retries_wait(&world, 1).await;
    before.terminate().await;

    let after = world.gateway(&format!("{}retry = ['1h']", consumer.settings)).await;

    after.until_status(&id, "consumed").await;
    assert!(after.log().contains("delay 5s of subscription amqp"));
    assert_eq!(world.depth("ackgate.wait.5000ms.amqp").await, Some(0));
}

#[tokio::test]
async fn a_deleted_queue_is_declared_again_and_refilled() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}[subscriptions.other]\ntopics = ['#']")).await;
    let consumed = gateway.send("order.created").await;
    gateway.pull(1).await;
    gateway.consume("ack", json!({"message_ids": [consumed]})).await.ok();
    let mut ids = gateway.send_many(&["order.created"], 2500).await;
    world.until_outbox_is_empty().await;

    world.delete("queues/VHOST/orders").await;
    // The broker confirms this one, because the other queue takes it.
    ids.push(gateway.send("order.created").await);

    gateway.until_logged("declaring it again").await;
    let pulled = gateway.pull(ids.len()).await;
    let pulled = BTreeSet::from_iter(
        pulled.iter().map(|each| each["message_id"].as_str().unwrap().to_owned()),
    );
    assert_eq!(pulled, BTreeSet::from_iter(ids));
    pause(500).await;
    assert_eq!(
        gateway.consume("pull", json!({"wait_seconds": 0})).await.ok()["messages"],
        json!([])
    );
}
