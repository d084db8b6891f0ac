//! The inputs that take the most memory, each on an instance of its own.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use crate::{
    client::Client,
    consuming::pulled,
    report::Sample,
    support::{
        Endpoint, Gateway, World,
        inputs::{batch_of_wide_headers, mebibyte},
        pause,
        socket::{connect, stalled_uploads},
    },
};

const FLOOD_FOR: Duration = Duration::from_secs(5);
const CONNECTIONS: usize = 9500;
/// Nearly as many as an instance lets wait for long.
const WAITING: usize = 5050;

/// Sends the body again and again over so many connections.
async fn flood(gateway: &Gateway, path: &str, body: Bytes, connections: usize) {
    let started = Instant::now();
    let send = async |_| {
        while started.elapsed() < FLOOD_FOR {
            let answer = gateway.request(Method::POST, path).body(body.clone()).send().await;
            // The gateway may hang up on a body that it has refused.
            match answer.map_or(503, |answer| answer.status().as_u16()) {
                202 => {}
                503 => pause(200).await,
                status => panic!("{status}"),
            }
        }
    };
    join_all((0..connections).map(send)).await;
}

async fn pull_all(gateway: &Gateway, subscription: &str) {
    let path = format!("/subscriptions/{subscription}/pull");
    let pull = async || {
        gateway
            .post(&path, json!({"max": 1000, "wait_seconds": 1, "lease_seconds": 600}))
            .await
            .ok()
    };
    while pull().await["messages"] != json!([]) {}
}

fn hundred(section: &str) -> String {
    String::from_iter(
        (0..100)
            .map(|n| format!("[subscriptions.s{n}]\ntopics = ['large']\nretry = []\n{section}")),
    )
}

/// Prints a line for each input, and gives the highest.
pub async fn measure(world: &World) -> Sample {
    let mut peaks = Vec::new();
    let mut note = async |input: &str, gateway: Gateway| {
        peaks.push(gateway.peak_memory_mb());
        println!("| {input} | {:.0} MB |", gateway.peak_memory_mb());
        drop(gateway);
        world
            .sql("TRUNCATE ackgate.events, ackgate.outbox, ackgate.deliveries, ackgate.tracker")
            .await;
    };
    let large_batch =
        format!(r#"{{"routing_key":"order.a","payload":"{}"}}"#, "x".repeat(8300)).repeat(1000);
    for (input, path, body, connections) in [
        (
            "Batches whose headers are lists of 880 objects",
            "/events/batch",
            batch_of_wide_headers(1000).into(),
            2,
        ),
        ("Batches of 8 MiB from 32 connections", "/events/batch", large_batch.into(), 32),
        ("Payloads of 1 MiB from 500 connections", "/topics/order.a", mebibyte(), 500),
    ] {
        let gateway = world.gateway(&pulled()).await;
        let pullers = join_all((0..4).map(|_| pull_all(&gateway, "orders")));
        tokio::join!(flood(&gateway, path, body, connections), pullers);
        world.until_outbox_is_empty().await;
        note(input, gateway).await;
    }

    let gateway = world.gateway(&pulled()).await;
    let stalled = stalled_uploads(&gateway, CONNECTIONS, 15_000).await;
    pause(3000).await;
    note("9,500 stalled uploads of 15 KB", gateway).await;
    drop(stalled);

    let gateway = world.gateway(&pulled()).await;
    let head = format!("GET /healthz HTTP/1.1\r\ncookie: {}", "x".repeat(31_000));
    let mut unfinished = Vec::new();
    for _ in 0..CONNECTIONS {
        unfinished.push(connect(&gateway, &head).await);
    }
    pause(1000).await;
    note("9,500 unfinished headers of 31 KB", gateway).await;
    drop(unfinished);

    let gateway = world.gateway(&pulled()).await;
    let waiting = wait_on_every_connection(&gateway).await;
    flood(&gateway, "/topics/order.a?delay_seconds=600", mebibyte(), 200).await;
    drop(waiting);
    note("5,050 requests that wait, beside payloads of 1 MiB", gateway).await;

    let endpoint = Endpoint::new(async |_, _| {
        pause(5000).await;
        204
    });
    let endpoint = endpoint.await;
    let push = format!("mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'\n", endpoint.url);
    let gateway = world.gateway(&hundred(&push)).await;
    for _ in 0..10 {
        gateway.post_raw("/topics/large", &[], mebibyte()).await.id();
    }
    world.until_count("ackgate.deliveries", 0).await;
    note("Ten payloads of 1 MiB to 100 push subscriptions that take 5 s", gateway).await;

    let gateway = world.gateway(&hundred("mode = 'pull'\n")).await;
    for _ in 0..5 {
        gateway.post_raw("/topics/large", &[], mebibyte()).await.id();
        world.publish("events", "large", None, &mebibyte()).await;
    }
    world.until_count("ackgate.deliveries", 1000).await;
    join_all((0..100).map(async |n| pull_all(&gateway, &format!("s{n}")).await)).await;
    note("The same to 100 pull subscriptions, half of them published by others", gateway).await;
    Sample { peak_mb: peaks.into_iter().reduce(f64::max), ..Sample::default() }
}

/// Each connection first carries a body of 16 KB. Then some wait for a status, and the others for a message.
async fn wait_on_every_connection(gateway: &Gateway) -> tokio::task::JoinSet<()> {
    let mut waiting = tokio::task::JoinSet::new();
    let padded = format!("{{\"message_ids\": []}}{}", " ".repeat(16_000));
    for number in 0..WAITING {
        let mut client = Client::connect(&gateway.url).await;
        client.post("/subscriptions/orders/ack", "", &padded).await;
        let (path, body) = match number {
            ..5000 => ("/topics/order.later?delay_seconds=600&wait=consumed&timeout=120", "1"),
            _ => ("/subscriptions/orders/pull", r#"{"wait_seconds": 120}"#),
        };
        waiting.spawn(async move { drop(client.post(path, "", body).await.to_vec()) });
    }
    waiting
}
