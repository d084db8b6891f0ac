//! What a push says beside its body, and the way that it takes.

use axum::http::HeaderMap;
use lapin::BasicProperties;
use serde_json::json;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use crate::{
    PULLED,
    config::settings::refusal,
    consume::pushing::pushed_to,
    support::{Endpoint, PATIENCE, World},
};

struct Requests(UnboundedReceiver<HeaderMap>);

impl Requests {
    async fn next(&mut self) -> HeaderMap {
        tokio::time::timeout(PATIENCE, self.0.recv()).await.unwrap().unwrap()
    }
}

async fn recording_endpoint() -> (Endpoint, Requests) {
    let (sender, requests) = unbounded_channel();
    let record = move |_, headers| std::future::ready(sender.send(headers).map_or(500, |()| 200));
    (Endpoint::new(record).await, Requests(requests))
}

#[tokio::test]
async fn fixed_and_forwarded_headers_come_along_and_no_sender_can_replace_ours() {
    let world = World::new().await;
    let (endpoint, mut requests) = recording_endpoint().await;
    let more = "headers = { X-Shop = 'north' }\nheaders_env = { Authorization = 'TOKEN' }\nforward_headers = ['Tenant', 'x-*', 'webhook-*', 'ho*']";
    let gateway =
        world.launch(&pushed_to(&endpoint.url, more)).env("TOKEN", "Bearer t\n").connected().await;
    let own = json!({"tenant": 7, "X-Name": "Zoë\r\nevil: 1", "x-shop": "south", "secret": "s", "webhook-id": "mine", "host": "other", "x-b d": 1});

    let id = gateway
        .post("/events", json!({"routing_key": "order.x", "payload": 1, "headers": own}))
        .await
        .id();

    let headers = requests.next().await;
    let expected = [
        ("x-shop", "north"),
        ("authorization", "Bearer t"),
        ("tenant", "7"),
        ("x-name", "Zo%C3%AB%0D%0Aevil: 1"),
        ("webhook-id", &id),
    ];
    for (name, value) in expected {
        assert_eq!(Vec::from_iter(headers.get_all(name)), [value]);
    }
    assert!(!headers.contains_key("secret") && headers["host"] != "other");
    let time = |text: &str| text.parse::<chrono::DateTime<chrono::Utc>>().unwrap();
    let accepted_at = gateway.message(&id).await["accepted_at"].take();
    assert_eq!(
        time(headers["ackgate-accepted-at"].to_str().unwrap()),
        time(accepted_at.as_str().unwrap())
    );
    for line in [
        "headers = { webhook-id = 'a' }",
        "headers = { 'a b' = 'a' }",
        "headers_env = { a = 'UNSET' }",
        "forward_headers = '*-id'",
        "rate_limit = 0",
    ] {
        let error = refusal(&pushed_to(&endpoint.url, line)).await;
        assert!(
            error.contains(&format!(
                ":6: subscriptions.orders.{}:",
                line.split(' ').next().unwrap()
            )),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_foreign_body_comes_with_what_says_how_to_read_it() {
    let world = World::new().await;
    let (endpoint, mut requests) = recording_endpoint().await;
    let gateway = world
        .gateway(&(PULLED.to_owned() + &pushed_to(&endpoint.url, "").replace(".orders", ".pushed")))
        .await;
    let channel = world.channel().await;
    let zipped = BasicProperties::default()
        .with_content_type("application/xml".into())
        .with_content_encoding("gzip".into());

    channel
        .basic_publish("events".into(), "order.x".into(), Default::default(), b"\x1f\x8b", zipped)
        .await
        .unwrap();

    let headers = requests.next().await;
    assert_eq!(
        [&headers["content-type"], &headers["content-encoding"]],
        ["application/xml", "gzip"]
    );
    assert_eq!(
        gateway.pull(1).await[0]["properties"],
        json!({"content_type": "application/xml", "content_encoding": "gzip"})
    );
    world.publish("events", "order.x", Some("theirs"), b"\xff").await;
    let headers = requests.next().await;
    assert_eq!(
        [&headers["content-type"], &headers["ackgate-original-message-id"]],
        ["application/octet-stream", "theirs"]
    );
}

#[tokio::test]
async fn a_push_goes_through_http_proxy_unless_no_proxy_names_its_host_and_logs_in_as_its_url_says()
{
    let ((proxy, mut proxied), (endpoint, mut direct)) =
        tokio::join!(recording_endpoint(), recording_endpoint());
    let url = endpoint.url.as_str().replace("://", "://shop:p%40ss@");
    for (no_proxy, requests) in [("other.example", &mut proxied), ("127.0.0.1", &mut direct)] {
        let world = World::new().await;
        let launch = world
            .launch(&pushed_to(&url, ""))
            .env("HTTP_PROXY", &proxy.url)
            .env("NO_PROXY", no_proxy);
        let gateway = launch.connected().await;

        gateway.send("order.created").await;

        assert_eq!(requests.next().await["authorization"], "Basic c2hvcDpwQHNz");
    }
}
