//! Scenarios of a producer.

use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;

use super::{assert_each_answer_is_its_own, link_to, program};
use crate::{
    PULLED,
    http::access::make_key,
    support::{Endpoint, World, until},
};

pub async fn each_event_is_stored_once_and_consumed_through_faults(client: &str) {
    let world = World::new().await;
    let settings = format!("{PULLED}lease = '5s'\nretry = {:?}", ["10ms"; 10]);
    let mut gateway = world.gateway(&settings).await;
    let link = link_to(&gateway).await;
    let mut producer = program(client, &link.url, &["send"]).start();
    let mut worker = program(client, &link.url, &["work", "100"]).start();

    for (first, fault) in [(0, "none"), (2500, "cut"), (5000, "kill"), (7500, "stop")] {
        if matches!(fault, "cut" | "kill") {
            // An event is stored, and its sender never hears so.
            link.hold_answers();
        }
        producer.tell(&first.to_string()).await;
        until("it has begun", async || world.count("ackgate.events").await > first).await;
        if fault == "kill" {
            drop(gateway);
            gateway = world.gateway(&settings).await;
            link.lead_to(&gateway.url.parse().unwrap());
        }
        if fault == "stop" {
            worker.terminate();
            worker.rest().await;
            worker = program(client, &link.url, &["work", "100"]).start();
        } else if fault != "none" {
            link.cut();
            link.heal();
        }
        assert_eq!(producer.line().await, "sent");
    }

    world.until_count("ackgate.messages WHERE status = 'consumed'", 10_000).await;
    assert_eq!(world.count("(SELECT DISTINCT payload FROM ackgate.events) AS each").await, 10_000);
    assert_eq!(world.count("ackgate.events").await, 10_000);
}

pub async fn errors_are_typed_a_rate_limit_is_waited_out_and_an_unknown_status_passes(
    client: &str,
) {
    let (key, settings) = make_key("shop --publish # --rate-limit 10").await;
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}{settings}")).await;
    let (link, nowhere) = (link_to(&gateway).await, link_to(&gateway).await);
    link.replace(b"\"scheduled\"", b"\"something\"");
    nowhere.cut();

    let calls = program(client, &link.url, &["calls", nowhere.url.as_str()]);
    calls.env("ACKGATE_KEY", format!(" {key}\n")).output().await;

    assert_eq!(world.count("ackgate.events").await, 16);
}

pub async fn threads_and_event_loops_each_get_their_own_answers(client: &str) {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;

    let answers = program(client, &gateway.url, &["share"]).output().await;

    assert_each_answer_is_its_own(&world, &answers, 400).await;
}

/// The URL of a server that is no gateway and says 200 to everything, and the logins it has seen.
async fn other_server() -> (String, Arc<Mutex<Vec<String>>>, Endpoint) {
    let logins = Arc::<Mutex<Vec<String>>>::default();
    let seen = logins.clone();
    // hyper closes a connection whose body is left unread, which would fail the client's next call.
    let answer = async move |headers: HeaderMap, _: bytes::Bytes| {
        let login = headers.get("authorization").map(|value| value.to_str().unwrap().to_owned());
        seen.lock().unwrap().extend(login);
        r#"{"ok": true}"#
    };
    let server = Endpoint::serving(axum::Router::new().fallback(answer)).await;
    (server.url.origin().ascii_serialization(), logins, server)
}

pub async fn a_200_from_another_server_is_no_success(client: &str) {
    let (url, _, _server) = other_server().await;

    let codes = program(client, url, &["mistaken"]).output().await;

    assert_eq!(codes, "unexpected_answer unexpected_answer unexpected_answer");
}

pub async fn a_login_in_the_url_is_sent_and_never_shown(client: &str) {
    let (url, logins, _server) = other_server().await;
    let with = |login: &str| url.replace("//", &format!("//{login}@"));
    let show = async |url, key: &str| {
        let shown = program(client, url, &["show"]).env("ACKGATE_KEY", key).output().await;
        assert!(!shown.contains("s3cret"), "{shown}");
        shown
    };

    assert!(show(with("ann:s3cret%2F"), "").await.contains("unexpected_answer"));
    assert_eq!(logins.lock().unwrap()[0], "Basic YW5uOnMzY3JldC8=");

    assert!(show(url.clone(), "s3cret").await.contains("unexpected_answer"));
    assert!(show(with("ann:s3cret"), "s3cret").await.contains("not both"));
    // With a bare slash in the password, the login reads as a host and a port.
    for login in ["ann:s3cret/", "127.0.0.1:1/s3cret"] {
        assert!(show(with(login), "").await.contains("percent-encode"));
    }
}
