//! Behind a load balancer, senders notice neither idle connections nor restarts.

use nix::sys::signal::Signal;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_util::sync::CancellationToken;

use crate::{
    ORDERS,
    support::{Answer, Server, World, client, pause, until},
};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HAProxy: run scripts/test"]
async fn a_rolling_restart_behind_haproxy_gives_senders_no_error() {
    let world = World::new().await;
    let launch = || world.launch(ORDERS).env("ACKGATE_DRAIN_DELAY", "4s");
    let mut gateways = [launch().connected().await, launch().connected().await];
    let addresses = gateways.each_ref().map(|each| each.url.replace("http://", ""));
    let balancer = Server::start_with("haproxy", &[("BACKENDS", &addresses.join(" "))]);
    let done = CancellationToken::new();
    let sender = |_| {
        let (url, done, client) =
            (balancer.url.join("/topics/order.x").unwrap(), done.clone(), client());
        tokio::spawn(async move {
            let mut ids = Vec::new();
            while !done.is_cancelled() && ids.len() < 20_000 {
                ids.push(Answer::to(client.post(url.clone()).body("1")).await.id());
            }
            ids
        })
    };
    let senders = Vec::from_iter((0..8).map(sender));

    for (gateway, address) in gateways.iter_mut().zip(&addresses) {
        until("it has load", async || gateway.metric("accepted_total").await > Some(50.0)).await;
        assert!(gateway.terminate().await.success());
        *gateway = launch().env("ACKGATE_LISTEN", address).connected().await;
        until("it has load again", async || gateway.metric("accepted_total").await > Some(50.0))
            .await;
    }

    done.cancel();
    let ids = futures_util::future::try_join_all(senders).await.unwrap().concat();
    crate::publish::broker_faults::assert_all_arrive(&world, &ids.into_iter().collect()).await;
}

#[tokio::test]
async fn a_draining_instance_is_unready_but_serves_until_a_second_signal() {
    let world = World::new().await;
    let mut gateway = world.launch(ORDERS).env("ACKGATE_DRAIN_DELAY", "3600").connected().await;

    gateway.signal(Signal::SIGTERM);

    until("it is unready", async || gateway.get("/readyz").await.json["code"] == "draining").await;
    let answer = gateway.post("/topics/order.x?wait=published", 1.into()).await;
    assert_eq!(
        (&answer.json["status"], &answer.headers["connection"]),
        (&"published".into(), &"close".parse().unwrap())
    );
    assert!(gateway.terminate().await.success());
}

#[tokio::test]
async fn a_connection_that_has_idled_for_a_load_balancers_minute_still_works() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let mut connection = TcpStream::connect(gateway.url.replace("http://", "")).await.unwrap();

    for idle_ms in [0, 61_000] {
        pause(idle_ms).await;
        connection.write_all(b"GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n").await.unwrap();
        let mut answer = [0; 1024];
        assert!(
            connection.read(&mut answer).await.unwrap() > 0 && answer.starts_with(b"HTTP/1.1 200")
        );
    }
}
