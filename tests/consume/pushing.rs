//! Push: what each kind of answer leads to. `examples.rs` checks the signature.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::sync::Semaphore;

use crate::support::{Endpoint, Gateway, Proxy, World, pause, until};

pub fn pushed_to(url: impl std::fmt::Display, more: &str) -> String {
    format!(
        "[subscriptions.orders]\ntopics = ['order.*']\nmode = 'push'\nurl = '{url}'\nsecret_env = 'PUSH_SECRET'\n{more}"
    )
}

#[tokio::test]
async fn an_endpoint_that_cannot_be_reached_uses_no_attempt() {
    let world = World::new().await;
    let not_listening = tokio::net::TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let unused_port = not_listening.local_addr().unwrap();
    let mut refused = world
        .gateway(&pushed_to(format!("http://{unused_port}"), "retry = []\noutage_limit = '0s'"))
        .await;
    refused.send_many(&["order.created"], 20).await;
    let detail = refused.until_state("failing").await["detail"].take();
    assert!(detail.as_str().unwrap().contains("refused"), "{detail}");
    refused.terminate().await;
    let endpoint = Endpoint::new(async |_, _| 200).await;

    let _gateway = world.gateway(&pushed_to(&endpoint.url, "retry = []\nconcurrency = 1")).await;

    world
        .until_count("ackgate.delivery_states WHERE status = 'consumed' AND attempts = 1", 20)
        .await;
}

#[tokio::test]
async fn a_message_that_gets_503_while_others_succeed_uses_its_attempts() {
    let world = World::new().await;
    let endpoint = Endpoint::new(
        async |attempt: crate::support::Attempt, _| {
            if attempt.routing_key == "order.poison" { 503 } else { 200 }
        },
    )
    .await;
    let gateway = world.gateway(&pushed_to(&endpoint.url, "retry = ['10ms']")).await;

    let poison = gateway.send("order.poison").await;

    until("it is dead", async || {
        gateway.until_status(&gateway.send("order.fine").await, "consumed").await;
        gateway.message(&poison).await["status"] == "dead"
    })
    .await;
}

#[tokio::test]
async fn a_redirect_or_a_timeout_is_a_failure() {
    let world = World::new().await;
    let endpoint =
        Endpoint::new(async |attempt: crate::support::Attempt, _| match attempt.number {
            1 => 307,
            _ => std::future::pending().await,
        })
        .await;
    let gateway =
        world.gateway(&pushed_to(&endpoint.url, "retry = ['10ms']\ntimeout = '3s'")).await;

    let message = gateway.until_status(&gateway.send("order.created").await, "dead").await;

    let failures = &message["deliveries"][0]["failures"];
    assert_eq!(failures[0]["error"], "HTTP 307");
    assert_eq!(failures[1]["error"], "no answer within 3s");
}

#[tokio::test]
async fn concurrency_is_bounded_and_a_stop_hands_back_what_is_unfinished() {
    let world = World::new().await;
    let calls = Arc::new(AtomicUsize::new(0));
    let gate = Arc::new(Semaphore::new(0));
    let (counted, awaited) = (calls.clone(), gate.clone());
    let endpoint = Endpoint::new(move |_, _| {
        counted.fetch_add(1, SeqCst);
        let gate = awaited.clone();
        async move { gate.acquire().await.map_or(200, |_| 500) }
    })
    .await;
    let proxy = Proxy::to(&endpoint.url).await;
    let settings = pushed_to(&proxy.url, "retry = []\nconcurrency = 5");
    let mut gateway = world.gateway(&settings).await;
    gateway.send_many(&["order.created"], 30).await;
    until("five are in progress", async || calls.load(SeqCst) == 5).await;
    pause(500).await;
    assert_eq!((calls.load(SeqCst), proxy.connections()), (5, 5));

    assert!(gateway.terminate().await.success());

    gate.close();
    let _successor = world.gateway(&settings).await;
    world
        .until_count("ackgate.delivery_states WHERE status = 'consumed' AND attempts = 1", 30)
        .await;
}

#[tokio::test]
async fn a_subscription_that_nobody_pushes_for_is_not_ok() {
    let world = World::new().await;
    let endpoint = Endpoint::new(async |_, _| 200).await;
    let settings = pushed_to(&endpoint.url, "");
    let says = async |gateway: &Gateway, words: &str| {
        let stats = gateway
            .until_stats(|stats| stats["subscriptions"][0]["state"] == "misconfigured")
            .await;
        assert!(stats["subscriptions"][0]["detail"].as_str().unwrap().contains(words), "{stats}");
    };
    let pushing = world.gateway(&settings).await;

    let older = world.gateway(crate::PULLED).await;

    assert!(older.log().contains(r#"mode from \"push\" to"#), "{}", older.log());
    says(&pushing, "recorded the mode pull").await;
    let id = pushing.send("order.created").await;
    assert_eq!(pushing.pull(1).await[0]["message_id"], id);
    drop(pushing);
    drop(world.gateway(&settings).await);
    says(&world.gateway("").await, "no other instance is pushing").await;
}
