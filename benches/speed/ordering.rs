//! Order per key: many keys, a single key, and long lines.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    client::Client,
    consuming::{Puller, pulled, pullers, until_consumed},
    load::{self, Load},
    publishing::settings,
    report::Sample,
    support::{Gateway, Launch, World, launch_release, pause},
};

pub const KEYS: u32 = 10_000;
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
    with_lines_of(|settings| world.launch(settings), world, keys, count).await
}

async fn with_lines_of(
    launch: impl Fn(&str) -> Launch,
    world: &World,
    keys: usize,
    count: usize,
) -> Gateway {
    let settings = format!("{}ordered = true", pulled());
    let mut gateway = launch(&settings).connected().await;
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
    launch(&settings).connected().await
}

/// One worker takes `per_key` at a time, and acks them in its next pull.
pub async fn one_key(world: &World, per_key: usize) -> Sample {
    let count = ONE_BY_ONE * per_key.min(25);
    let gateway = with_lines(world, 1, count + 1).await;
    let mut puller = Puller::connect(&gateway.url, "orders", per_key, per_key).await;
    let (started, mut pulled) = (Instant::now(), 0);
    while pulled <= count {
        pulled += puller.pull().await;
    }
    Sample {
        events_per_second: count as f64 / started.elapsed().as_secs_f64(),
        ..Sample::default()
    }
}

/// The same with release 0.2.0, which needs a call for each ack.
pub async fn one_key_before(world: &World) -> Sample {
    let gateway =
        with_lines_of(|settings| launch_release(2, world, settings), world, 1, ONE_BY_ONE).await;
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
