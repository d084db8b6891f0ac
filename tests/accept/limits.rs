//! Hostile sizes get a quick refusal or are served, in bounded memory, while others go on.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use futures_util::future::join_all;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::{
    ORDERS, PULLED,
    accept::sending::gzip,
    support::{
        Consumer, Endpoint, Gateway, Mode, Proxy, Reply, World, heavy_turn,
        inputs::{batch_of_wide_headers, mebibyte, wide_headers},
        socket::{answer, connect, stalled_uploads},
        until,
    },
};

/// For the debug build, whose code alone takes a good part of it.
const MEMORY_CAP_MB: f64 = 250.0;

async fn assert_unharmed(gateway: &Gateway) {
    gateway
        .until_message(&gateway.send("order.ordinary").await, "is published", |message| {
            message["published_at"].is_string()
        })
        .await;
    assert!(gateway.peak_memory_mb() < MEMORY_CAP_MB, "{} MB", gateway.peak_memory_mb());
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

#[tokio::test]
async fn headers_that_are_huge_once_parsed_are_stored_published_pulled_and_listed() {
    const EVENTS: usize = 500;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;

    let ids = gateway.post_raw("/events/batch", &[], batch_of_wide_headers(EVENTS)).await.ids();

    world.until_outbox_is_empty().await;
    assert_eq!(gateway.message(&ids[0]).await["headers"], wide_headers());
    let pulled = gateway.consume("pull", json!({"max": 100})).await.ok();
    assert_eq!(pulled["messages"][99]["headers"], wide_headers());
    assert_eq!(
        gateway.get("/messages?limit=100").await.ok()["messages"][99]["headers"],
        wide_headers()
    );
    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn a_body_of_empty_gzip_members_is_refused_by_name() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let (members, headers) = (gzip(b"").repeat(400_000), [("content-encoding", "gzip")]);

    let refused = gateway.post_raw("/events/batch", &headers, members).await;

    assert!(refused.problem(400, "malformed").to_string().contains("too many members"));
}

#[tokio::test]
async fn a_value_of_the_wrong_kind_is_refused_unread_on_every_route() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let wide = |count| format!("[{}0]", r#"{"a":""},"#.repeat(count));

    for (path, field, count) in [
        ("/subscriptions/orders/nack", "attempt", 900_000),
        ("/subscriptions/orders/pull", "max", 100_000),
        ("/events", "priority", 150_000),
        ("/events", "properties", 150_000),
        ("/discards", "message_ids", 100_000),
    ] {
        let body = format!(r#"{{"{field}": {}}}"#, wide(count));
        gateway.post_raw(path, &[], body).await.problem(422, "invalid");
    }

    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn a_payload_is_in_memory_once_however_many_subscriptions_are_pushing_it() {
    const SUBSCRIPTIONS: usize = 30;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let arrived = Arc::new(AtomicUsize::new(0));
    let counted = arrived.clone();
    let endpoint = Endpoint::new(move |_, _| {
        counted.fetch_add(1, Relaxed);
        std::future::pending()
    });
    let endpoint = endpoint.await;
    let push = format!(
        "mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'\ntimeout = '5m'\n",
        endpoint.url
    );
    let section = |n| format!("[subscriptions.s{n}]\ntopics = ['large']\n{push}");
    let settings = String::from_iter((0..SUBSCRIPTIONS).map(section));
    let gateway = world.launch(&settings).env("AMQP_URL", "amqp://127.0.0.1:1").listening().await;

    for _ in 0..8 {
        gateway.post_raw("/topics/large", &[], mebibyte()).await.id();
    }

    until("all are being pushed", async || arrived.load(Relaxed) == 8 * SUBSCRIPTIONS).await;
    assert!(gateway.peak_memory_mb() < MEMORY_CAP_MB, "{} MB", gateway.peak_memory_mb());
}

#[tokio::test]
async fn endpoints_that_hang_on_large_messages_leave_memory_for_small_ones_elsewhere() {
    const HUNG: usize = 8;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let endpoint = Endpoint::new(|_, _| std::future::pending()).await;
    let push = format!(
        "mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'\ntimeout = '5m'\n",
        endpoint.url
    );
    let section = |n| format!("[subscriptions.s{n}]\ntopics = ['large{n}']\n{push}");
    let settings = String::from_iter((0..HUNG).map(section)) + PULLED;
    let gateway = world.launch(&settings).env("AMQP_URL", "amqp://127.0.0.1:1").listening().await;
    world.sql(&format!("SELECT ackgate.enqueue('large' || n % {HUNG}, to_json(repeat('x', 1048000))) FROM generate_series(1, 80) AS n")).await;
    let leased = "ackgate.deliveries WHERE status = 'processing'";
    until("the memory is taken", async || world.count(leased).await > 25).await;

    for _ in 0..5 {
        gateway.consume_next(&gateway.send("order.small").await).await;
    }

    assert!(world.count(leased).await < 60);
}

#[tokio::test]
async fn large_foreign_messages_for_many_subscriptions_are_read_a_little_at_a_time() {
    const SUBSCRIPTIONS: usize = 12;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let section = |n| format!("[subscriptions.s{n}]\ntopics = ['large']\nmode = 'pull'\n");
    let settings = String::from_iter((0..SUBSCRIPTIONS).map(section));
    world.gateway(&settings).await.terminate().await;
    for _ in 0..20 {
        world.publish("events", "large", None, &mebibyte()).await;
    }

    let gateway = world.gateway(&settings).await;

    world.until_count("ackgate.deliveries", 20 * SUBSCRIPTIONS).await;
    assert!(gateway.peak_memory_mb() < MEMORY_CAP_MB, "{} MB", gateway.peak_memory_mb());
}

#[tokio::test]
async fn stalled_uploads_shut_out_no_small_request_and_make_room_for_large_ones() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;

    let small = stalled_uploads(&gateway, 2100, 15_000).await;
    let large = stalled_uploads(&gateway, 60, 1 << 20).await;

    gateway.consume_next(&gateway.send("order.small").await).await;
    until("a large one is taken", async || {
        let request = gateway.request(reqwest::Method::POST, "/topics/order.large");
        request.body(mebibyte()).send().await.is_ok_and(|answer| answer.status() == 202)
    })
    .await;
    let answers = join_all(small.into_iter().chain(large).map(answer)).await;
    assert!(
        answers.iter().any(|said| said.starts_with("HTTP/1.1 408") && said.contains("too slowly"))
    );
    assert_unharmed(&gateway).await;
}

#[tokio::test]
async fn long_headers_are_taken_but_thousands_that_never_end_take_little_memory() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let long =
        format!("GET /healthz HTTP/1.1\r\nconnection: close\r\ncookie: {}", "x".repeat(31_000));
    assert!(answer(connect(&gateway, &format!("{long}\r\n\r\n")).await).await.contains("200 OK"));

    let mut clients = Vec::new();
    for _ in 0..7000 {
        clients.push(connect(&gateway, &long).await);
    }

    assert_unharmed(&gateway).await;
}
