//! Work stays in proportion, whatever the planner believes. Counted in rows read, not in time.

use crate::{
    PULLED,
    support::{Proxy, World, heavy_turn},
};

#[tokio::test]
async fn tables_that_were_analysed_while_empty_are_never_walked_whole() {
    const MESSAGES: usize = 10_000;
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let mut gateway = world
        .launch(&format!("{PULLED}retry = ['0s']"))
        .env("AMQP_URL", &proxy.url)
        .connected()
        .await;
    gateway.send("order.first").await;
    world.until_outbox_is_empty().await;
    for table in ["events", "tracker", "outbox", "deliveries", "open_deliveries"] {
        world.sql(&format!("ALTER TABLE ackgate.{table} SET (autovacuum_enabled = off)")).await;
    }
    world.sql("VACUUM ANALYZE").await;
    let use_everything = async |round: usize| {
        let path = format!("/topics/order.x?idempotency_key={round}&wait=published");
        let id = gateway.post_raw(&path, &[], "1").await.id();
        gateway.post_raw(&path, &[], "1").await.id();
        gateway.message(&id).await;
        gateway.get("/messages?limit=5").await.ok();
        let pulled = gateway.pull(1).await.remove(0);
        gateway.consume("nack", serde_json::json!({"message_id": pulled["message_id"], "attempt": pulled["attempt"]})).await.ok();
    };
    use_everything(0).await;

    gateway.send_many(&["order.created"], MESSAGES).await;
    for round in 1..=30 {
        use_everything(round).await;
    }

    // A session reports its counts as it ends.
    gateway.terminate().await;
    world
        .until_count(
            "pg_stat_activity WHERE datname = current_database() AND application_name = 'ackgate'",
            0,
        )
        .await;
    let reads = "SELECT string_agg(relname || ' ' || seq_tup_read + idx_tup_fetch, ', ') FROM pg_stat_user_tables WHERE seq_tup_read + idx_tup_fetch > $1";
    let excessive: Option<String> = sqlx::query_scalar(reads)
        .bind(12 * MESSAGES as i64)
        .fetch_one(&mut world.db().await)
        .await
        .unwrap();
    assert_eq!(excessive, None);
    assert_eq!(
        world
            .count(&format!(
                "pg_stat_user_tables WHERE relname = 'outbox' AND n_tup_del > {MESSAGES}"
            ))
            .await,
        1
    );
}
