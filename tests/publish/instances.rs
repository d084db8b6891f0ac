//! Several gateways share one outbox.

use futures_util::future::join_all;
use nix::sys::signal::Signal;

use crate::{
    ORDERS,
    support::{Gateway, Proxy, World, pause},
};

#[tokio::test]
async fn three_instances_publish_each_message_once() {
    let world = World::new().await;
    let gateways = join_all((0..3).map(|_| world.gateway(ORDERS))).await;

    let sent = join_all((0..60).map(|n| gateways[n % 3].send_many(&["order.created"], 100))).await;

    world.until_outbox_is_empty().await;
    let mut ids = sent.concat();
    ids.sort();
    assert_eq!(world.drain_ids("orders").await, ids);
}

/// A gateway that has claimed 50 messages, none of which the broker has seen.
async fn stuck_mid_batch(world: &World) -> (Gateway, Proxy, Vec<String>) {
    let proxy = Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    proxy.silence();
    let ids = gateway.send_many(&["order.created"], 50).await;
    world.until_count("ackgate.outbox WHERE claimed_until IS NOT NULL", 50).await;
    (gateway, proxy, ids)
}

#[tokio::test]
async fn a_killed_instances_messages_go_out_when_its_claim_ends() {
    let world = World::new().await;
    let (killed, _proxy, ids) = stuck_mid_batch(&world).await;
    killed.signal(Signal::SIGKILL);
    assert_eq!(
        world.count("ackgate.outbox WHERE claimed_until <= now() + interval '20s'").await,
        50
    );

    let _survivor = world.gateway(ORDERS).await;

    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, ids);
}

#[tokio::test]
async fn a_stopping_instance_hands_back_what_a_silent_broker_has_not_confirmed() {
    let world = World::new().await;
    let proxy = Proxy::to(&world.amqp_url).await;
    let mut gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    let resent = gateway.send("bound.to.nothing").await;
    gateway.until_status(&resent, "unroutable").await;
    proxy.silence();
    world.until_count("ackgate.outbox WHERE claimed_until IS NOT NULL", 1).await;
    // Until the other workers are stuck too, and more is waiting for them.
    for _ in 0..10 {
        gateway.send("order.created").await;
        pause(50).await;
    }

    assert!(gateway.terminate().await.success());

    assert_eq!(world.count("ackgate.outbox WHERE claimed_until IS NULL").await, 11);
}

#[tokio::test]
async fn an_instance_that_wakes_after_its_claim_undoes_nothing() {
    let world = World::new().await;
    let (sleeper, proxy, ids) = stuck_mid_batch(&world).await;
    sleeper.freeze();
    // Another instance's claim, as it would stand after the sleeper's had run out.
    world.sql("UPDATE ackgate.outbox SET claimed_until = now() + interval '1 hour'").await;
    proxy.cut();

    sleeper.signal(Signal::SIGCONT);

    sleeper.until_logged("messages were not published").await;
    let mut sleeper = sleeper;
    assert!(sleeper.terminate().await.success());
    assert_eq!(
        world.count("ackgate.outbox WHERE claimed_until > now() + interval '30 minutes'").await,
        50
    );
    assert_eq!(world.count("ackgate.messages WHERE last_error IS NOT NULL").await, 0);
    world.sql("UPDATE ackgate.outbox SET claimed_until = now()").await;
    let _other = world.gateway(ORDERS).await;
    world.until_outbox_is_empty().await;
    assert_eq!(world.drain_ids("orders").await, ids);
}
