//! The first release and this version serve one database together, as they do during an upgrade.

use futures_util::future::join_all;
use serde_json::json;

use super::launch_first_release;
use crate::{
    broker_faults::under_load,
    support::{Attempt, Consumer, MODES, Reply, World, heavy_turn, until},
};

/// Of each batch of five, one gives up, and one fails once.
fn reply(attempt: &Attempt) -> Reply {
    match (&*attempt.payload, attempt.number) {
        (br#"{"n":0}"#, 1) => Reply::GiveUp,
        (br#"{"n":1}"#, 1) => Reply::Fail,
        _ => Reply::Succeed,
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the first release's binary: run scripts/test"]
async fn both_versions_send_consume_retry_and_replay_under_load() {
    let _turn = heavy_turn().await;
    let world = World::new().await;
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
    let settings = String::from_iter(
        consumers.iter().map(|each| format!("{}retry = ['50ms']\n", each.settings)),
    );
    let old = launch_first_release(&world, &settings).connected().await;
    consumers.iter_mut().for_each(|each| each.start(&world.amqp_url, &old.url));
    let until_more = async |count: usize| {
        let before = world.count("ackgate.events").await;
        until("more are sent", async || world.count("ackgate.events").await > before + count).await;
    };

    let mut new = None;
    let mut ids = under_load(&old, async {
        until_more(100).await;
        let gateway = world.gateway(&settings).await;
        consumers.iter_mut().for_each(|each| each.start(&world.amqp_url, &gateway.url));
        let sent = under_load(&gateway, async {
            until_more(400).await;
            // An old instance may also start after the migration.
            let mut restarted = launch_first_release(&world, &settings).connected().await;
            restarted.post("/replays", json!({"status": "dead"})).await.ok();
            until_more(400).await;
            assert!(restarted.terminate().await.success());
        });
        new = Some((sent.await, gateway));
    })
    .await;

    let (sent, new) = new.unwrap();
    ids.extend(sent);
    until("all are consumed", async || {
        new.post("/replays", json!({"status": "dead"})).await.ok();
        world.ids_with_status("consumed").await == ids
    })
    .await;
    for consumer in &consumers {
        let succeeded =
            consumer.attempts().into_iter().filter(|each| reply(each) == Reply::Succeed);
        assert!(
            ids.iter().eq(&std::collections::BTreeSet::from_iter(succeeded.map(|each| each.id)))
        );
    }
    world.until_outbox_is_empty().await;
    world.until_count("ackgate.open_deliveries", 0).await;
    let id = ids.first().unwrap();
    assert_eq!(old.message(id).await["deliveries"], new.message(id).await["deliveries"]);
    assert!(
        !old.log().contains("ERROR") && !new.log().contains("ERROR"),
        "{}{}",
        old.log(),
        new.log()
    );
}

#[tokio::test]
#[ignore = "needs the first release's binary: run scripts/test"]
async fn what_the_first_release_publishes_and_parks_after_the_upgrade_is_made_good() {
    let world = World::new().await;
    let old = launch_first_release(&world, crate::PULLED).connected().await;
    let before = old.send("order.created").await;
    let new = world.launch(crate::PULLED).env("AMQP_URL", "amqp://127.0.0.1:1").listening().await;
    world.until_count("ackgate.index_walk WHERE last_id IS NULL", 1).await;
    let after = old.send("order.created").await;
    world.until_outbox_is_empty().await;
    assert_eq!(world.purge("orders").await, 2);
    // What it leaves when a consumer acks a message that is parked.
    let hidden = old.post_raw("/topics/order.x?delay_seconds=3600", &[], "1").await.id();
    world
        .sql(&format!(
            "UPDATE ackgate.outbox SET due_at = 'infinity', resend = true;
            UPDATE ackgate.tracker SET status = 'consumed' WHERE id = '{hidden}'"
        ))
        .await;
    drop((old, new));

    let gateway = world.gateway(crate::PULLED).await;

    gateway.until_status(&hidden, "failed").await;
    let pulled = gateway.pull(2).await;
    assert!([before, after].iter().all(|id| pulled.iter().any(|each| each["message_id"] == *id)));
}
