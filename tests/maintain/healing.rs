//! What the broker loses is sent again unaided, and what it still has is not.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use lapin::Channel;
use serde_json::{Value, json};

use crate::{
    ORDERS,
    support::{Attempt, Consumer, Gateway, MODES, Mode, Reply, World, until},
};

const TRACKED: &str =
    "[subscriptions.orders]\ntopics = ['order.*']\nreceipts = true\nreceipt_timeout = '3s'\n";

/// A consumer in each mode. They are away until `come_back`.
async fn with_absent_consumers(
    world: &World,
    reply: fn(&Attempt) -> Reply,
) -> (Gateway, Vec<Consumer>) {
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
    consumers[0].settings += "receipt_timeout = '3s'\n";
    let sections = consumers.iter().map(|each| format!("{}retry = ['100ms']\n", each.settings));
    let gateway = world.gateway(&(String::from_iter(sections) + ORDERS)).await;
    for consumer in &mut consumers {
        consumer.set_away(true);
        consumer.start(&world.amqp_url, &gateway.url);
    }
    (gateway, consumers)
}

async fn come_back(world: &World, consumers: &[Consumer], ids: &[String]) {
    consumers.iter().for_each(|each| each.set_away(false));
    world.until_count("ackgate.messages WHERE status = 'consumed'", ids.len()).await;
    for consumer in consumers {
        let handled = BTreeSet::from_iter(consumer.attempts().into_iter().map(|each| each.id));
        assert!(handled.iter().eq(ids), "{}", consumer.name);
    }
    assert_eq!(world.count("ackgate.deliveries").await, 0);
}

#[tokio::test]
async fn a_purge_a_recreated_queue_and_a_deleted_binding_use_no_attempt_in_any_mode() {
    let lose = async |how: &str| {
        let world = World::new().await;
        let (gateway, consumers) = with_absent_consumers(&world, |_| Reply::Succeed).await;
        for consumer in consumers.iter().filter(|_| how == "unbind") {
            world.unbind("order.*", &consumer.name).await;
        }
        let ids = gateway.send_many(&["order.created"], 300).await;
        world.until_count("ackgate.outbox WHERE subscription = ''", 0).await;
        for Consumer { name, .. } in &consumers {
            match how {
                "purge" => {
                    assert_eq!(world.purge(name).await, if name == "amqp" { 300 } else { 0 })
                }
                "recreate" => world.recreate(name).await,
                _ => {}
            }
        }

        come_back(&world, &consumers, &ids).await;

        assert_eq!(gateway.recovered("amqp").await, 300, "{how}");
        assert_eq!(
            world
                .count("ackgate.delivery_states WHERE subscription <> 'push' AND attempts > 1")
                .await,
            0
        );
        gateway.until_status(&gateway.send("order.created").await, "consumed").await;
    };
    join_all(["purge", "recreate", "unbind"].map(lose)).await;
}

#[tokio::test]
async fn no_policy_keeps_a_message_or_a_retry_from_any_mode() {
    let under = async |policy: Value| {
        let world = World::new().await;
        let fail_once =
            |each: &Attempt| if each.number == 1 { Reply::Fail } else { Reply::Succeed };
        let (gateway, consumers) = with_absent_consumers(&world, fail_once).await;
        world.set_policy("^(amqp|pull|push|ackgate.wait.*)$", policy.clone()).await;
        let ids = gateway.send_many(&["order.created"], 50).await;
        if policy.get("dead-letter-exchange").is_none() {
            until("the policy strikes", async || {
                gateway.recovered("amqp").await > 0
                    || world.count("ackgate.outbox WHERE setbacks > 0").await > 0
            })
            .await;
        }

        come_back(&world, &consumers, &ids).await;

        for attempt in consumers[1..].iter().flat_map(Consumer::attempts) {
            assert_eq!(attempt.routing_key, "order.created", "{policy}");
        }
    };
    let policies = [
        json!({"max-length": 10, "overflow": "drop-head"}),
        json!({"message-ttl": 500}),
        json!({"dead-letter-exchange": "nowhere", "dead-letter-routing-key": "other"}),
    ];
    join_all(policies.map(under)).await;
}

