//! The examples, run against a real gateway. `scripts/test` installs their runtimes.

use serde_json::json;

use crate::{
    consume::pushing::pushed_to,
    support::{PUSH_SECRET, Program, World},
};

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn python_sends_once_and_bills_once() {
    let world = World::new().await;
    let gateway = world.gateway(include_str!("../ackgate.example.toml")).await;
    let folder = tempfile::tempdir().unwrap();
    let database = folder.path().join("billing.db").display().to_string();
    let python =
        |arguments: &[&str]| Program::new("python3", arguments).env("ACKGATE_URL", &gateway.url);
    let send =
        async |order, cents| python(&["examples/python/producer.py", order, cents]).output().await;
    let _consumer = python(&["examples/python/consumer.py", &database]).start();

    let id = send("1", "500").await;
    let repeat = send("1", "500").await;
    let bad = send("2", "-5").await;

    assert_eq!(id, repeat);
    gateway.until_status(&id, "consumed").await;
    let dead = gateway.until_status(&bad, "dead").await;
    assert_eq!(dead["deliveries"][0]["attempts"], 1);
    // As if the ack had been lost.
    gateway
        .post(
            "/replays",
            json!({"subscription": "billing", "status": "consumed", "message_ids": [id]}),
        )
        .await
        .ok();
    world
        .until_count("ackgate.delivery_states WHERE status = 'consumed' AND attempts = 2", 1)
        .await;
    let invoices = "import sqlite3, sys; print(sqlite3.connect(sys.argv[1]).execute('SELECT * FROM invoices').fetchall())";
    assert_eq!(python(&["-c", invoices, &database]).output().await, "[('1', 500)]");
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn node_verifies_the_signature_under_either_of_two_secrets() {
    let world = World::new().await;
    let node = Program::new("node", &["examples/node/endpoint.mjs"]);
    let mut endpoint = node.env("PUSH_SECRET", PUSH_SECRET).env("PORT", "0").start();
    let settings = pushed_to(format!("http://127.0.0.1:{}", endpoint.line().await), "retry = []");
    let launch = |names| {
        world.launch(&settings.replace("'PUSH_SECRET'", names)).env("NEXT", "whsec_bmV4dA==")
    };
    let mut unknown = launch("'NEXT'").connected().await;
    let refused = unknown.until_status(&unknown.send("order.created").await, "dead").await;
    assert!(
        refused["deliveries"][0]["failures"][0]["error"].as_str().unwrap().starts_with("HTTP 401")
    );
    unknown.terminate().await;
    let gateway = launch("['NEXT', 'PUSH_SECRET']").connected().await;

    let id = gateway.post_raw("/topics/order.created", &[], r#"{ "order_id":  "Zoë" }"#).await.id();

    gateway.until_status(&id, "consumed").await;
    assert_eq!(endpoint.line().await, format!("shipping \"Zoë\" for {id}"));
}

#[tokio::test]
#[ignore = "needs PHP: run scripts/test"]
async fn php_sends_receipts_rejects_and_stops_cleanly() {
    let world = World::new().await;
    let gateway = world
        .gateway("[subscriptions.mail]\ntopics = ['order.*']\nreceipts = true\nretry = ['10ms']")
        .await;
    let consumer = Program::new("php", &["examples/php/consumer.php"])
        .env("AMQP_URL", &world.amqp_url)
        .start();

    for (order, status, attempts) in [
        (json!({"email": "a@fine.example"}), "consumed", 1),
        (json!({"email": "a@busy.example"}), "dead", 2),
        (json!({}), "dead", 1),
    ] {
        let id = gateway.post("/topics/order.created", order).await.id();
        assert_eq!(gateway.until_status(&id, status).await["deliveries"][0]["attempts"], attempts);
    }

    world.publish("", "mail", None, b"not JSON").await;
    world
        .until_count("ackgate.messages WHERE source = 'adopted:mail' AND status = 'dead'", 1)
        .await;

    consumer.terminate();
    consumer.rest().await;
}

#[tokio::test]
#[ignore = "needs curl and jq: run scripts/test"]
async fn a_worker_in_plain_http_acks_and_nacks() {
    let gateway = World::new().await.gateway(&format!("{}retry = []", crate::PULLED)).await;
    let worker = Program::new("examples/http/worker.sh", &["orders", "jq", "-e", ".is_fine"]);
    let _worker = worker.env("ACKGATE_URL", &gateway.url).start();

    let fine = gateway.post("/topics/order.created", json!({"is_fine": true})).await.id();
    let bad = gateway.post("/topics/order.created", json!({})).await.id();

    gateway.until_status(&fine, "consumed").await;
    let dead = gateway.until_status(&bad, "dead").await;
    assert_eq!(dead["deliveries"][0]["failures"][0]["error"], "exit code 1");
}
