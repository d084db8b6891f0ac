//! Order per key: many keys, a single key, and long lines.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use serde_json::{Value, json};

use crate::{
    client::Client,
    consuming::{pulled, pullers, until_consumed},
    load::{self, Load},
    publishing::settings,
    report::Sample,
    support::{Gateway, World, pause},
};

const KEYS: u32 = 10_000;
const ORDERED: &str = "mode = 'pull'\nordered = true";
const ONE_BY_ONE: usize = 2000;
const BEHIND_A_DEAD_LETTER: usize = 100_000;
const BACKLOG: usize = 1_000_000;

pub async fn many_keys(world: &World, load: Load) -> Sample {
    let gateway = world.gateway(&settings(ORDERED)).await;
    let _pullers = pullers(&gateway, drop);
    until_consumed(world, &gateway, load.with_ordering_keys(KEYS)).await
}

/// The same, beside a key that a dead letter has stopped.
pub async fn beside_a_blocked_key(world: &World, load: Load) -> Sample {
    let gateway = with_lines(world, 1, BEHIND_A_DEAD_LETTER + 1).await;
    let id = gateway.pull(1).await[0]["message_id"].take();
    gateway.consume("nack", json!({"message_id": id, "attempt": 1})).await.ok();
    let blocked = gateway.get("/subscriptions/orders/blocked").await.ok();
    assert_eq!(blocked["keys"][0]["waiting"], BEHIND_A_DEAD_LETTER);
    drop(gateway);
    let gateway = world.gateway(&settings(ORDERED)).await;
    let (_pullers, consumed) = counting_pullers(&gateway);
    let sent = load.with_ordering_keys(KEYS).send_to(&gateway.url).await;
    while consumed.load(Relaxed) < sent.events {
        assert!(sent.started.elapsed().as_secs() < 900, "the other keys do not drain");
        pause(20).await;
    }
    Sample { peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() }
}

/// A fresh gateway, once `count` messages have joined the lines of so many keys.
async fn with_lines(world: &World, keys: usize, count: usize) -> Gateway {
    let settings = format!("{}ordered = true", pulled());
    let mut gateway = world.gateway(&settings).await;
    let payload: Value = serde_json::from_str(&load::payload(512)).unwrap();
    let event = |n: usize| json!({"routing_key": "order.a", "payload": payload, "ordering_key": format!("line-{}", n % keys)});
    for first in (0..count).step_by(1000) {
        gateway
            .post("/events/batch", (first..count.min(first + 1000)).map(event).collect())
            .await
            .ids();
    }
    world.until_outbox_is_empty().await;
    gateway.terminate().await;
    world.gateway(&settings).await
}

pub async fn one_key(world: &World) -> Sample {
    let gateway = with_lines(world, 1, ONE_BY_ONE).await;
    let mut client = Client::connect(&gateway.url).await;
    let started = Instant::now();
    for _ in 0..ONE_BY_ONE {
        let pulled = client.post("/subscriptions/orders/pull", "", "{}").await;
        let id =
            serde_json::from_slice::<Value>(pulled).unwrap()["messages"][0]["message_id"].take();
        client
            .post("/subscriptions/orders/ack", "", &json!({"message_ids": [id]}).to_string())
            .await;
    }
    Sample {
        events_per_second: ONE_BY_ONE as f64 / started.elapsed().as_secs_f64(),
        ..Sample::default()
    }
}

/// What one message of a line needs of the servers, one step after another and with no gateway: a
/// commit for the lease, a commit for the ack, and a way through a quorum queue.
pub async fn round_trips(world: &World) -> Sample {
    world.add_queue("orders", json!({"x-queue-type": "quorum"})).await;
    world.sql("CREATE TABLE steps (n integer)").await;
    let (mut db, channel, payload) = (world.db().await, world.channel().await, load::payload(512));
    let consume =
        channel.basic_consume("orders".into(), "".into(), Default::default(), Default::default());
    let mut deliveries = consume.await.unwrap();
    let persistent = lapin::BasicProperties::default().with_delivery_mode(2);
    let started = Instant::now();
    for _ in 0..ONE_BY_ONE {
        let publish = channel.basic_publish(
            "".into(),
            "orders".into(),
            Default::default(),
            payload.as_bytes(),
            persistent.clone(),
        );
        publish.await.unwrap();
        let delivery = deliveries.next().await.unwrap().unwrap();
        sqlx::query("INSERT INTO steps VALUES (1)").execute(&mut db).await.unwrap();
        delivery.ack(Default::default()).await.unwrap();
        sqlx::query("INSERT INTO steps VALUES (2)").execute(&mut db).await.unwrap();
    }
    Sample {
        events_per_second: ONE_BY_ONE as f64 / started.elapsed().as_secs_f64(),
        ..Sample::default()
    }
}

/// Prints the rate and the peak memory so far for each tenth of the backlog.
pub async fn long_lines(world: &World) -> Sample {
    let gateway = with_lines(world, 10, BACKLOG).await;
    let (_pullers, consumed) = counting_pullers(&gateway);
    let started = Instant::now();
    for tenth in 1..=10 {
        let began = Instant::now();
        while consumed.load(Relaxed) < BACKLOG / 10 * tenth {
            assert!(began.elapsed() < Duration::from_secs(900), "the lines do not drain");
            pause(100).await;
        }
        let rate = (BACKLOG / 10) as f64 / began.elapsed().as_secs_f64();
        println!("Tenth {tenth}: {rate:.0} a second, {:.0} MB", gateway.peak_memory_mb());
    }
    let events_per_second = BACKLOG as f64 / started.elapsed().as_secs_f64();
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}

fn counting_pullers(gateway: &Gateway) -> (tokio::task::JoinSet<()>, Arc<AtomicUsize>) {
    let consumed = Arc::new(AtomicUsize::new(0));
    let counted = consumed.clone();
    let count = move |acked| {
        counted.fetch_add(acked, Relaxed);
    };
    (pullers(gateway, count), consumed)
}
