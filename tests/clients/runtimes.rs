//! The thread that keeps the leases, in programs that have changed their language's runtime.

use serde_json::json;
use tokio::net::TcpSocket;

use super::{link_to, program, working::send};
use crate::{
    PULLED,
    support::{Program, World, until},
};

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn under_gevent_a_handler_keeps_its_lease() {
    let gateway = World::new().await.gateway(&format!("{PULLED}lease = '5s'\nretry = []")).await;
    let id = gateway.post("/topics/order.a", json!(6)).await.id();
    let green = Program::new("python3", &["tests/scripts/clients/green.py"]);
    let mut worker = green.env("ACKGATE_URL", &gateway.url).start();
    assert_eq!(worker.line().await, "started 1");

    worker.terminate();

    assert!(worker.rest().await.is_empty());
    assert_eq!(gateway.message(&id).await["status"], "consumed");
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn when_pythons_lease_thread_dies_handlers_are_told_and_work_fails() {
    let gateway = World::new().await.gateway(PULLED).await;
    send(&gateway, "break the thread").await;

    let mut worker = program("plain", &gateway.url, &["work", "2"]).start();

    assert_eq!(worker.line().await, "started break the thread 1");
    assert_eq!(worker.line().await, "ended break the thread 1");
    until("it has ended", async || worker.process.try_wait().unwrap().is_some()).await;
    assert_eq!(worker.process.wait().await.unwrap().code(), Some(1));
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn a_python_handler_that_outlives_its_worker_ends_quietly() {
    let gateway = World::new().await.gateway(PULLED).await;
    send(&gateway, "late").await;

    assert_eq!(program("plain", &gateway.url, &["outlive"]).output().await, "ended");
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn a_gateway_that_only_the_programs_own_fetch_reaches_is_worked() {
    let gateway = World::new().await.gateway(PULLED).await;
    // A port that is taken but not listened on refuses every connection.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let nowhere = format!("http://{}", closed.local_addr().unwrap());
    let refusing = format!("{}/elsewhere", gateway.url);

    for (url, way) in [
        (&nowhere, "reroute fetch"),
        (&nowhere, "reroute dispatcher"),
        (&refusing, "reroute fetch"),
    ] {
        let id = send(&gateway, "fine").await;
        let worker = program("typescript", url, &["work", "1", way]);
        let worker = worker.env("REAL_URL", &gateway.url).start();

        gateway.until_status(&id, "consumed").await;
        worker.terminate();
        assert_eq!(worker.rest().await, ["started fine 1", "ended fine 1"]);
    }
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn nodes_lease_thread_outlasts_preloads_and_an_outage_at_the_start() {
    let gateway = World::new().await.gateway(PULLED).await;
    let link = link_to(&gateway).await;
    link.replace(b"200 OK", b"503 No");
    let preload = "./tests/scripts/clients/preload.mjs";
    let options = format!("--import \"{preload}\" --no-deprecation --import={preload}");
    let worker = program("typescript", &link.url, &["work", "1", "show log"]);
    let mut worker = worker.env("NODE_OPTIONS", options).start();
    assert!(worker.line().await.contains("cannot pull"));

    link.heal();
    send(&gateway, "fine").await;

    // A worker that does without the thread logs so first.
    assert_eq!(worker.line().await, "started fine 1");
}
