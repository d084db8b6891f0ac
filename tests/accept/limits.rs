//! Hostile sizes get a quick refusal or are served, in bounded memory, while others go on.

use futures_util::future::join_all;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use crate::{
    ORDERS, PULLED,
    accept::sending::gzip,
    support::{Consumer, Gateway, Mode, PATIENCE, Proxy, Reply, World, heavy_turn, until},
};

/// For the debug build, whose code alone takes a good part of it.
const MEMORY_CAP_MB: f64 = 250.0;

async fn connect(gateway: &Gateway, first_bytes: &str) -> TcpStream {
    let mut client = TcpStream::connect(gateway.url.trim_start_matches("http://")).await.unwrap();
    client.write_all(first_bytes.as_bytes()).await.unwrap();
    client
}

/// All that the gateway says until it closes the connection.
async fn answer(mut client: impl AsyncReadExt + Unpin) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(PATIENCE, client.read_to_end(&mut bytes)).await.unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

async fn assert_unharmed(gateway: &Gateway) {
    gateway
        .until_message(&gateway.send("order.ordinary").await, "is published", |message| {
            message["published_at"].is_string()
        })
        .await;
    assert!(gateway.peak_memory_mb() < MEMORY_CAP_MB, "{} MB", gateway.peak_memory_mb());
}

fn mebibyte() -> bytes::Bytes {
    format!("\"{}\"", "x".repeat((1 << 20) - 2)).into()
}

#[tokio::test]
async fn endless_bodies_bombs_and_deep_nesting_are_refused() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let client = connect(
        &gateway,
        "POST /events HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n",
    )
    .await;
    let ((reading, mut writing), chunk) =
        (client.into_split(), format!("10000\r\n{}\r\n", " ".repeat(0x10000)));

    let (said, ()) = tokio::join!(answer(reading), async {
        while writing.write_all(chunk.as_bytes()).await.is_ok() {}
    });

    assert!(said.starts_with("HTTP/1.1 413"), "{said}");
    let gibibyte = gzip(&vec![b' '; 1 << 20]).repeat(1024);
    gateway
        .post_raw("/events/batch", &[("content-encoding", "gzip")], gibibyte)
        .await
        .problem(413, "too_large");
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    for (path, body) in [
        ("/topics/order.x", deep.clone()),
        ("/events", format!(r#"{{"routing_key": "a", "payload": 1, "headers": {{"a": {deep}}}}}"#)),
        ("/events/batch", deep.clone()),
        ("/replays", format!(r#"{{"status": {deep}}}"#)),
    ] {
        gateway.post_raw(path, &[], body).await.problem(422, "invalid");
    }
    // Each of these would be dozens of bytes once parsed.
    let wide = format!("[{}0]", "0,".repeat(4_000_000));
    for (path, body) in [
        (
            "/events/batch",
            format!(r#"{{"routing_key": "a", "payload": 1, "headers": {{"a": {wide}}}}}"#),
        ),
        ("/replays", format!(r#"{{"a": {wide}}}"#)),
    ] {
        assert!(matches!(gateway.post_raw(path, &[], body).await.status, 413 | 422));
    }
    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn slow_and_idle_clients_are_let_go_and_hold_nobody_up() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let world = World::new().await;
    let gateway = world.gateway(&format!("idle_timeout = '15s'\n{ORDERS}")).await;
    let slow_headers = connect(&gateway, "POST /events HTTP/1.1\r\nhost: local").await;
    let slow_body =
        connect(&gateway, "POST /events HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{")
            .await;
    let mut idle = Vec::new();
    for _ in 0..5000 {
        idle.push(connect(&gateway, "").await);
    }

    assert_unharmed(&gateway).await;

    assert_eq!(
        (answer(slow_headers).await, answer(idle.remove(0)).await),
        (String::new(), String::new())
    );
    assert!(answer(slow_body).await.starts_with("HTTP/1.1 408"));
}

#[tokio::test]
async fn five_hundred_large_events_at_once_are_served_or_told_to_retry() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let payload = mebibyte();
    let send = |_| {
        gateway.request(reqwest::Method::POST, "/topics/order.large").body(payload.clone()).send()
    };

    let (answers, ()) = tokio::join!(join_all((0..500).map(send)), async {
        drop(gateway.send("order.small").await)
    });

    let count =
        |status| answers.iter().flatten().filter(|answer| answer.status() == status).count();
    assert!(count(202) > 0 && count(202) + count(503) == answers.iter().flatten().count());
    assert_eq!(world.count("ackgate.events").await, count(202) + 1);
    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn a_backlog_of_large_messages_is_relayed_pushed_and_read_a_little_at_a_time() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let push = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    proxy.cut();
    let gateway = world
        .launch(&format!("{}concurrency = 1000", push.settings))
        .env("AMQP_URL", &proxy.url)
        .listening()
        .await;
    let id = gateway.post_raw("/topics/order.large", &[], mebibyte()).await.id();
    world.sql("SELECT ackgate.enqueue('order.large', to_json(repeat('x', 1048000))) FROM generate_series(2, 150)").await;

    proxy.heal();

    world.until_count("ackgate.messages WHERE status = 'consumed'", 150).await;
    let request =
        format!("GET /messages/{id}/payload HTTP/1.1\r\nhost: localhost\r\n\r\n").repeat(8);
    let mut not_reading = join_all((0..300).map(|_| connect(&gateway, &request))).await;
    // The gateway lets go of a client that reads nothing for 15 s, which on a slow machine comes before
    // these have filled its memory for answers. So more keep coming.
    until("reading is refused", async || {
        not_reading.extend(join_all((0..5).map(|_| connect(&gateway, &request))).await);
        gateway.get(&format!("/messages/{id}/payload")).await.json["code"] == "overloaded"
    })
    .await;
    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn a_pull_of_large_messages_is_cut_short() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    world.sql("SELECT ackgate.enqueue('order.large', to_json(repeat('x', 1048000))) FROM generate_series(1, 12)").await;
    world.until_outbox_is_empty().await;

    let pulled = gateway.consume("pull", json!({"max": 1000})).await.ok();

    assert!((1..=5).contains(&pulled["messages"].as_array().unwrap().len()));
}
