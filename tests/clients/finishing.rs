//! Scenarios of how a handler ends: with a result and events, too late, or with its whole process.

use serde_json::{Value, json};

use super::{program, working::send};
use crate::{
    ORDERED, PULLED,
    support::{Gateway, World},
};

const NEXT: &str = "[subscriptions.next]\ntopics = ['next']\nmode = 'pull'\n";

async fn send_all(gateway: &Gateway, payloads: &[(&str, &str)]) -> Vec<String> {
    let event = |(payload, key): &(_, _)| json!({"routing_key": "order.a", "payload": payload, "ordering_key": key});
    gateway.post("/events/batch", payloads.iter().map(event).collect()).await.ids()
}

fn first_error(message: &Value) -> &str {
    message["deliveries"][0]["failures"][0]["error"].as_str().unwrap()
}

pub async fn a_result_and_events_go_with_the_ack_and_only_then(client: &str) {
    let world = World::new().await;
    let idle = PULLED.replace("orders", "idle");
    let gateway = world.gateway(&format!("{idle}{NEXT}{PULLED}retry = ['10ms']")).await;
    let _worker = program(client, &gateway.url, &["work", "2"]).start();

    let printed = program(client, &gateway.url, &["ask", "emit and fail once"]).output().await;

    assert_eq!(printed, "consumed 2");
    let emitted = gateway.post("/subscriptions/next/pull", json!({"max": 10})).await.ok();
    let seen = emitted["messages"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["payload"], it["priority"]]));
    assert_eq!(Value::from_iter(seen), json!([[2, 7]]));
}

pub async fn a_refused_event_fails_its_own_message_and_keeps_its_line_in_order(client: &str) {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{NEXT}{ORDERED}retry = []")).await;
    let sent = [
        ("emit", "a"),
        ("emit badly", "b"),
        ("emit", "b"),
        ("plain", "b"),
        ("emit", "c"),
        ("plain", "d"),
    ];
    let ids = send_all(&gateway, &sent).await;

    let worker = program(client, &gateway.url, &["work", "4", "ten per key"]).start();

    assert!(first_error(&gateway.until_status(&ids[1], "dead").await).contains("priority"));
    for place in [0, 4, 5] {
        gateway.until_status(&ids[place], "consumed").await;
    }
    worker.terminate();
    worker.rest().await;
    assert_eq!(world.count("ackgate.deliveries WHERE status = 'held' AND attempts = 0").await, 2);
    assert_eq!(world.count("ackgate.events WHERE routing_key = 'next'").await, 2);
}

pub async fn a_handler_that_is_late_fails_and_keeps_no_other_from_its_place(client: &str) {
    let gateway = World::new().await.gateway(&format!("{ORDERED}retry = ['10ms']")).await;
    let [hung, behind] = [send(&gateway, "hang once").await, send(&gateway, "next").await];

    let mut worker = program(client, &gateway.url, &["work", "1", "three seconds"]).start();

    gateway.until_status(&behind, "consumed").await;
    assert!(first_error(&gateway.message(&hung).await).contains("did not end within 3 s"));
    // This one holds up the worker's own loop, unless it has a thread.
    let blocking = send(&gateway, "block").await;
    let has_failed = |it: &Value| it["deliveries"][0]["failures"][0].is_object();
    gateway.until_message(&blocking, "has failed", has_failed).await;
    worker.tell("go on").await;
    worker.terminate();
    drop(worker.process.stdin.take());
    worker.rest().await;
}

pub async fn a_message_that_kills_its_worker_dies_alone(client: &str) {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}retry = ['10ms']\nlease = '2s'")).await;
    let ids =
        send_all(&gateway, &[&[("crash", "k")], &[("take a moment", "k"); 7][..]].concat()).await;

    let supervisor = async {
        loop {
            program(client, &gateway.url, &["work", "8"]).start().process.wait().await.unwrap();
        }
    };
    tokio::select! {
        () = world.until_count("ackgate.deliveries WHERE status <> 'dead'", 0) => {}
        () = supervisor => {}
    }

    assert_eq!(world.ids_with_status("dead").await, [ids[0].clone()].into());
    assert_eq!(first_error(&gateway.message(&ids[1]).await), "the lease ran out");
}
