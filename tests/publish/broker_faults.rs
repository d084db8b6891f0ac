//! Whatever the broker does, events are accepted and none is lost.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use crate::{
    ORDERS,
    support::{Gateway, Proxy, Server, World, heavy_turn, pause, until},
};

/// For publishing, the topology, receipts and the one subscription.
const CONNECTIONS: usize = 4;

/// Sends events for as long as `faults` takes, and gives their ids. Every one must get a 202.
pub async fn under_load(gateway: &Gateway, faults: impl Future<Output = ()>) -> BTreeSet<String> {
    let done = CancellationToken::new();
    let sender = async |_| {
        let mut ids = Vec::new();
        while !done.is_cancelled() && ids.len() < 20_000 {
            ids.extend(gateway.send_many(&["order.created"], 5).await);
            pause(40).await;
        }
        ids
    };
    let (ids, ()) = tokio::join!(join_all((0..3).map(sender)), async {
        faults.await;
        done.cancel();
    });
    ids.into_iter().flatten().collect()
}

pub async fn assert_all_arrive(world: &World, ids: &BTreeSet<String>) {
    world.until_outbox_is_empty().await;
    assert!(!ids.is_empty());
    assert_eq!(world.ids_with_status("published").await, *ids);
    assert_eq!(BTreeSet::from_iter(world.drain_ids("orders").await), *ids);
}

#[tokio::test]
async fn killing_the_broker_under_load_loses_nothing() {
    let world = World::with_own_broker().await;
    let gateway = world.gateway(ORDERS).await;

    let ids = under_load(&gateway, async {
        for _ in 0..3 {
            let published =
                async || world.count("ackgate.messages WHERE status = 'published'").await;
            let before = published().await;
            until("publishing is under way", async || published().await > before + 100).await;
            world.rabbitmq.command("kill").await;
            world.rabbitmq.command("start").await;
        }
    })
    .await;

    assert_all_arrive(&world, &ids).await;
}

#[tokio::test]
async fn a_long_outage_fails_nothing_and_drains_unaided() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    proxy.cut();
    let ids = gateway.send_many(&["order.created"], 300).await;
    world.sql("UPDATE ackgate.outbox SET due_at = due_at - interval '30 days'").await;
    world.sql("UPDATE ackgate.events SET accepted_at = accepted_at - interval '30 days'").await;
    let before = proxy.connections();
    until("the back-off is at its longest", async || proxy.connections() > before + 6).await;
    assert_eq!(world.ids_with_status("pending").await.len(), 300);
    gateway.get("/readyz").await.ok();

    proxy.heal();

    assert_all_arrive(&world, &ids.into_iter().collect()).await;
}

#[tokio::test]
async fn a_memory_alarm_holds_messages_back_and_nothing_else() {
    let world = World::with_own_broker().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let mut gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;

    let mut ids = under_load(&gateway, async {
        world.rabbitmq.command("ctl set_vm_memory_high_watermark 0.000001").await;
        gateway.until_logged("broker alarm").await;
        // Longer than the deadlines for heartbeats and confirms.
        pause(13_000).await;
    })
    .await;

    let held = gateway.send("order.created").await;
    assert_eq!(gateway.message(&held).await["status"], "pending");
    assert_eq!(proxy.connections(), CONNECTIONS);
    assert_eq!(gateway.get("/stats").await.ok()["broker"]["state"], "alarm");
    crate::cli::check::assert_finds(world.launch(ORDERS), &["SERIOUS broker alarm"]).await;
    let old = "pg_stat_activity WHERE datname = current_database() AND xact_start < now() - interval '5s'";
    assert_eq!(world.count(old).await, 0);
    let asked = Instant::now();
    assert!(gateway.terminate().await.success());
    assert!(asked.elapsed() < Duration::from_secs(10), "Docker would have killed it");

    let _successor = world.gateway(ORDERS).await;
    world.rabbitmq.command("ctl set_vm_memory_high_watermark 0.6").await;
    ids.insert(held);
    assert_all_arrive(&world, &ids).await;
}

/// Less the connections to Postgres, whose number follows how many tasks chance to run at once.
async fn other_handles(world: &World, gateway: &Gateway) -> usize {
    let ours =
        "pg_stat_activity WHERE datname = current_database() AND application_name = 'ackgate'";
    let connections = world.count(ours).await;
    gateway.handles() - connections
}

