//! While Postgres is unwell callers get 503, and afterwards all is as before.

use std::time::Duration;

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;
use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{Gateway, Proxy, Server, World, eventually, pause, until},
};

const STALLED_COMMITS: &str = "pg_stat_activity WHERE wait_event = 'SyncRep'";

async fn stall_commits(world: &World) {
    world.set_synchronous_standbys("absent").await;
    // The setting takes a moment to have effect, and only a write shows that it has.
    until("a commit waits for the standby", async || {
        let (mut db, write) = (world.db().await, "SELECT pg_logical_emit_message(true, '', '')");
        tokio::spawn(async move { sqlx::query(write).execute(&mut db).await.is_ok() });
        world.count(STALLED_COMMITS).await > 0
    })
    .await;
}

async fn first_accepted(gateway: &Gateway) -> String {
    let accepted = async || {
        Some(gateway.post("/topics/order.created", json!(1)).await)
            .filter(|answer| answer.status == 202)
    };
    eventually("events are accepted again", accepted).await.id()
}

#[tokio::test]
async fn connections_that_go_silent_are_replaced() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.database_url).await;
    let gateway = world.launch(ORDERS).env("DATABASE_URL", &proxy.url).connected().await;
    proxy.silence();
    let refusal = gateway.post("/topics/order.created", json!(1)).await;
    refusal.problem(503, "database_unavailable");
    assert!(refusal.headers.contains_key("retry-after"));
    gateway.get("/readyz").await.problem(503, "database_unavailable");
    gateway.get("/healthz").await.ok();

    proxy.silence_open_connections();

    gateway.until_status(&first_accepted(&gateway).await, "published").await;
    gateway.get("/readyz").await.ok();
}

#[tokio::test]
async fn a_database_that_turns_read_only_causes_no_republishing() {
    let world = World::new().await;
    let broker = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &broker.url).connected().await;
    gateway.until_status(&gateway.send("order.created").await, "published").await;
    broker.hold_answers();
    let in_flight = gateway.send("order.created").await;
    world.until_count("ackgate.outbox WHERE claimed_until IS NOT NULL", 1).await;
    let name = &world.name;
    world.as_admin(&format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    world
        .as_admin(&format!(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
        ))
        .await;
    broker.heal();
    gateway.until_logged("read-only transaction").await;
    gateway.post("/topics/order.created", json!(1)).await.problem(503, "database_unavailable");
    gateway.get("/readyz").await.problem(503, "database_unavailable");
    assert!(gateway.get("/metrics").await.text.contains("ackgate_database_up 0"));

    // Sessions that are open now stay read-only, like those to a demoted primary.
    world.as_admin(&format!("ALTER DATABASE {name} RESET default_transaction_read_only")).await;

    gateway.until_status(&first_accepted(&gateway).await, "published").await;
    gateway.until_status(&in_flight, "published").await;
    assert_eq!(world.drain("orders").await.len(), 3);
}

#[tokio::test]
async fn clients_that_hang_up_leave_nothing_half_done() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let mut random = StdRng::seed_from_u64(16);
    for round in 0..30 {
        let requests = (0..20).map(|n| {
            let event = json!({"routing_key": "order.created", "payload": n, "idempotency_key": format!("{round}-{n}")});
            let request = gateway.request(Method::POST, "/events/batch").header("idempotency-key", format!("{round}-{n}"));
            request.json(&[event]).timeout(Duration::from_micros(random.random_range(0..1000 * (round + 1) * 2))).send()
        });
        join_all(requests).await;
    }
    gateway.send("order.created").await;

    world.until_outbox_is_empty().await;

    let stored = world.count("ackgate.events").await;
    assert_eq!(world.ids_with_status("published").await.len(), stored);
    assert_eq!(world.drain("orders").await.len(), stored);
    // Retention is between two statements now and then, but has no lock on this table meanwhile.
    let left_open = "pg_stat_activity JOIN pg_locks USING (pid)
        WHERE datname = current_database() AND state LIKE 'idle in%' AND relation = 'ackgate.batches'::regclass";
    assert_eq!(world.count(left_open).await, 0);
}

