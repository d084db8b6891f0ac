//! The subcommands that call a running gateway.

use serde_json::json;

use crate::{
    ORDERS, PULLED,
    http::access::make_key,
    maintain::replays::dead_letters,
    support::{Gateway, Launch, World},
};

fn command(gateway: &Gateway) -> Launch {
    Launch::new("").env("ACKGATE_URL", &gateway.url)
}

const EVENT: &str = r#"{"routing_key": "order.é", "payload": {"n":  1.10}}"#;

#[tokio::test]
async fn send_stops_at_a_bad_line_and_goes_on_once_it_is_mended() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let file =
        |last: &str| format!("\u{feff}{}\r\n{last}\r\n", format!("{EVENT}\r\n").repeat(1500));

    for (bad, cause) in [
        (r#"{"routing_key": "a", "payload": "#, "not valid JSON"),
        (r#"{"routing_key": "a"}"#, "payload"),
    ] {
        let error = command(&gateway).input(file(bad) + EVENT).error(&["send"]).await;
        assert!(error.contains("standard input:1502: ") && error.contains(cause), "{error}");
    }
    assert_eq!(world.count("ackgate.events").await, 0);
    let error = command(&gateway)
        .input(file(r#"{"routing_key": "a", "payload": 1, "priority": 11}"#))
        .error(&["send"])
        .await;
    assert!(error.contains(":1502: priority: must be 0 to 10; 1000 of 1501"), "{error}");

    let ids = command(&gateway).input(file(EVENT)).output(&["send"]).await;

    assert_eq!((ids.lines().count(), world.count("ackgate.events").await), (1501, 1501));
    assert_eq!(
        gateway.get(&format!("/messages/{}/payload", &ids[..36])).await.text,
        r#"{"n":  1.10}"#
    );
}

#[tokio::test]
async fn send_takes_one_envelope_or_an_array_and_waits_out_a_rate_limit() {
    let world = World::new().await;
    let (key, settings) = make_key("slow --publish # --rate-limit 1").await;
    let gateway = world.gateway(&settings).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("[\n{EVENT},\n{EVENT}\n]")).unwrap();
    let path = file.path().to_str().unwrap();
    assert!(command(&gateway).error(&["send", path]).await.contains("API key"));

    command(&gateway).output(&["send", path, "--key", &key]).await;
    command(&gateway)
        .input(EVENT.replace(',', ",\n"))
        .output(&["send", "-", "--key", &key, "--run", "again"])
        .await;

    assert_eq!(world.count("ackgate.events").await, 3);
}

#[tokio::test]
async fn status_shows_failures_as_harmless_text() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let id = dead_letters(&gateway, &["\u{1b}[2Jcard declined"]).await.remove(0);

    let shown = command(&gateway).output(&["status", &id]).await;

    assert!(
        shown.starts_with("status          dead") && shown.contains(r"\u{1b}[2Jcard declined"),
        "{shown}"
    );
    assert!(
        command(&gateway)
            .error(&["status", &id, "--wait", "consumed"])
            .await
            .contains("not consumed")
    );
    let as_json = command(&gateway).output(&["status", &id, "--json"]).await;
    assert_eq!(as_json.parse::<serde_json::Value>().unwrap()["status"], json!("dead"));
}

#[tokio::test]
async fn replay_and_discard_take_filters_and_a_dry_run() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let ids = dead_letters(&gateway, &["timeout", "timeout", "bad"]).await;
    let run = async |arguments: &[&str]| command(&gateway).output(arguments).await;
    assert!(command(&gateway).error(&["discard"]).await.contains("--status dead"));

    assert_eq!(run(&["discard", "--status", "dead", "--dry-run"]).await, "3 would be discarded\n");
    assert_eq!(
        run(&["replay", "--subscription", "orders", "--error", "time", "--per-second", "50"]).await,
        "2 replayed\n"
    );
    assert_eq!(run(&["discard", &ids[2]]).await, "1 discarded\n");

    assert_eq!(gateway.pull(2).await[0]["attempt"], 2);
    let passed_over = command(&gateway).run(&["discard", &ids[0]]).await;
    assert_eq!(passed_over.stdout, b"0 discarded\n");
    assert!(passed_over.stderr.starts_with(b"Without --status"));
}
