//! Events from their 202 to `consumed`, and dead letters back to their queue.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use lapin::options::BasicAckOptions;
use serde::Deserialize;
use serde_json::json;
use tokio::{
    sync::{Semaphore, mpsc},
    task::JoinSet,
    time::sleep,
};

use crate::{
    client::Client,
    load::{self, Load},
    publishing::{ORDERS, settings},
    report::Sample,
    support::{Endpoint, Gateway, World, pause},
};

const PULLERS: usize = 8;
const MINUTE: Duration = Duration::from_secs(60);
/// Senders stay this far ahead of the consumers, so that the load is as much as they can take.
const STEADY_WINDOW: usize = 10_000;
const DEAD_LETTERS: usize = 50_000;

pub fn pulled() -> String {
    format!("{ORDERS}mode = 'pull'\nretry = []\n")
}

/// Pulls 100 at a time and acks them, until dropped.
pub fn pullers(
    gateway: &Gateway,
    on_acked: impl Fn(usize) + Clone + Send + 'static,
) -> JoinSet<()> {
    pullers_of(gateway, &["orders"; PULLERS], on_acked)
}

/// One for each name.
pub fn pullers_of(
    gateway: &Gateway,
    names: &[impl AsRef<str>],
    on_acked: impl Fn(usize) + Clone + Send + 'static,
) -> JoinSet<()> {
    #[derive(Deserialize)]
    struct Pulled {
        messages: Vec<Message>,
    }
    #[derive(Deserialize)]
    struct Message {
        message_id: String,
    }
    let pull = |name: &str| {
        let [to_pull, to_ack] = ["pull", "ack"].map(|call| format!("/subscriptions/{name}/{call}"));
        let (url, on_acked) = (gateway.url.clone(), on_acked.clone());
        async move {
            let mut client = Client::connect(&url).await;
            loop {
                let answer = client.post(&to_pull, "", r#"{"max":100}"#).await;
                let Pulled { messages } = serde_json::from_slice(answer).unwrap();
                let ids: Vec<_> = messages.into_iter().map(|each| each.message_id).collect();
                let ack = json!({"message_ids": ids}).to_string();
                client.post(&to_ack, "", &ack).await;
                on_acked(ids.len());
            }
        }
    };
    names.iter().map(|name| pull(name.as_ref())).collect()
}

pub async fn by_pull(world: &World, load: Load) -> Sample {
    let gateway = world.gateway(&settings("mode = 'pull'")).await;
    let _pullers = pullers(&gateway, drop);
    until_consumed(world, &gateway, load).await
}

pub async fn by_push(world: &World, load: Load) -> Sample {
    let endpoint = Endpoint::new(async |_, _| 204).await;
    let push = format!("mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'", endpoint.url);
    until_consumed(world, &world.gateway(&settings(&push)).await, load).await
}

pub async fn until_consumed(world: &World, gateway: &Gateway, load: Load) -> Sample {
    let sent = load.send_to(&gateway.url).await;
    let backlog = world.count("ackgate.tracker WHERE status <> 'consumed'").await;
    // From the newest end, so that asking costs next to nothing until the very last time.
    let open = "SELECT FROM ackgate.tracker WHERE status <> 'consumed' ORDER BY id DESC LIMIT 1";
    let mut db = world.db().await;
    while sqlx::query(open).fetch_optional(&mut db).await.unwrap().is_some() {
        assert!(sent.started.elapsed().as_secs() < 900, "the queue does not drain");
        pause(100).await;
    }
    Sample {
        peak_mb: Some(gateway.peak_memory_mb()),
        backlog: Some(backlog as f64),
        ..sent.sample()
    }
}

/// Sends, pulls and deletes for some minutes. Prints each minute's rate, and gives the last.
pub async fn steady(world: &World, load: Load, minutes: u32, holds_a_snapshot: bool) -> Sample {
    let gateway = world.gateway(&format!("retention = '15s'\n{}", settings("mode = 'pull'"))).await;
    let mut reader = world.db().await;
    if holds_a_snapshot {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM ackgate.events";
        sqlx::raw_sql(begin).execute(&mut reader).await.unwrap();
    }
    let window = Arc::new(Semaphore::new(STEADY_WINDOW));
    let acked = Arc::new(AtomicUsize::new(0));
    let load = load.sustained(minutes * MINUTE, window.clone());
    let counted = acked.clone();
    let _pullers = pullers(&gateway, move |count| {
        window.add_permits(count);
        counted.fetch_add(count, Relaxed);
    });
    let (sent, rates) = tokio::join!(load.send_to(&gateway.url), async {
        let mut rates = Vec::new();
        for _ in 0..minutes {
            sleep(MINUTE).await;
            rates.push(acked.swap(0, Relaxed) as f64 / MINUTE.as_secs_f64());
            eprintln!("minute {}: {:.0}/s", rates.len(), rates[rates.len() - 1]);
        }
        rates
    });
    let first = rates[0];
    let last = rates[rates.len() - 1];
    let kept = world.count("ackgate.tracker").await;
    println!("Consumed a second, by minute: {rates:.0?}; last to first {:.2}", last / first);
    println!("Retention left {kept} of {} messages\n", sent.events);
    Sample { events_per_second: last, peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() }
}

/// Its latencies run from the POST until an AMQP consumer has the message.
pub async fn arrival(world: &World, url: &str, load: Load) -> Sample {
    let channel = world.channel().await;
    channel.basic_qos(1000, Default::default()).await.unwrap();
    let consume =
        channel.basic_consume("orders".into(), "".into(), Default::default(), Default::default());
    let mut deliveries = consume.await.unwrap();
    let (record, mut ages) = mpsc::unbounded_channel();
    let reader = tokio::spawn(async move {
        while let Some(Ok(delivery)) = deliveries.next().await {
            record.send(load::age(&delivery.data)).unwrap();
            if delivery.delivery_tag % 100 == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
            }
        }
    });
    let sent = load.stamped().send_to(url).await;
    let mut latencies = Vec::new();
    while latencies.len() < sent.events {
        latencies.push(ages.recv().await.unwrap());
    }
    reader.abort();
    sent.sample().with_latencies(latencies)
}

/// One call, timed until the last message is back in its queue.
pub async fn replay(world: &World) -> Sample {
    let gateway = world.gateway(&pulled()).await;
    gateway.send_many(&["order.created"], DEAD_LETTERS).await;
    while world.count("ackgate.tracker WHERE status = 'dead'").await < DEAD_LETTERS {
        gateway
            .consume("pull", json!({"max": 1000, "wait_seconds": 0, "lease_seconds": 0.001}))
            .await
            .ok();
    }
    drop(gateway);
    // A fresh process, so that its peak memory is the replay's.
    let gateway = world.gateway(&pulled()).await;
    let started = Instant::now();
    assert_eq!(
        gateway.post("/replays", json!({"status": "dead"})).await.ok()["matched"],
        DEAD_LETTERS
    );
    world.until_outbox_is_empty().await;
    let events_per_second = DEAD_LETTERS as f64 / started.elapsed().as_secs_f64();
    assert_eq!(world.depth("orders").await, Some(DEAD_LETTERS));
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
