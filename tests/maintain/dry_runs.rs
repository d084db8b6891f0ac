//! A call changes only what its dry run has counted, and says what it does and cannot do.

use serde_json::{Value, json};

use super::replays::{dead_letters, matched};
use crate::{
    ORDERED, ORDERS, PULLED,
    support::{Gateway, Proxy, World},
};

async fn dry_run(gateway: &Gateway, route: &str, mut selector: Value) -> Value {
    selector["dry_run"] = true.into();
    gateway.post(route, selector).await.ok()
}

fn effect(subscription: &str, discarded: u32, out_of_reach: u32) -> Value {
    json!({"subscription": subscription, "discarded": discarded, "out_of_reach": out_of_reach})
}

#[tokio::test]
async fn what_comes_to_match_after_the_count_is_left_alone() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    dead_letters(&gateway, &["bad"]).await;
    gateway.send_many(&["order.created"], 1500).await;
    world.until_outbox_is_empty().await;
    let open = json!({"status": "published", "subscription": "orders"});
    let calls = [("/replays", 1500), ("/erasures", 1500)];
    let mut counts = Vec::new();
    for (route, count) in calls {
        counts.push(dry_run(&gateway, route, open.clone()).await);
        assert_eq!(counts.last().unwrap()["matched"], count);
    }
    let of_none = dry_run(&gateway, "/erasures", json!({"status": "discarded"})).await;

    matched(&gateway, "/replays", json!({"status": "dead"})).await;

    for ((route, count), counted) in calls.into_iter().zip(counts) {
        let mut selector = open.clone();
        selector["as_of"] = counted["as_of"].clone();
        assert_eq!(matched(&gateway, route, selector).await, count, "{route}");
    }
    matched(&gateway, "/discards", open).await;
    let selector = json!({"status": "discarded", "as_of": of_none["as_of"]});
    assert_eq!(matched(&gateway, "/erasures", selector).await, 0);
}

#[tokio::test]
async fn an_old_count_is_refused_and_then_deleted() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("retention = '10s'\n{PULLED}")).await;
    dry_run(&gateway, "/discards", json!({"status": "dead"})).await;
    assert_eq!(world.count("ackgate.dry_runs").await, 1);

    let as_of = chrono::Utc::now() - chrono::TimeDelta::hours(25);
    let answer = gateway.post("/discards", json!({"status": "dead", "as_of": as_of})).await;
    world.sql("UPDATE ackgate.dry_runs SET as_of = as_of - interval '3 days'").await;

    assert_eq!(answer.problem(422, "invalid")["field"], "as_of");
    world.until_count("ackgate.dry_runs", 0).await;
}

#[tokio::test]
async fn only_copies_that_have_left_postgres_are_out_of_reach() {
    let world = World::new().await;
    let broker = Proxy::to(&world.amqp_url).await;
    let untracked = ORDERS.replace("orders", "queue");
    let settings = format!("{PULLED}dead_letter_queue = true\n{untracked}");
    let gateway = world.launch(&settings).env("AMQP_URL", &broker.url).connected().await;
    let dead = dead_letters(&gateway, &["bad"]).await;
    let leased = gateway.send("order.created").await;
    gateway.pull(1).await;
    world.until_outbox_is_empty().await;
    broker.cut();
    gateway.until_stats(|stats| stats["broker"]["state"] == "down").await;
    let unsent = gateway.send("order.created").await;

    for (route, selector, effects) in [
        ("/discards", json!({"status": "dead"}), json!([effect("orders", 1, 1)])),
        (
            "/erasures",
            json!({"message_ids": dead}),
            json!([effect("orders", 1, 1), effect("queue", 0, 1)]),
        ),
        (
            "/discards",
            json!({"status": "published"}),
            json!([effect("orders", 1, 1), effect("queue", 0, 1)]),
        ),
        (
            "/erasures",
            json!({"message_ids": [unsent]}),
            json!([effect("orders", 1, 0), effect("queue", 1, 0)]),
        ),
    ] {
        let answer = dry_run(&gateway, route, selector.clone()).await;
        assert_eq!(answer["subscriptions"], effects, "{route} {selector}");
    }
    let printed = gateway.command().run(&["erase", "--yes", &leased]).await;
    let warning = String::from_utf8(printed.stderr).unwrap();
    assert!(warning.contains("queue: 1 may be in RabbitMQ or with a consumer"), "{warning}");
    matched(&gateway, "/erasures", json!({"message_ids": [unsent]})).await;
    for (id, in_queue) in [(leased, "untracked"), (unsent, "discarded")] {
        assert_eq!(gateway.message(&id).await["deliveries"][1]["status"], in_queue);
    }
}

