//! Order per key, while nothing dies.

use futures_util::future::join_all;
use serde_json::{Value, json};
use sqlx::{Connection, PgConnection};

use crate::{
    ORDERED, ORDERS, PULLED,
    fault_run::checker::order::violations,
    support::{Attempt, Consumer, MODES, Reply, World, eventually, heavy_turn, until},
};

async fn enqueue(db: &mut PgConnection, keys: &[String]) -> Vec<String> {
    let call = "SELECT ackgate.enqueue('order.changed', '1', ordering_key => key)::text FROM unnest($1) AS key";
    sqlx::query_scalar(call).bind(keys).fetch_all(db).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_keys_are_handled_in_order_in_each_mode_though_attempts_fail() {
    const KEYS: usize = 1000;
    const EVENTS: usize = 20;
    let _turn = heavy_turn().await;
    let fails = |attempt: &Attempt| {
        let random = u64::from_str_radix(&attempt.id[30..], 16).unwrap();
        attempt.number < 5 && (random >> attempt.number).is_multiple_of(20)
    };
    let reply = move |attempt: &Attempt| if fails(attempt) { Reply::Fail } else { Reply::Succeed };
    let world = World::new().await;
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
    let rest = "ordered = true\nretry = ['50ms', '0s', '0s', '0s']\n";
    let settings = String::from_iter(consumers.iter().map(|each| each.settings.clone() + rest));
    let gateways = join_all([world.gateway(&settings), world.gateway(&settings)]).await;
    for consumer in &mut consumers {
        (0..8).for_each(|worker| consumer.start(&world.amqp_url, &gateways[worker % 2].url));
    }
    let (mut db, keys) = (world.db().await, Vec::from_iter((0..KEYS).map(|key| key.to_string())));
    let mut lines = vec![Vec::new(); KEYS];

    for round in 0..EVENTS {
        let ids = match gateways.get(round % 3) {
            Some(gateway) => {
                let event = |key| json!({"routing_key": "order.changed", "payload": 1, "ordering_key": key});
                let batch = Value::from_iter(keys.iter().map(event)).to_string();
                // A batch needs all 3,000 lines, and on a busy machine may get a 503 before it has them.
                eventually("the batch is accepted", async || {
                    let key = [("idempotency-key", &*round.to_string())];
                    let answer = gateway.post_raw("/events/batch", &key, batch.clone()).await;
                    (answer.status != 503).then(|| answer.ids())
                })
                .await
            }
            None => enqueue(&mut db, &keys).await,
        };
        lines.iter_mut().zip(ids).for_each(|(line, id)| line.push(id));
    }

    // Each wait is for one round's work. The relay's comes first, since it may keep the keys locked.
    for rounds_left in (0..EVENTS).rev() {
        let unsent = || world.count("ackgate.outbox WHERE subscription = ''");
        until("a round is published", async || unsent().await <= rounds_left * KEYS).await;
    }
    for consumer in &consumers {
        for round in 1..=EVENTS {
            consumer.until_attempts(round * KEYS).await;
        }
    }
    world.until_count("ackgate.messages WHERE status = 'consumed'", KEYS * EVENTS).await;
    for consumer in &consumers {
        let attempts = consumer.attempts();
        assert!(attempts.len() > KEYS * EVENTS * 104 / 100);
        assert_eq!(violations(&lines, &attempts, |each| !fails(each), |_| false), [""; 0]);
    }
    assert_eq!(world.count("ackgate.deliveries").await, 0);
}

#[tokio::test]
async fn a_held_message_names_the_one_ahead_and_holds_up_nothing_else() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERED}{}", ORDERS.replace("orders", "audit"))).await;
    // Idempotency keys that sort the other way, and a priority that would overtake.
    let event = |key, priority| json!({"routing_key": "order.a", "payload": 1, "ordering_key": 42, "idempotency_key": key, "priority": priority});
    let line = gateway.post("/events/batch", json!([event("z", 0), event("a", 9)])).await.ids();

    let held = gateway.until_status(&line[1], "published").await;
    let first = gateway.pull(1).await.remove(0);

    assert_eq!((&first["message_id"], &first["ordering_key"]), (&json!(line[0]), &json!("42")));
    assert_eq!(held["ordering_key"], "42");
    let delivery = gateway.message(&line[1]).await["deliveries"][1].take();
    assert_eq!((&delivery["status"], &delivery["held_by"]), (&json!("held"), &json!(line[0])));
    let status = gateway.command().output(&["status", &line[1]]).await;
    assert!(status.contains(&format!("waits for {}", line[0])), "{status}");
    assert_eq!(world.drain_ids("audit").await, line);
    let other_key = gateway.post_raw("/topics/order.a?ordering_key=%C3%A9", &[], "1").await.id();
    assert_eq!(gateway.consume_next(&other_key).await["ordering_key"], "é");
    let keyless = gateway.send("order.a").await;
    assert_eq!(gateway.consume_next(&keyless).await["sequence"], Value::Null);
    let listed = gateway.get("/messages?ordering_key=42").await.ok()["messages"].take();
    assert_eq!(listed.as_array().unwrap().len(), 2);

    gateway.consume("ack", json!({"message_ids": [line[0]]})).await.ok();

    assert!(gateway.consume_next(&line[1]).await["sequence"].as_i64() > first["sequence"].as_i64());
}

