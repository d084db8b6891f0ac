//! The recipes for other frameworks, run with the real ones.

use serde_json::{Value, json};

use crate::support::{Program, World, until};

/// One order succeeds, and another goes through the ladder to its dead letter.
async fn try_recipe(folder: &str, subscription: &str, worker: Program) {
    let world = World::new().await;
    let gateway = world
        .gateway(&format!("[subscriptions.{subscription}]\ntopics = ['#']\nretry = ['10ms']"))
        .await;
    let mut worker = worker.env("AMQP_URL", &world.amqp_url).start();
    let send = async |arguments: &[&str]| {
        let sender = Program::new(&format!("examples/{folder}/send.sh"), arguments)
            .env("ACKGATE_URL", &gateway.url);
        let answer: Value = serde_json::from_str(&sender.output().await).unwrap();
        answer["message_id"].as_str().unwrap().to_owned()
    };

    let (good, bad) = (send(&["1", "500"]).await, send(&["2", "-5"]).await);

    until("the good one is charged", async || worker.line().await == "charged order 1").await;
    assert_eq!(gateway.until_status(&bad, "dead").await["deliveries"][0]["attempts"], 2);
    assert_eq!(gateway.message(&good).await["deliveries"][0]["failures"], json!([]));
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn a_celery_worker_runs_tasks_from_curl_with_retries_and_dead_letters() {
    try_recipe("celery", "tasks", Program::new("python3", &["examples/celery/worker.py"])).await;
}

#[tokio::test]
#[ignore = "needs Node: run scripts/test"]
async fn a_nestjs_microservice_handles_events_from_curl_with_retries_and_dead_letters() {
    Program::new("tsc", &["-p", "examples/nestjs"]).output().await;
    try_recipe("nestjs", "nest", Program::new("node", &["target/nestjs/main.js"])).await;
}
