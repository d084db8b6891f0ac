//! TLS to both servers, with a private CA each.

use crate::{
    ORDERS,
    support::{Launch, Server},
};

#[tokio::test]
async fn each_server_is_trusted_by_its_own_ca_and_by_no_other() {
    let postgres = Server::start_with("postgres", &[("TLS", "1")]);
    let rabbitmq = Server::start_with("rabbitmq", &[("TLS", "1")]);
    let [postgres_ca, rabbitmq_ca] =
        [&postgres, &rabbitmq].map(|server| server.url.query_pairs().last().unwrap().1);
    let launch = |database_url: &str, amqp_url: &str| {
        Launch::new(ORDERS).env("DATABASE_URL", database_url).env("AMQP_URL", amqp_url)
    };
    let database_url = postgres.url.as_str();
    let amqp_url = rabbitmq.url.as_str();

    let error = launch(&database_url.replace(&*postgres_ca, &rabbitmq_ca), amqp_url)
        .error(&["serve"])
        .await;
    assert!(error.contains("certificate"), "{error}");
    let doubtful =
        launch(database_url, &amqp_url.replace(&*rabbitmq_ca, &postgres_ca)).listening().await;
    doubtful.until_logged("certificate").await;

    let gateway = launch(database_url, amqp_url).connected().await;
    gateway.until_status(&gateway.send("order.created").await, "published").await;
}
