//! Each finding of `ackgate check`, by causing it.

use serde_json::json;

use crate::{
    ORDERS, PULLED,
    support::{Launch, Proxy, Server, World, until},
};

/// Asserts that a finding is made, and that a serious one fails the command.
pub async fn assert_finds(launch: Launch, findings: &[&str]) {
    let output = launch.run(&["check"]).await;
    let report = String::from_utf8(output.stdout).unwrap().replace("  ", " ");
    for finding in findings {
        let (level, words) = finding.split_once(' ').unwrap();
        assert!(
            report.lines().any(|line| line.starts_with(level) && line.contains(words)),
            "{finding}: {report}"
        );
    }
    assert_eq!(
        output.status.success(),
        !findings.iter().any(|finding| finding.starts_with("SERIOUS")),
        "{report}"
    );
}

#[tokio::test]
async fn a_sound_setup_passes_once_it_is_migrated() {
    let world = World::new().await;
    assert_finds(world.launch(ORDERS), &["SERIOUS migrations are pending"]).await;
    assert_eq!(world.depth("orders").await, None);

    drop(world.gateway(ORDERS).await);

    let report = world.launch(ORDERS).output(&["check"]).await;
    assert!(
        report.lines().count() == 3 && report.lines().all(|line| line.starts_with("ok")),
        "{report}"
    );
}

#[tokio::test]
async fn a_server_that_is_away_or_refuses_the_login() {
    let world = World::new().await;
    let database = Proxy::to(&world.database_url).await;
    let broker = Proxy::to(&world.amqp_url).await;
    let [database_url, amqp_url] = [&database, &broker].map(|proxy| {
        let mut url = proxy.url.clone();
        url.set_password(Some("wrong")).unwrap();
        url
    });
    let launch = || Launch::new("").env("DATABASE_URL", &database_url).env("AMQP_URL", &amqp_url);
    assert_finds(launch(), &["SERIOUS password authentication failed", "SERIOUS ACCESS_REFUSED"])
        .await;

    database.cut();
    broker.cut();

    assert_finds(launch(), &["SERIOUS Postgres", "SERIOUS RabbitMQ at"]).await;
}

#[tokio::test]
async fn a_postgres_that_may_forget_a_commit() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    drop(world.gateway("").await);
    let _standby = Server::start_with("postgres", &[("PRIMARY", world.postgres.url.as_str())]);
    for name in ["fsync", "synchronous_commit", "full_page_writes", "autovacuum"] {
        world.as_admin(&format!("ALTER SYSTEM SET {name} = off")).await;
    }
    world
        .as_admin(&format!("ALTER DATABASE {} SET default_transaction_read_only = on", world.name))
        .await;
    world.as_admin("SELECT pg_reload_conf()").await;
    until("it has taken effect", async || {
        world.count("pg_stat_replication WHERE current_setting('fsync') = 'off'").await == 1
    })
    .await;

    let findings = [
        "SERIOUS fsync",
        "SERIOUS synchronous_commit",
        "SERIOUS read-only",
        "warning full_page_writes",
        "warning autovacuum",
        "warning asynchronous",
    ];
    assert_finds(world.launch(""), &findings).await;
}

#[tokio::test]
async fn topology_that_has_drifted_conflicts_or_is_classic() {
    let world = World::new().await;
    world.add_queue("theirs", json!({"x-queue-type": "classic"})).await;
    world.add_queue("sound", json!({"x-queue-type": "quorum"})).await;
    drop(world.gateway(ORDERS).await);
    let foreign = |name| format!("[subscriptions.{name}]\ndeclare = false\n");

    let classic =
        foreign("theirs") + "[subscriptions.ranked]\ntopics = ['#']\nqueue_type = 'classic'";
    let warnings = [
        "warning queue theirs is",
        "warning queue ranked is",
        "warning not yet applied",
        "warning subscription orders is in use",
    ];
    assert_finds(world.launch(&classic), &warnings).await;
    assert!(!world.launch(&foreign("sound")).output(&["check"]).await.contains("classic"));
    assert_finds(
        world.launch(&format!("{ORDERS}delivery_limit = 9")),
        &["SERIOUS x-delivery-limit"],
    )
    .await;
    world.delete("queues/VHOST/orders").await;
    world.delete("exchanges/VHOST/events").await;
    let settings = format!("other_exchanges = ['legacy']\n{ORDERS}{}", foreign("absent"));
    let serious = [
        "SERIOUS queue orders has vanished",
        "SERIOUS exchange events has vanished",
        "SERIOUS exchange legacy",
        "SERIOUS queue absent",
    ];
    assert_finds(world.launch(&settings), &serious).await;
}

#[tokio::test]
async fn the_verdict_stands_when_nobody_reads_the_report() {
    let world = World::new().await;

    assert_eq!(world.launch(ORDERS).run_unread(&["check"]).await.code(), Some(1));
    assert!(world.launch(ORDERS).run_unread(&["migrate"]).await.success());
    assert!(world.launch(ORDERS).run_unread(&["check"]).await.success());
}

#[tokio::test]
async fn a_setting_that_the_provider_makes_up_for_can_be_waived_by_name() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    drop(world.gateway("").await);
    world.as_admin("ALTER SYSTEM SET fsync = off").await;
    world.as_admin("SELECT pg_reload_conf()").await;
    world.until_count("pg_settings WHERE name = 'fsync' AND setting = 'off'", 1).await;

    world.launch("").error(&["check", "--waive", "autovacuum"]).await;

    assert!(
        world
            .launch("")
            .output(&["check", "--waive", "fsync"])
            .await
            .contains("fsync is off, which is waived")
    );
}

#[tokio::test]
async fn a_change_that_a_start_would_refuse() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    gateway.until_status(&gateway.send("order.a").await, "published").await;

    for (change, finding) in
        [("ordered = true", "SERIOUS orders.ordered"), ("queue = 'other'", "SERIOUS orders.queue")]
    {
        assert_finds(world.launch(&format!("{PULLED}{change}")), &[finding]).await;
    }
}

#[tokio::test]
async fn a_database_that_cannot_hold_all_text() {
    let world =
        World::new().await.with_another_database("ENCODING LATIN1 TEMPLATE template0").await;

    assert_finds(world.launch(""), &["SERIOUS encoding is LATIN1"]).await;

    assert!(world.launch("").error(&["serve"]).await.contains("encoding is LATIN1"));
}

#[tokio::test]
async fn a_broker_that_takes_less_than_max_payload() {
    let world = World::new().await;
    drop(world.gateway("").await);

    assert_finds(world.launch("max_payload = '17MiB'"), &["SERIOUS max size 16777216"]).await;
}
