//! After an erasure, nothing that a message said is left.

use serde_json::{Value, json};

use crate::{
    ORDERED, ORDERS, PULLED,
    maintain::replays::matched,
    support::{Consumer, Gateway, Mode, Program, Reply, World, until},
};

const MARKER: &str = "zoe-marker";

fn marked(number: usize) -> Value {
    json!({
        "routing_key": "order.a", "payload": {"customer": {"id": 42, "name": MARKER}}, "headers": {"who": MARKER},
        "correlation_id": MARKER, "ordering_key": MARKER, "idempotency_key": format!("{MARKER}-{number}"),
    })
}

async fn nack(gateway: &Gateway, id: &str, attempt: i32, retry: bool) {
    gateway.pull(1).await;
    let nack = json!({"message_id": id, "attempt": attempt, "error": MARKER, "retry": retry});
    gateway.consume("nack", nack).await.ok();
}

#[tokio::test]
async fn a_marker_is_left_nowhere_and_no_queued_copy_is_handed_out() {
    let world = World::new().await;
    let pushed = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    let gateway = world.gateway(&format!("{ORDERED}on_dead = 'skip'\n{}", pushed.settings)).await;
    gateway.post("/subscriptions/push/pause", json!({})).await.ok();
    // These end up consumed, dead, queued, held and scheduled.
    let mut ids = gateway.post("/events/batch", (0..4).map(marked).collect()).await.ids();
    let mut later = marked(4);
    (later["ordering_key"], later["delay_seconds"]) = (Value::Null, json!(999));
    ids.push(gateway.post("/events", later).await.id());
    let enqueue = format!(
        "SELECT ackgate.enqueue('order.a', '[\"{MARKER}\"]', idempotency_key => '{MARKER}', delay_seconds => 999)"
    );
    world.sql(&enqueue).await;
    nack(&gateway, &ids[0], 1, false).await;
    assert_eq!(
        matched(&gateway, "/replays", json!({"error": MARKER, "correlation_id": MARKER})).await,
        1
    );
    gateway.consume_next(&ids[1]).await;
    nack(&gateway, &ids[2], 1, false).await;
    until("one is queued", async || {
        gateway.message(&ids[3]).await["deliveries"][0]["status"] == "queued"
    })
    .await;
    world.until_count("ackgate.outbox", 2).await;
    let bystander = gateway.send("order.a").await;
    assert!(gateway.get("/audit").await.text.contains(MARKER));

    assert_eq!(matched(&gateway, "/erasures", json!({"payload": MARKER})).await, 6);

    assert_eq!(matched(&gateway, "/erasures", json!({"message_ids": ids})).await, 0);
    let message = gateway.message(&ids[2]).await;
    assert!(message["erased_at"].is_string() && message["status"] == "discarded", "{message}");
    assert_eq!(gateway.message(&ids[1]).await["deliveries"][0]["status"], "consumed");
    gateway.get(&format!("/messages/{}/payload", ids[0])).await.problem(410, "erased");
    let repeat = gateway.post("/events", marked(0)).await;
    assert!(repeat.id() == ids[0] && repeat.json["duplicate"] == true);
    world.sql(&enqueue).await;
    let reused = format!("/topics/order.a?idempotency_key={MARKER}-0");
    gateway.post_raw(&reused, &[], "2").await.problem(422, "idempotency_key_reused");
    assert_eq!(
        matched(&gateway, "/replays", json!({"status": "consumed", "subscription": "orders"}))
            .await,
        0
    );
    gateway.post("/subscriptions/push/resume", json!({})).await.ok();
    gateway.consume_next(&bystander).await;
    gateway.until_status(&bystander, "consumed").await;
    assert!(pushed.attempts().iter().map(|each| &each.id).eq([&bystander]));
    let dump = "source scripts/servers.sh && install_servers && \"$postgres_bin/pg_dump\" \"$0\"";
    let dump = Program::new("bash", &["-c", dump, world.database_url.as_str()]).output().await;
    assert!(dump.contains(&ids[0]) && dump.contains(&hex::encode("order_id")));
    for text in [dump, gateway.log(), gateway.get("/audit").await.text] {
        assert!(!text.contains(MARKER) && !text.contains(&hex::encode(MARKER)), "{text}");
    }
    assert_eq!(world.count("ackgate.events").await, 7);
}

#[tokio::test]
async fn an_amqp_consumers_rejection_does_not_bring_an_erased_message_back() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let ids = [
        gateway.post("/events?wait=published", marked(0)).await.id(),
        gateway.send("order.a").await,
    ];
    assert_eq!(matched(&gateway, "/erasures", json!({"payload": "customer.id=42"})).await, 1);
    let mut consumer = Consumer::named("orders", Mode::Amqp, |_| Reply::Fail).await;

    consumer.start(&world.amqp_url, &gateway.url);

    until("the other is retried", async || consumer.numbers(&ids[1]).len() > 1).await;
    assert_eq!((consumer.numbers(&ids[0]), world.count("ackgate.events").await), (vec![1], 2));
    assert_eq!(gateway.message(&ids[0]).await["status"], "published");
}

