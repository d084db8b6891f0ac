//! A call that names a lease touches no other, and a pull takes what waits in a strict order.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    ORDERED, PULLED,
    support::{Gateway, World},
};

fn lease(message: &Value) -> Value {
    json!({"message_id": message["message_id"], "lease_id": message["lease_id"]})
}

/// What one pull gives at once.
async fn pull_now(gateway: &Gateway, mut request: Value) -> Vec<Value> {
    request["wait_seconds"] = json!(0);
    serde_json::from_value(gateway.consume("pull", request).await.ok()["messages"].take()).unwrap()
}

fn ids_of(messages: &[Value]) -> Vec<&str> {
    messages.iter().map(|message| message["message_id"].as_str().unwrap()).collect()
}

async fn let_leases_run_out(world: &World) {
    world.sql("UPDATE ackgate.deliveries SET due_at = now() WHERE status = 'processing'").await;
    world.until_count("ackgate.deliveries WHERE status = 'processing'", 0).await;
}

#[tokio::test]
async fn a_repeated_release_or_a_late_extend_leaves_the_next_holders_lease_alone() {
    let gateway = World::new().await.gateway(&format!("{PULLED}lease = '1h'")).await;
    let id = gateway.send("order.a").await;
    let first = lease(&gateway.pull(1).await[0]);
    assert_eq!(
        gateway.consume("release", json!({"leases": [first]})).await.ok()["stale"],
        json!([])
    );
    let second = gateway.pull(1).await.remove(0);
    assert!(second["attempt"] == 1 && second["lease_id"] != first["lease_id"]);

    for call in ["release", "extend", "ack"] {
        assert_eq!(
            gateway.consume(call, json!({"leases": [first]})).await.ok()["stale"],
            json!([id]),
            "{call}"
        );
    }
    for call in ["nack", "extend"] {
        gateway.consume(call, first.clone()).await.problem(409, "stale_attempt");
    }

    assert!(pull_now(&gateway, json!({})).await.is_empty());
    gateway.consume("extend", lease(&second)).await.ok();
    for _ in 0..2 {
        let acked = gateway.consume("ack", json!({"leases": [lease(&second)]})).await.ok();
        assert_eq!(acked, json!({"unknown": [], "stale": []}));
    }
    assert_eq!(gateway.message(&id).await["status"], "consumed");
}

#[tokio::test]
async fn a_lease_id_counts_only_for_its_own_message_and_subscription() {
    let gateway =
        World::new().await.gateway(&format!("{PULLED}{}", PULLED.replace("orders", "other"))).await;
    gateway.send_many(&["order.a"], 2).await;
    let pulled = gateway.pull(2).await;
    let other =
        gateway.post("/subscriptions/other/pull", json!({})).await.ok()["messages"][0].take();

    let mixed = json!({"message_id": pulled[0]["message_id"], "lease_id": pulled[1]["lease_id"]});
    let acked = gateway.consume("ack", json!({"leases": [mixed, lease(&other)]})).await.ok();

    assert_eq!(acked["stale"].as_array().unwrap().len(), 2);
    let unnamed =
        gateway.consume("ack", json!({"leases": [{"message_id": other["message_id"]}]})).await;
    assert!(unnamed.problem(422, "invalid")["detail"].as_str().unwrap().contains("lease_id"));
}

#[tokio::test]
async fn an_ack_from_before_a_replay_is_stale_however_far_the_replay_has_got() {
    let gateway = World::new().await.gateway(&format!("{PULLED}retry = ['1h']")).await;
    let id = gateway.send("order.a").await;
    let old = json!({"leases": [lease(&gateway.pull(1).await[0])]});
    gateway.consume("ack", old.clone()).await.ok();
    gateway.post("/replays", json!({"status": "consumed", "subscription": "orders"})).await.ok();
    let repeat = async |status: &str| {
        assert_eq!(gateway.consume("ack", old.clone()).await.ok()["stale"], json!([id]));
        assert_eq!(gateway.message(&id).await["deliveries"][0]["status"], status);
    };

    repeat("queued").await;
    let again = gateway.pull(1).await.remove(0);
    repeat("processing").await;
    gateway.consume("nack", lease(&again)).await.ok();
    repeat("retrying").await;
}

