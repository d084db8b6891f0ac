//! `POST /cloudevents`

use serde_json::{Value, json};

use crate::{
    ORDERED,
    pushing::pushed_to,
    support::{Program, World},
};

fn event(id: &str, more: Value) -> Value {
    let mut event = json!({"specversion": "1.0", "id": id, "source": "/shop", "type": "order.a"});
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

const BINARY: [(&str, &str); 4] = [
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
        (json!({"datacontenttype": "text/xml", "data": "<a/>"}), 415, "datacontenttype"),
    ] {
        let answer =
            gateway.post("/cloudevents", json!([event("0", json!({})), event("1", more)])).await;

        assert_eq!(
            (answer.status, &answer.json["field"], &answer.json["index"]),
            (status, &json!(field), &json!(1))
        );
    }
    let as_text = [&BINARY[..], &[("content-type", "text/plain")]].concat();
    gateway.post_raw("/cloudevents", &as_text, "42").await.problem(415, "unsupported_media_type");
    assert_eq!(world.count("ackgate.events").await, 0);
}