#[tokio::test]
async fn a_silent_link_is_given_up_and_leaks_nothing() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    until("all are open", async || proxy.connections() == CONNECTIONS).await;
    let handles = other_handles(&world, &gateway).await;

    proxy.silence();

    let id = gateway.send("order.created").await;
    gateway.until_logged("no link to the broker").await;
    // From here on the proxy is a listener that accepts and says nothing.
    until("it has tried again and again", async || proxy.connections() >= CONNECTIONS + 4).await;
    assert!(gateway.log().contains("did not answer in time"));
    // The slack is for the one attempt in progress.
    let is_flat = async || other_handles(&world, &gateway).await <= handles + 3;
    until("the handles are back to what they were", is_flat).await;
    proxy.heal();
    assert_all_arrive(&world, &[id].into()).await;
}

#[tokio::test]
async fn a_wrong_password_or_vhost_is_named_and_retried_at_a_pace() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let mut wrong_password = proxy.url.clone();
    let wrong_vhost = proxy.url.join("/nowhere").unwrap();
    wrong_password.set_password(Some("hunter2")).unwrap();
    let started = Instant::now();

    let gateway = world
        .launch(ORDERS)
        .env("AMQP_URL", format!("{wrong_password},{wrong_vhost}"))
        .listening()
        .await;

    gateway.until_logged("ACCESS_REFUSED").await;
    gateway.until_logged("vhost nowhere not found").await;
    let handles = other_handles(&world, &gateway).await;
    until("it has tried again and again", async || proxy.connections() >= 8).await;
    assert!(started.elapsed() > Duration::from_secs(4));
    let is_flat = async || other_handles(&world, &gateway).await <= handles + 1;
    until("the handles are back to what they were", is_flat).await;
    let log = gateway.log();
    assert!(!log.contains("hunter2") && !log.contains(world.amqp_url.password().unwrap()));
}

#[tokio::test]
async fn the_next_node_is_tried_when_one_is_down() {
    let world = World::new().await;
    let (first, second) = (Proxy::to(&world.amqp_url).await, Proxy::to(&world.amqp_url).await);
    let gateway = world
        .launch(ORDERS)
        .env("AMQP_URL", format!("{}, {}", first.url, second.url))
        .connected()
        .await;

    first.cut();

    gateway.until_status(&gateway.send("order.created").await, "published").await;
    assert!(second.connections() > 0);
}

#[tokio::test]
async fn a_backlog_drains_into_a_broker_that_comes_back_empty() {
    let world = World::with_own_broker().await;
    drop(world.gateway(ORDERS).await);
    world.rabbitmq.command("kill").await;
    let gateway = world.launch(ORDERS).listening().await;

    let ids = under_load(&gateway, async {
        world.rabbitmq.command("wipe").await;
        world.rabbitmq.command("start").await;
        world.add_vhost().await;
    })
    .await;

    assert_all_arrive(&world, &ids).await;
}

#[tokio::test]
async fn a_classic_queue_on_a_dead_node_holds_up_no_other_and_gets_what_a_new_topic_missed() {
    let _turn = heavy_turn().await;
    let world = World::with_own_broker().await;
    let join = || Server::start_with("rabbitmq", &[("JOIN", world.rabbitmq.url.as_str())]);
    let (home, _third) = (join(), join());
    let via_home = home.url.join(world.amqp_url.path()).unwrap();
    let classic =
        "[subscriptions.mail]\ntopics = ['mail']\nqueue_type = 'classic'\nreceipts = true";
    let settings = format!("{ORDERS}{classic}");
    let urls = format!("{via_home},{}", world.amqp_url);
    let gateway = world.launch(&settings).env("AMQP_URL", urls).connected().await;
    gateway.until_status(&gateway.send("mail").await, "published").await;

    home.command("kill").await;

    gateway.until_logged("no link to the broker").await;
    gateway.until_status(&gateway.send("order.created").await, "published").await;
    let mail_is =
        async |state| gateway.get("/stats").await.json["subscriptions"][0]["state"] == state;
    until("the queue is known to be away", async || mail_is("misconfigured").await).await;

    let widened = world.gateway(&settings.replace("['mail']", "['mail', 'order.*']")).await;
    let missed = widened.send("order.created").await;
    widened.until_status(&missed, "published").await;
    home.command("start").await;

    until("the queue is back", async || mail_is("ok").await).await;
    until("it has the message", async || {
        // The copy's back-off has grown for as long as the node took to boot.
        world.sql("UPDATE ackgate.outbox SET due_at = now() WHERE subscription = 'mail'").await;
        world.drain_ids("mail").await.contains(&missed)
    })
    .await;
    assert!(!gateway.log().contains("gone from the broker"));
}