#[tokio::test]
async fn an_endpoints_answer_stays_out_of_the_log_and_is_erased_from_the_stats() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let echo = axum::Router::new()
        .fallback(async |body: String| (axum::http::StatusCode::BAD_GATEWAY, body));
    tokio::spawn(async { axum::serve(listener, echo).await });
    let settings = format!("{ORDERS}mode = 'push'\nurl = '{url}'\nsecret_env = 'PUSH_SECRET'");
    let gateway = World::new().await.gateway(&settings).await;

    gateway.post("/events/batch", (0..5).map(marked).collect()).await.ids();

    gateway.until_logged("the consumer is failing").await;
    assert!(gateway.until_state("failing").await["detail"].as_str().unwrap().contains(MARKER));
    gateway.post("/erasures", json!({"subscription": "orders"})).await.ok();
    gateway.until_stats(|stats| stats["subscriptions"][0]["detail"] == "(erased)").await;
    assert!(!gateway.log().contains(MARKER));
}

#[tokio::test]
async fn the_command_says_how_many_and_asks_first() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("retention = '1s'\n{PULLED}")).await;
    gateway.post("/events", marked(0)).await.id();
    let erase = ["erase", "--payload", "customer.id=42"];

    for reply in ["", "n\n"] {
        let refusal = gateway.command().input(reply.to_owned()).error(&erase).await;
        assert!(refusal.contains("1 would be erased") && refusal.contains("--yes"), "{refusal}");
    }

    assert_eq!(gateway.command().input("Y\r\n".to_owned()).output(&erase).await, "1 erased\n");
    assert_eq!(gateway.command().output(&[&erase[..], &["--yes"]].concat()).await, "0 erased\n");
    world.until_count("ackgate.events", 0).await;
    assert_eq!(world.count("ackgate.erased_keys").await, 0);
}

#[tokio::test]
async fn a_value_is_erased_wherever_a_payload_holds_it_and_a_batchs_key_does_not_stay() {
    const ADDRESS: &str = "a@shop.example";
    let world = World::new().await;
    let gateway = world.gateway(crate::ORDERS).await;
    let wrapped = json!({"Message": json!({"to": ADDRESS}).to_string()});
    let batch = [wrapped, json!({"seen": {ADDRESS: true}}), json!({"to": "ba@shop.example"})]
        .map(|payload| json!({"routing_key": "order.a", "payload": payload}));
    let send_batch = async || {
        gateway
            .post_raw("/events/batch", &[("idempotency-key", ADDRESS)], json!(batch).to_string())
            .await
            .ids()
    };
    let ids = send_batch().await;
    let xml = format!("<to>{ADDRESS}</to>");
    gateway.post_raw("/topics/order.a", &[("content-type", "text/xml")], xml).await.id();

    assert_eq!(gateway.post("/erasures", json!({"payload": ADDRESS})).await.ok()["matched"], 3);

    assert_eq!(
        world.count(&format!("ackgate.batches AS row WHERE row::text LIKE '%{ADDRESS}%'")).await,
        0
    );
    let found =
        gateway.get(&format!("/messages?idempotency_key={ADDRESS}")).await.ok()["messages"].take();
    assert_eq!(json!([found[0]["message_id"], found[1]]), json!([ids[2], null]));
    assert_eq!(send_batch().await, ids);
}

#[tokio::test]
async fn what_is_erased_or_discarded_never_comes_back_once_retention_has_taken_it() {
    let world = World::new().await;
    let amqp = "[subscriptions.plain]\ntopics = ['order.*']\n[subscriptions.tracked]\ntopics = ['order.*']\nreceipts = true";
    let gateway = world.gateway(&format!("retention = '1s'\n{}{amqp}", crate::PULLED)).await;
    gateway.consume("pause", json!({})).await.ok();
    let ids = gateway.send_many(&["order.a"], 2).await;
    world.until_outbox_is_empty().await;
    gateway.post("/erasures", json!({"message_ids": [ids[0]]})).await.ok();
    gateway.post("/discards", json!({"message_ids": [ids[1]], "status": "published"})).await.ok();
    world.until_count("ackgate.events", 0).await;

    gateway.consume("resume", json!({})).await.ok();
    for queue in ["plain", "tracked", "tracked"] {
        world.reject_next(queue).await;
    }

    // A foreign message behind them shows that the rejections have been read.
    for name in ["plain", "tracked"] {
        world.publish(&format!("ackgate.rejected.{name}"), "marker", None, b"1").await;
    }
    world.until_count("ackgate.events WHERE routing_key = 'marker'", 2).await;
    assert_eq!(world.count("ackgate.events WHERE routing_key <> 'marker'").await, 0);
    assert!(!gateway.log().contains("ERROR"), "{}", gateway.log());
    let acked = gateway.consume("ack", json!({"message_ids": ids})).await.ok();
    assert_eq!(acked["unknown"], json!(ids));
    assert_eq!(
        gateway.consume("pull", json!({"wait_seconds": 0})).await.ok()["messages"],
        json!([])
    );
}
