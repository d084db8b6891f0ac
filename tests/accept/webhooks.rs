//! Signed webhooks come in without an API key.

use hmac::{Hmac, KeyInit, Mac};

use crate::{
    http::access::make_key,
    support::{Answer, Gateway, PUSH_SECRET, World},
};

const ALL: &str = "[subscriptions.all]\ntopics = ['#']\n";

async fn from_github(gateway: &Gateway, event: &str, id: &str, body: &str) -> Answer {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(b"s3cret").unwrap().chain_update(body);
    let signature = format!("sha256={}", hex::encode(mac.finalize().into_bytes()));
    let headers = [
        ("x-hub-signature-256", &*signature),
        ("x-github-event", event),
        ("x-github-delivery", id),
    ];
    gateway.post_raw("/webhooks/gh", &headers, body.to_owned()).await
}

#[tokio::test]
async fn github_sends_json_or_a_form() {
    let world = World::new().await;
    let webhook = "[webhooks.gh]\nprovider = 'github'\nsecret_env = ['OLD', 'NEW']\nevents = ['push', 'issues.*']\nmax_payload = 100";
    let settings = format!("{ALL}{webhook}{}", make_key("someone --operator").await.1);
    let gateway =
        world.launch(&settings).env("OLD", "former").env("NEW", "s3cret\r\n").connected().await;

    let first = from_github(&gateway, "issues", "1", r#"{"action": "opened" }"#).await.id();
    from_github(&gateway, "push", "2", "payload=%7B%22by%22%3A+%22Zo%C3%AB%22%7D").await.id();

    assert_eq!(from_github(&gateway, "issues", "1", r#"{"action": "opened" }"#).await.id(), first);
    assert_eq!(from_github(&gateway, "star", "3", "{}").await.ok()["ignored"], true);
    from_github(&gateway, "push", "4", &"1".repeat(101)).await.problem(413, "too_large");
    for signature in ["", "sha256=", "sha256=00", &format!("sha256={}", "0".repeat(64))] {
        let headers = [
            ("x-hub-signature-256", signature),
            ("x-github-event", "push"),
            ("x-github-delivery", "5"),
        ];
        gateway.post_raw("/webhooks/gh", &headers, "{}").await.problem(401, "bad_signature");
    }
    gateway.post_raw("/webhooks/other", &[], "{}").await.problem(404, "not_found");
    world.until_outbox_is_empty().await;
    let mut arrived: Vec<_> = world
        .drain("all")
        .await
        .iter()
        .map(|each| format!("{} {}", each.routing_key, String::from_utf8_lossy(&each.data)))
        .collect();
    arrived.sort();
    assert_eq!(arrived, [r#"gh.issues.opened {"action": "opened" }"#, r#"gh.push {"by": "Zoë"}"#]);
}

#[tokio::test]
async fn what_svix_signs_is_stored_whatever_its_type_and_id_and_a_refusal_names_the_webhook() {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let world = World::new().await;
    let gateway = world
        .gateway(&format!(
            "{ALL}[webhooks.clerk]\nprovider = 'standard'\nsecret_env = 'PUSH_SECRET'"
        ))
        .await;
    let send = async |id: &str, kind: &str, signed_id: &str| {
        let (body, time) = (
            serde_json::json!({"type": kind}).to_string(),
            chrono::Utc::now().timestamp().to_string(),
        );
        let key = BASE64_STANDARD.decode(PUSH_SECRET.trim_start_matches("whsec_")).unwrap();
        let mac = Hmac::<sha2::Sha256>::new_from_slice(&key)
            .unwrap()
            .chain_update(format!("{signed_id}.{time}.{body}"));
        let signature = format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()));
        gateway
            .post_raw(
                "/webhooks/clerk",
                &[("svix-id", id), ("svix-timestamp", &time), ("svix-signature", &signature)],
                body,
            )
            .await
    };
    let long_id = "i".repeat(300);

    for (id, kind, key) in
        [("1", "a\nb\0", "a_b_".to_owned()), (&long_id, &"€".repeat(100), "€".repeat(83))]
    {
        let stored = send(id, kind, id).await.id();
        assert_eq!(send(id, kind, id).await.id(), stored);
        assert_eq!(
            gateway.until_status(&stored, "published").await["routing_key"],
            format!("clerk.{key}")
        );
    }

    send("2", "a", "3").await.problem(401, "bad_signature");
    gateway.until_logged(r#""webhook":"clerk","code":"bad_signature""#).await;
    assert_eq!(
        gateway.metric(r#"webhooks_refused_total{code="bad_signature",webhook="clerk"}"#).await,
        Some(1.0)
    );
}

#[tokio::test]
async fn githubs_name_for_a_type_covers_its_actions_and_what_is_ignored_is_counted() {
    let webhook =
        "[webhooks.gh]\nprovider = 'github'\nsecret_file = 'secret'\nevents = ['pull_request']";
    let gateway = World::new().await.launch(webhook).file("secret", "s3cret").connected().await;
    let opened = r#"{"action": "opened"}"#;

    let id = from_github(&gateway, "pull_request", "1", opened).await.id();

    assert_eq!(gateway.message(&id).await["routing_key"], "gh.pull_request.opened");
    assert_eq!(
        from_github(&gateway, "pull_request_review", "2", opened).await.ok()["ignored"],
        true
    );
    assert_eq!(gateway.metric(r#"webhooks_ignored_total{webhook="gh"}"#).await, Some(1.0));
    gateway.until_logged("pull_request_review.opened").await;
}

#[tokio::test]
async fn two_github_apps_share_a_delivery_id_and_each_body_is_stored_once() {
    let webhook = "[webhooks.gh]\nprovider = 'github'\nsecret_file = 'secret'";
    let gateway = World::new().await.launch(webhook).file("secret", "s3cret").connected().await;
    let send = async |app| {
        from_github(&gateway, "push", "1", &format!(r#"{{"installation": {app}}}"#)).await.id()
    };

    let ids = [send(1).await, send(2).await];

    assert_ne!(ids[0], ids[1]);
    assert_eq!([send(1).await, send(2).await], ids);
}
