//! One subscription's trouble holds up no other, and floods none with duplicates.

use std::collections::BTreeSet;

use serde_json::json;

use crate::support::{World, until};

const SETTINGS: &str = "[subscriptions.orders]\ntopics = ['order.*', 'both']
[subscriptions.rude]\ntopics = ['both']\n";

#[tokio::test]
async fn tries_at_a_full_queue_give_the_others_only_a_few_duplicates() {
    let world = World::new().await;
    let gateway = world.gateway(SETTINGS).await;
    world.set_policy("^rude$", json!({"max-length": 1})).await;
    until("the queue is full", async || {
        gateway.send("both").await;
        world.count("ackgate.outbox WHERE setbacks > 0").await > 0
    })
    .await;
    gateway.send_many(&["both"], 500).await;
    let sent = world.count("ackgate.events").await;

    until("each has had three turns", async || {
        world.sql("UPDATE ackgate.outbox SET due_at = now() WHERE setbacks < 3").await;
        world.count("ackgate.outbox WHERE setbacks < 3").await == 0
    })
    .await;

    assert!(world.depth("orders").await < Some(sent + 100));
    world.delete("policies/VHOST/rude").await;
    world.until_outbox_is_empty().await;
    assert_eq!(BTreeSet::from_iter(world.drain_ids("rude").await).len(), sent);
}

#[tokio::test]
async fn a_queue_that_confirms_nothing_is_gone_round_and_gets_everything_once_it_is_back() {
    let world = World::with_own_broker().await;
    let gateway = world.gateway(SETTINGS).await;
    world.suspend("rude", true).await;
    let mut shared = vec![gateway.send("both").await];
    gateway.until_logged("a queue confirms nothing").await;

    shared.extend(gateway.send_many(&["both"], 1500).await);
    let own = gateway.send_many(&["order.a"], 100).await;

    world.until_count("ackgate.messages WHERE status = 'published'", own.len()).await;
    let mut arrived = BTreeSet::new();
    until("the healthy queue has them all", async || {
        arrived.extend(world.drain_ids("orders").await);
        arrived.len() == own.len() + shared.len()
    })
    .await;
    assert_eq!(gateway.log().matches("no link to the broker").count(), 1);
    world.suspend("rude", false).await;
    until("the outbox is empty", async || {
        world.sql("UPDATE ackgate.outbox SET due_at = now() WHERE due_at > now()").await;
        world.count("ackgate.outbox").await == 0
    })
    .await;
    assert!(BTreeSet::from_iter(world.drain_ids("rude").await).into_iter().eq(shared));
}

#[tokio::test]
async fn many_subscriptions_share_their_connections_and_each_is_still_watched() {
    let world = World::new().await;
    let link = crate::support::Proxy::to(&world.amqp_url).await;
    let section =
        |n| format!("[subscriptions.s{n}]\ntopics = ['t{n}']\nmode = 'pull'\nretry = []\n");
    let launch = world.launch(&String::from_iter((0..25).map(section)));
    let gateway = launch.env("AMQP_URL", &link.url).connected().await;
    // The broker closes a connection that begins to consume from a queue while that is being deleted.
    let channel = world.channel().await;
    until("its inlet is read", async || {
        let passive = lapin::options::QueueDeclareOptions { passive: true, ..Default::default() };
        let queue = channel.queue_declare("s17".into(), passive, Default::default()).await;
        queue.unwrap().consumer_count() == 1
    })
    .await;

    world.delete("queues/VHOST/s17").await;
    world.delete("exchanges/VHOST/ackgate.work.s3").await;

    until("the queue is back", async || world.depth("s17").await.is_some()).await;
    until("the exchange is back", async || {
        let all = world.manage(reqwest::Method::GET, "exchanges/VHOST", json!({})).await;
        all.to_string().contains("\"ackgate.work.s3\"")
    })
    .await;
    assert!(link.connections() <= 14, "{}", link.connections());
    drop(gateway);
}
