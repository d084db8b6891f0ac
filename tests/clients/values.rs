//! Scenarios that try the cases in `values.toml`, which explains its fields.

use base64::prelude::*;
use serde::Deserialize;
use serde_json::json;

use super::{program, pushes::Recorder};
use crate::{
    PULLED,
    consume::pushing::pushed_to,
    support::{Running, World, eventually},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cases {
    send: Vec<Case>,
    send_bytes: Vec<Case>,
    receive: Vec<Case>,
    receive_bytes: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    python: Option<String>,
    typescript: Option<String>,
    error: Option<String>,
    #[serde(default)]
    pulled: Vec<String>,
    envelope: Option<String>,
    cloud_event: Option<String>,
    published: Option<String>,
    gives: Option<String>,
    #[serde(default)]
    pull_only: bool,
}

fn cases() -> Cases {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts/clients/values.toml");
    toml::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

/// The cases that the client's language can express, each with its expression.
fn for_client<'a>(client: &str, cases: &'a [Case]) -> Vec<(&'a str, &'a Case)> {
    let with_expression = |case: &'a Case| {
        let expression = if client == "typescript" { &case.typescript } else { &case.python };
        Some((expression.as_deref()?, case))
    };
    let found = Vec::from_iter(cases.iter().filter_map(with_expression));
    assert!(!found.is_empty());
    found
}

/// The expression's value as text, or `error: ` and what it raised.
async fn evaluate(evaluator: &mut Running, expression: &str) -> String {
    evaluator.tell(expression).await;
    evaluator.line().await
}

async fn try_sending(client: &str, cases: &[Case]) {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let mut evaluator = program(client, &gateway.url, &["evaluate"]).start();
    let (mut stored, mut failures) = (0, Vec::new());

    for (expression, case) in for_client(client, cases) {
        let mut outcome = evaluate(&mut evaluator, expression).await;
        if !outcome.starts_with("error: ") {
            stored += 1;
            outcome = eventually("it is pulled", async || {
                let answer = gateway.consume("pull", json!({"lease_seconds": 3600})).await.text;
                answer.contains("message_id").then_some(answer)
            })
            .await;
        }
        let is_right = match (outcome.strip_prefix("error: "), &case.error) {
            (Some(error), Some(expected)) => error.contains(expected),
            (None, None) => {
                !case.pulled.is_empty() && case.pulled.iter().all(|part| outcome.contains(part))
            }
            _ => false,
        };
        failures.extend((!is_right).then(|| format!("{expression} gave {outcome}")));
    }

    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(world.count("ackgate.events").await, stored);
}

pub async fn a_value_is_sent_exactly_or_refused_by_name(client: &str) {
    try_sending(client, &cases().send).await;
}

pub async fn bytes_are_sent_as_they_are(client: &str) {
    try_sending(client, &cases().send_bytes).await;
    try_receiving(client, &cases().receive_bytes).await;
}

pub async fn a_value_is_received_exactly_by_pull_and_by_push(client: &str) {
    try_receiving(client, &cases().receive).await;
}

async fn try_receiving(client: &str, cases: &[Case]) {
    let (world, mut recorder) = (World::new().await, Recorder::new().await);
    let pushed = pushed_to(&recorder.endpoint.url, "").replace(".orders]", ".pushed]");
    let gateway = world.gateway(&format!("{PULLED}{pushed}")).await;
    let mut evaluator = program(client, &gateway.url, &["evaluate"]).start();
    let mut failures = Vec::new();

    for (expression, case) in for_client(client, cases) {
        if let Some(envelope) = case.envelope.clone() {
            gateway.post_raw("/events", &[], envelope).await.id();
        } else if let Some(event) = case.cloud_event.clone() {
            let headers = [("content-type", "application/cloudevents+json")];
            assert_eq!(gateway.post_raw("/cloudevents", &headers, event).await.status, 202);
        } else {
            let body = BASE64_STANDARD.decode(case.published.as_ref().unwrap()).unwrap();
            world.publish("events", "order.a", None, &body).await;
        }
        let ways = [("pull", String::new()), ("push", recorder.next().await)];
        for (way, argument) in ways.iter().take(if case.pull_only { 1 } else { 2 }) {
            let mut outcome = evaluate(&mut evaluator, &format!("receive_{way}({argument})")).await;
            if !outcome.starts_with("error: ") {
                outcome = evaluate(&mut evaluator, expression).await;
            }
            if Some(&outcome) != case.gives.as_ref() {
                failures.push(format!("{way}: {expression} gave {outcome}, not {:?}", case.gives));
            }
        }
    }

    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
