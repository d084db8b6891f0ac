//! Nothing in the outbox, and no change to the topology, holds up other traffic. Counted in messages, not in time.

use reqwest::Method;
use serde_json::json;

use crate::support::{Gateway, World, heavy_turn, until};

const FLOOD: usize = 12_000;
const SETTINGS: &str = "
[subscriptions.flooded]
topics = ['flood.*']
receipts = true
retry = []
[subscriptions.plain]
topics = ['healthy.*']
retry = []
[subscriptions.ordered]
topics = ['healthy.keyed']
receipts = true
ordered = true
retry = []
";

fn enqueue(routing_key: &str, count: usize, deliver_at: &str) -> String {
    format!(
        "SELECT ackgate.enqueue('{routing_key}', '1', deliver_at => {deliver_at}) FROM generate_series(1, {count})"
    )
}

/// `by_http` is done while the broker is away, and `by_sql` while no gateway runs. Then come a plain event, an ordered
/// one and a scheduled one. Each must leave the outbox while most of the flood is still untouched.
async fn assert_overtaken(by_http: impl AsyncFnOnce(&World, &Gateway), by_sql: &str) {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    world.gateway(SETTINGS).await.terminate().await;
    let mut gateway =
        world.launch(SETTINGS).env("AMQP_URL", "amqp://127.0.0.1:1").listening().await;
    by_http(&world, &gateway).await;
    gateway.send("healthy.plain").await;
    gateway.post_raw("/topics/healthy.keyed?ordering_key=k", &[], "1").await.id();
    gateway.terminate().await;
    world.sql(by_sql).await;
    world.sql(&enqueue("healthy.later", 1, "now()")).await;
    world.sql(
        "CREATE TABLE healthy AS SELECT id, now() AS since FROM ackgate.events WHERE routing_key ^@ 'healthy';
        CREATE TABLE overtaken (messages bigint);
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO overtaken SELECT (SELECT count(*) FROM ackgate.outbox WHERE due_at < since) FROM healthy WHERE id = old.message_id;
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER DELETE ON ackgate.outbox FOR EACH ROW EXECUTE FUNCTION note()",
    ).await;

    let _gateway = world.launch(SETTINGS).listening().await;

    // The ordered event has a copy beside its first publish.
    world.until_count("overtaken", 4).await;
    assert_eq!(world.count(&format!("overtaken WHERE messages > {FLOOD} / 3")).await, 4);
}

#[tokio::test]
async fn events_that_come_due_together_are_overtaken() {
    assert_overtaken(async |_, _| {}, &enqueue("flood.a", FLOOD, "now()")).await;
}

#[tokio::test]
async fn unroutable_events_are_overtaken() {
    assert_overtaken(async |_, _| {}, &enqueue("misspelt", FLOOD, "NULL")).await;
}

#[tokio::test]
async fn the_backlog_of_another_topic_is_overtaken() {
    assert_overtaken(
        async |_, gateway| drop(gateway.send_many(&["flood.a"], FLOOD).await),
        "SELECT",
    )
    .await;
}

#[tokio::test]
async fn the_replays_of_another_subscription_are_overtaken() {
    let replay = async |world: &World, gateway: &Gateway| {
        gateway.send_many(&["flood.a"], FLOOD).await;
        world.sql(
            "WITH sent AS (DELETE FROM ackgate.outbox RETURNING message_id)
            INSERT INTO ackgate.tracker (message_id, subscription, attempts, ended_at) SELECT message_id, '', 1, now() FROM sent",
        ).await;
        assert_eq!(
            gateway.post("/replays", json!({"status": "published"})).await.ok()["matched"],
            FLOOD
        );
    };
    assert_overtaken(replay, "SELECT").await;
}

#[tokio::test]
async fn events_that_the_broker_refuses_are_overtaken() {
    let forbid = async |world: &World, gateway: &Gateway| {
        let rights = json!({"exchange": "events", "write": "^(healthy|ackgate-)", "read": ".*"});
        world.manage(Method::PUT, "topic-permissions/VHOST/ackgate", rights).await;
        gateway.send_many(&["flood.a"], FLOOD).await;
    };
    assert_overtaken(forbid, "SELECT").await;
}

#[tokio::test]
async fn a_first_start_publishes_to_a_subscription_once_that_one_is_declared() {
    const SUBSCRIPTIONS: usize = 50;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let section = |n| format!("[subscriptions.s{n:02}]\ntopics = ['t{n}']\n");
    let gateway =
        world.launch(&String::from_iter((0..SUBSCRIPTIONS).map(section))).listening().await;

    let message = gateway.until_status(&gateway.send("t49").await, "published").await;

    assert_eq!(world.depth("s48").await, None);
    assert_eq!((&message["publish_attempts"], world.depth("s49").await), (&json!(1), Some(1)));
}

#[tokio::test]
async fn new_subscriptions_and_a_pause_hold_up_no_publishing_for_the_others() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let old = format!("{}[subscriptions.pulled]\ntopics = ['p']\nmode = 'pull'\n", crate::ORDERS);
    let gateway = world.gateway(&old).await;
    let section = |n| format!("[subscriptions.s{n:02}]\ntopics = ['t{n}']\n");

    gateway.reload(&format!("{old}{}", String::from_iter((0..30).map(section)))).await;
    gateway.post("/subscriptions/pulled/pause", json!({})).await.ok();
    for _ in 0..10 {
        gateway.until_status(&gateway.send("order.a").await, "published").await;
    }

    assert_eq!(world.depth("s29").await, None);
    until("they are declared", async || world.depth("s29").await.is_some()).await;
    assert_eq!(world.depth("orders").await, Some(10));
}