#[tokio::test]
async fn a_replay_says_how_many_had_expired() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let ids = dead_letters(&gateway, &["bad", "bad"]).await;
    let expired = &ids[0];
    world
        .sql(&format!(
            "UPDATE ackgate.deliveries SET expires_at = now() WHERE message_id = '{expired}'"
        ))
        .await;

    let answer = gateway.post("/replays", json!({"status": "dead"})).await.ok();

    assert_eq!(answer, json!({"matched": 2, "expired": 1}));
}

#[tokio::test]
async fn a_backfill_with_a_rate_shows_in_the_stats_in_every_mode() {
    let world = World::new().await;
    let gateway = world.gateway(&ORDERS.replace("orders", "first")).await;
    gateway.send_keyed(&["a", "a", "a", "b"]).await;
    world.until_outbox_is_empty().await;
    let modes = [
        ("ordered", ORDERED.to_owned()),
        ("pulled", PULLED.to_owned()),
        ("tracked", format!("{ORDERS}receipts = true\n")),
        ("untracked", ORDERS.to_owned()),
    ];
    let settings = String::from_iter(modes.iter().map(|(name, it)| it.replace("orders", name)));
    gateway.reload(&settings).await;

    for (index, (name, _)) in modes.iter().enumerate() {
        let route = format!("/subscriptions/{name}/backfill");
        assert_eq!(matched(&gateway, &route, json!({"per_second": 0.001})).await, 4);

        let stats =
            gateway.until_stats(|stats| stats["subscriptions"][index + 1]["paced"] == 3).await;
        let last: chrono::DateTime<chrono::Utc> =
            serde_json::from_value(stats["subscriptions"][index + 1]["paced_until"].clone())
                .unwrap();
        assert!((45..=50).contains(&(last - chrono::Utc::now()).num_minutes()), "{name}: {last}");
    }
}

#[tokio::test]
async fn a_discard_stops_no_publish_and_names_no_subscription_that_it_has_not_counted() {
    let world = World::new().await;
    let broker = Proxy::to(&world.amqp_url).await;
    let settings = format!("{PULLED}retry = ['1h']\n{}", PULLED.replace("orders", "other"));
    let gateway = world.launch(&settings).env("AMQP_URL", &broker.url).connected().await;
    let retrying = gateway.send("order.created").await;
    gateway.pull(1).await;
    gateway
        .consume("nack", json!({"message_id": retrying, "attempt": 1, "error": "slow"}))
        .await
        .ok();
    gateway.until_status(&retrying, "published").await;
    let answer =
        gateway.post("/discards", json!({"status": "published", "error": "slow"})).await.ok();
    assert_eq!(answer["subscriptions"], json!([effect("orders", 1, 0)]));

    broker.cut();
    gateway.until_stats(|stats| stats["broker"]["state"] == "down").await;
    let unsent = dead_letters(&gateway, &["bad"]).await.remove(0);
    let as_of = dry_run(&gateway, "/discards", json!({"status": "dead"})).await["as_of"].take();
    gateway.post("/subscriptions/other/ack", json!({"message_ids": [unsent]})).await.ok();

    assert_eq!(matched(&gateway, "/discards", json!({"status": "dead", "as_of": as_of})).await, 1);
    assert_eq!(gateway.message(&unsent).await["publish_status"], "pending");
}

#[tokio::test]
async fn a_publish_that_goes_on_for_other_subscriptions_is_out_of_reach() {
    let world = World::new().await;
    let broker = Proxy::to(&world.amqp_url).await;
    let settings = format!("{ORDERS}receipts = true\n{}", PULLED.replace("orders", "other"));
    let gateway = world.launch(&settings).env("AMQP_URL", &broker.url).connected().await;
    broker.cut();
    gateway.until_stats(|stats| stats["broker"]["state"] == "down").await;
    let id = gateway.send("order.created").await;

    let selector = json!({"status": "published", "subscription": "orders"});
    let answer = gateway.post("/discards", selector).await.ok();
    broker.heal();

    assert_eq!(answer["subscriptions"], json!([effect("orders", 1, 1)]));
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, [id]);
}

