//! Stats, metrics and traces.

use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::{
    ORDERS, PULLED,
    consume::pushing::pushed_to,
    maintain::replays::dead_letters,
    support::{Endpoint, Proxy, World, eventually, until},
};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const TRACEPARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[tokio::test]
async fn stats_say_what_is_stuck_and_why() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(PULLED).env("AMQP_URL", &proxy.url).connected().await;
    let other = world.gateway(PULLED).await;
    let ids = dead_letters(&other, &["timeout", "", "timeout", "mended"]).await;
    other.consume("ack", json!({"message_ids": [ids[3]]})).await.ok();
    world.sql("SELECT ackgate.enqueue('order.x', '1'), ackgate.enqueue('a', '1'), ackgate.enqueue('a', '1', delay_seconds => 900)").await;

    let totals = json!({"accepted": 7, "published": 5, "consumed": 1});
    let stats = gateway
        .until_stats(|stats| {
            stats["totals"] == totals
                && stats["unroutable"] == 1
                && stats["subscriptions"][0]["depth"] == 1
        })
        .await;
    assert_eq!(
        (&stats["backlog"], &stats["scheduled"], &stats["broker"]["state"]),
        (&json!(0), &json!(1), &json!("up"))
    );
    assert_eq!(
        (&stats["subscriptions"][0]["dead"], &stats["subscriptions"][0]["state"]),
        (&json!(3), &json!("ok"))
    );
    let groups = gateway.get("/stats/dead-letters").await.ok()["groups"].take();
    assert_eq!(
        (&groups[0]["error"], &groups[0]["count"], &groups[1]["error"]),
        (&json!("timeout"), &json!(2), &json!("no reason was given"))
    );

    drop(other);
    // A try at this one that met the cut link would make it `pending`.
    gateway.post("/discards", json!({"routing_key": "a", "status": "unroutable"})).await.ok();
    proxy.cut();
    gateway.until_logged("no link to the broker").await;
    gateway.send_many(&["order.created"], 3).await;
    let stats = gateway
        .until_stats(|stats| {
            stats["backlog"] == 3 && stats["oldest_pending_seconds"].as_f64() > Some(1.0)
        })
        .await;
    assert_eq!(
        (&stats["broker"]["state"], &stats["subscriptions"][0]["state"]),
        (&json!("down"), &json!("ok"))
    );
}

#[tokio::test]
async fn a_paused_subscription_shows_its_cause() {
    let world = World::new().await;
    let endpoint = Endpoint::new(async |_, _| 429).await;
    let gateway = world.gateway(&pushed_to(&endpoint.url, "")).await;

    gateway.send("order.created").await;

    let stats = gateway.until_stats(|stats| stats["subscriptions"][0]["state"] == "paused").await;
    assert_eq!(stats["subscriptions"][0]["detail"], "HTTP 429");
}

#[tokio::test]
async fn metrics_have_bounded_labels_and_outlast_postgres() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.database_url).await;
    let gateway = world.launch(PULLED).env("DATABASE_URL", &proxy.url).connected().await;
    let id = dead_letters(&gateway, &["bad"]).await.remove(0);
    gateway.message(&id).await;
    gateway.get("/wp-admin").await;
    world.until_outbox_is_empty().await;

    let metrics = gateway.get("/metrics").await.text;

    for line in [
        "ackgate_accepted_total 1",
        "ackgate_published_total 1",
        r#"ackgate_attempts_total{outcome="dead",subscription="orders"} 1"#,
        r#"ackgate_dead_letters{subscription="orders"} 1"#,
        r#"ackgate_http_requests_total{route="/messages/{id}",status="200"} 1"#,
        "ackgate_broker_up 1",
    ] {
        assert!(metrics.lines().any(|each| each == line), "{line} is not in {metrics}");
    }
    assert!(!metrics.contains(&id) && !metrics.contains("wp-admin"));
    proxy.cut();
    until("it says so", async || {
        gateway.get("/metrics").await.text.contains("ackgate_database_up 0")
    })
    .await;
}

#[tokio::test]
async fn a_traceparent_is_handed_on_to_pull_and_push() {
    let world = World::new().await;
    let pushed = Arc::new(Mutex::new(None));
    let seen = pushed.clone();
    let endpoint = Endpoint::new(move |_, headers| {
        *seen.lock().unwrap() =
            Some(["traceparent", "tracestate"].map(|name| headers[name].clone()));
        async { 200 }
    })
    .await;
    let gateway = world
        .gateway(&(PULLED.to_owned() + &pushed_to(&endpoint.url, "").replace(".orders", ".pushed")))
        .await;

    let trace = [("traceparent", TRACEPARENT), ("tracestate", "shop=a:1,rojo=2")];
    gateway.post_raw("/topics/order.x", &trace, "1").await.id();

    assert_eq!(gateway.pull(1).await[0]["headers"], serde_json::Value::from_iter(trace));
    assert_eq!(
        eventually("it is pushed", async || pushed.lock().unwrap().take()).await,
        trace.map(|(_, value)| value)
    );
}

#[tokio::test]
async fn spans_are_exported_within_the_senders_trace() {
    let world = World::new().await;
    let exported = Arc::new(Mutex::new(Vec::new()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let sink = exported.clone();
    let collector = format!("http://{}", listener.local_addr().unwrap());
    let collect =
        axum::routing::post(async move |body: bytes::Bytes| sink.lock().unwrap().extend(body));
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/v1/traces", collect)).into_future(),
    );
    let launch = world
        .launch(PULLED)
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector)
        .env("OTEL_BSP_SCHEDULE_DELAY", "50");
    let gateway = launch.env("OTEL_SERVICE_NAME", "front-gate").connected().await;

    gateway.post_raw("/topics/order.x", &[("traceparent", TRACEPARENT)], "1").await.id();

    let handed_on = gateway.pull(1).await[0]["headers"]["traceparent"].as_str().unwrap().to_owned();
    assert!(handed_on.contains(TRACE_ID) && handed_on != TRACEPARENT);
    let ids = [TRACE_ID, "b7ad6b7169203331", &handed_on[36..52]].map(|id| hex::decode(id).unwrap());
    let expected = ["accept", "publish", "deliver", "front-gate"]
        .map(str::as_bytes)
        .into_iter()
        .chain(ids.iter().map(Vec::as_slice));
    for part in expected {
        until("the spans are exported", async || {
            exported.lock().unwrap().windows(part.len()).any(|bytes| bytes == part)
        })
        .await;
    }
}

#[tokio::test]
async fn a_stopping_instance_adds_its_last_counts_to_the_totals() {
    let world = World::new().await;
    let mut gateway = world.gateway(ORDERS).await;

    gateway.send_many(&["order.created"], 3).await;
    gateway.terminate().await;

    assert_eq!(world.count("ackgate.totals WHERE accepted = 3").await, 1);
}
