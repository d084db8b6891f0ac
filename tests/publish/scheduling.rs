//! Sending later, and cancelling before that.

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    ORDERS,
    support::{Answer, Gateway, Proxy, World, pause},
};

async fn cancel(gateway: &Gateway, id: &str) -> Answer {
    gateway.post(&format!("/messages/{id}/cancel"), json!({})).await
}

#[tokio::test]
async fn a_message_waits_for_its_time() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let send =
        async |query: &str| gateway.post_raw(&format!("/topics/order.x?{query}"), &[], "1").await;

    let far = send("deliver_at=2999-01-01t10:00:00.5%2B01:00").await;
    let past = send("deliver_at=2001-01-01T00:00:00Z").await.id();
    let soon = send("delay_seconds=1.5").await.id();

    assert_eq!(far.json["status"], "scheduled");
    assert_eq!(gateway.message(&far.id()).await["deliver_at"], "2999-01-01T09:00:00.500Z");
    gateway.until_status(&soon, "published").await;
    assert_eq!(
        world
            .count(&format!(
                "ackgate.messages WHERE id = '{soon}' AND published_at >= accepted_at + '1.5s'"
            ))
            .await,
        1
    );
    assert_eq!(world.drain_ids("orders").await, [past, soon]);
}

#[tokio::test]
async fn what_cannot_have_reached_a_queue_is_cancelled() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let scheduled = gateway.post_raw("/topics/order.x?delay_seconds=3600", &[], "1").await.id();
    let unroutable = gateway.send("nobody.listens").await;
    let published = gateway.send("order.x").await;
    gateway.until_status(&published, "published").await;
    gateway.until_status(&unroutable, "unroutable").await;

    for id in [&scheduled, &scheduled, &unroutable] {
        crate::support::until("it is between tries", async || {
            cancel(&gateway, id).await.json["status"] == "cancelled"
        })
        .await;
    }

    cancel(&gateway, &published).await.problem(409, "not_cancellable");
    assert_eq!(world.count("ackgate.outbox").await, 0);
}

#[tokio::test]
async fn a_message_whose_confirm_was_lost_cannot_be_cancelled() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    proxy.hold_answers();
    let id = gateway.send("order.created").await;
    world.until_count("ackgate.outbox WHERE claimed_until IS NOT NULL", 1).await;
    cancel(&gateway, &id).await.problem(409, "not_cancellable");

    proxy.cut();

    world.until_count("ackgate.outbox WHERE claimed_until IS NULL", 1).await;
    cancel(&gateway, &id).await.problem(409, "not_cancellable");
}

#[tokio::test]
async fn in_a_race_with_the_relay_each_message_is_cancelled_or_published_never_both() {
    let world = World::new().await;
    let gateway = world.gateway(ORDERS).await;
    let race = async |n: u64| {
        let id = gateway.post_raw("/topics/order.x?delay_seconds=0.3", &[], "1").await.id();
        pause(n * 3).await;
        (cancel(&gateway, &id).await.status != 200).then_some(id)
    };

    let mut too_late: Vec<_> = join_all((0..250).map(race)).await.into_iter().flatten().collect();

    world.until_outbox_is_empty().await;
    too_late.sort();
    assert_eq!(world.drain_ids("orders").await, too_late);
}
