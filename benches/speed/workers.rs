//! The clients' workers, each beside a bare loop of pull and ack in its language.

use std::time::Instant;

use serde_json::{Value, json};

use crate::{
    Options,
    consuming::pulled,
    load,
    report::Sample,
    support::{Program, World, pause, until},
};

/// More than a worker gets through in one second, for each message that it handles at a time.
const BACKLOG_PER_SECOND: usize = 400;

/// The worker's rate on a backlog, from its first ack on.
pub async fn measure(world: &World, options: &Options, program: &str, kind: &str) -> Sample {
    let gateway = world.gateway(&pulled()).await;
    let payload: Value = load::payload(options.payload_bytes).parse().unwrap();
    let batch = json!(vec![json!({"routing_key": "order.a", "payload": payload}); 1000]);
    let per_second = (BACKLOG_PER_SECOND * options.concurrency).min(12_000);
    let backlog = per_second * (options.time.as_secs() as usize + 1);
    for _ in 0..backlog.div_ceil(1000) {
        gateway.post("/events/batch", batch.clone()).await.ids();
    }
    world.until_outbox_is_empty().await;
    let script =
        format!("benches/speed/workers/worker.{}", if program == "node" { "mjs" } else { "py" });
    let worker = Program::new(program, &[&script, kind, &options.concurrency.to_string()]);
    let _worker = worker.env("ACKGATE_URL", &gateway.url).start();
    let consumed = async || gateway.metric("consumed_total").await.unwrap();
    until("it has begun", async || consumed().await > 0.0).await;

    let (before, started) = (consumed().await, Instant::now());
    pause(options.time.as_millis() as u64).await;
    let after = consumed().await;

    assert!(after < backlog as f64, "the backlog ran out");
    Sample {
        events_per_second: (after - before) / started.elapsed().as_secs_f64(),
        ..Sample::default()
    }
}
