//! Input as people and their languages write it works like clean input.

use serde_json::json;

use crate::{PULLED, support::World};

#[tokio::test]
async fn an_event_and_a_pull_take_loose_forms_as_the_clean_ones() {
    let world = World::new().await;
    let gateway = world
        .gateway(&format!(
            "{}queue_type = 'Quorum'\nretry = ['1h']",
            PULLED.replace("'pull'", "'PULL'")
        ))
        .await;
    for (field, given, clean) in [
        ("headers", json!([]), json!({})),
        ("priority", json!(5.0), json!(5)),
        ("priority", json!("5"), json!(5)),
        ("correlation_id", json!(42), json!("42")),
        ("idempotency_key", json!(43), json!("43")),
        ("deliver_at", json!("2130-01-01T00:00:00+0000"), json!("2130-01-01T00:00:00Z")),
        ("deliver_at", json!("2130-01-01 01:00:00.5+01"), json!("2130-01-01T00:00:00.500Z")),
    ] {
        let id = gateway
            .post("/events", json!({"routing_key": "other", "payload": 1, field: given}))
            .await
            .id();
        assert_eq!(gateway.message(&id).await[field], clean, "{given}");
    }
    for (field, given) in [
        ("priority", json!(5.5)),
        ("priority", json!("")),
        ("correlation_id", json!(4.2)),
        ("correlation_id", json!(1e30)),
    ] {
        let answer =
            gateway.post("/events", json!({"routing_key": "a", "payload": 1, field: given})).await;
        assert_eq!(answer.problem(422, "invalid")["field"], field);
    }
    world.sql("SELECT ackgate.enqueue('order.x', '1', headers => '[]')").await;
    let id = gateway.post("/topics/order.x?priority=4.0&wait=Published", json!(2)).await.id();

    assert_eq!(
        gateway.consume("pull", json!([])).await.ok()["messages"].as_array().unwrap().len(),
        1
    );
    gateway.consume("pull", json!({"max": "1", "wait_seconds": "20"})).await.ok();
    gateway.consume("nack", json!({"message_id": id, "attempt": 1.0, "retry": "False"})).await.ok();
    assert_eq!(gateway.get("/messages?status=DEAD").await.ok()["messages"][0]["message_id"], id);
    assert_eq!(
        gateway
            .post(
                "/discards",
                json!({"status": "unroutable", "correlation_id": 42, "dry_run": "true"})
            )
            .await
            .ok()["matched"],
        1
    );
}

#[tokio::test]
async fn a_secret_may_be_wrapped_or_in_either_alphabet_and_otherwise_says_what_is_wrong() {
    let world = World::new().await;
    let launch = |secret: &str| {
        world
            .launch("[webhooks.a]\nprovider = 'Standard'\nsecret_env = 'SECRET'")
            .env("SECRET", secret)
    };

    for secret in ["whsec_YW-_bmQ", "whsec_YWJj\nZGVm\r\n", "abcdefg"] {
        launch(secret).listening().await;
    }

    let error = launch("hunter2!").error(&["serve"]).await;
    assert!(error.contains("printf %s SECRET | base64") && !error.contains("hunter2"), "{error}");
}

#[tokio::test]
async fn a_list_offers_only_its_own_filters_and_the_log_says_who_changed_what() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;

    let answer = gateway.get("/messages?state=dead").await;
    gateway.post("/replays", json!({"routing_key": "order.a"})).await.ok();

    let detail = answer.problem(422, "invalid")["detail"].as_str().unwrap();
    assert!(detail.contains("status") && !detail.contains("message_ids"), "{detail}");
    gateway.until_logged(r#""by":"anonymous","selector":"{\"routing_key\":\"order.a\"}""#).await;
}
