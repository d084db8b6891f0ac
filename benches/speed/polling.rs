//! Many clients that read as fast as they can, and a sender beside them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use futures_util::future::join_all;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    Options,
    client::Client,
    load::{self, Load},
    publishing::{settings, until_published},
    report::Sample,
    support::{Gateway, World, pause},
};

const MESSAGES: usize = 20_000;
const POSTS_PER_SECOND: u32 = 100;

#[derive(Clone, Copy)]
pub enum Read {
    Health,
    Status,
    ByCorrelationId,
}

pub async fn measure(world: &World, options: &Options, read: Read) -> Sample {
    through(world, &world.gateway(&settings("mode = 'pull'")).await, options, read).await
}

/// The rate is that of the reads, each of one of the latest messages. The latencies are those of the sender's POSTs.
pub async fn through(world: &World, gateway: &Gateway, options: &Options, read: Read) -> Sample {
    let ids = send_and_consume_half(gateway, options).await;
    until_published(world).await;
    let path = |(number, id)| match read {
        Read::Health => "/healthz".to_owned(),
        Read::Status => format!("/messages/{id}"),
        Read::ByCorrelationId => format!("/messages?correlation_id=polled-{number}"),
    };
    let paths = Arc::new(Vec::from_iter(ids.iter().enumerate().map(path)));
    let reads = Arc::new(AtomicUsize::new(0));
    let mut pollers = JoinSet::new();
    for mut client in join_all((0..options.pollers).map(|_| Client::connect(&gateway.url))).await {
        let (paths, reads) = (paths.clone(), reads.clone());
        pollers.spawn(async move {
            loop {
                let path = paths.choose(&mut rand::rng()).unwrap();
                client.get(path).await;
                reads.fetch_add(1, Relaxed);
            }
        });
    }
    pause(1000).await;

    let (started, before) = (Instant::now(), reads.load(Relaxed));
    let sent = Load::single(options).trickle(POSTS_PER_SECOND).send_to(&gateway.url).await;
    let events_per_second = (reads.load(Relaxed) - before) as f64 / started.elapsed().as_secs_f64();
    assert!(pollers.try_join_next().is_none(), "a read has failed");
    pollers.shutdown().await;
    // Another case may use this database.
    until_published(world).await;
    world.sql("DELETE FROM ackgate.deliveries").await;
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() }
}

async fn send_and_consume_half(gateway: &Gateway, options: &Options) -> Vec<String> {
    let mut client = Client::connect(&gateway.url).await;
    let payload: Value = load::payload(options.payload_bytes).parse().unwrap();
    let event = |n| json!({"routing_key": "order.created", "correlation_id": format!("polled-{n}"), "payload": payload});
    let mut ids = Vec::new();
    for first in (0..MESSAGES).step_by(1000) {
        let batch = Value::from_iter((first..first + 1000).map(event)).to_string();
        let answer: Value =
            serde_json::from_slice(client.post("/events/batch", "", &batch).await).unwrap();
        let accepted = answer["messages"].as_array().unwrap().iter();
        ids.extend(accepted.map(|each| each["message_id"].as_str().unwrap().to_owned()));
        let acks = json!({"message_ids": ids[first..first + 500]}).to_string();
        client.post("/subscriptions/orders/ack", "", &acks).await;
    }
    ids
}
