//! `?wait=`

use futures_util::future::join_all;
use serde_json::json;

use crate::{PULLED, support::World};

#[tokio::test]
async fn many_waiters_hear_of_what_another_instance_did_and_hold_no_connection() {
    let world = World::new().await;
    let (one, other) = (world.gateway(PULLED).await, world.gateway(PULLED).await);
    let waiters =
        join_all((0..200).map(|n| one.post("/topics/order.x?wait=consumed&timeout=80", json!(n))));
    let consume = async {
        let ids: Vec<_> =
            other.pull(200).await.iter().map(|each| each["message_id"].clone()).collect();
        assert!(world.count("pg_stat_activity WHERE datname = current_database()").await <= 25);
        other
            .consume("nack", json!({"message_id": ids[0], "attempt": 1, "retry": false}))
            .await
            .ok();
        other.consume("ack", json!({"message_ids": ids[1..]})).await.ok();
    };

    let (answers, ()) = tokio::join!(waiters, consume);

    let count = |status| {
        answers
            .iter()
            .filter(|answer| answer.status == 202 && answer.json["status"] == status)
            .count()
    };
    assert_eq!((count("consumed"), count("dead")), (199, 1));
}

#[tokio::test]
async fn a_timeout_or_a_stop_gives_the_status_as_it_is() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let sent = gateway
        .post("/events?wait=published", json!({"routing_key": "order.x", "payload": 1}))
        .await;
    assert_eq!(sent.json["status"], "published");
    let path = format!("/messages/{}", sent.id());
    assert_eq!(
        gateway.get(&format!("{path}?wait=consumed&timeout=0.1")).await.ok()["status"],
        "published"
    );
    for query in ["wait=dead", "timeout=5", "wait=consumed&timeout=121"] {
        gateway.get(&format!("{path}?{query}")).await.problem(422, "invalid");
    }

    let (answer, ()) =
        tokio::join!(gateway.post("/topics/order.x?wait=consumed&timeout=120", json!(1)), async {
            world.until_count("ackgate.events", 2).await;
            gateway.signal(nix::sys::signal::Signal::SIGTERM);
        });

    assert_eq!(answer.status, 202);
}
