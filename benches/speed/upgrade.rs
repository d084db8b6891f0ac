//! Converts five million messages from format 2, while an instance of that release is still serving.

use std::time::Instant;

use serde_json::json;

use crate::{
    consuming::pulled,
    report::Sample,
    stock,
    support::{World, launch_release, until},
};

const LEASES: usize = 100;
const QUEUED: usize = 20_000;

/// Consumed messages, as format 2 stored them.
const FINISHED: &str = "a AS (
    INSERT INTO ackgate.tracker (id, changed_at, published_at, status, tracked, untracked)
    SELECT id, at, at, 'consumed', '{orders}', '{}' FROM new
), b AS (
    INSERT INTO ackgate.deliveries (message_id, changed_at, consumed_at, attempts, rung, subscription, status, failures)
    SELECT id, at, at, 1, 0, 'orders', 'consumed', '[]' FROM new
)";

/// Its rate is in messages converted. It fails if the old instance takes an event afterwards, or if any open
/// message is lost or handed out twice.
pub async fn measure(world: &World) -> Sample {
    let settings = format!("{}lease = '1h'", pulled());
    let old = launch_release(2, world, &settings).connected().await;
    stock::fill(world, 0..stock::LARGE, "NULL", FINISHED).await;
    let mut open = old.send_many(&["order.created"], LEASES + QUEUED).await;
    world.until_outbox_is_empty().await;
    let leased = Vec::from_iter(old.pull(LEASES).await.iter().map(|it| it["message_id"].clone()));

    let started = Instant::now();
    let mut migrate = world.launch("").spawn(&["migrate"]);
    assert!(migrate.wait().await.unwrap().success());
    let seconds = started.elapsed().as_secs_f64();
    println!(
        "Converted in {seconds:.0} s, or {:.1} s a million",
        seconds * 1e6 / stock::LARGE as f64
    );

    assert_eq!(old.post("/topics/order.late", json!(1)).await.status, 503);
    assert_eq!(old.consume("pull", json!({})).await.status, 503);
    assert_eq!(old.get("/readyz").await.status, 503);
    let new = world.gateway(&settings).await;
    until("the old copies are dropped", async || world.depth("orders").await == Some(0)).await;
    let pulled = new.pull(QUEUED).await.into_iter().map(|it| it["message_id"].clone());
    let mut handed_out =
        Vec::from_iter(pulled.chain(leased.clone()).map(|id| id.as_str().unwrap().to_owned()));
    handed_out.sort();
    open.sort();
    assert!(handed_out == open);
    assert_eq!(new.consume("ack", json!({"message_ids": leased})).await.ok()["unknown"], json!([]));
    assert_eq!(world.count("ackgate.deliveries").await, QUEUED);
    assert_eq!(world.count("ackgate.events").await, stock::LARGE + LEASES + QUEUED);
    Sample { events_per_second: stock::LARGE as f64 / seconds, ..Sample::default() }
}
