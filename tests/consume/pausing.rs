//! A paused subscription hands nothing out.

use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{Consumer, Mode, Reply, World},
};

#[tokio::test]
async fn a_pause_holds_on_every_instance_and_across_a_restart_and_uses_no_attempt() {
    let world = World::new().await;
    let pushed = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    let settings = format!("{PULLED}{}", pushed.settings);
    let (mut first, other) = (world.gateway(&settings).await, world.gateway(&settings).await);
    let leased = first.send("order.a").await;
    other.pull(1).await;
    pushed.until_attempts(1).await;

    first.command().output(&["pause", "orders", "--reason", "a bug"]).await;
    first.post("/subscriptions/push/pause", json!({})).await.ok();

    // The other instance has not been told, and still has a consumer on each queue.
    let ids = first.send_many(&["order.a"], 20).await;
    let nothing = json!({"messages": [], "lease_seconds": 30.0});
    assert_eq!(other.consume("pull", json!({"wait_seconds": 2})).await.ok(), nothing);
    other.consume("ack", json!({"message_ids": [leased]})).await.ok();
    other.until_status(&leased, "consumed").await;
    first.terminate().await;
    let first = world.gateway(&settings).await;
    assert_eq!(first.consume("pull", json!({"wait_seconds": 1})).await.ok(), nothing);
    let stats = &first.get("/stats").await.ok()["subscriptions"][0];
    assert_eq!(
        json!([stats["state"], stats["detail"], stats["paused_by"]]),
        json!(["paused", "a bug", "anonymous"])
    );
    assert_eq!(pushed.attempts().len(), 1);

    for name in ["orders", "push"] {
        first.command().output(&["resume", name]).await;
    }

    assert!(other.pull(20).await.iter().all(|message| message["attempt"] == 1));
    pushed.until_attempts(21).await;
    assert!(ids.iter().all(|id| pushed.numbers(id) == [1]));
}

#[tokio::test]
async fn only_pull_and_push_can_be_paused() {
    let gateway = World::new().await.gateway(ORDERS).await;

    gateway.consume("pause", json!({})).await.problem(409, "wrong_mode");
    gateway.post("/subscriptions/nobody/pause", json!({})).await.problem(404, "not_found");
}