#[tokio::test]
async fn a_late_ack_counts_unless_another_worker_holds_the_message() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERED}retry = ['0s', '1h']\nlease = '1h'")).await;
    let ids = gateway.send_keyed(&["a"; 2]).await;
    let late = json!({"leases": [lease(&gateway.pull(1).await[0])]});
    let_leases_run_out(&world).await;
    assert_eq!(gateway.pull(1).await[0]["attempt"], 2);

    assert_eq!(gateway.consume("ack", late.clone()).await.ok()["stale"], json!([ids[0]]));
    assert!(pull_now(&gateway, json!({})).await.is_empty());

    let_leases_run_out(&world).await;
    assert_eq!(gateway.consume("ack", late).await.ok()["stale"], json!([]));
    gateway.consume_next(&ids[1]).await;
}

#[tokio::test]
async fn a_pull_acks_before_it_leases_and_acks_nothing_if_it_is_refused() {
    let gateway = World::new().await.gateway(ORDERED).await;
    let ids = gateway.send_keyed(&["a"; 2]).await;
    let ack = json!([lease(&gateway.pull(1).await[0])]);
    gateway.consume("pull", json!({"ack": ack, "per_key": 0})).await.problem(422, "invalid");
    for (mistake, advice) in
        [(json!(["an id"]), "`message_id` and `lease_id`"), (json!({}), "expected an array")]
    {
        let answer = gateway.consume("pull", json!({"ack": mistake})).await;
        assert!(answer.problem(422, "invalid")["detail"].as_str().unwrap().contains(advice));
    }
    assert_eq!(gateway.message(&ids[0]).await["deliveries"][0]["status"], "processing");

    let answer = gateway.consume("pull", json!({"ack": ack, "wait_seconds": 0})).await.ok();

    assert_eq!(
        (&answer["messages"][0]["message_id"], &answer["stale"]),
        (&json!(ids[1]), &json!([]))
    );
    assert_eq!(gateway.message(&ids[0]).await["status"], "consumed");
}

#[tokio::test]
async fn per_key_gives_a_keys_messages_in_order_and_takes_back_those_behind_a_failure() {
    let world = World::new().await;
    let gateway =
        world.gateway(&format!("{ORDERED}retry = ['0s', '0s', '0s']\nlease = '1h'")).await;
    let ids = gateway.send_keyed(&["a"; 6]).await;
    let four = async || pull_now(&gateway, json!({"max": 100, "per_key": 4})).await;
    let attempts =
        |messages: &[Value]| Value::from_iter(messages.iter().map(|it| it["attempt"].clone()));
    let first = four().await;
    assert_eq!(ids_of(&first), ids[..4]);
    assert!(first.is_sorted_by(|a, b| a["sequence"].as_i64() < b["sequence"].as_i64()));

    gateway.consume("nack", lease(&first[1])).await.ok();
    assert!(four().await.is_empty(), "the first is still being handled");
    gateway.consume("extend", lease(&first[2])).await.problem(409, "stale_attempt");
    gateway.consume("ack", json!({"leases": [lease(&first[0])]})).await.ok();
    let second = four().await;
    assert_eq!(ids_of(&second), ids[1..5]);
    assert_eq!(
        (attempts(&second), &second[1]["sequence"]),
        (json!([2, 1, 1, 1]), &first[2]["sequence"])
    );

    gateway.consume("release", json!({"leases": [lease(&second[0])]})).await.ok();
    assert_eq!(attempts(&four().await), json!([2, 1, 1, 1]));
    let_leases_run_out(&world).await;
    assert_eq!(attempts(&four().await), json!([3, 1, 1, 1]));
}

#[tokio::test]
async fn a_pull_is_filled_by_priority_and_live_messages_go_before_a_backfill() {
    let world = World::new().await;
    let gateway = world.gateway(&PULLED.replace("orders", "old")).await;
    let send = async |priority: u8, count: usize| {
        let event = json!({"routing_key": "order.a", "payload": 1, "priority": priority});
        gateway.post("/events/batch", json!(vec![event; count])).await.ids()
    };
    let past = [send(10, 1000).await, send(10, 1000).await].concat();
    // An event that is still to be published would go to the new subscription by itself.
    world.until_outbox_is_empty().await;
    gateway.reload(PULLED).await;
    assert_eq!(gateway.consume("backfill", json!({})).await.ok()["matched"], past.len());
    let (low, high, middle) = (send(0, 1).await, send(6, 1).await, send(5, 1).await);
    gateway.until_stats(|stats| stats["subscriptions"][1]["depth"] == 2003).await;

    let pulled = pull_now(&gateway, json!({"max": 1000})).await;

    assert_eq!(ids_of(&pulled)[..3], [high, middle, low].concat());
    assert_eq!(
        BTreeSet::from_iter(pulled.iter().map(|it| it["lease_id"].as_str().unwrap())).len(),
        1000
    );
}
