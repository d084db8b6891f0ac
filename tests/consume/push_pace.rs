//! Push goes at the pace that an endpoint takes, and waits when it is told to.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::join_all;

use crate::{
    consume::pushing::pushed_to,
    support::{Attempt, Endpoint, World, until},
};

#[tokio::test]
async fn an_endpoint_that_takes_ten_a_second_gets_everything_at_the_first_attempt() {
    let with = async |more: &str| {
        let world = World::new().await;
        let (endpoint, counts) = Endpoint::limited_to(10).await;
        let settings = pushed_to(&endpoint.url, &format!("retry = []\n{more}"));
        let (gateway, _other) = tokio::join!(world.gateway(&settings), world.gateway(&settings));
        gateway.send_many(&["order.created"], 200).await;
        world
            .until_count("ackgate.delivery_states WHERE status = 'consumed' AND attempts = 1", 200)
            .await;
        counts.lock().unwrap().refused
    };

    let (by_itself, with_rate_limit) = tokio::join!(with(""), with("rate_limit = 10"));

    assert!(
        by_itself < 250 && with_rate_limit < 20,
        "{by_itself} and {with_rate_limit} were refused"
    );
}

#[tokio::test]
async fn a_message_that_alone_gets_429_ends_dead_and_the_others_go_on() {
    let world = World::new().await;
    let endpoint = Endpoint::new(
        async |each: Attempt, _| if each.routing_key == "order.poison" { 429 } else { 200 },
    )
    .await;
    let gateway = world.gateway(&pushed_to(&endpoint.url, "retry = ['10ms']")).await;

    let poison = gateway.send("order.poison").await;

    let mut others = 0;
    until("it is dead", async || {
        others += gateway.send_many(&["order.fine"], 5).await.len();
        gateway.message(&poison).await["status"] == "dead"
    })
    .await;
    world
        .until_count("ackgate.delivery_states WHERE status = 'consumed' AND attempts = 1", others)
        .await;
}

#[tokio::test]
async fn retry_after_is_never_undercut_by_a_success_a_short_ladder_or_a_restart() {
    let told = async |(status, is_date): (u16, bool)| {
        let world = World::new().await;
        let calls = Arc::new(Mutex::new(BTreeMap::<String, Vec<Instant>>::new()));
        let noted = calls.clone();
        let endpoint = Endpoint::with_retry_after(move |each: Attempt, _| {
            let mut calls = noted.lock().unwrap();
            let times = calls.entry(each.routing_key.clone()).or_default();
            times.push(each.at);
            let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7));
            std::future::ready(match (&*each.routing_key, times.len()) {
                ("order.told", 1) => (status, Some(if is_date { date } else { "6".to_owned() })),
                _ => (200, None),
            })
        })
        .await;
        let settings = pushed_to(&endpoint.url, "retry = ['10ms']");
        let mut first = world.gateway(&settings).await;
        first.send_many(&["order.told", "order.beside", "order.beside"], 3).await;
        until("it is told", async || calls.lock().unwrap().contains_key("order.told")).await;
        first.terminate().await;
        let second = world.gateway(&settings).await;
        second.send("order.later").await;
        world.until_count("ackgate.messages WHERE status = 'consumed'", 4).await;

        let calls = calls.lock().unwrap();
        let allowed_from = calls["order.told"][0] + Duration::from_secs(6);
        assert!(calls["order.told"][1] >= allowed_from, "{status}");
        assert!(status == 500 || calls["order.later"][0] >= allowed_from, "{status}");
    };
    join_all([(429, false), (503, true), (500, false)].map(told)).await;
}

#[tokio::test]
async fn a_proxy_that_cannot_reach_the_endpoint_or_hangs_up_is_an_outage() {
    let outage = async |how: u16| {
        let world = World::new().await;
        let endpoint = Endpoint::new(move |_, _| std::future::ready(how)).await;
        let proxy = crate::support::Proxy::to(&endpoint.url).await;
        let mut url = proxy.url.clone();
        match how {
            1 => proxy.cut(),
            2 => url.set_scheme("https").unwrap(),
            _ => {}
        }
        let gateway = world.gateway(&pushed_to(url, "retry = ['10s']")).await;
        gateway.send_many(&["order.created"], 5).await;

        gateway.until_state("failing").await;
        assert!(world.ids_with_status("dead").await.is_empty(), "{how}");
    };
    join_all([504, 521, 1, 2].map(outage)).await;
}

#[tokio::test]
async fn a_wait_ends_with_the_url_or_the_rate_limit_that_caused_it() {
    let world = World::new().await;
    let away = Endpoint::with_retry_after(async |_, _| (429, Some("3600".to_owned()))).await;
    let mended = Endpoint::new(async |_, _| 204).await;
    let gateway = world.gateway(&pushed_to(&away.url, "rate_limit = 0.0001")).await;
    gateway.send("order.a").await;
    world.until_count("ackgate.push_waits", 2).await;

    gateway.reload(&pushed_to(&mended.url, "rate_limit = 100")).await;

    gateway.until_status(&gateway.send("order.b").await, "consumed").await;
}
