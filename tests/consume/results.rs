//! A consumer's result, in each mode, and the sender who waits for it.

use serde_json::{Value, json};

use crate::{
    PULLED,
    consume::pushing::pushed_to,
    http::access::make_key,
    support::{Endpoint, World},
};

/// With what storing it as `jsonb`, or reading it as numbers, would change.
const RESULT: &str = r#"{"z":1.10,"a":"\u0000é","id":9007199254740993}"#;

fn with_result(message: &Value, result: &str) -> String {
    let (id, lease) = (&message["message_id"], &message["lease_id"]);
    format!(r#"{{"leases": [{{"message_id": {id}, "lease_id": {lease}, "result": {result}}}]}}"#)
}

#[tokio::test]
async fn one_post_gets_a_jobs_result_beside_an_idle_subscription_and_only_three_parties_see_it() {
    let keys = [
        "sender --publish #",
        "worker --subscription orders",
        "idler --subscription idle",
        "boss --operator",
    ];
    let keys = futures_util::future::join_all(keys.map(make_key)).await;
    let sections = String::from_iter(keys.iter().map(|(_, section)| section.as_str()));
    let settings = format!("{PULLED}{}{sections}", PULLED.replace("orders", "idle"));
    let mut gateway = World::new().await.gateway(&settings).await;
    gateway.use_key(&keys[1].0);
    let sender = [("authorization", &*format!("Bearer {}", keys[0].0))];

    let (answer, ()) = tokio::join!(
        gateway.post_raw(
            "/topics/order.a?wait=consumed&subscription=orders&timeout=120",
            &sender,
            "1"
        ),
        async {
            let ack = with_result(&gateway.pull(1).await[0], RESULT);
            gateway.post_raw("/subscriptions/orders/ack", &[], ack).await.ok();
        }
    );

    let (path, deliveries) = (format!("/messages/{}", answer.id()), &answer.json["deliveries"]);
    assert_eq!([&deliveries[0]["status"], &deliveries[1]["status"]], ["queued", "consumed"]);
    assert!(answer.text.contains(RESULT), "{}", answer.text);
    for ((key, _), may_see) in keys.iter().zip([true, true, false, true]) {
        gateway.use_key(key);
        for path in [&path, "/messages"] {
            assert_eq!(gateway.get(path).await.text.contains(RESULT), may_see);
        }
    }
    let arguments = ["status", &answer.id(), "--wait", "consumed", "--subscription", "orders"];
    let printed = gateway.command().env("ACKGATE_KEY", &keys[0].0).output(&arguments).await;
    assert!(printed.contains(&format!("result: {RESULT}")), "{printed}");
}

#[tokio::test]
async fn a_wait_for_a_delivery_that_cannot_come_ends_or_is_refused() {
    let settings = format!("{PULLED}[subscriptions.plain]\ntopics = ['#']");
    let world = World::new().await;
    let gateway = world.gateway(&settings).await;

    for query in [
        "subscription=orders",
        "wait=published&subscription=orders",
        "wait=consumed&subscription=nobody",
        "wait=consumed&subscription=plain",
    ] {
        let answer = gateway.post(&format!("/topics/order.a?{query}"), json!(1)).await;
        assert_eq!(answer.problem(422, "invalid")["field"], "subscription");
    }
    assert_eq!(world.count("ackgate.events").await, 0);

    let answer =
        gateway.post("/topics/other?wait=consumed&subscription=orders&timeout=120", json!(1)).await;
    assert_eq!(answer.json["status"], "published");
}

#[tokio::test]
async fn a_result_is_stored_once_refused_if_unfit_and_removed_by_a_replay_or_an_erasure() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let id = gateway.send("order.a").await;
    let ack = async |message: &Value, result: &str| {
        gateway.post_raw("/subscriptions/orders/ack", &[], with_result(message, result)).await
    };
    let result = async || gateway.message(&id).await["deliveries"][0].get("result").cloned();
    let message = gateway.pull(1).await.remove(0);

    let too_long = json!("x".repeat(64 * 1024 - 1)).to_string();
    assert_eq!(
        ack(&message, &too_long).await.problem(413, "too_large")["field"],
        "leases[0].result"
    );
    for unreadable in ["[".repeat(101) + &"]".repeat(101), r#""\ud800""#.to_owned()] {
        ack(&message, &unreadable).await.problem(422, "invalid");
    }
    assert_eq!(gateway.message(&id).await["deliveries"][0]["status"], "processing");

    ack(&message, "1").await.ok();
    ack(&message, "2").await.ok();
    assert_eq!(result().await, Some(json!(1)));

    let replay = json!({"message_ids": [id], "status": "consumed", "subscription": "orders"});
    gateway.post("/replays", replay).await.ok();
    assert_eq!(result().await, None);
    ack(&gateway.pull(1).await[0], r#""secret""#).await.ok();
    assert_eq!(result().await, Some(json!("secret")));

    let in_hand = gateway.send("order.b").await;
    let message = gateway.pull(1).await.remove(0);
    gateway.post("/erasures", json!({"message_ids": [id, in_hand]})).await.ok();
    ack(&message, r#""secret""#).await.ok();
    assert_eq!(world.count("ackgate.tracker WHERE history::text LIKE '%secret%'").await, 0);
}

#[tokio::test]
async fn a_receipt_may_carry_a_result_but_no_events() {
    let world = World::new().await;
    let gateway =
        world.gateway("[subscriptions.orders]\ntopics = ['order.*']\nreceipts = true").await;
    let ids = gateway.send_many(&["order.a"], 3).await;
    let too_long = json!("x".repeat(64 * 1024));

    let events = r#""events": [{"routing_key": "a", "payload": 1}]"#.to_owned();
    for (id, more) in ids.iter().zip([
        events,
        format!(r#""result": {too_long}"#),
        format!(r#""result": {RESULT}"#),
    ]) {
        let receipt = format!(r#"{{"message_id": "{id}", "outcome": "consumed", {more}}}"#);
        world.publish("ackgate.receipts", "orders", None, receipt.as_bytes()).await;
    }

    gateway.until_status(&ids[2], "consumed").await;
    assert!(gateway.get(&format!("/messages/{}", ids[2])).await.text.contains(RESULT));
    assert_eq!(
        gateway.until_status(&ids[1], "consumed").await["deliveries"][0].get("result"),
        None
    );
    assert_eq!(gateway.message(&ids[0]).await["deliveries"][0]["status"], "queued");
    assert!(
        gateway.until_state("misconfigured").await["detail"]
            .as_str()
            .unwrap()
            .contains("result was dropped")
    );
}

#[tokio::test]
async fn push_keeps_a_json_answer_only_if_it_is_told_to() {
    let too_long = "1".repeat(64 * 1024 + 1).leak();
    let cases = [
        (true, RESULT, true),
        (false, RESULT, false),
        (true, "OK", false),
        (true, too_long, false),
    ];
    let with = async |(is_told, body, is_kept): (bool, &'static str, bool)| {
        let endpoint = Endpoint::with_body(201, body).await;
        let settings = pushed_to(&endpoint.url, &format!("keep_result = {is_told}"));
        let gateway = World::new().await.gateway(&settings).await;

        let answer = gateway.post("/topics/order.a?wait=consumed&timeout=80", json!(1)).await;

        assert_eq!(answer.json["status"], "consumed");
        assert_eq!(answer.json["deliveries"][0].get("result").is_some(), is_kept);
        assert_eq!(answer.text.contains(body), is_kept);
    };
    futures_util::future::join_all(cases.map(with)).await;
}