#[tokio::test]
async fn transactions_that_enqueue_keys_in_opposite_orders_wait_for_nothing() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    let (mut slow, mut quick) = (world.db().await, world.db().await);
    let (mut slow, mut quick) = (slow.begin().await.unwrap(), quick.begin().await.unwrap());
    let (a, b) = (["a".to_owned()], ["b".to_owned()]);
    let late = enqueue(&mut slow, &a).await.remove(0);
    enqueue(&mut quick, &b).await;
    enqueue(&mut slow, &b).await;
    let early = enqueue(&mut quick, &a).await.remove(0);
    quick.commit().await.unwrap();
    let heads = gateway.pull(2).await;

    // Its numbers are lower than those of the heads.
    slow.commit().await.unwrap();

    assert_eq!(gateway.until_status(&late, "published").await["deliveries"][0]["held_by"], early);
    gateway.consume("ack", json!({"message_ids": [early]})).await.ok();
    let sequence = gateway.consume_next(&late).await["sequence"].as_i64();
    assert!(heads.iter().all(|head| head["sequence"].as_i64() < sequence));
}

#[tokio::test]
async fn a_neighbours_full_queue_holds_up_no_line() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    let full = json!({"x-max-length": 0, "x-overflow": "reject-publish"});
    world.add_queue("full", full).await;
    world.bind("events", "#", "full").await;

    let ids = gateway.send_keyed(&["a"; 3]).await;

    for id in &ids {
        gateway.consume_next(id).await;
    }
    assert_eq!(world.count("ackgate.outbox WHERE subscription = ''").await, 3);
}

#[tokio::test]
async fn ordered_changes_only_while_nothing_is_open() {
    let world = World::new().await;
    for (before, after) in [(PULLED, ORDERED), (ORDERED, PULLED)] {
        let mut gateway = world.gateway(before).await;
        let ids = gateway.send_keyed(&["a"; 2]).await;
        gateway.until_status(&ids[1], "published").await;

        let error = world.launch(after).error(&["serve"]).await;

        assert!(error.contains("subscriptions.orders.ordered"), "{error}");
        for id in &ids {
            gateway.consume_next(id).await;
        }
        gateway.terminate().await;
        world.gateway(after).await;
    }
}

