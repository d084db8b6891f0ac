//! Events that are stored in the commit of an ack, or not at all.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    ORDERED, PULLED,
    http::access::make_key,
    support::{Gateway, World},
};

const NEXT: &str = "[subscriptions.next]\ntopics = ['next.*']\nmode = 'pull'\nordered = true\n";
const EMITTED: &str = "ackgate.events WHERE caused_by IS NOT NULL";

fn lease(message: &Value, events: Value) -> Value {
    json!({"message_id": message["message_id"], "lease_id": message["lease_id"], "events": events})
}

fn event(payload: impl Into<Value>) -> Value {
    json!({"routing_key": "next.step", "payload": payload.into()})
}

fn keyed(key: &str, payload: i32) -> Value {
    json!({"routing_key": "next.step", "payload": payload, "idempotency_key": key})
}

async fn pull_next(gateway: &Gateway, max: usize) -> Vec<Value> {
    let request = json!({"max": max, "per_key": max, "wait_seconds": 60});
    gateway.post("/subscriptions/next/pull", request).await.ok()["messages"]
        .as_array()
        .unwrap()
        .clone()
}

#[tokio::test]
async fn only_the_ack_that_counts_sends_its_events_however_many_race() {
    let world = World::new().await;
    let settings = format!("{PULLED}{NEXT}");
    let (gateway, other) = tokio::join!(world.gateway(&settings), world.gateway(&settings));
    let id = gateway.send("order.a").await;
    let first = gateway.pull(1).await.remove(0);
    gateway.consume("release", json!({"leases": [{"message_id": id, "attempt": 1}]})).await.ok();
    let second = gateway.pull(1).await.remove(0);

    let stale = gateway.consume("ack", json!({"leases": [lease(&first, json!([event("stale")]))]}));
    assert_eq!(stale.await.ok()["stale"], json!([id]));
    let acks = json!([lease(&second, json!([event("a"), event("b")]))]);
    let by_ack = [&gateway, &other]
        .repeat(5)
        .into_iter()
        .map(|it| it.consume("ack", json!({"leases": acks})));
    let by_pull = other.consume("pull", json!({"ack": acks, "wait_seconds": 0}));
    for answer in join_all(by_ack.chain([by_pull])).await {
        assert_eq!(answer.ok()["stale"], json!([]));
    }

    assert_eq!(world.count(EMITTED).await, 2);
    let emitted = pull_next(&gateway, 10).await;
    assert_eq!(Vec::from_iter(emitted.iter().map(|each| &each["payload"])), ["a", "b"]);
    world.until_outbox_is_empty().await;
    let listed = gateway.get(&format!("/messages?caused_by={id}")).await.ok();
    assert_eq!(
        Vec::from_iter(listed["messages"].as_array().unwrap().iter().map(|it| &it["caused_by"])),
        [&id, &id]
    );
    assert_eq!(
        gateway.command().output(&["list", "--caused-by", &id]).await.matches("next.step").count(),
        2
    );
    assert_eq!(gateway.post("/erasures", json!({"caused_by": id})).await.ok()["matched"], 2);
}

#[tokio::test]
async fn an_event_takes_the_correlation_id_and_the_trace_unless_it_has_its_own() {
    let gateway = World::new().await.gateway(&format!("{PULLED}{NEXT}")).await;
    let [inherited, own] =
        ["1", "2"].map(|digit| format!("00-{}-{}-01", digit.repeat(32), digit.repeat(16)));
    let trace = [("traceparent", &*inherited), ("tracestate", "a=b")];
    gateway.post_raw("/topics/order.a?correlation_id=c", &trace, "1").await.id();
    let with_own = json!({"routing_key": "next.step", "payload": 2, "correlation_id": "d", "headers": {"traceparent": own}});

    let acks = [lease(&gateway.pull(1).await[0], json!([event(1), with_own]))];
    gateway.consume("ack", json!({"leases": acks})).await.ok();

    let seen = pull_next(&gateway, 2)
        .await
        .into_iter()
        .map(|it| json!([it["correlation_id"], it["headers"]]));
    let expected = json!([["c", {"traceparent": inherited, "tracestate": "a=b"}], ["d", {"traceparent": own}]]);
    assert_eq!(Value::from_iter(seen), expected);
}

