//! `GET /messages`

use serde_json::json;

use crate::{
    PULLED,
    maintain::replays::dead_letters,
    support::{Gateway, World},
};

/// Every page's ids, oldest first.
async fn listed(gateway: &Gateway, query: &str) -> Vec<String> {
    let mut ids = Vec::new();
    let mut cursor = String::new();
    loop {
        let page = gateway.get(&format!("/messages?{query}{cursor}")).await.ok();
        ids.extend(
            page["messages"]
                .as_array()
                .unwrap()
                .iter()
                .map(|each| each["message_id"].as_str().unwrap().to_owned()),
        );
        let Some(next) = page["next_cursor"].as_str() else {
            return ids.into_iter().rev().collect();
        };
        cursor = format!("&cursor={next}");
    }
}

#[tokio::test]
async fn each_filter_finds_its_messages() {
    let world = World::new().await;
    let gateway =
        world.gateway(&format!("{PULLED}[subscriptions.audit]\ntopics = ['order.*']")).await;
    let dead = dead_letters(&gateway, &["a timeout", "bad"]).await;
    let send = async |path: &str| gateway.post_raw(path, &[], "1").await.id();
    let open = send("/topics/order.paid?correlation_id=Zo%C3%AB+1&wait=published").await;
    let scheduled = send("/topics/order.paid?delay_seconds=3600&idempotency_key=k").await;
    let batch = gateway
        .post_raw(
            "/events/batch",
            &[("idempotency-key", "b")],
            r#"{"routing_key": "x", "payload": 1}"#,
        )
        .await
        .ids();
    gateway.until_status(&batch[0], "unroutable").await;
    let moment = gateway.message(&open).await["accepted_at"].as_str().unwrap().to_owned();

    for (query, expected) in [
        ("limit=2", vec![&dead[0], &dead[1], &open, &scheduled, &batch[0]]),
        ("status=dead&limit=1", vec![&dead[0], &dead[1]]),
        ("status=dead&subscription=audit", vec![]),
        ("status=published&subscription=orders", vec![&open]),
        ("subscription=audit", vec![&dead[0], &dead[1], &open]),
        ("status=scheduled", vec![&scheduled]),
        ("status=pending", vec![]),
        ("status=unroutable", vec![&batch[0]]),
        ("routing_key=order.paid", vec![&open, &scheduled]),
        ("correlation_id=Zo%C3%AB%201", vec![&open]),
        ("idempotency_key=k", vec![&scheduled]),
        ("idempotency_key=b", vec![&batch[0]]),
        ("error=time", vec![&dead[0]]),
        (&format!("since={moment}&routing_key=order.paid"), vec![&open, &scheduled]),
        (&format!("until={moment}"), vec![&dead[0], &dead[1]]),
    ] {
        assert_eq!(Vec::from_iter(&listed(&gateway, query).await), expected, "{query}");
    }
    for (query, field) in [
        ("stauts=dead", "stauts"),
        ("status=lost", "status"),
        ("since=yesterday", "since"),
        ("cursor=x", "cursor"),
        ("limit=0", "limit"),
    ] {
        assert_eq!(
            gateway.get(&format!("/messages?{query}")).await.problem(422, "invalid")["field"],
            field
        );
    }
}

#[tokio::test]
async fn a_page_that_finds_nothing_still_leads_on() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let needle = gateway.send("order.rare").await;
    world.sql("SELECT ackgate.enqueue('order.common', '1', delay_seconds => 3600) FROM generate_series(1, 10500)").await;

    let first = gateway.get("/messages?routing_key=order.rare").await.ok();

    assert_eq!(first["messages"], json!([]));
    assert_eq!(listed(&gateway, "routing_key=order.rare").await, [needle]);
}
