//! Background jobs are bounded, pass over a bad item, and say how they are.

use futures_util::{StreamExt, stream::FuturesUnordered};
use serde_json::{Value, json};

use crate::{
    ORDERS, PULLED,
    support::{Gateway, World, until},
};

async fn until_job(gateway: &Gateway, name: &str, is_ok: bool) -> Value {
    let job =
        |stats: &Value| stats["jobs"].as_array()?.iter().find(|job| job["name"] == name).cloned();
    let stats = gateway.until_stats(|stats| job(stats).is_some_and(|job| job["ok"] == is_ok)).await;
    job(&stats).unwrap()
}

#[tokio::test]
async fn reports_beyond_what_postgres_takes_are_turned_away() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let id = gateway.send("order.created").await;
    gateway.pull(1).await;
    let mut blocker = world.db().await;
    sqlx::raw_sql("BEGIN; LOCK ackgate.deliveries").execute(&mut blocker).await.unwrap();

    let acks = (0..40).map(|_| gateway.consume("ack", json!({"message_ids": vec![&id; 1000]})));
    let mut acks: FuturesUnordered<_> = acks.collect();
    let mut refusal = None;
    while refusal.is_none()
        && let Some(answer) = acks.next().await
    {
        refusal = Some(answer).filter(|answer| answer.json["code"] == "overloaded");
    }

    assert!(refusal.expect("the queue has no bound").headers.contains_key("retry-after"));
    drop((blocker, acks));
    until("acks count again", async || {
        gateway.consume("ack", json!({"message_ids": [id]})).await.status == 200
    })
    .await;
}

#[tokio::test]
async fn a_report_that_always_fails_fails_alone() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = []")).await;
    let ids = gateway.send_many(&["order.created"], 20).await;
    gateway.pull(20).await;
    let cursed = &ids[3];
    world
        .sql(&format!("ALTER TABLE ackgate.deliveries ADD CHECK (message_id <> '{cursed}' OR status = 'processing');
            ALTER TABLE ackgate.tracker ADD CHECK (message_id <> '{cursed}' OR subscription = '')"))
        .await;

    let answer = gateway.consume("ack", json!({"message_ids": ids[..10]})).await;
    assert_eq!(world.ids_with_status("consumed").await.len(), 9);
    assert!(
        answer.problem(503, "database_unavailable")["detail"].as_str().unwrap().contains(cursed)
    );
    world.sql("UPDATE ackgate.deliveries SET due_at = now() WHERE status = 'processing'").await;

    world.until_count("ackgate.messages WHERE status = 'dead'", 10).await;
    let job = until_job(&gateway, "clock", false).await;
    assert!(job["set_aside"] == 1 && job["last_error"].as_str().unwrap().contains(cursed), "{job}");
    assert!(gateway.get("/metrics").await.text.contains("ackgate_job_ok{job=\"clock\"} 0"));
}

#[tokio::test]
async fn a_receipt_that_always_fails_is_kept_and_holds_up_no_other() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERS}receipts = true")).await;
    let ids = gateway.send_many(&["order.created"], 3).await;
    world.until_outbox_is_empty().await;
    world
        .sql(&format!(
            "ALTER TABLE ackgate.tracker ADD CONSTRAINT curse CHECK (message_id <> '{}' OR subscription = '')",
            ids[0]
        ))
        .await;

    for id in &ids {
        let receipt = json!({"message_id": id, "outcome": "consumed"}).to_string();
        world.publish("ackgate.receipts", "orders", None, receipt.as_bytes()).await;
    }

    world.until_count("ackgate.messages WHERE status = 'consumed'", 2).await;
    until_job(&gateway, "receipts", false).await;
    world.sql("ALTER TABLE ackgate.tracker DROP CONSTRAINT curse").await;
    gateway.until_status(&ids[0], "consumed").await;
}

#[tokio::test]
async fn a_row_that_cannot_be_read_settled_or_deleted_holds_up_no_other() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("retention = '1s'\n{ORDERS}")).await;
    let later = json!({"routing_key": "order.x", "payload": 1, "delay_seconds": 3600});
    let ids = gateway.post("/events/batch", json!(vec![later; 10])).await.ids();
    let [unreadable, unsettled, undeletable] = [&ids[0], &ids[1], &ids[2]];

    world
        .sql(&format!(
            "UPDATE ackgate.events SET headers = '[1]' WHERE id = '{unreadable}';
            ALTER TABLE ackgate.tracker ADD CHECK (message_id <> '{unsettled}' OR subscription <> '');
            CREATE TABLE theirs (id uuid REFERENCES ackgate.events); INSERT INTO theirs VALUES ('{undeletable}');
            UPDATE ackgate.outbox SET due_at = now()"
        ))
        .await;

    world.until_count("ackgate.events", 3).await;
    assert_eq!(until_job(&gateway, "resend", false).await["set_aside"], 2);
    assert_eq!(until_job(&gateway, "retention", false).await["set_aside"], 1);
    gateway.get("/readyz").await.ok();
}

#[tokio::test]
async fn an_instance_is_unready_for_as_long_as_intake_cannot_write() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    world
        .sql(
            "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
            CREATE TRIGGER refuse BEFORE INSERT ON ackgate.events FOR EACH ROW EXECUTE FUNCTION refuse()",
        )
        .await;

    gateway.post("/topics/order.x", json!(1)).await.problem(503, "database_unavailable");

    assert!(
        until_job(&gateway, "intake", false).await["last_error"]
            .as_str()
            .unwrap()
            .contains("disk_full")
    );
    gateway.get("/readyz").await.problem(503, "database_unavailable");
    world.sql("DROP TRIGGER refuse ON ackgate.events").await;
    gateway.get("/readyz").await.ok();
    assert!(until_job(&gateway, "intake", true).await["last_success_at"].is_string());
    assert_eq!(world.count("ackgate.events").await, 0);
}
