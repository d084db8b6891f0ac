//! Pull and push get the gateway's events from Postgres, and others' messages through their queues.

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::json;

use crate::{
    ORDERS, PULLED,
    accept::enqueue::enqueue,
    support::{Consumer, Mode, Proxy, Reply, World, until},
};

#[tokio::test]
async fn pull_and_push_go_on_while_the_broker_is_away_and_each_event_is_published_afterwards() {
    let world = World::new().await;
    let fail_once = |each: &crate::support::Attempt| {
        if each.number == 1 { Reply::Fail } else { Reply::Succeed }
    };
    let mut consumers =
        join_all([Mode::Pull, Mode::Push].map(|mode| Consumer::new(mode, fail_once))).await;
    let sections = consumers.iter().map(|each| format!("{}retry = ['10ms']\n", each.settings));
    let settings =
        String::from_iter(sections).replacen("retry", "ordered = true\nretry", 1) + ORDERS;
    let link = Proxy::to(&world.amqp_url).await;
    link.cut();
    let gateway = world.launch(&settings).env("AMQP_URL", &link.url).listening().await;
    consumers[0].start(&world.amqp_url, &gateway.url);

    let mut ids = gateway.send_keyed(&["a"; 2]).await;
    ids.push(gateway.post("/topics/order.a?delay_seconds=0.1", json!(1)).await.id());
    let by_sql = json!({"routing_key": "order.a", "payload": 1});
    ids.push(enqueue(&mut world.db().await, &by_sql).await.unwrap());

    for id in &ids {
        assert_eq!(gateway.until_status(id, "consumed").await["publish_status"], "pending");
    }
    let stats = gateway.get("/stats").await.ok();
    assert_eq!(
        [&stats["subscriptions"][1]["state"], &stats["subscriptions"][2]["state"]],
        ["ok"; 2]
    );
    link.heal();
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, ids);
    assert!(consumers.iter().all(|consumer| consumer.attempts().len() == 2 * ids.len()));
}

#[tokio::test]
async fn only_foreign_messages_enter_the_queue_and_a_forwarded_copy_of_our_own_is_one() {
    let world = World::new().await;
    // No instance reads the inlet of a push subscription whose URL it lacks.
    let unread = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    drop(world.gateway(&unread.settings).await);
    let gateway = world.gateway(&format!("{PULLED}{}", ORDERS.replace("orders", "tap"))).await;
    world.add_queue("bystander", json!({})).await;
    for topic in ["*", "*.*.*", "*.other"] {
        world.bind("events", topic, "bystander").await;
    }
    let own = gateway.post("/topics/order.a?wait=published", json!(1)).await.id();
    let copy = world.drain("tap").await.remove(0);

    world.publish("events", "order.foreign", None, b"2").await;
    world.publish("", "orders", None, b"3").await;
    world.publish_with("events", "order.forwarded", copy.properties, &copy.data).await;

    let mut pulled = gateway.pull(4).await;
    pulled.sort_by_key(|message| message["routing_key"].to_string());
    let keys = Vec::from_iter(pulled.iter().map(|message| &message["routing_key"]));
    assert_eq!(keys, ["order.a", "order.foreign", "order.forwarded", "orders"]);
    assert_eq!(pulled[2]["headers"]["ackgate-original-message-id"], own);
    assert_eq!(world.count("ackgate.delivery_states WHERE subscription = 'orders'").await, 4);
    assert_eq!([world.depth("push").await, world.depth("bystander").await], [Some(2), Some(0)]);
}

#[tokio::test]
async fn an_event_that_only_a_pull_subscription_matches_is_published_whatever_its_routing_key() {
    let world = World::new().await;
    let gateway = world.gateway(&PULLED.replace("order.*", "#")).await;
    let keys = ["a".to_owned(), ".".repeat(255), "a.".repeat(127)];

    let ids = gateway.send_many(&keys.each_ref().map(String::as_str), 3).await;

    for id in &ids {
        assert_eq!(gateway.until_status(id, "published").await["publish_attempts"], 1);
    }
    world.publish("events", "last", None, b"1").await;
    assert_eq!(gateway.pull(4).await[3]["routing_key"], "last");
    assert_eq!(world.count("ackgate.events").await, 4);
}

#[tokio::test]
async fn a_foreign_message_that_postgres_keeps_refusing_is_not_dropped_by_its_queue() {
    let world = World::new().await;
    world.add_queue("orders", json!({"x-queue-type": "quorum", "x-delivery-limit": 0})).await;
    let settings = "[subscriptions.orders]\nmode = 'pull'\ndeclare = false";
    let gateway = world.gateway(settings).await;
    world.manage(Method::PUT, "exchanges/VHOST/theirs", json!({"type": "fanout"})).await;
    world.bind("theirs", "", "orders").await;
    world
        .sql("ALTER TABLE ackgate.events ADD CONSTRAINT curse CHECK (routing_key <> 'cursed')")
        .await;

    world.publish("theirs", "cursed", Some("their id"), b"1").await;
    world.publish("theirs", "fine", None, b"2").await;

    assert_eq!(gateway.pull(1).await[0]["routing_key"], "fine");
    gateway
        .until_stats(|stats| {
            stats["jobs"]
                .as_array()
                .unwrap()
                .iter()
                .any(|job| job["name"] == "rejections" && job["set_aside"] == 1)
        })
        .await;
    drop(gateway);
    world.sql("ALTER TABLE ackgate.events DROP CONSTRAINT curse").await;
    let gateway = world.gateway(settings).await;
    let pulled = gateway.pull(1).await.remove(0);
    assert_eq!(pulled["headers"], json!({"ackgate-original-message-id": "their id"}));
    let message = gateway.message(pulled["message_id"].as_str().unwrap()).await;
    assert_eq!([&message["exchange"], &message["routing_key"]], ["theirs", "cursed"]);
}

#[tokio::test]
async fn what_is_open_follows_a_subscription_from_one_mode_to_another() {
    for receipts in ["", "receipts = true"] {
        let (world, amqp) = (World::new().await, format!("{ORDERS}{receipts}"));
        let gateway = world.gateway(&amqp).await;
        let first = gateway.post("/topics/order.a?wait=published", json!(1)).await.id();

        gateway.reload(PULLED).await;
        gateway.consume_next(&first).await;
        until("the inlet has read it", async || world.depth("orders").await == Some(0)).await;
        let second = gateway.post("/topics/order.a?wait=published", json!(2)).await.id();
        gateway.reload(&amqp).await;

        let third = gateway.post("/topics/order.a?wait=published", json!(3)).await.id();
        // A copy that the inlet had yet to ack comes back too.
        let mut arrived = Vec::new();
        until("both are in the queue", async || {
            arrived.extend(world.drain_ids("orders").await);
            arrived.contains(&second) && arrived.contains(&third)
        })
        .await;
    }
}
