//! Each provider's webhooks are stored once, and only if they are genuine.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};

use crate::support::{Answer, Gateway, PUSH_SECRET, Program, World};

async fn gateway(provider: &str, more: &str) -> Gateway {
    let settings =
        format!("[webhooks.in]\nprovider = '{provider}'\nsecret_env = 'PUSH_SECRET'\n{more}");
    World::new().await.gateway(&settings).await
}

async fn post(gateway: &Gateway, headers: &[(&str, &str)], body: &str) -> Answer {
    gateway.post_raw("/webhooks/in", headers, body.to_owned()).await
}

async fn stored(gateway: &Gateway) -> Vec<Value> {
    serde_json::from_value(gateway.get("/messages").await.ok()["messages"].take()).unwrap()
}

async fn post_signed(
    gateway: &Gateway,
    provider: &str,
    age: i64,
    signed: &str,
    sent: &str,
) -> Answer {
    let time = (chrono::Utc::now().timestamp() - age).to_string();
    let headers =
        Program::new("python3", &["tests/scripts/sign.py", provider, PUSH_SECRET, signed, &time])
            .output()
            .await;
    post(
        gateway,
        &Vec::from_iter(serde_json::from_str::<HashMap<&str, &str>>(&headers).unwrap()),
        sent,
    )
    .await
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn those_that_sign_a_time_are_verified_as_their_libraries_sign() {
    for (provider, fields, kind, status) in [
        ("stripe", r#""id": "evt_1", "type": "invoice.paid""#, "invoice.paid", 202),
        ("standard", r#""type": "user.created""#, "user.created", 202),
        (
            "slack",
            r#""event_id": "Ev1", "type": "event_callback", "event": {"type": "app_mention"}"#,
            "app_mention",
            200,
        ),
        (
            "paddle",
            r#""event_id": "evt_1", "event_type": "transaction.paid""#,
            "transaction.paid",
            200,
        ),
        (
            "gitlab",
            r#""object_kind": "issue", "object_attributes": {"action": "open"}"#,
            "issue.open",
            200,
        ),
    ] {
        let gateway = gateway(provider, "ordering_key = 'data.items.0.id'").await;
        let body = format!(r#"{{{fields},  "data": {{"items": [{{"id": 7, "name": "Zoë"}}]}}}}"#);
        post_signed(&gateway, provider, 0, &body, &body.replace("  ", " "))
            .await
            .problem(401, "bad_signature");
        assert!(
            post_signed(&gateway, provider, 301, &body, &body)
                .await
                .text
                .contains("more than 5 minutes")
        );

        for age in [200, 0] {
            assert_eq!(
                post_signed(&gateway, provider, age, &body, &body).await.status,
                status,
                "{provider}"
            );
        }

        let [message] = &stored(&gateway).await[..] else {
            panic!("{provider} is not stored once")
        };
        assert_eq!(
            json!([message["routing_key"], message["ordering_key"]]),
            json!([format!("in.{kind}"), "7"])
        );
        assert_eq!(
            gateway
                .get(&format!("/messages/{}/payload", message["message_id"].as_str().unwrap()))
                .await
                .text,
            body
        );
    }
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn slack_gets_its_challenge_back() {
    let gateway = gateway("slack", "events = ['message']").await;
    let body = r#"{"type": "url_verification", "challenge": "3eZbrw"}"#;

    assert_eq!(post_signed(&gateway, "slack", 0, body, body).await.ok()["challenge"], "3eZbrw");

    post(&gateway, &[], body).await.problem(401, "bad_signature");
    assert!(stored(&gateway).await.is_empty());
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn shopify_keeps_apart_the_topics_of_one_event() {
    let (gateway, body) = (gateway("shopify", "").await, r#"{"name": "Zoë"}"#);
    let signature =
        Program::new("node", &["tests/scripts/sign_shopify.mjs", PUSH_SECRET, body]).output().await;
    let send = async |topic, body| {
        let headers = [
            ("x-shopify-hmac-sha256", &*signature),
            ("x-shopify-topic", topic),
            ("x-shopify-event-id", "1"),
            ("x-shopify-shop-domain", "a.example"),
        ];
        post(&gateway, &headers, body).await
    };

    for (topic, is_repeat) in
        [("orders/create", false), ("orders/paid", false), ("orders/create", true)]
    {
        assert_eq!(send(topic, body).await.ok()["duplicate"], is_repeat);
    }

    send("orders/create", "{}").await.problem(401, "bad_signature");
    let last = stored(&gateway).await.remove(0);
    assert_eq!(
        json!([last["routing_key"], last["headers"]["x-shopify-shop-domain"]]),
        json!(["in.orders.paid", "a.example"])
    );
}

#[tokio::test]
async fn gitlab_may_send_its_secret_token_instead() {
    let settings = "[webhooks.in]\nprovider = 'gitlab'\nsecret_file = 'token'";
    let gateway = World::new().await.launch(settings).file("token", "s3cret\n").connected().await;
    let send = async |token| {
        post(
            &gateway,
            &[("x-gitlab-token", token), ("idempotency-key", "1")],
            r#"{"object_kind": "push"}"#,
        )
        .await
    };

    for token in ["", "s3cre", "s3cret!"] {
        send(token).await.problem(401, "bad_signature");
    }

    assert_eq!(send("s3cret").await.ok()["message_id"], send("s3cret").await.ok()["message_id"]);
    assert_eq!(stored(&gateway).await[0]["routing_key"], "in.push");
}

#[tokio::test]
async fn any_other_provider_is_described_in_the_settings() {
    let body = r#"{"meta": {"id": 9007199254740993, "name": "sale"}}"#;
    let key = PUSH_SECRET.as_bytes();
    let sha1 =
        Hmac::<sha1::Sha1>::new_from_slice(key).unwrap().chain_update(body).finalize().into_bytes();
    let sha512 = Hmac::<sha2::Sha512>::new_from_slice(key)
        .unwrap()
        .chain_update(body)
        .finalize()
        .into_bytes();
    for (settings, signature, kind, count) in [
        (
            "algorithm = 'SHA1'\nprefix = 'sha1='\nid_path = 'meta.id'\ntype_header = 'X-Type'",
            format!("sha1={}", hex::encode_upper(sha1)),
            "in.t",
            1,
        ),
        (
            "algorithm = 'sha512'\nencoding = 'base64'\nid_header = 'X-Type'\ntype_path = '$.meta.name'",
            BASE64_STANDARD.encode(sha512),
            "in.sale",
            1,
        ),
        ("algorithm = 'sha512'", hex::encode(sha512), "in.unknown", 2),
    ] {
        let gateway = gateway("hmac", &format!("signature_header = 'X-Signed'\n{settings}")).await;
        let headers = [("x-signed", &*signature), ("x-type", "t")];

        for _ in 0..2 {
            post(&gateway, &headers, body).await.ok();
        }

        post(&gateway, &headers, "{}").await.problem(401, "bad_signature");
        let stored = stored(&gateway).await;
        assert_eq!((stored.len(), &stored[0]["routing_key"]), (count, &json!(kind)));
    }
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn a_standard_webhook_may_have_its_type_elsewhere_and_its_id_makes_a_repeat_of_that_type_only()
 {
    let gateway = gateway("standard", "type_path = 'event_type'\nevents = ['user.*']").await;

    for (kind, tries, is_repeat) in
        [("created", 1, false), ("created", 2, true), ("deleted", 1, false)]
    {
        let body = json!({"event_type": format!("user.{kind}"), "tries": tries}).to_string();
        let answer = post_signed(&gateway, "standard", 0, &body, &body).await;

        assert_eq!(gateway.message(&answer.id()).await["routing_key"], format!("in.user.{kind}"));
        assert_eq!(answer.json["duplicate"], is_repeat);
    }
}

#[tokio::test]
async fn shopify_may_leave_out_the_x_of_its_headers_or_send_xml() {
    let gateway = gateway("shopify", "events = ['Product', 'orders/create']").await;

    for (topic, more, body, routing_key) in [
        ("Product", ("shopify-action", "update"), "{}", "in.Product.update"),
        ("orders/create", ("content-type", "application/xml"), "<order/>", "in.orders.create"),
    ] {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(PUSH_SECRET.as_bytes()).unwrap();
        let signature = BASE64_STANDARD.encode(mac.chain_update(body).finalize().into_bytes());
        let headers = [
            ("shopify-hmac-sha256", &*signature),
            ("shopify-topic", topic),
            ("shopify-event-id", "1"),
            ("shopify-shop-domain", "a.example"),
            more,
        ];

        let id = post(&gateway, &headers, body).await.ok()["message_id"].take();

        let message = gateway.message(id.as_str().unwrap()).await;
        assert_eq!(message["routing_key"], routing_key);
        assert_eq!(message["headers"]["x-shopify-shop-domain"], "a.example");
        assert_eq!(
            gateway.get(&format!("/messages/{}/payload", id.as_str().unwrap())).await.text,
            body
        );
    }
}

#[tokio::test]
async fn slacks_form_posts_are_refused_by_name() {
    let gateway = gateway("slack", "events = ['message']").await;
    let time = chrono::Utc::now().timestamp().to_string();

    for body in ["command=%2Forder&text=42", "payload=%7B%22type%22%3A%22block_actions%22%7D"] {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(PUSH_SECRET.as_bytes()).unwrap();
        let signature =
            hex::encode(mac.chain_update(format!("v0:{time}:{body}")).finalize().into_bytes());
        let headers = [
            ("x-slack-signature", &*format!("v0={signature}")),
            ("x-slack-request-timestamp", &time),
            ("content-type", "application/x-www-form-urlencoded"),
        ];

        let answer = post(&gateway, &headers, body).await;

        assert!(
            answer.problem(415, "unsupported_media_type")["detail"]
                .to_string()
                .contains("form post")
        );
    }
}