async fn send(gateway: &Gateway, routing_key: &str, priority: u8, count: usize) -> Vec<String> {
    let event = json!({"routing_key": routing_key, "payload": 1, "priority": priority});
    gateway.post("/events/batch", json!(vec![event; count])).await.ids()
}

/// Takes up to `max` from the queue, and reports them consumed.
async fn work(channel: &Channel, gateway: &Gateway, subscription: &str, max: usize) {
    let mut ids = Vec::new();
    while ids.len() < max
        && let Some(copy) =
            channel.basic_get(subscription.into(), Default::default()).await.unwrap()
    {
        copy.ack(Default::default()).await.unwrap();
        ids.push(Attempt::from(&*copy).id);
    }
    gateway
        .post(&format!("/subscriptions/{subscription}/ack"), json!({"message_ids": ids}))
        .await
        .ok();
}

#[tokio::test]
async fn a_loss_is_mended_while_the_queue_is_never_empty() {
    let world = World::new().await;
    let (gateway, channel) = (world.gateway(TRACKED).await, world.channel().await);
    let lost =
        [send(&gateway, "order.x", 4, 20).await, send(&gateway, "order.x", 9, 20).await].concat();
    world.until_outbox_is_empty().await;
    assert_eq!(world.purge("orders").await, 40);
    send(&gateway, "order.x", 4, 100).await;

    let left = format!(
        "ackgate.messages WHERE status <> 'consumed' AND id = ANY ('{{{}}}')",
        lost.join(",")
    );
    until("the lost ones are consumed", async || {
        send(&gateway, "order.x", 4, 10).await;
        work(&channel, &gateway, "orders", 10).await;
        assert!(world.depth("orders").await > Some(0));
        world.count(&left).await == 0
    })
    .await;

    assert_eq!(gateway.recovered("orders").await, 40);
}

#[tokio::test]
async fn consumers_that_are_slow_stopped_or_busy_with_other_priorities_cause_no_resend() {
    let world = World::new().await;
    let names = ["slow", "stopped", "strict", "lanes", "purged"];
    let section = |name: &str| {
        let kind = if name == "strict" { "queue_type = 'classic'\nmax_priority = 10" } else { "" };
        format!(
            "[subscriptions.{name}]\ntopics = ['{name}']\nreceipts = true\nreceipt_timeout = '1s'\n{kind}\n"
        )
    };
    let gateway = world.gateway(&names.map(section).concat()).await;
    let channel = world.channel().await;
    for name in &names[..4] {
        send(&gateway, name, if *name == "lanes" { 9 } else { 4 }, 1000).await;
    }
    world.until_outbox_is_empty().await;
    work(&channel, &gateway, "stopped", 10).await;

    // Two real losses, one after the other, show that healing has had time to go wrong.
    for round in 1..=2 {
        let id = gateway.send("purged").await;
        gateway.until_status(&id, "published").await;
        until("it is purged", async || world.purge("purged").await > 0).await;
        until("the real loss is mended", async || {
            send(&gateway, "strict", 9, 3).await;
            send(&gateway, "lanes", 4, 1).await;
            for (name, max) in [("slow", 1), ("strict", 2), ("lanes", 3)] {
                work(&channel, &gateway, name, max).await;
            }
            gateway.recovered("purged").await == round
        })
        .await;
        until("its copy has come", async || world.depth("purged").await == Some(1)).await;
        work(&channel, &gateway, "purged", 1).await;
    }

    for name in &names[..4] {
        assert!(world.depth(name).await > Some(100), "{name} is not behind");
        assert_eq!(gateway.recovered(name).await, 0, "{name}");
    }
}

#[tokio::test]
async fn an_amqp_consumer_that_sends_no_receipt_gets_a_message_three_more_times() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true\nreceipt_timeout = '1s'")).await;
    let id = gateway.send("order.created").await;
    let mut copies = Vec::new();

    until("it is dead", async || {
        copies.extend(world.drain("orders").await.iter().map(|each| Attempt::from(each).number));
        gateway.message(&id).await["status"] == "dead"
    })
    .await;

    assert_eq!(copies, [1; 4]);
    let error = gateway.message(&id).await["deliveries"][0]["failures"][0]["error"].take();
    assert!(error.as_str().unwrap().contains("no receipt came"), "{error}");
}