#[tokio::test]
async fn a_request_that_postgres_refuses_does_not_fail_its_neighbours() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    world.sql("ALTER TABLE ackgate.events ADD CHECK (routing_key <> 'order.cursed')").await;
    let path = |n| if n % 10 == 5 { "/topics/order.cursed" } else { "/topics/order.created" };

    let answers = join_all((0..50).map(|n| gateway.post(path(n), json!(n)))).await;

    for (n, answer) in answers.iter().enumerate() {
        assert_eq!(answer.status, if n % 10 == 5 { 422 } else { 202 });
    }
    until("the others are published", async || {
        world.ids_with_status("published").await.len() == 45
    })
    .await;
}

#[tokio::test]
async fn nothing_is_accepted_that_the_synchronous_standby_lacks() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    let gateway = world.gateway(ORDERS).await;
    let event = json!({"routing_key": "order.created", "payload": 1, "idempotency_key": "k"});
    stall_commits(&world).await;
    let end_the_waits = format!("SELECT pg_terminate_backend(pid, 5000) FROM {STALLED_COMMITS}");

    // A commit whose wait is ended can be read, though it is on the primary alone.
    until("the event is on the primary", async || {
        world.sql(&end_the_waits).await;
        gateway.post("/events", event.clone()).await.problem(503, "database_unavailable");
        world.sql(&end_the_waits).await;
        world.count("ackgate.events").await == 1
    })
    .await;
    for _ in 0..3 {
        gateway.post("/events", event.clone()).await.problem(503, "database_unavailable");
    }

    gateway.until_logged("its synchronous standby does not answer").await;
    until("it is unready", async || gateway.get("/readyz").await.status == 503).await;
    world.set_synchronous_standbys("").await;
    until("the repeat is accepted", async || {
        gateway.post("/events", event.clone()).await.json["duplicate"] == true
    })
    .await;
}

#[tokio::test]
async fn a_lease_that_ends_while_the_standby_is_awaited_uses_no_attempt() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    let gateway = world.gateway(&format!("{PULLED}retry = []\nlease = '10m'")).await;
    gateway.send("order.created").await;
    gateway.pull(1).await;
    stall_commits(&world).await;

    world.sql("SET synchronous_commit = local; UPDATE ackgate.deliveries SET due_at = now()").await;
    // Well past the gateway's deadline for a write.
    pause(12_000).await;
    world.set_synchronous_standbys("").await;

    world.until_count("ackgate.deliveries WHERE status = 'processing'", 0).await;
    assert_eq!(world.count("ackgate.delivery_states WHERE last_error IS NOT NULL").await, 0);
    assert_eq!(gateway.pull(1).await[0]["attempt"], 1);
}

#[tokio::test]
async fn a_full_disk_gives_503_loses_nothing_and_ends_unaided() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    let gateway = world.gateway(ORDERS).await;
    // The size of a WAL segment, so that it is the tables that run out of room.
    world.postgres.command("limit-files 16777216").await;
    let mut ids = Vec::new();
    let refusal = loop {
        let noise = rand::distr::SampleString::sample_string(
            &rand::distr::Alphanumeric,
            &mut rand::rng(),
            500_000,
        );
        let answer = gateway.post("/topics/order.a", json!(noise)).await;
        if answer.status != 202 || ids.len() > 100 {
            break answer;
        }
        ids.push(answer.id());
    };

    refusal.problem(503, "database_unavailable");
    world.postgres.command("limit-files unlimited").await;

    ids.push(first_accepted(&gateway).await);
    gateway.get("/readyz").await.ok();
    crate::publish::broker_faults::assert_all_arrive(&world, &ids.into_iter().collect()).await;
}

#[tokio::test]
async fn a_batch_that_postgres_is_too_slow_to_record_is_recorded_in_parts() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    // The whole batch would take 6 s, and the gateway's deadline is 5 s.
    let slow_writes = "
        CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.06); RETURN OLD; END';
        CREATE TRIGGER dawdle BEFORE DELETE ON ackgate.outbox FOR EACH ROW EXECUTE FUNCTION dawdle()";
    world.sql(slow_writes).await;

    gateway.send_many(&["order.created"], 100).await;

    gateway.until_logged("cannot record what was published").await;
    world.until_count("ackgate.messages WHERE status = 'published'", 100).await;
}
