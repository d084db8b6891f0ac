//! Starting, stopping, migrating and describing itself.

use std::collections::BTreeSet;

use futures_util::future::join_all;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::Value;

use crate::{
    ORDERS,
    support::{Launch, World, until},
};

#[tokio::test]
async fn sigterm_finishes_the_requests_in_progress() {
    let world = World::new().await;
    let mut gateway = world.gateway(ORDERS).await;
    let sender = async |_| {
        let mut ids = Vec::new();
        while let Ok(answer) =
            gateway.request(Method::POST, "/topics/order.created").body("1").send().await
        {
            assert_eq!(answer.status(), 202);
            ids.push(
                answer.json::<Value>().await.unwrap()["message_id"].as_str().unwrap().to_owned(),
            );
        }
        ids
    };

    let (ids, ()) = tokio::join!(join_all((0..10).map(sender)), async {
        until("there is load", async || world.count("ackgate.events").await > 200).await;
        gateway.signal(Signal::SIGTERM);
    });

    assert!(gateway.terminate().await.success());
    assert_eq!(world.count("ackgate.outbox WHERE claimed_until IS NOT NULL").await, 0);
    let _successor = world.gateway(ORDERS).await;
    crate::publish::broker_faults::assert_all_arrive(&world, &BTreeSet::from_iter(ids.concat()))
        .await;
}

#[tokio::test]
async fn migrations_stay_in_their_schema_and_can_be_run_apart() {
    let world = World::new().await;
    assert!(world.launch("").error(&["serve", "--no-migrate"]).await.contains("ackgate migrate"));

    assert!(world.launch("").run(&["migrate"]).await.status.success());

    assert_eq!(world.count("pg_class WHERE relnamespace = 'public'::regnamespace").await, 0);
    let too_early =
        sqlx::raw_sql("SELECT ackgate.enqueue('a', '1')").execute(&mut world.db().await).await;
    assert!(too_early.unwrap_err().to_string().contains("start the gateway once"));
    world.sql("INSERT INTO ackgate.migrations VALUES (9999, 'from a newer version', now(), true, '', 0)").await;
    let gateway = world.gateway("").await;
    let address = gateway.url.trim_start_matches("http://");
    assert!(world.launch("").run(&["healthcheck", "--listen", address]).await.status.success());
}

#[tokio::test]
async fn a_refused_login_is_named_without_the_password() {
    let world = World::new().await;
    let mut url = world.database_url.clone();
    url.set_password(Some("hunter2")).unwrap();

    let error = world.launch("").env("DATABASE_URL", url).error(&["serve"]).await;

    assert!(
        error.contains("password authentication failed") && !error.contains("hunter2"),
        "{error}"
    );
}

#[tokio::test]
async fn the_committed_spec_is_the_one_that_is_served() {
    let committed = include_str!("../../openapi/openapi.json");
    let printed = Launch::new("").run(&["openapi"]).await.stdout;
    assert!(printed == committed.as_bytes(), "run: cargo run -- openapi > openapi/openapi.json");

    let gateway = World::new().await.gateway("").await;

    assert_eq!(
        gateway.get("/openapi.json").await.ok(),
        serde_json::from_str::<Value>(committed).unwrap()
    );
    let page = gateway.get("/docs").await;
    assert!(page.text.contains("swagger-ui-bundle.js") && !page.text.contains("https://"));
    assert_eq!(gateway.get("/docs/swagger-ui-bundle.js").await.status, 200);
}

#[tokio::test]
async fn a_version_that_the_database_has_outgrown_stops_and_does_not_start() {
    let world = World::new().await;
    let mut gateway = world.gateway(ORDERS).await;

    world
        .sql("UPDATE ackgate.deployment SET oldest_version = '{99,1,0}', catalog_version = DEFAULT")
        .await;

    assert!(!gateway.exit_status().await.success());
    for log in [gateway.log(), world.launch(ORDERS).error(&["serve"]).await] {
        assert!(log.contains("the database needs Ackgate 99.1.0 or later"), "{log}");
    }
}
