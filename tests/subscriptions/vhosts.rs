//! A vhost belongs to one deployment, since two would take each other's receipts.

use crate::{
    ORDERS,
    cli::check::assert_finds,
    support::{Proxy, World},
};

const REFUSAL: &str = "belongs to a deployment with another database";

#[tokio::test]
async fn a_second_deployment_refuses_to_start_or_prune_until_the_first_is_given_up() {
    let first = World::new().await;
    let second = first.with_another_database("").await;
    let settings = format!("{ORDERS}receipts = true");
    let gateway = first.gateway(&settings).await;
    let id = gateway.post_raw("/topics/order.a?wait=published", &[], "1").await.id();
    drop(gateway);
    first.send_receipt("orders", &id, "consumed").await;

    assert!(second.launch(&settings).error(&["serve"]).await.contains(REFUSAL));

    assert_finds(second.launch(&settings), &[&format!("SERIOUS {REFUSAL}")]).await;
    assert!(second.launch("retention = '1h'").error(&["prune", "--yes"]).await.contains(REFUSAL));
    first.gateway(&settings).await.until_status(&id, "consumed").await;
    first.delete("exchanges/VHOST/ackgate.deployment").await;
    second.gateway(&settings).await;
}

#[tokio::test]
async fn a_running_gateway_whose_vhost_is_taken_goes_on_storing_and_says_why() {
    let first = World::new().await;
    let proxy = Proxy::to(&first.amqp_url).await;
    let gateway = first.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    proxy.cut();
    gateway.until_logged("no link to the broker").await;
    first.delete("exchanges/VHOST/ackgate.deployment").await;
    first.with_another_database("").await.gateway("").await;

    proxy.heal();

    gateway.until_stats(|stats| stats["broker"]["detail"].to_string().contains(REFUSAL)).await;
    let id = gateway.send("order.a").await;
    first.delete("exchanges/VHOST/ackgate.deployment").await;
    gateway.until_status(&id, "published").await;
}
