//! Scenarios of an endpoint that takes pushes.

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use base64::prelude::*;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
    time::timeout,
};

use super::program;
use crate::{
    consume::pushing::pushed_to,
    support::{Attempt, Endpoint, PATIENCE, PUSH_SECRET, Program, World},
};

/// Keeps each push, so that a client can be asked to verify it.
pub struct Recorder {
    pub endpoint: Endpoint,
    pushes: UnboundedReceiver<Value>,
}

impl Recorder {
    pub async fn new() -> Self {
        let (keep, pushes) = unbounded_channel();
        let endpoint = Endpoint::new(move |attempt: Attempt, headers: HeaderMap| {
            let text = |(name, value): (&HeaderName, &HeaderValue)| {
                (name.as_str().to_uppercase(), value.to_str().unwrap().to_owned())
            };
            let headers = Value::from_iter(headers.iter().map(text));
            keep.send(json!([PUSH_SECRET, headers, BASE64_STANDARD.encode(attempt.payload)]))
                .unwrap();
            std::future::ready(204)
        })
        .await;
        Self { endpoint, pushes }
    }

    /// The secret, the headers and the body in base64, as a JSON array.
    pub async fn next(&mut self) -> String {
        timeout(PATIENCE, self.pushes.recv()).await.unwrap().unwrap().to_string()
    }
}

pub async fn a_push_is_verified_as_by_the_standards_own_library(client: &str) {
    let mut recorder = Recorder::new().await;
    let gateway = World::new().await.gateway(&pushed_to(&recorder.endpoint.url, "")).await;
    let id = gateway.post_raw("/topics/order.a?ordering_key=é%25", &[], r#"[ "Zoë" ]"#).await.id();
    let push = recorder.next().await;

    let printed = program(client, &gateway.url, &["verify", &push]).output().await;

    assert_eq!(printed.parse::<Value>().unwrap(), json!([id, ["Zoë"], "é%", 1]));
    let standard = "import base64, json, sys, standardwebhooks
secret, headers, body = json.loads(sys.argv[1])
print(standardwebhooks.Webhook(secret).verify(base64.b64decode(body), headers))";
    assert_eq!(Program::new("python3", &["-c", standard, &push]).output().await, "['Zoë']");
}
