//! Payloads that are not JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde_json::json;

use crate::{
    PULLED,
    accept::cloudevents::BINARY,
    accept::sending::gzip,
    support::{Consumer, MODES, Reply, World},
};

const PROTOBUF: &[u8] = b"\x08\x96\x01\x12\x04Zo\xc3\xab\x18\x00\xff";
const XML: &str = "\u{feff}<order id=\"42\">Zoë</order>\r\n";

#[tokio::test]
async fn they_arrive_byte_for_byte_with_their_type_in_every_mode_and_on_a_retry() {
    let world = World::new().await;
    let reply = |attempt: &crate::support::Attempt| match attempt.number {
        1 => Reply::Fail,
        _ => Reply::Succeed,
    };
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
    let settings = consumers.iter().map(|each| format!("{}retry = ['10ms']\n", each.settings));
    let gateway = world.gateway(&String::from_iter(settings)).await;
    consumers.iter_mut().for_each(|each| each.start(&world.amqp_url, &gateway.url));
    let (protobuf, xml) = ("application/x-protobuf", "application/xml; charset=UTF-8");
    let mut sent = Vec::new();

    for (content_type, body) in [(protobuf, PROTOBUF), (protobuf, b""), ("text/csv", b" 42\n")] {
        let answer =
            gateway.post_raw("/topics/order.a", &[("content-type", content_type)], body).await;
        sent.push((answer.id(), content_type, body));
    }
    let compressed = [("content-type", xml), ("content-encoding", "gzip")];
    let answer = gateway.post_raw("/topics/order.a", &compressed, gzip(XML.as_bytes())).await;
    sent.push((answer.id(), xml, XML.as_bytes()));
    let binary_mode = [&BINARY[..], &[("content-type", xml)]].concat();
    sent.push((
        gateway.post_raw("/cloudevents", &binary_mode, XML).await.id(),
        xml,
        XML.as_bytes(),
    ));
    for (id, field, data, content_type, body) in [
        ("2", "data", XML.to_owned(), xml, XML.as_bytes()),
        ("3", "data_base64", BASE64_STANDARD.encode(PROTOBUF), protobuf, PROTOBUF),
    ] {
        let event = json!({"specversion": "1.0", "id": id, "source": "s", "type": "order.a",
            "datacontenttype": content_type, field: data});
        sent.push((gateway.post("/cloudevents", event).await.id(), content_type, body));
    }
    let envelope =
        json!({"routing_key": "order.a", "payload_base64": BASE64_STANDARD.encode(PROTOBUF)});
    let id = gateway.command().input(envelope.to_string()).output(&["send"]).await;
    sent.push((id.trim().to_owned(), "application/octet-stream", PROTOBUF));

    for (id, content_type, body) in sent {
        let message = gateway.until_status(&id, "consumed").await;
        assert_eq!(message["properties"], json!({"content_type": content_type}));
        for consumer in &consumers {
            let attempts = consumer.attempts().into_iter().filter(|each| each.id == id);
            let got = Vec::from_iter(attempts.map(|each| (each.content_type, each.payload)));
            let expected = (Some(content_type.to_owned()), body.to_vec());
            assert_eq!(got, [expected.clone(), expected], "{}", consumer.name);
        }
        let stored = gateway.request(reqwest::Method::GET, &format!("/messages/{id}/payload"));
        let stored = stored.send().await.unwrap();
        assert_eq!(stored.headers()["content-type"], content_type);
        assert_eq!(stored.headers()["content-security-policy"], "sandbox");
        assert_eq!(stored.bytes().await.unwrap(), body);
    }
}

#[tokio::test]
async fn they_break_any_schema_and_keep_to_the_limits() {
    let world = World::new().await;
    let settings = format!(
        "max_payload = 300000\n{PULLED}[schemas.any]\ntopics = ['user.*']\nfile = 'any.json'"
    );
    let gateway = world.launch(&settings).file("any.json", "{}").connected().await;
    let as_csv = [("content-type", "text/csv")];
    let envelope = |bytes| json!({"routing_key": "order.a", "payload_base64": BASE64_STANDARD.encode(vec![0; bytes])});

    gateway.post_raw("/topics/user.a", &as_csv, "42").await.problem(422, "schema_violation");
    gateway.post_raw("/topics/order.a", &as_csv, vec![0; 300_001]).await.problem(413, "too_large");
    let untyped = gateway.post_raw("/topics/order.a", &[], PROTOBUF).await;
    assert!(untyped.problem(400, "not_utf8")["detail"].to_string().contains("Content-Type"));
    gateway.post("/events", envelope(300_001)).await.problem(413, "too_large");
    for more in [json!({"payload_base64": "%"}), json!({"payload_base64": "", "payload": 1})] {
        let mut event = more;
        event["routing_key"] = json!("order.a");
        let answer = gateway.post("/events/batch", json!([event])).await;
        assert_eq!(answer.problem(422, "invalid")["field"], "payload_base64");
    }

    assert_eq!(world.count("ackgate.events").await, 0);
    gateway.post("/events", envelope(300_000)).await.id();
}
