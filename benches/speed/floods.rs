//! Healthy subscriptions beside a flood of 100,000, or beside changes to the topology.

use std::time::Duration;

use chrono::{TimeDelta, Utc};
use futures_util::{StreamExt, stream};
use lapin::options::BasicNackOptions;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    consuming::arrival_in,
    load::{self, Load},
    publishing::{ORDERS, until_published},
    report::Sample,
    support::{Gateway, World, pause},
};

const FLOOD: usize = 100_000;
const HEALTHY_PER_SECOND: u32 = 20;
/// Long enough for each flood to pass through the outbox once.
const WATCHED_FOR: Duration = Duration::from_secs(20);
/// The flood's topics begin as the healthy ones do, which is the harder case.
const OTHERS: &str = "
[subscriptions.ordered]
topics = ['order.keyed.*']
ordered = true
receipts = true
[subscriptions.flooded]
topics = ['order.flood.*']
receipts = true
retry = ['1s', '1s']
";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Flood {
    Posted,
    Due,
    Enqueued,
    Retried,
    Replayed,
    Refused,
    Nacked,
    Unroutable,
    /// Pauses, and new subscriptions.
    Changes,
}

/// In batches of 1,000 over four connections. `fields` are added to each envelope.
async fn post(gateway: &Gateway, fields: Value) {
    let mut event = json!({"routing_key": "order.flood.a", "payload": load::payload(512).parse::<Value>().unwrap()});
    event.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let batch = bytes::Bytes::from(json!(vec![event; 1000]).to_string());
    let send = async |_| {
        assert_eq!(gateway.post_raw("/events/batch", &[], batch.clone()).await.status, 202)
    };
    stream::iter(0..FLOOD / 1000).for_each_concurrent(4, send).await;
}

async fn reject_all(world: &World) {
    let channel = world.channel().await;
    channel.basic_qos(1000, Default::default()).await.unwrap();
    let consume =
        channel.basic_consume("flooded".into(), "".into(), Default::default(), Default::default());
    let mut deliveries = consume.await.unwrap();
    while let Some(Ok(delivery)) = deliveries.next().await {
        if delivery.delivery_tag % 100 == 0 {
            delivery.nack(BasicNackOptions { multiple: true, requeue: false }).await.unwrap();
        }
    }
}

impl Flood {
    async fn prepare(self, world: &World, gateway: &Gateway) {
        match self {
            Self::Due => {
                let due_at = Utc::now() + TimeDelta::seconds(10);
                post(gateway, json!({"deliver_at": due_at})).await;
                let wait = (due_at - Utc::now()).to_std().expect("they are all stored in time");
                tokio::time::sleep(wait.saturating_sub(Duration::from_secs(1))).await;
            }
            // Retries of this priority wait in the outbox.
            Self::Retried | Self::Replayed => {
                post(gateway, json!({"priority": 3})).await;
                until_published(world).await;
            }
            Self::Refused => {
                let rights = json!({"exchange": "events", "write": "^(order.created|order.keyed|ackgate-)", "read": ".*"});
                world.manage(Method::PUT, "topic-permissions/VHOST/ackgate", rights).await;
            }
            Self::Nacked => world.set_policy("^flooded$", json!({"max-length": 10})).await,
            Self::Posted | Self::Enqueued | Self::Unroutable | Self::Changes => {}
        }
    }

    async fn release(self, world: &World, gateway: &Gateway) {
        match self {
            Self::Due => {}
            Self::Enqueued => {
                let payload = load::payload(512);
                world.sql(&format!("SELECT ackgate.enqueue('order.flood.a', '{payload}') FROM generate_series(1, {FLOOD})")).await;
            }
            Self::Retried => reject_all(world).await,
            Self::Replayed => {
                let all = json!({"status": "published", "subscription": "flooded"});
                assert_eq!(gateway.post("/replays", all).await.ok()["matched"], FLOOD);
            }
            Self::Posted | Self::Refused | Self::Nacked => post(gateway, json!({})).await,
            Self::Unroutable => post(gateway, json!({"routing_key": "order.mis.spelt"})).await,
            Self::Changes => {
                let mut settings = [ORDERS, OTHERS].concat();
                for number in 0..10 {
                    for call in ["pause", "resume"] {
                        gateway
                            .post(&format!("/subscriptions/pulled/{call}"), json!({}))
                            .await
                            .ok();
                        pause(500).await;
                    }
                    settings += &format!("[subscriptions.new{number}]\ntopics = ['new']\n");
                    gateway.reload(&[&settings, PULLED].concat()).await;
                }
            }
        }
    }
}

const PULLED: &str = "[subscriptions.pulled]\ntopics = ['pulled']\nmode = 'pull'\n";

/// The latencies run from the POST to an AMQP consumer. They are those of the plain subscription or the
/// ordered one, whichever has the longest.
pub async fn measure(world: &World, load: Load, flood: Flood) -> Sample {
    let gateway = world.gateway(&[ORDERS, OTHERS, PULLED].concat()).await;
    flood.prepare(world, &gateway).await;
    let load = load.trickle(HEALTHY_PER_SECOND).lasting(WATCHED_FOR);
    let keyed = load.clone().with_routing_key("order.keyed.a").with_ordering_keys(100_000_000);
    let healthy = async {
        tokio::join!(
            arrival_in("orders", world, &gateway.url, load),
            arrival_in("ordered", world, &gateway.url, keyed)
        )
    };
    let (plain, ordered) = tokio::select! {
        samples = healthy => samples,
        never = async { flood.release(world, &gateway).await; std::future::pending().await } => never,
    };
    let left = world.count("ackgate.outbox").await;
    eprintln!("plain: {plain}; ordered: {ordered}; {left} are still in the outbox");
    let worse = if plain.longest_ms > ordered.longest_ms { plain } else { ordered };
    Sample { peak_mb: Some(gateway.peak_memory_mb()), ..worse }
}