#[tokio::test]
async fn what_a_rate_holds_back_can_be_ended_with_or_without_receipts() {
    let world = World::new().await;
    let gateway = world.gateway(&ORDERS.replace("orders", "first")).await;
    let ids = gateway.send_many(&["order.created"], 3).await;
    world.until_outbox_is_empty().await;
    let tracked = format!("{}receipts = true\n", ORDERS.replace("orders", "tracked"));
    gateway.reload(&format!("{tracked}{}", ORDERS.replace("orders", "untracked"))).await;
    for name in ["tracked", "untracked"] {
        let route = format!("/subscriptions/{name}/backfill");
        assert_eq!(matched(&gateway, &route, json!({"per_second": 0.001})).await, 3);
    }
    world.until_count("ackgate.outbox", 4).await;

    let erased = gateway.post("/erasures", json!({"message_ids": [ids[2]]})).await.ok();
    let selector = json!({"status": "published", "subscription": "untracked"});
    let discarded = gateway.post("/discards", selector).await.ok();
    let rest = gateway.post("/discards", json!({"status": "published"})).await.ok();

    assert_eq!(
        erased["subscriptions"],
        json!([effect("first", 0, 1), effect("tracked", 1, 0), effect("untracked", 1, 0)])
    );
    assert_eq!(discarded["subscriptions"], json!([effect("untracked", 1, 0)]));
    assert_eq!(
        rest["subscriptions"],
        json!([effect("first", 0, 2), effect("tracked", 2, 1), effect("untracked", 0, 1)])
    );
    for (id, status) in ids.iter().zip(["untracked", "discarded", "discarded"]) {
        let deliveries = gateway.message(id).await["deliveries"].take();
        assert_eq!(deliveries.as_array().unwrap().last().unwrap()["status"], status);
    }
    assert_eq!(world.drain_ids("untracked").await, ids[..1]);
}

#[tokio::test]
async fn a_copy_in_the_queue_stays_out_of_reach_while_a_second_one_waits() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true\nretry = []\n")).await;
    for _ in 0..2 {
        let id = gateway.send("order.created").await;
        gateway.until_status(&id, "published").await;
        world.reject_next("orders").await;
        gateway.until_status(&id, "dead").await;
    }
    matched(&gateway, "/replays", json!({"status": "dead"})).await;
    world.until_outbox_is_empty().await;
    matched(&gateway, "/replays", json!({"status": "published", "per_second": 0.001})).await;

    let answer = gateway.post("/discards", json!({"status": "published"})).await.ok();

    assert_eq!(answer["subscriptions"], json!([effect("orders", 2, 2)]));
}

#[tokio::test]
async fn a_retry_that_waits_in_the_broker_is_out_of_reach_also_after_a_replay() {
    for receipts in [true, false] {
        let world = World::new().await;
        let settings = format!("{ORDERS}receipts = {receipts}\nretry = ['1h']\n");
        let gateway = world.gateway(&settings).await;
        let ids = gateway.send_many(&["order.created"], 2).await;
        world.until_outbox_is_empty().await;
        for _ in &ids {
            world.reject_next("orders").await;
        }
        world.until_count("ackgate.deliveries WHERE status = 'retrying'", 2).await;
        world.until_outbox_is_empty().await;
        let last = json!({"message_ids": [ids[1]]});

        let waiting = dry_run(&gateway, "/erasures", last.clone()).await;
        matched(&gateway, "/replays", json!({"status": "published", "per_second": 0.001})).await;
        let replayed = gateway.post("/erasures", last).await.ok();

        assert_eq!(waiting["subscriptions"], json!([effect("orders", 1, 1)]));
        assert_eq!(replayed["subscriptions"], json!([effect("orders", receipts.into(), 1)]));
        let status = if receipts { "discarded" } else { "untracked" };
        assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["status"], status);
    }
}
