//! What healing costs, how quickly it refills a queue, and that it leaves slow consumers alone.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    publishing::ORDERS,
    report::{Sample, median},
    stock,
    support::{Gateway, World, pause},
};

const LOST: usize = 1_000_000;
const BEHIND: usize = 100_000;
/// Several times what healing needs to act.
const WATCH_FOR: Duration = Duration::from_secs(75);

pub fn with_receipts() -> String {
    format!("{ORDERS}receipts = true\n")
}

/// From the link coming up until the queue has them all.
async fn until_refilled(world: &World, count: usize) -> (Gateway, Duration) {
    world.delete("queues/VHOST/orders").await;
    let gateway = world.gateway(&with_receipts()).await;
    let started = Instant::now();
    let channel = world.channel().await;
    let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
    let look = || channel.queue_declare("orders".into(), passive, Default::default());
    while (look().await.unwrap().message_count() as usize) < count {
        assert!(started.elapsed().as_secs() < 900, "the queue is not refilled");
        pause(50).await;
    }
    let time = started.elapsed();
    world.until_outbox_is_empty().await;
    assert_eq!(world.depth("orders").await, Some(count));
    (gateway, time)
}

pub async fn refill(world: &World) -> Sample {
    stock::open(world, LOST).await;
    let (gateway, time) = until_refilled(world, LOST).await;
    let events_per_second = LOST as f64 / time.as_secs_f64();
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}

/// Times `/stats` and a small refill, beside whatever the database holds. Leaves nothing open.
pub async fn costs(world: &World) -> [(&'static str, f64); 2] {
    const OPEN: usize = 20_000;
    let gateway = world.gateway(&with_receipts()).await;
    gateway.send_many(&["order.costs"], OPEN).await;
    world.until_outbox_is_empty().await;
    let (mut stats, mut refills) = (Vec::new(), Vec::new());
    for _ in 0..7 {
        // Past the cache, so that it is the counting that is timed.
        pause(1100).await;
        let started = Instant::now();
        gateway.get("/stats").await.ok();
        stats.push(started.elapsed().as_secs_f64() * 1e3);
    }
    drop(gateway);
    for _ in 0..5 {
        refills.push(until_refilled(world, OPEN).await.1.as_secs_f64() * 1e3);
    }
    let tables = [("tracker", "message_id"), ("events", "id")].map(|(table, id)| {
        format!("DELETE FROM ackgate.{table} WHERE {id} IN (SELECT message_id FROM ackgate.deliveries WHERE status <> 'dead');")
    });
    world.sql(&(tables.concat() + "DELETE FROM ackgate.deliveries WHERE status <> 'dead'")).await;
    world.purge("orders").await;
    [("`/stats` with 20,000 open, ms", stats), ("Refilling those, ms", refills)].map(
        |(name, mut times)| {
            times.sort_by(f64::total_cmp);
            (name, median(&times).unwrap())
        },
    )
}

/// Fails if anything is sent again. Its rate is what the consumers took.
pub async fn behind(world: &World) -> Sample {
    // The priority of the backlog, and that of the stream which follows it.
    let cases = [("slow", 4, 4), ("stopped", 4, 4), ("strict", 4, 9), ("lanes", 9, 4)];
    let section = |(name, ..): (&str, u8, u8)| {
        let kind = if name == "strict" { "queue_type = 'classic'\nmax_priority = 10" } else { "" };
        format!(
            "[subscriptions.{name}]\ntopics = ['{name}']\nreceipts = true\nreceipt_timeout = '15s'\n{kind}\n"
        )
    };
    let gateway = world.gateway(&cases.map(section).concat()).await;
    let send = async |name: &str, priority: u8, count: usize| {
        let event = json!({"routing_key": name, "payload": 1, "priority": priority});
        gateway.post("/events/batch", json!(vec![event; count])).await.ids();
    };
    for (name, priority, _) in cases.into_iter().cycle().take(cases.len() * BEHIND / 1000) {
        send(name, priority, 1000).await;
    }
    world.until_outbox_is_empty().await;
    let started = Instant::now();
    let consume = async |(name, _, priority)| {
        let (mut taken, channel) = (0, world.channel().await);
        while started.elapsed() < WATCH_FOR {
            send(name, priority, 10).await;
            pause(100).await;
            if name != "stopped" || taken == 0 {
                let mut ids = Vec::new();
                for _ in 0..9 {
                    let copy =
                        channel.basic_get(name.into(), Default::default()).await.unwrap().unwrap();
                    copy.ack(Default::default()).await.unwrap();
                    ids.extend(copy.properties.message_id().as_ref().map(ToString::to_string));
                }
                gateway
                    .post(&format!("/subscriptions/{name}/ack"), json!({"message_ids": ids}))
                    .await
                    .ok();
                taken += ids.len();
            }
        }
        assert!(world.depth(name).await > Some(BEHIND * 9 / 10));
        assert_eq!(gateway.recovered(name).await, 0, "{name}");
        taken
    };
    let taken: usize = join_all(cases.map(consume)).await.into_iter().sum();
    let events_per_second = taken as f64 / WATCH_FOR.as_secs_f64();
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