#[tokio::test]
async fn a_refused_event_names_its_place_and_nothing_is_acked() {
    let (key, section) =
        make_key("worker --publish order.* --publish next.* --subscription orders").await;
    let schema = "[schemas.step]\ntopics = ['next.step']\nfile = 'step.json'\n";
    let world = World::new().await;
    let mut gateway = world
        .launch(&format!("{PULLED}{NEXT}{schema}{section}"))
        .file("step.json", r#"{"type": "integer"}"#)
        .connected()
        .await;
    gateway.use_key(&key);
    gateway.post("/events", keyed("used", 1)).await.id();
    gateway.send_many(&["order.a"], 2).await;
    let messages = gateway.pull(2).await;
    let acks =
        |events| json!([lease(&messages[0], json!([event(1)])), lease(&messages[1], events)]);

    for (bad, status, code, field) in [
        (json!({"routing_key": "next.step"}), 422, "invalid", "leases[1].events[1].payload"),
        (
            json!({"routing_key": "theirs", "payload": 1}),
            403,
            "forbidden",
            "leases[1].events[1].routing_key",
        ),
        (event("text"), 422, "schema_violation", ""),
        (keyed("used", 2), 422, "idempotency_key_reused", "leases[1].events[1].idempotency_key"),
    ] {
        let answer = gateway.consume("ack", json!({"leases": acks(json!([event(1), bad]))})).await;
        let problem = answer.problem(status, code);
        assert_eq!((&problem["field"], &problem["index"]), (&json!(field), &json!(1)));
        assert!(
            problem["detail"].as_str().unwrap().starts_with("leases[1].events[1]: "),
            "{problem}"
        );
    }
    let twice =
        json!({"leases": [lease(&messages[0], json!([])), lease(&messages[0], json!([event(1)]))]});
    assert_eq!(gateway.consume("ack", twice).await.problem(422, "invalid")["field"], "leases[1]");
    let too_many = json!({"ack": acks(json!(vec![event(1); 1001]))});
    assert_eq!(
        gateway.consume("pull", too_many).await.problem(413, "too_large")["field"],
        "ack[1].events"
    );

    assert_eq!(world.count("ackgate.deliveries WHERE status = 'processing'").await, 2);
    assert_eq!(world.count(EMITTED).await, 0);
    gateway.consume("ack", json!({"leases": acks(json!([keyed("used", 1)]))})).await.ok();
    assert_eq!(world.count(EMITTED).await, 1);
}

#[tokio::test]
async fn an_ack_is_undone_if_postgres_refuses_its_event() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}{NEXT}")).await;
    world.sql("ALTER TABLE ackgate.events ADD CHECK (payload <> '13')").await;
    let ids = gateway.send_many(&["order.a"], 2).await;
    let messages = gateway.pull(2).await;

    let ack = |(message, payload)| {
        gateway.consume("ack", json!({"leases": [lease(message, json!([event(payload)]))]}))
    };
    let answers = join_all(messages.iter().zip([13, 14]).map(ack)).await;

    assert_eq!([answers[0].status, answers[1].status], [422, 200]);
    assert_eq!(gateway.message(&ids[0]).await["deliveries"][0]["status"], "processing");
    assert_eq!(world.count(EMITTED).await, 1);
}

#[tokio::test]
async fn an_event_is_not_lost_as_the_duplicate_of_one_whose_ack_did_not_count() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{PULLED}{NEXT}")).await;
    let id = gateway.send("order.a").await;
    let unknown = json!({"message_id": uuid::Uuid::nil(), "attempt": 1, "events": [keyed("k", 1)]});

    let acks = [unknown, lease(&gateway.pull(1).await[0], json!([keyed("k", 1)]))];
    gateway.consume("ack", json!({"leases": acks})).await.ok();

    assert_eq!(world.count(&format!("ackgate.events WHERE caused_by = '{id}'")).await, 1);
}

#[tokio::test]
async fn events_join_their_lines_in_order_also_the_line_that_their_cause_leaves() {
    let gateway = World::new().await.gateway(&format!("{ORDERED}{NEXT}")).await;
    gateway.send_keyed(&["k"; 2]).await;
    let in_line =
        |routing_key, n| json!({"routing_key": routing_key, "payload": n, "ordering_key": "k"});

    for n in [10, 20] {
        let events = json!([
            in_line("next.step", n),
            in_line("order.again", n),
            in_line("next.step", n + 1)
        ]);
        gateway
            .consume("ack", json!({"leases": [lease(&gateway.pull(1).await[0], events)]}))
            .await
            .ok();
    }

    let next = pull_next(&gateway, 4).await;
    assert_eq!(Vec::from_iter(next.iter().map(|each| &each["payload"])), [10, 11, 20, 21]);
    assert_eq!(gateway.pull(1).await[0]["payload"], 10);
}

#[tokio::test]
async fn a_late_ack_sends_no_events_out_of_their_order_nor_for_an_erased_message() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("{ORDERED}{NEXT}")).await;
    let ids = gateway.send_keyed(&["k"; 2]).await;
    let both =
        gateway.consume("pull", json!({"max": 2, "per_key": 2})).await.ok()["messages"].take();
    let late = json!({"leases": ([0, 1].map(|place| lease(&both[place], json!([event(1)]))))});
    gateway
        .consume("release", json!({"leases": [{"message_id": ids[0], "attempt": 1}]}))
        .await
        .ok();
    gateway.pull(1).await;

    assert_eq!(gateway.consume("ack", late.clone()).await.ok()["stale"], json!(ids));
    gateway.post("/erasures", json!({"message_ids": ids})).await.ok();
    assert_eq!(gateway.consume("ack", late).await.ok()["stale"], json!(ids));

    assert_eq!(world.count(EMITTED).await, 0);
}
