//! Clients that were not written with the gateway in mind.

use crate::{
    ORDERS, PULLED,
    http::access::make_key,
    support::{Gateway, Program, World, heavy_turn, pause},
};

async fn with_a_key_for_everything(world: &World) -> (Gateway, String) {
    let (key, settings) = make_key("all --publish # --subscription orders --operator").await;
    let webhook = "[webhooks.github]\nprovider = 'github'\nsecret_env = 'PUSH_SECRET'";
    let spare = "[subscriptions.spare]\ntopics = ['spare']\nmode = 'pull'\n";
    (world.gateway(&format!("{PULLED}{spare}{webhook}{settings}")).await, key)
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn pika_reads_the_same_bytes_and_properties() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let event = r#"{"routing_key": "order.x", "payload": [1.10,  "é"], "headers": {"count": 7}}"#;
    let id = gateway.post_raw("/events?wait=published", &[], event).await.id();

    let read = Program::new("python3", &["tests/scripts/read_with_pika.py"])
        .env("AMQP_URL", &world.amqp_url)
        .output()
        .await;

    assert_eq!(
        read.trim_end_matches('L'),
        format!("order.x [1.10,  \"é\"] {id} application/json\n2 4 7")
    );
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn a_generated_client_sends_polls_pulls_and_acks() {
    let world = World::new().await;
    let folder = tempfile::tempdir().unwrap();
    let (gateway, key) = with_a_key_for_everything(&world).await;
    let generated = folder.path().join("client").display().to_string();
    let generate = ["generate", "--path", "openapi/openapi.json", "--output-path", &generated];
    Program::new("openapi-python-client", &generate).output().await;

    let client = Program::new("python3", &["tests/scripts/generated_client.py"])
        .env("PYTHONPATH", &generated);
    let printed = client.env("ACKGATE_URL", &gateway.url).env("ACKGATE_KEY", key).output().await;

    assert_eq!(printed, "published\n{'n': [1]}\nconsumed\nfrom_a_later_version");
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn schemathesis_finds_no_5xx_and_no_answer_outside_the_spec() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let folder = tempfile::tempdir().unwrap();
    let (gateway, key) = with_a_key_for_everything(&world).await;
    let spec = format!("{}/openapi.json", gateway.url);
    let header = format!("Authorization: Bearer {key}");
    let settings = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts/schemathesis.toml");

    let run = Program::new(
        "schemathesis",
        &["--config-file", settings, "run", &spec, "--header", &header],
    );

    let send = async || {
        gateway
            .post_raw("/topics/order.x", &[("authorization", &format!("Bearer {key}"))], "{}")
            .await
            .id()
    };
    let run = run.env("MESSAGE_ID", send().await).in_folder(folder.path());

    tokio::select! {
        report = run.output() => assert!(report.contains("passed")),
        // So that a pull always has something to answer with.
        () = async { loop { send().await; pause(100).await } } => {}
    }
}