#[tokio::test]
async fn retention_takes_a_messages_key_with_it_and_spares_what_is_held() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("retention = '1s'\n{ORDERED}")).await;
    let ids = gateway.send_keyed(&["a"; 3]).await;

    gateway.consume_next(&ids[0]).await;

    world.until_count("ackgate.events", 2).await;
    let other = gateway.send_keyed(&["b"]).await.remove(0);
    gateway.consume("ack", json!({"message_ids": [other]})).await.ok();
    world.sql("UPDATE ackgate.lines SET touched_at = now() - interval '1h'").await;
    world.until_count("ackgate.lines WHERE ordering_key = 'b'", 0).await;
    assert_eq!(world.count("ackgate.lines").await, 1);
    assert_eq!(gateway.message(&ids[2]).await["deliveries"][0]["status"], "held");
}

#[tokio::test]
async fn an_event_follows_the_earlier_ones_of_its_key_that_have_no_delivery_yet() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let mut ids = gateway.send_keyed(&["a"; 2]).await;
    gateway.until_status(&ids[1], "unroutable").await;
    let mut db = world.db().await;
    let mut transaction = db.begin().await.unwrap();
    ids.extend(enqueue(&mut transaction, &["a".to_owned()]).await);
    transaction.commit().await.unwrap();
    let elsewhere = gateway.post("/topics/orderXchanged?ordering_key=a", json!(1)).await.id();
    gateway.until_status(&elsewhere, "unroutable").await;
    // Nothing but the later event can bring these forward.
    let put_off = "ackgate.outbox WHERE claimed_until IS NULL AND due_at > now() + '10min'";
    until("all are put off", async || {
        world.sql("UPDATE ackgate.outbox SET due_at = now() + '1h'").await;
        world.count(put_off).await == 4
    })
    .await;
    gateway.reload(ORDERED).await;

    ids.extend(gateway.send_keyed(&["a"]).await);

    for id in &ids {
        gateway.consume_next(id).await;
    }
    assert_eq!(gateway.message(&elsewhere).await["status"], "unroutable");
}

#[tokio::test]
async fn a_lost_first_in_line_is_sent_again_and_a_stray_copy_starts_nothing() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true\nordered = true")).await;
    let ids = gateway.send_keyed(&["a"; 2]).await;
    world.until_outbox_is_empty().await;

    world.delete("queues/VHOST/orders").await;

    until("it is back", async || world.depth("orders").await == Some(1)).await;
    assert_eq!(
        (world.drain_ids("orders").await, gateway.recovered("orders").await),
        (ids[..1].to_vec(), 1)
    );
    gateway.reload(ORDERED).await;
    world.publish("", "orders", Some(&ids[1]), b"1").await;
    world.publish("", "orders", None, b"2").await;
    let pulled = gateway.pull(2).await;
    assert!(pulled.iter().all(|message| message["message_id"] != ids[1]));
    assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["status"], "held");
}

#[tokio::test]
async fn a_key_keeps_its_order_though_the_counter_has_fallen_behind_its_line() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    gateway.consume_next(&gateway.send_keyed(&["a"]).await[0]).await;
    world.sql("UPDATE ackgate.lines SET least_sequence = ackgate.microseconds() + 3.6e9").await;

    let ids = [gateway.send_keyed(&["a"]).await, gateway.send_keyed(&["a"]).await].concat();

    assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["status"], "held");
    for id in &ids {
        gateway.consume_next(id).await;
    }
}

#[tokio::test]
async fn an_event_that_must_wait_to_be_routed_is_stored_without_its_keys_lock() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERED).await;
    let mut ids = gateway.send_keyed(&["a"]).await;
    let mut holder = world.db().await;
    sqlx::raw_sql("BEGIN; SELECT FROM ackgate.lines FOR UPDATE")
        .execute(&mut holder)
        .await
        .unwrap();
    ids.extend(enqueue(&mut world.db().await, &["a".to_owned()]).await);

    ids.extend(gateway.send_keyed(&["a"]).await);

    holder.close().await.unwrap();
    for id in &ids {
        gateway.consume_next(id).await;
    }
}
