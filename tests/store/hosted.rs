//! Servers as providers run them: behind a pooler, with change data capture, and with low limits.

use futures_util::future::join_all;
use serde_json::json;
use sqlx::{Connection, PgConnection};

use crate::{
    PULLED,
    support::{Gateway, Server, World, until},
};

/// Sends twice under one key, lets a lease run out, and consumes the retry.
async fn use_every_table(gateway: &Gateway) {
    let send = async || {
        gateway
            .post_raw(
                "/events/batch",
                &[("idempotency-key", "k")],
                r#"{"routing_key": "order.x", "payload": 1}"#,
            )
            .await
            .ids()
    };
    let ids = send().await;
    assert_eq!(send().await, ids);
    until("it is pulled", async || {
        gateway.consume("pull", json!({"lease_seconds": 0.01})).await.ok()["messages"] != json!([])
    })
    .await;
    assert_eq!(gateway.pull(1).await[0]["attempt"], 2);
    gateway.consume("ack", json!({"message_ids": ids})).await.ok();
    assert_eq!(
        gateway.get("/messages?status=consumed").await.ok()["messages"][0]["message_id"],
        ids[0]
    );
    let stats = gateway.until_stats(|stats| stats["totals"]["consumed"] == 1).await;
    assert!(
        stats["jobs"].as_array().unwrap().iter().all(|job| job["last_error"].is_null()),
        "{stats}"
    );
}

#[tokio::test]
#[ignore = "needs PgBouncer: run scripts/test"]
async fn a_stock_pgbouncer_works_in_both_modes_and_its_other_clients_notice_nothing() {
    for mode in ["session", "transaction"] {
        let world = World::new().await;
        let (_pooler, url) = Server::pgbouncer(&world.database_url, mode);
        let launch = || world.launch(PULLED).env("DATABASE_URL", &url);
        let (gateway, _other) = tokio::join!(launch().connected(), launch().output(&["migrate"]));

        use_every_table(&gateway).await;

        assert!(launch().output(&["check"]).await.contains("a pooler is in between"));
        // Open transactions hold on to their sessions, so between them they see all that are idle.
        let mut neighbours = Vec::new();
        for _ in 0..5 {
            let options = url.as_str().parse::<sqlx::postgres::PgConnectOptions>().unwrap();
            let mut db =
                PgConnection::connect_with(&options.extra_float_digits(None)).await.unwrap();
            let left_behind = "BEGIN; SELECT WHERE current_setting('enable_seqscan') = 'off'
                OR current_setting('statement_timeout') <> '0' OR current_setting('lock_timeout') <> '0'
                OR EXISTS (SELECT FROM pg_prepared_statements)
                OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())";
            assert!(
                sqlx::raw_sql(left_behind).fetch_all(&mut db).await.unwrap().is_empty(),
                "{mode}"
            );
            neighbours.push(db);
        }
    }
}

#[tokio::test]
#[ignore = "needs PgBouncer: run scripts/test"]
async fn a_202_waits_for_the_disk_with_or_without_a_pooler() {
    let world = World::new().await;
    world.as_admin(&format!("ALTER DATABASE {} SET synchronous_commit = off", world.name)).await;
    let (_pooler, pooled) = Server::pgbouncer(&world.database_url, "transaction");
    let gateways = join_all(
        [&pooled, &world.database_url]
            .map(|url| world.launch("").env("DATABASE_URL", url).listening()),
    )
    .await;
    world.sql("ALTER TABLE ackgate.events ADD COLUMN commit text DEFAULT current_setting('synchronous_commit')").await;

    join_all(gateways.iter().map(|gateway| gateway.send("a"))).await;

    assert_eq!(world.count("ackgate.events WHERE commit = 'on'").await, 2);
}

#[tokio::test]
async fn every_table_may_be_in_a_publication() {
    let world = World::new().await;
    world.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
    let gateway = world.gateway(PULLED).await;

    use_every_table(&gateway).await;

    let without_identity = "pg_class WHERE relnamespace = 'ackgate'::regnamespace AND relkind = 'r'
        AND relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL";
    assert_eq!(world.count(without_identity).await, 0);
}

#[tokio::test]
async fn more_missing_names_than_channels_hold_up_neither_a_start_nor_a_refill() {
    let world = World::new().await;
    let section =
        |n| format!("[subscriptions.s{n}]\ntopics = ['order.*']\nreceipts = true\nretry = []\n");
    let settings =
        format!("other_exchanges = ['absent']\n{}", String::from_iter((0..4).map(section)));
    let gateway = world
        .launch(&settings)
        .env("AMQP_URL", format!("{}?channel_max=8", world.amqp_url))
        .connected()
        .await;
    // Each of these costs the publisher a channel.
    for _ in 0..10 {
        gateway
            .until_status(&gateway.post("/topics/a?exchange=absent", json!(1)).await.id(), "failed")
            .await;
    }
    gateway.until_status(&gateway.send("order.created").await, "published").await;

    world.delete("vhosts/VHOST").await;
    world.add_vhost().await;

    until("it is refilled", async || world.depth("s3").await > Some(0)).await;
}