#[tokio::test]
async fn a_deleted_queue_is_refilled_without_waiting_for_the_receipt_timeout() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true")).await;
    let ids = gateway.send_many(&["order.created"], 2500).await;
    gateway.consume("ack", json!({"message_ids": [ids[0]]})).await.ok();
    world.until_outbox_is_empty().await;

    world.delete("queues/VHOST/orders").await;

    until("it is refilled", async || world.depth("orders").await == Some(2499)).await;
    assert_eq!(world.drain_ids("orders").await, ids[1..]);
}

#[tokio::test]
async fn receipts_and_rejections_that_the_gateway_has_yet_to_read_cause_no_resend() {
    // More than the gateway prefetches, so that some stay in their queue.
    const COUNT: usize = 600;
    let run = async |reply| {
        let world = World::new().await;
        let mut consumer = Consumer::new(Mode::Amqp, move |attempt| match attempt.number {
            1 => reply,
            _ => Reply::Succeed,
        })
        .await;
        let settings = format!(
            "{}receipt_timeout = '1s'\nretry = ['100ms']\n\
            [subscriptions.witness]\ntopics = ['witness']\nreceipts = true\n",
            consumer.settings
        );
        let gateway = world.gateway(&settings).await;
        let first = gateway.send("order.created").await;
        gateway.until_status(&first, "published").await;
        gateway.post("/subscriptions/amqp/ack", json!({"message_ids": [first]})).await.ok();
        // The consumer's other reports wait behind its first for as long as that message is locked.
        let mut lock = world.db().await;
        sqlx::raw_sql("BEGIN; SELECT FROM ackgate.events FOR UPDATE")
            .execute(&mut lock)
            .await
            .unwrap();
        consumer.start(&world.amqp_url, &gateway.url);
        let is_blocked =
            "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
        until("the first report waits", async || world.count(is_blocked).await > 0).await;

        gateway.send_many(&["order.created"], COUNT).await;
        until("all are handled", async || {
            BTreeSet::from_iter(consumer.attempts().into_iter().map(|each| each.id)).len() > COUNT
        })
        .await;
        // Each real loss takes another look at the queues, and so many would have found a false one.
        let looks = async || gateway.recovered("witness").await;
        for _ in 0..6 {
            let before = looks().await;
            gateway.post("/topics/witness?wait=published", json!(1)).await.id();
            world.delete("queues/VHOST/witness").await;
            until("it is healed", async || looks().await > before).await;
        }

        assert_eq!(gateway.recovered("amqp").await, 0);
        drop(lock);
        world.until_count("ackgate.messages WHERE status = 'consumed'", 1 + COUNT).await;
    };
    tokio::join!(run(Reply::Succeed), run(Reply::Fail));
}

#[tokio::test]
async fn a_lost_retry_is_sent_again_and_one_that_is_not_yet_due_is_left_alone() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{TRACKED}retry = ['100ms', '1h']")).await;
    let waiting = gateway.send("order.created").await;
    for _ in 0..2 {
        world.reject_next("orders").await;
    }
    let lost = gateway.send("order.created").await;
    world.reject_next("orders").await;

    until("the retry is purged", async || world.purge("orders").await > 0).await;

    until("it is back", async || world.depth("orders").await == Some(1)).await;
    let retry = Attempt::from(&world.drain("orders").await[0]);
    assert_eq!((retry.id, retry.number, gateway.recovered("orders").await), (lost, 2, 1));
    assert_eq!(gateway.message(&waiting).await["deliveries"][0]["status"], "retrying");
}

#[tokio::test]
async fn a_loss_is_mended_though_no_instance_lives_as_long_as_the_receipt_timeout() {
    let world = World::new().await;
    let settings = format!("{ORDERS}receipts = true\nreceipt_timeout = '1h'");
    let first = world.gateway(&settings).await;
    let id = first.post("/topics/order.a?wait=published", json!(1)).await.id();
    world.purge("orders").await;
    world.until_count("ackgate.deliveries WHERE due_at > now() + '50min'", 1).await;
    drop(first);
    world.sql("UPDATE ackgate.deliveries SET due_at = due_at - interval '1h'").await;

    let _second = world.gateway(&settings).await;

    until("it is back", async || world.depth("orders").await == Some(1)).await;
    assert_eq!(world.drain_ids("orders").await, [id]);
}
