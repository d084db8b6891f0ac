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
use serde::{Deserialize, Serialize};
use serde_json::{json, value::RawValue};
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

pub const PULLERS: usize = 8;
const MINUTE: Duration = Duration::from_secs(60);
/// Senders stay this far ahead of the consumers, so that the load is as much as they can take.
const STEADY_WINDOW: usize = 10_000;
const DEAD_LETTERS: usize = 50_000;

pub fn pulled() -> String {
    format!("{ORDERS}mode = 'pull'\nretry = []\n")
}

/// Pulls 100 at a time, and acks them in the next pull, until dropped.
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
    let pull = |name: &str| {
        let (url, name, on_acked) = (gateway.url.clone(), name.to_owned(), on_acked.clone());
        async move {
            let mut puller = Puller::connect(&url, &name, 100, 1).await;
            loop {
                // A pull may wait long after its acks are recorded, so they count when they are sent.
                let count = puller.pull().await;
                on_acked(count);
            }
        }
    };
    names.iter().map(|name| pull(name.as_ref())).collect()
}

#[derive(Deserialize, Serialize)]
struct Lease {
    message_id: String,
    lease_id: String,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    result: Option<&'static RawValue>,
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    events: Option<&'static RawValue>,
}

#[derive(Serialize)]
struct Request {
    max: usize,
    per_key: usize,
    ack: Vec<Lease>,
}

pub struct Puller {
    client: Client,
    path: String,
    next: Request,
}

impl Puller {
    pub async fn connect(url: &str, subscription: &str, max: usize, per_key: usize) -> Self {
        let (path, next) = (
            format!("/subscriptions/{subscription}/pull"),
            Request { max, per_key, ack: Vec::new() },
        );
        Self { client: Client::connect(url).await, path, next }
    }

    /// Acks what the last pull gave, and says how many this one gives.
    pub async fn pull(&mut self) -> usize {
        #[derive(Deserialize)]
        struct Pulled {
            messages: Vec<Lease>,
            stale: Vec<String>,
        }
        let answer =
            self.client.post(&self.path, "", &serde_json::to_string(&self.next).unwrap()).await;
        let Pulled { messages, stale } = serde_json::from_slice(answer).unwrap();
        assert!(stale.is_empty());
        self.next.ack = messages;
        self.next.ack.len()
    }

    /// Adds these to each ack of the next pull.
    pub fn finish_with(&mut self, result: &'static RawValue, events: &'static RawValue) {
        for lease in &mut self.next.ack {
            (lease.result, lease.events) = (Some(result), Some(events));
        }
    }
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

pub async fn until_nothing_is_open(world: &World) {
    // From the newest end, so that asking costs next to nothing until the very last time.
    let open = "(SELECT FROM ackgate.deliveries ORDER BY message_id DESC LIMIT 1)
        UNION ALL (SELECT FROM ackgate.outbox ORDER BY message_id DESC LIMIT 1)";
    let (started, mut db) = (Instant::now(), world.db().await);
    while sqlx::query(open).fetch_optional(&mut db).await.unwrap().is_some() {
        assert!(started.elapsed().as_secs() < 900, "the queue does not drain");
        pause(25).await;
    }
}

/// The clock stops when every event is both consumed and confirmed. Prints what each then keeps on disk.
pub async fn until_consumed(world: &World, gateway: &Gateway, load: Load) -> Sample {
    let first_id = uuid::Uuid::now_v7();
    let sent = load.send_to(&gateway.url).await;
    let backlog = world.count("ackgate.deliveries").await;
    until_nothing_is_open(world).await;
    let mut db = world.db().await;
    let sample = sent.sample();
    let consumed = format!("ackgate.messages WHERE id > '{first_id}' AND status = 'consumed'");
    assert_eq!(world.count(&consumed).await, sent.events);
    if world
        .count(&format!(
            "(SELECT FROM ackgate.events WHERE id < '{first_id}' ORDER BY id DESC LIMIT 1) AS older"
        ))
        .await
        == 0
    {
        let kept = "SELECT (pg_total_relation_size('ackgate.events') + pg_total_relation_size('ackgate.tracker')
            - sum(length(payload))) / count(*) FROM ackgate.events";
        let kept: i64 = sqlx::query_scalar(kept).fetch_one(&mut db).await.unwrap();
        eprintln!("A consumed event keeps {kept} bytes beyond its payload");
    }
    Sample { peak_mb: Some(gateway.peak_memory_mb()), backlog: Some(backlog as f64), ..sample }
}

/// Sends, pulls and deletes for some minutes. Prints each minute's rate, and gives the last.
pub async fn steady(world: &World, load: Load, minutes: u32, holds_a_snapshot: bool) -> Sample {
    let settings = settings(&format!("mode = 'pull'\nordered = {holds_a_snapshot}"));
    let gateway = world.gateway(&format!("retention = '15s'\n{settings}")).await;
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
            let size = sqlx::query_scalar("SELECT pg_database_size(current_database()) / 1000000");
            let size: i64 = size.fetch_one(&mut world.db().await).await.unwrap();
            eprintln!("minute {}: {:.0}/s, {size} MB on disk", rates.len(), rates[rates.len() - 1]);
        }
        rates
    });
    let first = rates[0];
    let last = rates[rates.len() - 1];
    let kept = world.count("ackgate.events").await;
    println!("Consumed a second, by minute: {rates:.0?}; last to first {:.2}", last / first);
    println!("Retention left {kept} of {} messages\n", sent.events);
    Sample { events_per_second: last, peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() }
}

/// Its latencies run from the POST until an AMQP consumer has the message.
pub async fn arrival(world: &World, url: &str, load: Load) -> Sample {
    arrival_in("orders", world, url, load).await
}

pub async fn arrival_in(queue: &str, world: &World, url: &str, load: Load) -> Sample {
    let channel = world.channel().await;
    channel.basic_qos(1000, Default::default()).await.unwrap();
    let consume =
        channel.basic_consume(queue.into(), "".into(), Default::default(), Default::default());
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

/// One call, timed until the last message can be leased again.
pub async fn replay(world: &World) -> Sample {
    let gateway = world.gateway(&pulled()).await;
    gateway.send_many(&["order.created"], DEAD_LETTERS).await;
    while world.count("ackgate.deliveries WHERE status = 'dead'").await < DEAD_LETTERS {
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
    let events_per_second = DEAD_LETTERS as f64 / started.elapsed().as_secs_f64();
    assert_eq!(world.count("ackgate.deliveries WHERE status = 'queued'").await, DEAD_LETTERS);
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
