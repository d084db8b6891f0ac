//! A message that kills its worker dies alone, in each mode. `clients/working.rs` kills a real one.

use std::time::Duration;

use futures_util::{StreamExt, future::join_all};
use serde_json::json;
use tokio::{sync::watch, time::timeout};

use crate::{
    PULLED,
    consume::pushing::pushed_to,
    support::{Attempt, Endpoint, Gateway, Proxy, World, pause},
};

const POISON: &str = "order.poison";
const LADDER: &str = "retry = ['50ms', '50ms']";
/// How long a worker takes with a message, and how long the poison takes to kill it.
const WORK_MS: u64 = 150;

/// With eight, the crash also counts as an outage. With three, it does not.
const COUNTS: [usize; 2] = [3, 8];

async fn assert_dies_alone(world: &World, gateway: &Gateway, count: usize, worker: impl Future) {
    let routing_keys = [&[POISON], &vec!["order.good"; count - 1][..]].concat();
    let ids = gateway.send_many(&routing_keys, count).await;

    tokio::select! {
        () = world.until_count("ackgate.deliveries WHERE status <> 'dead'", 0) => {}
        _ = worker => unreachable!(),
    }

    assert_eq!(world.ids_with_status("dead").await, [ids[0].clone()].into());
    let hit =
        world.count("ackgate.delivery_states WHERE status = 'consumed' AND attempts > 1").await;
    assert!(hit > 0, "none ran beside it");
}

#[tokio::test]
async fn in_pull() {
    let with = async |count| {
        let world = World::new().await;
        let gateway = world.gateway(&format!("{PULLED}{LADDER}\nlease = '1s'")).await;
        let worker = async {
            loop {
                // It is slow enough to come back for all that is due to have gathered.
                pause(WORK_MS).await;
                let pulled =
                    gateway.consume("pull", json!({"max": 8, "wait_seconds": 0})).await.ok();
                let messages = pulled["messages"].as_array().unwrap();
                if messages.iter().all(|each| each["routing_key"] != POISON) {
                    let ids = Vec::from_iter(messages.iter().map(|each| &each["message_id"]));
                    gateway.consume("ack", json!({"message_ids": ids})).await.ok();
                }
            }
        };
        assert_dies_alone(&world, &gateway, count, worker).await;
    };
    join_all(COUNTS.map(with)).await;
}

#[tokio::test]
async fn in_push() {
    let with = async |count| {
        let world = World::new().await;
        let crashes = watch::Sender::new(());
        let mut crashed = crashes.subscribe();
        let endpoint = Endpoint::new(move |each: Attempt, _| {
            let (crashes, mut crashed) = (crashes.clone(), crashes.subscribe());
            async move {
                if each.routing_key == POISON {
                    pause(WORK_MS).await;
                    crashes.send_replace(());
                }
                match timeout(Duration::from_millis(3 * WORK_MS), crashed.changed()).await {
                    Ok(_) => std::future::pending().await,
                    Err(_) => 200,
                }
            }
        })
        .await;
        let proxy = Proxy::to(&endpoint.url).await;
        let gateway = world.gateway(&pushed_to(&proxy.url, LADDER)).await;
        let supervisor = async {
            while crashed.changed().await.is_ok() {
                proxy.cut();
                proxy.heal();
            }
        };
        assert_dies_alone(&world, &gateway, count, supervisor).await;
    };
    join_all(COUNTS.map(with)).await;
}

#[tokio::test]
async fn in_amqp() {
    let with = async |count| {
        let world = World::new().await;
        let settings = format!(
            "[subscriptions.orders]\ntopics = ['order.*']\nreceipts = true\ndelivery_limit = 1\n{LADDER}"
        );
        let gateway = world.gateway(&settings).await;
        let worker = async {
            world.until_outbox_is_empty().await;
            loop {
                let channel = world.channel().await;
                let consume = channel.basic_consume(
                    "orders".into(),
                    "".into(),
                    Default::default(),
                    Default::default(),
                );
                let in_hand = consume.await.unwrap().take_until(pause(WORK_MS));
                let in_hand: Vec<_> = in_hand.map(Result::unwrap).collect().await;
                if in_hand.iter().all(|each| each.routing_key.as_str() != POISON) {
                    for delivery in in_hand {
                        world
                            .send_receipt("orders", &Attempt::from(&delivery).id, "consumed")
                            .await;
                        delivery.ack(Default::default()).await.unwrap();
                    }
                }
                channel.close(200, "".into()).await.unwrap();
            }
        };
        assert_dies_alone(&world, &gateway, count, worker).await;
    };
    join_all(COUNTS.map(with)).await;
}

#[tokio::test]
async fn a_suspect_that_hangs_keeps_the_next_waiting_only_for_so_long() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = ['10ms']\nlease = '1h'")).await;
    gateway.send_many(&["order.a"], 2).await;
    gateway.pull(2).await;
    world.sql("UPDATE ackgate.deliveries SET due_at = now()").await;
    gateway.pull(1).await;
    assert_eq!(
        gateway.consume("pull", json!({"wait_seconds": 1})).await.ok()["messages"],
        json!([])
    );

    world.sql("UPDATE ackgate.deliveries SET leased_at = now() - interval '3 minutes'").await;

    assert_eq!(gateway.pull(1).await[0]["attempt"], 2);
}
