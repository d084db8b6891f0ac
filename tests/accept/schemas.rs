//! Payloads are held to the JSON Schemas of their topics.

use serde_json::json;

use crate::support::{Launch, World};

const SETTINGS: &str = "[schemas.order]\ntopics = ['order.*']\nfile = 'order.json'\n";
const ORDER: &str = r#"{"$id": "https://shop.example/schemas/order.json", "required": ["id"],
    "properties": {"items": {"items": {"$ref": "item.json"}}}}"#;
const ITEM: &str = "\u{feff}{\"properties\": {\"a/b\": {\"type\": \"integer\"}}}";

#[tokio::test]
async fn a_violation_is_refused_with_its_pointer_on_every_route_and_its_batch_with_it() {
    let world = World::new().await;
    let gateway =
        world.launch(SETTINGS).file("order.json", ORDER).file("item.json", ITEM).connected().await;
    let bad = json!({"id": 1, "items": [{}, {"a/b": "1"}]});
    let event = |key, payload| json!({"routing_key": key, "payload": payload});
    let cloud_event =
        json!({"specversion": "1.0", "id": "1", "source": "s", "type": "order.a", "data": bad});
    let batch = json!([
        event("order.a", json!({"id": 1})),
        event("user.a", json!({})),
        event("order.a", bad.clone())
    ]);

    for (path, body, index) in [
        ("/events", event("order.a", bad.clone()), None),
        ("/topics/order.a", bad.clone(), None),
        ("/cloudevents", cloud_event, None),
        ("/events/batch", batch, Some(2)),
    ] {
        let answer = gateway.post(path, body).await;
        let problem = answer.problem(422, "schema_violation");
        assert_eq!(json!([problem["field"], problem["index"]]), json!(["/items/1/a~1b", index]));
    }

    assert_eq!(
        gateway.post_raw("/topics/order.a", &[], "1e999").await.problem(422, "schema_violation")["field"],
        ""
    );
    assert_eq!(world.count("ackgate.events").await, 0);
    gateway.reload(&format!("{SETTINGS}enforce = false")).await;
    gateway.post("/topics/order.a", bad.clone()).await.id();
    assert_eq!(gateway.metric("schema_violations_total{schema=\"order\"}").await, Some(6.0));
    std::fs::write(gateway.folder.path().join("item.json"), "{}").unwrap();
    gateway.reload(SETTINGS).await;
    gateway.post("/topics/order.a", bad).await.id();
}

#[tokio::test]
async fn a_schema_that_cannot_be_used_stops_the_start_and_nothing_is_fetched() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let remote = format!(r#"{{"$ref": "http://{}/a.json"}}"#, listener.local_addr().unwrap());
    for (schema, cause) in [
        (&*remote, "only local files"),
        (r#"{"$ref": "missing.json"}"#, "missing.json"),
        (r#"{"type": "text"}"#, "#/type"),
        (r#"{"pattern": "^(a"}"#, "#/pattern"),
        ("{\n,", "line 2"),
    ] {
        let error =
            Launch::new(SETTINGS).file("order.json", schema).error(&["check", "--offline"]).await;

        assert!(
            error.contains("ackgate.toml:3: schemas.order.file") && error.contains(cause),
            "{error}"
        );
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

/// Each of these would take years with backtracking, so the test's patience is bound enough.
#[tokio::test]
async fn a_pathological_payload_or_pattern_is_answered() {
    let twice = json!({"type": "array", "items": {"$ref": "#"}});
    let schema = json!({"anyOf": [twice, {"allOf": [twice, twice]}, {"type": "string", "pattern": "^(a+)+$"},
        {"type": "object", "additionalProperties": {"uniqueItems": true}}]});
    let gateway = World::new()
        .await
        .launch(SETTINGS)
        .file("order.json", &schema.to_string())
        .connected()
        .await;
    let mut distinct = Vec::from_iter((0..60_000).map(|n| json!([n])));
    distinct.push(json!([0]));

    for payload in [
        format!("{}1{}", "[".repeat(100), "]".repeat(100)),
        format!("\"{}b\"", "a".repeat(500_000)),
        json!({"a": distinct}).to_string(),
    ] {
        gateway.post_raw("/topics/order.a", &[], payload).await.problem(422, "schema_violation");
    }
}

#[tokio::test]
async fn a_repeat_of_what_an_earlier_schema_let_in_is_still_a_duplicate() {
    let gateway = World::new().await.launch(SETTINGS).file("order.json", "{}").connected().await;
    let send =
        async |key| gateway.post(&format!("/topics/order.a?idempotency_key={key}"), json!(1)).await;
    let id = send("a").await.id();

    std::fs::write(gateway.folder.path().join("order.json"), "false").unwrap();
    gateway.reload(SETTINGS).await;

    assert_eq!(send("a").await.id(), id);
    send("b").await.problem(422, "schema_violation");
}

#[tokio::test]
async fn patterns_with_look_ahead_load_and_no_text_keeps_them_busy() {
    let schema = json!({"properties": {
        "price": {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"},
        "host": {"pattern": r"^(?=.{1,253}\.?$)[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?:\.[a-z0-9]+)*\.?$"},
        "nested": {"pattern": "^(?:(?!b)a+|a)+$"},
        "anywhere": {"pattern": "(?=.*x)a"},
        "note": {"pattern": r"^(?!\s*$).+"},
    }});
    let world = World::new().await;
    let gateway = world.launch(SETTINGS).file("order.json", &schema.to_string()).connected().await;

    gateway
        .post(
            "/topics/order.a",
            json!({"price": "-12.50", "host": "shop.example", "note": "a ".repeat(400_000)}),
        )
        .await
        .id();

    let long = |letter: &str| letter.repeat(1_000_000) + "!";
    for (field, text) in [
        ("price", "+.".to_owned()),
        ("price", long("0")),
        ("host", "a.".repeat(130)),
        ("nested", long("a")),
        ("anywhere", long("a")),
    ] {
        let answer = gateway.post("/topics/order.a", json!({field: text})).await;
        assert_eq!(answer.problem(422, "schema_violation")["field"], format!("/{field}"));
    }
}
