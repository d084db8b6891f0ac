//! The load generator.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use rand::distr::{Alphanumeric, SampleString};
use serde_json::json;
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep_until},
};

use crate::{Options, client::Client, report::Sample, support::World};

const PAYLOAD_START: &str = r#"{"data":""#;
const KEY_START: &str = r#"{"ordering_key":""#;
const STAMP_DIGITS: usize = 16;

#[derive(Clone)]
pub struct Load {
    time: Duration,
    connections: u32,
    path: String,
    body: String,
    events_per_request: usize,
    authorization: Option<String>,
    is_keyed: bool,
    /// Where in the body each request gets one of so many numbers, if anywhere.
    choice: Option<(usize, u32)>,
    is_paced: bool,
    paced_per_second: u32,
    is_stamped: bool,
    /// Each request takes a permit, which whoever consumes its event gives back.
    window: Option<Arc<Semaphore>>,
}

pub struct Sent {
    pub events: usize,
    pub started: Instant,
    pub latencies: Vec<Duration>,
}

/// JSON of exactly `bytes` bytes, random so that compression flatters nobody.
pub fn payload(bytes: usize) -> String {
    let data = Alphanumeric.sample_string(&mut rand::rng(), bytes - PAYLOAD_START.len() - 2);
    format!(r#"{PAYLOAD_START}{data}"}}"#)
}

fn clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// How long ago a stamped payload was POSTed.
pub fn age(payload: &[u8]) -> Duration {
    let stamp = str::from_utf8(&payload[PAYLOAD_START.len()..][..STAMP_DIGITS]).unwrap();
    clock() - Duration::from_micros(stamp.parse().unwrap())
}

impl Load {
    pub fn single(options: &Options) -> Self {
        let payload = payload(options.payload_bytes);
        Self {
            time: options.time,
            connections: 256,
            path: "/events".to_owned(),
            body: format!(r#"{{"routing_key":"order.created","payload":{payload}}}"#),
            events_per_request: 1,
            authorization: None,
            is_keyed: false,
            choice: None,
            is_paced: false,
            paced_per_second: options.per_second,
            is_stamped: false,
            window: None,
        }
    }

    pub fn for_management_api(world: &World, options: &Options) -> Self {
        let body = json!({
            "routing_key": "order.created",
            "payload": payload(options.payload_bytes),
            "payload_encoding": "string",
            "properties": {"delivery_mode": 2, "content_type": "application/json"},
        });
        let url = &world.amqp_url;
        let login = format!("{}:{}", url.username(), url.password().unwrap());
        Self {
            path: format!("/api/exchanges/{}/events/publish", &url.path()[1..]),
            body: body.to_string(),
            authorization: Some(format!("Basic {}", BASE64_STANDARD.encode(login))),
            ..Self::single(options)
        }
    }

    pub fn batched(self) -> Self {
        let body = format!("[{}]", vec![self.body; 100].join(","));
        let path = "/events/batch".to_owned();
        Self { connections: 8, events_per_request: 100, path, body, ..self }
    }

    pub fn with_payload(self, payload: &serde_json::Value) -> Self {
        Self {
            body: json!({"routing_key": "order.created", "payload": payload}).to_string(),
            ..self
        }
    }

    pub fn keyed(self) -> Self {
        Self { is_keyed: true, ..self }
    }

    pub fn with_ordering_keys(self, count: u32) -> Self {
        let body = self.body.replacen('{', &format!("{KEY_START}00000000\","), 1);
        Self { choice: Some((KEY_START.len(), count)), body, ..self }
    }

    /// The routing keys are `order.00000000` and those after it.
    pub fn with_topics(self, count: u32) -> Self {
        let at = self.body.find("created").unwrap();
        Self {
            choice: Some((at, count)),
            body: self.body.replacen("created", "00000000", 1),
            ..self
        }
    }

    pub fn crowded(self) -> Self {
        Self { connections: 1024, ..self }
    }

    pub fn paced(self) -> Self {
        Self { is_paced: true, ..self }
    }

    /// Light traffic, with enough connections that a slow answer holds up no later request.
    pub fn trickle(self, per_second: u32) -> Self {
        Self { connections: per_second, paced_per_second: per_second, ..self.paced() }
    }

    pub fn lasting(self, time: Duration) -> Self {
        Self { time, ..self }
    }

    pub fn with_routing_key(self, routing_key: &str) -> Self {
        Self { body: self.body.replacen("order.created", routing_key, 1), ..self }
    }

    pub fn stamped(self) -> Self {
        Self { is_stamped: true, ..self }
    }

    pub fn sustained(self, time: Duration, window: Arc<Semaphore>) -> Self {
        Self { time, window: Some(window), ..self }
    }

    pub async fn send_to(&self, url: &str) -> Sent {
        let clients = join_all((0..self.connections).map(|_| Client::connect(url))).await;
        let started = Instant::now();
        let connections = (0..)
            .zip(clients)
            .map(|(number, client)| tokio::spawn(self.clone().drive(client, number, started)));
        let latencies: Vec<Duration> =
            join_all(connections).await.into_iter().flat_map(Result::unwrap).collect();
        Sent { events: latencies.len() * self.events_per_request, started, latencies }
    }

    async fn drive(mut self, mut client: Client, number: u32, started: Instant) -> Vec<Duration> {
        if let Some(authorization) = self.authorization {
            client.authorization = authorization;
        }
        let gap = Duration::from_secs(1) / self.paced_per_second;
        let mut due = started + gap * number;
        let mut latencies = Vec::new();
        while started.elapsed() < self.time {
            if let Some(window) = &self.window {
                window.acquire().await.unwrap().forget();
            }
            // A paced request that starts late has been waiting since it was due.
            let mut from = Instant::now();
            if self.is_paced {
                if due > from {
                    sleep_until(due).await;
                    from = Instant::now();
                } else {
                    from = due;
                }
                due += gap * self.connections;
            }
            if self.is_stamped {
                let at = self.body.find(PAYLOAD_START).unwrap() + PAYLOAD_START.len();
                let stamp = (clock() - from.elapsed()).as_micros().to_string();
                self.body.replace_range(at..at + STAMP_DIGITS, &stamp);
            }
            if let Some((at, count)) = self.choice {
                let key = format!("{:08}", rand::random_range(..count));
                self.body.replace_range(at..at + key.len(), &key);
            }
            let key = self
                .is_keyed
                .then(|| format!("idempotency-key: {:032x}\r\n", rand::random::<u128>()));
            client.post(&self.path, key.as_deref().unwrap_or_default(), &self.body).await;
            latencies.push(from.elapsed());
        }
        latencies
    }
}

impl Sent {
    /// The rate up to now, so call it once the last event is where it should be.
    pub fn sample(&self) -> Sample {
        let events_per_second = self.events as f64 / self.started.elapsed().as_secs_f64();
        Sample { events_per_second, ..Sample::default() }.with_latencies(self.latencies.clone())
    }
}
