//! The audit log says who changed what.

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    PULLED,
    http::access::make_key,
    support::{Answer, World},
};

#[tokio::test]
async fn each_call_has_an_entry_with_its_key_and_a_dry_run_has_none() {
    let (key, settings) = make_key("on-call --operator --publish #").await;
    let gateway = World::new().await.gateway(&format!("{PULLED}{settings}")).await;
    let post = async |path: &str, body: Value| {
        Answer::to(gateway.request(Method::POST, path).bearer_auth(&key).json(&body)).await
    };
    let later = "/topics/order.a?delay_seconds=999";
    let ids = [post(later, json!(1)).await.id(), post(later, json!(2)).await.id()];
    let calls = [
        ("cancel", format!("/messages/{}/cancel", ids[0]), json!({"message_ids": [ids[0]]}), 1),
        ("erase", "/erasures".to_owned(), json!({"message_ids": [ids[0]]}), 1),
        ("discard", "/discards".to_owned(), json!({"status": "scheduled", "payload": "2"}), 1),
        ("replay", "/replays".to_owned(), json!({"topic": "order.*"}), 0),
        (
            "pause",
            "/subscriptions/orders/pause".to_owned(),
            json!({"reason": "\u{1b}[2J", "subscription": "orders"}),
            1,
        ),
        ("resume", "/subscriptions/orders/resume".to_owned(), json!({"subscription": "orders"}), 1),
        (
            "backfill",
            "/subscriptions/orders/backfill".to_owned(),
            json!({"subscription": "orders"}),
            0,
        ),
    ];

    post("/discards", json!({"status": "scheduled", "dry_run": true})).await.ok();
    for (_, path, selector, _) in &calls {
        let mut body = selector.clone();
        body.as_object_mut().unwrap().remove("subscription");
        post(path, body).await.ok();
    }

    let command = || gateway.command().env("ACKGATE_KEY", &key);
    let printed = command().output(&["audit", "--json"]).await;
    let entries = printed.lines().rev().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let entries =
        entries.map(|each| json!([each["key"], each["action"], each["selector"], each["matched"]]));
    let expected = calls
        .map(|(action, _, selector, matched)| json!(["key:on-call", action, selector, matched]));
    assert_eq!(Vec::from_iter(entries), expected);
    assert!(!command().output(&["audit"]).await.contains('\u{1b}'));
    let get = async |path: &str| {
        Answer::to(gateway.request(Method::GET, path).bearer_auth(&key)).await.ok()
    };
    let cursor = get("/audit?limit=6").await["next_cursor"].take();
    let last = get(&format!("/audit?cursor={}", cursor.as_str().unwrap())).await;
    assert_eq!(json!([last["entries"][0]["action"], last["next_cursor"]]), json!(["cancel", null]));
}

#[tokio::test]
async fn entries_have_a_retention_of_their_own() {
    let world = World::new().await;
    let gateway = world.gateway("retention = '1s'\naudit_retention = '1h'").await;
    for _ in 0..2 {
        gateway.post("/replays", json!({"status": "dead"})).await.ok();
    }

    world.sql("UPDATE ackgate.audit SET at = now() - id * interval '40min'").await;

    world.until_count("ackgate.audit WHERE id = 2", 0).await;
    assert_eq!(world.count("ackgate.audit").await, 1);
}

#[tokio::test]
async fn a_change_whose_entry_cannot_be_written_is_not_made() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let id = gateway.post("/topics/order.a?delay_seconds=999", json!(1)).await.id();
    world.sql("CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no''; END';
        CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON ackgate.audit FOR EACH ROW
        WHEN (NEW.matched > 0) EXECUTE FUNCTION refuse()").await;

    for (path, body) in [
        (&*format!("/messages/{id}/cancel"), json!({})),
        ("/discards", json!({"status": "scheduled"})),
        ("/erasures", json!({"message_ids": [id]})),
        ("/subscriptions/orders/pause", json!({})),
    ] {
        assert_eq!(gateway.post(path, body).await.status, 503, "{path}");
    }

    assert_eq!(gateway.message(&id).await["status"], "scheduled");
    assert_eq!(world.count("ackgate.subscriptions WHERE pause IS NULL").await, 1);
}

#[tokio::test]
async fn a_prune_and_a_changed_subscription_have_entries_too() {
    let world = World::new().await;
    let old = PULLED.replace("orders", "old");
    let gateway = world.gateway(PULLED).await;
    gateway.reload(&format!("{old}{PULLED}")).await;
    gateway.until_status(&gateway.send("order.a").await, "published").await;
    let narrowed = PULLED.replace("order.*", "order.a");

    gateway.reload(&narrowed).await;
    world.launch(&narrowed).output(&["prune", "--yes"]).await;

    let entries = gateway.get("/audit").await.ok()["entries"].take();
    let entries = entries.as_array().unwrap().iter().rev();
    let entries =
        entries.map(|each| json!([each["key"], each["action"], each["selector"], each["matched"]]));
    let expected = [
        json!(["file", "change", {"subscription": "old", "changes": ["added it"]}, 1]),
        json!(["file", "change", {"subscription": "orders", "changes": ["added the topic \"order.a\""]}, 1]),
        json!(["file", "prune", {"subscription": "old"}, 1]),
        json!(["file", "prune", {"subscription": "orders", "exchange": "events", "topic": "order.*"}, 0]),
    ];
    assert_eq!(Vec::from_iter(entries), expected);
}
