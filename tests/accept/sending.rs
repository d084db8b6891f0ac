//! Events get from HTTP to a queue unchanged.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use lapin::types::AMQPValue;
use serde_json::json;

use crate::{AWKWARD_PAYLOADS, ORDERS, support::World};

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn an_event_is_published_with_the_promised_properties() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let headers =
        json!({"x-request-id": "r1", "count": 9007199254740993i64, "ratio": 0.5, "urgent": true});
    let event = json!({"routing_key": "order.created", "payload": [1], "headers": headers, "correlation_id": "c1", "exchange": null});

    let answer = gateway.post("/events", event).await;

    let id = answer.id();
    assert_eq!(answer.json, json!({"message_id": id, "status": "pending", "duplicate": false}));
    assert_eq!(answer.headers["location"], format!("/messages/{id}"));
    assert_eq!(id.parse::<uuid::Uuid>().unwrap().get_version_num(), 7);
    let message = gateway.until_status(&id, "published").await;
    assert_eq!(message["headers"], headers);
    assert_eq!((&message["publish_attempts"], &message["last_error"]), (&json!(1), &json!(null)));

    let [delivery] = &world.drain("orders").await[..] else { panic!("expected one message") };
    let properties = &delivery.properties;
    assert_eq!(
        (delivery.exchange.as_str(), delivery.routing_key.as_str()),
        ("events", "order.created")
    );
    assert_eq!(properties.message_id(), &Some(id.clone().into()));
    assert_eq!(properties.content_type(), &Some("application/json".into()));
    assert_eq!(properties.correlation_id(), &Some("c1".into()));
    assert_eq!((properties.delivery_mode(), properties.priority()), (&Some(2), &Some(4)));
    let accepted_at =
        chrono::DateTime::parse_from_rfc3339(message["accepted_at"].as_str().unwrap());
    assert_eq!(properties.timestamp(), &Some(accepted_at.unwrap().timestamp() as u64));
    let table = properties.headers().as_ref().unwrap().inner();
    assert_eq!(table["x-request-id"], AMQPValue::LongString("r1".into()));
    assert_eq!(table["count"], AMQPValue::LongLongInt(9007199254740993));
    assert_eq!(
        (&table["ratio"], &table["urgent"]),
        (&AMQPValue::Double(0.5), &AMQPValue::Boolean(true))
    );
    assert!(!table.contains_key("traceparent"));
    let queue = world.manage(reqwest::Method::GET, "queues/VHOST/orders", json!({})).await;
    assert_eq!(
        (&queue["arguments"]["x-queue-type"], &queue["durable"]),
        (&json!("quorum"), &json!(true))
    );
}

#[tokio::test]
async fn payloads_arrive_byte_for_byte_by_every_route() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let envelopes = AWKWARD_PAYLOADS
        .map(|payload| format!(r#"{{"routing_key": "order.x", "payload": {payload} }}"#));
    let mut ids =
        gateway.post_raw("/events/batch", &[], format!("[{}]", envelopes.join(","))).await.ids();
    for envelope in envelopes {
        ids.push(gateway.post_raw("/events", &[], envelope).await.id());
    }
    for payload in AWKWARD_PAYLOADS {
        ids.push(gateway.post_raw("/topics/order.x", &[], payload).await.id());
    }

    world.until_outbox_is_empty().await;

    let deliveries = world.drain("orders").await;
    assert_eq!(deliveries.len(), ids.len());
    for (id, payload) in ids.iter().zip(AWKWARD_PAYLOADS.iter().cycle()) {
        let delivery = deliveries
            .iter()
            .find(|each| *each.properties.message_id() == Some(id.as_str().into()));
        assert_eq!(delivery.unwrap().data, payload.as_bytes());
        assert_eq!(gateway.get(&format!("/messages/{id}/payload")).await.text, *payload);
    }
}

#[tokio::test]
async fn bodies_work_as_people_send_them() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let event = r#"{"routing_key": "order.é", "payload": "é"}"#;
    let mut ids = Vec::new();
    for content_type in [
        "application/x-www-form-urlencoded",
        "Application/JSON; charset=UTF-8",
        "application/vnd.shop+json",
        "text/plain",
    ] {
        ids.push(gateway.post_raw("/events", &[("content-type", content_type)], event).await.id());
    }
    ids.push(
        gateway
            .post_raw("/events", &[("content-encoding", "gzip")], gzip(event.as_bytes()))
            .await
            .id(),
    );
    ids.push(gateway.post_raw("/events", &[], format!("\u{feff}{event}\r\n")).await.id());
    ids.push(gateway.post_raw("/topics/order.%C3%A9", &[], "\u{feff}\"é\"").await.id());
    let lines = format!("\u{feff}\r\n{event}\r\n\r\n  \r\n{event}");
    ids.extend(
        gateway
            .post_raw("/events/batch", &[("content-type", "application/x-ndjson")], lines.clone())
            .await
            .ids(),
    );
    ids.extend(gateway.post_raw("/events/batch", &[], lines).await.ids());

    assert_eq!(ids.len(), 11);
    for id in ids {
        assert_eq!(gateway.message(&id).await["routing_key"], "order.é");
        assert_eq!(gateway.get(&format!("/messages/{id}/payload")).await.text, "\"é\"");
    }
}

#[tokio::test]
async fn a_topic_takes_its_fields_from_the_query_and_its_trace_from_the_request() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("other_exchanges = ['']\n{ORDERS}")).await;
    let trace = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

    let path = "/topics/orders?exchange=&priority=9&correlation_id=a%20b";
    let id = gateway.post_raw(path, &[("traceparent", trace)], "{}\n").await.id();

    let message = gateway.until_status(&id, "published").await;
    assert_eq!(
        (&message["exchange"], &message["priority"], &message["correlation_id"]),
        (&json!(""), &json!(9), &json!("a b"))
    );
    let delivery = world.drain("orders").await.remove(0);
    assert_eq!(delivery.data, b"{}\n");
    assert_eq!(
        delivery.properties.headers().as_ref().unwrap().inner()["traceparent"],
        AMQPValue::LongString(trace.into())
    );
}
