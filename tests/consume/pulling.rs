//! Pull: leases, acks and duplicates.

use serde_json::json;

use crate::{ORDERS, PULLED, support::World};

#[tokio::test]
async fn any_instance_takes_any_call() {
    let world = World::new().await;
    let (one, other) = (world.gateway(PULLED).await, world.gateway(PULLED).await);
    let event = json!({"routing_key": "order.paid", "payload": [1], "headers": {"a": 1}, "correlation_id": "c", "priority": 7});

    let (pulled, sent) = tokio::join!(
        one.consume("pull", json!({"wait_seconds": 80})),
        other.post("/events", event.clone())
    );

    let message = pulled.ok()["messages"][0].take();
    let id = sent.id();
    for field in ["routing_key", "payload", "correlation_id", "priority"] {
        assert_eq!(message[field], event[field]);
    }
    assert_eq!(
        (&message["message_id"], &message["attempt"], &message["headers"]["a"]),
        (&json!(id), &json!(1), &json!(1))
    );
    assert_eq!(other.message(&id).await["deliveries"][0]["status"], "processing");
    let extended = other
        .consume("extend", json!({"message_id": id, "attempt": 1, "lease_seconds": 3600}))
        .await
        .ok();
    assert!(extended["lease_expires_at"].as_str() > message["lease_expires_at"].as_str());
    let stranger = uuid::Uuid::now_v7();
    for _ in 0..2 {
        assert_eq!(
            other.consume("ack", json!({"message_ids": [id, stranger]})).await.ok(),
            json!({"unknown": [stranger]})
        );
    }
    let message = one.message(&id).await;
    assert_eq!(message["status"], "consumed");
    assert!(message["deliveries"][0]["consumed_at"].is_string());
}

#[tokio::test]
async fn a_lease_that_runs_out_is_a_failure_but_a_late_ack_still_counts() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = ['10ms']")).await;
    let id = gateway.send("order.created").await;
    let expire = async || world.sql("UPDATE ackgate.deliveries SET due_at = now()").await;
    gateway.pull(1).await;

    expire().await;

    assert_eq!(gateway.pull(1).await[0]["attempt"], 2);
    for action in ["nack", "extend"] {
        gateway
            .consume(action, json!({"message_id": id, "attempt": 1}))
            .await
            .problem(409, "stale_attempt");
    }
    expire().await;
    let message = gateway.until_status(&id, "dead").await;
    assert_eq!(message["deliveries"][0]["failures"][1]["error"], "the lease ran out");
    gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    assert_eq!(gateway.message(&id).await["status"], "consumed");
}

#[tokio::test]
async fn a_duplicate_of_a_leased_or_consumed_message_is_dropped() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let id = gateway.post_raw("/topics/order.created", &[], "1").await.id();
    gateway.pull(1).await;

    for _leased_then_consumed in 0..2 {
        world.publish("events", "order.created", Some(&id), b"1").await;
        let next = gateway.send("order.created").await;

        assert_eq!(gateway.pull(1).await[0]["message_id"], next);
        gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    }
    assert_eq!(gateway.message(&id).await["deliveries"][0]["attempts"], 1);
}

#[tokio::test]
async fn an_instance_that_nobody_pulls_from_strands_nothing() {
    let world = World::new().await;
    let (left, used) = (world.gateway(PULLED).await, world.gateway(PULLED).await);
    left.send_many(&["order.created"], 20).await;

    left.pull(5).await;

    assert_eq!(used.pull(15).await.len(), 15);
}

#[tokio::test]
async fn a_bad_call_is_refused_by_name() {
    let world = World::new().await;
    let gateway = world.gateway(&(PULLED.to_owned() + &ORDERS.replace("orders", "plain"))).await;
    let id = uuid::Uuid::now_v7();
    for (action, body, field) in [
        ("pull", json!({"max": 0}), "max"),
        ("pull", json!({"wait_seconds": -1}), "wait_seconds"),
        ("pull", json!({"lease_seconds": 0}), "lease_seconds"),
        ("pull", json!({"wait": 1}), "wait"),
        ("ack", json!({"message_ids": ["42"]}), "message_ids[0]"),
        ("nack", json!({"message_id": id}), "attempt"),
    ] {
        assert_eq!(gateway.consume(action, body).await.problem(422, "invalid")["field"], field);
    }
    gateway
        .consume("nack", json!({"message_id": id, "attempt": 1}))
        .await
        .problem(404, "not_found");
    gateway.post("/subscriptions/nobody/pull", json!({})).await.problem(404, "not_found");
    gateway.post("/subscriptions/plain/pull", json!({})).await.problem(409, "wrong_mode");
}

#[tokio::test]
async fn leases_are_released_and_extended_together_and_the_stale_ones_are_named() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = []")).await;
    let ids = gateway.send_many(&["order.created"], 3).await;
    let pulled = gateway.pull(3).await;
    assert_eq!(pulled[0]["accepted_at"], gateway.message(&ids[0]).await["accepted_at"]);
    let leases = |attempts: [i32; 3]| {
        Vec::from_iter(
            ids.iter()
                .zip(attempts)
                .map(|(id, attempt)| json!({"message_id": id, "attempt": attempt})),
        )
    };

    let released = gateway.consume("release", json!({"leases": leases([1, 2, 2])})).await.ok();
    let extended = gateway
        .consume("extend", json!({"leases": leases([1, 1, 1]), "lease_seconds": 7200}))
        .await
        .ok();

    assert_eq!((&released["stale"], &extended["stale"]), (&json!(ids[1..]), &json!(ids[..1])));
    assert_eq!(world.count("ackgate.deliveries WHERE due_at > now() + '1h'").await, 2);
    let again = gateway.pull(1).await.remove(0);
    assert_eq!((&again["message_id"], &again["attempt"]), (&json!(ids[0]), &json!(1)));
    assert_eq!(
        gateway.consume("extend", json!({"message_id": ids[0]})).await.problem(422, "invalid")["field"],
        "attempt"
    );
}

#[tokio::test]
async fn a_nack_may_name_its_own_delay_which_uses_an_attempt() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = ['1h']")).await;
    let id = gateway.send("order.created").await;
    let nack = async |attempt| {
        gateway
            .consume("nack", json!({"message_id": id, "attempt": attempt, "delay_seconds": 1.5}))
            .await
            .ok()
    };
    gateway.pull(1).await;
    let nacked_at = std::time::Instant::now();

    nack(1).await;

    assert_eq!(gateway.pull(1).await[0]["attempt"], 2);
    assert!(nacked_at.elapsed().as_millis() >= 1500);
    nack(2).await;
    assert_eq!(gateway.message(&id).await["status"], "dead");
}

#[tokio::test]
async fn events_that_are_stored_together_are_pulled_as_they_were_sent_whatever_their_idempotency_keys()
 {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    // Events that expire are stored by another statement than plain ones.
    for (batch, ttl) in [None, Some(3600)].into_iter().enumerate() {
        let event = |n| {
            json!({"routing_key": "order.paid", "payload": 5 * batch + n, "ttl_seconds": ttl,
                "idempotency_key": format!("{}-{batch}", 9 - n)})
        };
        let events = Vec::from_iter((0..5).map(event));
        assert_eq!(gateway.post("/events/batch", events.into()).await.status, 202);
    }

    let pulled = gateway.pull(10).await;

    assert_eq!(
        json!(Vec::from_iter(pulled.iter().map(|each| &each["payload"]))),
        json!(Vec::from_iter(0..10))
    );
}
