//! `POST /cloudevents`

use serde_json::{Value, json};

use crate::{
    ORDERED, ORDERS,
    consume::pushing::pushed_to,
    http::access::make_key,
    support::{Answer, Endpoint, Program, World},
};

fn event(id: &str, more: Value) -> Value {
    let mut event = json!({"specversion": "1.0", "id": id, "source": "/shop", "type": "order.a"});
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

pub const BINARY: [(&str, &str); 4] = [
    ("ce-specversion", "1.0"),
    ("ce-id", "1"),
    ("ce-source", "%2Fshop"),
    ("ce-type", "\"order.a\""),
];

#[tokio::test]
#[ignore = "needs Python and Node: run scripts/test"]
async fn the_sdks_send_in_each_mode_and_read_each_attribute_from_the_push() {
    for (runtime, script) in [
        ("python3", "tests/scripts/cloudevents_sdk.py"),
        ("node", "tests/scripts/cloudevents_sdk.mjs"),
    ] {
        let mut sdk = Program::new(runtime, &[script]).start();
        let settings =
            pushed_to(format!("http://127.0.0.1:{}", sdk.line().await), "ordered = true");
        let gateway = World::new().await.gateway(&settings).await;

        sdk.tell(&gateway.url).await;

        assert!(sdk.line().await.contains("binary") && sdk.line().await.contains("structured"));
    }
}

#[tokio::test]
async fn a_batch_keeps_its_order_and_source_and_id_make_a_repeat_in_any_mode() {
    let gateway = World::new().await.gateway(ORDERED).await;
    let batch = json!([
        event("1", json!({"partitionkey": 7, "data": [1], "count": 5, "none": null})),
        event("2", json!({"partitionkey": "7", "data_base64": "WzJd"})),
        event("1", json!({"partitionkey": "7", "source": "/other"})),
    ]);
    let as_batch = [("content-type", "application/cloudevents-batch+json; charset=UTF-8")];

    let ids = gateway.post_raw("/cloudevents", &as_batch, batch.to_string()).await.ids();

    assert_eq!(gateway.post_raw("/cloudevents", &BINARY, "[1]").await.id(), ids[0]);
    let first = gateway.consume_next(&ids[0]).await;
    let headers = json!({"ce-specversion": "1.0", "ce-id": "1", "ce-source": "/shop", "ce-type": "order.a", "ce-partitionkey": 7, "ce-count": 5});
    assert_eq!(
        json!([first["headers"], first["ordering_key"], first["payload"]]),
        json!([headers, "7", [1]])
    );
    assert_eq!(gateway.consume_next(&ids[1]).await["payload"], json!([2]));
    assert_eq!(gateway.consume_next(&ids[2]).await["payload"], Value::Null);
    assert_eq!(gateway.post_raw("/cloudevents", &as_batch, "[]").await.ids(), [""; 0]);
    let on_a_topic = gateway.post_raw("/topics/order.b", &BINARY, "1").await.id();
    assert_eq!(gateway.message(&on_a_topic).await["headers"]["ce-source"], "/shop");
}

#[tokio::test]
async fn a_refusal_names_the_attribute() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    for (more, status, field) in [
        (json!({"specversion": "0.3"}), 422, "specversion"),
        (json!({"source": null}), 422, "source"),
        (json!({"type": "a\nb"}), 422, "type"),
        (json!({"subject": "a\0b"}), 422, "subject"),
        (json!({"tags": ["a"]}), 422, "tags"),
        (json!({"a b": 1}), 422, "a b"),
        (json!({"data_base64": "%"}), 422, "data_base64"),
        (json!({"subject": "a", "Subject": "b"}), 422, "subject"),
    ] {
        let answer =
            gateway.post("/cloudevents", json!([event("0", json!({})), event("1", more)])).await;

        assert_eq!(
            (answer.status, &answer.json["field"], &answer.json["index"]),
            (status, &json!(field), &json!(1))
        );
    }
    let in_xml = [("content-type", "application/cloudevents+xml")];
    gateway
        .post_raw("/cloudevents", &in_xml, "<event/>")
        .await
        .problem(415, "unsupported_media_type");
    let too_long = "a".repeat(5000);
    let with_subject = [&BINARY[..], &[("ce-subject", &too_long)]].concat();
    gateway.post_raw("/topics/order.a", &with_subject, "1").await.problem(422, "invalid");
    assert_eq!(world.count("ackgate.events").await, 0);
}

