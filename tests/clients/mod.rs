//! The client libraries, driven by the programs in `scripts/clients`.

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::{
    ORDERED, PULLED,
    access::make_key,
    pushing::pushed_to,
    support::{Endpoint, Gateway, PUSH_SECRET, Program, Proxy, World, until},
};

const CLIENTS: [&str; 3] = ["plain", "asyncio", "typescript"];

fn program(client: &str, url: impl AsRef<str>, task: &[&str]) -> Program {
    match client {
        "typescript" => {
            Program::new("node", &[&["tests/scripts/clients/client.mjs"], task].concat())
        }
        _ => {
            Program::new("python3", &[&["tests/scripts/clients/client.py", client], task].concat())
        }
    }
    .env("ACKGATE_URL", url)
}

async fn link_to(gateway: &Gateway) -> Proxy {
    Proxy::to(&gateway.url.parse().unwrap()).await
}

async fn send(gateway: &Gateway, payload: &str) -> String {
    gateway.post("/topics/order.a?ordering_key=k", json!(payload)).await.id()
}

async fn ten_thousand_through_faults(client: &str) {
    let world = World::new().await;
    let settings = format!("{PULLED}lease = '5s'\nretry = {:?}", ["10ms"; 10]);
    let mut gateway = world.gateway(&settings).await;
    let link = link_to(&gateway).await;
    let mut producer = program(client, &link.url, &["send"]).start();
    let mut worker = program(client, &link.url, &["work", "100"]).start();

    for (first, fault) in [(0, "none"), (2500, "cut"), (5000, "kill"), (7500, "stop")] {
        if matches!(fault, "cut" | "kill") {
            // An event is stored, and its sender never hears so.
            link.hold_answers();
        }
        producer.tell(&first.to_string()).await;
        until("it has begun", async || world.count("ackgate.events").await > first).await;
        if fault == "kill" {
            drop(gateway);
            gateway = world.gateway(&settings).await;
            link.lead_to(&gateway.url.parse().unwrap());
        }
        if fault == "stop" {
            worker.terminate();
            worker.rest().await;
            worker = program(client, &link.url, &["work", "100"]).start();
        } else if fault != "none" {
            link.cut();
            link.heal();
        }
        assert_eq!(producer.line().await, "sent");
    }

    world.until_count("ackgate.tracker WHERE status = 'consumed'", 10_000).await;
    assert_eq!(world.count("(SELECT DISTINCT payload FROM ackgate.events) AS each").await, 10_000);
    assert_eq!(world.count("ackgate.events").await, 10_000);
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn plain_python_stores_each_event_once_and_consumes_all_through_faults() {
    ten_thousand_through_faults("plain").await;
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn asyncio_stores_each_event_once_and_consumes_all_through_faults() {
    ten_thousand_through_faults("asyncio").await;
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn typescript_stores_each_event_once_and_consumes_all_through_faults() {
    ten_thousand_through_faults("typescript").await;
}

#[tokio::test]
#[ignore = "needs Python and Node: run scripts/test"]
async fn errors_are_typed_a_rate_limit_is_waited_out_and_an_unknown_status_passes() {
    let (key, settings) = make_key("shop --publish # --rate-limit 10").await;
    for client in CLIENTS {
        let world = World::new().await;
        let gateway = world.gateway(&format!("{PULLED}{settings}")).await;
        let (link, nowhere) = (link_to(&gateway).await, link_to(&gateway).await);
        link.replace(b"\"scheduled\"", b"\"something\"");
        nowhere.cut();

        let calls = program(client, &link.url, &["calls", nowhere.url.as_str()]);
        calls.env("ACKGATE_KEY", format!(" {key}\n")).output().await;

        assert_eq!(world.count("ackgate.events").await, 16);
    }
}

#[tokio::test]
#[ignore = "needs Python and Node: run scripts/test"]
async fn a_stop_finishes_a_handler_of_three_leases_and_gives_back_what_was_not_started() {
    let stop = async |client| {
        let world = World::new().await;
        let gateway = world.gateway(&format!("{PULLED}lease = '5s'")).await;
        let slow = send(&gateway, "slow").await;
        let mut worker = program(client, &gateway.url, &["work", "1"]).start();
        assert_eq!(worker.line().await, "started slow 1");

        worker.terminate();

        assert_eq!(worker.rest().await, ["ended slow 1"]);
        let delivery = &gateway.message(&slow).await["deliveries"][0];
        assert_eq!(json!([delivery["status"], delivery["attempts"]]), json!(["consumed", 1]));

        gateway.reload(PULLED).await;
        gateway.send_many(&["order.a"], 3).await;
        world.until_outbox_is_empty().await;
        let link = link_to(&gateway).await;
        let pulls = r#"http_requests_total{route="/subscriptions/{name}/pull",status="200"}"#;
        let pulls_before = gateway.metric(pulls).await;
        link.hold_answers();
        let mut worker = program(client, &link.url, &["work", "3", "say when stopping"]).start();
        until("its pull is answered", async || gateway.metric(pulls).await > pulls_before).await;

        worker.terminate();
        assert_eq!(worker.line().await, "stopping");
        link.heal();

        assert!(worker.rest().await.is_empty());
        assert!(gateway.pull(3).await.iter().all(|message| message["attempt"] == 1));
    };
    join_all(CLIENTS.map(stop)).await;
}

#[tokio::test]
#[ignore = "needs Python and Node: run scripts/test"]
async fn a_key_stays_in_order_through_a_retry_a_dead_letter_and_a_lost_lease() {
    let work = async |client| {
        let settings = format!("{ORDERED}lease = '15s'\nretry = ['10ms']\non_dead = 'skip'");
        let gateway = World::new().await.gateway(&settings).await;
        let mut ids = Vec::new();
        for payload in ["fail once", "give up", "await loss", "last"] {
            ids.push(send(&gateway, payload).await);
        }
        let mut worker = program(client, &gateway.url, &["work", "8"]).start();
        let mut expect = async |lines: &[&str]| {
            for line in lines {
                assert_eq!(worker.line().await, *line, "{client}");
            }
        };
        expect(&["started fail once 1", "started fail once 2", "ended fail once 2"]).await;
        expect(&["started give up 1", "started await loss 1"]).await;

        // The gateway hands the next one out at once.
        gateway
            .post("/discards", json!({"message_ids": [ids[2]], "status": "published"}))
            .await
            .ok();

        expect(&["ended await loss 1", "started last 1", "ended last 1"]).await;
        gateway.until_status(&ids[3], "consumed").await;
        assert_eq!(gateway.message(&ids[2]).await["status"], "discarded");
        for (id, status, error) in [(0, "consumed", "half a letter"), (1, "dead", "no such order")]
        {
            let message = gateway.message(&ids[id]).await;
            let failure = &message["deliveries"][0]["failures"][0]["error"];
            assert!(message["status"] == status && failure.as_str().unwrap().contains(error));
        }
    };
    join_all(CLIENTS.map(work)).await;
}

#[tokio::test]
#[ignore = "needs Python and Node: run scripts/test"]
async fn a_push_is_verified_by_both_clients_and_by_the_standards_own_library() {
    let (keep, mut pushes) = tokio::sync::mpsc::unbounded_channel();
    let endpoint = Endpoint::new(move |attempt, headers| {
        let text = |(name, value): (&axum::http::HeaderName, &axum::http::HeaderValue)| {
            (name.as_str().to_uppercase(), value.to_str().unwrap().to_owned())
        };
        let body = String::from_utf8(attempt.payload).unwrap();
        keep.send(json!([PUSH_SECRET, Value::from_iter(headers.iter().map(text)), body])).unwrap();
        std::future::ready(204)
    })
    .await;
    let gateway = World::new().await.gateway(&pushed_to(&endpoint.url, "")).await;
    let id = gateway.post_raw("/topics/order.a?ordering_key=é%25", &[], r#"[ "Zoë" ]"#).await.id();
    let push = pushes.recv().await.unwrap().to_string();

    for client in ["plain", "typescript"] {
        let printed = program(client, "", &["verify", &push]).output().await;
        assert_eq!(printed.parse::<Value>().unwrap(), json!([id, ["Zoë"], "é%", 1]));
    }
    let standard =
        "import json, sys, standardwebhooks; secret, headers, body = json.loads(sys.argv[1])
print(standardwebhooks.Webhook(secret).verify(body, headers))";
    assert_eq!(Program::new("python3", &["-c", standard, &push]).output().await, "['Zoë']");
}
