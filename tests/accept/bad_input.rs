//! Bad input gets a problem that names the cause, and nothing is stored.

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::{Value, json};

use crate::{
    ORDERS,
    accept::sending::gzip,
    support::{World, until},
};

pub fn nested(depth: usize) -> Value {
    (0..depth).fold(json!("[[["), |inner, _| json!([inner]))
}

/// A field, and a value for it that no way in may accept.
pub fn bad_fields() -> Vec<(&'static str, Value)> {
    let mut cases = vec![
        ("routing_key", json!("")),
        ("payload", nested(101)),
        ("exchange", json!("elsewhere")),
        ("priority", json!(11)),
        ("priority", json!(-1)),
        ("delay_seconds", json!(-1)),
        ("delay_seconds", json!(1e10)),
        ("headers", json!({"big": "x".repeat(4094)})),
        ("headers", json!({"n".repeat(256): 1})),
        ("headers", json!({"": 1})),
        ("headers", json!({"deep": nested(17)})),
        ("headers", json!({"many": vec![Value::Null; 2100]})),
        ("headers", json!({"nested": {"": 1}})),
        ("headers", json!({"nested": [u64::MAX]})),
        ("properties", json!({"kind": "a"})),
        ("properties", json!({"type": 1})),
        ("properties", json!({"reply_to": "x".repeat(256)})),
        ("properties", json!(["a"])),
        ("ttl_seconds", json!(0)),
        ("ttl_seconds", json!(1e10)),
        ("headers", json!({"huge": u64::MAX})),
        ("headers", json!(["a"])),
    ];
    for name in [
        "CC",
        "BCC",
        "Ackgate-Attempt",
        "x-death",
        "x-delivery-count",
        "x-first-death-queue",
        "x-delay",
    ] {
        cases.push(("headers", json!({name: "x"})));
    }
    for field in ["routing_key", "correlation_id", "idempotency_key", "ordering_key"] {
        cases.extend(
            ["x".repeat(256), "€".repeat(100), "a\nb".to_owned()]
                .map(|value| (field, json!(value))),
        );
    }
    cases
}

#[tokio::test]
async fn a_bad_field_is_refused_by_name() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let only_in_json = [
        ("routing_key", json!("a\0b")),
        ("routing_key", json!(null)),
        ("priority", json!("high")),
        ("routingKey", json!("order.created")),
        ("deliver_at", json!("01/02/2030")),
        ("deliver_at", json!("2030-01-02T09:00:00")),
        ("headers", json!({"nul": "a\0b"})),
    ];
    let good = json!({"routing_key": "order.created", "payload": nested(100)});
    for (field, value) in bad_fields().into_iter().chain(only_in_json) {
        let mut event = good.clone();
        event[field] = value;

        let alone = gateway.post("/events", event.clone()).await;
        let in_batch = gateway.post("/events/batch", json!([good, event])).await;

        assert!(
            alone.problem(422, "invalid")["field"].as_str().unwrap().starts_with(field),
            "{}",
            alone.text
        );
        assert_eq!(in_batch.problem(422, "invalid")["index"], 1);
    }
    let missing = gateway.post("/events", json!({"routing_key": "a"})).await;
    assert_eq!(missing.problem(422, "invalid")["field"], "payload");
    let huge_headers =
        json!({"routing_key": "a", "payload": 1, "headers": {"a": "x".repeat(200_000)}});
    assert_eq!(
        gateway.post("/events", huge_headers).await.problem(422, "invalid")["field"],
        "headers"
    );
    assert_eq!(
        gateway.post_raw("/topics/a?priorty=1", &[], "1").await.problem(422, "invalid")["field"],
        "priorty"
    );
    gateway.post_raw("/topics/a%00b", &[], "1").await.problem(422, "invalid");
    assert_eq!(world.count("ackgate.events").await, 0);
    gateway.until_status(&gateway.post("/events", good).await.id(), "published").await;
}

#[tokio::test]
async fn a_bad_body_or_route_is_a_problem() {
    let world = World::new().await;
    let gateway = world.gateway("max_payload = '1KiB'").await;
    let event = r#"{"routing_key": "a", "payload": 1}"#;
    let gzipped = [("content-encoding", "gzip")];

    gateway.post_raw("/events", &[], "").await.problem(400, "malformed");
    gateway.post_raw("/events", &[], format!("{event} x")).await.problem(400, "malformed");
    gateway.post_raw("/topics/a", &[], "a=1").await.problem(400, "malformed");
    gateway.post_raw("/events", &gzipped, event).await.problem(400, "malformed");
    gateway.post_raw("/topics/a", &[], &b"\"caf\xe9\""[..]).await.problem(400, "not_utf8");
    gateway.post_raw("/topics/a?correlation_id=%E9", &[], "1").await.problem(400, "not_utf8");
    gateway.post_raw("/events", &[], r#"["a", 1]"#).await.problem(422, "invalid");
    gateway.post_raw("/events/batch", &[], "[]").await.problem(422, "invalid");
    let torn = gateway.post_raw("/events/batch", &[], format!("{event}\n\n{{oops\n{event}")).await;
    assert_eq!(
        (&torn.problem(400, "malformed")["index"], &torn.json["line"]),
        (&json!(1), &json!(3))
    );
    gateway
        .post_raw("/events", &[("content-type", "application/xml")], event)
        .await
        .problem(415, "unsupported_media_type");
    gateway
        .post_raw("/events", &[("content-encoding", "br")], event)
        .await
        .problem(415, "unsupported_media_type");
    gateway.post("/topics/a", json!("x".repeat(1023))).await.problem(413, "too_large");
    gateway.post_raw("/events", &[], vec![b' '; 5_000_000]).await.problem(413, "too_large");
    gateway
        .post_raw("/events/batch", &gzipped, gzip(&vec![b' '; 9_000_000]))
        .await
        .problem(413, "too_large");
    gateway.post_raw("/events/batch", &[], event.repeat(1001)).await.problem(413, "too_large");
    gateway
        .post_raw("/events/batch", &[], format!("[{}]", [event; 1001].join(",")))
        .await
        .problem(413, "too_large");
    gateway.get("/nowhere").await.problem(404, "not_found");
    gateway.get("/messages/42").await.problem(404, "not_found");
    gateway.get(&format!("/messages/{}", uuid::Uuid::now_v7())).await.problem(404, "not_found");
    let wrong_method = gateway.get("/events").await;
    wrong_method.problem(405, "method_not_allowed");
    assert_eq!(wrong_method.headers["allow"], "POST");

    assert_eq!(world.count("ackgate.events").await, 0);
    gateway.post("/topics/a", json!("x".repeat(1022))).await.id();
}

#[tokio::test]
async fn past_the_memory_budget_large_bodies_get_503_and_small_ones_pass() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let large = json!("x".repeat(900_000));
    let mut locker = world.db().await;
    let hold_intake = "BEGIN; LOCK ackgate.events IN SHARE MODE";
    sqlx::raw_sql(hold_intake).execute(&mut locker).await.unwrap();

    let send = |_| gateway.post("/topics/order.large", large.clone());
    let mut answers = FuturesUnordered::from_iter((0..80).map(send));
    let refusal = answers.next().await.unwrap();

    refusal.problem(503, "overloaded");
    assert_eq!(refusal.headers["retry-after"], "1");
    gateway.post("/subscriptions/orders/ack", json!({"message_ids": []})).await.ok();
    drop(locker);
    answers.count().await;
    until("the memory is given back", async || {
        gateway.post("/topics/order.large", large.clone()).await.status == 202
    })
    .await;
}
