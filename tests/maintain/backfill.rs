//! Giving a subscription the past: what it never had, and what it has consumed.

use serde_json::{Value, json};

use crate::{
    ORDERED, ORDERS, PULLED,
    maintain::replays::matched,
    support::{Consumer, MODES, Reply, World},
};

const OLD: &str = "[subscriptions.old]\ntopics = ['#']\n";
const BACKFILL: &str = "/subscriptions/orders/backfill";

#[tokio::test]
async fn each_mode_gets_each_stored_message_once_and_no_other_queue_any() {
    let world = World::new().await;
    let gateway = world.gateway(OLD).await;
    let mut stored = gateway.send_many(&["order.a", "user.a"], 2400).await;
    let scheduled = gateway.post_raw("/topics/order.a?delay_seconds=999", &[], "1").await.id();
    gateway.post(&format!("/messages/{scheduled}/cancel"), json!({})).await.ok();
    world.until_outbox_is_empty().await;
    stored = stored.into_iter().step_by(2).collect();
    let mut consumers = Vec::new();
    for mode in MODES {
        consumers.push(Consumer::new(mode, |_| Reply::Succeed).await);
    }
    gateway
        .reload(&String::from_iter(consumers.iter().map(|each| &*each.settings).chain([OLD])))
        .await;
    let is_ok = |each: &Value| each["state"] == "ok";
    gateway.until_stats(|stats| stats["subscriptions"].as_array().unwrap().iter().all(is_ok)).await;
    stored.push(gateway.send("order.live").await);

    for consumer in &mut consumers {
        let backfill = |more: &'static [&str]| {
            [&["backfill", &*consumer.name, "--since", "1h"], more].concat()
        };
        assert_eq!(
            gateway.command().output(&backfill(&["--dry-run"])).await,
            "1200 would be backfilled\n"
        );
        assert_eq!(gateway.command().output(&backfill(&[])).await, "1200 backfilled\n");
        assert_eq!(gateway.command().output(&backfill(&["--json"])).await, "{\"matched\":0}\n");
        consumer.start(&world.amqp_url, &gateway.url);
    }

    world.until_count("ackgate.messages WHERE status = 'consumed'", stored.len()).await;
    for consumer in &consumers {
        let mut handled = Vec::from_iter(consumer.attempts().into_iter().map(|each| each.id));
        handled.sort();
        assert!(handled == stored, "{} handled {}", consumer.name, handled.len());
    }
    assert_eq!(world.depth("old").await, Some(2401));
}

#[tokio::test]
async fn a_backfill_in_steps_keeps_each_keys_order_though_the_ids_disagree_with_it() {
    let world = World::new().await;
    let gateway = world.gateway(OLD).await;
    let mut line = gateway.send_keyed(&["a"]).await;
    gateway.send_many(&["order.a"], 1500).await;
    line.extend(gateway.send_keyed(&["a"]).await);
    world.until_outbox_is_empty().await;
    // As if an instance with a slow clock had accepted the first id after the last.
    let both = "SELECT min(ordering_number) + max(ordering_number) FROM ackgate.events";
    world
        .sql(&format!("UPDATE ackgate.events SET ordering_number = ({both}) - ordering_number"))
        .await;
    gateway.reload(&format!("{OLD}{ORDERED}")).await;

    let first = gateway.post(&format!("{BACKFILL}?step_seconds=0"), json!({})).await.ok();
    let rest = format!("{BACKFILL}?cursor={}", first["next_cursor"].as_str().unwrap());

    assert_eq!(
        (&first["matched"], gateway.post(&rest, json!({})).await.ok()),
        (&json!(1001), json!({"matched": 501}))
    );
    assert_eq!(gateway.message(&line[0]).await["deliveries"][1]["held_by"], line[1]);
}

#[tokio::test]
async fn a_paced_backfill_of_a_period_waits_in_the_outbox() {
    let world = World::new().await;
    let gateway = world.gateway(OLD).await;
    let mut ids = Vec::new();
    for _ in 0..4 {
        ids.push(gateway.send("order.a").await);
    }
    world.until_outbox_is_empty().await;
    gateway.reload(&format!("{OLD}{ORDERS}")).await;
    let since = gateway.message(&ids[1]).await["accepted_at"].take();

    assert_eq!(matched(&gateway, BACKFILL, json!({"since": since, "per_second": 0.001})).await, 3);

    world.until_count("ackgate.outbox", 2).await;
    assert_eq!(world.drain_ids("orders").await, ids[1..2]);
}

#[tokio::test]
async fn consumed_messages_are_handled_again_by_one_subscription_and_in_order() {
    for settings in [PULLED, ORDERED] {
        let world = World::new().await;
        let gateway = world.gateway(&format!("{settings}{OLD}")).await;
        let ids = gateway.send_keyed(&["a"; 3]).await;
        let consume_all = async |attempt: i32| {
            for id in &ids {
                assert_eq!(gateway.consume_next(id).await["attempt"], Value::from(attempt));
            }
        };
        consume_all(1).await;
        let again = json!({"status": "consumed", "subscription": "orders"});

        assert_eq!(matched(&gateway, "/replays", again.clone()).await, 3);

        assert_eq!(matched(&gateway, "/replays", again).await, 0);
        // The first ack comes again, as it may from a proxy or a gateway that was frozen.
        gateway.consume("ack", json!({"message_ids": ids})).await.ok();
        assert_eq!(
            gateway.until_status(&ids[0], "published").await["deliveries"][1]["consumed_at"],
            Value::Null
        );
        consume_all(2).await;
        assert_eq!(
            (world.ids_with_status("consumed").await.len(), world.depth("old").await),
            (3, Some(3))
        );
    }
}

#[tokio::test]
async fn only_a_receipt_for_the_new_copy_ends_a_message_that_is_to_be_handled_again() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true")).await;
    let ids = gateway.send_many(&["order.a"], 3).await;
    let send_receipt = async |id: &str, attempt: Option<i32>| {
        let receipt = json!({"message_id": id, "outcome": "consumed", "attempt": attempt});
        world.publish("ackgate.receipts", "orders", None, receipt.to_string().as_bytes()).await;
    };
    for id in &ids {
        gateway.until_status(id, "published").await;
        send_receipt(id, Some(1)).await;
        gateway.until_status(id, "consumed").await;
    }
    let again = json!({"status": "consumed", "subscription": "orders"});
    assert_eq!(matched(&gateway, "/replays", again).await, 3);

    for (id, attempt) in ids.iter().zip([Some(1), Some(2), None]) {
        send_receipt(id, attempt).await;
    }

    // Receipts are recorded in the order in which they come.
    gateway.until_status(&ids[1], "consumed").await;
    gateway.until_status(&ids[2], "consumed").await;
    assert_eq!(gateway.message(&ids[0]).await["status"], "published");
}

#[tokio::test]
async fn no_ack_ends_a_message_that_waits_in_its_line_to_be_handled_again() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true\nordered = true")).await;
    let ids = gateway.send_keyed(&["a"; 2]).await;
    let ack = async |id| gateway.consume("ack", json!({"message_ids": [id]})).await.ok();
    for id in &ids {
        gateway.until_status(id, "published").await;
        ack(id).await;
    }
    let again = json!({"status": "consumed", "subscription": "orders"});
    assert_eq!(matched(&gateway, "/replays", again).await, 2);

    ack(&ids[1]).await;

    assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["status"], "held");
}
