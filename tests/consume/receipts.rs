//! Receipts that cannot be recorded, and those for a queue that someone else has bound.

use serde_json::json;

use crate::{http::access::make_key, support::World};

const MAIL: &str =
    "[subscriptions.mail]\ntopics = ['order.*']\nqueue = 'mail-queue'\nreceipts = true\n";

#[tokio::test]
async fn a_receipt_with_a_mistake_is_counted_logged_and_shown() {
    let world = World::new().await;
    let gateway = world.gateway(MAIL).await;
    let id = gateway.send("order.a").await;
    gateway.until_status(&id, "published").await;

    for (routing_key, outcome, reason, logged, shown) in [
        ("mail-queue", "consumed", "unknown_subscription", "mail-queue", "the queue's name"),
        ("mail", "done", "malformed", "unknown variant `done`", "`outcome`"),
    ] {
        world.send_receipt(routing_key, &id, outcome).await;

        gateway
            .until_metric(
                &format!(r#"receipts_refused_total{{reason="{reason}",subscription="mail"}}"#),
                1,
            )
            .await;
        gateway.until_logged(logged).await;
        let mail = gateway.get("/stats").await.ok()["subscriptions"][0].take();
        assert_eq!(mail["state"], "misconfigured");
        assert!(mail["detail"].as_str().unwrap().contains(shown), "{mail}");
    }
    world.send_receipt("male", &id, "consumed").await;
    gateway.until_metric(r#"job_ok{job="receipts"}"#, 0).await;
    assert_eq!(gateway.message(&id).await["status"], "published");
}

#[tokio::test]
async fn a_receipt_for_a_foreign_message_is_counted_but_is_no_mistake() {
    let world = World::new().await;
    let gateway = world.gateway(MAIL).await;

    for id in ["their-id", &uuid::Uuid::now_v7().to_string()] {
        world.send_receipt("mail", id, "consumed").await;
    }

    gateway
        .until_metric(r#"receipts_refused_total{reason="unknown_message",subscription="mail"}"#, 2)
        .await;
    assert_eq!(gateway.get("/stats").await.ok()["subscriptions"][0]["state"], "ok");
}

#[tokio::test]
async fn a_queue_that_someone_else_has_bound_is_tracked_by_its_receipts_and_rejections() {
    let world = World::new().await;
    world.add_queue("theirs", json!({"x-dead-letter-exchange": "ackgate.rejected.theirs"})).await;
    let (key, settings) = make_key("shop --publish #").await;
    let theirs = "[subscriptions.theirs]\ndeclare = false\nreceipts = true\nretry = []\n";
    let mut gateway = world.gateway(&format!("{theirs}{settings}")).await;
    gateway.use_key(&key);
    world.bind("events", "order.*", "theirs").await;

    let rejected = gateway.send("order.a").await;
    world.reject_next("theirs").await;

    gateway.until_status(&rejected, "dead").await;
    for outcome in ["consumed", "dead"] {
        let id = gateway.send("order.a").await;
        gateway.until_status(&id, "published").await;
        world.send_receipt("theirs", &id, outcome).await;
        gateway.until_status(&id, outcome).await;
    }
}

#[tokio::test]
async fn open_deliveries_become_untracked_when_receipts_are_taken_away() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{}receipts = true", crate::ORDERS)).await;
    let ids = gateway.send_many(&["order.a"], 1200).await;
    world.until_outbox_is_empty().await;

    gateway.reload(crate::ORDERS).await;

    world.until_count("ackgate.delivery_states WHERE status = 'untracked'", ids.len()).await;
    assert_eq!(world.depth("orders").await, Some(ids.len()));
}