#[tokio::test]
async fn the_webhook_handshake_needs_no_key_and_opens_nothing_else() {
    let gateway = World::new().await.gateway(&make_key("shop --publish #").await.1).await;
    let handshake = gateway.request(reqwest::Method::OPTIONS, "/cloudevents?answer=empty");

    let answer = Answer::to(handshake.header("WebHook-Request-Origin", "grid.example")).await;

    assert_eq!(answer.status, 200);
    assert_eq!(answer.headers["webhook-allowed-origin"], "grid.example");
    assert_eq!(answer.headers["webhook-allowed-rate"], "*");
    assert_eq!(answer.headers["allow"], "OPTIONS, POST");
    gateway.post_raw("/cloudevents", &BINARY, "1").await.problem(401, "unauthorized");
}

#[tokio::test]
async fn a_sender_that_wants_no_body_gets_none_with_its_202() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;

    for (n, (query, prefer)) in [
        ("", "reply"),
        ("", "respond-async, Return = minimal"),
        ("?answer=empty", "return=representation"),
    ]
    .into_iter()
    .enumerate()
    {
        let one = event(&n.to_string(), json!({}));
        for body in [one.clone(), json!([one])] {
            let path = format!("/cloudevents{query}");
            let answer = gateway.post_raw(&path, &[("prefer", prefer)], body.to_string()).await;

            assert_eq!((answer.status, &*answer.text), (202, ""));
            assert!(!answer.headers.contains_key("content-type"));
        }
    }

    assert_eq!(world.count("ackgate.events").await, 3);
    gateway.post("/cloudevents?answer=empty", json!({})).await.problem(422, "invalid");
}

#[tokio::test]
async fn a_push_has_the_attributes_as_they_came_and_no_data_if_there_was_none() {
    let (seen, mut pushes) = tokio::sync::mpsc::unbounded_channel();
    let endpoint = Endpoint::new(move |attempt, headers| {
        seen.send((attempt, headers)).unwrap();
        async { 204 }
    })
    .await;
    let gateway = World::new().await.gateway(&pushed_to(&endpoint.url, "")).await;

    for (source, value) in [
        ("a/team%2Fshop", "a/team%2Fshop"),
        ("a/team/shop", "a/team/shop"),
        ("caf%E9", "caf%E9"),
        ("caf%c3%a9", "café"),
        ("https://shop.example/a%20b", "https://shop.example/a b"),
    ] {
        let headers = [BINARY[0], BINARY[1], BINARY[3], ("ce-source", source)];
        let id = gateway.post_raw("/cloudevents", &headers, "").await.id();

        assert_eq!(gateway.message(&id).await["headers"]["ce-source"], value);
        let (attempt, pushed) = pushes.recv().await.unwrap();
        assert_eq!(pushed["ce-source"], source);
        assert_eq!((attempt.payload, attempt.content_type), (Vec::new(), None));
        assert_eq!(pushed["content-length"], "0");
    }
}

#[tokio::test]
async fn a_repeat_with_other_white_space_is_a_duplicate_and_one_with_other_data_is_not() {
    let gateway = World::new().await.gateway(ORDERS).await;
    let send = async |data: &'static str| gateway.post_raw("/cloudevents", &BINARY, data).await;
    let id = send("{\n  \"name\": \"a \\\" b\"\n}\n").await.id();

    assert_eq!(send(r#"{"name":"a \" b"}"#).await.id(), id);
    let batch = json!([event("0", json!({})), event("1", json!({"data": {"name": "a \" b"}}))]);
    assert_eq!(gateway.post("/cloudevents", batch).await.ids()[1], id);
    send(r#"{"name":"a \"b"}"#).await.problem(422, "idempotency_key_reused");
}

#[tokio::test]
async fn lines_of_json_and_a_form_keep_their_type_and_broken_json_is_refused() {
    let gateway = World::new().await.gateway(ORDERS).await;
    let form = "application/x-www-form-urlencoded";
    let send = async |content_type, data: &'static str| {
        let headers = [
            BINARY[0],
            ("ce-id", content_type),
            BINARY[2],
            BINARY[3],
            ("content-type", content_type),
        ];
        gateway.post_raw("/cloudevents", &headers, data).await
    };

    for content_type in ["application/vnd.shop+json", form] {
        send(content_type, r#"{"a": "b="#).await.problem(400, "malformed");
    }

    for (content_type, data) in [("application/x-ndjson", "{}\n{}\n"), (form, "a=1&b=2")] {
        let payload = gateway
            .get(&format!("/messages/{}/payload", send(content_type, data).await.id()))
            .await;
        assert_eq!(
            (payload.headers["content-type"].to_str().unwrap(), &*payload.text),
            (content_type, data)
        );
    }
}
