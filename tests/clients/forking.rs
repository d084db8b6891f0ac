//! A Python client that has sent an event, and is then shared by forked processes. Node has no fork.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};

use super::{assert_each_answer_is_its_own, program};
use crate::support::{Answer, Program, World, client, heavy_turn};

const SENDS: usize = 10_000;

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn under_gunicorn_with_preload_each_send_gets_its_own_answer() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let arguments = ["--preload", "--workers", "4", "--config", "gunicorn_config.py", "shop:app"];
    let mut gunicorn = Program::new("gunicorn", &arguments)
        .in_folder(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scripts/clients").as_ref())
        .env("ACKGATE_URL", &gateway.url)
        .start();
    let (mut answers, url) = (gunicorn.line().await + "\n", gunicorn.line().await);

    let (http, mut workers) = (client(), BTreeSet::new());
    let order = |first| Answer::to(http.get(format!("{url}/{first}/{}", first + 50)));
    let mut responses = stream::iter((0..SENDS).step_by(50)).map(order).buffer_unordered(8);
    while let Some(response) = responses.next().await {
        assert_eq!(response.status, 200);
        workers.insert(response.headers["worker"].clone());
        answers += &response.text;
    }
    gunicorn.terminate();
    gunicorn.rest().await;

    assert_eq!(workers.len(), 4);
    assert_each_answer_is_its_own(&world, &answers, SENDS + 1).await;
}

async fn send_from_a_process_pool(client: &str, count: usize) {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let gateway = world.gateway("").await;

    let answers = program(client, &gateway.url, &["pool", &count.to_string()]).output().await;

    assert_each_answer_is_its_own(&world, &answers, count + 1).await;
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn in_a_process_pool_each_send_gets_its_own_answer() {
    send_from_a_process_pool("plain", SENDS).await;
}

#[tokio::test]
#[ignore = "needs Python: run scripts/test"]
async fn in_a_process_pool_each_asyncio_send_gets_its_own_answer() {
    send_from_a_process_pool("asyncio", 800).await;
}
